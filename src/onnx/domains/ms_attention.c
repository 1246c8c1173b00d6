// ONNX Runtime's attention for encoders and older decoders, and its rotary embedding.
#include "onnx/domains/microsoft.h"
#include "onnx/ops/attention.h"

OnnxAttribute attention_scale(const OnnxCall *c) {
    return attr_float(c, "scale", 0) != 0 ? float_attribute("scale", attr_float(c, "scale", 0)) : (OnnxAttribute){0};
}

// A vector has each sequence's end, and then perhaps each one's start.
static Node *keys_between_limits(const OnnxCall *c, Node *limits, Dim batch, Dim keys) {
    Graph *g = c->g;
    const Dim count = size_of(limits, 0), both = dim_times(batch, 2);
    graph_require(g, dim_max(dim_equals(count, batch), dim_equals(count, both)),
                  "a mask of rank 1 must have one or two values for each sequence", count, batch);
    Node *key = emit_positions(g, keys, 1, 2);
    Node *visible = emit_less(g, key, emit_align(g, build_slice_axis(g, limits, 0, dim_of(0), batch), 0, 2));
    if (dim_same(count, batch))
        return visible;
    limits = build_pad_axis(g, limits, 0, dim_of(0), dim_sub(both, count), emit_number(g, limits, 0));
    Node *starts = emit_align(g, build_slice_axis(g, limits, 0, batch, batch), 0, 2);
    return emit_and(g, visible, emit_at_most(g, starts, key));
}

// Whether each query sees each key, from any of the forms of a padding mask.
static Node *visible_keys(const OnnxCall *c, int index, const Node *q, Dim past, Dim keys) {
    Graph *g = c->g;
    call_ranked(c, index, 1, RANK);
    Node *mask = call_indices(c, index);
    const Dim batch = size_of(q, BATCH), queries = size_of(q, LENGTH), one = dim_of(1);
    if (rank_of(mask) == 1)
        return build_reshape(g, keys_between_limits(c, mask, batch, keys), &SHAPE(batch, one, one, keys));
    if (rank_of(mask) == RANK) { // a square for the longest sequence
        graph_require(g, dim_less_equal(keys, dim_min(size_of(mask, LENGTH), size_of(mask, WIDTH))),
                      "the keys must be at most the mask's size", keys, size_of(mask, WIDTH));
        mask = build_slice_axis(g, build_slice_axis(g, mask, LENGTH, past, queries), WIDTH, dim_of(0), keys);
        return emit_is_positive(g, mask);
    }
    const Dim rows = rank_of(mask) == 2 ? one : size_of(mask, 1);
    mask = build_reshape(g, mask, &SHAPE(size_of(mask, 0), one, rows, size_of(mask, -1)));
    return emit_is_positive(
        g, build_conform(g, mask, &SHAPE(batch, one, rank_of(call_input(c, index)) == 2 ? one : queries, keys),
                         "the sizes of the mask and of the sequences must be equal"));
}

// What is added to the scores, or NULL. A masked key gets a large negative number, and not minus infinity.
static Node *score_bias(const OnnxCall *c, int mask_index, int bias_index, const Node *q, Dim past, Dim keys) {
    Graph *g = c->g;
    Node *bias = NULL;
    if (call_optional(c, mask_index)) {
        const double lowest = scalar_to_double(q->dtype, dtype_lowest(q->dtype));
        Node *fill = emit_number(g, q, fmax(attr_float(c, "mask_filter_value", -10000), lowest));
        bias = build_select(g, visible_keys(c, mask_index, q, past, keys), emit_number(g, q, 0), fill);
    }
    if (bias_index < 0 || !call_optional(c, bias_index))
        return bias;
    Node *given = call_ranked(c, bias_index, RANK, RANK);
    given = build_conform(g, given, &SHAPE(size_of(given, BATCH), size_of(given, HEADS), size_of(q, LENGTH), keys),
                          "the sizes of attention_bias and of the scores must be equal");
    return bias ? build_add(g, given, bias) : given;
}

// ---- With the projection ----

typedef struct {
    int mask, past, bias; // the inputs' numbers; -1 for none
} AttentionInputs;

