"""Cases whose sizes or control flow are known only as they run."""

import numpy as np
from net import F32, I64, Case, Net, normal, spaced, uniform
from numpy.random import Generator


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


CASES = [
    dynamic_range_position_grid,
    if_branches_differ_in_shape,
    nonzero_select_and_write_back,
    topk_large_dynamic_k,
    instance_norm_dynamic_dims,
    empty_cache_and_slices,
]
