// Copies the data, unless the scatter is in place, then combines each update into its place.
//
// The prelude gives: the types Stored, Value, Word and Summand; copy_element, combine_into, and store_update or
// read_update.
#include "prelude.cuh"

KERNEL(THREADS) copy_data(GRID_CONSTANT Args args) {
    pdl_wait();
    pdl_trigger();
    UNROLLED_FOR (int i = 0; i < COPIES; i++) {
        const i64 at = ((i64)blockIdx.x * COPIES + i) * THREADS + threadIdx.x;
        if (at < ELEMENTS)
            copy_element(args, (Index)at);
    }
}

// By compare-and-swap on the aligned Word that holds the place.
DEVICE void combine_atomically(const Args &args, Stored *place, Value update) {
    union Contents {
        Word word;
        Stored elements[sizeof(Word) / sizeof(Stored)];
    };
    const u32 within = (u64)place % sizeof(Word) / sizeof(Stored);
    Word *word = (Word *)(place - within);
    for (Word seen = *(volatile Word *)word;;) {
        Contents next = {seen};
        UNROLLED_FOR (int i = 0; i < sizeof(Word) / sizeof(Stored); i++) {
            if (i == within) {
                Value total = widen(next.elements[i]);
                combine_into(args, total, update);
                next.elements[i] = narrow<Stored>(total);
            }
        }
        const Word expected = seen;
        if (next.word == expected || (seen = atomicCAS(word, expected, next.word)) == expected)
            return;
    }
}

KERNEL(THREADS) apply_updates(GRID_CONSTANT Args args) {
    const i64 at = (i64)blockIdx.x * THREADS + threadIdx.x;
    pdl_wait();
    pdl_trigger();
    if (at >= UPDATES)
        return;
#if REPLACES
    store_update(args, (Index)at);
#else
    i64 target;
    Value update;
    read_update(args, (Index)at, target, update);
    Stored *place = (Stored *)args.ports[OUTPUT_PORT] + target;
#if HAS_ATOMIC_SUM
    atomicAdd((Summand *)place, (Summand)update);
#else
    combine_atomically(args, place, update);
#endif
#endif
}
