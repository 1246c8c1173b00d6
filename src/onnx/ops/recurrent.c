// The input's product for all steps and directions is one matmul; the core operator does only what is sequential.
#include "onnx/operators.h"

enum { X, W, R, BIAS, LENGTHS, FIRST_H, FIRST_C, PEEPHOLES };

static const struct {
    int gates, n_functions;
    GateKind functions[3];
} cells[] = {
    [CELL_RNN] = {1, 1, {GATE_TANH}},
    [CELL_GRU] = {3, 2, {GATE_SIGMOID, GATE_TANH}},
    [CELL_LSTM] = {4, 3, {GATE_SIGMOID, GATE_TANH, GATE_TANH}},
};

// In the order of GateKind.
static const char *const function_names[] = {"Sigmoid",         "Tanh",       "Relu",        "Affine", "LeakyRelu",
                                             "ThresholdedRelu", "ScaledTanh", "HardSigmoid", "Elu",    "Softsign",
                                             "Softplus",        NULL};

static const struct {
    int count;
    float alpha, beta;
} function_parameters[GATE_SOFTPLUS + 1] = {
    [GATE_AFFINE] = {2, 1, 0},      [GATE_LEAKY_RELU] = {1, 0.01F},        [GATE_THRESHOLDED_RELU] = {1, 1},
    [GATE_SCALED_TANH] = {2, 1, 1}, [GATE_HARD_SIGMOID] = {2, 0.2F, 0.5F}, [GATE_ELU] = {1, 1},
};

static float take_next(FloatList *list, float fallback) {
    if (list->count == 0)
        return fallback;
    list->count--;
    return *list->items++;
}

// Only the functions that have an alpha or a beta use one up from its list.
static void read_functions(const OnnxCall *c, Recurrence *r) {
    const OnnxAttribute *names = attr_find(c, "activations", ATTRIBUTE_STRINGS);
    FloatList alphas = attr_floats(c, "activation_alpha"), betas = attr_floats(c, "activation_beta");
    int each = cells[r->cell].n_functions, given = names ? names->strings.count : 0;
    if (given > 0 && given < each * r->directions)
        call_fail(c, "it lists %d activations, but needs %d", given, each * r->directions);
    for (int i = 0; i < each * r->directions; i++) {
        GateFunction *function = &r->functions[i / each][i % each];
        GateKind kind = given ? (GateKind)call_choose(c, "activations", names->strings.items[i], function_names)
                              : cells[r->cell].functions[i % each];
        function->kind = kind;
        if (function_parameters[kind].count > 0)
            function->alpha = take_next(&alphas, function_parameters[kind].alpha);
        if (function_parameters[kind].count > 1)
            function->beta = take_next(&betas, function_parameters[kind].beta);
    }
}

static Recurrence read_recurrence(const OnnxCall *c) {
    enum { FORWARD, REVERSE, BOTH };
    int direction = attr_choice(c, "direction", CHOICES("forward", "reverse", "bidirectional"));
    Recurrence r = {.cell = c->rule->variant,
                    .directions = direction == BOTH ? 2 : 1,
                    .reverse = {direction == REVERSE, direction == BOTH},
                    .clip = attr_float(c, "clip", 0),
                    .input_forget = attr_int(c, "input_forget", 0),
                    .linear_before_reset = attr_int(c, "linear_before_reset", 0)};
    read_functions(c, &r);
    return r;
}

// Between the batch-first layout and the usual one, either way.
static Node *swap_if_batch_first(const OnnxCall *c, Node *x) {
    return attr_int(c, "layout", 0) ? build_move_axis(c->g, x, 0, 1) : x;
}

static Node *first_state(const OnnxCall *c, int index) {
    return call_optional(c, index) ? swap_if_batch_first(c, call_ranked(c, index, 3, 3)) : NULL;
}

// The sum of the two biases, less a GRU's hidden bias where that belongs inside the reset gate.
static Node *gate_bias(const OnnxCall *c, const Recurrence *r, Dim hidden, Node **hidden_bias) {
    Graph *g = c->g;
    Dim width = dim_times(hidden, cells[r->cell].gates);
    Node *both = build_reshape(g, call_input(c, BIAS), &SHAPE(dim_of(r->directions), dim_of(2), width));
    Node *recurrent = emit_pick(g, both, 1, dim_of(1));
    if (r->cell == CELL_GRU && r->linear_before_reset) {
        Dim outer = dim_sub(width, hidden);
        *hidden_bias = build_slice_axis(g, recurrent, 1, outer, hidden);
        recurrent = build_pad_axis(g, build_slice_axis(g, recurrent, 1, dim_of(0), outer), 1, dim_of(0), hidden,
                                   emit_number(g, both, 0));
    }
    return build_flatten(g, build_add(g, emit_pick(g, both, 1, dim_of(0)), recurrent));
}

static Node *lower_recurrent(const OnnxCall *c) {
    Graph *g = c->g;
    call_float(c, X);
    Recurrence r = read_recurrence(c);
    Node *x = swap_if_batch_first(c, call_ranked(c, X, 3, 3)), *w = call_ranked(c, W, 3, 3);
    Node *in[RECURRENCE_INPUTS] = {[RECURRENCE_WEIGHTS] = call_ranked(c, R, 3, 3),
                                   [RECURRENCE_H] = first_state(c, FIRST_H),
                                   [RECURRENCE_C] = first_state(c, FIRST_C),
                                   [RECURRENCE_LENGTHS] = call_optional(c, LENGTHS),
                                   [RECURRENCE_PEEPHOLES] = call_optional(c, PEEPHOLES)};
    Node *filters = emit_regroup(g, w, 0, 2, &SHAPE(shape_product(&w->shape, 0, 2)));
    Node *gates = build_matmul(g, x, emit_swap_last(g, filters));
    if (call_optional(c, BIAS))
        gates = build_add(g, gates, gate_bias(c, &r, size_of(in[RECURRENCE_WEIGHTS], 2), &in[RECURRENCE_HIDDEN_BIAS]));
    in[RECURRENCE_GATES] = emit_regroup(g, gates, 2, 3, &SHAPE(size_of(w, 0), size_of(w, 1)));
    const Node *node = build_recurrence(g, in, &r);
    for (int i = 1; i < node->n_results; i++)
        call_give(c, i, swap_if_batch_first(c, node->results[i]));
    return build_move_axis(g, node->results[0], 1, attr_int(c, "layout", 0) ? 0 : 2);
}

static const OnnxRule rules[] = {
    {"GRU", 1, {3, 6}, lower_recurrent, CELL_GRU},
    {"LSTM", 1, {3, 8}, lower_recurrent, CELL_LSTM},
    {"RNN", 1, {3, 6}, lower_recurrent, CELL_RNN},
};

const OnnxFamily onnx_recurrent = {"Recurrent layers", rules, COUNT(rules)};
