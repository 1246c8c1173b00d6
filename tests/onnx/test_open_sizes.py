"""What exporters leave loose: axes that share a name, sizes without a profile, ranks, and training mode."""

import numpy as np
import onnx
import pytest
from helpers import assert_outputs_match, check_model, make_model, node, noise, reference
from onnx import helper

import kilnrt
import kilnrt.onnxruntime


def check_at(model, device, *shapes, **options):
    """One engine agrees with ONNX Runtime at each of these sets of the inputs' shapes."""
    engine, unnamed = kilnrt.build(model, device, **options), onnx.load_from_string(model)
    for tensor in unnamed.graph.input:  # ONNX Runtime would share buffers between namesakes, and fail
        for size in tensor.type.tensor_type.shape.dim:
            size.ClearField("dim_param")
    for each in shapes:
        feeds = {tensor.name: noise(*shape, seed=i) for i, (tensor, shape) in enumerate(zip(engine.inputs, each))}
        assert_outputs_match(engine.run(feeds), reference(unnamed.SerializeToString(), feeds))
    return engine


def typical_shape(model, **options):
    return kilnrt.build(model, "cpu", **options).profiles[0]["x"][1]


# ---- Namesakes ----


def test_the_axes_of_one_input_may_differ(device):
    check_at(make_model([node("Softmax", "x")], {"x": ["n", "n"]}), device, [(2, 3)], [(7, 1)], [(4, 4)])


def test_layers_that_differ_only_in_which_namesake_they_read(device):
    nodes = [node("MatMul", f"{x} w", f"{x}w") for x in "abc"] + [
        node("Softmax", f"{x}w", f"{x}y", axis=0) for x in "abc"
    ]
    model = make_model(nodes, {x: ["n", 16] for x in "abc"}, "ay by cy", {"w": noise(16, 16)})
    check_at(model, device, [(3, 16)] * 3, [(1, 16), (70, 16), (5, 16)], [(40, 16), (0, 16), (1, 16)])


def test_either_namesake_may_be_broadcast(device):
    nodes = [node("Add", "a b", "s"), node("Mul", "s c", "p"), node("MatMul", "p w")]
    model = make_model(nodes, {x: ["n", 4] for x in "abc"}, constants={"w": noise(4, 3)})
    sizes = [(5, 5, 5), (1, 5, 5), (5, 1, 1), (1, 1, 1), (0, 1, 0)]
    engine = check_at(model, device, *([(n, 4) for n in each] for each in sizes))
    with pytest.raises(kilnrt.Error, match="must be equal or 1"):
        engine.run({"a": noise(2, 4), "b": noise(3, 4), "c": noise(1, 4)})
    with pytest.raises(kilnrt.Error, match="must be 1 too"):
        engine.run({"a": noise(1, 4), "b": noise(1, 4), "c": noise(5, 4)})


def test_an_operator_makes_namesakes_equal(device):
    model = make_model([node("Concat", "a b", axis=1)], {"a": ["n", "m"], "b": ["n", "m"]})
    engine = check_at(model, device, [(2, 3), (2, 5)])
    with pytest.raises(kilnrt.Error, match='"n"'):
        engine.run({"a": noise(2, 3), "b": noise(1, 3)})


def test_a_branch_ties_only_its_own_runs(device):
    """As in a merged decoder, whose first step has a placeholder for the cache."""

    def branch(step):
        return helper.make_graph([step], "branch", [], [helper.make_empty_tensor_value_info(step.output[0])])

    branches = {
        "then_branch": branch(node("Concat", "past x", "joined", axis=1)),
        "else_branch": branch(node("Neg", "x", "negated")),
    }
    inputs = {"x": ["batch", "length"], "past": ["batch", "length"], "has_past": (bool, [])}
    model = make_model([node("If", "has_past", **branches)], inputs)
    engine = kilnrt.build(model, device)
    for past, has_past in [((1, 0), False), ((3, 7), True), ((5, 2), False)]:
        feeds = {"x": noise(3, 2), "past": noise(*past), "has_past": np.array(has_past)}
        assert_outputs_match(engine.run(feeds), reference(model, feeds))
    with pytest.raises(kilnrt.Error, match="batch"):
        engine.run({"x": noise(3, 2), "past": noise(2, 2), "has_past": np.array(True)})


def test_namesakes_may_have_their_own_ranges(device):
    model = make_model([node("Concat", "a b c", axis=0)], {x: ["n", 2] for x in "abc"})
    shapes = {"a": ((1, 2), (2, 2), (4, 2)), "b": (9, 2)}
    engine = check_at(model, device, [(3, 2), (9, 2), (7, 2)], shapes=shapes)
    assert [(low[0], high[0]) for low, _, high in engine.profiles[0].values()] == [(1, 4), (9, 9), (1, 9)]


def test_outputs_keep_their_names():
    model = onnx.load_from_string(make_model([node("Concat", "a b", axis=1)], {"a": ["n", "old"], "b": ["n", "new"]}))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["rows", "total"]))
    session = kilnrt.onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    assert session.get_outputs()[0].shape == ["rows", "total"]


