// A recurrent layer as one kernel that keeps its weights in registers: see cuda/rnn/rnn_resident.cu.
#include "cuda/rnn/rnn.h"

typedef struct {
    int32_t span;      // a WeightSpan
    int32_t units;     // of a block
    int32_t slices;    // of the depth, whose products are summed afterwards
    int32_t row_tiles; // of 16 gate rows for each warp; 0 to multiply in float32 without tensor cores
    int32_t chunk;     // sequences
} ResidentRnnConfig;

// How far the blocks that hold one direction's weights reach.
typedef enum { SPAN_BLOCK, SPAN_CLUSTER, SPAN_GPU, SPANS } WeightSpan;

enum {
    TILE_ROWS = 16,
    SCHEDULERS = 4,
    SCHEDULER_REGISTERS = 512, // for each lane
    MOST_REGISTERS = 255,
    COUNTER_PITCH = 32, // words, so that each team's counter has a cache line
    PROPOSED = 5,       // of each span, but twice as many of the first that fits
};

typedef struct {
    RnnLayer layer;
    Exchange exchange;
    WeightSpan span;
    int hidden, units, slices, row_tiles, chunk;
    int team, depth, threads, weight_vectors, sum_pitch, shared_bytes;
    int rounds; // groups of units that a thread advances in a turn

    CellMemory memory;
    GpuFunction *run_layer;
    int resident_teams;
} ResidentRnn;

static const Node *layer_input(const RnnLayer *layer, RecurrenceInput input) { return layer->group->anchor->in[input]; }

static ResidentRnn resident_of(const RnnLayer *layer, const ResidentRnnConfig *config) {
    ResidentRnn plan = {.layer = *layer,
                        .span = config->span,
                        .hidden = (int)layer->hidden.constant,
                        .units = config->units,
                        .slices = config->slices,
                        .row_tiles = config->row_tiles,
                        .chunk = config->chunk};
    const DType operand = plan.row_tiles ? layer_input(layer, RECURRENCE_WEIGHTS)->dtype : KILN_FLOAT32;
    const int size = dtype_size(operand), gate_rows = plan.units * layer->gates;
    plan.team = (int)divide_up(plan.hidden, plan.units);
    plan.depth = (int)round_up(divide_up(plan.hidden, plan.slices), plan.row_tiles ? 32 : 4);
    int pitch = (int)max_i64((int64_t)plan.slices * plan.depth, (int64_t)plan.team * plan.units);
    if (plan.row_tiles) {
        const int warp_rows = TILE_ROWS * plan.row_tiles, row_groups = (int)divide_up(gate_rows, warp_rows);
        plan.threads = row_groups * plan.slices * WARP;
        plan.weight_vectors = plan.row_tiles * plan.depth / 16;
        // Both pitches are those at which the tensor cores' operands and sums meet no bank conflicts.
        plan.sum_pitch = row_groups * warp_rows + 4;
        pitch = (int)round_up(pitch - 32, 64) + 32;
    } else {
        plan.threads = (int)round_up((int64_t)plan.slices * plan.units, WARP);
        plan.weight_vectors = layer->gates * plan.depth / 4;
        plan.sum_pitch = gate_rows;
    }
    plan.rounds = (int)divide_up(plan.chunk * plan.units * size / 4, plan.threads);
    plan.shared_bytes = plan.chunk * (2 * pitch * size + plan.slices * plan.sum_pitch * 4) + VECTOR_BYTES;
    plan.exchange = (Exchange){operand, plan.chunk, dim_of(pitch), plan.span == SPAN_GPU};
    return plan;
}

// ---- Proposals ----

static int registers_needed(const ResidentRnn *plan) {
    enum { WORKING = 36, FOR_EACH_ROUND = 18, FOR_EACH_TILE = 4 };
    return 4 * plan->weight_vectors + WORKING + FOR_EACH_ROUND * plan->rounds + FOR_EACH_TILE * plan->row_tiles;
}

static int warps_per_scheduler(const ResidentRnn *plan) { return (int)divide_up(plan->threads / WARP, SCHEDULERS); }

