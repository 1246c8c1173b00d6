// The host's side of cuda/rnn/cell.cuh, which both recurrent tactics build on.
#pragma once

#include "cuda/codegen/dense_ports.h"

typedef struct {
    const Group *group;
    const Recurrence *attributes;
    Dim steps, sequences, hidden;
    int directions, gates;
    int turns; // in each step
    DType compute;
} RnnLayer;

// How units publish their values to each other: as `operand`, in rows of `pitch`, for `chunk` sequences at a time.
typedef struct {
    DType operand;
    int chunk;
    Dim pitch;
    bool in_memory; // through the workspace, where the cells are kept too
} Exchange;

// Where cells and published values are in the workspace.
typedef struct {
    Dim cells_at, published_at, arrivals_at;
    Dim published_elements; // of one direction in one turn
    uint32_t counters;
    GpuFunction *start_cells;
} CellMemory;

// As in cell.cuh.
typedef struct {
    void *cells, *published, *arrivals;
    uint32_t counters;
} Memory;

RnnLayer rnn_layer_of(const Group *group);
// All that cell.cuh needs.
Prelude rnn_prelude(Arena *arena, const RnnLayer *layer, const Exchange *exchange);
// Sets the kernel's workspace, with `counters` words that start each run at 0.
CellMemory cell_memory_load(Kernel *kernel, GpuModule *module, const Exchange *exchange, uint32_t counters);
// Queues the kernel that fills it with the initial state.
Memory cell_memory_start(const CellMemory *memory, const Kernel *kernel, const KernelArgs *call);
