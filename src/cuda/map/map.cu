// Maps, views and pools. Each thread makes one tile of the outputs, and a few more make the elements left over.
// Where their number depends on a length, the grid may be too small for it.
#include "prelude.cuh" // THREADS, TILES, LEFT_OVER, ITEMS, HAS_LENGTHS, make_tile(), make_element()

KERNEL(THREADS) map(GRID_CONSTANT Args args) {
    Index item = (Index)blockIdx.x * THREADS + threadIdx.x;
    pdl_wait();
    pdl_trigger();
    do {
        if (item < TILES)
            make_tile(args, item);
#ifdef LEFT_OVER
        else if (item - TILES < LEFT_OVER)
            make_element(args, item - TILES);
#endif
    } while (HAS_LENGTHS && (item += (Index)gridDim.x * THREADS) < ITEMS);
}
