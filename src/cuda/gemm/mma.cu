// A multistage GEMM with mma.sync: sm_75 and later. A block computes one tile; a convolution is an implicit GEMM.
//
// All threads fill a pipeline of STAGES stages, each with one step along K: WARPS_K slices, which are ROW_BYTES of each
// of the tile's rows and columns. The warps form a grid of WARPS_M x WARPS_N x WARPS_K, whose last axis is split-K
// within the block.
//
// Also from the prelude:
//     OperandA, OperandB  say where an operand's pieces are: see gemm/mma_steps.cuh
//     PACKED              B is weights, packed as slices
//     SPLIT_K             the blocks that divide one tile's K. The last adds the others' sums: see gemm/stream_k.cuh
//     FETCHES_LATE        the main loop leaves no registers for the epilogue's operands
//     HAS_ADDEND          after the GEMM's own steps come those of a second one, which is added to it
//     IS_SPLIT            true float32: see primitives/split_float.cuh
//
// Shared memory: STAGES tiles of A | STAGES tiles of B. At the end, the warps' partial sums take their place.
//
// Each step commits one group of cp.async, even an empty one. All THREADS wait for their own copies of the oldest step,
// and then meet at one __syncthreads: it shows that stage to everyone, and frees the one before it for the next copies.
// A step's last unit is multiplied after the next step's barrier, while that one's first is read, so that the tensor
// cores do not run dry.
#include "prelude.cuh"

#include "gemm/epilogue.cuh"
#include "gemm/mma_steps.cuh"
#include "gemm/stream_k.cuh"
#include "gemm/weight_prefetch.cuh"

constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N, BLOCKS = WARP_M / 16;
constexpr int A_STAGE = WARPS_K * TILE_M * ROW_BYTES, B_STAGE = WARPS_K * TILE_N * ROW_BYTES;
typedef StepShape<Operand, ROW_BYTES, WARPS_K> Step;
typedef Accumulator Accumulators[BLOCKS][WARP_N / 2];

#if HAS_ADDEND
typedef Loader<Step, OperandA, TILE_M, Result::WHOLE_ROWS, Addend> LoaderA;
#else
typedef Loader<Step, OperandA, TILE_M, Result::WHOLE_ROWS> LoaderA;
#endif

#if PACKED
struct LoaderB : WeightLoader<Step, TILE_N> {
    DEVICE void begin(const Args &args, Index batch, Index first_column, Index, Index step, u32 to,
                      Portion portion = {}) {
        constexpr i64 PITCH = (i64)PACKED_COLUMNS * ROW_BYTES;
        const Index slices = divide_up<Index>(SHAPE_K, Step::SLICE_DEPTH), slice = step * WARPS_K;
        const char *from = (const char *)args.ports[B_PORT] + (SHARED_WEIGHTS ? 0 : batch) * PITCH * slices;
#if HAS_ADDEND
        if (slice >= slices)
            from = (const char *)args.ports[ADDEND_PORT] - PITCH * slices;
#endif
        WeightLoader::begin(from + slice * PITCH + (i64)first_column * ROW_BYTES, PITCH,
                            slices % WARPS_K ? slices - slice : WARPS_K, to, portion);
    }
};
#else
typedef Loader<Step, OperandB, TILE_N, Result::WHOLE_COLUMNS> LoaderB;
#endif

DEVICE u32 a_stage(u32 stage) { return stage * A_STAGE; }
DEVICE u32 b_stage(u32 stage) { return STAGES * A_STAGE + stage * B_STAGE; }

// Adds the sums of the other parts of K to those of part 0, through the stages' memory.
DEVICE void gather_sums(Accumulators &sums, u32 part) {
    constexpr int PART_THREADS = THREADS / WARPS_K, COUNT = WARP_N / 2;
    const auto place = [](u32 sender, int i) -> Accumulator & {
        return ((Accumulator *)
                    dynamic_shared())[((sender - 1) * BLOCKS * COUNT + i) * PART_THREADS + threadIdx.x % PART_THREADS];
    };
    __syncthreads();
    if (part > 0)
        UNROLLED_FOR (int i = 0; i < BLOCKS * COUNT; i++)
            place(part, i) = sums[i / COUNT][i % COUNT];
    __syncthreads();
    if (part == 0)
        UNROLLED_FOR (int sender = 1; sender < WARPS_K; sender++)
            UNROLLED_FOR (int i = 0; i < BLOCKS * COUNT; i++)
                sums[i / COUNT][i % COUNT] += place(sender, i);
}

#if IS_SPLIT
DEVICE void redo_sums(const Args &args, Accumulators &sums, Index batch, Index warp_row, Index warp_column) {
    redo_unless_finite((float(&)[BLOCKS * WARP_N / 2]) sums, [&](int place) {
        const Index row = MatrixRows<16>(warp_row).at(args, place / (WARP_N / 2), place / 2 % 2);
        const Index column = warp_column + place % (WARP_N / 2) / 4 * 8 + threadIdx.x % 4 * 2 + place % 2;
        float sum = 0, a, b;
#pragma unroll 1
        for (Index depth = 0; row < SHAPE_M && column < SHAPE_N && depth < SHAPE_K && sum == sum; depth++) {
            read_a(args, batch, row, depth, a);
            read_b(args, batch, column, depth, b);
            sum = fmaf(a, b, sum);
        }
        return sum;
    });
}
#endif

