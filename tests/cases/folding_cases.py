"""Cases in which folding a constant into weights would change the result."""

import numpy as np
from net import Array, Case, Net, normal
from numpy.random import Generator
from onnx import TensorProto


def scaled_half_product(rng: Generator, x_power: int, w_power: int, gain: Array, depth: int) -> Case:
    """Small whole numbers times powers of two, so that float16 arithmetic is exact."""

    def halves(power: int, *shape: int) -> Array:
        return (rng.integers(-3, 4, shape) * 2.0**power).astype(np.float16)

    net = Net(rng)
    x = net.input("x", ["batch", depth], TensorProto.FLOAT16)
    net.op("Mul", net.op("MatMul", x, net.const(halves(w_power, depth, 4))), net.const(gain), out="y")
    net.output("y", ["batch", 4], TensorProto.FLOAT16)
    return Case(net.model(17), [{"x": halves(x_power, 3, depth)}])


def folded_scale_overflows_half(rng: Generator) -> Case:
    """Every tensor fits float16, but the weights times the scale do not."""
    return scaled_half_product(rng, -10, 11, np.array(32, np.float16), 8)


def folded_scale_underflows_half(rng: Generator) -> Case:
    """A small layer scale, which would round the weights to zero."""
    return scaled_half_product(rng, 14, -13, np.full(4, 2.0**-14, np.float16), 32)


def folded_scale_is_infinite(rng: Generator) -> Case:
    """A convolution times infinity."""
    net = Net(rng)
    product = net.op("Conv", net.input("x", ["batch", 3, 4, 4]), net.weight(2, 3, 2, 2))
    net.op("Tanh", net.op("Mul", product, net.floats(np.inf)), out="y")
    net.output("y", ["batch", 2, 3, 3])
    return Case(net.model(17), [{"x": normal(rng, 1, 3, 4, 4)}])


def constants_cancel_in_bias(rng: Generator) -> Case:
    """A product rounded to whole numbers by adding and subtracting 1.5 * 2^23."""
    net = Net(rng)
    product = net.op("MatMul", net.input("x", ["batch", 4]), net.floats(rng.integers(-9, 10, (4, 5)) / 7))
    magic = net.floats(1.5 * 2**23)
    net.op("Sub", net.op("Add", product, magic), magic, out="y")
    net.output("y", ["batch", 5])
    return Case(net.model(17), [{"x": rng.integers(-9, 10, (3, 4)).astype(np.float32)}])


CASES = [folded_scale_overflows_half, folded_scale_underflows_half, folded_scale_is_infinite, constants_cancel_in_bias]
