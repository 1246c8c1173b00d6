#include "ir/magnitude.h"
#include "onnx/operators.h"
#include "onnx/ops/conversions.h"
#include "onnx/ops/window.h"

#include <float.h>

static Node *call_weights(const OnnxCall *c, int index) {
    int rank = rank_of(call_image(c, 0));
    return call_ranked(c, index, rank, rank);
}

// For a result with its channels last.
static Node *add_bias(const OnnxCall *c, Node *y, int index) {
    if (!call_optional(c, index))
        return y;
    return build_add(c->g, y, build_broadcast(c->g, call_ranked(c, index, 1, 1), &y->shape));
}

static Node *lower_conv(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_image(c, 0), *w = call_weights(c, 1);
    Sliding s = sliding_over(c, x, w->shape.dims + 2);
    Node *y =
        build_conv(g, channels_last(g, x), channels_last(g, w), &s.window, attr_count(c, "group"), false, s.positions);
    return channels_first(g, add_bias(c, y, 2));
}

static void fit_transposed(const OnnxCall *c, Sliding *s, const Dim *input) {
    int rank = s->window.rank;
    int64_t extra[MAX_WINDOW_RANK];
    attr_per_axis(c, "output_padding", rank, 0, 0, extra);
    IntList wanted = attr_ints(c, "output_shape");
    if (wanted.count > 0 && wanted.count != rank && wanted.count != rank + 2)
        call_fail(c, "attribute \"output_shape\" has %d values, but needs %d", wanted.count, rank);
    for (int i = 0; i < rank; i++) {
        int64_t stride = s->window.stride[i];
        Dim full = dim_add(dim_times(dim_plus(input[i], -1), stride), dim_plus(window_span(&s->window, i), extra[i]));
        if (wanted.count == 0 && s->auto_pad < PADS_SAME_UPPER) {
            s->positions[i] = dim_sub(full, dim_add(s->window.before[i], s->after[i]));
            continue;
        }
        s->positions[i] = wanted.count ? dim_of(wanted.items[wanted.count - rank + i]) : dim_times(input[i], stride);
        Dim trimmed = dim_max(dim_sub(full, s->positions[i]), dim_of(0));
        s->window.before[i] = dim_div(dim_plus(trimmed, s->auto_pad != PADS_SAME_UPPER), dim_of(2));
    }
}

// Adds each input pixel's products into its window, as the operator is defined. The usual way gathers instead, and
// multiplies the weights by zero where no pixel lies, which is wrong for a weight that is not finite.
static Node *scatter_windows(Graph *g, Node *x, Node *w, const Sliding *s, Dim groups) {
    const int rank = s->window.rank;
    const Dim one = dim_of(1), channels = size_of(w, rank + 1), filters = size_of(w, 0), batch = size_of(x, 0);
    const Dim taps = shape_product(&w->shape, 1, rank + 1), pixels = shape_product(&x->shape, 1, rank + 1);
    Shape terms = SHAPE(batch), whole = terms;
    terms.rank = 2 * rank + 2;
    terms.dims[2 * rank + 1] = filters;
    Dim before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    for (int i = 0; i < rank; i++) {
        terms.dims[1 + i] = size_of(x, 1 + i);
        terms.dims[1 + rank + i] = size_of(w, 1 + i);
        shape_append(&whole, dim_add(dim_times(size_of(x, 1 + i), s->window.stride[i]), window_span(&s->window, i)));
        before[1 + i] = dim_negated(s->window.before[i]);
        after[1 + i] = dim_sub(dim_add(s->positions[i], s->window.before[i]), whole.dims[1 + i]);
    }
    shape_append(&whole, filters);
    x = build_reshape(g, emit_widen(g, x), &SHAPE(batch, pixels, one, groups, one, channels));
    w = build_move_axis(g, build_reshape(g, w, &SHAPE(groups, dim_div(filters, groups), taps, channels)), 2, 0);
    Node *products = build_reshape(g, build_reduce(g, build_mul(g, x, w), COMBINE_SUM, axis_bit(5)), &terms);
    Node *indices[MAX_RANK] = {build_iota(g, &terms, 0)};
    for (int i = 0; i < rank; i++)
        indices[1 + i] = build_add(g, emit_times(g, build_iota(g, &terms, 1 + i), (double)s->window.stride[i]),
                                   emit_times(g, build_iota(g, &terms, 1 + rank + i), (double)s->window.dilation[i]));
    indices[1 + rank] = build_iota(g, &terms, 2 * rank + 1);
    Node *y = build_scatter(g, emit_filled(g, x->dtype, &whole, 0), products, indices, COMBINE_SUM, INDEX_TRUSTED);
    return build_pad(g, y, before, after, build_float(g, y->dtype, 0));
}

