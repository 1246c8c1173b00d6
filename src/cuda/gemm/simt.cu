// Any GEMM, on any GPU, without tensor cores. A block of 16 x 16 threads computes one tile.
//
// From the prelude: Accumulator; BATCH, SHAPE_M, SHAPE_N and SHAPE_K; TILE_M, TILE_N and TILE_K; OperandA and OperandB
// (see Loader); and finish(), which takes WIDTH columns.
#include "prelude.cuh"

constexpr int SIDE = 16, THREADS = SIDE * SIDE;

// Brings an operand's tile through registers into shared memory, where it lies as [depth][line].
// Operand::read gives PIECE neighbours: successive lines if ACROSS, else successive depths.
template <typename Operand, int LINES> struct Loader {
    static constexpr int PIECE = Operand::PIECE, PIECES = LINES * TILE_K / PIECE;
    static constexpr int MINE = (PIECES + THREADS - 1) / THREADS;
    static constexpr int PITCH = LINES + 4; // spreads the depths over the banks
    Accumulator values[MINE][PIECE];

    static DEVICE int line_of(int piece) { return Operand::ACROSS ? piece * PIECE % LINES : piece * PIECE / TILE_K; }
    static DEVICE int depth_of(int piece) { return Operand::ACROSS ? piece * PIECE / LINES : piece * PIECE % TILE_K; }

    DEVICE void load(const Args &args, Index batch, Index first_line, Index lines, Index first_depth) {
        UNROLLED_FOR (int i = 0; i < MINE; i++) {
            const int piece = threadIdx.x + i * THREADS;
            const Index line = first_line + line_of(piece), depth = first_depth + depth_of(piece);
            UNROLLED_FOR (int j = 0; j < PIECE; j++)
                values[i][j] = 0;
            if (piece < PIECES && line < lines && depth < SHAPE_K)
                Operand::read(args, batch, line, depth, values[i]);
        }
    }

    DEVICE void store(Accumulator *tile) const {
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
    static DEVICE void read(Accumulator (&to)[COUNT], const Accumulator *lines, int thread) {
        UNROLLED_FOR (int i = 0; i < COUNT; i += RUN) {
            const Vector<Accumulator, RUN> run = *(const Vector<Accumulator, RUN> *)(lines + line(thread, i));
            UNROLLED_FOR (int j = 0; j < RUN; j++)
                to[i + j] = run.at[j];
        }
    }
};

KERNEL(THREADS) gemm(GRID_CONSTANT Args args) {
    typedef ThreadTile<TILE_M> Rows;
    typedef ThreadTile<TILE_N> Columns;
    Loader<OperandA, TILE_M> loader_a;
    Loader<OperandB, TILE_N> loader_b;
    Accumulator *const a_tile = (Accumulator *)dynamic_shared(), *const b_tile = a_tile + TILE_K * loader_a.PITCH;
    const int x = threadIdx.x % SIDE, y = threadIdx.x / SIDE;
    const Index column_tiles = divide_up<Index>(SHAPE_N, TILE_N), row_tiles = divide_up<Index>(SHAPE_M, TILE_M);
    const Index tile = blockIdx.x, batch = tile / column_tiles / row_tiles;
    const Index first_row = tile / column_tiles % row_tiles * TILE_M, first_column = tile % column_tiles * TILE_N;
    pdl_wait();

    Accumulator sums[Rows::COUNT][Columns::COUNT] = {};
    loader_a.load(args, batch, first_row, SHAPE_M, 0);
    loader_b.load(args, batch, first_column, SHAPE_N, 0);
    for (Index depth = 0; depth < SHAPE_K; depth += TILE_K) {
        loader_a.store(a_tile);
        loader_b.store(b_tile);
        __syncthreads();
        loader_a.load(args, batch, first_row, SHAPE_M, depth + TILE_K);
        loader_b.load(args, batch, first_column, SHAPE_N, depth + TILE_K);
        UNROLLED_FOR (int k = 0; k < TILE_K; k++) {
            Accumulator a[Rows::COUNT], b[Columns::COUNT];
            Rows::read(a, a_tile + k * loader_a.PITCH, y);
            Columns::read(b, b_tile + k * loader_b.PITCH, x);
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
            if (row < SHAPE_M && column < SHAPE_N)
                finish(args, batch, row, column / WIDTH, &sums[i][j]);
        }
    }
}
