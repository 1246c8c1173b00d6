#include "ir/graph.h"

Model *model_create(Arena *arena, const Log *log, Evaluator evaluate, int threads) {
    Model *model = NEW(arena, Model);
    *model =
        (Model){.arena = arena, .log = log, .dims = dim_pool_create(arena), .evaluate = evaluate, .threads = threads};
    model->main = graph_create(model);
    return model;
}

const State *model_state_at(const Model *model, int tensor) {
    for (const State *state = model->states.items; state < model->states.items + model->states.count; state++)
        if (state->input == tensor || state->output == tensor - model->main->inputs.count)
            return state;
    return NULL;
}

const Node *model_boundary(const Model *model, int tensor) {
    const Graph *g = model->main;
    const State *state = model_state_at(model, tensor);
    if (state)
        return tensor == state->input ? state->before : state->after;
    return tensor < g->inputs.count ? g->inputs.items[tensor] : g->outputs.items[tensor - g->inputs.count];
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

void model_mark_refittable(Model *model, const void *data) {
    if (model->refittable_data)
        table_put(model->refittable_data, (const void *)&data, sizeof data, model);
}

bool model_is_refittable(const Model *model, const void *data) {
    return model->refittable_data && table_get(model->refittable_data, (const void *)&data, sizeof data);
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
    DimKey key = dim_key(holds);
    if (table_get(graph->required, &key, sizeof key))
        return;
    table_put(graph->required, &key, sizeof key, graph);
    VEC_PUSH(arena, &graph->requirements, (Requirement){holds, graph->origin, message, {shown_a, shown_b}});
}

// ---- Inserting and sharing nodes ----

static void note_dynamic(void *is_static, Dim dim) { *(bool *)is_static &= dim_is_constant(dim); }

static double elements_of(const Node *node) {
    double count = 1;
    for (int axis = 0; axis < node->shape.rank; axis++)
        count *= (double)node->shape.dims[axis].constant;
    return count;
}

// In steps of about a nanosecond.
static double folding_work(const Node *node) {
    const double products_per_step = 32;
    if (node->op == OP_CONSTANT || node->op == OP_IOTA || (op_has(node->op, IS_VIEW) && node->op != OP_GATHER))
        return 0;
    double work = elements_of(node);
    for (int i = 0; i < node->n_in; i++)
        work = fmax(work, elements_of(node->in[i]));
    const Shape *right = node->n_in > 1 ? &node->in[1]->shape : NULL;
    switch (node->op) {
    case OP_MATMUL:
        return fmax(work, elements_of(node) * (double)right->dims[right->rank - 1].constant / products_per_step);
    case OP_CONV:
        return fmax(work,
                    work * elements_of(node->in[1]) / fmax(1, (double)right->dims[0].constant) / products_per_step);
    case OP_ATTENTION: return work * (double)right->dims[2].constant;
    case OP_NMS: return work * (double)node->shape.dims[1].constant;
    case OP_POOL:
        for (int axis = 0; axis < node->attrs.pool.window->rank; axis++)
            work *= (double)node->attrs.pool.window->size[axis];
        return work;
    default: return work;
    }
}

// A few bytes of a model can ask for any amount of work. What is out of proportion to its data is left to the run,
// which can be given a time limit.
static bool is_worth_folding(Node *node) {
    const double free_work = 0x1p29, work_per_element = 256;
    node->stored_elements = node->op == OP_CONSTANT ? (int64_t)elements_of(node) : 0;
    for (int i = 0; i < node->n_in; i++)
        node->stored_elements = max_i64(node->stored_elements, node->in[i]->stored_elements);
    return folding_work(node) <= free_work + work_per_element * (double)node->stored_elements;
}

static bool can_fold(Node *node) {
    Op op = node->op;
    if (op == OP_INPUT || op == OP_SORT || op == OP_RECURRENCE || op == OP_PLUGIN || op == OP_DEQUANTIZE ||
        op_has(op, IS_HOST))
        return false;
    for (int i = 0; i < node->n_in; i++)
        if (!node->in[i]->is_constant)
            return false;
    bool is_static = true;
    node_visit_dims(node, note_dynamic, &is_static);
    return is_static && is_worth_folding(node);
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
    node->is_constant = can_fold(node);
    node->is_refittable = op == OP_CONSTANT && model_is_refittable(graph->model, attrs.data);
    for (int i = 0; i < n_in && node->is_constant; i++)
        node->is_refittable |= in[i]->is_refittable;
    if (dtype == KILN_FLOAT16 && !op_has(op, IS_VIEW) && !node->is_constant)
        node->overflow_check = graph->overflow_check;
    node->next = graph->cursor;
    node->prev = graph->cursor ? graph->cursor->prev : graph->last;
    *(node->prev ? &node->prev->next : &graph->first) = node;
    *(node->next ? &node->next->prev : &graph->last) = node;
    return node;
}

static bool can_be_shared(const Node *node) {
    return node->op != OP_INPUT && node->op != OP_RESULT && !op_has(node->op, IS_HOST);
}

Node *graph_find_equal(const Graph *graph, const Node *node) {
    if (!graph->known)
        return NULL;
    Key key = {0};
    key_put_computation(&key, node);
    Node *found = table_get(graph->known, key_data(&key), key_size(&key));
    key_end(&key);
    if (found && found->replacement)
        found = found->replacement;
    return found && found->dtype == node->dtype && shape_same(&found->shape, &node->shape) ? found : NULL;
}

void graph_remember(Graph *graph, const Node *node, Node *value) {
    if (!graph->known) {
        graph->known_arena = arena_create(graph->model->arena);
        graph->known = table_create(graph->known_arena);
    }
    Key key = {0};
    key_put_computation(&key, node);
    table_put(graph->known, key_data(&key), key_size(&key), value);
    key_end(&key);
}

// ---- Rewriting, and dead code elimination ----

static void redirect(Node **uses, int count) {
    for (int i = 0; i < count; i++)
        if (uses[i] && uses[i]->replacement)
            uses[i] = uses[i]->replacement;
}

static Node *rewrite_node(Graph *graph, Node *node, Node *(*rule)(Graph *, Node *, void *), void *argument) {
    if (node->op == OP_RESULT && node->in[0]->replacement)
        return node->in[0]->replacement->results[node->attrs.index];
    redirect(node->in, node->n_in);
    node->is_constant = node->is_constant && can_fold(node);
    if (can_be_shared(node)) {
        Node *equal = graph_find_equal(graph, node);
        if (equal)
            return equal;
        graph_remember(graph, node, node);
    }
    graph->cursor = node;
    graph->origin = node->origin;
    graph->overflow_check = node->overflow_check == OVERFLOW_GATED ? OVERFLOW_CHECKED : node->overflow_check;
    return rule(graph, node, argument);
}

void graph_rewrite(Graph *graph, Node *(*rule)(Graph *graph, Node *node, void *argument), void *argument) {
    graph_dce_if_grown(graph);
    for (Node *node = graph->first, *next; node; node = next) {
        next = node->next;
        Node *result = rewrite_node(graph, node, rule, argument);
        if (!result || result == node)
            continue;
        node->replacement = result;
        result->n_uses += node->n_uses;
        if (!result->tensor_name)
            result->tensor_name = node->tensor_name;
    }
    redirect(graph->outputs.items, graph->outputs.count);
    graph->cursor = NULL;
    graph->origin = NULL;
    graph->overflow_check = OVERFLOW_UNCHECKED;
    graph_dce(graph);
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
    for (int i = node_bodies(node, bodies); i-- > 0;) {
        visit_requirement_dims(bodies[i], visit, argument);
        FOR_EACH_NODE (inner, bodies[i]) {
            visit_dims_with_bodies(inner, visit, argument);
        }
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

void graph_dce(Graph *graph) {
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
    graph->size_after_dce = graph->next_id;
    arena_destroy(scratch);
}

void graph_dce_if_grown(Graph *graph) {
    if (graph->next_id != graph->size_after_dce)
        graph_dce(graph);
}
