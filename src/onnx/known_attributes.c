// The attributes that ONNX defines for each operator. Any other is a mistake, and to ignore it would change results.
#include "onnx/known_attributes.h"

#include "base/suggest.h"

typedef struct {
    const char *op_type;
    // With spaces between. A range, such as ":13-", ":-17" or ":2-10", gives the opsets that have an attribute.
    const char *attributes;
} Signature;

// ONNX lets a node of this operator have further attributes.
static const char UNCHECKED[] = "LayerNormalization";

// In strcmp's order, and without the operators that have none. tests/onnx/test_onnx_attributes.py holds it against
// ONNX's.
static const Signature signatures[] = {
    {"Abs", "consumed_inputs:-5"},
    {"Add", "axis:-6 broadcast:-6 consumed_inputs:-5"},
    {"AffineGrid", "align_corners"},
    {"And", "axis:-6 broadcast:-6"},
    {"ArgMax", "axis keepdims select_last_index:12-"},
    {"ArgMin", "axis keepdims select_last_index:12-"},
    {"Attention", "is_causal kv_num_heads left_window_size:25- q_num_heads qk_matmul_output_mode right_window_size:25- "
                  "scale softcap softmax_precision"},
    {"AveragePool", "auto_pad ceil_mode:10- count_include_pad:7- dilations:19- kernel_shape pads strides"},
    {"BatchNormalization", "consumed_inputs:-5 epsilon is_test:-6 momentum spatial:-8 training_mode:14-"},
    {"Bernoulli", "dtype seed"},
    {"BitCast", "to"},
    {"BitShift", "direction"},
    {"BlackmanWindow", "output_datatype periodic"},
    {"Cast", "round_mode:24- saturate:19- to"},
    {"CastLike", "round_mode:24- saturate:19-"},
    {"CausalConvWithState", "activation dilation:29-"},
    {"Ceil", "consumed_inputs:-5"},
    {"Celu", "alpha"},
    {"CenterCropPad", "axes"},
    {"Clip", "consumed_inputs:-5 max:-10 min:-10"},
    {"Col2Im", "dilations pads strides"},
    {"Compress", "axis"},
    {"Concat", "axis"},
    {"ConcatFromSequence", "axis new_axis"},
    {"Constant", "sparse_value:11- value value_float:12- value_floats:12- value_int:12- value_ints:12- "
                 "value_string:12- value_strings:12-"},
    {"ConstantOfShape", "value"},
    {"Conv", "auto_pad dilations group kernel_shape pads strides"},
    {"ConvInteger", "auto_pad dilations group kernel_shape pads strides"},
    {"ConvTranspose", "auto_pad dilations group kernel_shape output_padding output_shape pads strides"},
    {"CumProd", "exclusive reverse"},
    {"CumSum", "exclusive reverse"},
    {"DFT", "axis:-19 inverse onesided"},
    {"DeformConv", "dilations group kernel_shape offset_group pads strides"},
    {"DepthToSpace", "blocksize mode:11-"},
    {"DequantizeLinear", "axis:13- block_size:21- output_dtype:23-"},
    {"DequantizePacked", "format output_dtype shape"},
    {"Div", "axis:-6 broadcast:-6 consumed_inputs:-5"},
    {"Dropout", "consumed_inputs:-5 is_test:-6 ratio:-11 seed:12-"},
    {"Einsum", "equation"},
    {"Elu", "alpha consumed_inputs:-5"},
    {"Equal", "axis:-6 broadcast:-6"},
    {"Exp", "consumed_inputs:-5"},
    {"EyeLike", "dtype k"},
    {"Flatten", "axis"},
    {"Floor", "consumed_inputs:-5"},
    {"GRU", "activation_alpha activation_beta activations clip direction hidden_size layout:14- linear_before_reset:3- "
            "output_sequence:-6"},
    {"Gather", "axis"},
    {"GatherElements", "axis"},
    {"GatherND", "batch_dims:12-"},
    {"GeGLU", "approximate"},
    {"Gelu", "approximate"},
    {"Gemm", "alpha beta broadcast:-6 transA transB"},
    {"GlobalLpPool", "p"},
    {"Greater", "axis:-6 broadcast:-6"},
    {"GridSample", "align_corners mode padding_mode"},
    {"GroupNormalization", "epsilon num_groups stash_type:21-"},
    {"GroupedMatMul", "transB"},
    {"HammingWindow", "alpha:29- beta:29- output_datatype periodic"},
    {"HannWindow", "output_datatype periodic"},
    {"HardSigmoid", "alpha beta consumed_inputs:-5"},
    {"Hardmax", "axis"},
    {"If", "else_branch then_branch"},
    {"InstanceNormalization", "consumed_inputs:-5 epsilon"},
    {"IsInf", "detect_negative detect_positive"},
    {"LRN", "alpha beta bias size"},
    {"LSTM", "activation_alpha activation_beta activations clip direction hidden_size input_forget layout:14- "
             "output_sequence:-6"},
    {"LeakyRelu", "alpha consumed_inputs:-5"},
    {"Less", "axis:-6 broadcast:-6"},
    {"LinearAttention", "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads:29-"},
    {"Log", "consumed_inputs:-5"},
    {"LogCumSumExp", "axis"},
    {"LogSoftmax", "axis"},
    {"Loop", "body"},
    {"LpNormalization", "axis p"},
    {"LpPool", "auto_pad ceil_mode:18- dilations:18- kernel_shape p pads strides"},
    {"Max", "consumed_inputs:-5"},
    {"MaxPool", "auto_pad ceil_mode:10- dilations:10- kernel_shape pads storage_order:8- strides"},
    {"MaxRoiPool", "pooled_shape spatial_scale"},
    {"MaxUnpool", "kernel_shape pads strides"},
    {"Mean", "consumed_inputs:-5"},
    {"MeanVarianceNormalization", "axes epsilon:29-"},
    {"MelWeightMatrix", "output_datatype"},
    {"Min", "consumed_inputs:-5"},
    {"Mod", "fmod"},
    {"Mul", "axis:-6 broadcast:-6 consumed_inputs:-5"},
    {"Multinomial", "dtype sample_size seed"},
    {"Neg", "consumed_inputs:-5"},
    {"NegativeLogLikelihoodLoss", "ignore_index reduction"},
    {"NonMaxSuppression", "center_point_box"},
    {"OneHot", "axis"},
    {"Optional", "type"},
    {"Or", "axis:-6 broadcast:-6"},
    {"PRelu", "consumed_inputs:-5"},
    {"Pack", "axis bits group_size output_type radix"},
    {"Pad", "mode paddings:-1 pads:2-10 value:-10"},
    {"Pow", "axis:-6 broadcast:-6"},
    {"QLinearConv", "auto_pad dilations group kernel_shape pads strides"},
    {"QuantizeLinear", "axis:13- block_size:21- output_dtype:21- precision:23- saturate:19-"},
    {"RMSNormalization", "axis epsilon stash_type"},
    {"RNN", "activation_alpha activation_beta activations clip direction hidden_size layout:14- output_sequence:-6"},
    {"RandomNormal", "dtype mean scale seed shape"},
    {"RandomNormalLike", "dtype mean scale seed"},
    {"RandomUniform", "dtype high low seed shape"},
    {"RandomUniformLike", "dtype high low seed"},
    {"Range", "stash_type:27-"},
    {"Reciprocal", "consumed_inputs:-5"},
    {"ReduceL1", "axes:-17 keepdims noop_with_empty_axes:18-"},
    {"ReduceL2", "axes:-17 keepdims noop_with_empty_axes:18-"},
    {"ReduceLogSum", "axes:-17 keepdims noop_with_empty_axes:18-"},
    {"ReduceLogSumExp", "axes:-17 keepdims noop_with_empty_axes:18-"},
    {"ReduceMax", "axes:-17 keepdims noop_with_empty_axes:18-"},
    {"ReduceMean", "axes:-17 keepdims noop_with_empty_axes:18-"},
    {"ReduceMin", "axes:-17 keepdims noop_with_empty_axes:18-"},
    {"ReduceProd", "axes:-17 keepdims noop_with_empty_axes:18-"},
    {"ReduceSum", "axes:-12 keepdims noop_with_empty_axes:13-"},
    {"ReduceSumSquare", "axes:-17 keepdims noop_with_empty_axes:18-"},
    {"Relu", "consumed_inputs:-5"},
    {"Reshape", "allowzero:14- consumed_inputs:-4 shape:-4"},
    {"Resize", "antialias:18- axes:18- coordinate_transformation_mode:11- cubic_coeff_a:11- exclude_outside:11- "
               "extrapolation_value:11- keep_aspect_ratio_policy:18- mode nearest_mode:11-"},
    {"ReverseSequence", "batch_axis time_axis"},
    {"RoiAlign", "coordinate_transformation_mode:16- mode output_height output_width sampling_ratio spatial_scale"},
    {"RotaryEmbedding", "interleaved num_heads rotary_embedding_dim"},
    {"STFT", "onesided"},
    {"Scan", "body directions:-8 num_scan_inputs scan_input_axes:9- scan_input_directions:9- scan_output_axes:9- "
             "scan_output_directions:9-"},
    {"Scatter", "axis"},
    {"ScatterElements", "axis reduction:16-"},
    {"ScatterND", "reduction:16-"},
    {"Selu", "alpha consumed_inputs:-5 gamma"},
    {"SequenceEmpty", "dtype"},
    {"SequenceMap", "body"},
    {"Shape", "end:15- start:15-"},
    {"Shrink", "bias lambd"},
    {"Sigmoid", "consumed_inputs:-5"},
    {"Slice", "axes:-9 ends:-9 starts:-9"},
    {"Softmax", "axis"},
    {"SoftmaxCrossEntropyLoss", "ignore_index reduction"},
    {"SpaceToDepth", "blocksize mode:28-"},
    {"Split", "axis num_outputs:18- split:-12"},
    {"SplitToSequence", "axis keepdims"},
    {"Sqrt", "consumed_inputs:-5"},
    {"Squeeze", "axes:-12"},
    {"Sub", "axis:-6 broadcast:-6 consumed_inputs:-5"},
    {"Sum", "consumed_inputs:-5"},
    {"SwiGLU", "alpha"},
    {"Swish", "alpha"},
    {"Tanh", "consumed_inputs:-5"},
    {"TensorScatter", "axis mode"},
    {"TfIdfVectorizer",
     "max_gram_length max_skip_count min_gram_length mode ngram_counts ngram_indexes pool_int64s pool_strings weights"},
    {"ThresholdedRelu", "alpha"},
    {"TopK", "axis k:-9 largest:11- sorted:11-"},
    {"Transpose", "perm"},
    {"Trilu", "upper"},
    {"Unique", "axis sorted"},
    {"Unpack", "axis bits group_size radix"},
    {"Unsqueeze", "axes:-12"},
    {"Upsample", "height_scale:-6 mode scales:7-8 width_scale:-6"},
    {"Xor", "axis:-6 broadcast:-6"},
};

