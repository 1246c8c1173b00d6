// What ONNX Runtime's optimisers fuse. Each is taken apart again, and Kiln's own fusion decides.
#include "onnx/domains/microsoft.h"
#include "onnx/ops/conversions.h"
#include "onnx/ops/window.h"

// ---- Activations ----

static Node *lower_gelu(const OnnxCall *c) {
    return build_unary(c->g, c->rule->variant, add_optional(c, call_float(c, 0), 1));
}

static Node *lower_quick_gelu(const OnnxCall *c) {
    return STANDARD(c, "Swish", {call_input(c, 0)}, {float_attribute("alpha", attr_float(c, "alpha", 1.702F))});
}

static Node *lower_bias_split_gelu(const OnnxCall *c) {
    Graph *g = c->g;
    call_float(c, 0);
    Node *x = add_optional(c, call_ranked(c, 0, 1, MAX_RANK), 1);
    const int last = rank_of(x) - 1;
    const Dim half = call_divide(c, size_of(x, last), dim_of(2), "the channels must be a multiple of two");
    return build_mul(g, build_slice_axis(g, x, last, dim_of(0), half),
                     build_unary(g, MAP_GELU, build_slice_axis(g, x, last, half, half)));
}

static Node *lower_bias_add(const OnnxCall *c) { return add_optional(c, add_optional(c, call_float(c, 0), 1), 2); }

// The function that the attribute "activation" names. `parameters` are its alpha and beta, or Clip's limits.
static Node *activate(const OnnxCall *c, Node *x, FloatList parameters) {
    const char *const *names =
        CHOICES("Identity", "Clip", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "HardSwish", "Elu", "Selu",
                "Softplus", "Softsign", "ThresholdedRelu", "ScaledTanh", "ParametricSoftplus");
    const char *name = names[attr_choice(c, "activation", names)];
    if (name == names[0])
        return x;
    if (name == names[1]) {
        if (parameters.count != 2)
            call_fail(c, "the activation Clip needs 2 parameters, but has %d", parameters.count);
        return emit_clamp(c->g, x, parameters.items[0], parameters.items[1]);
    }
    StandardCall function = {name, {x}};
    for (int i = 0; i < parameters.count && i < 2; i++)
        if (!isnan(parameters.items[i]))
            function.attributes[i] = float_attribute(i == 0                 ? "alpha"
                                                     : strcmp(name, "Selu") ? "beta"
                                                                            : "gamma",
                                                     parameters.items[i]);
    return call_standard(c, &function);
}

static Node *activate_product(const OnnxCall *c, Node *y) {
    float parameters[] = {attr_float(c, "activation_alpha", NAN),
                          attr_float(c, "activation_beta", attr_float(c, "activation_gamma", NAN))};
    return activate(c, y, (FloatList){parameters, COUNT(parameters)});
}

// ---- Products ----

static Node *matmul_operand(const OnnxCall *c, int index, const char *transposed, const char *batch_transposed) {
    Node *x = call_ranked(c, index, attr_int(c, batch_transposed, 0) ? 3 : 1, MAX_RANK);
    if (attr_int(c, batch_transposed, 0))
        x = build_move_axis(c->g, x, 0, rank_of(x) - 2);
    return attr_int(c, transposed, 0) && rank_of(x) > 1 ? emit_swap_last(c->g, x) : x;
}

static Node *lower_fused_matmul(const OnnxCall *c) {
    call_float(c, 0);
    Node *y = STANDARD(c, "MatMul",
                       {matmul_operand(c, 0, "transA", "transBatchA"), matmul_operand(c, 1, "transB", "transBatchB")});
    return activate_product(c, emit_times(c->g, y, attr_float(c, "alpha", 1)));
}

static Node *lower_fused_gemm(const OnnxCall *c) {
    return activate_product(
        c, STANDARD(c, "Gemm", {call_float(c, 0), call_input(c, 1), call_optional(c, 2)}, .inherits = true));
}

