// Reductions over rows of any length: one pass for each phase of reductions that depend on earlier ones, then one for
// the outputs. With SPLITS > 1 several blocks share a row, each pass is a kernel, and partial results go through the
// workspace.
//
// From the prelude: ROW_TILES of ROW_WIDTH rows, STEPS, Totals, EACH_PHASE, EACH_REDUCTION, accumulate_N(),
// store_step() and store_rows().
#include "prelude.cuh"

struct RowPlace {
    Index tile;
    bool is_real; // threads past the end redo the last row without storing it, since the others wait for them
};

DEVICE RowPlace my_place(const Args &args) {
    const Index tile = (Index)blockIdx.x * ROW_THREADS + row_thread();
    return {smaller(tile, ROW_TILES - 1), tile < ROW_TILES};
}

#define FOR_MY_STEPS(step)                                                                             \
    _Pragma("unroll 4") for (Index step = blockIdx.y * COLUMN_THREADS + column_thread(); step < STEPS; \
                             step += SPLITS * COLUMN_THREADS)

template <typename T> DEVICE T &partial(const Args &args, int reduction, Index tile, int lane, int split) {
    return *(T *)((u64 *)args.workspace + (((i64)reduction * SPLITS + split) * ROW_TILES + tile) * ROW_WIDTH + lane);
}

// The site of across_row() must differ for each lane, so this unrolls by recursion.
template <int SITE, int LANE = 0, typename T, typename Combine>
DEVICE void share(T (&values)[ROW_WIDTH], Combine combine) {
    values[LANE] = across_row<SITE * ROW_WIDTH + LANE>(values[LANE], combine);
    if constexpr (LANE + 1 < ROW_WIDTH)
        share<SITE, LANE + 1>(values, combine);
}

// Makes `totals` whole for one phase: by a pass over the row if it is the CURRENT one, else from the partial results.
template <int PHASE, int CURRENT> DEVICE void run_phase(const Args &args, RowPlace place, Totals &totals) {
#define START(number, phase, T, identity, combine)                                                         \
    if constexpr (phase == PHASE) {                                                                        \
        UNROLLED_FOR (int lane = 0; lane < ROW_WIDTH; lane++) {                                            \
            T &total = totals.of##number[lane] = identity;                                                 \
            for (int split = column_thread(); PHASE != CURRENT && split < SPLITS; split += COLUMN_THREADS) \
                total = combine(total, partial<T>(args, number, place.tile, lane, split));                 \
        }                                                                                                  \
    }
#define ACCUMULATE(phase)                                                          \
    if constexpr (phase == PHASE && PHASE == CURRENT) {                            \
        FOR_MY_STEPS(step) { accumulate_##phase(args, place.tile, step, totals); } \
    }
#define FINISH(number, phase, T, identity, combine)                                               \
    if constexpr (phase == PHASE) {                                                               \
        share<number>(totals.of##number, [](T a, T b) { return combine(a, b); });                 \
        UNROLLED_FOR (int lane = 0; lane < ROW_WIDTH; lane++) {                                   \
            if (SPLITS > 1 && PHASE == CURRENT && place.is_real && column_thread() == 0)          \
                partial<T>(args, number, place.tile, lane, blockIdx.y) = totals.of##number[lane]; \
        }                                                                                         \
    }
    EACH_REDUCTION(START)
    EACH_PHASE(ACCUMULATE)
    EACH_REDUCTION(FINISH)
}

template <int STAGE, int PHASE = 0> DEVICE void run_phases(const Args &args, RowPlace place, Totals &totals) {
    if constexpr (PHASE <= STAGE && PHASE < PHASES) {
        run_phase<PHASE, (SPLITS > 1 ? STAGE : PHASE)>(args, place, totals);
        run_phases<STAGE, PHASE + 1>(args, place, totals);
    }
}

template <int STAGE> DEVICE void run_stage(const Args &args) {
    const RowPlace place = my_place(args);
    Totals totals;
    pdl_wait();
    pdl_trigger();
    run_phases<STAGE>(args, place, totals);
    if (STAGE < PHASES || !place.is_real)
        return;
    FOR_MY_STEPS(step) { store_step(args, place.tile, step, totals); }
    if (blockIdx.y == 0 && column_thread() == 0)
        store_rows(args, place.tile, totals);
}

KERNEL(THREADS) reduce(GRID_CONSTANT Args args) { run_stage<PHASES>(args); }

#if SPLITS > 1
#define PHASE_KERNEL(phase) \
    KERNEL(THREADS) phase_##phase(GRID_CONSTANT Args args) { run_stage<phase>(args); }
EACH_PHASE(PHASE_KERNEL)
#endif
