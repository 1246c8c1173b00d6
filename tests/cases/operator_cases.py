"""Cases for the corners of operators' specifications."""

import numpy as np
from net import BOOL, I64, Array, Case, Net, normal, uniform
from numpy.random import Generator
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator


def resize_coordinate_modes(rng: Generator) -> Case:
    """A pyramid merge that resizes one map under four coordinate rules."""
    net = Net(rng)
    coarse = net.conv(net.input("coarse", [1, 3, "h", "w"]), 3, 2, 1)
    fine = net.input("fine", [1, 2, "fine_h", "fine_w"])
    sizes = net.op("Shape", fine)
    for rule in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"):
        attrs = {"mode": "linear", "coordinate_transformation_mode": rule}
        resized = net.op("Resize", coarse, "", "", sizes, **attrs)
        net.output(net.op("Add", resized, fine, out=rule), [1, 2, "fine_h", "fine_w"])
    scales = net.floats([1, 1, 2, 2])
    attrs = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    net.op("Resize", coarse, "", scales, mode="nearest", out="nearest", **attrs)
    net.op("Resize", coarse, "", scales, mode="cubic", out="cubic")
    net.output("nearest", [1, 2, "double_h", "double_w"])
    net.output("cubic", [1, 2, "double_h", "double_w"])
    pairs = [((4, 5), (9, 11)), ((7, 6), (5, 13)), ((5, 3), (1, 8))]
    feeds = [{"coarse": normal(rng, 1, 3, *source), fine: normal(rng, 1, 2, *target)} for source, target in pairs]
    return Case(net.model(18), feeds)


def resize_nearest_tie(rng: Generator) -> Case:
    """Source positions that are exactly half way."""
    net = Net(rng)
    x, sizes = net.input("x", [1, 1, 2, "width"]), net.input("sizes", [4], I64)
    net.op("Resize", x, "", "", sizes, out="y", mode="nearest", nearest_mode="round_prefer_ceil")
    net.output("y", ["n", "c", "h", "w"])
    widths = [(20, 6), (28, 2), (26, 7)]
    feeds = [{"x": normal(rng, 1, 1, 2, old), "sizes": np.array([1, 1, 2, new])} for old, new in widths]
    return Case(net.model(17), feeds, "it rounds the scale, and so misses the ties")


def conv_transpose_groups_and_padding(rng: Generator) -> Case:
    """A decoder of grouped, depthwise and explicitly sized transposed convs."""
    net = Net(rng)
    x = net.input("latent", ["n", 4, 3, 4])
    grouped = {"strides": [2, 2], "pads": [1, 0, 1, 1], "output_padding": [1, 0]}
    params = net.weight(4, 3, 3, 3), net.weight(6)
    y = net.op("ConvTranspose", x, *params, group=2, out="grouped", **grouped)
    y = net.op("LeakyRelu", y, alpha=0.2)
    depthwise = {"strides": [2, 1], "dilations": [1, 2], "output_padding": [1, 0]}
    kernel = net.weight(6, 1, 2, 3)
    y = net.op("ConvTranspose", y, kernel, group=6, pads=[1, 2, 1, 2], **depthwise)
    y = net.op("Tanh", y)
    # The full result is 23 x 17, so each axis drops an odd number of cells.
    params = net.weight(6, 2, 3, 3), net.weight(2)
    sized = {"strides": [2, 2], "output_shape": [22, 14]}
    net.op("ConvTranspose", y, *params, out="decoded", **sized)
    net.output("grouped", ["n", 6, 6, 8])
    net.output("decoded", ["n", 2, 22, 14])
    feeds = [{x: normal(rng, n, 4, 3, 4)} for n in (1, 3)]
    return Case(net.model(17), feeds, "its ConvTranspose fails on these groups")


