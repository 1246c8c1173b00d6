#include "onnx/ops/block_weights.h"

#include <limits.h>

void note_block_weights(const OnnxCall *c, const Node *expanded, BlockWeights weights) {
    const Node *codes = weights.codes, *zeros = weights.zeros;
    if (rank_of(codes) != 2 || !expanded->is_constant || !dtype_is_integer(codes->dtype) ||
        dtype_bits(codes->dtype) > CHAR_BIT || !can_dequantize(expanded->dtype, codes, weights.scales, NULL) ||
        (zeros && (zeros->dtype != codes->dtype || !shape_same(&zeros->shape, &weights.scales->shape))) ||
        !dim_same(size_of(weights.scales, !weights.axis), size_of(codes, !weights.axis)))
        return;
    if (weights.block >= size_of(codes, weights.axis).constant)
        weights.block = round_up(size_of(codes, weights.axis).constant, 2 * (int64_t)BLOCK_UNIT);
    if (weights.block % BLOCK_UNIT)
        return;
    table_put(c->im->block_weights, (const void *)&expanded, sizeof(Node *),
              arena_copy(c->im->arena, &weights, sizeof weights));
}

// With the blocks along its rows.
static Node *by_rows(Graph *g, const BlockWeights *weights, Node *x) { return build_move_axis(g, x, weights->axis, 1); }

static Node *unsigned_codes(Graph *g, const BlockWeights *weights, Node *x, int offset) {
    return build_cast(g, emit_plus(g, build_cast(g, by_rows(g, weights, x), KILN_INT32), offset), KILN_UINT8);
}

static bool is_all_zeros(Graph *g, Node *zeros) {
    return !zeros || constant_is(build_reduce(g, build_cast(g, zeros, KILN_BOOL), COMBINE_MAX, axis_range(0, 2)), 0);
}

static Node *pack(Graph *g, const BlockWeights *weights, DType dtype) {
    const DType stored = weights->codes->dtype;
    const int bits = dtype_bits(stored), offset = dtype_is_unsigned(stored) ? 0 : 1 << (bits - 1);
    Node *zeros = is_all_zeros(g, weights->zeros) ? NULL : unsigned_codes(g, weights, weights->zeros, offset);
    return build_dequantize(g, dtype, size_of(weights->codes, weights->axis),
                            build_packed_codes(g, unsigned_codes(g, weights, weights->codes, offset), bits),
                            by_rows(g, weights, weights->scales), zeros,
                            (BlockFormat){.bits = bits, .block = weights->block, .zero = offset});
}

Node *as_packed(const OnnxCall *c, Node *x, int axis) {
    int own_axis = axis;
    for (const Node *node = x; rank_of(node) == 2 && dtype_compute(node->dtype) == KILN_FLOAT32; node = node->in[0]) {
        const BlockWeights *weights = table_get(c->im->block_weights, (const void *)&node, sizeof(Node *));
        if (weights && weights->axis == own_axis && can_dequantize(x->dtype, weights->codes, weights->scales, NULL))
            return build_move_axis(c->g, pack(c->g, weights, x->dtype), 1, axis);
        if (node->op == OP_TRANSPOSE)
            own_axis = !own_axis;
        else if (!node_is_map(node, MAP_CAST) || dtype_size(node->dtype) == 1)
            break;
    }
    return x;
}
