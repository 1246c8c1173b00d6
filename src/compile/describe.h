// A compiled model, told to people.
#pragma once

#include "compile/pipeline.h"

#include <kiln/inspect.h>

typedef struct {
    int64_t activation_bytes, live_peak_bytes;
} ProfileMemory;

// What only compiling tells.
typedef struct {
    kiln_engine_info info;
    const char *version, *target;
    const char *batch_obstacle; // NULL if a batch's rows are independent
    VEC(ProfileMemory) profiles;
} Report;

typedef struct {
    Report report;
    Text json; // of kiln_engine_describe
} Description;

Report compiled_report(Arena *arena, const CompiledModel *compiled);
// `compiled` gives the options, inputs and outputs, so it need not have programs.
Description *compiled_describe(Arena *arena, const CompiledModel *compiled, Report report);
// An input or, counting on from those, an output.
kiln_tensor_info describe_boundary(Arena *arena, const Model *model, int index);
// Lists the layers at KILN_LOG_VERBOSE, and sums up at KILN_LOG_INFO.
void compiled_log(const CompiledModel *compiled);
