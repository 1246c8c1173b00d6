"""What ONNX Runtime's optimisers fuse: against ONNX Runtime, or against the parts where its CPU lacks the whole."""

import numpy as np
import pytest
from helpers import noise
from single_node import SingleNode, Weight, integers

import kilnrt

MS = "com.microsoft."
X, SKIP = noise(2, 5, 16), noise(2, 5, 16, seed=1)
GAMMA, BETA, BIAS = (Weight(noise(16, seed=seed)) for seed in range(3))
IMAGE, FILTERS = noise(2, 4, 7, 6), noise(6, 2, 3, 3)
WINDOW = {"group": 2, "pads": [1, 0, 1, 2], "strides": [2, 1], "dilations": [1, 2]}
IDS, SEGMENTS = integers(np.int32, 2, 5, low=0, high=10), integers(np.int32, 2, 5, low=0, high=1)
MASK = np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
WORDS, PLACES, KINDS = (Weight(noise(rows, 16)) for rows in (11, 8, 2))


def one(op, inputs, outputs="y", **attributes):
    return SingleNode(MS + op, inputs, outputs, **attributes)


def standard(op, *inputs, **attributes):
    return SingleNode(op, inputs, **attributes).reference()["y"]


def quantized_embedding(has_segments):
    shapes = [(11, 16), (8, 16), (2, 16), (16,), (16,)]
    tables = [Weight(integers(np.uint8, *shape, seed=i)) for i, shape in enumerate(shapes)]
    scales = [Weight(np.float32(0.01 * (i + 1))) for i in range(5)]
    zeros = [Weight(np.uint8(100 + 9 * i)) for i in range(5)]
    if not has_segments:
        tables[2] = scales[2] = zeros[2] = None
    inputs = [IDS, SEGMENTS if has_segments else None, *tables, MASK, *scales, *zeros]
    return one("QEmbedLayerNormalization", inputs, "ym", epsilon=0.1)


AS_IN_ONNX_RUNTIME = {
    "gelu": one("Gelu", [X]),
    "bias gelu": one("BiasGelu", [X, BIAS]),
    "fast gelu": one("FastGelu", [X]),
    "fast gelu with bias": one("FastGelu", [X, BIAS]),
    "quick gelu": one("QuickGelu", [X]),
    "quick gelu with alpha": one("QuickGelu", [X], alpha=-0.5),
    "matmul": one("FusedMatMul", [X, Weight(noise(16, 3))], alpha=0.3),
    "matmul transposed": one("FusedMatMul", [noise(2, 4, 5), noise(2, 3, 4)], transA=1, transB=1),
    "matmul of vectors": one("FusedMatMul", [noise(4), noise(3, 4)], transA=1, transB=1),
    "matmul with moved batches": one("FusedMatMul", [noise(5, 2, 3, 4)] * 2, transBatchA=1, transBatchB=1, transB=1),
    "matmul with one moved batch": one("FusedMatMul", [noise(4, 2, 5), noise(2, 4, 3)], transBatchA=1, transA=1),
    "transpose matmul": one("TransposeMatMul", [noise(2, 4, 5), noise(4, 3)], transA=1, alpha=2.0),
    "gemm": one("FusedGemm", [X[0], Weight(noise(16, 16)), BIAS], activation="Relu", alpha=0.5, beta=2.0, transB=1),
    "gemm leaky": one("FusedGemm", [X[0], SKIP[0]], activation="LeakyRelu", activation_alpha=0.3, transA=1),
    "gemm selu": one(
        "FusedGemm", [X[0], SKIP[0]], activation="Selu", activation_alpha=0.3, activation_gamma=2.0, transB=1
    ),
    "gemm hard sigmoid": one(
        "FusedGemm", [X[0], SKIP[0]], activation="HardSigmoid", activation_alpha=0.1, activation_beta=0.3, transB=1
    ),
    "causal conv": one(
        "CausalConvWithState", [X, Weight(noise(5, 1, 3)), noise(5), noise(2, 5, 2)], "ys", activation="silu", ndim=1
    ),
    "causal conv from no state": one("CausalConvWithState", [X, Weight(noise(5, 1, 3))], "ys", dilation=2),
    "linear attention": one(
        "LinearAttention",
        [X, noise(2, 5, 8) / 3, noise(2, 5, 6), noise(2, 2, 4, 3), -abs(noise(2, 5, 2)), abs(noise(2, 5, 2, seed=1))],
        "ys",
        q_num_heads=4,
        kv_num_heads=2,
        state_window=0,
    ),
    "conv": one("FusedConv", [IMAGE, Weight(FILTERS)], activation="Tanh", **WINDOW),
    "conv clip": one("FusedConv", [IMAGE, Weight(FILTERS)], activation="Clip", activation_params=[-1.0, 2.0], group=2),
    "conv and sum": one(
        "FusedConv",
        [IMAGE, Weight(FILTERS), Weight(noise(6)), noise(2, 6, 7, 6)],
        activation="HardSigmoid",
        activation_params=[0.1, 0.4],
        group=2,
        auto_pad="SAME_UPPER",
    ),
    "max pool": one("NhwcMaxPool", [integers(np.int8, 2, 7, 6, 4)], kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1),
    "skip norm": one("SkipLayerNormalization", [X, SKIP, GAMMA]),
    "skip norm in full": one("SkipLayerNormalization", [X, SKIP, GAMMA, BETA, BIAS], "y--s", epsilon=0.1),
    "skip norm, shared skip": one("SkipLayerNormalization", [X, SKIP[0], GAMMA, BETA]),
    "skip norm's statistics": one("SkipLayerNormalization", [X, SKIP, GAMMA, BETA], "ymis"),
    "skip rms norm": one("SkipSimplifiedLayerNormalization", [X, SKIP[:1], GAMMA]),
    "skip rms norm in full": one("SkipSimplifiedLayerNormalization", [X, SKIP, GAMMA, BIAS], "ymis", epsilon=0.1),
    "rms norm": SingleNode("SimplifiedLayerNormalization", [X, GAMMA], "yi", epsilon=0.1),
    "rms norm of two axes": SingleNode("SimplifiedLayerNormalization", [X, Weight(SKIP[0])], axis=1),
    "embedding": one("EmbedLayerNormalization", [IDS, None, WORDS, PLACES, None, GAMMA, BETA], "ym"),
    "embedding in full": one(
        "EmbedLayerNormalization",
        [IDS, SEGMENTS, WORDS, PLACES, KINDS, GAMMA, BETA, MASK, IDS % 8],
        "yms",
        epsilon=0.1,
        mask_index_type=1,
    ),
    "embedding, shared places": one(
        "EmbedLayerNormalization", [IDS, SEGMENTS, WORDS, PLACES, KINDS, GAMMA, BETA, None, IDS[:1] % 8], "ym"
    ),
    "quantised embedding": quantized_embedding(True),
    "quantised embedding, no segments": quantized_embedding(False),
    "grid sample": one("GridSample", [IMAGE, noise(2, 3, 3, 2)], mode="bicubic", padding_mode="border"),
    "grid sample, aligned": one("GridSample", [IMAGE, noise(2, 3, 3, 2)], align_corners=1),
    "trilu": one("Trilu", [X, np.int64(1)], upper=0),
}


