#include "ir/graph.h"

#include "base/hash.h"

#include <string.h>

Model *model_create(Arena *arena, const Log *log, Evaluator evaluate, int threads) {
    Model *model = NEW(arena, Model);
    *model =
        (Model){.arena = arena, .log = log, .dims = dim_pool_create(arena), .evaluate = evaluate, .threads = threads};
    model->main = graph_create(model);
    return model;
}

Symbol *model_add_symbol(Model *model, const char *name, int64_t min, int64_t max, int64_t typical) {
    Symbol *symbol = NEW(model->arena, Symbol);
    *symbol = (Symbol){.id = model->symbols.count,
                       .name = arena_format(model->arena, "%s", name),
                       .min = min,
                       .max = max,
                       .typical = typical};
    VEC_PUSH(model->arena, &model->symbols, symbol);
    return symbol;
}

Graph *graph_create(Model *model) {
    Graph *graph = NEW(model->arena, Graph);
    graph->model = model;
    return graph;
}

void graph_fail(const Graph *graph, kiln_code code, const char *format, ...) {
    Text text = text_create(arena_scratch());
    if (graph->origin)
        text_format(&text, "node \"%s\" (%s): ", graph->origin->name, graph->origin->op_type);
    va_list arguments;
    va_start(arguments, format);
    text_vformat(&text, format, arguments);
    va_end(arguments);
    fail(code, "%s", text.data);
}

void graph_require(Graph *graph, Dim holds, const char *message, Dim shown_a, Dim shown_b) {
    if (dim_is(holds, 0)) {
        Text sizes = text_create(arena_scratch());
        dim_print(&sizes, shown_a);
        text_format(&sizes, " and ");
        dim_print(&sizes, shown_b);
        graph_fail(graph, KILN_BAD_MODEL, "%s, but they are %s", message, sizes.data);
    }
    if (dim_is_constant(holds))
        return;
    Arena *arena = graph->model->arena;
    if (!graph->required)
        graph->required = table_create(arena);
    uint64_t key = dim_hash(holds);
    if (table_get(graph->required, &key, sizeof key))
        return;
    table_put(graph->required, &key, sizeof key, graph);
    VEC_PUSH(arena, &graph->requirements, (Requirement){holds, graph->origin, message, {shown_a, shown_b}});
}

// ---- Inserting and sharing nodes ----

static void note_dynamic(void *is_static, Dim dim) { *(bool *)is_static &= dim_is_constant(dim); }

static bool depends_on_constants_alone(const Node *node) {
    Op op = node->op;
    if (op == OP_INPUT || op == OP_SORT || op == OP_RECURRENCE || op == OP_PLUGIN || op_is_host(op))
        return false;
    for (int i = 0; i < node->n_in; i++)
        if (!node->in[i]->is_constant)
            return false;
    bool is_static = true;
    node_visit_dims(node, note_dynamic, &is_static);
    return is_static;
}

Node *graph_insert(Graph *graph, Op op, DType dtype, const Shape *shape, Node *const *in, int n_in, Attrs attrs) {
    Arena *arena = graph->model->arena;
    Node *node = NEW(arena, Node);
    *node = (Node){.op = op, .dtype = dtype, .n_in = n_in, .attrs = attrs, .origin = graph->origin};
    if (shape)
        node->shape = *shape;
    node->id = graph->next_id++;
    node->in = NEW_ARRAY(arena, Node *, n_in);
    for (int i = 0; i < n_in; i++) {
        node->in[i] = in[i];
        // A rewrite may build on the very node that it is visiting.
        if (in[i] && in[i] == graph->cursor)
            graph->cursor = graph->cursor->next;
    }
    node->is_constant = depends_on_constants_alone(node);
    node->next = graph->cursor;
    node->prev = graph->cursor ? graph->cursor->prev : graph->last;
    *(node->prev ? &node->prev->next : &graph->first) = node;
    *(node->next ? &node->next->prev : &graph->last) = node;
    return node;
}

// Larger constants are told apart by their address, so that sharing never reads the weights.
enum { MAX_COMPARED_BYTES = 256 };

static size_t constant_bytes(const Node *node) {
    return (size_t)shape_elements(&node->shape).constant * (size_t)dtype_size(node->dtype);
}

static bool can_be_shared(const Node *node) {
    return node->op != OP_INPUT && node->op != OP_RESULT && !op_is_host(node->op);
}

static uint64_t hash_without_data(const Node *node);

