"""Rewrites give what the model says for huge, tiny, infinite and NaN values too."""

import math

import numpy as np
import pytest
from helpers import check_model, make_model, node, noise, reference

import kilnrt

MAGIC = 1.5 * 2**23


def floats(**values):
    return {name: np.float32(value) for name, value in values.items()}


def assert_each_close(model, feeds, device, tolerance=1e-4, **options):
    """Holds each element against ONNX Runtime's, however small it is beside the others."""
    engine = kilnrt.build(model, device=device, **options)
    np.testing.assert_allclose(engine.run(feeds)["y"], reference(model, feeds)["y"], tolerance)


def chain(first, steps):
    """`first` makes "v0", and each step applies an operator, with a constant if it has one."""
    nodes, constants = [first], {}
    for i, (op, *values) in enumerate(steps):
        constants |= {f"c{i}": np.float32(value) for value in values}
        nodes.append(node(op, [f"v{i}", f"c{i}"][: 1 + len(values)], f"v{i + 1}"))
    return [*nodes, node("Identity", f"v{len(steps)}")], constants


def product_then(steps, w, x):
    nodes, constants = chain(node("MatMul", "x w", "v0"), steps)
    return make_model(nodes, {"x": x}, constants=constants | {"w": w})


def one_channel(value, others=1.0):
    return np.where(np.arange(16) == 5, value, others)


def whole(*shape):
    return np.round(3 * noise(*shape))


def constants_of_layers(model, **options):
    layers = kilnrt.build(model, device="cpu", disable="chains", **options).describe()["layers"]
    return [[port["role"] for port in layer["inputs"]].count("constant") for layer in layers]


# ---- Scales and shifts after a product ----

SCALINGS = {  # the size of the inputs, that of the weights, and the steps
    "weights would overflow": (1e-30, 1e36, [("Mul", one_channel(1e3))]),
    "weights would underflow": (1e36, 1e-36, [("Mul", one_channel(1e-9))]),
    "partial sums would overflow": (1, 1, [("Mul", 2.0**124), ("Tanh",)]),
    "infinite": (1, 1, [("Mul", one_channel(-np.inf))]),
    "not a number": (1, 1, [("Mul", one_channel(np.nan))]),
    "zero divisor": (1, 1, [("Div", one_channel(0))]),
    "divisor without a reciprocal": (1e-10, 1, [("Div", 1e-39)]),
    "zero after an overflow": (1e30, 1e30, [("Abs",), ("Mul", 0)]),
    "infinite after a bias": (1, 1, [("Add", one_channel(0.5, -0.5)), ("Mul", np.inf)]),
    "product of the scales overflows": (1e-30, 1, [("Mul", 1e25), ("Mul", 1e25)]),
    "product of the scales underflows": (1e30, 1, [("Mul", 1e-25), ("Mul", 1e-25)]),
    "first scale overflows": (1e30, 1, [("Mul", 2.0**36), ("Mul", 2.0**-36)]),
    "sum of the shifts overflows": (2.0**118, 1, [("Add", -2e38), ("Mul", 0.5), ("Add", 3e38), ("Add", 1e38)]),
}


@pytest.mark.parametrize("case", SCALINGS)
def test_extreme_scales_after_a_product(device, case):
    x_size, w_size, steps = SCALINGS[case]
    x, w = (np.abs(noise(3, 8)) + 1) * np.float32(x_size), (np.abs(noise(8, 16)) + 1) * np.float32(w_size)
    if x_size == w_size == 1:
        x, w = noise(3, 8), 8 * noise(8, 16)
    assert_each_close(product_then(steps, w, x), {"x": x}, device, 1e-3)


