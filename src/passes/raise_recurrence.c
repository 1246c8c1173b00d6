// Raises a loop whose body is one step of an LSTM, a GRU or an RNN to OP_RECURRENCE.
//
// Each gate is read as a function of a sum of terms, so it does not matter how the body orders its additions, nor
// whether it splits one wide product or has one for each gate.
#include "ir/magnitude.h"
#include "passes/loop_body.h"

enum { MAX_GATES = 4, MAX_DEPTH = 12 };

// What goes into a gate. Nodes are in the outer graph, unless they are said to be in the body; absent terms are NULL.
typedef struct {
    GateFunction function;
    Node *recurrent;     // [H, H]: the weights of h, or of reset * h
    const Node *reset;   // in the body: a GRU's reset gate, if that scales the recurrent term
    bool resets_product; // it scales the product and hidden_bias, and not h
    Node *hidden_bias;   // [H]
    const Node *input;   // in the body: [B, I]
    Node *input_weights; // [H, I]
    Node *bias;          // [H]
    Node *rest;          // [T, B, H]
} CellGate;

typedef struct {
    const LoopBody *loop;
    const Node *h; // the body's input
    Dim hidden;
    Recurrence recurrence;
    CellGate gates[MAX_GATES];
    int n_gates;
    int c_index; // among the carried values, for an LSTM
} CellMatch;

// ---- Sums of terms ----

static Node *sum_of(Graph *g, Node *sum, Node *term) { return sum ? build_add(g, sum, term) : term; }

// The other operand of a map that commutes, if one is `operand`.
static Node *partner(const Node *node, MapOp map, const Node *operand) {
    if (!node_is_map(node, map))
        return NULL;
    return node->in[0] == operand ? node->in[1] : node->in[1] == operand ? node->in[0] : NULL;
}

static bool read_product(const CellMatch *match, const Node *x, Node *weights, CellGate *gate) {
    const LoopBody *loop = match->loop;
    if (x->op == OP_CONCAT && x->attrs.axis == 1 && loop_variance(loop, x) == VARIES_WITH_STATE) {
        Dim first = dim_of(0);
        for (int i = 0; i < x->n_in; i++) {
            Dim width = last_size(x->in[i]);
            if (x->in[i]->op == OP_CONCAT ||
                !read_product(match, x->in[i], build_slice_axis(loop->outer, weights, 1, first, width), gate))
                return false;
            first = dim_add(first, width);
        }
        return true;
    }
    const Node *reset = partner(x, MAP_MUL, match->h);
    if (x == match->h || reset) {
        bool is_first = !gate->recurrent;
        gate->recurrent = weights;
        gate->reset = reset;
        return is_first;
    }
    Node *steps = loop_stacked(loop, x);
    if (steps && gate->input) {
        gate->rest = sum_of(loop->outer, gate->rest,
                            build_matmul(loop->outer, steps, build_move_axis(loop->outer, weights, 0, 1)));
    } else {
        gate->input = x;
        gate->input_weights = weights;
    }
    return steps != NULL;
}

// Adds columns first .. first + H - 1 of `node` to the gate.
static bool read_sum(const CellMatch *match, const Node *node, Dim first, int depth, CellGate *gate) {
    const LoopBody *loop = match->loop;
    Graph *g = loop->outer;
    if (!depth || node->shape.rank != 2 || !dim_same(node->shape.dims[0], match->h->shape.dims[0]))
        return false;
    Node *outside = loop->values[node->id].outside;
    if (loop_variance(loop, node) == VARIES_NEVER && dim_is(unbroadcast(outside)->shape.dims[0], 1)) {
        Node *row = build_slice(g, outside, (Dim[]){dim_of(0), first}, NULL, &SHAPE(dim_of(1), match->hidden));
        if (row->is_constant && !is_movable_addend(g, row))
            return false;
        gate->bias = sum_of(g, gate->bias, build_reshape(g, row, &SHAPE(match->hidden)));
        return true;
    }
    if (node_is_map(node, MAP_ADD))
        return read_sum(match, node->in[0], first, depth - 1, gate) &&
               read_sum(match, node->in[1], first, depth - 1, gate);
    if (node->op == OP_SLICE && node->attrs.slice.step[0] == 1 && node->attrs.slice.step[1] == 1 &&
        dim_is(node->attrs.slice.start[0], 0) && dim_is_constant(node->attrs.slice.start[1]))
        return read_sum(match, node->in[0], dim_add(first, node->attrs.slice.start[1]), depth - 1, gate);
    if (node->op == OP_MATMUL && loop_variance(loop, node->in[1]) == VARIES_NEVER)
        return read_product(match, node->in[0],
                            build_slice_axis(g, loop->values[node->in[1]->id].outside, 0, first, match->hidden), gate);
    if (outside) {
        gate->rest = sum_of(g, gate->rest, build_slice_axis(g, loop_stacked(loop, node), 2, first, match->hidden));
        return true;
    }
    for (int i = 0; i < 2 && node_is_map(node, MAP_MUL) && !gate->recurrent && dim_same(last_size(node), match->hidden);
         i++) {
        CellGate inner = {0};
        if (read_sum(match, node->in[i], first, depth - 1, &inner) && inner.recurrent && !inner.reset && !inner.input &&
            !inner.rest) {
            gate->recurrent = inner.recurrent;
            gate->hidden_bias = inner.bias;
            gate->reset = node->in[1 - i];
            gate->resets_product = true;
            return true;
        }
    }
    return false;
}