// Leaves the sums to the tile's last block, or adds those of the others.
DEVICE void join_shares(const Args &args, Accumulators &sums, u32 tile, u32 share, u64 token) {
    const auto of_share = [&](u32 number) {
        return PartialSums<Accumulator, BLOCKS * WARP_N / 2>(args, (tile * (SPLIT_K - 1) + number) * WARPS_M * WARPS_N +
                                                                       threadIdx.x / 32);
    };
    if (share < SPLIT_K - 1)
        return of_share(share).leave(sums[0], token);
    UNROLLED_FOR (int other = 0; other < SPLIT_K - 1; other++)
        of_share(other).add_to(sums[0], token);
}

KERNEL(THREADS) gemm(GRID_CONSTANT Args args, WeightPrefetch weight_prefetch, u64 token) {
    const u32 warp = threadIdx.x / 32, part = WARPS_K > 1 ? warp / (WARPS_M * WARPS_N) : 0;
    const u32 warp_row = warp % WARPS_M * WARP_M, warp_column = warp / WARPS_M % WARPS_N * WARP_N;
    const Index column_tiles = divide_up<Index>(SHAPE_N, TILE_N), row_tiles = divide_up<Index>(SHAPE_M, TILE_M);
    const Index tile = blockIdx.x / SPLIT_K, share = blockIdx.x % SPLIT_K, batch = tile / column_tiles / row_tiles;
    const Index row = (RASTER_ALONG_M ? tile % row_tiles : tile / column_tiles % row_tiles) * TILE_M;
    const Index column = (RASTER_ALONG_M ? tile / row_tiles % column_tiles : tile % column_tiles) * TILE_N;
    const Index steps = divide_up<Index>(WHOLE_DEPTH, Step::DEPTH) / SPLIT_K, first_step = share * steps;
    const bool finishes = part == 0 && share == SPLIT_K - 1;
    LoaderA loader_a;
    LoaderB loader_b;
    Epilogue<Result, BLOCKS, MatrixRows<16>, WARP_N> epilogue(args, batch, row + warp_row, column + warp_column);

    // Weights do not depend on the previous kernel, so they load while it still runs.
    if (!FETCHES_LATE)
        epilogue.fetch_early_constants();
    if (!PACKED)
        pdl_wait();
    for (int step = 0; step < STAGES - 1 && step < steps; step++) {
        loader_b.begin(args, batch, column, SHAPE_N, first_step + step, b_stage(step));
        loader_b.end(b_stage(step));
    }
    pdl_wait();
    if (!LATE_TRIGGER)
        pdl_trigger();
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; step++) {
        if (step < steps) {
            loader_a.begin(args, batch, row, SHAPE_M, first_step + step, a_stage(step));
            loader_a.end(a_stage(step));
        }
        commit_copies();
    }
    if (FETCHES_LATE)
        epilogue.prefetch_inputs(WARP_N);
    else
        epilogue.fetch_early_inputs<false>();
    epilogue.load_rows()();
    prefetch_by_lines(weight_prefetch);

    // With two stages, the copies are needed within this very step.
    constexpr int PORTIONS = STAGES > 2 && HAS_ASYNC_COPY ? Step::UNITS : 1;
    Accumulators sums = {};
    Unit<Step, BLOCKS, WARP_N> last = {};
    u32 stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
    for (Index step = 0; step < steps; step++) {
        const bool has_more = step + STAGES - 1 < steps;
        const Index ahead = first_step + step + STAGES - 1;
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        UNROLLED_FOR (int i = 0; i < Step::UNITS; i++) {
            decltype(last) unit;
            unit.read<LoaderA, LoaderB>(a_stage(stage), b_stage(stage), warp_row, warp_column, part, i);
            if (i < PORTIONS) {
                loader_a.begin(args, batch, row, SHAPE_M, ahead, a_stage(free_stage), {i, PORTIONS, has_more});
                loader_b.begin(args, batch, column, SHAPE_N, ahead, b_stage(free_stage), {i, PORTIONS, has_more});
            }
            if (i > 0 || step > 0)
                last.multiply<PACKED>(sums);
            last = unit;
        }
        commit_copies();
        if (has_more) {
            loader_a.end(a_stage(free_stage));
            loader_b.end(b_stage(free_stage));
        }
        free_stage = stage;
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
    if (FETCHES_LATE && finishes) {
        epilogue.fetch_early_constants();
        epilogue.fetch_early_inputs<false>();
    }
    last.multiply<PACKED>(sums);
    if (LATE_TRIGGER)
        pdl_trigger();
    if (WARPS_K > 1)
        gather_sums(sums, part);
    if (SPLIT_K > 1 && part == 0)
        join_shares(args, sums, tile, share, token);
    if (!finishes)
        return;
#if IS_SPLIT
    redo_sums(args, sums, batch, row + warp_row, column + warp_column);
#endif
    epilogue.run(sums);
}
