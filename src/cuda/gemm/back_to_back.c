// The tactic of cuda/gemm/back_to_back.cuh and its two kernels, with its cost model.
#include "cuda/gemm/gemm_chains.h"
#include "cuda/gemm/packing.h"
#include "cuda/gemm/wgmma.h"

enum { PROPOSALS = 3, COLUMN_UNIT = 32, NARROWEST_ROW = 64, FEWEST_STAGES = 3, MOST_MMA_STAGES = 5 };
typedef enum { HEAD, WIDE, TAIL, LAYERS } ChainRole;
typedef enum { HEAD_TERM, OWN_TERM, ADDEND_TERM, TAIL_TERM, TERMS } TermPlace;

static const char *const LAYER_NAMES[LAYERS] = {"Head", "Wide", "Tail"};
static const char *const TERM_NAMES[TERMS] = {"HeadTerm", "OwnTerm", "AddendTerm", "TailTerm"};
static const ChainRole LAYER_OF[TERMS] = {HEAD, WIDE, WIDE, TAIL};

typedef struct {
    int32_t tile_m, tile_n; // of a part of the wide layer
    int32_t blocks_per_sm, warp_rows, resident, stages, late_trigger;
    EpilogueShape shapes[LAYERS];
} BackToBackConfig;

// One of the products.
typedef struct {
    bool exists, is_held;
    GemmProblem problem;
    // Unless it is held, one of these:
    TmaOperand source;
    Piece piece;
} Summand;

typedef struct {
    bool has_wgmma;
    GemmProblem layers[LAYERS]; // zeroed if missing
    Summand terms[TERMS];
    EpilogueCost costs[LAYERS]; // left to find_costs, since they take a while
} BackToBack;

// What follows from a config.
typedef struct {
    WgmmaThreads threads;
    int widths[LAYERS]; // 0 if missing
    struct {
        int row_bytes, slices, held_at, weights_at;
    } terms[TERMS];
    int staged_at[LAYERS];
    int parts, a_stage, b_stage, resident_bytes, barriers_at, shared_bytes;
} BackToBackLayout;

typedef struct {
    BackToBack chain;
    GpuFunction *function;
    BackToBackLayout layout;
} BackToBackState;

static bool set_term(Summand *term, GemmProblem problem, bool is_held, const GpuTarget *target) {
    *term = (Summand){true, is_held, problem};
    // A held operand would not be rounded to TF32.
    if (!gemm_tensor_type(problem.gemm.node, target) || problem.dtype == KILN_FLOAT32 ||
        !weights_can_be_packed(&problem))
        return false;
    if (is_held)
        return true;
    if (target_has(target, GPU_WGMMA))
        return tma_operand_of(&problem, SIDE_A, &term->source) && !term->source.transposed;
    term->piece = piece_of(&problem, SIDE_A, VECTOR_BYTES / problem.element, true);
    return term->piece.count * problem.element == VECTOR_BYTES;
}

static bool back_to_back_of(const Group *group, const GpuTarget *target, BackToBack *chain) {
    GemmProblem layers[MAX_LAYERS];
    const int count = target_has(target, GPU_ASYNC_COPY) ? chain_layers(group, layers) : 0;
    if (count < 2)
        return false;
    const bool has_head = count == LAYERS || layers[1].addend || (!layers[0].addend && layers[0].n <= layers[1].n);
    *chain = (BackToBack){target_has(target, GPU_WGMMA)};
    memcpy(chain->layers + !has_head, layers, (size_t)count * sizeof *layers);
    for (ChainRole layer = HEAD; layer <= TAIL; layer += TAIL - HEAD) {
        const GemmProblem *end = &chain->layers[layer];
        if (end->group &&
            (end->addend || end->n > MAX_HELD_COLUMNS ||
             !set_term(&chain->terms[layer == HEAD ? HEAD_TERM : TAIL_TERM], *end, layer == TAIL, target)))
            return false;
    }
    const GemmProblem *wide = &chain->layers[WIDE];
    return set_term(&chain->terms[OWN_TERM], *wide, has_head, target) &&
           (!wide->addend || set_term(&chain->terms[ADDEND_TERM], problem_addend(wide), false, target));
}

static void find_costs(BackToBack *chain) {
    for (ChainRole layer = HEAD; layer < LAYERS; layer++)
        chain->costs[layer] =
            chain->layers[layer].group ? epilogue_cost(&chain->layers[layer]) : (EpilogueCost){.narrowest_output = 1};
}

