#include "cpu/program.h"

#include "cpu/elementwise.h"

#include <string.h>

enum { UNIFORM_SIZE = 8 };

typedef struct {
    Arena *arena; // for the work of compiling
    const Routines *routines;
    const Tiling *tiling;
    VEC(Instruction) code;
    Table *shared;   // from an instruction's deciding fields to its slot
    Table *atoms;    // from an atom to its slot
    Slot *values;    // by the formula's Value
    Slot *variables; // by number, for those that a STEP_BIND sets
    VEC(Slot) givens;
} Compiler;

static Instruction *at(const Compiler *compiler, Slot slot) { return &compiler->code.items[slot]; }

static Slot recall(const Table *table, const void *key, size_t size) {
    const Slot *slot = table_get(table, key, size);
    return slot ? *slot : NO_SLOT;
}

static Slot remember(Compiler *compiler, Table *table, const void *key, size_t size, Slot slot) {
    table_put(table, key, size, arena_copy(compiler->arena, &slot, sizeof slot));
    return slot;
}

// The variation that is passed in is added to that of the arguments.
static Slot emit(Compiler *compiler, Instruction instruction) {
    bool has_effect = instruction.action == DO_GIVEN || instruction.action >= DO_STORE;
    instruction.per_plane = !has_effect;
    for (int i = 0; i < instruction.n_args; i++) {
        if (instruction.args[i] == NO_SLOT)
            continue;
        instruction.variation |= at(compiler, instruction.args[i])->variation;
        instruction.per_plane &= at(compiler, instruction.args[i])->per_plane;
    }
    instruction.per_plane &= instruction.variation == UNIFORM;
    instruction.size = dtype_size(instruction.dtype);
    instruction.into = NO_SLOT;
    const size_t key_size = offsetof(Instruction, size);
    Slot slot = has_effect ? NO_SLOT : recall(compiler->shared, &instruction, key_size);
    if (slot != NO_SLOT)
        return slot;
    VEC_PUSH(compiler->arena, &compiler->code, instruction);
    return remember(compiler, compiler->shared, &instruction, key_size, compiler->code.count - 1);
}

static Slot emit_routine(Compiler *compiler, BlockRoutine routine, DType dtype, int n_args, const Slot *args) {
    Instruction instruction = {.action = DO_ROUTINE, .routine = routine, .dtype = dtype, .n_args = n_args};
    memcpy(instruction.args, args, (size_t)n_args * sizeof(Slot));
    return emit(compiler, instruction);
}

static Slot emit_literal(Compiler *compiler, DType dtype, Scalar value) {
    Instruction instruction = {.action = DO_LITERAL, .dtype = dtype};
    scalar_store(dtype, &instruction.literal, 0, value);
    return emit(compiler, instruction);
}

// ---- Index arithmetic ----

static Slot emit_integer(Compiler *compiler, int64_t value) {
    return emit_literal(compiler, KILN_INT64, (Scalar){.i = value});
}

static bool is_integer(const Compiler *compiler, Slot slot, int64_t value) {
    return slot != NO_SLOT && at(compiler, slot)->action == DO_LITERAL && at(compiler, slot)->literal == value;
}

static Slot emit_index(Compiler *compiler, RoutineName name, int n_args, const Slot *args) {
    return emit_routine(compiler, compiler->routines->block[name], KILN_INT64, n_args, args);
}

// a * b + c, where NO_SLOT leaves out `b` or `c`.
static Slot multiply_add(Compiler *compiler, Slot a, Slot b, Slot c) {
    if (c == NO_SLOT && (b == NO_SLOT || is_integer(compiler, b, 1)))
        return a;
    if (c == NO_SLOT && is_integer(compiler, a, 1))
        return b;
    Slot args[] = {a, b == NO_SLOT ? emit_integer(compiler, 1) : b, c == NO_SLOT ? emit_integer(compiler, 0) : c};
    return emit_index(compiler, ROUTINE_INDEX_MULTIPLY_ADD, COUNT(args), args);
}

