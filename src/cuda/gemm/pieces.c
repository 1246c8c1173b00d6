// Finds the runs in which an operand can be read, and generates the code that reads or locates them.
#include "cuda/gemm/problem.h"

bool loads_are_vector(const Formula *formula, const Value *loads, int count) {
    const Step *first = &formula->steps.items[loads[0]];
    for (int i = 0; i < count; i++) {
        const Step *step = &formula->steps.items[loads[i]];
        if (step->kind != STEP_LOAD || step->port != first->port || !dim_same(step->guard, first->guard) ||
            !dim_same(step->index, dim_plus(first->index, i)))
            return false;
    }
    const int alignment = (int)min_i64((int64_t)count * dtype_size(first->dtype), VECTOR_BYTES);
    return formula->group->ports[first->port].alignment >= alignment &&
           dim_divisor(first->index) * dtype_size(first->dtype) % alignment == 0;
}

static Dim lines_of(const Gemm *gemm, Side side) { return side == SIDE_A ? gemm->m : gemm->n; }

// The variable along the piece's axis counts pieces.
static Formula *read_piece(Arena *arena, const GemmProblem *problem, Piece piece, Value *values) {
    const Gemm *gemm = &problem->gemm;
    const int line_unit = piece.across ? piece.count : 1, depth_unit = piece.across ? 1 : piece.count;
    Formula *formula = formula_create(arena, problem->group);
    const Dim batch = formula_variable(formula, "batch", gemm->batch);
    const Dim line = formula_variable(formula, "line", dim_div(lines_of(gemm, piece.side), dim_of(line_unit)));
    const Dim depth = formula_variable(formula, "depth", dim_div(gemm->k, dim_of(depth_unit)));
    for (int i = 0; i < piece.count; i++)
        values[i] = (piece.side == SIDE_A ? gemm_a : gemm_b)(formula, gemm, batch,
                                                             dim_plus(dim_times(line, line_unit), i % line_unit),
                                                             dim_plus(dim_times(depth, depth_unit), i % depth_unit));
    return formula;
}

static bool runs_across(const GemmProblem *problem, Side side) {
    const Node *operand = problem->gemm.node->in[side];
    const int last = operand->shape.rank - 1;
    StridedView view;
    return problem->gemm.node->op == OP_MATMUL && group_operand(problem->group, operand, &view) &&
           !dim_is(view.strides[last], 1) && dim_is(view.strides[last - 1], 1);
}

Piece piece_of(const GemmProblem *problem, Side side, int limit, bool along_depth) {
    Piece piece = {side, !along_depth && runs_across(problem, side), 1};
    piece.count = dividing_width(piece.across ? lines_of(&problem->gemm, side) : problem->gemm.k, limit);
    Arena *scratch = arena_scratch();
    Value values[VECTOR_BYTES];
    while (piece.count > 1 && !loads_are_vector(read_piece(scratch, problem, piece, values), values, piece.count))
        piece.count /= 2;
    arena_destroy(scratch);
    return piece;
}

// Defines the struct with a member function that passes its `last_arguments` on to the formula.
static void define_struct(Prelude *prelude, const char *name, Piece piece, const Formula *formula, const char *members,
                          const char *function, const char *last_parameters, const char *last_arguments) {
    const char *inner = arena_format(prelude->arena, "%s_%s", function, name);
    const char *parameters = arena_format(prelude->arena, "Index batch, Index line, Index depth, %s", last_parameters);
    prelude_formula(prelude, inner, parameters, formula);
    text_format(&prelude->text,
                "struct %s {\n"
                "    static constexpr int PIECE = %d, ACROSS = %d;\n"
                "%s"
                "    static DEVICE void %s(const Args &args, %s) {\n"
                "        %s(args, batch, ACROSS ? line / PIECE : line, ACROSS ? depth : depth / PIECE, %s);\n"
                "    }\n"
                "};\n",
                name, piece.count, piece.across, members, function, parameters, inner, last_arguments);
}

void piece_define_reader(Prelude *prelude, const GemmProblem *problem, Piece piece) {
    Value values[VECTOR_BYTES];
    Formula *formula = read_piece(prelude->arena, problem, piece, values);
    for (int i = 0; i < piece.count; i++)
        formula_yield(formula, arena_format(prelude->arena, "to[%d]", i), values[i]);
    define_struct(prelude, piece.side == SIDE_A ? "OperandA" : "OperandB", piece, formula, "", "read",
                  "Accumulator *to", "to");
}

void piece_define_element(Prelude *prelude, const GemmProblem *problem, Side side) {
    Value value;
    Formula *formula = read_piece(prelude->arena, problem, (Piece){side, false, 1}, &value);
    formula_yield(formula, "value", value);
    prelude_formula(prelude, side == SIDE_A ? "read_a" : "read_b",
                    "Index batch, Index line, Index depth, Accumulator &value", formula);
}

void piece_define_locator(Prelude *prelude, const char *name, const GemmProblem *problem, Piece piece) {
    Value values[VECTOR_BYTES];
    Formula *formula = read_piece(prelude->arena, problem, piece, values);
    const Step load = formula->steps.items[values[0]];
    if (load.kind != STEP_LOAD)
        fail(KILN_UNSUPPORTED, "an operand of the product does not lie in memory");
    formula_yield(formula, "index", formula_from_index(formula, KILN_INT64, load.index));
    formula_yield(formula, "is_data", formula_from_index(formula, KILN_INT32, load.guard));
    prelude_dim(prelude, arena_format(prelude->arena, "DEPTH_OF_%s", name), problem->gemm.k);
    const char *members = arena_format(prelude->arena,
                                       "    static constexpr i64 PORT = %d, DEPTH_DIVISOR = %lld;\n"
                                       "    static DEVICE Index depth(const Args &args) { return DEPTH_OF_%s; }\n",
                                       load.port, (long long)dim_divisor(problem->gemm.k), name);
    define_struct(prelude, name, piece, formula, members, "locate", "Index &index, bool &is_data", "index, is_data");
}
