// Attention with mma.sync: see cuda/attention/flash_mma.cu.
#include "cuda/attention/attention.h"
#include "cuda/driver/target.h"

#include <math.h>

enum { ROW_WARPS, ROW_TILES, KEY_WARPS, WARP_KEYS, STAGES, SPLITS, PARAMETERS };

enum { PROPOSED = 6, MOST_SPLITS = 8, SPLIT_BLOCKS_PER_MULTIPROCESSOR = 3 };

typedef struct {
    int tile_rows, tile_keys, threads, shared_bytes;
    int partial_bytes, merging_threads;
    Dim blocks;
    GpuFunction *attend, *merge_splits, *revisit;
} FlashMmaState;

static int64_t most_split_blocks(const GpuTarget *gpu) {
    return (int64_t)SPLIT_BLOCKS_PER_MULTIPROCESSOR * gpu->multiprocessors;
}

// How many blocks share the keys, given how many there would be otherwise.
static int splits_for(const GpuTarget *gpu, const Config *config, int64_t blocks) {
    return blocks <= most_split_blocks(gpu) / config->parameters[SPLITS] ? config->parameters[SPLITS] : 1;
}

static int operand_size(const Attention *attention) { return dtype_size(attention->node->in[QUERY]->dtype); }

static FlashMmaState state_of(const Attention *attention, const Config *config) {
    enum { ROW_PADDING = 16, VECTORS_BYTES = WARP * 16 };
    const int32_t *parameters = config->parameters;
    const int columns = (int)round_up(attention->value_depth.constant, 16);
    const int key_pitch = (int)round_up(attention->depth.constant * operand_size(attention), 32) + ROW_PADDING;
    FlashMmaState state = {.tile_rows = 16 * parameters[ROW_TILES] * parameters[ROW_WARPS],
                           .tile_keys = parameters[WARP_KEYS] * parameters[KEY_WARPS],
                           .threads = WARP * parameters[ROW_WARPS] * parameters[KEY_WARPS],
                           .partial_bytes = (columns / 8 + 1) * VECTORS_BYTES,
                           .merging_threads = columns / 16 * WARP};
    const int stages =
        parameters[STAGES] * state.tile_keys * (key_pitch + operand_size(attention) * columns + ROW_PADDING);
    const int partials = parameters[KEY_WARPS] > 1 ? state.tile_rows / 16 * parameters[KEY_WARPS] : 0;
    state.shared_bytes = state.tile_rows * key_pitch + (int)max_i64(stages, (int64_t)partials * state.partial_bytes);
    const Dim rows = dim_mul(attention->queries, dim_div(attention->heads, attention->key_heads));
    state.blocks = dim_mul(dim_mul(attention->batch, attention->key_heads), dim_div_up(rows, dim_of(state.tile_rows)));
    return state;
}

static int registers_needed(const Attention *attention, const Config *config) {
    enum { WORKING = 48, MOST_FOR_QUERIES = 32 };
    const int tiles = config->parameters[ROW_TILES], scores = config->parameters[WARP_KEYS] / 2;
    const int biases = !attention->has_bias ? 0 : attention->bias_is_by_key ? scores / 2 : tiles * scores;
    return WORKING + tiles * (scores + (int)attention->value_depth.constant / 2) + biases +
           (int)min_i64(tiles * attention->depth.constant * operand_size(attention) / 8, MOST_FOR_QUERIES);
}

static double estimate_us(const GpuTarget *gpu, const Attention *attention, const Config *config) {
    const double launch_us = 2, fetched_bytes_per_cycle = 40, shared_bytes_per_cycle = 128;
    const double products_per_cycle = (gpu->sm >= SM_HOPPER ? 2400.0 : 1000.0) / operand_size(attention),
                 cycles_per_score = 0.1, latency_cycles = 600;
    const int32_t *parameters = config->parameters;
    const FlashMmaState state = state_of(attention, config);
    const double depths = (double)(attention->depth.constant + attention->value_depth.constant);
    const double scores = (double)state.tile_rows * state.tile_keys,
                 tile_bytes = operand_size(attention) * depths * state.tile_keys;
    const double computing =
        fmax(scores * depths / products_per_cycle, parameters[ROW_WARPS] * tile_bytes / shared_bytes_per_cycle) +
        scores * cycles_per_score;
    const double fetching = tile_bytes / fetched_bytes_per_cycle;
    const double blocks = ceil((double)dim_typical(state.blocks) * parameters[SPLITS] / gpu->multiprocessors);
    const int by_registers = (1 << 16) / (registers_needed(attention, config) * state.threads);
    const double together =
        fmax(fmin(blocks, (double)min_i64(gpu->shared_per_multiprocessor / state.shared_bytes, by_registers)), 1);
    const double tiles = ceil((double)dim_typical(attention->keys) * attention_share_seen(attention, state.tile_rows) /
                              state.tile_keys / parameters[SPLITS]);
    // What one block waits for is hidden by the others on its multiprocessor.
    const double waiting = fmax(tiles - 1, 0) * (parameters[STAGES] > 1 ? latency_cycles / 2
                                                                        : latency_cycles + fmin(computing, fetching)) +
                           2 * latency_cycles;
    const double merging = parameters[KEY_WARPS] > 1 ? state.tile_rows * parameters[KEY_WARPS] * depths / 32 : 0;
    return launch_us * (parameters[SPLITS] > 1 ? 2 : 1) +
           blocks * (tiles * fmax(computing, fetching) + merging + waiting / together) / CYCLES_PER_US;
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    enum { MOST_REGISTERS = 255 };
    // ROW_WARPS, ROW_TILES and KEY_WARPS
    static const int32_t grids[][3] = {{1, 1, 4}, {1, 1, 8}, {2, 1, 2}, {2, 1, 4},
                                       {4, 1, 1}, {4, 1, 2}, {8, 1, 1}, {4, 2, 1}};
    if (group->kind != GROUP_ATTENTION)
        return;
    const GpuTarget *gpu = gpu_target(device);
    const Attention attention = gpu_attention_of(group);
    CoreOperands operands;
    if (!attention_core_operands(gpu, &attention, &operands))
        return;
    for (int i = 0; i < COUNT(grids); i++) {
        for (int keys = 16; keys <= 64; keys *= 2) {
            Config config = {.parameters = {grids[i][0], grids[i][1], grids[i][2], keys, [STAGES] = 2, [SPLITS] = 1}};
            const FlashMmaState state = state_of(&attention, &config);
            if (dim_upper_bound(attention.keys) <= state.tile_keys || state.shared_bytes > gpu->shared_per_block ||
                gpu->sm < SM_AMPERE)
                config.parameters[STAGES] = 1;
            if (state_of(&attention, &config).shared_bytes > gpu->shared_per_block ||
                registers_needed(&attention, &config) > MOST_REGISTERS)
                continue;
            const int most_splits = state.tile_rows == 16 && config.parameters[KEY_WARPS] <= 4 ? MOST_SPLITS : 1;
            for (int splits = 1; splits <= most_splits; splits *= 2) {
                config.parameters[SPLITS] = splits;
                config.estimate_us = estimate_us(gpu, &attention, &config);
                if (splits_for(gpu, &config, dim_typical(state.blocks)) == splits)
                    VEC_PUSH(proposals->arena, &proposals->configs, config);
            }
        }
    }
    proposals_keep_best(proposals, 0, PROPOSED);
}

