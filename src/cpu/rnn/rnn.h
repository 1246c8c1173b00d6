// What the recurrence tactics share.
#pragma once

#include "cpu/fault.h"
#include "cpu/tactics.h"

typedef enum { RESULT_Y, RESULT_H, RESULT_C } RecurrenceResult;
// The gates, in their order in memory.
enum { LSTM_INPUT, LSTM_OUTPUT, LSTM_FORGET, LSTM_CELL };
enum { GRU_UPDATE, GRU_RESET, GRU_HIDDEN };

// One call's sizes.
typedef struct {
    const Group *group;
    const KernelArgs *call;
    const Recurrence *attrs;
    int64_t steps, batch, directions, hidden, gates;
} RnnSizes;

static inline int cell_gates(Cell cell) {
    return cell == CELL_LSTM ? LSTM_CELL + 1 : cell == CELL_GRU ? GRU_HIDDEN + 1 : 1;
}
static inline Dim hidden_size(const Node *node) { return node->in[RECURRENCE_WEIGHTS]->shape.dims[2]; }

RnnSizes rnn_sizes_of(const Group *group, const KernelArgs *call);
// The multiplications for the typical shape.
double recurrence_work(const Node *node);
int64_t rnn_length(const RnnSizes *layer, int64_t sequence);

// The place, in rows of the gates and of y, of a sequence's step. Past its length, steps run forward.
static inline int64_t rnn_row(const RnnSizes *layer, int64_t direction, int64_t sequence, int64_t step,
                              int64_t length) {
    int64_t time = layer->attrs->reverse[direction] && step < length ? length - 1 - step : step;
    return (time * layer->batch + sequence) * layer->directions + direction;
}
