"""The execution provider inside ONNX Runtime: what it claims, its options, and its compiled models."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import DIGITS, ROOT, assert_outputs_match, make_model, node, noise, reference, value_info
from onnx import TensorProto, helper
from ort_sessions import NAME, VERSION, assignment, kiln_options, kiln_session, run

DENSE = make_model([node("MatMul", "x w", "p"), node("Relu", "p")], {"x": ("n", 16)}, constants={"w": noise(16, 8)})
CLAIMS_BODIES = VERSION >= (1, 27)


def check(model, feeds, device="cpu", **options):
    """Asserts that the results are ONNX Runtime's own, and gives the assignment."""
    session = kiln_session(model, device, **options)
    assert_outputs_match(run(session, feeds), reference(model, feeds))
    return assignment(session)


def logged_session(model, **options):
    options = kiln_options(**options)
    options.log_severity_level = 0
    return onnxruntime.InferenceSession(model, options, enable_fallback=0)


def builds(capfd):
    """How many engines a logged session has built since the last call."""
    return capfd.readouterr().err.count("phases: importing")


def run_script(script, **environment):
    environment = {**os.environ, "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT}/tests/support", **environment}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr


# ---- What it claims ----


def test_a_whole_model_is_one_part(device):
    parts, left = check(DIGITS / "digits.onnx", {"image": np.load(DIGITS / "images.npy")}, device)
    assert (len(parts), left) == (1, [])


def test_a_string_operator_in_the_middle_splits_the_model(device):
    nodes = [
        node("MatMul", "x w", "scores"),
        node("ArgMax", "scores", "best", axis=1, keepdims=0),
        node("Gather", "words best", "word"),
        node("StringConcat", "word ending", "plural"),
        node(
            "ai.onnx.ml.LabelEncoder",
            "plural",
            "id",
            keys_strings=["cats", "dogs"],
            values_int64s=[2, 1],
            default_int64=0,
        ),
        node("Gather", "table id", "row"),
        node("Add", "row scores"),
    ]
    constants = {"w": noise(4, 3), "table": noise(3, 3), "words": ["dog", "owl", "cat"], "ending": ["s"]}
    model = onnx.load_from_string(make_model(nodes, {"x": ("n", 4)}, "y plural", constants))
    model.opset_import[1].version = 2
    model, feeds = model.SerializeToString(), {"x": noise(9, 4)}
    session = kiln_session(model, device)
    actual, expected = run(session, feeds), reference(model, feeds)
    assert set(expected["plural"]) == {"cats", "dogs", "owls"}
    assert_outputs_match(actual, expected)
    assert assignment(session) == (
        [["ArgMax", "MatMul"], ["Add", "Gather"]],
        ["Gather", "LabelEncoder", "StringConcat"],
    )


def test_a_node_that_kiln_refuses_for_its_inputs_is_left_with_the_reason(capfd):
    nodes = [node("Neg", "x", "a"), node("Reshape", "a shape", "b"), node("ReduceSum", "b", keepdims=0)]
    model = make_model(nodes, {"x": (6,), "shape": (np.int64, ["rank"])})
    session = logged_session(model)
    assert '(Reshape) is left to ONNX Runtime: node "' in capfd.readouterr().err
    assert assignment(session) == ([["Neg"], ["ReduceSum"]], ["Reshape"])
    for shape in [6], [2, 3], [3, 2]:
        feeds = {"x": noise(6), "shape": np.array(shape)}
        assert_outputs_match(run(session, feeds), reference(model, feeds))


def test_a_part_of_unknown_rank_is_built_once_for_each_rank(capfd):
    model = make_model([node("MatMul", "x w")], {"x": ()}, constants={"w": noise(4, 3)})
    model = onnx.load_from_string(model)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    model = model.SerializeToString()
    session = logged_session(model)
    assert builds(capfd) == 0
    for shape, count in [((2, 4), 1), ((7, 4), 0), ((2, 5, 4), 1), ((3, 4), 0)]:
        feeds = {"x": noise(*shape)}
        assert_outputs_match(run(session, feeds), reference(model, feeds))
        assert builds(capfd) == count
    logged_session(model, shapes="x=1x4:2x4:9x4")
    assert builds(capfd) == 1


