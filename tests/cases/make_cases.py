"""Write the acceptance cases in the ONNX backend-test layout.

Usage: python make_cases.py OUTPUT_FOLDER

Expected outputs come from onnxruntime with graph optimisations off. They are
compared with the ONNX reference evaluator where it can judge the model, and
must survive a small change to the inputs.
"""

from __future__ import annotations

import argparse
import shutil
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from net import BOOL, F32, I64, Array, Net, normal, spaced, uniform
from numpy.random import Generator
from onnx import TensorProto, helper, inliner, numpy_helper
from onnx.reference import ReferenceEvaluator

Feed = dict[str, Array]

INT64_MIN = -(2**63)
RTOL, ATOL = 1e-3, 1e-4
MAX_CASE_BYTES = 150_000


@dataclass
class Case:
    """A model and the inputs of each of its data sets."""

    model: onnx.ModelProto
    feeds: list[Feed]
    # Why the reference evaluator cannot judge this model; empty when it can.
    reference_gap: str = ""


def dynamic_range_position_grid(rng: Generator) -> Case:
    """Coordinate channels and position ids built from the run-time image size."""
    net = Net(rng)
    x = net.input("features", ["n", 4, "h", "w"])
    n, h, w = (net.dim(x, axis) for axis in (0, 2, 3))
    n1, h1, w1 = (net.unsqueeze(extent, 0) for extent in (n, h, w))
    plane = net.op("Concat", n1, net.ints([1]), h1, w1, axis=0)
    coords = []
    for extent, view in ((h, [-1, 1]), (w, [1, -1])):
        limit = net.op("Cast", extent, to=F32)
        centres = net.op("Range", net.floats(0.5), limit, net.floats(1))
        line = net.op("Reshape", net.op("Div", centres, limit), net.ints(view))
        coords.append(net.op("Expand", line, plane))
    mixed = net.conv(net.op("Concat", x, *coords, axis=1), 6, 8, 1)
    flat = net.op("Reshape", mixed, net.op("Concat", n1, net.ints([8, -1]), axis=0))
    ids = net.op("Range", net.ints(0), net.op("Mul", h, w), net.ints(1))
    rows = net.op("Concat", n1, net.ints([1]), axis=0)
    ids = net.op("Expand", ids, rows, out="position_ids")
    position = net.op("Gather", net.weight(32, 8), ids)
    net.op("Add", net.op("Transpose", flat, perm=[0, 2, 1]), position, out="tokens")
    net.output("tokens", ["n", "cells", 8])
    net.output("position_ids", ["n", "cells"], I64)
    shapes = [(1, 4, 3, 5), (2, 4, 6, 4), (3, 4, 1, 7)]
    return Case(net.model(17), [{x: normal(rng, *shape)} for shape in shapes])


def if_branches_differ_in_shape(rng: Generator) -> Case:
    """One If chosen by a shape and one by data; their branches differ in shape."""
    net = Net(rng)
    x = net.input("image", ["n", 3, "h", "w"])
    stem = net.op("Relu", net.conv(x, 3, 4))

    large, small = Net(rng, "large_"), Net(rng, "small_")
    pooled = large.op("AveragePool", stem, kernel_shape=[2, 2], strides=[2, 2])
    large.output(large.conv(pooled, 4, 6), ["n", 6, "half_h", "half_w"])
    small.output(small.conv(stem, 4, 2, 1), ["n", 2, "h", "w"])
    is_large = net.op("Greater", net.dim(x, 2), net.ints(6))
    chosen = net.op("If", is_large, then_branch=large.graph(), else_branch=small.graph())
    features = net.op("Tanh", chosen, out="features")

    flat = net.op("Reshape", features, net.ints([-1]))
    bright, dark = Net(rng, "bright_"), Net(rng, "dark_")
    ends = [bright.op(kind, flat) for kind in ("ReduceMin", "ReduceMax")]
    bright.output(bright.op("Concat", *ends, axis=0), [2])
    dark.output(dark.op("ReduceMean", flat), [1])
    is_bright = net.op("Greater", net.op("ReduceMean", x, keepdims=0), net.floats(0))
    stats = net.op("If", is_bright, then_branch=bright.graph(), else_branch=dark.graph())
    net.op("Mul", stats, net.floats(2.5), out="summary")
    net.output("features", ["n", "out_c", "out_h", "out_w"])
    net.output("summary", ["stats"])
    sets = [((1, 3, 8, 10), 0.6), ((2, 3, 5, 4), -0.6), ((2, 3, 9, 6), -0.6)]
    feeds = [{x: normal(rng, *shape) + shift} for shape, shift in sets]
    return Case(net.model(17), feeds)


