// Building, loading and launching cuda/conv/on_chip.cu.
#include "cuda/conv/on_chip.h"

typedef struct {
    OnChipPlan plan;
    GpuFunction *function;
    Dim items;
    int threads, most_blocks;
} OnChipState;

Bytes on_chip_build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const OnChipConfig *config = &CONFIG_READ(OnChipConfig, opaque);
    const OnChipPlan plan = on_chip_plan(arena, group, config);
    Prelude prelude = prelude_create(arena, group);
    on_chip_write(&prelude, &plan);
    return gpu_compile(device, arena, "conv/on_chip.cu", prelude.text.data);
}

static int64_t all_column_tasks(const OnChipPlan *plan, const OnChipLayer *layer) {
    return (int64_t)layer->column_tasks * plan->config->column_blocks;
}

void on_chip_load(Kernel *kernel, Bytes built) {
    const OnChipConfig *config = &CONFIG_READ(OnChipConfig, &kernel->config);
    OnChipState *state = kernel->state = NEW(kernel->arena, OnChipState);
    const OnChipPlan *plan = &state->plan;
    state->plan = on_chip_plan(kernel->arena, kernel->group, config);
    state->function = gpu_function(gpu_load(kernel, built), "convs", (int)plan->shared_bytes);
    state->items = shape_elements(&plan->items);
    state->threads = config->teams * config->team_warps * WARP;
    state->most_blocks = (int)max_i64(
        gpu_resident_blocks(state->function, state->threads, (int)plan->shared_bytes, 1) / config->column_blocks, 1);
    for (const OnChipLayer *layer = plan->layers.items; layer < plan->layers.items + plan->layers.count; layer++) {
        const int64_t size = all_column_tasks(plan, layer) * layer->steps * layer->column_tiles * WEIGHT_TILE_BYTES;
        kernel->packings[layer->port] = (Packing){(size_t)size, DIGEST_OF("fragments", size, layer->column_tiles)};
    }
}

// The order is task, step, pair of column tiles, lane, tile of the pair, and then the lane's four values of that tile.
void on_chip_pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    enum { LANE_VALUES = 4 };
    const OnChipPlan *plan = &((const OnChipState *)kernel->state)->plan;
    const OnChipLayer *layer = plan->layers.items;
    while (layer->port != port)
        layer++;
    const Shape *shape = &layer->conv->in[1]->shape;
    const int64_t columns = shape->dims[0].constant, channels = shape->dims[shape->rank - 1].constant;
    const int64_t taps = shape_product(shape, 1, shape->rank - 1).constant, at_once = min_i64(layer->column_tiles, 2);
    const int64_t pairs = layer->column_tiles / at_once;
    uint16_t *out = packed;
    for (int64_t fragments = 0; fragments < all_column_tasks(plan, layer) * layer->steps * pairs; fragments++) {
        const int64_t task = fragments / pairs / layer->steps, step = fragments / pairs % layer->steps;
        for (int64_t slot = 0; slot < WARP * at_once; slot++) {
            const int64_t lane = slot / at_once, tile = fragments % pairs * at_once + slot % at_once, row = lane / QUAD;
            const int64_t column = task * layer->column_tiles * MMA_COLUMNS +
                                   task_column(layer, dim_of(row / 2), (int)(2 * tile + row % 2)).constant;
            for (int value = 0; value < LANE_VALUES; value++) {
                int64_t tap, chunk;
                const bool is_real = step_half(layer, step, value / 2, &tap, &chunk);
                const int64_t channel = chunk * CHUNK + lane % QUAD * 2 + value % 2;
                const bool exists = is_real && column < columns && channel < channels;
                *out++ = exists
                             ? (uint16_t)scalar_load(KILN_UINT16, dense, (column * taps + tap) * channels + channel).u
                             : 0;
            }
        }
    }
}

void on_chip_enqueue(const Kernel *kernel, const KernelArgs *call) {
    const OnChipConfig *config = &CONFIG_READ(OnChipConfig, &kernel->config);
    const OnChipState *state = kernel->state;
    const int64_t blocks = min_i64(size_in(call, state->items), state->most_blocks);
    const GpuGrid grid = {{blocks * config->column_blocks}, state->threads, (int)state->plan.shared_bytes};
    gpu_launch(kernel, call, state->function, grid, NULL, 0);
}

void on_chip_describe(const Config *opaque, Text *text) {
    const OnChipConfig *config = &CONFIG_READ(OnChipConfig, opaque);
    for (int axis = 0; axis < MAX_SPATIAL_RANK && config->tile[axis]; axis++)
        text_format(text, "%s%d", axis ? "x" : "", config->tile[axis]);
    if (config->tile[0])
        text_format(text, " pixels, 1/%d of the channels, ", config->column_blocks);
    text_format(text, "%d teams of %d warps", config->teams, config->team_warps);
}
