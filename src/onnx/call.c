#include "onnx/call.h"

#include "onnx/ratio.h"

enum { MAX_LISTED_VALUES = 1 << 16 };

Node *call_optional(const OnnxCall *c, int index) {
    if (index >= c->n_in)
        return NULL;
    if (c->in[index].sequence)
        call_fail(c, "input %d is a sequence, but must be a tensor", index);
    return c->in[index].tensor;
}

Node *call_input(const OnnxCall *c, int index) {
    Node *x = call_optional(c, index);
    if (!x)
        call_fail(c, "input %d is missing", index);
    return x;
}

Node *call_ranked(const OnnxCall *c, int index, int min, int max) {
    Node *x = call_input(c, index);
    int rank = rank_of(x);
    if (rank < min || rank > max)
        call_fail(c, "input %d has shape %s, but its rank must be %s%d", index, shape_text(c->im->arena, &x->shape),
                  min == max   ? ""
                  : rank < min ? "at least "
                               : "at most ",
                  rank < min ? min : max);
    return x;
}

Node *call_float(const OnnxCall *c, int index) {
    Node *x = call_input(c, index);
    if (!dtype_is_float(x->dtype))
        call_fail(c, "input %d has type %s, but must be a float", index, dtype_name(x->dtype));
    return x;
}

Node *call_indices(const OnnxCall *c, int index) {
    Node *x = call_input(c, index);
    if (!dtype_is_integer(x->dtype))
        call_fail(c, "input %d has type %s, but must be an integer", index, dtype_name(x->dtype));
    return build_cast(c->g, x, KILN_INT64);
}

Node *call_scalar(const OnnxCall *c, int index, DType dtype, double fallback) {
    Node *x = call_optional(c, index);
    if (!x || dim_is(shape_elements(&x->shape), 0))
        return emit_filled(c->g, dtype, &(Shape){0}, fallback);
    return build_cast(c->g, emit_scalar(c->g, x), dtype);
}

Node *call_narrow(const OnnxCall *c, Node *y) { return build_cast(c->g, y, call_input(c, 0)->dtype); }

bool call_wants(const OnnxCall *c, int output) { return output < c->n_out && *c->node->outputs.items[output]; }

void call_give(const OnnxCall *c, int output, Node *y) {
    if (output < c->n_out)
        c->out[output] = tensor_value(y);
}

DimList call_values_of(const OnnxCall *c, Node *x, int64_t min) {
    int64_t count = call_static(c, shape_elements(&x->shape), "the length of a list of sizes or axes");
    if (count > MAX_LISTED_VALUES)
        graph_fail(c->g, KILN_UNSUPPORTED, "a list of sizes or axes has %lld items; Kiln's limit is %d",
                   (long long)count, MAX_LISTED_VALUES);
    x = build_cast(c->g, x, KILN_INT64);
    Dim *values = NEW_ARRAY(c->im->arena, Dim, count);
    const Dim *all = count > 0 ? known_values(c->g, x) : values;
    if (all)
        return (DimList){all, (int)count};
    for (int i = 0; i < count; i++) {
        if (known_integer(c->g, x, i, &values[i]))
            continue;
        // Only the unknown elements have to be at least `min`, but one measurement reads them all.
        if (!all)
            all = build_values(c->g, x, min);
        values[i] = all[i];
    }
    return (DimList){values, (int)count};
}

DimList call_values(const OnnxCall *c, int index, const char *attribute, int64_t min) {
    const OnnxAttribute *listed = attribute ? attr_find(c, attribute, ATTRIBUTE_INTS) : NULL;
    if (!listed)
        return call_optional(c, index) ? call_values_of(c, call_input(c, index), min) : (DimList){0};
    Dim *values = NEW_ARRAY(c->im->arena, Dim, listed->ints.count);
    for (int i = 0; i < listed->ints.count; i++)
        values[i] = dim_of(listed->ints.items[i]);
    return (DimList){values, listed->ints.count};
}

Dim call_value(const OnnxCall *c, int index, int64_t min, Dim fallback) {
    Node *x = call_optional(c, index);
    return x ? call_values_of(c, emit_scalar(c->g, x), min).items[0] : fallback;
}

typedef struct {
    Dim size;
    const Graph *graph;
} SizeKey;

void call_note_size(const OnnxCall *c, Dim size) {
    if (!dim_is_constant(size))
        table_put(c->im->sizes, &(SizeKey){size, c->g}, sizeof(SizeKey), c->im);
}

bool import_has_noted_size(const Import *im, const Graph *g, Dim value) {
    return table_get(im->sizes, &(SizeKey){value, g}, sizeof(SizeKey));
}

bool call_is_noted_size(const OnnxCall *c, Dim value) {
    for (const Scope *scope = c->scope; scope; scope = scope_parent(scope))
        if (import_has_noted_size(c->im, scope->g, value))
            return true;
    return false;
}

Dim call_is_negative(const OnnxCall *c, Dim value) {
    return call_is_noted_size(c, value) ? dim_of(0) : dim_less(value, dim_of(0));
}

