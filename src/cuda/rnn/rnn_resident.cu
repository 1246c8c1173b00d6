// A whole recurrent layer in one launch, with its recurrent weights in registers.
//
// A team of TEAM blocks holds one direction's weights, UNITS units in each. In a turn, a block multiplies them by
// what a CHUNK of sequences published, in SLICES slices of DEPTH units; adds the slices up through shared memory;
// advances its cells; and publishes to its team. A team that is one block or one cluster has one chunk, and does all
// that on chip. A larger team goes through global memory, and takes its chunks one after another.
//
// Shared memory is `Shared`: two buffers of published states, which take turns | the slices' sums | barriers
//
// Barrier           Count                      Arrives                              Waits
// __syncthreads     THREADS                    after multiplying, after publishing  the same
// barriers[buffer]  1, and the buffer's bytes  thread 0, and the cluster's stores   the block, for its next turn
// arrivals[team]    TEAM more for each turn    thread 0 of each block, in memory    thread 0, before the block fetches
//
// The second is for a team that is a cluster, and the third for one across the GPU.
#include "prelude.cuh"

#include "ptx/counters.cuh"
#include "ptx/mma.cuh"
#if IS_CLUSTER
#include "ptx/hopper.cuh"
#endif
#include "rnn/cell.cuh"

typedef Vector<u32, 4> WeightVector;

// A thread's share of a chunk is ROUNDS groups of PACK neighbouring units, which publish one word.
constexpr int PACK = 4 / sizeof(Operand), GROUPS = UNITS / PACK, ROUNDS = (CHUNK * GROUPS + THREADS - 1) / THREADS;

struct Shared {
    alignas(16) Operand published[2][CHUNK][PITCH];
    alignas(16) float sums[SLICES][CHUNK][SUM_PITCH]; // by unit, then gate
    u64 barriers[2];
};

// ---- Products. The host has packed the weights in the order that they are used here. ----

struct HeldWeights {
    WeightVector at[WEIGHT_VECTORS];

    DEVICE void load(const Args &args, int direction, u32 member) {
        const WeightVector *packed = (const WeightVector *)args.ports[WEIGHTS_PORT];
        UNROLLED_FOR (int i = 0; i < WEIGHT_VECTORS; i++) {
            at[i] = packed[((i64)(direction * TEAM + member) * WEIGHT_VECTORS + i) * THREADS + threadIdx.x];
        }
    }
};

#if ROW_TILES
// A warp has ROW_TILES tiles of 16 gate rows in one slice. The order within 32 of the depth is free, so a lane takes
// 8 neighbours, and loads its operand of two products at once.
DEVICE void multiply(const HeldWeights &weights, const Operand (&published)[CHUNK][PITCH], Shared &shared) {
    constexpr int CHAINS = (4 + ROW_TILES - 1) / ROW_TILES; // independent sums hide the tensor cores' latency
    const u32 warp = threadIdx.x / 32, slice = warp % SLICES, row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
#pragma unroll 2
    for (int first = 0; first < CHUNK; first += 8) {
        float sums[CHAINS][ROW_TILES][4] = {};
        UNROLLED_FOR (int run = 0; run < DEPTH / 32; run++) {
            const WeightVector operand =
                *(const WeightVector *)&published[first + row][slice * DEPTH + run * 32 + quarter * 8];
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                UNROLLED_FOR (int tile = 0; tile < ROW_TILES; tile++) {
                    mma<Operand>(sums[(2 * run + half) % CHAINS][tile],
                                 weights.at[(run * 2 + half) * ROW_TILES + tile].at, operand.at[2 * half],
                                 operand.at[2 * half + 1]);
                }
            }
        }
        UNROLLED_FOR (int tile = 0; tile < ROW_TILES; tile++) {
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                const u32 gate_row = (warp / SLICES * ROW_TILES + tile) * 16 + i / 2 * 8 + row;
                UNROLLED_FOR (int chain = 1; chain < CHAINS; chain++)
                    sums[0][tile][i] += sums[chain][tile][i];
                shared.sums[slice][first + 2 * quarter + i % 2][gate_row] = sums[0][tile][i];
            }
        }
    }
}
#else
// A thread has every gate of one unit in one slice. Slices interleave in runs of 4, which avoids bank conflicts.
DEVICE void multiply(const HeldWeights &weights, const Operand (&published)[CHUNK][PITCH], Shared &shared) {
    const u32 slice = threadIdx.x / UNITS, unit = threadIdx.x % UNITS;
    if (THREADS > SLICES * UNITS && slice >= SLICES)
        return;
#pragma unroll 2
    for (int sequence = 0; sequence < CHUNK; sequence++) {
        Gates sums = {};
        UNROLLED_FOR (int run = 0; run < DEPTH / 4; run++) {
            const auto operand = *(const Vector<float, 4> *)&published[sequence][(run * SLICES + slice) * 4];
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                UNROLLED_FOR (int gate = 0; gate < GATES; gate++) {
                    sums.at[gate] += __uint_as_float(weights.at[run * GATES + gate].at[i]) * operand.at[i];
                }
            }
        }
        *(Gates *)&shared.sums[slice][sequence][unit * GATES] = sums;
    }
}
#endif

