"""Reading model files: where tensors are kept, what is refused, and how profiles meet the model's inputs."""

import numpy as np
import onnx
import pytest
from helpers import make_model, node, noise, value_info
from onnx import TensorProto, helper, numpy_helper

import kilnrt

WEIGHTS = noise(4)
ONES = {"x": np.ones(4, np.float32)}


def adding():
    return onnx.ModelProto.FromString(make_model([node("Add", "x w")], {"x": [4]}, constants={"w": WEIGHTS}))


def build(model, **options):
    return kilnrt.build(model, device="cpu", **options)


def refused(model, words, **options):
    with pytest.raises(kilnrt.Error, match=words) as caught:
        build(model, **options)
    return str(caught.value)


def save_with_external_weights(path, location, **entries):
    model = adding()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def test_every_truncation_is_refused():
    whole = adding().SerializeToString()
    for size in range(1, len(whole)):
        refused(whole[:size], "truncated")


def test_a_tensorflow_graph_is_named():
    refused(b"\x0a\x10\x0a\x01x\x12\x0bPlaceholder", "TensorFlow")


def test_all_unsupported_operators_are_listed_with_their_nodes():
    branch = helper.make_graph([node("Mystery", "x", "inner", name="deep")], "branch", [], [value_info("inner", [4])])
    nodes = [
        node("Mystery", "x", "a", name="first"),
        node("Scaler", "a", "b", name="scale", domain="ai.onnx.ml"),
        node("Mish", "b", "c", name="late"),
        node("If", "c", then_branch=branch, else_branch=branch),
    ]
    message = refused(make_model(nodes, {"x": [4]}, opset=17), "3 unsupported operators")
    for words in ['Mystery, in nodes "first", "deep"', 'ai.onnx.ml.Scaler, in node "scale"', "needs opset 18"]:
        assert words in message


def test_unsorted_and_unused_nodes():
    nodes = [node("Neg", "a"), node("Mystery", "x", "unused"), node("Exp", "x", "a")]
    np.testing.assert_allclose(build(make_model(nodes, {"x": [4]}, "y")).run(ONES)["y"], -np.e, rtol=1e-6)


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([node("Neg", "y", "a"), node("Neg", "a")], "cycle"),
        ([node("Neg", "x"), node("Abs", "x")], 'tensor "y" is defined twice'),
        ([node("Neg", "ghost", name="reader")], 'node "reader".*"ghost" is not an input'),
        ([node("Add", "x")], "takes at least 2"),
        ([node("Softmax", "x", axis=3)], "axis 3 is out of range"),
        ([node("Softmax", "x", axis=0.5)], 'attribute "axis" has the wrong type'),
        ([node("Gelu", "x", approximate="cubic")], "not one of: none, tanh"),
        ([node("Neg", "x", "y extra")], "no output number 1"),
    ],
)
def test_malformed_graphs(nodes, words):
    refused(make_model(nodes, {"x": [4]}), words)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("code", sorted(set(TensorProto.DataType.values()) - {0, 8, 14, 15}))
def test_every_type_of_initializer(code, raw):
    values = np.array([1, 1, 0.5, 1, 0.5, 0.5, 1]).astype(helper.tensor_dtype_to_np_dtype(code))
    tensor = numpy_helper.from_array(values, "w") if raw else helper.make_tensor("w", code, values.shape, values)
    model = onnx.ModelProto.FromString(make_model([node("Identity", "w")], {}))
    model.graph.initializer.append(tensor)
    y = build(model).run({})["y"]
    assert y.dtype == values.dtype
    np.testing.assert_array_equal(y.astype(np.float64), numpy_helper.to_array(tensor).astype(np.float64))


def test_data_must_fit_the_shape():
    model = adding()
    model.graph.initializer[0].dims[0] = 5
    refused(model, "has 16 bytes of data, but its type and shape need 20")
    model.graph.initializer[0].dims.extend([2**40, 2**40])
    refused(model, "overflow")


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]], [1, 6]])
def test_sparse_initializer(indices):
    model = onnx.ModelProto.FromString(make_model([node("Neg", "w")], {}))
    values = numpy_helper.from_array(np.float32([7, 8]), "w")
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    )
    if indices == [1, 6]:
        refused(model, "sparse index is out of range")
    else:
        np.testing.assert_array_equal(build(model).run({})["y"], [[0, -7, 0], [0, 0, -8]])


