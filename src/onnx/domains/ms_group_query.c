// ONNX Runtime's attention for language models. Each sequence has its own length within one padded cache.
#include "onnx/domains/microsoft.h"
#include "onnx/ops/attention.h"

enum {
    QUERY,
    KEY,
    VALUE,
    PAST_KEY,
    PAST_VALUE,
    LAST_KEYS,
    TOTAL,
    COSINES,
    SINES,
    POSITIONS,
    SCORE_BIAS,
    SINKS,
    KEY_SCALE,
    VALUE_SCALE,
    QUERY_NORM,
    KEY_NORM,
    QUERY_COUNTS
};

// The counts are int64 [batch, 1, 1, 1].
typedef struct {
    Dim total;  // the most keys that any sequence has, with the new ones
    Dim room;   // the length of the cache that is returned
    Node *keys; // with the new ones
    Node *past;
    Node *added; // to the cache
} Lengths;

static Node *for_each_sequence(const OnnxCall *c, int index, Dim batch) {
    return emit_align(c->g, build_reshape(c->g, call_indices(c, index), &SHAPE(batch)), BATCH, RANK);
}

// Fails the run, as an index out of range does, unless `is_valid`.
static Node *checked_count(Graph *g, Node *count, Node *is_valid, Dim most) {
    const Dim limit = dim_plus(most, 1);
    Node *index = build_select(g, is_valid, count, emit_index(g, limit));
    return build_take(g, emit_positions(g, limit, 0, 1), index, 0, INDEX_CHECKED);
}

static Lengths read_lengths(const OnnxCall *c, const Node *q) {
    Graph *g = c->g;
    const Dim batch = size_of(q, BATCH), tokens = size_of(q, LENGTH), total = call_value(c, TOTAL, 0, dim_of(0));
    const Dim held = call_optional(c, PAST_KEY) ? size_of(call_ranked(c, PAST_KEY, RANK, RANK), LENGTH) : dim_of(0);
    Node *keys = emit_plus(g, for_each_sequence(c, LAST_KEYS, batch), 1);
    graph_require(g, dim_less_equal(tokens, total), "the new tokens must be at most total_sequence_length", tokens,
                  total);
    // A prompt may be padded on the right.
    Node *added = call_optional(c, QUERY_COUNTS) ? for_each_sequence(c, QUERY_COUNTS, batch)
                                                 : emit_min(g, keys, emit_index(g, tokens));
    Node *past = build_sub(g, keys, added);
    Node *fits = emit_and(g, emit_in_range(g, added, dim_plus(tokens, 1)), emit_in_range(g, past, dim_plus(held, 1)));
    return (Lengths){total, dim_max(held, total), checked_count(g, keys, fits, total), past, added};
}

static Node *token_positions(Graph *g, const Node *q, const Lengths *lengths) {
    return build_add(g, lengths->past, emit_positions(g, size_of(q, LENGTH), LENGTH, RANK));
}

static Node *new_operand(const OnnxCall *c, int which) {
    const int64_t heads = attr_positive(c, "num_heads"), key_heads = attr_positive(c, "kv_num_heads");
    const Dim own_heads = dim_of(which == QUERY ? heads : key_heads);
    call_float(c, QUERY);
    if (call_optional(c, KEY))
        return split_heads(c, call_ranked(c, which, 3, 3), own_heads);
    Node *packed = call_ranked(c, QUERY, 3, 3);
    const Dim width = call_divide(c, size_of(packed, 2), dim_of(heads + 2 * key_heads),
                                  "the hidden size must be a multiple of all the heads");
    const Dim start = dim_times(width, which == QUERY ? 0 : heads + (which - KEY) * key_heads);
    return split_heads(c, build_slice_axis(c->g, packed, 2, start, dim_mul(own_heads, width)), own_heads);
}

// Of the first prompt's, only the very first counts, and every sequence goes on from that.
static Node *given_positions(const OnnxCall *c, const Shape *each_token, const Lengths *lengths) {
    Graph *g = c->g;
    Node *given = build_reshape(g, call_indices(c, POSITIONS), each_token);
    if (call_optional(c, QUERY_COUNTS))
        return given;
    Node *origin = emit_pick(g, build_flatten(g, given), 0, dim_of(0));
    return build_select(g, build_dim(g, KILN_BOOL, dim_less(each_token->dims[1], lengths->total)), given,
                        build_add(g, origin, emit_positions(g, each_token->dims[1], 1, 2)));
}