// ---- Gates ----

static const Node *with_constant(const Node *node, MapOp map, double *value) {
    for (int i = 0; node && i < 2 && node_is_map(node, map); i++)
        if (uniform_float(node->in[i], value))
            return node->in[1 - i];
    return NULL;
}

static const Node *clamped_at(const Node *node, MapOp map, double limit) {
    double value;
    const Node *operand = with_constant(node, map, &value);
    return operand && value == limit ? operand : NULL;
}

// The argument of a gate function, or NULL.
static const Node *read_function(const Node *node, GateFunction *function) {
    if (node_is_map(node, MAP_SIGMOID) || node_is_map(node, MAP_TANH)) {
        *function = (GateFunction){node->attrs.map == MAP_SIGMOID ? GATE_SIGMOID : GATE_TANH};
        return node->in[0];
    }
    const Node *line = clamped_at(clamped_at(node, MAP_MIN, 1), MAP_MAX, 0);
    line = line ? line : clamped_at(clamped_at(node, MAP_MAX, 0), MAP_MIN, 1);
    double alpha = 0, beta = 0;
    const Node *argument = with_constant(with_constant(line, MAP_ADD, &beta), MAP_MUL, &alpha);
    *function = argument ? (GateFunction){GATE_HARD_SIGMOID, (float)alpha, (float)beta} : (GateFunction){GATE_RELU};
    return argument ? argument : clamped_at(node, MAP_MAX, 0);
}

static bool read_gate(const CellMatch *match, const Node *node, CellGate *gate) {
    *gate = (CellGate){0};
    const Node *argument = node ? read_function(node, &gate->function) : NULL;
    return argument && read_sum(match, argument, dim_of(0), MAX_DEPTH, gate) && gate->recurrent;
}

static bool read_plain_gate(const CellMatch *match, const Node *node, CellGate *gate) {
    return read_gate(match, node, gate) && !gate->reset;
}

static bool same_function(const CellGate *a, const CellGate *b) {
    return a->function.kind == b->function.kind && a->function.alpha == b->function.alpha &&
           a->function.beta == b->function.beta;
}

// ---- Cells ----

enum { LSTM_INPUT, LSTM_OUTPUT, LSTM_FORGET, LSTM_CANDIDATE, LSTM_GATES };

// c' = f * c + i * g
static bool match_cell_state(CellMatch *match, const Node *next_c) {
    const Graph *body = match->loop->body;
    CellGate *gates = match->gates;
    for (match->c_index = 0; match->c_index < match->loop->loop->attrs.loop.carried; match->c_index++) {
        const Node *c = body->inputs.items[match->c_index];
        if (body->outputs.items[1 + match->c_index] != next_c || !node_is_map(next_c, MAP_ADD))
            continue;
        for (int side = 0; side < 2; side++) {
            const Node *written = next_c->in[1 - side];
            if (!node_is_map(written, MAP_MUL) ||
                !read_plain_gate(match, partner(next_c->in[side], MAP_MUL, c), &gates[LSTM_FORGET]))
                continue;
            for (int i = 0; i < 2; i++)
                if (read_plain_gate(match, written->in[i], &gates[LSTM_INPUT]) &&
                    same_function(&gates[LSTM_INPUT], &gates[LSTM_FORGET]) &&
                    read_plain_gate(match, written->in[1 - i], &gates[LSTM_CANDIDATE]))
                    return true;
        }
    }
    return false;
}

