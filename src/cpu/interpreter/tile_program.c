#include "cpu/interpreter/tile_program.h"

#include "cpu/interpreter/column_shuffle.h"
#include "cpu/interpreter/elementwise.h"

typedef struct {
    Arena *arena; // for the work of compiling
    const Routines *routines;
    const Tiling *tiling;
    VEC(Instruction) code;
    Table *shared;       // from an instruction's deciding fields to its slot
    Table *atoms;        // from an atom to its slot
    Register *values;    // by the formula's Value
    Register *variables; // by number, for those that a STEP_BIND sets
    VEC(Register) givens;
} TileCompiler;

static Instruction *at(const TileCompiler *compiler, Register slot) { return &compiler->code.items[slot]; }

static Register recall(const Table *table, const void *key, size_t size) {
    const Register *slot = table_get(table, key, size);
    return slot ? *slot : NO_REGISTER;
}

static Register remember(TileCompiler *compiler, Table *table, const void *key, size_t size, Register slot) {
    table_put(table, key, size, arena_copy(compiler->arena, &slot, sizeof slot));
    return slot;
}

// The variation that is passed in is added to that of the arguments.
static Register emit(TileCompiler *compiler, Instruction instruction) {
    bool has_effect = instruction.action == DO_GIVEN || instruction.action >= DO_STORE;
    instruction.per_band = !has_effect;
    for (int i = 0; i < instruction.n_args; i++) {
        if (instruction.args[i] == NO_REGISTER)
            continue;
        instruction.variation |= at(compiler, instruction.args[i])->variation;
        instruction.per_band &=
            at(compiler, instruction.args[i])->per_plane || at(compiler, instruction.args[i])->per_band;
    }
    instruction.per_plane = instruction.per_band && instruction.variation == UNIFORM;
    instruction.per_band &= instruction.variation == BY_COLUMN;
    instruction.size = dtype_size(instruction.dtype);
    instruction.into = NO_REGISTER;
    const size_t key_size = offsetof(Instruction, size);
    Register slot = has_effect ? NO_REGISTER : recall(compiler->shared, &instruction, key_size);
    if (slot != NO_REGISTER)
        return slot;
    VEC_PUSH(compiler->arena, &compiler->code, instruction);
    return remember(compiler, compiler->shared, &instruction, key_size, compiler->code.count - 1);
}

static Register emit_routine(TileCompiler *compiler, BlockRoutine routine, DType dtype, int n_args,
                             const Register *args) {
    Instruction instruction = {.action = DO_ROUTINE, .routine = routine, .dtype = dtype, .n_args = n_args};
    memcpy(instruction.args, args, (size_t)n_args * sizeof(Register));
    return emit(compiler, instruction);
}

static Register emit_literal(TileCompiler *compiler, DType dtype, Scalar value) {
    Instruction instruction = {.action = DO_LITERAL, .dtype = dtype};
    scalar_store(dtype, &instruction.literal, 0, value);
    return emit(compiler, instruction);
}

// ---- Index arithmetic ----

static Register emit_integer(TileCompiler *compiler, int64_t value) {
    return emit_literal(compiler, KILN_INT64, (Scalar){.i = value});
}

static Register emit_index(TileCompiler *compiler, RoutineName name, int n_args, const Register *args) {
    return emit_routine(compiler, compiler->routines->block[name], KILN_INT64, n_args, args);
}

// a * b + c, where NO_SLOT leaves out `b` or `c`.
static Register multiply_add(TileCompiler *compiler, Register a, Register b, Register c) {
    if (c == NO_REGISTER && (b == NO_REGISTER || register_is_integer(compiler->code.items, b, 1)))
        return a;
    if (c == NO_REGISTER && register_is_integer(compiler->code.items, a, 1))
        return b;
    Register args[] = {a, b == NO_REGISTER ? emit_integer(compiler, 1) : b,
                       c == NO_REGISTER ? emit_integer(compiler, 0) : c};
    return emit_index(compiler, ROUTINE_INDEX_MULTIPLY_ADD, COUNT(args), args);
}