static Node *attend_to_projection(const OnnxCall *c, Node *projected, AttentionInputs inputs) {
    Graph *g = c->g;
    refuse_unless(c, "do_rotary", 0);
    refuse_unless(c, "past_present_share_buffer", 0);
    const IntList widths = attr_ints(c, "qkv_hidden_sizes");
    const Dim whole = size_of(projected, 2), heads = dim_of(attr_positive(c, "num_heads"));
    if (widths.count && (widths.count != 3 || min_i64(widths.items[0], min_i64(widths.items[1], widths.items[2])) < 1))
        call_fail(c, "attribute \"qkv_hidden_sizes\" must have 3 positive values");
    Node *operands[3];
    Dim start = dim_of(0);
    for (int i = 0; i < COUNT(operands); i++) {
        const Dim width = widths.count ? dim_of(widths.items[i]) : dim_div(whole, dim_of(3));
        graph_require(g, dim_less_equal(dim_add(start, width), whole),
                      "the hidden sizes must add up to the weights' columns", dim_add(start, width), whole);
        operands[i] = split_heads(c, build_slice_axis(g, projected, 2, start, width), heads);
        start = dim_add(start, width);
    }
    call_require_equal(c, start, whole, "the hidden sizes must add up to the weights' columns");
    Node *past[2] = {0}, *outputs[MOST_STANDARD_OUTPUTS];
    for (int i = 0; i < 2 && call_optional(c, inputs.past); i++)
        past[i] = emit_pick(g, call_ranked(c, inputs.past, RANK + 1, RANK + 1), 0, dim_of(i));
    const Dim earlier = past[0] ? size_of(past[0], LENGTH) : dim_of(0);
    Node *bias = score_bias(c, inputs.mask, inputs.bias, operands[0], earlier, dim_add(earlier, size_of(projected, 1)));
    Node *y = STANDARD(c, "Attention", {operands[0], operands[1], operands[2], bias, past[0], past[1]},
                       {attention_scale(c), int_attribute("is_causal", attr_int(c, "unidirectional", 0))},
                       .outputs = outputs);
    if (call_wants(c, 1))
        call_give(c, 1, emit_stack(g, outputs + 1, 2, 0));
    return join_heads(g, y);
}

static Node *lower_attention(const OnnxCall *c) {
    enum { INPUT, WEIGHTS, BIAS, MASK, PAST, ATTENTION_BIAS, PAST_LENGTH };
    refuse_input(c, PAST_LENGTH, "past_sequence_length");
    call_float(c, INPUT);
    Node *projected = build_matmul(c->g, call_ranked(c, INPUT, 3, 3), call_ranked(c, WEIGHTS, 2, 2));
    return attend_to_projection(c, add_optional(c, projected, BIAS), (AttentionInputs){MASK, PAST, ATTENTION_BIAS});
}

static Node *lower_quantized_attention(const OnnxCall *c) {
    enum { INPUT, WEIGHTS, BIAS, INPUT_SCALE, WEIGHT_SCALE, MASK, INPUT_ZERO, WEIGHT_ZERO, PAST };
    Node *projected =
        dequantized_product(c, call_ranked(c, INPUT, 3, 3), call_float(c, INPUT_SCALE), call_optional(c, INPUT_ZERO),
                            call_ranked(c, WEIGHTS, 2, 2), call_float(c, WEIGHT_SCALE), call_optional(c, WEIGHT_ZERO));
    projected = build_cast(c->g, add_optional(c, projected, BIAS), call_float(c, BIAS)->dtype);
    return attend_to_projection(c, projected, (AttentionInputs){MASK, PAST, -1});
}

// ---- Without it ----

enum { QUERY, KEY, VALUE, QKV_BIAS, PADDING, SCORE_BIAS, PAST_KEY, PAST_VALUE, PAST_LENGTH, INDIRECTION };

// The query, key or value, with its part of the bias, which starts at `*start`. Those that are packed together have
// the shape [batch, length, heads, which, width].
static Node *multi_head_operand(const OnnxCall *c, int which, Dim *start) {
    Graph *g = c->g;
    int source = which;
    while (!call_optional(c, source) && source > QUERY)
        source--;
    call_float(c, source);
    Node *x = call_ranked(c, source, source == which ? 3 : RANK + 1, RANK + 1);
    const Dim heads = dim_of(attr_positive(c, "num_heads"));
    if (rank_of(x) > 3)
        call_require_equal(c, size_of(x, rank_of(x) == RANK ? HEADS : 2), heads,
                           "an input's heads and num_heads must be equal");
    if (rank_of(x) == RANK) // a cache, which has its bias already
        return x;
    if (rank_of(x) > RANK) {
        x = emit_pick(g, x, 3, dim_of(which - source));
        x = emit_regroup(g, x, 2, RANK, &SHAPE(shape_product(&x->shape, 2, RANK)));
    }
    if (call_optional(c, QKV_BIAS)) {
        Node *bias = call_ranked(c, QKV_BIAS, 1, 1);
        const Dim end = dim_add(*start, size_of(x, 2));
        graph_require(g, dim_less_equal(end, size_of(bias, 0)), "the hidden sizes must be at most the bias's size", end,
                      size_of(bias, 0));
        x = build_add(g, x, build_slice_axis(g, bias, 0, *start, size_of(x, 2)));
        *start = end;
    }
    return split_heads(c, x, heads);
}

