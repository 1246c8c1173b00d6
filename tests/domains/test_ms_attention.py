"""ONNX Runtime's attention operators and its rotary embedding, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from helpers import assert_outputs_match, noise, reference
from single_node import SingleNode, Weight, integers

import kilnrt

MS = "com.microsoft."
BATCH, TOKENS, HEADS, WIDTH = 3, 5, 2, 16
HIDDEN = HEADS * WIDTH


def i32(*values):
    return np.array(values, np.int32)


def padding(*shape):
    """Ones and zeros, with the first key always visible."""
    mask = integers(np.int32, *shape, low=0, high=1)
    mask[..., 0] = 1
    return mask


def attention(mask=None, past=0, bias=None, widths=(HIDDEN,) * 3, **attributes):
    inputs = [noise(BATCH, TOKENS, 24), Weight(noise(24, sum(widths)) / 5), Weight(noise(sum(widths))), mask]
    inputs += [noise(2, BATCH, HEADS, past, WIDTH) if past else None, bias]
    return SingleNode(MS + "Attention", inputs, "yp" if past else "y", num_heads=HEADS, **attributes)


ATTENTION = {
    "plain": attention(),
    "ends": attention(i32(5, 1, 3)),
    "ends and starts": attention(i32(5, 4, 3, 0, 2, 1)),
    "keys": attention(padding(BATCH, TOKENS)),
    "queries and keys": attention(padding(BATCH, TOKENS, TOKENS)),
    "no key at all": attention(np.zeros((BATCH, TOKENS), np.int32), mask_filter_value=-3.0),
    "weak filter": attention(padding(BATCH, TOKENS), mask_filter_value=-2.0),
    "causal": attention(unidirectional=1),
    "causal and padded": attention(padding(BATCH, TOKENS), unidirectional=1),
    "past": attention(past=4),
    "causal past": attention(padding(BATCH, TOKENS + 4), past=4, unidirectional=1),
    "bias": attention(bias=noise(BATCH, HEADS, TOKENS, TOKENS), scale=0.4),
    "shared bias": attention(i32(5, 1, 3), bias=noise(1, 1, TOKENS, TOKENS)),
    "narrow values": attention(widths=(HIDDEN, HIDDEN, 12), qkv_hidden_sizes=[HIDDEN, HIDDEN, 12]),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name, device):
    ATTENTION[name].check(device)


def test_a_square_mask_is_cut_to_the_sequence(device):
    """ONNX Runtime takes this form only on a GPU."""
    mask = padding(BATCH, 1, 12, 12)
    expected = attention(mask[:, 0, 4 : 4 + TOKENS, : 4 + TOKENS], past=4).reference()
    attention(mask, past=4).check(device, expected.values())


@pytest.mark.parametrize(("dtype", "each_column", "past"), [(np.uint8, False, 0), (np.int8, True, 4)])
def test_quantized_attention(dtype, each_column, past, device):
    columns = (3 * HIDDEN,) * each_column
    inputs = [
        integers(np.uint8, BATCH, TOKENS, HIDDEN),
        Weight(integers(dtype, HIDDEN, 3 * HIDDEN, low=-60 * (dtype == np.int8), high=60)),
        Weight(noise(3 * HIDDEN)),
        np.float32(0.01),
        Weight(np.abs(noise(*columns)) / 300 + np.float32(0.002)),
        padding(BATCH, TOKENS + past),
        np.uint8(120),
        Weight(integers(dtype, *columns, low=0, high=30)),
        noise(2, BATCH, HEADS, past, WIDTH) if past else None,
    ]
    outputs = "yp" if past else "y"
    SingleNode(MS + "QAttention", inputs, outputs, num_heads=HEADS, unidirectional=int(past > 0)).check(device)


def multi_head(keys=7, bias=False, mask=None, score_bias=None, past=0, outputs="y", value_width=WIDTH, **attributes):
    inputs = [
        noise(BATCH, TOKENS, HIDDEN),
        noise(BATCH, keys, HIDDEN, seed=1),
        noise(BATCH, keys, HEADS * value_width, seed=2),
        Weight(noise(2 * HIDDEN + HEADS * value_width)) if bias else None,
        mask,
        score_bias,
        *(noise(BATCH, HEADS, past, WIDTH, seed=seed) if past else None for seed in (3, 4)),
    ]
    return SingleNode(MS + "MultiHeadAttention", inputs, outputs, num_heads=HEADS, **attributes)


def cached_keys(bias):
    inputs = [noise(BATCH, TOKENS, HIDDEN), noise(BATCH, HEADS, 7, WIDTH), noise(BATCH, HEADS, 7, WIDTH, seed=1), bias]
    return SingleNode(MS + "MultiHeadAttention", inputs, num_heads=HEADS)


MULTI_HEAD = {
    "cross": multi_head(scale=0.3),
    "bias and narrow values": multi_head(bias=True, value_width=6),
    "ends": multi_head(mask=i32(7, 1, 3)),
    "keys": multi_head(mask=padding(BATCH, 7), mask_filter_value=-2.0),
    "queries and keys": multi_head(mask=padding(BATCH, TOKENS, 7)),
    "score bias": multi_head(score_bias=noise(1, HEADS, TOKENS, 7)),
    "causal": multi_head(TOKENS, unidirectional=1),
    "present": multi_head(TOKENS, bias=True, outputs="ykv"),
    "causal past": multi_head(TOKENS, True, padding(BATCH, TOKENS + 4), past=4, outputs="ykv", unidirectional=1),
    "cached keys": cached_keys(None),
    "cached keys and bias": cached_keys(Weight(noise(3 * HIDDEN))),
}


@pytest.mark.parametrize("name", MULTI_HEAD)
def test_multi_head_attention(name, device):
    MULTI_HEAD[name].check(device)


def test_the_scores_are_an_output(device):
    case = multi_head(TOKENS, past=4, score_bias=noise(BATCH, HEADS, TOKENS, TOKENS + 4), outputs="ykvs")
    typed = onnx.load_from_string(case.model())
    typed.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT  # which ONNX Runtime cannot infer
    case.check(device, reference(typed.SerializeToString(), case.feeds).values())


@pytest.mark.parametrize("first_packed", [0, 1])
def test_packed_operands_are_the_separate_ones(first_packed, device):
    """ONNX Runtime takes this form only on a GPU."""
    separate = multi_head(TOKENS, bias=True)
    operands = list(separate.feeds.values())
    packed = np.stack([x.reshape(BATCH, TOKENS, HEADS, WIDTH) for x in operands[first_packed:]], 3)
    inputs = [*operands[:first_packed], packed, *[None] * (2 - first_packed), Weight(separate.weights["x3"])]
    SingleNode(MS + "MultiHeadAttention", inputs, num_heads=HEADS).check(device, separate.reference().values())


def rotation_tables(rotated, dtype=np.float32):
    angles = noise(32, rotated // 2)
    return [Weight(np.cos(angles).astype(dtype)), Weight(np.sin(angles).astype(dtype))]


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "is_offset", "attributes"),
    [
        ((BATCH, TOKENS, HIDDEN), False, {}),
        ((BATCH, TOKENS, HIDDEN), True, {"num_heads": HEADS, "rotary_embedding_dim": 8}),
        ((BATCH, HEADS, TOKENS, WIDTH), True, {}),
        ((BATCH, HEADS, TOKENS, WIDTH), False, {"num_heads": HEADS, "rotary_embedding_dim": 8}),
    ],
)
def test_rotary_embedding(shape, is_offset, attributes, interleaved, device):
    positions = np.array([6]) if is_offset else integers(np.int64, BATCH, TOKENS, low=0, high=31)
    inputs = [noise(*shape), positions, *rotation_tables(attributes.get("rotary_embedding_dim", WIDTH))]
    SingleNode(MS + "RotaryEmbedding", inputs, interleaved=interleaved, **attributes).check(device)


# ---- GroupQueryAttention ----

QUERY_HEADS, GROUP_WIDTH = 4, 32


def grouped(tokens, keys, held=None, *, packed=False, rotated=0, dtype=np.float32, more=(), **attributes):
    """Sequences that have `keys` each after this step, in a cache of length `held`. `more` starts at position_ids."""
    batch, held = len(keys), max(keys) - tokens if held is None else held
    operands = [
        noise(batch, tokens, heads * GROUP_WIDTH, dtype=dtype, seed=seed)
        for seed, heads in enumerate([QUERY_HEADS, HEADS, HEADS])
    ]
    inputs = [np.concatenate(operands, 2), None, None] if packed else operands
    inputs += [noise(batch, HEADS, held, GROUP_WIDTH, dtype=dtype, seed=seed) for seed in (3, 4)]
    inputs += [i32(*keys) - 1, np.int32(max(*keys, tokens))]
    inputs += [*(rotation_tables(rotated, dtype) if rotated else [None, None]), *more]
    attributes |= {"num_heads": QUERY_HEADS, "kv_num_heads": HEADS, "do_rotary": int(rotated > 0)}
    return SingleNode(MS + "GroupQueryAttention", inputs, "ykv", **attributes)


GROUPED = {
    "prompt": grouped(6, [6, 6]),
    "padded prompts": grouped(6, [6, 2, 4], rotated=32),
    "token": grouped(1, [9, 9], packed=True, rotated=32),
    "ragged tokens": grouped(1, [9, 2, 5], rotated=16, rotary_interleaved=1),
    "later prompt": grouped(4, [9], packed=True, rotated=32, scale=0.1),
    "prompt in a roomy cache": grouped(6, [6, 3], 16),
    "token in a roomy cache": grouped(1, [9, 4], 16, rotated=32),
    "window of a prompt": grouped(8, [8], local_window_size=3),
    "window of a token": grouped(1, [9, 3], local_window_size=4),
    "soft cap": grouped(6, [6], softcap=1.5),
    "smooth softmax": grouped(4, [9], smooth_softmax=1),
    "sinks": grouped(6, [6], more=[None, None, Weight(noise(QUERY_HEADS))], softcap=1.5),
    "positions of a token": grouped(1, [9, 4], rotated=32, more=[np.array([[20], [3]])]),
    "positions of a later prompt": grouped(3, [9], rotated=32, more=[np.array([[20, 3, 7]])]),
    "positions of a prompt": grouped(3, [3, 3], rotated=32, more=[np.array([[4, 5, 6], [20, 3, 7]])]),
    "bias": grouped(4, [9], more=[None, noise(1, QUERY_HEADS, 4, 9)], softcap=1.5),
    "shared bias": grouped(1, [9, 4], more=[None, noise(1, 1, 1, 9)]),
    "positions of counted queries": grouped(3, [3], rotated=32, more=[np.array([[20, 3, 7]]), *[None] * 6, i32(3)]),
    "idle sequence": grouped(1, [9, 3], more=[*[None] * 7, i32(1, 0)]),
    "not causal": grouped(4, [9], causal=0),
    "counted queries": grouped(4, [9, 3], 8, rotated=32, more=[*[None] * 7, i32(4, 2)]),
    "float16": grouped(4, [9], rotated=32, dtype=np.float16),
}


def without_padding(case, outputs):
    """What lies after a sequence's end is not specified."""
    keys = case.feeds["x5"] + 1
    queries = case.feeds.get("x16", keys)
    result = {"y": np.where((np.arange(outputs["y"].shape[1]) < queries[:, None])[:, :, None], outputs["y"], 0)}
    for name in "kv":
        result[name] = np.where((np.arange(outputs[name].shape[2]) < keys[:, None])[:, None, :, None], outputs[name], 0)
    return result