static Node *lower_gemm_fast_gelu(const OnnxCall *c) {
    Node *y = STANDARD(c, "MatMul", {call_float(c, 0), call_input(c, 1)});
    return build_unary(c->g, MAP_GELU_TANH, add_optional(c, y, 2));
}

enum { CHANNELS_FIRST, CHANNELS_LAST, WEIGHTS_TOO };

static Node *lower_fused_conv(const OnnxCall *c) {
    Graph *g = c->g;
    const int layout = c->rule->variant;
    Node *x = call_image(c, 0), *w = call_image(c, 1);
    Node *y = STANDARD(
        c, "Conv",
        {layout ? channels_first(g, x) : x, layout == WEIGHTS_TOO ? channels_first(g, w) : w, call_optional(c, 2)},
        .inherits = true);
    return activate(c, add_optional(c, layout ? channels_last(g, y) : y, 3), attr_floats(c, "activation_params"));
}

static Node *lower_channels_last_max_pool(const OnnxCall *c) {
    return channels_last(c->g, STANDARD(c, "MaxPool", {channels_first(c->g, call_image(c, 0))}, .inherits = true));
}

// ---- Norms ----

static OnnxAttribute bert_epsilon(const OnnxCall *c) {
    return float_attribute("epsilon", attr_float(c, "epsilon", 1e-12F));
}

// The sum is given as it is stored, and normalised before it is rounded.
static Node *residual_sum(const OnnxCall *c, int bias) {
    Node *sum = add_optional(c, add_optional(c, emit_widen(c->g, call_float(c, 0)), bias), 1);
    call_give(c, 3, call_narrow(c, sum));
    return sum;
}

static Node *lower_skip_layer_norm(const OnnxCall *c) {
    enum { GAMMA = 2, BETA, BIAS };
    Node *outputs[MOST_STANDARD_OUTPUTS];
    STANDARD(c, "LayerNormalization", {residual_sum(c, BIAS), call_input(c, GAMMA), call_optional(c, BETA)},
             {bert_epsilon(c)}, .outputs = outputs);
    call_give(c, 1, outputs[1]);
    call_give(c, 2, outputs[2]);
    return call_narrow(c, outputs[0]);
}

static Node *lower_skip_rms_norm(const OnnxCall *c) {
    enum { GAMMA = 2, BIAS };
    Node *outputs[MOST_STANDARD_OUTPUTS];
    STANDARD(c, "SimplifiedLayerNormalization", {residual_sum(c, BIAS), emit_widen(c->g, call_input(c, GAMMA))},
             {bert_epsilon(c)}, .outputs = outputs);
    call_give(c, 1, emit_filled(c->g, KILN_FLOAT32, &outputs[1]->shape, 0));
    call_give(c, 2, outputs[1]);
    return call_narrow(c, outputs[0]);
}

enum { WORD_IDS, SEGMENT_IDS, WORDS, PLACES, SEGMENTS, EMBEDDING_GAMMA, EMBEDDING_BETA, EMBEDDING_MASK, PLACE_IDS };

// Rows of a table, or all of it if `ids` is NULL. The quantised operator has five scales and then five zero points.
static Node *embedding(const OnnxCall *c, int index, Node *ids) {
    enum { TABLES = 5, FIRST_SCALE = PLACE_IDS };
    Graph *g = c->g;
    Node *rows = ids ? build_take(g, call_ranked(c, index, 2, 2), ids, 0, INDEX_CHECKED) : call_input(c, index);
    if (!c->rule->variant)
        return emit_widen(g, rows);
    const int scale = FIRST_SCALE + index - WORDS;
    return emit_dequantize(g, rows, emit_scalar(g, call_float(c, scale)),
                           emit_scalar(g, call_input(c, scale + TABLES)));
}

