// Runs programs.
#include "cpu/interpreter/tile_program.h"

#include "cpu/fault.h"
#include "cpu/interpreter/column_shuffle.h"
#include "cpu/interpreter/elementwise.h"

#define INLINE static inline __attribute__((always_inline))

// Fewer elements than this are moved one by one.
enum { SHORT_RUN = 8 };

static int64_t rows_of(const Interpreter *interpreter, const Instruction *instruction) {
    return instruction->variation & BY_ROW ? interpreter->tile.rows : 1;
}

static int64_t columns_of(const Interpreter *interpreter, const Instruction *instruction) {
    return instruction->variation & BY_COLUMN ? interpreter->tile.columns : 1;
}

static StridedBlock own_storage(const Interpreter *interpreter, const Instruction *instruction) {
    return (StridedBlock){(char *)interpreter->blocks + instruction->storage,
                          instruction->variation & BY_ROW ? columns_of(interpreter, instruction) * instruction->size
                                                          : 0,
                          instruction->variation & BY_COLUMN ? instruction->size : 0};
}

INLINE int64_t integer_at(const StridedBlock *block, int64_t row, int64_t column) {
    int64_t value;
    memcpy(&value, block->data + row * block->row_step + column * block->column_step, sizeof value);
    return value;
}

// ---- Loads and stores ----

static const StridedBlock *argument(const Interpreter *interpreter, const Instruction *instruction, int number) {
    return instruction->args[number] == NO_REGISTER ? NULL : &interpreter->blocks[instruction->args[number]];
}

// A load or store on the current tile. What is NULL does not apply.
typedef struct {
    StridedBlock memory; // the linear part of the address
    const StridedBlock *offset, *scatter, *row_guard, *guard, *fill;
    int64_t rows, columns;
    int64_t first, last; // the guard is false outside these columns, of which `last` is not one
} Access;

static StridedBlock locate(const Interpreter *interpreter, const Instruction *instruction) {
    const StridedBlock *row_stride = argument(interpreter, instruction, ARG_ROW_STRIDE);
    const StridedBlock *column_stride = argument(interpreter, instruction, ARG_COLUMN_STRIDE);
    const StridedBlock *offset = argument(interpreter, instruction, ARG_OFFSET);
    StridedBlock memory = {interpreter->call->ports[instruction->literal],
                           row_stride ? integer_at(row_stride, 0, 0) * instruction->size : 0,
                           column_stride ? integer_at(column_stride, 0, 0) * instruction->size : 0};
    // Where a guard is false, the address may be anything.
    uintptr_t address = (uintptr_t)memory.data + (uintptr_t)(interpreter->tile.row * memory.row_step +
                                                             interpreter->tile.column * memory.column_step);
    if (offset && !offset->row_step)
        address += (uintptr_t)integer_at(offset, 0, 0) * (uintptr_t)instruction->size;
    memory.data = (char *)address;
    return memory;
}

// Away from the edges of an image, a tile's rows all hold and are evenly spaced.
static void straighten_rows(Access *access, int size) {
    const StridedBlock *offset = access->offset;
    const int64_t first = offset ? integer_at(offset, 0, 0) : 0;
    const int64_t step = offset && access->rows > 1 ? integer_at(offset, 1, 0) - first : 0;
    for (int64_t row = 0; row < access->rows; row++)
        if ((access->row_guard && !integer_at(access->row_guard, row, 0)) ||
            (offset && integer_at(offset, row, 0) != first + row * step))
            return;
    access->memory.data += first * size;
    access->memory.row_step += step * size;
    access->offset = access->row_guard = NULL;
}

static Access access_of(const Interpreter *interpreter, const Instruction *instruction) {
    const StridedBlock *offset = argument(interpreter, instruction, ARG_OFFSET);
    Access access = {
        .memory = locate(interpreter, instruction),
        .offset = offset && offset->row_step ? offset : NULL,
        .scatter = argument(interpreter, instruction, ARG_SCATTER),
        .row_guard = argument(interpreter, instruction, ARG_ROW_GUARD),
        .guard = argument(interpreter, instruction, ARG_GUARD),
        .fill = instruction->action == DO_LOAD ? argument(interpreter, instruction, ARG_VALUE) : NULL,
        .rows = rows_of(interpreter, instruction),
        .columns = columns_of(interpreter, instruction),
        .last = columns_of(interpreter, instruction),
    };
    if (instruction->args[ARG_STRETCH] != NO_REGISTER) {
        const Stretch *stretch = (const Stretch *)argument(interpreter, instruction, ARG_STRETCH)->data;
        access.first = stretch->first;
        access.last = stretch->end;
        access.guard = stretch->has_holes ? access.guard : NULL;
    }
    if ((access.offset || access.row_guard) && instruction->variation == BY_ELEMENT)
        straighten_rows(&access, instruction->size);
    return access;
}

