// The threads and blocks of the launch that is running.
#pragma once

#include "double.h"

enum { MAX_BLOCK_THREADS = 1024, BARRIERS = 16 };

typedef struct Block Block;

typedef struct Fiber {
    EmulatedThread thread; // first, so that `emulated` points to the fiber
    Block *block;
    void *stack_pointer; // NULL until it starts
    char *stack;
    bool has_ended;
    bool is_blocked; // until another thread releases it
    const char *waiting_for;
    // The meeting that it is at, if any.
    void *record;
    EmulatedCombine combine;
    unsigned mask; // 0 for a warpgroup's meeting
    int barrier;   // 1 more than the number of the barrier that it waits at
    int votes;
    unsigned cluster_phase; // how many cluster barriers it has arrived at
    bool owes_cluster_wait;
    _Alignas(16) char state[EMULATED_STATE_BYTES];
} Fiber;

typedef struct {
    int arrived, expected, votes;
} Barrier;

typedef struct {
    Block *blocks;
    int n_live, arrived; // threads
    unsigned phase;      // how many barriers have completed
} Cluster;

struct Block {
    Fiber *fibers;
    int n_threads, n_live;
    Cluster *cluster;
    char *shared_pages, *dynamic_shared;
    char *static_shared; // its variables while another block is running
    bool waited_for_inputs;
    Barrier barriers[BARRIERS];
    // Bits, by warp and lane.
    unsigned live_lanes[MAX_BLOCK_THREADS / EMULATED_WARP], meeting_lanes[MAX_BLOCK_THREADS / EMULATED_WARP];
    _Alignas(16) char state[EMULATED_STATE_BYTES];
};

static inline Fiber *running_fiber(void) { return (Fiber *)emulated; }

// Returns once another thread has cleared is_blocked.
void fiber_block(const char *waiting_for);
// A thread that ends no longer holds up the others.
void meetings_after_end(const Fiber *fiber);
