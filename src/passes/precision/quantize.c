// Quantises products from calibrated ranges: one scale for an activation, and one for each filter of the weights.
#include "passes/precision/quantize.h"
#include "passes/shuffle.h"

#include <float.h>

// ---- Ranges. They are stated by tensor, but those names do not outlast the passes, as the products' origins do. ----

static bool has_float_weights(const Node *node) {
    return gemm_can_be_quantized(node) && dtype_compute(node->dtype) == KILN_FLOAT32 &&
           dtype_size(node->in[1]->dtype) > 1;
}

// The node that holds the same values as `node`, in whatever order.
static Node *values_of(Node *node) {
    Shuffle shuffle;
    return shuffle_source(node, &shuffle);
}

NodeList find_calibration_points(Arena *arena, Graph *g) {
    Node **named = NEW_ARRAY(arena, Node *, g->next_id);
    FOR_EACH_NODE (node, g) {
        if (node->tensor_name && node->shape.rank <= KILN_MAX_RANK && !named[values_of(node)->id])
            named[values_of(node)->id] = node;
    }
    NodeList points = {0};
    FOR_EACH_NODE (node, g) {
        Node **point = has_float_weights(node) ? &named[values_of(node->in[0])->id] : NULL;
        if (point && *point) {
            VEC_PUSH(arena, &points, *point);
            *point = NULL;
        }
    }
    return points;
}

int attach_ranges(Arena *arena, PassContext *context) {
    Graph *g = context->model->main;
    const Decisions *decisions = &context->decisions;
    context->ranges = table_create(arena);
    if (!decisions->ranges.count)
        return 0;
    int found = 0;
    Table *by_name = table_create(arena), *seen = table_create(arena);
    for (int i = 0; i < decisions->ranges.count; i++)
        table_put_string(by_name, decisions->ranges.items[i].name, &decisions->ranges.items[i]);
    NamedRange **by_node = NEW_ARRAY(arena, NamedRange *, g->next_id);
    FOR_EACH_NODE (node, g) {
        if (node->tensor_name && !by_node[values_of(node)->id])
            by_node[values_of(node)->id] = table_get_string(by_name, node->tensor_name);
    }
    FOR_EACH_NODE (node, g) {
        if (!op_has(node->op, IS_GEMM) || !node->origin)
            continue;
        // The origin cannot tell several products of one ONNX node apart, so none of them gets a range.
        const void *key = (const void *)&node->origin;
        bool is_first = !table_get(seen, key, sizeof(Origin *));
        table_put(seen, key, sizeof(Origin *), node);
        NamedRange *range = is_first ? by_node[values_of(node->in[0])->id] : NULL;
        table_put(context->ranges, key, sizeof(Origin *), range);
        found += range != NULL;
    }
    return found;
}

const NamedRange *range_of_product(const PassContext *context, const Node *gemm) {
    return table_get(context->ranges, (const void *)&gemm->origin, sizeof(Origin *));
}

// ---- Which products ----

static double work_of(const Node *gemm) {
    const Shape *weights = &gemm->in[1]->shape;
    return (double)dim_typical(shape_elements(&gemm->shape)) *
           (double)dim_typical(shape_product(weights, 1, weights->rank));
}

// Tensor cores read 16 bytes of channels at a time. A product that is far smaller than the others, such as a
// classifier, would add error and save no time.
bool *choose_quantized(Arena *arena, const Graph *g, const PassContext *context) {
    enum { CHANNEL_UNIT = 16, MIN_FILTERS = 8, NEGLIGIBLE_SHARE = 16 };
    double total = 0, count = 0;
    FOR_EACH_NODE (node, g) {
        if (has_float_weights(node)) {
            total += work_of(node);
            count++;
        }
    }
    bool *chosen = NEW_ARRAY(arena, bool, g->next_id);
    FOR_EACH_NODE (node, g) {
        if (!has_float_weights(node) || !precision_is_quantized(node_precision(context, node)) ||
            !range_of_product(context, node))
            continue;
        bool pays = last_size(node->in[1]).constant % CHANNEL_UNIT == 0 && last_size(node).constant >= MIN_FILTERS &&
                    work_of(node) * count * NEGLIGIBLE_SHARE >= total;
        chosen[node->id] = pays || node_has_own_precision(context, node);
    }
    return chosen;
}

