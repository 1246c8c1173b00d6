#include "cuda/gemm/epilogue.h"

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
} EpilogueFormula;

// By node: the coordinates that one element of the product has there, or NULL if the node does not follow from it.
static Dim **follow_element(Arena *arena, const GemmProblem *problem, Dim row, Dim column) {
    const Group *group = problem->group;
    Dim **places = NEW_ARRAY(arena, Dim *, group->n_nodes);
    for (int i = 0; i < group->n_nodes; i++) {
        const Node *node = group->nodes[i];
        if (node == problem->gemm.node || node == problem->addend) {
            const Gemm gemm = gemm_of(node);
            gemm_coordinates(&gemm, dim_of(0), row, column, places[i] = NEW_ARRAY(arena, Dim, MAX_RANK));
        } else if (node->op == OP_MAP) {
            for (int j = 0; j < node->n_in && !places[i]; j++)
                places[i] = places[node->in[j]->id];
        } else if ((node->op == OP_RESHAPE || node->op == OP_TRANSPOSE) && places[node->in[0]->id]) {
            const Shape *before = &node->in[0]->shape;
            const Dim *from = places[node->in[0]->id];
            places[i] = NEW_ARRAY(arena, Dim, MAX_RANK);
            if (node->op == OP_RESHAPE)
                index_split(node->shape.rank, node->shape.dims, index_flatten(before->rank, before->dims, from),
                            places[i]);
            for (int axis = 0; node->op == OP_TRANSPOSE && axis < before->rank; axis++)
                places[i][axis] = from[node->attrs.permutation[axis]];
        }
    }
    return places;
}

// As gemm_finish, for one layer of a chain. `lane` is the column's place in its piece.
static void finish_in_chain(Formula *formula, const GemmProblem *problem, Dim row, Dim column, int lane, Value sum) {
    const Group *group = problem->group;
    Dim **places = follow_element(formula->arena, problem, row, column);
    formula_provide(formula, problem->gemm.node, sum);
    const Scalar nothing = dtype_is_float(problem->gemm.accumulator) ? (Scalar){.f = -0.0} : (Scalar){0};
    if (problem->addend) // adding minus zero takes no instruction
        formula_provide(formula, problem->addend, formula_literal(formula, problem->gemm.accumulator, nothing));
    for (int port = group->n_inputs; port < group->n_ports; port++) {
        const Port *output = &group->ports[port];
        const Dim *place = places[output->node->id];
        if (place)
            formula_store(formula, port, port_index(output, place), formula_value(formula, output->node, place));
    }
    const Node *held = problem->held;
    if (held)
        formula_store_local(formula, held, dim_of(lane), formula_value(formula, held, places[held->id]));
}

