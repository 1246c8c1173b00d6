// Builders: they check their operands, infer the type and shape, and return a node with the wanted value.
//
// That may be an older node or a simpler one: they share common subexpressions, drop views that do nothing, merge
// views of one kind, compute small constants, and do shape arithmetic on OP_DIMS symbolically. A bad operand fails
// with KILN_BAD_MODEL through graph_fail. Where two dynamic sizes must agree, they add a requirement.
#pragma once

#include "ir/graph.h"

// ---- Sources ----

Node *build_input(Graph *g, DType dtype, const Shape *shape);
// `data` is not copied, and must live as long as the model.
Node *build_constant(Graph *g, DType dtype, const Shape *shape, const void *data);
// Rank 0. A narrow float is held as float32, so that constants such as an epsilon keep their value.
Node *build_float(Graph *g, DType dtype, double value);
Node *build_int(Graph *g, DType dtype, int64_t value);
Node *build_scalar(Graph *g, DType dtype, Scalar value); // exactly of `dtype`
// A tensor that has `value` everywhere.
Node *build_full(Graph *g, DType dtype, const Shape *shape, Scalar value);
// Copies one value for each element of the static `shape`.
Node *build_dims(Graph *g, DType dtype, const Shape *shape, const Dim *values);
Node *build_dim(Graph *g, DType dtype, Dim value); // rank 0
// int64 of the given shape, whose elements are their own coordinate along `axis`.
Node *build_iota(Graph *g, const Shape *shape, int axis);

// ---- Maps. Operands are broadcast against each other as in NumPy, and the result has the type of the first one
// that is not a rank-0 constant or a SELECT's condition. ----

// Any map, with the type of its result given.
Node *build_map(Graph *g, MapOp map, DType dtype, Node *const *operands);
Node *build_unary(Graph *g, MapOp map, Node *x);
Node *build_binary(Graph *g, MapOp map, Node *a, Node *b);
// x <map> value, with the value in x's compute type.
Node *build_binary_with(Graph *g, MapOp map, Node *x, double value);
Node *build_select(Graph *g, Node *condition, Node *a, Node *b);
Node *build_cast(Graph *g, Node *x, DType dtype);
Node *build_bitcast(Graph *g, Node *x, DType dtype);
static inline Node *build_add(Graph *g, Node *a, Node *b) { return build_binary(g, MAP_ADD, a, b); }
static inline Node *build_sub(Graph *g, Node *a, Node *b) { return build_binary(g, MAP_SUB, a, b); }
static inline Node *build_mul(Graph *g, Node *a, Node *b) { return build_binary(g, MAP_MUL, a, b); }
static inline Node *build_div(Graph *g, Node *a, Node *b) { return build_binary(g, MAP_DIV, a, b); }

// ---- Views ----

Node *build_reshape(Graph *g, Node *x, const Shape *shape);
static inline Node *build_flatten(Graph *g, Node *x) { return build_reshape(g, x, &SHAPE(shape_elements(&x->shape))); }
Node *build_transpose(Graph *g, Node *x, const int *permutation);
Node *build_move_axis(Graph *g, Node *x, int from, int to);
Node *build_unsqueeze(Graph *g, Node *x, Axes axes_of_result);
Node *build_squeeze(Graph *g, Node *x, Axes axes);
// Adds leading axes where `shape` has more.
Node *build_broadcast(Graph *g, Node *x, const Shape *shape);
// The shape that both broadcast to.
Shape build_common_shape(Graph *g, const Shape *a, const Shape *b);
// x with its sizes written as in `shape`, which each run must find equal to its own. `message` is not copied.
Node *build_conform(Graph *g, Node *x, const Shape *shape, const char *message);
// The caller keeps the slice inside x. `step` may be NULL for all ones.
Node *build_slice(Graph *g, Node *x, const Dim *start, const int64_t *step, const Shape *shape);
Node *build_slice_axis(Graph *g, Node *x, int axis, Dim start, Dim count);
Node *build_reverse(Graph *g, Node *x, int axis);
// Negative amounts crop.
Node *build_pad_axis(Graph *g, Node *x, int axis, Dim before, Dim after, Node *fill);
Node *build_pad(Graph *g, Node *x, const Dim *before, const Dim *after, Node *fill);
Node *build_concat(Graph *g, Node *const *pieces, int count, int axis);
// One index for each axis of `data`; they are broadcast against each other.
Node *build_gather(Graph *g, Node *data, Node *const *indices, IndexMode mode);
// The axis of a gather's result that one of its indices merely counts along, or -1.
int gather_passed_axis(Node *index);
// NumPy's take: `axis` of data is replaced by all the axes of `indices`.
Node *build_take(Graph *g, Node *data, Node *indices, int axis, IndexMode mode);

