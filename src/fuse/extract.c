#include "fuse/extract.h"

bool node_is_literal(const Node *node) {
    return node->op == OP_CONSTANT && !node->is_refittable && dim_is(shape_elements(&node->shape), 1);
}

Node *extract_find(const Extraction *extraction, const Node *node) {
    return extraction->copies ? table_get(extraction->copies, &node, sizeof(Node *)) : NULL;
}

// Later reads of `source` do not find this one.
static Node *add_private_copy(Extraction *extraction, const Node *source, Op op, Attrs attrs) {
    // Constants and their broadcasts are shared between layers, and keep the origin of the first node to need them.
    const bool is_shared = op == OP_BROADCAST ? source->in[0]->is_constant : source->is_constant && op != OP_GATHER;
    Node *copy = NEW(extraction->arena, Node);
    *copy = (Node){.op = op,
                   .dtype = source->dtype,
                   .overflow_check = op == OP_INPUT ? OVERFLOW_UNCHECKED : source->overflow_check,
                   .attrs = attrs,
                   .origin = op == OP_INPUT || is_shared ? NULL : source->origin,
                   .tensor_name = source->tensor_name,
                   .is_constant = source->is_constant,
                   .is_statistic = source->is_statistic,
                   .id = extraction->nodes.count,
                   .shape = source->shape};
    VEC_PUSH(extraction->arena, &extraction->nodes, copy);
    VEC_PUSH(extraction->arena, &extraction->sources, (Node *)source);
    return copy;
}

static Node *with_operand(Extraction *extraction, Node *copy, Node *operand) {
    copy->in = arena_copy(extraction->arena, &operand, sizeof(Node *));
    copy->n_in = 1;
    operand->n_uses++;
    return copy;
}

static Node *add_copy(Extraction *extraction, const Node *source, Op op, Attrs attrs) {
    Node *copy = add_private_copy(extraction, source, op, attrs);
    if (!extraction->copies)
        extraction->copies = table_create(extraction->arena);
    table_put(extraction->copies, &source, sizeof(Node *), copy);
    return copy;
}

static Port make_port(Node *copy, const Node *source, Location location) {
    Port port = {.node = copy, .source = (Node *)source, .buffer = location.buffer, .offset = location.offset};
    if (location.strides)
        memcpy(port.strides, location.strides, (size_t)copy->shape.rank * sizeof(Dim));
    else
        shape_dense_strides(&copy->shape, port.strides);
    int64_t bytes = dim_divisor(location.offset) % BUFFER_ALIGNMENT * dtype_size(copy->dtype) | BUFFER_ALIGNMENT;
    port.alignment = (int)(bytes & -bytes);
    return port;
}

Node *extract_another_input(Extraction *extraction, const Node *node, Location location) {
    Node *copy = add_copy(extraction, node, OP_INPUT, (Attrs){.index = extraction->inputs.count});
    Port port = make_port(copy, node, location);
    port.is_constant = copy->is_constant = !location.buffer || location.buffer->kind == BUFFER_CONSTANT;
    VEC_PUSH(extraction->arena, &extraction->inputs, port);
    return copy;
}

Node *extract_input(Extraction *extraction, const Node *node, Location location) {
    Node *known = extract_find(extraction, node);
    return known && known->op == OP_INPUT ? known : extract_another_input(extraction, node, location);
}

Node *extract_node(Extraction *extraction, const Node *node) {
    Node *copy = extract_find(extraction, node);
    if (copy)
        return copy;
    Node **in = NEW_ARRAY(extraction->arena, Node *, node->n_in);
    for (int i = 0; i < node->n_in; i++) {
        if (!node->in[i])
            continue;
        in[i] = extraction->boundary(extraction, node, i);
        in[i] = in[i] ? in[i] : extract_node(extraction, node->in[i]);
        in[i]->n_uses++;
    }
    copy = add_copy(extraction, node, node->op, node->attrs);
    copy->in = in;
    copy->n_in = node->n_in;
    copy->results = NEW_ARRAY(extraction->arena, Node *, node->n_results);
    for (; copy->n_results < node->n_results; copy->n_results++) {
        const Node *result = node->results[copy->n_results];
        copy->results[copy->n_results] =
            with_operand(extraction, add_copy(extraction, result, OP_RESULT, result->attrs), copy);
    }
    return copy;
}

