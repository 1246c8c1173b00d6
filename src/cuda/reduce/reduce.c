// The generic tactic for GROUP_REDUCE: sums, norms, softmax and the like.
//
// The domain is seen as rows, which are kept, by columns, which are reduced. A thread takes neighbouring elements at
// each step: of one row if the last axis is reduced, and else of neighbouring rows.
#include "cuda/reduce/rows.h"
#include "cuda/tactics.h"

typedef struct {
    int32_t width, row_threads, column_threads, splits;
    int32_t method; // a ReduceMethod
} ReduceConfig;

typedef enum { LOOPING, RESIDENT, RESIDENT_EARLY_CONSTANTS } ReduceMethod;

enum { BLOCK = 256, MAX_BLOCK = 1024, MAX_SPLITS = 256, MAX_RESIDENT = 48, MAX_RESIDENT_NODES = 1536 };
enum { MAX_STATIC_SHARED = 48 * 1024 };

typedef struct {
    const Group *group;
    RowsAndColumns domain;
    bool rows_are_adjacent;
    int row_width, column_width;
    Dim row_tiles, steps;
    VEC(const Node *) reductions;
    int *phases; // by node id: how many phases must have ended before the node is known
    int n_phases;
} ReducedRows;

static ReducedRows rows_of(Arena *arena, const Group *group, int width) {
    ReducedRows rows = {group, rows_and_columns(group)};
    for (int axis = 0; axis < group->domain.rank; axis++)
        if (!dim_is(group->domain.dims[axis], 1))
            rows.rows_are_adjacent = !(rows.domain.axes >> axis & 1);
    rows.row_width = rows.rows_are_adjacent ? dividing_width(shape_elements(&rows.domain.kept), width) : 1;
    rows.column_width = rows.rows_are_adjacent ? 1 : dividing_width(shape_elements(&rows.domain.reduced), width);
    rows.row_tiles = dim_div(shape_elements(&rows.domain.kept), dim_of(rows.row_width));
    rows.steps = dim_div(shape_elements(&rows.domain.reduced), dim_of(rows.column_width));

    rows.phases = NEW_ARRAY(arena, int, group->n_nodes);
    for (int i = 0; i < group->n_nodes; i++) {
        const Node *node = group->nodes[i];
        for (int j = 0; j < node->n_in; j++)
            rows.phases[i] = (int)max_i64(rows.phases[i], rows.phases[node->in[j]->id]);
        if (node->op == OP_REDUCE) {
            VEC_PUSH(arena, &rows.reductions, node);
            rows.phases[i]++;
        }
        rows.n_phases = (int)max_i64(rows.n_phases, rows.phases[i]);
    }
    return rows;
}

static int phase_of(const ReducedRows *rows, int reduction) {
    return rows->phases[rows->reductions.items[reduction]->id] - 1;
}

// ---- Formulas, for one row of a thread's tile ----

typedef struct {
    const ReducedRows *rows;
    Formula *formula;
    Dim row;
} RowWriter;

static RowWriter row_writer(const ReducedRows *rows, Formula *formula, Dim tile, int lane) {
    return (RowWriter){rows, formula, dim_plus(dim_times(tile, rows->row_width), lane)};
}

static void locate(const RowWriter *writer, Dim step, int lane, Dim *coordinates) {
    const ReducedRows *rows = writer->rows;
    locate_in_rows(&rows->domain, writer->row, dim_plus(dim_times(step, rows->column_width), lane), coordinates);
}

static Value combined(Formula *formula, const Node *reduction, Value a, Value b) {
    return formula_map(formula, combine_map(reduction->attrs.reduce.combine), reduction->dtype, (Value[]){a, b});
}

static Scalar identity_of(const Node *reduction) {
    return combine_identity(reduction->attrs.reduce.combine, dtype_compute(reduction->dtype));
}

static Value reduce_step(const RowWriter *writer, const Node *reduction, Dim step) {
    Value total = 0;
    for (int lane = 0; lane < writer->rows->column_width; lane++) {
        Dim coordinates[MAX_RANK];
        locate(writer, step, lane, coordinates);
        Value element = formula_value(writer->formula, reduction->in[0], coordinates);
        total = lane ? combined(writer->formula, reduction, total, element) : element;
    }
    return total;
}

static void store_outputs(const RowWriter *writer, Dim step, bool per_row) {
    for (int lane = 0; lane < (per_row ? 1 : writer->rows->column_width); lane++) {
        Dim coordinates[MAX_RANK];
        locate(writer, step, lane, coordinates);
        formula_store_outputs(writer->formula, coordinates, per_row);
    }
}

