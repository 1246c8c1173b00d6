"""Writes cases with the traits of published model files, in the ONNX backend-test layout.

Usage: python make_published.py OUT_DIR [NAME...]

Expected outputs come from ONNX Runtime with graph optimisations off, unless a case
gives its own.
"""

from __future__ import annotations

import argparse
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper, parser

Feed = dict[str, np.ndarray]
MAX_CASE_BYTES = 50_000
OTHER_DOMAINS = {"com.microsoft": 1}


@dataclass
class Case:
    """A model, the inputs of each data set, and a rule for the outputs if it has its own."""

    model: onnx.ModelProto
    feeds: list[Feed]
    expect: Callable[[Feed], Feed] | None = None


CASES: dict[str, Callable[[np.random.Generator], Case]] = {}


def case(function):
    CASES[function.__name__] = function
    return function


def model(text: str, opset: int = 17, **weights) -> onnx.ModelProto:
    """Parses a graph in ONNX's text form, and adds the weights as initializers."""
    imports = [helper.make_opsetid("", opset)]
    imports += [helper.make_opsetid(d, v) for d, v in OTHER_DOMAINS.items() if f"{d}." in text]
    graph = parser.parse_graph("main " + text)
    graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    for index, node in enumerate(graph.node):
        node.name = f"{node.op_type}_{index}"
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def normal(rng, *shape: int, scale: float = 1.0) -> np.ndarray:
    return np.asarray(rng.standard_normal(shape) * scale, np.float32)


def integers(rng, dtype, low: int, high: int, *shape: int) -> np.ndarray:
    return rng.integers(low, high, shape).astype(dtype)


def f32(value) -> np.ndarray:
    return np.array(value, np.float32)


def i32(value) -> np.ndarray:
    return np.array(value, np.int32)


def u8(value) -> np.ndarray:
    return np.array(value, np.uint8)


def move(net: onnx.ModelProto, domain: str, prefix: str) -> onnx.ModelProto:
    """Puts the operators whose names have a prefix into another domain."""
    net.opset_import.append(helper.make_opsetid(domain, 1))
    for node in net.graph.node:
        if node.op_type.startswith(prefix):
            node.domain = domain
    return net


def through_fp8(value: np.ndarray, scale: float) -> np.ndarray:
    fp8 = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN)
    return (value / scale).astype(fp8).astype(np.float32) * np.float32(scale)


@case
def axis_name_none(rng):
    """Two unrelated axes both have the placeholder name None."""
    text = """(float[None, None, 4] x) => (y) {
        h = MatMul(x, w)
        y = ReduceMean <axes = [1]> (h)
    }"""
    net = model(text, w=normal(rng, 4, 3))
    return Case(net, [{"x": normal(rng, 2, 7, 4)}, {"x": normal(rng, 1, 3, 4)}])


@case
def axis_name_reused_across_inputs(rng):
    """Text and images share the name "batch", though their counts differ."""
    text = """(float[batch, 6] text, float[batch, 5] image) => (logits) {
        t = MatMul(text, wt)
        i = MatMul(image, wi)
        logits = Gemm <transB = 1> (i, t)
    }"""
    net = model(text, wt=normal(rng, 6, 4), wi=normal(rng, 5, 4))
    sizes = [(3, 3), (5, 1), (2, 4)]
    return Case(net, [{"text": normal(rng, t, 6), "image": normal(rng, i, 5)} for t, i in sizes])


@case
def batch_norm_with_batch_statistics(rng):
    """BatchNormalization without running statistics, which exports in training mode."""
    text = """(float[batch, 3, 4, 4] x) => (y) {
        n, new_mean, new_var = BatchNormalization <training_mode = 1> (x, scale, bias, mean, var)
        y = Relu(n)
    }"""
    net = model(text, 15, scale=normal(rng, 3), bias=normal(rng, 3), mean=f32([0] * 3), var=f32([1] * 3))
    return Case(net, [{"x": normal(rng, n, 3, 4, 4) + 2} for n in (1, 3)])


@case
def dropout_left_on(rng):
    """Dropout that stays on at inference. The outputs hold whatever mask is drawn."""
    text = """(float[batch, 64] x) => (error, some_dropped) {
        y, mask = Dropout(x, ratio, training)
        kept = Cast <to = 1> (mask)
        doubled = Add(x, x)
        wanted = Mul(doubled, kept)
        error = Sub(y, wanted)
        lowest = ReduceMin <keepdims = 0> (kept)
        some_dropped = Less(lowest, ratio)
    }"""
    return Case(model(text, ratio=f32(0.5), training=True), [{"x": normal(rng, 2, 64)}])


