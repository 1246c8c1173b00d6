// GEMV, and any GEMM with so few rows that its time goes into reading B. A warp computes TILE_M rows of a column.
//
// From the prelude: Accumulator; BATCH, SHAPE_M, SHAPE_N and SHAPE_K; TILE_M and WARPS; OperandA and OperandB, whose
// read() gives PIECE successive depths; EARLY, the number of a lane's pieces of weights that it reads before the
// previous kernel ends; and finish().
#include "prelude.cuh"

constexpr int PIECE = OperandB::PIECE, STRIDE = 32 * PIECE;

KERNEL(WARPS * 32) gemm(GRID_CONSTANT Args args) {
    const int lane = threadIdx.x % 32;
    const Index column_tiles = divide_up<Index>(SHAPE_N, WARPS), row_tiles = divide_up<Index>(SHAPE_M, TILE_M);
    const Index tile = blockIdx.x, batch = tile / column_tiles / row_tiles;
    const Index first_row = tile / column_tiles % row_tiles * TILE_M;
    const Index column = tile % column_tiles * WARPS + threadIdx.x / 32;
    const Index end = column < SHAPE_N ? SHAPE_K : 0;

    Accumulator early[EARLY + 1][PIECE];
    UNROLLED_FOR (int i = 0; i < EARLY; i++)
        if (lane * PIECE + i * STRIDE < end)
            OperandB::read(args, batch, column, lane * PIECE + i * STRIDE, early[i]);
    pdl_wait();
    pdl_trigger();

    Accumulator sums[TILE_M] = {};
    const auto add = [&](Index depth, const Accumulator *b) {
        UNROLLED_FOR (int row = 0; row < TILE_M; row++) {
            Accumulator a[PIECE];
            OperandA::read(args, batch, first_row + row < SHAPE_M ? first_row + row : first_row, depth, a);
            UNROLLED_FOR (int j = 0; j < PIECE; j++)
                sums[row] += a[j] * b[j];
        }
    };
    UNROLLED_FOR (int i = 0; i < EARLY; i++)
        if (lane * PIECE + i * STRIDE < end)
            add(lane * PIECE + i * STRIDE, early[i]);
#pragma unroll 4
    for (Index depth = lane * PIECE + EARLY * STRIDE; depth < end; depth += STRIDE) {
        Accumulator b[PIECE];
        OperandB::read(args, batch, column, depth, b);
        add(depth, b);
    }

    Accumulator mine = 0;
    UNROLLED_FOR (int row = 0; row < TILE_M; row++) {
        UNROLLED_FOR (int distance = 16; distance; distance /= 2)
            sums[row] += __shfl_xor_sync(~0U, sums[row], distance);
        mine = lane == row ? sums[row] : mine;
    }
    if (lane < TILE_M && first_row + lane < SHAPE_M && column < SHAPE_N)
        finish(args, batch, first_row + lane, column, &mine);
}
