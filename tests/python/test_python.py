"""The package kilnrt."""

import gc
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import DIGITS, ROOT, assert_outputs_match, make_model, node, noise, reference, value_info
from onnx import helper

import kilnrt
import kilnrt.onnxruntime as ort
from kilnrt._serve_command import _engine_bytes

MODEL = DIGITS / "digits.onnx"
FEEDS = {"image": np.load(DIGITS / "images.npy")}


def identity(dtype, device="cpu"):
    return kilnrt.build(make_model([node("Identity", "x")], {"x": (dtype, ["n"])}), device)


def endless_loop():
    body = helper.make_graph(
        [node("Identity", "go", "go_on"), node("Sin", "value", "next")],
        "body",
        [value_info("step", (np.int64, [])), value_info("go", (np.bool_, [])), value_info("value", [1])],
        [value_info("go_on", (np.bool_, [])), value_info("next", [1])],
    )
    return make_model([node("Loop", ["", "always", "x"], body=body)], {"x": [1], "always": (np.bool_, [])})


class Foreign:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "source", [MODEL, str(MODEL), MODEL.read_bytes(), onnx.load(MODEL)], ids=lambda s: type(s).__name__
)
def test_sources(source):
    assert_outputs_match(kilnrt.build(source, "cpu").run(FEEDS), reference(MODEL, FEEDS))


def test_save_and_load(device, tmp_path):
    engine = kilnrt.build(MODEL, device, shapes={"image": ((1, 8, 8), (4, 8, 8), (16, 8, 8))})
    engine.save(tmp_path / "e")
    for source in (tmp_path / "e", engine.serialize()):
        loaded = kilnrt.load(source, device, exact=True)
        assert loaded.inputs == (("image", np.float32, (-1, 8, 8)),)
        assert loaded.profiles == [{"image": ((1, 8, 8), (4, 8, 8), (16, 8, 8))}]
        assert_outputs_match(loaded.run(FEEDS), engine.run(FEEDS), 0)


def test_output_shapes_and_a_profile_without_a_limit(device):
    model = make_model([node("Concat", "x x", axis=0), node("NonZero", "x", "found")], {"x": ["n"]}, "y found")
    engine = kilnrt.load(kilnrt.build(model, device, shapes={"x": ([2], [5], [-1])}).serialize(), device)
    assert engine.profiles == [{"x": ((2,), (5,), (-1,))}]
    assert engine.run({"x": noise(900)})["y"].shape == (1800,)
    assert engine.output_shapes({"x": [900]}) == {"y": (1800,), "found": (1, -1)}
    for wrong, words in [({}, 'input "x" is missing'), ({"z": [2]}, 'no input "z"'), ({"x": [1]}, '"x"')]:
        with pytest.raises(kilnrt.Error, match=words):
            engine.output_shapes(wrong)


def test_results_are_not_reused(device):
    engine = identity(np.float32, device)
    first, second = engine.run({"x": noise(3)})["y"], engine.run({"x": noise(3, seed=1)})["y"]
    np.testing.assert_array_equal([first, second], [noise(3), noise(3, seed=1)])


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        (noise(8)[::2], np.float32),
        (noise(4).astype(">f4"), np.float32),
        (np.frombuffer(bytes(1) + noise(4).tobytes(), np.float32, offset=1), np.float32),
        (np.array([0.1, np.nan]), np.float32),
        ([1, 2], np.float32),
        ([np.nan, 2], np.float16),
        (np.array([-5], np.int32), np.int64),
        (np.array([5], np.longlong), np.int64),
        (np.array([1.5], ml_dtypes.bfloat16), ml_dtypes.bfloat16),
        (np.array([-3], ml_dtypes.int4), ml_dtypes.int4),
        (np.array([3], ml_dtypes.float8_e4m3fn), ml_dtypes.float8_e4m3fn),
        (np.zeros(0, np.float32), np.float32),
    ],
)
def test_conversions(given, dtype):
    result = identity(dtype).run({"x": given})["y"]
    assert result.dtype == dtype
    np.testing.assert_array_equal(result.astype(float), np.asarray(given).astype(dtype).astype(float))


