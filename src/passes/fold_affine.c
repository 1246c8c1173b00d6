// Joins the per-channel scales and shifts after a product, such as a batch norm, into one of each, and folds the scale
// into the weights. Each step is taken only if the constants show that it changes no more than rounding; what is left
// runs in the product's epilogue. The new weights are deferred constants, computed only when they are loaded.
//
// One channel can tip those tests, so refittable constants take only the steps that nearly any values pass.
#include "ir/magnitude.h"
#include "passes/pass.h"

#include <float.h>

// Moving a scale moves the point of overflow by as much.
enum { MAX_GROWTH = 1 << 12 };

// ---- Per-channel constants ----

// The operand of `node` that a per-channel constant is applied to, or NULL.
static Node *operand_of(Node *node, MapOp map, Node **constant) {
    bool commutes = map == MAP_ADD || map == MAP_MUL;
    for (int i = 0; node_is_map(node, map) && i <= commutes; i++)
        if (is_channel_constant(node->in[1 - i]) && node->in[i]->n_uses <= 1) {
            *constant = node->in[1 - i];
            return node->in[i];
        }
    return NULL;
}

// The same vector as plain data, since it is about to be read.
static Node *stored(Graph *g, Node *vector) {
    const Node *source = unbroadcast(vector);
    return build_broadcast(g, build_constant(g, source->dtype, &source->shape, constant_data(g, source)),
                           &vector->shape);
}

static Node *wide_vector(Graph *g, Node *constant) {
    return constant ? stored(g, build_cast(g, build_channel_values(g, constant), dtype_compute(constant->dtype)))
                    : NULL;
}

// How many values a stored vector has: 1 if all channels share one.
static int64_t count_of(Node *vector) { return last_size(unbroadcast(vector)).constant; }

static double value_at(Node *vector, int64_t channel) {
    return scalar_load(vector->dtype, unbroadcast(vector)->attrs.data, channel % count_of(vector)).f;
}

typedef struct {
    double least, most; // a NaN counts as infinite
} Magnitudes;

static Magnitudes magnitudes_of(Node *vector) {
    Magnitudes found = {INFINITY, 0};
    for (int64_t i = 0; i < count_of(vector); i++) {
        const double magnitude = fmin(fabs(value_at(vector, i)), INFINITY);
        found = (Magnitudes){fmin(found.least, magnitude), fmax(found.most, magnitude)};
    }
    return found;
}

static bool is_movable_factor(Node *vector, double most) {
    const Magnitudes own = magnitudes_of(vector);
    return own.least >= MIN_MOVABLE_FACTOR && own.most <= most;
}

// Whether (x + first) + second may become x + (first + second). Not if the second is lost in the first, as the epsilon
// of (x - 1) + 1e-9 would be, nor if it undoes the first, which is then there for its rounding.
static bool shifts_join(const Graph *g, Node *first, Node *second) {
    const double least_share = 0x1p-18;
    if (first->is_refittable || second->is_refittable || !is_movable_addend(g, first) || !is_movable_addend(g, second))
        return false;
    for (int64_t i = 0; i < max_i64(count_of(first), count_of(second)); i++) {
        const double a = value_at(first, i), b = value_at(second, i);
        if (b != 0 && fmin(fabs(b), fabs(a + b)) < least_share * fabs(a))
            return false;
    }
    return true;
}

// ---- Joining scales and shifts ----

// base * scale + shift. The two are stored vectors in the compute type, or NULL.
typedef struct {
    Node *base, *scale, *shift;
} Affine;

// The sums of a product, or those of two quantised ones together.
static bool is_product(const Node *node) {
    if (node_is_map(node, MAP_ADD) && dtype_is_integer(node->dtype))
        return op_has(node->in[0]->op, IS_GEMM) && op_has(node->in[1]->op, IS_GEMM);
    return op_has(node->op, IS_GEMM);
}