static const char *combiner_name(const Prelude *prelude, const Node *reduction) {
    return cuda_map_function(prelude, combine_map(reduction->attrs.reduce.combine), reduction->dtype);
}

// ---- Rows in registers ----

static Value reduce_resident(Prelude *prelude, const RowWriter *writer, const Node *reduction, Dim thread,
                             int threads) {
    Formula *formula = writer->formula;
    const Dim steps = writer->rows->steps;
    const Value identity = formula_literal(formula, reduction->dtype, identity_of(reduction));
    Value total = identity;
    for (int64_t first = 0; first < dim_upper_bound(steps); first += threads) {
        Dim step = dim_plus(thread, first), exists = formula->guard = dim_less(step, steps);
        Value part = formula_map(
            formula, MAP_SELECT, reduction->dtype,
            (Value[]){formula_from_index(formula, KILN_BOOL, exists), reduce_step(writer, reduction, step), identity});
        total = first ? combined(formula, reduction, total, part) : part;
    }
    const int site = formula->steps.count;
    const char *type = cuda_type_name(dtype_compute(reduction->dtype));
    text_format(&prelude->text, "#define share_%d(x) across_row<%d>(x, [](%s a, %s b) { return %s(a, b); })\n", site,
                site, type, type, combiner_name(prelude, reduction));
    return formula_call(formula, arena_format(prelude->arena, "share_%d", site), total);
}

static void write_resident(Prelude *prelude, const ReducedRows *rows, const ReduceConfig *config) {
    const int threads = config->column_threads;
    Formula *formula = formula_create(prelude->arena, rows->group);
    const Dim tile = formula_variable(formula, "tile", rows->row_tiles);
    const Dim thread = formula_variable(formula, "thread", dim_of(threads));
    const Dim is_real = formula_variable(formula, "is_real", dim_of(2));
    for (int lane = 0; lane < rows->row_width; lane++) {
        const RowWriter writer = row_writer(rows, formula, tile, lane);
        for (int i = 0; i < rows->reductions.count; i++)
            formula_provide(formula, rows->reductions.items[i],
                            reduce_resident(prelude, &writer, rows->reductions.items[i], thread, threads));
        for (int64_t first = 0; first < dim_upper_bound(rows->steps); first += threads) {
            formula->guard = dim_less(dim_plus(thread, first), rows->steps);
            formula->store_guard = is_real;
            store_outputs(&writer, dim_plus(thread, first), false);
        }
        formula->guard = dim_of(1);
        formula->store_guard = dim_mul(is_real, dim_less(thread, dim_of(1)));
        store_outputs(&writer, dim_of(0), true);
    }
    prelude_int(prelude, "EARLY_CONSTANTS", config->method == RESIDENT_EARLY_CONSTANTS);
    prelude_formula_staged(prelude, "reduce_rows", "Index tile, int thread, bool is_real", "", formula);
}

// ---- Rows of any length ----

// Phase n_phases stores a step of the whole outputs, and the one after it stores the per-row outputs.
static Formula *pass_formula(Arena *arena, const ReducedRows *rows, int phase) {
    Formula *formula = formula_create(arena, rows->group);
    const Dim tile = formula_variable(formula, "tile", rows->row_tiles),
              step = formula_variable(formula, "step", rows->steps);
    for (int lane = 0; lane < rows->row_width; lane++) {
        const RowWriter writer = row_writer(rows, formula, tile, lane);
        for (int i = 0; i < rows->reductions.count; i++) {
            const Node *reduction = rows->reductions.items[i];
            const char *name = arena_format(arena, "totals.of%d[%d]", i, lane);
            Value total = formula_given(formula, reduction->dtype, name);
            formula_provide(formula, reduction, total);
            if (phase_of(rows, i) == phase)
                formula_yield(formula, name,
                              combined(formula, reduction, total, reduce_step(&writer, reduction, step)));
        }
        if (phase >= rows->n_phases)
            store_outputs(&writer, phase == rows->n_phases ? step : dim_of(0), phase > rows->n_phases);
    }
    return formula;
}

