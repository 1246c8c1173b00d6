// The memory planner: puts buffers that are never alive together at the same offsets of one block.
//
// Offsets are searched for once, at one shape. What is kept is which buffers each one sits above, and that gives
// valid offsets for any other sizes in one pass.
#pragma once

#include "base/arena.h"

typedef struct {
    int64_t size;
    int first, last; // the steps that it lives through, inclusive
} LiveRange;

typedef struct {
    int count;
    int *order;       // each live range after those below it
    int *below_start; // order[i] sits above below[below_start[i]] .. below[below_start[i + 1] - 1]
    int *below;
    int64_t live_peak; // the most that is alive at once, at the planned sizes: no plan can be smaller
} MemoryPlan;

// Every live range's steps are below `n_steps`.
MemoryPlan memory_plan_create(Arena *arena, const LiveRange *live_ranges, int count, int n_steps);
// Returns the size of the block. Offsets are multiples of DEVICE_ALIGNMENT.
int64_t memory_plan_offsets(const MemoryPlan *memory_plan, const int64_t *sizes, int64_t *offsets);
