#include "cpu/interpreter/loop_nest.h"

#include "cpu/interpreter/elementwise.h"
#include "cpu/interpreter/loop_order.h"
#include "cpu/tactics.h"

enum {
    TILE_ELEMENTS = 2048,    // a few such registers fit in the first-level cache
    LONGEST_ONE_PASS = 4096, // elements of a tile that holds whole reductions
    MAX_RESULTS = 256,       // of one fold, in one tile
    RESULTS_SIZE = MAX_RESULTS * sizeof(Scalar),
    SQUARISH_ROWS = 32,
    NARROWEST_TILE = 64,
    SMALL_DOMAIN = 256,
    TASKS_PER_THREAD = 4,
    // With fewer results than threads could share, each long reduction is done in up to this many parts.
    PARTS = 32,
    PART_TILES = 4, // at least
    FEW_UNITS = 16,
};

static const double STEP_NS = 0.08; // for one element

typedef struct {
    BlockRoutine any_steps; // takes any blocks
    BlockRoutine across, down;
    int size;
    uint64_t identity; // the element's bytes
} Folder;

struct LoopNest {
    const Device *device;
    Dim extents[ROLES];
    bool reduces_rows, reduces_columns, transposes, may_collide;
    Folder *folders;
    int n_folds;
    // Everything at once, for tiles that hold whole reductions. It keeps values that the folds share.
    const TileProgram *one_pass;
    // Otherwise a pass for each fold, and then the stores.
    const TileProgram **passes, *store_folded, *store;
    size_t interpreter_size; // for any of them
    int n_steps;
};

// ---- Compiling ----

// What one program does: folds from `first_fold` to below `folds`, given those before, and then stores.
typedef struct {
    int first_fold, folds;
    bool store_folded, store;
} Duty;

static void write_formula(const LoopNestSpec *spec, Formula *formula, const Dim *at, Duty duty) {
    Value result = 0;
    for (int i = 0; i < duty.folds; i++) {
        if (i >= duty.first_fold)
            formula_yield(formula, NULL, spec->term(spec, formula, at, i));
        result = formula_given(formula, spec->folds[i].dtype, NULL);
        if (spec->folds[i].node)
            formula_provide(formula, spec->folds[i].node, result);
    }
    if (duty.store_folded && spec->store_folded)
        spec->store_folded(spec, formula, at, result);
    if (duty.store && spec->store)
        spec->store(spec, formula, at);
}

static Duty everything(const LoopNestSpec *spec) { return (Duty){0, spec->n_folds, true, true}; }

static Roles choose_roles(Arena *arena, const LoopNestSpec *spec) {
    const Shape *domain = &spec->domain;
    Dim at[MAX_RANK];
    Formula *probe = NULL;
    if (!shape_is_static(domain) || typical_elements(domain) > SMALL_DOMAIN) {
        probe = formula_create(arena, spec->group);
        for (int axis = 0; axis < domain->rank; axis++)
            at[axis] = formula_variable(probe, "axis", domain->dims[axis]);
        write_formula(spec, probe, at, everything(spec));
    }
    return roles_choose(domain, spec->reduced, spec->n_folds > 0, probe, at);
}