static Slot emit_dim(Compiler *compiler, Dim dim);

static bool is_variable(const Atom *atom, Dim variable) { return atom->alone == variable.poly; }

static Slot emit_variable(Compiler *compiler, const Atom *atom) {
    const Tiling *tiling = compiler->tiling;
    Variation variation = is_variable(atom, tiling->row)      ? BY_ROW
                          : is_variable(atom, tiling->column) ? BY_COLUMN
                                                              : UNIFORM;
    if (!variation && !is_variable(atom, tiling->plane))
        return compiler->variables[atom->variable];
    return emit(compiler, (Instruction){.action = DO_POSITION, .dtype = KILN_INT64, .variation = variation});
}

static Slot emit_new_atom(Compiler *compiler, const Atom *atom) {
    if (atom->kind == ATOM_SYMBOL)
        return emit(compiler, (Instruction){.action = DO_SYMBOL, .dtype = KILN_INT64, .literal = atom->symbol->id});
    if (atom->kind == ATOM_VARIABLE)
        return emit_variable(compiler, atom);
    Slot args[] = {emit_dim(compiler, atom->a), NO_SLOT};
    if (atom->kind == ATOM_NEGATIVE || atom->kind == ATOM_ZERO)
        return emit_index(compiler, atom->kind == ATOM_ZERO ? ROUTINE_INDEX_ZERO : ROUTINE_INDEX_NEGATIVE, 1, args);
    args[1] = emit_dim(compiler, atom->b);
    if (atom->kind == ATOM_MIN || atom->kind == ATOM_MAX)
        return emit_index(compiler, atom->kind == ATOM_MIN ? ROUTINE_INDEX_MIN : ROUTINE_INDEX_MAX, 2, args);
    Slot quotient = emit_index(compiler, ROUTINE_INDEX_DIV, 2, args);
    if (atom->kind == ATOM_DIV)
        return quotient;
    return multiply_add(compiler, quotient, multiply_add(compiler, args[1], emit_integer(compiler, -1), NO_SLOT),
                        args[0]);
}

static Slot emit_atom(Compiler *compiler, const Atom *atom) {
    Slot slot = recall(compiler->atoms, &atom, sizeof atom);
    return slot != NO_SLOT ? slot
                           : remember(compiler, compiler->atoms, &atom, sizeof atom, emit_new_atom(compiler, atom));
}

// The products of the term's factors, by their variation. The uniform one has the coefficient.
static void multiply_factors(Compiler *compiler, const Term *term, Slot products[BY_ELEMENT + 1]) {
    products[UNIFORM] = emit_integer(compiler, term->coefficient);
    products[BY_ROW] = products[BY_COLUMN] = products[BY_ELEMENT] = NO_SLOT;
    for (int i = 0; i < term->n_factors; i++) {
        Slot factor = emit_atom(compiler, term->factors[i]);
        Slot *product = &products[at(compiler, factor)->variation];
        *product = multiply_add(compiler, factor, *product, NO_SLOT);
    }
}

// The product of those that are there, or NO_SLOT.
static Slot multiply_all(Compiler *compiler, const Slot *factors, int count) {
    Slot product = NO_SLOT;
    for (int i = 0; i < count; i++)
        if (factors[i] != NO_SLOT)
            product = multiply_add(compiler, factors[i], product, NO_SLOT);
    return product;
}

