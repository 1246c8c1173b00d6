// Takes sums from the tensor cores' registers through a group's epilogue to memory.
//
// Packed weights have their columns so ordered that a thread ends up with RUN neighbouring columns of a row, and four
// threads with 4 * RUN. So its loads and stores are whole vectors, with no trip through shared memory.
#pragma once

#include "ptx/mma.cuh"

// Layer, from epilogue_define, has finish() for a piece of WIDTH columns, and each_fetch() for the vectors it reads.
//
// A warp has ROW_BLOCKS blocks of 16 rows, each BLOCK_STRIDE rows after the last, and WARP_N columns. It works in
// passes of one run in two rows. The first EARLY_FETCHES passes are fetched before the products, to hide the latency.
// The others are fetched as the passes before them free their registers.
template <typename Layer, int ROW_BLOCKS, int BLOCK_STRIDE, int WARP_N> struct Epilogue {
    static constexpr int RUN = Layer::RUN, WIDTH = Layer::WIDTH, PIECES = RUN / WIDTH;
    static constexpr int RUNS = WARP_N / (4 * RUN), PASSES = ROW_BLOCKS * RUNS;
    static constexpr int EARLY = Layer::EARLY_FETCHES < PASSES ? Layer::EARLY_FETCHES : PASSES;
    typedef typename Layer::Accumulator Accumulators[ROW_BLOCKS][WARP_N / 2];
    const Args &args;
    const Index batch, first_row, first_piece;
    typename Layer::Fetched fetched[PASSES][2][PIECES];

    DEVICE Epilogue(const Args &args, Index batch, Index warp_row, Index warp_column)
        : args(args), batch(batch), first_row(warp_row + threadIdx.x % 32 / 4),
          first_piece(warp_column / WIDTH + threadIdx.x % 4 * PIECES) {}

    static DEVICE int row_in(int pass, int half) { return pass / RUNS * BLOCK_STRIDE + half * 8; }
    static DEVICE int piece_in(int pass, int i) { return pass % RUNS * 4 * PIECES + i; }
    DEVICE bool has_row(Index row) const { return Layer::WHOLE_ROWS || row < SHAPE_M; }
    DEVICE bool has_piece(Index piece) const { return Layer::WHOLE_COLUMNS || piece < Layer::pieces(args); }

    template <typename T, int N> static DEVICE void load(Packed<T, N> &to, const T *from) { to = load_packed<N>(from); }

    // Beyond an edge it takes the first row or piece instead, which needs no branch.
    template <typename Visit>
    DEVICE void each_fetch(Index row, Index piece, typename Layer::Fetched &into, Visit visit) {
        Layer::each_fetch(args, batch, has_row(row) ? row : 0, has_piece(piece) ? piece : 0, into, visit);
    }

    template <bool CONSTANTS, bool INPUTS> DEVICE void fetch(int pass) {
        UNROLLED_FOR (int i = 0; i < 2 * PIECES; i++) {
            each_fetch(first_row + row_in(pass, i / PIECES), first_piece + piece_in(pass, i % PIECES),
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
    DEVICE void fetch_early_inputs() {
        UNROLLED_FOR (int pass = 0; pass < EARLY; pass++) {
            fetch<false, true>(pass);
        }
    }

    // Starts to bring the inputs of the warp's rows, in this many columns, into the L2 cache.
    DEVICE void prefetch_inputs(int columns) {
        constexpr int LINE = 32; // columns; the four threads of a row take a line each
        const Index piece = first_piece + threadIdx.x % 4 * (LINE / WIDTH - PIECES);
        UNROLLED_FOR (int i = 0; i < 2 * ROW_BLOCKS; i++) {
            for (int column = 0; column < columns; column += 4 * LINE) {
                typename Layer::Fetched unused;
                if (column + threadIdx.x % 4 * LINE < columns)
                    each_fetch(first_row + row_in(i / 2 * RUNS, i % 2), piece + column / WIDTH, unused,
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
        return !LAST_RUNS ? PASSES : first % RUNS ? first - LAST_RUNS + RUNS : first + LAST_RUNS;
    }

    template <int FIRST, int END, typename Hold> DEVICE void run_stretch(const Accumulators &sums, Hold hold) {
        typename Layer::Narrowed narrowed[2 * PIECES * (END - FIRST)];
        UNROLLED_FOR (int pass = FIRST; pass < END; pass++) {
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                typename Layer::Accumulator values[RUN];
                UNROLLED_FOR (int j = 0; j < RUN; j++) {
                    values[j] = sums[pass / RUNS][pass % RUNS * 2 * RUN + j / 2 * 4 + half * 2 + j % 2];
                }
                UNROLLED_FOR (int i = 0; i < PIECES; i++) {
                    const Index row = first_row + row_in(pass, half), piece = first_piece + piece_in(pass, i);
                    Layer::finish(args, narrowed[(2 * (pass - FIRST) + half) * PIECES + i], batch, row, piece,
                                  has_row(row) && has_piece(piece), values + i * WIDTH, fetched[pass][half][i],
                                  hold(threadIdx.x % 32 / 4 + row_in(pass, half),
                                       threadIdx.x % 4 * RUN + piece_in(pass, i) * WIDTH));
                }
            }
        }
        check_overflow<2 * PIECES *(END - FIRST)>(args, narrowed);
    }

    // In a chain, hold(row, column) is where a piece of the next layer's operand goes, by its place in the warp's tile.
    template <int FIRST = 0, typename Hold> DEVICE void run(const Accumulators &sums, Hold hold) {
        constexpr int END = end_of_stretch(FIRST);
        if (has_row(first_row + row_in(FIRST, 0)) && has_piece(first_piece + piece_in(FIRST, 0)))
            run_stretch<FIRST, END>(sums, hold);
        UNROLLED_FOR (int ahead = EARLY + 2 * FIRST; ahead < EARLY + 2 * END; ahead++) {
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
