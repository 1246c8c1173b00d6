// The option "weights": rounds the float weights of products to a few bits, with a scale for each block of a row.
//
// The codes and scales are deferred constants, so each matrix is rounded only when it is loaded.
#include "ir/magnitude.h"
#include "passes/pass.h"

enum { BLOCK = 32, LEAST_PACKED_ELEMENTS = 64 * 64 };

typedef struct {
    int bits;
    Table *packed; // by the weights of a product: their OP_DEQUANTIZE, or themselves until that is built
} WeightPacking;

static bool is_candidate(const Node *node) {
    if (node->op != OP_MATMUL || node->is_constant || node->shape.rank != 2)
        return false;
    const Node *weights = node->in[1];
    return weights->is_constant && weights->op != OP_BROADCAST && dtype_compute(weights->dtype) == KILN_FLOAT32 &&
           dtype_size(weights->dtype) > 1 && last_size(weights).constant >= BLOCK &&
           shape_elements(&weights->shape).constant >= LEAST_PACKED_ELEMENTS;
}

// Float16, unless the weights are too large for that, or so small that its subnormal scales would blur them.
static DType scale_type(const Graph *g, const Node *weights, int zero) {
    const double least_normal_half = 0x1p-14;
    const bool fits =
        weights->dtype == KILN_FLOAT16 || constant_within(g, weights, 0, dtype_highest(KILN_FLOAT16).f * zero);
    return fits && !constant_within(g, weights, 0, least_normal_half * zero) ? KILN_FLOAT16 : KILN_FLOAT32;
}

// The weight of largest magnitude in each block gets code 0, which lies furthest from the zero point.
static Node *pack(Graph *g, Node *weights, int bits) {
    const BlockFormat format = {.bits = bits, .block = BLOCK, .zero = 1 << (bits - 1)};
    const Dim rows = weights->shape.dims[0], depth = last_size(weights), blocks = dim_div_up(depth, dim_of(BLOCK));
    const Dim padded = dim_times(blocks, BLOCK);
    const Axes within_block = 1U << 2;
    Node *zero = build_float(g, KILN_FLOAT32, 0);
    Node *x = build_pad_axis(g, build_cast(g, weights, KILN_FLOAT32), 1, dim_of(0), dim_sub(padded, depth), zero);
    x = build_reshape(g, x, &SHAPE(rows, blocks, dim_of(BLOCK)));
    Node *low = build_reduce(g, x, COMBINE_MIN, within_block), *high = build_reduce(g, x, COMBINE_MAX, within_block);
    Node *extreme = build_select(g, build_binary(g, MAP_LESS, build_unary(g, MAP_NEG, low), high), high, low);
    // A block of zeros gets +0, whatever their signs.
    Node *scales = build_add(g, build_binary_with(g, MAP_MUL, extreme, -1.0 / format.zero), zero);
    scales = build_cast(g, scales, scale_type(g, weights, format.zero));

    // A block with a NaN or an infinity has that for its scale, and so spreads it as the weights would.
    Node *steps = build_div(g, x, build_cast(g, scales, KILN_FLOAT32));
    steps = build_select(g, build_unary(g, MAP_IS_NAN, steps), zero, build_unary(g, MAP_ROUND, steps));
    steps = build_binary_with(g, MAP_MIN, build_binary_with(g, MAP_MAX, steps, -format.zero), format.zero - 1);
    Node *codes = build_cast(g, build_binary_with(g, MAP_ADD, steps, format.zero), KILN_UINT8);
    codes = build_slice_axis(g, build_reshape(g, codes, &SHAPE(rows, padded)), 1, dim_of(0), depth);
    return build_dequantize(g, weights->dtype, depth, build_packed_codes(g, codes, bits),
                            build_reshape(g, scales, &SHAPE(rows, blocks)), NULL, format);
}

static Node *packed_form(Graph *g, const WeightPacking *packing, Node *weights) {
    Node *known = table_get(packing->packed, (const void *)&weights, sizeof(Node *));
    if (known == weights) {
        known = pack(g, weights, packing->bits);
        table_put(packing->packed, (const void *)&weights, sizeof(Node *), known);
    }
    return known;
}

// An embedding that is tied to a product's weights reads the packed ones too, so that the floats are not kept.
static Node *visit(Graph *g, Node *node, void *packing) {
    const int operand = node->op == OP_MATMUL;
    const bool reads_weights = is_candidate(node) || (node->op == OP_GATHER && !node->is_constant);
    Node *packed = reads_weights ? packed_form(g, packing, node->in[operand]) : NULL;
    if (!packed)
        return node;
    return build_like(g, node,
                      operand ? (Node *[]){node->in[0], packed} : (Node *[]){packed, node->in[1], node->in[2]});
}

void pass_pack_weights(Graph *g, const PassContext *context) {
    if (!context->options.weight_bits)
        return;
    Arena *scratch = arena_scratch();
    WeightPacking packing = {context->options.weight_bits, table_create(scratch)};
    FOR_EACH_NODE (node, g) {
        if (is_candidate(node))
            table_put(packing.packed, (const void *)&node->in[1], sizeof(Node *), node->in[1]);
    }
    graph_rewrite(g, visit, &packing);
    arena_destroy(scratch);
}
