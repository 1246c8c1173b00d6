// Depthwise convolution. It has too little arithmetic for tensor cores, so each thread convolves a tile in registers.
#include "cuda/conv/pixel_tiles.h"

enum { CANDIDATES = 4 };

static Value store_outputs(const PixelWork *work, Formula *formula, const Dim *coordinates) {
    for (int port = work->group->n_inputs; port < work->group->n_ports; port++)
        formula_store_output(formula, port, coordinates);
    return 0;
}

static PixelWork work_of(const Group *group) {
    return (PixelWork){group, &group->domain, group->anchor, store_outputs};
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    const PixelWork work = work_of(group);
    if (group_is_depthwise(group))
        pixel_tiles_propose(device, &work, proposals, CANDIDATES);
}

static Bytes build(Device *device, const Group *group, const Config *config, Arena *arena) {
    const PixelWork work = work_of(group);
    Prelude prelude = prelude_create(arena, group);
    pixel_tiles_write(&prelude, &work, config->parameters);
    return gpu_compile(device, arena, "conv/depthwise.cu", prelude.text.data);
}

typedef struct {
    GpuFunction *function;
    Dim blocks;
} GpuDepthwiseState;

static void load(Kernel *kernel, Bytes built) {
    GpuDepthwiseState *state = kernel->state = NEW(kernel->arena, GpuDepthwiseState);
    state->function = gpu_function(gpu_load(kernel, built), "pixel_tiles", 0);
    state->blocks = pixel_tiles_blocks(&kernel->group->domain, kernel->config.parameters);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const GpuDepthwiseState *state = kernel->state;
    const GpuGrid grid = {{size_in(call, state->blocks)}, pixel_tiles_threads(kernel->config.parameters)};
    gpu_launch(kernel, call, state->function, grid, NULL, 0);
}

const Tactic cuda_depthwise_tactic = {
    "depthwise", false, propose, build, load, .enqueue = enqueue, .describe = pixel_tiles_describe};
