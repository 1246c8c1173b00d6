// An engine: a compiled model with its public interface, kept alive by its contexts.
#pragma once

#include "compile/describe.h"

#include <stdatomic.h>

typedef enum { ANY_TENSOR, INPUT_TENSOR, OUTPUT_TENSOR } TensorRole;

struct kiln_engine {
    Arena *arena;
    atomic_int references;
    const CompiledModel *compiled;
    Device *device;
    int n_inputs, n_tensors;
    kiln_tensor_info *tensors; // the inputs, then the outputs, like the first slots of each main program
    Table *inputs, *outputs;   // by name: entries of `tensors`
    // Made on first use, each in an arena of its own.
    _Atomic(Description *) description;
    _Atomic(Text *) calibration_cache;
};

// The engine lives in `arena`, and kiln_engine_destroy ends that. The source and the device must last as long.
// Every public call works on the result.
kiln_engine *engine_create(Arena *arena, EngineSource *source, const CompileOptions *options);
void engine_retain(const kiln_engine *engine);
void engine_release(const kiln_engine *engine);

// The place in `tensors`. Inputs come first where both would do. Fails with a suggestion.
int engine_find(const kiln_engine *engine, const char *name, TensorRole role);
static inline const char *engine_role_name(const kiln_engine *engine, int tensor) {
    return tensor < engine->n_inputs ? "input" : "output";
}
// Fails unless the engine has programs and its device is here.
void engine_require_runnable(const kiln_engine *engine);
const Description *engine_describe(const kiln_engine *engine);

static inline const Node *variant_tensor(const Variant *variant, int tensor) {
    const Graph *graph = variant->model->main;
    return tensor < graph->inputs.count ? graph->inputs.items[tensor]
                                        : graph->outputs.items[tensor - graph->inputs.count];
}