static void write_looping(Prelude *prelude, const ReducedRows *rows, const ReduceConfig *config) {
    Arena *arena = prelude->arena;
    Text *text = &prelude->text;
    prelude_int(prelude, "SPLITS", config->splits);
    prelude_int(prelude, "PHASES", rows->n_phases);
    prelude_int(prelude, "ROW_WIDTH", rows->row_width);
    prelude_dim(prelude, "STEPS", rows->steps);
    Text list = text_create(arena);
    text_format(text, "struct Totals {");
    for (int i = 0; i < rows->reductions.count; i++) {
        const Node *reduction = rows->reductions.items[i];
        const char *type = cuda_type_name(dtype_compute(reduction->dtype));
        text_format(text, " %s of%d[ROW_WIDTH];", type, i);
        text_format(&list, " X(%d, %d, %s, %s, %s)", i, phase_of(rows, i), type,
                    cuda_literal(arena, reduction->dtype, identity_of(reduction)), combiner_name(prelude, reduction));
    }
    text_format(text, " };\n#define EACH_REDUCTION(X)%s\n#define EACH_PHASE(X)", list.data);
    for (int phase = 0; phase < rows->n_phases; phase++)
        text_format(text, " X(%d)", phase);
    text_format(text, "\n");

    const char *signature = "Index tile, Index step, Totals &totals";
    for (int phase = 0; phase < rows->n_phases; phase++)
        prelude_formula(prelude, arena_format(arena, "accumulate_%d", phase), signature,
                        pass_formula(arena, rows, phase));
    prelude_formula(prelude, "store_step", signature, pass_formula(arena, rows, rows->n_phases));
    prelude_formula(prelude, "store_rows", "Index tile, Totals &totals", pass_formula(arena, rows, rows->n_phases + 1));
}

static Bytes build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const ReduceConfig *config = &CONFIG_READ(ReduceConfig, opaque);
    const ReducedRows rows = rows_of(arena, group, config->width);
    Prelude prelude = prelude_create(arena, group);
    prelude_int(&prelude, "ROW_THREADS", config->row_threads);
    prelude_int(&prelude, "COLUMN_THREADS", config->column_threads);
    prelude_int(&prelude, "ROWS_ARE_ADJACENT", rows.rows_are_adjacent);
    prelude_dim(&prelude, "ROW_TILES", rows.row_tiles);
    text_format(&prelude.text, "#include \"reduce/across_row.cuh\"\n");
    (config->method == LOOPING ? write_looping : write_resident)(&prelude, &rows, config);
    return gpu_compile(device, arena,
                       config->method == LOOPING ? "reduce/reduce_looping.cu" : "reduce/reduce_resident.cu",
                       prelude.text.data);
}

// ---- Proposals ----

// Gives each thread about `steps_each` steps, as far as a block's size and the number of rows allow.
static ReduceConfig shape_block(const Device *device, const ReducedRows *rows, int steps_each) {
    const int64_t tiles = max_i64(dim_typical(rows->row_tiles), 1),
                  multiprocessors = gpu_target(device)->multiprocessors;
    // A size without a profile may turn out far above its typical value.
    const int64_t steps =
        dim_upper_bound(rows->steps) == INT64_MAX ? max_i64(dim_typical(rows->steps), BLOCK) : dim_typical(rows->steps);
    int row_threads = rows->rows_are_adjacent
                          ? (int)min_i64(power_of_two_above(tiles), tiles < WARP * multiprocessors ? 4 : WARP)
                          : 1;
    const int most_threads = tiles < multiprocessors ? MAX_BLOCK : 2 * BLOCK;
    const int column_threads =
        (int)min_i64(power_of_two_above(divide_up(steps, steps_each)), most_threads / row_threads);
    while (row_threads * column_threads < WARP ||
           (row_threads * column_threads < BLOCK / 2 && tiles / row_threads >= 4 * multiprocessors))
        row_threads *= 2;

    const int64_t blocks = divide_up(tiles, row_threads), each = divide_up(steps, column_threads);
    const int splits = blocks < multiprocessors && each > 4LL * steps_each
                           ? (int)min_i64(min_i64(each / steps_each, 4 * multiprocessors / blocks), MAX_SPLITS)
                           : 1;
    const int64_t most = dim_upper_bound(rows->steps);
    const int64_t held =
        most < INT32_MAX ? divide_up(most, column_threads) * rows->row_width * rows->column_width : INT32_MAX;
    const bool is_resident = splits == 1 && held <= MAX_RESIDENT && held * rows->group->n_nodes <= MAX_RESIDENT_NODES;
    const bool is_one_wave = blocks * row_threads * column_threads <= MAX_BLOCK / 2 * multiprocessors;
    return (ReduceConfig){rows->row_width * rows->column_width, row_threads, column_threads, splits,
                          !is_resident  ? LOOPING
                          : is_one_wave ? RESIDENT_EARLY_CONSTANTS
                                        : RESIDENT};
}

// What cuda/reduce/across_row.cuh declares for all of a kernel's reductions.
static int64_t shared_bytes(const ReducedRows *rows, const ReduceConfig *config) {
    const int64_t spacing = rows->rows_are_adjacent ? config->row_threads : 1;
    if (config->column_threads == 1 || spacing * config->column_threads <= WARP)
        return 0;
    const int64_t parts = (int64_t)config->row_threads * config->column_threads / max_i64(spacing, WARP);
    int64_t bytes = 0;
    for (int i = 0; i < rows->reductions.count; i++)
        bytes += parts * spacing * rows->row_width * dtype_size(dtype_compute(rows->reductions.items[i]->dtype));
    return bytes;
}