@pytest.mark.parametrize(
    ("feeds", "dtype", "words"),
    [
        ({"x": np.array([2**40])}, np.int32, "cannot hold its value 1099511627776"),
        ({"x": np.array([-1])}, np.uint64, "cannot hold its value -1"),
        ({"x": np.array([1e300])}, np.float32, "cannot hold"),
        ({"x": [np.nan]}, np.int64, "cannot hold its value nan"),
        ({"x": noise(2)}, np.int64, '"x" is float32, but the engine takes int64'),
        ({"x": "text"}, np.float32, "the engine takes float32"),
        ({"x": [[1], [1, 2]]}, np.float32, "not an array"),
        ({"x": noise(2, 2)}, np.float32, '"x"'),
        ({"x": np.zeros((1,) * 20, np.float32)}, np.float32, "dimensions"),
        ({"xx": noise(2)}, np.float32, 'did you mean "x"'),
        ({}, np.float32, '"x" is missing'),
        (noise(2), np.float32, "must be a dict"),
    ],
)
def test_wrong_inputs(feeds, dtype, words):
    engine = identity(dtype)
    with pytest.raises(kilnrt.Error, match=words):
        engine.run(feeds)
    assert engine.run({"x": np.ones(1, dtype)})["y"] == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "fp61"}, "fp61"),
        ({"device": "tpu"}, "tpu"),
        ({"shapes": {"image": ((1, 8, 8), (2, 8, 8))}}, "min, opt, max"),
        ({"shapes": {"image": ((1, 8), (2, 8, 8), (3, 8, 8))}}, "differ in rank"),
        ({"shapes": {"image": (2**70, 8, 8)}}, "malformed"),
        ({"shapes": {"imgae": (1, 8, 8)}}, 'did you mean "image"'),
        ({"types": {"image": complex}}, "complex128"),
        ({"treads": 2}, 'did you mean "threads"'),
        ({"calibration_cache": "absent"}, "cannot read absent"),
    ],
)
def test_wrong_options(options, words):
    with pytest.raises(kilnrt.Error, match=words):
        kilnrt.build(MODEL, **options)


def test_errors_have_codes_and_can_be_pickled():
    with pytest.raises(kilnrt.Error) as caught:
        kilnrt.load("absent")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.code) == (str(caught.value), kilnrt.ErrorCode.IO_ERROR)


def test_given_outputs_and_dlpack(device):
    engine, y = identity(np.float32, device), np.zeros(4, np.float32)
    assert engine.run({"x": noise(4)}, outputs={"y": y})["y"] is y
    np.testing.assert_array_equal(y, noise(4))
    engine.run({"x": Foreign(noise(4, dtype=np.float64, seed=1))}, outputs={"y": Foreign(y)})
    np.testing.assert_array_equal(y, noise(4, seed=1))
    for wrong, words in [(y[:1], r"shape \[1\]"), (y.astype(float), "float64"), (noise(8)[::2], "contiguous")]:
        with pytest.raises(kilnrt.Error, match=f'output "y".*{words}'):
            engine.run({"x": noise(4)}, outputs={"y": wrong})
    with pytest.raises(kilnrt.Error, match="outputs must be a dict"):
        engine.run({"x": noise(4)}, y)


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_bound_arrays(device, wrap):
    model = make_model([node("Sub", "a b"), node("NonZero", "a", "found")], {"a": ["n"], "b": ["n"]}, "y found")
    context = kilnrt.Context(kilnrt.build(model, device))
    a, b, y = np.zeros(3, np.float32), noise(3), np.zeros(3, np.float32)
    unbound = sys.getrefcount(a)
    context.bind({"a": wrap(a), "b": wrap(b)}, {"y": wrap(y)})
    for count in range(3):
        a[count] = 1
        assert context.run()["found"].shape == (1, count + 1)
        np.testing.assert_array_equal(y, a - b)
    context.run({"b": a})
    assert not y.any()
    other = context.run(outputs={"y": np.zeros(3, np.float32)})["y"]
    np.testing.assert_array_equal([other, y], [a - b, [0, 0, 0]])
    with pytest.raises(kilnrt.Error, match=r'output "y" has shape \[3\], but .* is \[2\]'):
        context.run({"a": a[:2], "b": b[:2]})
    context.bind()
    assert sys.getrefcount(a) == unbound
    with pytest.raises(kilnrt.Error, match='input "a" is missing'):
        context.run()


@pytest.mark.parametrize(
    ("wrong", "words"), [(noise(8)[::2], "contiguous"), ([1.0], "contiguous"), (np.zeros(4), "is float64")]
)
def test_a_bound_input_is_never_a_copy(wrong, words):
    with pytest.raises(kilnrt.Error, match=f'input "x".*{words}'):
        kilnrt.Context(identity(np.float32)).bind({"x": wrong})