Shape call_shape(const OnnxCall *c, DimList sizes) {
    if (sizes.count > KILN_MAX_RANK)
        graph_fail(c->g, KILN_UNSUPPORTED, "a shape has rank %d; Kiln's limit is %d", sizes.count, KILN_MAX_RANK);
    Shape shape = {0};
    for (int i = 0; i < sizes.count; i++) {
        Dim size = sizes.items[i];
        graph_require(c->g, dim_not(call_is_negative(c, size)), "a size must be at least zero", size, dim_of(0));
        shape_append(&shape, size);
    }
    return shape;
}

int64_t call_static(const OnnxCall *c, Dim value, const char *what) {
    if (!dim_is_constant(value))
        graph_fail(c->g, KILN_UNSUPPORTED, "%s must be known when the engine is built; fix the inputs' shapes", what);
    return value.constant;
}

void call_require_equal(const OnnxCall *c, Dim a, Dim b, const char *message) {
    graph_require(c->g, dim_equals(a, b), message, a, b);
}

Dim call_divide(const OnnxCall *c, Dim a, Dim b, const char *message) {
    Dim quotient = dim_div(a, b);
    graph_require(c->g, dim_equals(dim_mul(quotient, b), a), message, a, b);
    return quotient;
}

int call_axis(const OnnxCall *c, int64_t axis, int rank) {
    if (axis < -rank || axis >= rank)
        call_fail(c, "axis %lld is out of range for rank %d", (long long)axis, rank);
    return (int)(axis < 0 ? axis + rank : axis);
}

Dim call_dynamic_axis(const OnnxCall *c, Dim axis, int rank) {
    if (dim_is_constant(axis))
        return dim_of(call_axis(c, axis.constant, rank));
    graph_require(c->g, dim_mul(dim_less_equal(dim_of(-rank), axis), dim_less(axis, dim_of(rank))),
                  "an axis must be in range for the rank", axis, dim_of(rank));
    return dim_mod(axis, dim_of(rank));
}

void call_mark_axes(const OnnxCall *c, DimList axes, int rank, Dim *marks) {
    for (int axis = 0; axis < rank; axis++)
        marks[axis] = dim_of(0);
    for (int i = 0; i < axes.count; i++) {
        Dim listed = call_dynamic_axis(c, axes.items[i], rank);
        for (int axis = 0; axis < rank; axis++)
            marks[axis] = dim_max(marks[axis], dim_equals(listed, dim_of(axis)));
    }
}

void call_spread(const OnnxCall *c, DimList axes, DimList values, int rank, Dim *per_axis) {
    if (axes.count ? axes.count != values.count : values.count > rank)
        call_fail(c, "it has %d values for %d axes", values.count, axes.count ? axes.count : rank);
    for (int i = 0; i < values.count; i++) {
        Dim listed = axes.count ? call_dynamic_axis(c, axes.items[i], rank) : dim_of(i);
        for (int axis = 0; axis < rank; axis++)
            per_axis[axis] = dim_select(dim_equals(listed, dim_of(axis)), values.items[i], per_axis[axis]);
    }
}

Dim choose_size(Dim condition, Dim if_true, Dim if_false) {
    if (dim_is_constant(condition) || dim_same(if_true, if_false))
        return dim_is(condition, 0) ? if_false : if_true;
    return dim_max(dim_mul(condition, if_true), dim_mul(dim_not(condition), if_false));
}

Shape call_name_sizes(const OnnxCall *c, const Shape *shape, const Dim *marks, int n_marks) {
    bool is_known = true;
    for (int i = 0; i < n_marks; i++)
        is_known &= dim_is_constant(marks[i]);
    if (is_known || !shape->rank)
        return *shape;
    int64_t largest = 1, typical = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        largest = max_i64(largest, dim_upper_bound(shape->dims[axis]));
        typical = max_i64(typical, dim_typical(shape->dims[axis]));
    }
    Node *sizes = build_dims(c->g, KILN_INT64, &SHAPE(dim_of(shape->rank)), shape->dims);
    return call_shape(c, (DimList){measure_values(c->g, sizes, 0, largest, typical), shape->rank});
}

Shape shape_without_marked(const OnnxCall *c, const Shape *shape, const Dim *marks, int count) {
    Shape result = {.rank = shape->rank - count};
    Dim place = dim_of(0);
    for (int axis = 0; axis < shape->rank; axis++) {
        Dim kept = dim_not(marks[axis]);
        for (int i = 0; i < result.rank && i <= axis; i++) {
            Dim lands_here = dim_mul(kept, dim_equals(place, dim_of(i)));
            result.dims[i] = choose_size(lands_here, shape->dims[axis], result.dims[i]);
        }
        place = dim_add(place, kept);
    }
    return call_name_sizes(c, &result, marks, shape->rank);
}

Shape shape_around(const Shape *shape, Dim axis) {
    Shape result = {.rank = 3};
    for (int i = 0; i < shape->rank; i++) {
        Dim is_here = dim_equals(axis, dim_of(i));
        Dim parts[] = {shape_product(shape, 0, i), shape->dims[i], shape_product(shape, i + 1, shape->rank)};
        for (int j = 0; j < result.rank; j++)
            result.dims[j] = choose_size(is_here, parts[j], result.dims[j]);
    }
    return result;
}
