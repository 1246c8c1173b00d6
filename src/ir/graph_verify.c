// Checks a graph against the rules in ir/op.h.
#include "ir/graph.h"

#include <limits.h>

static bool same_compute_type(const Node *a, const Node *b) {
    return dtype_compute(a->dtype) == dtype_compute(b->dtype);
}

static bool inputs_have_shape(const Node *node, int first, const Shape *shape) {
    for (int i = first; i < node->n_in; i++)
        if (!shape_same(&node->in[i]->shape, shape))
            return false;
    return true;
}

static bool map_is_valid(const Node *node) {
    MapOp map = node->attrs.map;
    if (node->n_in != map_inputs(map) || !inputs_have_shape(node, 0, &node->shape))
        return false;
    const Node *last = node->in[node->n_in - 1];
    switch (map) {
    case MAP_CAST:
    case MAP_BITCAST: return true;
    case MAP_IS_NAN:
    case MAP_EQUAL:
    case MAP_LESS:
    case MAP_LESS_EQUAL: return node->dtype == KILN_BOOL && same_compute_type(node->in[0], last);
    case MAP_SELECT:
        return node->in[0]->dtype == KILN_BOOL && same_compute_type(node, node->in[1]) && same_compute_type(node, last);
    default: return same_compute_type(node, node->in[0]) && same_compute_type(node, last);
    }
}

static bool axis_is_valid(const Node *node, int axis) {
    Dim size = node->shape.dims[axis];
    const Dim *source = node->in[0]->shape.dims;
    switch (node->op) {
    case OP_TRANSPOSE: return dim_same(size, source[node->attrs.permutation[axis]]);
    case OP_BROADCAST: return !dim_provably_differ(source[axis], dim_of(1)) || !dim_provably_differ(source[axis], size);
    case OP_REDUCE: return dim_same(size, node->attrs.reduce.axes >> axis & 1 ? dim_of(1) : source[axis]);
    case OP_CONCAT:
        for (int i = 0; i < node->n_in; i++)
            if (node->in[i]->dtype != node->dtype ||
                (axis != node->attrs.axis && !dim_same(size, node->in[i]->shape.dims[axis])))
                return false;
        return true;
    default: return true;
    }
}

static bool axes_are_valid(const Node *node) {
    bool valid = node->shape.rank == node->in[0]->shape.rank;
    for (int axis = 0; valid && axis < node->shape.rank; axis++)
        valid = axis_is_valid(node, axis);
    return valid;
}

static bool matmul_is_valid(const Node *node) {
    int last = node->shape.rank - 1;
    Shape a = node->shape, b = node->shape;
    b.dims[last - 1] = node->shape.dims[last];
    a.dims[last] = b.dims[last] = node->in[0]->shape.dims[last];
    return shape_same(&a, &node->in[0]->shape) && shape_same(&b, &node->in[1]->shape);
}

static bool dequantize_is_valid(const Node *node) {
    const BlockFormat *format = &node->attrs.format;
    const Dim rows = node->shape.dims[0], depth = node->shape.dims[1];
    const Node *codes = node->in[DEQUANTIZE_CODES];
    return dtype_compute(node->dtype) == KILN_FLOAT32 && codes->dtype == KILN_UINT8 &&
           format->block % BLOCK_UNIT == 0 &&
           shape_same(&codes->shape, &SHAPE(rows, dim_div_up(depth, dim_of(CHAR_BIT / format->bits)))) &&
           inputs_have_shape(node, DEQUANTIZE_SCALES, &SHAPE(rows, dim_div_up(depth, dim_of(format->block))));
}

static bool node_is_valid(const Node *node) {
    if (op_has(node->op, IS_VIEW) && node->dtype != node->in[0]->dtype)
        return false;
    switch (node->op) {
    case OP_CONSTANT:
    case OP_DIMS: return shape_is_static(&node->shape);
    case OP_MAP: return map_is_valid(node);
    case OP_RESHAPE: return !dim_provably_differ(shape_elements(&node->shape), shape_elements(&node->in[0]->shape));
    case OP_TRANSPOSE:
    case OP_BROADCAST:
    case OP_SLICE:
    case OP_PAD:
    case OP_CONCAT:
    case OP_REDUCE:
    case OP_POOL: return same_compute_type(node, node->in[0]) && axes_are_valid(node);
    case OP_GATHER: return node->n_in == 1 + node->in[0]->shape.rank && inputs_have_shape(node, 1, &node->shape);
    case OP_DEQUANTIZE: return dequantize_is_valid(node);
    case OP_SCATTER: return node->n_in == 2 + node->shape.rank && inputs_have_shape(node, 2, &node->in[1]->shape);
    case OP_MATMUL: return matmul_is_valid(node);
    case OP_CONV: return axes_are_valid(node) && node->shape.rank == node->attrs.gemm.window->rank + 2;
    case OP_RESULT: return node->in[0]->results[node->attrs.index] == node;
    default: return true;
    }
}

void graph_verify(const Graph *graph) {
    Arena *scratch = arena_scratch();
    const Node **seen = NEW_ARRAY(scratch, const Node *, graph->next_id);
    FOR_EACH_NODE (node, graph) {
        bool valid = node->id < graph->next_id && !seen[node->id];
        for (int i = 0; valid && i < node->n_in; i++) {
            const Node *in = node->in[i];
            valid = in ? in->id < graph->next_id && seen[in->id] == in && (in->is_constant || !node->is_constant)
                       : node->op == OP_RECURRENCE;
        }
        if (!valid || !node_is_valid(node)) {
            Text text = text_create(scratch);
            node_print(&text, node);
            fail(KILN_INTERNAL, "a node breaks the rules of the graph: %s", text.data);
        }
        seen[node->id] = node;
    }
    for (int i = 0; i < graph->outputs.count; i++)
        assert(seen[graph->outputs.items[i]->id] == graph->outputs.items[i]);
    arena_destroy(scratch);
}
