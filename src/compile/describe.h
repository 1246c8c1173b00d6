// A compiled model, told to people.
#pragma once

#include "compile/pipeline.h"

#include <kiln/inspect.h>

typedef struct {
    kiln_engine_info info;
    Text json; // of kiln_engine_describe
} Description;

Description *compiled_describe(Arena *arena, const CompiledModel *compiled);
// An input or, counting on from those, an output.
kiln_tensor_info describe_boundary(Arena *arena, const Model *model, int index);
// Lists the layers at KILN_LOG_VERBOSE, and sums up at KILN_LOG_INFO.
void compiled_log(const CompiledModel *compiled);
