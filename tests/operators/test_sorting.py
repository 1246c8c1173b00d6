"""TopK on both back ends, which must equal a stable sort bit for bit."""

import ml_dtypes
import numpy as np
import pytest
from helpers import make_model, node

import kilnrt

slow = pytest.mark.slow
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def top_k(dtype, shape, k, largest=1):
    inputs = {"x": (dtype, shape)} | ({"k": (np.int64, (1,))} if k is None else {})
    constants = {} if k is None else {"k": np.array([k])}
    return make_model([node("TopK", "x k", "values indices", largest=largest)], inputs, constants=constants, opset=24)


def assert_sorted(outputs, x, k, largest=1):
    """NaN is the largest value, -0 equals 0, and of equal values the earlier comes first."""
    ranks = np.unique(x if x.dtype in INTEGERS else x.astype(np.float64), return_inverse=True)[1].reshape(x.shape)
    indices = np.argsort(-ranks if largest else ranks, axis=-1, kind="stable")[..., :k]
    np.testing.assert_array_equal(outputs["indices"], indices)
    assert outputs["values"].tobytes() == np.take_along_axis(x, indices, -1).tobytes()


def rows_of_every_kind(dtype, length):
    """Distinct values, many ties, extremes, ascending, descending, all equal, then a few ties."""
    random = np.random.default_rng(length)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        wide = random.integers(limits.min, limits.max, length, dtype, endpoint=True)
        extremes = np.array([limits.min, limits.max, 0, 1], dtype)
    else:
        wide = (random.standard_normal(length) * 100).astype(dtype)
        tiny = ml_dtypes.finfo(dtype).smallest_subnormal
        extremes = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, -tiny], dtype)
    ordered = wide[np.argsort(wide.astype(np.float64))]
    kinds = [wide, random.integers(0, 5, length), random.choice(extremes, length), ordered, ordered[::-1]]
    return np.stack([row.astype(dtype) for row in [*kinds, np.full(length, extremes[0]), random.choice(wide, length)]])


def check(device, dtype, length, k, largest=1):
    x = rows_of_every_kind(dtype, length)
    engine = kilnrt.build(top_k(dtype, x.shape, k, largest), device=device)
    assert_sorted(engine.run({"x": x}), x, k, largest)
    x[[2, 5]] = 0  # the checked mode, which poisons scratch memory, also refuses NaN
    assert_sorted(engine.run({"x": x}, check=True), x, k, largest)


@pytest.fixture
def every_candidate(monkeypatch):
    monkeypatch.setenv("KILN_TACTIC", "sort.tuned")


@pytest.mark.usefixtures("every_candidate")
@pytest.mark.parametrize(
    ("length", "k"),
    [(10, 10), (4500, 7)]
    + [
        pytest.param(*sizes, marks=slow)
        for sizes in [(1, 1), (33, 5), (300, 300), (1000, 1), (2049, 2049), (4096, 600), (9001, 4000), (20000, 20)]
    ]
    + [
        pytest.param(*sizes, marks=[slow, pytest.mark.gpu])
        for sizes in [(16384, 16384), (100003, 100003), (1 << 19, 100), (300001, 2048), (300000, 30000)]
    ],
)
def test_sizes(device, length, k):
    check(device, np.float32, length, k)


@slow
@pytest.mark.usefixtures("every_candidate")
@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.parametrize(("length", "k", "largest"), [(4160, 9, 0), (2100, 2100, 1)])
def test_types(device, dtype, length, k, largest):
    check(device, dtype, length, k, largest)


@pytest.mark.parametrize("typical", [pytest.param(20, marks=slow), 5000])
def test_one_engine_takes_any_shape_and_k(device, typical, monkeypatch):
    monkeypatch.setenv("KILN_TACTIC", "sort.tuned:0")
    shapes = {"x": ((0, 1), (7, typical), (64, 1 << 20))}
    engine = kilnrt.build(top_k(np.float32, ("rows", "length"), None), device=device, shapes=shapes)
    for length, k in [(1, 1), (7, 0), (200, 3), (700, 700), (5000, 2), (4300, 2100), (4300, 4000)]:
        x = rows_of_every_kind(np.float32, length)
        assert_sorted(engine.run({"x": x, "k": np.array([k])}), x, k)


def test_many_short_rows(device):
    x = np.random.default_rng(0).integers(0, 9, (3, 401, 6)).astype(np.float16)
    assert_sorted(kilnrt.build(top_k(np.float16, x.shape, 4, 0), device=device).run({"x": x}, check=True), x, 4, 0)


@slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "k"), [((8, 1 << 16), 100), ((16, 4096), 4096), ((2, 20000), 20000), ((2, 50000), 3000), ((999, 40), 8)]
)
def test_a_thousand_runs_among_other_work(cuda, shape, k):
    """The checked mode overwrites all scratch memory before each run, and PyTorch keeps the GPU busy meanwhile."""
    torch = pytest.importorskip("torch")
    engine = kilnrt.build(top_k(np.float32, shape, k), device=cuda)
    other, stream = torch.randn(1024, 1024, device=cuda), torch.cuda.Stream()
    for run in range(1000):
        x = (torch.randn(shape, device=cuda) * 4.0 ** (run % 8)).round()
        expected = torch.sort(x + 0, stable=True, descending=True).indices[:, :k]
        with torch.cuda.stream(stream):
            torch.mm(other, other)
        outputs = engine.run({"x": x}, check=True)
        assert torch.equal(torch.from_dlpack(outputs["indices"]), expected)
        assert torch.equal(torch.from_dlpack(outputs["values"]), x.gather(1, expected))
