"""A finite value that becomes infinite where Kiln narrows it to float16 fails the run, and nothing else does."""

import itertools

import numpy as np
import pytest
from helpers import assert_outputs_match, kiln, make_model, node, noise, reference
from onnx import TensorProto

import kilnrt

TOLERANCE = 3e-3
slow = pytest.mark.slow


def line(op, shape, widths, window=(), **attributes):
    """Layers that each multiply the mean by 4, named layer0 and so on, with a ReLU after each."""
    nodes, constants = [], {}
    for i, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        sizes = (inputs, outputs) if op == "MatMul" else (outputs, inputs, *window)
        constants[f"w{i}"] = (4 + noise(*sizes, seed=i) / 8) / np.float32(inputs * np.prod(window))
        nodes.append(node(op, f"x{i} w{i}", f"p{i}", name=f"layer{i}", **attributes))
        nodes.append(node("Relu", f"p{i}", f"x{i + 1}"))
    return make_model(nodes, {"x0": shape}, constants=constants), shape


def assert_overflows(engine, feeds, layer):
    with pytest.raises(kilnrt.Error, match=f'"{layer}".*overflows float16.*calibration data.*bf16') as failure:
        engine.run(feeds)
    assert failure.value.code == kilnrt.ErrorCode.BAD_DATA


def assert_same(engine, model, feeds):
    assert_outputs_match(engine.run(feeds), reference(model, feeds), TOLERANCE)


def check_line(engine, model, shape):
    """Only the last sample overflows: as an input, and in the first layer. Then the context works as before."""
    x = np.ones(shape, np.float32)
    for value in (1e5, 6e4):
        x[-1] = value
        assert_overflows(engine, {"x0": x}, "layer0")
    x[-1] = 4e3  # near the limit after two layers
    assert_same(engine, model, {"x0": x})


MLP = line("MatMul", (37, 64), [64, 72, 64, 24])
CONVOLUTIONS = line("Conv", (3, 16, 9, 7), [16, 16, 16, 8], (3, 3), pads=[1] * 4)


@pytest.mark.parametrize(
    "case",
    [MLP, CONVOLUTIONS, line("Conv", (64, 32, 48, 48), [32] * 4, (1, 1))],
    ids=["matmul", "convolution", "slices"],
)
def test_the_cpu_names_the_layer(case):
    check_line(kilnrt.build(case[0], "cpu", "fp16"), *case)