def scatter_nd_reductions(rng: Generator) -> Case:
    """Graph message passing with repeated targets under add, max and mul."""
    net = Net(rng)
    x = net.input("vertices", ["count", 6])
    source = net.input("source", ["edges"], I64)
    target = net.input("target", ["edges"], I64)
    messages = net.op("Tanh", net.dense(net.op("Gather", x, source), 6, 6))
    where = net.unsqueeze(target, 1)
    zeros = net.op("ConstantOfShape", net.op("Shape", x))
    total = net.op("ScatterND", zeros, where, messages, reduction="add")
    net.op("Add", x, total, out="summed")
    net.op("ScatterND", x, where, messages, reduction="max", out="peak")
    gates = net.op("Add", net.op("Sigmoid", messages), net.floats(0.5))
    net.op("ScatterND", x, where, gates, reduction="mul", out="gated")
    for name in ("summed", "peak", "gated"):
        net.output(name, ["count", 6])
    feeds = [
        {
            x: normal(rng, count, 6),
            source: rng.integers(0, count, edges),
            target: rng.integers(0, count, edges),
        }
        for count, edges in ((5, 17), (12, 9), (7, 90))
    ]
    return Case(net.model(18), feeds)


def bilstm_sequence_lens(rng: Generator) -> Case:
    """A tagger over a padded batch; the reverse pass starts at each true end."""
    net = Net(rng)
    x = net.input("frames", ["n", "t", 5])
    lengths = net.input("lengths", ["n"], TensorProto.INT32)
    params = net.weight(2, 24, 5), net.weight(2, 24, 6), net.weight(2, 48)
    net.multi(
        "LSTM",
        [net.op("Transpose", x, perm=[1, 0, 2]), *params, lengths],
        ["steps", "last_hidden", "last_cell"],
        hidden_size=6,
        direction="bidirectional",
    )
    y = net.op("Transpose", "steps", perm=[2, 0, 1, 3])
    y = net.dense(net.op("Reshape", y, net.ints([0, 0, 12])), 12, 4)
    # The specification leaves steps past the end open, so they are masked out.
    clock = net.op("Range", net.ints(0), net.dim(x, 1), net.ints(1))
    ends = net.unsqueeze(net.op("Cast", lengths, to=I64), 1, 2)
    live = net.op("Less", net.unsqueeze(clock, 1), ends)
    net.op("Where", live, y, net.floats(0), out="tags")
    net.output("tags", ["n", "t", 4])
    net.output("last_hidden", [2, "n", 6])
    net.output("last_cell", [2, "n", 6])
    feeds = [
        {x: normal(rng, len(lens), t, 5), lengths: np.array(lens, np.int32)}
        for t, lens in ((7, [3, 7, 1, 5]), (4, [4]), (11, [6, 9]))
    ]
    return Case(net.model(14), feeds, "it has no bidirectional LSTM")


def topk_ties_and_full_sort(rng: Generator) -> Case:
    """TopK over many equal values, and a whole-axis sort along an outer axis."""
    net = Net(rng)
    x = net.input("scores", ["rows", "columns"])
    net.multi("TopK", [x, net.ints([5])], ["best", "best_at"])
    rows = net.unsqueeze(net.dim(x, 0), 0)
    net.multi("TopK", [x, rows], ["sorted", "order"], axis=0, largest=0)
    net.output("best", ["rows", 5])
    net.output("best_at", ["rows", 5], I64)
    net.output("sorted", ["rows", "columns"])
    net.output("order", ["rows", "columns"], I64)
    shapes = [(3, 1025), (37, 5), (1, 33)]
    feeds = [{x: rng.integers(-4, 5, shape).astype(np.int32)} for shape in shapes]
    model = net.model(17)
    for info in (model.graph.input[0], model.graph.output[0], model.graph.output[2]):
        info.type.tensor_type.elem_type = TensorProto.INT32
    return Case(model, feeds)


