#include "cpu/gemm/epilogue.h"

#include "cpu/tactics.h"

enum { TILE_ELEMENTS = 2048, NO_STEP = -1, NO_PORT = -1 };

// A float32 tensor whose columns are contiguous and whose rows are evenly spaced.
typedef struct {
    int port;
    Dim offset; // may use the plane, which is variable number 0
    Dim stride;
} Linear;

struct Epilogue {
    Linear bias, addend, out, destination;
    float low, high;
    const TileProgram *rest; // NULL if the kernel stores to `out`
    int given;               // the number of the STEP_GIVEN that takes the sums
    int size;                // of a sum
};

typedef struct {
    Formula *formula;
    const Tiling *tiling;
    bool *is_live;
} Peeler;

static const Step *step_at(const Peeler *peeler, Value value) { return &peeler->formula->steps.items[value]; }

static bool *find_live_steps(const Formula *formula) {
    bool *is_live = NEW_ARRAY(formula->arena, bool, formula->steps.count);
    for (Value value = formula->steps.count - 1; value >= 0; value--) {
        const Step *step = &formula->steps.items[value];
        is_live[value] |= step->kind == STEP_STORE || step->kind == STEP_BIND;
        for (int i = 0; is_live[value] && i < step->n_args; i++)
            is_live[step->args[i]] = true;
    }
    return is_live;
}

// The step that uses `value`, if just one does.
static Value only_user(const Peeler *peeler, Value value) {
    Value found = NO_STEP;
    for (Value user = value + 1; user < peeler->formula->steps.count; user++) {
        for (int i = 0; peeler->is_live[user] && i < step_at(peeler, user)->n_args; i++) {
            if (step_at(peeler, user)->args[i] != value)
                continue;
            if (found != NO_STEP)
                return NO_STEP;
            found = user;
        }
    }
    return found;
}

static void note_other_variable(void *found, const Atom *atom) {
    *(bool *)found |= atom->kind == ATOM_VARIABLE && atom->variable != 0;
}

static bool split_off(Dim *index, Dim variable, Dim *stride) {
    *stride = dim_of(0);
    return !variable.poly || (dim_linear_in(*index, variable, index, stride) && !dim_has_variables(*stride));
}

static bool as_linear(const Peeler *peeler, const Step *step, StepKind kind, Linear *linear) {
    if (step->kind != kind || step->dtype != KILN_FLOAT32 || !dim_is(step->guard, 1))
        return false;
    Linear found = {step->port, dim_recombine(step->index)};
    Dim column_stride;
    if (!split_off(&found.offset, peeler->tiling->column, &column_stride) ||
        !split_off(&found.offset, peeler->tiling->row, &found.stride))
        return false;
    bool is_indirect = false;
    dim_visit(found.offset, note_other_variable, &is_indirect);
    if (is_indirect || (peeler->tiling->column.poly && !dim_is(column_stride, 1)))
        return false;
    *linear = found;
    return true;
}

// Takes over a binary map of the sum and `other`, if a Finish can do it after what it does already.
static bool absorb(const Peeler *peeler, Epilogue *epilogue, MapOp map, const Step *other) {
    if ((map == MAP_MAX || map == MAP_MIN) && other->kind == STEP_LITERAL && !isnan(other->literal.f)) {
        float (*limit)(float, float) = map == MAP_MAX ? fmaxf : fminf;
        epilogue->low = limit(epilogue->low, (float)other->literal.f);
        epilogue->high = limit(epilogue->high, (float)other->literal.f);
        return true;
    }
    Linear linear;
    if (map != MAP_ADD || epilogue->low > -INFINITY || epilogue->high < INFINITY ||
        !as_linear(peeler, other, STEP_LOAD, &linear))
        return false;
    // Sums that start from a large bias are rounded to its size at every step, so a bias is added last if it can be. It
    // gives way to a residual, but not to another constant, which may be there to take it away again.
    if (epilogue->addend.port != NO_PORT) {
        if (epilogue->bias.port != NO_PORT || !dim_is(epilogue->addend.stride, 0) ||
            peeler->formula->group->ports[linear.port].is_constant)
            return false;
        epilogue->bias = epilogue->addend;
    }
    epilogue->addend = linear;
    return true;
}

