// A multistage GEMM with mma.sync: sm_75 and later. A block computes one tile; a convolution is an implicit GEMM.
//
// All threads fill a pipeline of STAGES stages, each with one step along K: WARPS_K slices, which are ROW_BYTES of each
// of the tile's rows and columns. The warps form a grid of WARPS_M x WARPS_N x WARPS_K, whose last axis is split-K
// within the block.
//
// Also from the prelude:
//     OperandA, OperandB  say where an operand's pieces are: see Loader
//     PACKED              B is weights, packed as slices
//     SPLIT_K             the blocks that divide one tile's K. The last adds the others' sums: see gemm/stream_k.cuh
//     FETCHES_LATE        the main loop leaves no registers for the epilogue's operands
//     WHOLE_STEPS         K is a multiple of a step
//     IS_SPLIT            true float32: see primitives/split_float.cuh
//
// Shared memory: STAGES tiles of A | STAGES tiles of B. At the end, the warps' partial sums take their place.
//
// Each step commits one group of cp.async, even an empty one. All THREADS wait for their own copies of the oldest step,
// and then meet at one __syncthreads: it shows that stage to everyone, and frees the one before it for the next copies.
// A step has UNITS of one instruction's depth. The last is multiplied after the next step's barrier, while that one's
// first is read, so that the tensor cores do not run dry.
#include "prelude.cuh"

#include "gemm/epilogue.cuh"
#include "gemm/stream_k.cuh"
#include "gemm/weight_prefetch.cuh"
#include "primitives/split_float.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_N * WARPS_K;
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N, BLOCKS = WARP_M / 16;
constexpr int ELEMENT = sizeof(Operand), SLICE_K = ROW_BYTES / ELEMENT, STEP_K = WARPS_K * SLICE_K;
constexpr int A_STAGE = WARPS_K * TILE_M * ROW_BYTES, B_STAGE = WARPS_K * TILE_N * ROW_BYTES;
constexpr int UNITS = SLICE_K / FRAGMENT_DEPTH<Operand>;
typedef u32 Matrices[IS_SPLIT ? 2 : 1][4]; // 16 lines of one unit, as they lie in memory
typedef u32 Fragment[FRAGMENT_WORDS<Operand>];

template <> struct WordsOf<1> { typedef u8 Type; };

// A thread's COUNT copies to shared memory in one step. Where they cannot go on in the background, they wait in
// registers while the products of an earlier step are made.
template <int BYTES, int COUNT> struct Copies {
    typedef typename WordsOf<BYTES>::Type Piece;
    static constexpr bool ASYNC = HAS_ASYNC_COPY && BYTES >= 4;
    Piece held[COUNT];

    DEVICE void begin(int i, u32 offset, const char *from, bool valid) {
        if constexpr (ASYNC)
            copy_async<BYTES>(shared_address(dynamic_shared()) + offset, from, valid);
        else
            held[i] = valid ? *(const Piece *)from : Piece{};
    }
    DEVICE void end(int i, u32 offset) const {
        if constexpr (!ASYNC)
            *(Piece *)(dynamic_shared() + offset) = held[i];
    }
};

// One of some equal portions of a step's copies. A branch around them would keep them from mixing with the products.
struct Portion {
    int number, count;
    bool is_due;
    DEVICE int first(int copies) const { return copies * number / count; }
    DEVICE int end(int copies) const { return copies * (number + 1) / count; }
};

// Where an operand's elements lie in a step's part of shared memory, and how a warp reads them.
// If TRANSPOSED, a row of the tile holds one depth of PANEL lines.
template <int LINES, bool TRANSPOSED> struct SharedLayout {
    static constexpr int PANEL = LINES % 64 == 0 ? 64 : LINES % 32 == 0 ? 32 : 16;

    static DEVICE u32 offset(u32 line, u32 depth) {
        if (TRANSPOSED)
            return swizzle<PANEL * 2>(((line / PANEL * STEP_K + depth) * PANEL + line % PANEL) * 2);
        return swizzle<ROW_BYTES>((depth / SLICE_K * LINES + line) * ROW_BYTES + depth % SLICE_K * ELEMENT);
    }

    // The same, some lines and depths further on. The swizzle repeats, which saves a register for each such place.
    static DEVICE u32 offset_on(u32 line, u32 depth, int lines, int depths) {
        if (TRANSPOSED ? lines % PANEL == 0 && depths % 8 == 0 : lines % 8 == 0 && depths == 0)
            return offset(line, depth) + offset(lines, depths);
        return offset(line + lines, depth + depths);
    }

    // Reads 16 lines, as mma() takes its `a`, or IS_B two of its `b`. An instruction's words must be neighbours, or
    // they would be copied for each.
    template <bool IS_B>
    static DEVICE void read(Matrices &matrices, u32 tile, u32 line, int block, u32 part, int unit) {
        const u32 lane = threadIdx.x % 32, within = lane % 8;
        line += (IS_B ? lane / 16 : lane / 8 % 2) * 8 + (TRANSPOSED ? 0 : within);
        const u32 depth =
            part * SLICE_K + (IS_B ? lane / 8 % 2 : lane / 16) * (16 / ELEMENT) + (TRANSPOSED ? within : 0);
        UNROLLED_FOR (int i = 0; i <= IS_SPLIT; i++)
            load_matrices<TRANSPOSED>(
                matrices[i], tile + offset_on(line, depth + unit * FRAGMENT_DEPTH<Operand> + 8 * i, 16 * block, 0));
    }
};