// ---- Quantising ----

typedef struct {
    DType dtype;
    double scale, zero;
} QuantGrid;

static double lowest_of(DType dtype) { return scalar_to_double(dtype, dtype_lowest(dtype)); }
static double highest_of(DType dtype) { return scalar_to_double(dtype, dtype_highest(dtype)); }

// x in steps of the grid, rounded and clamped.
static Node *to_grid(Graph *g, Node *steps, DType dtype) {
    if (!dtype_is_float(dtype))
        steps = build_unary(g, MAP_ROUND, steps);
    steps = build_binary_with(g, MAP_MIN, build_binary_with(g, MAP_MAX, steps, lowest_of(dtype)), highest_of(dtype));
    return build_cast(g, steps, dtype);
}

static bool is_rectified(Node *node) {
    while (node->op == OP_POOL && node->attrs.pool.combine == COMBINE_MAX)
        node = node->in[0];
    return node_is_map(node, MAP_MAX) && constant_is(node->in[1], 0);
}

// A zero point is free, except where a window is padded.
static QuantGrid choose_grid(const Node *gemm, Precision precision, Range range) {
    double low = is_rectified(values_of(gemm->in[0])) ? 0 : range.low, largest = fmax(-low, range.high);
    bool is_padded = false;
    for (int i = 0; gemm->op == OP_CONV && i < gemm->attrs.gemm.window->rank; i++)
        is_padded |= gemm->attrs.gemm.window->size[i] > 1 || !dim_is(gemm->attrs.gemm.window->before[i], 0);
    DType dtype = precision == PRECISION_FP8 ? KILN_FLOAT8_E4M3FN : low == 0 ? KILN_UINT8 : KILN_INT8;
    if (largest < FLT_MIN / FLT_EPSILON)
        return (QuantGrid){dtype, 1};
    if (dtype != KILN_INT8 || is_padded || -low == range.high)
        return (QuantGrid){dtype, (float)(largest / highest_of(dtype))};
    double scale = (float)((range.high - low) / UINT8_MAX);
    return (QuantGrid){dtype, scale, round(INT8_MIN - low / scale)};
}

// Quantises under the views and max pools, where the work joins the epilogue of whatever computes the values.
static Node *quantize(Graph *g, Node *x, const QuantGrid *grid, int depth) {
    enum { MAX_DEPTH = 6, MAX_PIECES = 8 };
    bool is_view = op_has(x->op, IS_VIEW) && x->op != OP_PAD && x->op != OP_SLICE && x->n_in <= MAX_PIECES;
    bool picks = x->op == OP_POOL && x->attrs.pool.combine == COMBINE_MAX && x->in[0]->n_uses == 1;
    if ((is_view || picks) && depth < MAX_DEPTH && !x->in[0]->is_constant) {
        Node *in[MAX_PIECES];
        for (int i = 0; i < x->n_in; i++)
            in[i] = i == 0 || x->op == OP_CONCAT ? quantize(g, x->in[i], grid, depth + 1) : x->in[i];
        Node like = *x;
        like.dtype = grid->dtype;
        return build_like(g, &like, in);
    }
    // Clamping to an unsigned grid does what a ReLU does.
    if (grid->dtype == KILN_UINT8 && node_is_map(x, MAP_MAX) && constant_is(x->in[1], 0))
        x = x->in[0];
    const Origin *origin = g->origin;
    g->origin = x->origin ? x->origin : origin;
    Node *steps = build_map(g, MAP_MUL, KILN_FLOAT32, (Node *[]){x, build_float(g, KILN_FLOAT32, 1 / grid->scale)});
    Node *values = to_grid(g, build_binary_with(g, MAP_ADD, steps, grid->zero), grid->dtype);
    g->origin = origin;
    return values;
}

