// Attention with mma.sync: see cuda/attention/flash_mma.cu.
#include "cuda/attention/attention.h"

typedef struct {
    int32_t row_warps, row_tiles, key_warps, warp_keys, stages, splits;
} FlashMmaConfig;

enum { PROPOSED = 6, MOST_SPLITS = 8, SPLIT_BLOCKS_PER_MULTIPROCESSOR = 3 };

typedef struct {
    int tile_rows, tile_keys, threads, shared_bytes;
    int partial_bytes, merging_threads;
    Dim blocks;
    GpuFunction *attend, *merge_splits;
    Revisit revisit;
} FlashMmaState;

static int64_t most_split_blocks(const GpuTarget *gpu) {
    return (int64_t)SPLIT_BLOCKS_PER_MULTIPROCESSOR * gpu->multiprocessors;
}

// How many blocks share the keys, given how many there would be otherwise.
static int splits_for(const GpuTarget *gpu, const FlashMmaConfig *config, int64_t blocks) {
    return blocks <= most_split_blocks(gpu) / config->splits ? config->splits : 1;
}

static int operand_size(const Attention *attention) { return dtype_size(attention->node->in[QUERY]->dtype); }

static FlashMmaState state_of(const Attention *attention, const FlashMmaConfig *config) {
    enum { ROW_PADDING = 16, VECTORS_BYTES = WARP * 16 };
    const int columns = (int)round_up(attention->value_depth.constant, 16);
    const int terms = attention->is_split ? SPLIT_TERMS : 1,
              term_size = attention->is_split ? 2 : operand_size(attention);
    const int depth = (int)round_up(attention->depth.constant, 32 / term_size);
    const int key_pitch = terms * (depth * term_size + ROW_PADDING),
              value_pitch = terms * (columns * term_size + ROW_PADDING);
    FlashMmaState state = {.tile_rows = 16 * config->row_tiles * config->row_warps,
                           .tile_keys = config->warp_keys * config->key_warps,
                           .threads = WARP * config->row_warps * config->key_warps,
                           .partial_bytes = (columns / 8 + 1) * VECTORS_BYTES,
                           .merging_threads = columns / 16 * WARP};
    const int stages = config->stages * state.tile_keys * (key_pitch + value_pitch);
    const int partials = config->key_warps > 1 ? state.tile_rows / 16 * config->key_warps : 0;
    state.shared_bytes = state.tile_rows * key_pitch + (int)max_i64(stages, (int64_t)partials * state.partial_bytes);
    if (attention->is_split)
        state.shared_bytes += state.tile_keys * (depth + columns) * operand_size(attention);
    state.blocks = attention_row_tiles(attention, state.tile_rows);
    return state;
}

static int registers_needed(const Attention *attention, const FlashMmaConfig *config) {
    enum { WORKING = 48, MOST_FOR_QUERIES = 32 };
    const int tiles = config->row_tiles, scores = config->warp_keys / 2;
    const int biases = !attention->has_bias ? 0 : attention->bias_is_by_key ? scores / 2 : tiles * scores;
    const int terms = attention->is_split ? tiles * scores / 2 : 0;
    return WORKING + terms + tiles * (scores + (int)attention->value_depth.constant / 2) + biases +
           (int)min_i64(tiles * attention->depth.constant * operand_size(attention) / 8, MOST_FOR_QUERIES);
}

static double estimate_us(const GpuTarget *gpu, const Attention *attention, const FlashMmaConfig *config) {
    const double fetched_bytes_per_cycle = 40, shared_bytes_per_cycle = 128;
    const double products_per_cycle =
                     gpu->mma_bytes_per_cycle / (attention->is_split ? 2 * SPLIT_PRODUCTS : operand_size(attention)),
                 cycles_per_score = 0.1, latency_cycles = 600, tile_cycles = 40;
    const FlashMmaState state = state_of(attention, config);
    const double depths = (double)(attention->depth.constant + attention->value_depth.constant);
    const double scores = (double)state.tile_rows * state.tile_keys,
                 tile_bytes = operand_size(attention) * depths * state.tile_keys;
    const double reading = (attention->is_split ? 1.5 * config->row_warps + SPLIT_INSTRUCTIONS : config->row_warps) *
                           tile_bytes / shared_bytes_per_cycle;
    const double computing =
        fmax(scores * depths / products_per_cycle, reading) + scores * cycles_per_score + tile_cycles;
    const double fetching = tile_bytes / fetched_bytes_per_cycle;
    const double blocks = ceil((double)dim_typical(state.blocks) * config->splits / gpu->multiprocessors);
    const int by_registers = (1 << 16) / (registers_needed(attention, config) * state.threads);
    const double together =
        fmax(fmin(blocks, (double)min_i64(gpu->shared_per_multiprocessor / state.shared_bytes, by_registers)), 1);
    const double tiles = ceil(attention_tiles_seen(attention, state.tile_rows, state.tile_keys) / config->splits);
    // What one block waits for is hidden by the others on its multiprocessor.
    const double waiting =
        fmax(tiles - 1, 0) * (config->stages > 1 || attention->is_split ? latency_cycles / 2
                                                                        : latency_cycles + fmin(computing, fetching)) +
        2 * latency_cycles;
    const double merging = config->key_warps > 1 ? state.tile_rows * config->key_warps * depths / 32 : 0;
    return LAUNCH_US * (config->splits > 1 ? 2 : 1) +
           blocks * (tiles * fmax(computing, fetching) + merging + waiting / together) / gpu->cycles_per_us;
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    enum { MOST_REGISTERS = 255 };
    // ROW_WARPS, ROW_TILES and KEY_WARPS
    static const int32_t grids[][3] = {{1, 1, 4}, {1, 1, 8}, {2, 1, 2}, {2, 1, 4},
                                       {4, 1, 1}, {4, 1, 2}, {8, 1, 1}, {4, 2, 1}};
    if (group->kind != GROUP_ATTENTION)
        return;
    const GpuTarget *gpu = gpu_target(device);
    const Attention attention = gpu_attention_splitting(group);
    CoreOperands operands;
    if (!attention_core_operands(gpu, &attention, WIDEST_BLOCK_HEAD, &operands))
        return;
    for (int i = 0; i < COUNT(grids); i++) {
        for (int keys = 16; keys <= 64; keys *= 2) {
            FlashMmaConfig config = {grids[i][0], grids[i][1], grids[i][2], keys, .stages = 2, .splits = 1};
            const FlashMmaState state = state_of(&attention, &config);
            if (dim_upper_bound(attention.keys) <= state.tile_keys || state.shared_bytes > gpu->shared_per_block ||
                !target_has(gpu, GPU_ASYNC_COPY) || attention.is_split)
                config.stages = 1;
            if (state_of(&attention, &config).shared_bytes > gpu->shared_per_block ||
                registers_needed(&attention, &config) > MOST_REGISTERS)
                continue;
            const int most_splits = state.tile_rows == 16 && config.key_warps <= 4 ? MOST_SPLITS : 1;
            for (int splits = 1; splits <= most_splits; splits *= 2) {
                config.splits = splits;
                if (splits_for(gpu, &config, dim_typical(state.blocks)) == splits)
                    PROPOSE(proposals, config, estimate_us(gpu, &attention, &config));
            }
        }
    }
    proposals_keep_best(proposals, 0, PROPOSED, NULL);
}