static const TileProgram *compile(Arena *arena, LoopNest *nest, const LoopNestSpec *spec, const Roles *roles,
                                  Duty duty) {
    Arena *work = arena_scratch();
    Formula *formula = formula_create(work, spec->group);
    Dim at[MAX_RANK] = {0};
    Dim variables[ROLES];
    for (Role role = 0; role < ROLES; role++) {
        variables[role] = formula_variable(formula, "position", nest->extents[role]);
        role_split(roles, &spec->domain, role, variables[role], at);
    }
    write_formula(spec, formula, at, duty);
    int64_t capacity = spec->n_folds ? LONGEST_ONE_PASS : TILE_ELEMENTS;
    int64_t most_rows = min_i64(capacity, dim_upper_bound(nest->extents[ROLE_ROW]));
    int64_t most_columns = min_i64(capacity, dim_upper_bound(nest->extents[ROLE_COLUMN]));
    Tiling tiling = {
        .plane = variables[ROLE_PLANE],
        .row = variables[ROLE_ROW],
        .column = variables[ROLE_COLUMN],
        .given = (nest->reduces_rows ? 0 : BY_ROW) | (nest->reduces_columns ? 0 : BY_COLUMN),
        .capacity = min_i64(capacity, max_i64(1, most_rows) * max_i64(1, most_columns)),
        .combine = spec->combine,
    };
    const TileProgram *program = tile_program_compile(arena, routines_of(nest->device), formula, &tiling);
    nest->interpreter_size = (size_t)max_i64((int64_t)nest->interpreter_size, (int64_t)program->memory_size);
    nest->n_steps = (int)max_i64(nest->n_steps, program->band_order.count + program->tile_order.count);
    arena_destroy(work);
    return program;
}

static Folder folder_for(const Routines *routines, const Fold *fold) {
    static const RoutineName ACROSS[COMBINE_REPLACE] = {
        [COMBINE_SUM] = ROUTINE_SUM_ACROSS, [COMBINE_MIN] = ROUTINE_MIN_ACROSS, [COMBINE_MAX] = ROUTINE_MAX_ACROSS};
    static const RoutineName DOWN[COMBINE_REPLACE] = {
        [COMBINE_SUM] = ROUTINE_SUM_DOWN, [COMBINE_MIN] = ROUTINE_MIN_DOWN, [COMBINE_MAX] = ROUTINE_MAX_DOWN};
    Folder folder = {.any_steps = scalar_routine_for_map(combine_map(fold->combine), fold->dtype),
                     .size = dtype_size(fold->dtype)};
    scalar_store(fold->dtype, &folder.identity, 0, combine_identity(fold->combine, fold->dtype));
    if (fold->dtype == KILN_FLOAT32) {
        folder.across = routines->block[ACROSS[fold->combine]];
        folder.down = routines->block[DOWN[fold->combine]];
    }
    return folder;
}

// The shape of the tiles, and how many there are along each direction.
typedef struct {
    int64_t extent, size, count;
} Cut;

typedef struct {
    Cut rows, columns;
    bool is_one_pass;
} TileGrid;

static Cut cut(int64_t extent, int64_t longest) {
    int64_t size = max_i64(1, min_i64(extent, longest));
    return (Cut){extent, size, divide_up(extent, size)};
}

static TileGrid grid_of(const LoopNest *nest, int64_t rows, int64_t columns) {
    TileGrid grid;
    if (nest->reduces_columns)
        grid.columns = cut(columns, columns <= LONGEST_ONE_PASS ? columns : TILE_ELEMENTS);
    else if (nest->reduces_rows)
        grid.columns =
            cut(columns, columns > MAX_RESULTS && rows > TILE_ELEMENTS / MAX_RESULTS ? NARROWEST_TILE : MAX_RESULTS);
    else
        grid.columns =
            cut(columns, nest->transposes ? TILE_ELEMENTS / max_i64(1, min_i64(rows, SQUARISH_ROWS)) : TILE_ELEMENTS);
    int64_t longest = TILE_ELEMENTS / grid.columns.size;
    if (nest->reduces_rows && rows <= LONGEST_ONE_PASS / grid.columns.size)
        longest = rows;
    grid.rows = cut(rows, nest->n_folds && !nest->reduces_rows ? min_i64(longest, MAX_RESULTS) : longest);
    grid.is_one_pass =
        (!nest->reduces_rows || grid.rows.count == 1) && (!nest->reduces_columns || grid.columns.count == 1);
    return grid;
}

