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

static Bytes build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const PixelTiling *config = &CONFIG_READ(PixelTiling, opaque);
    const PixelWork work = work_of(group);
    Prelude prelude = prelude_create(arena, group);
    pixel_tiles_write(&prelude, &work, config);
    return gpu_compile(device, arena, "conv/depthwise.cu", prelude.text.data);
}

typedef struct {
    GpuFunction *function;
    Dim blocks;
} GpuDepthwiseState;

static void load(Kernel *kernel, Bytes built) {
    const PixelTiling *config = &CONFIG_READ(PixelTiling, &kernel->config);
    GpuDepthwiseState *state = kernel->state = NEW(kernel->arena, GpuDepthwiseState);
    state->function = gpu_function(gpu_load(kernel, built), "pixel_tiles", 0);
    state->blocks = pixel_tiles_blocks(&kernel->group->domain, config);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const PixelTiling *config = &CONFIG_READ(PixelTiling, &kernel->config);
    const GpuDepthwiseState *state = kernel->state;
    const GpuGrid grid = {{size_in(call, state->blocks)}, pixel_tiles_threads(config)};
    gpu_launch(kernel, call, state->function, grid, NULL, 0);
}

const Tactic cuda_conv_depthwise = {.name = "depthwise",
                                    .propose = propose,
                                    .build = build,
                                    .load = load,
                                    .enqueue = enqueue,
                                    .describe = pixel_tiles_describe};
