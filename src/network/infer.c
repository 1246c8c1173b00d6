// Types and shapes come from the importer itself. Each node is lowered once, when something first needs it.
#include "network/network.h"

#include "onnx/emit.h"

void network_forget_types(kiln_network *network) {
    arena_destroy(network->inference);
    network->inference = NULL;
    network->scope = NULL;
    network->generation++;
}

static Scope *open_scope(kiln_network *network) {
    if (network->scope)
        return network->scope;
    network_forget_types(network);
    Arena *arena = network->inference = arena_create(network->arena);
    Import *im = arena_copy(arena, &network->operators, sizeof(Import));
    const OpenSizes open_sizes = open_sizes_create(arena);
    im->arena = arena;
    im->model = model_create(arena, NULL, network->evaluate, 1);
    im->open_sizes = arena_copy(arena, &open_sizes, sizeof open_sizes);
    import_start_graph(im);
    network->sizes = table_create(arena);
    return network->scope = scope_create(im, im->model->main, network->onnx.opset);
}

static void define(kiln_value *value, OnnxValue lowered) {
    kiln_network *network = value->graph->network;
    scope_define(network->scope, value->key, lowered);
    value->lowered = lowered;
    value->info = NULL;
    value->generation = network->generation;
}

static Dim dynamic_size(kiln_value *input, int axis) {
    kiln_network *network = input->graph->network;
    const Import *im = network->scope->im;
    const char *name = input->type.dims.items[axis].name;
    const bool is_named = name && !is_placeholder_name(name);
    const Dim *known = is_named ? table_get_string(network->sizes, name) : NULL;
    if (known)
        return *known;
    const OpenSize *size = open_sizes_add(im->open_sizes, input->name, axis, input->type.dims.count, name, NULL);
    Dim dim = dim_symbol(im->model->dims, model_add_symbol(im->model, size->name, 0, size->max, size->typical));
    if (is_named)
        table_put_string(network->sizes, name, arena_copy(im->arena, &dim, sizeof dim));
    return dim;
}

// The inputs of a body are taken to be as it declares them.
static Node *lower_input(kiln_value *input) {
    const Scope *scope = input->graph->network->scope;
    const OnnxType *type = &input->type;
    if (type->sequence || type->optional)
        fail(KILN_UNSUPPORTED, "input \"%s\" is a sequence or optional, so only a build can infer what follows it",
             input->name);
    if (!type->element || !type->has_shape)
        fail(KILN_INVALID_ARGUMENT, "the type or the rank of input \"%s\" is not stated", input->name);
    Shape shape = {0};
    for (int axis = 0; axis < type->dims.count; axis++) {
        const int64_t fixed = type->dims.items[axis].value;
        shape_append(&shape, fixed >= 0 ? dim_of(fixed) : dynamic_size(input, axis));
    }
    const char *what = arena_format(scope->im->arena, "input \"%s\"", input->name);
    return build_input(scope->g, onnx_dtype(type->element, what), &shape);
}

static void lower_source(kiln_value *value) {
    const Scope *scope = value->graph->network->scope;
    scope->g->origin = NULL;
    define(value, tensor_value(value->constant ? import_constant(scope->im, scope->g, value->constant, true)
                                               : lower_input(value)));
}

// A node as a graph of its own, whose free names are all that the node and its bodies read.
typedef struct {
    kiln_node *node;
    OnnxGraph graph;
    int next_read;
} Pending;

static Pending enter(Arena *arena, kiln_node *node) {
    Pending pending = {node};
    node->visit = node->graph->network->visits;
    VEC_PUSH(arena, &pending.graph.nodes, node_export(arena, node));
    for (int i = 0; i < node->outputs.count; i++)
        if (node->outputs.items[i])
            VEC_PUSH(arena, &pending.graph.outputs, (OnnxDeclaration){node->outputs.items[i]->key});
    onnx_order_graph(arena, &pending.graph);
    return pending;
}

