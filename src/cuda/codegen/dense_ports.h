// The tactics behind cuda_sequence_tactics, and what they share.
#pragma once

#include "cuda/codegen/prelude.h"
#include "cuda/driver/launch.h"
#include "cuda/tuning/tiling.h"

extern const Tactic cuda_scatter_tactic, cuda_scan_tactic, cuda_nms_tactic;
extern const Tactic cuda_sort_tactic, cuda_tuned_sort_tactic;
extern const Tactic cuda_stepwise_recurrence_tactic, cuda_resident_recurrence_tactic;

// Roughly what one more dependent kernel costs.
static const double LAUNCH_US = 1.5;

// Takes `bytes` from the end of a workspace, and returns where they start.
static inline Dim workspace_take(Dim *workspace, Dim bytes) {
    const Dim start = *workspace;
    *workspace = dim_add(start, dim_times(dim_div_up(bytes, dim_of(BUFFER_ALIGNMENT)), BUFFER_ALIGNMENT));
    return start;
}

static inline void *workspace_at(const KernelArgs *call, Dim offset) {
    return (char *)call->workspace + size_in(call, offset);
}

// Defines `void name(const Args &args, Index at, <compute type> &value)`, which reads a dense tensor of the group.
void prelude_reader(Prelude *prelude, const char *name, const Node *node);
// Defines `void name(const Args &args, Index at, <compute type> value)`, which writes a dense output.
void prelude_writer(Prelude *prelude, const char *name, int port);
// Defines `void combine_into(const Args &args, Value &total, Value next)`, for `Value`, the compute type of `dtype`.
void prelude_combiner(Prelude *prelude, Combine combine, DType dtype);