// The norm and the rotation of a query or a key.
static Node *embed(const OnnxCall *c, Node *x, int norm, const char *epsilon, const Lengths *lengths) {
    Graph *g = c->g;
    if (call_optional(c, QUERY_NORM) || call_optional(c, KEY_NORM))
        x = STANDARD(c, "RMSNormalization", {x, call_input(c, norm)},
                     {float_attribute("epsilon", attr_float(c, epsilon, attr_float(c, "qk_norm_epsilon", 1e-6F)))});
    if (!attr_int(c, "do_rotary", 0))
        return x;
    const Shape each_token = SHAPE(size_of(x, BATCH), size_of(x, LENGTH));
    Node *cosines = call_ranked(c, COSINES, 2, 2), *positions = token_positions(g, x, lengths);
    // Padding may lie beyond the tables.
    positions = build_reshape(g, emit_where(g, emit_less(g, positions, lengths->keys), positions, 0), &each_token);
    if (call_optional(c, POSITIONS))
        positions = given_positions(c, &each_token, lengths);
    const int64_t rotated = 2 * call_static(c, size_of(cosines, 1), "the width of cos_cache");
    return STANDARD(c, "RotaryEmbedding", {x, cosines, call_input(c, SINES), positions},
                    {int_attribute("rotary_embedding_dim", rotated),
                     int_attribute("interleaved", attr_int(c, "rotary_interleaved", 0))});
}

// The past cache, with room for the new rows.
static Node *padded_past(const OnnxCall *c, int index, const Node *fresh, const Lengths *lengths) {
    Graph *g = c->g;
    Node *past = call_ranked(c, index, RANK, RANK);
    if (past->dtype != fresh->dtype)
        graph_fail(g, KILN_UNSUPPORTED, "a cache of %s beside a query of %s is not supported", dtype_name(past->dtype),
                   dtype_name(fresh->dtype));
    Shape shape = fresh->shape;
    shape.dims[LENGTH] = size_of(call_input(c, PAST_KEY), LENGTH);
    past = build_conform(g, past, &shape, "the sizes of the caches and of the new keys must be equal");
    return build_pad_axis(g, past, LENGTH, dim_of(0), dim_sub(lengths->room, shape.dims[LENGTH]),
                          emit_number(g, past, 0));
}

static bool is_state(const OnnxCall *c, int index) {
    const Node *past = call_optional(c, index);
    return past && past->op == OP_INPUT && c->g == c->g->model->main && model_state_at(c->g->model, past->attrs.index);
}

// As where past and present share a buffer, the rows after a sequence's end keep what they hold.
static Node *write_cache(const OnnxCall *c, int index, Node *fresh, const Lengths *lengths) {
    Graph *g = c->g;
    Node *indices[RANK];
    for (int axis = 0; axis < RANK; axis++)
        indices[axis] =
            axis == LENGTH ? token_positions(g, fresh, lengths) : emit_positions(g, size_of(fresh, axis), axis, RANK);
    return build_scatter(g, padded_past(c, index, fresh, lengths), fresh, indices, COMBINE_REPLACE, INDEX_TRUSTED);
}

// Each sequence's earlier rows, then its new ones, then zeros.
static Node *extend_cache(const OnnxCall *c, int index, Node *fresh, const Lengths *lengths) {
    Graph *g = c->g;
    if (is_state(c, index) && !call_optional(c, QUERY_COUNTS))
        return write_cache(c, index, fresh, lengths);
    Node *row = emit_positions(g, lengths->room, LENGTH, RANK), *token = build_sub(g, row, lengths->past);
    Node *indices[RANK];
    for (int axis = 0; axis < RANK; axis++)
        indices[axis] = axis == LENGTH ? emit_clamp_index(g, token, size_of(fresh, LENGTH))
                                       : emit_positions(g, size_of(fresh, axis), axis, RANK);
    Node *cache = emit_where(g, emit_less(g, token, lengths->added), build_gather(g, fresh, indices, INDEX_TRUSTED), 0);
    if (!call_optional(c, index))
        return cache;
    return build_select(g, emit_less(g, row, lengths->past), padded_past(c, index, fresh, lengths), cache);
}

static Node *score_bias(const OnnxCall *c, const Node *q, const Lengths *lengths) {
    Graph *g = c->g;
    Node *bias = emit_filled(g, q->dtype, &SHAPE(dim_of(1), dim_of(1), dim_of(1), lengths->total), 0);
    if (call_optional(c, SCORE_BIAS)) {
        bias = call_ranked(c, SCORE_BIAS, RANK, RANK);
        graph_require(g, dim_less_equal(lengths->total, size_of(bias, WIDTH)),
                      "total_sequence_length must be at most the width of attention_bias", lengths->total,
                      size_of(bias, WIDTH));
        bias = build_slice_axis(g, bias, WIDTH, dim_of(0), lengths->total);
    }
    Node *key = emit_positions(g, lengths->total, WIDTH, RANK), *visible = emit_less(g, key, lengths->keys);
    Node *behind = build_sub(g, token_positions(g, q, lengths), key);
    const int64_t window = attr_int(c, "local_window_size", -1);
    if (attr_int(c, "causal", 1))
        visible = emit_and(g, visible, emit_not(g, emit_is_negative(g, behind)));
    if (window >= 0)
        visible = emit_and(g, visible, emit_less(g, behind, build_int(g, KILN_INT64, window)));
    return emit_where(g, visible, bias, -INFINITY);
}