@pytest.mark.parametrize("name", GROUPED)
def test_group_query_attention(name, device):
    case = GROUPED[name]
    if "x16" in case.feeds:
        pytest.importorskip("onnxruntime", "1.32")  # 1.30 has no input for the number of queries
    expected = without_padding(case, case.reference())
    for outputs in case.runs(device):
        assert_outputs_match(without_padding(case, outputs), expected, 2e-3 if name == "float16" else 1e-5)


@pytest.mark.parametrize("epsilons", [{"qk_norm_epsilon": 0.5}, {"q_norm_epsilon": 0.5, "k_norm_epsilon": 0.25}])
def test_queries_and_keys_are_normalised(epsilons, device):
    """ONNX Runtime does this only on a GPU."""
    plain, weights = grouped(4, [9], rotated=32), noise(2, GROUP_WIDTH)
    for name, weight, epsilon in zip(["x0", "x1"], weights, [0.5, epsilons.get("k_norm_epsilon", 0.5)]):
        heads = plain.feeds[name].reshape(1, 4, -1, GROUP_WIDTH)
        plain.feeds[name] = (heads / np.sqrt((heads**2).mean(3, keepdims=True) + epsilon) * weight).reshape(1, 4, -1)
    normalised = grouped(4, [9], rotated=32, more=[*[None] * 5, *map(Weight, weights)], **epsilons)
    normalised.check(device, plain.reference().values())


