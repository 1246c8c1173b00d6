"""Each of TensorRT's layers over its modes, against NumPy or ONNX Runtime. C++ has the same mapping."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from helpers import make_model, node, noise, reference
from tensorrt_helpers import Logger, Memory, infer

import kilnrt.tensorrt as trt

TYPES = {np.dtype(trt.nptype(dtype)): dtype for dtype in trt.DataType}
X = noise(2, 4, 7, 6)
erf = np.vectorize(math.erf)


class Net:
    """A network whose outputs each have an expected value. It is built and checked once."""

    def __init__(self):
        self.builder = trt.Builder(Logger())
        self.network, self.config = self.builder.create_network(), self.builder.create_builder_config()
        self.config.clear_flag(trt.BuilderFlag.TF32)
        self.profile, self.feeds, self.expected = self.builder.create_optimization_profile(), {}, {}

    def __getattr__(self, name):
        return getattr(self.network, name)

    def input(self, array, dynamic=()):
        name = f"input{len(self.feeds)}"
        self.feeds[name] = np.array(array, order="C")
        least = [1 if axis in dynamic else size for axis, size in enumerate(array.shape)]
        most = [2 * size if axis in dynamic else size for axis, size in enumerate(array.shape)]
        if dynamic:
            self.profile.set_shape(name, least, most, most)
        return self.add_input(name, TYPES[array.dtype], [low if low == high else -1 for low, high in zip(least, most)])

    def constant(self, value, dtype=np.int32):
        array = np.asarray(value, dtype)
        return self.add_constant(array.shape, array).get_output(0)

    def expect(self, layer, *values, **properties):
        """A value of None is only run. Float64 stands for float32."""
        for name, value in properties.items():
            setattr(layer, name, value)
        for index, value in enumerate(values):
            tensor = layer.get_output(index)
            tensor.name = f"{len(self.expected)}: {type(layer).__name__} {properties}"[:200]
            self.mark_output(tensor)
            value = value if value is None else np.asarray(value)
            self.expected[tensor] = value.astype(np.float32) if value is not None and value.dtype == float else value

    def build(self):
        self.config.add_optimization_profile(self.profile)
        return self.builder.build_engine(self.network, self.config)

    def check(self):
        engine = self.build()
        assert engine, self.builder.logger.errors
        with Memory() as memory:
            outputs = infer(engine, memory, self.feeds)
        for tensor, value in self.expected.items():
            if value is not None:
                assert tensor.dtype == TYPES[value.dtype], tensor.name
                assert all(size in (-1, real) for size, real in zip(tensor.shape, value.shape, strict=True)), (
                    tensor.name
                )
                assert (outputs[tensor.name].dtype, outputs[tensor.name].shape) == (value.dtype, value.shape), (
                    tensor.name
                )
                actual, wanted = outputs[tensor.name].astype(float), value.astype(float)
                np.testing.assert_allclose(actual, wanted, rtol=2e-5, atol=2e-5, err_msg=tensor.name)
        return list(outputs.values())


@pytest.fixture
def net():
    return Net()


def onnx(op, *inputs, **attributes):
    """ONNX Runtime's first output for one node. None leaves out an input."""
    feeds = {f"x{index}": np.asarray(value) for index, value in enumerate(inputs) if value is not None}
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    return reference(make_model([node(op, names, **attributes)], feeds), feeds)["y"]


def ints(values):
    return np.asarray(values, np.int32)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


# ---- Element by element ----


def test_activation(net):
    x, a, b = X.astype(float), 0.3, 1.7
    formulas = {
        "RELU": np.maximum(x, 0),
        "SIGMOID": 1 / (1 + np.exp(-x)),
        "TANH": np.tanh(x),
        "LEAKY_RELU": np.where(x > 0, x, a * x),
        "ELU": np.where(x > 0, x, a * np.expm1(x)),
        "SELU": b * np.where(x > 0, x, a * np.expm1(x)),
        "SOFTSIGN": x / (1 + abs(x)),
        "SOFTPLUS": a * np.log1p(np.exp(b * x)),
        "CLIP": np.clip(x, a, b),
        "HARD_SIGMOID": np.clip(a * x + b, 0, 1),
        "SCALED_TANH": a * np.tanh(b * x),
        "THRESHOLDED_RELU": np.where(x > a, x, 0),
        "GELU_ERF": x / 2 * (1 + erf(x / math.sqrt(2))),
        "GELU_TANH": x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    }
    tensor = net.input(X)
    for kind in trt.ActivationType:
        net.expect(net.add_activation(tensor, kind), formulas[kind.name], alpha=a, beta=b)
    for name, op in {"SOFTPLUS": "Softplus", "LEAKY_RELU": "LeakyRelu", "SELU": "Selu", "CLIP": "Clip"}.items():
        net.expect(net.add_activation(tensor, trt.ActivationType[name]), onnx(op, X))
    net.check()


