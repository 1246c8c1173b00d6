// Any product, on any GPU, without tensor cores. A block of 16 x 16 threads computes one tile.
//
// From the prelude: Sum; BATCH, ROWS, COLUMNS and DEPTH; TILE_ROWS, TILE_COLUMNS and TILE_DEPTH; Left and Right (see
// Loader); and finish(), which takes WIDTH columns.
#include "prelude.cuh"

constexpr int SIDE = 16, THREADS = SIDE * SIDE;

// Brings an operand's tile through registers into shared memory, where it lies as [depth][line].
// Operand::read gives PIECE neighbours: successive lines if ACROSS, else successive depths.
template <typename Operand, int LINES> struct Loader {
    static constexpr int PIECE = Operand::PIECE, PIECES = LINES * TILE_DEPTH / PIECE;
    static constexpr int MINE = (PIECES + THREADS - 1) / THREADS;
    static constexpr int PITCH = LINES + 4; // spreads the depths over the banks
    Sum values[MINE][PIECE];

    static DEVICE int line_of(int piece) {
        return Operand::ACROSS ? piece * PIECE % LINES : piece * PIECE / TILE_DEPTH;
    }
    static DEVICE int depth_of(int piece) {
        return Operand::ACROSS ? piece * PIECE / LINES : piece * PIECE % TILE_DEPTH;
    }

    DEVICE void load(const Args &args, Index batch, Index first_line, Index lines, Index first_depth) {
        UNROLLED_FOR (int i = 0; i < MINE; i++) {
            const int piece = threadIdx.x + i * THREADS;
            const Index line = first_line + line_of(piece), depth = first_depth + depth_of(piece);
            UNROLLED_FOR (int j = 0; j < PIECE; j++)
                values[i][j] = 0;
            if (piece < PIECES && line < lines && depth < DEPTH)
                Operand::read(args, batch, line, depth, values[i]);
        }
    }

    DEVICE void store(Sum *tile) const {
        UNROLLED_FOR (int i = 0; i < MINE; i++) {
            const int piece = threadIdx.x + i * THREADS;
            if (piece < PIECES)
                UNROLLED_FOR (int j = 0; j < PIECE; j++)
                    tile[depth_of(piece) * PITCH + line_of(piece) + j * (Operand::ACROSS ? 1 : PITCH)] = values[i][j];
        }
    }
};

// A thread's lines of a tile: runs of neighbours, which it reads at once.
template <int LINES> struct ThreadTile {
    static constexpr int COUNT = LINES / SIDE, RUN = COUNT < 4 ? COUNT : 4;
    static DEVICE int line(int thread, int i) { return (i / RUN * SIDE + thread) * RUN + i % RUN; }
    static DEVICE void read(Sum (&to)[COUNT], const Sum *lines, int thread) {
        UNROLLED_FOR (int i = 0; i < COUNT; i += RUN) {
            const Vector<Sum, RUN> run = *(const Vector<Sum, RUN> *)(lines + line(thread, i));
            UNROLLED_FOR (int j = 0; j < RUN; j++)
                to[i + j] = run.at[j];
        }
    }
};

KERNEL(THREADS) gemm(GRID_CONSTANT Args args) {
    typedef ThreadTile<TILE_ROWS> Rows;
    typedef ThreadTile<TILE_COLUMNS> Columns;
    Loader<Left, TILE_ROWS> left;
    Loader<Right, TILE_COLUMNS> right;
    Sum *const left_tile = (Sum *)dynamic_shared(), *const right_tile = left_tile + TILE_DEPTH * left.PITCH;
    const int x = threadIdx.x % SIDE, y = threadIdx.x / SIDE;
    const Index column_tiles = divide_up<Index>(COLUMNS, TILE_COLUMNS), row_tiles = divide_up<Index>(ROWS, TILE_ROWS);
    const Index tile = blockIdx.x, batch = tile / column_tiles / row_tiles;
    const Index first_row = tile / column_tiles % row_tiles * TILE_ROWS,
                first_column = tile % column_tiles * TILE_COLUMNS;
    pdl_wait();

    Sum sums[Rows::COUNT][Columns::COUNT] = {};
    left.load(args, batch, first_row, ROWS, 0);
    right.load(args, batch, first_column, COLUMNS, 0);
    for (Index depth = 0; depth < DEPTH; depth += TILE_DEPTH) {
        left.store(left_tile);
        right.store(right_tile);
        __syncthreads();
        left.load(args, batch, first_row, ROWS, depth + TILE_DEPTH);
        right.load(args, batch, first_column, COLUMNS, depth + TILE_DEPTH);
        UNROLLED_FOR (int k = 0; k < TILE_DEPTH; k++) {
            Sum a[Rows::COUNT], b[Columns::COUNT];
            Rows::read(a, left_tile + k * left.PITCH, y);
            Columns::read(b, right_tile + k * right.PITCH, x);
            UNROLLED_FOR (int i = 0; i < Rows::COUNT; i++)
                UNROLLED_FOR (int j = 0; j < Columns::COUNT; j++)
                    sums[i][j] += a[i] * b[j];
        }
        __syncthreads();
    }
    pdl_trigger();

    UNROLLED_FOR (int i = 0; i < Rows::COUNT; i++) {
        UNROLLED_FOR (int j = 0; j < Columns::COUNT; j += WIDTH) {
            const Index row = first_row + Rows::line(y, i), column = first_column + Columns::line(x, j);
            if (row < ROWS && column < COLUMNS)
                finish(args, batch, row, column / WIDTH, &sums[i][j]);
        }
    }
}
