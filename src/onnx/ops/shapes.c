#include "onnx/operators.h"
#include "onnx/ops/control.h"

static Node *lower_identity(const OnnxCall *c) {
    if (c->n_out > 0)
        c->out[0] = c->in[0];
    return NULL;
}

static int clamp_axis(int64_t axis, int rank) { return (int)min_i64(max_i64(axis < 0 ? axis + rank : axis, 0), rank); }

static Node *lower_shape(const OnnxCall *c) {
    const Shape *shape = &call_input(c, 0)->shape;
    int start = clamp_axis(attr_int(c, "start", 0), shape->rank);
    int end = clamp_axis(attr_int(c, "end", shape->rank), shape->rank);
    for (int axis = start; axis < end; axis++)
        call_note_size(c, shape->dims[axis]);
    return build_dims(c->g, KILN_INT64, &SHAPE(dim_of(max_i64(end - start, 0))), shape->dims + start);
}

static Node *lower_size(const OnnxCall *c) { return emit_index(c->g, shape_elements(&call_input(c, 0)->shape)); }

static bool may_be_negative(const void *unused, const Atom *atom) {
    (void)unused;
    return atom->kind == ATOM_SYMBOL && atom->symbol->min < 0;
}

static bool is_run_of_axes(const Shape *shape, Dim size) {
    for (int from = 0; from < shape->rank; from++) {
        Dim product = dim_of(1);
        for (int axis = from; axis < shape->rank; axis++)
            if (dim_same(product = dim_mul(product, shape->dims[axis]), size))
                return true;
    }
    return false;
}

// Whether a size in a Reshape may turn out to be one of the codes 0 and -1. Products and quotients of the sizes of
// tensors stand for themselves: where one is 0, the tensor is empty. A choice or a difference may be a code.
static bool may_be_code(const OnnxCall *c, Dim size, bool has_minus_one) {
    const bool found = dim_is_constant(size) || dim_any(size, may_be_negative, NULL);
    if (found || call_is_noted_size(c, size))
        return found;
    bool chooses = false, is_sum = true;
    for (int i = 0; i < size.poly->n_terms; i++) {
        const Term *term = &size.poly->terms[i];
        is_sum &= term->n_factors == 1 && term->factors[0]->kind != ATOM_DIV;
        for (int j = 0; j < term->n_factors; j++)
            chooses |= term->factors[j]->kind == ATOM_NEGATIVE || term->factors[j]->kind == ATOM_ZERO;
    }
    const bool may_be_minus_one = !has_minus_one && dim_lower_bound(size) < 0 && (is_sum || dim_typical(size) < 0);
    return (chooses || may_be_minus_one) && !is_run_of_axes(&call_input(c, 0)->shape, size);
}

// The size that -1 stands for. Sizes that both shapes have are left out, so that it stays right when one of them is 0.
static Dim remaining_size(const Shape *before, const Shape *others) {
    Shape left = *before;
    Dim divisor = dim_of(1);
    for (int i = 0; i < others->rank; i++) {
        int match = 0;
        while (match < left.rank && !dim_same(left.dims[match], others->dims[i]))
            match++;
        if (match < left.rank)
            left.dims[match] = dim_of(1);
        else
            divisor = dim_mul(divisor, others->dims[i]);
    }
    return dim_div(shape_elements(&left), divisor);
}

static Node *lower_reshape(const OnnxCall *c) {
    Node *x = call_input(c, 0);
    DimList sizes = call_values(c, 1, "shape", -1);
    if (sizes.count > KILN_MAX_RANK)
        graph_fail(c->g, KILN_UNSUPPORTED, "the new shape has rank %d; Kiln's limit is %d", sizes.count, KILN_MAX_RANK);
    bool zero_copies = !attr_int(c, "allowzero", 0);
    Shape shape = {.rank = sizes.count};
    Dim inferred[MAX_RANK], n_inferred = dim_of(0);
    bool has_minus_one = false;
    for (int i = 0; i < shape.rank; i++)
        has_minus_one |= dim_is(sizes.items[i], -1);
    for (int i = 0; i < shape.rank; i++) {
        Dim size = sizes.items[i];
        bool is_open = may_be_code(c, size, has_minus_one);
        inferred[i] = is_open ? dim_equals(size, dim_of(-1)) : dim_of(0);
        if (is_open && zero_copies && i < rank_of(x))
            size = choose_size(dim_equals(size, dim_of(0)), size_of(x, i), size);
        shape.dims[i] = choose_size(inferred[i], dim_of(1), size);
        n_inferred = dim_add(n_inferred, inferred[i]);
        graph_require(c->g, dim_max(inferred[i], dim_not(call_is_negative(c, sizes.items[i]))),
                      is_open ? "a size in a new shape must be at least -1"
                              : "a size that is computed from other sizes must be at least zero",
                      sizes.items[i], dim_of(-is_open));
    }
    graph_require(c->g, dim_less_equal(n_inferred, dim_of(1)), "the number of sizes that are -1 must be at most one",
                  n_inferred, dim_of(1));
    if (!dim_is(n_inferred, 0)) {
        Dim rest = remaining_size(&x->shape, &shape);
        for (int i = 0; i < shape.rank; i++)
            shape.dims[i] = choose_size(inferred[i], rest, shape.dims[i]);
    }
    if (dim_is(shape_elements(&x->shape), 0)) { // there is nothing to read, and so no positions to work out
        call_require_equal(c, shape_elements(&shape), dim_of(0), "the element counts before and after must be equal");
        return emit_filled(c->g, x->dtype, &shape, 0);
    }
    return build_reshape(c->g, x, &shape);
}

