// Statistics are taken in the compute type, so that a float16 model's squares cannot overflow.
#include "ir/magnitude.h"
#include "onnx/operators.h"

static const float default_epsilon = 1e-5F;

static Node *inverse_deviation(const OnnxCall *c, Node *variance) {
    return build_unary(c->g, MAP_RSQRT, emit_plus(c->g, variance, attr_float(c, "epsilon", default_epsilon)));
}

static Node *mean_square(Graph *g, Node *x, Axes axes) { return build_mean(g, build_mul(g, x, x), axes); }

typedef struct {
    Node *y, *mean, *inverse;
} Standardized;

static Standardized standardize(const OnnxCall *c, Node *x, Axes axes) {
    x = emit_widen(c->g, x);
    Node *mean = build_mean(c->g, x, axes), *centered = build_sub(c->g, x, mean);
    Node *inverse = inverse_deviation(c, mean_square(c->g, centered, axes));
    return (Standardized){build_mul(c->g, centered, inverse), mean, inverse};
}

// An input in the type of y, lined up with its channels.
static Node *per_channel(const OnnxCall *c, int index, const Node *y) {
    return emit_align(c->g, build_cast(c->g, call_input(c, index), y->dtype), rank_of(y) > 1, rank_of(y));
}

static Node *scale_channels(const OnnxCall *c, Node *y) {
    return build_add(c->g, build_mul(c->g, y, per_channel(c, 1, y)), per_channel(c, 2, y));
}

// It normalises by the batch's own statistics, and gives the running ones, updated.
static Node *lower_training_batch_norm(const OnnxCall *c) {
    enum { MEAN = 3, VARIANCE };
    Graph *g = c->g;
    Node *x = emit_widen(g, call_float(c, 0));
    const Axes axes = axis_range(0, rank_of(x)) & ~(rank_of(x) > 1 ? axis_bit(1) : 0);
    Node *mean = build_mean(g, x, axes), *centered = build_sub(g, x, mean);
    Node *variance = build_mean(g, build_mul(g, centered, centered), axes);
    const double momentum = attr_float(c, "momentum", 0.9F);
    for (int input = MEAN; input <= VARIANCE; input++) {
        Node *running = call_input(c, input), *own = build_reshape(g, input == MEAN ? mean : variance, &running->shape);
        Node *kept = emit_times(g, build_cast(g, running, x->dtype), momentum);
        call_give(c, input - MEAN + 1,
                  build_cast(g, build_add(g, kept, emit_times(g, own, 1 - momentum)), running->dtype));
    }
    // Before opset 14 it also gives the batch's own statistics, the second as ONNX Runtime does.
    Node *inverse = inverse_deviation(c, variance);
    call_give(c, 3, call_narrow(c, build_flatten(g, mean)));
    call_give(c, 4, call_narrow(c, build_flatten(g, inverse)));
    return call_narrow(c, scale_channels(c, build_mul(g, centered, inverse)));
}

static Node *lower_batch_norm(const OnnxCall *c) {
    Graph *g = c->g;
    if (c->opset < 14 ? c->n_out > 1 && call_wants(c, 1) : attr_int(c, "training_mode", 0))
        return lower_training_batch_norm(c);
    Node *x = call_float(c, 0), *wide = emit_widen(g, x);
    Node *factor = build_mul(g, per_channel(c, 1, wide), inverse_deviation(c, per_channel(c, 4, wide)));
    Node *bias = per_channel(c, 2, wide), *mean = per_channel(c, 3, wide), *scaled_mean = build_mul(g, mean, factor);
    // The mean joins the bias, unless it is so far from zero that what is left of x would be lost beside it.
    if (is_movable_addend(g, scaled_mean))
        return call_narrow(c, build_add(g, build_mul(g, x, factor), build_sub(g, bias, scaled_mean)));
    return call_narrow(c, build_add(g, build_mul(g, build_sub(g, wide, mean), factor), bias));
}

static Node *lower_instance_norm(const OnnxCall *c) {
    Node *x = call_ranked(c, 0, 2, MAX_RANK);
    return call_narrow(c, scale_channels(c, standardize(c, x, axis_range(2, rank_of(x))).y));
}

