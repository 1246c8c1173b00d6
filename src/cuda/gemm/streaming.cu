// A GEMM of few rows, whose time goes into reading the weights: GEMV and its batched form, on plain or packed weights.
//
// The weights are read once, as they lie in the model, straight into registers, and are operand A of mma.sync. The rows
// of activations are its operand B, from shared memory. A warp takes 16 columns at a time, in steps of 128 bytes of
// each one's weights, and keeps DEPTH steps in flight. The first are asked for before pdl_wait(), so that memory stays
// busy while the previous kernel ends. A block calls pdl_trigger() when it has asked for its last: any sooner, and the
// next kernel's first loads would be done before they can fill that gap.
//
// From the prelude:
//     ROWS                 of activations in a block; the grid counts such tiles along y and z
//     N_WARPS x K_WARPS    the block's warps. A slab is the 16 * N_WARPS columns that they take at once.
//     SPLIT_K              the blocks of a cluster, which divide K further. Each warp takes STEPS steps of a slab.
//     MATRICES             of weights: 2 where two products of one operand share an epilogue, as in SwiGLU
//     ROUND                the slabs whose partial sums fit in shared memory, and are finished together
//     PREFETCHED_STEPS     after the first in flight, which are brought as far as the L2 cache before pdl_wait()
//     stage_row()          computes a row of activations, perhaps through a norm, with ROW_THREADS threads
//     finish()             the epilogue of two neighbouring columns
//
// Shared memory: ROWS x PITCH bytes of activations, in the order of their use | partial sums, as fragments
#include "prelude.cuh"

#include "gemm/streaming_weights.cuh"

constexpr int WARPS = N_WARPS * K_WARPS, THREADS = 32 * WARPS, PARTS = SPLIT_K * K_WARPS;
constexpr int ROW_TILES = (ROWS + 7) / 8, SLABS = (SHAPE_N + 16 * N_WARPS - 1) / (16 * N_WARPS);
constexpr int QUADS = ROWS < 8 ? (ROWS + 1) / 2 : 4, LANES = 8 * QUADS; // of a fragment that hold rows
constexpr int STEP_BYTES = 8 * VECTOR_DEPTH * 2;                        // of activations
constexpr bool IS_RAGGED = PARTS * STEPS * 128 != ROW_BYTES;
constexpr bool SCALES_SUMS = UNPACKS_IN_HALVES && ROWS <= 2;
// Two chains of sums hide the latency of mma where a warp has only one fragment.
constexpr int CHAINS = ROW_TILES * MATRICES == 1 && !SCALES_SUMS ? 2 : 1;

// A step's worth of activations that are zero.
DEVICE Bytes16 *zeros() {
    __shared__ __align__(128) Bytes16 own[STEP_BYTES / 16];
    return own;
}

DEVICE Index first_row_of_block() { return ((Index)blockIdx.z * gridDim.y + blockIdx.y) * ROWS; }

typedef Vector<float, 4> Fragment; // columns 2r and 2r + 1 of rows 2q and 2q + 1, with the row fastest

struct Step {
    WeightVector vectors[MATRICES][2][2]; // by column, then by half of the step
};

struct Warp {
    const Args &args;
    const int lane = threadIdx.x % 32, k_warp = threadIdx.x / 32 % K_WARPS, n_warp = threadIdx.x / 32 / K_WARPS;
    const int part = blockIdx.x % SPLIT_K * K_WARPS + k_warp, first_slab = blockIdx.x / SPLIT_K * SLABS_EACH;
    const int n_slabs = SLABS % SLABS_EACH ? min(SLABS_EACH, SLABS - first_slab) : SLABS_EACH;
    float sums[CHAINS][MATRICES][ROW_TILES][4] = {};

    // Of the warp's 16 in a step. Those past the last repeat it.
    DEVICE int column_of(int position, int own) const {
        const int column = ((first_slab + position / STEPS) * N_WARPS + n_warp) * 16 + own;
        return SHAPE_N % (16 * N_WARPS) ? min(column, (int)SHAPE_N - 1) : column;
    }

    DEVICE int first_vector_of(int position) const { return (part * STEPS + position % STEPS) * 8; }

    DEVICE void fetch(int position, Step &step) const {
        const Matrix matrices[] = WEIGHTS;
        const int vector = first_vector_of(position) + lane % 4;
        UNROLLED_FOR (int matrix = 0; matrix < MATRICES; matrix++)
            UNROLLED_FOR (int i = 0; i < 4; i++)
                step.vectors[matrix][i / 2][i % 2].load(matrices[matrix], column_of(position, lane / 4 * 2 + i / 2),
                                                        vector + i % 2 * 4, !IS_RAGGED || vector + i % 2 * 4 < VECTORS);
    }

    DEVICE void prefetch(int position) const {
        const Matrix matrices[] = WEIGHTS;
        const int vector = first_vector_of(position) + lane / 16 * 4;
        UNROLLED_FOR (int matrix = 0; matrix < MATRICES; matrix++)
            WeightVector::prefetch(matrices[matrix], column_of(position, lane % 16),
                                   IS_RAGGED ? min(vector, VECTORS - 1) : vector);
    }