// Reads what this pass has already made of the nodes up to `node`.
static bool read_affine(Graph *g, Node *node, Affine *affine) {
    Node *scale = NULL, *shift = NULL, *operand = operand_of(node, MAP_ADD, &shift);
    node = operand ? operand : node;
    operand = operand_of(node, MAP_MUL, &scale);
    node = operand ? operand : node;
    if (!is_product(node_is_map(node, MAP_CAST) ? node->in[0] : node))
        return false;
    *affine = (Affine){node, wide_vector(g, scale), wide_vector(g, shift)};
    return true;
}

static bool append_scale(Graph *g, Affine *affine, MapOp map, Node *factor) {
    if (factor->is_refittable || !is_movable_factor(factor, MAX_MOVABLE_FACTOR) ||
        (affine->scale && !is_movable_factor(affine->scale, MAX_GROWTH)) ||
        (affine->shift && !is_movable_addend(g, affine->shift)))
        return false;
    Node *scale = affine->scale ? affine->scale : build_float(g, factor->dtype, 1);
    affine->scale = build_binary(g, map, scale, factor);
    affine->shift = affine->shift ? build_binary(g, map, affine->shift, factor) : NULL;
    return true;
}

static bool append_shift(Graph *g, Affine *affine, MapOp map, Node *shift) {
    if (map == MAP_SUB)
        shift = stored(g, build_unary(g, MAP_NEG, shift));
    if (affine->shift && !shifts_join(g, affine->shift, shift))
        return false;
    affine->shift = affine->shift ? build_add(g, affine->shift, shift) : shift;
    return true;
}

static Node *build_affine(Graph *g, const Affine *affine, DType dtype) {
    Node *y = affine->scale ? build_map(g, MAP_MUL, dtype, (Node *[]){affine->base, affine->scale}) : affine->base;
    return build_cast(g, affine->shift ? build_map(g, MAP_ADD, dtype, (Node *[]){y, affine->shift}) : y, dtype);
}

static bool is_dequantized(const Affine *affine) {
    return affine->scale && node_is_map(affine->base, MAP_CAST) && dtype_is_integer(affine->base->in[0]->dtype);
}

// The sum of a quantised product and a quantised shortcut, scaled: both have a scale that can take the factor. Or NULL.
static Node *scale_residual(Graph *g, Node *sum, MapOp map, Node *factor) {
    for (int i = 0; i < 2 && node_is_map(sum, MAP_ADD) && sum->dtype == KILN_FLOAT32; i++) {
        Node *step = NULL, *codes = operand_of(sum->in[1 - i], MAP_MUL, &step);
        Affine product, shortcut = {codes, codes ? wide_vector(g, step) : NULL};
        if (sum->in[0]->n_uses <= 1 && sum->in[1]->n_uses <= 1 && is_dequantized(&shortcut) &&
            read_affine(g, sum->in[i], &product) && is_dequantized(&product) &&
            append_scale(g, &product, map, factor) && append_scale(g, &shortcut, map, factor))
            return build_add(g, build_affine(g, &product, sum->dtype), build_affine(g, &shortcut, sum->dtype));
    }
    return NULL;
}

static Node *join_affine(Graph *g, Node *node, void *is_exact) {
    if (node->op != OP_MAP || node->is_constant || !dtype_is_float(node->dtype) || ((const bool *)is_exact)[node->id])
        return node;
    MapOp map = node->attrs.map;
    bool scales = map == MAP_MUL || map == MAP_DIV;
    Node *constant = NULL,
         *operand = scales || map == MAP_ADD || map == MAP_SUB ? operand_of(node, map, &constant) : NULL;
    Affine affine;
    if (!operand)
        return node;
    if (read_affine(g, operand, &affine))
        return (scales ? append_scale : append_shift)(g, &affine, map, wide_vector(g, constant))
                   ? build_affine(g, &affine, node->dtype)
                   : node;
    Node *scaled =
        scales && node->dtype == KILN_FLOAT32 ? scale_residual(g, operand, map, wide_vector(g, constant)) : NULL;
    return scaled ? scaled : node;
}