static bool fits(const GpuTarget *gpu, const ResidentRnn *plan) {
    const int registers = (int)min_i64(SCHEDULER_REGISTERS / warps_per_scheduler(plan) / 8 * 8, MOST_REGISTERS);
    const bool has_idle_slice = (plan->slices - 1) * plan->depth >= plan->hidden;
    return plan->threads <= 1024 && registers_needed(plan) <= registers && !has_idle_slice &&
           plan->shared_bytes <= gpu->shared_per_block;
}

// One chunk's turn in one block, in clock cycles: those in which it keeps the multiprocessor busy.
static double busy_cycles(const ResidentRnn *plan) {
    const double mma_cycles = 8, cell_cycles = 70, shared_bytes_per_cycle = 128;
    const double warps = (double)plan->threads / WARP, size = dtype_size(plan->exchange.operand);
    const double issued = plan->row_tiles ? plan->weight_vectors * mma_cycles * plan->chunk / 8
                                          : (plan->weight_vectors * 4.4 + 8) * plan->chunk;
    const double read = plan->row_tiles ? warps * plan->chunk * plan->depth * size / shared_bytes_per_cycle : 0;
    const double summed = 2.0 * plan->slices * (plan->chunk * plan->sum_pitch * 4 / shared_bytes_per_cycle + 2);
    const double cell_warps = ceil(plan->chunk * plan->units * size / 4 / WARP / SCHEDULERS);
    const double computed = issued * warps_per_scheduler(plan);
    return fmax(computed, read) + fmin(computed, read) / 2 + summed + cell_warps * 4 / size * cell_cycles;
}

static double estimate_us(const GpuTarget *gpu, const ResidentRnn *plan) {
    static const double exchange_cycles[SPANS] = {[SPAN_BLOCK] = 50, [SPAN_CLUSTER] = 450, [SPAN_GPU] = 2200};
    const double latency_cycles = 300, fetched_bytes_per_cycle = 40;
    const RnnLayer *layer = &plan->layer;
    const double chunks = (double)divide_up(max_i64(dim_typical(layer->sequences), 1), plan->chunk) * layer->directions;
    const double weights_cycles = (double)plan->weight_vectors * plan->threads * VECTOR_BYTES / fetched_bytes_per_cycle;
    const double chunk_bytes = (double)plan->chunk * plan->hidden * dtype_size(plan->exchange.operand);
    // Clusters beyond the portable size leave more multiprocessors over, and take longer to send to.
    const bool is_large = plan->span == SPAN_CLUSTER && plan->team > PORTABLE_CLUSTER;
    const int teams = (int)max_i64(gpu->multiprocessors / plan->team - is_large, is_large);
    const double waves = teams ? ceil(chunks / teams) : chunks * plan->team / gpu->multiprocessors;
    double turn = waves * (busy_cycles(plan) + latency_cycles + exchange_cycles[plan->span] * (is_large ? 1.3 : 1));
    if (plan->span == SPAN_GPU) {
        const double fetching = chunk_bytes / fetched_bytes_per_cycle;
        turn = exchange_cycles[SPAN_GPU] + fetching + waves * fmax(busy_cycles(plan) + latency_cycles, fetching);
        if (!teams) // a launch for each turn
            turn += weights_cycles * ceil((double)plan->team * layer->directions / gpu->multiprocessors);
    }
    return LAUNCH_US + (weights_cycles + turn * (double)dim_typical(layer->steps) * layer->turns) / gpu->cycles_per_us;
}

static bool can_use_tensor_cores(const GpuTarget *gpu, const RnnLayer *layer) {
    const DType dtype = layer_input(layer, RECURRENCE_WEIGHTS)->dtype;
    return layer->hidden.constant % 2 == 0 && dtype_size(dtype) == 2 && target_multiplies(gpu, dtype);
}