    DEVICE const char *activations_of(int position, int row) const {
        return dynamic_shared() + min(row, ROWS - 1) * PITCH + (k_warp * STEPS + position % STEPS) * STEP_BYTES +
               lane % 4 * 16;
    }

    DEVICE void multiply(int position, const Step &step) {
        const char *const activations = activations_of(position, lane / 4);
        UNROLLED_FOR (int octet = 0; octet < 2 * OCTETS; octet++) {
            Bytes16 x[ROW_TILES];
            UNROLLED_FOR (int tile = 0; tile < ROW_TILES; tile++)
                x[tile] = *(const Bytes16 *)(activations + tile * 8 * PITCH + octet * 64);
            UNROLLED_FOR (int matrix = 0; matrix < MATRICES; matrix++) {
                u32 even[4], odd[4];
                step.vectors[matrix][0][octet / OCTETS].unpack(octet % OCTETS, even);
                step.vectors[matrix][1][octet / OCTETS].unpack(octet % OCTETS, odd);
                UNROLLED_FOR (int i = 0; i < 4; i += 2)
                    UNROLLED_FOR (int tile = 0; tile < ROW_TILES; tile++)
                        mma<Operand>(sums[i / 2 % CHAINS][matrix][tile], {even[i], odd[i], even[i + 1], odd[i + 1]},
                                     x[tile].at[i], x[tile].at[i + 1]);
            }
        }
    }

    // The lanes of a quad hold different blocks of weights, which mma would add up. With two rows at most, operand B
    // has room to keep them apart: lane q's activations are in its columns 2q and 2q + 1, and all else is zero. So each
    // lane gets the sums of its own block, and scales those instead of every weight.
    DEVICE void multiply_then_scale(int position, const Step &step) {
        const char *const activations =
            lane / 8 == lane % 4 ? activations_of(position, lane / 4 % 2) : (const char *)(zeros() + lane % 4);
        float products[MATRICES][2][4] = {};
        UNROLLED_FOR (int octet = 0; octet < OCTETS; octet++)
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                const Bytes16 x = *(const Bytes16 *)(activations + (half * OCTETS + octet) * 64);
                UNROLLED_FOR (int matrix = 0; matrix < MATRICES; matrix++) {
                    u32 even[4], odd[4];
                    step.vectors[matrix][0][half].unpack_unscaled(octet, even);
                    step.vectors[matrix][1][half].unpack_unscaled(octet, odd);
                    UNROLLED_FOR (int i = 0; i < 4; i += 2)
                        mma<Operand>(products[matrix][half], {even[i], odd[i], even[i + 1], odd[i + 1]}, x.at[i],
                                     x.at[i + 1]);
                }
            }
        UNROLLED_FOR (int matrix = 0; matrix < MATRICES; matrix++)
            UNROLLED_FOR (int half = 0; half < 2; half++)
                UNROLLED_FOR (int i = 0; i < 4; i += ROWS == 1 ? 2 : 1)
                    sums[0][matrix][0][i] += products[matrix][half][i] * widen(step.vectors[matrix][i / 2][half].scale);
    }

    // The blocks of a cluster take turns to finish a round's fragments. `slot` counts one block's.
    static DEVICE Fragment *partial(int slot, int matrix, int part, int lane) {
        return (Fragment *)(dynamic_shared() + ROWS * PITCH) + ((slot * MATRICES + matrix) * PARTS + part) * LANES +
               lane;
    }

    DEVICE void hand_over(int slab_in_round) {
        UNROLLED_FOR (int matrix = 0; matrix < MATRICES; matrix++)
            UNROLLED_FOR (int tile = 0; tile < ROW_TILES; tile++) {
                const int fragment = (slab_in_round * N_WARPS + n_warp) * ROW_TILES + tile;
                Fragment total = {};
                UNROLLED_FOR (int i = 0; i < 4 * CHAINS; i++) {
                    total.at[i % 4] += sums[i / 4][matrix][tile][i % 4];
                    sums[i / 4][matrix][tile][i % 4] = 0;
                }
                UNROLLED_FOR (int i = 0; SCALES_SUMS && i < 4; i += ROWS == 1 ? 2 : 1) {
                    total.at[i] += __shfl_xor_sync(~0u, total.at[i], 1);
                    total.at[i] += __shfl_xor_sync(~0u, total.at[i], 2);
                }
                Fragment *const place = partial(fragment / SPLIT_K, matrix, part, lane / 4 * QUADS + lane % 4);
                if (lane % 4 >= QUADS)
                    continue;
#if SPLIT_K > 1
                store_in_block(in_block(shared_address(place), fragment % SPLIT_K), total.at);
#else
                *place = total;
#endif
            }
    }
};

// One row of one lane's fragment, which one thread finishes.
struct Item {
    int slot, lane, half;
    Index row, pair;
    bool exists;

