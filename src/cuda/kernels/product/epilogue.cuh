// Takes sums from the tensor cores' registers through a group's epilogue to memory.
//
// Packed weights have their columns so ordered that a thread ends up with RUN neighbouring columns of a row, and four
// threads with 4 * RUN. So its loads and stores are whole vectors, with no trip through shared memory.
//
// From the prelude: RUN; finish(), which takes WIDTH columns; Fetched, the vectors that it reads; fetch_constants() and
// fetch_inputs(), which load those; and EARLY_FETCHES.
#pragma once

// For a warp that has ROW_BLOCKS blocks of 16 rows, each BLOCK_STRIDE rows after the last, and WARP_COLUMNS columns.
// It works in passes of one run in two rows. The first EARLY_FETCHES passes are fetched before the products, to hide
// the latency. The others are fetched as the passes before them free their registers.
template <int ROW_BLOCKS, int BLOCK_STRIDE, int WARP_COLUMNS> struct Epilogue {
    static constexpr int RUNS = WARP_COLUMNS / (4 * RUN), PASSES = ROW_BLOCKS * RUNS, PIECES = RUN / WIDTH;
    static constexpr int EARLY = EARLY_FETCHES < PASSES ? EARLY_FETCHES : PASSES;
    const Args &args;
    const Index batch, first_row, first_piece;
    Fetched fetched[PASSES][2][PIECES];

    DEVICE Epilogue(const Args &args, Index batch, Index warp_row, Index warp_column)
        : args(args), batch(batch), first_row(warp_row + threadIdx.x % 32 / 4),
          first_piece(warp_column / WIDTH + threadIdx.x % 4 * PIECES) {}

    DEVICE Index row_of(int pass, int half) const { return first_row + (pass / RUNS * BLOCK_STRIDE + half * 8); }
    DEVICE Index piece_of(int pass, int i) const { return first_piece + (pass % RUNS * 4 * PIECES + i); }
    DEVICE bool has_row(Index row) const { return WHOLE_ROW_TILES || row < ROWS; }
    DEVICE bool has_piece(Index piece) const { return WHOLE_COLUMN_TILES || piece < COLUMNS / WIDTH; }

    // Beyond an edge it fetches the first row or piece instead, which takes no branch.
    template <bool CONSTANTS, bool INPUTS> DEVICE void fetch(int pass) {
        UNROLL for (int half = 0; half < 2; half++) {
            UNROLL for (int i = 0; i < PIECES; i++) {
                const Index row = has_row(row_of(pass, half)) ? row_of(pass, half) : 0;
                const Index piece = has_piece(piece_of(pass, i)) ? piece_of(pass, i) : 0;
                if (CONSTANTS)
                    fetch_constants(args, batch, row, piece, fetched[pass][half][i]);
                if (INPUTS)
                    fetch_inputs(args, batch, row, piece, fetched[pass][half][i]);
            }
        }
    }

    DEVICE void fetch_early_constants() { UNROLL for (int pass = 0; pass < EARLY; pass++) fetch<true, false>(pass); }
    DEVICE void fetch_early_inputs() { UNROLL for (int pass = 0; pass < EARLY; pass++) fetch<false, true>(pass); }

    DEVICE void run(const Sum (&sums)[ROW_BLOCKS][WARP_COLUMNS / 2]) {
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            UNROLL for (int half = 0; half < 2; half++) {
                Sum values[RUN];
                UNROLL for (int j = 0; j < RUN; j++) values[j] =
                    sums[pass / RUNS][pass % RUNS * 2 * RUN + j / 2 * 4 + half * 2 + j % 2];
                UNROLL for (int i = 0; i < PIECES; i++) if (has_row(row_of(pass, half)) && has_piece(piece_of(pass, i)))
                    finish(args, batch, row_of(pass, half), piece_of(pass, i), values + i * WIDTH,
                           fetched[pass][half][i]);
            }
            UNROLL for (int ahead = EARLY + 2 * pass; ahead < EARLY + 2 * pass + 2; ahead++) if (ahead < PASSES)
                fetch<true, true>(ahead);
        }
    }
};