Node *extract_views(Extraction *extraction, const Node *node, const Node *base, Node *base_copy) {
    if (node == base)
        return base_copy;
    Node *operand = extract_views(extraction, node->in[0], base, base_copy);
    return with_operand(extraction, add_private_copy(extraction, node, node->op, node->attrs), operand);
}

Node *extract_copy_as(Extraction *extraction, Node *copy, DType dtype) {
    Node *converted =
        add_private_copy(extraction, extraction->sources.items[copy->id], OP_MAP, (Attrs){.map = MAP_COPY});
    converted->dtype = dtype;
    converted->overflow_check = OVERFLOW_UNCHECKED;
    return with_operand(extraction, converted, copy);
}

Port *extract_output(Extraction *extraction, Node *copy, const Node *source, Location location) {
    copy->n_uses++;
    VEC_PUSH(extraction->arena, &extraction->outputs, make_port(copy, source, location));
    return &extraction->outputs.items[extraction->outputs.count - 1];
}

// ---- What is derived from the nodes and ports ----

typedef struct {
    Arena *arena;
    VEC(Symbol *) found;
} SymbolSearch;

static void add_symbol(void *argument, const Atom *atom) {
    SymbolSearch *search = argument;
    for (int i = 0; i < search->found.count; i++)
        if (search->found.items[i] == atom->symbol)
            return;
    VEC_PUSH(search->arena, &search->found, atom->symbol);
}

static void add_symbols(void *search, Dim dim) { dim_visit(dim, add_symbol, search); }

static void find_symbols(Arena *arena, Group *group) {
    SymbolSearch search = {arena};
    for (int i = 0; i < group->n_nodes; i++)
        node_visit_dims(group->nodes[i], add_symbols, &search);
    for (const Port *port = group->ports; port < group->ports + group->n_ports; port++)
        for (int axis = 0; axis < port->node->shape.rank; axis++)
            add_symbols(&search, port->strides[axis]);
    for (int i = 0; i < group->n_parts; i++)
        for (int j = 0; j < group->parts[i]->n_symbols; j++)
            add_symbol(&search, &(Atom){.symbol = group->parts[i]->symbols[j]});
    group->symbols = search.found.items;
    group->n_symbols = search.found.count;
}

// Groups that differ only in which namesakes they use, as a decoder's layers do in their caches' lengths, share a
// kernel. So a digest knows those symbols by their places in the group.
typedef struct {
    const Group *group;
    Arena *arena;
    Dim *stand_ins; // by place; NULL if the group's symbols stand for themselves
} Renaming;

static Renaming renaming_of(const Group *group) {
    bool has_namesakes = false, counts_runs = false;
    for (int i = 0; i < group->n_symbols; i++) {
        has_namesakes |= symbol_has_namesakes(group->symbols[i]);
        counts_runs |= group->symbols[i]->counts_runs;
    }
    // The run's number changes after a call's symbols have been copied.
    if (!has_namesakes || counts_runs)
        return (Renaming){group};
    Arena *arena = arena_scratch();
    DimPool *pool = dim_pool_create(arena);
    Dim *stand_ins = NEW_ARRAY(arena, Dim, group->n_symbols);
    for (int i = 0; i < group->n_symbols; i++) {
        Symbol *copy = arena_copy(arena, group->symbols[i], sizeof *copy);
        copy->id = symbol_has_namesakes(copy) ? INT32_MAX - i : copy->id;
        stand_ins[i] = dim_symbol(pool, copy);
    }
    return (Renaming){group, arena, stand_ins};
}