static void compile_programs(Arena *arena, LoopNest *nest, const LoopNestSpec *spec, const Roles *roles) {
    const Dim rows = nest->extents[ROLE_ROW];
    const Dim columns = nest->extents[ROLE_COLUMN];
    const bool is_settled =
        !spec->n_folds || (dim_is_constant(columns) && (dim_is_constant(rows) || !nest->reduces_rows));
    const bool is_one_pass =
        grid_of(nest, rows.poly ? 1 : rows.constant, columns.poly ? 1 : columns.constant).is_one_pass;
    if (is_one_pass || !is_settled)
        nest->one_pass = compile(arena, nest, spec, roles, everything(spec));
    if (!spec->n_folds || (is_one_pass && is_settled))
        return;
    const int folds = spec->n_folds;
    nest->passes = NEW_ARRAY(arena, const TileProgram *, folds);
    for (int i = 0; i < folds; i++)
        nest->passes[i] = compile(arena, nest, spec, roles, (Duty){i, i + 1});
    if (spec->store_folded)
        nest->store_folded = compile(arena, nest, spec, roles, (Duty){folds, folds, .store_folded = true});
    if (spec->store)
        nest->store = compile(arena, nest, spec, roles, (Duty){folds, folds, .store = true});
}

LoopNest *loop_nest_create(Arena *arena, const Device *device, const LoopNestSpec *spec) {
    Arena *work = arena_scratch();
    const Roles roles = choose_roles(work, spec);
    arena_destroy(work);
    LoopNest *nest = NEW(arena, LoopNest);
    *nest = (LoopNest){
        .device = device,
        .reduces_rows = roles.reduced[ROLE_ROW],
        .reduces_columns = roles.reduced[ROLE_COLUMN],
        .transposes = roles.transposes,
        .may_collide = spec->may_collide,
        .folders = NEW_ARRAY(arena, Folder, spec->n_folds),
        .n_folds = spec->n_folds,
    };
    for (Role role = 0; role < ROLES; role++)
        nest->extents[role] = role_extent(&roles, &spec->domain, role);
    for (int i = 0; i < spec->n_folds; i++)
        nest->folders[i] = folder_for(routines_of(device), &spec->folds[i]);
    compile_programs(arena, nest, spec, &roles);
    return nest;
}

// ---- Running ----

static int threads_worth(const LoopNest *nest, double elements) {
    return nest->may_collide ? 1 : threads_for(nest->device, elements * nest->n_steps * STEP_NS);
}

// A thread's share of the workspace has its machine, its folds' results, and room for some parts' results.
static int64_t parts_per_share(const LoopNest *nest) {
    return nest->passes ? divide_up(PARTS, nest->device->threads) : 0;
}

static int64_t share_size(const LoopNest *nest) {
    return (int64_t)nest->interpreter_size + (nest->n_folds + parts_per_share(nest)) * RESULTS_SIZE;
}

Dim loop_nest_workspace(const LoopNest *nest) {
    double most = 1;
    for (Role role = 0; role < ROLES; role++)
        most *= (double)dim_upper_bound(nest->extents[role]);
    int shares = nest->passes ? nest->device->threads : threads_worth(nest, most);
    return workspace_of_shares(dim_of(shares), dim_of(share_size(nest)));
}

// A unit is the tiles of a plane that have the same results. Without folds, it is one tile.
typedef struct {
    const LoopNest *nest;
    const KernelArgs *call;
    TileGrid grid;
    int64_t unit_rows, unit_columns; // how many units a plane has, each way
    int64_t units, tiles_per_unit, tasks;
    int parts; // of each fold in a unit
    // While threads share one unit:
    int64_t unit;
    int fold; // or n_folds for the stores
} LoopNestRun;

static char *share_of(const LoopNestRun *run, int worker) {
    return workspace_share(run->call, share_size(run->nest), worker);
}

static char *results_of(const LoopNestRun *run, int worker, int64_t fold) {
    return share_of(run, worker) + run->nest->interpreter_size + fold * RESULTS_SIZE;
}

