#include "fuse/gemm.h"

#include "fuse/views.h"

static int spatial_rank(const Gemm *gemm) { return gemm->node->attrs.gemm.window->rank; }

static Dim channels_per_group(const Gemm *gemm) { return gemm->node->in[1]->shape.dims[spatial_rank(gemm) + 1]; }

Gemm gemm_of(const Node *node) {
    const Shape *shape = &node->shape, *right = &node->in[1]->shape;
    const int last = shape->rank - 1;
    Gemm gemm = {.node = node, .accumulator = dtype_accumulator(node->in[0]->dtype)};
    if (node->op == OP_MATMUL) {
        gemm.batch = shape_product(shape, 0, last - 1);
        gemm.m = shape->dims[last - 1];
        gemm.n = shape->dims[last];
        gemm.k = right->dims[last];
    } else {
        gemm.batch = dim_of(node->attrs.gemm.groups);
        gemm.m = shape_product(shape, 0, last);
        gemm.n = dim_div(shape->dims[last], gemm.batch);
        gemm.k = shape_product(right, 1, right->rank);
    }
    return gemm;
}

bool gemm_packed_weights(const Group *group, PackedWeights *weights) {
    if (!group_is_packed_gemm(group))
        return false;
    const Node *b = group->anchor->in[1];
    *weights =
        (PackedWeights){b->attrs.format, b->in[DEQUANTIZE_CODES]->attrs.index, b->in[DEQUANTIZE_SCALES]->attrs.index,
                        b->n_in > DEQUANTIZE_ZEROS ? b->in[DEQUANTIZE_ZEROS]->attrs.index : -1};
    return true;
}

static void matrix_coordinates(const Gemm *gemm, Dim batch, Dim row, Dim column, Dim *coordinates) {
    const Shape *shape = &gemm->node->shape;
    index_split(shape->rank - 2, shape->dims, batch, coordinates);
    coordinates[shape->rank - 2] = row;
    coordinates[shape->rank - 1] = column;
}

static Value convolution_input(Formula *formula, const Gemm *gemm, Dim group, Dim row, Dim depth) {
    const Node *node = gemm->node, *x = node->in[0];
    const Window *window = node->attrs.gemm.window;
    const int rank = window->rank;
    Dim coordinates[MAX_RANK], tap[MAX_RANK], on_grid = dim_of(1);
    index_split(rank + 1, node->shape.dims, row, coordinates);
    index_split(rank + 1, node->in[1]->shape.dims + 1, depth, tap);
    for (int axis = 0; axis < rank; axis++) {
        Dim *position = &coordinates[1 + axis], stride = dim_of(window->stride[axis]);
        if (node->attrs.gemm.transposed) {
            Dim spread = dim_sub(*position, window_position(window, axis, dim_of(0), tap[axis]));
            on_grid = dim_mul(on_grid, dim_less(dim_mod(spread, stride), dim_of(1)));
            *position = dim_div(spread, stride);
        } else {
            *position = window_position(window, axis, *position, tap[axis]);
        }
    }
    coordinates[rank + 1] = dim_add(dim_mul(group, channels_per_group(gemm)), tap[rank]);

    // The operand is a plain load, which gives 0 by itself where the guard fails.
    Dim outer = formula->guard;
    formula->guard = dim_mul(outer, on_grid);
    Value zero = formula_literal(formula, x->dtype, (Scalar){0});
    Value value = formula_padded_value(formula, x, coordinates, window_axes(window), zero);
    formula->guard = outer;
    return value;
}

bool gemm_is_pointwise(const Node *gemm) {
    const Window *window = gemm->attrs.gemm.window;
    for (int axis = 0; window && axis < window->rank; axis++)
        if (window->size[axis] != 1 || window->stride[axis] != 1 || !dim_is(window->before[axis], 0) ||
            !dim_same(gemm->in[0]->shape.dims[axis + 1], gemm->shape.dims[axis + 1]))
            return false;
    return true;
}

Value gemm_a(Formula *formula, const Gemm *gemm, Dim batch, Dim row, Dim depth) {
    if (gemm->node->op == OP_CONV)
        return convolution_input(formula, gemm, batch, row, depth);
    Dim coordinates[MAX_RANK];
    matrix_coordinates(gemm, batch, row, depth, coordinates);
    return formula_value(formula, gemm->node->in[0], coordinates);
}

Value gemm_b(Formula *formula, const Gemm *gemm, Dim batch, Dim column, Dim depth) {
    const Node *right = gemm->node->in[1];
    Dim coordinates[MAX_RANK];
    if (gemm->node->op == OP_CONV) {
        coordinates[0] = dim_add(dim_mul(batch, gemm->n), column);
        index_split(right->shape.rank - 1, right->shape.dims + 1, depth, coordinates + 1);
    } else {
        matrix_coordinates(gemm, batch, column, depth, coordinates);
    }
    return formula_value(formula, right, coordinates);
}

void gemm_coordinates(const Gemm *gemm, Dim batch, Dim row, Dim column, Dim *coordinates) {
    const Shape *shape = &gemm->node->shape;
    if (gemm->node->op == OP_MATMUL) {
        matrix_coordinates(gemm, batch, row, column, coordinates);
        return;
    }
    index_split(shape->rank - 1, shape->dims, row, coordinates);
    coordinates[shape->rank - 1] = dim_add(dim_mul(batch, gemm->n), column);
}

void gemm_finish(Formula *formula, const Gemm *gemm, Dim batch, Dim row, Dim column, Value sum) {
    Dim coordinates[MAX_RANK];
    gemm_coordinates(gemm, batch, row, column, coordinates);
    formula_provide(formula, gemm->node, sum);
    formula_store_outputs(formula, coordinates, false);
}
