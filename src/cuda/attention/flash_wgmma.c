// Attention with wgmma and TMA: see cuda/attention/flash_wgmma.cu.
#include "cuda/attention/attention.h"
#include "cuda/gemm/wgmma.h"

typedef struct {
    int32_t groups, tile_keys, overlaps, stages, query_stages;
} FlashWgmmaConfig;

enum { GROUP_QUERIES = 64, ROW_BYTES = 128, PANEL = 64, MOST_GROUPS = 4, PROPOSED = 8 };

// How the registers are divided, by the number of computing warpgroups.
static const int producer_registers[MOST_GROUPS + 1] = {0, 248, 40, 32, 32};
static const int consumer_registers[MOST_GROUPS + 1] = {0, 248, 232, 160, 112};

typedef struct {
    Attention attention;
    CoreOperands operands;
    int cluster;        // the blocks that share a head
    int depth, columns; // of one of them
    GpuFunction *attend;
    Revisit revisit;
    Dim jobs;
    int resident_blocks;
} FlashWgmmaState;

static int shared_bytes(const FlashWgmmaState *state, const FlashWgmmaConfig *config) {
    enum { MBARRIER_BYTES = 8, STAGE_BARRIER_BYTES = 2 * MBARRIER_BYTES };
    const int key_bytes = (int)divide_up(state->depth, PANEL) * ROW_BYTES;
    const int value_bytes = (int)divide_up(state->columns, PANEL) * ROW_BYTES;
    const int half_scores =
        GROUP_QUERIES * config->tile_keys * (int)sizeof(float) + WARPGROUP / WARP * STAGE_BARRIER_BYTES;
    const int alignment = 16;
    return alignment + config->groups * (MBARRIER_BYTES + (state->cluster > 1 ? half_scores : 0)) +
           config->query_stages * (config->groups * GROUP_QUERIES * (key_bytes + state->attention.bias.table_pitch) +
                                   STAGE_BARRIER_BYTES) +
           config->stages *
               (config->tile_keys * (key_bytes + value_bytes + (int)sizeof(float) * state->attention.bias_is_by_head) +
                2 * STAGE_BARRIER_BYTES);
}

// Biases from global memory are asked for while the scores are multiplied.
static bool holds_biases(const Attention *attention) {
    return attention->bias.reads_memory && !attention->bias_is_by_head;
}

static bool has_costly_scores(const Attention *attention) {
    return (attention->has_bias && !attention->bias_is_by_head) || attention->node->attrs.attention.cap > 0;
}

static int registers_needed(const FlashWgmmaState *state, const FlashWgmmaConfig *config) {
    enum { WORKING = 32 };
    const int scores = config->tile_keys / 2;
    return WORKING + state->columns / 2 + scores + (config->overlaps ? scores / 2 : 0) +
           (holds_biases(&state->attention) ? scores : 0);
}

// An instruction must fit the registers that the threads start with, even if they take more later.
static bool instructions_fit(const FlashWgmmaState *state, const FlashWgmmaConfig *config) {
    enum { FOR_WEIGHTS = 4 };
    return max_i64(config->tile_keys / 2, state->columns / 2 + FOR_WEIGHTS) + WGMMA_OTHER_REGISTERS <=
           wgmma_threads(config->groups, 1, false).registers;
}

static Dim jobs_of(const Attention *attention, const FlashWgmmaConfig *config) {
    const Dim tiles = dim_div_up(attention->queries, dim_of((int64_t)config->groups * GROUP_QUERIES));
    return dim_mul(dim_mul(attention->batch, attention->heads), tiles);
}

