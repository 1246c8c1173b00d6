// The epilogue of a group whose anchor a library has run, into the workspace. Each thread takes WIDTH elements.
#include "prelude.cuh"

KERNEL(THREADS) finish(GRID_CONSTANT Args args, const Raw *raw) {
    let_next_kernel_start();
    wait_for_inputs();
    const Index piece = (Index)blockIdx.x * THREADS + (Index)threadIdx.x;
    if (piece >= PIECES)
        return;
    const Vector<Raw, WIDTH> stored = ((const Vector<Raw, WIDTH> *)raw)[piece];
    decltype(widen(stored.at[0])) values[WIDTH];
    UNROLL for (int i = 0; i < WIDTH; i++) values[i] = widen(stored.at[i]);
    finish_piece(args, piece / PIECES_PER_ROW, piece % PIECES_PER_ROW, values);
}
