// One unit of one sequence of an RNN, GRU or LSTM: what every recurrent kernel does around its products.
//
// Time goes in turns. In each, the recurrent weights multiply what all units published in the turn before. A step is
// one turn, or two for a GRU whose reset gate comes before its product.
#pragma once

enum { RNN, GRU, LSTM };
enum { GATE_SIGMOID, GATE_TANH };

constexpr int GATES = CELL == LSTM ? 4 : CELL == GRU ? 3 : 1;

struct alignas(GATES == 4 ? 16 : sizeof(Value)) Gates {
    Value at[GATES];
};

struct alignas(2 * sizeof(Value)) Cell {
    Value h, c; // between a GRU's two turns, c holds its update gate
};

struct CellConstants {
    Value peepholes[3], hidden_bias;
};

// The shortest forms that are as exact as the result's type.
DEVICE float activate_as(int kind, float alpha, float beta, float x) {
    constexpr float LOG2_E = 1.44269504f;
    if (kind == GATE_SIGMOID)
        return approximate_reciprocal(1 + approximate_exp2(-LOG2_E * x));
    if (kind == GATE_TANH && HAS_NARROW_RESULTS)
        return 1 - 2 * approximate_reciprocal(1 + approximate_exp2(2 * LOG2_E * x));
    return gate_activate(kind, alpha, beta, x);
}

#if IS_DOUBLE
DEVICE double activate_as(int kind, float alpha, float beta, double x) {
    return gate_activate_f64(kind, alpha, beta, x);
}
#endif

// WHICH is 0, 1 or 2 for ONNX's f, g and h.
template <int WHICH> DEVICE Value activate(int direction, Value x) {
    constexpr GateFunction FUNCTIONS[2][3] = GATE_FUNCTIONS;
    constexpr GateFunction FIRST = FUNCTIONS[0][WHICH], SECOND = FUNCTIONS[1][WHICH];
    constexpr bool ALIKE = FIRST.kind == SECOND.kind && FIRST.alpha == SECOND.alpha && FIRST.beta == SECOND.beta;
    if (CLIP > 0 && WHICH < 2)
        x = x < -CLIP ? -CLIP : x > CLIP ? CLIP : x;
    if (ALIKE || direction == 0)
        return activate_as(FIRST.kind, FIRST.alpha, FIRST.beta, x);
    return activate_as(SECOND.kind, SECOND.alpha, SECOND.beta, x);
}

// Takes a turn, and returns what the unit publishes.
DEVICE Value advance(Cell &cell, int direction, bool ends_step, const Gates &inputs, const Gates &products,
                     const CellConstants &constants) {
    Value sums[4];
    UNROLLED_FOR (int gate = 0; gate < GATES; gate++)
        sums[gate] = inputs.at[gate] + products.at[gate];
    if constexpr (CELL == RNN) {
        cell.h = activate<0>(direction, sums[0]);
    } else if constexpr (CELL == LSTM) {
        if (HAS_PEEPHOLES)
            sums[0] += constants.peepholes[0] * cell.c, sums[2] += constants.peepholes[2] * cell.c;
        const Value input = activate<0>(direction, sums[0]);
        const Value forget = INPUT_FORGET ? 1 - input : activate<0>(direction, sums[2]);
        cell.c = forget * cell.c + input * activate<1>(direction, sums[3]);
        if (HAS_PEEPHOLES)
            sums[1] += constants.peepholes[1] * cell.c;
        cell.h = activate<0>(direction, sums[1]) * activate<2>(direction, cell.c);
    } else {
        if (TURNS == 1 || !ends_step) {
            const Value reset = activate<0>(direction, sums[1]);
            cell.c = activate<0>(direction, sums[0]);
            if (!ends_step)
                return reset * cell.h;
            sums[2] = inputs.at[GATES - 1] + reset * (products.at[GATES - 1] + constants.hidden_bias);
        }
        cell.h = (1 - cell.c) * activate<1>(direction, sums[2]) + cell.c * cell.h;
    }
    return cell.h;
}

DEVICE CellConstants read_constants(const Args &args, int direction, Index unit) {
    CellConstants constants = {};
    UNROLLED_FOR (int i = 0; i < 3; i++)
        read_peephole(args, (direction * 3 + i) * HIDDEN + unit, constants.peepholes[i]);
    read_hidden_bias(args, direction * HIDDEN + unit, constants.hidden_bias);
    return constants;
}

