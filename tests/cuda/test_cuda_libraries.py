"""The tactics of cuBLASLt and cuDNN. Forcing one has the tuner check all its choices against the generic tactic."""

import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import BUILD, assert_outputs_match, make_model, node, noise, reference
from onnx import TensorProto

import kilnrt

pytestmark = pytest.mark.usefixtures("cuda")
TOLERANCES = {"fp32": 2e-5, "tf32": 2e-3, "fp16": 3e-3, "bf16": 3e-2}
TO_CHANNELS_LAST = node("Transpose", "c", "p", perm=[0, 2, 3, 1])
EPILOGUES = {
    "none": [node("Identity", "p")],
    "bias": [node("Add", "p bias")],
    "bias_relu": [node("Add", "p bias", "b"), node("Relu", "b")],
    "residual_relu": [node("Add", "p bias", "b"), node("Add", "b residual", "r"), node("Relu", "r")],
    "gelu_tanh": [node("Add", "p bias", "b"), node("Gelu", "b", approximate="tanh")],
    "generated": [node("Add", "p bias", "b"), node("Sigmoid", "b", "s"), node("Mul", "s b")],
}


every_epilogue = pytest.mark.parametrize(
    ("epilogue", "precision"),
    [*((name, precision) for name in EPILOGUES for precision in ("fp32", "fp16")), ("bias", "tf32"), ("bias", "bf16")],
)


def check_tactic(monkeypatch, tactic, model, feeds, precision="fp32", **options):
    monkeypatch.setenv("KILN_DOUBLE_CUBLASLT", "1")
    monkeypatch.setenv("KILN_TACTIC", tactic)
    engine = kilnrt.build(model, device="cuda", precision=precision, verbose=True, disable="chains", **options)
    assert f'"{tactic}' in json.dumps([layer["tactic"] for layer in engine.describe()["layers"]])
    monkeypatch.delenv("KILN_TACTIC")
    loaded = kilnrt.load(engine.serialize(), device="cuda", exact=True)
    outputs = engine.run(feeds)
    assert_outputs_match(outputs, reference(model, feeds), TOLERANCES[precision])
    for _ in range(3):  # directly, while recording, and from the graph
        assert_outputs_match(loaded.run(feeds), outputs, tolerance=0)
    return engine


def with_epilogue(product, epilogue, x, w, result_shape, precision="fp32"):
    """Under fp16 the residual and the result are float16, as they are in the middle of a model."""
    stored, code = (np.float16, TensorProto.FLOAT16) if precision == "fp16" else (np.float32, TensorProto.FLOAT)
    nodes, feeds, constants = [*product], {"x": x}, {"w": w}
    if "residual" in epilogue:
        feeds["skip"] = noise(*result_shape, dtype=stored)
        nodes.append(node("Cast", "skip", "residual", to=TensorProto.FLOAT))
    if epilogue != "none":
        constants["bias"] = noise(result_shape[-1])
    nodes += [*EPILOGUES[epilogue], node("Cast", "y", "result", to=code)]
    return make_model(nodes, feeds, constants=constants), feeds


@every_epilogue
def test_matmul(monkeypatch, epilogue, precision):
    x, w = noise(3, 50, 256), noise(256, 96) / 16
    model, feeds = with_epilogue([node("MatMul", "x w", "p")], epilogue, x, w, (3, 50, 96), precision)
    engine = check_tactic(monkeypatch, "cublaslt", model, feeds, precision)
    assert (b"finish" in engine.serialize()) == (epilogue == "generated" or "relu" in epilogue)


@pytest.mark.parametrize("left_order", [[0, 1, 2], [0, 2, 1]])
@pytest.mark.parametrize("right_order", [[0, 1, 2], [0, 2, 1]])
def test_batched_matmul_of_odd_sizes(monkeypatch, left_order, right_order):
    feeds = {"a": noise(5, 33, 21).transpose(left_order).copy(), "b": noise(5, 21, 19).transpose(right_order).copy()}
    nodes = [node("Transpose", "a", "l", perm=left_order), node("Transpose", "b", "r", perm=right_order)]
    check_tactic(monkeypatch, "cublaslt", make_model([*nodes, node("MatMul", "l r")], feeds), feeds)


@pytest.mark.parametrize("typical", [1, 64])
def test_matmul_with_dynamic_rows(monkeypatch, typical):
    nodes = [node("MatMul", "x w", "p"), *EPILOGUES["bias_relu"]]
    model = make_model(nodes, {"x": ("rows", 128)}, constants={"w": noise(128, 64), "bias": noise(64)})
    shapes = {"x": ((1, 128), (typical, 128), (4096, 128))}
    engine = check_tactic(monkeypatch, "cublaslt", model, {"x": noise(typical, 128)}, shapes=shapes)
    for rows in (1, 2, 7, 4095):
        feeds = {"x": noise(rows, 128)}
        assert_outputs_match(engine.run(feeds), reference(model, feeds))