// ---- Packed weights ----

// Whether these operands are constants, and these types are ones that OP_DEQUANTIZE has. `zeros` may be NULL.
bool can_dequantize(DType dtype, const Node *codes, const Node *scales, const Node *zeros);
// uint8 [N, K], with one code in each element, as the codes of an OP_DEQUANTIZE.
Node *build_packed_codes(Graph *g, Node *codes, int bits);
// The reverse, along the last axis of a tensor of any rank: all the codes that the bytes hold. Within a byte they start
// at the low bits, unless `high_first`.
Node *build_unpacked_codes(Graph *g, Node *bytes, int bits, bool high_first);
// The operands have the shapes that OP_DEQUANTIZE gives for rows of `depth` weights.
Node *build_dequantize(Graph *g, DType dtype, Dim depth, Node *codes, Node *scales, Node *zeros, BlockFormat format);

// ---- Anchors. Results have the type of the first operand, except that products of integers up to 8 bits are int32
// and products of floats up to 8 bits are float32. ----

// The indices are broadcast to the shape of `updates`.
Node *build_scatter(Graph *g, Node *data, Node *updates, Node *const *indices, Combine combine, IndexMode mode);
Node *build_reduce(Graph *g, Node *x, Combine combine, Axes axes);
// As build_reduce, but stored in `dtype`, which has x's compute type.
Node *build_reduce_as(Graph *g, Node *x, Combine combine, Axes axes, DType dtype);
Node *build_mean(Graph *g, Node *x, Axes axes);
Node *build_softmax(Graph *g, Node *x, Axes axes);
Node *build_scan(Graph *g, Node *x, Combine combine);
// Returns the OP_SORT, whose `results` have the values.
Node *build_sort(Graph *g, Node *x, Dim count, bool descending);
Node *build_nms(Graph *g, Node *boxes, Node *eligible, Node *threshold, Node *limit);
// The ordinary product a [..., M, K] times b [..., K, N], with the batch axes broadcast. Both have rank 2 or more.
// If b has no batch, a's batch is folded into M.
Node *build_matmul(Graph *g, Node *a, Node *b);
// `spatial` has the result's spatial sizes.
Node *build_conv(Graph *g, Node *x, Node *w, const Window *window, int64_t groups, bool transposed, const Dim *spatial);
// A window of more than MAX_POOL_TAPS becomes a reduction over a view instead.
enum { MAX_POOL_TAPS = 32 };
Node *build_pool(Graph *g, Node *x, const Window *window, Combine combine, const Dim *spatial);
// Takes attrs.attention. `bias` may be NULL, and is broadcast.
Node *build_attention(Graph *g, Node *q, Node *k, Node *v, Node *bias, Attrs attrs);
// An attention's int32 bias: `bias`, which replaces the score where `replaces` holds, and is added to it elsewhere.
Node *build_selecting_bias(Graph *g, Node *bias, Node *replaces);
// Returns the OP_RECURRENCE, whose `results` have the values.
Node *build_recurrence(Graph *g, Node *const in[RECURRENCE_INPUTS], const Recurrence *recurrence);
// The int64 positions of the true elements of a rank-1 bool tensor, in order: a size that depends on data.
Node *build_compact(Graph *g, Node *mask);

// Gives `producer` one more OP_RESULT. The importer makes OP_IF and OP_LOOP with graph_insert and this.
Node *build_result(Graph *g, Node *producer, DType dtype, const Shape *shape);
// An OP_PLUGIN with the attributes and results of `node`.
Node *build_plugin_like(Graph *g, const Node *node, Node *const *in);
// Builds `node` again, with other inputs of the same shapes, so that the builders' simplifications apply to it.
Node *build_like(Graph *g, const Node *node, Node *const *in);

// ---- Values that are needed while building ----

// The dense, aligned data of a node that is_constant. It lives as long as the model.
const void *constant_data(Graph *g, const Node *node);
// Whether every element is the same known value, as in a broadcast scalar.
bool constant_uniform(const Node *node, Scalar *value);
// Whether every element is known to be `value`.
bool constant_is(const Node *node, double value);
// What `node` is a broadcast of, or else the node itself.
static inline Node *unbroadcast(Node *node) { return node->op == OP_BROADCAST ? node->in[0] : node; }
// The elements of a small integer or bool tensor as expressions, or NULL if they depend on data.
const Dim *known_values(Graph *g, const Node *node);
// New symbols for the elements of a small tensor, set by an OP_MEASURE.
const Dim *measure_values(Graph *g, Node *node, int64_t min, int64_t max, int64_t typical);
// As known_values, but values that depend on data are measured, and must be at least `min`.
const Dim *build_values(Graph *g, Node *node, int64_t min);