// h' = o * function(c')
static bool match_lstm(CellMatch *match, const Node *next) {
    GateFunction *functions = match->recurrence.functions[0];
    for (int i = 0; i < 2 && node_is_map(next, MAP_MUL); i++) {
        const Node *next_c = read_function(next->in[i], &functions[2]);
        if (next_c && match_cell_state(match, next_c) &&
            read_plain_gate(match, next->in[1 - i], &match->gates[LSTM_OUTPUT]) &&
            same_function(&match->gates[LSTM_OUTPUT], &match->gates[LSTM_FORGET])) {
            match->recurrence.cell = CELL_LSTM;
            match->n_gates = LSTM_GATES;
            return true;
        }
    }
    return false;
}

// h' = z * h + (1 - z) * n, or n + z * (h - n). Returns n.
static const Node *read_blend(const Node *next, const Node *h, const Node **update) {
    for (int side = 0; side < 2 && node_is_map(next, MAP_ADD); side++) {
        const Node *one = next->in[side], *other = next->in[1 - side];
        for (int i = 0; i < 2 && node_is_map(other, MAP_MUL); i++) {
            const Node *difference = other->in[i];
            if (!node_is_map(difference, MAP_SUB))
                continue;
            *update = other->in[1 - i];
            if (difference->in[0] == h && difference->in[1] == one)
                return one;
            *update = difference->in[1];
            if (constant_is(difference->in[0], 1) && partner(one, MAP_MUL, h) == *update)
                return other->in[1 - i];
        }
    }
    return NULL;
}

static bool match_gru(CellMatch *match, const Node *next) {
    enum { UPDATE, RESET, CANDIDATE, GATES };
    CellGate *gates = match->gates;
    const Node *update = NULL;
    if (!read_gate(match, read_blend(next, match->h, &update), &gates[CANDIDATE]) ||
        !read_plain_gate(match, update, &gates[UPDATE]) ||
        !read_plain_gate(match, gates[CANDIDATE].reset, &gates[RESET]) || !same_function(&gates[UPDATE], &gates[RESET]))
        return false;
    match->recurrence.cell = CELL_GRU;
    match->recurrence.linear_before_reset = gates[CANDIDATE].resets_product;
    match->n_gates = GATES;
    return true;
}

static bool match_rnn(CellMatch *match, const Node *next) {
    match->recurrence.cell = CELL_RNN;
    match->n_gates = 1;
    return read_plain_gate(match, next, &match->gates[0]);
}

// ---- Building ----

// [T, B, G * H]. Gates that read one input share one product.
static Node *build_gate_inputs(const CellMatch *match) {
    const LoopBody *loop = match->loop;
    Graph *g = loop->outer;
    DType dtype = match->h->dtype;
    Shape shape = SHAPE(loop->count, match->h->shape.dims[0], match->hidden);
    bool share_input = true, has_rest = false;
    for (int i = 0; i < match->n_gates; i++)
        share_input &= match->gates[i].input && match->gates[i].input == match->gates[0].input;
    Node *weights[MAX_GATES], *biases[MAX_GATES], *rests[MAX_GATES];
    for (int i = 0; i < match->n_gates; i++) {
        const CellGate *gate = &match->gates[i];
        weights[i] = gate->input ? build_move_axis(g, gate->input_weights, 0, 1) : NULL;
        biases[i] = gate->bias ? gate->bias : build_full(g, dtype, &SHAPE(match->hidden), (Scalar){0});
        rests[i] = gate->rest;
        if (gate->input && !share_input)
            rests[i] = sum_of(g, rests[i], build_matmul(g, loop_stacked(loop, gate->input), weights[i]));
        has_rest |= rests[i] != NULL;
        rests[i] = rests[i] ? rests[i] : build_full(g, dtype, &shape, (Scalar){0});
    }
    Node *sum = share_input ? build_matmul(g, loop_stacked(loop, match->gates[0].input),
                                           build_concat(g, weights, match->n_gates, 1))
                            : NULL;
    if (has_rest || !sum)
        sum = sum_of(g, sum, build_concat(g, rests, match->n_gates, 2));
    return build_add(g, sum, build_concat(g, biases, match->n_gates, 0));
}