def test_integer_matmul(monkeypatch):
    feeds = {"x": (noise(64, 128) * 30).astype(np.int8)}
    model = make_model([node("MatMulInteger", "x w")], feeds, constants={"w": (noise(128, 64) * 30).astype(np.int8)})
    check_tactic(monkeypatch, "cublaslt", model, feeds)


@pytest.mark.gpu
@every_epilogue
def test_convolution(monkeypatch, epilogue, precision):
    x, w = noise(2, 32, 14, 14), noise(64, 32, 3, 3) / 16
    convolution = [node("Conv", "x w", "c", pads=[1] * 4), TO_CHANNELS_LAST]
    model, feeds = with_epilogue(convolution, epilogue, x, w, (2, 14, 14, 64), precision)
    check_tactic(monkeypatch, "cudnn_conv", model, feeds, precision)


@pytest.mark.parametrize(
    ("tactic", "operator", "x", "w"),
    [
        ("cublaslt", "MatMul", (3, 20, 64), (64, 32)),
        ("cublaslt", "MatMul", (3, 20, 64), (3, 64, 32)),
        ("cublaslt", "Conv", (2, 64, 5, 7), (32, 64, 1, 1)),
        pytest.param("cudnn_conv", "Conv", (2, 32, 9, 7), (32, 32, 3, 3), marks=pytest.mark.gpu),
    ],
)
def test_sums_beyond_float16_that_the_epilogue_brings_back(monkeypatch, tactic, operator, x, w):
    feeds = {"x": np.round(noise(*x) * 100), "d": np.float32([1000])}
    nodes = [node(operator, "x w", "p"), node("Div", "p d")]
    model = make_model(nodes, feeds, constants={"w": np.round(noise(*w) * 100)})
    assert np.abs(reference(model, feeds)["y"]).max() > 100
    check_tactic(monkeypatch, tactic, model, feeds, "fp16")


def test_pointwise_convolution(monkeypatch):
    convolution = [node("Conv", "x w", "c"), TO_CHANNELS_LAST]
    model, feeds = with_epilogue(convolution, "bias_relu", noise(2, 64, 7, 9), noise(32, 64, 1, 1), (2, 7, 9, 32))
    check_tactic(monkeypatch, "cublaslt", model, feeds)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("operator", "x", "w", "attributes"),
    [
        ("Conv", (3, 16, 50), (32, 16, 5), {"pads": [2, 2], "dilations": [2]}),
        ("Conv", (1, 16, 6, 9, 8), (16, 16, 3, 3, 3), {"pads": [1] * 6}),
        ("Conv", (2, 16, 16, 16), (32, 16, 3, 3), {"pads": [1] * 4, "strides": [2, 2]}),
        ("Conv", (2, 16, 16, 16), (32, 16, 3, 3), {"pads": [0, 0, 1, 1], "strides": [2, 2]}),
        ("Conv", (2, 128, 8, 8), (64, 64, 3, 3), {"group": 2}),
        ("ConvTranspose", (2, 16, 7, 9), (16, 24, 4, 4), {"pads": [1] * 4, "strides": [2, 2]}),
        ("ConvTranspose", (2, 32, 7, 9), (32, 8, 3, 3), {"group": 2, "strides": [2, 2]}),
    ],
)
def test_convolution_shapes(monkeypatch, operator, x, w, attributes):
    feeds = {"x": noise(*x)}
    model = make_model([node(operator, "x w", **attributes)], feeds, constants={"w": noise(*w)})
    check_tactic(monkeypatch, "cudnn_conv", model, feeds)


@pytest.mark.gpu
def test_attention(monkeypatch):
    feeds = {name: noise(2, 4, 80, 64, dtype=np.float16, seed=seed) for seed, name in enumerate("qkv")}
    nodes = [
        node("Transpose", "k", "keys", perm=[0, 1, 3, 2]),
        node("MatMul", "q keys", "products"),
        node("Mul", "products scale", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights v"),
    ]
    model = make_model(nodes, feeds, constants={"scale": np.float16(0.125)})
    check_tactic(monkeypatch, "cudnn_attention", model, feeds, "fp16")


@pytest.mark.gpu
def test_a_saved_engine_loads_only_the_driver(tmp_path):
    model = make_model([node("MatMul", "x w")], {"x": (64, 64)}, constants={"w": noise(64, 64)})
    kilnrt.build(model, device="cuda", disable=["cublaslt"]).save(tmp_path / "own.engine")
    script = "import kilnrt; engine = kilnrt.load('own.engine', 'cuda'); print(open('/proc/self/maps').read())"
    maps = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert [name for name in ("libcuda.", "libnvrtc", "libcublas", "libcudnn") if name in maps.stdout] == ["libcuda."]


@pytest.mark.gpu
def test_host_side_on_a_real_gpu():
    process = subprocess.run([BUILD / "unit/test_gpu_host", "real"], capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