def qdq_per_channel_zero_points(rng: Generator) -> Case:
    """Asymmetric uint8 activations with per-channel int8 weights."""
    net = Net(rng)
    x = net.input("image", ["n", 3, 6, 6])
    in_scale, mid_scale = 0.02, 0.012

    def requantise(value: str, scale: float, zero: int) -> str:
        params = net.floats(scale), net.const(np.array(zero, np.uint8))
        quantised = net.op("QuantizeLinear", value, *params)
        return net.op("DequantizeLinear", quantised, *params)

    def stored(values: Array, scale: Array, axis: int) -> str:
        zero = net.const(np.zeros(scale.shape, values.dtype))
        params = net.const(values), net.const(scale), zero
        return net.op("DequantizeLinear", *params, axis=axis)

    y = requantise(x, in_scale, 117)
    scale = uniform(rng, 0.001, 0.004, 4)
    kernel = stored(rng.integers(-127, 128, (4, 3, 3, 3), np.int8), scale, 0)
    bias = stored(rng.integers(-4000, 4000, 4, np.int32), scale * in_scale, 0)
    conv = net.op("Conv", y, kernel, bias, strides=[2, 2], pads=[1, 1, 1, 1])
    y = net.op("Flatten", requantise(conv, mid_scale, 90), out="embedding")
    scale = uniform(rng, 0.001, 0.004, 5)
    head = stored(rng.integers(-127, 128, (36, 5), np.int8), scale, 1)
    net.op("MatMul", y, head, out="logits")
    net.output("embedding", ["n", 36])
    net.output("logits", ["n", 5])
    model = net.model(19)
    evaluator = ReferenceEvaluator(model)

    def sample() -> Array:
        """One image that keeps both quantisers away from a rounding edge."""
        while True:
            levels = rng.integers(-135, 155, (1, 3, 6, 6))
            offsets = rng.uniform(-0.4, 0.4, levels.shape)
            image = ((levels + offsets) * in_scale).astype(np.float32)
            steps = evaluator.run([conv], {x: image})[0] / mid_scale
            if np.abs(steps % 1 - 0.5).min() > 0.03:
                return image

    feeds = [{x: np.concatenate([sample() for _ in range(n)])} for n in (1, 3)]
    return Case(model, feeds)


def attention_fully_masked_row(rng: Generator) -> Case:
    """Causal attention over left padding, where some queries may see no key."""
    net = Net(rng)
    x = net.input("hidden", ["n", "t", 8])
    mask = net.input("attention_mask", ["n", "t"], I64)

    def heads(perm: list[int]) -> str:
        split = net.op("Reshape", net.dense(x, 8, 8), net.ints([0, 0, 2, 4]))
        return net.op("Transpose", split, perm=perm)

    query, key, value = heads([0, 2, 1, 3]), heads([0, 2, 3, 1]), heads([0, 2, 1, 3])
    scores = net.op("Mul", net.op("MatMul", query, key), net.floats(0.5))
    clock = net.op("Range", net.ints(0), net.dim(x, 1), net.ints(1))
    causal = net.op("LessOrEqual", clock, net.unsqueeze(clock, 1))
    allowed = net.op("And", net.unsqueeze(net.op("Cast", mask, to=BOOL), 1, 2), causal)

    def softmax_with(fill: float) -> str:
        masked = net.op("Where", allowed, scores, net.floats(fill))
        return net.op("Softmax", masked, axis=-1)

    # A finite fill makes a blind row uniform; an infinite one is zeroed after.
    finite = softmax_with(float(np.finfo(np.float32).min))
    infinite = net.op("Where", allowed, softmax_with(-np.inf), net.floats(0))
    for name, weights in (("finite_fill", finite), ("infinite_fill", infinite)):
        y = net.op("Transpose", net.op("MatMul", weights, value), perm=[0, 2, 1, 3])
        net.output(net.op("Reshape", y, net.ints([0, 0, 8]), out=name), ["n", "t", 8])
    feeds = [
        {
            x: normal(rng, len(pads), t, 8),
            mask: (np.arange(t) >= np.array(pads)[:, None]).astype(np.int64),
        }
        for t, pads in ((6, [0, 2]), (9, [4, 9, 1]), (40, [35]))
    ]
    return Case(net.model(17), feeds)


CASES = [
    resize_coordinate_modes,
    resize_nearest_tie,
    conv_transpose_groups_and_padding,
    scatter_nd_reductions,
    bilstm_sequence_lens,
    topk_ties_and_full_sort,
    qdq_per_channel_zero_points,
    attention_fully_masked_row,
]