def nonzero_select_and_write_back(rng: Generator) -> Case:
    """Refine only the rows a mask selects: some, none and all of them."""
    net = Net(rng)
    points = net.input("points", ["count", 4])
    score = net.input("score", ["count"])
    hits = net.op("NonZero", net.op("Greater", score, net.floats(0)))
    rows = net.op("Transpose", hits, perm=[1, 0], out="rows")
    picked = net.op("Gather", points, net.op("Squeeze", rows, net.ints([1])))
    hidden = net.op("Tanh", net.dense(picked, 4, 8))
    refined = net.dense(hidden, 8, 4, out="refined")
    net.op("ScatterND", points, rows, refined, out="updated")
    net.output("updated", ["count", 4])
    net.output("refined", ["selected", 4])
    net.output("rows", ["selected", 1], I64)
    feeds = []
    for count, share in ((23, 0.4), (9, 0.0), (6, 1.0)):
        sign = np.where(rng.random(count) < share, 1, -1).astype(np.float32)
        values = sign * uniform(rng, 0.2, 1, count)
        feeds.append({points: normal(rng, count, 4), score: values})
    return Case(net.model(17), feeds, "its Gather loses axes on empty indices")


def topk_large_dynamic_k(rng: Generator) -> Case:
    """Proposal ranking with k = min(anchors, 4000), then a k given as an input."""
    net = Net(rng)
    logits = net.input("logits", ["n", "anchors"])
    tail = net.input("tail_count", [1], I64)
    k = net.op("Min", net.unsqueeze(net.dim(logits, 1), 0), net.ints([4000]))
    scaled = net.op("Mul", logits, net.floats(0.75))
    net.multi("TopK", [scaled, k], ["best", "indices"], axis=-1)
    net.op("Sigmoid", "best", out="scores")
    net.multi("TopK", ["best", tail], ["weakest", "places"], axis=1, largest=0)
    net.op("GatherElements", "indices", "places", axis=1, out="weakest_anchors")
    net.output("scores", ["n", "k"])
    net.output("indices", ["n", "k"], I64)
    net.output("weakest_anchors", ["n", "tail"], I64)
    feeds = [
        {logits: spaced(rng, -4, 4, n, anchors), tail: np.array([count], np.int64)}
        for n, anchors, count in ((1, 4300, 5), (3, 37, 1), (2, 130, 12))
    ]
    return Case(net.model(17), feeds, "its GatherElements fails on a long axis")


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


def instance_norm_dynamic_dims(rng: Generator) -> Case:
    """Instance norm, then group norm spelled as Reshape + instance norm."""
    net = Net(rng)
    x = net.input("image", ["n", 3, "h", "w"])
    gain = net.floats(uniform(rng, 0.5, 1.5, 6))
    y = net.op("InstanceNormalization", net.conv(x, 3, 6), gain, net.weight(6))
    y = net.conv(net.op("Relu", y), 6, 8, strides=[2, 2])
    groups = net.op("Reshape", y, net.ints([0, 4, -1]))
    unit = net.floats(np.ones(4)), net.floats(np.zeros(4))
    groups = net.op("InstanceNormalization", groups, *unit, epsilon=1e-2)
    y = net.op("Reshape", groups, net.op("Shape", y))
    y = net.op("Mul", y, net.floats(uniform(rng, 0.5, 1.5, 8, 1, 1)))
    net.op("Add", y, net.weight(8, 1, 1), out="styled")
    net.output("styled", ["n", 8, "half_h", "half_w"])
    shapes = [(1, 3, 8, 8), (3, 3, 5, 11), (2, 3, 14, 6)]
    return Case(net.model(13), [{x: normal(rng, *shape) + 1} for shape in shapes])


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