static void lower(const Pending *pending) {
    kiln_network *network = pending->node->graph->network;
    Import *im = network->scope->im;
    im->lowered = im->forks = im->squeeze_forks = 0;
    const OnnxValue *outputs = scope_lower(network->scope, &pending->graph);
    for (int i = 0; i < pending->graph.outputs.count; i++)
        define(table_get_string(network->values, pending->graph.outputs.items[i].name), outputs[i]);
    pending->node->generation = network->generation;
    pending->node->fault = NULL;
}

static bool is_settled(const kiln_node *node) { return node->generation == node->graph->network->generation; }

static _Noreturn void fail_again(kiln_status fault) { fail(kiln_status_code(fault), "%s", kiln_status_message(fault)); }

typedef VEC(Pending) Stack;

// Lowers the node on top of the stack, or takes one step towards that.
static void step(Arena *arena, Stack *stack) {
    Pending *top = &stack->items[stack->count - 1];
    kiln_network *network = top->node->graph->network;
    if (top->next_read == top->graph.free_names.count) {
        lower(top);
        stack->count--;
        return;
    }
    kiln_value *read = table_get_string(network->values, top->graph.free_names.items[top->next_read++]);
    if (read->generation == network->generation)
        return;
    if (!read->producer)
        lower_source(read);
    else if (is_settled(read->producer))
        fail_again(read->producer->fault);
    else if (read->producer->visit == network->visits)
        fail(KILN_BAD_MODEL, "the graph has a cycle through tensor \"%s\"", read->name);
    else
        VEC_PUSH(arena, stack, enter(arena, read->producer));
}

static void lower_all(Arena *arena, Stack *stack) {
    while (stack->count)
        step(arena, stack);
}

// A failure is remembered, so that asking about each node after it stays linear.
static void settle(kiln_node *node) {
    kiln_network *network = node->graph->network;
    Arena *scratch = arena_scratch();
    Stack *stack = NEW(scratch, Stack);
    network->visits++;
    VEC_PUSH(scratch, stack, enter(scratch, node));
    kiln_status status;
    CATCH(status, lower_all(scratch, stack));
    if (kiln_status_code(status) == KILN_OUT_OF_MEMORY) {
        network_forget_types(network);
        fail_with(status);
    }
    if (status)
        arena_defer(network->inference, (void (*)(void *))kiln_status_free, status);
    for (int i = 0; i < stack->count; i++) {
        stack->items[i].node->generation = network->generation;
        stack->items[i].node->fault = status;
    }
    arena_destroy(scratch);
}

void node_infer(kiln_node *node) {
    open_scope(node->graph->network);
    if (!is_settled(node))
        settle(node);
    if (node->fault)
        fail_again(node->fault);
}

static const kiln_tensor_info *describe(Arena *arena, const char *name, const Node *tensor) {
    const int rank = rank_of(tensor);
    int64_t *shape = NEW_ARRAY(arena, int64_t, rank);
    const char **sizes = NEW_ARRAY(arena, const char *, rank);
    for (int axis = 0; axis < rank; axis++) {
        const Dim size = size_of(tensor, axis);
        Text text = text_create(arena);
        dim_print(&text, size);
        shape[axis] = dim_is_constant(size) ? size.constant : -1;
        sizes[axis] = text.data;
    }
    return arena_copy(arena, &(kiln_tensor_info){name, tensor->dtype, rank, shape, sizes}, sizeof(kiln_tensor_info));
}

const kiln_tensor_info *value_infer(kiln_value *value) {
    kiln_network *network = value->graph->network;
    open_scope(network);
    if (value->producer)
        node_infer(value->producer);
    else if (value->generation != network->generation)
        lower_source(value);
    if (!value->lowered.tensor || value->lowered.present)
        fail(KILN_UNSUPPORTED, "\"%s\" is a sequence or optional, not a tensor", value->name);
    if (!value->info || value->info->name != value->name)
        value->info = describe(network->arena, value->name, value->lowered.tensor);
    return value->info;
}