@pytest.mark.parametrize("name", AS_IN_ONNX_RUNTIME)
def test_as_in_onnx_runtime(name, device):
    AS_IN_ONNX_RUNTIME[name].check(device)


def test_a_half_precision_norm(device):
    inputs = [np.float16(X), np.float16(SKIP), *(Weight(np.float16(w.value)) for w in (GAMMA, BETA, BIAS))]
    one("SkipLayerNormalization", inputs, "y--s").check(device, tolerance=1e-3)


def test_the_activations_of_diffusion_models(device):
    biased = X + BIAS.value
    one("BiasAdd", [X, BIAS, SKIP]).check(device, [biased + SKIP])
    one("BiasSplitGelu", [X, BIAS]).check(device, [biased[..., :8] * standard("Gelu", biased[..., 8:])])


def test_products_with_activations(device):
    weights = noise(16, 16)
    expected = standard("Gelu", X @ weights + BIAS.value, approximate="tanh")
    one("GemmFastGelu", [X, Weight(weights), BIAS]).check(device, [expected])
    case = one("FusedMatMulActivation", [X, weights], activation="Elu", activation_alpha=0.3, transB=1, alpha=0.5)
    case.check(device, [standard("Elu", X @ weights.T / 2, alpha=0.3)])


def channels_last(x):
    return np.ascontiguousarray(np.moveaxis(x, 1, -1))


def test_convolutions_with_channels_last(device):
    image, bias = channels_last(IMAGE), Weight(noise(6))
    y = channels_last(standard("Conv", IMAGE, FILTERS, bias, **WINDOW))
    one("NhwcConv", [image, Weight(channels_last(FILTERS)), bias], **WINDOW).check(device, [y])
    fused = one("NhwcFusedConv", [image, Weight(FILTERS), bias, noise(*y.shape)], activation="Relu", **WINDOW)
    fused.check(device, [np.maximum(y + noise(*y.shape), 0)])


@pytest.mark.parametrize(
    ("is_last", "is_swish", "skip_shape"),
    [(0, 1, None), (1, 0, None), (1, 1, (2, 4, 7, 6)), (0, 0, (2, 4, 7, 6)), (1, 0, (2, 4, 1, 1)), (1, 0, (2, 4))],
)
def test_group_norm(is_last, is_swish, skip_shape, device):
    def arranged(x):
        return channels_last(x) if is_last and x.ndim == 4 else x

    gamma, beta, bias = noise(3, 4)
    inputs, total = [arranged(IMAGE), Weight(gamma), Weight(beta)], IMAGE
    if skip_shape:
        skip = noise(*skip_shape, seed=1)
        inputs += [arranged(skip), Weight(bias)]
        total = IMAGE + (skip if skip.ndim == 4 else skip[..., None, None]) + bias[:, None, None]
    y = standard("GroupNormalization", total, gamma, beta, num_groups=2, epsilon=0.1)
    expected = [arranged(y / (1 + np.exp(-y)) if is_swish else y), arranged(total)]
    op, outputs = ("SkipGroupNorm", "ys") if skip_shape else ("GroupNorm", "y")
    case = one(op, inputs, outputs, groups=2, epsilon=0.1, channels_last=is_last, activation=is_swish)
    case.check(device, expected[: len(outputs)])


def test_a_word_outside_the_table_is_an_error(device):
    case = AS_IN_ONNX_RUNTIME["embedding"]
    with pytest.raises(kilnrt.Error, match="out of range"):
        kilnrt.build(case.model(), device).run({"x0": IDS + 11})


@pytest.mark.parametrize("attribute", ["state_window", "channels_last"])
def test_other_forms_of_a_state_are_refused(attribute):
    with pytest.raises(kilnrt.Error, match=attribute):
        kilnrt.build(one("CausalConvWithState", [X, noise(5, 1, 3)], "ys", **{attribute: 1}).model(), "cpu")


def test_an_unknown_activation_is_named():
    with pytest.raises(kilnrt.Error, match="Softmax"):
        kilnrt.build(one("FusedMatMulActivation", [X[0], SKIP[0].T], activation="Softmax").model(), "cpu")
