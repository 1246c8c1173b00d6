// One of TensorRT's layers while it is turned into ONNX nodes.
#pragma once

#include "network.h"

#include "base/dtype.h"

// TensorRT's LayerType.
enum {
    LAYER_CONVOLUTION,
    LAYER_CAST,
    LAYER_ACTIVATION,
    LAYER_POOLING,
    LAYER_LRN,
    LAYER_SCALE,
    LAYER_SOFTMAX,
    LAYER_DECONVOLUTION,
    LAYER_CONCATENATION,
    LAYER_ELEMENTWISE,
    LAYER_UNARY = 11,
    LAYER_PADDING,
    LAYER_SHUFFLE,
    LAYER_REDUCE,
    LAYER_TOPK,
    LAYER_GATHER,
    LAYER_MATRIX_MULTIPLY,
    LAYER_RAGGED_SOFTMAX,
    LAYER_CONSTANT,
    LAYER_IDENTITY,
    LAYER_SLICE = 22,
    LAYER_SHAPE,
    LAYER_PARAMETRIC_RELU,
    LAYER_RESIZE,
    LAYER_SELECT = 30,
    LAYER_FILL,
    LAYER_QUANTIZE,
    LAYER_DEQUANTIZE,
    LAYER_SCATTER = 37,
    LAYER_EINSUM,
    LAYER_ONE_HOT = 40,
    LAYER_NON_ZERO,
    LAYER_GRID_SAMPLE,
    LAYER_NMS,
    LAYER_REVERSE_SEQUENCE,
    LAYER_NORMALIZATION,
    LAYER_SQUEEZE = 47,
    LAYER_UNSQUEEZE,
    LAYER_CUMULATIVE
};

// Its SampleMode, and ONNX's names for its InterpolationMode.
enum { SAMPLE_STRICT, SAMPLE_WRAP, SAMPLE_CLAMP, SAMPLE_FILL, SAMPLE_REFLECT, SAMPLE_MODES };
static const char *const interpolation_modes[] = {"nearest", "linear", "cubic"};

enum { ANY_NUMBER = INT32_MAX };

// The lists of layers end with NULL.
extern const LayerKind *const arithmetic_layers[], *const indexing_layers[], *const shape_layers[],
                                                                                 *const window_layers[];

// Gives the layer's outputs new values, from those of its inputs.
void lower_layer(const Layer *layer);

struct Lowering {
    Layer *layer;
    Arena *arena;    // ends with the lowering
    int lead;        // 1 with an implicit batch, else 0: the ONNX axis that TensorRT calls 0
    kiln_value **in; // see input()
    kiln_value *second;
};

// Fails with KILN_BAD_MODEL, naming the layer.
_Noreturn void layer_fail(const Lowering *l, const char *format, ...) PRINTF_LIKE(2, 3);

// NULL if the layer has no such input.
kiln_value *input(const Lowering *l, int index);
static inline Value setting(const Lowering *l, const char *name) { return value_of(l->layer, name); }
static inline int64_t integer(const Lowering *l, const char *name) { return setting(l, name).integer; }
static inline float real(const Lowering *l, const char *name) { return (float)setting(l, name).real; }

// ---- Lists of integers ----

typedef struct {
    int count;
    int64_t at[2 * KILN_MAX_RANK + 2];
} Ints;

#define LIST(...) ((Ints){COUNT(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})
void ints_add(Ints *list, int64_t item);
void ints_add_all(Ints *list, Ints more);
// from, from + 1, ..., to - 1
Ints ints_range(int from, int to);
Ints ints_repeat(int count, int64_t item);
// A setting that must have `count` items, unless that is negative.
Ints sizes(const Lowering *l, const char *name, int count);

// ---- Values ----

const kiln_tensor_info *info_of(kiln_value *x);
static inline int rank_of(kiln_value *x) { return info_of(x)->rank; }
static inline kiln_dtype dtype_of(kiln_value *x) { return info_of(x)->dtype; }
// -1 if it is dynamic.
static inline int64_t size_of(kiln_value *x, int axis) { return info_of(x)->shape[axis]; }

// The ONNX axis for a setting that names one of `rank` ONNX axes, perhaps from the end.
int axis_setting(const Lowering *l, const char *name, int rank);
// The ONNX axes for a setting that is a mask.
Ints axes_setting(const Lowering *l, const char *name, int rank);
// The same, for a mask that must have one bit.
int single_axis_setting(const Lowering *l, const char *name, int rank);
// TensorRT's default for several layers: the third axis from the end of the first input, or else its first.
int64_t channel_axis_of(Object *layer);
// TensorRT broadcasts sizes, but not ranks.
void require_equal_ranks(const Lowering *l, int count, kiln_value *const *values);

// ---- Nodes ----

typedef struct {
    const char *op_type;
    kiln_value *in[4];
    kiln_attribute attributes[8];
    kiln_value **second; // takes the second output
    int count;           // with `list`, in the place of `in`
    kiln_value *const *list;
} NodeCall;

// Returns the first output.
kiln_value *emit(const Lowering *l, const NodeCall *call);
#define NODE(l, ...) emit(l, &(NodeCall){__VA_ARGS__})
#define INT(name, value)                                  \
    {                                                     \
        name, KILN_ATTRIBUTE_INT, 1, &(int64_t) { value } \
    }
#define FLOAT(name, value)                                \
    {                                                     \
        name, KILN_ATTRIBUTE_FLOAT, 1, &(float) { value } \
    }
#define INTS(name, list) \
    { name, KILN_ATTRIBUTE_INTS, (list).count, (list).at }
#define TEXT(name, text) \
    { name, KILN_ATTRIBUTE_STRING, (int64_t)strlen(text), text }

// An int64 vector.
kiln_value *vector(const Lowering *l, Ints items);
// Of rank 0.
kiln_value *number(const Lowering *l, kiln_dtype dtype, double value);
kiln_value *index_number(const Lowering *l, int64_t value);
// A setting's weights, by reference. NULL if it has none; otherwise they must fill the shape.
kiln_value *weights(const Lowering *l, const char *name, Ints shape);

kiln_value *cast(const Lowering *l, kiln_value *x, kiln_dtype dtype);
// Casts them all to the widest of their types. Some may be NULL.
void promote(const Lowering *l, int count, kiln_value **values);
// Promotes its operands.
kiln_value *binary(const Lowering *l, const char *op_type, kiln_value *a, kiln_value *b);
// A size of 0 keeps that of `x`.
kiln_value *reshape(const Lowering *l, kiln_value *x, Ints shape);
// To the sizes in a vector, in which 0 is a size like any other.
kiln_value *reshape_to(const Lowering *l, kiln_value *x, kiln_value *shape);
kiln_value *transpose(const Lowering *l, kiln_value *x, Ints order);
// `from` ends up at `to`, and the other axes keep their order.
kiln_value *move_axis(const Lowering *l, kiln_value *x, int from, int to);
kiln_value *unsqueeze(const Lowering *l, kiln_value *x, Ints axes);
// The size of one axis, as a vector of one element.
kiln_value *extent(const Lowering *l, kiln_value *x, int axis);
// 0, 1, ... up to the only element of `count`.
kiln_value *iota(const Lowering *l, kiln_value *count);
// Makes a vector lie along one of `rank` axes.
kiln_value *along(const Lowering *l, kiln_value *x, int axis, int rank);
// Gives `x` the size of `like` in the first axis.
kiln_value *expand_first(const Lowering *l, kiln_value *x, kiln_value *like);
// An input that holds sizes or positions, as int64; NULL if there is none. It needs an explicit batch.
kiln_value *index_input(const Lowering *l, int index);
