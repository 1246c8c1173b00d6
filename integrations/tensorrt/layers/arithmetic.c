// Layers that compute: elementwise, reductions, products and conversions.
#include "layers/lowering.h"

// ---- Elementwise ----

enum {
    RELU,
    SIGMOID,
    TANH,
    LEAKY_RELU,
    ELU,
    SELU,
    SOFTSIGN,
    SOFTPLUS,
    CLIP,
    HARD_SIGMOID,
    SCALED_TANH,
    THRESHOLDED_RELU,
    GELU_ERF,
    GELU_TANH,
    ACTIVATION_TYPES
};

// TensorRT states no defaults, but torch2trt relies on ones for SOFTPLUS. The others are ONNX's.
static Value get_parameter(Object *layer, Slot slot) {
    static const float defaults[ACTIVATION_TYPES][2] = {[LEAKY_RELU] = {0.01F},
                                                        [ELU] = {1},
                                                        [SELU] = {1.6732632F, 1.0507010F},
                                                        [SOFTPLUS] = {1, 1},
                                                        [CLIP] = {-INFINITY, INFINITY},
                                                        [HARD_SIGMOID] = {0.2F, 0.5F},
                                                        [SCALED_TANH] = {1, 1},
                                                        [THRESHOLDED_RELU] = {1}};
    if (is_set(layer, slot.property->name))
        return object_load(layer, slot);
    return (Value){KILN_TRT_FLOAT, .real = defaults[int_of(layer, "activation_type")][(int)slot.property->fallback]};
}

static kiln_value *lower_activation(Lowering *l) {
    kiln_value *x = l->in[0];
    const kiln_dtype dtype = dtype_of(x);
    const float alpha = real(l, "alpha"), beta = real(l, "beta");
    const int64_t type = integer(l, "activation_type");
    const bool takes_alpha = type >= LEAKY_RELU && type <= THRESHOLDED_RELU && type != SOFTSIGN && type != SOFTPLUS;
    if (takes_alpha && !is_set(l->layer, "alpha") && !is_set(l->layer, "beta") && !l->layer->has_warned) {
        log_message(&l->layer->network->log, KILN_LOG_WARNING,
                    "layer \"%s\" has no alpha or beta yet, so they are ONNX's defaults", name_of(l->layer));
        l->layer->has_warned = true;
    }
    switch (type) {
    case RELU: return NODE(l, "Relu", {x});
    case SIGMOID: return NODE(l, "Sigmoid", {x});
    case TANH: return NODE(l, "Tanh", {x});
    case LEAKY_RELU: return NODE(l, "LeakyRelu", {x}, {FLOAT("alpha", alpha)});
    case ELU: return NODE(l, "Elu", {x}, {FLOAT("alpha", alpha)});
    case SELU: return NODE(l, "Selu", {x}, {FLOAT("alpha", alpha), FLOAT("gamma", beta)});
    case SOFTSIGN: return NODE(l, "Softsign", {x});
    case CLIP: return NODE(l, "Clip", {x, number(l, dtype, alpha), number(l, dtype, beta)});
    case HARD_SIGMOID: return NODE(l, "HardSigmoid", {x}, {FLOAT("alpha", alpha), FLOAT("beta", beta)});
    case THRESHOLDED_RELU: return NODE(l, "ThresholdedRelu", {x}, {FLOAT("alpha", alpha)});
    case GELU_ERF: return NODE(l, "Gelu", {x});
    case GELU_TANH: return NODE(l, "Gelu", {x}, {TEXT("approximate", "tanh")});
    default:
        x = NODE(l, type == SOFTPLUS ? "Softplus" : "Tanh", {binary(l, "Mul", x, number(l, dtype, beta))});
        return binary(l, "Mul", x, number(l, dtype, alpha));
    }
}

static const LayerKind activation = {{"Activation",
                                      PROPERTIES({"activation_type", KILN_TRT_INT, .choices = ACTIVATION_TYPES},
                                                 {"alpha", KILN_TRT_FLOAT, .get = get_parameter},
                                                 {"beta", KILN_TRT_FLOAT, .fallback = 1, .get = get_parameter}),
                                      &layer_class},
                                     LAYER_ACTIVATION,
                                     {1, 1},
                                     lower_activation};