static Bytes build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const FlashMmaConfig *config = &CONFIG_READ(FlashMmaConfig, opaque);
    Attention attention = gpu_attention_splitting(group);
    attention_plan_bias(arena, &attention, false);
    CoreOperands operands;
    attention_core_operands(gpu_target(device), &attention, WIDEST_BLOCK_HEAD, &operands);
    const FlashMmaState state = state_of(&attention, config);
    Prelude prelude = attention_core_prelude(arena, &attention, &operands, state.tile_keys, config->warp_keys);
    attention_define_row_tiles(&prelude, &operands, state.threads, state.tile_rows);
    prelude_ints(&prelude, "ROW_WARPS ROW_TILES KEY_WARPS WARP_KEYS STAGES SPLITS", opaque->parameters);
    return gpu_compile(device, arena, "attention/flash_mma.cu", prelude.text.data);
}

static void load(Kernel *kernel, Bytes built) {
    const FlashMmaConfig *config = &CONFIG_READ(FlashMmaConfig, &kernel->config);
    Attention attention = gpu_attention_splitting(kernel->group);
    attention_plan_bias(kernel->arena, &attention, false);
    bias_request_packings(kernel, &attention.bias);
    FlashMmaState *state = kernel->state = NEW(kernel->arena, FlashMmaState);
    *state = state_of(&attention, config);
    GpuModule *module = gpu_load(kernel, built);
    state->attend = gpu_function(module, "attend", state->shared_bytes);
    state->revisit = hidden_keys_function(&attention, module);
    kernel->workspace = hidden_keys_workspace(&attention);
    kernel->serves_any_length = !dim_has_lengths(hidden_keys_count(attention.node)) && !dim_has_lengths(state->blocks);
    if (config->splits > 1) {
        const int64_t partials = most_split_blocks(gpu_target(kernel->device)) * config->key_warps;
        state->merge_splits = gpu_function(module, "merge_splits", 0);
        kernel->workspace = dim_plus(kernel->workspace, partials * state->partial_bytes);
    }
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const FlashMmaConfig *config = &CONFIG_READ(FlashMmaConfig, &kernel->config);
    const FlashMmaState *state = kernel->state;
    const int64_t blocks = size_in(call, state->blocks);
    const int splits = splits_for(gpu_target(kernel->device), config, blocks);
    const GpuGrid grid = {.blocks = {blocks, splits}, .threads = state->threads, .shared_bytes = state->shared_bytes};
    gpu_launch(kernel, call, state->attend, grid, NULL, 0);
    if (splits > 1)
        gpu_launch(kernel, call, state->merge_splits, (GpuGrid){.blocks = {blocks}, .threads = state->merging_threads},
                   NULL, 0);
    hidden_keys_launch(kernel, call, state->revisit);
}

static void describe(const Config *opaque, Text *text) {
    const FlashMmaConfig *config = &CONFIG_READ(FlashMmaConfig, opaque);
    text_format(text, "%dx%d warps of %d rows x %d keys, %d stages", config->row_warps, config->key_warps,
                16 * config->row_tiles, config->warp_keys, config->stages);
    if (config->splits > 1)
        text_format(text, ", keys split %d ways", config->splits);
}

const Tactic cuda_attention_flash_mma = {.name = "attention.flash_mma",
                                         .propose = propose,
                                         .build = build,
                                         .load = load,
                                         .pack = bias_pack,
                                         .enqueue = enqueue,
                                         .describe = describe};