def test_a_part_that_needs_its_sizes_is_built_for_each_shape():
    model = onnx.load_from_string(make_model([node("Reshape", "x shape")], {"x": (6,), "shape": (np.int64, [])}))
    model.graph.input[1].type.tensor_type.ClearField("shape")
    session = kiln_session(model.SerializeToString())
    assert assignment(session) == ([["Reshape"]], [])
    for shape in (2, 3), (6,), (3, 2):
        np.testing.assert_array_equal(
            session.run(None, {"x": noise(6), "shape": np.array(shape)})[0], noise(6).reshape(shape)
        )


def test_any_mixture_of_nodes_is_divided_without_a_cycle():
    for seed in range(40):
        random, names, nodes = np.random.default_rng(seed), ["x", "w"], []
        for number in range(25):
            op = random.choice(["Add", "Mul", "Sin", "ai.onnx.ml.Binarizer"])
            inputs = random.choice(names[-6:] + names[:2], 2 if op in ("Add", "Mul") else 1)
            nodes.append(node(op, inputs.tolist(), f"t{number}"))
            names.append(f"t{number}")
        unread = sorted(set(names[2:]) - {name for each in nodes for name in each.input})
        model, feeds = make_model(nodes, {"x": ("n", 3)}, unread, {"w": noise(1, 3)}), {"x": noise(2, 3)}
        # Without folding, the nodes on constants alone reach the provider too.
        options = kiln_options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(model, options, enable_fallback=0)
        assert_outputs_match(run(session, feeds), reference(model, feeds), 1e-4)
        assert set(assignment(session)[1]) <= {"Binarizer"}


def test_a_squeeze_whose_rank_can_change_is_left():
    nodes = [node("Neg", "x", "a"), node("Squeeze", "a", "b"), node("Abs", "b")]
    assert check(make_model(nodes, {"x": (2, 1)}), {"x": noise(2, 1)}) == ([["Abs", "Neg", "Squeeze"]], [])
    model = make_model(nodes, {"x": ("n", 1)})
    session = kiln_session(model)
    assert assignment(session) == ([["Neg"], ["Abs"]], ["Squeeze"])
    for rows in 1, 2:
        assert_outputs_match(run(session, {"x": noise(rows, 1)}), reference(model, {"x": noise(rows, 1)}))


def test_quantised_weights_go_with_the_part_that_uses_them(device):
    nodes = [
        node("DequantizeLinear", "packed scale", "w"),
        node("Neg", "x", "a"),
        node("ai.onnx.ml.Binarizer", "a", "b"),
        node("Mul", "b w"),
    ]
    model = onnx.load_from_string(make_model(nodes, {"x": ("n", 5)}, constants={"scale": np.float32(0.5)}))
    model.graph.initializer.append(helper.make_tensor("packed", TensorProto.INT4, [5], [-8, 7, 1, -2, 3]))
    result = check(model.SerializeToString(), {"x": noise(4, 5)}, device)
    assert result == ([["Neg"], ["DequantizeLinear", "Mul"]], ["Binarizer"])


def test_sequences_stay_inside_a_part_or_with_the_host():
    nodes = [node("Neg", "x", "a"), node("SplitToSequence", "a", "list"), node("SequenceAt", "list one")]
    feeds, constants = {"x": noise(3, 2)}, {"one": np.int64(1)}
    assert check(make_model(nodes, feeds, "y", constants), feeds) == ([["Neg", "SequenceAt", "SplitToSequence"]], [])
    session = kiln_session(make_model(nodes, feeds, "y list", constants))
    assert assignment(session) == ([["Neg"]], ["SequenceAt", "SplitToSequence"])
    np.testing.assert_array_equal(np.concatenate(session.run(["list"], feeds)[0]), -feeds["x"])


def loop_model(step, also_read=None):
    """ONNX Runtime loses a weight that only the body of its own Loop reads, when it compiles a model."""
    body = helper.make_graph(
        [node("MatMul", "h w", "p"), node("Add", "p bias", "s"), step, node("Identity", "go", "again")],
        "body",
        [value_info("i", (np.int64, [])), value_info("go", (bool, [])), value_info("h", ("n", 4))],
        [value_info("again", (bool, [])), value_info("next", ("n", 4))],
    )
    nodes = [node("Neg", "x", "start"), node("Loop", ["count", "", "start"], body=body)]
    if also_read:
        nodes = [*nodes, node("ai.onnx.ml.Binarizer", also_read, "b"), node("MatMul", "y b", "z")]
    model = make_model(nodes, {"x": ("n", 4), "bias": (4,), "count": (np.int64, [])}, constants={"w": noise(4, 4)})
    model = onnx.load_from_string(model)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    return model.SerializeToString(), {"x": noise(3, 4), "bias": noise(4), "count": np.array(5)}