static int compare_op_types(const void *op_type, const void *signature) {
    return strcmp(op_type, ((const Signature *)signature)->op_type);
}

typedef struct {
    const char *name;
    int length;
    long first, last; // opsets
} Known;

// Takes the next attribute from a signature's list.
static Known next_known(const char **list) {
    Known known = {*list, (int)strcspn(*list, ": ")};
    const char *range = *list + known.length;
    if (*range == ':') {
        const char *last = strchr(range, '-') + 1;
        known.first = range[1] == '-' ? 0 : strtol(range + 1, NULL, 10);
        known.last = strtol(last, NULL, 10); // 0 if no number follows
    }
    *list += strcspn(*list, " ");
    *list += strspn(*list, " ");
    return known;
}

static bool is_named(Known known, const char *name) {
    return !strncmp(known.name, name, (size_t)known.length) && !name[known.length];
}

static bool exists_in(Known known, int64_t opset) {
    return known.first <= opset && (!known.last || opset <= known.last);
}

static bool is_listed(const char *list, const char *name, int64_t opset) {
    while (*list) {
        Known known = next_known(&list);
        if (is_named(known, name))
            return exists_in(known, opset);
    }
    return false;
}

static const char *hint(Arena *arena, const char *list, const char *name, int64_t opset) {
    VEC(const char *) names = {0};
    while (*list) {
        Known known = next_known(&list);
        if (is_named(known, name))
            return opset < known.first ? arena_format(arena, "it came with opset %ld", known.first)
                                       : arena_format(arena, "it was last in opset %ld", known.last);
        if (exists_in(known, opset))
            VEC_PUSH(arena, &names, arena_format(arena, "%.*s", known.length, known.name));
    }
    return names.count ? suggest_name(arena, name, names.items, names.count) : "it has none";
}