static Node *lower_group_norm(const OnnxCall *c) {
    Node *x = call_ranked(c, 0, 2, MAX_RANK);
    Dim groups = dim_of(attr_positive(c, "num_groups"));
    Dim width = call_divide(c, size_of(x, 1), groups, "the channels must be a multiple of the groups");
    Node *grouped = emit_regroup(c->g, x, 1, 2, &SHAPE(groups, width));
    Node *y = standardize(c, grouped, axis_range(2, rank_of(grouped))).y;
    // Before opset 21 the scale and bias are for each group.
    if (c->opset < 21 && !dim_same(size_of(call_ranked(c, 1, 1, 1), 0), size_of(x, 1)))
        return call_narrow(c, build_reshape(c->g, scale_channels(c, y), &x->shape));
    return call_narrow(c, scale_channels(c, build_reshape(c->g, y, &x->shape)));
}

static Axes trailing_axes(const OnnxCall *c) {
    int rank = rank_of(call_float(c, 0));
    return axis_range(attr_axis(c, -1, rank), rank);
}

static Node *lower_layer_norm(const OnnxCall *c) {
    Graph *g = c->g;
    Standardized parts = standardize(c, call_float(c, 0), trailing_axes(c));
    Node *y = build_mul(g, parts.y, build_cast(g, call_input(c, 1), parts.y->dtype));
    if (call_optional(c, 2))
        y = build_add(g, y, build_cast(g, call_input(c, 2), y->dtype));
    DType stash = attr_dtype(c, "stash_type", KILN_FLOAT32);
    call_give(c, 1, build_cast(g, parts.mean, stash));
    call_give(c, 2, build_cast(g, parts.inverse, stash));
    return call_narrow(c, y);
}

static Node *lower_rms_norm(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = emit_widen(g, call_float(c, 0)), *scale = call_input(c, 1);
    Node *inverse = inverse_deviation(c, mean_square(g, x, trailing_axes(c))), *y = build_mul(g, x, inverse);
    call_give(c, 1, inverse); // for SimplifiedLayerNormalization
    return build_cast(g, build_mul(g, y, build_cast(g, scale, y->dtype)), scale->dtype);
}

static Node *lower_mean_variance_norm(const OnnxCall *c) {
    static int64_t all_but_channels[] = {0, 2, 3};
    Graph *g = c->g;
    Node *x = emit_widen(g, call_float(c, 0));
    IntList listed = attr_ints(c, "axes");
    if (!attr_find(c, "axes", ATTRIBUTE_INTS))
        listed = (IntList){all_but_channels, COUNT(all_but_channels)};
    Axes axes = listed.count ? 0 : axis_range(0, rank_of(x));
    for (int i = 0; i < listed.count; i++)
        axes |= axis_bit(call_axis(c, listed.items[i], rank_of(x)));
    Node *centered = build_sub(g, x, build_mean(g, x, axes));
    Node *deviation = build_unary(g, MAP_SQRT, mean_square(g, centered, axes));
    return call_narrow(c, build_div(g, centered, emit_plus(g, deviation, attr_float(c, "epsilon", 1e-9F))));
}

static Node *lower_lp_norm(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = emit_widen(g, call_float(c, 0));
    int64_t p = attr_int(c, "p", 2);
    if (p != 1 && p != 2)
        call_fail(c, "p must be 1 or 2, but is %lld", (long long)p);
    Axes axes = axis_bit(attr_axis(c, -1, rank_of(x)));
    Node *norm = build_reduce(g, p == 1 ? build_unary(g, MAP_ABS, x) : build_mul(g, x, x), COMBINE_SUM, axes);
    if (p == 2)
        norm = build_unary(g, MAP_SQRT, norm);
    return call_narrow(c,
                       build_div(g, x, emit_where(g, emit_not(g, build_binary_with(g, MAP_EQUAL, norm, 0)), norm, 1)));
}

