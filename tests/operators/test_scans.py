"""CumSum, NonZero, scatter and non-maximum suppression, at sizes that take several blocks of a GPU."""

import numpy as np
import pytest
from helpers import check_model, make_model, node, noise

import kilnrt

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(np.int64, (2, 20001)), (np.float32, (300, 7))]
    + [
        pytest.param(*case, marks=slow)
        for case in [(np.float64, (5, 200)), (np.int32, (70, 3000)), (np.float16, (9, 2))]
    ],
)
def test_cumulative_sum(device, dtype, shape):
    x = np.random.default_rng(0).integers(-9, 9, shape).astype(dtype)
    model = make_model([node("CumSum", "x axis")], {"x": x}, constants={"axis": np.array(1)})
    np.testing.assert_array_equal(kilnrt.build(model, device=device).run({"x": x}, check=True)["y"], x.cumsum(1))


def test_nonzero_of_any_length(device):
    engine = kilnrt.build(make_model([node("NonZero", "x")], {"x": (np.bool_, ("n",))}), device=device)
    for length in [0, 1, 130, 30000]:
        x = noise(length) > 0.5
        np.testing.assert_array_equal(engine.run({"x": x}, check=True)["y"], np.nonzero(x))


@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [(np.float32, "add"), (np.int8, "max")]
    + [
        pytest.param(*case, marks=slow)
        for case in [
            (np.float16, "add"),
            (np.float64, "min"),
            (np.int64, "add"),
            (np.int32, "mul"),
            (np.float32, "max"),
        ]
    ],
)
def test_scatter_combines_repeated_indices(device, dtype, reduction):
    random = np.random.default_rng(0)
    data, updates = (random.integers(-3, 4, shape).astype(dtype) for shape in [(301, 5), (900, 5)])
    feeds = {"data": data, "indices": random.integers(-301, 301, (900, 1)), "updates": updates}
    model = make_model([node("ScatterND", "data indices updates", reduction=reduction)], feeds)
    expected = data.copy()
    combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction]
    combine.at(expected, feeds["indices"][:, 0], updates)
    np.testing.assert_array_equal(kilnrt.build(model, device=device).run(feeds, check=True)["y"], expected)


def test_scatter_replaces_and_reports_a_bad_index(device):
    feeds = {
        "data": noise(4, 600),
        "indices": np.argsort(noise(4, 600, seed=1))[:, :90].copy(),
        "updates": noise(4, 90),
    }
    engine = check_model(make_model([node("ScatterElements", "data indices updates", axis=1)], feeds), feeds, device)
    feeds["indices"][3, 89] = 600
    with pytest.raises(kilnrt.Error, match="ScatterElements"):
        engine.run(feeds)


@pytest.mark.parametrize(
    ("classes", "count", "limit"),
    [(1, 1500, 10000), pytest.param(40, 300, 20, marks=slow), pytest.param(2, 2600, 300, marks=slow)],
)
def test_suppression(device, classes, count, limit):
    random = np.random.default_rng(0)
    corners = random.integers(0, 90, (1, count, 2))
    boxes = np.concatenate([corners, corners + random.integers(0, 14, corners.shape)], 2).astype(np.float32)
    scores = random.permutation(classes * count).reshape(1, classes, count).astype(np.float32)
    feeds = {"boxes": boxes, "scores": scores}
    constants = {"limit": np.array([limit]), "overlap": np.float32([0.25]), "least": np.float32([count / 10 + 0.5])}
    suppression = node("NonMaxSuppression", "boxes scores limit overlap least")
    check_model(make_model([suppression], feeds, constants=constants), feeds, device)
