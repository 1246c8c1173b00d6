// One version of a model that Triton has loaded: its options, and an engine for each device that it has instances on.
#pragma once

#include "config.h"

typedef struct {
    Arena *arena; // owns the model
    const char *name;
    Config config;
    kiln_options *options;
    VEC(kiln_engine *) engines;
    const char *time_limit; // of a run; or NULL
    bool joins_requests;
    int n_instances; // ever made
} Model;

Model *model_create(Arena *arena, TritonModel *host);
// `device` is as for Kiln's option, where "auto" is that of the first engine. Triton makes one instance at a time.
const kiln_engine *model_engine(Model *model, const char *device);
