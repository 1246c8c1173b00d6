// The tactic of cuda/scan/scan.cu.
#include "cuda/codegen/dense_ports.h"

typedef struct {
    int32_t team; // how many threads share a part of a row
} ScanConfig;

enum { THREADS = 256, ITEMS = 4, BLOCKS_PER_MULTIPROCESSOR = 8, LEAST_ROUNDS_TO_SPLIT = 8 };

typedef struct {
    Dim rows, length;
    int64_t most_teams; // rows are split into parts until there are this many
    GpuFunction *total_parts, *scan;
} PrefixScan;

static PrefixScan prefix_scan_of(const Group *group) {
    const Shape *shape = &group->anchor->shape;
    return (PrefixScan){.rows = shape_product(shape, 0, shape->rank - 1), .length = shape->dims[shape->rank - 1]};
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    if (group->kind != GROUP_SCAN)
        return;
    const PrefixScan prefix_scan = prefix_scan_of(group);
    const int64_t length = dim_typical(prefix_scan.length);
    // A length that is only known later may be far above the typical one.
    const int64_t least_team = dim_is_constant(prefix_scan.length) ? 1 : WARP;
    const ScanConfig config = {(int32_t)clamp_i64(power_of_two_above(divide_up(length, ITEMS)), least_team, THREADS)};
    PROPOSE(proposals, config, group_memory_us(device, group));
}

static Bytes build(Device *device, const Group *group, const Config *config, Arena *arena) {
    const Node *node = group->anchor;
    const PrefixScan prefix_scan = prefix_scan_of(group);
    const DType compute = dtype_compute(node->dtype);
    Prelude prelude = prelude_create(arena, group);
    prelude_combiner(&prelude, node->attrs.combine, node->dtype);
    prelude_reader(&prelude, "read_input", node->in[0]);
    prelude_writer(&prelude, "write_output", group->n_inputs);
    Formula *formula = formula_create(arena, group);
    formula_yield(formula, "value", formula_literal(formula, compute, combine_identity(node->attrs.combine, compute)));
    prelude_formula(&prelude, "make_identity", "Value &value", formula);
    prelude_dim(&prelude, "ROWS", prefix_scan.rows);
    prelude_dim(&prelude, "LENGTH", prefix_scan.length);
    prelude_int(&prelude, "THREADS", THREADS);
    prelude_int(&prelude, "ITEMS", ITEMS);
    prelude_int(&prelude, "TEAM", CONFIG_READ(ScanConfig, config).team);
    return gpu_compile(device, arena, "scan/scan.cu", prelude.text.data);
}

static void load(Kernel *kernel, Bytes built) {
    GpuModule *module = gpu_load(kernel, built);
    PrefixScan *prefix_scan = kernel->state = NEW(kernel->arena, PrefixScan);
    *prefix_scan = prefix_scan_of(kernel->group);
    prefix_scan->most_teams = (int64_t)gpu_target(kernel->device)->multiprocessors * BLOCKS_PER_MULTIPROCESSOR;
    prefix_scan->total_parts = gpu_function(module, "total_parts", 0);
    prefix_scan->scan = gpu_function(module, "scan", 0);
    kernel->workspace = dim_of(prefix_scan->most_teams * (int64_t)sizeof(Scalar));
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const PrefixScan *prefix_scan = kernel->state;
    const int64_t team = CONFIG_READ(ScanConfig, &kernel->config).team, rows = size_in(call, prefix_scan->rows);
    const int64_t rounds = divide_up(size_in(call, prefix_scan->length), team * ITEMS);
    const int64_t most_parts = rounds < LEAST_ROUNDS_TO_SPLIT ? 1 : max_i64(prefix_scan->most_teams / rows, 1);
    const int64_t rounds_per_part = divide_up(rounds, most_parts);
    uint32_t parts = (uint32_t)divide_up(rounds, rounds_per_part);
    int64_t part_length = rounds_per_part * team * ITEMS;
    void *totals = parts > 1 ? call->workspace : NULL;
    const GpuGrid grid = {.blocks = {divide_up(rows * parts, THREADS / team)}, .threads = THREADS};
    if (totals)
        LAUNCH_WITH(kernel, call, prefix_scan->total_parts, grid, &parts, &part_length, &totals);
    LAUNCH_WITH(kernel, call, prefix_scan->scan, grid, &parts, &part_length, &totals);
}

const Tactic cuda_scan = {
    .name = "scan.generic", .generic = true, .propose = propose, .build = build, .load = load, .enqueue = enqueue};