def test_a_loop_is_claimed_whole(device):
    parts, left = check(*loop_model(node("Tanh", "s", "next")), device)
    assert (len(parts), left) == ((1, []) if CLAIMS_BODIES else (2, ["Loop"]))


def test_the_host_runs_a_loop_that_holds_a_node_of_its_own(device):
    parts, left = check(*loop_model(node("ai.onnx.ml.Binarizer", "s", "next")), device)
    assert (len(parts), left) == (2, ["Binarizer", "Loop"])


def test_an_initializer_that_is_also_an_input_can_be_replaced():
    model = make_model([node("Add", "x w")], {"x": (3,), "w": (3,)}, constants={"w": noise(3)})
    assert check(model, {"x": noise(3, seed=1)}) == ([["Add"]], [])
    check(model, {"x": noise(3, seed=1), "w": noise(3, seed=2)})


def test_kiln_and_the_host_share_a_weight(device):
    nodes = [node("Mul", "x w", "a"), node("Cast", "a", "text", to=TensorProto.STRING), node("Gather", "w i", "b")]
    nodes += [node("Reshape", "w shape", "c")]
    inputs = {"x": (6,), "i": (np.int64, []), "shape": (np.int64, ["rank"])}
    feeds = {"x": np.ones(6, np.float32), "i": np.array(2), "shape": np.array([2, 3])}
    parts, left = check(make_model(nodes, inputs, "text b c", {"w": np.arange(6, dtype=np.float32)}), feeds, device)
    assert (parts, left) == ([["Gather", "Mul"]], ["Cast", "Reshape"])


def test_external_weights(tmp_path):
    onnx.save(onnx.load_from_string(DENSE), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert check(tmp_path / "m.onnx", {"x": noise(2, 16)})[1] == []


# ---- Runs ----


def test_new_shapes_need_no_new_engine(capfd, device):
    session = logged_session(DENSE, device=device)
    assert builds(capfd) == 1
    for rows in 3, 0, 1, 50:
        feeds = {"x": noise(rows, 16)}
        assert_outputs_match(run(session, feeds), reference(DENSE, feeds))
    assert builds(capfd) == 0


def test_sizes_that_depend_on_data(device):
    model = make_model([node("NonZero", "x", "where"), node("Neg", "x")], {"x": ("n",)}, "where y")
    session = kiln_session(model, device)
    for values in [0, 3, 0, 1], [0, 0], [5] * 9:
        feeds = {"x": np.float32(values)}
        assert_outputs_match(run(session, feeds), reference(model, feeds))


def test_threads_share_a_session(device):
    session = kiln_session(DENSE, device)
    inputs = [{"x": noise(1 + i % 7, 16, seed=i)} for i in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for feeds, outputs in zip(inputs, pool.map(lambda feeds: run(session, feeds), inputs)):
            assert_outputs_match(outputs, {"y": np.maximum(feeds["x"] @ noise(16, 8), 0)})


def test_a_failed_run_names_its_cause_and_the_next_one_works(device):
    model = make_model(
        [node("Gather", "table i", name="lookup")], {"i": (np.int64, ["n"])}, constants={"table": noise(5, 2)}
    )
    session = kiln_session(model, device)
    with pytest.raises(Exception, match=r"lookup.*out of range"):
        session.run(None, {"i": np.array([1, 7])})
    np.testing.assert_array_equal(session.run(None, {"i": np.array([4])})[0], noise(5, 2)[4:])


def test_one_buffer_may_be_bound_as_input_and_output():
    session = kiln_session(make_model([node("Transpose", "x")], {"x": (3, 3)}))
    data = noise(3, 3)
    value, binding = onnxruntime.OrtValue.ortvalue_from_numpy(data), session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(data, noise(3, 3).T)


# ---- Options ----


def test_profiles_limit_the_shapes():
    session = kiln_session(DENSE, shapes="x=1x16:2x16:4x16;x=9x16;x=20x16:20x16:-1x16")
    for rows in 4, 9, 900:
        assert session.run(None, {"x": noise(rows, 16)})[0].shape == (rows, 8)
    with pytest.raises(Exception, match="profile"):
        session.run(None, {"x": noise(5, 16)})


def test_the_precision_reaches_kiln(cuda):
    session = kiln_session(DENSE, cuda, precision="fp16")
    assert_outputs_match(run(session, {"x": noise(4, 16)}), reference(DENSE, {"x": noise(4, 16)}), 2e-3)
    with pytest.raises(Exception, match="overflows float16"):
        session.run(None, {"x": noise(4, 16) * 1e6})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precison": "fp16"}, 'no option "precison".* precision'),
        ({"precision": "fp17"}, "fp17"),
        ({"device_id": 3}, "ask for the device cuda:3"),
        ({"user_compute_stream": "main"}, "address of a CUDA stream"),
        ({"shapes": "x=1x16:2x16"}, "NAME=MIN:OPT:MAX"),
        ({"shapes": "x=1x16:2x16:3x16:4x16"}, "NAME=MIN:OPT:MAX"),
        ({"shapes": "x=1x16:2:3x16"}, "NAME=MIN:OPT:MAX"),
        ({"shapes": "x=99999999999999999999x16"}, "NAME=MIN:OPT:MAX"),
        ({"shapes": "x=-1x16"}, "-1"),
        ({"shapes": "z=1x16"}, '"z", but the model has no such input'),
        ({"shapes": "x=1x17"}, "fixes the size at 16"),
    ],
)
def test_a_bad_option_is_refused(options, words):
    with pytest.raises(Exception, match=words):
        kiln_session(DENSE, **options)