static void add_splits(const GpuTarget *gpu, const RnnLayer *layer, ResidentRnnConfig config, Proposals *found) {
    enum { MOST_SLICES = 64, LARGEST_CHUNK = 32 };
    const int least_chunk = config.row_tiles ? 8 : 1;
    const int64_t largest_chunk =
        clamp_i64(power_of_two_above(dim_typical(layer->sequences)), least_chunk, LARGEST_CHUNK);
    for (int slices = 1; slices <= MOST_SLICES; slices *= 2) {
        for (int chunk = least_chunk; chunk <= largest_chunk; chunk *= 2) {
            config.slices = slices;
            config.chunk = chunk;
            const ResidentRnn plan = resident_of(layer, &config);
            if (!fits(gpu, &plan))
                continue;
            PROPOSE(found, config, estimate_us(gpu, &plan));
        }
    }
}

static void add_teams(const GpuTarget *gpu, const RnnLayer *layer, WeightSpan span, int row_tiles, Proposals *found) {
    enum { MOST_UNITS_ACROSS_GPU = 64 };
    const int64_t hidden = layer->hidden.constant;
    const int unit_multiple = row_tiles ? 8 : 4; // 16 bytes
    ResidentRnnConfig config = {.span = span, .row_tiles = row_tiles};
    int previous = 0;
    if (span == SPAN_GPU) {
        for (int units = unit_multiple; units <= MOST_UNITS_ACROSS_GPU && units < hidden; units *= 2) {
            config.units = units;
            add_splits(gpu, layer, config, found);
        }
        return;
    }
    const int largest_cluster = target_has(gpu, GPU_LARGE_CLUSTERS) ? 2 * PORTABLE_CLUSTER : PORTABLE_CLUSTER;
    for (int team = span == SPAN_BLOCK ? 1 : 2; team <= (span == SPAN_BLOCK ? 1 : largest_cluster); team *= 2) {
        const int units = config.units = (int32_t)round_up(divide_up(hidden, team), unit_multiple);
        if (units != previous && (team == 1 || units < hidden))
            add_splits(gpu, layer, config, found);
        previous = units;
    }
}

static bool applies(const RnnLayer *layer) {
    enum { LARGEST_HIDDEN = 8192 };
    const Node *gates = layer_input(layer, RECURRENCE_GATES), *weights = layer_input(layer, RECURRENCE_WEIGHTS);
    return layer->compute == KILN_FLOAT32 && dim_is_constant(layer->hidden) && layer->hidden.constant > 0 &&
           layer->hidden.constant <= LARGEST_HIDDEN && gates->op == OP_INPUT && weights->op == OP_INPUT &&
           layer->group->ports[weights->attrs.index].is_constant &&
           layer->group->ports[gates->attrs.index].alignment >= 2 * dtype_size(gates->dtype);
}

// How many clusters fit at once differs between GPUs of one model, so the best should not all divide the work alike.
static double few_of_a_kind(const Config *opaque, const Config *kept, int n_kept) {
    enum { MOST_ALIKE = 3 };
    const ResidentRnnConfig *config = &CONFIG_READ(ResidentRnnConfig, opaque);
    int alike = 0;
    for (int i = 0; i < n_kept; i++) {
        const ResidentRnnConfig *other = &CONFIG_READ(ResidentRnnConfig, &kept[i]);
        alike += other->units == config->units && other->chunk == config->chunk;
    }
    return alike < MOST_ALIKE ? 1 : INFINITY;
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    if (group->kind != GROUP_RECURRENCE)
        return;
    const GpuTarget *gpu = gpu_target(device);
    const RnnLayer layer = rnn_layer_of(group);
    for (WeightSpan span = 0; span < SPANS && applies(&layer); span++) {
        if (span == SPAN_CLUSTER && !target_has(gpu, GPU_CLUSTERS))
            continue;
        const int first = proposals->configs.count;
        for (int row_tiles = 0; row_tiles <= (can_use_tensor_cores(gpu, &layer) ? 4 : 0); row_tiles++)
            add_teams(gpu, &layer, span, row_tiles, proposals);
        proposals_keep_best(proposals, first, first ? PROPOSED : 2 * PROPOSED, few_of_a_kind);
    }
}