@pytest.mark.filterwarnings("ignore:invalid value")
def test_unary(net):
    x = np.concatenate([noise(20), np.float32([0.5, 1.5, -2.5])])
    others = {"RECIP": np.reciprocal, "NEG": np.negative, "ERF": erf}
    others |= {name: getattr(np, f"arc{name[1:].lower()}") for name in ("ASIN", "ACOS", "ATAN")}
    others |= {"ASINH": np.arcsinh, "ACOSH": np.arccosh, "ATANH": np.arctanh}
    odd = {"NOT": x > 0, "ISINF": np.float32([1, -np.inf, np.nan]), "ISNAN": np.float32([1, np.inf, np.nan])}
    for op in trt.UnaryOperation:
        function = np.logical_not if op.name == "NOT" else others.get(op.name) or getattr(np, op.name.lower())
        net.expect(net.add_unary(net.input(odd.get(op.name, x)), op), function(odd.get(op.name, x)))
    for op, function in [("ABS", abs), ("NEG", np.negative), ("SIGN", np.sign)]:
        net.expect(net.add_unary(net.input(ints([-3, 0, 2])), trt.UnaryOperation[op]), function(ints([-3, 0, 2])))
    net.check()


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int64, bool])
def test_elementwise(net, dtype):
    a, b = np.array([[7], [-7], [0], [2]]).astype(dtype), np.array([[2, -2, 0 if dtype is bool else 7]]).astype(dtype)
    if dtype is bool:
        results = {"AND": a & b, "OR": a | b, "XOR": a ^ b, "EQUAL": a == b}
    else:
        results = {"SUM": a + b, "PROD": a * b, "MAX": np.maximum(a, b), "MIN": np.minimum(a, b), "SUB": a - b}
        results |= {"DIV": (a / b).astype(dtype), "FLOOR_DIV": a // b, "EQUAL": a == b, "GREATER": a > b, "LESS": a < b}
    first, second = net.input(a, dynamic=[0]), net.input(b)
    for name, result in results.items():
        net.expect(net.add_elementwise(first, second, trt.ElementWiseOperation[name]), result)
    if dtype is not bool:
        net.expect(net.add_elementwise(first, net.constant([[3]], dtype), trt.ElementWiseOperation.POW), a**3)
    net.check()


def test_scale(net):
    x, tensor = abs(X), net.input(abs(X), dynamic=[0])
    for mode, shape in {"UNIFORM": [1], "CHANNEL": [4, 1, 1], "ELEMENTWISE": [4, 7, 6]}.items():
        shift, scale, power = (abs(noise(*shape, seed=seed)) for seed in range(3))
        net.expect(net.add_scale(tensor, trt.ScaleMode[mode], shift, scale, power), (x * scale + shift) ** power)
        net.expect(net.add_scale(tensor, trt.ScaleMode[mode], scale=trt.Weights(scale), power=trt.Weights()), x * scale)
    net.expect(net.add_scale_nd(tensor, trt.ScaleMode.CHANNEL, shift=noise(7), channel_axis=2), x + noise(7)[:, None])
    net.expect(net.add_scale_nd(tensor, trt.ScaleMode.ELEMENTWISE, noise(7, 6), channel_axis=2), x + noise(7, 6))
    net.expect(net.add_scale(tensor, trt.ScaleMode.UNIFORM), x)
    net.check()


def test_parametric_relu_and_select(net):
    x, slopes = net.input(X), noise(1, 4, 1, 1)
    net.expect(net.add_parametric_relu(x, net.constant(slopes, np.float32)), np.where(X > 0, X, X * slopes))
    net.expect(net.add_select(net.input(slopes > 0), x, net.input(slopes)), np.where(slopes > 0, X, slopes))
    net.check()


def test_constant_cast_and_identity(net):
    x = net.input(abs(X) * 9)
    for dtype in (np.float32, np.float16, ml_dtypes.bfloat16, np.int32, np.int64, bool):
        values = np.arange(6).reshape(2, 3).astype(dtype)
        net.expect(net.add_constant((2, 3), values), values)
        net.expect(net.add_cast(x, TYPES[np.dtype(dtype)]), (abs(X) * 9).astype(dtype))
        net.network[-2].get_output(0).dtype = net.network[-1].get_output(0).dtype = TYPES[np.dtype(dtype)]
    net.expect(net.add_identity(x), abs(X) * 9)
    converting = net.add_identity(x)
    converting.set_output_type(0, trt.int32)
    net.expect(converting, ints(abs(X) * 9))
    net.check()


@pytest.mark.parametrize("dtype", [trt.int8, trt.fp8])
def test_quantize_and_dequantize(net, dtype):
    x = net.input(X)
    for scale, axis in [(np.float32(0.01), {}), (np.float32([0.01, 0.02, 0.03, 0.004]), {"axis": 1})]:
        steps = X / scale.reshape(-1, 1, 1)
        steps = np.clip(np.round(steps), -128, 127) if dtype == trt.int8 else np.clip(steps, -448, 448)
        quantize = net.add_quantize(x, net.constant(scale, np.float32), dtype)
        net.expect(quantize, **axis)
        dequantize = net.add_dequantize(quantize.get_output(0), net.constant(scale, np.float32), trt.float32)
        net.expect(dequantize, steps.astype(trt.nptype(dtype)).astype(np.float32) * scale.reshape(-1, 1, 1), **axis)
    net.check()


def test_fill(net):
    linspace = trt.FillOperation.LINSPACE
    net.expect(net.add_fill([4], linspace), np.arange(4) * 0.5 + 2, alpha=2.0, beta=0.5)
    net.expect(net.add_fill([3], linspace, trt.int64), np.arange(3) * 3 + 2**40 + 1, alpha=2**40 + 1, beta=3)
    grid = net.add_fill([], linspace, trt.int32)
    shape = net.add_shape(net.input(noise(2, 3), dynamic=[0, 1])).get_output(0)
    for index, tensor in enumerate([shape, net.constant(5), net.constant([10, -1])]):
        grid.set_input(index, tensor)
    net.expect(grid, ints([[5, 4, 3], [15, 14, 13]]))
    net.expect(net.add_fill([100, 100], trt.FillOperation.RANDOM_UNIFORM), None, alpha=2.0, beta=5.0)
    net.expect(net.add_fill([100, 100], trt.FillOperation.RANDOM_NORMAL), None, alpha=2.0, beta=5.0)
    *_, uniform, normal = net.check()
    assert [uniform.min(), uniform.mean(), uniform.max()] == pytest.approx([2, 3.5, 5], abs=0.05)
    assert [normal.mean(), normal.std()] == pytest.approx([2, 5], abs=0.25)


# ---- Windows ----


def same_padding(mode, sizes, window, stride):
    """The pads before each axis, and then those after."""
    totals = [max((-(-size // step) - 1) * step + span - size, 0) for size, span, step in zip(sizes, window, stride)]
    before = [total // 2 if mode == trt.PaddingMode.SAME_UPPER else total - total // 2 for total in totals]
    return before + [total - first for total, first in zip(totals, before)]


def test_convolution(net):
    x, w, b = net.input(X, dynamic=[0, 2]), noise(6, 4, 3, 2), noise(6)
    for properties, attributes in [
        ({}, {}),
        ({"stride_nd": (2, 1), "padding_nd": (1, 2)}, {"strides": [2, 1], "pads": [1, 2, 1, 2]}),
        ({"pre_padding": (2, 0), "post_padding": (0, 1)}, {"pads": [2, 0, 0, 1]}),
        ({"dilation": trt.DimsHW(2, 3), "padding": (1, 1)}, {"dilations": [2, 3], "pads": [1] * 4}),
        (
            {"stride": (3, 3), "padding_mode": trt.PaddingMode.EXPLICIT_ROUND_UP},
            {"strides": [3, 3], "pads": [0, 0, 2, 2]},
        ),
        *(
            (
                {"stride_nd": (2, 1), "dilation_nd": (2, 1), "padding_mode": mode},
                {"strides": [2, 1], "dilations": [2, 1], "pads": same_padding(mode, (7, 6), (5, 2), (2, 1))},
            )
            for mode in (trt.PaddingMode.SAME_UPPER, trt.PaddingMode.SAME_LOWER)
        ),
    ]:
        net.expect(net.add_convolution_nd(x, 6, (3, 2), w, b), onnx("Conv", X, w, b, **attributes), **properties)
    grouped = noise(6, 2, 3, 2)
    net.expect(net.add_convolution(x, 6, (3, 2), grouped), onnx("Conv", X, grouped, group=2), num_groups=2)
    volume, cube = noise(1, 2, 4, 5, 3), noise(3, 2, 2, 2, 2)
    net.expect(net.add_convolution_nd(net.input(volume), 3, (2, 2, 2), cube), onnx("Conv", volume, cube))
    fed = net.add_convolution_nd(x, 6, (3, 2), trt.Weights())
    fed.set_input(1, net.input(w))
    fed.set_input(2, net.input(b))
    net.expect(fed, onnx("Conv", X, w, b))
    half = w.astype(np.float16)
    net.expect(net.add_convolution_nd(x, 6, (3, 2), half), onnx("Conv", X, half.astype(np.float32)))
    net.check()


def test_deconvolution(net):
    x, w, b = net.input(X, dynamic=[0, 3]), noise(4, 3, 3, 4), noise(3)
    for properties, attributes in [
        ({}, {}),
        ({"stride_nd": (2, 3), "padding_nd": (1, 2)}, {"strides": [2, 3], "pads": [1, 2, 1, 2]}),
        ({"pre_padding": (2, 0), "post_padding": (0, 1)}, {"pads": [2, 0, 0, 1]}),
        ({"dilation_nd": (2, 1)}, {"dilations": [2, 1]}),
        ({"stride_nd": (2, 2), "padding_mode": trt.PaddingMode.SAME_UPPER}, {"strides": [2, 2], "pads": [0, 1, 1, 1]}),
        ({"stride_nd": (2, 2), "padding_mode": trt.PaddingMode.SAME_LOWER}, {"strides": [2, 2], "pads": [1, 1, 0, 1]}),
    ]:
        expected = onnx("ConvTranspose", X, w, b, **attributes)
        net.expect(net.add_deconvolution_nd(x, 3, (3, 4), w, b), expected, **properties)
    net.expect(net.add_deconvolution_nd(x, 6, (3, 4), w), onnx("ConvTranspose", X, w, group=2), num_groups=2)
    net.check()


@pytest.mark.parametrize("kind", trt.PoolingType)
def test_pooling(net, kind):
    x, window, stride = net.input(X, dynamic=[0]), (3, 3), (2, 2)
    cases = [({}, {}), ({"padding_nd": (1, 1)}, {"pads": [1] * 4})]
    cases += [({"pre_padding": (0, 1), "post_padding": (2, 0)}, {"pads": [0, 1, 2, 0]})]
    for mode in (trt.PaddingMode.SAME_UPPER, trt.PaddingMode.SAME_LOWER):
        cases += [({"padding_mode": mode}, {"pads": same_padding(mode, (7, 6), window, stride)})]
    cases = [(*case, excludes) for case in cases for excludes in (True, False)]
    cases += [({"padding_mode": trt.PaddingMode.EXPLICIT_ROUND_UP}, {"ceil_mode": 1}, True)]
    share = {"MAX": 0, "AVERAGE": 1, "MAX_AVERAGE_BLEND": 0.25}[kind.name]
    for properties, attributes, excludes in cases:
        attributes = attributes | {"kernel_shape": window, "strides": stride}
        most, mean = (
            onnx("MaxPool", X, **attributes),
            onnx("AveragePool", X, count_include_pad=not excludes, **attributes),
        )
        properties = properties | {
            "stride_nd": stride,
            "blend_factor": 0.25,
            "average_count_excludes_padding": excludes,
        }
        net.expect(net.add_pooling_nd(x, kind, window), (1 - share) * most + share * mean, **properties)
    volume = noise(1, 2, 3, 4, 5)
    most, mean = (onnx(op, volume, kernel_shape=[2, 2, 3]) for op in ("MaxPool", "AveragePool"))
    net.expect(
        net.add_pooling_nd(net.input(volume), kind, (2, 2, 3)), (1 - share) * most + share * mean, blend_factor=0.25
    )
    net.check()


def test_windows_take_several_batch_axes(net):
    stacked, w = noise(3, 2, 4, 7, 6), noise(4, 4, 3, 2)
    x, joined = net.input(stacked, dynamic=[0]), stacked.reshape(6, 4, 7, 6)
    for layer, expected in [
        (net.add_convolution_nd(x, 4, (3, 2), w), onnx("Conv", joined, w)),
        (net.add_deconvolution_nd(x, 4, (3, 2), w), onnx("ConvTranspose", joined, w)),
        (net.add_pooling_nd(x, trt.PoolingType.MAX, (3, 2)), onnx("MaxPool", joined, kernel_shape=[3, 2])),
    ]:
        net.expect(layer, expected.reshape(3, 2, *expected.shape[1:]))
    net.check()


def test_lrn(net):
    net.expect(net.add_lrn(net.input(X), 3, 0.5, 0.75, 2), onnx("LRN", X, size=3, alpha=0.5, beta=0.75, bias=2.0))
    net.check()


# ---- Products and reductions ----


def test_products(net):
    operations = trt.MatrixOperation
    a, b = noise(2, 1, 3, 4), noise(1, 5, 4, 6)
    firsts = {
        operations.NONE: (a, "xymk"),
        operations.TRANSPOSE: (a.swapaxes(2, 3), "xykm"),
        operations.VECTOR: (a[:, :, 0], "xyk"),
    }
    seconds = {
        operations.NONE: (b, "xykn"),
        operations.TRANSPOSE: (b.swapaxes(2, 3), "xynk"),
        operations.VECTOR: (b[..., 0], "xyk"),
    }
    for (op0, (first, left)), (op1, (second, right)) in itertools.product(firsts.items(), seconds.items()):
        result = "".join(axis for axis in "xymn" if axis in left + right)
        layer = net.add_matrix_multiply(net.input(first), op0, net.input(second), op1)
        net.expect(layer, np.einsum(f"{left},{right}->{result}", first, second))
    for equation, operands in {"ij,jk->ki": [noise(2, 3), noise(3, 4)], "ii": [noise(3, 3)]}.items():
        net.expect(net.add_einsum(list(map(net.input, operands)), equation), np.einsum(equation, *operands))
    w, bias = noise(5, X[0].size) / 8, noise(5)
    expected = (X.reshape(2, -1) @ w.T + bias).reshape(2, 5, 1, 1)
    net.expect(net.add_fully_connected(net.input(X, dynamic=[0]), 5, w, bias), expected)
    net.check()


def test_reduce_and_cumulative(net):
    x = net.input(X, dynamic=[1])
    functions = {"SUM": np.sum, "PROD": np.prod, "MAX": np.max, "MIN": np.min, "AVG": np.mean}
    for op, (axes, keeps) in itertools.product(trt.ReduceOperation, [((1, 3), True), ((0,), False)]):
        layer = net.add_reduce(x, op, sum(1 << axis for axis in axes), keeps)
        net.expect(layer, functions[op.name](X, axes, keepdims=keeps))
    for exclusive, reverse in itertools.product([False, True], repeat=2):
        layer = net.add_cumulative(x, net.constant(2), trt.CumulativeOperation.SUM, exclusive, reverse)
        net.expect(layer, onnx("CumSum", X, ints(2), exclusive=exclusive, reverse=reverse))
    net.check()


def test_softmax(net):
    x = net.input(X)
    net.expect(net.add_softmax(x), softmax(X, 1))
    net.expect(net.add_softmax(net.input(noise(3, 5))), softmax(noise(3, 5), 0))  # by default, the third from the end
    for axis in range(4):
        net.expect(net.add_softmax(x), softmax(X, axis), axes=1 << axis)
    rows, bounds = noise(1, 3, 5), ints([[[5], [2], [1]]])
    expected = softmax(np.where(np.arange(5) < bounds, rows, -np.inf), 2)
    net.expect(net.add_ragged_softmax(net.input(rows), net.input(bounds)), expected)
    net.check()


def test_normalization(net):
    def normalized(x, axes):
        return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.1)

    x = net.input(X, dynamic=[0])
    for axes, shape in [((3,), (1, 1, 1, 6)), ((2, 3), (1, 1, 7, 6)), ((2, 3), (1, 4, 1, 1)), ((1,), (1, 4, 1, 1))]:
        scale, bias = noise(*shape), noise(*shape, seed=1)
        layer = net.add_normalization(x, net.input(scale), net.input(bias), sum(1 << axis for axis in axes))
        net.expect(layer, normalized(X, axes) * scale + bias, epsilon=0.1)
    scale, bias = noise(1, 2, 1, 1), noise(1, 2, 1, 1, seed=1)
    expected = (normalized(X.reshape(2, 2, -1, 6), (2, 3)) * scale + bias).reshape(X.shape)
    net.expect(net.add_normalization(x, net.input(scale), net.input(bias), 0b1100), expected, epsilon=0.1, num_groups=2)
    net.check()


def test_topk(net):
    x = net.input(X, dynamic=[0])
    for op, axis in itertools.product(trt.TopKOperation, [1, 3]):
        order = np.argsort(-X if op == trt.TopKOperation.MAX else X, axis).take(range(3), axis)
        net.expect(net.add_topk(x, op, 3, 1 << axis), np.take_along_axis(X, order, axis), ints(order))
    fed = net.add_topk(x, trt.TopKOperation.MIN, 1, 1 << 3)
    fed.set_input(1, net.constant(2))
    net.expect(fed, np.sort(X)[..., :2])
    net.expect(net.add_topk(x, trt.TopKOperation.MAX, 1, 1, trt.int64), None, X.argmax(0)[None])
    net.check()


@pytest.mark.parametrize("box_format", trt.BoundingBoxFormat)
def test_nms(net, box_format):
    rng = np.random.default_rng(0)
    boxes, scores = rng.random((2, 20, 4), np.float32), rng.random((2, 20, 3), np.float32)
    boxes[..., 2:] += boxes[..., :2]
    limits = np.array([4]), np.float32([0.3]), np.float32([0.2])
    chosen = onnx("NonMaxSuppression", boxes, scores.swapaxes(1, 2), *limits, center_point_box=int(box_format))
    chosen = sorted(chosen.tolist(), key=lambda row: (row[0], -scores[row[0], row[2], row[1]]))
    layer = net.add_nms(net.input(boxes), net.input(scores), net.constant(4))
    layer.set_input(3, net.constant(0.3, np.float32))
    layer.set_input(4, net.constant(0.2, np.float32))
    net.expect(layer, ints(chosen), ints(len(chosen)), bounding_box_format=box_format)
    net.check()


# ---- Rearranging ----


def test_shuffle(net):
    x = net.input(X, dynamic=[0])
    net.expect(net.add_shuffle(x), X)
    net.expect(net.add_shuffle(x), X.transpose(0, 2, 3, 1), first_transpose=(0, 2, 3, 1))
    net.expect(net.add_shuffle(x), X.reshape(2, -1, 3), reshape_dims=(0, -1, 3))
    properties = {"first_transpose": trt.Permutation([1, 0, 3, 2]), "reshape_dims": (0, -1), "second_transpose": (1, 0)}
    net.expect(net.add_shuffle(x), X.transpose(1, 0, 3, 2).reshape(4, -1).T, **properties)
    net.expect(net.add_shuffle(net.input(noise(1, 1))), noise(1, 1)[0, 0], reshape_dims=())
    empty = net.add_slice(net.input(X), [0] * 4, (2, 0, 7, 6), [1] * 4).get_output(0)
    net.expect(net.add_shuffle(empty), np.zeros((0, 5), np.float32), reshape_dims=(0, 5), zero_is_placeholder=False)
    fed = net.add_shuffle(net.input(X.ravel(), dynamic=[0]))
    fed.set_input(1, net.add_shape(x).get_output(0))
    net.expect(fed, X)
    net.check()


def test_shape_squeeze_and_concatenation(net):
    x = net.input(X, dynamic=[0, 3])
    net.expect(net.add_shape(x), np.array(X.shape))
    wider = net.add_unsqueeze(x, net.constant([0, -1]))
    net.expect(wider, X[None, ..., None])
    net.expect(net.add_squeeze(wider.get_output(0), net.constant([5])), X[None])
    net.expect(net.add_concatenation([x, x]), np.concatenate([X, X], 1))
    net.expect(net.add_concatenation([x, x, x]), np.concatenate([X, X, X], 3), axis=3)
    net.expect(net.add_concatenation([net.input(noise(2)), net.input(noise(3))]), np.concatenate([noise(2), noise(3)]))
    net.check()


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize("mode", trt.SampleMode)
def test_slice(net, mode, is_fed):
    data, margin = noise(5, 4), 20
    padding = {"WRAP": "wrap", "CLAMP": "edge", "REFLECT": "reflect"}.get(mode.name)
    padded = np.pad(data, margin, padding) if padding else np.pad(data, margin, constant_values=7)
    cases = [((1, 0), (2, 4), (2, 1)), ((4, 3), (5, 2), (-1, -2)), ((2, 1), (3, 1), (0, 1))]
    if mode != trt.SampleMode.STRICT_BOUNDS:
        cases += [((-2, -1), (9, 6), (1, 1)), ((-11, 14), (9, 8), (3, -4))]
    x = net.input(data, dynamic=[0] if is_fed else [])
    for case in cases:
        layer = net.add_slice(x, *(((0, 0), (1, 1), (1, 1)) if is_fed else case))
        for index, values in enumerate(case if is_fed else [], 1):
            layer.set_input(index, net.constant(values))
        if mode == trt.SampleMode.FILL:
            layer.set_input(4, net.constant(7, np.float32))
        places = [margin + start + np.arange(size) * stride for start, size, stride in zip(*case)]
        net.expect(layer, padded[np.ix_(*places)], mode=mode)
    net.expect(net.add_slice(x, [1], [2], [2]), data[:, 1::2], axes=[1], mode=mode)
    net.check()


def test_padding(net):
    x = net.input(X, dynamic=[2])
    net.expect(net.add_padding_nd(x, (1, 2), (0, 3)), np.pad(X, [(0, 0), (0, 0), (1, 0), (2, 3)]))
    net.expect(net.add_padding_nd(net.input(X), (-1, 1), (0, -2)), np.pad(X[..., 1:, :-2], [(0, 0)] * 3 + [(1, 0)]))
    net.check()


def test_gather(net):
    x, modes, places = net.input(X), trt.GatherMode, ints([[3, 0, 1], [2, -1, 2]])
    for axis in (1, 3):
        net.expect(net.add_gather(x, net.input(places), axis), X.take(places, axis))
    net.expect(net.add_gather(x, net.constant(1), 0), X[1])
    by_row = np.stack([row.take(own, 1) for row, own in zip(X, places)])
    net.expect(net.add_gather(x, net.input(places), 2), by_row, num_elementwise_dims=1)
    order = ints(np.argsort(X, 2)[:, :, :3])
    net.expect(net.add_gather_v2(x, net.input(order), modes.ELEMENT), np.take_along_axis(X, order, 2), axis=2)
    points = ints([[1, 3], [0, 2]])
    net.expect(net.add_gather_v2(x, net.input(points), modes.ND), X[[1, 0], [3, 2]])
    net.expect(net.add_gather_v2(x, net.input(points), modes.ND), X[[0, 1], [1, 0], [3, 2]], num_elementwise_dims=1)
    net.check()


def test_scatter(net):
    x, order, points = net.input(X), ints(np.argsort(X, 2)[:, :, :3]), ints([[1, 3], [0, 2]])
    by_element, by_point = X.copy(), X.copy()
    np.put_along_axis(by_element, order, noise(*order.shape), 2)
    by_point[[1, 0], [3, 2]] = noise(2, 7, 6)
    layer = net.add_scatter(x, net.input(order), net.input(noise(*order.shape)), trt.ScatterMode.ELEMENT)
    net.expect(layer, by_element, axis=2)
    net.expect(net.add_scatter(x, net.input(points), net.input(noise(2, 7, 6)), trt.ScatterMode.ND), by_point)
    net.check()


def test_one_hot_non_zero_and_reverse_sequence(net):
    places, values = ints([[0, 3], [-1, 1]]), net.constant([-1, 5], np.float32)
    for axis in (0, 1, -1):
        expected = np.moveaxis(np.eye(4)[places] * 6 - 1, -1, axis)
        net.expect(net.add_one_hot(net.input(places), values, net.constant(4), axis), expected)
    net.expect(net.add_non_zero(net.input(X > 1)), ints(np.nonzero(X > 1)))
    net.expect(net.add_non_zero(net.input(X > 1), trt.int64), np.nonzero(X > 1))
    x = net.input(X)
    lengths = np.array([2, 1, 2, 2])
    net.expect(net.add_reverse_sequence(x, net.input(ints(lengths))), onnx("ReverseSequence", X, lengths))
    expected = X.copy()
    expected[0, :, :, :4], expected[1] = X[0, :, :, 3::-1], X[1, :, :, ::-1]
    net.expect(net.add_reverse_sequence(x, net.input(ints([4, 6]))), expected, batch_axis=0, sequence_axis=3)
    net.check()


# ---- Sampling ----


@pytest.mark.parametrize("transformation", trt.ResizeCoordinateTransformation)
def test_resize(net, transformation):
    data = noise(1, 2, 4, 6)
    x, roundings = net.input(data, dynamic=[2]), ["round_prefer_ceil", "round_prefer_floor", "floor", "ceil"]
    cases = [("NEAREST", {"nearest_rounding": way}, {"nearest_mode": roundings[way]}) for way in trt.ResizeRoundMode]
    cases += [("NEAREST", {}, {"nearest_mode": "floor"}), ("LINEAR", {}, {}), ("CUBIC", {}, {})]
    cases += [("CUBIC", {"cubic_coeff": -0.5, "exclude_outside": True}, {"cubic_coeff_a": -0.5, "exclude_outside": 1})]
    for mode, properties, attributes in cases:
        properties |= {"resize_mode": trt.InterpolationMode[mode], "coordinate_transformation": transformation}
        attributes |= {"mode": mode.lower(), "coordinate_transformation_mode": transformation.name.lower()}
        for size in ({"shape": (1, 2, 9, 3)}, {"scales": [1, 1, 2, 0.5]}):
            expected = onnx("Resize", data, None, None, np.array(size.get("shape", (1, 2, 8, 3))), **attributes)
            net.expect(net.add_resize(x), expected, **size, **properties)
    net.expect(net.add_resize(x), data)
    linear = {"resize_mode": trt.ResizeMode.LINEAR, "coordinate_transformation": transformation}
    fed = net.add_resize(x)
    fed.set_input(1, net.constant([1, 2, 1, 6]))
    net.expect(fed, data[:, :, :1], selector_for_single_pixel=trt.ResizeSelector.UPPER, **linear)
    middle = data[:, :, 1:3].mean(2, keepdims=True) if transformation.name == "HALF_PIXEL" else data[:, :, :1]
    net.expect(net.add_resize(x), middle, shape=(1, 2, 1, 6), **linear)
    net.check()


def test_grid_sample(net):
    grid, paddings = noise(2, 3, 5, 2), {"FILL": "zeros", "CLAMP": "border", "REFLECT": "reflection"}
    x, places = net.input(X), net.input(grid)
    for mode, (sample, padding), aligns in itertools.product(trt.InterpolationMode, paddings.items(), [False, True]):
        expected = onnx("GridSample", X, grid, mode=mode.name.lower(), padding_mode=padding, align_corners=aligns)
        properties = {"interpolation_mode": mode, "sample_mode": trt.SampleMode[sample], "align_corners": aligns}
        net.expect(net.add_grid_sample(x, places), expected, **properties)
    net.check()


# ---- Mistakes ----


@pytest.mark.parametrize(
    "add",
    [
        lambda net, x: net.add_convolution_nd(x, 6, (3, 3), noise(6, 4, 3, 2)),
        lambda net, x: net.add_convolution_nd(x, 6, (3, 2), noise(6, 4, 3, 2), noise(5)),
        lambda net, x: net.add_constant((2, 3), noise(5)),
        lambda net, x: net.add_scale(x, trt.ScaleMode.CHANNEL, noise(3)),
        lambda net, x: net.add_slice(x, [0, 0, 0, 2], [2, 4, 7, 6], [1] * 4),
        lambda net, x: net.add_elementwise(x, net.input(noise(2, 4, 7, 5)), trt.ElementWiseOperation.SUM),
        lambda net, x: net.add_reduce(x, trt.ReduceOperation.SUM, 1 << 4, True),
        lambda net, x: net.add_topk(x, trt.TopKOperation.MAX, 1, 0b11),
        lambda net, x: net.add_non_zero(x, trt.float32),
    ],
)
def test_a_bad_layer_is_named(net, add):
    layer = add(net, net.input(X))
    layer.name = "the culprit"
    net.mark_output(layer.get_output(0))
    assert net.build() is None
    assert "the culprit" in net.builder.logger.errors[0]
