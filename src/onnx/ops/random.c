// Random numbers are a hash of the seed, the run, the loop iterations and the element's position. So they need no
// state, and every back end draws the same ones.
#include "base/hash.h"
#include "onnx/operators.h"

// A uniform float32 takes this many bits of the hash.
enum { FRACTION_BITS = 24 };
enum { FLOAT_SEED, WHOLE_SEED };

static Node *word(Graph *g, uint64_t value) { return build_scalar(g, KILN_UINT64, (Scalar){.u = value}); }

static Node *shift_in(Graph *g, Node *x, uint64_t bits) {
    return build_binary(g, MAP_XOR, x, build_binary(g, MAP_SHIFT_RIGHT, x, word(g, bits)));
}

// Output number `counter` of the SplitMix64 generator that starts from `state`.
static Node *split_mix(Graph *g, Node *state, Node *counter) {
    static const struct {
        uint64_t shift, factor;
    } rounds[] = {{30, 0xbf58476d1ce4e5b9U}, {27, 0x94d049bb133111ebU}, {31, 1}};
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15U;
    Node *x = build_add(g, build_mul(g, build_cast(g, counter, KILN_UINT64), word(g, golden_ratio)), state);
    for (int i = 0; i < COUNT(rounds); i++)
        x = build_mul(g, shift_in(g, x, rounds[i].shift), word(g, rounds[i].factor));
    return x;
}

static Node *random_words(const OnnxCall *c, const Shape *shape) {
    Graph *g = c->g;
    Model *model = g->model;
    if (!model->run_counter)
        model->run_counter = model_add_symbol(model, "run", 0, INT64_MAX, 0);
    model->run_counter->counts_runs = true;
    const bool is_whole = c->rule->variant == WHOLE_SEED;
    const OnnxAttribute *seed = attr_find(c, "seed", is_whole ? ATTRIBUTE_INT : ATTRIBUTE_FLOAT);
    Node *state = word(g, !seed      ? hash_word(1, c->im->streams++)
                          : is_whole ? hash_word(0, (uint64_t)seed->i)
                                     : hash_bytes(0, &seed->f, sizeof seed->f));
    state = split_mix(g, state, emit_index(g, dim_symbol(model->dims, model->run_counter)));
    for (const Scope *scope = c->scope; scope; scope = scope_parent(scope))
        if (scope->iteration)
            state = split_mix(g, state, emit_index(g, dim_symbol(model->dims, scope->iteration)));
    return split_mix(g, state, build_reshape(g, emit_positions(g, shape_elements(shape), 0, 1), shape));
}

// From 0 to below 1. Each `part`, 0 or 1, takes other bits.
static Node *fractions(Graph *g, Node *words, int part) {
    Node *bits = build_binary_with(g, MAP_SHIFT_RIGHT, words, part * FRACTION_BITS);
    bits = build_cast(g, build_binary_with(g, MAP_AND, bits, (1 << FRACTION_BITS) - 1), KILN_INT32);
    return emit_times(g, build_cast(g, bits, KILN_FLOAT32), ldexp(1, -FRACTION_BITS));
}

static Node *words_for_output(const OnnxCall *c) {
    Shape shape = c->n_in ? call_input(c, 0)->shape : call_shape(c, call_values(c, 0, "shape", 0));
    return random_words(c, &shape);
}

static Node *as_output(const OnnxCall *c, Node *y) {
    return build_cast(c->g, y, attr_dtype(c, "dtype", c->n_in ? call_input(c, 0)->dtype : KILN_FLOAT32));
}

static Node *lower_uniform(const OnnxCall *c) {
    double low = attr_float(c, "low", 0), high = attr_float(c, "high", 1);
    return as_output(c, emit_plus(c->g, emit_times(c->g, fractions(c->g, words_for_output(c), 0), high - low), low));
}

// Box and Muller's transform.
static Node *lower_normal(const OnnxCall *c) {
    Graph *g = c->g;
    Node *words = words_for_output(c);
    Node *radii =
        build_unary(g, MAP_SQRT, emit_times(g, build_unary(g, MAP_LOG, emit_one_minus(g, fractions(g, words, 0))), -2));
    Node *y = build_mul(g, radii, build_unary(g, MAP_COS, emit_times(g, fractions(g, words, 1), 2 * M_PI)));
    return as_output(c, emit_plus(g, emit_times(g, y, attr_float(c, "scale", 1)), attr_float(c, "mean", 0)));
}

static Node *lower_bernoulli(const OnnxCall *c) {
    Node *chances = build_cast(c->g, call_input(c, 0), KILN_FLOAT32);
    return as_output(c, emit_less(c->g, fractions(c->g, words_for_output(c), 0), chances));
}

// A sample is the number of classes whose cumulative probability it passes.
static Node *lower_multinomial(const OnnxCall *c) {
    Graph *g = c->g;
    Node *logits = build_unsqueeze(g, build_cast(g, call_ranked(c, 0, 2, 2), KILN_FLOAT32), axis_bit(1));
    Node *sums = build_scan(g, build_softmax(g, logits, axis_bit(2)), COMBINE_SUM);
    Node *words = random_words(c, &SHAPE(size_of(logits, 0), dim_of(attr_count(c, "sample_size")), dim_of(1)));
    Node *draws = build_mul(g, fractions(g, words, 0), build_reduce(g, sums, COMBINE_MAX, axis_bit(2)));
    Node *passed =
        emit_reduce_away(g, build_cast(g, emit_at_most(g, sums, draws), KILN_INT64), COMBINE_SUM, axis_bit(2));
    return build_cast(g, emit_clamp_index(g, passed, size_of(logits, 2)), attr_dtype(c, "dtype", KILN_INT32));
}

// It draws nothing unless it may be in training mode.
static Node *lower_dropout(const OnnxCall *c) {
    enum { X, RATIO, TRAINING };
    Graph *g = c->g;
    Node *x = call_input(c, X), *is_kept = emit_filled(g, KILN_BOOL, &x->shape, 1);
    Node *ratio = emit_where(g, call_scalar(c, TRAINING, KILN_BOOL, 0), call_scalar(c, RATIO, KILN_FLOAT32, 0.5), 0);
    Scalar known;
    if (constant_uniform(ratio, &known) && !(known.f >= 0 && known.f < 1))
        call_fail(c, "the ratio must be from 0 to below 1, but is %g", known.f);
    if (!constant_is(ratio, 0)) {
        Node *wide = emit_widen(g, call_float(c, X)), *share = build_cast(g, emit_one_minus(g, ratio), wide->dtype);
        is_kept = emit_at_most(g, ratio, fractions(g, random_words(c, &x->shape), 0));
        x = call_narrow(c, build_div(g, build_mul(g, wide, build_cast(g, is_kept, wide->dtype)), share));
    }
    call_give(c, 1, c->opset < 10 ? call_narrow(c, is_kept) : is_kept);
    return x;
}

static const OnnxRule rules[] = {
    {"Bernoulli", 15, {1, 1}, lower_bernoulli},         {"Dropout", 1, {1, 1}, lower_dropout},
    {"Dropout", 12, {1, 3}, lower_dropout, WHOLE_SEED}, {"Multinomial", 7, {1, 1}, lower_multinomial},
    {"RandomNormal", 1, {0, 0}, lower_normal},          {"RandomNormalLike", 1, {1, 1}, lower_normal},
    {"RandomUniform", 1, {0, 0}, lower_uniform},        {"RandomUniformLike", 1, {1, 1}, lower_uniform},
};

const OnnxFamily onnx_random = {"Random numbers", rules, COUNT(rules)};