static bool comes_by_tma(const BackToBack *chain, const Summand *term) { return chain->has_wgmma && !term->is_held; }

static WgmmaThreads threads_of(const BackToBack *chain, const BackToBackConfig *config) {
    enum { REGISTERS = 65536, MOST_EACH = 255, FOR_COPIES = 32 };
    if (chain->has_wgmma)
        return wgmma_threads(config->tile_m / 64, config->blocks_per_sm, true);
    const int count = config->tile_m / config->warp_rows * WARP;
    return (WgmmaThreads){count, (int)min_i64(REGISTERS / count / config->blocks_per_sm, MOST_EACH) - FOR_COPIES};
}

static BackToBackLayout layout_of(const BackToBack *chain, const BackToBackConfig *config) {
    BackToBackLayout layout = {.threads = threads_of(chain, config)};
    for (ChainRole layer = HEAD; layer < LAYERS; layer++)
        layout.widths[layer] =
            layer == WIDE ? config->tile_n : (int)round_up((int64_t)chain->layers[layer].n, COLUMN_UNIT);
    layout.parts = (int)divide_up((int64_t)chain->layers[WIDE].n, config->tile_n);
    int held_bytes = 0;
    for (TermPlace place = HEAD_TERM; place < TERMS; place++) {
        const Summand *term = &chain->terms[place];
        if (!term->exists)
            continue;
        const int64_t channels = term->is_held      ? layout.widths[LAYER_OF[place] - 1]
                                 : chain->has_wgmma ? term->source.channels.constant
                                                    : term->problem.gemm.k.constant;
        const int64_t bytes = channels * term->problem.element;
        const bool is_narrow = term->is_held ? bytes % WIDEST_ROW != 0 : bytes <= NARROWEST_ROW;
        const int row_bytes = layout.terms[place].row_bytes = is_narrow ? NARROWEST_ROW : WIDEST_ROW;
        layout.terms[place].slices = (int)(comes_by_tma(chain, term) ? tma_slices(&term->source, row_bytes).constant
                                                                     : divide_up(bytes, row_bytes));
        const int slice_bytes = layout.widths[LAYER_OF[place]] * row_bytes;
        layout.terms[place].weights_at = layout.resident_bytes;
        if (config->resident)
            layout.resident_bytes += layout.terms[place].slices * (place == HEAD_TERM ? 1 : layout.parts) * slice_bytes;
        else
            layout.b_stage = (int)max_i64(layout.b_stage, slice_bytes);
        layout.terms[place].held_at = held_bytes;
        if (term->is_held)
            held_bytes += layout.terms[place].slices * config->tile_m * row_bytes;
        else
            layout.a_stage = (int)max_i64(layout.a_stage, (int64_t)config->tile_m * row_bytes);
    }
    const int pipeline_bytes = config->stages * (layout.a_stage + layout.b_stage);
    for (TermPlace place = HEAD_TERM; place < TERMS; place++) {
        layout.terms[place].held_at += pipeline_bytes;
        layout.terms[place].weights_at += pipeline_bytes + held_bytes;
    }
    layout.barriers_at = pipeline_bytes + held_bytes + layout.resident_bytes;
    for (ChainRole layer = HEAD; layer < LAYERS; layer++) {
        layout.staged_at[layer] = layout.barriers_at;
        layout.barriers_at += (layer == WIDE ? layout.parts : 1) *
                              epilogue_staged_bytes(&chain->costs[layer], config->shapes[layer], layout.widths[layer]);
    }
    layout.shared_bytes = layout.barriers_at + (chain->has_wgmma ? BARRIER_BYTES : 0);
    return layout;
}

// ---- Proposing ----

// As wgmma_cycles. Each warp reads all the columns from shared memory.
static double mma_cycles(const GpuTarget *target, double warp_rows, double columns) {
    const double shared_bytes_per_cycle = 128;
    return contended(columns / target->mma_bytes_per_cycle, (1 + columns / warp_rows) / shared_bytes_per_cycle);
}