static Register emit_dim(TileCompiler *compiler, Dim dim);

static bool is_variable(const Atom *atom, Dim variable) { return atom->alone == variable.poly; }

static Register emit_variable(TileCompiler *compiler, const Atom *atom) {
    const Tiling *tiling = compiler->tiling;
    Variation variation = is_variable(atom, tiling->row)      ? BY_ROW
                          : is_variable(atom, tiling->column) ? BY_COLUMN
                                                              : UNIFORM;
    if (!variation && !is_variable(atom, tiling->plane))
        return compiler->variables[atom->variable];
    return emit(compiler, (Instruction){.action = DO_POSITION, .dtype = KILN_INT64, .variation = variation});
}

static Register emit_new_atom(TileCompiler *compiler, const Atom *atom) {
    if (atom->kind == ATOM_SYMBOL)
        return emit(compiler, (Instruction){.action = DO_SYMBOL, .dtype = KILN_INT64, .literal = atom->symbol->id});
    if (atom->kind == ATOM_VARIABLE)
        return emit_variable(compiler, atom);
    Register args[] = {emit_dim(compiler, atom->a), NO_REGISTER};
    if (atom->kind == ATOM_NEGATIVE || atom->kind == ATOM_ZERO)
        return emit_index(compiler, atom->kind == ATOM_ZERO ? ROUTINE_INDEX_ZERO : ROUTINE_INDEX_NEGATIVE, 1, args);
    args[1] = emit_dim(compiler, atom->b);
    if (atom->kind == ATOM_MIN || atom->kind == ATOM_MAX)
        return emit_index(compiler, atom->kind == ATOM_MIN ? ROUTINE_INDEX_MIN : ROUTINE_INDEX_MAX, 2, args);
    Register quotient = emit_index(compiler, ROUTINE_INDEX_DIV, 2, args);
    if (atom->kind == ATOM_DIV)
        return quotient;
    return multiply_add(compiler, quotient, multiply_add(compiler, args[1], emit_integer(compiler, -1), NO_REGISTER),
                        args[0]);
}

static Register emit_atom(TileCompiler *compiler, const Atom *atom) {
    Register slot = recall(compiler->atoms, &atom, sizeof atom);
    return slot != NO_REGISTER ? slot
                               : remember(compiler, compiler->atoms, &atom, sizeof atom, emit_new_atom(compiler, atom));
}

// The products of the term's factors, by their variation. The uniform one has the coefficient.
static void multiply_factors(TileCompiler *compiler, const Term *term, Register products[BY_ELEMENT + 1]) {
    products[UNIFORM] = emit_integer(compiler, term->coefficient);
    products[BY_ROW] = products[BY_COLUMN] = products[BY_ELEMENT] = NO_REGISTER;
    for (int i = 0; i < term->n_factors; i++) {
        Register factor = emit_atom(compiler, term->factors[i]);
        Register *product = &products[at(compiler, factor)->variation];
        *product = multiply_add(compiler, factor, *product, NO_REGISTER);
    }
}

// The product of those that are there, or NO_SLOT.
static Register multiply_all(TileCompiler *compiler, const Register *factors, int count) {
    Register product = NO_REGISTER;
    for (int i = 0; i < count; i++)
        if (factors[i] != NO_REGISTER)
            product = multiply_add(compiler, factors[i], product, NO_REGISTER);
    return product;
}

// A Dim's terms, added up by their variation. If `strides` is not NULL, it takes those that are linear in the row or
// the column instead.
static void add_terms(TileCompiler *compiler, Dim dim, Register sums[BY_ELEMENT + 1], Register *strides) {
    sums[UNIFORM] = dim.constant ? emit_integer(compiler, dim.constant) : NO_REGISTER;
    sums[BY_ROW] = sums[BY_COLUMN] = sums[BY_ELEMENT] = NO_REGISTER;
    for (int i = 0; dim.poly && i < dim.poly->n_terms; i++) {
        Register products[BY_ELEMENT + 1];
        multiply_factors(compiler, &dim.poly->terms[i], products);
        Register varying = multiply_all(compiler, products + BY_ROW, BY_ELEMENT);
        Variation variation = varying == NO_REGISTER ? UNIFORM : at(compiler, varying)->variation;
        Register *sum = &sums[variation];
        if (strides && variation && at(compiler, varying)->action == DO_POSITION) {
            sum = &strides[variation == BY_ROW ? ARG_ROW_STRIDE : ARG_COLUMN_STRIDE];
            varying = NO_REGISTER;
        }
        *sum = multiply_add(compiler, products[UNIFORM], varying, *sum);
    }
}

