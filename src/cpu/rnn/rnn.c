// The shared parts of recurrent layers, and their generic tactic: one sequence at a time, in double precision.
#include "cpu/rnn/rnn.h"

#include "base/scalar.h"

static const double MULTIPLICATION_NS = 5;

// What a thread holds for its sequence, each as long as the hidden size.
enum { VECTOR_H, VECTOR_C, VECTOR_SCALED_H, VECTOR_NEXT_H, VECTORS };

RnnSizes rnn_sizes_of(const Group *group, const KernelArgs *call) {
    const Node *node = group->anchor;
    const Recurrence *attrs = node->attrs.recurrence;
    const Dim *sizes = node->in[RECURRENCE_GATES]->shape.dims;
    return (RnnSizes){group,
                      call,
                      attrs,
                      evaluate(call, sizes[0]),
                      evaluate(call, sizes[1]),
                      attrs->directions,
                      evaluate(call, hidden_size(node)),
                      cell_gates(attrs->cell)};
}

double recurrence_work(const Node *node) {
    return typical_elements(&node->in[RECURRENCE_GATES]->shape) * (double)dim_typical(hidden_size(node));
}

int64_t rnn_length(const RnnSizes *layer, int64_t sequence) {
    const int32_t *lengths = operand_data(layer->group, layer->call, RECURRENCE_LENGTHS);
    return lengths ? max_i64(0, min_i64(lengths[sequence], layer->steps)) : layer->steps;
}

// ---- The generic tactic ----

typedef struct {
    const RnnSizes *layer;
    int64_t direction, row;
    double *vectors[VECTORS];
} RnnSequence;

// 0 for an absent input.
static double input(const RnnSizes *layer, RecurrenceInput which, int64_t index) {
    const void *data = operand_data(layer->group, layer->call, which);
    return data ? scalar_load(layer->group->anchor->in[which]->dtype, data, index).f : 0;
}

static void output(const RnnSizes *layer, RecurrenceResult which, int64_t index, double value) {
    check_narrowing(&routines_portable, layer->call, layer->group->anchor->results[which], &(float){(float)value}, 1);
    scalar_store(output_type(layer->group, which), output_data(layer->group, layer->call, which), index,
                 (Scalar){.f = value});
}

static double from_input(const RnnSequence *sequence, int gate, int64_t unit) {
    const RnnSizes *layer = sequence->layer;
    return input(layer, RECURRENCE_GATES, (sequence->row * layer->gates + gate) * layer->hidden + unit);
}

static double from_state(const RnnSequence *sequence, int gate, int64_t unit, int vector) {
    const RnnSizes *layer = sequence->layer;
    const int64_t first = ((sequence->direction * layer->gates + gate) * layer->hidden + unit) * layer->hidden;
    double sum = 0;
    for (int64_t i = 0; i < layer->hidden; i++)
        sum += input(layer, RECURRENCE_WEIGHTS, first + i) * sequence->vectors[vector][i];
    return sum;
}

static double activate(const RnnSequence *sequence, int function, double x) {
    const GateFunction *f = &sequence->layer->attrs->functions[sequence->direction][function];
    return gate_activate_f64(f->kind, f->alpha, f->beta, x);
}

static double activate_clipped(const RnnSequence *sequence, int function, double x) {
    const double clip = sequence->layer->attrs->clip;
    return activate(sequence, function, clip > 0 ? map_min_f64(map_max_f64(x, -clip), clip) : x);
}

static double gate_value(const RnnSequence *sequence, int function, int gate, int64_t unit, double extra) {
    return activate_clipped(sequence, function,
                            from_input(sequence, gate, unit) + from_state(sequence, gate, unit, VECTOR_H) + extra);
}

static double lstm_gate(const RnnSequence *sequence, int gate, int64_t unit) {
    const RnnSizes *layer = sequence->layer;
    double peephole =
        input(layer, RECURRENCE_PEEPHOLES, (sequence->direction * LSTM_CELL + gate) * layer->hidden + unit);
    return gate_value(sequence, 0, gate, unit, peephole != 0 ? peephole * sequence->vectors[VECTOR_C][unit] : 0);
}

static double lstm_unit(const RnnSequence *sequence, int64_t unit) {
    double *c = &sequence->vectors[VECTOR_C][unit];
    double admit = lstm_gate(sequence, LSTM_INPUT, unit);
    double keep = sequence->layer->attrs->input_forget ? 1 - admit : lstm_gate(sequence, LSTM_FORGET, unit);
    *c = keep * *c + admit * gate_value(sequence, 1, LSTM_CELL, unit, 0);
    return lstm_gate(sequence, LSTM_OUTPUT, unit) * activate(sequence, 2, *c);
}