static uint64_t sharing_key(const Node *node) {
    uint64_t hash = hash_without_data(node);
    if (node->op == OP_CONSTANT) {
        size_t size = constant_bytes(node);
        return size <= MAX_COMPARED_BYTES ? hash_bytes(hash, node->attrs.data, size)
                                          : hash_word(hash, (uintptr_t)node->attrs.data);
    }
    for (int i = 0; i < node->n_in; i++)
        hash = hash_word(hash, (uintptr_t)node->in[i]);
    return hash;
}

Node *graph_find_equal(const Graph *graph, const Node *node) {
    if (!graph->known)
        return NULL;
    uint64_t key = sharing_key(node);
    Node *found = table_get(graph->known, &key, sizeof key);
    if (found && found->replacement)
        found = found->replacement;
    return found && found->dtype == node->dtype && shape_same(&found->shape, &node->shape) ? found : NULL;
}

void graph_remember(Graph *graph, const Node *node, Node *value) {
    if (!graph->known) {
        graph->known_arena = arena_create(graph->model->arena);
        graph->known = table_create(graph->known_arena);
    }
    uint64_t key = sharing_key(node);
    table_put(graph->known, &key, sizeof key, value);
}

// ---- Rewriting and sweeping ----

static void redirect(Node **uses, int count) {
    for (int i = 0; i < count; i++)
        if (uses[i] && uses[i]->replacement)
            uses[i] = uses[i]->replacement;
}

static Node *rewrite_node(Graph *graph, Node *node, Node *(*rule)(Graph *, Node *, void *), void *argument) {
    if (node->op == OP_RESULT && node->in[0]->replacement)
        return node->in[0]->replacement->results[node->attrs.index];
    redirect(node->in, node->n_in);
    node->is_constant = node->is_constant && depends_on_constants_alone(node);
    if (can_be_shared(node)) {
        Node *equal = graph_find_equal(graph, node);
        if (equal)
            return equal;
        graph_remember(graph, node, node);
    }
    graph->cursor = node;
    graph->origin = node->origin;
    return rule(graph, node, argument);
}

bool graph_rewrite(Graph *graph, Node *(*rule)(Graph *graph, Node *node, void *argument), void *argument) {
    graph_sweep_if_grown(graph);
    bool changed = false;
    for (Node *node = graph->first, *next; node; node = next) {
        next = node->next;
        Node *result = rewrite_node(graph, node, rule, argument);
        if (!result || result == node)
            continue;
        node->replacement = result;
        result->n_uses += node->n_uses;
        if (!result->tensor_name)
            result->tensor_name = node->tensor_name;
        changed = true;
    }
    redirect(graph->outputs.items, graph->outputs.count);
    graph->cursor = NULL;
    graph->origin = NULL;
    graph_sweep(graph);
    return changed;
}

typedef struct {
    Node **by_id;
    bool *live;
    int count;
} Liveness;

static void keep_definer(void *argument, const Atom *atom) {
    Liveness *liveness = argument;
    const Node *definer = atom->kind == ATOM_SYMBOL ? atom->symbol->definer : NULL;
    if (definer && definer->id < liveness->count && liveness->by_id[definer->id] == definer)
        liveness->live[definer->id] = true;
}

static void keep_definers(void *liveness, Dim dim) {
    if (!dim_is_constant(dim))
        dim_visit(dim, keep_definer, liveness);
}

static void visit_requirement_dims(const Graph *graph, void (*visit)(void *, Dim), void *argument) {
    for (int i = 0; i < graph->requirements.count; i++) {
        const Requirement *requirement = &graph->requirements.items[i];
        visit(argument, requirement->holds);
        visit(argument, requirement->shown[0]);
        visit(argument, requirement->shown[1]);
    }
}

static void visit_dims_with_bodies(const Node *node, void (*visit)(void *, Dim), void *argument) {
    node_visit_dims(node, visit, argument);
    Graph *bodies[2];
    for (int i = node_bodies(node, bodies); i-- > 0;)
        graph_visit_dims(bodies[i], visit, argument);
}

void graph_visit_dims(const Graph *graph, void (*visit)(void *argument, Dim dim), void *argument) {
    visit_requirement_dims(graph, visit, argument);
    FOR_EACH_NODE (node, graph) {
        visit_dims_with_bodies(node, visit, argument);
    }
}