# ---- Sizes to tune for ----


def test_a_length_outgrows_the_strides():
    nodes = [node("Conv", "x w", "a", strides=[20]), node("Conv", "a w", strides=[16])]
    model = make_model(nodes, {"x": [1, 1, "samples"]}, constants={"w": noise(1, 1, 20)})
    frames = reference(model, {"x": noise(*typical_shape(model))})["y"].shape[2]
    assert 128 <= frames < 256
    assert typical_shape(model, shapes={"x": ((1, 1, 400), (1, 1, 500), (1, 1, 90000))}) == (1, 1, 500)


def test_a_signal_is_at_least_as_long_as_its_windows(device):
    nodes = [
        node("Conv", "x w", "a", strides=[5]),
        node("Conv", "a w", "b", strides=[4]),
        node("Conv", "b w", pads=[5, 5]),
    ]
    model = make_model(nodes, {"x": ["batch", 1, "samples"]}, constants={"w": noise(1, 1, 10)})
    engine = check_at(model, device, [(2, 1, 55)], [(1, 1, 300)])
    assert engine.profiles[0]["x"][:2] == ((0, 1, 55), (1, 1, 4096))
    with pytest.raises(kilnrt.Error, match=r"but the model takes.*55"):
        engine.run({"x": noise(1, 1, 54)})
    with pytest.raises(Exception, match="Invalid input shape"):
        reference(model, {"x": noise(1, 1, 54)})


@pytest.mark.parametrize(
    ("nodes", "shape", "expected"),
    [
        ([node("Neg", "x")], ["n", "m"], (8, 128)),
        ([node("MatMul", "x w")], ["n", "m"], (8, 77)),
        ([node("Flatten", "x", "f"), node("MatMul", "f w")], ["n", 7, "m"], (8, 7, 11)),
        ([node("SpaceToDepth", "x", blocksize=5)], ["n", 3, "h", "w"], (8, 3, 225, 225)),
    ],
)
def test_typical_sizes_are_ones_that_the_model_takes(nodes, shape, expected):
    assert typical_shape(make_model(nodes, {"x": shape}, constants={"w": noise(77, 2)})) == expected


# ---- Ranks ----


def test_squeeze_without_axes(device):
    nodes = [node("Squeeze", "x", "s"), node("ReduceSum", "s first", "r", keepdims=0), node("Reshape", "r flat")]
    model = make_model(nodes, {"x": [5, "m", 1, 3]}, constants={"first": [0], "flat": [-1]})
    check_at(model, device, [(5, 1, 1, 3)], [(5, 4, 1, 3)])


def test_a_squeezed_output_has_the_rank_of_the_profile(device):
    model = make_model([node("Squeeze", "x")], {"x": ["n", 3]})
    engine = check_at(model, device, [(4, 3)])
    with pytest.raises(kilnrt.Error, match="Squeeze"):
        engine.run({"x": noise(1, 3)})
    check_at(model, device, [(1, 3)], shapes={"x": ((1, 3), (1, 3), (4, 3))})


def test_a_scalar_may_be_a_vector_of_one(device):
    model = make_model([node("Div", "x t")], {"x": ["n", 3], "t": []})
    engine = check_model(model, {"x": noise(2, 3), "t": np.float32([0.7])}, device)
    with pytest.raises(kilnrt.Error, match='"t"'):
        engine.run({"x": noise(2, 3), "t": noise(3)})


# ---- Training mode ----


@pytest.mark.parametrize(("opset", "outputs"), [(9, "y mean variance own_mean own_spread"), (15, "y mean variance")])
def test_batch_norm_with_the_batchs_statistics(opset, outputs, device):
    attributes = {"momentum": 0.8} | ({"training_mode": 1} if opset >= 14 else {})
    constants = dict(zip("sbmv", np.abs(noise(4, 3))))
    step = node("BatchNormalization", "x s b m v", outputs, **attributes)
    check_model(make_model([step], {"x": ["n", 3, 4]}, None, constants, opset), {"x": noise(5, 3, 4) + 2}, device)


def test_dropout_follows_its_inputs(device):
    inputs = {"x": ["n"], "ratio": [], "training": (bool, [])}
    engine, x = (
        kilnrt.build(make_model([node("Dropout", list(inputs), "y mask", seed=3)], inputs), device),
        noise(20000),
    )
    masks = []
    for ratio, training in [(0.25, True), (0.25, True), (0.9, True), (0.25, False), (0, True)]:
        outputs = engine.run({"x": x, "ratio": np.float32(ratio), "training": np.array(training)})
        kept = 1 - ratio * training
        assert outputs["mask"].mean() == pytest.approx(kept, abs=0.015)
        np.testing.assert_allclose(outputs["y"], x * outputs["mask"] / kept, 1e-6)
        masks.append(outputs["mask"])
    assert (masks[0] != masks[1]).any()
