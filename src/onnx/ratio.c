#include "onnx/ratio.h"

#include "ir/fold.h"

enum {
    MAX_ELEMENTS = 64,
    MAX_VISITS = 128,        // for one element, so that the work stays linear in the size of the graph
    MAX_DENOMINATOR = 1024,  // of a float constant
    MAX_NUMERATOR = 1 << 24, // float32 holds every whole number up to this
    MAX_MULTIPLE = 1 << 8,   // of a size in float32, less its powers of two, which take no digits
    MAX_OFFSET = 1 << 16,
};

typedef struct {
    Dim numerator, denominator; // the denominator is never negative
    // The float is this ratio rounded once. That keeps its floor, but further arithmetic could not be followed.
    bool rounded;
} Ratio;

typedef struct {
    Graph *g;
    int visits;
} RatioSearch;

static Ratio whole(Dim value) { return (Ratio){value, dim_of(1)}; }

static bool is_small(const Node *node) {
    Dim count = shape_elements(&node->shape);
    return dim_is_constant(count) && count.constant <= MAX_ELEMENTS;
}

static bool constant_ratio(Graph *g, const Node *node, int64_t index, Ratio *ratio) {
    Scalar value = scalar_load(node->dtype, constant_data(g, node), index);
    if (!dtype_is_float(node->dtype)) {
        *ratio = whole(dim_of(value.i));
        return node->dtype != KILN_UINT64 || value.i >= 0;
    }
    for (int64_t denominator = 1; denominator <= MAX_DENOMINATOR; denominator *= 2) {
        double numerator = value.f * (double)denominator;
        if (numerator == floor(numerator) && fabs(numerator) <= MAX_NUMERATOR) {
            *ratio = (Ratio){dim_of((int64_t)numerator), dim_of(denominator)};
            return true;
        }
    }
    return false;
}

static Dim ratio_floor(Ratio a) { return dim_div(a.numerator, a.denominator); }

static Dim ratio_ceiling(Ratio a) { return dim_div_up(a.numerator, a.denominator); }

static Dim ratio_truncate(Ratio a) {
    return dim_select(dim_less(a.numerator, dim_of(0)), ratio_ceiling(a), ratio_floor(a));
}

static bool is_power_of_two(Dim a) { return dim_is_constant(a) && a.constant > 0 && !(a.constant & (a.constant - 1)); }

// Whether float32 holds each of its numbers, which also keeps a product of two from overflowing.
static bool is_moderate(Dim a) {
    for (int i = 0; a.poly && i < a.poly->n_terms; i++)
        if (!is_moderate(dim_of(a.poly->terms[i].coefficient)))
            return false;
    return a.constant >= -MAX_NUMERATOR && a.constant <= MAX_NUMERATOR;
}

// Whether float32 has the digits for it, at every size that the profile allows or else at all but huge ones.
static bool is_exact_in_float32(Dim a) {
    if (dim_lower_bound(a) >= -MAX_NUMERATOR && dim_upper_bound(a) <= MAX_NUMERATOR)
        return true;
    const int64_t divisor = dim_divisor(a), unit = divisor & -divisor;
    for (int i = 0; a.poly && i < a.poly->n_terms; i++) {
        const Term *term = &a.poly->terms[i];
        if (llabs(term->coefficient / unit) > MAX_MULTIPLE)
            return false;
    }
    return llabs(a.constant / unit) <= MAX_OFFSET;
}

static bool unary_ratio(const Node *node, Ratio a, Ratio *ratio) {
    switch (node->attrs.map) {
    case MAP_FLOOR: *ratio = whole(ratio_floor(a)); return true;
    case MAP_CEIL: *ratio = whole(ratio_ceiling(a)); return true;
    case MAP_NEG: *ratio = (Ratio){dim_times(a.numerator, -1), a.denominator, a.rounded}; return true;
    case MAP_CAST:
        *ratio = dtype_is_float(node->dtype) ? a : whole(ratio_truncate(a));
        return node->dtype == KILN_FLOAT32 || node->dtype == KILN_FLOAT64 || node->dtype == KILN_INT64 ||
               node->dtype == KILN_INT32;
    default: return false;
    }
}