// Names that start with two underscores are tools' own.
static const char *first_unknown(const OnnxNode *node, const char *list, int64_t opset) {
    for (int i = 0; i < node->attributes.count; i++) {
        const char *name = node->attributes.items[i].name;
        if (strncmp(name, "__", 2) != 0 && !is_listed(list, name, opset))
            return name;
    }
    return NULL;
}

void onnx_check_listed_attributes(const OnnxNode *node, const char *list) {
    const char *name = first_unknown(node, list, ONNX_NEWEST_OPSET);
    if (name)
        fail(KILN_UNSUPPORTED, "node \"%s\" (%s): attribute \"%s\" is not supported; %s", node->name, node->op_type,
             name, hint(arena_scratch(), list, name, ONNX_NEWEST_OPSET));
}

void onnx_check_attributes(const OnnxNode *node, int64_t opset) {
    if (!node->attributes.count || !strcmp(node->op_type, UNCHECKED))
        return;
    const Signature *found = bsearch(node->op_type, signatures, COUNT(signatures), sizeof *found, compare_op_types);
    const char *list = found ? found->attributes : "", *name = first_unknown(node, list, opset);
    if (name)
        fail(KILN_BAD_MODEL, "node \"%s\" (%s): the operator has no attribute \"%s\" in opset %lld; %s", node->name,
             node->op_type, name, (long long)opset, hint(arena_scratch(), list, name, opset));
}