static const char *const unary_operators[] = {
    "Exp",  "Log",   "Sqrt",  "Reciprocal", "Abs",  "Neg",   "Sin", "Cos", "Tan",  "Sinh",  "Cosh",  "Asin", "Acos",
    "Atan", "Asinh", "Acosh", "Atanh",      "Ceil", "Floor", "Erf", "Not", "Sign", "Round", "IsInf", "IsNaN"};

static kiln_value *lower_unary(Lowering *l) { return NODE(l, unary_operators[integer(l, "op")], {l->in[0]}); }

static const LayerKind unary = {
    {"Unary", PROPERTIES({"op", KILN_TRT_INT, .choices = COUNT(unary_operators)}), &layer_class},
    LAYER_UNARY,
    {1, 1},
    lower_unary};

// NULL is the division that rounds down.
static const char *const binary_operators[] = {"Add", "Mul", "Max", "Min", "Sub",   "Div",     "Pow",
                                               NULL,  "And", "Or",  "Xor", "Equal", "Greater", "Less"};

static kiln_value *lower_elementwise(Lowering *l) {
    require_equal_ranks(l, 2, l->in);
    promote(l, 2, l->in);
    kiln_value *a = l->in[0], *b = l->in[1];
    const char *op_type = binary_operators[integer(l, "op")];
    if (op_type)
        return binary(l, op_type, a, b);
    if (dtype_is_float(dtype_of(a)))
        return NODE(l, "Floor", {binary(l, "Div", a, b)});
    return binary(l, "Div", binary(l, "Sub", a, binary(l, "Mod", a, b)), b);
}

static const LayerKind elementwise = {
    {"ElementWise", PROPERTIES({"op", KILN_TRT_INT, .choices = COUNT(binary_operators)}), &layer_class},
    LAYER_ELEMENTWISE,
    {2, 2},
    lower_elementwise};

static kiln_value *lower_parametric_relu(Lowering *l) {
    require_equal_ranks(l, 2, l->in);
    return binary(l, "PRelu", l->in[0], l->in[1]);
}

static const LayerKind parametric_relu = {
    {"Parametric ReLU", .base = &layer_class}, LAYER_PARAMETRIC_RELU, {2, 2}, lower_parametric_relu};

static kiln_value *lower_select(Lowering *l) {
    require_equal_ranks(l, 3, l->in);
    promote(l, 2, l->in + 1);
    return NODE(l, "Where", {l->in[0], l->in[1], l->in[2]});
}

static const LayerKind selection = {{"Select", .base = &layer_class}, LAYER_SELECT, {3, 3}, lower_select};

enum { UNIFORM, PER_CHANNEL, PER_ELEMENT, SCALE_MODES };

static Value get_channel_axis(Object *layer, Slot slot) {
    return is_set(layer, slot.property->name) ? object_load(layer, slot) : int_value(channel_axis_of(layer));
}

static bool are_all_ones(const Value *given) {
    for (int64_t i = 0; i < given->count; i++) {
        const kiln_dtype dtype = dtype_from_trt(given->integer);
        if (dtype_bits(dtype) < 16 || scalar_to_double(dtype, scalar_load(dtype, given->data, i)) != 1)
            return false;
    }
    return true;
}

// (x * scale + shift) ^ power
static kiln_value *lower_scale(Lowering *l) {
    kiln_value *y = l->in[0];
    const int64_t mode = integer(l, "mode");
    const int rank = rank_of(y), first = mode == UNIFORM ? rank : axis_setting(l, "channel_axis", rank);
    Ints shape = {0};
    for (int axis = first; axis < rank; axis++)
        ints_add(&shape, axis == first || mode == PER_ELEMENT ? size_of(y, axis) : 1);
    kiln_value *scale = weights(l, "scale", shape), *shift = weights(l, "shift", shape);
    kiln_value *power = weights(l, "power", shape);
    const Value powers = setting(l, "power");
    y = scale ? binary(l, "Mul", y, scale) : y;
    y = shift ? binary(l, "Add", y, shift) : y;
    // Programs that write a batch norm this way pass ones, which would keep it from folding into a convolution.
    return are_all_ones(&powers) ? y : binary(l, "Pow", y, power);
}

