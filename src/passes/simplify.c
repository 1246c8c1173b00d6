// Builds every node again, so that the builders' identities apply after other passes, and adds those that look
// further than one node.
#include "passes/pass.h"
#include "passes/shuffle.h"

static bool is_power_of_two(double value) {
    int exponent;
    return fabs(frexp(value, &exponent)) == 0.5;
}

static Node *simplify_scale(Graph *g, Node *node) {
    double outer, inner;
    Node *operand = scaled_operand(node, &outer);
    // Only a power of two changes no result, as a reciprocal or when joined with another factor.
    if (!operand || !is_power_of_two(outer) || !isnormal((float)outer))
        return node;
    Node *deeper = scaled_operand(operand, &inner);
    // If one factor undoes the other, what overflows or underflows between them would not do so any more.
    if (deeper && node_is_map(operand, MAP_MUL) && isnormal((float)(outer * inner)) &&
        (fabs(outer) < 1) == (fabs(inner) < 1)) {
        operand = deeper;
        outer *= inner;
    } else if (node->attrs.map == MAP_MUL) {
        return node;
    }
    return build_map(g, MAP_MUL, node->dtype, (Node *[]){operand, build_float(g, node->dtype, outer)});
}

// The norms that exporters spell out divide a whole row by one square root.
static Node *simplify_division(Graph *g, Node *node) {
    Node *divisor = node->in[1];
    if (divisor->op != OP_BROADCAST || !node_is_map(divisor->in[0], MAP_SQRT))
        return node;
    Node *reciprocal = build_map(g, MAP_RSQRT, dtype_compute(node->dtype), divisor->in[0]->in);
    return build_map(g, MAP_MUL, node->dtype, (Node *[]){node->in[0], build_broadcast(g, reciprocal, &node->shape)});
}

// A window pads for free, so it takes over a pad of its spatial axes with its own padding value.
static Node *absorb_pad(Graph *g, Node *node) {
    bool is_conv = node->op == OP_CONV;
    const Node *pad = node->in[0];
    if (pad->op != OP_PAD || (is_conv && node->attrs.gemm.transposed))
        return node;
    Scalar padding = combine_identity(is_conv ? COMBINE_SUM : node->attrs.pool.combine, pad->dtype);
    const Shape *unpadded = &pad->in[0]->shape;
    if (!constant_is(pad->in[1], scalar_to_double(pad->dtype, padding)) || dtype_bits(pad->dtype) == 64 ||
        !dim_same(unpadded->dims[0], pad->shape.dims[0]) || !dim_same(last_size(pad->in[0]), last_size(pad)))
        return node;
    Node wider = *node;
    const Window **slot = is_conv ? &wider.attrs.gemm.window : &wider.attrs.pool.window;
    Window *window = arena_copy(g->model->arena, *slot, sizeof(Window));
    for (int i = 0; i < window->rank; i++)
        window->before[i] = dim_add(window->before[i], pad->attrs.before[1 + i]);
    *slot = window;
    return build_like(g, &wider, (Node *[]){pad->in[0], node->in[node->n_in - 1]});
}

// Whether the first and the last tap along an axis lie in the padding at every position, as with a wide dilation.
static bool outer_taps_idle(const Node *conv, const Window *window, int axis) {
    const Dim size = conv->in[0]->shape.dims[1 + axis], before = window->before[axis];
    const Dim travel = dim_times(dim_plus(conv->shape.dims[1 + axis], -1), window->stride[axis]);
    const Dim last_tap = dim_sub(dim_times(dim_of(window->size[axis] - 1), window->dilation[axis]), before);
    const Dim after = dim_sub(dim_add(last_tap, travel), dim_plus(size, -1));
    return window->size[axis] > 2 && dim_is(dim_less(travel, before), 1) && dim_is(dim_less_equal(size, last_tap), 1) &&
           dim_lower_bound(dim_min(before, after)) >= window->dilation[axis];
}

static Node *drop_idle_taps(Graph *g, Node *conv) {
    if (conv->op != OP_CONV || conv->attrs.gemm.transposed)
        return conv;
    Window window = *conv->attrs.gemm.window;
    Node *weights = conv->in[1];
    for (int axis = 0; weights->is_constant && axis < window.rank; axis++) {
        while (outer_taps_idle(conv, &window, axis)) {
            window.size[axis] -= 2;
            window.before[axis] = dim_plus(window.before[axis], -window.dilation[axis]);
            weights = build_slice_axis(g, weights, 1 + axis, dim_of(1), dim_of(window.size[axis]));
        }
        if (window.size[axis] == 1)
            window.dilation[axis] = 1;
    }
    if (weights == conv->in[1])
        return conv;
    Node narrower = *conv;
    narrower.attrs.gemm.window = arena_copy(g->model->arena, &window, sizeof window);
    return build_like(g, &narrower, (Node *[]){conv->in[0], weights});
}

static Node *simplify(Graph *g, Node *node, void *argument) {
    (void)argument;
    if (node->op == OP_INPUT || op_has(node->op, IS_HOST))
        return node;
    node = build_like(g, node, node->in);
    if (node->is_constant)
        return node;
    if (node->op == OP_CONV || node->op == OP_POOL)
        return drop_idle_taps(g, absorb_pad(g, node));
    if (node_is_map(node, MAP_DIV))
        node = simplify_division(g, node);
    return node->op == OP_MAP ? simplify_scale(g, node) : build_tidy(g, node);
}

void pass_simplify(Graph *g, const PassContext *context) {
    (void)context;
    graph_rewrite(g, simplify, NULL);
}
