// One ONNX node while it is being lowered: its inputs, attributes and outputs, all checked as they are read.
#pragma once

#include "onnx/emit.h"
#include "onnx/scope.h"

typedef struct OnnxRule OnnxRule;

struct OnnxCall {
    Import *im;
    Scope *scope;
    Graph *g;
    const OnnxNode *node;
    const Origin *origin;
    const OnnxRule *rule;
    int opset;
    OnnxValue *in, *out;
    int n_in, n_out;
    Remainder *remainder;
};

// Fails with KILN_BAD_MODEL, naming the node.
#define call_fail(c, ...) graph_fail((c)->g, KILN_BAD_MODEL, __VA_ARGS__)

// ---- Inputs and outputs ----

Node *call_input(const OnnxCall *c, int index);
// NULL if it is left out.
Node *call_optional(const OnnxCall *c, int index);
// Also checks that the rank is from `min` to `max`.
Node *call_ranked(const OnnxCall *c, int index, int min, int max);
// Also checks that the type is a float.
Node *call_float(const OnnxCall *c, int index);
// An input of any integer type, as int64.
Node *call_indices(const OnnxCall *c, int index);
// The only element of an optional input, or `fallback`, as a rank-0 tensor of `dtype`.
Node *call_scalar(const OnnxCall *c, int index, DType dtype, double fallback);
// `y` in the type of the first input.
Node *call_narrow(const OnnxCall *c, Node *y);
// Whether the node has this output, and has given it a name.
bool call_wants(const OnnxCall *c, int output);
// Does nothing if the node has no such output.
void call_give(const OnnxCall *c, int output, Node *y);

// ---- Inputs whose values are sizes, positions or axes. One that depends on data is read during the run. ----

typedef struct {
    const Dim *items;
    int count;
} DimList;

// `min` is the lowest value that the data may hold.
DimList call_values_of(const OnnxCall *c, Node *x, int64_t min);
// From the attribute if the node has it, as in older opsets, and otherwise from the input. Empty if it has neither.
DimList call_values(const OnnxCall *c, int index, const char *attribute, int64_t min);
// The only element of an optional input.
Dim call_value(const OnnxCall *c, int index, int64_t min, Dim fallback);
// Requires that no size is negative.
Shape call_shape(const OnnxCall *c, DimList sizes);
// A tensor has this size, so it is not negative wherever the tensor's graph runs, whatever its expression may suggest.
void call_note_size(const OnnxCall *c, Dim size);
bool import_has_noted_size(const Import *im, const Graph *g, Dim value);
bool call_is_noted_size(const OnnxCall *c, Dim value);
// 1 where the value is negative, which a noted size never is.
Dim call_is_negative(const OnnxCall *c, Dim value);
// The value, which must be known while building. `what` is for the message.
int64_t call_static(const OnnxCall *c, Dim value, const char *what);
void call_require_equal(const OnnxCall *c, Dim a, Dim b, const char *message);
// a / b, which must leave no remainder.
Dim call_divide(const OnnxCall *c, Dim a, Dim b, const char *message);

// Checks an axis, and counts a negative one from the end.
int call_axis(const OnnxCall *c, int64_t axis, int rank);
// The same for an axis that may be known only in a run.
Dim call_dynamic_axis(const OnnxCall *c, Dim axis, int rank);
// For each of `rank` axes, 1 if it is listed and otherwise 0.
void call_mark_axes(const OnnxCall *c, DimList axes, int rank, Dim *marks);
// Sets the entry of `per_axis` for each listed axis to its item of `values`. An empty list stands for the first axes.
void call_spread(const OnnxCall *c, DimList axes, DimList values, int rank, Dim *per_axis);
// dim_select for sizes. It gives one atom instead of a sum of products, so a shape's element count stays short.
Dim choose_size(Dim condition, Dim if_true, Dim if_false);
// `shape` without its `count` marked axes.
Shape shape_without_marked(const OnnxCall *c, const Shape *shape, const Dim *marks, int count);
// Where the marked axes are known only in a run, each size is a long expression. This puts symbols in their place.
Shape call_name_sizes(const OnnxCall *c, const Shape *shape, const Dim *marks, int n_marks);
// The shape as [before, size, after], around one axis.
Shape shape_around(const Shape *shape, Dim axis);

// ---- Attributes ----

// NULL if the node does not have it. References to a function's attributes are followed.
const OnnxAttribute *attr_find(const OnnxCall *c, const char *name, AttributeKind kind);
const OnnxAttribute *attr_needed(const OnnxCall *c, const char *name, AttributeKind kind);
int64_t attr_int(const OnnxCall *c, const char *name, int64_t fallback);
// An attribute without a default, which must be at least 1.
int64_t attr_positive(const OnnxCall *c, const char *name);
// The same, for one that is 1 by default.
int64_t attr_count(const OnnxCall *c, const char *name);
float attr_float(const OnnxCall *c, const char *name, float fallback);
IntList attr_ints(const OnnxCall *c, const char *name);
FloatList attr_floats(const OnnxCall *c, const char *name);
int attr_axis(const OnnxCall *c, int64_t fallback, int rank);
// A `fallback` of 0 means that the attribute is needed.
DType attr_dtype(const OnnxCall *c, const char *name, DType fallback);
// The place of a string attribute among `choices`, which end with NULL. The first is the default.
int attr_choice(const OnnxCall *c, const char *name, const char *const *choices);
// The same for any text, without regard to case.
int call_choose(const OnnxCall *c, const char *name, Bytes text, const char *const *choices);
#define CHOICES(...) ((const char *const[]){__VA_ARGS__, NULL})