static bool binary_ratio(const Node *node, Ratio a, Ratio b, Ratio *ratio) {
    if (a.rounded || b.rounded)
        return false;
    Dim left = dim_mul(a.numerator, b.denominator), right = dim_mul(b.numerator, a.denominator);
    Dim common = dim_mul(a.denominator, b.denominator);
    switch (node->attrs.map) {
    case MAP_ADD: *ratio = (Ratio){dim_add(left, right), common}; return true;
    case MAP_SUB: *ratio = (Ratio){dim_sub(left, right), common}; return true;
    case MAP_MIN: *ratio = (Ratio){dim_min(left, right), common}; return true;
    case MAP_MAX: *ratio = (Ratio){dim_max(left, right), common}; return true;
    case MAP_MUL: *ratio = (Ratio){dim_mul(a.numerator, b.numerator), common}; return true;
    case MAP_EQUAL: *ratio = whole(dim_equals(left, right)); return true;
    case MAP_LESS: *ratio = whole(dim_less(left, right)); return true;
    case MAP_LESS_EQUAL: *ratio = whole(dim_less_equal(left, right)); return true;
    case MAP_DIV:
        *ratio = (Ratio){left, right, !is_power_of_two(right)};
        if (!dtype_is_float(node->dtype))
            *ratio = whole(ratio_truncate(*ratio));
        return dim_lower_bound(right) >= 0 && !dim_is(right, 0);
    default: return false;
    }
}

static bool search_ratio(RatioSearch *search, const Node *node, int64_t index, Ratio *ratio);

static bool map_ratio(RatioSearch *search, const Node *node, int64_t index, Ratio *ratio) {
    Ratio in[2];
    if (node->n_in > COUNT(in) || (node->dtype != KILN_BOOL && dtype_size(node->dtype) < (int)sizeof(float)))
        return false;
    for (int i = 0; i < node->n_in; i++)
        if (!search_ratio(search, node->in[i], index, &in[i]) || !is_moderate(in[i].numerator) ||
            !is_moderate(in[i].denominator))
            return false;
    if (!(node->n_in == 1 ? unary_ratio(node, in[0], ratio) : binary_ratio(node, in[0], in[1], ratio)))
        return false;
    // What wraps or rounds is left to the device.
    if (!dtype_is_float(node->dtype))
        return fits_without_wrapping(search->g, node->dtype, ratio->numerator);
    return node->dtype == KILN_FLOAT64 || is_exact_in_float32(ratio->numerator);
}

// Only views of vectors are followed.
static bool view_ratio(RatioSearch *search, const Node *node, int64_t index, Ratio *ratio) {
    const Node *source = node->in[0];
    if (node->op == OP_RESHAPE)
        return search_ratio(search, source, index, ratio);
    if (node->op == OP_BROADCAST)
        return dim_is(shape_elements(&source->shape), 1) && search_ratio(search, source, 0, ratio);
    if (source->shape.rank != 1)
        return false;
    if (node->op == OP_SLICE) {
        Dim start = node->attrs.slice.start[0];
        return dim_is_constant(start) &&
               search_ratio(search, source, start.constant + index * node->attrs.slice.step[0], ratio);
    }
    if (node->op == OP_GATHER) {
        Ratio at;
        return search_ratio(search, node->in[1], index, &at) && dim_is_constant(at.numerator) &&
               search_ratio(search, source, at.numerator.constant, ratio);
    }
    for (int i = 0; node->op == OP_CONCAT && i < node->n_in && is_small(node->in[i]); i++) {
        int64_t size = node->in[i]->shape.dims[0].constant;
        if (index < size)
            return search_ratio(search, node->in[i], index, ratio);
        index -= size;
    }
    return false;
}

static bool search_ratio(RatioSearch *search, const Node *node, int64_t index, Ratio *ratio) {
    if (++search->visits > MAX_VISITS || !is_small(node) || index < 0 || index >= shape_elements(&node->shape).constant)
        return false;
    if (node->op == OP_DIMS) {
        *ratio = whole(node->attrs.values[index]);
        return node->dtype != KILN_FLOAT32 || (is_moderate(ratio->numerator) && is_exact_in_float32(ratio->numerator));
    }
    if (node->is_constant)
        return constant_ratio(search->g, node, index, ratio);
    if (node->op == OP_MAP)
        return map_ratio(search, node, index, ratio);
    return op_has(node->op, IS_VIEW) && view_ratio(search, node, index, ratio);
}

bool known_integer(Graph *g, const Node *node, int64_t index, Dim *value) {
    Ratio ratio;
    if (!search_ratio(&(RatioSearch){g}, node, index, &ratio) || !dim_is_constant(ratio.denominator) ||
        dim_divisor(ratio.numerator) % ratio.denominator.constant != 0)
        return false;
    *value = ratio_floor(ratio);
    return true;
}

Node *fold_to_dims(Graph *g, Node *node) {
    if (node->is_constant || node->op == OP_DIMS || !is_small(node))
        return node;
    Dim values[MAX_ELEMENTS];
    for (int64_t i = 0; i < shape_elements(&node->shape).constant; i++)
        if (!known_integer(g, node, i, &values[i]))
            return node;
    return build_dims(g, node->dtype, &node->shape, values);
}