static const bool *find_live(Arena *arena, const Graph *graph) {
    Liveness liveness = {NEW_ARRAY(arena, Node *, graph->next_id), NEW_ARRAY(arena, bool, graph->next_id),
                         graph->next_id};
    bool *live = liveness.live;
    FOR_EACH_NODE (node, graph) {
        liveness.by_id[node->id] = node;
    }
    for (int i = 0; i < graph->outputs.count; i++)
        live[graph->outputs.items[i]->id] = true;
    for (int i = 0; i < graph->inputs.count; i++)
        live[graph->inputs.items[i]->id] = true;
    visit_requirement_dims(graph, keep_definers, &liveness);
    for (Node *node = graph->last; node; node = node->prev) {
        if (!live[node->id])
            continue;
        for (int i = 0; i < node->n_in; i++)
            if (node->in[i])
                live[node->in[i]->id] = true;
        for (int i = 0; i < node->n_results; i++) {
            live[node->results[i]->id] = true;
            node_visit_dims(node->results[i], keep_definers, &liveness);
        }
        visit_dims_with_bodies(node, keep_definers, &liveness);
    }
    return live;
}

static bool *find_named_views(Arena *arena, const Graph *graph, const bool *live) {
    bool *shows_live = NEW_ARRAY(arena, bool, graph->next_id), *kept = NEW_ARRAY(arena, bool, graph->next_id);
    if (!graph->model->keeps_names || graph != graph->model->main)
        return kept;
    FOR_EACH_NODE (node, graph) {
        bool is_shuffle = node->op == OP_RESHAPE || node->op == OP_TRANSPOSE;
        shows_live[node->id] = live[node->id] || (is_shuffle && shows_live[node->in[0]->id]);
    }
    for (const Node *node = graph->last; node; node = node->prev)
        if (!live[node->id] && shows_live[node->id] && (node->tensor_name || kept[node->id]))
            kept[node->id] = kept[node->in[0]->id] = true;
    return kept;
}

void graph_sweep(Graph *graph) {
    arena_destroy(graph->known_arena);
    graph->known_arena = NULL;
    graph->known = NULL;

    Arena *scratch = arena_scratch();
    const bool *live = find_live(scratch, graph), *named = find_named_views(scratch, graph, live);
    graph->next_id = 0;
    FOR_EACH_NODE (node, graph) {
        bool is_live = live[node->id];
        if (!is_live && !named[node->id]) {
            *(node->prev ? &node->prev->next : &graph->first) = node->next;
            *(node->next ? &node->next->prev : &graph->last) = node->prev;
            continue;
        }
        node->id = graph->next_id++;
        node->n_uses = 0;
        node->replacement = NULL;
        for (int i = 0; i < node->n_in && is_live; i++)
            if (node->in[i])
                node->in[i]->n_uses++;
    }
    for (int i = 0; i < graph->outputs.count; i++)
        graph->outputs.items[i]->n_uses++;
    graph->swept_size = graph->next_id;
    arena_destroy(scratch);
}

void graph_sweep_if_grown(Graph *graph) {
    if (graph->next_id != graph->swept_size)
        graph_sweep(graph);
}

// ---- What a node holds ----

int node_bodies(const Node *node, Graph *bodies[2]) {
    if (node->op == OP_LOOP) {
        bodies[0] = node->attrs.loop.body;
        return 1;
    }
    if (node->op != OP_IF)
        return 0;
    bodies[0] = node->attrs.branch.then;
    bodies[1] = node->attrs.branch.otherwise;
    return 2;
}

static const Window *node_window(const Node *node) {
    if (node->op == OP_CONV)
        return node->attrs.product.window;
    return node->op == OP_POOL ? node->attrs.pool.window : NULL;
}

// The run of Dims in the node's attributes.
static const Dim *attribute_dims(const Node *node, int64_t *count) {
    *count = node->shape.rank;
    switch (node->op) {
    case OP_DIMS: *count = shape_elements(&node->shape).constant; return node->attrs.values;
    case OP_SLICE: return node->attrs.slice.start;
    case OP_PAD: return node->attrs.before;
    case OP_SORT: *count = 1; return &node->attrs.sort.count;
    case OP_ATTENTION: *count = node->attrs.attention.causal; return &node->attrs.attention.causal_offset;
    case OP_CONV:
    case OP_POOL: *count = node_window(node)->rank; return node_window(node)->before;
    default: *count = 0; return NULL;
    }
}

void node_visit_dims(const Node *node, void (*visit)(void *argument, Dim dim), void *argument) {
    for (int axis = 0; axis < node->shape.rank; axis++)
        visit(argument, node->shape.dims[axis]);
    int64_t count;
    const Dim *dims = attribute_dims(node, &count);
    for (int64_t i = 0; i < count; i++)
        visit(argument, dims[i]);
}

