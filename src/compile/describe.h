// A compiled model, told to people.
#pragma once

#include "compile/pipeline.h"

#include <kiln/inspect.h>

typedef struct {
    kiln_engine_info info;
    Text json; // of kiln_engine_describe
} Description;

Description *compiled_describe(Arena *arena, const CompiledModel *compiled);
// A dynamic size is -1 in its shape.
kiln_tensor_info describe_tensor(Arena *arena, const char *name, const Node *node);
// Lists the layers at KILN_LOG_VERBOSE, and sums up at KILN_LOG_INFO.
void compiled_log(const CompiledModel *compiled);
