// Attention of any type and size: see cuda/attention/attention_simt.cu.
#include "cuda/attention/attention.h"

#include <math.h>

enum { ROWS, COLUMNS, RUN }; // a thread's results, and how much of the depth is in shared memory at once

enum { SIDE = 16, TILE_KEYS = 64, VECTOR_BYTES = 16 };

typedef struct {
    Dim blocks;
    int shared_bytes;
    GpuFunction *attend, *revisit;
} SimtAttentionState;

static SimtAttentionState state_of(const Attention *attention, const Config *config) {
    const int32_t *parameters = config->parameters;
    const int size = dtype_size(dtype_compute(attention->node->dtype));
    const int queries = SIDE * parameters[ROWS], columns = SIDE * parameters[COLUMNS];
    const int depth_pitch = parameters[RUN] * size + VECTOR_BYTES, weight_pitch = TILE_KEYS * size + VECTOR_BYTES;
    const Dim tiles =
        dim_mul(dim_div_up(attention->queries, dim_of(queries)), dim_div_up(attention->value_depth, dim_of(columns)));
    return (SimtAttentionState){.blocks = dim_mul(dim_mul(attention->batch, attention->heads), tiles),
                                .shared_bytes = queries * (depth_pitch + weight_pitch) +
                                                TILE_KEYS * (int)max_i64(depth_pitch, (int64_t)columns * size)};
}

static double estimate_us(const GpuTarget *gpu, const Attention *attention, const Config *config) {
    const double products_per_us = 1.3e5, launch_us = 2; // of one multiprocessor
    const int rows = config->parameters[ROWS];
    const double keys =
        (double)round_up(dim_typical(attention->keys), TILE_KEYS) * attention_share_seen(attention, SIDE * rows);
    const double depths = (double)(round_up(dim_typical(attention->depth), config->parameters[RUN]) +
                                   (int64_t)SIDE * config->parameters[COLUMNS]);
    const double waves = ceil((double)dim_typical(state_of(attention, config).blocks) / gpu->multiprocessors);
    // Loading a tile of keys costs about as much as two more rows.
    return launch_us + waves * SIDE * (rows + 2) * keys * depths / products_per_us;
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    if (group->kind != GROUP_ATTENTION)
        return;
    const GpuTarget *gpu = gpu_target(device);
    const Attention attention = gpu_attention_of(group);
    const int least_columns = VECTOR_BYTES / dtype_size(dtype_compute(attention.node->dtype));
    for (int rows = 1; rows <= 4; rows *= 4) {
        const int64_t depth = dim_typical(attention.depth);
        Config config = {.parameters = {[ROWS] = rows,
                                        [COLUMNS] = dim_typical(attention.value_depth) > (int64_t)4 * SIDE ? 8 : 4,
                                        [RUN] = round_up(depth, 32) % 64 == 0 ? 64 : 32}};
        int32_t *parameters = config.parameters;
        while (state_of(&attention, &config).shared_bytes > gpu->shared_per_block &&
               parameters[COLUMNS] > least_columns)
            parameters[COLUMNS] /= 2;
        if (state_of(&attention, &config).shared_bytes > gpu->shared_per_block)
            parameters[RUN] = 32;
        config.estimate_us = estimate_us(gpu, &attention, &config);
        if (state_of(&attention, &config).shared_bytes <= gpu->shared_per_block)
            VEC_PUSH(proposals->arena, &proposals->configs, config);
    }
}

static Bytes build(Device *device, const Group *group, const Config *config, Arena *arena) {
    const Attention attention = gpu_attention_of(group);
    Prelude prelude = attention_prelude(arena, &attention, 1);
    attention_define_readers(&prelude, &attention);
    prelude_int(&prelude, "ROWS", config->parameters[ROWS]);
    prelude_int(&prelude, "COLUMNS", config->parameters[COLUMNS]);
    prelude_int(&prelude, "RUN", config->parameters[RUN]);
    return gpu_compile(device, arena, "attention/attention_simt.cu", prelude.text.data);
}

static void load(Kernel *kernel, Bytes built) {
    const Attention attention = gpu_attention_of(kernel->group);
    SimtAttentionState *state = kernel->state = NEW(kernel->arena, SimtAttentionState);
    *state = state_of(&attention, &kernel->config);
    GpuModule *module = gpu_load(kernel, built);
    state->attend = gpu_function(module, "attend", state->shared_bytes);
    state->revisit = hidden_keys_function(&attention, module);
    kernel->workspace = hidden_keys_workspace(&attention);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const SimtAttentionState *state = kernel->state;
    const GpuGrid grid = {.blocks = {dim_eval(state->blocks, call->symbols, NULL)},
                          .threads = SIDE * SIDE,
                          .shared_bytes = state->shared_bytes};
    gpu_launch(kernel, call, state->attend, grid, NULL, 0);
    hidden_keys_launch(kernel, call, state->revisit);
}

static void describe(const Config *config, Text *text) {
    text_format(text, "%d queries x %d columns", SIDE * config->parameters[ROWS], SIDE * config->parameters[COLUMNS]);
}

const Tactic cuda_generic_attention_tactic = {.name = "cuda.attention",
                                              .generic = true,
                                              .propose = propose,
                                              .build = build,
                                              .load = load,
                                              .enqueue = enqueue,
                                              .describe = describe};
