#include "onnx/scope.h"

#include "onnx/custom.h"
#include "onnx/operators.h"

// A deferred constant that is deeper than this is passed into a body instead of being repeated there.
enum { MAX_COPIED_DEPTH = 9, MAX_COPIED_INPUTS = 3 };

// An initializer is decoded when it is first read.
typedef struct {
    OnnxValue value;
    OnnxTensor *initializer;
} NamedValue;

void import_start_graph(Import *im) {
    im->sizes = table_create(im->arena);
    im->block_weights = table_create(im->arena);
    im->origin = NULL;
    im->lowered = im->streams = im->forks = im->squeeze_forks = 0;
}

Scope *scope_create(Import *im, Graph *g, int64_t opset) {
    Scope scope = {.im = im, .g = g, .names = table_create(im->arena), .opset = (int)opset};
    return arena_copy(im->arena, &scope, sizeof scope);
}

static void set_depth(Scope *scope, const Scope *user) {
    scope->depth = user->depth + 1;
    if (scope->depth > ONNX_MAX_NESTING)
        graph_fail(user->g, KILN_UNSUPPORTED, "graphs and function calls nest more than %d deep, which is Kiln's limit",
                   ONNX_MAX_NESTING);
}

Scope *scope_nest(Scope *outer, Closure *closure, Graph *body) {
    Scope *scope = scope_create(outer->im, closure ? body : outer->g, outer->opset);
    scope->outer = outer;
    scope->closure = closure;
    scope->caller = outer->caller;
    scope->function = outer->function;
    scope->g->origin = outer->g->origin;
    set_depth(scope, outer);
    return scope;
}

const Scope *scope_parent(const Scope *scope) {
    return scope->outer || !scope->caller ? scope->outer : scope->caller->scope;
}

static void bind_name(Scope *scope, const char *name, NamedValue binding) {
    table_put_string(scope->names, name, arena_copy(scope->im->arena, &binding, sizeof binding));
}

void scope_define(Scope *scope, const char *name, OnnxValue value) {
    // A function's names repeat with every call, so they identify nothing.
    if (value.tensor && !value.tensor->tensor_name && !scope->function) {
        const char *mark = value.tensor->is_constant ? strstr(name, ONNX_PART_MARK) : NULL;
        value.tensor->tensor_name =
            mark ? arena_format(scope->im->model->arena, "%.*s", (int)(mark - name), name) : name;
    }
    bind_name(scope, name, (NamedValue){value});
}

Node *import_constant(Import *im, Graph *g, OnnxTensor *tensor, bool is_initializer) {
    onnx_decode_tensor(&im->tensors, tensor);
    Shape shape = {0};
    for (int i = 0; i < tensor->dims.count; i++)
        shape_append(&shape, dim_of(tensor->dims.items[i]));
    // A scalar, or a node's single number, is nearly always part of a formula. Kernels are better for knowing it.
    if (dtype_is_float(tensor->dtype) && (is_initializer ? shape.rank : !dim_is(shape_elements(&shape), 1)))
        model_mark_refittable(g->model, tensor->data);
    if (!tensor->is_packed)
        return build_constant(g, tensor->dtype, &shape, tensor->data);
    // Unpacking is deferred, so that the weights are not in memory twice.
    const Shape bytes = SHAPE(dim_div(shape_elements(&shape), dim_of(2)));
    Node *codes = build_constant(g, KILN_UINT8, &bytes, tensor->data);
    codes = build_unpacked_codes(g, codes, dtype_bits(tensor->dtype), false);
    return build_cast(g, build_reshape(g, codes, &shape), tensor->dtype);
}

static bool find_tie(void *argument, const Atom *atom, Dim *with) {
    const BranchTies *ties = argument;
    for (const SizeTie *tie = ties->items; tie < ties->items + ties->count; tie++)
        if (dim_as_symbol(tie->size->dim) == atom->symbol) {
            *with = tie->equal->dim;
            return true;
        }
    return false;
}

static Dim tied_size(void *ties, Dim size) { return dim_substitute(size, find_tie, ties); }

// A copy of the node, with the sizes that a body knows it by. `ties` may be NULL.
static Node with_ties(Arena *arena, const Node *node, const BranchTies *ties) {
    Node copy = *node;
    if (ties && ties->count)
        node_change_dims(arena, &copy, tied_size, (void *)ties);
    return copy;
}

// Weights and shape arithmetic are built again in a body, where they can then be folded and packed.
static Node *copy_known(Graph *body, const Node *node, int depth) {
    if (node->op == OP_CONSTANT)
        return build_constant(body, node->dtype, &node->shape, node->attrs.data);
    if (node->op == OP_DIMS)
        return build_dims(body, node->dtype, &node->shape, node->attrs.values);
    if (!node->is_constant || !(node->op == OP_MAP || op_has(node->op, IS_VIEW)) || depth == MAX_COPIED_DEPTH ||
        node->n_in > MAX_COPIED_INPUTS)
        return NULL;
    Node *in[MAX_COPIED_INPUTS];
    for (int i = 0; i < node->n_in; i++) {
        in[i] = copy_known(body, node->in[i], depth + 1);
        if (!in[i])
            return NULL;
    }
    return build_like(body, node, in);
}