// Source::locate says where a piece of PIECE neighbours lies: successive lines if ACROSS, else successive depths.
template <typename Source, int LINES, bool WHOLE_TILES>
struct Loader : SharedLayout<LINES, Source::ACROSS && ELEMENT == 2> {
    static constexpr int PIECE = Source::PIECE, PIECES = LINES * STEP_K / PIECE;
    static constexpr int MINE = (PIECES + THREADS - 1) / THREADS;
    Copies<PIECE * ELEMENT, MINE> copies;

    static DEVICE u32 first(int i) { return (threadIdx.x + i * THREADS) * PIECE; }
    static DEVICE bool exists(int i) { return PIECES % THREADS == 0 || first(i) < PIECES * PIECE; }
    // Where the threads cover whole rows, a thread's pieces are a known number of them apart.
    static constexpr int ROW = Source::ACROSS ? LINES : STEP_K;
    static constexpr int APART = THREADS * PIECE % ROW == 0 ? THREADS * PIECE / ROW : 0;
    static DEVICE u32 row_of(int i) { return APART ? first(0) / ROW + i * APART : first(i) / ROW; }
    static DEVICE u32 within_row(int i) { return first(APART ? 0 : i) % ROW; }
    static DEVICE u32 line_of(int i) { return Source::ACROSS ? within_row(i) : row_of(i); }
    static DEVICE u32 depth_of(int i) { return Source::ACROSS ? row_of(i) : within_row(i); }
    DEVICE u32 place_of(int i) const {
        if (!APART)
            return this->offset(line_of(i), depth_of(i));
        return this->offset_on(line_of(0), depth_of(0), Source::ACROSS ? 0 : i * APART, Source::ACROSS ? i * APART : 0);
    }

    DEVICE void begin(const Args &args, Index batch, Index first_line, Index lines, Index step, u32 to,
                      Portion portion) {
        UNROLLED_FOR (int i = portion.first(MINE); i < portion.end(MINE); i++) {
            const Index line = first_line + line_of(i), depth = step * STEP_K + depth_of(i);
            const bool inside = (WHOLE_TILES || line < lines) && (WHOLE_STEPS || depth < SHAPE_K);
            Index index;
            bool is_data;
            Source::locate(args, batch, line, depth, index, is_data); // beyond an edge, the index is not used
            const Operand *port = (const Operand *)args.ports[Source::PORT];
            if (exists(i) && portion.is_due)
                copies.begin(i, to + place_of(i), (const char *)(port + index), inside && is_data);
        }
    }

    DEVICE void end(u32 to) const {
        UNROLLED_FOR (int i = 0; i < MINE; i++)
            if (exists(i))
                copies.end(i, to + place_of(i));
    }
};

#if PACKED
struct WeightLoader : SharedLayout<TILE_N, false> {
    static constexpr int MINE = (B_STAGE / 16 + THREADS - 1) / THREADS;
    Copies<16, MINE> copies;

    static DEVICE u32 byte_of(int i) { return (threadIdx.x + i * THREADS) * 16; }
    static DEVICE bool exists(int i) { return B_STAGE / 16 % THREADS == 0 || byte_of(i) < B_STAGE; }

    DEVICE void begin(const Args &args, Index batch, Index first_column, Index columns, Index step, u32 to,
                      Portion portion) {
        constexpr u32 SLICE_BYTES = TILE_N * ROW_BYTES;
        const Index slices = divide_up<Index>(SHAPE_K, SLICE_K);
        const i64 first_slice = (i64)(SHARED_WEIGHTS ? 0 : batch) * slices + step * WARPS_K;
        const char *from = (const char *)args.ports[B_PORT] + (first_slice * PACKED_COLUMNS + first_column) * ROW_BYTES;
        UNROLLED_FOR (int i = portion.first(MINE); i < portion.end(MINE); i++) {
            const u32 slice = WARPS_K > 1 ? byte_of(i) / SLICE_BYTES : 0;
            if (exists(i) && portion.is_due)
                copies.begin(i, to + byte_of(i),
                             from + slice * ((i64)PACKED_COLUMNS * ROW_BYTES - SLICE_BYTES) + byte_of(i),
                             slices % WARPS_K == 0 || step * WARPS_K + slice < slices);
        }
    }