static Quantized quantize_operand(Graph *g, const PassContext *context, const Node *gemm) {
    QuantGrid grid = choose_grid(gemm, node_precision(context, gemm), range_of_product(context, gemm)->range);
    return (Quantized){quantize(g, gemm->in[0], &grid, 0), build_float(g, KILN_FLOAT32, grid.scale),
                       build_float(g, KILN_FLOAT32, grid.zero)};
}

// The least scale of each filter that keeps its weights in range.
static Node *filter_scales(Graph *g, Node *weights, DType dtype) {
    Node *largest =
        build_reduce(g, build_unary(g, MAP_ABS, build_cast(g, weights, KILN_FLOAT32)), COMBINE_MAX, ~(Axes)1);
    return build_binary_with(g, MAP_DIV, build_binary_with(g, MAP_MAX, largest, FLT_MIN / FLT_EPSILON),
                             highest_of(dtype));
}

// Without its last few bits, a scale comes out the same again from the weights that it has quantised. So an engine file
// can hold those in place of the floats.
static Node *coarsen(Graph *g, Node *scales) {
    enum { STEP = 64, QUIET_NAN = 0x7fc00000 };
    Node *bits = build_binary_with(g, MAP_MIN, build_bitcast(g, scales, KILN_UINT32), QUIET_NAN);
    bits = build_binary_with(g, MAP_AND, build_binary_with(g, MAP_ADD, bits, STEP / 2.0), ~(STEP - 1U));
    return build_bitcast(g, bits, KILN_FLOAT32);
}

static Quantized quantize_weights(Graph *g, Node *weights, Node *scale, DType dtype) {
    Node *steps = build_div(g, build_cast(g, weights, KILN_FLOAT32), scale);
    return (Quantized){to_grid(g, steps, dtype), scale, build_float(g, KILN_FLOAT32, 0)};
}

static Node *product_of_operand(Graph *g, const Node *gemm, Quantized x) {
    DType dtype = dtype_is_float(x.values->dtype) ? x.values->dtype : KILN_INT8;
    Node *weights = gemm->in[1];
    Node *scales = coarsen(g, filter_scales(g, weights, dtype));
    return build_quantized_gemm(g, gemm, x, quantize_weights(g, weights, scales, dtype));
}

Node *build_calibrated_gemm(Graph *g, const PassContext *context, const Node *gemm) {
    return product_of_operand(g, gemm, quantize_operand(g, context, gemm));
}

// ---- Sums of two convolutions. With one scale for both, a kernel can add the second to the first's integer sums. ----

typedef struct {
    Node *gemms[2], *biases[2]; // a bias may be NULL
} Sum;

// Each weight adds a rounding error, so a deep product would suffer far more from a larger step than a shallow one
// does.
static bool are_about_as_deep(Node *const gemms[2]) {
    int64_t depths[2];
    for (int i = 0; i < COUNT(depths); i++)
        depths[i] = shape_product(&gemms[i]->in[1]->shape, 1, gemms[i]->in[1]->shape.rank).constant;
    return depths[0] <= 2 * depths[1] && depths[1] <= 2 * depths[0];
}

static bool find_sum(const PassContext *context, const bool *chosen, const Node *node, Sum *sum) {
    if (!node_is_map(node, MAP_ADD) || node->dtype != KILN_FLOAT32)
        return false;
    QuantGrid grids[2];
    for (int i = 0; i < COUNT(grids); i++) {
        Node *term = node->in[i];
        const bool has_bias = node_is_map(term, MAP_ADD) && term->n_uses == 1 && is_channel_constant(term->in[1]);
        sum->biases[i] = has_bias ? term->in[1] : NULL;
        const Node *gemm = sum->gemms[i] = has_bias ? term->in[0] : term;
        if (gemm->op != OP_CONV || gemm->n_uses > 1 || !chosen[gemm->id])
            return false;
        grids[i] = choose_grid(gemm, node_precision(context, gemm), range_of_product(context, gemm)->range);
    }
    return grids[0].dtype == grids[1].dtype && !dtype_is_float(grids[0].dtype) && !grids[0].zero && !grids[1].zero &&
           are_about_as_deep(sum->gemms);
}

