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
typedef const kiln_tensor_info *(*ListTensors)(const kiln_engine *engine, int index);
typedef kiln_status (*ReadTensor)(kiln_context *context, const char *name, void *data, size_t size, kiln_memory memory);
Tensors read_tensors(const Session *session, ListTensors list, ReadTensor read);
// The outputs of the last run.
Tensors read_outputs(const Session *session);

BufferSet new_buffer_set(const Session *session);
kiln_status bind_buffer_set(const Session *session, BufferSet set);

// The milliseconds of each layer over several runs, in the order of the engine's description.
Series *time_layers(const Session *session);