@case
def squeeze_without_axes(rng):
    """Squeeze without axes, on a dynamic axis that is 1 in every run."""
    text = """(float[5, columns] x) => (y) {
        flat = Squeeze(x)
        y = Unsqueeze <axes = [1]> (flat)
    }"""
    return Case(model(text, 12), [{"x": normal(rng, 5, 1)}])


@case
def scalar_fed_as_vector(rng):
    """An input of rank 0 is given as a vector of one element."""
    text = """(float[batch, 3] x, float temperature) => (y) {
        y = Div(x, temperature)
    }"""
    return Case(model(text), [{"x": normal(rng, 2, 3), "temperature": f32([0.7])}])


@case
def contrib_quantize_linear(rng):
    """16-bit quantise and dequantise pairs in the com.microsoft domain."""
    text = """(float[batch, 6] x) => (y) {
        q = com.microsoft.QuantizeLinear(x, scale, zero)
        d = com.microsoft.DequantizeLinear(q, scale, zero)
        y = MatMul(d, w)
    }"""
    net = model(text, scale=f32(2**-12), zero=np.uint16(32768), w=normal(rng, 6, 3))
    return Case(net, [{"x": normal(rng, 2, 6)}])


@case
def contrib_qlinear_operators(rng):
    """A residual sum and a global pool in ONNX Runtime's operator-oriented int8 form."""
    text = """(uint8[batch, 4, 3, 3] a, uint8[batch, 4, 3, 3] b) => (y) {
        sum = com.microsoft.QLinearAdd(a, sa, za, b, sb, zb, ss, zs)
        y = com.microsoft.QLinearGlobalAveragePool <channels_last = 0> (sum, ss, zs, ss, zs)
    }"""
    net = model(text, sa=f32(0.031), za=u8(120), sb=f32(0.017), zb=u8(9), ss=f32(0.053), zs=u8(80))
    return Case(net, [{name: integers(rng, np.uint8, 0, 256, 2, 4, 3, 3) for name in "ab"}])


@case
def contrib_qlinear_pool(rng):
    """QLinearAveragePool, as ONNX Runtime's quantiser writes it."""
    text = """(uint8[batch, 4, 4, 4] x) => (y) {
        y = com.microsoft.QLinearAveragePool <kernel_shape = [3, 3]> (x, scale, zero, scale, zero)
    }"""
    net = model(text, scale=f32(0.031), zero=u8(120))
    return Case(net, [{"x": integers(rng, np.uint8, 0, 256, 2, 4, 4, 4)}])


@case
def contrib_dynamic_quantisation(rng):
    """A dynamically quantised dense layer, fused into MatMulIntegerToFloat."""
    text = """(float[batch, 8] x) => (y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        y = com.microsoft.MatMulIntegerToFloat(q, w, scale, w_scale, zero, w_zero, bias)
    }"""
    w = integers(rng, np.int8, -60, 60, 8, 5)
    net = model(text, w=w, w_scale=f32(0.01), w_zero=np.int8(0), bias=normal(rng, 5))
    return Case(net, [{"x": normal(rng, 3, 8)}])


@case
def contrib_four_bit_weights(rng):
    """MatMulNBits with 4-bit blocks and the default zero point."""
    text = """(float[batch, tokens, 64] x) => (y) {
        y = com.microsoft.MatMulNBits <K = 64, N = 6, bits = 4, block_size = 32> (x, codes, scales)
    }"""
    codes = integers(rng, np.uint8, 0, 256, 6, 2, 16)
    net = model(text, codes=codes, scales=normal(rng, 12, scale=0.05))
    return Case(net, [{"x": normal(rng, 1, n, 64)} for n in (5, 1)])


@case
def contrib_attention(rng):
    """MultiHeadAttention between two sets of points."""
    text = """(float[batch, m, 8] q, float[batch, n, 8] k, float[batch, n, 8] v) => (y) {
        y = com.microsoft.MultiHeadAttention <num_heads = 2> (q, k, v)
    }"""
    feed = {"q": normal(rng, 2, 3, 8), "k": normal(rng, 2, 5, 8), "v": normal(rng, 2, 5, 8)}
    return Case(model(text), [feed])


@case
def contrib_packed_attention(rng):
    """BERT's fused Attention, with its own projection and a padding mask."""
    text = """(float[batch, tokens, 8] x, int32[batch, tokens] mask) => (y) {
        y = com.microsoft.Attention <num_heads = 2> (x, w, bias, mask)
    }"""
    net = model(text, w=normal(rng, 8, 24, scale=0.3), bias=normal(rng, 24))
    return Case(net, [{"x": normal(rng, 2, 3, 8), "mask": i32([[1, 1, 1], [1, 1, 0]])}])


