#include "cuda/attention/bias.h"

enum { BATCH, HEAD, QUERY, KEY, RANK };
enum { LONGEST_TABLE = 256, VECTOR_BYTES = 16 };

static Dim plane_size(const Node *node, int axis) { return node->shape.dims[node->shape.rank - RANK + axis]; }

static void add_variables(Formula *formula, const Node *bias, int count, Dim *coordinates) {
    static const char *const names[RANK] = {"batch", "head", "query", "key"};
    for (int axis = 0; axis < count; axis++)
        coordinates[axis] = formula_variable(formula, names[axis], bias->shape.dims[axis]);
}

// ---- Packed constants: each plane is in blocks of 8 queries and 16 keys, and a block has four elements for each lane

enum { BLOCK_QUERIES = 8, BLOCK_KEYS = 16, LANE_ELEMENTS = 4 };

static int64_t padded_size(const Node *node, int axis) {
    return round_up(plane_size(node, axis).constant, axis == QUERY ? BLOCK_QUERIES : BLOCK_KEYS);
}

static int64_t planes_of(const Node *node) { return shape_product(&node->shape, 0, node->shape.rank - 2).constant; }

static int64_t packed_elements(const Node *node) {
    return planes_of(node) * padded_size(node, QUERY) * padded_size(node, KEY);
}

static Dim digit(Dim number, int unit, int count) { return dim_mod(dim_div(number, dim_of(unit)), dim_of(count)); }

static Dim place_of_query(const Node *node, Dim query) {
    return dim_add(dim_times(dim_div(query, dim_of(BLOCK_QUERIES)), BLOCK_QUERIES * padded_size(node, KEY)),
                   dim_times(digit(query, 1, BLOCK_QUERIES), BLOCK_KEYS));
}

static Dim place_of_key(Dim key) {
    const Dim block = dim_times(dim_div(key, dim_of(BLOCK_KEYS)), (int64_t)BLOCK_QUERIES * BLOCK_KEYS);
    const Dim in_lane = dim_add(dim_times(digit(key, BLOCK_KEYS / 2, 2), 2), digit(key, 1, 2));
    return dim_add(dim_add(block, dim_times(digit(key, 2, 4), LANE_ELEMENTS)), in_lane);
}

static Value read_packed(void *argument, Formula *formula, const Node *node, const Dim *coordinates) {
    (void)argument;
    const int outer = node->shape.rank - 2;
    const Dim plane = index_flatten(outer, node->shape.dims, coordinates);
    const Dim within = dim_add(place_of_query(node, coordinates[outer]), place_of_key(coordinates[outer + 1]));
    return formula_load(formula, node->attrs.index,
                        dim_add(dim_times(plane, padded_size(node, QUERY) * padded_size(node, KEY)), within));
}

void bias_pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    const Node *node = kernel->group->ports[port].node;
    const int64_t queries = plane_size(node, QUERY).constant, keys = plane_size(node, KEY).constant;
    const int64_t size = dtype_size(node->dtype), plane_elements = padded_size(node, QUERY) * padded_size(node, KEY);
    int64_t in_block[BLOCK_KEYS];
    for (int key = 0; key < BLOCK_KEYS; key++)
        in_block[key] = place_of_key(dim_of(key)).constant;
    memset(packed, 0, kernel->packings[port].size);
    for (int64_t row = 0, rows = planes_of(node) * queries; row < rows; row++) {
        const int64_t start = row / queries * plane_elements + place_of_query(node, dim_of(row % queries)).constant;
        for (int64_t key = 0; key < keys; key += 2) {
            const int64_t place = start + key / BLOCK_KEYS * BLOCK_KEYS * BLOCK_QUERIES + in_block[key % BLOCK_KEYS];
            memcpy((char *)packed + place * size, (const char *)dense + (row * keys + key) * size,
                   (size_t)(min_i64(2, keys - key) * size));
        }
    }
}

void bias_request_packings(Kernel *kernel, const BiasPlan *plan) {
    for (int i = 0; i < plan->n_packed; i++) {
        const Node *node = kernel->group->ports[plan->packed_ports[i]].node;
        Key format = {0};
        KEY_PUT(&format, plane_size(node, QUERY).constant, plane_size(node, KEY).constant);
        kernel->packings[plan->packed_ports[i]] =
            (Packing){(size_t)(packed_elements(node) * dtype_size(node->dtype)), key_digest(&format)};
    }
}

Formula *bias_aware_formula(Arena *arena, const Group *group, const BiasPlan *plan) {
    Formula *formula = formula_create(arena, group);
    for (int i = 0; i < plan->n_packed; i++)
        formula_intercept(formula, group->ports[plan->packed_ports[i]].node, read_packed, NULL);
    return formula;
}