// ---- Building and loading ----

static Bytes build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const ResidentRnnConfig *config = &CONFIG_READ(ResidentRnnConfig, opaque);
    const RnnLayer layer = rnn_layer_of(group);
    const ResidentRnn plan = resident_of(&layer, config);
    Prelude prelude = rnn_prelude(arena, &layer, &plan.exchange);
    prelude_type(&prelude, "GateInput", layer_input(&layer, RECURRENCE_GATES)->dtype);
    prelude_int(&prelude, "GATES_PORT", layer_input(&layer, RECURRENCE_GATES)->attrs.index);
    prelude_int(&prelude, "WEIGHTS_PORT", layer_input(&layer, RECURRENCE_WEIGHTS)->attrs.index);
    prelude_int(&prelude, "IS_CLUSTER", plan.span == SPAN_CLUSTER);
    prelude_int(&prelude, "TEAM", plan.team);
    prelude_int(&prelude, "UNITS", plan.units);
    prelude_int(&prelude, "SLICES", plan.slices);
    prelude_int(&prelude, "DEPTH", plan.depth);
    prelude_int(&prelude, "ROW_TILES", plan.row_tiles);
    prelude_int(&prelude, "THREADS", plan.threads);
    prelude_int(&prelude, "WEIGHT_VECTORS", plan.weight_vectors);
    prelude_int(&prelude, "SUM_PITCH", plan.sum_pitch);
    prelude_int(&prelude, "COUNTER_PITCH", COUNTER_PITCH);
    return gpu_compile(device, arena, "rnn/rnn_resident.cu", prelude.text.data);
}

static void load(Kernel *kernel, Bytes built) {
    const ResidentRnnConfig *config = &CONFIG_READ(ResidentRnnConfig, &kernel->config);
    const RnnLayer layer = rnn_layer_of(kernel->group);
    GpuModule *module = gpu_load(kernel, built);
    ResidentRnn *plan = kernel->state = NEW(kernel->arena, ResidentRnn);
    *plan = resident_of(&layer, config);
    plan->run_layer = gpu_function(module, "run_layer", plan->shared_bytes);
    if (plan->span == SPAN_CLUSTER &&
        !gpu_resident_blocks(plan->run_layer, plan->threads, plan->shared_bytes, plan->team))
        fail(KILN_UNSUPPORTED, "this GPU has no room for a cluster of %d blocks", plan->team);
    if (plan->span == SPAN_GPU) {
        plan->resident_teams = gpu_resident_blocks(plan->run_layer, plan->threads, plan->shared_bytes, 1) / plan->team;
        const int counters = (plan->resident_teams + 1) * layer.directions * COUNTER_PITCH;
        plan->memory = cell_memory_load(kernel, module, &plan->exchange, counters);
    }
    kernel->packings[layer_input(&layer, RECURRENCE_WEIGHTS)->attrs.index] =
        (Packing){(size_t)layer.directions * plan->team * plan->weight_vectors * plan->threads * VECTOR_BYTES,
                  DIGEST_OF(kernel->tactic->name, plan->units, plan->slices, plan->row_tiles)};
}

// Where in a block's weights an element of one of a thread's vectors comes from. Rows are by unit, then gate.
typedef struct {
    int row, column;
} WeightPlace;

static WeightPlace weight_place(const ResidentRnn *plan, int thread, int vector, int element) {
    const int gates = plan->layer.gates;
    if (!plan->row_tiles) {
        const int slice = thread / plan->units, run = vector / gates;
        return (WeightPlace){thread % plan->units * gates + vector % gates, (run * plan->slices + slice) * 4 + element};
    }
    const int warp = thread / WARP, lane = thread % WARP, word = element / 2;
    const int tile = warp / plan->slices * plan->row_tiles + vector % plan->row_tiles, half = vector / plan->row_tiles;
    return (WeightPlace){tile * TILE_ROWS + word % 2 * 8 + lane / 4, warp % plan->slices * plan->depth + half / 2 * 32 +
                                                                         lane % 4 * 8 + half % 2 * 4 + word / 2 * 2 +
                                                                         element % 2};
}