static EpilogueFormula finish_create(Arena *arena, const GemmProblem *problem, int limit) {
    const Gemm *gemm = &problem->gemm;
    EpilogueFormula finish = {formula_create(arena, problem->group), dividing_width(gemm->n, limit)};
    const Dim batch = formula_variable(finish.formula, "batch", gemm->batch);
    const Dim row = formula_variable(finish.formula, "row", gemm->m);
    const Dim piece = formula_variable(finish.formula, "piece", dim_div(gemm->n, dim_of(finish.width)));
    for (int i = 0; i < finish.width; i++) {
        const Value sum = formula_given(finish.formula, gemm->accumulator, arena_format(arena, "sums[%d]", i));
        const Dim column = dim_plus(dim_times(piece, finish.width), i);
        if (problem->group->kind == GROUP_CHAIN)
            finish_in_chain(finish.formula, problem, row, column, i, sum);
        else
            gemm_finish(finish.formula, gemm, batch, row, column, sum);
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
static void separate_fetches(Arena *arena, EpilogueFormula *finish) {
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

// A piece beyond an edge is computed like any other, but touches no memory. That needs no branch.
static void guard_accesses(Formula *formula) {
    const Dim exists = formula_variable(formula, "exists", dim_of(2));
    for (Step *step = formula->steps.items; step < formula->steps.items + formula->steps.count; step++)
        if (step->kind == STEP_LOAD || step->kind == STEP_STORE || step->kind == STEP_BIND)
            step->guard = dim_mul(step->guard, exists);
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

EpilogueCost epilogue_cost(const GemmProblem *problem) {
    Arena *scratch = arena_scratch();
    EpilogueFormula finish = finish_create(scratch, problem, WORD_BYTES);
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

EpilogueShape epilogue_shape(const EpilogueCost *cost, int warp_n, int spare_registers, bool packed) {
    enum { SHORTEST_RUN = 2, THREADS_IN_ROW = 4, MOST_FETCHES = 64 };
    const int step_bytes = cost->column_bytes + 2 * cost->element_bytes; // for each column of a run
    int run = packed ? VECTOR_BYTES / cost->narrowest_output : SHORTEST_RUN;
    while (run > SHORTEST_RUN && (warp_n % (THREADS_IN_ROW * run) || run * step_bytes > spare_registers * WORD_BYTES))
        run /= 2;
    if (spare_registers < 0)
        return (EpilogueShape){run, 0};
    return (EpilogueShape){run, step_bytes ? spare_registers * WORD_BYTES / (run * step_bytes) : MOST_FETCHES};
}

static const char *const PLACE = "Index batch, Index row, Index piece";

void epilogue_define_plain(Prelude *prelude, const GemmProblem *problem, int limit) {
    const EpilogueFormula finish = finish_create(prelude->arena, problem, limit);
    prelude_int(prelude, "WIDTH", finish.width);
    prelude_formula(prelude, "finish", arena_format(prelude->arena, "%s, const Accumulator *sums", PLACE),
                    finish.formula);
}

// Defines locate(), the index of each fetch apart from its constant term, which the instruction takes for free.
static void define_indices(Prelude *prelude, const EpilogueFormula *finish) {
    Formula *indices = formula_create(prelude->arena, prelude->group);
    indices->dims = finish->formula->dims;
    for (int i = 0; i < finish->fetches.count; i++)
        formula_yield(indices, arena_format(prelude->arena, "indices[%d]", i),
                      formula_from_index(indices, KILN_INT64, (Dim){0, finish->fetches.items[i].load.index.poly}));
    define_member(prelude, "locate", arena_format(prelude->arena, "%s, Index *indices", PLACE), indices);
}

static void define_fetches(Prelude *prelude, const EpilogueFormula *finish) {
    Text *text = &prelude->text;
    text_format(text, "struct Fetched {\n");
    for (int i = 0; i < finish->fetches.count; i++)
        text_format(text, "    Packed<%s, %d> vector%d;\n", cuda_type_name(finish->fetches.items[i].load.dtype),
                    finish->fetches.items[i].count, i);
    text_format(text, "};\n");
    define_indices(prelude, finish);
    text_format(text,
                "template <typename Visit> static DEVICE void each_fetch(const Args &args, %s, Fetched &fetched, Visit "
                "visit) {\n"
                "    Index indices[%d];\n"
                "    locate(args, batch, row, piece, indices);\n",
                PLACE, finish->fetches.count + 1);
    for (int i = 0; i < finish->fetches.count; i++) {
        const Step *load = &finish->fetches.items[i].load;
        text_format(text, "    visit(fetched.vector%d, (const %s *)args.ports[%d] + indices[%d] + %lld, %d);\n", i,
                    cuda_type_name(load->dtype), load->port, i, (long long)load->index.constant,
                    prelude->group->ports[load->port].is_constant);
    }
    text_format(text, "}\n");
}

void epilogue_define(Prelude *prelude, const char *name, const GemmProblem *problem, EpilogueShape shape, int tile_m,
                     int tile_n) {
    const Gemm *gemm = &problem->gemm;
    EpilogueFormula finish = finish_create(prelude->arena, problem, shape.run);
    separate_fetches(prelude->arena, &finish);
    guard_accesses(finish.formula);
    prelude_dim(prelude, arena_format(prelude->arena, "%s_columns", name), gemm->n);
    text_format(&prelude->text,
                "struct %s {\n"
                "typedef %s Accumulator;\n"
                "static constexpr int RUN = %d, WIDTH = %d, EARLY_FETCHES = %d, WHOLE_ROWS = %d, WHOLE_COLUMNS = %d;\n"
                "static constexpr i64 KNOWN_COLUMNS = %lld;\n"
                "static DEVICE Index pieces(const Args &args) { return %s_columns / WIDTH; }\n",
                name, cuda_type_name(gemm->accumulator), shape.run, finish.width, shape.early_fetches,
                dim_divisor(gemm->m) % tile_m == 0, dim_divisor(gemm->n) % tile_n == 0,
                dim_is_constant(gemm->n) ? (long long)gemm->n.constant : 0, name);
    define_fetches(prelude, &finish);
    prelude_finish(prelude,
                   arena_format(prelude->arena,
                                "%s, bool exists, const Accumulator *sums, const Fetched &fetched, char *local", PLACE),
                   finish.formula);
    text_format(&prelude->text, "};\n");
}
