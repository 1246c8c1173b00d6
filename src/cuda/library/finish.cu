// The epilogue of a group whose anchor a library has run, into the workspace. Each thread takes WIDTH elements.
#include "prelude.cuh"

#if RAW_MAY_OVERFLOW
// The library has rounded to float16, where an overflow looks like an infinity that float32 would give too.
__noinline__ __device__ float sum_again(const Args &args, Index line, Index place) {
    const Index batch = IS_CONV ? place / SHAPE_N : line / SHAPE_M;
    float sum = 0, x, weight;
#pragma unroll 1
    for (Index depth = 0; depth < SHAPE_K; depth++) {
        read_term(args, batch, line % SHAPE_M, place % SHAPE_N, depth, x, weight);
        sum += x * weight;
    }
    return sum;
}
#endif

KERNEL(THREADS) finish(GRID_CONSTANT Args args, const Raw *raw) {
    pdl_wait();
    pdl_trigger();
    const Index piece = (Index)blockIdx.x * THREADS + (Index)threadIdx.x;
    if (piece >= PIECES)
        return;
    const Vector<Raw, WIDTH> stored = ((const Vector<Raw, WIDTH> *)raw)[piece];
    decltype(widen(stored.at[0])) values[WIDTH];
    UNROLLED_FOR (int i = 0; i < WIDTH; i++)
        values[i] = widen(stored.at[i]);
#if RAW_MAY_OVERFLOW
    UNROLLED_FOR (int i = 0; i < WIDTH; i++) {
        if (fabsf(values[i]) > 65504)
            values[i] = sum_again(args, piece / PIECES_PER_ROW, piece % PIECES_PER_ROW * WIDTH + i);
    }
#endif
    finish_piece(args, piece / PIECES_PER_ROW, piece % PIECES_PER_ROW, values);
}
