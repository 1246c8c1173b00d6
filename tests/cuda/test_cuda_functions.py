"""Functions and conversions for which the GPU has code of its own."""

import numpy as np
import pytest
from helpers import assert_outputs_match, make_model, node, noise, reference
from onnx import TensorProto

import kilnrt


@pytest.mark.parametrize(("op", "exact"), [("Sin", np.sin), ("Cos", np.cos)])
def test_half_precision_sines_hold_for_every_float(cuda, op, exact, monkeypatch, tmp_path):
    monkeypatch.setenv("KILN_CUDA_DUMP", str(tmp_path))
    sizes = np.ldexp(1 + np.random.default_rng(0).random((277, 8)), np.arange(-150, 127)[:, None]).ravel()
    x = np.float32([*sizes, *-sizes, 0, -0.0, np.inf, -np.inf, np.nan, np.finfo(np.float32).max])
    model = make_model([node(op, "x", "wide"), node("Cast", "wide", to=TensorProto.FLOAT16)], {"x": x.shape})
    (y,) = kilnrt.build(model, cuda, "fp16").run({"x": x}).values()
    assert any(f"fast_{op.lower()}" in path.read_text() for path in tmp_path.glob("*.cuh"))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, exact(x.astype(np.float64)), rtol=6e-4, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 2e-3), ("fp32", 1e-5)])
@pytest.mark.parametrize("function", [("Sin", "p"), ("Tan", "small"), ("Pow", "base p")])
def test_long_functions_in_an_epilogue(cuda, function, precision, tolerance):
    nodes = [node("MatMul", "x w", "p"), node("Tanh", "p", "small"), node(*function, "q"), node("Add", "p q")]
    constants = {"w": noise(64, 96) / 8, "base": np.float32(1.3)}
    model, feeds = make_model(nodes, {"x": (150, 64)}, "y", constants), {"x": noise(150, 64, seed=1)}
    assert_outputs_match(kilnrt.build(model, cuda, precision).run(feeds), reference(model, feeds), tolerance)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_every_byte_becomes_its_float(cuda, dtype):
    x = np.tile(np.arange(256).astype(dtype), (3, 129))[:, 1:-3].copy()
    model = make_model([node("Cast", "x", to=TensorProto.FLOAT)], {"x": x})
    np.testing.assert_array_equal(kilnrt.build(model, cuda).run({"x": x})["y"], x.astype(np.float32))