static char *part_results(const LoopNestRun *run, int64_t part) {
    int64_t per_share = parts_per_share(run->nest);
    return results_of(run, (int)(part / per_share), run->nest->n_folds + part % per_share);
}

static StridedBlock results_block(const LoopNest *nest, int fold, char *results) {
    int size = nest->folders[fold].size;
    return (StridedBlock){results, nest->reduces_rows ? 0 : size, nest->reduces_columns ? 0 : size};
}

static int64_t plane_of(const LoopNestRun *run, int64_t unit) { return unit / (run->unit_rows * run->unit_columns); }

static Tile tile_of(const LoopNestRun *run, int64_t unit, int64_t number) {
    const TileGrid *grid = &run->grid;
    int64_t across = run->nest->reduces_columns ? max_i64(1, grid->columns.count) : 1;
    int64_t row = (unit / run->unit_columns % run->unit_rows + number / across) * grid->rows.size;
    int64_t column = (unit % run->unit_columns + number % across) * grid->columns.size;
    return (Tile){row, column, min_i64(grid->rows.size, grid->rows.extent - row),
                  min_i64(grid->columns.size, grid->columns.extent - column)};
}

// The tile with its reduced directions shrunk to one element.
static Tile folded(const LoopNest *nest, Tile tile) {
    return (Tile){tile.row, tile.column, nest->reduces_rows ? 1 : tile.rows, nest->reduces_columns ? 1 : tile.columns};
}

static void clear_results(const LoopNest *nest, int fold, char *results, Tile tile) {
    const Folder *folder = &nest->folders[fold];
    tile = folded(nest, tile);
    for (int64_t i = 0; i < tile.rows * tile.columns; i++)
        memcpy(results + i * folder->size, &folder->identity, sizeof folder->identity);
}

static void fold_tile(const LoopNest *nest, int fold, char *results, StridedBlock terms, Tile tile) {
    const Folder *folder = &nest->folders[fold];
    StridedBlock sums = results_block(nest, fold, results);
    BlockRoutine vectors = nest->reduces_columns ? folder->across : folder->down;
    if (vectors && terms.column_step)
        vectors((StridedBlock[]){sums, terms}, tile.rows, tile.columns);
    else
        folder->any_steps((StridedBlock[]){sums, sums, terms}, tile.rows, tile.columns);
}

// Starts a machine of `worker`, with the first `folds` results of `owner`.
static void start(Interpreter *interpreter, const LoopNestRun *run, const TileProgram *program, int64_t unit,
                  int worker, int owner, int folds) {
    interpreter_start(interpreter, program, run->call, share_of(run, worker), plane_of(run, unit));
    for (int i = 0; i < folds; i++)
        interpreter_give(interpreter, i, results_block(run->nest, i, results_of(run, owner, i)));
}

static void run_in_one_pass(const LoopNestRun *run, int64_t first, int64_t last, int worker) {
    const LoopNest *nest = run->nest;
    Interpreter interpreter = {.plane = -1};
    for (int64_t unit = first; unit < last && !is_cancelled(run->call); unit++) {
        if (interpreter.plane != plane_of(run, unit))
            start(&interpreter, run, nest->one_pass, unit, worker, worker, nest->n_folds);
        Tile tile = tile_of(run, unit, 0);
        int fold = 0;
        for (const StridedBlock *terms = interpreter_run(&interpreter, tile); terms;
             terms = interpreter_resume(&interpreter), fold++) {
            clear_results(nest, fold, results_of(run, worker, fold), tile);
            fold_tile(nest, fold, results_of(run, worker, fold), *terms, tile);
        }
    }
}