// ---- Cells ----

// As they were loaded. Unpacking them would wait for the load.
typedef Packed<GateInput, PACK> GateInputs;
struct StepInputs {
    GateInputs gates[GATES];
};

// One group of units of one sequence.
struct UnitShare {
    u32 row, local_unit, unit; // the sequence within the chunk; the first unit within the block, and within the layer
    bool in_block, exists;
    SequenceWalk walk;
    CellConstants constants[PACK];
    Cell cells[PACK];

    DEVICE void assign(const Args &args, int round, int direction, u32 member) {
        const u32 number = round * THREADS + threadIdx.x;
        row = number / GROUPS;
        local_unit = number % GROUPS * PACK;
        unit = member * UNITS + local_unit;
        in_block = ROUNDS * THREADS == CHUNK * GROUPS || row < CHUNK;
        UNROLLED_FOR (int i = 0; i < PACK; i++)
            constants[i] = read_constants(args, direction, min(unit + i, (u32)HIDDEN - 1));
    }

    DEVICE void enter_chunk(const Args &args, int direction, Index first_sequence) {
        exists = in_block && first_sequence + (Index)row < SEQUENCES && (TEAM * UNITS == HIDDEN || unit < HIDDEN);
        walk = walk_of(args, direction, exists ? first_sequence + row : 0);
    }

    DEVICE StepInputs load_inputs(const Args &args, Index step) const {
        StepInputs inputs = {};
        if (exists && step < walk.length) {
            const GateInput *from = (const GateInput *)args.ports[GATES_PORT] + walk.row(args, step) * GATES * HIDDEN;
            UNROLLED_FOR (int gate = 0; gate < GATES; gate++) {
                inputs.gates[gate] = *(const GateInputs *)(from + unit + gate * HIDDEN);
            }
        }
        return inputs;
    }

    // Returns the word to publish. Padding publishes zeros, since 0 times NaN would reach the other units.
    DEVICE u32 take_turn(const Shared &shared, const StepInputs &inputs, bool ends_step) {
        Value values[PACK];
        UNROLLED_FOR (int i = 0; i < PACK; i++) {
            const auto slice_of = [&](int slice) {
                return *(const Gates *)&shared.sums[slice][row][(local_unit + i) * GATES];
            };
            Gates products = slice_of(0), given;
#pragma unroll 8
            for (int slice = 1; slice < SLICES; slice++) {
                const Gates more = slice_of(slice);
                UNROLLED_FOR (int gate = 0; gate < GATES; gate++)
                    products.at[gate] += more.at[gate];
            }
            UNROLLED_FOR (int gate = 0; gate < GATES; gate++)
                given.at[gate] = inputs.gates[gate][i];
            values[i] = advance(cells[i], walk.direction, ends_step, given, products, constants[i]);
        }
#if ROW_TILES
        return exists ? narrow_pair<Operand>(values[0], values[1]) : 0;
#else
        return exists ? __float_as_uint(values[0]) : 0;
#endif
    }

    template <bool WITH_LAST = true> DEVICE void write_step(const Args &args, Index step) const {
        UNROLLED_FOR (int i = 0; i < PACK; i++) {
            if (exists)
                walk.write_step<WITH_LAST>(args, step, unit + i, cells[i]);
        }
    }
};

#if !KEEPS_CELLS_IN_MEMORY
// ---- A team on chip ----