// A Dim's terms, added up by their variation. If `strides` is not NULL, it takes those that are linear in the row or
// the column instead.
static void add_terms(Compiler *compiler, Dim dim, Slot sums[BY_ELEMENT + 1], Slot *strides) {
    sums[UNIFORM] = dim.constant ? emit_integer(compiler, dim.constant) : NO_SLOT;
    sums[BY_ROW] = sums[BY_COLUMN] = sums[BY_ELEMENT] = NO_SLOT;
    for (int i = 0; dim.poly && i < dim.poly->n_terms; i++) {
        Slot products[BY_ELEMENT + 1];
        multiply_factors(compiler, &dim.poly->terms[i], products);
        Slot varying = multiply_all(compiler, products + BY_ROW, BY_ELEMENT);
        Variation variation = varying == NO_SLOT ? UNIFORM : at(compiler, varying)->variation;
        Slot *sum = &sums[variation];
        if (strides && variation && at(compiler, varying)->action == DO_POSITION) {
            sum = &strides[variation == BY_ROW ? ARG_ROW_STRIDE : ARG_COLUMN_STRIDE];
            varying = NO_SLOT;
        }
        *sum = multiply_add(compiler, products[UNIFORM], varying, *sum);
    }
}

// The sum of those that are there, or NO_SLOT.
static Slot add_all(Compiler *compiler, const Slot *terms, int count) {
    Slot sum = NO_SLOT;
    for (int i = 0; i < count; i++)
        if (terms[i] != NO_SLOT)
            sum = multiply_add(compiler, terms[i], NO_SLOT, sum);
    return sum;
}

static Slot emit_dim(Compiler *compiler, Dim dim) {
    if (!dim.poly)
        return emit_integer(compiler, dim.constant);
    Slot sums[BY_ELEMENT + 1];
    add_terms(compiler, dim, sums, NULL);
    return add_all(compiler, sums, COUNT(sums));
}

// ---- Steps ----

static void split_guard(Compiler *compiler, Dim guard, Slot *args) {
    if (dim_is(guard, 1))
        return;
    if (guard.constant || !guard.poly || guard.poly->n_terms > 1) {
        Slot whole = emit_dim(compiler, guard);
        args[at(compiler, whole)->variation & BY_COLUMN ? ARG_GUARD : ARG_ROW_GUARD] = whole;
        return;
    }
    Slot products[BY_ELEMENT + 1];
    multiply_factors(compiler, &guard.poly->terms[0], products);
    Slot row_guard = multiply_all(compiler, products, 2);
    args[ARG_ROW_GUARD] = is_integer(compiler, row_guard, 1) ? NO_SLOT : row_guard;
    args[ARG_GUARD] = multiply_all(compiler, products + BY_COLUMN, 2);
}

static Instruction access_of(Compiler *compiler, Action action, const Step *step) {
    Instruction access = {.action = action, .dtype = step->dtype, .literal = step->port, .n_args = MAX_ARGS};
    Slot *args = access.args;
    for (int i = 0; i < MAX_ARGS; i++)
        args[i] = NO_SLOT;
    Slot sums[BY_ELEMENT + 1];
    add_terms(compiler, dim_recombine(step->index), sums, args);
    args[ARG_OFFSET] = add_all(compiler, sums, 2);
    args[ARG_SCATTER] = add_all(compiler, sums + BY_COLUMN, 2);
    split_guard(compiler, step->guard, args);
    access.variation =
        (args[ARG_ROW_STRIDE] != NO_SLOT ? BY_ROW : 0) | (args[ARG_COLUMN_STRIDE] != NO_SLOT ? BY_COLUMN : 0);
    return access;
}