# ---- Compiled models ----


def compile_model(folder, model, device="cpu", **options):
    (folder / "plain.onnx").write_bytes(model)
    compiler = onnxruntime.ModelCompiler(kiln_options(device), folder / "plain.onnx", **options)
    compiler.compile_to_file(str(folder / "compiled.onnx"))
    (folder / "plain.onnx").unlink()
    return folder / "compiled.onnx"


@pytest.mark.parametrize("embeds", [False, True])
def test_a_compiled_model_holds_its_engines(tmp_path, device, embeds):
    nodes = [
        node("MatMul", "x w", "a"),
        node("ai.onnx.ml.Binarizer", "a", "b"),
        node("Sub", "b a"),
        node("Neg", "b", "z"),
    ]
    model, feeds = make_model(nodes, {"x": ("n", 16)}, "z y", {"w": noise(16, 8)}), {"x": noise(5, 16)}
    path = compile_model(tmp_path, model, device, embed_compiled_data_into_model=embeds)
    assert len(list(tmp_path.glob("compiled_kiln_*.engine"))) == (0 if embeds else 2)
    assert not onnx.load(path).graph.initializer
    session = kiln_session(path, device)
    assert assignment(session) == ([["EPContext"]] * 2, ["Binarizer"])
    assert_outputs_match(run(session, feeds), reference(model, feeds))


def test_a_loop_in_a_compiled_model(tmp_path):
    for step in node("Tanh", "s", "next"), node("ai.onnx.ml.Binarizer", "s", "next"):
        model, feeds = loop_model(step, "w")
        path = compile_model(tmp_path, model)
        assert_outputs_match(run(kiln_session(path), feeds), reference(model, feeds))
        path.unlink()


def test_a_compiled_model_with_a_bad_engine_is_refused(tmp_path):
    path = compile_model(tmp_path, DENSE)
    (engine,) = tmp_path.glob("*.engine")
    with pytest.raises(Exception, match="give the model by its path"):
        kiln_session(path.read_bytes())
    kiln_session(path.read_bytes(), config={"ep.context_file_path": path})

    moved = onnx.load(path)
    next(a for a in moved.graph.node[0].attribute if a.name == "ep_cache_context").s = b"../other.engine"
    onnx.save(moved, tmp_path / "moved.onnx")
    with pytest.raises(Exception, match="must lie beside its model"):
        kiln_session(tmp_path / "moved.onnx")

    engine.write_bytes(make_model([node("Neg", "x")], {"x": (np.float64, ["n", 16])}))
    with pytest.raises(Exception, match="float64, unlike its node"):
        kiln_session(path).run(None, {"x": noise(1, 16)})
    engine.unlink()
    with pytest.raises(Exception, match="No such file"):
        kiln_session(path)


