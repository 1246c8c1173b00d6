#include "passes/pass.h"

bool uniform_float(const Node *node, double *value) {
    Scalar held;
    if (!dtype_is_float(node->dtype) || !constant_uniform(node, &held))
        return false;
    *value = held.f;
    return true;
}

Node *scaled_operand(const Node *node, double *factor) {
    if (node_is_map(node, MAP_DIV) && uniform_float(node->in[1], factor)) {
        *factor = 1 / *factor;
        return node->in[0];
    }
    for (int i = 0; i < 2 && node_is_map(node, MAP_MUL); i++)
        if (uniform_float(node->in[i], factor))
            return node->in[1 - i];
    return NULL;
}

bool is_channel_constant(Node *node) {
    const Node *source = unbroadcast(node);
    return source->is_constant && source->shape.rank > 0 &&
           dim_is(shape_product(&source->shape, 0, last_axis(source)), 1);
}

Node *build_channel_values(Graph *g, Node *node) {
    assert(is_channel_constant(node));
    Node *source = unbroadcast(node);
    return build_broadcast(g, build_reshape(g, source, &SHAPE(last_size(source))), &SHAPE(last_size(node)));
}

void move_constants_first(Graph *g) {
    Node *first_variable = g->first;
    while (first_variable && first_variable->is_constant)
        first_variable = first_variable->next;
    for (Node *node = first_variable, *next; node; node = next) {
        next = node->next;
        if (!node->is_constant)
            continue;
        node->prev->next = node->next;
        *(node->next ? &node->next->prev : &g->last) = node->prev;
        node->prev = first_variable->prev;
        node->next = first_variable;
        *(node->prev ? &node->prev->next : &g->first) = node;
        first_variable->prev = node;
    }
}

bool *find_outputs(Arena *arena, const Graph *g) {
    bool *is_output = NEW_ARRAY(arena, bool, g->next_id);
    for (int i = 0; i < g->outputs.count; i++)
        is_output[g->outputs.items[i]->id] = true;
    return is_output;
}
