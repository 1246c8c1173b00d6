#include "onnx/operators.h"

// No tensor is this long.
#define FAR_AWAY (INT64_C(1) << 48)

// Positions such as INT64_MAX just mean "to the end", and would overflow.
static Dim within_reach(Dim value) { return dim_max(dim_min(value, dim_of(FAR_AWAY)), dim_of(-FAR_AWAY)); }

// A start or an end, counted from the front and kept within `low` .. `high`.
static Dim slice_bound(const OnnxCall *c, Dim value, Dim size, Dim low, Dim high) {
    if (dim_is(value, FAR_AWAY) || dim_same(value, high))
        return high;
    if (dim_is(value, -FAR_AWAY))
        return low;
    Dim negative = call_is_negative(c, value);
    if (dim_is(negative, 0))
        return dim_is(value, 0) && dim_same(high, size) ? value : dim_min(value, high);
    if (dim_is(negative, 1))
        return dim_max(dim_add(value, size), low);
    return dim_min(dim_max(dim_add(value, dim_mul(negative, size)), low), high);
}

// Sets the first position, and returns how many there are.
static Dim slice_range(const OnnxCall *c, Dim size, Dim *start, Dim end, Dim step) {
    graph_require(c->g, dim_not(dim_equals(step, dim_of(0))), "a step must differ from zero", step, dim_of(0));
    Dim backward = dim_less(step, dim_of(0)), high = dim_sub(size, backward);
    *start = slice_bound(c, *start, size, dim_of(0), high);
    end = slice_bound(c, end, size, dim_times(backward, -1), high);
    if (dim_is(*start, 0) && dim_is(backward, 0))
        return dim_div_up(end, step);
    Dim count = dim_max(dim_div_up(dim_sub(end, *start), step), dim_of(0));
    // Going backward over an empty axis, the start has nowhere to be.
    return dim_is(backward, 0) ? count : dim_min(count, size);
}

static DimList slice_argument(const OnnxCall *c, int index, const char *attribute) {
    DimList list = call_values(c, index, attribute, INT64_MIN);
    Dim *items = NEW_ARRAY(c->im->arena, Dim, list.count);
    for (int i = 0; i < list.count; i++) {
        Dim value = list.items[i];
        bool is_raw = dim_is_constant(value) || (dim_as_symbol(value) && dim_lower_bound(value) < 0);
        items[i] = is_raw ? within_reach(value) : value;
    }
    return (DimList){items, list.count};
}

static Node *lower_slice(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_input(c, 0);
    int rank = rank_of(x);
    Dim start[MAX_RANK], end[MAX_RANK], step[MAX_RANK];
    for (int axis = 0; axis < rank; axis++) {
        start[axis] = dim_of(0);
        end[axis] = dim_of(FAR_AWAY);
        step[axis] = dim_of(1);
    }
    DimList axes = call_values(c, 3, "axes", INT64_MIN), steps = slice_argument(c, 4, NULL);
    call_spread(c, axes, slice_argument(c, 1, "starts"), rank, start);
    call_spread(c, axes, slice_argument(c, 2, "ends"), rank, end);
    if (steps.count)
        call_spread(c, axes, steps, rank, step);
    Shape shape = x->shape;
    int64_t fixed_step[MAX_RANK];
    for (int axis = 0; axis < rank; axis++) {
        Dim count = shape.dims[axis] = slice_range(c, size_of(x, axis), &start[axis], end[axis], step[axis]);
        fixed_step[axis] = dim_is_constant(step[axis]) && !dim_is(count, 1) ? step[axis].constant : 1;
        if (dim_is_constant(step[axis]))
            continue;
        Node *offsets = build_mul(g, emit_positions(g, count, 0, 1), emit_index(g, step[axis]));
        x = build_take(g, x, build_add(g, offsets, emit_index(g, start[axis])), axis, INDEX_TRUSTED);
        start[axis] = dim_of(0);
    }
    return build_slice(g, x, start, fixed_step, &shape);
}

static Node *lower_concat(const OnnxCall *c) {
    Node **pieces = NEW_ARRAY(c->im->arena, Node *, c->n_in);
    int count = 0, rank = 0;
    for (int i = 0; i < c->n_in; i++)
        rank = (int)max_i64(rank, rank_of(call_input(c, i)));
    // PyTorch lets an empty vector be joined to anything, and its exports rely on that.
    for (int i = 0; i < c->n_in; i++) {
        Node *piece = call_input(c, i);
        if (rank == 1 || rank_of(piece) != 1 || !dim_is(size_of(piece, 0), 0))
            pieces[count++] = piece;
    }
    return build_concat(c->g, pieces, count, attr_axis(c, 1, rank));
}

static Node *lower_split(const OnnxCall *c) {
    Node *x = call_input(c, 0);
    int axis = attr_axis(c, 0, rank_of(x));
    DimList listed = call_values(c, 1, "split", 0);
    if (listed.count && listed.count != c->n_out)
        call_fail(c, "it has %d sizes for %d outputs", listed.count, c->n_out);
    Dim size = size_of(x, axis), share = dim_div_up(size, dim_of(c->n_out)), start = dim_of(0);
    for (int i = 0; i < c->n_out; i++) {
        bool takes_rest = i == c->n_out - 1 && c->opset >= 18;
        Dim count = listed.count ? listed.items[i] : takes_rest ? dim_sub(size, start) : share;
        Dim end = dim_add(start, call_shape(c, (DimList){&count, 1}).dims[0]);
        graph_require(c->g, i == c->n_out - 1 ? dim_equals(end, size) : dim_less_equal(end, size),
                      "the sum of the parts and the size of the axis must be equal", end, size);
        call_give(c, i, build_slice_axis(c->g, x, axis, start, count));
        start = end;
    }
    return NULL;
}

