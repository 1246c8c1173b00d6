"""Shapes, profiles, buffers, checked mode and cancellation, through the Python package."""

import functools
import itertools
import os
import signal
import subprocess
import threading

import numpy as np
import pytest
from helpers import BUILD, assert_outputs_match, check_model, kiln, make_model, node, noise, reference, value_info
from onnx import helper

import kilnrt


def perceptron(batch="batch"):
    nodes = [node("MatMul", "x w", "h"), node("Relu", "h", "r"), node("MatMul", "r v", "s"), node("Softmax", "s")]
    return make_model(nodes, {"x": (batch, 16)}, constants={"w": noise(16, 32), "v": noise(32, 10)})


def endless_loop():
    body = helper.make_graph(
        [node("Identity", "go", "again"), node("Sin", "value", "next")],
        "body",
        [value_info("i", (np.int64, ())), value_info("go", (bool, ())), value_info("value", (4,))],
        [value_info("again", (bool, ())), value_info("next", (4,))],
    )
    return make_model([node("Loop", ["", "yes", "x"], body=body)], {"x": (4,)}, constants={"yes": True})


def test_one_engine_takes_any_shape_in_any_order(device):
    model = perceptron()
    engine = kilnrt.build(model, device)
    for batch in (3, 1, 40, 0, 3, 3, 3, 200, 1):
        feeds = {"x": noise(batch, 16)}
        assert_outputs_match(engine.run(feeds), reference(model, feeds))


def test_the_first_profile_that_holds_the_shapes_is_used(device):
    model = perceptron()
    engine = kilnrt.build(model, device, shapes=[{"x": (2, 16)}, {"x": ((8, 16), (9, 16), (12, 16))}])
    assert engine.inputs[0].shape == (-1, 16)
    for batch in (2, 12, 8, 2):
        feeds = {"x": noise(batch, 16)}
        assert_outputs_match(engine.run(feeds), reference(model, feeds))
    with pytest.raises(kilnrt.Error, match=r'"x" has the shape \[5, 16\].*profile: \[2, 16\] or \[8..12, 16\]'):
        engine.run({"x": noise(5, 16)})


def test_profiles_share_their_weights():
    one = kilnrt.build(perceptron(), "cpu", shapes={"x": (64, 16)})
    two = kilnrt.build(perceptron(), "cpu", shapes=[{"x": (64, 16)}, {"x": (65, 16)}])
    assert two.describe()["memory"]["weight_bytes"] == one.describe()["memory"]["weight_bytes"] > 0


@pytest.mark.parametrize(
    ("shape", "words"),
    [((2, 15), r"\[2, 15\], but the model takes \[batch.*, 16\]"), ((16,), r"\[16\], but the model")],
)
def test_a_wrong_shape_is_named(shape, words):
    with pytest.raises(kilnrt.Error, match=f'input "x" has the shape {words}'):
        kilnrt.build(perceptron(), "cpu").run({"x": noise(*shape)})


def test_sizes_that_must_agree_name_their_node():
    model = make_model([node("MatMul", "a b", name="product")], {"a": (2, "k"), "b": ("j", 2)})
    engine = kilnrt.build(model, "cpu")
    with pytest.raises(kilnrt.Error, match=r'node "product" \(MatMul\).* 3 .* 4 '):
        engine.run({"a": noise(2, 3), "b": noise(4, 2)})
    assert engine.run({"a": noise(2, 3), "b": noise(3, 2)})["y"].shape == (2, 2)


def test_unaligned_buffers_are_staged():
    model = perceptron(3)
    x, y = np.zeros(49, np.float32)[1:].reshape(3, 16), np.zeros(31, np.float32)[1:].reshape(3, 10)
    x[:] = noise(3, 16)
    kilnrt.build(model, "cpu").run({"x": x}, {"y": y})
    assert_outputs_match({"y": y}, reference(model, {"x": x}))


def test_inputs_and_outputs_take_other_types(device):
    model = perceptron(3)
    engine = kilnrt.build(model, device, types={"x": np.uint8, "y": np.float16})
    x = np.arange(48, dtype=np.uint8).reshape(3, 16) % 3
    expected = {"y": reference(model, {"x": x.astype(np.float32)})["y"].astype(np.float16)}
    for each in (engine, kilnrt.load(engine.serialize(), device)):
        assert_outputs_match(each.run({"x": x}), expected, 1e-3)
    with pytest.raises(kilnrt.Error, match='did you mean "x"'):
        kilnrt.build(model, device, types={"X": np.uint8})


@pytest.mark.parametrize("index", [5, -6, 2**40])
@pytest.mark.parametrize("operator", ["Gather", "ScatterElements"])
def test_an_index_out_of_range_names_its_node(device, operator, index):
    inputs = "x i" if operator == "Gather" else "x i u"
    nodes = [node(operator, inputs, "g", name="lookup"), node("Neg", "g")]
    engine = kilnrt.build(make_model(nodes, {"x": (5,), "i": (np.int64, (2,))}, constants={"u": noise(2)}), device)
    with pytest.raises(kilnrt.Error, match=rf'node "lookup" \({operator}\): an index .* out of range'):
        engine.run({"x": noise(5), "i": np.array([0, index])})
    assert np.isfinite(engine.run({"x": noise(5), "i": np.array([0, -5])})["y"]).all()


def test_activations_stay_near_the_live_peak():
    widths = [64, 512, 32, 256, 256, 1024, 16, 128, 64]
    constants = {f"w{i}": noise(a, b) for i, (a, b) in enumerate(itertools.pairwise(widths))}
    nodes = [node("MatMul", f"h{i} w{i}", f"h{i + 1}") for i in range(len(constants))]
    memory = kilnrt.build(make_model(nodes, {"h0": (256, 64)}, constants=constants), "cpu").describe()["memory"]
    assert 0 < memory["activation_bytes"] <= 1.2 * memory["live_peak_bytes"]