def uint8_image_input(rng: Generator) -> Case:
    """Camera bytes flipped, transposed and normalised inside the graph."""
    net = Net(rng)
    x = net.input("frame", ["n", "h", "w", 3], TensorProto.UINT8)
    rgb = net.slice(x, [-1], [INT64_MIN], [3], [-1])
    net.slice(rgb, [0, -1], [2**63 - 1, INT64_MIN], [1, 2], [2, -3], out="thumbnail")
    y = net.op("Cast", net.op("Transpose", rgb, perm=[0, 3, 1, 2]), to=F32)
    y = net.op("Sub", y, net.floats(uniform(rng, 100, 130, 3, 1, 1)))
    y = net.op("Div", y, net.floats(uniform(rng, 50, 65, 3, 1, 1)))
    y = net.op("Relu", net.conv(y, 3, 8, strides=[2, 2]))
    y = net.op("Flatten", net.op("GlobalAveragePool", y))
    net.op("Gemm", y, net.weight(5, 8), net.weight(5), transB=1, out="logits")
    net.output("logits", ["n", 5])
    net.output("thumbnail", ["n", "thumb_h", "thumb_w", 3], TensorProto.UINT8)
    shapes = [(1, 16, 16, 3), (2, 9, 14, 3), (3, 5, 7, 3)]
    feeds = [{x: rng.integers(1, 256, shape, np.uint8)} for shape in shapes]
    return Case(net.model(17), feeds)


def empty_cache_and_slices(rng: Generator) -> Case:
    """A decoder step whose cache, evicted part and one slice may be empty."""
    net = Net(rng)
    x = net.input("tokens", [2, "new", 8])
    past = net.input("past", [2, "old", 8])
    padded = net.op("Concat", net.slice(x, [0], [0], [2]), x, axis=2)
    memory = net.op("Concat", past, net.dense(padded, 8, 8), axis=1)
    keys = net.op("Transpose", memory, perm=[0, 2, 1])
    scores = net.op("Mul", net.op("MatMul", x, keys), net.floats(8**-0.5))
    context = net.op("MatMul", net.op("Softmax", scores, axis=-1), memory)
    history = net.op("ReduceSum", net.op("Tanh", past), net.ints([1]))
    net.op("Add", context, history, out="context")
    net.slice(memory, [-6], [2**63 - 1], [1], out="present")
    net.dense(net.slice(memory, [0], [-6], [1]), 8, 3, out="evicted")
    net.output("context", [2, "new", 8])
    net.output("present", [2, "kept", 8])
    net.output("evicted", [2, "dropped", 3])
    feeds = [{x: normal(rng, 2, new, 8), past: normal(rng, 2, old, 8)} for new, old in ((4, 0), (1, 4), (3, 6))]
    return Case(net.model(17), feeds)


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


def opset9_initializers_as_inputs(rng: Generator) -> Case:
    """An old-style export: weights listed as inputs, options as attributes."""
    net = Net(rng)
    x = net.input("image", [1, 3, 8, 8])
    y = net.op("Pad", x, pads=[0, 0, 0, 0, 0, 0, 1, 1], value=0.5)
    y = net.conv(y, 3, 6, strides=[2, 2], pads=[0, 0, 0, 0])
    gain, variance = (net.floats(uniform(rng, 0.5, 1.5, 6)) for _ in range(2))
    y = net.op("BatchNormalization", y, gain, net.weight(6), net.weight(6), variance)
    y = net.op("Clip", y, min=0.0, max=1.5)
    size = net.op("Slice", net.op("Shape", y), starts=[2], ends=[4], axes=[0])
    ratio = net.op("Div", net.floats([8, 8]), net.op("Cast", size, to=F32))
    scales = net.op("Concat", net.floats([1, 1]), ratio, axis=0)
    y = net.op("Upsample", y, scales, mode="nearest")
    y = net.op("Dropout", net.op("Concat", y, x, axis=1), ratio=0.3)
    heat = net.conv(y, 9, 2, out="heat")
    # Before opset 13 this normalises over axes 2 and 3 together.
    net.op("Softmax", heat, axis=2, out="keypoints")
    net.output("heat", [1, 2, 8, 8])
    net.output("keypoints", [1, 2, 8, 8])
    net.inputs[:0] = [
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in net.initializers
    ]
    feeds = [{x: normal(rng, 1, 3, 8, 8)} for _ in range(2)]
    return Case(net.model(9), feeds, "it misreads opset 9 batch norm and Softmax")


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