// The constants are fitted to an H200.
static double estimate_us(const GpuTarget *gpu, const FlashWgmmaState *state, const FlashWgmmaConfig *config) {
    const double products_per_cycle = 2048, scores_per_cycle = 15, fetched_bytes_per_cycle = 35,
                 exchange_cycles_per_key = 20;
    const double tile_cycles = 20, group_cycles = 700, column_cycles = 5; // the last two of each job
    const Attention *attention = &state->attention;
    const int groups = config->groups, keys = config->tile_keys;
    const double depths = (double)(round_up(state->depth, 16) + state->columns);
    // Against fewer keys than queries, reading the queries from shared memory takes longer than their products.
    const double idle = (double)max_i64(GROUP_QUERIES - keys, 0) * state->depth / 2;
    const double multiplying = GROUP_QUERIES * (keys * depths + idle) / products_per_cycle;
    const double weighing = GROUP_QUERIES * keys / scores_per_cycle * (has_costly_scores(attention) ? 1.5 : 1);
    // The more that is in flight, the more of the shorter of the two hides behind the longer. But four groups have too
    // few registers for costly scores.
    const double in_flight =
        0.7 * (groups == MOST_GROUPS && has_costly_scores(attention) ? 1 : groups) + 0.25 * config->overlaps;
    const double tile = tile_cycles + fmax(multiplying, weighing) + fmin(multiplying, weighing) / in_flight;
    const double all_keys = (double)dim_typical(attention->keys);
    const double rounds = ceil((double)dim_typical(jobs_of(attention, config)) * state->cluster / gpu->multiprocessors);
    const double mean_tiles = attention_tiles_seen(attention, groups * GROUP_QUERIES, keys);
    const double most_tiles = attention->node->attrs.attention.window ? mean_tiles : ceil(all_keys / keys);
    const double exchange_cycles = state->cluster > 1 ? exchange_cycles_per_key * keys : 0;
    const double step = fmax(groups * tile, 2 * keys * depths / fetched_bytes_per_cycle) + exchange_cycles;
    const double cycles = fmax(rounds * mean_tiles, most_tiles) * step +
                          rounds * (groups * group_cycles + state->columns * column_cycles);
    return LAUNCH_US + cycles / gpu->cycles_per_us;
}

// As many stages as fit and are of use; false if too few do.
static bool choose_stages(const GpuTarget *gpu, const FlashWgmmaState *state, FlashWgmmaConfig *config) {
    static const int choices[][2] = {{4, 2}, {3, 2}, {2, 2}, {3, 1}, {2, 1}};
    for (int i = 0; i < COUNT(choices); i++) {
        config->stages = choices[i][0];
        config->query_stages = choices[i][1];
        if (shared_bytes(state, config) <= gpu->shared_per_block)
            return true;
    }
    return false;
}

static bool state_of(Arena *arena, const GpuTarget *gpu, const Group *group, FlashWgmmaState *state) {
    state->attention = gpu_attention_of(group);
    if (!attention_core_operands(gpu, &state->attention, WIDEST_CLUSTER_HEAD, &state->operands) ||
        state->operands.alignment < BUFFER_ALIGNMENT || dtype_size(state->operands.dtype) != 2)
        return false;
    for (AttentionOperand i = QUERY; i <= VALUE; i++) {
        for (int axis = 0; axis < 3; axis++) {
            if (dim_lower_bound(state->operands.views[i].strides[axis]) < 0)
                return false;
        }
    }
    const bool is_wide = max_i64(state->operands.depth, state->operands.value_depth) > WIDEST_BLOCK_HEAD;
    state->cluster = is_wide ? 2 : 1;
    state->depth = is_wide ? (int)round_up(state->operands.depth / 2, 16) : state->operands.depth;
    state->columns = is_wide ? (int)round_up(state->operands.value_depth / 2, 16) : state->operands.value_depth;
    attention_plan_bias(arena, &state->attention, true);
    return true;
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    enum { MOST_KEYS = 256, BEST_FOR_EACH_SIZE = 3 };
    const GpuTarget *gpu = gpu_target(device);
    FlashWgmmaState state;
    if (group->kind != GROUP_ATTENTION || !target_has(gpu, GPU_WGMMA) ||
        !state_of(proposals->arena, gpu, group, &state))
        return;
    for (int groups = 1; groups <= MOST_GROUPS; groups++) {
        const int first = proposals->configs.count;
        for (int keys = 16; keys <= MOST_KEYS; keys += 16) {
            const int most_overlaps = dim_upper_bound(state.attention.keys) > keys;
            for (int overlaps = 0; overlaps <= most_overlaps; overlaps++) {
                FlashWgmmaConfig config = {.groups = groups, .tile_keys = keys, .overlaps = overlaps};
                if (registers_needed(&state, &config) > consumer_registers[groups] ||
                    !instructions_fit(&state, &config) || !choose_stages(gpu, &state, &config))
                    continue;
                PROPOSE(proposals, config, estimate_us(gpu, &state, &config));
            }
        }
        proposals_keep_best(proposals, first, BEST_FOR_EACH_SIZE, NULL);
    }
    proposals_keep_best(proposals, 0, PROPOSED, NULL);
}

