// A product with few rows, whose time goes into reading the right operand. A warp computes TILE_ROWS rows of a column.
//
// From the prelude: Sum; BATCH, ROWS, COLUMNS and DEPTH; TILE_ROWS and WARPS; Left and Right, whose read() gives PIECE
// successive depths; EARLY, the number of a lane's pieces of weights that it reads before the previous kernel ends;
// and finish().
#include "prelude.cuh"

constexpr int PIECE = Right::PIECE, STRIDE = 32 * PIECE;

KERNEL(WARPS * 32) gemm(GRID_CONSTANT Args args) {
    const int lane = threadIdx.x % 32;
    const Index column_tiles = divide_up<Index>(COLUMNS, WARPS), row_tiles = divide_up<Index>(ROWS, TILE_ROWS);
    const Index tile = blockIdx.x, batch = tile / column_tiles / row_tiles;
    const Index first_row = tile / column_tiles % row_tiles * TILE_ROWS;
    const Index column = tile % column_tiles * WARPS + threadIdx.x / 32;
    const Index end = column < COLUMNS ? DEPTH : 0;

    Sum early[EARLY + 1][PIECE];
    UNROLLED_FOR (int i = 0; i < EARLY; i++)
        if (lane * PIECE + i * STRIDE < end)
            Right::read(args, batch, column, lane * PIECE + i * STRIDE, early[i]);
    pdl_wait();
    pdl_trigger();

    Sum sums[TILE_ROWS] = {};
    const auto add = [&](Index depth, const Sum *right) {
        UNROLLED_FOR (int row = 0; row < TILE_ROWS; row++) {
            Sum left[PIECE];
            Left::read(args, batch, first_row + row < ROWS ? first_row + row : first_row, depth, left);
            UNROLLED_FOR (int j = 0; j < PIECE; j++)
                sums[row] += left[j] * right[j];
        }
    };
    UNROLLED_FOR (int i = 0; i < EARLY; i++)
        if (lane * PIECE + i * STRIDE < end)
            add(lane * PIECE + i * STRIDE, early[i]);
#pragma unroll 4
    for (Index depth = lane * PIECE + EARLY * STRIDE; depth < end; depth += STRIDE) {
        Sum right[PIECE];
        Right::read(args, batch, column, depth, right);
        add(depth, right);
    }

    Sum mine = 0;
    UNROLLED_FOR (int row = 0; row < TILE_ROWS; row++) {
        UNROLLED_FOR (int distance = 16; distance; distance /= 2)
            sums[row] += __shfl_xor_sync(~0U, sums[row], distance);
        mine = lane == row ? sums[row] : mine;
    }
    if (lane < TILE_ROWS && first_row + lane < ROWS && column < COLUMNS)
        finish(args, batch, first_row + lane, column, &mine);
}
