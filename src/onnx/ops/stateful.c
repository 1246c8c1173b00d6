// The layers of state-space and linear-attention models, whose state the caller carries from run to run.
#include "onnx/loop.h"
#include "onnx/operators.h"
#include "onnx/ops/window.h"

static Node *lower_causal_conv(const OnnxCall *c) {
    enum { X, WEIGHTS, BIAS, PAST };
    Graph *g = c->g;
    Node *x = call_ranked(c, X, 3, 3), *w = call_ranked(c, WEIGHTS, 3, 3);
    Window window = {.rank = 1,
                     .size = {call_static(c, size_of(w, 2), "the size of the window")},
                     .stride = {1},
                     .dilation = {attr_count(c, "dilation")}};
    Dim length = size_of(x, 2), memory = dim_plus(window_span(&window, 0), -1);
    Shape state = SHAPE(size_of(x, 0), size_of(x, 1), memory);
    Node *past = call_optional(c, PAST) ? build_conform(g, call_ranked(c, PAST, 3, 3), &state,
                                                        "the state's sizes must equal those that the window needs")
                                        : emit_filled(g, x->dtype, &state, 0);
    Node *history = build_concat(g, (Node *[]){past, x}, 2, 2);
    call_give(c, 1, build_slice_axis(g, history, 2, length, memory));
    int64_t channels = call_static(c, size_of(w, 0), "the number of channels");
    Node *y = build_conv(g, channels_last(g, emit_widen(g, history)), channels_last(g, emit_widen(g, w)), &window,
                         channels, false, &length);
    if (call_optional(c, BIAS))
        y = build_add(g, y, call_ranked(c, BIAS, 1, 1));
    if (attr_choice(c, "activation", CHOICES("none", "silu", "swish")))
        y = build_mul(g, y, build_unary(g, MAP_SIGMOID, y));
    return channels_first(g, call_narrow(c, y));
}

enum { QUERY, KEY, VALUE, PAST_STATE, DECAY, RATE, OPERANDS };
// The axes of an operand, and of the state, which has the key's and the value's widths where the steps would be.
enum { BATCH, STEP, HEAD, WIDTH, RANK };
enum { STATE_HEAD = 1, KEY_WIDTH, VALUE_WIDTH };

// An operand in float32, with `heads` heads that are each repeated until there are `wanted`.
static Node *operand_heads(const OnnxCall *c, int index, Dim heads, Dim wanted) {
    Node *x = build_cast(c->g, call_ranked(c, index, 3, 3), KILN_FLOAT32);
    const Node *query = call_input(c, QUERY);
    Dim width = call_divide(c, size_of(x, 2), heads, "the hidden size must be a multiple of the heads");
    call_require_equal(c, size_of(x, STEP), size_of(query, STEP), "the operands' lengths must be equal");
    x = build_reshape(c->g, x, &SHAPE(size_of(query, BATCH), size_of(query, STEP), heads, width));
    return emit_repeat(c->g, x, HEAD,
                       call_divide(c, wanted, heads, "one number of heads must be a multiple of the other"));
}

// This step's vectors, along the key's or the value's axis of the state.
static Node *step_vectors(const Iteration *pass, Node *operand, int axis) {
    return build_unsqueeze(pass->c->g, iteration_pick(pass, operand, STEP),
                           axis_bit(axis == KEY_WIDTH ? VALUE_WIDTH : KEY_WIDTH));
}