static const LayerKind scale = {{"Scale",
                                 PROPERTIES({"mode", KILN_TRT_INT, .choices = SCALE_MODES}, {"shift", KILN_TRT_WEIGHTS},
                                            {"scale", KILN_TRT_WEIGHTS}, {"power", KILN_TRT_WEIGHTS},
                                            {"channel_axis", KILN_TRT_INT, .get = get_channel_axis}),
                                 &layer_class},
                                LAYER_SCALE,
                                {1, 1},
                                lower_scale};

// ---- Reductions ----

static Value get_softmax_axes(Object *layer, Slot slot) {
    return is_set(layer, "axes") ? object_load(layer, slot) : int_value(1 << channel_axis_of(layer));
}

static kiln_value *lower_softmax(Lowering *l) {
    return NODE(l, "Softmax", {l->in[0]}, {INT("axis", single_axis_setting(l, "axes", rank_of(l->in[0])))});
}

static const LayerKind softmax = {
    {"Softmax", PROPERTIES({"axes", KILN_TRT_INT, .get = get_softmax_axes}), &layer_class},
    LAYER_SOFTMAX,
    {1, 1},
    lower_softmax};

static kiln_value *lower_ragged_softmax(Lowering *l) {
    require_equal_ranks(l, 2, l->in);
    kiln_value *x = l->in[0];
    kiln_value *counts = binary(l, "Less", iota(l, extent(l, x, rank_of(x) - 1)), l->in[1]);
    kiln_value *y = NODE(l, "Softmax", {NODE(l, "Where", {counts, x, number(l, dtype_of(x), -INFINITY)})});
    return NODE(l, "Where", {counts, y, number(l, dtype_of(x), 0)});
}

static const LayerKind ragged_softmax = {
    {"Ragged SoftMax", .base = &layer_class}, LAYER_RAGGED_SOFTMAX, {2, 2}, lower_ragged_softmax};

static const char *const reductions[] = {"ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean"};

static kiln_value *reduce(const Lowering *l, const char *op_type, kiln_value *x, Ints axes, bool keeps_axes) {
    return axes.count ? NODE(l, op_type, {x, vector(l, axes)}, {INT("keepdims", keeps_axes)}) : x;
}

static kiln_value *lower_reduce(Lowering *l) {
    const Ints axes = axes_setting(l, "axes", rank_of(l->in[0]));
    return reduce(l, reductions[integer(l, "op")], l->in[0], axes, integer(l, "keep_dims"));
}

static const LayerKind reduction = {{"Reduce",
                                     PROPERTIES({"op", KILN_TRT_INT, .choices = COUNT(reductions)},
                                                {"axes", KILN_TRT_INT}, {"keep_dims", KILN_TRT_INT}),
                                     &layer_class},
                                    LAYER_REDUCE,
                                    {1, 1},
                                    lower_reduce};

static kiln_value *standardize(const Lowering *l, kiln_value *x, Ints axes) {
    kiln_value *centred = binary(l, "Sub", x, reduce(l, "ReduceMean", x, axes, true));
    kiln_value *variance = reduce(l, "ReduceMean", binary(l, "Mul", centred, centred), axes, true);
    variance = binary(l, "Add", variance, number(l, KILN_FLOAT32, real(l, "epsilon")));
    return binary(l, "Div", centred, NODE(l, "Sqrt", {variance}));
}

// It computes in float32, which is at least as exact as any compute_precision.
static kiln_value *lower_normalization(Lowering *l) {
    require_equal_ranks(l, 3, l->in);
    kiln_value *x = cast(l, l->in[0], KILN_FLOAT32), *gain = l->in[1], *bias = l->in[2];
    const int rank = rank_of(x);
    const int64_t groups = integer(l, "num_groups");
    const Ints axes = axes_setting(l, "axes", rank);
    if (groups == 1) {
        kiln_value *y = binary(l, "Add", binary(l, "Mul", standardize(l, x, axes), gain), bias);
        return cast(l, y, dtype_of(l->in[0]));
    }
    if (rank < 3 || axes.count != rank - 2 || axes.at[0] != 2 || groups < 1 || size_of(x, 1) % groups)
        layer_fail(l, "with groups, their number must divide the channels, and axes must have all that follow those");
    const Ints grouped = LIST(0, groups, -1);
    kiln_value *shape = NODE(l, "Shape", {x}), *y = standardize(l, reshape(l, x, grouped), LIST(2));
    // The gain and the bias have a value for each group, or for each channel.
    if (size_of(gain, 1) == groups && size_of(bias, 1) == groups)
        y = reshape_to(l, binary(l, "Add", binary(l, "Mul", y, reshape(l, gain, grouped)), reshape(l, bias, grouped)),
                       shape);
    else
        y = binary(l, "Add", binary(l, "Mul", reshape_to(l, y, shape), gain), bias);
    return cast(l, y, dtype_of(l->in[0]));
}