static Node *lower_conv_transpose(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_image(c, 0), *w = call_weights(c, 1);
    Sliding s = sliding_read(c, rank_of(x) - 2, w->shape.dims + 2);
    fit_transposed(c, &s, x->shape.dims + 2);
    const bool is_finite = !w->is_constant || !dtype_is_float(w->dtype) || constant_within(g, w, 0, DBL_MAX);
    // From [C, O / groups, window...] to [O, window..., C / groups].
    Dim groups = dim_of(attr_count(c, "group")), filters = dim_mul(groups, size_of(w, 1));
    Dim channels = call_divide(c, size_of(w, 0), groups, "the channels must be a multiple of the groups");
    w = emit_regroup(g, channels_last(g, emit_regroup(g, w, 0, 1, &SHAPE(groups, channels))), 0, 2, &SHAPE(filters));
    Node *y = build_conv(g, channels_last(g, x), w, &s.window, groups.constant, true, s.positions);
    if (!is_finite && 2 * rank_of(x) - 2 <= MAX_RANK)
        y = build_cast(g, scatter_windows(g, channels_last(g, x), w, &s, groups), y->dtype);
    return channels_first(g, add_bias(c, y, 2));
}

// A scale or zero point, for all the filters or for each.
static Node *filter_parameter(const OnnxCall *c, int index, DType dtype) {
    Node *p = collapse_zeros(c->g, call_optional(c, index));
    if (!p || dim_is(shape_elements(&p->shape), 1))
        return p ? build_cast(c->g, emit_scalar(c->g, p), dtype) : call_scalar(c, index, dtype, 0);
    return build_cast(c->g, call_ranked(c, index, 1, 1), dtype);
}

// The int32 sums, with channels last. The convolution itself is of the 8-bit operands, padded with the zero point:
// (x - zx) * (w - zw) = x * w - zw (x * 1) - zx sum(w - zw).
static Node *integer_conv(const OnnxCall *c, int x_zero_index, int w_index, int w_zero_index) {
    Graph *g = c->g;
    Node *x = call_image(c, 0), *w = call_weights(c, w_index);
    if (dtype_accumulator(x->dtype) != KILN_INT32 || dtype_size(x->dtype) != 1)
        call_fail(c, "the operands must be 8-bit integers, but are %s", dtype_name(x->dtype));
    Sliding s = sliding_over(c, x, w->shape.dims + 2);
    Node *x_zero = call_scalar(c, x_zero_index, x->dtype, 0), *w_zero = filter_parameter(c, w_zero_index, KILN_INT32);
    int rank = rank_of(x);
    int64_t groups = attr_count(c, "group");
    x = channels_last(g, x);
    w = channels_last(g, w);
    for (int i = 0; i < s.window.rank && !constant_is(x_zero, 0); i++) {
        x = build_pad_axis(g, x, 1 + i, s.window.before[i], s.after[i], x_zero);
        s.window.before[i] = dim_of(0);
    }
    Node *y = build_conv(g, x, w, &s.window, groups, false, s.positions);
    if (!constant_is(w_zero, 0)) {
        Shape each_group = w->shape;
        each_group.dims[0] = dim_of(groups);
        Node *sums = build_conv(g, x, emit_filled(g, w->dtype, &each_group, 1), &s.window, groups, false, s.positions);
        sums = emit_repeat(g, sums, rank - 1, dim_div(size_of(w, 0), dim_of(groups)));
        y = build_sub(g, y, build_mul(g, sums, w_zero));
    }
    if (!constant_is(x_zero, 0)) {
        Node *centered = build_sub(g, build_cast(g, w, KILN_INT32), emit_align(g, w_zero, 0, rank));
        Node *sums = emit_reduce_away(g, centered, COMBINE_SUM, axis_range(1, rank));
        y = build_sub(g, y, build_mul(g, sums, build_cast(g, x_zero, KILN_INT32)));
    }
    return y;
}

