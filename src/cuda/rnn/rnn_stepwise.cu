// One turn of any recurrence: a warp works out one unit for CHUNK sequences.
#include "prelude.cuh"

#include "rnn/cell.cuh"

KERNEL(THREADS) take_turn(GRID_CONSTANT Args args, const Memory memory, i64 turn) {
    const i64 warp = (i64)blockIdx.x * (THREADS / 32) + threadIdx.x / 32, first = warp / HIDDEN * CHUNK;
    const Index unit = warp % HIDDEN, step = turn / TURNS;
    const int direction = blockIdx.y, lane = threadIdx.x % 32;
    pdl_wait();
    pdl_trigger();
    if (first >= SEQUENCES)
        return;

    const Operand *published = memory.read_in_turn(args, turn, direction, first);
    Gates sums[CHUNK] = {}, products = {};
#pragma unroll 4
    for (Index from = lane; from < HIDDEN; from += 32) {
        UNROLLED_FOR (int gate = 0; gate < GATES; gate++) {
            Value weight;
            read_weight(args, ((direction * GATES + gate) * HIDDEN + unit) * HIDDEN + from, weight);
            UNROLLED_FOR (int i = 0; i < CHUNK; i++)
                sums[i].at[gate] += weight * published[i * (i64)PITCH + from];
        }
    }
    UNROLLED_FOR (int i = 0; i < CHUNK; i++) {
        UNROLLED_FOR (int gate = 0; gate < GATES; gate++) {
            Value sum = sums[i].at[gate];
            UNROLLED_FOR (int mask = 16; mask > 0; mask /= 2)
                sum += __shfl_xor_sync(~0u, sum, mask);
            if (lane == i)
                products.at[gate] = sum;
        }
    }
    if (lane >= CHUNK || first + lane >= SEQUENCES)
        return;

    const SequenceWalk walk = walk_of(args, direction, first + lane);
    const bool ends_step = turn % TURNS == TURNS - 1;
    Gates inputs = {};
    UNROLLED_FOR (int gate = 0; gate < GATES; gate++) {
        if (step < walk.length)
            read_gate(args, (walk.row(args, step) * GATES + gate) * HIDDEN + unit, inputs.at[gate]);
    }
    Cell cell = memory.cells[walk.state_at(args, unit)];
    memory.read_in_turn(args, turn + 1, direction, walk.sequence)[unit] =
        advance(cell, direction, ends_step, inputs, products, read_constants(args, direction, unit));
    memory.cells[walk.state_at(args, unit)] = cell;
    if (ends_step)
        walk.write_step(args, step, unit, cell);
}
