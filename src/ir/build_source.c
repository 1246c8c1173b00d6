// Sources and constants, and the last step of every builder.
#include "ir/derivation.h"
#include "ir/fold.h"

// Constants up to this size are computed at once.
enum { MAX_EAGER_ELEMENTS = 256 };

Node *share_or_insert(Graph *g, const Node *wanted) {
    Node *node = graph_find_equal(g, wanted);
    if (!node) {
        node = graph_insert(g, wanted->op, wanted->dtype, &wanted->shape, wanted->in, wanted->n_in, wanted->attrs);
        graph_remember(g, wanted, node);
    }
    return node;
}

// Whether a node is integer arithmetic on iotas and scalars.
static bool is_index_arithmetic(const Node *node, int depth) {
    if (node->op == OP_IOTA)
        return true;
    if (!depth || dtype_is_float(node->dtype) ||
        (node->op != OP_MAP && node->op != OP_RESHAPE && node->op != OP_BROADCAST))
        return false;
    bool has_iota = false;
    for (int i = 0; i < node->n_in; i++) {
        Scalar value;
        if (constant_uniform(node->in[i], &value))
            continue;
        if (!is_index_arithmetic(node->in[i], depth - 1))
            return false;
        has_iota = true;
    }
    return has_iota;
}

// Broadcasts and index arithmetic cost nothing where they are read, so they are worth more as they are than as data.
static bool is_free(const Node *node) {
    enum { MAX_INDEX_DEPTH = 8 };
    return node->op == OP_BROADCAST || is_index_arithmetic(node, MAX_INDEX_DEPTH);
}

// Dequantised weights stay deferred, so that a pass can read the 8-bit values.
static bool is_dequantized(const Node *node) {
    enum { MAX_STEPS = 8 };
    for (int step = 0; step < MAX_STEPS && dtype_is_float(node->dtype) && node->n_in; step++, node = node->in[0])
        if (node_is_map(node, MAP_CAST) && dtype_size(node->in[0]->dtype) == 1)
            return node->in[0]->op == OP_CONSTANT && node->in[0]->dtype != KILN_BOOL && node->shape.rank > 1 &&
                   !dim_is(shape_elements(&node->shape), 1);
        else if (node->op != OP_MAP && node->op != OP_RESHAPE && node->op != OP_TRANSPOSE)
            break;
    return false;
}

// An index out of range is reported by the run that reaches it: the node may be in a branch that is never taken.
static Node *evaluate_now(Graph *g, Node *node) {
    void *data =
        arena_alloc(g->model->arena, (size_t)shape_elements(&node->shape).constant, (size_t)dtype_size(node->dtype));
    kiln_status status;
    CATCH(status, g->model->evaluate(node, data, 1, g->model->log));
    constant_release_sources(node);
    if (!status && node->is_refittable)
        model_mark_refittable(g->model, data);
    if (!status)
        return build_constant(g, node->dtype, &node->shape, data);
    if (kiln_status_code(status) != KILN_BAD_DATA)
        fail_with(status);
    kiln_status_free(status);
    node->is_constant = false;
    return node;
}

Node *fold_or_insert(Graph *g, Op op, DType dtype, const Shape *shape, Node *const *in, int n_in, Attrs attrs) {
    Node wanted = {.op = op, .dtype = dtype, .in = (Node **)in, .n_in = n_in, .attrs = attrs, .shape = *shape};
    if (op != OP_BROADCAST && shape_is_empty(shape))
        return build_full(g, dtype, shape, scalar_from_int(dtype, 0));
    if (is_free(&wanted))
        return share_or_insert(g, &wanted);
    const Dim *values = fold_symbolically(g, &wanted);
    if (values)
        return build_dims(g, dtype, shape, values);
    Node *node = share_or_insert(g, &wanted);
    if (!node->is_constant || node->op == OP_CONSTANT || shape_elements(shape).constant > MAX_EAGER_ELEMENTS ||
        is_dequantized(node))
        return node;
    node = evaluate_now(g, node);
    graph_remember(g, &wanted, node);
    return node;
}

Dim agree_on_size(Graph *g, Dim a, Dim b, const char *message) {
    graph_require(g, dim_equals(a, b), message, a, b);
    return dim_is_constant(b) ? b : a;
}

Node *build_input(Graph *g, DType dtype, const Shape *shape) {
    Node *node = graph_insert(g, OP_INPUT, dtype, shape, NULL, 0, (Attrs){.index = g->inputs.count});
    VEC_PUSH(g->model->arena, &g->inputs, node);
    return node;
}

Node *build_constant(Graph *g, DType dtype, const Shape *shape, const void *data) {
    if (shape_is_empty(shape))
        return build_full(g, dtype, shape, scalar_from_int(dtype, 0));
    Node wanted = {.op = OP_CONSTANT, .dtype = dtype, .attrs.data = data, .shape = *shape};
    wanted.is_refittable = model_is_refittable(g->model, data);
    return share_or_insert(g, &wanted);
}

Node *build_scalar(Graph *g, DType dtype, Scalar value) {
    void *data = arena_alloc(g->model->arena, 1, (size_t)dtype_size(dtype));
    scalar_store(dtype, data, 0, value);
    return build_constant(g, dtype, &(Shape){0}, data);
}

Node *build_float(Graph *g, DType dtype, double value) {
    DType held = dtype_is_float(dtype) ? dtype_compute(dtype) : dtype;
    return build_scalar(g, held, scalar_from_double(held, value));
}