Node *scope_capture(Scope *scope, Node *outer) {
    Closure *closure = scope->closure;
    if (!closure || !outer)
        return outer;
    Arena *arena = scope->im->arena;
    const Node inside = with_ties(arena, outer, closure->ties[scope->g != closure->bodies[0]]);
    Node *copy = copy_known(scope->g, &inside, 0);
    if (copy)
        return copy;
    if (!closure->places)
        closure->places = table_create(arena);
    Node **places = table_get(closure->places, &outer, sizeof(Node *));
    if (!places) {
        places = NEW_ARRAY(arena, Node *, closure->n_bodies);
        for (int i = 0; i < closure->n_bodies; i++) {
            const Shape shape = with_ties(arena, outer, closure->ties[i]).shape;
            places[i] = build_input(closure->bodies[i], outer->dtype, &shape);
        }
        VEC_PUSH(arena, &closure->captures, outer);
        table_put(closure->places, &outer, sizeof(Node *), places);
    }
    return places[scope->g != closure->bodies[0]];
}

OnnxValue scope_capture_value(Scope *scope, OnnxValue outer) {
    OnnxValue value = tensor_value(scope_capture(scope, outer.tensor));
    if (outer.sequence) {
        Sequence sequence = *outer.sequence;
        sequence.data = scope_capture(scope, sequence.data);
        sequence.shapes = scope_capture(scope, sequence.shapes);
        sequence.items = (NodeList){0};
        for (int i = 0; i < outer.sequence->items.count; i++)
            VEC_PUSH(scope->im->arena, &sequence.items, scope_capture(scope, outer.sequence->items.items[i]));
        value = sequence_value(scope->g, sequence);
    }
    value.present = scope_capture(scope, outer.present);
    return value;
}

// `reader` is for the message.
static OnnxValue look_up(Scope *scope, const char *name, const Graph *reader) {
    NamedValue *binding = table_get_string(scope->names, name);
    if (binding && !binding->initializer)
        return binding->value;
    if (!binding && !scope->outer)
        graph_fail(reader, KILN_BAD_MODEL, "tensor \"%s\" is not an input, an initializer or the output of a node",
                   name);
    OnnxValue value = binding ? tensor_value(import_constant(scope->im, scope->g, binding->initializer, true))
                              : scope_capture_value(scope, look_up(scope->outer, name, reader));
    scope_define(scope, name, value);
    return value;
}

static void call_function(OnnxCall *c, const OnnxFunction *function) {
    const OnnxGraph *body = &function->body;
    if (c->n_in > body->inputs.count || c->n_out > body->outputs.count)
        call_fail(c, "the function has only %d inputs and %d outputs", body->inputs.count, body->outputs.count);
    Scope *scope = scope_create(c->im, c->g, function->opset ? function->opset : c->opset);
    scope->caller = c;
    scope->function = function;
    set_depth(scope, c->scope);
    for (int i = 0; i < body->inputs.count; i++)
        scope_define(scope, body->inputs.items[i].name, i < c->n_in ? c->in[i] : (OnnxValue){0});
    const OnnxValue *outputs = scope_lower(scope, body);
    for (int i = 0; i < c->n_out; i++)
        c->out[i] = outputs[i];
}

static void call_operator(OnnxCall *c) {
    const OnnxRule *rule = c->rule;
    if (c->n_in < rule->inputs.min || c->n_in > rule->inputs.max)
        call_fail(c, "it has %d inputs, but in opset %d it takes at %s %d", c->n_in, c->opset,
                  c->n_in < rule->inputs.min ? "least" : "most",
                  c->n_in < rule->inputs.min ? rule->inputs.min : rule->inputs.max);
    Node *first = rule->lower(c);
    if (first)
        call_give(c, 0, first);
}

static const Origin *origin_of(const Scope *scope, const OnnxNode *node) {
    Arena *arena = scope->im->model->arena;
    Origin origin = {node->name, node->op_type};
    if (scope->caller)
        origin.name = arena_format(arena, "%.256s/%.256s", scope->caller->origin->name, node->name);
    return arena_copy(arena, &origin, sizeof origin);
}

// A slice of a dynamic axis uses its size twice, so a chain of them would soon be too long to write out. A size that
// has grown far beyond those of ordinary models becomes a symbol, which each run sets.
static Node *with_short_sizes(Graph *g, Node *x) {
    enum { MAX_SIZE_WEIGHT = 512 }; // Mask R-CNN reaches 156
    Shape shape = x->shape;
    for (Dim *size = shape.dims; size < shape.dims + shape.rank; size++)
        if (size->poly && size->poly->weight > MAX_SIZE_WEIGHT)
            *size = *measure_values(g, emit_index(g, *size), 0, dim_upper_bound(*size), max_i64(dim_typical(*size), 0));
    return shape_same(&shape, &x->shape) ? x : build_slice(g, x, (Dim[MAX_RANK]){0}, NULL, &shape);
}