@pytest.mark.parametrize(
    ("tactic", "case"),
    [
        ("gemm.mma", MLP),
        ("gemm.wgmma", MLP),
        ("cublaslt", MLP),
        ("conv.resident", CONVOLUTIONS),
        pytest.param("gemm.simt", MLP, marks=slow),
        pytest.param("gemm.gemv", line("MatMul", (2, 64), [64] * 4), marks=slow),
        pytest.param("gemm.back_to_back", line("MatMul", (150, 64), [64, 64, 256, 64]), marks=slow),
        pytest.param("gemm.mma", line("MatMul", (16, 4096), [4096, 64, 64, 8]), marks=slow, id="deep"),
        pytest.param("conv.direct", CONVOLUTIONS, marks=slow),
        pytest.param("cudnn_conv", CONVOLUTIONS, marks=pytest.mark.gpu),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_gpu_tactic_names_the_layer(cuda, monkeypatch, tactic, case):
    monkeypatch.setenv("KILN_DOUBLE_CUBLASLT", "1")
    monkeypatch.setenv("KILN_TACTIC", f"{tactic}:0,map.generic:0")
    others = {"gemm.wgmma", "gemm.mma", "gemm.back_to_back", "conv.direct", "conv.resident"} - {tactic}
    engine = kilnrt.build(case[0], cuda, "fp16", disable=sorted(others))
    if tactic in ("gemm.wgmma", "gemm.back_to_back") and "sm_90" not in str(engine.describe()):
        pytest.skip("needs a Hopper GPU")
    assert tactic in str([layer["tactic"] for layer in engine.describe()["layers"]])
    check_line(engine, *case)


@pytest.mark.parametrize("tactic", ["gemm.mma", "gemm.wgmma"])
def test_a_tile_checks_each_of_its_results(cuda, monkeypatch, tactic):
    """The results of a thread share one check, in which an infinity must not hide an overflow."""
    monkeypatch.setenv("KILN_TACTIC", f"{tactic}:0,map.generic:0")
    nodes = [node("MatMul", "x eye", "p"), node("Add", "p r", "s", name="sum"), node("MatMul", "s eye")]
    model = make_model(nodes, {"x": (75, 88), "r": (75, 88)}, constants={"eye": np.eye(88, dtype=np.float32)})
    engine = kilnrt.build(model, cuda, "fp16")
    for row, column in [(0, 1), (8, 7), (17, 33), (63, 64), (74, 87)]:
        feeds = {"x": noise(75, 88), "r": noise(75, 88)}
        feeds["r"][row, column - 1] = np.inf
        assert not np.isfinite(engine.run(feeds)["y"][row]).any()
        feeds["r"][row, column] = 7e4 * (-1) ** row
        assert_overflows(engine, feeds, "sum")


@pytest.fixture
def build(device, monkeypatch):
    """The kernels are not under test, so there is no contest."""
    if device == "cuda":
        monkeypatch.setenv("KILN_TACTIC", "gemm.simt:0,map.generic:0,reduce.generic:0")
    return lambda model, **options: kilnrt.build(model, device, "fp16", **options)


def between_layers(nodes, inputs=None, **constants):
    """`nodes` lead from a = x to b, and y = b, through two layers of the identity."""
    nodes = [node("MatMul", "x eye", "a", name="first"), *nodes, node("MatMul", "b eye", name="last")]
    return make_model(nodes, {"x": (3, 8)} | (inputs or {}), constants=constants | {"eye": np.eye(8, dtype=np.float32)})


def with_one(value):
    x = noise(3, 8)
    x[2, 7] = value
    return {"x": x}


def test_the_limit_is_where_float16_rounds_to_infinity(build):
    engine = build(between_layers([node("Neg", "a", "b")]))
    for sign in (1, -1):
        assert engine.run(with_one(sign * 65519.996))["y"][2, 7] == -sign * 65504
        assert_overflows(engine, with_one(sign * 65520), "first")


def test_what_float32_makes_too_is_no_error(build):
    model = between_layers([node("Reciprocal", "a", "b", name="invert")])
    engine = build(model)
    for value in (np.inf, -np.inf, np.nan, 0):
        feeds = with_one(value)
        np.testing.assert_allclose(engine.run(feeds)["y"], reference(model, feeds)["y"], TOLERANCE)
    feeds["x"][2, 6] = 1e-6  # beside the infinity
    assert_overflows(engine, feeds, "invert")


@pytest.mark.parametrize("operands", ["large gate", "gate large"])
def test_a_gate_does_not_excuse_what_it_lets_through(build, operands):
    nodes = [node("Sigmoid", "a", "gate"), node("Mul", "a scale", "large"), node("Mul", operands, "b", name="gated")]
    model = between_layers(nodes, scale=np.float32(1000))
    engine = build(model)
    assert_same(engine, model, with_one(-70))
    assert_overflows(engine, with_one(70), "gated")


def test_a_reduction_reports(build):
    nodes = [node("ReduceSum", "a axes", "sum"), node("Mul", "a sum", "b", name="scale")]
    assert_overflows(build(between_layers(nodes, axes=np.array([1]))), with_one(300), "scale")


def test_the_models_own_float16_overflows_as_it_says(build):
    nodes = [
        node("Cast", "x", "half", to=TensorProto.FLOAT16),
        node("Cast", "half", "wide", to=TensorProto.FLOAT),
        node("MatMul", "wide w"),
    ]
    model = make_model(nodes, {"x": (3, 8)}, constants={"w": np.ones((8, 8), np.float32)})
    assert np.isposinf(build(model).run(with_one(1e5))["y"][2]).all()


def test_a_rectifier_discards_an_overflow_below(build):
    model = between_layers([node("Mul", "a four", "m", name="scale"), node("Relu", "m", "b")], four=np.float32(4))
    engine = build(model, disable="fuse,fold-affine,fold-requantization")
    assert_same(engine, model, with_one(-6e4))
    assert_overflows(engine, with_one(6e4), "scale")


@pytest.mark.parametrize("disable", ["", "fuse"])
def test_an_additive_mask_may_hold_the_lowest_float(build, disable):
    nodes = [node("Add", "a mask", "m"), node("Mul", "m half", "scores"), node("Softmax", "scores", "b")]
    model = between_layers(nodes, {"mask": (3, 8)}, half=np.float32(0.5))
    mask = np.where(noise(3, 8, seed=1) > 0, np.float32([[-1e9], [np.finfo(np.float32).min], [-np.inf]]), 0)
    assert_same(build(model, disable=disable), model, {"x": noise(3, 8), "mask": mask})


def test_attention_reports(build):
    nodes = [node("Attention", "q q v", "mean"), node("Mul", "mean four", "b", name="scale"), node("MatMul", "b w")]
    feeds = {"q": noise(1, 2, 21, 16), "v": np.full((1, 2, 21, 16), 1e4, np.float32)}
    model = make_model(nodes, feeds, constants={"four": np.float32(4), "w": noise(16, 8)}, opset=23)
    engine = build(model, disable="fold-affine")
    assert_same(engine, model, feeds)
    assert_overflows(engine, feeds | {"v": 2 * feeds["v"]}, "scale")


def test_a_recurrence_reports(build):
    eye = np.eye(16, dtype=np.float32)[None]
    nodes = [node("RNN", ["x", "eye", "eye", "", "", "h"], hidden_size=16, activations=["Relu"], name="sum")]
    feeds = {"x": np.full((5, 3, 16), 1e4, np.float32), "h": np.zeros((1, 3, 16), np.float32)}
    model = make_model(nodes, feeds, constants={"eye": eye})
    engine = build(model)
    assert_same(engine, model, feeds)
    assert_overflows(engine, feeds | {"x": 2 * feeds["x"]}, "sum")
    assert_overflows(engine, feeds | {"h": feeds["h"] + 1e5}, "sum")


def test_a_benchmark_may_overflow_on_random_inputs(tmp_path):
    (tmp_path / "m.onnx").write_bytes(line("MatMul", (2, 8), [8] * 13)[0])
    flags = [tmp_path / "m.onnx", "--device", "cpu", "--precision", "fp16", "--disable", "overflow-probe"]
    assert "ms a run" in kiln("bench", *flags, "--duration", "0").stdout
    assert "overflows float16" in kiln("run", *flags, "-o", tmp_path / "y.npz", status=1).stderr
