// Expands packed weights into the workspace, for the product that follows.
#include "prelude.cuh" // THREADS, TURNS, PIECES, expand_piece()

template <int TURN = 0> DEVICE void expand_from(const Args &args) {
    if constexpr (TURN == TURNS) {
        pdl_wait();
        pdl_trigger();
    } else {
        // All the loads come before the wait, and the stores after it.
        const i64 piece = ((i64)blockIdx.x * TURNS + TURN) * THREADS + threadIdx.x;
        const auto store = expand_piece(args, (Index)smaller<i64>(piece, PIECES - 1), args.workspace);
        expand_from<TURN + 1>(args);
        if (piece < PIECES)
            store();
    }
}

KERNEL(THREADS) expand(GRID_CONSTANT Args args) { expand_from(args); }