def outputs_alias_inputs_and_constants(rng: Generator) -> Case:
    """Outputs that no node computes, an unused input and rank-0 values."""
    net = Net(rng)
    x = net.input("features", ["n", 6])
    unused = net.input("unused_hint", ["n", 3])
    temperature = net.input("temperature", [])
    stream = net.input("stream_id", [], I64)
    logits = net.op("Div", net.dense(x, 6, 4), temperature, out="logits")
    net.op("Identity", logits, out="logits_copy")
    best = net.op("ReduceMax", net.op("Softmax", logits), axes=[1], keepdims=0)
    net.op("ReduceMean", best, keepdims=0, out="confidence")
    net.const(uniform(rng, 4, 60, 4, 2), "anchors")
    revision = numpy_helper.from_array(np.array([3, 1], np.int64))
    net.op("Constant", value=revision, out="revision")
    net.output("logits", ["n", 4])
    net.output("logits_copy", ["n", 4])
    net.output("confidence", [])
    net.output(x, ["n", 6])
    net.output(stream, [], I64)
    net.output("anchors", [4, 2])
    net.output("revision", [2], I64)
    feeds = [
        {
            x: normal(rng, n, 6),
            unused: normal(rng, n, 3),
            temperature: uniform(rng, 0.5, 2),
            stream: np.array(rng.integers(1, 10_000)),
        }
        for n in (1, 5)
    ]
    return Case(net.model(17), feeds)


def external_data_weights(rng: Generator) -> Case:
    """A text scorer whose larger weights live in two files beside the model."""
    net = Net(rng)
    ids = net.input("token_ids", ["n", "t"], I64)
    table = net.const(normal(rng, 50, 16), "embedding")
    x = net.op("Gather", table, ids)
    y = net.dense(net.op("Relu", net.dense(x, 16, 33)), 33, 16)
    gain = net.floats(uniform(rng, 0.5, 1.5, 16))
    y = net.op("LayerNormalization", net.op("Add", x, y), gain, net.weight(16))
    net.dense(net.op("ReduceMean", y, axes=[1], keepdims=0), 16, 3, out="logits")
    net.output("logits", ["n", 3])
    model = net.model(17)
    for tensor in model.graph.initializer:
        if len(tensor.raw_data) > 100:
            location = "embedding.bin" if tensor.name == table else "model.onnx.data"
            onnx.external_data_helper.set_external_data(tensor, location)
    shapes = [(1, 7), (4, 3)]
    return Case(model, [{ids: rng.integers(1, 50, shape)} for shape in shapes])