static double gru_unit(const RnnSequence *sequence, int64_t unit) {
    const RnnSizes *layer = sequence->layer;
    double recalled = input(layer, RECURRENCE_HIDDEN_BIAS, sequence->direction * layer->hidden + unit);
    if (layer->attrs->linear_before_reset)
        recalled =
            gate_value(sequence, 0, GRU_RESET, unit, 0) * (recalled + from_state(sequence, GRU_HIDDEN, unit, VECTOR_H));
    else
        recalled += from_state(sequence, GRU_HIDDEN, unit, VECTOR_SCALED_H);
    double candidate = activate_clipped(sequence, 1, from_input(sequence, GRU_HIDDEN, unit) + recalled);
    double keep = gate_value(sequence, 0, GRU_UPDATE, unit, 0);
    return (1 - keep) * candidate + keep * sequence->vectors[VECTOR_H][unit];
}

static void advance(const RnnSequence *sequence) {
    const RnnSizes *layer = sequence->layer;
    const Cell cell = layer->attrs->cell;
    double *const *vectors = sequence->vectors;
    for (int64_t unit = 0; cell == CELL_GRU && !layer->attrs->linear_before_reset && unit < layer->hidden; unit++)
        vectors[VECTOR_SCALED_H][unit] = gate_value(sequence, 0, GRU_RESET, unit, 0) * vectors[VECTOR_H][unit];
    for (int64_t unit = 0; unit < layer->hidden; unit++)
        vectors[VECTOR_NEXT_H][unit] = cell == CELL_LSTM  ? lstm_unit(sequence, unit)
                                       : cell == CELL_GRU ? gru_unit(sequence, unit)
                                                          : gate_value(sequence, 0, 0, unit, 0);
    memcpy(vectors[VECTOR_H], vectors[VECTOR_NEXT_H], (size_t)layer->hidden * sizeof(double));
}

// `index` is direction * batch + sequence, as in the states.
static void run_sequence(void *argument, int64_t index, int worker) {
    const RnnSizes *layer = argument;
    const int64_t hidden = layer->hidden;
    double *memory = (double *)workspace_share(layer->call, VECTORS * hidden * (int64_t)sizeof(double), worker);
    RnnSequence sequence = {layer, index / layer->batch};
    for (int i = 0; i < VECTORS; i++)
        sequence.vectors[i] = memory + i * hidden;
    double *h = sequence.vectors[VECTOR_H];
    double *c = sequence.vectors[VECTOR_C];
    for (int64_t unit = 0; unit < hidden; unit++) {
        h[unit] = input(layer, RECURRENCE_H, index * hidden + unit);
        c[unit] = input(layer, RECURRENCE_C, index * hidden + unit);
    }
    const int64_t length = rnn_length(layer, index % layer->batch);
    for (int64_t step = 0; step < layer->steps && !is_cancelled(layer->call); step++) {
        sequence.row = rnn_row(layer, sequence.direction, index % layer->batch, step, length);
        if (step < length)
            advance(&sequence);
        for (int64_t unit = 0; unit < hidden; unit++)
            output(layer, RESULT_Y, sequence.row * hidden + unit, step < length ? h[unit] : 0);
    }
    for (int64_t unit = 0; unit < hidden; unit++) {
        output(layer, RESULT_H, index * hidden + unit, h[unit]);
        if (layer->attrs->cell == CELL_LSTM)
            output(layer, RESULT_C, index * hidden + unit, c[unit]);
    }
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    (void)device;
    if (group->kind == GROUP_RECURRENCE)
        propose_time(proposals, recurrence_work(group->anchor) * MULTIPLICATION_NS);
}

static void load(Kernel *kernel, Bytes built) {
    (void)built;
    Dim size = dim_times(hidden_size(kernel->group->anchor), VECTORS * sizeof(double));
    kernel->workspace = workspace_of_shares(dim_of(kernel->device->threads), size);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    RnnSizes layer = rnn_sizes_of(kernel->group, call);
    parallel_for(kernel->device->threads, layer.directions * layer.batch, run_sequence, &layer);
}

const Tactic cpu_rnn_scalar = {
    .name = "rnn.scalar", .generic = true, .propose = propose, .load = load, .enqueue = enqueue};