static const LayerKind normalization = {
    {"Normalization",
     PROPERTIES({"epsilon", KILN_TRT_FLOAT, .fallback = 1e-5}, {"axes", KILN_TRT_INT},
                {"num_groups", KILN_TRT_INT, .fallback = 1}, {"compute_precision", KILN_TRT_INT, .choices = TRT_TYPES}),
     &layer_class},
    LAYER_NORMALIZATION,
    {3, 3},
    lower_normalization,
    .needs_explicit_batch = true};

static kiln_value *lower_cumulative(Lowering *l) {
    return NODE(l, "CumSum", {l->in[0], index_input(l, 1)},
                {INT("exclusive", integer(l, "exclusive") != 0), INT("reverse", integer(l, "reverse") != 0)});
}

static const LayerKind cumulative = {
    {"Cumulative",
     PROPERTIES({"op", KILN_TRT_INT, .choices = 1}, {"exclusive", KILN_TRT_INT}, {"reverse", KILN_TRT_INT}),
     &layer_class},
    LAYER_CUMULATIVE,
    {2, 2},
    lower_cumulative};

// ---- Products ----

enum { AS_IT_IS, TRANSPOSED, VECTOR, MATRIX_OPERATIONS };

static kiln_value *lower_matrix_multiply(Lowering *l) {
    const int64_t ops[] = {integer(l, "op0"), integer(l, "op1")};
    Ints dropped = {0};
    for (int i = 0; i < 2; i++) {
        const int rank = rank_of(l->in[i]);
        if (rank - l->lead < (ops[i] == VECTOR ? 1 : 2))
            layer_fail(l, "input %d has rank %d, which is too low for its MatrixOperation", i, rank - l->lead);
        if (ops[i] == TRANSPOSED)
            l->in[i] = move_axis(l, l->in[i], rank - 1, rank - 2);
        if (ops[i] == VECTOR) {
            l->in[i] = unsqueeze(l, l->in[i], LIST(i - 2));
            ints_add(&dropped, i - 2);
        }
    }
    require_equal_ranks(l, 2, l->in);
    kiln_value *y = binary(l, "MatMul", l->in[0], l->in[1]);
    return dropped.count ? NODE(l, "Squeeze", {y, vector(l, dropped)}) : y;
}

static const LayerKind matrix_multiply = {{"Matrix Multiply",
                                           PROPERTIES({"op0", KILN_TRT_INT, .choices = MATRIX_OPERATIONS},
                                                      {"op1", KILN_TRT_INT, .choices = MATRIX_OPERATIONS}),
                                           &layer_class},
                                          LAYER_MATRIX_MULTIPLY,
                                          {2, 2},
                                          lower_matrix_multiply};

static kiln_value *lower_einsum(Lowering *l) {
    const int count = l->layer->inputs.count;
    const char *equation = text_of(l->layer, "equation");
    promote(l, count, l->in);
    return NODE(l, "Einsum", .attributes = {TEXT("equation", equation)}, .count = count, .list = l->in);
}

static const LayerKind einsum = {{"Einsum", PROPERTIES({"equation", KILN_TRT_TEXT}), &layer_class},
                                 LAYER_EINSUM,
                                 {1, ANY_NUMBER},
                                 lower_einsum,
                                 .needs_explicit_batch = true};

// ---- Conversions ----

static kiln_value *lower_cast(Lowering *l) { return cast(l, l->in[0], dtype_from_trt(integer(l, "to_type"))); }

static const LayerKind conversion = {
    {"Cast", PROPERTIES({"to_type", KILN_TRT_INT, .choices = TRT_TYPES}), &layer_class},
    LAYER_CAST,
    {1, 1},
    lower_cast};