// The smaller term gets the larger one's rounding step.
static Node *build_sum(Graph *g, const PassContext *context, const Sum *sum) {
    Quantized x[2];
    Node *scale = NULL, *terms[2];
    for (int i = 0; i < COUNT(x); i++) {
        x[i] = quantize_operand(g, context, sum->gemms[i]);
        Node *own = build_mul(g, filter_scales(g, sum->gemms[i]->in[1], KILN_INT8), x[i].scale);
        scale = scale ? build_binary(g, MAP_MAX, scale, own) : own;
    }
    scale = coarsen(g, scale);
    const Origin *origin = g->origin;
    for (int i = 0; i < COUNT(x); i++) {
        const Node *gemm = sum->gemms[i];
        g->origin = gemm->origin;
        const Quantized w = quantize_weights(g, gemm->in[1], build_div(g, scale, x[i].scale), KILN_INT8);
        terms[i] = build_raw_gemm(g, gemm, x[i].values, w.values);
    }
    g->origin = origin;
    Node *y = build_mul(g, build_cast(g, build_add(g, terms[0], terms[1]), KILN_FLOAT32), build_flatten(g, scale));
    for (int i = 0; i < COUNT(x); i++)
        y = sum->biases[i] ? build_add(g, y, sum->biases[i]) : y;
    return y;
}

// ---- The pass ----

typedef struct {
    const PassContext *context;
    Arena *arena;
    const bool *chosen;
    Sum **sums;       // by node id
    Table *quantized; // Quantized * by the node that an int8 convolution reads
} Quantizing;

// A shortcut reads the copy that a convolution reads, so that only one byte of each element is stored.
static Node *read_shortcuts(Graph *g, Node *node, const Quantizing *quantizing) {
    Node *in[2];
    for (int i = 0; i < COUNT(in); i++) {
        const Quantized *x = table_get(quantizing->quantized, (const void *)&node->in[i], sizeof(Node *));
        in[i] = x ? build_mul(g, build_sub(g, build_cast(g, x->values, KILN_FLOAT32), x->zero), x->scale) : node->in[i];
    }
    return build_like(g, node, in);
}

static Node *visit(Graph *g, Node *node, void *argument) {
    const Quantizing *quantizing = argument;
    if (quantizing->sums[node->id])
        return build_sum(g, quantizing->context, quantizing->sums[node->id]);
    if (node_is_map(node, MAP_ADD) && !node->is_constant &&
        precision_is_quantized(node_precision(quantizing->context, node)))
        return read_shortcuts(g, node, quantizing);
    if (!quantizing->chosen[node->id])
        return node;
    Quantized x = quantize_operand(g, quantizing->context, node);
    if (node->op == OP_CONV && !dtype_is_float(x.values->dtype) && node->in[0]->op != OP_INPUT)
        table_put(quantizing->quantized, (const void *)&node->in[0], sizeof(Node *),
                  arena_copy(quantizing->arena, &x, sizeof x));
    return product_of_operand(g, node, x);
}

void pass_quantize(Graph *g, const PassContext *context) {
    if (!context->decisions.ranges.count)
        return;
    Arena *scratch = arena_scratch();
    bool *chosen = choose_quantized(scratch, g, context);
    Sum **sums = NEW_ARRAY(scratch, Sum *, g->next_id);
    FOR_EACH_NODE (node, g) {
        Sum sum;
        if (context->options.adds_gemms && find_sum(context, chosen, node, &sum)) {
            sums[node->id] = arena_copy(scratch, &sum, sizeof sum);
            chosen[sum.gemms[0]->id] = chosen[sum.gemms[1]->id] = false;
        }
    }
    graph_rewrite(g, visit, &(Quantizing){context, scratch, chosen, sums, table_create(scratch)});
    arena_destroy(scratch);
}
