// Attention in true float32 with wgmma: see cuda/attention/flash_split.cu.
#include "cuda/attention/attention.h"

typedef struct {
    int32_t tile_rows, tile_keys;
} FlashSplitConfig;

enum { GROUP_ROWS = 64, MOST_REGISTERS = 255, PROPOSED = 3 };

typedef struct {
    Attention attention;
    CoreOperands operands;
    int depth, columns; // padded
    Dim blocks;
    GpuFunction *attend;
    Revisit revisit;
} FlashSplitState;

static bool state_of(Arena *arena, const GpuTarget *gpu, const Group *group, FlashSplitState *state) {
    state->attention = gpu_attention_splitting(group);
    if (!state->attention.is_split ||
        !attention_core_operands(gpu, &state->attention, WIDEST_BLOCK_HEAD, &state->operands) ||
        state->operands.alignment < VECTOR_BYTES)
        return false;
    state->depth = (int)round_up(state->operands.depth, SPLIT_DEPTH);
    state->columns = (int)round_up(state->operands.value_depth, SPLIT_DEPTH);
    attention_plan_bias(arena, &state->attention, false);
    return true;
}

static int threads_of(const FlashSplitConfig *config) { return config->tile_rows / GROUP_ROWS * WARPGROUP; }

static int shared_bytes(const FlashSplitState *state, const FlashSplitConfig *config) {
    const int element_bytes = (int)sizeof(float) + SPLIT_TERMS * 2;
    return config->tile_keys * ((state->depth + state->columns) * element_bytes + VECTOR_BYTES);
}

// The terms of the queries and of the weights, the results, and one tile's share of those.
static int registers_needed(const FlashSplitState *state, const FlashSplitConfig *config) {
    enum { WORKING = 56 };
    return WORKING + (state->depth + config->tile_keys) * SPLIT_TERMS / 4 + state->columns;
}

static double estimate_us(const GpuTarget *gpu, const FlashSplitState *state, const FlashSplitConfig *config) {
    const double products_per_cycle = 2048, score_instructions = 40, tile_cycles = 600, block_cycles = 4000;
    const double depths = state->depth + state->columns, scores = config->tile_rows * config->tile_keys;
    const double multiplying = SPLIT_PRODUCTS * scores * depths / products_per_cycle;
    const double weighing = scores * score_instructions / gpu->lanes + tile_cycles,
                 splitting = config->tile_keys * depths * 2 * SPLIT_INSTRUCTIONS / gpu->lanes;
    const double blocks =
        ceil((double)dim_typical(attention_row_tiles(&state->attention, config->tile_rows)) / gpu->multiprocessors);
    const bool has_company = blocks > 1 && config->tile_rows == GROUP_ROWS &&
                             2 * shared_bytes(state, config) < gpu->shared_per_multiprocessor;
    const double tiles = attention_tiles_seen(&state->attention, config->tile_rows, config->tile_keys);
    const double cycles =
        tiles * contended(multiplying, splitting) + (tiles * weighing + block_cycles) / (has_company ? 2 : 1);
    return LAUNCH_US + blocks * cycles / gpu->cycles_per_us;
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    const GpuTarget *gpu = gpu_target(device);
    FlashSplitState state;
    if (group->kind != GROUP_ATTENTION || !target_has(gpu, GPU_WGMMA) ||
        !state_of(proposals->arena, gpu, group, &state))
        return;
    for (int rows = GROUP_ROWS; rows <= 2 * GROUP_ROWS; rows *= 2)
        for (int keys = 32; keys <= 64; keys += 16) {
            const FlashSplitConfig config = {rows, keys};
            if (registers_needed(&state, &config) <= MOST_REGISTERS)
                PROPOSE(proposals, config, estimate_us(gpu, &state, &config));
        }
    proposals_keep_best(proposals, 0, PROPOSED, NULL);
}

static Bytes build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const FlashSplitConfig *config = &CONFIG_READ(FlashSplitConfig, opaque);
    FlashSplitState state;
    state_of(arena, gpu_target(device), group, &state);
    Prelude prelude =
        attention_core_prelude(arena, &state.attention, &state.operands, config->tile_keys, config->tile_keys);
    attention_define_row_tiles(&prelude, &state.operands, threads_of(config), config->tile_rows);
    prelude_int(&prelude, "TILE_KEYS", config->tile_keys);
    prelude_int(&prelude, "COLUMNS", state.columns);
    return gpu_compile(device, arena, "attention/flash_split.cu", prelude.text.data);
}

static void load(Kernel *kernel, Bytes built) {
    const FlashSplitConfig *config = &CONFIG_READ(FlashSplitConfig, &kernel->config);
    FlashSplitState *state = kernel->state = NEW(kernel->arena, FlashSplitState);
    state_of(kernel->arena, gpu_target(kernel->device), kernel->group, state);
    bias_request_packings(kernel, &state->attention.bias);
    GpuModule *module = gpu_load(kernel, built);
    state->blocks = attention_row_tiles(&state->attention, config->tile_rows);
    state->attend = gpu_function(module, "attend", shared_bytes(state, config));
    state->revisit = hidden_keys_function(&state->attention, module);
    kernel->workspace = hidden_keys_workspace(&state->attention);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const FlashSplitConfig *config = &CONFIG_READ(FlashSplitConfig, &kernel->config);
    const FlashSplitState *state = kernel->state;
    const GpuGrid grid = {{size_in(call, state->blocks)}, threads_of(config), shared_bytes(state, config)};
    gpu_launch(kernel, call, state->attend, grid, NULL, 0);
    hidden_keys_launch(kernel, call, state->revisit);
}

static void describe(const Config *opaque, Text *text) {
    const FlashSplitConfig *config = &CONFIG_READ(FlashSplitConfig, opaque);
    text_format(text, "%d queries x %d keys", config->tile_rows, config->tile_keys);
}

const Tactic cuda_attention_flash_split = {.name = "attention.flash_split",
                                           .propose = propose,
                                           .build = build,
                                           .load = load,
                                           .pack = bias_pack,
                                           .enqueue = enqueue,
                                           .describe = describe};
