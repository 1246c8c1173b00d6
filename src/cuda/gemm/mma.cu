// A multistage GEMM with mma.sync: sm_75 and later. A block computes one tile; a convolution is an implicit GEMM.
//
// All threads fill a pipeline of STAGES stages, each with one step along K: WARPS_K slices, which are ROW_BYTES of each
// of the tile's rows and columns. The warps form a grid of WARPS_M x WARPS_N x WARPS_K, whose last axis is split-K
// within the block.
//
// Also from the prelude: OperandA and OperandB, which say where an operand's pieces are (see Loader), and PACKED, which
// is set if B is weights that are packed as slices.
//
// Shared memory: STAGES tiles of A | STAGES tiles of B. At the end, split-K's partial sums take their place.
//
// Each step commits one group of cp.async, even an empty one. All THREADS wait for their own copies of the oldest step,
// and then meet at one __syncthreads: it shows that stage to everyone, and frees the one before it for the next copies.
#include "prelude.cuh"

#include "gemm/epilogue.cuh"
#include "primitives/split_float.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_N * WARPS_K;
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N, BLOCKS = WARP_M / 16;
constexpr int ELEMENT = sizeof(Operand), SLICE_K = ROW_BYTES / ELEMENT, STEP_K = WARPS_K * SLICE_K;
constexpr int A_STAGE = WARPS_K * TILE_M * ROW_BYTES, B_STAGE = WARPS_K * TILE_N * ROW_BYTES;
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

// Where an operand's elements lie in a step's part of shared memory, and how a warp reads them.
// If TRANSPOSED, a row of the tile holds one depth of PANEL lines.
template <int LINES, bool TRANSPOSED> struct SharedLayout {
    static constexpr int PANEL = LINES % 64 == 0 ? 64 : LINES % 32 == 0 ? 32 : 16;

    static DEVICE u32 offset(u32 line, u32 depth) {
        if (TRANSPOSED)
            return swizzle<PANEL * 2>(((line / PANEL * STEP_K + depth) * PANEL + line % PANEL) * 2);
        return swizzle<ROW_BYTES>((depth / SLICE_K * LINES + line) * ROW_BYTES + depth % SLICE_K * ELEMENT);
    }

    // Reads 16 lines, as mma() takes its `a`.
    static DEVICE void read(Fragment &fragment, u32 tile, u32 line, u32 depth) {
        const u32 lane = threadIdx.x % 32, within = lane % 8;
        line += lane / 8 % 2 * 8 + (TRANSPOSED ? 0 : within);
        depth += lane / 16 * (16 / ELEMENT) + (TRANSPOSED ? within : 0);
#if IS_SPLIT
        load_split(fragment, tile + offset(line, depth), tile + offset(line, depth + 8));
#else
        load_matrices<TRANSPOSED>(fragment, tile + offset(line, depth));
#endif
    }
};

// Source::locate says where a piece of PIECE neighbours lies: successive lines if ACROSS, else successive depths.
template <typename Source, int LINES> struct Loader : SharedLayout<LINES, Source::ACROSS && ELEMENT == 2> {
    static constexpr int PIECE = Source::PIECE, PIECES = LINES * STEP_K / PIECE;
    static constexpr int MINE = (PIECES + THREADS - 1) / THREADS;
    Copies<PIECE * ELEMENT, MINE> copies;

    static DEVICE u32 first(int i) { return (threadIdx.x + i * THREADS) * PIECE; }
    static DEVICE bool exists(int i) { return PIECES % THREADS == 0 || first(i) < PIECES * PIECE; }
    static DEVICE u32 line_of(int i) { return Source::ACROSS ? first(i) % LINES : first(i) / STEP_K; }
    static DEVICE u32 depth_of(int i) { return Source::ACROSS ? first(i) / LINES : first(i) % STEP_K; }

    DEVICE void begin(const Args &args, Index batch, Index first_line, Index lines, Index step, u32 to) {
        UNROLLED_FOR (int i = 0; i < MINE; i++) {
            const Index line = first_line + line_of(i), depth = step * STEP_K + depth_of(i);
            const bool inside = line < lines && depth < SHAPE_K;
            Index index;
            bool is_data;
            Source::locate(args, batch, line < lines ? line : 0, depth < SHAPE_K ? depth : 0, index, is_data);
            const Operand *port = (const Operand *)args.ports[Source::PORT];
            if (exists(i))
                copies.begin(i, to + this->offset(line_of(i), depth_of(i)), (const char *)(port + index),
                             inside && is_data);
        }
    }

    DEVICE void end(u32 to) const {
        UNROLLED_FOR (int i = 0; i < MINE; i++)
            if (exists(i))
                copies.end(i, to + this->offset(line_of(i), depth_of(i)));
    }

    static DEVICE u32 rounded(u32 bits) { return is_type<Operand, Tf32> ? round_to_tf32(bits) : bits; }
};

#if PACKED
struct WeightLoader : SharedLayout<TILE_N, false> {
    static constexpr int MINE = (B_STAGE / 16 + THREADS - 1) / THREADS;
    Copies<16, MINE> copies;

    static DEVICE u32 byte_of(int i) { return (threadIdx.x + i * THREADS) * 16; }
    static DEVICE bool exists(int i) { return B_STAGE / 16 % THREADS == 0 || byte_of(i) < B_STAGE; }

