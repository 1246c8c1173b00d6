"""What a float32 model may give, for any values: a running error analysis of the operators in random_graph.py.

Each element is computed in float64, with a bound on what rounding can have moved it by. An infinity or a NaN with a
finite bound must come out as just that. Where rounding decides between kinds of result, as close to an overflow or
when an infinity meets a zero that may not be one, the bound is infinite and any result is right.

ONNX Runtime cannot judge these values, since its maxima and pools lose a NaN or keep it by its position.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper

ROUNDING = 2.0**-21  # of one step, relative: a few units in the last place
UNDERFLOW = 2.0**-125
LARGEST = float(np.finfo(np.float32).max)
HEADROOM = 2.0**12  # folding a scale moves the point of overflow by up to this factor


@dataclass(frozen=True)
class Bounded:
    value: np.ndarray
    error: np.ndarray

    @property
    def shape(self):
        return self.value.shape

    @property
    def size(self):
        """The magnitude where that is finite, and else 0."""
        return finite(np.abs(self.value))

    def view(self, function):
        return Bounded(function(self.value), function(self.error))

    def __neg__(self):
        return Bounded(-self.value, self.error)

    def __add__(self, other):
        return rounded(self.value + other.value, self.error + other.error, self.size + other.size)

    def __sub__(self, other):
        return self + -other

    def __mul__(self, other):
        value, error, size = bilinear(np.multiply, self, other)
        return rounded(value, error, size)

    def __truediv__(self, other):
        # The reciprocal itself is never stored, so it can neither overflow nor underflow.
        error = np.where(other.error < np.abs(other.value), other.error / (np.abs(other.value) - other.error), np.inf)
        error = np.where(is_open(other), np.inf, np.where(other.error == 0, 0, error / np.abs(other.value)))
        return self * Bounded(1 / other.value, np.where(np.isnan(other.value), other.error, error))

    def disagrees_with(self, actual):
        is_same = (actual == self.value) | (np.isnan(actual) & np.isnan(self.value))
        with np.errstate(invalid="ignore"):
            return ~(is_open(self) | is_same | (np.abs(actual - self.value) <= self.error))


def finite(x):
    return np.where(np.isfinite(x), x, 0)


def is_open(x):
    return np.isinf(x.error)


def exact(value):
    value = np.asarray(value, np.float64)
    return Bounded(value, np.zeros(value.shape))


def rounded(value, error, size):
    """The result of one step, whose terms come to `size` without their signs."""
    was_open = ~np.isfinite(error)
    error = error + ROUNDING * size + UNDERFLOW
    overflows = np.abs(value) - error > LARGEST * HEADROOM
    may_overflow = (size + error > LARGEST / HEADROOM) & ~(overflows & np.isfinite(value)) & ~np.isnan(value)
    value = np.where(overflows, value * np.inf, value)
    return Bounded(value, np.where(was_open | may_overflow, np.inf, np.where(np.isfinite(value), error, 0)))


def bilinear(function, a, b):
    """The value of a product, the error that its operands give it, and the size of its terms."""

    def meets(left, right):
        return function(left.astype(float), right.astype(float)) > 0

    def may_be_zero(x):
        return (x.error > 0) & (np.abs(x.value) <= x.error)

    error = function(a.size + finite(a.error), finite(b.error)) + function(finite(a.error), b.size)
    opens = meets(is_open(a), np.ones(b.shape)) | meets(np.ones(a.shape), is_open(b))
    opens |= meets(np.isinf(a.value), may_be_zero(b)) | meets(may_be_zero(a), np.isinf(b.value))
    return function(a.value, b.value), np.where(opens, np.inf, error), function(a.size, b.size)


def summed(value, error, size, terms):
    """A sum in any order. Its partial sums may overflow with either sign."""
    error = np.where(size > LARGEST / HEADROOM, np.inf, error + terms * (ROUNDING / 4 * size + UNDERFLOW))
    return rounded(value, error, size)


def rising(function, *operands, noise=0.0):
    """A function that never falls. Its implementation may be off by `noise`, beside rounding."""
    value = function(*(x.value for x in operands))
    low, high = (function(*(x.value + sign * finite(x.error) for x in operands)) for sign in (-1, 1))
    error = np.where(low == high, 0, np.maximum(high - value, value - low))
    opens = function(*(np.where(is_open(x), np.nan, 1) for x in operands))
    error = np.where(np.isnan(opens), np.inf, np.where(np.isnan(value), 0, error + noise))
    return rounded(value, error, finite(np.abs(value)))


def total(x, function, terms):
    return summed(function(x.value), function(x.error), function(x.size), terms)


def reduce(x, kind, axes, keepdims=True):
    axes = tuple(axes)
    count = math.prod(x.shape[axis] for axis in axes)
    if kind in ("Max", "Min"):
        return rising(lambda part: getattr(np, kind.lower())(part, axes, keepdims=keepdims), x)
    y = total(x, lambda part: part.sum(axes, keepdims=keepdims), count)
    return y / exact(count) if kind == "Mean" else y


def softmax(x, axis):
    weights = rising(np.exp, x - reduce(x, "Max", [axis]))
    return weights / reduce(weights, "Sum", [axis])


def root(x):
    y = rising(np.sqrt, x)
    return Bounded(y.value, np.where((x.error > 0) & (np.abs(x.value) <= x.error), np.inf, y.error))


def standardize(x, axes, epsilon):
    centered = x - reduce(x, "Mean", axes)
    return centered / root(reduce(centered * centered, "Mean", axes) + exact(epsilon))


def per_channel(x, *vectors):
    return [vector.view(lambda part: part.reshape(-1, *[1] * (len(x.shape) - 2))) for vector in vectors]


def instance_norm(x, gain, bias, epsilon):
    gain, bias = per_channel(x, gain, bias)
    return standardize(x, range(2, len(x.shape)), epsilon) * gain + bias


def batch_norm(x, *statistics):
    gain, bias, mean, variance = per_channel(x, *statistics)
    return (x - mean) * (gain / root(variance + exact(np.float32(1e-5)))) + bias


def windows(x, fill, kernel_shape, strides, pads):
    """[N, C, positions..., taps...]. `fill` is the padding's value and its error."""
    spatial = range(2, len(x.shape))
    widths = [(0, 0), (0, 0), *zip(pads[: len(spatial)], pads[len(spatial) :], strict=True)]
    steps = (slice(None), slice(None), *(slice(None, None, stride) for stride in strides))
    padded = Bounded(np.pad(x.value, widths, constant_values=fill[0]), np.pad(x.error, widths, constant_values=fill[1]))
    return padded.view(lambda part: sliding_window_view(part, kernel_shape, tuple(spatial))[steps])