static void define_outputs(Scope *scope, const OnnxNode *node, const OnnxValue *outputs) {
    for (int i = 0; i < node->outputs.count; i++) {
        OnnxValue value = outputs[i];
        Node *tensor = value.tensor;
        if (!*node->outputs.items[i])
            continue;
        if (!value_exists(value))
            graph_fail(scope->g, KILN_BAD_MODEL, "the operator has no output number %d", i);
        if (tensor && rank_of(tensor) > KILN_MAX_RANK)
            graph_fail(scope->g, KILN_UNSUPPORTED, "the result has rank %d; Kiln's limit is %d", rank_of(tensor),
                       KILN_MAX_RANK);
        if (tensor)
            value.tensor = with_short_sizes(scope->g, tensor);
        scope_define(scope, node->outputs.items[i], value);
    }
}

static void lower_node(Scope *scope, const OnnxNode *node, Remainder *remainder) {
    Import *im = scope->im;
    OnnxCall c = {.im = im, .scope = scope, .g = scope->g, .node = node, .remainder = remainder};
    c.opset = node->opset ? node->opset : scope->opset;
    c.origin = c.g->origin = origin_of(scope, node);
    if (++im->lowered > ONNX_MAX_NODES)
        graph_fail(c.g, KILN_UNSUPPORTED, "the model expands to more than %d nodes, which is Kiln's limit",
                   ONNX_MAX_NODES);
    c.n_in = node->inputs.count;
    c.n_out = node->outputs.count;
    c.in = NEW_ARRAY(im->arena, OnnxValue, c.n_in);
    c.out = NEW_ARRAY(im->arena, OnnxValue, c.n_out);
    for (int i = 0; i < c.n_in; i++)
        if (*node->inputs.items[i])
            c.in[i] = look_up(scope, node->inputs.items[i], c.g);
    while (c.n_in > 0 && !value_exists(c.in[c.n_in - 1]))
        c.n_in--;
    const Origin *outer_origin = im->origin;
    im->origin = c.origin;

    OnnxMeaning meaning = onnx_find_meaning(im, node, c.opset);
    c.rule = meaning.rule;
    if (meaning.custom)
        onnx_lower_custom(&c, meaning.custom);
    else if (meaning.function)
        call_function(&c, meaning.function);
    else if (c.rule)
        call_operator(&c);
    else
        graph_fail(c.g, KILN_UNSUPPORTED, "the operator is not supported in opset %d", c.opset);

    c.g->origin = c.origin;
    if (!remainder->outputs)
        define_outputs(scope, node, c.out);
    im->origin = outer_origin;
}

static OnnxValue *lower_remainder(Scope *scope, Remainder remainder) {
    const OnnxGraph *graph = remainder.graph;
    const Origin *origin = scope->g->origin;
    while (remainder.next < graph->nodes.count && !remainder.outputs)
        lower_node(scope, graph->nodes.items[remainder.next++], &remainder);
    scope->g->origin = origin;
    if (remainder.outputs)
        return remainder.outputs;
    OnnxValue *outputs = NEW_ARRAY(scope->im->arena, OnnxValue, graph->outputs.count);
    for (int i = 0; i < graph->outputs.count; i++) {
        const char *name = graph->outputs.items[i].name;
        outputs[i] = look_up(scope, name, scope->g);
        if (!value_exists(outputs[i]))
            graph_fail(scope->g, KILN_BAD_MODEL, "output \"%s\" is an input that was left out", name);
    }
    return outputs;
}

OnnxValue *scope_lower_branch(Scope *scope, const OnnxGraph *graph, Remainder *outer) {
    for (int i = 0; i < graph->initializers.count; i++) {
        OnnxTensor *initializer = graph->initializers.items[i];
        if (!table_get_string(scope->names, initializer->name))
            bind_name(scope, initializer->name, (NamedValue){.initializer = initializer});
    }
    return lower_remainder(scope, (Remainder){graph, 0, outer});
}

OnnxValue *scope_lower(Scope *scope, const OnnxGraph *graph) { return scope_lower_branch(scope, graph, NULL); }

OnnxValue *scope_resume(Scope *scope, const Remainder *remainder, OnnxValue *outputs) {
    Remainder copies[ONNX_MAX_NESTING + 1];
    int count = 0;
    for (; remainder; remainder = remainder->outer, count++)
        copies[count] = (Remainder){remainder->graph, remainder->next, remainder->outer ? &copies[count + 1] : NULL};
    for (int i = 0; i < count && !copies[i].outputs; i++) {
        define_outputs(scope, copies[i].graph->nodes.items[copies[i].next - 1], outputs);
        outputs = lower_remainder(scope, copies[i]);
    }
    return outputs;
}
