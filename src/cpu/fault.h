// How the CPU's kernels report a bad index or an overflow.
#pragma once

#include "backend/tactic.h"
#include "cpu/simd/routines.h"

// The first fault stays, since later ones may only follow from it.
static inline void report_fault(const KernelArgs *call, int64_t node) {
    uint32_t none = 0;
    __atomic_compare_exchange_n(&call->fault[FAULT_FLAG], &none, call->fault_base + (uint32_t)node, false,
                                __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

// The place of the first value that is finite and reaches the call's overflow limit, or else `count`.
static inline int64_t find_overflow(const Routines *routines, const KernelArgs *call, const float *values,
                                    int64_t count, bool is_upward) {
    if (!call->overflow_limit)
        return count;
    const float highest = call->overflow_limit * (1 - 0x1p-24F), lowest = is_upward ? -INFINITY : -highest;
    int64_t at = 0;
    while ((at += routines->count_within(values + at, count - at, lowest, highest)) < count && !isfinite(values[at]))
        at++;
    return at;
}

// For a tactic that stores values of `node` without a formula.
static inline void check_narrowing(const Routines *routines, const KernelArgs *call, const Node *node,
                                   const float *values, int64_t count) {
    if (node->overflow_check &&
        find_overflow(routines, call, values, count, node->overflow_check == OVERFLOW_UPWARD) < count)
        report_fault(call, node->id);
}