// One direction through one sequence.
struct SequenceWalk {
    int direction;
    Index sequence, length;

    DEVICE Index row_at_time(const Args &args, Index time) const {
        return (time * SEQUENCES + sequence) * DIRECTIONS + direction;
    }

    // Where a step within the length lies in [STEPS, SEQUENCES, DIRECTIONS]. As a line, loops can just add to it.
    DEVICE Index row(const Args &args, Index step) const {
        const bool is_reversed = REVERSED >> direction & 1;
        return row_at_time(args, is_reversed ? length - 1 : 0) +
               step * (is_reversed ? -SEQUENCES : SEQUENCES) * DIRECTIONS;
    }

    DEVICE Index state_at(const Args &args, Index unit) const {
        return (direction * SEQUENCES + sequence) * HIDDEN + unit;
    }

    DEVICE void write_last(const Args &args, Index unit, const Cell &cell) const {
        write_last_h(args, state_at(args, unit), cell.h);
        write_last_c(args, state_at(args, unit), cell.c);
    }

    DEVICE Cell initial_cell(const Args &args, Index unit) const {
        Cell cell = {};
        read_initial_h(args, state_at(args, unit), cell.h);
        read_initial_c(args, state_at(args, unit), cell.c);
#ifdef NARROWED_NODE // h is multiplied as float16
        const NarrowedValues<NARROWED_NODE, false, 1> narrowed = {{{cell.h, true}}};
        narrowed.check<1>(args, &narrowed);
#endif
        return cell;
    }

    // Stores what a step gave. Past the sequence's end the cell may hold anything.
    template <bool WITH_LAST = true>
    DEVICE void write_step(const Args &args, Index step, Index unit, const Cell &cell) const {
        const bool has_ended = HAS_LENGTHS && step >= length;
        write_y(args, (has_ended ? row_at_time(args, step) : row(args, step)) * HIDDEN + unit, has_ended ? 0 : cell.h);
        if (WITH_LAST && step == length - 1)
            write_last(args, unit, cell);
    }
};

DEVICE SequenceWalk walk_of(const Args &args, int direction, Index sequence) {
    Index length = STEPS;
    if (HAS_LENGTHS) {
        int given = 0;
        read_length(args, sequence, given);
        length = max((Index)0, min((Index)given, length));
    }
    return {direction, sequence, length};
}

// What lasts between turns where the cells are not kept in registers.
struct Memory {
    Cell *cells;        // as the last h
    Operand *published; // [2][DIRECTIONS][sequences, rounded up to CHUNK][PITCH], by the parity of the turn that reads
    u32 *arrivals;
    u32 counters;

    DEVICE Operand *read_in_turn(const Args &args, i64 turn, int direction, i64 sequence) const {
        const i64 rows = divide_up<i64>(SEQUENCES, CHUNK) * CHUNK;
        return published + ((turn % 2 * DIRECTIONS + direction) * rows + sequence) * PITCH;
    }
};

#if KEEPS_CELLS_IN_MEMORY
KERNEL(START_THREADS) start_cells(GRID_CONSTANT Args args, const Memory memory) {
    const i64 at = (i64)blockIdx.x * START_THREADS + threadIdx.x, sequence = at / PITCH, unit = at % PITCH;
    const int direction = blockIdx.y;
    pdl_wait();
    pdl_trigger();
    if (blockIdx.x == 0 && direction == 0) {
        for (u32 i = threadIdx.x; i < memory.counters; i += START_THREADS)
            memory.arrivals[i] = 0;
    }
    if (sequence >= divide_up<i64>(SEQUENCES, CHUNK) * CHUNK)
        return;
    Cell cell = {};
    if (sequence < SEQUENCES && unit < HIDDEN) {
        const SequenceWalk walk = walk_of(args, direction, sequence);
        memory.cells[walk.state_at(args, unit)] = cell = walk.initial_cell(args, unit);
        if (walk.length == 0)
            walk.write_last(args, unit, cell);
    }
    for (int turn = 0; turn < 2; turn++)
        memory.read_in_turn(args, turn, direction, sequence)[unit] = narrow<Operand>(cell.h);
}
#endif