// Narrows the threads' tiles until their partial results fit.
static ReduceConfig choose_config(const Device *device, const Group *group, Arena *arena, int width, int steps_each) {
    for (;; width /= 2) {
        const ReducedRows rows = rows_of(arena, group, width);
        const ReduceConfig config = shape_block(device, &rows, steps_each);
        if (width == 1 || shared_bytes(&rows, &config) <= MAX_STATIC_SHARED)
            return config;
    }
}

// A row that lies in short runs, as a group norm's does, wastes most of what each load brings.
static double scattering(const Group *group) {
    const double wasted_elements = 32;
    const RowsAndColumns domain = rows_and_columns(group);
    Dim run = dim_of(1);
    for (int axis = group->domain.rank - 1; axis >= 0 && dim_is(domain.kept.dims[axis], 1); axis--)
        run = dim_mul(run, group->domain.dims[axis]);
    if (dim_is(run, 1) || dim_same(run, shape_elements(&domain.reduced)))
        return 1;
    return 1 + wasted_elements / fmax(1, (double)dim_typical(run));
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    if (group->kind != GROUP_REDUCE)
        return;
    const bool is_small = dim_typical(shape_elements(&group->domain)) < SMALL_GROUP;
    const int widest = is_small && shape_is_static(&group->domain) ? 1 : group_vector_width(group);
    const struct {
        int width, steps_each;
    } choices[] = {{widest, 4}, {widest, 1}, {widest, 2}, {(int)max_i64(widest / 4, 1), 4}, {widest, 16}};
    for (int i = 0; i < (is_small ? 1 : COUNT(choices)); i++) {
        ReduceConfig config = choose_config(device, group, proposals->arena, choices[i].width, choices[i].steps_each);
        PROPOSE(proposals, config, group_memory_us(device, group) * scattering(group) * (1 + 0.01 * i));
    }
}

// ---- Running ----

typedef struct {
    Dim row_tiles;
    GpuFunction **stages; // a kernel for each phase if rows are split, then the one that stores the outputs
    int n_stages;
    bool has_whole_outputs;
} ReduceState;

static void load(Kernel *kernel, Bytes built) {
    const ReduceConfig *config = &CONFIG_READ(ReduceConfig, &kernel->config);
    const ReducedRows rows = rows_of(kernel->arena, kernel->group, config->width);
    GpuModule *module = gpu_load(kernel, built);
    const int n_stages = config->splits > 1 ? rows.n_phases + 1 : 1;
    ReduceState *state = kernel->state = NEW(kernel->arena, ReduceState);
    *state = (ReduceState){rows.row_tiles, NEW_ARRAY(kernel->arena, GpuFunction *, n_stages), n_stages,
                           has_whole_outputs(kernel->group)};
    for (int i = 0; i < n_stages; i++)
        state->stages[i] =
            gpu_function(module, i == n_stages - 1 ? "reduce" : arena_format(kernel->arena, "phase_%d", i), 0);
    kernel->serves_any_length = !dim_has_lengths(rows.row_tiles);
    if (n_stages > 1)
        kernel->workspace = dim_times(shape_elements(&rows.domain.kept),
                                      (int64_t)sizeof(int64_t) * config->splits * rows.reductions.count);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const ReduceConfig *config = &CONFIG_READ(ReduceConfig, &kernel->config);
    const ReduceState *state = kernel->state;
    const int64_t blocks = divide_up(size_in(call, state->row_tiles), config->row_threads);
    for (int i = 0; i < state->n_stages; i++) {
        const bool passes_over_rows = i < state->n_stages - 1 || state->has_whole_outputs;
        GpuGrid grid = {{blocks, passes_over_rows ? config->splits : 1}, config->row_threads * config->column_threads};
        gpu_launch(kernel, call, state->stages[i], grid, NULL, 0);
    }
}

static void describe(const Config *opaque, Text *text) {
    const ReduceConfig *config = &CONFIG_READ(ReduceConfig, opaque);
    text_format(text, "%s, %dx%d threads, %d wide", config->method == LOOPING ? "looping" : "in registers",
                config->row_threads, config->column_threads, config->width);
    if (config->splits > 1)
        text_format(text, ", split %d", config->splits);
}

const Tactic cuda_reduce = {.name = "reduce.generic",
                            .generic = true,
                            .propose = propose,
                            .build = build,
                            .load = load,
                            .enqueue = enqueue,
                            .describe = describe};