// The sum of those that are there, or NO_SLOT.
static Register add_all(TileCompiler *compiler, const Register *terms, int count) {
    Register sum = NO_REGISTER;
    for (int i = 0; i < count; i++)
        if (terms[i] != NO_REGISTER)
            sum = multiply_add(compiler, terms[i], NO_REGISTER, sum);
    return sum;
}

static Register emit_dim(TileCompiler *compiler, Dim dim) {
    if (!dim.poly)
        return emit_integer(compiler, dim.constant);
    Register sums[BY_ELEMENT + 1];
    add_terms(compiler, dim, sums, NULL);
    return add_all(compiler, sums, COUNT(sums));
}

// ---- Accesses and casts ----

static void split_guard(TileCompiler *compiler, Dim guard, Register *args) {
    if (dim_is(guard, 1))
        return;
    if (guard.constant || !guard.poly || guard.poly->n_terms > 1) {
        Register whole = emit_dim(compiler, guard);
        args[at(compiler, whole)->variation & BY_COLUMN ? ARG_GUARD : ARG_ROW_GUARD] = whole;
        return;
    }
    Register products[BY_ELEMENT + 1];
    multiply_factors(compiler, &guard.poly->terms[0], products);
    Register row_guard = multiply_all(compiler, products, 2);
    args[ARG_ROW_GUARD] = register_is_integer(compiler->code.items, row_guard, 1) ? NO_REGISTER : row_guard;
    args[ARG_GUARD] = multiply_all(compiler, products + BY_COLUMN, 2);
}

static bool is_alike_in_rows(const TileCompiler *compiler, Register slot) {
    return slot == NO_REGISTER || at(compiler, slot)->variation == BY_COLUMN;
}

static Register emit_shuffle(TileCompiler *compiler, const Instruction *load) {
    const Register stride = load->args[ARG_COLUMN_STRIDE], scatter = load->args[ARG_SCATTER];
    const int64_t step =
        stride != NO_REGISTER && at(compiler, stride)->action == DO_LITERAL ? at(compiler, stride)->literal : 0;
    const bool skips = step != 0 && step != 1 && llabs(step) <= column_shuffle_longest_step(compiler->routines->lanes);
    if (dtype_size(load->dtype) != WORD || (scatter == NO_REGISTER && !skips) || !is_alike_in_rows(compiler, scatter) ||
        !is_alike_in_rows(compiler, load->args[ARG_GUARD]) ||
        (load->args[ARG_ROW_STRIDE] == NO_REGISTER &&
         (load->args[ARG_OFFSET] == NO_REGISTER || !at(compiler, load->args[ARG_OFFSET])->variation)))
        return NO_REGISTER;
    return emit(compiler, (Instruction){.action = DO_SHUFFLE,
                                        .dtype = KILN_INT64,
                                        .variation = BY_COLUMN,
                                        .n_args = 3,
                                        .args = {stride, scatter, load->args[ARG_GUARD]}});
}