@pytest.mark.parametrize("last_key", [-2, 9, 1 << 30])
def test_a_length_outside_the_cache_is_an_error(last_key, device):
    case = grouped(1, [9, 4])
    engine = kilnrt.build(case.model(), device)
    with pytest.raises(kilnrt.Error, match="out of range"):
        engine.run(case.feeds | {"x5": i32(8, last_key)})


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (attention(do_rotary=1), "do_rotary"),
        (attention(past_present_share_buffer=1), "past_present_share_buffer"),
        (attention(invented=1), "invented"),
        (multi_head(unidirectional=1), "unidirectional"),
        (SingleNode(MS + "MultiHeadAttention", [noise(1, 2, 8)] * 3 + [None] * 5 + [i32(0)]), "past_sequence_length"),
        (SingleNode(MS + "MultiHeadAttention", [noise(1, 2, 8)] * 3 + [None] * 6 + [i32(0)]), "cache_indirection"),
        (grouped(1, [4], more=[None] * 3 + [noise(1)]), "k_scale"),
        (grouped(1, [4], qk_output=1), "qk_output"),
        (grouped(1, [4], k_quant_type="PER_TENSOR"), "k_quant_type"),
        (grouped(1, [4], sliding_window_cache=1), "sliding_window_cache"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_honoured_is_refused_by_name(case, name):
    with pytest.raises(kilnrt.Error, match=name):
        kilnrt.build(case.model(), "cpu")