def lstm_as_unbounded_loop(rng: Generator) -> Case:
    """A Keras LSTM as converters write it: a Loop whose trip count is only a ceiling."""
    hidden = 32
    net, body = Net(rng), Net(rng, "while_")
    x = net.input("input_1:0", ["n", "steps", 12])
    steps = net.dim(x, 1)
    by_time = net.op("Transpose", x, perm=[1, 0, 2])
    batch = net.op("Unsqueeze", net.dim(x, 0), axes=[0])
    state = net.op("Concat", batch, net.ints([hidden]), axis=0)
    zeros = net.op("Expand", net.floats(0), state)

    body.input("iteration", [], I64)
    body.input("go_on", [], BOOL)
    time = body.input("time", [], I64)
    h, c = (body.input(name, ["n", hidden]) for name in "hc")
    gates = body.op(
        "Add",
        body.dense(body.op("Gather", by_time, time), 12, 4 * hidden),
        body.op("MatMul", h, net.weight(hidden, 4 * hidden)),
    )
    body.multi("Split", [gates], list("ifgo"), axis=1)
    kept = body.op("Mul", body.op("Sigmoid", "f"), c)
    added = body.op("Mul", body.op("Sigmoid", "i"), body.op("Tanh", "g"))
    body.op("Add", kept, added, out="c_next")
    body.op("Mul", body.op("Sigmoid", "o"), body.op("Tanh", "c_next"), out="h_next")
    body.op("Identity", "h_next", out="h_step")
    body.op("Add", time, body.ints(1), out="time_next")
    body.op("Less", "time_next", steps, out="more")
    body.output("more", [], BOOL)
    body.output("time_next", [], I64)
    for name in ("h_next", "c_next", "h_step"):
        body.output(name, ["n", hidden])

    start = net.op("Less", net.ints(0), steps)
    net.multi(
        "Loop",
        [net.ints(2**63 - 1), start, net.ints(0), zeros, zeros],
        ["time_last", "h_last", "c_last", "while_loop:7"],
        body=body.graph(),
    )
    net.dense(net.op("Transpose", "while_loop:7", perm=[1, 0, 2]), hidden, 4, "dense")
    net.output("dense", ["n", "steps", 4])
    shapes = [(1, 20, 12), (3, 7, 12), (2, 1, 12)]
    feeds = [{x: normal(rng, *shape)} for shape in shapes]
    return Case(net.model(11), feeds, "it mishandles Loop scan outputs")


def unet1d_heads_into_one_output(rng: Generator) -> Case:
    """Four 1-D U-Nets, written with 2-D operators, concatenated on the last axis."""
    net = Net(rng)
    x = net.input("tracks:0", ["n", 128, 2])
    image = net.unsqueeze(net.op("Transpose", x, perm=[0, 2, 1]), 2)

    def conv(value: str, c_in: int, c_out: int) -> str:
        kernel = net.weight(c_out, c_in, 1, 3, scale=(3 * c_in) ** -0.5)
        return net.op("Conv", value, kernel, net.weight(c_out), pads=[0, 1, 0, 1])

    heads = []
    for _ in range(4):
        skip = net.op("Relu", conv(image, 2, 6))
        low = net.op("MaxPool", skip, kernel_shape=[1, 2], strides=[1, 2])
        low = net.op("Relu", conv(low, 6, 10))
        up = net.op("Resize", low, "", net.floats([1, 1, 1, 2]))
        score = conv(net.op("Concat", up, skip, axis=1), 16, 1)
        line = net.op("Squeeze", score, net.ints([2]))
        heads.append(net.op("Transpose", line, perm=[0, 2, 1]))
    net.op("Concat", *heads, axis=2, out="tf_op_layer_concat")
    net.output("tf_op_layer_concat", ["n", 128, 4])
    feeds = [{x: normal(rng, n, 128, 2)} for n in (1, 19, 4)]
    return Case(net.model(13), feeds, "its Resize is too slow at this size")


def conv3d_channels_last(rng: Generator) -> Case:
    """Two 3-D convolutions between transposes, with a dynamic batch and depth."""
    net = Net(rng)
    x = net.input("Conv3D_input", ["n", "depth", 6, 7, 16])
    value = net.op("Transpose", x, perm=[0, 4, 1, 2, 3])
    for c_in, c_out in ((16, 8), (8, 3)):
        kernel = net.weight(c_out, c_in, 3, 3, 3, scale=(27 * c_in) ** -0.5)
        value = net.op("Conv", value, kernel, net.weight(c_out), auto_pad="SAME_UPPER")
        value = net.op("Relu", value)
    net.op("Transpose", value, perm=[0, 2, 3, 4, 1], out="volume")
    net.output("volume", ["n", "depth", 6, 7, 3])
    shapes = [(1, 16, 6, 7, 16), (2, 3, 6, 7, 16)]
    return Case(net.model(13), [{x: normal(rng, *shape)} for shape in shapes])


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


