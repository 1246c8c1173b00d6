// An engine with one context.
#pragma once

#include "generate/nodes.h"

typedef struct {
    kiln_engine *engine;
    kiln_context *context;
} Stage;

// Each of these lasts as long as the arena.
kiln_network *stage_load(Arena *arena, const char *path, Bytes model, const kiln_options *options);
Stage stage_build(Arena *arena, kiln_network *network, const kiln_options *options);

// NULL if the engine has no such input.
const kiln_tensor_info *stage_input(const Stage *stage, const char *name);
// Sets an input's shape and its buffer, if the engine has that input.
void stage_bind(const Stage *stage, const kiln_tensor *tensor, kiln_memory memory);