static Node *lower_multi_head_attention(const OnnxCall *c) {
    enum { SHOW_BIASED = 2 };
    refuse_input(c, PAST_LENGTH, "past_sequence_length");
    refuse_input(c, INDIRECTION, "cache_indirection");
    Dim start = dim_of(0);
    Node *q = multi_head_operand(c, QUERY, &start), *k = multi_head_operand(c, KEY, &start);
    Node *v = multi_head_operand(c, VALUE, &start);
    if (attr_int(c, "unidirectional", 0)) // else ONNX Runtime's own providers disagree on who sees whom
        call_require_equal(c, size_of(q, LENGTH), size_of(k, LENGTH),
                           "with \"unidirectional\", the numbers of queries and of new keys must be equal");
    const Dim past = call_optional(c, PAST_KEY) ? size_of(call_ranked(c, PAST_KEY, RANK, RANK), LENGTH) : dim_of(0);
    Node *bias = score_bias(c, PADDING, SCORE_BIAS, q, past, dim_add(past, size_of(k, LENGTH)));
    Node *y = STANDARD(c, "Attention", {q, k, v, bias, call_optional(c, PAST_KEY), call_optional(c, PAST_VALUE)},
                       {attention_scale(c), int_attribute("is_causal", attr_int(c, "unidirectional", 0)),
                        int_attribute("qk_matmul_output_mode", SHOW_BIASED)},
                       .gives_outputs = true);
    return join_heads(c->g, y);
}

// ---- Rotation ----

static Node *lower_rotary_embedding(const OnnxCall *c) {
    enum { X, POSITIONS, COSINES, SINES };
    Graph *g = c->g;
    refuse_unless(c, "is_packed_batching", 0);
    if (attr_float(c, "scale", 1) != 1)
        graph_fail(g, KILN_UNSUPPORTED, "attribute \"scale\" is supported only as 1, since ONNX Runtime ignores it");
    Node *x = call_ranked(c, X, 3, RANK), *positions = call_indices(c, POSITIONS);
    Node *cosines = call_ranked(c, COSINES, 2, 2);
    if (rank_of(positions) < 2) // the position of every sequence's first token
        positions = build_add(g, emit_positions(g, size_of(x, -2), 1, 2), emit_scalar(g, positions));
    int64_t heads = attr_int(c, "num_heads", 0);
    if (heads == 0 && rank_of(x) < RANK) {
        if (attr_int(c, "rotary_embedding_dim", 0))
            call_fail(c, "attribute \"rotary_embedding_dim\" needs \"num_heads\"");
        heads = call_static(c, dim_div(size_of(x, 2), dim_times(size_of(cosines, 1), 2)), "the number of heads");
    }
    return STANDARD(c, "RotaryEmbedding", {x, cosines, call_input(c, SINES), positions},
                    {int_attribute("num_heads", heads)}, .inherits = true);
}

#define ATTENTION_ATTRIBUTES "mask_filter_value num_heads scale unidirectional"

static const OnnxRule rules[] = {
    {"Attention",
     1,
     {2, 7},
     lower_attention,
     .attributes = ATTENTION_ATTRIBUTES " do_rotary past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim",
     .note = "Without `do_rotary` and `past_present_share_buffer`."},
    {"MultiHeadAttention",
     1,
     {1, 10},
     lower_multi_head_attention,
     .attributes = ATTENTION_ATTRIBUTES,
     .note = "Without `past_sequence_length` and `cache_indirection`."},
    {"QAttention",
     1,
     {5, 9},
     lower_quantized_attention,
     .attributes = ATTENTION_ATTRIBUTES " do_rotary past_present_share_buffer",
     .note = "As Attention."},
    {"RotaryEmbedding",
     1,
     {4, 4},
     lower_rotary_embedding,
     .attributes = "interleaved is_packed_batching num_heads rotary_embedding_dim scale",
     .note = "Without `is_packed_batching` and `scale`."},
};

const OnnxFamily onnx_ms_attention = {"ONNX Runtime's attention", rules, COUNT(rules), MICROSOFT};