static Node *build_cell(CellMatch *match) {
    Graph *g = match->loop->outer;
    Node *const *initial = match->loop->loop->in + LOOP_FIRST_CARRIED;
    const CellGate *last = &match->gates[match->n_gates - 1];
    Recurrence *recurrence = &match->recurrence;
    recurrence->functions[0][0] = match->gates[0].function;
    recurrence->functions[0][1] = last->function;
    Node *weights[MAX_GATES];
    for (int i = 0; i < match->n_gates; i++)
        weights[i] = match->gates[i].recurrent;
    Node *in[RECURRENCE_INPUTS] = {
        [RECURRENCE_GATES] = build_unsqueeze(g, build_gate_inputs(match), 1U << 2),
        [RECURRENCE_WEIGHTS] = build_unsqueeze(g, build_concat(g, weights, match->n_gates, 0), 1),
        [RECURRENCE_H] = build_unsqueeze(g, initial[match->h->attrs.index], 1),
        [RECURRENCE_C] = recurrence->cell == CELL_LSTM ? build_unsqueeze(g, initial[match->c_index], 1) : NULL,
        [RECURRENCE_HIDDEN_BIAS] = last->hidden_bias ? build_unsqueeze(g, last->hidden_bias, 1) : NULL,
    };
    return build_recurrence(g, in, recurrence);
}

enum { RESULT_STEPS, RESULT_H, RESULT_C, NO_RESULT };

// Which of the recurrence's results one of the loop's is.
static int result_role(const CellMatch *match, int index) {
    const LoopBody *loop = match->loop;
    const Node *output = loop->body->outputs.items[1 + index];
    const Node *next = loop->body->outputs.items[1 + match->h->attrs.index];
    if (index >= loop->loop->attrs.loop.carried)
        return (output->op == OP_RESHAPE ? output->in[0] : output) == next ? RESULT_STEPS : NO_RESULT;
    if (index == match->h->attrs.index || (output == next && dim_lower_bound(loop->count) > 0))
        return RESULT_H;
    return match->recurrence.cell == CELL_LSTM && index == match->c_index ? RESULT_C : NO_RESULT;
}

static bool take_results(CellMatch *match, Node **results) {
    const LoopBody *loop = match->loop;
    const Node *node = loop->loop;
    for (int i = 0; i < node->n_results; i++)
        if (node->results[i]->n_uses && !results[i] && result_role(match, i) == NO_RESULT)
            return false;
    const Node *recurrence = build_cell(match);
    for (int i = 0; i < node->n_results; i++) {
        int role = result_role(match, i);
        if (results[i] || role == NO_RESULT)
            continue;
        Shape shape = node->results[i]->shape;
        shape.dims[0] = role == RESULT_STEPS ? loop->count : shape.dims[0];
        results[i] = build_reshape(loop->outer, recurrence->results[role], &shape);
    }
    return true;
}

static bool sizes_are_known(const LoopBody *loop) {
    for (int i = 0; i < loop->loop->n_results; i++)
        for (int axis = i >= loop->loop->attrs.loop.carried; axis < loop->loop->results[i]->shape.rank; axis++)
            if (!loop_knows(loop, loop->loop->results[i]->shape.dims[axis], false))
                return false;
    return true;
}

bool raise_recurrence(const LoopBody *loop, Node **results) {
    if (!sizes_are_known(loop))
        return false;
    for (int i = 0; i < loop->loop->attrs.loop.carried; i++) {
        const Node *h = loop->body->inputs.items[i], *next = loop->body->outputs.items[1 + i];
        if (h->shape.rank != 2 || !dtype_is_float(h->dtype) || !dim_is_constant(last_size(h)) ||
            !shape_same(&h->shape, &next->shape))
            continue;
        CellMatch match = {.loop = loop, .h = h, .hidden = last_size(h), .recurrence.directions = 1};
        if (match_lstm(&match, next) || match_gru(&match, next) || match_rnn(&match, next))
            return take_results(&match, results);
    }
    return false;
}