static Node *lower_conv_integer(const OnnxCall *c) { return channels_first(c->g, integer_conv(c, 2, 1, 3)); }

static Node *lower_quantized_conv(const OnnxCall *c) {
    enum { X, X_SCALE, X_ZERO, W, W_SCALE, W_ZERO, Y_SCALE, Y_ZERO, BIAS };
    Graph *g = c->g;
    call_float(c, X_SCALE);
    call_float(c, W_SCALE);
    call_float(c, Y_SCALE);
    Node *sums = add_bias(c, integer_conv(c, X_ZERO, W, W_ZERO), BIAS);
    Node *scale = build_mul(g, call_scalar(c, X_SCALE, KILN_FLOAT32, 1), filter_parameter(c, W_SCALE, KILN_FLOAT32));
    Node *zero = emit_scalar(g, call_input(c, Y_ZERO));
    return channels_first(g, emit_quantize(g, emit_dequantize(g, sums, scale, NULL),
                                           call_scalar(c, Y_SCALE, KILN_FLOAT32, 1), zero, zero->dtype));
}

// Adds each block's elements back to where a sliding window would have taken them from.
static Node *lower_col2im(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_ranked(c, 0, 3, 3);
    Shape image = call_shape(c, call_values(c, 1, NULL, 0)), block = call_shape(c, call_values(c, 2, NULL, 1));
    if (image.rank != block.rank)
        call_fail(c, "the image has %d axes, but the block has %d", image.rank, block.rank);
    Dim ones[MAX_RANK];
    for (int i = 0; i < MAX_RANK; i++)
        ones[i] = dim_of(1);
    Sliding s = sliding_read(c, image.rank, ones); // the block's size may be dynamic, so the taps are made here
    Dim channels =
        call_divide(c, size_of(x, 1), shape_elements(&block), "the rows must be a multiple of the block's area");
    Shape padded = SHAPE(size_of(x, 0), channels), columns = padded;
    int rank = image.rank;
    columns.rank = 2 + 2 * rank;
    for (int i = 0; i < rank; i++) {
        shape_append(&padded, dim_add(image.dims[i], dim_add(s.window.before[i], s.after[i])));
        Dim room =
            dim_sub(dim_plus(padded.dims[2 + i], -1), dim_times(dim_plus(block.dims[i], -1), s.window.dilation[i]));
        columns.dims[2 + i] = block.dims[i];
        columns.dims[2 + rank + i] = dim_max(dim_plus(dim_div(room, dim_of(s.window.stride[i])), 1), dim_of(0));
    }
    Node *indices[MAX_RANK] = {build_iota(g, &columns, 0), build_iota(g, &columns, 1)};
    for (int i = 0; i < rank; i++)
        indices[2 + i] = build_add(g, emit_times(g, build_iota(g, &columns, 2 + i), (double)s.window.dilation[i]),
                                   emit_times(g, build_iota(g, &columns, 2 + rank + i), (double)s.window.stride[i]));
    Node *y = build_scatter(g, emit_filled(g, x->dtype, &padded, 0), build_reshape(g, x, &columns), indices,
                            COMBINE_SUM, INDEX_TRUSTED);
    for (int i = 0; i < rank; i++)
        y = build_slice_axis(g, y, 2 + i, s.window.before[i], image.dims[i]);
    return y;
}

static const OnnxRule rules[] = {
    {"Col2Im", 18, {3, 3}, lower_col2im},
    {"Conv", 1, {2, 3}, lower_conv},
    {"ConvInteger", 10, {2, 4}, lower_conv_integer},
    {"ConvTranspose", 1, {2, 3}, lower_conv_transpose},
    {"QLinearConv", 10, {8, 9}, lower_quantized_conv},
};

const OnnxFamily onnx_convolutions = {"Convolutions", rules, COUNT(rules)};