// Within its stretch of columns.
static bool is_linear(const Access *access) {
    return !access->offset && !access->scatter && !access->row_guard && !access->guard;
}

static bool is_whole(const Access *access) { return access->last - access->first == access->columns; }

INLINE bool row_holds(const Access *access, int64_t row) {
    return !access->row_guard || integer_at(access->row_guard, row, 0);
}

INLINE char *row_address(const Access *access, int64_t row, int size) {
    return access->memory.data + row * access->memory.row_step +
           (access->offset ? integer_at(access->offset, row, 0) * size : 0);
}

INLINE void move(bool is_store, char *memory, char *value, int64_t size) {
    memcpy(is_store ? memory : value, is_store ? value : memory, (size_t)size);
}

INLINE void move_row(const Access *access, StridedBlock values, int64_t row, bool is_store, int size) {
    const int64_t first = access->first;
    const int64_t last = access->last;
    const ptrdiff_t step = access->memory.column_step;
    char *memory = row_address(access, row, size);
    char *value = values.data + row * values.row_step;
    if (access->scatter && !access->guard) {
        const StridedBlock scatter = *access->scatter;
        for (int64_t column = first; column < last; column++)
            move(is_store, memory + column * step + integer_at(&scatter, row, column) * size,
                 value + column * values.column_step, size);
    } else if (access->guard) {
        for (int64_t column = first; column < last; column++) {
            if (!integer_at(access->guard, row, column))
                continue;
            int64_t scatter = access->scatter ? integer_at(access->scatter, row, column) : 0;
            move(is_store, memory + column * step + scatter * size, value + column * values.column_step, size);
        }
    } else if (step == size && values.column_step == size && last - first >= SHORT_RUN) {
        move(is_store, memory + first * size, value + first * size, (last - first) * size);
    } else {
        for (int64_t column = first; column < last; column++)
            move(is_store, memory + column * step, value + column * values.column_step, size);
    }
}

// Moves some rows whose columns are all scattered alike, and returns how many.
INLINE int64_t move_scattered_rows(const Access *access, StridedBlock values, bool is_store, int size) {
    enum { TOGETHER = 4 };
    if (!access->scatter || access->scatter->row_step || access->row_guard ||
        (access->guard && access->guard->row_step))
        return 0;
    const Access own = *access;
    const StridedBlock scatter = *own.scatter;
    int64_t row = 0;
    for (; row + TOGETHER <= own.rows; row += TOGETHER) {
        char *memory[TOGETHER];
        for (int i = 0; i < TOGETHER; i++)
            memory[i] = row_address(&own, row + i, size);
        char *value = values.data + row * values.row_step + own.first * values.column_step;
        for (int64_t column = own.first; column < own.last; column++, value += values.column_step) {
            if (own.guard && !integer_at(own.guard, 0, column))
                continue;
            const ptrdiff_t offset = column * own.memory.column_step + integer_at(&scatter, 0, column) * size;
            for (int i = 0; i < TOGETHER; i++)
                move(is_store, memory[i] + offset, value + i * values.row_step, size);
        }
    }
    return row;
}

INLINE void move_rows(const Access *access, StridedBlock values, bool is_store, int size) {
    for (int64_t row = move_scattered_rows(access, values, is_store, size); row < access->rows; row++)
        if (row_holds(access, row))
            move_row(access, values, row, is_store, size);
}

INLINE void move_elements(const Access *access, StridedBlock values, bool is_store, int size) {
    switch (size) {
    case sizeof(uint8_t): move_rows(access, values, is_store, sizeof(uint8_t)); break;
    case sizeof(uint16_t): move_rows(access, values, is_store, sizeof(uint16_t)); break;
    case sizeof(uint32_t): move_rows(access, values, is_store, sizeof(uint32_t)); break;
    default: move_rows(access, values, is_store, sizeof(uint64_t)); break;
    }
}

