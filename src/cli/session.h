// A context with its inputs, and the ways of running and timing it.
#pragma once

#include "cli/host_tensor.h"
#include "cli/statistics.h"

typedef struct {
    const char *name;
    void *host, *device;
    size_t size;
    bool is_input;
} Resident;

// Every input, and every output whose size is known, in the device's memory.
typedef VEC(Resident) BufferSet;

typedef struct {
    kiln_engine *engine;
    kiln_context *context;
    Tensors inputs;
} Session;

// Binds the inputs where they lie, in host memory.
Session open_session(kiln_engine *engine, Tensors inputs);
// Again, once they have changed.
void bind_inputs(const Session *session);
// For timing on random inputs, whose results mean nothing.
void allow_overflow(const Session *session);
// The outputs of the last run.
Tensors read_outputs(const Session *session);

BufferSet new_buffer_set(const Session *session);
kiln_status bind_buffer_set(const Session *session, BufferSet set);

// The milliseconds of each layer over several runs, in the order of the engine's description.
Series *time_layers(const Session *session);