@case
def contrib_encoder_fusions(rng):
    """The embedding, residual norm and GELU fusions of an optimised BERT."""
    text = """(int32[batch, tokens] ids, int32[batch, tokens] segments) => (y) {
        e, lengths = com.microsoft.EmbedLayerNormalization <epsilon = 1e-5> (
            ids, segments, words, positions, kinds, gamma, beta)
        h = MatMul(e, w)
        g = com.microsoft.BiasGelu(h, beta)
        y = com.microsoft.SkipLayerNormalization <epsilon = 1e-5> (g, e, gamma, beta)
    }"""
    net = model(
        text,
        words=normal(rng, 11, 8),
        positions=normal(rng, 6, 8),
        kinds=normal(rng, 2, 8),
        gamma=normal(rng, 8),
        beta=normal(rng, 8),
        w=normal(rng, 8, 8, scale=0.3),
    )
    ids, segments = (integers(rng, np.int32, 0, high, 2, 5) for high in (11, 2))
    return Case(net, [{"ids": ids, "segments": segments}])


@case
def tensorrt_fp8_pairs(rng):
    """The FP8 pair of NVIDIA's exporters, in the trt domain. NumPy gives the outputs."""
    text = """(float[batch, 16] x) => (y) {
        q = TRT_FP8QuantizeLinear(x, scale)
        y = TRT_FP8DequantizeLinear(q, scale)
    }"""
    net = move(model(text, scale=f32(0.125)), "trt", "TRT_")
    return Case(net, [{"x": normal(rng, 2, 16)}], lambda f: {"y": through_fp8(f["x"], 0.125)})


@case
def mmdeploy_grid_sampler(rng):
    """MMDeploy's own GridSample. It samples the centre of a 2 x 2 image, which is the mean."""
    text = """(float[1, 3, 2, 2] x, float[1, 1, 1, 2] grid) => (y) {
        y = grid_sampler <align_corners = 0, interpolation_mode = 0, padding_mode = 0> (x, grid)
    }"""
    feeds = [{"x": normal(rng, 1, 3, 2, 2), "grid": np.zeros((1, 1, 1, 2), np.float32)}]
    net = move(model(text), "mmdeploy", "grid_sampler")
    return Case(net, feeds, lambda f: {"y": f["x"].mean((2, 3), keepdims=True)})


@case
def retired_operators(rng):
    """ImageScaler, as the first layer of a detector converted from Core ML."""
    text = """(float[batch, 3, 4, 4] x) => (y) {
        scaled = ImageScaler <scale = 0.25, bias = [-1.0, 0.0, 0.5]> (x)
        y = Conv(scaled, w)
    }"""
    return Case(model(text, 8, w=normal(rng, 2, 3, 3, 3)), [{"x": normal(rng, 2, 3, 4, 4)}])


def expected(item: Case) -> list[Feed]:
    """The outputs of each data set."""
    if item.expect:
        return [item.expect(feed) for feed in item.feeds]
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = ort.InferenceSession(item.model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in item.model.graph.output]
    return [dict(zip(names, session.run(names, feed))) for feed in item.feeds]


def declare_outputs(graph: onnx.GraphProto, outputs: Feed) -> None:
    """Gives a type and a rank to each output that the text left bare."""
    for output in graph.output:
        if not output.type.HasField("tensor_type"):
            value = outputs[output.name]
            dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
            output.type.CopyFrom(helper.make_tensor_type_proto(dtype, [None] * value.ndim))


def make(name: str) -> tuple[Case, list[Feed]]:
    item = CASES[name](np.random.default_rng(zlib.crc32(name.encode())))
    results = expected(item)
    declare_outputs(item.model.graph, results[0])
    return item, results


def write(name: str, folder: Path) -> None:
    item, results = make(name)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    onnx.save(item.model, folder / "model.onnx")
    for index, (feed, outputs) in enumerate(zip(item.feeds, results)):
        data_set = folder / f"test_data_set_{index}"
        data_set.mkdir()
        for kind, tensors in (("input", feed), ("output", outputs)):
            for position, (key, value) in enumerate(tensors.items()):
                tensor = numpy_helper.from_array(np.asarray(value), key)
                onnx.save_tensor(tensor, data_set / f"{kind}_{position}.pb")
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    if size > MAX_CASE_BYTES:
        raise SystemExit(f"{name} takes {size} bytes")


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    arguments.add_argument("out_dir", type=Path)
    arguments.add_argument("names", nargs="*", metavar="name")
    options = arguments.parse_args()
    if unknown := sorted(set(options.names) - set(CASES)):
        arguments.error(f"no such case: {', '.join(unknown)}")
    for name in options.names or CASES:
        write(name, options.out_dir / name)


if __name__ == "__main__":
    main()
