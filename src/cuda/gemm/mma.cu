// A product on the tensor cores of sm_75 and later. A block computes one tile.
//
// All threads fill a ring of STAGES slots, each with one step along the depth: DEPTH_WARPS slices, which are ROW_BYTES
// of each of the tile's rows and columns. The warps form a grid of ROW_WARPS x COLUMN_WARPS x DEPTH_WARPS.
//
// Also from the prelude: Left and Right, which say where an operand's pieces are (see Loader), and PACKED, which is
// set if the right operand is weights that are packed as slices.
#include "prelude.cuh"

#include "gemm/epilogue.cuh"
#include "ptx/mma.cuh"

constexpr int THREADS = 32 * ROW_WARPS * COLUMN_WARPS * DEPTH_WARPS;
constexpr int WARP_ROWS = TILE_ROWS / ROW_WARPS, WARP_COLUMNS = TILE_COLUMNS / COLUMN_WARPS, BLOCKS = WARP_ROWS / 16;
constexpr int ELEMENT = sizeof(Operand), SLICE_DEPTH = ROW_BYTES / ELEMENT, STEP_DEPTH = DEPTH_WARPS * SLICE_DEPTH;
constexpr int LEFT_STEP = DEPTH_WARPS * TILE_ROWS * ROW_BYTES, RIGHT_STEP = DEPTH_WARPS * TILE_COLUMNS * ROW_BYTES;

template <> struct Words<1> { typedef u8 Type; };

// A thread's COUNT copies to shared memory in one step. Where they cannot go on in the background, they wait in
// registers while the products of an earlier step are made.
template <int BYTES, int COUNT> struct Copies {
    typedef typename Words<BYTES>::Type Piece;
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
            return swizzle<PANEL * 2>(((line / PANEL * STEP_DEPTH + depth) * PANEL + line % PANEL) * 2);
        return swizzle<ROW_BYTES>((depth / SLICE_DEPTH * LINES + line) * ROW_BYTES + depth % SLICE_DEPTH * ELEMENT);
    }

    // Reads 16 lines by 32 bytes of depth, as mma() takes its `a`.
    static DEVICE void read(u32 (&fragment)[4], u32 tile, u32 line, u32 depth) {
        const u32 lane = threadIdx.x % 32, within = lane % 8;
        line += lane / 8 % 2 * 8 + (TRANSPOSED ? 0 : within);
        depth += lane / 16 * (16 / ELEMENT) + (TRANSPOSED ? within : 0);
        load_matrices<TRANSPOSED>(fragment, tile + offset(line, depth));
    }
};

