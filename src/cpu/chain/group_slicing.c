#include "cpu/chain/group_slicing.h"

// How many indices along the first axis belong to each sample; 0 if the shape is not by sample.
static int64_t rows_per_sample(const Shape *shape, Dim batch) {
    if (!shape->rank)
        return 0;
    for (int axis = 1; axis < shape->rank; axis++)
        if (shape->dims[axis].poly || !shape->dims[axis].constant)
            return 0;
    const int64_t rows = dim_typical(shape->dims[0]) / dim_typical(batch);
    return dim_same(dim_times(batch, rows), shape->dims[0]) ? rows : 0;
}

int64_t port_sample_size(const Port *port, Dim batch) {
    if (port->is_constant || port->strides[0].poly)
        return 0;
    return rows_per_sample(&port->node->shape, batch) * port->strides[0].constant * dtype_size(port->node->dtype);
}

static bool is_same_for_all(const Node *node) {
    return node->op == OP_BROADCAST && dim_is(node->in[0]->shape.dims[0], 1);
}

// Whether each element is its own index along the first axis.
static bool is_first_coordinate(const Node *node) {
    const Dim size = node->shape.dims[0];
    while ((node->op == OP_BROADCAST || node->op == OP_RESHAPE) && node->in[0]->shape.rank &&
           dim_same(node->in[0]->shape.dims[0], size))
        node = node->in[0];
    return node->op == OP_IOTA;
}

// Whether one operand lets a node that has some operand by sample be so too.
static bool keeps_samples_apart(const Node *node, int number, const bool *by_sample) {
    const Node *operand = node->in[number];
    const bool is_own = by_sample[operand->id];
    const bool is_weights =
        number == 1 && (node->op == OP_CONV || node->op == OP_PAD || (node->op == OP_MATMUL && node->shape.rank == 2));
    if (is_weights)
        return !is_own;
    if (node->op == OP_GATHER && number == 0)
        return !is_own || (dim_same(operand->shape.dims[0], node->shape.dims[0]) && is_first_coordinate(node->in[1]));
    if (node->op == OP_GATHER && number == 1 && by_sample[node->in[0]->id])
        return true;
    if (node->op != OP_RESHAPE && !dim_same(operand->shape.dims[0], node->shape.dims[0]))
        return false;
    switch (node->op) {
    case OP_TRANSPOSE: return node->attrs.permutation[0] == 0;
    case OP_SLICE: return dim_is(node->attrs.slice.start[0], 0) && node->attrs.slice.step[0] == 1;
    case OP_REDUCE: return !(node->attrs.reduce.axes & 1);
    default: return is_own || is_same_for_all(operand);
    }
}

// By node id; NULL if some node mixes samples.
static const bool *find_samples(Arena *arena, const Group *group, Dim batch) {
    bool *by_sample = NEW_ARRAY(arena, bool, group->n_nodes);
    for (int id = 0; id < group->n_nodes; id++) {
        const Node *node = group->nodes[id];
        by_sample[id] = node->op == OP_INPUT && port_sample_size(&group->ports[node->attrs.index], batch);
        for (int i = 0; i < node->n_in; i++)
            by_sample[id] |= by_sample[node->in[i]->id];
        if (by_sample[id] ? !rows_per_sample(&node->shape, batch)
                          : node->op == OP_INPUT && !shape_is_static(&node->shape))
            return NULL;
        for (int i = 0; by_sample[id] && i < node->n_in; i++)
            if (!keeps_samples_apart(node, i, by_sample))
                return NULL;
    }
    return by_sample;
}

// A chain would keep a copy of its own of such weights.
static bool is_tied(const Node *node) {
    return node->op == OP_GATHER ? node->attrs.indexed.is_tied : node->op == OP_MATMUL && node->attrs.gemm.is_tied;
}

bool group_is_by_sample(const Group *group, Dim batch) {
    if (!group_has_epilogue(group) || group_is_packed_gemm(group))
        return false;
    Arena *arena = arena_scratch();
    const bool *by_sample = find_samples(arena, group, batch);
    bool holds = by_sample && rows_per_sample(&group->domain, batch);
    for (int id = 0; holds && id < group->n_nodes; id++)
        holds = (by_sample[id] || !group->follows_anchor[id]) && !is_tied(group->nodes[id]);
    for (int port = group->n_inputs; holds && port < group->n_ports; port++)
        holds = by_sample[group->ports[port].node->id] && port_sample_size(&group->ports[port], batch);
    arena_destroy(arena);
    return holds;
}

static Node **copies_of(Arena *arena, Node *copies, Node *const *nodes, int count) {
    Node **list = NEW_ARRAY(arena, Node *, count);
    for (int i = 0; i < count; i++)
        list[i] = &copies[nodes[i]->id];
    return list;
}

Group *group_slice(Arena *arena, const Group *group, Dim batch, Dim samples) {
    const bool *by_sample = find_samples(arena, group, batch);
    Node *copies = NEW_ARRAY(arena, Node, group->n_nodes);
    for (int id = 0; id < group->n_nodes; id++) {
        Node *copy = &copies[id];
        *copy = *group->nodes[id];
        copy->in = copies_of(arena, copies, copy->in, copy->n_in);
        if (by_sample[id])
            copy->shape.dims[0] = dim_times(samples, rows_per_sample(&copy->shape, batch));
    }
    Group *slice = arena_copy(arena, group, sizeof *group);
    slice->nodes = copies_of(arena, copies, group->nodes, group->n_nodes);
    slice->anchor = group->anchor ? &copies[group->anchor->id] : NULL;
    slice->domain.dims[0] = dim_times(samples, rows_per_sample(&group->domain, batch));
    slice->ports = arena_copy(arena, group->ports, (size_t)group->n_ports * sizeof(Port));
    for (Port *port = slice->ports; port < slice->ports + slice->n_ports; port++) {
        port->node = &copies[port->node->id];
        port->views = copies_of(arena, copies, port->views, port->n_views);
    }
    return slice;
}
