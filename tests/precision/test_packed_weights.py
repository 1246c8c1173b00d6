"""Weights of a few bits stay packed: from MatMulNBits, block DequantizeLinear and the option `weights`."""

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_outputs_match, check_model, kiln, make_model, node, noise, relative_error, value_info
from onnx import helper
from single_node import integers

import kilnrt

N_BITS = "com.microsoft.MatMulNBits"

# Ragged, but nearly whole panels on any device, so that padding says little about the weights' size.
COLUMNS = 120


def products(engine):
    return [layer for layer in engine.describe()["layers"] if layer["kind"] == "matmul"]


def weight_bytes(engine):
    return engine.describe()["memory"]["weight_bytes"]


def rounded(weights, bits):
    """[N, K] as the option `weights` leaves it."""
    zero, depth = 2 ** (bits - 1), weights.shape[1]
    blocks = np.pad(np.float32(weights), [(0, 0), (0, -depth % 32)]).reshape(len(weights), -1, 32)
    low, high = blocks.min(2, keepdims=True), blocks.max(2, keepdims=True)
    scales = np.float32(np.float16(np.where(-low < high, high, low) / -zero))
    steps = np.divide(blocks, scales, np.zeros_like(blocks), where=scales != 0)
    return (np.clip(np.round(steps), -zero, zero - 1) * scales).reshape(len(weights), -1)[:, :depth]


def linear(weights, x):
    return make_model([node("MatMul", "x w")], {"x": x}, constants={"w": np.ascontiguousarray(weights.T)})


# ---- The option ----


@pytest.mark.parametrize(("bits", "depth", "dtype"), [(4, 128, np.float32), (8, 96, np.float32), (4, 71, np.float16)])
def test_the_option_rounds_by_block(bits, depth, dtype, device):
    weights, x = noise(COLUMNS, depth, dtype=dtype), noise(3, depth, dtype=dtype)
    weights[5, :32] = 0
    engine = kilnrt.build(linear(weights, x), device, weights=f"int{bits}")
    expected = np.float32(x) @ rounded(weights, bits).T
    assert_outputs_match(engine.run({"x": x}), {"y": dtype(expected)}, 1e-5 if dtype == np.float32 else 2e-3)
    assert weight_bytes(engine) < weights.size * (bits + 3) / 8


@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_weights_beyond_the_range_of_float16_scales(factor):
    weights, x = noise(64, 64) * np.float32(factor), noise(3, 64)
    y = kilnrt.build(linear(weights, x), "cpu", weights="int8").run({"x": x})["y"]
    assert relative_error(y / factor, x @ weights.T / factor) < 0.01


def test_a_nan_among_the_weights_is_not_rounded_away():
    weights, x = noise(64, 64, dtype=np.float16), noise(3, 64, dtype=np.float16)
    weights[7, 40] = np.nan
    y = kilnrt.build(linear(weights, x), "cpu", weights="int4").run({"x": x})["y"]
    assert np.array_equal(np.isnan(y), np.broadcast_to(np.arange(64) == 7, y.shape))


def test_the_option_is_saved_with_the_engine(tmp_path):
    weights, x = noise(64, 64), noise(3, 64)
    (tmp_path / "m.onnx").write_bytes(linear(weights, x))
    kiln("build", tmp_path / "m.onnx", "-o", tmp_path / "m.engine", "--device", "cpu", "--weights", "int4")
    assert_outputs_match(kilnrt.load(tmp_path / "m.engine", "cpu").run({"x": x}), {"y": x @ rounded(weights, 4).T})


def test_a_comparison_measures_the_rounding():
    weights, x = noise(64, 64), noise(3, 64)
    report = kilnrt.compare(linear(weights, x), [{"x": x}], device="cpu", weights="int4")
    assert report["outputs"][0]["error"] == pytest.approx(
        relative_error(x @ rounded(weights, 4).T, x @ weights.T), 1e-3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"weights": "int3"}, "int4 or int8"), ({"weights": "int4", "max_error": 0.01}, "max-error")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(kilnrt.Error, match=message):
        kilnrt.build(linear(noise(64, 64), noise(3, 64)), "cpu", **options)