// Moves what it can from the formula into the Finish. Returns whether anything is left to do.
static bool peel(Epilogue *epilogue, Formula *formula, const Tiling *tiling, Value sum) {
    const Peeler peeler = {formula, tiling, find_live_steps(formula)};
    Value value = sum;
    Value user;
    while ((user = only_user(&peeler, value)) != NO_STEP) {
        const Step *step = step_at(&peeler, user);
        if (step->kind != STEP_MAP || step->n_args != 2 ||
            !absorb(&peeler, epilogue, step->map, step_at(&peeler, step->args[step->args[0] == value])))
            break;
        value = user;
    }
    int effects = 0;
    for (Value i = 0; i < formula->steps.count; i++) {
        effects += step_at(&peeler, i)->kind == STEP_STORE || step_at(&peeler, i)->kind == STEP_BIND;
        as_linear(&peeler, step_at(&peeler, i), STEP_STORE, &epilogue->destination);
    }
    if (effects == 1 && user != NO_STEP && as_linear(&peeler, step_at(&peeler, user), STEP_STORE, &epilogue->out))
        return false;
    formula->steps.items[value] = (Step){STEP_GIVEN, KILN_FLOAT32};
    epilogue->given = value != sum;
    return true;
}

const Epilogue *epilogue_create(Kernel *kernel, const Results *results) {
    const Node *node = results->node ? results->node : kernel->group->anchor;
    Formula *formula = formula_create(kernel->arena, kernel->group);
    Tiling tiling = {.given = BY_ELEMENT, .capacity = TILE_ELEMENTS, .combine = COMBINE_REPLACE};
    tiling.plane = formula_variable(formula, "plane", results->planes);
    tiling.row = formula_variable(formula, "row", results->rows);
    tiling.column = formula_variable(formula, "column", results->columns);
    Dim at[MAX_RANK];
    results->place(results->argument, formula, tiling.plane, tiling.row, tiling.column, at);
    const Value sum = formula_given(formula, results->dtype, NULL);
    formula_provide(formula, node, formula_map(formula, MAP_CAST, dtype_compute(node->dtype), &sum));
    formula_store_outputs(formula, at, false);

    Epilogue *epilogue = NEW(kernel->arena, Epilogue);
    *epilogue =
        (Epilogue){{NO_PORT}, {NO_PORT}, {NO_PORT}, {NO_PORT}, -INFINITY, INFINITY, .size = dtype_size(results->dtype)};
    if (!results->takes_finish || results->dtype != KILN_FLOAT32 || peel(epilogue, formula, &tiling, sum))
        epilogue->rest = tile_program_compile(kernel->arena, routines_of(kernel->device), formula, &tiling);
    return epilogue;
}

size_t epilogue_memory(const Epilogue *epilogue) { return epilogue->rest ? epilogue->rest->memory_size : 0; }

static Rows rows_of(const Linear *linear, const KernelArgs *call, int64_t plane) {
    if (linear->port == NO_PORT)
        return (Rows){0};
    float *data = (float *)call->ports[linear->port] + dim_eval(linear->offset, call->symbols, &plane);
    return (Rows){(char *)data, evaluate(call, linear->stride) * (ptrdiff_t)sizeof(float)};
}

void finisher_start(Finisher *finisher, const Epilogue *epilogue, const KernelArgs *call, void *memory, int64_t plane) {
    finisher->epilogue = epilogue;
    finisher->finish = (Finish){
        .initial = rows_of(&epilogue->bias, call, plane),
        .addend = rows_of(&epilogue->addend, call, plane),
        .clamps = epilogue->low > -INFINITY || epilogue->high < INFINITY,
        .low = epilogue->low,
        .high = epilogue->high,
        .out = rows_of(&epilogue->out, call, plane),
        .destination = rows_of(&epilogue->destination, call, plane),
    };
    if (epilogue->rest)
        interpreter_start(&finisher->interpreter, epilogue->rest, call, memory, plane);
}

void finisher_complete(Finisher *finisher, Tile tile, Rows sums) {
    const Epilogue *epilogue = finisher->epilogue;
    if (!epilogue->rest)
        return;
    for (int64_t column = 0; column < tile.columns; column += TILE_ELEMENTS) {
        const int64_t columns = min_i64(TILE_ELEMENTS, tile.columns - column);
        const int64_t height = TILE_ELEMENTS / columns;
        for (int64_t row = 0; row < tile.rows; row += height) {
            StridedBlock block = {sums.data + row * sums.step + column * epilogue->size, sums.step, epilogue->size};
            interpreter_give(&finisher->interpreter, epilogue->given, block);
            interpreter_run(&finisher->interpreter,
                            (Tile){tile.row + row, tile.column + column, min_i64(height, tile.rows - row), columns});
        }
    }
}