static Instruction access_of(TileCompiler *compiler, Action action, const Step *step) {
    Instruction access = {.action = action, .dtype = step->dtype, .literal = step->port, .n_args = MAX_ARGS};
    Register *args = access.args;
    for (int i = 0; i < MAX_ARGS; i++)
        args[i] = NO_REGISTER;
    Register sums[BY_ELEMENT + 1];
    add_terms(compiler, dim_recombine(step->index), sums, args);
    args[ARG_OFFSET] = add_all(compiler, sums, 2);
    args[ARG_SCATTER] = add_all(compiler, sums + BY_COLUMN, 2);
    split_guard(compiler, step->guard, args);
    if (args[ARG_GUARD] != NO_REGISTER && at(compiler, args[ARG_GUARD])->variation == BY_COLUMN)
        args[ARG_STRETCH] = emit(
            compiler, (Instruction){.action = DO_STRETCH, .dtype = KILN_INT64, .n_args = 1, .args = {args[ARG_GUARD]}});
    if (action == DO_LOAD)
        args[ARG_SHUFFLE] = emit_shuffle(compiler, &access);
    access.variation =
        (args[ARG_ROW_STRIDE] != NO_REGISTER ? BY_ROW : 0) | (args[ARG_COLUMN_STRIDE] != NO_REGISTER ? BY_COLUMN : 0);
    return access;
}

// `from` is how the value is to be read, which after a bitcast is not the type that it was made in.
static Register emit_cast(TileCompiler *compiler, DType to, DType from, Register value) {
    if (to == from)
        return value;
    const Instruction *source = at(compiler, value);
    if (source->action == DO_ROUTINE && from == dtype_compute(to) && at(compiler, source->args[0])->dtype == to &&
        source->routine == routine_for_cast(compiler->routines, from, to))
        return source->args[0]; // it was widened from this very type
    BlockRoutine routine = routine_for_cast(compiler->routines, to, from);
    if (routine)
        return emit_routine(compiler, routine, to, 1, &value);
    DType between = to != dtype_compute(to) ? dtype_compute(to) : cast_bridge(from);
    return emit_cast(compiler, to, between, emit_cast(compiler, between, from, value));
}

// Rounds to `to`, and gives the result in its compute type.
static Register emit_rounding(TileCompiler *compiler, DType to, DType from, Register value) {
    return emit_cast(compiler, dtype_compute(to), to, emit_cast(compiler, to, from, value));
}

static DType type_of(const Formula *formula, Value value) { return dtype_compute(formula->steps.items[value].dtype); }

// ---- What one routine does in place of several ----

static bool is_routine(const TileCompiler *compiler, Register slot, RoutineName name) {
    return slot != NO_REGISTER && at(compiler, slot)->routine == compiler->routines->block[name];
}

// NaN if it is no literal.
static float float_literal(const TileCompiler *compiler, Register slot) {
    float value = NAN;
    if (at(compiler, slot)->action == DO_LITERAL)
        memcpy(&value, &at(compiler, slot)->literal, sizeof value);
    return value;
}

// If `slot` is this routine of some x and a literal: x, with `literal` set. Else NO_SLOT.
static Register beside_literal(const TileCompiler *compiler, Register slot, RoutineName name, Register *literal) {
    for (int i = 0; is_routine(compiler, slot, name) && i < 2; i++) {
        *literal = at(compiler, slot)->args[1 - i];
        if (!isnan(float_literal(compiler, *literal)))
            return at(compiler, slot)->args[i];
    }
    return NO_REGISTER;
}

static Register emit_gated(TileCompiler *compiler, Register x, Register gate) {
    const BlockRoutine *block = compiler->routines->block;
    const Register *of_gate = at(compiler, gate)->args;
    if (is_routine(compiler, gate, ROUTINE_SIGMOID) && of_gate[0] == x)
        return emit_routine(compiler, block[ROUTINE_SILU], KILN_FLOAT32, 1, &x);
    if (!is_routine(compiler, gate, ROUTINE_CLAMP) || float_literal(compiler, of_gate[1]) != 0 ||
        float_literal(compiler, of_gate[2]) != 1)
        return NO_REGISTER;
    const Register *line = at(compiler, of_gate[0])->args;
    if (!is_routine(compiler, of_gate[0], ROUTINE_MUL_ADD) || (line[0] != x && line[1] != x))
        return NO_REGISTER;
    const Register args[] = {x, line[line[0] == x], line[2]};
    return emit_routine(compiler, block[ROUTINE_HARD_SWISH], KILN_FLOAT32, COUNT(args), args);
}

