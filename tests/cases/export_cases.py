"""Cases in the forms that exporters and converters write."""

import numpy as np
import onnx
from net import BOOL, F32, I64, Case, Net, normal, uniform
from numpy.random import Generator
from onnx import TensorProto, helper, numpy_helper

INT64_MIN = -(2**63)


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


CASES = [
    uint8_image_input,
    opset9_initializers_as_inputs,
    outputs_alias_inputs_and_constants,
    external_data_weights,
    lstm_as_unbounded_loop,
    unet1d_heads_into_one_output,
    conv3d_channels_last,
]