    DEVICE void begin(const Args &args, Index batch, Index first_column, Index columns, Index step, u32 to) {
        constexpr u32 SLICE_BYTES = TILE_N * ROW_BYTES;
        const Index slices = divide_up<Index>(SHAPE_K, SLICE_K);
        const i64 first_slice = (i64)(SHARED_WEIGHTS ? 0 : batch) * slices + step * WARPS_K;
        const char *from = (const char *)args.ports[B_PORT] + (first_slice * PACKED_COLUMNS + first_column) * ROW_BYTES;
        UNROLLED_FOR (int i = 0; i < MINE; i++) {
            const u32 slice = WARPS_K > 1 ? byte_of(i) / SLICE_BYTES : 0;
            if (exists(i))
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

    static DEVICE u32 rounded(u32 bits) { return bits; }
};

typedef WeightLoader LoaderB;
#else
typedef Loader<OperandB, TILE_N> LoaderB;
#endif
typedef Loader<OperandA, TILE_M> LoaderA;
typedef Accumulator Accumulators[BLOCKS][WARP_N / 2];

DEVICE u32 a_stage(u32 stage) { return stage * A_STAGE; }
DEVICE u32 b_stage(u32 stage) { return STAGES * A_STAGE + stage * B_STAGE; }

DEVICE void multiply_slice(Accumulators &sums, u32 stage, u32 warp_row, u32 warp_column, u32 part) {
    const u32 base = shared_address(dynamic_shared());
    UNROLLED_FOR (int within = 0; within < SLICE_K; within += FRAGMENT_DEPTH<Operand>) {
        const u32 depth = part * SLICE_K + within;
        Fragment a[BLOCKS];
        UNROLLED_FOR (int block = 0; block < BLOCKS; block++) {
            LoaderA::read(a[block], base + a_stage(stage), warp_row + 16 * block, depth);
            UNROLLED_FOR (int i = 0; i < 4; i++)
                a[block][i] = LoaderA::rounded(a[block][i]);
        }
        UNROLLED_FOR (int column = 0; column < WARP_N; column += 16) {
            Fragment b;
            LoaderB::read(b, base + b_stage(stage), warp_column + column, depth);
            UNROLLED_FOR (int i = 0; i < 4; i++)
                b[i] = LoaderB::rounded(b[i]);
            UNROLLED_FOR (int block = 0; block < BLOCKS; block++) {
                multiply_fragments<Operand>(&sums[block][column / 2], a[block], b, 0, 2);
                multiply_fragments<Operand>(&sums[block][column / 2 + 4], a[block], b, 1, 3);
            }
        }
    }
}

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

KERNEL(THREADS) gemm(GRID_CONSTANT Args args) {
    const u32 warp = threadIdx.x / 32, part = warp / (WARPS_M * WARPS_N);
    const u32 warp_row = warp % WARPS_M * WARP_M, warp_column = warp / WARPS_M % WARPS_N * WARP_N;
    const Index column_tiles = divide_up<Index>(SHAPE_N, TILE_N), row_tiles = divide_up<Index>(SHAPE_M, TILE_M);
    const Index tile = blockIdx.x, batch = tile / column_tiles / row_tiles;
    const Index row = (RASTER_ALONG_M ? tile % row_tiles : tile / column_tiles % row_tiles) * TILE_M;
    const Index column = (RASTER_ALONG_M ? tile / row_tiles % column_tiles : tile % column_tiles) * TILE_N;
    const Index steps = divide_up<Index>(SHAPE_K, STEP_K);
    LoaderA loader_a;
    LoaderB loader_b;
    Epilogue<Result, BLOCKS, MatrixRows<16>, WARP_N> epilogue(args, batch, row + warp_row, column + warp_column);

    // Weights do not depend on the previous kernel, so they load while it still runs.
    epilogue.fetch_early_constants();
    if (!PACKED)
        pdl_wait();
    for (int step = 0; step < STAGES - 1 && step < steps; step++) {
        loader_b.begin(args, batch, column, SHAPE_N, step, b_stage(step));
        loader_b.end(b_stage(step));
    }
    pdl_wait();
    if (!LATE_TRIGGER)
        pdl_trigger();
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; step++) {
        if (step < steps) {
            loader_a.begin(args, batch, row, SHAPE_M, step, a_stage(step));
            loader_a.end(a_stage(step));
        }
        commit_copies();
    }
    epilogue.fetch_early_inputs();

    Accumulators sums = {};
    u32 stage = 0, free_stage = STAGES - 1;
#pragma unroll 1
    for (Index step = 0; step < steps; step++) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        const Index ahead = step + STAGES - 1;
        if (ahead < steps) {
            loader_a.begin(args, batch, row, SHAPE_M, ahead, a_stage(free_stage));
            loader_b.begin(args, batch, column, SHAPE_N, ahead, b_stage(free_stage));
        }
        commit_copies();
        multiply_slice(sums, stage, warp_row, warp_column, part);
        if (ahead < steps) {
            loader_a.end(a_stage(free_stage));
            loader_b.end(b_stage(free_stage));
        }
        free_stage = stage;
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
    if (LATE_TRIGGER)
        pdl_trigger();
    if (WARPS_K > 1)
        gather_sums(sums, part);
    if (part > 0)
        return;
#if IS_SPLIT
    redo_sums(args, sums, batch, row + warp_row, column + warp_column);
#endif
    epilogue.run(sums);
}
