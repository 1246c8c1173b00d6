"""Resize at the places where rounding decides."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from helpers import make_model, node, reference

import kilnrt

HALF = Fraction(1, 2)
COORDINATES = {
    "half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF,
    "half_pixel_symmetric": lambda i, old, new: (i + HALF) * old / new - HALF,
    "pytorch_half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF if new > 1 else 0,
    "align_corners": lambda i, old, new: Fraction(i * (old - 1), max(new - 1, 1)),
    "asymmetric": lambda i, old, new: Fraction(i * old, new),
    "tf_half_pixel_for_nn": lambda i, old, new: (i + HALF) * old / new,
}
ROUNDINGS = {
    "round_prefer_floor": lambda at: math.ceil(at - HALF),
    "round_prefer_ceil": lambda at: math.floor(at + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}
SIZES = [(20, 6), (28, 2), (26, 7), (30, 9), (30, 16), (30, 18), (29, 21), (22, 26), (28, 31), (7, 1), (1, 3), (5, 10)]


def nearest(operands, transform, rounding):
    attributes = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
    return node("Resize", operands, mode="nearest", **attributes)


def positions(transform, rounding, old, new):
    return [min(max(ROUNDINGS[rounding](COORDINATES[transform](i, old, new)), 0), old - 1) for i in range(new)]


@pytest.mark.parametrize("transform", COORDINATES)
def test_nearest_to_given_sizes_is_exact(device, transform):
    for rounding in ROUNDINGS:
        model = make_model([nearest(["x", "", "", "sizes"], transform, rounding)], {"x": ["n"], "sizes": np.int64([0])})
        engine = kilnrt.build(model, device=device)
        for old, new in SIZES:
            y = engine.run({"x": np.arange(old, dtype=np.float32), "sizes": np.int64([new])})["y"]
            assert y.tolist() == positions(transform, rounding, old, new), (rounding, old, new)


@pytest.mark.parametrize("transform", COORDINATES)
def test_nearest_with_fixed_sizes_is_exact(transform):
    for rounding, (old, new) in itertools.product(ROUNDINGS, SIZES):
        x = np.arange(old, dtype=np.float32)
        model = make_model([nearest(["x", "", "", "sizes"], transform, rounding)], {"x": x}, constants={"sizes": [new]})
        y = kilnrt.build(model, device="cpu").run({"x": x})["y"]
        assert y.tolist() == positions(transform, rounding, old, new), (rounding, old, new)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("transform", ["half_pixel", "half_pixel_symmetric", "asymmetric", "tf_half_pixel_for_nn"])
def test_a_rounded_scale_keeps_its_ties(device, transform, rounding):
    model = make_model([nearest(["x", "", "scales"], transform, rounding)], {"x": ["n"], "scales": [1]})
    engine = kilnrt.build(model, device=device)
    for old, new in [*SIZES, (1000, 300), (1000, 1200)]:
        scale = np.float32([new / old])
        if int(scale[0] * np.float32(old)) == new:
            y = engine.run({"x": np.arange(old, dtype=np.float32), "scales": scale})["y"]
            assert y.tolist() == positions(transform, rounding, old, new), (old, new)


def test_antialiasing_keeps_a_nan_inside_its_filter(device):
    x = np.arange(40, dtype=np.float32).reshape(1, 1, 1, 40)
    x[..., 16] = np.nan
    resize = node("Resize", ["x", "", "", "sizes"], mode="linear", antialias=1)
    model = make_model([resize], {"x": x}, constants={"sizes": [1, 1, 1, 10]})
    np.testing.assert_allclose(
        kilnrt.build(model, device=device).run({"x": x})["y"], reference(model, {"x": x})["y"], 1e-5
    )
