#include "fuse/gemm.h"

#include "fuse/views.h"

static int spatial_rank(const Product *product) { return product->node->attrs.product.window->rank; }

static Dim channels_per_group(const Product *product) {
    return product->node->in[1]->shape.dims[spatial_rank(product) + 1];
}

Product product_of(const Node *node) {
    const Shape *shape = &node->shape, *right = &node->in[1]->shape;
    const int last = shape->rank - 1;
    Product product = {.node = node, .accumulator = dtype_accumulator(node->in[0]->dtype)};
    if (node->op == OP_MATMUL) {
        product.batch = shape_product(shape, 0, last - 1);
        product.rows = shape->dims[last - 1];
        product.columns = shape->dims[last];
        product.depth = right->dims[last];
    } else {
        product.batch = dim_of(node->attrs.product.groups);
        product.rows = shape_product(shape, 0, last);
        product.columns = dim_div(shape->dims[last], product.batch);
        product.depth = shape_product(right, 1, right->rank);
    }
    return product;
}

static void matrix_coordinates(const Product *product, Dim batch, Dim row, Dim column, Dim *coordinates) {
    const Shape *shape = &product->node->shape;
    index_split(shape->rank - 2, shape->dims, batch, coordinates);
    coordinates[shape->rank - 2] = row;
    coordinates[shape->rank - 1] = column;
}

static Value convolution_input(Formula *formula, const Product *product, Dim group, Dim row, Dim depth) {
    const Node *node = product->node, *x = node->in[0];
    const Window *window = node->attrs.product.window;
    const int rank = window->rank;
    Dim coordinates[MAX_RANK], tap[MAX_RANK], on_grid = dim_of(1);
    index_split(rank + 1, node->shape.dims, row, coordinates);
    index_split(rank + 1, node->in[1]->shape.dims + 1, depth, tap);
    for (int axis = 0; axis < rank; axis++) {
        Dim *position = &coordinates[1 + axis], stride = dim_of(window->stride[axis]);
        if (node->attrs.product.transposed) {
            Dim spread = dim_sub(*position, window_position(window, axis, dim_of(0), tap[axis]));
            on_grid = dim_mul(on_grid, dim_less(dim_mod(spread, stride), dim_of(1)));
            *position = dim_div(spread, stride);
        } else {
            *position = window_position(window, axis, *position, tap[axis]);
        }
    }
    coordinates[rank + 1] = dim_add(dim_mul(group, channels_per_group(product)), tap[rank]);

    // The operand is a plain load, which gives 0 by itself where the guard fails.
    Dim outer = formula->guard;
    formula->guard = dim_mul(outer, on_grid);
    Value zero = formula_literal(formula, x->dtype, (Scalar){0});
    Value value = formula_padded_value(formula, x, coordinates, window_axes(window), zero);
    formula->guard = outer;
    return value;
}

bool product_is_pointwise(const Node *product) {
    const Window *window = product->attrs.product.window;
    for (int axis = 0; window && axis < window->rank; axis++)
        if (window->size[axis] != 1 || window->stride[axis] != 1 || !dim_is(window->before[axis], 0) ||
            !dim_same(product->in[0]->shape.dims[axis + 1], product->shape.dims[axis + 1]))
            return false;
    return true;
}

Value product_left(Formula *formula, const Product *product, Dim batch, Dim row, Dim depth) {
    if (product->node->op == OP_CONV)
        return convolution_input(formula, product, batch, row, depth);
    Dim coordinates[MAX_RANK];
    matrix_coordinates(product, batch, row, depth, coordinates);
    return formula_value(formula, product->node->in[0], coordinates);
}

Value product_right(Formula *formula, const Product *product, Dim batch, Dim column, Dim depth) {
    const Node *right = product->node->in[1];
    Dim coordinates[MAX_RANK];
    if (product->node->op == OP_CONV) {
        coordinates[0] = dim_add(dim_mul(batch, product->columns), column);
        index_split(right->shape.rank - 1, right->shape.dims + 1, depth, coordinates + 1);
    } else {
        matrix_coordinates(product, batch, column, depth, coordinates);
    }
    return formula_value(formula, right, coordinates);
}

void product_coordinates(const Product *product, Dim batch, Dim row, Dim column, Dim *coordinates) {
    const Shape *shape = &product->node->shape;
    if (product->node->op == OP_MATMUL) {
        matrix_coordinates(product, batch, row, column, coordinates);
        return;
    }
    index_split(shape->rank - 1, shape->dims, row, coordinates);
    coordinates[shape->rank - 1] = dim_add(dim_mul(batch, product->columns), column);
}

void product_finish(Formula *formula, const Product *product, Dim batch, Dim row, Dim column, Value sum) {
    Dim coordinates[MAX_RANK];
    product_coordinates(product, batch, row, column, coordinates);
    formula_provide(formula, product->node, sum);
    for (int port = formula->group->n_inputs; port < formula->group->n_ports; port++)
        formula_store_output(formula, port, coordinates);
}
