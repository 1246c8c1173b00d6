// A part of a model that Kiln runs: its engine, and a context for each thread that is in it at once.
#pragma once

#include "settings.h"

#include <pthread.h>

typedef struct Worker {
    kiln_context *context;
    struct Variant *variant;
    struct Worker *next_idle;
} Worker;

typedef struct Variant {
    struct Part *part;
    kiln_engine *engine;
    size_t *places; // among the fused node's, of each of the engine's inputs and then each of its outputs
    Worker *idle;
    int n_workers;
    struct Variant *next;
} Variant;

typedef struct {
    char **items;
    size_t count;
} Names;

typedef struct Part {
    OrtNodeComputeInfo calls;
    const Settings *settings;
    Names inputs, outputs; // of the fused node
    // There is one variant, unless the host does not know the rank of an input. Then the part keeps its network, and
    // a run builds the variant that it needs.
    kiln_network *network;
    bool *is_rankless;    // for each input
    bool needs_sizes;     // the ranks alone have not been enough
    pthread_mutex_t lock; // of the variants and their workers
    Variant *variants;
    struct Part *next;
} Part;

// ---- part.c ----

// Fills in a zeroed part. Even if that fails, part_destroy ends it.
void part_compile(Part *part, const OrtGraph *graph, const OrtNode *fused, const Settings *settings);
void part_destroy(Part *part);
// A context that suits the call's inputs, until the innermost CATCH ends.
Worker *part_lend_worker(Part *part, const OrtKernelContext *call);
// Waits for the runs that were queued, and returns what went wrong in them.
kiln_status part_synchronize(Part *part);

// ---- run.c ----

// Unless it `waits`, it may only queue the run.
void part_run(Part *part, OrtKernelContext *call, bool waits);
kiln_tensor call_input(const OrtKernelContext *call, size_t place);