static Node *lower_group_query_attention(const OnnxCall *c) {
    Graph *g = c->g;
    refuse_input(c, KEY_SCALE, "k_scale");
    refuse_input(c, VALUE_SCALE, "v_scale");
    refuse_unless(c, "sliding_window_cache", 0);
    refuse_unless(c, "qk_output", 0);
    refuse_unless(c, "kv_cache_bit_width", 0);
    attr_choice(c, "k_quant_type", CHOICES("NONE"));
    attr_choice(c, "v_quant_type", CHOICES("NONE"));
    Node *q = new_operand(c, QUERY), *k = new_operand(c, KEY), *v = new_operand(c, VALUE);
    const Shape each_key = SHAPE(size_of(q, BATCH), size_of(k, HEADS), size_of(q, LENGTH), size_of(q, WIDTH));
    k = build_conform(g, k, &each_key, "the sizes of the query and the key must be equal");
    v = build_conform(g, v, &each_key, "the sizes of the query and the value must be equal");
    const Lengths lengths = read_lengths(c, q);
    q = embed(c, q, QUERY_NORM, "q_norm_epsilon", &lengths);
    k = embed(c, k, KEY_NORM, "k_norm_epsilon", &lengths);
    Node *operands[] = {extend_cache(c, PAST_KEY, k, &lengths), extend_cache(c, PAST_VALUE, v, &lengths)};
    Node *bias = score_bias(c, q, &lengths);

    // A sink is one more key, whose score is its head's constant and whose value is zero.
    const bool has_sink = call_optional(c, SINKS) || attr_int(c, "smooth_softmax", 0) == 1;
    for (int i = 0; i < COUNT(operands); i++) {
        call_give(c, 1 + i, operands[i]);
        operands[i] = build_slice_axis(g, operands[i], LENGTH, dim_of(0), lengths.total);
        operands[i] = build_pad_axis(g, operands[i], LENGTH, dim_of(0), dim_of(has_sink), emit_number(g, q, 0));
    }
    if (has_sink) {
        Node *sinks =
            call_optional(c, SINKS) ? emit_align(g, call_ranked(c, SINKS, 1, 1), HEADS, RANK) : emit_number(g, q, 0);
        Node *is_key =
            emit_less(g, emit_positions(g, dim_plus(lengths.total, 1), WIDTH, RANK), emit_index(g, lengths.total));
        bias = build_select(g, is_key, build_pad_axis(g, bias, WIDTH, dim_of(0), dim_of(1), emit_number(g, bias, 0)),
                            sinks);
    }
    const float cap = attr_float(c, "softcap", 0), scale = attr_float(c, "scale", 0);
    if (has_sink || dtype_compute(q->dtype) != KILN_FLOAT32 || !dim_is_constant(size_of(q, WIDTH)))
        return join_heads(g, STANDARD(c, "Attention", {q, operands[0], operands[1], bias},
                                      {attention_scale(c), float_attribute("softcap", cap)}));
    // No sequence is longer than the total, so what lies beyond this diagonal is hidden from all of them.
    const Dim diagonal = dim_sub(lengths.total, size_of(q, LENGTH));
    Attrs attrs = attention_attrs(scale ? scale : 1 / sqrtf((float)size_of(q, WIDTH).constant), cap,
                                  attr_int(c, "causal", 1) && !call_optional(c, QUERY_COUNTS) ? &diagonal : NULL);
    attrs.attention.zero_empty_rows = true;
    // Without a window, only a sequence that is shorter than others has keys to skip.
    attrs.attention.skips_hidden = attr_int(c, "local_window_size", -1) >= 0 || !dim_is(size_of(q, BATCH), 1);
    bias = build_selecting_bias(g, bias, build_binary_with(g, MAP_EQUAL, bias, -INFINITY));
    return join_heads(g, build_attention(g, q, operands[0], operands[1], bias, attrs));
}

static const OnnxRule rules[] = {
    {"GroupQueryAttention",
     1,
     {7, 17},
     lower_group_query_attention,
     .attributes = "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads local_window_size "
                   "num_heads q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved scale sliding_window_cache "
                   "smooth_softmax softcap v_quant_type",
     .note = "Without a quantised cache, `sliding_window_cache` and `qk_output`. A cache that is no state is copied, "
             "with zeros after "
             "each sequence's end."},
};

const OnnxFamily onnx_ms_group_query = {"ONNX Runtime's attention for language models", rules, COUNT(rules), MICROSOFT};