def test_outputs_stay_on_the_gpu(cuda):
    engine = kilnrt.build(make_model([node("Neg", "x"), node("NonZero", "x", "found")], {"x": [3]}, "y found"), cuda)
    x = kilnrt.DeviceArray(engine._native, (3,), np.dtype(np.float32))
    engine.run({"x": np.float32([1, 0, 2])}, {"y": x})
    outputs = engine.run({"x": x})
    assert [type(array) for array in outputs.values()] == [kilnrt.DeviceArray] * 2
    assert [np.asarray(array).tolist() for array in outputs.values()] == [[1, 0, 2], [[0, 2]]]


def test_a_read_only_array_is_no_output():
    y = np.frombuffer(bytes(16), np.float32)
    with pytest.raises(kilnrt.Error, match="writable"):
        identity(np.float32).run({"x": noise(4)}, {"y": y})
    assert not y.any()


@pytest.mark.slow
def test_tensors_of_pytorch():
    import torch

    engine, y = identity(np.float32), torch.zeros(4)
    x = torch.arange(8.0)
    for given in (x[4:], x[::2], x[:4].double(), x[1:5].clone().requires_grad_(), torch.nn.Parameter(x[:4])):
        assert engine.run({"x": given}, {"y": y})["y"] is y
        assert y.tolist() == given.tolist()
    for wrong, words in [(x[::2], "contiguous"), (y.int(), "is int32"), (x, "has shape")]:
        with pytest.raises(kilnrt.Error, match=words):
            engine.run({"x": noise(4)}, {"y": wrong})
    with pytest.raises(kilnrt.Error, match='input "x"'):
        engine.run({"x": y.to_sparse()})


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_sizes_that_depend_on_data_and_an_input_that_is_an_output(device, wrap):
    engine = kilnrt.build(make_model([node("NonZero", "x")], {"x": [3]}, "y x"), device)
    for x in np.array([[0, 1, 0], [1, 2, 3], [0, 0, 0]], np.float32):
        assert_outputs_match(engine.run({"x": wrap(x)}), {"y": np.array(np.nonzero(x)), "x": x})


def test_sizes_that_depend_on_data_in_a_model_without_inputs():
    nodes = [node("RandomUniform", [], "random", shape=[20]), node("Round", "random", "bits"), node("NonZero", "bits")]
    engine = kilnrt.build(make_model(nodes, {}, "y bits"), "cpu")
    for _ in range(5):
        outputs = engine.run({})
        assert outputs["y"].tolist() == [np.flatnonzero(outputs["bits"]).tolist()]


def test_enqueue_needs_no_buffer_for_an_output_that_is_an_input():
    context = kilnrt.Context(kilnrt.build(make_model([node("Neg", "x")], {"x": [3]}, "y x"), "cpu"))
    x, y = noise(3), np.zeros(3, np.float32)
    context.enqueue({"x": x}, {"y": y})
    context.synchronize()
    np.testing.assert_array_equal(y, -x)
    with pytest.raises(kilnrt.Error, match='needs a buffer for output "y"'):
        context.enqueue({"x": x}, {})


def test_threads_share_an_engine(device):
    engine = identity(np.float32, device)
    with ThreadPoolExecutor(4) as pool:
        for size, result in enumerate(pool.map(lambda size: engine.run({"x": noise(size)}), range(100))):
            np.testing.assert_array_equal(result["y"], noise(size))


def test_runs_leak_no_objects():
    engine, x = identity(np.float32), noise(4)
    runs = [lambda: engine.run({"x": x}), lambda: engine.run({"x": Foreign(x)}), lambda: kilnrt.Context(engine)]
    counts = []
    for _ in range(3):
        for run in runs * 500:
            run()
        gc.collect()
        counts.append((sys.getallocatedblocks(), sys.getrefcount(x)))
    assert counts[2][0] - counts[1][0] < 100
    assert counts[2][1] == counts[1][1]


def test_time_limit_and_cancel():
    engine, feeds = kilnrt.build(endless_loop(), "cpu"), {"x": noise(1), "always": np.array(True)}
    with pytest.raises(kilnrt.Error, match="time limit"):
        engine.run(feeds, time_limit=0.05)
    context = kilnrt.Context(engine, time_limit=60)
    threading.Timer(0.2, context.cancel).start()  # runs only if the GIL is free
    with pytest.raises(kilnrt.Error, match="cancelled"):
        context.run(feeds)


