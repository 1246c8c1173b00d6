// Small compositions of the builders that many operators share.
#pragma once

#include "ir/build.h"

static inline Axes axis_bit(int axis) { return (Axes)1 << axis; }
// Axes from .. to-1.
static inline Axes axis_range(int from, int to) { return from < to ? axis_bit(to) - axis_bit(from) : 0; }
static inline int rank_of(const Node *x) { return x->shape.rank; }
// A negative axis counts from the end.
static inline Dim size_of(const Node *x, int axis) { return x->shape.dims[axis < 0 ? axis + x->shape.rank : axis]; }

// A rank-0 operand for arithmetic with `like`.
Node *emit_number(Graph *g, const Node *like, double value);
Node *emit_filled(Graph *g, DType dtype, const Shape *shape, double value);
// A vector with a copy of the items.
Node *emit_list(Graph *g, DType dtype, const void *items, int count);
// In the type that it computes in, so that what is derived from it is not rounded when it is stored.
Node *emit_widen(Graph *g, Node *x);

static inline Node *emit_plus(Graph *g, Node *x, double value) { return build_binary_with(g, MAP_ADD, x, value); }
static inline Node *emit_times(Graph *g, Node *x, double value) { return build_binary_with(g, MAP_MUL, x, value); }
static inline Node *emit_less(Graph *g, Node *a, Node *b) { return build_binary(g, MAP_LESS, a, b); }
static inline Node *emit_at_most(Graph *g, Node *a, Node *b) { return build_binary(g, MAP_LESS_EQUAL, a, b); }
static inline Node *emit_equal(Graph *g, Node *a, Node *b) { return build_binary(g, MAP_EQUAL, a, b); }
static inline Node *emit_and(Graph *g, Node *a, Node *b) { return build_binary(g, MAP_AND, a, b); }
static inline Node *emit_or(Graph *g, Node *a, Node *b) { return build_binary(g, MAP_OR, a, b); }
static inline Node *emit_not(Graph *g, Node *x) { return build_unary(g, MAP_NOT, x); }
static inline Node *emit_min(Graph *g, Node *a, Node *b) { return build_binary(g, MAP_MIN, a, b); }
static inline Node *emit_max(Graph *g, Node *a, Node *b) { return build_binary(g, MAP_MAX, a, b); }
static inline Node *emit_index(Graph *g, Dim value) { return build_dim(g, KILN_INT64, value); }
Node *emit_is_negative(Graph *g, Node *x);
Node *emit_is_positive(Graph *g, Node *x);
Node *emit_one_minus(Graph *g, Node *x);
Node *emit_clamp(Graph *g, Node *x, double low, double high);
// x where the condition holds, and `otherwise` elsewhere.
Node *emit_where(Graph *g, Node *condition, Node *x, double otherwise);
// The remainder with the divisor's sign.
Node *emit_modulo(Graph *g, Node *a, Node *b);
// An int64 index moved into 0 .. size-1.
Node *emit_clamp_index(Graph *g, Node *index, Dim size);
// Whether 0 <= index < size.
Node *emit_in_range(Graph *g, Node *index, Dim size);
// The value of `dtype` whose bits are in the low end of an integer.
Node *emit_from_bits(Graph *g, Node *bits, DType dtype);
// A cast that gives the type's largest finite value for anything beyond it.
Node *emit_saturate(Graph *g, Node *x, DType dtype);

// 0 .. size-1 along `axis` of `rank` axes, the others of size 1.
Node *emit_positions(Graph *g, Dim size, int axis, int rank);
// The only element, with rank 0.
Node *emit_scalar(Graph *g, Node *x);
// Puts the axes of x at `axis` and after, in a tensor of `rank` axes whose others have size 1.
Node *emit_align(Graph *g, Node *x, int axis, int rank);
// Replaces axes from .. to-1 with `sizes`.
Node *emit_regroup(Graph *g, Node *x, int from, int to, const Shape *sizes);
// x at one position of an axis, without that axis.
Node *emit_pick(Graph *g, Node *x, int axis, Dim position);
// Joins them along a new axis, after broadcasting them against each other.
Node *emit_stack(Graph *g, Node *const *pieces, int count, int axis);
Node *emit_swap_last(Graph *g, Node *x);
// Each position of the axis, `times` times in a row.
Node *emit_repeat(Graph *g, Node *x, int axis, Dim times);
// NumPy's take_along_axis.
Node *emit_take_along(Graph *g, Node *data, Node *indices, int axis, IndexMode mode);

// A reduction that drops the reduced axes.
Node *emit_reduce_away(Graph *g, Node *x, Combine combine, Axes axes);
// The first or last position of the minimum or maximum, in an axis of size 1.
Node *emit_arg_extreme(Graph *g, Node *x, Combine combine, int axis, bool last);
Node *emit_log_softmax(Graph *g, Node *x, Axes axes);
// The weight of cubic convolution at a distance that is not negative.
Node *emit_cubic_weight(Graph *g, Node *distance, double a);