// ---- The plan ----

// How one element of the bias reads a port.
typedef struct {
    bool is_read, is_irregular; // the second if it does so under a condition, or in several places
    Dim index, coordinates[MAX_RANK];
} Reading;

static Value note_reading(void *argument, Formula *formula, const Node *node, const Dim *coordinates) {
    Reading *reading = argument;
    const Dim index = port_index(&formula->group->ports[node->attrs.index], coordinates);
    reading->is_irregular |= !dim_is(formula->guard, 1) || (reading->is_read && !dim_same(index, reading->index));
    reading->is_read = true;
    reading->index = index;
    memcpy(reading->coordinates, coordinates, (size_t)node->shape.rank * sizeof *coordinates);
    return formula_load(formula, node->attrs.index, index);
}

static bool comes_from_data(const void *argument, const Atom *atom) {
    (void)argument;
    return atom->kind == ATOM_VARIABLE && atom->variable >= RANK;
}

static bool is_other_than_key(const void *argument, const Atom *atom) {
    (void)argument;
    return atom->kind != ATOM_VARIABLE || atom->variable != KEY;
}

static bool suits_packing(const Port *port, const Reading *reading, const Dim *variables) {
    const int rank = port->node->shape.rank;
    return port->is_constant && rank >= 2 && port_is_dense(port) &&
           dim_same(reading->coordinates[rank - 2], variables[QUERY]) &&
           dim_same(reading->coordinates[rank - 1], variables[KEY]) &&
           packed_elements(port->node) <= min_i64(2 * shape_elements(&port->node->shape).constant, INT32_MAX);
}

static bool find_table(const Node *bias, const Reading *reading, const Dim *variables, BiasTable *table) {
    const Dim keys = bias->shape.dims[KEY];
    if (!dim_is_constant(keys) || dim_is_constant(variables[QUERY]) || !dim_uses(reading->index, variables[QUERY]))
        return false;
    table->start = dim_at(reading->index, (Dim[RANK]){variables[BATCH], variables[HEAD], variables[QUERY], dim_of(0)});
    table->place = dim_sub(reading->index, table->start);
    if (dim_any(table->place, is_other_than_key, NULL))
        return false;
    // The algebra's bounds may be loose, and the copy must not pass the tensor's end.
    for (int64_t at[RANK] = {0}; at[KEY] < keys.constant; at[KEY]++) {
        const int64_t place = dim_eval(table->place, NULL, at);
        if (place < 0 || place >= min_i64(LONGEST_TABLE, keys.constant / 2))
            return false;
        table->length = (int)max_i64(table->length, place + 1);
    }
    return true;
}

static DType table_type(const Group *group, const BiasTable *table) { return group->ports[table->port].node->dtype; }

// Rows an odd multiple of 16 bytes apart fall in different banks.
static void place_tables(const Group *group, BiasPlan *plan) {
    int bytes = 0;
    for (BiasTable *table = plan->tables; table < plan->tables + plan->n_tables; table++) {
        const int size = dtype_size(table_type(group, table));
        table->offset = bytes / size;
        bytes += (int)round_up((int64_t)table->length * size, VECTOR_BYTES);
    }
    plan->table_pitch = bytes ? bytes | VECTOR_BYTES : 0;
}

BiasPlan bias_plan(Arena *arena, const Group *group, const Node *bias, bool stages_tables) {
    BiasPlan plan = {0};
    if (!bias)
        return plan;
    Formula *probe = formula_create(arena, group);
    Reading *readings = NEW_ARRAY(arena, Reading, group->n_inputs);
    for (int port = 0; port < group->n_inputs; port++)
        formula_intercept(probe, group->ports[port].node, note_reading, &readings[port]);
    Dim variables[RANK];
    add_variables(probe, bias, RANK, variables);
    formula_value(probe, bias, variables);
    for (int port = 0; port < group->n_inputs; port++) {
        const Reading *reading = &readings[port];
        const bool is_plain =
            reading->is_read && !reading->is_irregular && !dim_any(reading->index, comes_from_data, NULL);
        BiasTable table = {port};
        if (is_plain && stages_tables && plan.n_tables < MOST_BIAS_TENSORS &&
            find_table(bias, reading, variables, &table)) {
            plan.tables[plan.n_tables++] = table;
            continue;
        }
        plan.reads_memory |= reading->is_read;
        if (is_plain && plan.n_packed < MOST_BIAS_TENSORS && suits_packing(&group->ports[port], reading, variables))
            plan.packed_ports[plan.n_packed++] = port;
    }
    place_tables(group, &plan);
    return plan;
}

// ---- The generated functions ----