static Node *lower_embed_layer_norm(const OnnxCall *c) {
    Graph *g = c->g;
    const Shape *shape = &call_ranked(c, WORD_IDS, 2, 2)->shape;
    const bool is_quantized = c->rule->variant;
    Node *places = !is_quantized && call_optional(c, PLACE_IDS) ? call_indices(c, PLACE_IDS)
                                                                : emit_positions(g, shape->dims[1], 1, 2);
    Node *sum = build_add(g, embedding(c, WORDS, call_indices(c, WORD_IDS)),
                          embedding(c, PLACES, build_broadcast(g, places, shape)));
    static const char rule[] = "the shapes of input_ids, segment_ids and the mask must be equal";
    if (call_optional(c, SEGMENT_IDS))
        sum = build_add(g, sum, embedding(c, SEGMENTS, build_conform(g, call_indices(c, SEGMENT_IDS), shape, rule)));
    Node *tokens = emit_filled(g, KILN_INT32, &SHAPE(shape->dims[0]), 0);
    if (call_optional(c, EMBEDDING_MASK)) {
        Node *is_token =
            build_binary_with(g, MAP_EQUAL, build_conform(g, call_indices(c, EMBEDDING_MASK), shape, rule), 1);
        tokens = emit_reduce_away(g, build_cast(g, is_token, KILN_INT32), COMBINE_SUM, axis_bit(1));
    }
    const DType dtype = is_quantized ? KILN_FLOAT32 : call_float(c, WORDS)->dtype;
    call_give(c, 1, tokens);
    call_give(c, 2, build_cast(g, sum, dtype));
    Node *y =
        STANDARD(c, "LayerNormalization",
                 {sum, embedding(c, EMBEDDING_GAMMA, NULL), embedding(c, EMBEDDING_BETA, NULL)}, {bert_epsilon(c)});
    return build_cast(g, y, dtype);
}

static Node *lower_group_norm(const OnnxCall *c) {
    enum { X, GAMMA, BETA, SKIP, BIAS };
    Graph *g = c->g;
    const bool is_last = attr_int(c, "channels_last", 1);
    call_float(c, X);
    Node *x = emit_widen(g, call_image(c, X));
    x = is_last ? channels_first(g, x) : x;
    for (int index = SKIP; index <= BIAS; index++) {
        Node *term = call_optional(c, index);
        if (term && rank_of(term) == rank_of(x))
            term = is_last ? channels_first(g, term) : term;
        else if (term) // for each channel, or for each image and channel
            term = emit_align(g, call_ranked(c, index, 1, 2), 2 - rank_of(term), rank_of(x));
        x = term ? build_add(g, x, build_broadcast(g, emit_widen(g, term), &x->shape)) : x;
    }
    call_give(c, 1, call_narrow(c, is_last ? channels_last(g, x) : x));
    Node *y = STANDARD(c, "GroupNormalization", {x, call_input(c, GAMMA), call_input(c, BETA)},
                       {int_attribute("num_groups", attr_positive(c, "groups"))}, .inherits = true);
    if (attr_int(c, "activation", 0) != 1)
        refuse_unless(c, "activation", 0);
    else
        y = STANDARD(c, "Swish", {y});
    return call_narrow(c, is_last ? channels_last(g, y) : y);
}

// ---- Standard operators that were here first ----

static Node *lower_as_standard(const OnnxCall *c) {
    return STANDARD(c, c->rule->name, {call_input(c, 0), call_optional(c, 1), call_optional(c, 2)}, .inherits = true);
}

static Node *lower_stateful(const OnnxCall *c) {
    refuse_unless(c, "state_window", 0);
    refuse_unless(c, "ndim", 1);
    StandardCall standard = {c->rule->name, .inherits = true, .gives_outputs = true};
    for (int i = 0; i < c->n_in; i++)
        standard.in[i] = call_optional(c, i);
    return call_standard(c, &standard);
}

#define ACTIVATION_ATTRIBUTES "activation activation_alpha activation_beta activation_gamma"
#define FUSED_CONV_ATTRIBUTES WINDOW_ATTRIBUTES " activation activation_params"
#define MATMUL_ATTRIBUTES "alpha transA transB transBatchA transBatchB"
#define LINEAR_ATTENTION_ATTRIBUTES "chunk_size kv_num_heads q_num_heads scale state_window update_rule"
#define GROUP_NORM_ATTRIBUTES "activation channels_last epsilon groups"