static double estimate_us(const BackToBack *chain, const BackToBackConfig *config, const GpuTarget *target) {
    const double bytes_in = 64, drain_cycles = 300, step_cycles = 70;
    const BackToBackLayout layout = layout_of(chain, config);
    const double rounds = ceil(ceil(chain->layers[WIDE].m / config->tile_m) / target->multiprocessors);
    double multiply = 0, load = 0, finish = 0, waits = 0;
    for (TermPlace place = HEAD_TERM; place < TERMS; place++) {
        const double slices = layout.terms[place].slices * (place == HEAD_TERM ? 1 : layout.parts);
        const double bytes = slices * layout.terms[place].row_bytes, width = layout.widths[LAYER_OF[place]];
        multiply += bytes * config->tile_m *
                    (chain->has_wgmma ? wgmma_cycles(width) : mma_cycles(target, config->warp_rows, width));
        load += bytes * (width / (config->resident ? rounds : 1) + (chain->terms[place].is_held ? 0 : config->tile_m)) /
                bytes_in;
        waits += config->resident && chain->terms[place].is_held ? 0 : slices * step_cycles;
    }
    for (ChainRole layer = HEAD; layer < LAYERS; layer++) {
        const double times = layer == WIDE ? layout.parts : layout.widths[layer] > 0;
        finish += times * config->tile_m * layout.widths[layer] * chain->costs[layer].instructions / target->lanes;
        waits += times * drain_cycles;
    }
    // Warpgroups fill each other's waits and epilogues, but not perfectly.
    const double warpgroups = (double)config->tile_m / config->warp_rows / 4;
    const double alone = multiply + finish + waits * warpgroups,
                 at_once = warpgroups * fmin(rounds, config->blocks_per_sm);
    const double cycles = rounds * contended(contended(multiply, load), alone / at_once);
    return LAUNCH_US +
           contended(cycles / target->cycles_per_us, cached_memory_us(group_bytes(chain->layers[WIDE].group), target));
}

// Gives the config its stages and its epilogues, and returns whether it fits.
static bool complete(const BackToBack *chain, const GpuTarget *target, BackToBackConfig *config) {
    const GemmProblem *wide = &chain->layers[WIDE];
    if (config->resident && (wide->m <= config->tile_m * target->multiprocessors * config->blocks_per_sm ||
                             wide->n * wide->k > target->shared_per_block ||
                             chain->layers[HEAD].n * chain->layers[HEAD].k > target->shared_per_block))
        return false;
    const BackToBackLayout layout = layout_of(chain, config);
    for (ChainRole layer = HEAD; layer < LAYERS; layer++) {
        const int sums = (layout.widths[layer] + (layer == WIDE ? layout.widths[TAIL] : 0)) * config->warp_rows / WARP;
        const int width = layout.widths[layer], spare = layout.threads.registers - sums - WORKING_REGISTERS;
        config->shapes[layer] = chain->has_wgmma
                                    ? epilogue_shape_staging(&chain->costs[layer], width, 1, spare, true, true)
                                    : epilogue_shape(&chain->costs[layer], width, spare, true);
        // An instruction must fit the registers that the threads start with, even if they take more later.
        if (chain->has_wgmma && width / 2 + WGMMA_OTHER_REGISTERS >
                                    wgmma_threads(config->tile_m / 64, config->blocks_per_sm, false).registers)
            return false;
        if (layout.widths[layer] && config->shapes[layer].early_fetches == 0)
            return false;
    }
    const int room = wgmma_shared_room(target, config->blocks_per_sm) - layout_of(chain, config).shared_bytes;
    config->stages =
        (int)min_i64(room / (layout.a_stage + layout.b_stage), chain->has_wgmma ? MAX_STAGES : MOST_MMA_STAGES);
    return config->stages >= FEWEST_STAGES;
}