    DEVICE void end(u32 to) const {
        UNROLLED_FOR (int i = 0; i < MINE; i++)
            if (exists(i))
                copies.end(i, to + byte_of(i));
    }
};

typedef WeightLoader LoaderB;
#else
typedef Loader<OperandB, TILE_N, Result::WHOLE_COLUMNS> LoaderB;
#endif
typedef Loader<OperandA, TILE_M, Result::WHOLE_ROWS> LoaderA;
typedef Accumulator Accumulators[BLOCKS][WARP_N / 2];

DEVICE u32 a_stage(u32 stage) { return stage * A_STAGE; }
DEVICE u32 b_stage(u32 stage) { return STAGES * A_STAGE + stage * B_STAGE; }

// Packed weights were rounded beforehand.
template <bool ROUNDS> DEVICE void make_fragment(Fragment &fragment, const Matrices &matrices) {
#if IS_SPLIT
    split_matrices(fragment, matrices[0], matrices[1]);
#else
    UNROLLED_FOR (int i = 0; i < 4; i++)
        fragment[i] = ROUNDS && is_type<Operand, Tf32> ? round_to_tf32(matrices[0][i]) : matrices[0][i];
#endif
}

// A warp's operands for one instruction's depth.
struct Unit {
    Matrices a[BLOCKS], b[WARP_N / 16];

    DEVICE void read(u32 stage, u32 warp_row, u32 warp_column, u32 part, int number) {
        const u32 base = shared_address(dynamic_shared());
        UNROLLED_FOR (int i = 0; i < BLOCKS; i++)
            LoaderA::read<false>(a[i], base + a_stage(stage), warp_row, i, part, number);
        UNROLLED_FOR (int i = 0; i < WARP_N / 16; i++)
            LoaderB::read<true>(b[i], base + b_stage(stage), warp_column, i, part, number);
    }

    DEVICE void multiply(Accumulators &sums) const {
        Fragment left[BLOCKS], right;
        UNROLLED_FOR (int block = 0; block < BLOCKS; block++)
            make_fragment<true>(left[block], a[block]);
        UNROLLED_FOR (int i = 0; i < WARP_N / 8; i++) {
            if (i % 2 == 0)
                make_fragment<!PACKED>(right, b[i / 2]);
            UNROLLED_FOR (int block = 0; block < BLOCKS; block++)
                multiply_fragments<Operand>(&sums[block][4 * i], left[block], right, i % 2);
        }
    }
};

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
    const Index steps = divide_up<Index>(SHAPE_K, STEP_K) / SPLIT_K, first_step = share * steps;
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
        loader_b.begin(args, batch, column, SHAPE_N, first_step + step, b_stage(step), {0, 1, true});
        loader_b.end(b_stage(step));
    }
    pdl_wait();
    if (!LATE_TRIGGER)
        pdl_trigger();
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; step++) {
        if (step < steps) {
            loader_a.begin(args, batch, row, SHAPE_M, first_step + step, a_stage(step), {0, 1, true});
            loader_a.end(a_stage(step));
        }
        commit_copies();
    }
    if (FETCHES_LATE)
        epilogue.prefetch_inputs(WARP_N);
    else
        epilogue.fetch_early_inputs();
    prefetch_by_lines(weight_prefetch);

    // With two stages, the copies are needed within this very step.
    constexpr int PORTIONS = STAGES > 2 && HAS_ASYNC_COPY ? UNITS : 1;
    Accumulators sums = {};
    Unit last = {};
    u32 stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
    for (Index step = 0; step < steps; step++) {
        const bool has_more = step + STAGES - 1 < steps;
        const Index ahead = first_step + step + STAGES - 1;
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        UNROLLED_FOR (int i = 0; i < UNITS; i++) {
            Unit unit;
            unit.read(stage, warp_row, warp_column, part, i);
            if (i < PORTIONS) {
                loader_a.begin(args, batch, row, SHAPE_M, ahead, a_stage(free_stage), {i, PORTIONS, has_more});
                loader_b.begin(args, batch, column, SHAPE_N, ahead, b_stage(free_stage), {i, PORTIONS, has_more});
            }
            if (i > 0 || step > 0)
                last.multiply(sums);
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
        epilogue.fetch_early_inputs();
    }
    last.multiply(sums);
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
