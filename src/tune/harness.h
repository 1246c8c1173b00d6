// The harness for one group, at its typical shape unless told otherwise: real constants, random inputs, and poison all
// around.
#pragma once

#include "weights/weight_store.h"

typedef struct {
    Device *device;
    const EngineSource *source;
    const Model *model;
    Stream *stream;
    uint32_t *flags;
} HarnessSetup;

typedef struct Harness Harness;

// Runs the reference that candidates are held against: one kernel for the group, or one for each part of a chain.
Harness *harness_create(Arena *arena, const HarnessSetup *setup, const Group *group, const Kernel *const *reference);
// Runs a candidate once. Returns what is wrong with its results, or NULL.
const char *harness_check(Harness *harness, const Kernel *kernel);
// The same with other values of the symbols, for which it runs the reference again.
const char *harness_check_at(Harness *harness, const Kernel *kernel, const int64_t *symbols);
// In microseconds. A NULL kernel stands for the reference. With no budget it is run once, with the host's overhead.
double harness_time(Harness *harness, const Kernel *kernel, double budget_us);