static Register emit_scaled_gelu(TileCompiler *compiler, Register slot) {
    Register args[3];
    const Register gelu =
        beside_literal(compiler, beside_literal(compiler, slot, ROUTINE_MUL, &args[2]), ROUTINE_MUL, &args[1]);
    const bool is_erf = is_routine(compiler, gelu, ROUTINE_GELU);
    if (!is_erf && !is_routine(compiler, gelu, ROUTINE_GELU_TANH))
        return slot;
    args[0] = at(compiler, gelu)->args[0];
    return emit_routine(compiler, compiler->routines->block[is_erf ? ROUTINE_GELU_SCALED : ROUTINE_GELU_TANH_SCALED],
                        KILN_FLOAT32, COUNT(args), args);
}

// What to use instead of `slot`. The instructions that are then unused are never scheduled.
static Register shorten(TileCompiler *compiler, Register slot) {
    Register args[3];
    args[0] = beside_literal(compiler, beside_literal(compiler, slot, ROUTINE_MIN, &args[2]), ROUTINE_MAX, &args[1]);
    if (args[0] != NO_REGISTER)
        return emit_routine(compiler, compiler->routines->block[ROUTINE_CLAMP], KILN_FLOAT32, COUNT(args), args);
    for (int i = 0; is_routine(compiler, slot, ROUTINE_MUL) && i < 2; i++) {
        const Register gated = emit_gated(compiler, at(compiler, slot)->args[i], at(compiler, slot)->args[1 - i]);
        if (gated != NO_REGISTER)
            return gated;
    }
    for (int i = 0; is_routine(compiler, slot, ROUTINE_ADD) && i < 2; i++) {
        const Instruction *sum = at(compiler, slot), *product = at(compiler, sum->args[i]);
        if (is_routine(compiler, sum->args[i], ROUTINE_MUL) && product->variation == sum->variation)
            return emit_routine(compiler, compiler->routines->block[ROUTINE_MUL_ADD], KILN_FLOAT32, COUNT(args),
                                (Register[]){product->args[0], product->args[1], sum->args[1 - i]});
    }
    return emit_scaled_gelu(compiler, slot);
}

// ---- Steps ----

// A choice between a guarded load and another value, on the load's own guard, is that load with the value as its fill.
static Register emit_filled_load(TileCompiler *compiler, const Formula *formula, const Step *select) {
    const Step *steps = formula->steps.items, *condition = &steps[select->args[0]], *load = &steps[select->args[1]];
    if (condition->kind != STEP_INDEX || load->kind != STEP_LOAD || load->dtype != KILN_FLOAT32 ||
        !dim_same(condition->index, load->guard))
        return NO_REGISTER;
    Instruction filled = access_of(compiler, DO_LOAD, load);
    filled.args[ARG_VALUE] = compiler->values[select->args[2]];
    return emit(compiler, filled);
}

static Register emit_map(TileCompiler *compiler, const Formula *formula, const Step *step) {
    Register args[COUNT(step->args)] = {0};
    for (int i = 0; i < step->n_args; i++)
        args[i] = compiler->values[step->args[i]];
    DType operand = type_of(formula, step->args[step->n_args - 1]);
    if (step->map == MAP_COPY || step->map == MAP_BITCAST)
        return args[0];
    if (step->map == MAP_CAST)
        return emit_rounding(compiler, step->dtype, operand, args[0]);
    const Register filled = step->map == MAP_SELECT ? emit_filled_load(compiler, formula, step) : NO_REGISTER;
    if (filled != NO_REGISTER)
        return filled;
    BlockRoutine routine = routine_for_map(compiler->routines, step->map, operand);
    return shorten(compiler, emit_routine(compiler, routine, dtype_compute(step->dtype), step->n_args, args));
}

