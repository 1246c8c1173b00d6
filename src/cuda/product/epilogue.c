#include "cuda/product/epilogue.h"

enum { ROW_VARIABLE = 1, VARIABLES = 3, WORD_BYTES = 4 };

// A vector that is loaded ahead of its use.
typedef struct {
    Step load; // of its first element
    int count;
    bool by_row;
} Fetch;

typedef struct {
    Formula *formula;
    int width;
    VEC(Fetch) fetches;
} Finish;

static Finish finish_create(Arena *arena, const Problem *problem, int limit) {
    const Product *product = &problem->product;
    Finish finish = {formula_create(arena, problem->group), power_of_two_in(product->columns, limit)};
    const Dim batch = formula_variable(finish.formula, "batch", product->batch);
    const Dim row = formula_variable(finish.formula, "row", product->rows);
    const Dim piece = formula_variable(finish.formula, "piece", dim_div(product->columns, dim_of(finish.width)));
    if (problem->addend) // adding minus zero takes no instruction
        formula_provide(finish.formula, problem->addend,
                        formula_literal(finish.formula, product->accumulator, (Scalar){.f = -0.0}));
    for (int i = 0; i < finish.width; i++) {
        const Value sum = formula_given(finish.formula, product->accumulator, arena_format(arena, "sums[%d]", i));
        product_finish(finish.formula, product, batch, row, dim_plus(dim_times(piece, finish.width), i), sum);
    }
    return finish;
}

static void note_variable(void *argument, const Atom *atom) {
    if (atom->kind == ATOM_VARIABLE)
        *(uint32_t *)argument |= 1U << min_i64(atom->variable, VARIABLES);
}

// The load of the element `distance` after that of `first`, or -1.
static Value find_neighbour(const Formula *formula, const Step *first, int distance) {
    const Dim index = dim_plus(first->index, distance);
    for (Value value = 0; value < formula->steps.count; value++) {
        const Step *step = &formula->steps.items[value];
        if (step->kind == STEP_LOAD && step->port == first->port && dim_same(step->index, index))
            return value;
    }
    return -1;
}

// Replaces each vector of loads whose place is known beforehand by a member of `fetched`.
static void separate_fetches(Arena *arena, Finish *finish) {
    Formula *formula = finish->formula;
    for (Value value = 0; value < formula->steps.count; value++) {
        const Step first = formula->steps.items[value];
        if (first.kind != STEP_LOAD || !dim_is(first.guard, 1) || finish->width == 1)
            continue;
        const int count = (int)min_i64(finish->width, VECTOR_BYTES / dtype_size(first.dtype));
        uint32_t variables = 0;
        dim_visit(first.index, note_variable, &variables);
        Value loads[VECTOR_BYTES] = {value};
        int found = 1;
        while (found < count && (loads[found] = find_neighbour(formula, &first, found)) >= 0)
            found++;
        if (variables >> VARIABLES || found < count || !loads_are_vector(formula, loads, found))
            continue;
        for (int i = 0; i < found; i++)
            formula->steps.items[loads[i]] = (Step){
                .kind = STEP_GIVEN,
                .dtype = dtype_compute(first.dtype),
                .name = arena_format(arena, "fetched.vector%d[%d]", finish->fetches.count, i),
            };
        VEC_PUSH(arena, &finish->fetches, (Fetch){first, count, variables >> ROW_VARIABLE & 1});
    }
}

static double instructions_of(const Step *step) {
    if (step->kind != STEP_MAP)
        return step->kind == STEP_LOAD || step->kind == STEP_STORE;
    switch (step->map) {
    case MAP_GELU:
    case MAP_ERF: return 12;
    case MAP_GELU_TANH:
    case MAP_SIGMOID:
    case MAP_TANH:
    case MAP_EXP:
    case MAP_DIV: return 6;
    default: return 1;
    }
}

EpilogueCost epilogue_cost(const Problem *problem) {
    Arena *scratch = arena_scratch();
    Finish finish = finish_create(scratch, problem, WORD_BYTES);
    EpilogueCost cost = {.narrowest_output = WORD_BYTES};
    for (int i = 0; i < finish.formula->steps.count; i++) {
        const Step *step = &finish.formula->steps.items[i];
        cost.instructions += instructions_of(step) / finish.width;
        if (step->kind == STEP_STORE)
            cost.narrowest_output = (int)min_i64(cost.narrowest_output, dtype_size(step->dtype));
    }
    separate_fetches(scratch, &finish);
    for (int i = 0; i < finish.fetches.count; i++) {
        const Fetch *fetch = &finish.fetches.items[i];
        *(fetch->by_row ? &cost.element_bytes : &cost.column_bytes) +=
            dtype_size(fetch->load.dtype) * fetch->count / finish.width;
    }
    arena_destroy(scratch);
    return cost;
}