Node *build_int(Graph *g, DType dtype, int64_t value) {
    DType held = dtype_is_float(dtype) ? dtype_compute(dtype) : dtype;
    return build_scalar(g, held, scalar_from_int(held, value));
}

Node *build_full(Graph *g, DType dtype, const Shape *shape, Scalar value) {
    return build_broadcast(g, build_scalar(g, dtype, value), shape);
}

Node *build_dims(Graph *g, DType dtype, const Shape *shape, const Dim *values) {
    Arena *arena = g->model->arena;
    int64_t count = shape_elements(shape).constant;
    for (int64_t i = 0; i < count; i++)
        if (!dim_is_constant(values[i])) {
            const Dim *copy = arena_copy(arena, values, (size_t)count * sizeof(Dim));
            return share_or_insert(g, &(Node){.op = OP_DIMS, .dtype = dtype, .attrs.values = copy, .shape = *shape});
        }
    void *data = arena_alloc(arena, (size_t)count, (size_t)dtype_size(dtype));
    for (int64_t i = 0; i < count; i++)
        scalar_store(dtype, data, i, scalar_from_int(dtype, values[i].constant));
    return build_constant(g, dtype, shape, data);
}

Node *build_dim(Graph *g, DType dtype, Dim value) { return build_dims(g, dtype, &(Shape){0}, &value); }

Node *build_iota(Graph *g, const Shape *shape, int axis) {
    if (dim_is(shape->dims[axis], 1))
        return build_full(g, KILN_INT64, shape, (Scalar){0});
    Shape line = *shape;
    for (int i = 0; i < shape->rank; i++)
        if (i != axis)
            line.dims[i] = dim_of(1);
    Node *iota = fold_or_insert(g, OP_IOTA, KILN_INT64, &SHAPE(shape->dims[axis]), NULL, 0, (Attrs){0});
    return build_broadcast(g, build_reshape(g, iota, &line), shape);
}

Node *build_result(Graph *g, Node *producer, DType dtype, const Shape *shape) {
    int count = producer->n_results;
    Node *result = graph_insert(g, OP_RESULT, dtype, shape, &producer, 1, (Attrs){.index = count});
    // The list doubles whenever its length is a power of two.
    if ((count & (count - 1)) == 0) {
        Node **results = NEW_ARRAY(g->model->arena, Node *, count ? 2 * count : 1);
        for (int i = 0; i < count; i++)
            results[i] = producer->results[i];
        producer->results = results;
    }
    producer->results[producer->n_results++] = result;
    return result;
}

Node *build_like(Graph *g, const Node *node, Node *const *in) {
    const Attrs *attrs = &node->attrs;
    switch (node->op) {
    case OP_CONSTANT: return build_constant(g, node->dtype, &node->shape, attrs->data);
    case OP_DIMS: return build_dims(g, node->dtype, &node->shape, attrs->values);
    case OP_MAP: return build_map(g, attrs->map, node->dtype, in);
    case OP_RESHAPE: return build_reshape(g, in[0], &node->shape);
    case OP_TRANSPOSE: return build_transpose(g, in[0], attrs->permutation);
    case OP_BROADCAST: return build_broadcast(g, in[0], &node->shape);
    case OP_SLICE: return build_slice(g, in[0], attrs->slice.start, attrs->slice.step, &node->shape);
    case OP_CONCAT: return build_concat(g, in, node->n_in, attrs->axis);
    case OP_GATHER: return build_gather(g, in[0], in + 1, attrs->indexed.mode);
    case OP_PAD: return fold_or_insert(g, node->op, in[0]->dtype, &node->shape, in, node->n_in, *attrs);
    case OP_REDUCE: return build_reduce_as(g, in[0], attrs->reduce.combine, attrs->reduce.axes, node->dtype);
    case OP_SORT: return build_sort(g, in[0], attrs->sort.count, attrs->sort.descending);
    case OP_RECURRENCE: return build_recurrence(g, in, attrs->recurrence);
    case OP_PLUGIN: return build_plugin_like(g, node, in);
    case OP_RESULT: return in[0]->results[attrs->index];
    default:
        assert(node->op != OP_INPUT && !op_has(node->op, IS_HOST));
        return fold_or_insert(g, node->op, node->dtype, &node->shape, in, node->n_in, *attrs);
    }
}

const void *constant_data(Graph *g, const Node *node) {
    assert(node->is_constant);
    size_t element_size = (size_t)dtype_size(node->dtype);
    if (node->op == OP_CONSTANT && (uintptr_t)node->attrs.data % element_size == 0)
        return node->attrs.data;
    int64_t count = shape_elements(&node->shape).constant;
    void *data = arena_alloc(g->model->arena, (size_t)count, element_size);
    if (node->is_refittable)
        model_mark_refittable(g->model, data);
    Scalar value;
    if (node->op == OP_CONSTANT)
        memcpy(data, node->attrs.data, (size_t)count * element_size);
    else if (constant_uniform(node, &value))
        for (int64_t i = 0; i < count; i++)
            scalar_store(node->dtype, data, i, value);
    else
        g->model->evaluate(node, data, g->model->threads, g->model->log);
    constant_release_sources(node);
    return data;
}

bool constant_uniform(const Node *node, Scalar *value) {
    if (node->op == OP_BROADCAST)
        node = node->in[0];
    if (node->op != OP_CONSTANT || !dim_is(shape_elements(&node->shape), 1))
        return false;
    *value = scalar_load(node->dtype, node->attrs.data, 0);
    return true;
}

bool constant_is(const Node *node, double value) {
    Scalar held;
    return constant_uniform(node, &held) && scalar_to_double(node->dtype, held) == value;
}