def test_external_data_in_a_subfolder_at_an_odd_offset(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/w.bin").write_bytes(b"abc" + WEIGHTS.tobytes())
    path = save_with_external_weights(tmp_path / "model.onnx", "data/w.bin", offset=3)
    np.testing.assert_array_equal(build(path).run(ONES)["y"], WEIGHTS + 1)


def test_external_data_linked_as_in_the_hugging_face_cache(tmp_path):
    blob = save_with_external_weights(tmp_path / "blobs/aaaa", "w.bin")
    (tmp_path / "blobs/bbbb").write_bytes(WEIGHTS.tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(blob)
    (tmp_path / "snapshot/w.bin").symlink_to("../blobs/bbbb")
    np.testing.assert_array_equal(build(tmp_path / "snapshot/model.onnx").run(ONES)["y"], WEIGHTS + 1)


@pytest.mark.parametrize(
    ("location", "entries", "words"),
    [
        ("../model-other/w.bin", {}, "outside the model's folder"),
        ("link.bin", {}, "outside the model's folder"),
        ("{root}/model-other/w.bin", {}, "absolute path"),
        ("absent.bin", {}, "cannot open"),
        ("folder", {}, "not a regular file"),
        ("w.bin", {"offset": 4}, "truncated"),
        ("w.bin", {"offset": 2**64 - 1}, "truncated"),
        ("w.bin", {"offset": -1}, "not a valid number"),
        ("w.bin", {"length": 8}, "has 8 bytes of data"),
    ],
)
def test_bad_external_data(tmp_path, location, entries, words):
    for folder in ("model", "model-other"):
        (tmp_path / folder / "folder").mkdir(parents=True)
        (tmp_path / folder / "w.bin").write_bytes(WEIGHTS.tobytes())
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "model-other/w.bin")
    refused(save_with_external_weights(tmp_path / "model/model.onnx", location.format(root=tmp_path), **entries), words)


def with_functions(nodes, functions):
    model = onnx.ModelProto.FromString(make_model(nodes, {"x": [4]}))
    model.functions.extend(functions)
    return model


def function(name, nodes, inputs=("a",), **options):
    return helper.make_function("local", name, inputs, ["b"], nodes, [helper.make_opsetid("", 21)], **options)


def test_functions_with_attributes_defaults_and_absent_inputs():
    leaky = node("LeakyRelu", "clipped", "b")
    leaky.attribute.append(onnx.AttributeProto(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT))
    inner = function(
        "Inner",
        [node("Clip", "a low", "clipped"), leaky],
        ["a", "low"],
        attribute_protos=[helper.make_attribute("slope", 0.5)],
    )
    outer = function(
        "Outer", [node("Inner", "a", "t", domain="local"), node("Inner", "t", "b", domain="local", slope=3.0)]
    )
    engine = build(with_functions([node("Outer", "x", domain="local")], [inner, outer]))
    np.testing.assert_array_equal(engine.run({"x": np.float32([-2, -1, 0, 1])})["y"], [-3, -1.5, 0, 1])


def test_limits():
    call = [node("F0", "x", domain="local")]
    refused(with_functions(call, [function("F0", [node("F0", "a", "b", domain="local")])]), "nest more than 32 deep")
    doubling = [
        function(f"F{i}", [node(f"F{i + 1}", "a", "t", domain="local"), node(f"F{i + 1}", "t", "b", domain="local")])
        for i in range(25)
    ]
    refused(with_functions(call, [*doubling, function("F25", [node("Identity", "a", "b")])]), "more than 1048576 nodes")
    refused(make_model([node("Neg", "x")], {"x": [1] * 17}), "rank 17")
    refused(make_model([node("Neg", "x", name="n" * 70000)], {"x": [1]}), "70000 bytes")


SHARING = make_model([node("Add", "a b")], {"a": ["batch", 3], "b": ["batch", 3]})


def test_a_range_covers_the_inputs_that_share_its_name():
    engine = build(SHARING, shapes={"a": ((1, 3), (2, 3), (5, 3))})
    assert engine.profiles[0]["b"] == ((1, 3), (2, 3), (5, 3))
    assert tuple(build(SHARING, shapes={"a": ((4, 3),) * 3}).outputs[0].shape) == (4, 3)


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"c": ((1, 3),) * 3}, "no such input"),
        ({"a": ((1, 4),) * 3}, "fixes the size at 3"),
        ({"a": ((1,),) * 3}, "has rank 2"),
        ({"a": ((3, 3),) * 3, "b": ((2, 3),) * 3}, "cannot be broadcast"),
    ],
)
def test_a_range_that_contradicts_the_model(shapes, words):
    refused(SHARING, words, shapes=shapes)


def test_an_input_without_a_rank_needs_a_shape():
    model = adding()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    refused(model, "does not state the rank")
    assert build(model, shapes={"x": ((2, 4),) * 3}).run({"x": noise(2, 4)})["y"].shape == (2, 4)
    assert kilnrt.backend.run_model(model, [noise(3, 1, 4)])["y"].shape == (3, 1, 4)


def test_the_backend_runs_single_nodes():
    assert kilnrt.backend.supports_device("CPU")
    assert not kilnrt.backend.supports_device("TPU")
    (y,) = kilnrt.backend.run_node(node("Clip", ["x", "", "high"]), [np.float32([1, 5]), np.float32(2)])
    np.testing.assert_array_equal(y, [1, 2])