// Copies by a vector routine, if there is one for these steps.
static bool copy_words(const Interpreter *interpreter, StridedBlock to, StridedBlock from, int64_t rows,
                       int64_t columns) {
    const BlockRoutine *routines = interpreter->program->routines->block;
    const ptrdiff_t size = sizeof(uint32_t);
    if (to.column_step != size) {
        if (to.row_step != size)
            return false;
        return copy_words(interpreter, transposed(to), transposed(from), columns, rows);
    }
    if (from.column_step == size || !from.column_step)
        routines[ROUTINE_COPY]((StridedBlock[]){to, from}, rows, columns);
    else if (from.row_step == size && rows * columns >= SHORT_RUN * (rows + columns) / 4)
        routines[ROUTINE_TRANSPOSE]((StridedBlock[]){to, from}, rows, columns);
    else
        return false;
    return true;
}

static StridedBlock from_column(StridedBlock block, int64_t column) {
    block.data += column * block.column_step;
    return block;
}

static void fill_block(const Interpreter *interpreter, const Instruction *load, const Access *access,
                       StridedBlock values, Tile part) {
    if (!part.columns)
        return;
    values = from_column(values, part.column);
    values.data += part.row * values.row_step;
    if (load->size != sizeof(float)) {
        for (int64_t row = 0; row < part.rows; row++)
            memset(values.data + row * values.row_step, 0, (size_t)(part.columns * load->size));
        return;
    }
    float zero = 0;
    StridedBlock fill = access->fill ? from_column(*access->fill, part.column) : (StridedBlock){(char *)&zero};
    fill.data += part.row * fill.row_step;
    interpreter->program->routines->block[ROUTINE_COPY]((StridedBlock[]){values, fill}, part.rows, part.columns);
}

// Fills at least the elements where a guard fails.
static void fill_gaps(const Interpreter *interpreter, const Instruction *load, const Access *access,
                      StridedBlock values) {
    if (access->guard) {
        fill_block(interpreter, load, access, values, (Tile){0, 0, access->rows, access->columns});
        return;
    }
    fill_block(interpreter, load, access, values, (Tile){0, 0, access->rows, access->first});
    fill_block(interpreter, load, access, values,
               (Tile){0, access->last, access->rows, access->columns - access->last});
    for (int64_t row = 0, end; access->row_guard && row < access->rows; row = end + 1) {
        for (end = row; end < access->rows && !row_holds(access, end);)
            end++;
        if (end > row)
            fill_block(interpreter, load, access, values, (Tile){row, 0, end - row, access->columns});
    }
}

// Returns false if the load has no regular shuffle.
static bool shuffle_rows(const Interpreter *interpreter, const Instruction *load, const Access *access,
                         StridedBlock values) {
    const StridedBlock *plan = argument(interpreter, load, ARG_SHUFFLE);
    const ColumnShuffle *shuffle = plan ? (const ColumnShuffle *)plan->data : NULL;
    if (!shuffle || !shuffle->is_regular)
        return false;
    const int64_t together = access->offset || access->row_guard ? 1 : access->rows;
    for (int64_t row = 0; row < access->rows; row += together)
        if (row_holds(access, row))
            interpreter->program->routines->pick_columns(
                (Rows){values.data + row * values.row_step, values.row_step},
                (Rows){row_address(access, row, WORD), access->memory.row_step}, together, shuffle->picks,
                shuffle->count);
    return true;
}

static StridedBlock run_load(const Interpreter *interpreter, const Instruction *load) {
    const Access access = access_of(interpreter, load);
    const bool linear = is_linear(&access);
    ptrdiff_t step = load->variation & BY_COLUMN ? access.memory.column_step : access.memory.row_step;
    if (linear && is_whole(&access) && (step == load->size || !load->variation))
        return access.memory;
    StridedBlock values = own_storage(interpreter, load);
    fill_gaps(interpreter, load, &access, values);
    if (shuffle_rows(interpreter, load, &access, values))
        return values;
    if (!linear || load->size != sizeof(uint32_t) ||
        !copy_words(interpreter, from_column(values, access.first), from_column(access.memory, access.first),
                    access.rows, access.last - access.first))
        move_elements(&access, values, false, load->size);
    return values;
}

static void combine_element(const Interpreter *interpreter, const Instruction *store, char *memory, char *value) {
    const Routines *routines = interpreter->program->routines;
    DType compute = dtype_compute(store->dtype);
    uint64_t widened = 0;
    char *sum = compute == store->dtype ? memory : (char *)&widened;
    if (sum != memory)
        convert_elements(routines, sum, compute, memory, store->dtype, 1);
    store->routine((StridedBlock[]){{sum}, {sum}, {value}}, 1, 1);
    if (sum != memory)
        convert_elements(routines, memory, store->dtype, sum, compute, 1);
}

