// Which of a program's instructions run, when, and where their results go.
#include "cpu/interpreter/column_shuffle.h"
#include "cpu/interpreter/tile_program.h"

enum { UNIFORM_SIZE = 8 };

// The last instruction that needs each one, or NO_SLOT if none does.
static Register *find_last_uses(Arena *arena, const Instruction *code, int count) {
    Register *last_use = NEW_ARRAY(arena, Register, count);
    for (Register slot = 0; slot < count; slot++) {
        const Instruction *instruction = &code[slot];
        bool has_effect =
            instruction->action >= DO_STORE || (instruction->action == DO_BIND && instruction->literal >= 0);
        last_use[slot] = has_effect ? slot : NO_REGISTER;
    }
    for (Register slot = count - 1; slot >= 0; slot--) {
        const Instruction *instruction = &code[slot];
        for (int i = 0; last_use[slot] != NO_REGISTER && i < instruction->n_args; i++)
            if (instruction->args[i] != NO_REGISTER && last_use[instruction->args[i]] < slot)
                last_use[instruction->args[i]] = slot;
    }
    return last_use;
}

// A routine writes straight to an output whose rows are contiguous and evenly spaced.
static void write_in_place(Instruction *code, Register slot) {
    const Instruction *store = &code[slot];
    Instruction *source = &code[store->args[ARG_VALUE]];
    if (store->routine || source->action != DO_ROUTINE || source->into != NO_REGISTER ||
        !(source->variation & BY_COLUMN) || source->variation != store->variation ||
        !register_is_integer(code, store->args[ARG_COLUMN_STRIDE], 1))
        return;
    for (int i = 0; i < ARG_VALUE; i++)
        if (store->args[i] != NO_REGISTER && (i > ARG_OFFSET || !code[store->args[i]].per_plane))
            return;
    source->into = slot;
}

typedef struct {
    Arena *arena;
    size_t used;
    int64_t capacity;
    int lanes;
    VEC(size_t) spare[UNIFORM_SIZE + 1]; // by element size
} Registers;

static bool needs_register(const Instruction *instruction) {
    return instruction->variation && instruction->into == NO_REGISTER && instruction->action != DO_GIVEN &&
           instruction->action != DO_STRETCH && instruction->action != DO_SHUFFLE && instruction->action < DO_STORE;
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
static void free_arguments(const Instruction *code, Registers *registers, Register *last_use, Register slot,
                           bool overwritable) {
    const Instruction *instruction = &code[slot];
    for (int i = 0; i < instruction->n_args; i++) {
        Register arg = instruction->args[i];
        if (arg == NO_REGISTER || last_use[arg] != slot || !needs_register(&code[arg]))
            continue;
        if (overwritable && (instruction->action != DO_ROUTINE || code[arg].variation != instruction->variation))
            continue;
        VEC_PUSH(registers->arena, &registers->spare[code[arg].size], code[arg].storage);
        last_use[arg] = NO_REGISTER;
    }
}

// What a band computes for its tiles lasts through all of them.
static void keep_band_values(const Instruction *code, int count, Register *last_use) {
    for (Register slot = 0; slot < count; slot++) {
        const Instruction *user = &code[slot];
        for (int i = 0; last_use[slot] != NO_REGISTER && !user->per_band && i < user->n_args; i++)
            if (user->args[i] != NO_REGISTER && code[user->args[i]].per_band)
                last_use[user->args[i]] = count;
    }
}

static void place(Instruction *code, Registers *registers, Register *last_use, Register slot) {
    Instruction *instruction = &code[slot];
    free_arguments(code, registers, last_use, slot, true);
    if (needs_register(instruction)) {
        instruction->storage = take_register(registers, instruction->size);
    } else {
        instruction->storage = (size_t)round_up((int64_t)registers->used, UNIFORM_SIZE);
        registers->used = instruction->storage + (instruction->action == DO_STRETCH ? sizeof(Stretch)
                                                  : instruction->action == DO_SHUFFLE
                                                      ? column_shuffle_size(registers->lanes, registers->capacity)
                                                      : UNIFORM_SIZE);
    }
    free_arguments(code, registers, last_use, slot, false);
}

void tile_program_schedule(TileProgram *program, Arena *arena, Instruction *code, int count, int64_t capacity) {
    Arena *scratch = arena_scratch();
    Register *last_use = find_last_uses(scratch, code, count);
    keep_band_values(code, count, last_use);
    for (Register slot = 0; slot < count; slot++)
        if (code[slot].action == DO_STORE)
            write_in_place(code, slot);
    Registers registers = {.arena = scratch,
                           .used = (size_t)count * sizeof(StridedBlock),
                           .capacity = capacity,
                           .lanes = program->routines->lanes};
    for (Register slot = 0; slot < count; slot++) {
        if (last_use[slot] == NO_REGISTER || !code[slot].per_band)
            continue;
        place(code, &registers, last_use, slot);
        VEC_PUSH(arena, &program->band_order, slot);
    }
    for (Register slot = 0; slot < count; slot++) {
        const Instruction *instruction = &code[slot];
        if (last_use[slot] == NO_REGISTER || instruction->action == DO_GIVEN || instruction->per_band)
            continue;
        place(code, &registers, last_use, slot);
        if (instruction->per_plane)
            VEC_PUSH(arena, &program->plane_order, slot);
        else if (instruction->action != DO_STORE || code[instruction->args[ARG_VALUE]].into != slot)
            VEC_PUSH(arena, &program->tile_order, slot);
    }
    program->memory_size = (size_t)round_up((int64_t)registers.used, CACHE_LINE);
    arena_destroy(scratch);
}