def test_running_out_of_memory_names_the_largest_users():
    nodes = [node("MatMul", "a b", "huge"), node("CumSum", "huge axis", "sums"), node("ReduceMax", "sums")]
    model = make_model(nodes, {"a": ("n", 2), "b": (2, "n")}, constants={"axis": np.int64(1)})
    with pytest.raises(kilnrt.Error, match=r'out of memory .* \d+ bytes .* needed, and \d+ .* free.*"huge" \(16.0 TiB'):
        kilnrt.build(model, "cpu").run({"a": noise(2**21, 2), "b": noise(2, 2**21)})


def test_checked_mode_gives_the_same_answers(device):
    engine = kilnrt.build(perceptron(), device)
    context = kilnrt.Context(engine, check=True)
    for batch in (5, 5, 0, 2):
        feeds = {"x": noise(batch, 16)}
        assert_outputs_match(context.run(feeds), engine.run(feeds), 0)


@pytest.mark.parametrize(("value", "kind"), [(-1, "a NaN"), (0, "an infinity")])
def test_checked_mode_names_the_first_layer_that_is_not_finite(device, value, kind):
    nodes = [node("Log", "x", "l", name="culprit"), node("CumSum", "l axis", "c", name="later"), node("Neg", "c")]
    engine = kilnrt.build(make_model(nodes, {"x": (3,)}, constants={"axis": np.int64(0)}), device)
    with pytest.raises(kilnrt.Error, match=rf'output "y" has {kind}; the first to make {kind} .*"culprit" \(Log\)'):
        engine.run({"x": np.array([1, value, 2], np.float32)}, check=True)


def test_checked_mode_blames_an_input_that_has_a_nan():
    with pytest.raises(kilnrt.Error, match='input "x" already has a NaN'):
        kilnrt.build(perceptron(), "cpu").run({"x": np.full((1, 16), np.nan, np.float32)}, check=True)


def test_a_time_limit_ends_an_endless_loop(device):
    context = kilnrt.Context(kilnrt.build(endless_loop(), device), time_limit=0.05)
    for _ in range(2):
        with pytest.raises(kilnrt.Error, match=r"time limit of 0\.05 s"):
            context.run({"x": noise(4)})


def test_another_thread_cancels_an_endless_loop(device):
    context, finished = kilnrt.Context(kilnrt.build(endless_loop(), device)), threading.Event()

    def cancel():
        while not finished.wait(0.01):
            context.cancel()

    thread = threading.Thread(target=cancel)
    thread.start()
    try:
        with pytest.raises(kilnrt.Error, match="the run was cancelled"):
            context.run({"x": noise(4)})
    finally:
        finished.set()
        thread.join()


def test_an_earlier_cancellation_is_forgotten():
    context = kilnrt.Context(kilnrt.build(perceptron(), "cpu"))
    context.cancel()
    assert context.run({"x": noise(1, 16)})["y"].shape == (1, 10)


def test_ctrl_c_ends_an_endless_loop(tmp_path):
    (tmp_path / "model.onnx").write_bytes(endless_loop())
    np.savez(tmp_path / "inputs.npz", x=noise(4))
    command = [BUILD / "kiln", "run", "model.onnx", "--inputs", "inputs.npz", "--device", "cpu"]
    # Tests that a shell has put in the background pass on that SIGINT is to be ignored.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL, preexec_fn=heed) as process:
        try:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.3)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) != 0
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n <!DOCTYPE html><html></html>", "HTML page"),
        (b"PK\x03\x04archive/data.pkl", "PyTorch checkpoint"),
        (b"ftrt\xed\0\0\0", "TensorRT engine"),
    ],
)
def test_other_kinds_of_file_are_named(tmp_path, content, words):
    (tmp_path / "model.onnx").write_bytes(content)
    assert words in kiln("build", tmp_path / "model.onnx", "-o", tmp_path / "out", status=1).stderr


def test_a_build_needs_no_workspace(device):
    engine = check_model(perceptron(3), {"x": noise(3, 16)}, device, workspace=0)
    assert engine.describe()["options"]["workspace"] == "0"


def test_no_name_from_a_model_reaches_a_kernel(tmp_path):
    def marked(name):
        return f'*/"\n#error MARK{name}'

    x, i, w, rows, h, y = map(marked, ("x", "i", "w", "rows", "h", "y"))
    nodes = [
        node("Gather", [x, i], [rows], name=marked("gather")),
        node("MatMul", [rows, w], [h], name=marked("product")),
        node("Softmax", [h], [y], name=marked("softmax")),
    ]
    model = make_model(nodes, {x: (marked("n"), 16), i: (np.int64, (marked("k"),))}, constants={w: noise(16, 8)})
    (tmp_path / "model.onnx").write_bytes(model)
    dump = tmp_path / "dump"
    dump.mkdir()
    command = [BUILD / "kiln", "build", "model.onnx", "-o", "model.engine", "--arch", "sm_75"]
    settings = os.environ | {"KILN_CUDA_DUMP": str(dump), "KILN_CACHE_DIR": str(tmp_path)}
    process = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True, check=False)
    if "Install NVRTC" in process.stderr:
        pytest.skip("needs NVRTC")
    assert process.returncode == 0, process.stderr
    assert len(list(dump.iterdir())) >= 4
    assert not [file for file in dump.iterdir() if b"MARK" in file.read_bytes()]