typedef enum { PAD_CONSTANT, PAD_REFLECT, PAD_EDGE, PAD_WRAP } PadMode;

// For each position of the padded axis, the one that it copies.
static Node *padded_positions(Graph *g, PadMode mode, Dim size, Dim before, Dim after) {
    Node *positions = emit_positions(g, dim_add(size, dim_add(before, after)), 0, 1);
    if (mode == PAD_EDGE)
        return emit_clamp_index(g, build_sub(g, positions, emit_index(g, before)), size);
    Dim last = dim_plus(size, -1), period = mode == PAD_WRAP ? size : dim_max(dim_times(last, 2), dim_of(1));
    Node *phase = build_add(g, positions, emit_index(g, dim_mod(dim_times(before, -1), period)));
    phase = build_binary(g, MAP_REM, phase, emit_index(g, period));
    return mode == PAD_WRAP ? phase : emit_min(g, phase, build_sub(g, emit_index(g, period), phase));
}

static Node *lower_pad(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_input(c, 0);
    int rank = rank_of(x);
    DimList pads = call_values(c, 1, "pads", -FAR_AWAY), axes = call_values(c, 3, NULL, INT64_MIN);
    int count = axes.count || (call_optional(c, 3) && !pads.count) ? axes.count : rank;
    if (pads.count != 2 * count)
        call_fail(c, "it has %d pads, but needs two for each of %d axes", pads.count, count);
    Dim before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    call_spread(c, axes, (DimList){pads.items, count}, rank, before);
    call_spread(c, axes, (DimList){pads.items + count, count}, rank, after);
    PadMode mode = attr_choice(c, "mode", CHOICES("constant", "reflect", "edge", "wrap"));
    Node *fill = call_scalar(c, 2, x->dtype, attr_float(c, "value", 0));
    if (mode == PAD_CONSTANT)
        return build_pad(g, x, before, after, fill);
    for (int axis = 0; axis < rank; axis++) {
        // Cropping comes first, so what is copied is what remains.
        Dim zero = dim_of(0), front = dim_max(before[axis], zero), back = dim_max(after[axis], zero);
        x = build_pad_axis(g, x, axis, dim_min(before[axis], zero), dim_min(after[axis], zero), fill);
        if (dim_is(front, 0) && dim_is(back, 0))
            continue;
        Dim size = size_of(x, axis), added = dim_add(front, back);
        graph_require(g, dim_less_equal(dim_min(added, dim_of(1)), size),
                      "a size must be above zero if it has padding that copies", size, added);
        x = build_take(g, x, padded_positions(g, mode, size, front, back), axis, INDEX_TRUSTED);
    }
    return x;
}

static Node *lower_center_crop_pad(const OnnxCall *c) {
    Node *x = call_input(c, 0);
    Shape shape = x->shape;
    call_spread(c, call_values(c, 2, "axes", 0), call_values(c, 1, NULL, 0), shape.rank, shape.dims);
    Dim before[MAX_RANK], after[MAX_RANK];
    for (int axis = 0; axis < shape.rank; axis++) {
        Dim growth = dim_sub(shape.dims[axis], size_of(x, axis));
        before[axis] = dim_div(dim_add(growth, dim_less(growth, dim_of(0))), dim_of(2));
        after[axis] = dim_sub(growth, before[axis]);
    }
    return build_pad(c->g, x, before, after, emit_number(c->g, x, 0));
}

static Node *lower_trilu(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_ranked(c, 0, 2, MAX_RANK), *diagonal = call_scalar(c, 1, KILN_INT64, 0);
    Node *offset = build_sub(g, emit_positions(g, size_of(x, -1), 1, 2), emit_positions(g, size_of(x, -2), 0, 2));
    Node *kept = attr_int(c, "upper", 1) ? emit_at_most(g, diagonal, offset) : emit_at_most(g, offset, diagonal);
    return emit_where(g, kept, x, 0);
}

static Node *lower_reverse_sequence(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_ranked(c, 0, 2, MAX_RANK);
    int rank = rank_of(x), time = call_axis(c, attr_int(c, "time_axis", 0), rank);
    Node *lengths = emit_align(g, call_indices(c, 1), call_axis(c, attr_int(c, "batch_axis", 1), rank), rank);
    Node *steps = build_iota(g, &x->shape, time);
    Node *sources =
        build_select(g, emit_less(g, steps, lengths), build_sub(g, emit_plus(g, lengths, -1), steps), steps);
    return emit_take_along(g, x, sources, time, INDEX_CHECKED);
}

static const OnnxRule rules[] = {
    {"CenterCropPad", 18, {2, 2}, lower_center_crop_pad},
    {"Concat", 1, {1, ANY_NUMBER}, lower_concat},
    {"Pad", 2, {1, 1}, lower_pad},
    {"Pad", 11, {2, 3}, lower_pad},
    {"Pad", 18, {2, 4}, lower_pad},
    {"ReverseSequence", 10, {2, 2}, lower_reverse_sequence},
    {"Slice", 1, {1, 1}, lower_slice},
    {"Slice", 10, {3, 5}, lower_slice},
    {"Split", 2, {1, 1}, lower_split},
    {"Split", 13, {1, 2}, lower_split},
    {"Trilu", 14, {1, 2}, lower_trilu},
};

const OnnxFamily onnx_slices = {"Slicing and joining", rules, COUNT(rules)};
