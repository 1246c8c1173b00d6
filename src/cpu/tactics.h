// The CPU's tactics, and what they share. No result depends on the number of threads.
#pragma once

#include "backend/device.h"
#include "base/threads.h"
#include "cpu/simd/routines.h"

typedef struct {
    Device device;
    const Routines *routines;
    int64_t cache_size; // of a core's second level
} CpuDevice;

extern const Tactic cpu_loop_nest, cpu_scan, cpu_sort, cpu_nms, cpu_attention_scalar, cpu_rnn_scalar, cpu_gemm,
    cpu_winograd, cpu_depthwise, cpu_pool, cpu_attention_flash, cpu_rnn_gemm, cpu_batch_slices, cpu_gemm_narrow,
    cpu_gemm_staged, cpu_tied_gather;

void cpu_prepare(Device *device, Graph *graph);
// Sets `is_tied` on the gathers and products that read one table.
void cpu_mark_tied_weights(Graph *graph);

// The kernel with the lowest estimate, not yet loaded, for a group that the tuner does not see.
Kernel cpu_choose(Arena *arena, Device *device, const Group *group);

static inline const Routines *routines_of(const Device *device) { return ((const CpuDevice *)device)->routines; }

static inline int64_t cache_size_of(const Device *device) { return ((const CpuDevice *)device)->cache_size; }

// Rough times on one core, for cost models: a vector's multiply-add, and a byte from beyond the core's caches.
static const double VECTOR_NS = 0.25;
static const double MEMORY_NS = 0.07;

// Proposes one setting, given its time on one thread.
static inline Config *propose_time(Proposals *proposals, double nanoseconds) {
    VEC_PUSH(proposals->arena, &proposals->configs, (Config){.estimate_us = 1 + nanoseconds / 1000});
    return &proposals->configs.items[proposals->configs.count - 1];
}

static inline double typical_elements(const Shape *shape) {
    double elements = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        elements *= (double)dim_typical(shape->dims[axis]);
    return elements;
}

static inline int64_t evaluate(const KernelArgs *call, Dim dim) {
    return dim.poly ? dim_eval(dim, call->symbols, NULL) : dim.constant;
}

static inline bool is_cancelled(const KernelArgs *call) {
    return __atomic_load_n(&call->fault[CANCEL_FLAG], __ATOMIC_RELAXED);
}

// How many threads work that takes this long on one is worth.
static inline int threads_for(const Device *device, double nanoseconds) {
    const double shortest_share_ns = 3000;
    double shares = nanoseconds / shortest_share_ns;
    return shares >= device->threads ? device->threads : shares >= 1 ? (int)shares : 1;
}

// The workspace that gives `size` bytes to each of `shares`, every share starting on a cache line.
static inline Dim workspace_of_shares(Dim shares, Dim size) {
    Dim lines = dim_plus(dim_mul(shares, dim_div_up(size, dim_of(CACHE_LINE))), 1);
    return dim_times(lines, CACHE_LINE);
}

static inline char *workspace_share(const KernelArgs *call, int64_t size, int share) {
    char *start = call->workspace;
    return start + -(uintptr_t)start % CACHE_LINE + share * round_up(size, CACHE_LINE);
}

// The address of the input that is operand `number` of an anchor that stands alone; NULL if that is absent.
static inline const void *operand_data(const Group *group, const KernelArgs *call, int number) {
    const Node *operand = number < group->anchor->n_in ? group->anchor->in[number] : NULL;
    assert(!operand || operand->op == OP_INPUT);
    return operand ? call->ports[operand->attrs.index] : NULL;
}

// The operand of a product or of attention.
static inline StridedView operand_view(const Group *group, int number) {
    StridedView view;
    if (!group_operand(group, group->anchor->in[number], &view))
        fail(KILN_INTERNAL, "an operand of %s is not a strided view", op_name(group->anchor->op));
    return view;
}

static inline void *output_data(const Group *group, const KernelArgs *call, int number) {
    return call->ports[group->n_inputs + number];
}

static inline DType output_type(const Group *group, int number) {
    return group->ports[group->n_inputs + number].node->dtype;
}