# ---- DequantizeLinear ----


def block_dequantized(dtype, axis, has_zeros, depth=96):
    """The nodes and constants for "w", whose axis `axis` is the depth."""
    shape, blocks = [COLUMNS] * 2, [COLUMNS] * 2
    shape[axis], blocks[axis] = depth, -(-depth // 32)
    limits = ml_dtypes.iinfo(dtype)
    codes, zeros = (integers(np.int16, *s, low=limits.min, high=limits.max).astype(dtype) for s in (shape, blocks))
    constants = {"q": codes, "s": noise(*blocks) / 50} | ({"z": zeros} if has_zeros else {})
    return [node("DequantizeLinear", list(constants), "w", axis=axis, block_size=32)], constants


@pytest.mark.parametrize(
    ("dtype", "has_zeros", "depth"),
    [(ml_dtypes.int4, False, 96), (ml_dtypes.int4, True, 77), (ml_dtypes.uint4, True, 96), (np.int8, False, 96)],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_block_dequantize_linear(dtype, has_zeros, depth, axis, device):
    nodes, constants = block_dequantized(dtype, axis, has_zeros, depth)
    feeds = {"x": noise(3, depth)}
    model = make_model([*nodes, node("Gemm", "x w", transB=axis)], feeds, constants=constants)
    engine = check_model(model, feeds, device)
    assert weight_bytes(engine) < COLUMNS * depth * (ml_dtypes.iinfo(dtype).bits + 5) / 8


def test_blocks_across_the_depth_and_other_readers_get_the_expanded_weights():
    nodes, constants = block_dequantized(ml_dtypes.int4, 1, True)
    feeds = {"x": noise(3, COLUMNS)}
    nodes += [node("MatMul", "x w"), node("Relu", "w", "r")]
    check_model(make_model(nodes, feeds, ["y", "r"], constants), feeds)


# ---- Sharing ----


def n_bits_constants(name, columns, depth):
    return {
        f"{name}q": integers(np.uint8, columns, depth // 32, 16),
        f"{name}s": noise(columns, depth // 32) / 50,
        f"{name}z": integers(np.uint8, columns, -(-depth // 64)),
    }


def n_bits(x, name, y, columns, depth, **attributes):
    return node(N_BITS, [x, f"{name}q", f"{name}s", f"{name}z"], y, K=depth, N=columns, block_size=32, **attributes)


def test_packed_products_of_one_input_are_merged(device):
    feeds, widths = {"x": noise(3, 64)}, {"a": 64, "b": 32, "c": 16}
    nodes = [n_bits("x", name, name, width, 64) for name, width in widths.items()]
    nodes += [node("Transpose", name, f"{name}y") for name in widths]
    constants = {k: v for name, width in widths.items() for k, v in n_bits_constants(name, width, 64).items()}
    engine = check_model(make_model(nodes, feeds, ["ay", "by", "cy"], constants), feeds, device)
    assert len(products(engine)) == 1


def body(nodes, inputs, outputs):
    return helper.make_graph(
        nodes, "body", [value_info(*item) for item in inputs.items()], [value_info(*item) for item in outputs.items()]
    )


def test_weights_stay_packed_in_branches_and_loops(device):
    feeds = {"x": noise(3, 256), "go": np.array(True), "trips": np.array(2)}
    x, go = feeds["x"], feeds["go"]
    branches = {f"{name}_branch": body([n_bits("x", "w", name, 256, 256)], {}, {name: x}) for name in ("then", "else")}
    step = [n_bits("h", "w", "next", 256, 256), node("Identity", "on", "still")]
    loop = body(step, {"i": feeds["trips"], "on": go, "h": x}, {"still": go, "next": x})
    nodes = [node("If", "go", "first", **branches), node("Loop", "trips go first", body=loop)]
    constants = n_bits_constants("w", 256, 256)
    engine = check_model(make_model(nodes, feeds, constants=constants), feeds, device)
    assert weight_bytes(engine) < 1.15 * sum(value.nbytes for value in constants.values())
    assert device != "cpu" or {layer["tactic"] for layer in products(engine)} == {"gemm.narrow"}


@pytest.mark.parametrize(
    "options",
    [
        {"disable": "passes"},
        {"disable": "gemm.narrow"},
        {"precision": "int8", "calibration": [{"x": noise(3, 64)}]},
        {"precision": "bf16", "calibration": [{"x": noise(3, 64)}], "max_error": 1e-3},
    ],
    ids=lambda options: str(next(iter(options.values()))),
)
def test_packed_weights_under_other_options(options):
    feeds, constants = {"x": noise(3, 64)}, n_bits_constants("w", 64, 64) | {"v": noise(64, 64)}
    nodes = [n_bits("x", "w", "h", 64, 64), node("MatMul", "h v", "all"), node("Softsign", "all")]
    model = make_model(nodes, {"x": ["rows", 64]}, constants=constants)
    engine = check_model(model, feeds, tolerance=0.05 if options.get("precision") == "int8" else 1e-3, **options)
    assert engine.describe()["batching"]["independent_rows"]


def test_packed_weights_beyond_float16_keep_their_layer_wide():
    feeds, constants = {"x": noise(3, 64) / 1000}, n_bits_constants("w", 64, 64)
    constants["ws"] *= 1e6
    check_model(make_model([n_bits("x", "w", "y", 64, 64)], feeds, constants=constants), feeds, precision="fp16")


VOCABULARY, WIDTH = 1000, 128
IDS = {"ids": np.array([[0, 999, 17], [-1, 8, 500]])}


def test_a_packed_table_is_stored_once(device):
    constants = n_bits_constants("w", VOCABULARY, WIDTH) | {"rows": np.array([VOCABULARY, -1])}
    nodes = [
        node("Reshape", "wq rows", "table"),
        node("com.microsoft.GatherBlockQuantized", "table ids ws wz", "x", block_size=32),
        n_bits("x", "w", "y", VOCABULARY, WIDTH),
    ]
    model = make_model(nodes, IDS, constants=constants)
    for precision, tolerance in ("fp32", 1e-5), ("fp16", 2e-3):
        engine = check_model(model, IDS, device, tolerance, precision=precision)
        assert weight_bytes(engine) < 1.15 * sum(value.nbytes for value in constants.values())


@pytest.mark.parametrize(("options", "bits"), [({}, 32), ({"precision": "fp16"}, 16), ({"weights": "int4"}, 4.5)])
def test_a_float_table_is_stored_once(options, bits):
    table = noise(VOCABULARY, WIDTH)
    nodes = [node("Gather", "table ids", "x"), node("Transpose", "table", "w"), node("MatMul", "x w")]
    engine = kilnrt.build(make_model(nodes, IDS, constants={"table": table}), "cpu", **options)
    table = rounded(table, 4) if "weights" in options else table
    assert_outputs_match(engine.run(IDS), {"y": table[IDS["ids"]] @ table.T}, 2e-3 if bits == 16 else 1e-5)
    assert weight_bytes(engine) < 1.05 * table.size * bits / 8


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("is_equal", [True, False])
def test_a_table_that_the_file_holds_twice_is_stored_once(is_equal, dtype):
    table = noise(VOCABULARY, WIDTH, dtype=dtype)
    weights = np.ascontiguousarray(table.T)
    weights[-1, -1] += 100 * (not is_equal)
    nodes = [node("Gather", "table ids", "x"), node("MatMul", "x w")]
    engine = check_model(make_model(nodes, IDS, constants={"table": table, "w": weights}), IDS, tolerance=1e-3)
    assert round(weight_bytes(engine) / table.nbytes) == (1 if is_equal else 2)