def matmul(a, b):
    return summed(*bilinear(np.matmul, a, b), a.shape[-1])


def conv(x, w, bias=None, group=1, **window):
    # ONNX does not say whether padding is multiplied or skipped, which an infinite weight would show.
    taps = windows(x, (0, UNDERFLOW), **window)
    rank = len(x.shape)
    batch, positions, depth = x.shape[0], taps.shape[2:rank], math.prod(w.shape[1:])
    columns = taps.view(
        lambda part: np.moveaxis(part, range(2, rank), range(2 - rank, 0)).reshape(batch, group, depth, -1)
    )
    y = matmul(w.view(lambda part: part.reshape(group, -1, depth)), columns)
    y = y.view(lambda part: part.reshape(batch, -1, *positions))
    return y if bias is None else y + per_channel(y, bias)[0]


def pool(x, kind, fill, **window):
    return reduce(windows(x, (fill, 0), **window), kind, range(2 - len(x.shape), 0), keepdims=False)


def double_in_size(x, _region, _scales, mode):
    for axis in (2, 3):
        at = np.arange(2 * x.shape[axis])
        near, far = (
            x.view(functools.partial(np.take, indices=indices, axis=axis, mode="clip"))
            for indices in (at // 2, at // 2 + at % 2 * 2 - 1)
        )
        x = near if mode == "nearest" else near * exact(0.75) + far * exact(0.25)
    return x


def cumulate(x, axis, reverse):
    flip = functools.partial(np.flip, axis=int(axis)) if reverse else np.asarray
    return total(x, lambda part: flip(np.cumsum(flip(part), int(axis))), x.shape[axis])


def pad(x, pads, fill, axes, mode):
    widths = [pads if axis == axes[0] else (0, 0) for axis in range(len(x.shape))]
    if mode == "edge":
        return x.view(lambda part: np.pad(part, widths, "edge"))
    return Bounded(np.pad(x.value, widths, constant_values=fill.value), np.pad(x.error, widths))


def cut(x, starts, ends, axes, steps=(1,)):
    return x[(slice(None),) * (axes[0] % x.ndim) + (slice(starts[0], ends[0], steps[0]),)]


def on_parts(function):
    """An operator that only moves elements, so that it does the same to values, errors and integers."""

    def apply(*operands, **attributes):
        if not any(isinstance(x, Bounded) for x in operands):
            return function(*operands, **attributes)
        parts = ([getattr(x, part) if isinstance(x, Bounded) else x for x in operands] for part in ("value", "error"))
        return Bounded(*(np.asarray(function(*part, **attributes)) for part in parts))

    return apply


def clip(x, low, high):
    return rising(lambda part: np.clip(part, low, high), x)


OPERATORS = {
    "Identity": lambda x: x,
    "Shape": lambda x: np.array(x.shape, np.int64),
    "ReduceProd": lambda sizes: sizes.prod(keepdims=True),
    "Transpose": on_parts(lambda x, perm: x.transpose(perm)),
    "Reshape": on_parts(lambda x, sizes: x.reshape([size or x.shape[axis] for axis, size in enumerate(sizes)])),
    "Unsqueeze": on_parts(lambda x, axes: np.expand_dims(x, tuple(axes))),
    "Expand": on_parts(lambda x, sizes: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(sizes)))),
    "Gather": on_parts(lambda x, indices, axis=0: np.take(x, indices, axis)),
    "Concat": on_parts(lambda *pieces, axis: np.concatenate(pieces, axis)),
    "Slice": on_parts(cut),
    "Where": on_parts(np.where),
    "Pad": pad,
    "Resize": double_in_size,
    "Neg": Bounded.__neg__,
    "Add": Bounded.__add__,
    "Sub": Bounded.__sub__,
    "Mul": Bounded.__mul__,
    "Div": Bounded.__truediv__,
    "Abs": lambda x: Bounded(np.abs(x.value), x.error),
    "Max": functools.partial(rising, np.maximum),
    "Min": functools.partial(rising, np.minimum),
    "Relu": lambda x: clip(x, 0, np.inf),
    "Sqrt": root,
    "Exp": functools.partial(rising, np.exp),
    "Tanh": functools.partial(rising, np.tanh),
    "Erf": functools.partial(rising, np.vectorize(math.erf, otypes=[float]), noise=ROUNDING),
    "Sigmoid": functools.partial(rising, lambda x: 1 / (1 + np.exp(-x))),
    "HardSwish": lambda x: x * clip(x * exact(1 / 6) + exact(0.5), 0, 1),
    **{
        f"Reduce{kind}": lambda x, axes, keepdims=1, kind=kind: reduce(x, kind, axes, bool(keepdims))
        for kind in ("Sum", "Mean", "Max", "Min")
    },
    "Softmax": lambda x, axis=-1: softmax(x, axis),
    "CumSum": cumulate,
    "LayerNormalization": lambda x, gain, bias, epsilon: standardize(x, [-1], epsilon) * gain + bias,
    "InstanceNormalization": instance_norm,
    "BatchNormalization": batch_norm,
    "MatMul": matmul,
    "Conv": conv,
    "MaxPool": lambda x, **window: pool(x, "Max", -np.inf, **window),
    "AveragePool": lambda x, **window: pool(x, "Sum", 0, **window) / pool(exact(np.ones(x.shape)), "Sum", 0, **window),
}


def bounded_outputs(model, feeds):
    """The outputs by name, for a model as bytes."""
    graph = onnx.load_from_string(model).graph
    given = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer} | feeds
    with np.errstate(all="ignore"):
        values = {name: exact(x) if x.dtype.kind == "f" else x for name, x in given.items()} | {"": None}
        for node in graph.node:
            attributes = {
                attribute.name: attribute.s.decode() or helper.get_attribute_value(attribute)
                for attribute in node.attribute
            }
            values[node.output[0]] = OPERATORS[node.op_type](*(values[name] for name in node.input), **attributes)
    return {output.name: values[output.name] for output in graph.output}
