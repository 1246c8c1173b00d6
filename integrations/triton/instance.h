// One of a model's instances: a context, a stream, and the memory in which requests are joined. Triton gives it one
// batch at a time.
#pragma once

#include "model.h"

enum { HOST = -1 };

typedef struct {
    char *data;
    size_t size;
    int gpu; // or HOST
} Buffer;

typedef struct {
    Arena *arena; // owns the instance
    TritonInstance *host;
    const Model *model;
    const kiln_engine *engine;
    kiln_context *context;
    int gpu;            // or HOST
    void *stream;       // NULL on the host
    Buffer *staging[2]; // for each side and tensor
    _Atomic bool has_faulted;
} Instance;

Instance *instance_create(Arena *arena, Model *model, TritonInstance *host);

// Memory on the instance's device, which the next call for this tensor may take back.
Buffer instance_stage(Instance *instance, Side side, int tensor, size_t size);
// Whether the engine can be given this buffer. On a GPU, it copies those of the host itself.
bool instance_reaches(const Instance *instance, const Buffer *buffer);
// Copies all of `from`. It may still be going on until instance_wait.
void instance_copy(const Instance *instance, Buffer to, Buffer from);
kiln_status instance_wait(const Instance *instance);