// `from` is how the value is to be read, which after a bitcast is not the type that it was made in.
static Slot emit_cast(Compiler *compiler, DType to, DType from, Slot value) {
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
static Slot emit_rounding(Compiler *compiler, DType to, DType from, Slot value) {
    return emit_cast(compiler, dtype_compute(to), to, emit_cast(compiler, to, from, value));
}

static DType type_of(const Formula *formula, Value value) { return dtype_compute(formula->steps.items[value].dtype); }

static Slot emit_map(Compiler *compiler, const Formula *formula, const Step *step) {
    Slot args[COUNT(step->args)] = {0};
    for (int i = 0; i < step->n_args; i++)
        args[i] = compiler->values[step->args[i]];
    DType operand = type_of(formula, step->args[step->n_args - 1]);
    if (step->map == MAP_COPY || step->map == MAP_BITCAST)
        return args[0];
    if (step->map == MAP_CAST)
        return emit_rounding(compiler, step->dtype, operand, args[0]);
    const BlockRoutine *block = compiler->routines->block;
    for (int i = 0; step->map == MAP_MUL && i < 2; i++)
        if (at(compiler, args[i])->routine == block[ROUTINE_SIGMOID] && at(compiler, args[i])->args[0] == args[1 - i])
            return emit_routine(compiler, block[ROUTINE_SILU], KILN_FLOAT32, 1, &args[1 - i]);
    BlockRoutine routine = routine_for_map(compiler->routines, step->map, operand);
    return emit_routine(compiler, routine, dtype_compute(step->dtype), step->n_args, args);
}

static Slot emit_bind(Compiler *compiler, const Formula *formula, const Step *step) {
    bool checked = step->mode == INDEX_CHECKED;
    Instruction bind = {.action = DO_BIND, .dtype = KILN_INT64, .literal = checked ? step->node->id : -1, .n_args = 3};
    bind.args[ARG_INDEX] =
        emit_cast(compiler, KILN_INT64, type_of(formula, step->args[0]), compiler->values[step->args[0]]);
    bind.args[ARG_EXTENT] = emit_dim(compiler, step->extent);
    bind.args[ARG_CHECKED] = emit_dim(compiler, checked ? step->guard : dim_of(0));
    Slot slot = emit(compiler, bind);
    if (step->index.poly)
        compiler->variables[step->index.poly->terms[0].factors[0]->variable] = slot;
    return slot;
}

static Slot emit_store(Compiler *compiler, const Formula *formula, const Step *step) {
    Instruction store = access_of(compiler, DO_STORE, step);
    DType stored = step->dtype;
    if (compiler->tiling->combine != COMBINE_REPLACE) {
        stored = dtype_compute(stored);
        store.routine = scalar_routine_for_map(combine_map(compiler->tiling->combine), stored);
        store.variation = BY_ELEMENT; // equal updates all count
    }
    store.args[ARG_STORED] =
        emit_cast(compiler, stored, type_of(formula, step->args[0]), compiler->values[step->args[0]]);
    return emit(compiler, store);
}

static Slot emit_step(Compiler *compiler, const Formula *formula, const Step *step) {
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

// ---- Order and storage ----

// The last instruction that needs each one, or NO_SLOT if none does.
static Slot *find_last_uses(const Compiler *compiler) {
    Slot *last_use = NEW_ARRAY(compiler->arena, Slot, compiler->code.count);
    for (Slot slot = 0; slot < compiler->code.count; slot++) {
        const Instruction *instruction = at(compiler, slot);
        bool has_effect =
            instruction->action >= DO_STORE || (instruction->action == DO_BIND && instruction->literal >= 0);
        last_use[slot] = has_effect ? slot : NO_SLOT;
    }
    for (Slot slot = compiler->code.count - 1; slot >= 0; slot--) {
        const Instruction *instruction = at(compiler, slot);
        for (int i = 0; last_use[slot] != NO_SLOT && i < instruction->n_args; i++)
            if (instruction->args[i] != NO_SLOT && last_use[instruction->args[i]] < slot)
                last_use[instruction->args[i]] = slot;
    }
    return last_use;
}

// A routine writes straight to an output whose rows are contiguous and evenly spaced.
static void write_in_place(Compiler *compiler, Slot slot) {
    const Instruction *store = at(compiler, slot);
    Instruction *source = at(compiler, store->args[ARG_STORED]);
    if (store->routine || source->action != DO_ROUTINE || source->into != NO_SLOT || !(source->variation & BY_COLUMN) ||
        source->variation != store->variation || !is_integer(compiler, store->args[ARG_COLUMN_STRIDE], 1))
        return;
    for (int i = 0; i < ARG_STORED; i++)
        if (store->args[i] != NO_SLOT && (i > ARG_OFFSET || !at(compiler, store->args[i])->per_plane))
            return;
    source->into = slot;
}

typedef struct {
    size_t used;
    int64_t capacity;
    VEC(size_t) spare[UNIFORM_SIZE + 1]; // by element size
} Registers;

static bool needs_register(const Instruction *instruction) {
    return instruction->variation && instruction->into == NO_SLOT && instruction->action != DO_GIVEN &&
           instruction->action < DO_STORE;
}

static size_t take_register(Registers *registers, int size) {
    if (registers->spare[size].count)
        return registers->spare[size].items[--registers->spare[size].count];
    size_t storage = (size_t)round_up((int64_t)registers->used, CACHE_LINE);
    // The odd line keeps the registers from sharing cache sets.
    registers->used = storage + (size_t)(registers->capacity * size) + CACHE_LINE;
    return storage;
}

// Frees the arguments that end here: either those that the result may overwrite as it goes, or the others.
static void free_arguments(Compiler *compiler, Registers *registers, Slot *last_use, Slot slot, bool overwritable) {
    const Instruction *instruction = at(compiler, slot);
    for (int i = 0; i < instruction->n_args; i++) {
        Slot arg = instruction->args[i];
        if (arg == NO_SLOT || last_use[arg] != slot || !needs_register(at(compiler, arg)))
            continue;
        if (overwritable &&
            (instruction->action != DO_ROUTINE || at(compiler, arg)->variation != instruction->variation))
            continue;
        VEC_PUSH(compiler->arena, &registers->spare[at(compiler, arg)->size], at(compiler, arg)->storage);
        last_use[arg] = NO_SLOT;
    }
}

static void schedule(Compiler *compiler, Arena *arena, TileProgram *program) {
    Slot *last_use = find_last_uses(compiler);
    for (Slot slot = 0; slot < compiler->code.count; slot++)
        if (at(compiler, slot)->action == DO_STORE)
            write_in_place(compiler, slot);
    Registers registers = {.used = (size_t)compiler->code.count * sizeof(Block),
                           .capacity = compiler->tiling->capacity};
    for (Slot slot = 0; slot < compiler->code.count; slot++) {
        Instruction *instruction = at(compiler, slot);
        if (last_use[slot] == NO_SLOT || instruction->action == DO_GIVEN)
            continue;
        free_arguments(compiler, &registers, last_use, slot, true);
        if (needs_register(instruction)) {
            instruction->storage = take_register(&registers, instruction->size);
        } else {
            instruction->storage = (size_t)round_up((int64_t)registers.used, UNIFORM_SIZE);
            registers.used = instruction->storage + UNIFORM_SIZE;
        }
        free_arguments(compiler, &registers, last_use, slot, false);
        if (instruction->per_plane)
            VEC_PUSH(arena, &program->plane_order, slot);
        else if (instruction->action != DO_STORE || at(compiler, instruction->args[ARG_STORED])->into != slot)
            VEC_PUSH(arena, &program->tile_order, slot);
    }
    program->memory_size = (size_t)round_up((int64_t)registers.used, CACHE_LINE);
}

TileProgram *program_compile(Arena *arena, const Routines *routines, const Formula *formula, const Tiling *tiling) {
    Arena *work = formula->arena;
    Compiler compiler = {
        .arena = work,
        .routines = routines,
        .tiling = tiling,
        .shared = table_create(work),
        .atoms = table_create(work),
        .values = NEW_ARRAY(work, Slot, formula->steps.count),
        .variables = NEW_ARRAY(work, Slot, dim_pool_variables(formula->dims)),
    };
    for (Value value = 0; value < formula->steps.count; value++)
        compiler.values[value] = emit_step(&compiler, formula, &formula->steps.items[value]);

    TileProgram *program = NEW(arena, TileProgram);
    program->routines = routines;
    schedule(&compiler, arena, program);
    program->code = arena_copy(arena, compiler.code.items, (size_t)compiler.code.count * sizeof(Instruction));
    program->givens = arena_copy(arena, compiler.givens.items, (size_t)compiler.givens.count * sizeof(Slot));
    return program;
}
