// Questions that tactics and the runtime ask about a group.
#include "fuse/group.h"

#include "fuse/views.h"

static StridedView port_view(const Group *group, int port) {
    StridedView view = {.port = port};
    memcpy(view.strides, group->ports[port].strides, sizeof view.strides);
    return view;
}

bool group_operand(const Group *group, const Node *node, StridedView *view) {
    const Node *base = node;
    while (op_has(base->op, IS_STRIDED))
        base = base->in[0];
    if (base->op != OP_INPUT)
        return false;
    *view = port_view(group, base->attrs.index);
    return view_layout(node, base, view);
}

Node *group_copy_of(const Group *group, const Node *source) {
    for (int i = 0; i < group->n_nodes; i++)
        if (group->sources[i] == source)
            return group->nodes[i];
    return NULL;
}

Dim port_span(const Port *port) {
    const Shape *shape = &port->node->shape;
    if (port_is_dense(port))
        return shape_elements(shape);
    Dim span = dim_of(1), occupied = dim_of(1);
    for (int axis = 0; axis < shape->rank; axis++) {
        span = dim_add(span, dim_mul(dim_plus(shape->dims[axis], -1), port->strides[axis]));
        occupied = dim_mul(occupied, dim_less(dim_of(0), shape->dims[axis]));
    }
    return dim_mul(span, occupied);
}

bool port_is_dense(const Port *port) { return layout_is_dense(&port->node->shape, port->strides); }

bool group_needs_wide_index(const Group *group) {
    // Kernels round counts up to whole tiles and blocks, which must not overflow either.
    const int64_t limit = INT32_MAX - (1 << 24);
    for (int i = 0; i < group->n_nodes; i++)
        if (dim_upper_bound(shape_elements(&group->nodes[i]->shape)) > limit)
            return true;
    for (const Port *port = group->ports; port < group->ports + group->n_ports; port++)
        for (int axis = 0; axis < port->node->shape.rank; axis++)
            if (dim_upper_bound(dim_mul(port->node->shape.dims[axis], port->strides[axis])) > limit)
                return true;
    return false;
}

bool group_is_idle(const Group *group, const int64_t *symbols) {
    for (int port = group->n_inputs; port < group->n_ports; port++) {
        const Shape *shape = &group->ports[port].node->shape;
        int axis = 0;
        while (axis < shape->rank && dim_eval(shape->dims[axis], symbols, NULL) > 0)
            axis++;
        if (axis == shape->rank)
            return false;
    }
    return true;
}

bool group_may_be_idle(const Group *group) {
    for (int port = group->n_inputs; port < group->n_ports; port++) {
        const Shape *shape = &group->ports[port].node->shape;
        int axis = 0;
        while (axis < shape->rank && dim_lower_bound(shape->dims[axis]) > 0)
            axis++;
        if (axis == shape->rank)
            return false;
    }
    return true;
}

const char *group_kind_name(GroupKind kind) {
    static const char *const names[] = {
        [GROUP_MAP] = "map",
        [GROUP_REDUCE] = "reduce",
        [GROUP_MATMUL] = "matmul",
        [GROUP_CONV] = "conv",
        [GROUP_ATTENTION] = "attention",
        [GROUP_SCATTER] = "scatter",
        [GROUP_SCAN] = "scan",
        [GROUP_SORT] = "sort",
        [GROUP_NMS] = "nms",
        [GROUP_RECURRENCE] = "recurrence",
        [GROUP_PLUGIN] = "plugin",
        [GROUP_REPAIR] = "repair",
        [GROUP_CHAIN] = "chain",
        [GROUP_HOST] = "host",
    };
    return names[kind];
}