def test_ctrl_c_ends_a_run(tmp_path):
    (tmp_path / "m.onnx").write_bytes(endless_loop())
    script = f"""
import kilnrt, numpy, os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
engine = kilnrt.build("m.onnx", "cpu")
threading.Timer(0.2, os.kill, [os.getpid(), {signal.SIGINT}]).start()
try:
    engine.run(dict(x=numpy.ones(1, "f"), always=numpy.array(True)))
except KeyboardInterrupt:
    print(engine.run(dict(x=numpy.ones(1, "f"), always=numpy.array(False)))["y"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, timeout=60) == b"[1.]\n"


def test_ctrl_c_ends_a_build(caplog):
    class Interrupt(logging.Handler):
        def emit(self, record):
            os.kill(os.getpid(), signal.SIGINT)

    logger, before = logging.getLogger("kilnrt"), signal.signal(signal.SIGINT, signal.default_int_handler)
    logger.addHandler(handler := Interrupt())
    try:
        with caplog.at_level(logging.DEBUG, "kilnrt"), pytest.raises(KeyboardInterrupt):
            kilnrt.build(MODEL, "cpu")
    finally:
        logger.removeHandler(handler)
        signal.signal(signal.SIGINT, before)


def test_verbose_names_the_layers(capsys):
    kilnrt.build(MODEL, "cpu", verbose=True)
    assert "hidden" in capsys.readouterr().err


def test_calibration_takes_a_generator_and_passes_on_its_exception():
    def samples(then=None):
        yield from ({"image": image[None].astype(float)} for image in FEEDS["image"])
        if then:
            raise then

    engine = kilnrt.build(MODEL, "cpu", "int8", calibration=samples())
    assert_outputs_match(engine.run(FEEDS), reference(MODEL, FEEDS), 0.05)
    again = kilnrt.build(MODEL, "cpu", "int8", calibration_cache=engine.calibration_cache())
    assert_outputs_match(again.run(FEEDS), reference(MODEL, FEEDS), 0.05)
    assert again.calibration_cache().splitlines()[1:] == engine.calibration_cache().splitlines()[1:]
    with pytest.raises(LookupError, match="mine"):
        kilnrt.build(MODEL, "cpu", "int8", calibration=samples(LookupError("mine")))


def test_samples_have_the_types_that_were_asked_for():
    feeds = {"image": FEEDS["image"].astype(np.uint8)}
    engine = kilnrt.build(MODEL, "cpu", "int8", types={"image": np.uint8}, calibration=[feeds])
    assert_outputs_match(engine.run(feeds), reference(MODEL, FEEDS), 0.05)


def test_a_cluster_gets_an_engine_as_it_was_tuned(tmp_path, caplog):
    saved = ROOT / "tests/fixtures/format-1.engine"
    assert _engine_bytes(saved, "auto", runs_elsewhere=True) == saved.read_bytes()
    assert not caplog.records
    built = kilnrt.load(_engine_bytes(MODEL, "auto", runs_elsewhere=True), "cpu", exact=True)
    assert_outputs_match(built.run(FEEDS), reference(MODEL, FEEDS))
    with pytest.raises(kilnrt.Error, match="absent"):
        _engine_bytes(tmp_path / "absent", "auto", runs_elsewhere=True)


def test_compare():
    report = kilnrt.compare(MODEL.read_bytes(), [FEEDS], "cpu", "fp16")
    assert report["passed"]
    assert 0 < report["outputs"][1]["error"] < 1e-2


def test_onnxruntime_session():
    session = ort.InferenceSession(
        MODEL, ort.SessionOptions(), providers=["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    assert session.get_inputs() == [ort.NodeArg("image", "tensor(float)", ["batch", 8, 8])]
    assert [output.type for output in session.get_outputs()] == ["tensor(int64)", "tensor(float)"]
    expected = reference(MODEL, FEEDS)
    assert_outputs_match(dict(zip(expected, session.run(None, FEEDS))), expected)
    assert [array.shape for array in session.run(["probabilities"], FEEDS)] == [(16, 10)]
    assert ort.InferenceSession(MODEL, providers=["CPUExecutionProvider"]).get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(kilnrt.Error, match='did you mean "digit"'):
        session.run(["digits"], FEEDS)