// Source::locate says where a piece of PIECE neighbours lies: successive lines if ACROSS, else successive depths.
template <typename Source, int LINES> struct Loader : SharedLayout<LINES, Source::ACROSS && ELEMENT == 2> {
    static constexpr int PIECE = Source::PIECE, PIECES = LINES * STEP_DEPTH / PIECE;
    static constexpr int MINE = (PIECES + THREADS - 1) / THREADS;
    Copies<PIECE * ELEMENT, MINE> copies;

    static DEVICE u32 first(int i) { return (threadIdx.x + i * THREADS) * PIECE; }
    static DEVICE bool exists(int i) { return PIECES % THREADS == 0 || first(i) < PIECES * PIECE; }
    static DEVICE u32 line_of(int i) { return Source::ACROSS ? first(i) % LINES : first(i) / STEP_DEPTH; }
    static DEVICE u32 depth_of(int i) { return Source::ACROSS ? first(i) / LINES : first(i) % STEP_DEPTH; }

    DEVICE void begin(const Args &args, Index batch, Index first_line, Index lines, Index step, u32 to) {
        UNROLLED_FOR (int i = 0; i < MINE; i++) {
            const Index line = first_line + line_of(i), depth = step * STEP_DEPTH + depth_of(i);
            const bool inside = line < lines && depth < DEPTH;
            Index index;
            bool is_data;
            Source::locate(args, batch, line < lines ? line : 0, depth < DEPTH ? depth : 0, index, is_data);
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

struct WeightLoader : SharedLayout<TILE_COLUMNS, false> {
    static constexpr int MINE = (RIGHT_STEP / 16 + THREADS - 1) / THREADS;
    Copies<16, MINE> copies;

    static DEVICE u32 byte_of(int i) { return (threadIdx.x + i * THREADS) * 16; }
    static DEVICE bool exists(int i) { return RIGHT_STEP / 16 % THREADS == 0 || byte_of(i) < RIGHT_STEP; }

    DEVICE void begin(const Args &args, Index batch, Index first_column, Index columns, Index step, u32 to) {
        const i64 panel =
            (SHARED_WEIGHTS ? 0 : batch * divide_up<Index>(columns, TILE_COLUMNS)) + first_column / TILE_COLUMNS;
        const char *from =
            (const char *)args.ports[RIGHT_PORT] + (panel * divide_up<Index>(DEPTH, STEP_DEPTH) + step) * RIGHT_STEP;
        UNROLLED_FOR (int i = 0; i < MINE; i++)
            if (exists(i))
                copies.begin(i, to + byte_of(i), from + byte_of(i), true);
    }

    DEVICE void end(u32 to) const {
        UNROLLED_FOR (int i = 0; i < MINE; i++)
            if (exists(i))
                copies.end(i, to + byte_of(i));
    }

    static DEVICE u32 rounded(u32 bits) { return bits; }
};

typedef Loader<Left, TILE_ROWS> LeftLoader;
#if PACKED
typedef WeightLoader RightLoader;
#else
typedef Loader<Right, TILE_COLUMNS> RightLoader;
#endif
typedef Sum Sums[BLOCKS][WARP_COLUMNS / 2];

DEVICE u32 left_slot(u32 slot) { return slot * LEFT_STEP; }
DEVICE u32 right_slot(u32 slot) { return STAGES * LEFT_STEP + slot * RIGHT_STEP; }

DEVICE void multiply_slice(Sums &sums, u32 slot, u32 warp_row, u32 warp_column, u32 part) {
    const u32 base = shared_address(dynamic_shared());
    UNROLLED_FOR (int byte = 0; byte < ROW_BYTES; byte += 32) {
        const u32 depth = part * SLICE_DEPTH + byte / ELEMENT;
        u32 a[BLOCKS][4];
        UNROLLED_FOR (int block = 0; block < BLOCKS; block++) {
            LeftLoader::read(a[block], base + left_slot(slot), warp_row + 16 * block, depth);
            UNROLLED_FOR (int i = 0; i < 4; i++)
                a[block][i] = LeftLoader::rounded(a[block][i]);
        }
        UNROLLED_FOR (int column = 0; column < WARP_COLUMNS; column += 16) {
            u32 b[4];
            RightLoader::read(b, base + right_slot(slot), warp_column + column, depth);
            UNROLLED_FOR (int i = 0; i < 4; i++)
                b[i] = RightLoader::rounded(b[i]);
            UNROLLED_FOR (int block = 0; block < BLOCKS; block++) {
                mma<Operand>(&sums[block][column / 2], a[block], b[0], b[2]);
                mma<Operand>(&sums[block][column / 2 + 4], a[block], b[1], b[3]);
            }
        }
    }
}

// Adds the sums of the other parts of the depth to those of part 0, through the ring's memory.
DEVICE void gather_sums(Sums &sums, u32 part) {
    constexpr int PART_THREADS = THREADS / DEPTH_WARPS, COUNT = WARP_COLUMNS / 2;
    const auto place = [](u32 sender, int i) -> Sum & {
        return (
            (Sum *)dynamic_shared())[((sender - 1) * BLOCKS * COUNT + i) * PART_THREADS + threadIdx.x % PART_THREADS];
    };
    __syncthreads();
    if (part > 0)
        UNROLLED_FOR (int i = 0; i < BLOCKS * COUNT; i++)
            place(part, i) = sums[i / COUNT][i % COUNT];
    __syncthreads();
    if (part == 0)
        UNROLLED_FOR (int sender = 1; sender < DEPTH_WARPS; sender++)
            UNROLLED_FOR (int i = 0; i < BLOCKS * COUNT; i++)
                sums[i / COUNT][i % COUNT] += place(sender, i);
}

KERNEL(THREADS) gemm(GRID_CONSTANT Args args) {
    const u32 warp = threadIdx.x / 32, part = warp / (ROW_WARPS * COLUMN_WARPS);
    const u32 warp_row = warp % ROW_WARPS * WARP_ROWS, warp_column = warp / ROW_WARPS % COLUMN_WARPS * WARP_COLUMNS;
    const Index column_tiles = divide_up<Index>(COLUMNS, TILE_COLUMNS), row_tiles = divide_up<Index>(ROWS, TILE_ROWS);
    const Index tile = blockIdx.x, batch = tile / column_tiles / row_tiles;
    const Index row = (ROWS_FIRST ? tile % row_tiles : tile / column_tiles % row_tiles) * TILE_ROWS;
    const Index column = (ROWS_FIRST ? tile / row_tiles % column_tiles : tile % column_tiles) * TILE_COLUMNS;
    const Index steps = divide_up<Index>(DEPTH, STEP_DEPTH);
    LeftLoader left;
    RightLoader right;
    Epilogue<Result, BLOCKS, 16, WARP_COLUMNS> epilogue(args, batch, row + warp_row, column + warp_column);

    // Weights do not depend on the previous kernel, so they load while it still runs.
    epilogue.fetch_early_constants();
    if (!PACKED)
        pdl_wait();
    for (int step = 0; step < STAGES - 1 && step < steps; step++) {
        right.begin(args, batch, column, COLUMNS, step, right_slot(step));
        right.end(right_slot(step));
    }
    pdl_wait();
    if (!LATE_TRIGGER)
        pdl_trigger();
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; step++) {
        if (step < steps) {
            left.begin(args, batch, row, ROWS, step, left_slot(step));
            left.end(left_slot(step));
        }
        commit_copies();
    }
    epilogue.fetch_early_inputs();

    Sums sums = {};
    u32 slot = 0, free_slot = STAGES - 1;
#pragma unroll 1
    for (Index step = 0; step < steps; step++) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        const Index ahead = step + STAGES - 1;
        if (ahead < steps) {
            left.begin(args, batch, row, ROWS, ahead, left_slot(free_slot));
            right.begin(args, batch, column, COLUMNS, ahead, right_slot(free_slot));
        }
        commit_copies();
        multiply_slice(sums, slot, warp_row, warp_column, part);
        if (ahead < steps) {
            left.end(left_slot(free_slot));
            right.end(right_slot(free_slot));
        }
        free_slot = slot;
        slot = slot + 1 == STAGES ? 0 : slot + 1;
    }
    if (LATE_TRIGGER)
        pdl_trigger();
    if (DEPTH_WARPS > 1)
        gather_sums(sums, part);
    if (part == 0)
        epilogue.run(sums);
}