static double parts_estimate_us(Device *device, const Tactic *tactic, const Group *chain) {
    double total = 0;
    for (int i = 0; i < chain->n_parts; i++) {
        Proposals own = {arena_scratch()};
        tactic->propose(device, chain->parts[i], &own);
        proposals_keep_best(&own, 0, 1, NULL);
        total += own.configs.count ? own.configs.items[0].estimate_us : INFINITY;
        arena_destroy(own.arena);
    }
    return total;
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    enum { SETTINGS = 9 };
    static const BackToBackConfig with_wgmma[SETTINGS] = {{64, 64, 1, 16},   {64, 64, 2, 16},   {128, 64, 1, 16},
                                                          {192, 64, 1, 16},  {64, 128, 1, 16},  {64, 128, 2, 16},
                                                          {128, 128, 1, 16}, {192, 128, 1, 16}, {256, 64, 1, 16}};
    static const BackToBackConfig with_mma[SETTINGS] = {{64, 64, 1, 16},  {64, 64, 2, 16},  {64, 64, 3, 16},
                                                        {64, 128, 2, 16}, {128, 64, 1, 16}, {128, 64, 2, 32},
                                                        {128, 32, 2, 32}, {256, 64, 1, 32}, {128, 128, 1, 16}};
    const GpuTarget *target = gpu_target(device);
    BackToBack chain;
    if (!back_to_back_of(group, target, &chain))
        return;
    find_costs(&chain);
    const double doubt_us = 1,
                 worth_trying_us =
                     parts_estimate_us(device, chain.has_wgmma ? &cuda_gemm_wgmma : &cuda_gemm_mma, group) + doubt_us;
    for (int i = 0; i < (chain.has_wgmma ? 2 : 1) * SETTINGS; i++) {
        BackToBackConfig config = (chain.has_wgmma ? with_wgmma : with_mma)[i % SETTINGS];
        config.resident = i >= SETTINGS;
        const double estimate = complete(&chain, target, &config) ? estimate_us(&chain, &config, target) : INFINITY;
        config.late_trigger = triggers_late(estimate);
        if (estimate < worth_trying_us)
            PROPOSE(proposals, config, estimate);
    }
    proposals_keep_best(proposals, 0, PROPOSALS, gemm_likeness);
}

// ---- Building and running ----

static void define_term(Prelude *prelude, const BackToBack *chain, const BackToBackLayout *layout, TermPlace place,
                        const GpuTarget *target) {
    const Summand *term = &chain->terms[place];
    const char *source = term->is_held ? "void" : arena_format(prelude->arena, "%sSource", TERM_NAMES[place]);
    if (comes_by_tma(chain, term))
        tma_define(prelude, source, &term->source, dim_of(1), term->problem.gemm.m, layout->terms[place].row_bytes,
                   false);
    else if (!term->is_held)
        piece_define_locator(prelude, source, &term->problem, term->piece);
    text_format(
        &prelude->text,
        "struct %s {\n"
        "    typedef %s Operand;\n"
        "    typedef %s Source;\n"
        "    static constexpr int ROW_BYTES = %d, SLICES = %d, WIDTH = %d, PORT = %d, HELD_AT = %d, WEIGHTS_AT = %d;\n"
        "};\n",
        TERM_NAMES[place], gemm_tensor_type(term->problem.gemm.node, target), source, layout->terms[place].row_bytes,
        layout->terms[place].slices, layout->widths[LAYER_OF[place]], weights_port(&term->problem),
        layout->terms[place].held_at, layout->terms[place].weights_at);
}

static TermPlace first_term(const BackToBack *chain) { return chain->terms[HEAD_TERM].exists ? HEAD_TERM : OWN_TERM; }

static Bytes build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const BackToBackConfig *config = &CONFIG_READ(BackToBackConfig, opaque);
    BackToBack chain;
    back_to_back_of(group, gpu_target(device), &chain);
    find_costs(&chain);
    const BackToBackLayout layout = layout_of(&chain, config);
    Prelude prelude = problem_prelude(arena, &chain.layers[WIDE], config->tile_n);
    wgmma_define_threads(&prelude, layout.threads, config->blocks_per_sm);
    prelude_int(&prelude, "TILE_M", config->tile_m);
    prelude_int(&prelude, "BLOCKS", config->warp_rows / 16);
    prelude_int(&prelude, "HAS_ASYNC_COPY", true);
    prelude_int(&prelude, "STAGES", config->stages);
    prelude_int(&prelude, "LATE_TRIGGER", config->late_trigger);
    prelude_int(&prelude, "HEAD_N", layout.widths[HEAD]);
    prelude_int(&prelude, "TAIL_N", layout.widths[TAIL]);
    prelude_int(&prelude, "HAS_ADDEND", chain.terms[ADDEND_TERM].exists);
    prelude_int(&prelude, "A_STAGE", layout.a_stage);
    prelude_int(&prelude, "B_STAGE", layout.b_stage);
    prelude_ints(&prelude, "RESIDENT RESIDENT_BYTES", (int32_t[]){config->resident, layout.resident_bytes});
    prelude_ints(&prelude, "HEAD_STAGED_AT WIDE_STAGED_AT TAIL_STAGED_AT", layout.staged_at);
    prelude_int(&prelude, "BARRIERS_AT", layout.barriers_at);
    for (TermPlace place = HEAD_TERM; place < TERMS; place++)
        if (chain.terms[place].exists)
            define_term(&prelude, &chain, &layout, place, gpu_target(device));
    text_format(&prelude.text, "typedef %s FirstTerm;\n", TERM_NAMES[first_term(&chain)]);
    for (ChainRole layer = HEAD; layer < LAYERS; layer++)
        if (layout.widths[layer])
            epilogue_define(&prelude, LAYER_NAMES[layer], &chain.layers[layer], config->shapes[layer], config->tile_m,
                            layout.widths[layer]);
    return gpu_compile(device, arena, chain.has_wgmma ? "gemm/back_to_back_wgmma.cu" : "gemm/back_to_back_mma.cu",
                       prelude.text.data);
}

