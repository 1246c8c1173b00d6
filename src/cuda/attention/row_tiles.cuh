// For the attention kernels in which all THREADS of a block copy its operands, and which have TILE_ROWS rows in it.
#pragma once

#include "attention/softmax.cuh"

// Starts copying LENGTH elements from row_at(row) into each of the first `rows`. The rest of the tile becomes zero.
template <int LENGTH, typename T, int HEIGHT, int PITCH, typename RowAt>
DEVICE void copy_tile(T (&tile)[HEIGHT][PITCH], Index rows, RowAt row_at) {
    constexpr int PIECES = PITCH / STEP * STEP / COPIED_ELEMENTS;
    UNROLLED_FOR (int first = 0; first < HEIGHT * PIECES; first += THREADS) {
        const u32 piece = first + threadIdx.x, row = piece / PIECES, column = piece % PIECES * COPIED_ELEMENTS;
        const bool exists = (Index)row < rows && (LENGTH % 16 == 0 || column < LENGTH);
        if (HEIGHT * PIECES % THREADS == 0 || row < HEIGHT)
            copy_async<COPIED_ELEMENTS * sizeof(Operand)>(shared_address(&tile[row][column]), row_at(row) + column,
                                                          exists);
    }
}

// The rows of one block: queries of all the heads that share one key head.
struct RowTile {
    Index batch, key_head, sharers, first_row, all_rows;

    DEVICE RowTile(const Args &args, u32 number) : sharers(HEADS / KEY_HEADS), all_rows(QUERIES * sharers) {
        const Index tiles = divide_up<Index>(all_rows, TILE_ROWS);
        batch = number / tiles / KEY_HEADS;
        key_head = number / tiles % KEY_HEADS;
        first_row = (tiles - 1 - number % tiles) * TILE_ROWS; // causal rows see more keys the later they are
    }

    DEVICE Row row(Index within) const {
        const Index row = min(first_row + within, all_rows - 1);
        return {batch, key_head * sharers + row % sharers, row / sharers, first_row + within < all_rows};
    }
};

typedef Softmax<HAS_BIAS || IS_CAPPED ? NATURAL_SCORES : RAW_SCORES> RowSoftmax;

// Turns the products of a warp's 16 rows into weights, and fades the results to suit them.
template <int COUNT, int SUMS, typename Biases>
DEVICE void weigh_keys(const Args &args, const Row (&rows)[2], Index first_query, Index first_key, bool is_first,
                       const Biases &biases, RowSoftmax &softmax, float (&scores)[COUNT], float (&results)[SUMS]) {
    check_scores(args, rows, first_query, first_key, scores);
#if HAS_BIAS || IS_CAPPED
    UNROLLED_FOR (int i = 0; i < COUNT; i++)
        scores[i] = biased(scores[i], SCALE, biases[i]);
#endif
    hide_unseen(args, rows, first_query, first_key, scores);
    if (is_first || softmax.are_outgrown(scores)) {
        softmax.move_bases(scores);
        softmax.fade(results);
    }
    softmax.weigh<0, COUNT>(scores);
}
