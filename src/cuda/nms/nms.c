// The tactic of cuda/nms/nms.cu.
#include "cuda/codegen/dense_ports.h"

enum { THREADS = 1024, SCREEN_THREADS = 256, BOX_BYTES = 16, SLAB = 1024 };

// As in the kernels.
typedef struct {
    void *boxes, *counts;
} Kept;

typedef struct {
    Dim boxes_at, counts_at;
    GpuFunction *screen_slab, *settle_slab;
} Nms;

static void propose(Device *device, const Group *group, Proposals *proposals) {
    (void)device;
    const double box_us = 0.02;
    if (group->kind == GROUP_NMS)
        VEC_PUSH(proposals->arena, &proposals->configs,
                 (Config){.estimate_us = LAUNCH_US + box_us * (double)dim_typical(group->anchor->shape.dims[1])});
}

static Bytes build(Device *device, const Group *group, const Config *config, Arena *arena) {
    (void)config;
    static const char *const readers[] = {"read_corner", "read_eligible", "read_threshold", "read_limit"};
    Prelude prelude = prelude_create(arena, group);
    for (int i = 0; i < COUNT(readers); i++)
        prelude_reader(&prelude, readers[i], group->anchor->in[i]);
    prelude_dim(&prelude, "GROUPS", group->anchor->shape.dims[0]);
    prelude_dim(&prelude, "BOXES", group->anchor->shape.dims[1]);
    prelude_int(&prelude, "OUTPUT_PORT", group->n_inputs);
    prelude_int(&prelude, "THREADS", THREADS);
    prelude_int(&prelude, "SCREEN_THREADS", SCREEN_THREADS);
    return gpu_compile(device, arena, "nms/nms.cu", prelude.text.data);
}

static void load(Kernel *kernel, Bytes built) {
    const Shape *shape = &kernel->group->anchor->shape;
    GpuModule *module = gpu_load(kernel, built);
    Nms *nms = kernel->state = NEW(kernel->arena, Nms);
    nms->boxes_at = workspace_take(&kernel->workspace, dim_times(shape_elements(shape), BOX_BYTES));
    nms->counts_at = workspace_take(&kernel->workspace, dim_times(shape->dims[0], sizeof(int64_t)));
    nms->screen_slab = gpu_function(module, "screen_slab", 0);
    nms->settle_slab = gpu_function(module, "settle_slab", 0);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    enum { MOST_SLABS = 256, IDLE_RATIO = 4 };
    const Nms *nms = kernel->state;
    const Dim *dims = kernel->group->anchor->shape.dims;
    const int64_t groups = size_in(call, dims[0]), boxes = size_in(call, dims[1]);
    const bool mostly_idle = groups * IDLE_RATIO <= gpu_target(kernel->device)->multiprocessors;
    const int64_t slab = mostly_idle ? max_i64(SLAB, divide_up(boxes, MOST_SLABS)) : boxes;
    Kept kept = {workspace_at(call, nms->boxes_at), workspace_at(call, nms->counts_at)};
    for (int64_t first = 0; first < boxes; first += slab) {
        int64_t size = min_i64(slab, boxes - first);
        const GpuGrid screening = {.blocks = {divide_up(groups * size, SCREEN_THREADS / WARP)},
                                   .threads = SCREEN_THREADS};
        const GpuGrid settling = {.blocks = {groups}, .threads = THREADS};
        if (first > 0)
            LAUNCH_WITH(kernel, call, nms->screen_slab, screening, &kept, &first, &size);
        LAUNCH_WITH(kernel, call, nms->settle_slab, settling, &kept, &first, &size);
    }
}

const Tactic cuda_nms = {
    .name = "nms.generic", .generic = true, .propose = propose, .build = build, .load = load, .enqueue = enqueue};
