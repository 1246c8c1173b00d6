// Builds a product of 8-bit operands, with the terms for their zero points. Both ways of quantising end here.
#include "passes/precision/quantize.h"

bool gemm_can_be_quantized(const Node *gemm) {
    if (!op_has(gemm->op, IS_GEMM) || gemm->is_constant || !gemm->in[1]->is_constant)
        return false;
    return gemm->op == OP_MATMUL ? gemm->shape.rank == 2 : gemm->attrs.gemm.groups == 1 && !gemm->attrs.gemm.transposed;
}

// How far the windows reach beyond the end of a spatial axis.
static Dim overhang(const Node *conv, int axis) {
    const Window *window = conv->attrs.gemm.window;
    Dim last = dim_times(dim_plus(conv->shape.dims[1 + axis], -1), window->stride[axis]);
    Dim reach = dim_plus(dim_sub(last, window->before[axis]), (window->size[axis] - 1) * window->dilation[axis] + 1);
    return dim_max(dim_sub(reach, conv->in[0]->shape.dims[1 + axis]), dim_of(0));
}

// A convolution pads with the integer 0, so an operand whose real zero is another integer is padded beforehand.
static Node *pad_with_zero_point(Graph *g, Node *conv, Quantized x) {
    Window *window = arena_copy(g->model->arena, conv->attrs.gemm.window, sizeof *window);
    Dim before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    for (int axis = 0; axis < window->rank; axis++) {
        before[1 + axis] = window->before[axis];
        after[1 + axis] = overhang(conv, axis);
        window->before[axis] = dim_of(0);
    }
    conv->attrs.gemm.window = window;
    return build_pad(g, x.values, before, after, build_cast(g, x.zero, x.values->dtype));
}

Node *build_raw_gemm(Graph *g, const Node *gemm, Node *x, Node *w) {
    Node like = *gemm;
    like.dtype = dtype_accumulator(x->dtype);
    like.shape.dims[last_axis(&like)] = w->shape.dims[0];
    return build_like(g, &like, (Node *[]){x, w});
}

Node *build_operand_sums(Graph *g, const Node *gemm, Node *x, const Node *w) {
    if (gemm->op == OP_MATMUL)
        return build_reduce(g, build_cast(g, x, dtype_accumulator(x->dtype)), COMBINE_SUM, 1U << 1);
    Shape one_filter = w->shape;
    one_filter.dims[0] = dim_of(1);
    return build_raw_gemm(g, gemm, x, build_full(g, w->dtype, &one_filter, scalar_from_int(w->dtype, 1)));
}

// (x - zx)(w - zw) = x w - zw sum(x) - zx sum(w - zw), of which the last term is a constant that joins the bias.
Node *build_quantized_gemm(Graph *g, const Node *gemm, Quantized x, Quantized w) {
    Node like = *gemm;
    if (gemm->op == OP_CONV && !constant_is(x.zero, 0))
        x.values = pad_with_zero_point(g, &like, x);
    Node *y = build_cast(g, build_raw_gemm(g, &like, x.values, w.values), KILN_FLOAT32);
    if (!constant_is(w.zero, 0)) {
        Node *sums = build_cast(g, build_operand_sums(g, &like, x.values, w.values), KILN_FLOAT32);
        y = build_sub(g, y, build_mul(g, sums, build_flatten(g, w.zero)));
    }
    Node *scale = build_mul(g, build_flatten(g, w.scale), x.scale);
    y = build_mul(g, y, scale);
    if (!constant_is(x.zero, 0)) {
        Node *centered = build_sub(g, build_cast(g, w.values, KILN_FLOAT32), w.zero);
        Node *totals = build_reduce(g, centered, COMBINE_SUM, ~(Axes)1);
        y = build_sub(g, y, build_mul(g, build_mul(g, build_flatten(g, totals), x.zero), scale));
    }
    return build_cast(g, y, gemm->dtype);
}
