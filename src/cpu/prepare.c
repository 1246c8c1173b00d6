// Rewrites that suit the CPU.
#include "cpu/tactics.h"
#include "ir/build.h"

enum { SHORT_REDUCTION = 4, MANY_RESULTS = 2048 };

// A reduction over a few slices, as in split attention, would make tiles of only that many rows. As maps it has whole
// tiles, and joins its neighbours.
static Node *unroll_reduction(Graph *g, Node *node, void *argument) {
    (void)argument;
    if (node->op != OP_REDUCE || node->is_constant || node->dtype != KILN_FLOAT32 ||
        node->in[0]->dtype != node->dtype || __builtin_popcount(node->attrs.reduce.axes) != 1 ||
        typical_elements(&node->shape) < MANY_RESULTS)
        return node;
    Node *x = node->in[0];
    const int axis = __builtin_ctz(node->attrs.reduce.axes);
    const Dim count = x->shape.dims[axis];
    if (count.poly || count.constant < 2 || count.constant > SHORT_REDUCTION)
        return node;
    Node *result = build_slice_axis(g, x, axis, dim_of(0), dim_of(1));
    for (int64_t i = 1; i < count.constant; i++)
        result = build_binary(g, combine_map(node->attrs.reduce.combine), result,
                              build_slice_axis(g, x, axis, dim_of(i), dim_of(1)));
    return result;
}

void cpu_prepare(Device *device, Graph *graph) {
    (void)device;
    graph_rewrite(graph, unroll_reduction, NULL);
    cpu_mark_tied_weights(graph);
}
