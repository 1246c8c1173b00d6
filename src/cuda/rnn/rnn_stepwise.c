// The generic recurrent tactic, which launches cuda/rnn/rnn_stepwise.cu for each turn.
#include "cuda/rnn/rnn.h"

typedef struct {
    int32_t chunk; // how many sequences a warp takes
} StepwiseConfig;

enum { THREADS = 128 };

typedef struct {
    RnnLayer layer;
    CellMemory memory;
    GpuFunction *take_turn;
} Stepwise;

static Exchange stepwise_exchange(const RnnLayer *layer, const Config *config) {
    return (Exchange){layer->compute, CONFIG_READ(StepwiseConfig, config).chunk, layer->hidden, .in_memory = true};
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    enum { LARGEST_CHUNK = 8 };
    const double products_per_us = 2e4; // of one multiprocessor
    if (group->kind != GROUP_RECURRENCE)
        return;
    const RnnLayer layer = rnn_layer_of(group);
    const double hidden = (double)dim_typical(layer.hidden), turns = (double)dim_typical(layer.steps) * layer.turns;
    const double products = (double)dim_typical(layer.sequences) * layer.directions * layer.gates * hidden * hidden;
    const StepwiseConfig config = {(int32_t)min_i64(power_of_two_above(dim_typical(layer.sequences)), LARGEST_CHUNK)};
    PROPOSE(proposals, config,
            turns * (2 * LAUNCH_US + products / products_per_us / gpu_target(device)->multiprocessors));
}

static Bytes build(Device *device, const Group *group, const Config *config, Arena *arena) {
    const RnnLayer layer = rnn_layer_of(group);
    const Exchange exchange = stepwise_exchange(&layer, config);
    Prelude prelude = rnn_prelude(arena, &layer, &exchange);
    prelude_int(&prelude, "THREADS", THREADS);
    return gpu_compile(device, arena, "rnn/rnn_stepwise.cu", prelude.text.data);
}

static void load(Kernel *kernel, Bytes built) {
    GpuModule *module = gpu_load(kernel, built);
    Stepwise *stepwise = kernel->state = NEW(kernel->arena, Stepwise);
    stepwise->layer = rnn_layer_of(kernel->group);
    const Exchange exchange = stepwise_exchange(&stepwise->layer, &kernel->config);
    stepwise->memory = cell_memory_load(kernel, module, &exchange, 0);
    stepwise->take_turn = gpu_function(module, "take_turn", 0);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const Stepwise *stepwise = kernel->state;
    const RnnLayer *layer = &stepwise->layer;
    const int64_t chunks =
        divide_up(size_in(call, layer->sequences), CONFIG_READ(StepwiseConfig, &kernel->config).chunk);
    const GpuGrid grid = {
        .blocks = {divide_up(chunks * size_in(call, layer->hidden), THREADS / WARP), layer->directions},
        .threads = THREADS};
    Memory memory = cell_memory_start(&stepwise->memory, kernel, call);
    const int64_t turns = size_in(call, layer->steps) * layer->turns;
    for (int64_t turn = 0; turn < turns; turn++)
        LAUNCH_WITH(kernel, call, stepwise->take_turn, grid, &memory, &turn);
}

const Tactic cuda_rnn_stepwise = {
    .name = "rnn.stepwise", .generic = true, .propose = propose, .build = build, .load = load, .enqueue = enqueue};