static void pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    const ResidentRnn *plan = kernel->state;
    const DType stored = kernel->group->ports[port].node->dtype, operand = plan->exchange.operand;
    const int gates = plan->layer.gates, hidden = plan->hidden, size = dtype_size(operand);
    const int per_vector = VECTOR_BYTES / size;
    const int64_t vectors = (int64_t)kernel->packings[port].size / VECTOR_BYTES;
    memset(packed, 0, kernel->packings[port].size);
    for (int64_t at = 0; at < vectors; at++) {
        const int thread = (int)(at % plan->threads), vector = (int)(at / plan->threads % plan->weight_vectors);
        const int64_t block = at / plan->threads / plan->weight_vectors, direction = block / plan->team;
        for (int element = 0; element < per_vector; element++) {
            const WeightPlace place = weight_place(plan, thread, vector, element);
            const int64_t unit = block % plan->team * plan->units + place.row / gates, to = at * per_vector + element;
            if (place.row >= plan->units * gates || unit >= hidden || place.column >= hidden)
                continue;
            const int64_t from = ((direction * gates + place.row % gates) * hidden + unit) * hidden + place.column;
            if (stored == operand)
                memcpy((char *)packed + to * size, (const char *)dense + from * size, size);
            else
                scalar_store(operand, packed, to, scalar_load(stored, dense, from));
        }
    }
}

// ---- Running ----

// All turns go in one launch if a team fits the GPU, with both directions if two do.
static void enqueue_across_gpu(const Kernel *kernel, const KernelArgs *call, GpuGrid grid, int64_t chunks) {
    const ResidentRnn *plan = kernel->state;
    const int directions = plan->layer.directions;
    const int together = plan->resident_teams == 1 ? 1 : directions;
    const int64_t turns = size_in(call, plan->layer.steps) * plan->layer.turns;
    const int64_t turns_per_launch = plan->resident_teams ? turns : 1;
    grid.blocks[0] = plan->team * clamp_i64(plan->resident_teams / together, 1, chunks);
    grid.blocks[1] = together;
    grid.cooperative = turns_per_launch > 1;
    Memory memory = cell_memory_start(&plan->memory, kernel, call);
    for (int direction = 0; direction < directions; direction += together) {
        for (int64_t first = 0; first < turns; first += turns_per_launch) {
            int64_t end = first + turns_per_launch;
            LAUNCH_WITH(kernel, call, plan->run_layer, grid, &memory, &direction, &first, &end);
        }
    }
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const ResidentRnn *plan = kernel->state;
    const int64_t chunks = divide_up(size_in(call, plan->layer.sequences), plan->chunk);
    const GpuGrid grid = {.blocks = {chunks * plan->team, plan->layer.directions},
                          .threads = plan->threads,
                          .shared_bytes = plan->shared_bytes,
                          .cluster = plan->span == SPAN_CLUSTER ? plan->team : 0};
    if (plan->span == SPAN_GPU)
        enqueue_across_gpu(kernel, call, grid, chunks);
    else
        gpu_launch(kernel, call, plan->run_layer, grid, NULL, 0);
}

static void describe(const Config *opaque, Text *text) {
    const ResidentRnnConfig *config = &CONFIG_READ(ResidentRnnConfig, opaque);
    static const char *const spans[SPANS] = {"in a block", "across a cluster", "across the GPU"};
    text_format(text, "%s, %d units x %d sequences, %d slices", spans[(uint32_t)config->span % SPANS], config->units,
                config->chunk, config->slices);
    if (config->row_tiles)
        text_format(text, ", %d rows a warp", config->row_tiles * TILE_ROWS);
}

const Tactic cuda_rnn_resident = {.name = "rnn.resident",
                                  .propose = propose,
                                  .build = build,
                                  .load = load,
                                  .pack = pack,
                                  .enqueue = enqueue,
                                  .describe = describe};