static Node *lower_flatten(const OnnxCall *c) {
    Node *x = call_input(c, 0);
    int rank = rank_of(x), axis = attr_int(c, "axis", 1) == rank ? rank : attr_axis(c, 1, rank);
    return build_reshape(c->g, x, &SHAPE(shape_product(&x->shape, 0, axis), shape_product(&x->shape, axis, rank)));
}

static void mark_distinct_axes(const OnnxCall *c, DimList axes, int rank, Dim *marks) {
    call_mark_axes(c, axes, rank, marks);
    Dim marked = dim_of(0);
    for (int axis = 0; axis < rank; axis++)
        marked = dim_add(marked, marks[axis]);
    call_require_equal(c, marked, dim_of(axes.count), "the numbers of distinct axes and of listed ones must be equal");
}

// The last axis whose size may or may not be 1, or -1.
static int undecided_axis(const Node *x) {
    int axis = rank_of(x) - 1;
    while (axis >= 0 && dim_is_constant(dim_equals(size_of(x, axis), dim_of(1))))
        axis--;
    return axis;
}

// The rank is fixed when building. So `drops` says whether the undecided axis goes, and any other dynamic size goes
// only if the engine is tuned for its being 1.
static Node *squeeze_ones(const OnnxCall *c, bool drops) {
    Node *x = call_input(c, 0);
    Axes axes = 0;
    for (int axis = 0; axis < rank_of(x); axis++) {
        const Dim size = size_of(x, axis), is_one = dim_equals(size, dim_of(1));
        const bool goes = axis == undecided_axis(x) ? drops : dim_typical(is_one);
        axes |= goes ? axis_bit(axis) : 0;
        graph_require(c->g, dim_equals(is_one, dim_of(goes)),
                      goes ? "without a list of axes the rank would change, so this engine needs a size to equal 1"
                           : "without a list of axes the rank would change, so this engine needs a size to differ "
                             "from 1, unless its profile is tuned for that",
                      size, dim_of(1));
    }
    return build_squeeze(c->g, x, axes);
}

static Node *squeeze_without_axes(const OnnxCall *c) {
    const Node *x = call_input(c, 0);
    const int axis = undecided_axis(x);
    if (axis < 0)
        return squeeze_ones(c, false);
    const Dim is_one = dim_equals(size_of(x, axis), dim_of(1));
    // Outputs are declared with the ranks of the export's example, whose batch is often 1.
    const bool follows_declaration = axis > 0 && c->im->tensors.source->n_ranges == 0;
    return lower_either(c, is_one, squeeze_ones, follows_declaration) ? NULL : squeeze_ones(c, dim_typical(is_one));
}

static Node *lower_squeeze(const OnnxCall *c) {
    Node *x = call_input(c, 0);
    DimList axes = call_values(c, 1, "axes", INT64_MIN);
    Dim marks[MAX_RANK];
    int count = axes.count;
    if (count == 0)
        return squeeze_without_axes(c);
    if (count > rank_of(x))
        call_fail(c, "it lists %d axes of a tensor of rank %d", count, rank_of(x));
    mark_distinct_axes(c, axes, rank_of(x), marks);
    for (int axis = 0; axis < rank_of(x); axis++)
        graph_require(c->g, dim_less_equal(marks[axis], dim_equals(size_of(x, axis), dim_of(1))),
                      "a squeezed size must equal one", size_of(x, axis), dim_of(1));
    Shape shape = shape_without_marked(c, &x->shape, marks, count);
    return build_reshape(c->g, x, &shape);
}

static Node *lower_unsqueeze(const OnnxCall *c) {
    Node *x = call_input(c, 0);
    DimList axes = call_values(c, 1, "axes", INT64_MIN);
    Shape shape = {.rank = rank_of(x) + axes.count};
    if (shape.rank > KILN_MAX_RANK)
        graph_fail(c->g, KILN_UNSUPPORTED, "the result has rank %d; Kiln's limit is %d", shape.rank, KILN_MAX_RANK);
    Dim marks[MAX_RANK], source = dim_of(0);
    mark_distinct_axes(c, axes, shape.rank, marks);
    for (int axis = 0; axis < shape.rank; axis++) {
        Dim size = dim_of(0);
        for (int i = 0; i < rank_of(x) && i <= axis; i++)
            size = choose_size(dim_equals(source, dim_of(i)), size_of(x, i), size);
        shape.dims[axis] = choose_size(marks[axis], dim_of(1), size);
        source = dim_add(source, dim_not(marks[axis]));
    }
    shape = call_name_sizes(c, &shape, marks, shape.rank);
    return build_reshape(c->g, x, &shape);
}