// Before there was a cast layer, this one converted to the type that was set for its output.
static kiln_value *lower_identity(Lowering *l) {
    Object *output = &l->layer->outputs.items[0]->object;
    kiln_dtype asked = layer_output_type(l->layer, 0);
    if (!asked && is_set(output, "dtype"))
        asked = dtype_from_trt(object_load(output, object_slot(output, "dtype", NULL, 0)).integer);
    return asked && asked != KILN_INT8 ? cast(l, l->in[0], asked) : l->in[0];
}

static const LayerKind identity = {{"Identity", .base = &layer_class}, LAYER_IDENTITY, {1, 1}, lower_identity};

static bool has_one_element(kiln_value *x) {
    bool has = true;
    for (int axis = 0; axis < rank_of(x); axis++)
        has &= size_of(x, axis) == 1;
    return has;
}

// The scale has one value, or one for each place along an axis, or one for each block along it.
static kiln_value *rescale(const Lowering *l, const char *op_type, kiln_value *x, kiln_dtype floating,
                           kiln_dtype packed, kiln_attribute last) {
    kiln_value *factor = cast(l, l->in[1], floating), *zero = input(l, 2) ? cast(l, l->in[2], packed) : NULL;
    int64_t axis = 0, block = 0;
    if (has_one_element(factor)) {
        factor = reshape(l, factor, (Ints){0});
        zero = zero ? reshape(l, zero, (Ints){0}) : NULL;
    } else if (rank_of(factor) == 1) {
        if (integer(l, "axis") < 0)
            layer_fail(l, "its scale has several values, so it needs an axis");
        axis = axis_setting(l, "axis", rank_of(x));
    } else {
        require_equal_ranks(l, 2, l->in);
        while (axis < rank_of(x) - 1 && size_of(x, (int)axis) == size_of(factor, (int)axis))
            axis++;
        if (size_of(x, (int)axis) < 1 || size_of(factor, (int)axis) < 1)
            layer_fail(l, "the axis that has blocks must not be dynamic");
        block = divide_up(size_of(x, (int)axis), size_of(factor, (int)axis));
    }
    return NODE(l, op_type, {x, factor, zero}, {INT("axis", axis), INT("block_size", block), last});
}

static kiln_dtype result_type(const Lowering *l) {
    const kiln_dtype asked = layer_output_type(l->layer, 0);
    return asked && !is_set(l->layer, "to_type") ? asked : dtype_from_trt(integer(l, "to_type"));
}

static kiln_value *lower_quantize(Lowering *l) {
    const kiln_dtype packed = result_type(l);
    return rescale(l, "QuantizeLinear", l->in[0], dtype_of(l->in[0]), packed,
                   (kiln_attribute)INT("output_dtype", packed));
}

static kiln_value *lower_dequantize(Lowering *l) {
    // TensorRT 8 keeps quantized values in float tensors.
    kiln_value *x = dtype_of(l->in[0]) == KILN_FLOAT32 ? cast(l, l->in[0], KILN_INT8) : l->in[0];
    return rescale(l, "DequantizeLinear", x, result_type(l), dtype_of(x), (kiln_attribute){0});
}

#define QUANTIZATION_PROPERTIES(type)                  \
    PROPERTIES({"axis", KILN_TRT_INT, .fallback = -1}, \
               {"to_type", KILN_TRT_INT, .fallback = type, .choices = TRT_TYPES})

static const LayerKind quantize = {{"Quantize", QUANTIZATION_PROPERTIES(TRT_INT8), &layer_class},
                                   LAYER_QUANTIZE,
                                   {2, 3},
                                   lower_quantize,
                                   .needs_explicit_batch = true};
static const LayerKind dequantize = {{"Dequantize", QUANTIZATION_PROPERTIES(TRT_FLOAT), &layer_class},
                                     LAYER_DEQUANTIZE,
                                     {2, 3},
                                     lower_dequantize,
                                     .needs_explicit_batch = true};

const LayerKind *const arithmetic_layers[] = {
    &activation, &unary,          &elementwise, &parametric_relu, &selection,  &scale,
    &softmax,    &ragged_softmax, &reduction,   &normalization,   &cumulative, &matrix_multiply,
    &einsum,     &conversion,     &identity,    &quantize,        &dequantize, NULL};