static const OnnxRule rules[] = {
    {"BiasAdd", 1, {3, 3}, lower_bias_add},
    {"BiasGelu", 1, {2, 2}, lower_gelu, MAP_GELU},
    {"BiasSplitGelu", 1, {2, 2}, lower_bias_split_gelu},
    {"CausalConvWithState",
     1,
     {2, 4},
     lower_stateful,
     .attributes = "activation dilation ndim state_window",
     .note = "Along one axis, with channels first and no `state_window`."},
    {"DequantizeLinear", 1, {2, 3}, lower_as_standard, .attributes = "axis"},
    {"EmbedLayerNormalization", 1, {7, 9}, lower_embed_layer_norm, .attributes = "epsilon mask_index_type"},
    {"FastGelu", 1, {1, 2}, lower_gelu, MAP_GELU_TANH},
    {"FusedConv", 1, {2, 4}, lower_fused_conv, CHANNELS_FIRST, .attributes = FUSED_CONV_ATTRIBUTES},
    {"FusedGemm", 1, {2, 3}, lower_fused_gemm, .attributes = ACTIVATION_ATTRIBUTES " alpha beta transA transB"},
    {"FusedMatMul", 1, {2, 2}, lower_fused_matmul, .attributes = MATMUL_ATTRIBUTES},
    {"FusedMatMulActivation",
     1,
     {2, 2},
     lower_fused_matmul,
     .attributes = MATMUL_ATTRIBUTES " activation_axis " ACTIVATION_ATTRIBUTES,
     .note = "With elementwise activations."},
    {"Gelu", 1, {1, 1}, lower_gelu, MAP_GELU},
    {"GemmFastGelu", 1, {2, 3}, lower_gemm_fast_gelu},
    {"GridSample", 1, {2, 2}, lower_as_standard, .attributes = "align_corners mode padding_mode"},
    {"GroupNorm", 1, {3, 3}, lower_group_norm, .attributes = GROUP_NORM_ATTRIBUTES},
    {"LinearAttention",
     1,
     {3, 6},
     lower_stateful,
     .attributes = LINEAR_ATTENTION_ATTRIBUTES,
     .note = "Without `state_window`."},
    {"NhwcConv", 1, {2, 3}, lower_fused_conv, WEIGHTS_TOO, .attributes = WINDOW_ATTRIBUTES},
    {"NhwcFusedConv", 1, {2, 4}, lower_fused_conv, CHANNELS_LAST, .attributes = FUSED_CONV_ATTRIBUTES},
    {"NhwcMaxPool",
     1,
     {1, 1},
     lower_channels_last_max_pool,
     .attributes = "auto_pad ceil_mode dilations kernel_shape pads strides"},
    {"QEmbedLayerNormalization", 1, {18, 18}, lower_embed_layer_norm, true, .attributes = "epsilon"},
    {"QuantizeLinear", 1, {2, 3}, lower_as_standard, .attributes = "axis"},
    {"QuickGelu", 1, {1, 1}, lower_quick_gelu, .attributes = "alpha"},
    {"SkipGroupNorm", 1, {4, 5}, lower_group_norm, .attributes = GROUP_NORM_ATTRIBUTES},
    {"SkipLayerNormalization", 1, {3, 5}, lower_skip_layer_norm, .attributes = "epsilon"},
    {"SkipSimplifiedLayerNormalization", 1, {3, 4}, lower_skip_rms_norm, .attributes = "epsilon"},
    {"TransposeMatMul", 1, {2, 2}, lower_fused_matmul, .attributes = "alpha transA transB"},
    {"Trilu", 1, {1, 2}, lower_as_standard, .attributes = "upper"},
};

const OnnxFamily onnx_ms_fusions = {"ONNX Runtime's fusions", rules, COUNT(rules), MICROSOFT};