static Bytes build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const FlashWgmmaConfig *config = &CONFIG_READ(FlashWgmmaConfig, opaque);
    FlashWgmmaState state;
    state_of(arena, gpu_target(device), group, &state);
    Prelude prelude =
        attention_core_prelude(arena, &state.attention, &state.operands, config->tile_keys, config->tile_keys);
    prelude_ints(&prelude, "GROUPS TILE_KEYS OVERLAPS STAGES QUERY_STAGES", opaque->parameters);
    prelude_int(&prelude, "CLUSTER", state.cluster);
    prelude_int(&prelude, "OWN_DEPTH", state.depth);
    prelude_int(&prelude, "COLUMNS", state.columns);
    prelude_int(&prelude, "STAGES_BIAS", state.attention.bias_is_by_head);
    prelude_int(&prelude, "HOLDS_BIASES", holds_biases(&state.attention));
    prelude_int(&prelude, "PRODUCER_REGISTERS", producer_registers[config->groups]);
    prelude_int(&prelude, "CONSUMER_REGISTERS", consumer_registers[config->groups]);
    return gpu_compile(device, arena, "attention/flash_wgmma.cu", prelude.text.data);
}

static void load(Kernel *kernel, Bytes built) {
    const FlashWgmmaConfig *config = &CONFIG_READ(FlashWgmmaConfig, &kernel->config);
    FlashWgmmaState *state = kernel->state = NEW(kernel->arena, FlashWgmmaState);
    state_of(kernel->arena, gpu_target(kernel->device), kernel->group, state);
    bias_request_packings(kernel, &state->attention.bias);
    const int shared = shared_bytes(state, config);
    state->jobs = jobs_of(&state->attention, config);
    GpuModule *module = gpu_load(kernel, built);
    state->attend = gpu_function(module, "attend", shared);
    state->revisit = hidden_keys_function(&state->attention, module);
    kernel->workspace = hidden_keys_workspace(&state->attention);
    state->resident_blocks =
        gpu_resident_blocks(state->attend, WARPGROUP * (config->groups + 1), shared, state->cluster);
}

static TensorMap map_of(const Kernel *kernel, const KernelArgs *call, AttentionOperand operand, int rows) {
    const FlashWgmmaState *state = kernel->state;
    const StridedView *view = &state->operands.views[operand];
    const Dim *sizes = state->attention.node->in[operand]->shape.dims;
    const int size = dtype_size(state->operands.dtype);
    TensorLayout layout = {.data = (const char *)call->ports[view->port] + size * size_in(call, view->offset),
                           .dtype = state->operands.dtype,
                           .rank = 4,
                           .sizes = {sizes[3].constant},
                           .swizzle = ROW_BYTES};
    for (int axis = 0; axis < 3; axis++) {
        layout.sizes[3 - axis] = size_in(call, sizes[axis]);
        layout.strides[2 - axis] = size * size_in(call, view->strides[axis]);
    }
    return gpu_tiled_map(kernel->device, &layout, (const int[]){PANEL, rows, 1, 1});
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const FlashWgmmaConfig *config = &CONFIG_READ(FlashWgmmaConfig, &kernel->config);
    const FlashWgmmaState *state = kernel->state;
    // Without keys nothing is loaded through their maps, which cannot be empty.
    const bool has_keys = size_in(call, state->attention.keys) > 0;
    TensorMap queries = map_of(kernel, call, QUERY, config->groups * GROUP_QUERIES);
    TensorMap keys = has_keys ? map_of(kernel, call, KEY, config->tile_keys) : queries;
    TensorMap values = has_keys ? map_of(kernel, call, VALUE, config->tile_keys) : queries;
    const int64_t jobs = size_in(call, state->jobs);
    const GpuGrid grid = {.blocks = {min_i64(jobs * state->cluster, state->resident_blocks)},
                          .threads = WARPGROUP * (config->groups + 1),
                          .shared_bytes = shared_bytes(state, config),
                          .cluster = state->cluster};
    gpu_launch(kernel, call, state->attend, grid, (void *[]){&queries, &keys, &values}, 3);
    hidden_keys_launch(kernel, call, state->revisit);
}

static void describe(const Config *opaque, Text *text) {
    const FlashWgmmaConfig *config = &CONFIG_READ(FlashWgmmaConfig, opaque);
    text_format(text, "%d queries x %d keys, %d stages%s", config->groups * GROUP_QUERIES, config->tile_keys,
                config->stages, config->overlaps ? ", overlapped" : "");
}

const Tactic cuda_attention_flash_wgmma = {.name = "attention.flash_wgmma",
                                           .propose = propose,
                                           .build = build,
                                           .load = load,
                                           .pack = bias_pack,
                                           .enqueue = enqueue,
                                           .describe = describe};