static WeightOrder weight_order(const Kernel *kernel, TermPlace place) {
    const BackToBackState *state = kernel->state;
    const Summand *term = &state->chain.terms[place];
    const BackToBackLayout *layout = &state->layout;
    return (WeightOrder){comes_by_tma(&state->chain, term) ? term->source.taps : 1,
                         (int64_t)layout->terms[place].slices * (place == TAIL_TERM ? layout->parts : 1),
                         layout->widths[LAYER_OF[place]], layout->terms[place].row_bytes,
                         CONFIG_READ(BackToBackConfig, &kernel->config).shapes[LAYER_OF[place]].run};
}

static void load(Kernel *kernel, Bytes built) {
    BackToBackState *state = kernel->state = NEW(kernel->arena, BackToBackState);
    back_to_back_of(kernel->group, gpu_target(kernel->device), &state->chain);
    find_costs(&state->chain);
    state->layout = layout_of(&state->chain, &CONFIG_READ(BackToBackConfig, &kernel->config));
    state->function = gpu_function(gpu_load(kernel, built), "gemm", state->layout.shared_bytes);
    for (TermPlace place = HEAD_TERM; place < TERMS; place++)
        if (state->chain.terms[place].exists)
            weights_request(kernel, &state->chain.terms[place].problem, weight_order(kernel, place));
}

static void pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    const Summand *terms = ((const BackToBackState *)kernel->state)->chain.terms;
    for (TermPlace place = HEAD_TERM; place < TERMS; place++)
        if (terms[place].exists && weights_port(&terms[place].problem) == port)
            weights_pack(kernel, &terms[place].problem, weight_order(kernel, place), dense, packed);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const BackToBackConfig *config = &CONFIG_READ(BackToBackConfig, &kernel->config);
    const BackToBackState *state = kernel->state;
    const BackToBack *chain = &state->chain;
    const Gemm *wide = &chain->layers[WIDE].gemm;
    const int columns = state->layout.parts * config->tile_n;
    GpuGrid grid = {
        {problem_tiles(wide, call, config->tile_m, columns)}, state->layout.threads.count, state->layout.shared_bytes};
    Bytes weight_prefetch = gpu_weight_prefetch(call);
    if (!chain->has_wgmma) {
        LAUNCH_WITH(kernel, call, state->function, grid, &weight_prefetch);
        return;
    }
    const TermPlace loaded[] = {first_term(chain), ADDEND_TERM};
    TensorMap maps[COUNT(loaded)] = {0};
    for (int i = 0; i < COUNT(loaded); i++)
        if (chain->terms[loaded[i]].exists)
            maps[i] = tma_map(kernel->device, &chain->terms[loaded[i]].source, call, config->tile_m,
                              state->layout.terms[loaded[i]].row_bytes);
    grid.blocks[0] = min_i64(wgmma_tiles(wide, call, config->tile_m, columns),
                             (int64_t)gpu_target(kernel->device)->multiprocessors * config->blocks_per_sm);
    LAUNCH_WITH(kernel, call, state->function, grid, &maps[0], &maps[1], &weight_prefetch);
}

static void describe(const Config *opaque, Text *text) {
    const BackToBackConfig *config = &CONFIG_READ(BackToBackConfig, opaque);
    text_format(text, "%dx%d, %d warps, %d stages, %d per SM%s", config->tile_m, config->tile_n,
                config->tile_m / config->warp_rows, config->stages, config->blocks_per_sm,
                config->resident ? ", resident" : "");
}

const Tactic cuda_gemm_back_to_back = {.name = "gemm.back_to_back",
                                       .propose = propose,
                                       .build = build,
                                       .load = load,
                                       .pack = pack,
                                       .enqueue = enqueue,
                                       .find_chains = find_back_to_back_gemms,
                                       .describe = describe};