// Whole warps call it.
DEVICE void publish_on_chip(Shared &shared, int buffer, const UnitShare &share, u32 word) {
#if IS_CLUSTER
    // Four lanes hold 16 bytes, and each sends them to a quarter of the team.
    const u32 quarter = threadIdx.x % 4;
    u32 words[4];
    UNROLLED_FOR (int i = 0; i < 4; i++)
        words[i] = __shfl_sync(~0u, word, i, 4);
    if (!share.in_block)
        return;
    const u32 to = shared_address(&shared.published[buffer][share.row][share.unit - quarter * PACK]);
    UNROLLED_FOR (u32 first = 0; first < TEAM; first += 4) {
        const u32 peer = first + quarter;
        if (peer < TEAM)
            send_to_block(in_block(to, peer), in_block(shared_address(&shared.barriers[buffer]), peer), words[0],
                          words[1], words[2], words[3]);
    }
#else
    if (share.in_block)
        *(u32 *)&shared.published[buffer][share.row][share.unit] = word;
#endif
}

KERNEL(THREADS, 1) run_layer(GRID_CONSTANT Args args) {
    Shared &shared = *(Shared *)dynamic_shared();
    const int direction = blockIdx.y;
    const u32 member = blockIdx.x % TEAM;
    const Index first_sequence = (Index)(blockIdx.x / TEAM) * CHUNK;
    HeldWeights weights;
    weights.load(args, direction, member);
    for (u32 i = threadIdx.x; i < sizeof shared.published / sizeof(WeightVector); i += THREADS)
        ((WeightVector *)shared.published)[i] = {};
#if IS_CLUSTER
    if (threadIdx.x < 2)
        barrier_init(shared_address(&shared.barriers[threadIdx.x]), 1);
    cluster_arrive();
    cluster_wait();
#endif
    __syncthreads();
    pdl_wait();
    pdl_trigger();

    UnitShare shares[ROUNDS];
    StepInputs inputs[ROUNDS], next[ROUNDS];
    UNROLLED_FOR (int round = 0; round < ROUNDS; round++) {
        UnitShare &share = shares[round];
        share.assign(args, round, direction, member);
        share.enter_chunk(args, direction, first_sequence);
        inputs[round] = share.load_inputs(args, 0);
        next[round] = share.load_inputs(args, 1);
        UNROLLED_FOR (int i = 0; i < PACK; i++) {
            share.cells[i] = share.exists ? share.walk.initial_cell(args, share.unit + i) : Cell{};
            if (HAS_LENGTHS && share.exists && share.walk.length == 0)
                share.walk.write_last(args, share.unit + i, share.cells[i]);
        }
    }
    if (HAS_INITIAL_H) {
        for (u32 i = threadIdx.x; i < CHUNK * HIDDEN && first_sequence + (Index)(i / HIDDEN) < SEQUENCES;
             i += THREADS) {
            const SequenceWalk walk = {direction, first_sequence + (Index)(i / HIDDEN)};
            shared.published[0][i / HIDDEN][i % HIDDEN] = narrow<Operand>(walk.initial_cell(args, i % HIDDEN).h);
        }
        __syncthreads();
    }

    // No block can overwrite a buffer that another still reads: it needs that block's next results first.
    u32 turn = 0;
    for (Index step = 0; step < STEPS; step++) {
        const bool is_last = step + 1 == STEPS;

        UNROLLED_FOR (int part = 1; part <= TURNS; part++, turn++) {
            const bool publishes = !is_last || part < TURNS;
            const int next_buffer = (turn + 1) % 2;
#if IS_CLUSTER
            const u32 barrier = shared_address(&shared.barriers[next_buffer]);
            if (threadIdx.x == 0 && publishes)
                barrier_arrive_expecting(barrier, CHUNK * TEAM * UNITS * sizeof(Operand));
#endif
            multiply(weights, shared.published[turn % 2], shared);
            __syncthreads();
            UNROLLED_FOR (int round = 0; round < ROUNDS; round++) {
                UnitShare &share = shares[round];
                const u32 word = share.in_block ? share.take_turn(shared, inputs[round], part == TURNS) : 0;
                if (publishes)
                    publish_on_chip(shared, next_buffer, share, word);
            }
            __syncthreads();
            if (part == TURNS && shares[0].in_block) { // while what was published is on its way
                UNROLLED_FOR (int round = 0; round < ROUNDS; round++) {
                    shares[round].write_step<HAS_LENGTHS>(args, step);
                    inputs[round] = next[round];
                    next[round] = shares[round].load_inputs(args, step + 2);
                }
            }
#if IS_CLUSTER
            if (publishes)
                barrier_wait(barrier, turn / 2 % 2);
#endif
        }
    }
    // Where all sequences end together, this stays out of the loop.
    UNROLLED_FOR (int i = 0; i < ROUNDS * PACK; i++) {
        const UnitShare &share = shares[i / PACK];
        if (!HAS_LENGTHS && share.exists)
            share.walk.write_last(args, share.unit + i % PACK, share.cells[i % PACK]);
    }
}

