// Operators in the default domain that ONNX does not define: its retired experiments, and ONNX Runtime's RMS norm.
#include "onnx/operators.h"
#include "onnx/standard.h"

static Node *lower_affine(const OnnxCall *c) {
    return emit_plus(c->g, emit_times(c->g, call_float(c, 0), attr_float(c, "alpha", 1)), attr_float(c, "beta", 0));
}

static Node *lower_scale(const OnnxCall *c) { return emit_times(c->g, call_float(c, 0), attr_float(c, "scale", 1)); }

static Node *lower_image_scaler(const OnnxCall *c) {
    const Node *x = call_ranked(c, 0, 4, 4);
    const FloatList bias = attr_floats(c, "bias");
    if (!bias.count)
        return lower_scale(c);
    call_require_equal(c, dim_of(bias.count), size_of(x, 1), "the numbers of biases and of channels must be equal");
    Node *each_channel = call_narrow(c, emit_list(c->g, KILN_FLOAT32, bias.items, bias.count));
    return build_add(c->g, lower_scale(c), emit_align(c->g, each_channel, 1, rank_of(x)));
}

// The border is left, top, right and bottom. With "scale", that gives the height and width, from the top left corner.
static Node *lower_crop(const OnnxCall *c) {
    Node *y = call_ranked(c, 0, 4, 4);
    const IntList border = attr_ints(c, "border"), kept = attr_ints(c, "scale");
    if (border.count != 4 || (kept.count && kept.count != 2))
        call_fail(c, "attribute \"border\" must have 4 values, and \"scale\" 2 or none");
    for (int i = 0; i < 2; i++) {
        const Dim size = size_of(y, 2 + i), start = dim_of(border.items[1 - i]);
        const Dim end = kept.count ? dim_add(start, dim_of(kept.items[i])) : dim_sub(size, dim_of(border.items[3 - i]));
        graph_require(
            c->g,
            dim_mul(dim_less_equal(dim_of(0), start), dim_mul(dim_less_equal(start, end), dim_less_equal(end, size))),
            "the crop's end must be between its start and the image's size", end, size);
        y = build_slice_axis(c->g, y, 2 + i, start, dim_sub(end, start));
    }
    return y;
}

// alpha * f(beta * x)
static Node *lower_scaled_function(const OnnxCall *c) {
    Node *x = emit_times(c->g, call_float(c, 0), attr_needed(c, "beta", ATTRIBUTE_FLOAT)->f);
    return emit_times(c->g, STANDARD(c, c->rule->variant ? "Softplus" : "Tanh", {x}),
                      attr_needed(c, "alpha", ATTRIBUTE_FLOAT)->f);
}

static Node *lower_dynamic_slice(const OnnxCall *c) {
    return STANDARD(c, "Slice", {call_input(c, 0), call_input(c, 1), call_input(c, 2), call_optional(c, 3)});
}

static Node *lower_simplified_layer_norm(const OnnxCall *c) {
    Node *outputs[MOST_STANDARD_OUTPUTS];
    STANDARD(c, "RMSNormalization", {call_input(c, 0), call_input(c, 1)}, .inherits = true, .outputs = outputs);
    call_give(c, 1, build_cast(c->g, outputs[1], attr_dtype(c, "stash_type", KILN_FLOAT32)));
    return outputs[0];
}

static const OnnxRule rules[] = {
    {"Affine", 1, {1, 1}, lower_affine, .attributes = "alpha beta"},
    {"Crop", 1, {1, 1}, lower_crop, .attributes = "border scale"},
    {"DynamicSlice", 1, {3, 4}, lower_dynamic_slice},
    {"ImageScaler", 1, {1, 1}, lower_image_scaler, .attributes = "bias scale"},
    {"ParametricSoftplus", 1, {1, 1}, lower_scaled_function, true, .attributes = "alpha beta"},
    {"Scale", 1, {1, 1}, lower_scale, .attributes = "scale"},
    {"ScaledTanh", 1, {1, 1}, lower_scaled_function, false, .attributes = "alpha beta"},
    {"SimplifiedLayerNormalization", 1, {2, 2}, lower_simplified_layer_norm, .attributes = "axis epsilon stash_type"},
};

const OnnxFamily onnx_unlisted = {"Others of the default domain", rules, COUNT(rules), ""};