# ---- Registering and unloading ----


def test_register_lets_sessions_ask_by_name(tmp_path):
    (tmp_path / "m.onnx").write_bytes(DENSE)
    run_script(f"""
import os, numpy as np, onnxruntime as ort, pytest, kilnrt
from ort_sessions import assignment, session_options
os.chdir("{tmp_path}")
kilnrt.ort_provider.register(precision="fp17")
kilnrt.ort_provider.register(device="cpu", shapes="x=1x16:2x16:4x16")
assert ort.get_available_providers().count("{NAME}") == 1 and ort.get_available_providers()[0] == "{NAME}"

shared, x = session_options(), {{"x": np.ones((8, 16), np.float32)}}
shared.enable_profiling = True
narrow = ort.InferenceSession("m.onnx", shared, providers=ort.get_available_providers())
assert len(os.listdir()) == 2
wide = ort.InferenceSession("m.onnx", shared, providers=[("{NAME}", {{"shapes": "x=8x16"}})])
plain = ort.InferenceSession("m.onnx", shared)
assert narrow.get_providers()[0] == wide.get_providers()[0] == "{NAME}" not in plain.get_providers()
assert assignment(wide) == ([["MatMul", "Relu"]], [])
np.testing.assert_allclose(wide.run(None, x)[0], plain.run(None, x)[0], 1e-5)
with pytest.raises(Exception, match="profile"):
    narrow.run(None, x)
plain.set_providers(["{NAME}"])
narrow.set_providers(["CPUExecutionProvider"])
assert "{NAME}" in plain.get_providers() and narrow.run(None, x)

with pytest.raises(kilnrt.Error, match="no device cuda:70"):
    ort.InferenceSession("m.onnx", providers=["{NAME}"], provider_options=[{{"device": "cuda:70"}}], enable_fallback=0)
assert ort.InferenceSession("m.onnx", providers=[("{NAME}", {{"device": "cuda:70"}})]).get_providers()[0] != "{NAME}"
""")


def test_unloading_in_any_order(tmp_path, device):
    (tmp_path / "m.onnx").write_bytes(DENSE)
    run_script(f"""
import numpy as np, onnxruntime as ort
from ort_sessions import kiln_session
x = {{"x": np.ones((8, 16), np.float32)}}
for _ in range(2):
    kiln_session("{tmp_path}/m.onnx", "{device}").run(None, x)
    ort.unregister_execution_provider_library("{NAME}")
session = kiln_session("{tmp_path}/m.onnx", "{device}")
expected = session.run(None, x)[0]
ort.unregister_execution_provider_library("{NAME}")
np.testing.assert_array_equal(session.run(None, x)[0], expected)
del session
alive_at_exit = kiln_session("{tmp_path}/m.onnx", "{device}")
alive_at_exit.run(None, x)
""")


def test_each_gpu_is_a_device(tmp_path, request, cuda):
    if not request.config.getoption("--double"):
        pytest.skip("needs --double")
    (tmp_path / "m.onnx").write_bytes(make_model([node("Neg", "x")], {"x": (3,)}))
    script = f"""
import numpy as np, onnxruntime as ort, kilnrt
kilnrt.ort_provider.register()
devices = [device for device in ort.get_ep_devices() if device.ep_name == "{NAME}"]
assert [device.ep_metadata["device"] for device in devices] == ["cuda:0", "cuda:1", "cpu"]
options = ort.SessionOptions()
options.add_provider_for_devices(devices if {VERSION >= (1, 27)} else devices[:1], {{}})
first = ort.InferenceSession("{tmp_path}/m.onnx", options, enable_fallback=0)
second = ort.InferenceSession("{tmp_path}/m.onnx", providers=[("{NAME}", {{"device_id": 1}})], enable_fallback=0)
for number, session in enumerate([first, second]):
    assert session.get_input_memory_infos()[0].device_id == number
    assert session.run(None, {{"x": np.float32([1, 2, 3])}})[0].tolist() == [-1, -2, -3]
"""
    run_script(script, KILN_DOUBLE_GPUS="2")