    DEVICE Item(const Args &args, int number, int first_slab, int n_slabs) {
        constexpr int OWN_ROWS = ROWS == 1 ? 1 : 2;
        const int r = number % 8, own_row = number / 8 % (QUADS * OWN_ROWS);
        slot = number / (LANES * OWN_ROWS), lane = r * QUADS + own_row / OWN_ROWS, half = own_row % OWN_ROWS;
        const int fragment = slot * SPLIT_K + blockIdx.x % SPLIT_K;
        row = first_row_of_block() + fragment % ROW_TILES * 8 + own_row;
        pair = (first_slab * N_WARPS + fragment / ROW_TILES) * 8 + r;
        exists = fragment < n_slabs * N_WARPS * ROW_TILES && row < SHAPE_M && 2 * pair < SHAPE_N;
    }

    // Loads the epilogue's operands, and returns what does the rest.
    DEVICE auto begin(const Args &args) const { return finish(args, exists ? row : 0, exists ? pair : 0); }

    template <typename Rest> DEVICE void end(const Rest &rest) const {
        if (!exists)
            return;
        float sums[2 * MATRICES] = {};
        UNROLLED_FOR (int i = 0; i < 2 * MATRICES; i++)
            UNROLLED_FOR (int part = 0; part < PARTS; part++)
                sums[i] += Warp::partial(slot, i / 2, part, lane)->at[i % 2 * 2 + half];
        rest(sums);
    }
};

constexpr int ITEMS = (ROUND * N_WARPS * ROW_TILES + SPLIT_K - 1) / SPLIT_K * LANES * (ROWS == 1 ? 1 : 2);

DEVICE void sync_sharers() {
#if SPLIT_K > 1
    cluster_arrive();
    cluster_wait();
#else
    __syncthreads();
#endif
}

// Loads the constants of a row, and returns what does the rest. Threads past the last row redo that one.
DEVICE auto begin_row(const Args &args, int first) {
    const int own = min(first + (int)threadIdx.x / ROW_THREADS, ROWS - 1);
    return stage_row(args, min(first_row_of_block() + own, SHAPE_M - 1), threadIdx.x % ROW_THREADS,
                     blockIdx.x % SPLIT_K, dynamic_shared() + own * PITCH, first + threadIdx.x / ROW_THREADS < ROWS);
}

KERNEL(THREADS, BLOCKS_PER_SM) gemm(GRID_CONSTANT Args args) {
    Warp warp = {args};
    const int total = warp.n_slabs * STEPS;
    Step steps[DEPTH];
    UNROLLED_FOR (int i = 0; i < DEPTH; i++)
        if (i < total)
            warp.fetch(i, steps[i]);
    const auto first_row = begin_row(args, 0);
#pragma unroll 1
    for (int position = DEPTH; position < min(total, DEPTH + PREFETCHED_STEPS); position++)
        warp.prefetch(position);
    if (SCALES_SUMS && threadIdx.x < STEP_BYTES / 16)
        zeros()[threadIdx.x] = {};
    for (int i = threadIdx.x; IS_RAGGED && i < ROWS * PITCH / 16; i += THREADS)
        ((Bytes16 *)dynamic_shared())[i] = {};
    if (IS_RAGGED || SPLIT_K > 1) // a block must have started before another writes to it
        sync_sharers();
    if (total <= DEPTH + PREFETCHED_STEPS)
        pdl_trigger();
    pdl_wait();

    const Item first_item(args, threadIdx.x, warp.first_slab, min(warp.n_slabs, ROUND));
    const auto first_rest = first_item.begin(args);
    first_row();
    _Pragma(ROW_UNROLLING) for (int row = THREADS / ROW_THREADS; row < ROWS; row += THREADS / ROW_THREADS)
        begin_row(args, row)();
    __syncthreads();

    for (int done = 0; done < warp.n_slabs; done += ROUND) {
        if (done)
            sync_sharers();
        const int count = min(warp.n_slabs - done, ROUND), end = (done + count) * STEPS;
        // A round that is not the last has a whole number of laps.
#pragma unroll 1
        for (int lap = done * STEPS; lap < end; lap += DEPTH) {
            UNROLLED_FOR (int i = 0; i < DEPTH; i++) {
                const int position = lap + i;
                if (position >= end)
                    break;
                if constexpr (SCALES_SUMS)
                    warp.multiply_then_scale(position, steps[i]);
                else
                    warp.multiply(position, steps[i]);
                if (position + DEPTH < total)
                    warp.fetch(position + DEPTH, steps[i]);
                if (position + DEPTH + 1 == total)
                    pdl_trigger();
                if (position % STEPS == STEPS - 1)
                    warp.hand_over(position / STEPS - done);
            }
        }
        sync_sharers();
        if (!done)
            first_item.end(first_rest);
        if (SLABS_EACH <= ROUND && ITEMS <= THREADS)
            break;
#pragma unroll 1
        for (int number = threadIdx.x + (done ? 0 : THREADS); number < ITEMS; number += THREADS) {
            const Item item(args, number, warp.first_slab + done, count);
            item.end(item.begin(args));
        }
    }
}