static bool find_stand_in(void *argument, const Atom *atom, Dim *with) {
    const Renaming *renaming = argument;
    int place = 0;
    while (renaming->group->symbols[place] != atom->symbol)
        place++;
    *with = renaming->stand_ins[place];
    return true;
}

static Dim renamed(void *argument, Dim dim) {
    return ((const Renaming *)argument)->stand_ins ? dim_substitute(dim, find_stand_in, argument) : dim;
}

static bool is_plain_number(const Node *node) {
    const double value =
        node_is_literal(node) && dtype_is_float(node->dtype) ? scalar_load(node->dtype, node->attrs.data, 0).f : 0;
    return value != 0 && isfinite(value);
}

static Digest digest_group(const Group *group, bool with_numbers) {
    Renaming renaming = renaming_of(group);
    Key key = {0};
    KEY_PUT(&key, group->kind, group->may_approximate, group->n_nodes, group->n_inputs, group->n_ports,
            group->n_symbols, group->n_parts);
    for (int i = 0; i < group->n_nodes; i++) {
        const Node *node = group->nodes[i];
        Node copy;
        if (renaming.stand_ins) {
            copy = *node;
            node_change_dims(renaming.arena, &copy, renamed, &renaming);
        }
        (with_numbers || !is_plain_number(node) ? key_put_node : key_put_operation)(&key,
                                                                                    renaming.stand_ins ? &copy : node);
        KEY_PUT(&key, node->overflow_check, node->is_statistic, node->n_in);
        for (int j = 0; j < node->n_in; j++)
            KEY_PUT(&key, node->in[j] ? node->in[j]->id : -1);
    }
    for (const Port *port = group->ports; port < group->ports + group->n_ports; port++) {
        KEY_PUT(&key, port->node->id, port->alignment, port->is_constant, port->n_views);
        for (int axis = 0; axis < port->node->shape.rank; axis++)
            key_put_dim(&key, renamed(&renaming, port->strides[axis]));
    }
    for (int i = 0; i < group->n_symbols; i++) {
        const Symbol *symbol = renaming.stand_ins ? dim_as_symbol(renaming.stand_ins[i]) : group->symbols[i];
        key_put_digest(&key, symbol->family);
        KEY_PUT(&key, symbol->id, symbol->min, symbol->max, symbol->typical,
                symbol->counts_runs | symbol->is_length << 1);
    }
    for (int i = 0; i < group->n_parts; i++)
        key_put_digest(&key, with_numbers ? group->parts[i]->digest : group_kin(group->parts[i]));
    arena_destroy(renaming.arena);
    return key_digest(&key);
}

Digest group_kin(const Group *group) {
    const Digest own = digest_group(group, false);
    return group->original ? digest_facts("resized", &own, sizeof own) : own;
}

void extract_finish(Extraction *extraction, Group *group) {
    group->nodes = extraction->nodes.items;
    group->sources = extraction->sources.items;
    group->n_nodes = extraction->nodes.count;
    group->n_inputs = extraction->inputs.count;
    group->n_ports = group->n_inputs + extraction->outputs.count;
    group->ports = NEW_ARRAY(extraction->arena, Port, group->n_ports);
    for (int i = 0; i < group->n_ports; i++)
        group->ports[i] =
            i < group->n_inputs ? extraction->inputs.items[i] : extraction->outputs.items[i - group->n_inputs];

    bool *follows = group->follows_anchor = NEW_ARRAY(extraction->arena, bool, group->n_nodes);
    for (int i = 0; i < group->n_nodes; i++) {
        const Node *node = group->nodes[i];
        follows[i] = node == group->anchor || node->op == OP_REDUCE;
        for (int j = 0; j < node->n_in; j++)
            follows[i] |= node->in[j] && follows[node->in[j]->id];
    }
    find_symbols(extraction->arena, group);
    group->digest = digest_group(group, true);
}