static Node *lower_transpose(const OnnxCall *c) {
    Node *x = call_input(c, 0);
    IntList listed = attr_ints(c, "perm");
    int rank = rank_of(x), permutation[MAX_RANK];
    if (listed.count && listed.count != rank)
        call_fail(c, "perm has %d axes, but the input has rank %d", listed.count, rank);
    for (int axis = 0; axis < rank; axis++)
        permutation[axis] = listed.count ? call_axis(c, listed.items[axis], rank) : rank - 1 - axis;
    return build_transpose(c->g, x, permutation);
}

static Node *lower_expand(const OnnxCall *c) {
    Node *x = call_input(c, 0);
    Shape wanted = call_shape(c, call_values(c, 1, NULL, 0)), shape = build_common_shape(c->g, &x->shape, &wanted);
    return build_broadcast(c->g, x, &shape);
}

static Node *lower_tile(const OnnxCall *c) {
    Graph *g = c->g;
    Node *y = call_input(c, 0);
    Shape repeats = call_shape(c, call_values(c, 1, NULL, 0));
    if (repeats.rank != rank_of(y))
        call_fail(c, "it has %d repeats for a tensor of rank %d", repeats.rank, rank_of(y));
    for (int axis = 0; axis < repeats.rank; axis++) {
        Dim size = size_of(y, axis);
        Node *copies = emit_regroup(g, y, axis, axis + 1, &SHAPE(dim_of(1), size));
        Shape shape = copies->shape;
        shape.dims[axis] = repeats.dims[axis];
        y = emit_regroup(g, build_broadcast(g, copies, &shape), axis, axis + 2,
                         &SHAPE(dim_mul(shape.dims[axis], size)));
    }
    return y;
}

static bool channel_is_outermost(const OnnxCall *c) { return attr_choice(c, "mode", CHOICES("DCR", "CRD")); }

static Node *lower_depth_to_space(const OnnxCall *c) {
    static const int from_dcr[] = {0, 3, 4, 1, 5, 2}, from_crd[] = {0, 1, 4, 2, 5, 3};
    Node *x = call_ranked(c, 0, 4, 4);
    Dim block = dim_of(attr_positive(c, "blocksize"));
    Dim channels =
        call_divide(c, size_of(x, 1), dim_mul(block, block), "the channels must be a multiple of the block's area");
    bool crd = channel_is_outermost(c);
    Node *split = emit_regroup(c->g, x, 1, 2, crd ? &SHAPE(channels, block, block) : &SHAPE(block, block, channels));
    return emit_regroup(c->g, build_transpose(c->g, split, crd ? from_crd : from_dcr), 2, rank_of(split),
                        &SHAPE(dim_mul(size_of(x, 2), block), dim_mul(size_of(x, 3), block)));
}

static Node *lower_space_to_depth(const OnnxCall *c) {
    static const int to_dcr[] = {0, 3, 5, 1, 2, 4}, to_crd[] = {0, 1, 3, 5, 2, 4};
    static const char rule[] = "the height and width must be multiples of the block size";
    Node *x = call_ranked(c, 0, 4, 4);
    Dim block = dim_of(attr_positive(c, "blocksize"));
    Dim height = call_divide(c, size_of(x, 2), block, rule), width = call_divide(c, size_of(x, 3), block, rule);
    Node *split = emit_regroup(c->g, x, 2, 4, &SHAPE(height, block, width, block));
    return emit_regroup(c->g, build_transpose(c->g, split, channel_is_outermost(c) ? to_crd : to_dcr), 1, 4,
                        &SHAPE(dim_mul(size_of(x, 1), dim_mul(block, block))));
}

static const OnnxRule rules[] = {
    {"DepthToSpace", 1, {1, 1}, lower_depth_to_space},
    {"Expand", 8, {2, 2}, lower_expand},
    {"Flatten", 1, {1, 1}, lower_flatten},
    {"Identity", 1, {1, 1}, lower_identity},
    {"Reshape", 1, {1, 1}, lower_reshape},
    {"Reshape", 5, {2, 2}, lower_reshape},
    {"Shape", 1, {1, 1}, lower_shape},
    {"Size", 1, {1, 1}, lower_size},
    {"SpaceToDepth", 1, {1, 1}, lower_space_to_depth},
    {"Squeeze", 1, {1, 1}, lower_squeeze},
    {"Squeeze", 13, {1, 2}, lower_squeeze, .note = "Without axes, see [shapes](#shapes)."},
    {"Tile", 6, {2, 2}, lower_tile},
    {"Transpose", 1, {1, 1}, lower_transpose},
    {"Unsqueeze", 1, {1, 1}, lower_unsqueeze},
    {"Unsqueeze", 13, {2, 2}, lower_unsqueeze},
};

const OnnxFamily onnx_shapes = {"Shapes", rules, COUNT(rules)};