SHIFTS = {
    "rounding": [("Add", MAGIC), ("Sub", MAGIC)],
    "rounding in each channel": [("Add", np.full(16, MAGIC)), ("Add", np.full(16, -MAGIC))],
    "rounding in one channel": [("Add", one_channel(MAGIC)), ("Add", one_channel(-MAGIC))],
    "rounding to sixteenths": [("Add", np.full(16, MAGIC / 16)), ("Sub", MAGIC / 16)],
    "rounding after a bias": [("Add", np.full(16, 0.375)), ("Add", MAGIC), ("Sub", MAGIC)],
    "rounding and a scale": [("Add", MAGIC), ("Mul", 2), ("Sub", 2 * MAGIC)],  # exact with or without FMA
    "absorption": [("Add", 1e30), ("Sub", 1e30)],
    "epsilon": [("Mul", 0), ("Add", 1), ("Sub", 1), ("Add", 1e-9)],
    "epsilon after a difference": [("Sub", 0.5), ("Add", 1e-9)],
    "whole quotients": [("Mul", 41 * 64), ("Div", 41), ("Floor",)],
}


@pytest.mark.parametrize("case", SHIFTS)
def test_constants_that_cancel_or_absorb(device, case):
    x, w = whole(40, 8), whole(8, 16) / 64
    assert_each_close(product_then(SHIFTS[case], w, x), {"x": x}, device, 1e-6)


@pytest.mark.parametrize(("x_size", "w_size", "scale"), [(1e-3, 1e3, 1e3), (1e3, 1e-3, 1e-4)])
def test_a_scale_stays_out_of_weights_that_are_narrowed_later(device, x_size, w_size, scale):
    x, w = (np.abs(noise(3, 8)) + 1) * np.float32(x_size), (np.abs(noise(8, 16)) + 1) * np.float32(w_size)
    assert_each_close(product_then([("Mul", one_channel(scale))], w, x), {"x": x}, device, 3e-3, precision="fp16")


def test_half_weights_that_cancel_still_do_so_under_a_scale(device):
    x, w = np.float16([[1000, 1000, -1000]]), np.float16([[1], [2], [3]])
    model = make_model(
        [node("MatMul", "x w", "a"), node("Mul", "a c")], {"x": x}, constants={"w": w, "c": np.float16(0.7)}
    )
    assert kilnrt.build(model, device=device).run({"x": x})["y"] == 0


def normed_conv(mean, variance):
    nodes = [node("Conv", "x w bias", "a"), node("BatchNormalization", "a gain shift mean variance", epsilon=0.0)]
    gain = 0.5 + np.abs(noise(16))
    constants = floats(gain=gain, bias=np.zeros(16), shift=noise(16), mean=mean, variance=variance)
    return nodes, constants


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_an_ordinary_batch_norm_leaves_only_weights_and_a_bias(precision):
    nodes, constants = normed_conv(noise(16, seed=1), 0.1 + noise(16) ** 2)
    constants |= {"w": noise(16, 64, 1, 1) / 100, "bias": noise(16, seed=2)}
    assert (
        sum(constants_of_layers(make_model(nodes, {"x": [2, 64, 1, 1]}, constants=constants), precision=precision)) == 2
    )


@pytest.mark.parametrize(("mean", "variance"), [(1e7, 9), (2, 0)])
def test_batch_norm_subtracts_the_mean_first(device, mean, variance):
    nodes, constants = normed_conv(np.full(16, mean), np.full(16, variance))
    x = np.float32(mean) + whole(2, 16, 3, 3)
    model = make_model(nodes, {"x": x}, constants=constants | {"w": np.eye(16, dtype=np.float32)[..., None, None]})
    gain, shift = (constants[name][:, None, None] for name in ("gain", "shift"))
    with np.errstate(all="ignore"):
        wanted = (x - mean) / math.sqrt(variance) * gain + shift
    np.testing.assert_allclose(kilnrt.build(model, device=device).run({"x": x})["y"], wanted, 1e-5, 1e-5)


def test_products_merge_though_one_keeps_its_scale(device):
    nodes = [
        node("MatMul", "x w", "a"),
        node("Mul", "a scale", "scaled"),
        node("MatMul", "x w2", "b"),
        node("ReduceMax", "scaled last", "y"),
        node("ReduceSum", "b last", "z"),
    ]
    constants = {"w": noise(8, 16), "w2": noise(8, 32), "scale": np.float32(one_channel(1e6)), "last": [-1]}
    model = make_model(nodes, {"x": [5, 8]}, "y z", constants)
    check_model(model, {"x": noise(5, 8)}, device)
    layers = kilnrt.build(model, device="cpu", disable="chains").describe()["layers"]
    assert [layer["kind"] for layer in layers].count("matmul") == 1


