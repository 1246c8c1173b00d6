#include "fuse/constant.h"

#include "fuse/extract.h"

// Formulas recurse through a group's nodes, so a deferred constant that is deeper is evaluated in several steps.
enum { MAX_DEFERRED_DEPTH = 400 };

static Node *constant_boundary(Extraction *extraction, const Node *user, int operand) {
    const Node *node = user->in[operand];
    return node->op == OP_CONSTANT && !node_is_literal(node) ? extract_input(extraction, node, (Location){0}) : NULL;
}

static bool is_simple_deferred(Table *seen, const Node *node, int depth) {
    if (table_get(seen, &node, sizeof(Node *)))
        return true;
    if (depth > MAX_DEFERRED_DEPTH || !op_has(node->op, IS_INLINABLE))
        return false;
    for (int i = 0; i < node->n_in; i++)
        if (!is_simple_deferred(seen, node->in[i], depth + 1))
            return false;
    table_put(seen, &node, sizeof(Node *), seen);
    return true;
}

Group *group_of_constant(Arena *arena, const Node *node) {
    if (!is_simple_deferred(table_create(arena), node, 0))
        return NULL;
    Extraction extraction = {arena, constant_boundary};
    Node *copy =
        node->op == OP_CONSTANT ? extract_input(&extraction, node, (Location){0}) : extract_node(&extraction, node);
    extract_output(&extraction, copy, node, (Location){0});
    Group *group = NEW(arena, Group);
    *group = (Group){.kind = GROUP_MAP, .domain = node->shape};
    extract_finish(&extraction, group);
    return group;
}