// One part of a unit's pass for `fold`, into `results`; or, for the fold after the last, of its stores.
static void run_part(const LoopNestRun *run, int64_t unit, int fold, int64_t part, char *results, int worker,
                     int owner) {
    const LoopNest *nest = run->nest;
    const bool stores = fold == nest->n_folds;
    Interpreter interpreter;
    start(&interpreter, run, stores ? nest->store : nest->passes[fold], unit, worker, owner, fold);
    if (!stores)
        clear_results(nest, fold, results, tile_of(run, unit, 0));
    const int64_t last = share_start(run->tiles_per_unit, run->parts, part + 1);
    for (int64_t i = share_start(run->tiles_per_unit, run->parts, part); i < last && !is_cancelled(run->call); i++) {
        Tile tile = tile_of(run, unit, i);
        const StridedBlock *terms = interpreter_run(&interpreter, tile);
        if (terms)
            fold_tile(nest, fold, results, *terms, tile);
    }
}

static void part_task(void *argument, int64_t part, int worker) {
    const LoopNestRun *run = argument;
    run_part(run, run->unit, run->fold, part, part_results(run, part), worker, 0);
}

static void run_pass_in_parts(LoopNestRun *run, int64_t unit, int fold) {
    const LoopNest *nest = run->nest;
    run->unit = unit;
    run->fold = fold;
    parallel_for(nest->device->threads, run->parts, part_task, run);
    if (fold == nest->n_folds)
        return;
    Tile tile = folded(nest, tile_of(run, unit, 0));
    clear_results(nest, fold, results_of(run, 0, fold), tile);
    for (int part = 0; part < run->parts; part++)
        fold_tile(nest, fold, results_of(run, 0, fold), results_block(nest, fold, part_results(run, part)), tile);
}

static void run_in_passes(LoopNestRun *run, int64_t unit, int worker) {
    const LoopNest *nest = run->nest;
    for (int fold = 0; fold < nest->n_folds + (nest->store != NULL); fold++) {
        if (run->parts > 1)
            run_pass_in_parts(run, unit, fold);
        else
            run_part(run, unit, fold, 0, results_of(run, worker, fold), worker, worker);
    }
    if (nest->store_folded) {
        Interpreter interpreter;
        start(&interpreter, run, nest->store_folded, unit, worker, worker, nest->n_folds);
        interpreter_run(&interpreter, folded(nest, tile_of(run, unit, 0)));
    }
}

static void units_task(void *argument, int64_t task, int worker) {
    LoopNestRun *run = argument;
    const int64_t first = share_start(run->units, run->tasks, task);
    const int64_t last = share_start(run->units, run->tasks, task + 1);
    if (run->grid.is_one_pass) {
        run_in_one_pass(run, first, last, worker);
        return;
    }
    for (int64_t unit = first; unit < last && !is_cancelled(run->call); unit++)
        run_in_passes(run, unit, worker);
}

void loop_nest_run(const LoopNest *nest, const KernelArgs *call) {
    const int64_t planes = evaluate(call, nest->extents[ROLE_PLANE]);
    const TileGrid grid =
        grid_of(nest, evaluate(call, nest->extents[ROLE_ROW]), evaluate(call, nest->extents[ROLE_COLUMN]));
    LoopNestRun run = {
        .nest = nest,
        .call = call,
        .grid = grid,
        .unit_rows = nest->reduces_rows ? 1 : grid.rows.count,
        .unit_columns = nest->reduces_columns ? 1 : grid.columns.count,
        .tiles_per_unit = (nest->reduces_rows ? grid.rows.count : 1) * (nest->reduces_columns ? grid.columns.count : 1),
    };
    run.units = planes * run.unit_rows * run.unit_columns;
    const bool has_parts = run.units < FEW_UNITS && run.tiles_per_unit >= min_i64(PARTS, PARTS / 2 * run.units);
    run.parts = has_parts ? (int)min_i64(PARTS, max_i64(1, run.tiles_per_unit / PART_TILES)) : 1;
    int threads = run.parts > 1
                      ? 1
                      : threads_worth(nest, (double)planes * (double)grid.rows.extent * (double)grid.columns.extent);
    run.tasks = min_i64(run.units, threads > 1 ? threads * TASKS_PER_THREAD : 1);
    parallel_for(threads, run.tasks, units_task, &run);
}
