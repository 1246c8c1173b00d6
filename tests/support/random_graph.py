"""Seeded random ONNX graphs of views, broadcasts, reductions and products, with odd and dynamic sizes.

A size is a tuple of its values in each of the runs that one engine will make, so it is dynamic where those differ.
Every operation is continuous in its floats, so that a rounding difference cannot become a large one.
"""

import math
import random
from dataclasses import dataclass

import numpy as np
from helpers import make_model, node

RUNS = 3
SYMBOLS = {"n": (2, 5, 1), "t": (7, 3, 12)}
STATIC_SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 32)
MOST_ELEMENTS = 40_000
MOST_AXES = 6


def fixed(size):
    return (size,) * RUNS


def is_static(size):
    return len(set(size)) == 1


def product(sizes):
    return tuple(math.prod(size[run] for size in sizes) for run in range(RUNS))


def changed(size, function):
    return tuple(map(function, size))


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple

    @property
    def rank(self):
        return len(self.shape)

    def resized(self, axis, *sizes):
        return (*self.shape[:axis], *sizes, *self.shape[axis + 1 :])


class NotApplicableError(Exception):
    """The step does not suit the tensor that it was given."""


def need(condition):
    if not condition:
        raise NotApplicableError


class RandomGraph:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.values = np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs, self.shown = [], {}, {}, []
        self.feeds = [{} for _ in range(RUNS)]
        sizes = [fixed(size) for size in STATIC_SIZES] + list(SYMBOLS.values()) * self.random.choice((0, 3))
        while max(product(shape := self.random.choices(sizes, k=self.random.randint(1, 5)))) > MOST_ELEMENTS // 8:
            pass
        self.tensors = [self.input(shape)]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        steps += [self.step_transpose, self.step_binary] * 3 + [self.step_join_axes, self.step_split_axis]
        for _ in range(self.random.randint(4, 24)):
            self.try_step(self.random.choice(steps))
        outputs = [self.tensors[-1], *self.random.choices(self.tensors, k=self.random.randint(0, 2)), *self.shown]
        names = [self.add("Identity", [output], output.shape).name for output in outputs]
        self.model = make_model(self.nodes, self.inputs, names, self.constants)

    def try_step(self, step):
        x = self.tensors[-1] if self.random.random() < 0.8 else self.random.choice(self.tensors)
        try:
            y = step(x)
        except NotApplicableError:
            return
        if max(product(y.shape)) <= MOST_ELEMENTS and y.rank <= MOST_AXES:
            self.tensors.append(y)

    # ---- Pieces ----

    def add(self, op, operands, shape=(), **attributes):
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(node(op, [self.name_of(operand) for operand in operands], name, name=name, **attributes))
        return Tensor(name, tuple(shape))

    def name_of(self, operand):
        if isinstance(operand, Tensor):
            return operand.name
        if operand is None:
            return ""
        name = f"constant_{len(self.constants)}"
        self.constants[name] = np.float32(operand) if isinstance(operand, float) else np.asarray(operand)
        return name

    def weights(self, *shape, scale=1.0):
        return np.asarray(self.values.standard_normal(shape) * scale, np.float32)

    def input(self, shape, dtype=np.float32):
        name = f"input_{len(self.inputs)}"
        declared = [size[0] if is_static(size) else "size_" + "_".join(map(str, size)) for size in shape]
        self.inputs[name] = (dtype, declared)
        for run, feeds in enumerate(self.feeds):
            values = self.weights(*(size[run] for size in shape))
            feeds[name] = np.asarray(values > -0.5) if dtype is bool else values
        return Tensor(name, tuple(shape))

    def axis(self, x, suits=lambda _size: True):
        axes = [axis for axis, size in enumerate(x.shape) if suits(size)]
        need(axes)
        return self.random.choice(axes)

    def broadcast_shape(self, x):
        shape = [size if self.random.random() < 0.6 else fixed(1) for size in x.shape]
        return shape[self.random.choice((0, self.random.randint(0, x.rank))) :]

    def operand(self, shape):
        """An earlier tensor, a constant, an input or a transposed input of this shape."""
        earlier = [tensor for tensor in self.tensors if tensor.shape == tuple(shape)]
        if earlier and self.random.random() < 0.7:
            return self.random.choice(earlier)
        if all(map(is_static, shape)) and self.random.random() < 0.6:
            return self.weights(*(size[0] for size in shape))
        order = self.random.sample(range(len(shape)), len(shape))
        return self.transpose(self.input([shape[axis] for axis in order]), np.argsort(order).tolist())

    def transpose(self, x, order):
        return self.add("Transpose", [x], [x.shape[axis] for axis in order], perm=order) if order else x

    def reshape(self, x, groups):
        """Each size of the result is an integer, or a list of x's axes to multiply, as exporters compute them."""
        pieces, shape = [], []
        for group in groups:
            if isinstance(group, int):
                pieces.append([group])
                shape.append(fixed(group))
            else:
                pieces.append(self.add("ReduceProd", [self.add("Gather", [self.add("Shape", [x]), group])]))
                shape.append(product([x.shape[axis] for axis in group]))
        return self.add("Reshape", [x, self.add("Concat", pieces, axis=0)], shape)

    def dense(self, x, width):
        depth = x.shape[-1][0]
        y = self.add("MatMul", [x, self.weights(depth, width, scale=depth**-0.5)], x.resized(x.rank - 1, fixed(width)))
        return self.add("Add", [y, self.weights(width)], y.shape) if self.random.random() < 0.8 else y

    # ---- Maps ----

    def step_unary(self, x):
        return self.add(self.random.choice(("Relu", "Tanh", "Sigmoid", "Abs", "Neg", "HardSwish")), [x], x.shape)

    def step_binary(self, x):
        operands = [x, self.operand(x.shape if self.random.random() < 0.5 else self.broadcast_shape(x))]
        self.random.shuffle(operands)
        return self.add(self.random.choice(("Add", "Sub", "Mul", "Max", "Min")), operands, x.shape)

    def step_scale(self, x):
        factor = self.random.choice((0.5, 1.0, 2.0, -1.5))
        return self.add(self.random.choice(("Mul", "Div", "Add")), [x, factor], x.shape)

    def step_where(self, x):
        return self.add("Where", [self.input(self.broadcast_shape(x), bool), x, self.operand(x.shape)], x.shape)

    def step_gelu(self, x):
        factors = [x, 0.5, self.add("Add", [self.add("Erf", [self.add("Div", [x, math.sqrt(2)])]), 1.0])]
        self.random.shuffle(factors)
        return self.add("Mul", [self.add("Mul", factors[:2]), factors[2]], x.shape)

    # ---- Views ----

    def step_transpose(self, x):
        return self.transpose(x, self.random.sample(range(x.rank), x.rank))

    def step_join_axes(self, x):
        need(x.rank >= 2)
        first, last = sorted(self.random.sample(range(x.rank), 2))
        singles = [[axis] for axis in range(x.rank)]
        return self.reshape(x, [*singles[:first], list(range(first, last + 1)), *singles[last + 1 :]])

    def step_split_axis(self, x):
        axis = self.axis(x, is_static)
        size = x.shape[axis][0]
        outer = self.random.choice([part for part in range(1, size + 1) if size % part == 0])
        singles = [[other] for other in range(x.rank)]
        return self.reshape(x, [*singles[:axis], outer, size // outer, *singles[axis + 1 :]])

    def step_slice(self, x):
        axis = self.axis(x)
        start, end, step = self.random.choice(
            ((0, 1, 1), (1, 99, 1), (-1, 99, 1), (0, -1, 1), (0, 99, 2), (-1, -99, -1), (-1, -99, -3), (1, 3, 1))
        )
        size = changed(x.shape[axis], lambda length: len(range(length)[start:end:step]))
        need(min(size) > 0)
        return self.add("Slice", [x, [start], [end], [axis], [step]], x.resized(axis, size))

    def step_pad(self, x):
        axis = self.axis(x)
        pads = [self.random.randint(0, 2), self.random.randint(0, 2)]
        mode = self.random.choice(("constant", "constant", "edge"))
        shape = x.resized(axis, changed(x.shape[axis], lambda length: length + sum(pads)))
        return self.add("Pad", [x, pads, self.random.choice((0.0, 1.5)), [axis]], shape, mode=mode)

    def step_concat(self, x):
        axis = self.axis(x)
        size = self.random.choice((x.shape[axis], fixed(1), fixed(3)))
        pieces = [x, self.operand(x.resized(axis, size))]
        self.random.shuffle(pieces)
        return self.add("Concat", pieces, x.resized(axis, tuple(np.add(size, x.shape[axis]).tolist())), axis=axis)

    def step_cut_and_rejoin(self, x):
        axis = self.axis(x)
        cut, step = self.random.randint(1, 8), self.random.choice((1, 1, 1, -1))
        ends = (0, cut, 2**62) if step == 1 else (2**62, -cut - 1, -(2**62))
        need(min(x.shape[axis]) > cut)
        pieces = [self.add("Slice", [x, [ends[i]], [ends[i + 1]], [axis], [step]]) for i in range(2)]
        self.random.shuffle(pieces)
        return self.add("Concat", pieces, x.shape, axis=axis)

    def step_grow(self, x):
        """Each layer reads all the earlier ones, or the last columns of those."""
        need(x.rank >= 2 and is_static(x.shape[-1]) and x.shape[-1][0] <= 64)
        pieces, width = [x], x.shape[-1][0]
        for _ in range(self.random.randint(2, 3)):
            added, skipped = self.random.choice((3, 4, 8)), self.random.choice((0, 0, width // 2))
            read = self.add("Slice", [x, [skipped], [width], [-1]])
            read = self.add("Tanh", [read]) if self.random.random() < 0.5 else read
            pieces.append(self.add("MatMul", [read, self.weights(width - skipped, added, scale=width**-0.5)]))
            width += added
            x = self.add("Concat", pieces, x.resized(x.rank - 1, fixed(width)), axis=-1)
        return x

    def step_repeat(self, x):
        axis, count = self.random.randint(0, x.rank), self.random.randint(2, 3)
        sizes = [count if other == axis else 1 for other in range(x.rank + 1)]
        shape = (*x.shape[:axis], fixed(count), *x.shape[axis:])
        y = self.add("Expand", [self.add("Unsqueeze", [x, [axis]]), sizes], shape)
        return self.step_join_axes(y) if x.rank and self.random.random() < 0.6 else y

    def step_gather(self, x):
        axis = self.axis(x)
        length = min(x.shape[axis])
        indices = self.values.integers(-length, length, self.random.choice(((), (2,), (5,), (2, 3))))
        return self.add("Gather", [x, indices], x.resized(axis, *map(fixed, indices.shape)), axis=axis)

    def step_upsample(self, x):
        need(x.rank == 4)
        shape = (*x.shape[:2], *(changed(size, lambda length: 2 * length) for size in x.shape[2:]))
        return self.add(
            "Resize", [x, None, np.float32([1, 1, 2, 2])], shape, mode=self.random.choice(("nearest", "linear"))
        )

    # ---- Reductions ----

    def step_reduce(self, x):
        need(x.rank)
        axes = sorted(self.random.sample(range(x.rank), self.random.randint(1, min(2, x.rank))))
        op = self.random.choice(("ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"))
        if self.random.random() < 0.5:
            return self.add("Sub", [x, self.add(op, [x, axes])], x.shape)
        return self.add(op, [x, axes], [size for axis, size in enumerate(x.shape) if axis not in axes], keepdims=0)

    def step_softmax(self, x):
        return self.add("Softmax", [x], x.shape, axis=self.axis(x))

    def step_cumulate(self, x):
        return self.add("CumSum", [x, np.int64(self.axis(x))], x.shape, reverse=self.random.randint(0, 1))

    def step_layer_norm(self, x):
        need(x.rank and is_static(x.shape[-1]))
        width = x.shape[-1][0]
        return self.add("LayerNormalization", [x, self.weights(width), self.weights(width)], x.shape, epsilon=0.1)

    def step_group_norm(self, x):
        need(x.rank >= 3 and is_static(x.shape[1]) and x.shape[1][0] % 2 == 0)
        groups = self.add("Reshape", [x, [0, 2, -1]])
        normed = self.add("InstanceNormalization", [groups, self.weights(2), self.weights(2)], epsilon=0.1)
        return self.add("Reshape", [normed, self.add("Shape", [x])], x.shape)

    # ---- Products ----

    def step_dense(self, x):
        need(x.rank and is_static(x.shape[-1]))
        return self.dense(x, self.random.choice(STATIC_SIZES))

    def step_matmul(self, x):
        need(x.rank >= 2)
        columns = fixed(self.random.choice(STATIC_SIZES))
        batch = [size if self.random.random() < 0.8 else fixed(1) for size in x.shape[:-2]]
        y = self.add("MatMul", [x, self.operand([*batch, x.shape[-1], columns])], x.resized(x.rank - 1, columns))
        return self.add("Mul", [y, max(x.shape[-1]) ** -0.5], y.shape)

    def window(self, x):
        need(3 <= x.rank <= 5)
        size, stride = self.random.choice(((1, 1), (3, 1), (3, 2), (2, 2), (1, 2)))
        count = x.rank - 2
        spatial = [changed(axis, lambda length: (length + size // 2 * 2 - size) // stride + 1) for axis in x.shape[2:]]
        return spatial, {"kernel_shape": [size] * count, "strides": [stride] * count, "pads": [size // 2] * 2 * count}

    def step_conv(self, x):
        spatial, window = self.window(x)
        need(is_static(x.shape[1]))
        channels = x.shape[1][0]
        groups = self.random.choice((1, 1, channels))
        filters = channels if groups > 1 else self.random.choice(STATIC_SIZES)
        taps = [channels // groups, *window["kernel_shape"]]
        operands = [x, self.weights(filters, *taps, scale=math.prod(taps) ** -0.5), self.weights(filters)]
        y = self.add(
            "Conv",
            operands[: self.random.randint(2, 3)],
            (x.shape[0], fixed(filters), *spatial),
            group=groups,
            **window,
        )
        if self.random.random() < 0.5:
            return y
        statistics = [self.weights(filters) for _ in range(3)] + [1 + np.abs(self.weights(filters))]
        return self.add("BatchNormalization", [y, *statistics], y.shape)

    def step_pool(self, x):
        spatial, window = self.window(x)
        return self.add(self.random.choice(("MaxPool", "AveragePool")), [x], (*x.shape[:2], *spatial), **window)

    def step_attention(self, x):
        need(x.rank == 3 and is_static(x.shape[-1]) and max(x.shape[1]) <= 40)
        heads, width = self.random.choice(((1, 16), (2, 8), (4, 8)))
        x = self.add("Tanh", [x], x.shape)
        q, k, v = (self.reshape(self.dense(x, heads * width), [[0], [1], heads, width]) for _ in range(3))
        q, k, v = self.transpose(q, [0, 2, 1, 3]), self.transpose(k, [0, 2, 3, 1]), self.transpose(v, [0, 2, 1, 3])
        scores = self.add("MatMul", [self.add("Mul", [q, 0.3]), k], q.resized(3, x.shape[1]))
        mask_shape = self.broadcast_shape(scores)
        scores = self.random.choice(
            (
                lambda: scores,
                lambda: self.add("Add", [scores, self.operand(mask_shape)]),
                lambda: self.add("Where", [self.input(mask_shape, bool), scores, -1e9]),
            )
        )()
        mixed = self.add("MatMul", [self.add("Softmax", [scores]), v], v.shape)
        return self.reshape(self.transpose(mixed, [0, 2, 1, 3]), [[0], [1], [2, 3]])


class ExtremeGraph(RandomGraph):
    """Some of its inputs and constants are huge, tiny, zero, infinite or NaN: a few elements, or all of them."""

    OUTLIERS = (np.inf, -np.inf, np.nan, 0.0, 3e38, -3e38, 1e30, -1e20, 1.5 * 2**23, -9999.0, 1e-20, -1e-30, 1e-40)
    FACTORS = (1e30, 1e18, 2.0**60, 1e8, 1e-8, 2.0**-60, 1e-18, 1e-30)

    def weights(self, *shape, scale=1.0, odds=0.15):
        values = super().weights(*shape, scale=scale)
        if self.random.random() < odds:
            values *= np.float32(self.random.choice(self.FACTORS))
        while self.random.random() < odds:
            values.flat[self.random.randrange(values.size)] = self.random.choice(self.OUTLIERS)
        return values

    def input(self, shape, dtype=np.float32):
        x = super().input(shape, dtype)
        for feeds in self.feeds[1:] if dtype is not bool else ():
            feeds[x.name] = self.weights(*feeds[x.name].shape, odds=0.6 if len(self.inputs) == 1 else 0.2)
        return x

    def step_scale(self, x):
        factor = self.random.choice((0.5, -1.5, *self.OUTLIERS, *self.FACTORS))
        return self.add(self.random.choice(("Mul", "Div", "Add", "Sub")), [x, float(factor)], x.shape)

    def step_affine(self, x):
        """Scales and shifts for each column of a product. It is an output too, since later steps may hide a fault."""
        y = super().step_dense(x)
        for _ in range(self.random.randint(1, 3)):
            constant = self.weights(self.random.choice((1, y.shape[-1][0])), odds=0.6)
            y = self.add(self.random.choice(("Mul", "Div", "Add", "Sub")), [y, constant], y.shape)
        self.shown.append(y)
        return y

    def step_dense(self, x):
        return self.step_affine(x)

    def step_steep(self, x):
        if self.random.random() < 0.5:
            return self.add("Exp", [x], x.shape)
        return self.add(
            "Div", [x, self.add("Sqrt", [self.add("Abs", [self.operand(self.broadcast_shape(x))])])], x.shape
        )