typedef struct {
    const BiasTable *table;
    const Dim *coordinates; // of the bias that is being computed
} TableReader;

static Value read_table(void *argument, Formula *formula, const Node *node, const Dim *coordinates) {
    (void)coordinates;
    const TableReader *reader = argument;
    const Dim place = dim_at(reader->table->place, reader->coordinates);
    return formula_load_local(formula, node->dtype, dim_plus(place, reader->table->offset));
}

// A lane's four elements share one guard, and so one load, since the last block is padded.
static Value read_packed_tile(void *argument, Formula *formula, const Node *node, const Dim *coordinates) {
    const Dim guard = formula->guard, block = dim_div(coordinates[node->shape.rank - 1], dim_of(BLOCK_KEYS));
    formula->guard = dim_less(block, dim_of(padded_size(node, KEY) / BLOCK_KEYS));
    const Value value = read_packed(argument, formula, node, coordinates);
    formula->guard = guard;
    return value;
}

static void define_tile_reader(Prelude *prelude, const Node *bias, const BiasPlan *plan, int keys) {
    enum { QUAD = 4, QUAD_KEYS = 2 * QUAD };
    const Group *group = prelude->group;
    const Dim all_keys = bias->shape.dims[KEY];
    Formula *formula = formula_create(prelude->arena, group);
    Dim coordinates[RANK];
    TableReader readers[MOST_BIAS_TENSORS];
    for (int i = 0; i < plan->n_packed; i++)
        formula_intercept(formula, group->ports[plan->packed_ports[i]].node, read_packed_tile, NULL);
    for (int i = 0; i < plan->n_tables; i++) {
        readers[i] = (TableReader){&plan->tables[i], coordinates};
        formula_intercept(formula, group->ports[plan->tables[i].port].node, read_table, &readers[i]);
    }
    add_variables(formula, bias, KEY, coordinates);
    const Dim tile = formula_variable(formula, "tile", dim_div_up(all_keys, dim_of(keys)));
    const Dim first = dim_add(dim_times(tile, keys), dim_times(formula_variable(formula, "quad", dim_of(QUAD)), 2));
    const int64_t divisor = dim_divisor(all_keys);
    for (int i = 0; i < keys / QUAD; i++) {
        const Dim pair = dim_plus(first, (int64_t)i / 2 * QUAD_KEYS);
        coordinates[KEY] = dim_plus(pair, i % 2);
        formula->guard = divisor % keys == 0 ? dim_of(1) : dim_less(divisor % 2 ? coordinates[KEY] : pair, all_keys);
        formula_yield(formula, arena_format(prelude->arena, "biases[%d]", i / 2 * 4 + i % 2),
                      formula_value(formula, bias, coordinates));
    }
    prelude_formula(prelude, "read_bias_tile",
                    "Index batch, Index head, Index query, Index tile, Index quad, const char *local, Bias *biases",
                    formula);
}

static void define_table_copier(Prelude *prelude, const Node *bias, const BiasPlan *plan) {
    const Group *group = prelude->group;
    Formula *formula = formula_create(prelude->arena, group);
    Dim coordinates[RANK] = {0};
    add_variables(formula, bias, KEY, coordinates);
    Text copies = text_create(prelude->arena);
    for (int i = 0; i < plan->n_tables; i++) {
        const BiasTable *table = &plan->tables[i];
        const Dim start = dim_at(table->start, coordinates);
        const int size = dtype_size(table_type(group, table)), bytes = table->length * size;
        const int64_t steps = dim_divisor(start) % VECTOR_BYTES * size | bytes | group->ports[table->port].alignment;
        formula_yield(formula, arena_format(prelude->arena, "starts[%d]", i),
                      formula_from_index(formula, KILN_INT64, start));
        text_format(&copies, "    copy_run<%d, %d>(to + %d, (const char *)args.ports[%d] + starts[%d] * %d);\n", bytes,
                    (int)min_i64(steps & -steps, VECTOR_BYTES), table->offset * size, table->port, i, size);
    }
    prelude_formula(prelude, "find_tables", "Index batch, Index head, Index query, i64 *starts", formula);
    text_format(&prelude->text,
                "#include \"attention/copy_run.cuh\"\n"
                "DEVICE void copy_tables(const Args &args, Index batch, Index head, Index query, char *to) {\n"
                "    i64 starts[%d];\n    find_tables(args, batch, head, query, starts);\n%s}\n",
                plan->n_tables, copies.data);
}

void bias_define_tiles(Prelude *prelude, const Node *bias, const BiasPlan *plan, int keys) {
    define_tile_reader(prelude, bias, plan, keys);
    if (plan->n_tables)
        define_table_copier(prelude, bias, plan);
}