static void attend_to_token(Iteration *pass, const void *argument) {
    Node *const *in = argument;
    Graph *g = pass->c->g;
    Node *state = pass->carried[0].tensor;
    Node *key = step_vectors(pass, in[KEY], KEY_WIDTH), *update = step_vectors(pass, in[VALUE], VALUE_WIDTH);
    if (in[DECAY])
        state = build_mul(g, state, build_unary(g, MAP_EXP, step_vectors(pass, in[DECAY], KEY_WIDTH)));
    if (in[RATE]) {
        Node *recalled = build_reduce(g, build_mul(g, state, key), COMBINE_SUM, axis_bit(KEY_WIDTH));
        update = build_mul(g, build_sub(g, update, recalled), step_vectors(pass, in[RATE], VALUE_WIDTH));
    }
    state = build_conform(g, build_add(g, state, build_mul(g, key, update)), &pass->carried[0].tensor->shape,
                          "the sizes of the decay and the rate must agree with the state's");
    pass->carried[0].tensor = state;
    Node *read = emit_repeat(g, state, STATE_HEAD, dim_div(size_of(in[QUERY], HEAD), size_of(state, STATE_HEAD)));
    Node *terms = build_mul(g, read, step_vectors(pass, in[QUERY], KEY_WIDTH));
    iteration_scan(pass, emit_reduce_away(g, terms, COMBINE_SUM, axis_bit(KEY_WIDTH)));
    if (call_wants(pass->c, 2))
        iteration_scan(pass, state);
}

static Node *lower_linear_attention(const OnnxCall *c) {
    enum { GATED_DELTA, GATED, DELTA, LINEAR };
    Graph *g = c->g;
    int rule = attr_choice(c, "update_rule", CHOICES("gated_delta", "gated", "delta", "linear"));
    Dim query_heads = dim_of(attr_positive(c, "q_num_heads")), key_heads = dim_of(attr_positive(c, "kv_num_heads"));
    Dim heads = attr_int(c, "v_num_heads", 0) ? dim_of(attr_positive(c, "v_num_heads")) : key_heads;
    Dim output_heads = dim_max(query_heads, heads);
    call_divide(c, output_heads, heads, "the query heads must be a multiple of the value heads");
    Node *in[OPERANDS] = {operand_heads(c, QUERY, query_heads, output_heads), operand_heads(c, KEY, key_heads, heads),
                          operand_heads(c, VALUE, heads, heads)};
    if (rule == GATED || rule == GATED_DELTA)
        in[DECAY] = operand_heads(c, DECAY, heads, heads);
    if (rule == DELTA || rule == GATED_DELTA) {
        Dim rates = size_of(call_ranked(c, RATE, 3, 3), 2);
        in[RATE] = operand_heads(c, RATE, rates, rates);
    }
    Dim key_width = size_of(in[KEY], WIDTH);
    call_require_equal(c, size_of(in[QUERY], WIDTH), key_width, "the widths of the query and the key must be equal");
    Shape shape = SHAPE(size_of(in[QUERY], BATCH), heads, key_width, size_of(in[VALUE], WIDTH));
    Node *past = call_optional(c, PAST_STATE) ? call_ranked(c, PAST_STATE, RANK, RANK)
                                              : emit_filled(g, call_input(c, QUERY)->dtype, &shape, 0);
    OnnxValue state = {
        build_conform(g, build_cast(g, past, KILN_FLOAT32), &shape, "the state's sizes must equal the operands'")};
    const OnnxValue *results =
        emit_loop(c, &(Loop){emit_index(g, size_of(in[QUERY], STEP)), NULL, &state, 1, attend_to_token, in});
    call_give(c, 1, build_cast(g, results[0].tensor, past->dtype));
    if (call_wants(c, 2))
        call_give(c, 2, build_cast(g, build_move_axis(g, results[2].tensor, 0, STEP), past->dtype));
    float scale = attr_float(c, "scale", 0);
    Node *y = build_move_axis(g, results[1].tensor, 0, STEP);
    y = scale != 0 ? emit_times(g, y, scale)
                   : build_mul(g, y, build_unary(g, MAP_RSQRT, build_dim(g, KILN_FLOAT32, key_width)));
    return emit_regroup(g, call_narrow(c, y), HEAD, RANK, &SHAPE(shape_product(&y->shape, HEAD, RANK)));
}

static const OnnxRule rules[] = {
    {"CausalConvWithState", 27, {2, 4}, lower_causal_conv},
    {"LinearAttention", 27, {3, 6}, lower_linear_attention, .note = "It runs one token at a time."},
};

const OnnxFamily onnx_stateful = {"Layers with state", rules, COUNT(rules)};