static Register emit_bind(TileCompiler *compiler, const Formula *formula, const Step *step) {
    bool checked = step->mode == INDEX_CHECKED;
    Instruction bind = {.action = DO_BIND, .dtype = KILN_INT64, .literal = checked ? step->node->id : -1, .n_args = 3};
    bind.args[ARG_INDEX] =
        emit_cast(compiler, KILN_INT64, type_of(formula, step->args[0]), compiler->values[step->args[0]]);
    bind.args[ARG_EXTENT] = emit_dim(compiler, step->extent);
    bind.args[ARG_CHECKED] = emit_dim(compiler, checked ? step->guard : dim_of(0));
    Register slot = emit(compiler, bind);
    if (step->index.poly)
        compiler->variables[step->index.poly->terms[0].factors[0]->variable] = slot;
    return slot;
}

static void emit_check(TileCompiler *compiler, const Step *store) {
    Instruction check = {.action = DO_CHECK, .dtype = KILN_FLOAT32, .literal = store->node->id, .n_args = 3};
    check.args[ARG_NARROWED] = compiler->values[store->args[0]];
    check.args[ARG_IS_STORED] = emit_dim(compiler, store->guard);
    check.args[ARG_IS_UPWARD] = emit_integer(compiler, store->node->overflow_check == OVERFLOW_UPWARD);
    emit(compiler, check);
}

static Register emit_store(TileCompiler *compiler, const Formula *formula, const Step *step) {
    if (step->node)
        emit_check(compiler, step);
    Instruction store = access_of(compiler, DO_STORE, step);
    DType stored = step->dtype;
    if (compiler->tiling->combine != COMBINE_REPLACE) {
        stored = dtype_compute(stored);
        store.routine = scalar_routine_for_map(combine_map(compiler->tiling->combine), stored);
        store.variation = BY_ELEMENT; // equal updates all count
    }
    store.args[ARG_VALUE] =
        emit_cast(compiler, stored, type_of(formula, step->args[0]), compiler->values[step->args[0]]);
    return emit(compiler, store);
}

static Register emit_step(TileCompiler *compiler, const Formula *formula, const Step *step) {
    DType dtype = dtype_compute(step->dtype);
    switch (step->kind) {
    case STEP_LITERAL: return emit_literal(compiler, dtype, step->literal);
    case STEP_INDEX: return emit_rounding(compiler, step->dtype, KILN_INT64, emit_dim(compiler, step->index));
    case STEP_GIVEN:
        VEC_PUSH(compiler->arena, &compiler->givens, compiler->code.count);
        return emit(compiler, (Instruction){.action = DO_GIVEN, .dtype = dtype, .variation = compiler->tiling->given});
    case STEP_LOAD: return emit_cast(compiler, dtype, step->dtype, emit(compiler, access_of(compiler, DO_LOAD, step)));
    case STEP_MAP: return emit_map(compiler, formula, step);
    case STEP_BIND: return emit_bind(compiler, formula, step);
    case STEP_STORE: return emit_store(compiler, formula, step);
    default:
        return emit(compiler, (Instruction){.action = DO_YIELD,
                                            .dtype = type_of(formula, step->args[0]),
                                            .n_args = 1,
                                            .args = {compiler->values[step->args[0]]}});
    }
}

TileProgram *tile_program_compile(Arena *arena, const Routines *routines, const Formula *formula,
                                  const Tiling *tiling) {
    Arena *work = formula->arena;
    TileCompiler compiler = {
        .arena = work,
        .routines = routines,
        .tiling = tiling,
        .shared = table_create(work),
        .atoms = table_create(work),
        .values = NEW_ARRAY(work, Register, formula->steps.count),
        .variables = NEW_ARRAY(work, Register, dim_pool_variables(formula->dims)),
    };
    for (Value value = 0; value < formula->steps.count; value++)
        compiler.values[value] = emit_step(&compiler, formula, &formula->steps.items[value]);

    TileProgram *program = NEW(arena, TileProgram);
    program->routines = routines;
    tile_program_schedule(program, arena, compiler.code.items, compiler.code.count, tiling->capacity);
    program->code = arena_copy(arena, compiler.code.items, (size_t)compiler.code.count * sizeof(Instruction));
    program->givens = arena_copy(arena, compiler.givens.items, (size_t)compiler.givens.count * sizeof(Register));
    return program;
}