// ---- Scaling the weights ----

typedef struct {
    const PassContext *context;
    const bool *is_exact;
} Folding;

// Whether the scaled weights keep their digits, also in the type that a precision narrows them to.
static bool weights_hold(const Graph *g, const Node *weights, Magnitudes scale, Precision precision) {
    const double least_normal_half = 0x1p-14, mildest_shrinking = 1.0 / 16;
    const bool becomes_half = precision == PRECISION_FP16 || precision_is_quantized(precision);
    // Narrowing to float16 blurs the smallest weights in any case. A mild scale blurs them by a few more bits.
    const double least = becomes_half && scale.least < mildest_shrinking ? least_normal_half : FLT_MIN;
    const double most = dtype_highest(becomes_half ? KILN_FLOAT16 : KILN_BFLOAT16).f;
    return constant_within(g, weights, least / scale.least, most / scale.most);
}

static Node *scale_weights(Graph *g, Node *node, void *argument) {
    const Folding *folding = argument;
    Node *scale = NULL, *gemm = node->is_constant ? NULL : operand_of(node, MAP_MUL, &scale);
    if (!gemm || !op_has(gemm->op, IS_GEMM) || (gemm->op == OP_MATMUL && gemm->shape.rank != 2) ||
        folding->is_exact[node->id])
        return node;
    // Weights that a model keeps in 16 bits are exact, and would not be once scaled.
    Node *weights = gemm->in[1];
    if (!weights->is_constant || weights->is_refittable || scale->is_refittable ||
        (weights->dtype != KILN_FLOAT32 && weights->dtype != KILN_FLOAT64))
        return node;
    scale = wide_vector(g, scale);
    if (!is_movable_factor(scale, MAX_GROWTH) ||
        !weights_hold(g, weights, magnitudes_of(scale), node_precision(folding->context, gemm)))
        return node;
    Node *per_filter = build_unsqueeze(g, scale, ((1U << weights->shape.rank) - 1) & ~1U);
    g->origin = gemm->origin;
    weights = build_map(g, MAP_MUL, weights->dtype, (Node *[]){weights, per_filter});
    return build_cast(g, build_like(g, gemm, (Node *[]){gemm->in[0], weights}), node->dtype);
}

// ---- The pass ----

// A cast to 8 or 16 bits is left out: it quantises what has been rounded already.
static bool is_discontinuous(const Node *node) {
    const bool to_index = node_is_map(node, MAP_CAST) && dtype_is_integer(node->dtype) && dtype_size(node->dtype) >= 4;
    return to_index || node_is_map(node, MAP_FLOOR) || node_is_map(node, MAP_CEIL) || node_is_map(node, MAP_REM) ||
           node_is_map(node, MAP_EQUAL);
}

// By node id: whether maps and views lead from it to such a step, where a product of whole numbers may have to come out
// whole.
static bool *find_exact(Arena *arena, Graph *g) {
    graph_dce_if_grown(g);
    bool *is_exact = NEW_ARRAY(arena, bool, g->next_id);
    for (const Node *node = g->last; node; node = node->prev) {
        const bool passes_on = is_exact[node->id] && (node->op == OP_MAP || op_has(node->op, IS_VIEW));
        const bool needs_exact = passes_on || is_discontinuous(node);
        for (int i = 0; needs_exact && i < node->n_in; i++)
            is_exact[node->in[i]->id] |= dtype_is_float(node->in[i]->dtype);
    }
    return is_exact;
}

void pass_fold_affine(Graph *g, const PassContext *context) {
    Arena *scratch = arena_scratch();
    graph_rewrite(g, join_affine, find_exact(scratch, g));
    graph_rewrite(g, scale_weights, &(Folding){context, find_exact(scratch, g)});
    arena_destroy(scratch);
}
