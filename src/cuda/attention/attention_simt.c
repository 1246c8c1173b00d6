// Attention of any type and size: see cuda/attention/attention_simt.cu.
#include "cuda/attention/attention.h"

typedef struct {
    int32_t rows, columns; // of a thread's results
    int32_t run;           // how much of the depth is in shared memory at once
} SimtAttentionConfig;

enum { SIDE = 16, TILE_KEYS = 64 };

typedef struct {
    Dim blocks;
    int shared_bytes;
    GpuFunction *attend;
    Revisit revisit;
} SimtAttentionState;

static SimtAttentionState state_of(const Attention *attention, const SimtAttentionConfig *config) {
    const int size = dtype_size(dtype_compute(attention->node->dtype));
    const int queries = SIDE * config->rows, columns = SIDE * config->columns;
    const int depth_pitch = config->run * size + VECTOR_BYTES, weight_pitch = TILE_KEYS * size + VECTOR_BYTES;
    const Dim tiles =
        dim_mul(dim_div_up(attention->queries, dim_of(queries)), dim_div_up(attention->value_depth, dim_of(columns)));
    return (SimtAttentionState){.blocks = dim_mul(dim_mul(attention->batch, attention->heads), tiles),
                                .shared_bytes = queries * (depth_pitch + weight_pitch) +
                                                TILE_KEYS * (int)max_i64(depth_pitch, (int64_t)columns * size)};
}

static double estimate_us(const GpuTarget *gpu, const Attention *attention, const SimtAttentionConfig *config) {
    const double products_per_us = 0.6 * gpu->lanes * gpu->cycles_per_us; // of one multiprocessor
    const int rows = config->rows;
    const double keys = TILE_KEYS * attention_tiles_seen(attention, SIDE * rows, TILE_KEYS);
    const double depths =
        (double)(round_up(dim_typical(attention->depth), config->run) + (int64_t)SIDE * config->columns);
    const double waves = ceil((double)dim_typical(state_of(attention, config).blocks) / gpu->multiprocessors);
    // Loading a tile of keys costs about as much as two more rows.
    return LAUNCH_US + waves * SIDE * (rows + 2) * keys * depths / products_per_us;
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    if (group->kind != GROUP_ATTENTION)
        return;
    const GpuTarget *gpu = gpu_target(device);
    const Attention attention = gpu_attention_of(group);
    const int least_columns = VECTOR_BYTES / dtype_size(dtype_compute(attention.node->dtype));
    for (int rows = 1; rows <= 4; rows *= 4) {
        const int64_t depth = dim_typical(attention.depth);
        SimtAttentionConfig config = {.rows = rows,
                                      .columns = dim_typical(attention.value_depth) > (int64_t)4 * SIDE ? 8 : 4,
                                      .run = round_up(depth, 32) % 64 == 0 ? 64 : 32};
        while (state_of(&attention, &config).shared_bytes > gpu->shared_per_block && config.columns > least_columns)
            config.columns /= 2;
        if (state_of(&attention, &config).shared_bytes > gpu->shared_per_block)
            config.run = 32;
        if (state_of(&attention, &config).shared_bytes <= gpu->shared_per_block)
            PROPOSE(proposals, config, estimate_us(gpu, &attention, &config));
    }
}

static Bytes build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const SimtAttentionConfig *config = &CONFIG_READ(SimtAttentionConfig, opaque);
    const Attention attention = gpu_attention_of(group);
    Prelude prelude = attention_prelude(arena, &attention, 1);
    attention_define_readers(&prelude, &attention);
    prelude_int(&prelude, "ROWS", config->rows);
    prelude_int(&prelude, "COLUMNS", config->columns);
    prelude_int(&prelude, "RUN", config->run);
    return gpu_compile(device, arena, "attention/attention_simt.cu", prelude.text.data);
}

static void load(Kernel *kernel, Bytes built) {
    const SimtAttentionConfig *config = &CONFIG_READ(SimtAttentionConfig, &kernel->config);
    const Attention attention = gpu_attention_of(kernel->group);
    SimtAttentionState *state = kernel->state = NEW(kernel->arena, SimtAttentionState);
    *state = state_of(&attention, config);
    GpuModule *module = gpu_load(kernel, built);
    state->attend = gpu_function(module, "attend", state->shared_bytes);
    state->revisit = hidden_keys_function(&attention, module);
    kernel->workspace = hidden_keys_workspace(&attention);
    kernel->serves_any_length = !dim_has_lengths(hidden_keys_count(attention.node)) && !dim_has_lengths(state->blocks);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const SimtAttentionState *state = kernel->state;
    const GpuGrid grid = {
        .blocks = {size_in(call, state->blocks)}, .threads = SIDE * SIDE, .shared_bytes = state->shared_bytes};
    gpu_launch(kernel, call, state->attend, grid, NULL, 0);
    hidden_keys_launch(kernel, call, state->revisit);
}

static void describe(const Config *opaque, Text *text) {
    const SimtAttentionConfig *config = &CONFIG_READ(SimtAttentionConfig, opaque);
    text_format(text, "%d queries x %d columns", SIDE * config->rows, SIDE * config->columns);
}

const Tactic cuda_attention_simt = {.name = "attention.simt",
                                    .generic = true,
                                    .propose = propose,
                                    .build = build,
                                    .load = load,
                                    .enqueue = enqueue,
                                    .describe = describe};