// Defines <name>_ROW(batch, head, row), the address of a row.
static void define_rows(Prelude *prelude, const char *name, const StridedView *view) {
    prelude_dim(prelude, arena_format(prelude->arena, "%s_OFFSET", name), view->offset);
    for (int axis = 0; axis < 3; axis++)
        prelude_dim(prelude, arena_format(prelude->arena, "%s_STRIDE_%d", name, axis), view->strides[axis]);
    text_format(&prelude->text,
                "#define %s_ROW(batch, head, row) ((const Operand *)args.ports[%d] + (%s_OFFSET + (batch) * "
                "%s_STRIDE_0 + (head) * %s_STRIDE_1) + (i64)(row) * %s_STRIDE_2)\n",
                name, view->port, name, name, name, name);
}

static Bytes build(Device *device, const Group *group, const Config *config, Arena *arena) {
    static const char *const parameters[PARAMETERS] = {"ROW_WARPS", "ROW_TILES", "KEY_WARPS",
                                                       "WARP_KEYS", "STAGES",    "SPLITS"};
    static const char *const names[] = {"QUERY", "KEY", "VALUE"};
    const Attention attention = gpu_attention_of(group);
    CoreOperands operands;
    attention_core_operands(gpu_target(device), &attention, &operands);
    Prelude prelude = attention_core_prelude(arena, &attention, &operands, state_of(&attention, config).tile_keys);
    for (AttentionOperand i = QUERY; i <= VALUE; i++)
        define_rows(&prelude, names[i], &operands.views[i]);
    for (int i = 0; i < PARAMETERS; i++)
        prelude_int(&prelude, parameters[i], config->parameters[i]);
    prelude_int(&prelude, "COPIED_ELEMENTS", operands.alignment / operand_size(&attention));
    return gpu_compile(device, arena, "attention/flash_mma.cu", prelude.text.data);
}

static void load(Kernel *kernel, Bytes built) {
    const Attention attention = gpu_attention_of(kernel->group);
    FlashMmaState *state = kernel->state = NEW(kernel->arena, FlashMmaState);
    *state = state_of(&attention, &kernel->config);
    GpuModule *module = gpu_load(kernel, built);
    state->attend = gpu_function(module, "attend", state->shared_bytes);
    state->revisit = hidden_keys_function(&attention, module);
    kernel->workspace = hidden_keys_workspace(&attention);
    if (kernel->config.parameters[SPLITS] > 1) {
        const int64_t partials = most_split_blocks(gpu_target(kernel->device)) * kernel->config.parameters[KEY_WARPS];
        state->merge_splits = gpu_function(module, "merge_splits", 0);
        kernel->workspace = dim_plus(kernel->workspace, partials * state->partial_bytes);
    }
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const FlashMmaState *state = kernel->state;
    const int64_t blocks = dim_eval(state->blocks, call->symbols, NULL);
    const int splits = splits_for(gpu_target(kernel->device), &kernel->config, blocks);
    const GpuGrid grid = {.blocks = {blocks, splits}, .threads = state->threads, .shared_bytes = state->shared_bytes};
    gpu_launch(kernel, call, state->attend, grid, NULL, 0);
    if (splits > 1)
        gpu_launch(kernel, call, state->merge_splits, (GpuGrid){.blocks = {blocks}, .threads = state->merging_threads},
                   NULL, 0);
    hidden_keys_launch(kernel, call, state->revisit);
}

static void describe(const Config *config, Text *text) {
    const int32_t *parameters = config->parameters;
    text_format(text, "%dx%d warps of %d rows x %d keys, %d stages", parameters[ROW_WARPS], parameters[KEY_WARPS],
                16 * parameters[ROW_TILES], parameters[WARP_KEYS], parameters[STAGES]);
    if (parameters[SPLITS] > 1)
        text_format(text, ", keys split %d ways", parameters[SPLITS]);
}

const Tactic cuda_mma_attention_tactic = {.name = "cuda.attention.mma",
                                          .propose = propose,
                                          .build = build,
                                          .load = load,
                                          .enqueue = enqueue,
                                          .describe = describe};