def resize_nearest_tie(rng: Generator) -> Case:
    """Source positions that are exactly half way."""
    net = Net(rng)
    x, sizes = net.input("x", [1, 1, 2, "width"]), net.input("sizes", [4], I64)
    net.op("Resize", x, "", "", sizes, out="y", mode="nearest", nearest_mode="round_prefer_ceil")
    net.output("y", ["n", "c", "h", "w"])
    widths = [(20, 6), (28, 2), (26, 7)]
    feeds = [{"x": normal(rng, 1, 1, 2, old), "sizes": np.array([1, 1, 2, new])} for old, new in widths]
    return Case(net.model(17), feeds, "it rounds the scale, and so misses the ties")


CASES: list[Callable[[Generator], Case]] = [
    folded_scale_overflows_half,
    folded_scale_underflows_half,
    folded_scale_is_infinite,
    constants_cancel_in_bias,
    resize_nearest_tie,
    lstm_as_unbounded_loop,
    unet1d_heads_into_one_output,
    conv3d_channels_last,
    topk_ties_and_full_sort,
    dynamic_range_position_grid,
    if_branches_differ_in_shape,
    nonzero_select_and_write_back,
    topk_large_dynamic_k,
    resize_coordinate_modes,
    instance_norm_dynamic_dims,
    conv_transpose_groups_and_padding,
    uint8_image_input,
    empty_cache_and_slices,
    scatter_nd_reductions,
    bilstm_sequence_lens,
    opset9_initializers_as_inputs,
    qdq_per_channel_zero_points,
    attention_fully_masked_row,
    outputs_alias_inputs_and_constants,
    external_data_weights,
]


def run(model_path: Path, feed: Feed) -> list[Array]:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = ort.InferenceSession(model_path, options, ["CPUExecutionProvider"])
    return session.run(None, feed)


def require_close(label: str, got: Sequence[Array], want: Sequence[Array]) -> None:
    """Demand a fifth of the published tolerance, and exact non-float values."""
    for index, (actual, expected) in enumerate(zip(got, want, strict=True)):
        where = f"{label}, output {index}"
        if expected.dtype == np.float32:
            np.testing.assert_allclose(actual, expected, RTOL / 5, ATOL / 5, False, where, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, where, strict=True)


def nudged(rng: Generator, feed: Feed) -> Feed:
    """The same inputs with every float moved by a few units in the last place."""
    return {
        name: np.asarray(value * uniform(rng, 1 - 1e-6, 1 + 1e-6, *value.shape)) if value.dtype == np.float32 else value
        for name, value in feed.items()
    }


def write_case(build: Callable[[Generator], Case], root: Path) -> None:
    name = build.__name__
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    case = build(rng)
    case.model.graph.name = name
    folder = root / name
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    model_path = folder / "model.onnx"
    onnx.save(case.model, model_path)
    onnx.checker.check_model(model_path, full_check=True)

    graph = case.model.graph
    for index, feed in enumerate(case.feeds):
        label = f"{name}, data set {index}"
        expected = run(model_path, feed)
        require_close(f"{label}, nudged", run(model_path, nudged(rng, feed)), expected)
        if not case.reference_gap:
            inlined = inliner.inline_local_functions(onnx.load(model_path))
            with np.errstate(invalid="ignore"):
                reference = ReferenceEvaluator(inlined).run(None, feed)
            require_close(f"{label}, reference", reference, expected)

        data = folder / f"test_data_set_{index}"
        data.mkdir()
        fed = [info.name for info in graph.input if info.name in feed]
        for k, key in enumerate(fed):
            tensor = numpy_helper.from_array(feed[key], key)
            onnx.save_tensor(tensor, data / f"input_{k}.pb")
        for k, (info, value) in enumerate(zip(graph.output, expected, strict=True)):
            tensor = numpy_helper.from_array(value, info.name)
            onnx.save_tensor(tensor, data / f"output_{k}.pb")

    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if size >= MAX_CASE_BYTES:
        raise ValueError(f"{name} takes {size} bytes")
    note = f" (no reference check: {case.reference_gap})" if case.reference_gap else ""
    print(f"{name}: {len(case.feeds)} data sets, {size} bytes{note}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the acceptance cases.")
    parser.add_argument("output", type=Path, help="folder that receives the cases")
    root = parser.parse_args().output
    for build in CASES:
        write_case(build, root)


if __name__ == "__main__":
    main()
