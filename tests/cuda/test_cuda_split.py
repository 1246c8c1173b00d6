"""True float32 on the tensor cores is as exact as on the plain lanes, over all of float32's range."""

import numpy as np
import pytest
from helpers import make_model, node, noise, relative_error
from test_cuda_attention import Case
from test_cuda_gemm import ALIGNED, LARGE, UNALIGNED, cases, check  # noqa: F401

import kilnrt

slow = pytest.mark.slow
TACTICS = ["gemm.wgmma", "gemm.mma"]
ROWS, COLUMNS, DEPTH = 70, 40, 208
WITH_WEIGHTS = {name: case for name, case in ALIGNED.items() if name not in ("heads", "batched")}


def powers(low, high, *shape):
    return np.exp2(np.random.default_rng(5).integers(low, high, shape, endpoint=True))


def by_depth():
    scales = powers(-120, 120, DEPTH)
    return scales, 1 / scales[:, None]


def sprinkled(*values):
    """Factors of 1, but for one of each value in rows of their own."""
    factors = np.ones((ROWS, DEPTH))
    for i, value in enumerate(values):
        factors[5 * i + 1, 37 * i % DEPTH] = value
    return factors


# Factors for the input, which is [ROWS, DEPTH], and for the weights, which are [DEPTH, COLUMNS].
RANGES = {
    "ordinary": lambda: (1, 1),
    "tiny_rows": lambda: (powers(-140, -100, ROWS, 1), 2.0**90),
    "tiny_weights": lambda: (2.0**90, powers(-140, -100, COLUMNS)),
    "huge_rows": lambda: (powers(90, 124, ROWS, 1), 2.0**-100),
    "huge_weights": lambda: (2.0**-100, powers(90, 124, COLUMNS)),
    "huge_results": lambda: (powers(40, 60, ROWS, 1), 2.0**60),
    "subnormal_results": lambda: (2.0**-70, 2.0**-68),
    "all_in_a_row": by_depth,
    "wild_rows": lambda: (sprinkled(np.inf, -np.inf, np.nan, 1e38), 0.25),
    "wild_weights": lambda: (0.25, sprinkled(np.inf, -np.inf, np.nan, 1e38)[:COLUMNS].T),
}


def forced(monkeypatch, tactic, model):
    monkeypatch.setenv("KILN_TACTIC", f"{tactic}:0,map.generic:0")
    engine = kilnrt.build(model, "cuda")
    assert tactic in str(engine.describe())
    return engine


def multiply(monkeypatch, tactic, x, w):
    model = make_model([node("MatMul", "x w")], {"x": x.shape}, constants={"w": w})
    return forced(monkeypatch, tactic, model).run({"x": x})["y"]


@pytest.mark.parametrize("tactic", TACTICS)
@pytest.mark.parametrize("name", [pytest.param(name, marks=[] if name == "all_in_a_row" else slow) for name in RANGES])
def test_error_is_no_larger_than_the_plain_kernels(hopper, monkeypatch, name, tactic):
    x_factors, w_factors = RANGES[name]()
    x = (noise(ROWS, DEPTH).astype(np.float64) * x_factors).astype(np.float32)
    w = (noise(DEPTH, COLUMNS, seed=1).astype(np.float64) * w_factors).astype(np.float32)
    with np.errstate(invalid="ignore"):
        exact, sizes = x.astype(np.float64) @ w, np.abs(x).astype(np.float64) @ np.abs(w)
    found, plain = (multiply(monkeypatch, each, x, w) for each in (tactic, "gemm.simt"))
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(found[~finite], exact[~finite])

    def error(y):
        return np.linalg.norm((y[finite] - exact[finite]) / sizes[finite])

    assert error(found) <= 1.1 * error(plain)


@slow
@pytest.mark.parametrize("tactic", TACTICS)
def test_selecting_rows_keeps_every_bit(hopper, monkeypatch, tactic):
    rows, w = np.arange(ROWS) * 3, (noise(DEPTH, COLUMNS) * powers(-149, 124, DEPTH, COLUMNS)).astype(np.float32)
    np.testing.assert_array_equal(multiply(monkeypatch, tactic, np.eye(DEPTH, dtype=np.float32)[rows], w), w[rows])


@pytest.mark.gpu
@pytest.mark.parametrize("tactic", TACTICS)
def test_long_sums_do_not_shrink(hopper, monkeypatch, tactic):
    """The tensor cores' own sums would lose about 1e-5 here, and all in one direction."""
    x, w = np.abs(noise(256, 8192)), np.abs(noise(8192, 192, seed=1))
    assert abs(np.mean(multiply(monkeypatch, tactic, x, w) / (x.astype(np.float64) @ w) - 1)) < 2**-24


@slow
@pytest.mark.parametrize("tactic", TACTICS)
def test_a_huge_pixel_or_filter_is_convolved_plainly(hopper, monkeypatch, tactic):
    x, w = noise(2, 48, 9, 10), noise(48, 24, 3, 3, seed=1) / 64
    x[1, 30, 4, 0], w[40, 7, 2, 1] = 2.0**120, 2.0**115
    x[1, 31], w[40, 6] = 0, 0
    model = make_model([node("Conv", "x w", group=2, pads=[1] * 4)], {"x": x.shape}, constants={"w": w})
    found, plain = (forced(monkeypatch, each, model).run({"x": x}, check=True)["y"] for each in (tactic, "gemm.simt"))
    assert np.isfinite(plain).all()
    np.testing.assert_allclose(found, plain, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", cases(WITH_WEIGHTS))
def test_wgmma(hopper, check, name):  # noqa: F811
    check(WITH_WEIGHTS[name], "gemm.wgmma", "fp32")


@slow
@pytest.mark.parametrize(
    "name", ["ragged", "heads", "batched", "3x3", "stem", "odd_depth", "left_across", "odd_groups"]
)
def test_mma_on_ampere(check, monkeypatch, name):  # noqa: F811
    monkeypatch.setenv("KILN_CUDA_AS", "sm_80")
    check((ALIGNED | UNALIGNED)[name], "gemm.mma", "fp32")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in LARGE if name != "batched"])
def test_many_tiles(hopper, check, name):  # noqa: F811
    check(LARGE[name], "gemm.wgmma", "fp32")


@slow
@pytest.mark.parametrize(
    "factors", [(1, 1, 1), (2.0**-120, 2.0**120, 2.0**-120), (2.0**100, 2.0**-100, 2.0**120), (1, 1, 2.0**90)]
)
@pytest.mark.parametrize("tactic", ["attention.flash_mma", "attention.flash_split"])
def test_attention(hopper, monkeypatch, factors, tactic):
    case = Case(1, 2, 70, 150, 64)
    feeds = {name: x * np.float32(factor) for (name, x), factor in zip(case.feeds().items(), factors, strict=True)}
    exact = case.expected(feeds)["y"] / np.float64(factors[2])
    found, plain = (
        relative_error(
            forced(monkeypatch, each, case.model).run(feeds, check=True)["y"] / np.float64(factors[2]), exact
        )
        for each in (tactic, "attention.simt")
    )
    assert found <= 2 * plain
