// Takes sums from the tensor cores' registers through a group's epilogue to memory.
//
// Packed weights have their columns so ordered that a thread ends up with RUN neighbouring columns of a row, and four
// threads with 4 * RUN. So its loads and stores are whole vectors, with no trip through shared memory. For a span of
// cuda/gemm/trailers.h, RUN covers all of the thread's runs in it.
#pragma once

#include "ptx/mma.cuh"

// A thread's rows in a tile of a matrix, where each block of 16 starts BLOCK_STRIDE rows after the last.
template <int BLOCK_STRIDE> struct MatrixRows {
    Index warp_row;

    DEVICE MatrixRows(Index warp_row) : warp_row(warp_row) {}
    DEVICE Index at(const Args &, int block, int half) const {
        return warp_row + (Index)(threadIdx.x % 32 / 4) + (block * BLOCK_STRIDE + half * 8);
    }
    DEVICE bool has(const Args &args, int block, int half) const { return at(args, block, half) < SHAPE_M; }
    // If not, the warp has none of the later blocks either.
    DEVICE bool warp_has(const Args &args, int block) const { return warp_row + block * BLOCK_STRIDE < SHAPE_M; }
};

// Layer, from epilogue_define, has finish() for a piece of WIDTH columns, each_fetch() and each_staged() for the
// vectors it reads, and load_row() for the ROW_VALUES that all pieces of a row share.
//
// A warp has ROW_BLOCKS blocks of 16 Rows, and WARP_N columns. It works in passes of one run in two rows. The first
// EARLY_FETCHES passes are fetched before the products, to hide the latency. The others are fetched as the passes
// before them free their registers.
template <typename Layer, int ROW_BLOCKS, typename Rows, int WARP_N> struct Epilogue {
    static constexpr int RUN = Layer::RUN, WIDTH = Layer::WIDTH, PIECES = RUN / WIDTH;
    static constexpr int RUNS = WARP_N / (4 * RUN), PASSES = ROW_BLOCKS * RUNS;
    static constexpr int EARLY = Layer::EARLY_FETCHES < PASSES ? Layer::EARLY_FETCHES : PASSES;
    static constexpr int ROW_VALUES = Layer::ROW_VALUES;
    typedef typename Layer::Accumulator Accumulators[ROW_BLOCKS][WARP_N / 2];
    const Args &args;
    const Rows rows;
    const Index batch, first_piece;
    typename Layer::Fetched fetched[PASSES][2][PIECES];
    // One piece's constants in shared memory. The gap puts neighbours in other banks.
    struct StagedPiece {
        typename Layer::Staged vectors;
        char gap[16];
    };
    const StagedPiece *staged = nullptr; // that of the thread's first piece
    float own_rows[(ROW_BLOCKS + 1) / 2][ROW_VALUES + !ROW_VALUES], row_values[ROW_BLOCKS][2][ROW_VALUES + !ROW_VALUES];

    DEVICE Epilogue(const Args &args, Index batch, Rows rows, Index warp_column)
        : args(args), rows(rows), batch(batch), first_piece(warp_column / WIDTH + threadIdx.x % 4 * PIECES) {}

    static DEVICE int piece_in(int pass, int i) { return pass % RUNS * 4 * PIECES + i; }
    DEVICE bool has_row(int block, int half) const { return Layer::WHOLE_ROWS || rows.has(args, block, half); }
    DEVICE bool has_piece(Index piece) const { return Layer::WHOLE_COLUMNS || piece < Layer::pieces(args); }
    // Beyond an edge it takes the first row instead, which needs no branch.
    DEVICE Index safe_row(int block, int half) const { return has_row(block, half) ? rows.at(args, block, half) : 0; }

    // The four threads that have the same rows take one each. It starts the loads, and returns what computes from them.
    template <int BLOCK = 0> DEVICE auto load_rows() {
        const int own = BLOCK + (BLOCK + 1 < ROW_BLOCKS ? threadIdx.x / 2 % 2 : 0);
        const auto compute = Layer::load_row(args, batch, safe_row(own, threadIdx.x % 2));
        if constexpr (BLOCK + 2 < ROW_BLOCKS)
            load_rows<BLOCK + 2>()();
        return [=] { compute(own_rows[BLOCK / 2]); };
    }
    // From an epilogue of other columns of the same rows.
    DEVICE void take_rows(const Epilogue &other) { memcpy(own_rows, other.own_rows, sizeof own_rows); }
    DEVICE void share_rows(int block) {
        UNROLLED_FOR (int i = 0; i < 2 * ROW_VALUES; i++)
            row_values[block][i % 2][i / 2] = __shfl_sync(~0U, own_rows[block / 2][i / 2], block % 2 * 2 + i % 2, 4);
    }

    template <typename T, int N> static DEVICE void load(Packed<T, N> &to, const T *from) { to = load_packed<N>(from); }

    template <typename Visit>
    DEVICE void each_fetch(int block, int half, Index piece, typename Layer::Fetched &into, Visit visit) {
        Layer::each_fetch(args, batch, safe_row(block, half), has_piece(piece) ? piece : 0, into, visit);
    }

    template <bool CONSTANTS, bool INPUTS> DEVICE void fetch(int pass) {
        UNROLLED_FOR (int i = 0; i < 2 * PIECES; i++) {
            each_fetch(pass / RUNS, i / PIECES, first_piece + piece_in(pass, i % PIECES),
                       fetched[pass][i / PIECES][i % PIECES], [](auto &vector, const auto *from, bool is_constant) {
                           if (is_constant ? CONSTANTS : INPUTS)
                               load(vector, from);
                       });
        }
    }

    DEVICE void fetch_early_constants() {
        UNROLLED_FOR (int pass = 0; pass < EARLY; pass++) {
            fetch<true, false>(pass);
        }
    }
    // Without ROWS, the caller sees to those.
    template <bool ROWS = true> DEVICE void fetch_early_inputs() {
        UNROLLED_FOR (int pass = 0; pass < EARLY; pass++) {
            fetch<false, true>(pass);
        }
        if constexpr (ROWS && ROW_VALUES)
            load_rows()();
    }

    // Takes staged constants from `buffer`. If the warp `fills` that, it starts to, and wait_for_copies() and a barrier
    // must follow.
    DEVICE void stage_constants(char *buffer, bool fills) {
        StagedPiece *pieces = (StagedPiece *)buffer;
        staged = pieces + threadIdx.x % 4 * PIECES;
        for (int i = threadIdx.x % 32; fills && i < WARP_N / WIDTH; i += 32) {
            const Index piece = first_piece - threadIdx.x % 4 * PIECES + i;
            Layer::each_staged(args, batch, 0, has_piece(piece) ? piece : 0, pieces[i].vectors,
                               [](auto &vector, const void *from, bool) { copy_async(shared_address(&vector), from); });
        }
        if (fills)
            commit_copies();
    }

    // Starts to bring the inputs of the warp's rows, in this many columns, into the L2 cache.
    DEVICE void prefetch_inputs(int columns) {
        constexpr int LINE = 32; // columns; the four threads of a row take a line each
        const Index piece = first_piece + threadIdx.x % 4 * (LINE / WIDTH - PIECES);
        UNROLLED_FOR (int i = 0; i < 2 * ROW_BLOCKS; i++) {
            for (int column = 0; column < columns; column += 4 * LINE) {
                typename Layer::Fetched unused;
                if (column + threadIdx.x % 4 * LINE < columns)
                    each_fetch(i / 2, i % 2, piece + column / WIDTH, unused,
                               [](auto &, const void *from, bool is_constant) {
                                   if (!is_constant)
                                       prefetch_line(from);
                               });
            }
        }
    }
    DEVICE void prefetch_later_inputs() { prefetch_inputs(EARLY < PASSES ? WARP_N : 0); }

    // Passes go in stretches without a branch, each with one check for overflow. Results keep their registers until
    // then, so a stretch is one pass where later fetches need those. And the last tile skips its runs beyond the edge.
    static constexpr int end_of_stretch(int first) {
        constexpr int LAST_RUNS = (Layer::KNOWN_COLUMNS % WARP_N + 4 * RUN - 1) / (4 * RUN) % RUNS;
        if (EARLY < PASSES)
            return first + 1;
        // Else the compiler would keep one block's constants in registers for the next.
        if (Layer::STAGED && !LAST_RUNS)
            return first + RUNS;
        return !LAST_RUNS ? PASSES : first % RUNS ? first - LAST_RUNS + RUNS : first + LAST_RUNS;
    }

    template <int FIRST, int END, typename Hold> DEVICE void run_stretch(const Accumulators &sums, Hold hold) {
        typename Layer::Narrowed narrowed[2 * PIECES * (END - FIRST)];
        UNROLLED_FOR (int pass = FIRST; pass < END; pass++) {
            typename Layer::Staged constants[PIECES];
            UNROLLED_FOR (int i = 0; i < PIECES && Layer::STAGED; i++)
                constants[i] = staged[piece_in(pass, i)].vectors;
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                typename Layer::Accumulator values[RUN];
                UNROLLED_FOR (int j = 0; j < RUN; j++) {
                    values[j] = sums[pass / RUNS][pass % RUNS * 2 * RUN + j / 2 * 4 + half * 2 + j % 2];
                }
                UNROLLED_FOR (int i = 0; i < PIECES; i++) {
                    const Index row = rows.at(args, pass / RUNS, half), piece = first_piece + piece_in(pass, i);
                    Layer::finish(args, narrowed[(2 * (pass - FIRST) + half) * PIECES + i], batch, row, piece,
                                  has_row(pass / RUNS, half) && has_piece(piece), values + i * WIDTH,
                                  row_values[pass / RUNS][half], fetched[pass][half][i], constants[i],
                                  hold(pass / RUNS * 16 + threadIdx.x % 32 / 4 + half * 8,
                                       threadIdx.x % 4 * RUN + piece_in(pass, i) * WIDTH));
                }
            }
        }
        check_overflow<2 * PIECES *(END - FIRST)>(args, narrowed);
    }

    // In a chain, hold(row, column) is where a piece of the next layer's operand goes, by its place among the warp's.
    template <int FIRST = 0, typename Hold> DEVICE void run(const Accumulators &sums, Hold hold) {
        constexpr int END = end_of_stretch(FIRST);
        UNROLLED_FOR (int block = (FIRST + RUNS - 1) / RUNS; block * RUNS < END; block++)
            share_rows(block);
        if ((Layer::WHOLE_ROWS || rows.warp_has(args, FIRST / RUNS)) && has_piece(first_piece + piece_in(FIRST, 0)))
            run_stretch<FIRST, END>(sums, hold);
        UNROLLED_FOR (int ahead = EARLY + Layer::FETCH_RATE * FIRST; ahead < EARLY + Layer::FETCH_RATE * END; ahead++) {
            if (ahead < PASSES)
                fetch<true, true>(ahead);
        }
        if constexpr (END < PASSES)
            run<END>(sums, hold);
    }

    DEVICE void run(const Accumulators &sums) {
        run(sums, [](u32, u32) { return nullptr; });
    }
};