@pytest.mark.parametrize(("x_scale", "w_scale", "after"), [(1e-25, 1e-25, 1e30), (1, np.inf, 1), (1e20, 1e19, 0)])
def test_quantised_products_with_extreme_scales(device, x_scale, w_scale, after):
    nodes = [
        node("DequantizeLinear", "x x_scale", "a"),
        node("DequantizeLinear", "w w_scale", "b"),
        node("MatMul", "a b", "product"),
        node("Add", "product after"),
    ]
    x = np.int8([[0] * 16, [1] * 16])
    constants = floats(x_scale=x_scale, w_scale=w_scale, after=after) | {"w": np.eye(16, dtype=np.int8)}
    assert_each_close(make_model(nodes, {"x": x}, constants=constants), {"x": x}, device)


def test_a_deep_quantised_product_does_not_wrap(device):
    nodes = [node("DequantizeLinear", "x one", "a"), node("DequantizeLinear", "w one", "b"), node("MatMul", "a b")]
    x, w = np.full((1, 70_000), 255, np.uint8), np.full((70_000, 2), -128, np.int8)
    assert_each_close(make_model(nodes, {"x": x}, constants={"w": w, "one": np.float32(1)}), {"x": x}, device, 1e-3)


# ---- Maps ----

SPECIAL = np.float32([0, -0.0, 1, -1, 2.5, -100, 1e-40, 1e-30, -1e-30, 1e30, -1e30, 3e38, np.inf, -np.inf, np.nan])
MAPS = {
    "plus zero": [("Add", 0.0), ("Reciprocal",)],
    "minus minus zero": [("Sub", -0.0), ("Reciprocal",)],
    "times zero": [("Mul", 0)],
    "square root as a power": [("Pow", 0.5), ("Reciprocal",)],
    "reciprocal root as a power": [("Pow", -0.5)],
    "cube": [("Pow", 3)],
    "up and down": [("Mul", 2.0**100), ("Mul", 2.0**-100)],
    "down and up": [("Mul", 2.0**-100), ("Div", 2.0**-100)],
    "gelu": [("Gelu",)],
    "softsign": [("Softsign",)],
}


@pytest.mark.parametrize("case", MAPS)
def test_identities_hold_for_special_values(device, case):
    nodes, constants = chain(node("Identity", "x", "v0"), MAPS[case])
    model = make_model(nodes, {"x": SPECIAL}, constants=constants)
    actual, wanted = kilnrt.build(model, device=device).run({"x": SPECIAL})["y"], reference(model, {"x": SPECIAL})["y"]
    np.testing.assert_allclose(actual, wanted, 1e-5, 1e-37)


@pytest.mark.parametrize(("one", "before", "after"), [(1.000005, 1, 0.5), (1, 2.0**100, 2.0**-101)])
def test_what_is_nearly_gelu_is_left_as_it_is(device, one, before, after):
    nodes = [
        node("Div", "x root", "argument"),
        node("Erf", "argument", "gate"),
        node("Add", "gate one", "open"),
        node("Mul", "x before", "scaled"),
        node("Mul", "scaled open", "gated"),
        node("Mul", "gated after"),
    ]
    x = np.float32([-1e20, -1e6, 1, 1e20])
    constants = floats(root=math.sqrt(2), one=one, before=before, after=after)
    assert_each_close(make_model(nodes, {"x": x}, constants=constants), {"x": x}, device)


@pytest.mark.parametrize("size", [1e-39, 1, 2e38])
def test_quotients_that_end_in_float16_have_the_range_of_float32(device, size):
    feeds = {"a": np.float32([0, 0.5, 1, -1.5]) * np.float32(size), "b": np.full(4, size, np.float32)}
    model = make_model([node("Div", "a b", "quotient"), node("Cast", "quotient", to=10)], feeds)
    assert_each_close(model, feeds, device, 1e-3, precision="fp16")