#else
// ---- A team across the GPU ----

DEVICE void fetch_chunk(Operand (&to)[CHUNK][PITCH], const Operand *from) {
    for (u32 i = threadIdx.x; i < sizeof to / sizeof(WeightVector); i += THREADS)
        copy_async(shared_address((WeightVector *)to + i), (const WeightVector *)from + i);
    commit_copies();
}

// With more than one turn, the launch has to be cooperative.
KERNEL(THREADS, 1)
run_layer(GRID_CONSTANT Args args, const Memory memory, int first_direction, i64 first_turn, i64 end_turn) {
    Shared &shared = *(Shared *)dynamic_shared();
    const int direction = first_direction + blockIdx.y;
    const u32 member = blockIdx.x % TEAM, team = blockIdx.x / TEAM, teams = gridDim.x / TEAM;
    u32 *arrivals = memory.arrivals + (direction * teams + team) * COUNTER_PITCH;
    HeldWeights weights;
    weights.load(args, direction, member);
    pdl_wait();
    if (end_turn == first_turn + 1)
        pdl_trigger();

    UnitShare shares[ROUNDS];
    UNROLLED_FOR (int round = 0; round < ROUNDS; round++)
        shares[round].assign(args, round, direction, member);
    int buffer = 0;
    for (i64 turn = first_turn; turn < end_turn; turn++) {
        const Index step = turn / TURNS;
        const bool ends_step = turn % TURNS == TURNS - 1;
        for (Index first = team * CHUNK; first < SEQUENCES; first += teams * CHUNK, buffer ^= 1) {
            StepInputs inputs[ROUNDS];
            UNROLLED_FOR (int round = 0; round < ROUNDS; round++) {
                UnitShare &share = shares[round];
                share.enter_chunk(args, direction, first);
                inputs[round] = share.load_inputs(args, step);
                UNROLLED_FOR (int i = 0; i < PACK; i++) {
                    share.cells[i] = share.exists ? memory.cells[share.walk.state_at(args, share.unit + i)] : Cell{};
                }
            }
            if (first == team * CHUNK) {
                if (threadIdx.x == 0 && turn > first_turn)
                    wait_for_arrivals(arrivals, (u32)(turn - first_turn) * TEAM);
                __syncthreads();
                fetch_chunk(shared.published[buffer], memory.read_in_turn(args, turn, direction, first));
            }
            wait_for_copies<0>();
            __syncthreads();
            if (first + (Index)teams * CHUNK < SEQUENCES)
                fetch_chunk(shared.published[buffer ^ 1],
                            memory.read_in_turn(args, turn, direction, first + teams * CHUNK));
            multiply(weights, shared.published[buffer], shared);
            __syncthreads();
            UNROLLED_FOR (int round = 0; round < ROUNDS; round++) {
                UnitShare &share = shares[round];
                if (!share.exists)
                    continue;
                *(u32 *)(memory.read_in_turn(args, turn + 1, direction, share.walk.sequence) + share.unit) =
                    share.take_turn(shared, inputs[round], ends_step);
                UNROLLED_FOR (int i = 0; i < PACK; i++) {
                    memory.cells[share.walk.state_at(args, share.unit + i)] = share.cells[i];
                }
                if (ends_step)
                    share.write_step(args, step);
            }
        }
        __syncthreads();
        if (threadIdx.x == 0 && turn + 1 < end_turn)
            count_arrival(arrivals);
    }
}
#endif