static void combine_rows(const Interpreter *interpreter, const Instruction *store, const Access *access,
                         StridedBlock values) {
    const ptrdiff_t step = access->memory.column_step;
    for (int64_t row = 0; row < access->rows; row++) {
        if (!row_holds(access, row))
            continue;
        char *memory = row_address(access, row, store->size) + access->first * step;
        char *value = values.data + row * values.row_step + access->first * values.column_step;
        if (!access->scatter && !access->guard && store->dtype == dtype_compute(store->dtype)) {
            store->routine((StridedBlock[]){{memory, 0, step}, {memory, 0, step}, {value, 0, values.column_step}}, 1,
                           access->last - access->first);
            continue;
        }
        for (int64_t column = access->first; column < access->last;
             column++, memory += step, value += values.column_step)
            if (!access->guard || integer_at(access->guard, row, column))
                combine_element(interpreter, store,
                                memory + (access->scatter ? integer_at(access->scatter, row, column) * store->size : 0),
                                value);
    }
}

static void run_store(const Interpreter *interpreter, const Instruction *store) {
    const Access access = access_of(interpreter, store);
    StridedBlock values = *argument(interpreter, store, ARG_VALUE);
    if (store->routine)
        combine_rows(interpreter, store, &access, values);
    else if (!is_linear(&access) || !is_whole(&access) || store->size != sizeof(uint32_t) ||
             !copy_words(interpreter, access.memory, values, access.rows, access.columns))
        move_elements(&access, values, true, store->size);
}

// ---- Other instructions ----

static StridedBlock run_routine(const Interpreter *interpreter, const Instruction *instruction) {
    const StridedBlock result = instruction->into == NO_REGISTER
                                    ? own_storage(interpreter, instruction)
                                    : locate(interpreter, &interpreter->program->code[instruction->into]);
    StridedBlock blocks[4] = {result};
    for (int i = 0; i < instruction->n_args; i++)
        blocks[1 + i] = interpreter->blocks[instruction->args[i]];
    int64_t rows = rows_of(interpreter, instruction);
    int64_t columns = columns_of(interpreter, instruction);
    bool is_one_run = true;
    for (int i = 0; i <= instruction->n_args; i++) {
        if (instruction->variation == BY_ROW)
            blocks[i].column_step = blocks[i].row_step;
        is_one_run &= blocks[i].row_step == columns * blocks[i].column_step;
    }
    instruction->routine(blocks, is_one_run ? 1 : rows, is_one_run ? rows * columns : columns);
    return result;
}

static StridedBlock run_position(const Interpreter *interpreter, const Instruction *instruction) {
    const StridedBlock result = own_storage(interpreter, instruction);
    const Tile *tile = &interpreter->tile;
    const int64_t first = instruction->variation == BY_ROW ? tile->row
                          : instruction->variation         ? tile->column
                                                           : interpreter->plane;
    const int64_t count = rows_of(interpreter, instruction) * columns_of(interpreter, instruction);
    for (int64_t i = 0; i < count; i++)
        ((int64_t *)result.data)[i] = first + i;
    return result;
}

static StridedBlock run_stretch(const Interpreter *interpreter, const Instruction *instruction) {
    const StridedBlock *guard = argument(interpreter, instruction, 0);
    Stretch stretch = {0, interpreter->tile.columns};
    while (stretch.first < stretch.end && !integer_at(guard, 0, stretch.first))
        stretch.first++;
    while (stretch.first < stretch.end && !integer_at(guard, 0, stretch.end - 1))
        stretch.end--;
    for (int64_t column = stretch.first; column < stretch.end; column++)
        stretch.has_holes |= !integer_at(guard, 0, column);
    return (StridedBlock){memcpy(own_storage(interpreter, instruction).data, &stretch, sizeof stretch)};
}

static StridedBlock run_shuffle(const Interpreter *interpreter, const Instruction *instruction) {
    const int64_t *args[3];
    for (int i = 0; i < COUNT(args); i++)
        args[i] = argument(interpreter, instruction, i) ? (int64_t *)argument(interpreter, instruction, i)->data : NULL;
    char *shuffle = own_storage(interpreter, instruction).data;
    column_shuffle_plan((ColumnShuffle *)shuffle, interpreter->program->routines->lanes, interpreter->tile.columns,
                        args[0] ? *args[0] : 0, args[1], args[2]);
    return (StridedBlock){shuffle};
}

