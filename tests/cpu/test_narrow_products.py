"""Products of bytes and of bfloat16 on every instruction set that this processor runs, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from cpu_kernels import EXTENDED_SETS, INSTRUCTION_SETS, integers, tactics, use_instruction_set
from helpers import assert_outputs_match, make_model, node, noise, reference

import kilnrt

BYTE_TACTICS = {"amx": "gemm.staged", "avx2": "gemm.staged"}
BFLOAT_SETS = ["amx", "avx512-bf16"]


@pytest.fixture(params=INSTRUCTION_SETS + EXTENDED_SETS)
def isa(request, monkeypatch):
    return use_instruction_set(request.param, monkeypatch)


@pytest.fixture(params=BFLOAT_SETS)
def bfloat_isa(request, monkeypatch):
    use_instruction_set(request.param, monkeypatch)


def runner(model, **options):
    """The tactics, and a function that runs the model. It checks that several threads give the bits of one."""
    engine, threaded = (kilnrt.build(model, device="cpu", threads=threads, **options) for threads in (1, 5))

    def run(**feeds):
        outputs = engine.run(feeds)
        is_finite = bool(np.isfinite(outputs["y"]).all())  # or a checked run would fail
        assert_outputs_match(threaded.run(feeds, check=is_finite), outputs, tolerance=0)
        return outputs["y"]

    return tactics(engine), run


def exact_product(x, w):
    return np.float64(x) @ np.float64(w)


def byte_product(x, w):
    model = make_model([node("MatMulInteger", "x w")], {"x": x}, constants={"w": w})
    used, run = runner(model)
    np.testing.assert_array_equal(run(x=x), exact_product(x, w))
    return used


# ---- Bytes ----


@pytest.mark.parametrize("right", [np.int8, np.uint8])
@pytest.mark.parametrize("left", [np.int8, np.uint8])
def test_integer_products_never_saturate(isa, left, right):
    x, w = integers(left, 11, 1203), integers(right, 1203, 70)
    x[0], x[1], w[:, 0], w[:, 1] = np.iinfo(left).max, np.iinfo(left).min, np.iinfo(right).max, np.iinfo(right).min
    assert BYTE_TACTICS.get(isa, "gemm.packed") in byte_product(x, w)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 1, 1), (16, 64, 32), (17, 65, 33), (64, 128, 300), (49, 7, 129), (1100, 192, 40), (70, 40000, 17)],
)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_byte_products_of_ragged_sizes(isa, monkeypatch, dtype, rows, depth, columns):
    monkeypatch.setenv("KILN_TACTIC", BYTE_TACTICS.get(isa, "gemm.packed"))
    byte_product(integers(dtype, rows, depth), integers(np.int8, depth, columns))


@pytest.mark.parametrize("weight", [1, 20, 64, 127])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_sums_of_sixteen_bits_are_widened_in_time(isa, dtype, weight):
    """Each row swings about its mean by another amount, in step with some columns and against others."""
    signs = np.where(np.arange(700) // np.array([[1], [2], [4], [50], [350]]) % 2, -1, 1)
    middle = 128 if dtype == np.uint8 else 0
    x = (middle + np.arange(128)[:, None, None] * signs).reshape(-1, 700).astype(dtype)
    w = np.concatenate([signs * weight, -signs * weight - 1] * 4).T.astype(np.int8)
    byte_product(x, w)


@pytest.mark.parametrize("centre", [0, 3, 128, 255])
def test_small_bytes_with_outliers(isa, centre):
    x = (centre + 6 * noise(45, 500)).round().clip(0, 255).astype(np.uint8)
    x[::3, 7::61], x[1::4, 2::83] = 255, 0
    byte_product(x, (20 * noise(500, 50)).round().astype(np.int8))


CONVOLUTIONS = [
    ((2, 3, 9, 8), (20, 3, 3, 3), {"pads": [1, 1, 1, 1]}),
    ((2, 16, 9, 8), (20, 16, 3, 3), {"pads": [1, 1, 1, 1]}),
    ((2, 10, 9, 8), (20, 5, 3, 3), {"pads": [1, 1, 1, 1], "group": 2}),
    ((2, 20, 9, 8), (20, 1, 3, 3), {"pads": [1, 1, 1, 1], "group": 20}),
    ((1, 128, 8, 8), (66, 64, 1, 1), {"group": 2}),
    ((2, 64, 8, 16), (40, 64, 1, 1), {"strides": [2, 2]}),
    ((1, 64, 62), (40, 64, 1), {"pads": [0, 2]}),
    ((1, 64, 64), (40, 64, 1), {"strides": [2]}),
    ((1, 33, 7, 19), (35, 33, 2, 3), {"strides": [2, 1], "dilations": [1, 2], "pads": [0, 5, 2, 0]}),
    ((1, 4, 5, 6, 7), (8, 4, 2, 3, 2), {"pads": [1, 0, 1, 0, 1, 1]}),
]


def float_convolution(x, w, attributes):
    feeds = {"x": np.float32(x), "w": np.float32(w)}
    return reference(make_model([node("Conv", "x w", **attributes)], feeds), feeds)["y"]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("image", "filters", "attributes"), CONVOLUTIONS)
def test_integer_convolution(isa, monkeypatch, image, filters, attributes, dtype):
    monkeypatch.setenv("KILN_TACTIC", BYTE_TACTICS.get(isa, "gemm.packed"))
    x, w = integers(dtype, *image), integers(np.int8, *filters)
    _, run = runner(make_model([node("ConvInteger", "x w", **attributes)], {"x": x}, constants={"w": w}))
    np.testing.assert_array_equal(run(x=x), float_convolution(x, w, attributes))


# ---- Bfloat16 ----


def bfloats(*shape, seed=0):
    return np.float32(noise(*shape, seed=seed).astype(ml_dtypes.bfloat16))


def bfloat_product(w):
    return runner(make_model([node("MatMul", "x w")], {"x": ["rows", len(w)]}, constants={"w": w}), precision="bf16")


@pytest.mark.parametrize(("depth", "columns"), [(31, 17), (32, 32), (97, 161), (768, 300), (9001, 70)])
def test_bfloat_products_of_ragged_sizes(isa, monkeypatch, depth, columns):
    monkeypatch.setenv("KILN_TACTIC", "gemm.staged")
    w = bfloats(depth, columns)
    used, run = bfloat_product(w)
    assert ("gemm.staged" in used) == (isa in BFLOAT_SETS)
    for rows in 0, 1, 16, 17, 64, 179:
        x = bfloats(rows, depth, seed=1)
        assert_outputs_match({"y": run(x=x)}, {"y": np.float32(exact_product(x, w))})


@pytest.mark.parametrize("value", [2.0**120, np.inf, -np.inf, np.nan])
def test_an_extraordinary_bfloat_changes_only_its_own_sums(isa, value):
    x, w = bfloats(37, 45), bfloats(45, 70, seed=1)
    x[3, 0] = x[36, 44] = w[44, 69] = value
    with np.errstate(all="ignore"):
        expected = np.float32(exact_product(x, w))
    np.testing.assert_allclose(bfloat_product(w)[1](x=x), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("image", "filters", "attributes"), CONVOLUTIONS)
def test_bfloat_convolution(bfloat_isa, monkeypatch, image, filters, attributes):
    monkeypatch.setenv("KILN_TACTIC", "gemm.staged")
    x, w = bfloats(*image), bfloats(*filters, seed=1)
    x.flat[-1], x.flat[5] = np.inf, np.nan
    used, run = runner(make_model([node("Conv", "x w", **attributes)], {"x": x}, constants={"w": w}), precision="bf16")
    assert "gemm.staged" in used
    assert_outputs_match({"y": run(x=x)}, {"y": float_convolution(x, w, attributes)})


def test_only_bfloat_instructions_take_subnormal_bfloats_as_zero(isa):
    x, w = np.full((2, 64), 2.0**-130, np.float32), np.full((64, 64), 2.0**15, np.float32)
    np.testing.assert_array_equal(bfloat_product(w)[1](x=x), 0 if isa in BFLOAT_SETS else 2.0**-109)


def exact_attention(q, k, v, mask):
    k, v = (np.float64(x).repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    with np.errstate(all="ignore"):
        scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) + mask
        weights = np.exp(scores - scores.max(3, keepdims=True))
        return np.float32(weights @ v / weights.sum(3, keepdims=True))


def check_bfloat_attention(feeds, is_causal=False):
    layer = node("Attention", list(feeds), is_causal=int(is_causal))
    used, run = runner(make_model([layer], feeds, opset=23), precision="bf16")
    assert "attention.flash" in used
    q, k, v = (feeds[name] for name in "qkv")
    mask = np.triu(np.full((q.shape[2], k.shape[2]), -np.inf), 1) if is_causal else feeds.get("mask", 0)
    # The weights and the result may each be rounded to 8 bits of precision.
    assert_outputs_match({"y": run(**feeds)}, {"y": exact_attention(q, k, v, mask)}, tolerance=2.0**-8)


@pytest.mark.parametrize("mode", ["plain", "masked", "causal"])
@pytest.mark.parametrize(("queries", "keys", "depth", "width"), [(64, 64, 64, 64), (200, 531, 24, 72), (37, 37, 5, 3)])
def test_bfloat_attention(isa, queries, keys, depth, width, mode):
    feeds = {
        "q": bfloats(2, 4, queries, depth),
        "k": bfloats(2, 2, keys, depth),
        "v": bfloats(2, 2, keys, width, seed=1),
    }
    if mode == "masked":
        feeds["mask"] = np.where(np.arange(keys) < keys - 20, -np.inf, bfloats(queries, keys)).astype(np.float32)
    check_bfloat_attention(feeds, mode == "causal")


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("operand", "qkv")
def test_bfloat_attention_with_a_value_that_is_not_finite(isa, operand, value):
    feeds = {name: bfloats(1, 2, 35, 19, seed=seed) for seed, name in enumerate("qkv")}
    feeds[operand][0, 0, 34, 18] = value
    check_bfloat_attention(feeds)


def test_bfloat_attention_whose_scores_would_overflow_unscaled(isa):
    q = np.full((1, 1, 20, 96), 2.0**61, np.float32)
    check_bfloat_attention({"q": q, "k": q * np.sign(bfloats(20, 1)), "v": bfloats(1, 1, 20, 8)})
