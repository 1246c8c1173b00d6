#include "cuda/gemm/epilogue.h"

#include "cuda/gemm/row_values.h"
#include "cuda/gemm/trailers.h"

// Variables are numbered as lanes_create declares them. Later ones are indices from data.
enum { ROW_VARIABLE = 1, PIECE_VARIABLE = 2, VARIABLES = 4, WORD_BYTES = 4 };

// A vector that is loaded ahead of its use.
typedef struct {
    Step load; // of its first element
    int count;
    bool by_row;
} Fetch;
typedef VEC(Fetch) Fetches;

typedef struct {
    Formula *formula;
    int width;
    Fetches fetches, staged;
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
    Formula *formula = formula_create(arena, problem->group);
    const Lanes lanes = lanes_create(formula, problem, dividing_width(problem->gemm.n, limit));
    if (problem->has_trailers)
        trailers_finish(formula, problem, &lanes);
    for (int i = 0; i < lanes.count && !problem->has_trailers; i++)
        if (problem->group->kind == GROUP_CHAIN)
            finish_in_chain(formula, problem, lanes.row, lanes.columns[i], i, lanes.sums[i]);
        else
            gemm_finish(formula, &problem->gemm, lanes.batch, lanes.row, lanes.columns[i], lanes.sums[i]);
    return (EpilogueFormula){formula, lanes.count};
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

// Replaces each vector of loads whose place is known beforehand by a member of `fetched` or `staged`.
static void separate_fetches(Arena *arena, EpilogueFormula *finish, ConstantPath constants) {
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
        const bool by_row = variables >> ROW_VARIABLE & 1;
        const bool is_fetched = constants == CONSTANTS_FETCHED || !formula->group->ports[first.port].is_constant;
        if (!is_fetched &&
            (constants == CONSTANTS_IN_PLACE || by_row || count * dtype_size(first.dtype) < VECTOR_BYTES))
            continue;
        Fetches *list = is_fetched ? &finish->fetches : &finish->staged;
        for (int i = 0; i < found; i++)
            formula->steps.items[loads[i]] = (Step){
                .kind = STEP_GIVEN,
                .dtype = dtype_compute(first.dtype),
                .name = arena_format(arena, "%s.vector%d[%d]", is_fetched ? "fetched" : "staged", list->count, i),
            };
        VEC_PUSH(arena, list, (Fetch){first, count, by_row});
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
    case MAP_SIN:
    case MAP_COS:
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
    EpilogueCost cost = {.narrowest_output = WORD_BYTES,
                         .span = problem->span,
                         .widest_piece = dividing_width(problem->gemm.n, VECTOR_BYTES)};
    separate_row_values(finish.formula, PIECE_VARIABLE, &cost.row_values);
    for (int i = 0; i < finish.formula->steps.count; i++) {
        const Step *step = &finish.formula->steps.items[i];
        cost.instructions += instructions_of(step) / finish.width;
        if (step->kind == STEP_STORE)
            cost.narrowest_output = (int)min_i64(cost.narrowest_output, dtype_size(step->dtype));
    }
    separate_fetches(scratch, &finish, CONSTANTS_FETCHED);
    for (int i = 0; i < finish.fetches.count; i++) {
        const Fetch *fetch = &finish.fetches.items[i];
        const double bytes = (double)dtype_size(fetch->load.dtype) * fetch->count / finish.width;
        const bool is_constant = problem->group->ports[fetch->load.port].is_constant;
        *(is_constant ? &cost.constant_bytes : &cost.input_bytes) += fetch->by_row ? 2 * bytes : bytes;
        cost.column_bytes += is_constant && !fetch->by_row ? bytes : 0;
    }
    arena_destroy(scratch);
    return cost;
}

// How many passes' fetches fit, if each column of a pass takes so many bytes.
static int fetches_in(int registers, int columns, double bytes) {
    enum { MOST_FETCHES = 64 };
    return registers < 0 ? 0 : bytes > 0 ? (int)(registers * WORD_BYTES / (columns * bytes)) : MOST_FETCHES;
}

EpilogueShape epilogue_shape(const EpilogueCost *cost, int warp_n, int spare_registers, bool packed) {
    enum { SHORTEST_RUN = 2, ROW_LOAD_REGISTERS = 16 }; // the loads for a row's values wait beside the sums
    if (cost->row_values && spare_registers < ROW_LOAD_REGISTERS)
        spare_registers = -1;
    const double bytes = cost->constant_bytes + cost->input_bytes;
    spare_registers -= 2 * cost->row_values;
    int run = cost->span ? SPAN_RUN : packed ? VECTOR_BYTES / cost->narrowest_output : SHORTEST_RUN;
    // Short runs make narrow stores, which cost more than waiting for constants that the cache has.
    while (run > SHORTEST_RUN && !cost->span &&
           (warp_n % (THREADS_IN_ROW * run) ||
            !fetches_in(spare_registers, run, run > SPAN_RUN ? bytes : cost->input_bytes)))
        run /= 2;
    const int columns = cost->span ? cost->span / THREADS_IN_ROW : run;
    const bool late_constants = !fetches_in(spare_registers, columns, bytes);
    const int fetches = fetches_in(spare_registers, columns, late_constants ? cost->input_bytes : bytes);
    return (EpilogueShape){run, cost->span && warp_n % cost->span ? 0 : fetches,
                           late_constants ? CONSTANTS_IN_PLACE : CONSTANTS_FETCHED};
}

EpilogueShape epilogue_shape_staging(const EpilogueCost *cost, int warp_n, int blocks, int spare_registers, bool packed,
                                     bool keeps_columns) {
    const EpilogueShape plain = epilogue_shape(cost, warp_n, spare_registers, packed);
    const int columns = cost->span ? cost->span : THREADS_IN_ROW * plain.run;
    const bool all_fit = plain.constants == CONSTANTS_FETCHED && plain.early_fetches * columns >= warp_n * blocks;
    // A bias alone takes no more registers than its sums free.
    if (cost->column_bytes <= WORD_BYTES || plain.run < SPAN_RUN || plain.run > cost->widest_piece ||
        (all_fit && !keeps_columns))
        return plain;
    EpilogueCost rest = *cost;
    rest.constant_bytes = 0;
    EpilogueShape staged = epilogue_shape(&rest, warp_n, spare_registers, packed);
    staged.constants = CONSTANTS_STAGED;
    return staged;
}

int epilogue_staged_bytes(const EpilogueCost *cost, EpilogueShape shape, int tile_n) {
    if (shape.constants != CONSTANTS_STAGED)
        return 0;
    const int64_t pieces = divide_up(tile_n, cost->span ? cost->span / THREADS_IN_ROW : shape.run);
    return (int)(round_up((int64_t)ceil(cost->column_bytes * tile_n), VECTOR_BYTES) + pieces * VECTOR_BYTES);
}

static const char *const PLACE = "Index batch, Index row, Index piece";

void epilogue_define_plain(Prelude *prelude, const GemmProblem *problem, int limit) {
    const EpilogueFormula finish = finish_create(prelude->arena, problem, limit);
    prelude_int(prelude, "WIDTH", finish.width);
    prelude_formula(prelude, "finish", arena_format(prelude->arena, "%s, const Accumulator *sums", PLACE),
                    finish.formula);
}

// Defines the struct `type` with these vectors, and `each`, which visits them and their addresses.
static void define_fetches(Prelude *prelude, const Formula *finish, const Fetches *fetches, const char *type,
                           const char *each) {
    Arena *arena = prelude->arena;
    Text *text = &prelude->text;
    text_format(text, "struct %s {\n", type);
    // The constant term of an index is left to the instruction, which takes it for free.
    Formula *indices = formula_create(arena, prelude->group);
    indices->dims = finish->dims;
    for (int i = 0; i < fetches->count; i++) {
        const Step *load = &fetches->items[i].load;
        text_format(text, "    Packed<%s, %d> vector%d;\n", cuda_type_name(load->dtype), fetches->items[i].count, i);
        formula_yield(indices, arena_format(arena, "indices[%d]", i),
                      formula_from_index(indices, KILN_INT64, (Dim){0, load->index.poly}));
    }
    text_format(text, "};\n");
    define_member(prelude, arena_format(arena, "locate_%s", each), arena_format(arena, "%s, Index *indices", PLACE),
                  indices);
    text_format(text,
                "template <typename Visit> static DEVICE void %s(const Args &args, %s, %s &vectors, Visit visit) {\n"
                "    Index indices[%d];\n"
                "    locate_%s(args, batch, row, piece, indices);\n",
                each, PLACE, type, fetches->count + 1, each);
    for (int i = 0; i < fetches->count; i++) {
        const Step *load = &fetches->items[i].load;
        text_format(text, "    visit(vectors.vector%d, (const %s *)args.ports[%d] + indices[%d] + %lld, %d);\n", i,
                    cuda_type_name(load->dtype), load->port, i, (long long)load->index.constant,
                    prelude->group->ports[load->port].is_constant);
    }
    text_format(text, "}\n");
}

// A pass frees the registers of its sums and of its fetches. This is how many later passes' fetches fit in those.
static int fetch_rate(const EpilogueFormula *finish) {
    int bytes = 0;
    for (const Fetch *fetch = finish->fetches.items; fetch < finish->fetches.items + finish->fetches.count; fetch++)
        bytes += dtype_size(fetch->load.dtype) * fetch->count * (fetch->by_row ? 2 : 1);
    return bytes <= 2 * WORD_BYTES * finish->width ? 2 : 1;
}

void epilogue_define(Prelude *prelude, const char *name, const GemmProblem *problem, EpilogueShape shape, int tile_m,
                     int tile_n) {
    const Gemm *gemm = &problem->gemm;
    EpilogueFormula finish = finish_create(prelude->arena, problem, shape.run);
    int row_values;
    const Formula *of_row = separate_row_values(finish.formula, PIECE_VARIABLE, &row_values);
    separate_fetches(prelude->arena, &finish, shape.constants);
    guard_accesses(finish.formula);
    if (problem->span)
        text_format(&prelude->text, "#include \"gemm/quarters.cuh\"\n");
    prelude_dim(prelude, arena_format(prelude->arena, "%s_columns", name), gemm->n);
    text_format(&prelude->text,
                "struct %s {\n"
                "typedef %s Accumulator;\n"
                "static constexpr int RUN = %d, WIDTH = %d, EARLY_FETCHES = %d, WHOLE_ROWS = %d, WHOLE_COLUMNS = %d;\n"
                "static constexpr int ROW_VALUES = %d, FETCH_RATE = %d, STAGED = %d;\n"
                "static constexpr i64 KNOWN_COLUMNS = %lld;\n"
                "static DEVICE Index pieces(const Args &args) { return %s_columns / WIDTH; }\n",
                name, cuda_type_name(gemm->accumulator), (int)max_i64(shape.run, finish.width), finish.width,
                shape.early_fetches, tile_m && dim_divisor(gemm->m) % tile_m == 0, dim_divisor(gemm->n) % tile_n == 0,
                row_values, fetch_rate(&finish), finish.staged.count,
                dim_is_constant(gemm->n) ? (long long)gemm->n.constant : 0, name);
    define_fetches(prelude, finish.formula, &finish.fetches, "Fetched", "each_fetch");
    define_fetches(prelude, finish.formula, &finish.staged, "Staged", "each_staged");
    text_format(&prelude->text, "static ");
    prelude_formula_loading_first(prelude, "load_row", "Index batch, Index row", "float *row_values", of_row);
    prelude_finish(prelude,
                   arena_format(prelude->arena,
                                "%s, bool exists, const Accumulator *sums, const float *row_values, "
                                "const Fetched &fetched, const Staged &staged, char *local",
                                PLACE),
                   finish.formula);
    text_format(&prelude->text, "};\n");
}