static StridedBlock run_bind(const Interpreter *interpreter, const Instruction *bind) {
    const StridedBlock result = own_storage(interpreter, bind);
    const StridedBlock indices = *argument(interpreter, bind, ARG_INDEX);
    const StridedBlock extents = *argument(interpreter, bind, ARG_EXTENT);
    const StridedBlock checked = *argument(interpreter, bind, ARG_CHECKED);
    const int64_t rows = rows_of(interpreter, bind);
    const int64_t columns = columns_of(interpreter, bind);
    const bool counts_from_end = bind->literal >= 0;
    bool faulty = false;
    int64_t *to = (int64_t *)result.data;
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t column = 0; column < columns; column++) {
            int64_t extent = integer_at(&extents, row, column);
            int64_t index = integer_at(&indices, row, column);
            if (counts_from_end && index < 0)
                index += extent;
            if ((uint64_t)index >= (uint64_t)extent) {
                faulty |= integer_at(&checked, row, column) != 0;
                index = max_i64(0, min_i64(index, extent - 1));
            }
            *to++ = index;
        }
    }
    if (faulty)
        report_fault(interpreter->call, bind->literal);
    return result;
}

static void run_check(const Interpreter *interpreter, const Instruction *check) {
    const StridedBlock values = *argument(interpreter, check, ARG_NARROWED);
    const StridedBlock *is_stored = argument(interpreter, check, ARG_IS_STORED);
    const bool is_upward = integer_at(argument(interpreter, check, ARG_IS_UPWARD), 0, 0);
    const int64_t columns = columns_of(interpreter, check), count = rows_of(interpreter, check) * columns;
    const bool has_runs = values.column_step == sizeof(float) || columns == 1;
    const int64_t run = !has_runs ? 1 : values.row_step == columns * (ptrdiff_t)sizeof(float) ? count : columns;
    for (int64_t at = 0; at < count;) {
        const int64_t left = run - at % run;
        const char *first = values.data + at / columns * values.row_step + at % columns * values.column_step;
        const int64_t fit =
            find_overflow(interpreter->program->routines, interpreter->call, (const float *)first, left, is_upward);
        at += fit;
        if (fit == left)
            continue;
        if (integer_at(is_stored, at / columns, at % columns)) {
            report_fault(interpreter->call, check->literal);
            return;
        }
        at++;
    }
}

INLINE void run_instruction(const Interpreter *interpreter, Register slot) {
    const Instruction *instruction = &interpreter->program->code[slot];
    StridedBlock *result = &interpreter->blocks[slot];
    switch (instruction->action) {
    case DO_LITERAL: *result = (StridedBlock){(char *)&instruction->literal}; break;
    case DO_SYMBOL: *result = (StridedBlock){(char *)&interpreter->call->symbols[instruction->literal]}; break;
    case DO_POSITION: *result = run_position(interpreter, instruction); break;
    case DO_ROUTINE: *result = run_routine(interpreter, instruction); break;
    case DO_STRETCH: *result = run_stretch(interpreter, instruction); break;
    case DO_SHUFFLE: *result = run_shuffle(interpreter, instruction); break;
    case DO_LOAD: *result = run_load(interpreter, instruction); break;
    case DO_BIND: *result = run_bind(interpreter, instruction); break;
    case DO_CHECK: run_check(interpreter, instruction); break;
    default: run_store(interpreter, instruction); break;
    }
}

void interpreter_start(Interpreter *interpreter, const TileProgram *program, const KernelArgs *call, void *memory,
                       int64_t plane) {
    *interpreter = (Interpreter){.program = program, .call = call, .blocks = memory, .plane = plane};
    for (int i = 0; i < program->plane_order.count; i++)
        run_instruction(interpreter, program->plane_order.items[i]);
}

const StridedBlock *interpreter_run(Interpreter *interpreter, Tile tile) {
    const bool is_new_band = tile.column != interpreter->tile.column || tile.columns != interpreter->tile.columns;
    interpreter->tile = tile;
    interpreter->next = 0;
    for (int i = 0; is_new_band && i < interpreter->program->band_order.count; i++)
        run_instruction(interpreter, interpreter->program->band_order.items[i]);
    return interpreter_resume(interpreter);
}

const StridedBlock *interpreter_resume(Interpreter *interpreter) {
    const TileProgram *program = interpreter->program;
    while (interpreter->next < program->tile_order.count) {
        Register slot = program->tile_order.items[interpreter->next++];
        if (program->code[slot].action == DO_YIELD)
            return &interpreter->blocks[program->code[slot].args[0]];
        run_instruction(interpreter, slot);
    }
    return NULL;
}