void node_change_dims(Arena *arena, Node *node, Dim (*change)(void *argument, Dim dim), void *argument) {
    Attrs *attrs = &node->attrs;
    int64_t count;
    const Dim *before = attribute_dims(node, &count);
    Dim *after = NEW_ARRAY(arena, Dim, count);
    for (int64_t i = 0; i < count; i++)
        after[i] = change(argument, before[i]);
    for (int axis = 0; axis < node->shape.rank; axis++)
        node->shape.dims[axis] = change(argument, node->shape.dims[axis]);
    if (node_window(node)) {
        Window *window = arena_copy(arena, node_window(node), sizeof *window);
        memcpy(window->before, after, (size_t)count * sizeof *after);
        *(node->op == OP_CONV ? &attrs->product.window : &attrs->pool.window) = window;
    } else if (count) {
        switch (node->op) {
        case OP_DIMS: attrs->values = after; break;
        case OP_SLICE: attrs->slice.start = after; break;
        case OP_PAD: attrs->before = after; break;
        case OP_SORT: attrs->sort.count = *after; break;
        default: attrs->attention.causal_offset = *after; break;
        }
    }
}

static uint64_t hash_float(uint64_t hash, float value) { return hash_bytes(hash, &value, sizeof value); }

static uint64_t hash_window(uint64_t hash, const Window *window) {
    for (int i = 0; window && i < window->rank; i++) {
        hash = hash_word(hash_word(hash, (uint64_t)window->size[i]), (uint64_t)window->stride[i]);
        hash = hash_word(hash, (uint64_t)window->dilation[i]);
    }
    return hash;
}

static uint64_t hash_recurrence(uint64_t hash, const Node *node) {
    const Recurrence *recurrence = node->attrs.recurrence;
    hash = hash_float(hash_word(hash, recurrence->cell), recurrence->clip);
    hash = hash_word(hash_word(hash, recurrence->input_forget), recurrence->linear_before_reset);
    for (int direction = 0; direction < recurrence->directions; direction++) {
        hash = hash_word(hash, recurrence->reverse[direction]);
        for (int i = 0; i < COUNT(recurrence->functions[0]); i++) {
            GateFunction function = recurrence->functions[direction][i];
            hash = hash_float(hash_float(hash_word(hash, function.kind), function.alpha), function.beta);
        }
    }
    for (int i = 0; i < node->n_in; i++)
        hash = hash_word(hash, node->in[i] != NULL);
    return hash;
}

static uint64_t hash_attributes(uint64_t hash, const Node *node) {
    const Attrs *attrs = &node->attrs;
    size_t rank = (size_t)node->shape.rank;
    switch (node->op) {
    case OP_INPUT:
    case OP_RESULT: return hash_word(hash, (uint64_t)attrs->index);
    case OP_MAP: return hash_word(hash, attrs->map);
    case OP_TRANSPOSE: return hash_bytes(hash, attrs->permutation, rank * sizeof(int));
    case OP_SLICE: return hash_bytes(hash, attrs->slice.step, rank * sizeof(int64_t));
    case OP_CONCAT: return hash_word(hash, (uint64_t)attrs->axis);
    case OP_GATHER: return hash_word(hash, attrs->indexed.mode);
    case OP_SCATTER: return hash_word(hash_word(hash, attrs->indexed.mode), attrs->indexed.combine);
    case OP_REDUCE: return hash_word(hash_word(hash, attrs->reduce.combine), attrs->reduce.axes);
    case OP_CUMULATE: return hash_word(hash, attrs->combine);
    case OP_SORT: return hash_word(hash, attrs->sort.descending);
    case OP_MATMUL: return hash_word(hash, attrs->product.tf32);
    case OP_CONV:
        hash = hash_word(hash_word(hash, attrs->product.tf32), attrs->product.transposed);
        return hash_word(hash, (uint64_t)attrs->product.groups);
    case OP_POOL: return hash_word(hash, attrs->pool.combine);
    case OP_ATTENTION:
        hash = hash_word(hash_float(hash, attrs->attention.scale), attrs->attention.causal);
        return hash_word(hash_word(hash, attrs->attention.zero_empty_rows), attrs->attention.tf32);
    case OP_RECURRENCE: return hash_recurrence(hash, node);
    case OP_PLUGIN: return hash_word(hash, attrs->plugin->hash);
    default: return hash;
    }
}

static void add_dim_to_hash(void *hash, Dim dim) { *(uint64_t *)hash = hash_word(*(uint64_t *)hash, dim_hash(dim)); }

static uint64_t hash_without_data(const Node *node) {
    uint64_t hash = hash_word(hash_word(hash_word(0, node->op), node->dtype), (uint64_t)node->shape.rank);
    node_visit_dims(node, add_dim_to_hash, &hash);
    return hash_attributes(hash_window(hash, node_window(node)), node);
}

uint64_t node_hash(const Node *node) {
    uint64_t hash = hash_without_data(node);
    return node->op == OP_CONSTANT ? hash_bytes(hash, node->attrs.data, constant_bytes(node)) : hash;
}