EpilogueShape epilogue_shape(const EpilogueCost *cost, int warp_columns, int spare_registers, bool packed) {
    enum { SHORTEST_RUN = 2, THREADS_IN_ROW = 4, MOST_FETCHES = 64 };
    const int step_bytes = cost->column_bytes + 2 * cost->element_bytes; // for each column of a run
    int run = packed ? VECTOR_BYTES / cost->narrowest_output : SHORTEST_RUN;
    while (run > SHORTEST_RUN &&
           (warp_columns % (THREADS_IN_ROW * run) || run * step_bytes > spare_registers * WORD_BYTES))
        run /= 2;
    if (spare_registers < 0)
        return (EpilogueShape){run, 0};
    return (EpilogueShape){run, step_bytes ? spare_registers * WORD_BYTES / (run * step_bytes) : MOST_FETCHES};
}

static const char *const PLACE = "Index batch, Index row, Index piece";

void epilogue_define_plain(Prelude *prelude, const Problem *problem, int limit) {
    const Finish finish = finish_create(prelude->arena, problem, limit);
    prelude_int(prelude, "WIDTH", finish.width);
    prelude_formula(prelude, "finish", arena_format(prelude->arena, "%s, const Sum *sums", PLACE), finish.formula);
}

static void define_fetch(Prelude *prelude, const Finish *finish, const char *name, bool constants) {
    Formula *indices = formula_create(prelude->arena, prelude->group);
    indices->dims = finish->formula->dims;
    Text loads = text_create(prelude->arena);
    for (int i = 0; i < finish->fetches.count; i++) {
        const Step *load = &finish->fetches.items[i].load;
        if (prelude->group->ports[load->port].is_constant != constants)
            continue;
        formula_yield(indices, arena_format(prelude->arena, "indices[%d]", i),
                      formula_from_index(indices, KILN_INT64, (Dim){0, load->index.poly}));
        text_format(&loads,
                    "    fetched.vector%d = load_packed<%d>((const %s *)args.ports[%d] + indices[%d] + %lld);\n", i,
                    finish->fetches.items[i].count, cuda_type_name(load->dtype), load->port, i,
                    (long long)load->index.constant);
    }
    const char *locate = arena_format(prelude->arena, "%s_at", name);
    prelude_formula(prelude, locate, arena_format(prelude->arena, "%s, Index *indices", PLACE), indices);
    text_format(&prelude->text,
                "DEVICE void %s(const Args &args, %s, Fetched &fetched) {\n"
                "    Index indices[%d];\n"
                "    %s(args, batch, row, piece, indices);\n"
                "%s}\n",
                name, PLACE, finish->fetches.count + 1, locate, loads.data);
}

void epilogue_define(Prelude *prelude, const Problem *problem, EpilogueShape shape, int tile_rows, int tile_columns) {
    Finish finish = finish_create(prelude->arena, problem, shape.run);
    separate_fetches(prelude->arena, &finish);
    prelude_int(prelude, "RUN", shape.run);
    prelude_int(prelude, "WIDTH", finish.width);
    prelude_int(prelude, "EARLY_FETCHES", shape.early_fetches);
    prelude_int(prelude, "WHOLE_ROW_TILES", dim_divisor(problem->product.rows) % tile_rows == 0);
    prelude_int(prelude, "WHOLE_COLUMN_TILES", dim_divisor(problem->product.columns) % tile_columns == 0);
    text_format(&prelude->text, "struct Fetched {\n");
    for (int i = 0; i < finish.fetches.count; i++)
        text_format(&prelude->text, "    Packed<%s, %d> vector%d;\n",
                    cuda_type_name(finish.fetches.items[i].load.dtype), finish.fetches.items[i].count, i);
    text_format(&prelude->text, "};\n");
    define_fetch(prelude, &finish, "fetch_constants", true);
    define_fetch(prelude, &finish, "fetch_inputs", false);
    prelude_formula(prelude, "finish",
                    arena_format(prelude->arena, "%s, const Sum *sums, const Fetched &fetched", PLACE), finish.formula);
}