static Node *lower_local_response_norm(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = emit_widen(g, call_ranked(c, 0, 2, MAX_RANK));
    int64_t size = attr_positive(c, "size");
    Node *rows = build_reshape(g, x, &SHAPE(size_of(x, 0), size_of(x, 1), shape_product(&x->shape, 2, rank_of(x))));
    Window window = {.rank = 1, .size = {size}, .stride = {1}, .dilation = {1}, .before = {dim_of((size - 1) / 2)}};
    Node *sums = build_pool(g, build_mul(g, rows, rows), &window, COMBINE_SUM, &rows->shape.dims[1]);
    Node *base =
        emit_plus(g, emit_times(g, sums, attr_float(c, "alpha", 1e-4F) / (double)size), attr_float(c, "bias", 1));
    Node *factor = build_binary_with(g, MAP_POW, base, -attr_float(c, "beta", 0.75F));
    return call_narrow(c, build_mul(g, x, build_reshape(g, factor, &x->shape)));
}

static Node *negative_log_likelihood(const OnnxCall *c, Node *log_probabilities) {
    enum { MEAN, SUM, NONE };
    Graph *g = c->g;
    Node *targets = call_indices(c, 1);
    if (rank_of(targets) + 1 != rank_of(log_probabilities))
        call_fail(c, "the targets must have one axis fewer than the scores");
    Node *weights = emit_filled(g, log_probabilities->dtype, &targets->shape, 1), *counts = build_int(g, KILN_BOOL, 1);
    if (attr_find(c, "ignore_index", ATTRIBUTE_INT))
        counts = emit_not(g, emit_equal(g, targets, build_int(g, KILN_INT64, attr_int(c, "ignore_index", 0))));
    targets = emit_where(g, counts, targets, 0);
    if (call_optional(c, 2))
        weights = emit_widen(g, build_take(g, call_ranked(c, 2, 1, 1), targets, 0, INDEX_CHECKED));
    Node *picked = emit_take_along(g, log_probabilities, build_unsqueeze(g, targets, axis_bit(1)), 1, INDEX_CHECKED);
    Node *loss = build_unary(g, MAP_NEG, build_mul(g, build_squeeze(g, picked, axis_bit(1)), weights));
    loss = emit_where(g, counts, loss, 0);
    int reduction = attr_choice(c, "reduction", CHOICES("mean", "sum", "none"));
    Axes all = axis_range(0, rank_of(loss));
    if (reduction != NONE)
        loss = emit_reduce_away(g, loss, COMBINE_SUM, all);
    if (reduction == MEAN)
        loss = build_div(g, loss, emit_reduce_away(g, emit_where(g, counts, weights, 0), COMBINE_SUM, all));
    return call_narrow(c, loss);
}

static Node *lower_likelihood_loss(const OnnxCall *c) {
    return negative_log_likelihood(c, emit_widen(c->g, call_ranked(c, 0, 2, MAX_RANK)));
}

static Node *lower_cross_entropy_loss(const OnnxCall *c) {
    Node *log_probabilities = emit_log_softmax(c->g, emit_widen(c->g, call_ranked(c, 0, 2, MAX_RANK)), axis_bit(1));
    call_give(c, 1, call_narrow(c, log_probabilities));
    return negative_log_likelihood(c, log_probabilities);
}

static const OnnxRule rules[] = {
    {"BatchNormalization", 1, {5, 5}, lower_batch_norm},
    {"GroupNormalization", 18, {3, 3}, lower_group_norm},
    {"InstanceNormalization", 1, {3, 3}, lower_instance_norm},
    {"LRN", 1, {1, 1}, lower_local_response_norm},
    {"LayerNormalization", 1, {2, 3}, lower_layer_norm},
    {"LpNormalization", 1, {1, 1}, lower_lp_norm},
    {"MeanVarianceNormalization", 9, {1, 1}, lower_mean_variance_norm},
    {"NegativeLogLikelihoodLoss", 12, {2, 3}, lower_likelihood_loss},
    {"RMSNormalization", 23, {2, 2}, lower_rms_norm},
    {"SoftmaxCrossEntropyLoss", 12, {2, 3}, lower_cross_entropy_loss},
};

const OnnxFamily onnx_norms = {"Norms and losses", rules, COUNT(rules)};
