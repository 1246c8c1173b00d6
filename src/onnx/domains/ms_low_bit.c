// Weights of a few bits, with a scale for each block. They stay packed, except that forms which OP_DEQUANTIZE does not
// have are expanded when they are loaded.
#include "onnx/domains/microsoft.h"
#include "onnx/ops/conversions.h"

enum { BYTE_BITS = 8 };

static int attr_bits(const OnnxCall *c) {
    const int64_t bits = attr_int(c, "bits", 4);
    if (bits != 2 && bits != 4 && bits != BYTE_BITS)
        graph_fail(c->g, KILN_UNSUPPORTED, "attribute \"bits\" is %lld, but only 2, 4 and 8 are supported",
                   (long long)bits);
    return (int)bits;
}

static Node *call_bytes(const OnnxCall *c, int index) {
    Node *x = call_input(c, index);
    if (x->dtype != KILN_UINT8)
        call_fail(c, "input %d has type %s, but must be uint8", index, dtype_name(x->dtype));
    return x;
}

// The first `count` codes along the last axis.
static Node *unpack(const OnnxCall *c, Node *bytes, int bits, Dim count, bool high_first) {
    Node *codes = build_unpacked_codes(c->g, bytes, bits, high_first);
    graph_require(c->g, dim_less_equal(count, size_of(codes, -1)),
                  "the codes must be at most as many as their bytes hold", count, size_of(codes, -1));
    return build_slice_axis(c->g, codes, rank_of(codes) - 1, dim_of(0), count);
}

// Along `axis`, each of `count` positions takes the value of its block.
static Node *spread(const OnnxCall *c, Node *each_block, int axis, Dim count, Dim block) {
    Graph *g = c->g;
    call_require_equal(c, size_of(each_block, axis), dim_div_up(count, block),
                       "the number of scales or zero points and of blocks must be equal");
    return build_take(g, each_block, build_div(g, emit_positions(g, count, 0, 1), emit_index(g, block)), axis,
                      INDEX_TRUSTED);
}

enum { NBITS_A, NBITS_B, NBITS_SCALES, NBITS_ZEROS, NBITS_GROUPS, NBITS_BIAS };

// The block of each of the `depth` weights in a row, or NULL if they are in order.
static Node *shuffled_blocks(const OnnxCall *c, Dim depth, int64_t block) {
    Graph *g = c->g;
    if (!call_optional(c, NBITS_GROUPS))
        return NULL;
    Node *groups = build_flatten(g, call_indices(c, NBITS_GROUPS));
    graph_require(g, dim_less_equal(depth, size_of(groups, 0)), "K must be at most the size of g_idx", depth,
                  size_of(groups, 0));
    groups = build_slice_axis(g, groups, 0, dim_of(0), depth);
    const Dim *known = known_values(g, groups);
    for (int64_t i = 0; i < depth.constant; i++)
        if (!known || !dim_is(known[i], i / block))
            return groups;
    return NULL;
}

// One for each block, or NULL.
static Node *zero_points(const OnnxCall *c, const Shape *each_block, int bits) {
    Node *zeros = call_optional(c, NBITS_ZEROS);
    if (!zeros || dtype_is_float(zeros->dtype))
        return zeros ? build_reshape(c->g, zeros, each_block) : NULL;
    const Dim blocks = each_block->dims[1], row_bytes = dim_div_up(blocks, dim_of(BYTE_BITS / bits));
    return unpack(c, build_reshape(c->g, call_bytes(c, NBITS_ZEROS), &SHAPE(each_block->dims[0], row_bytes)), bits,
                  blocks, false);
}

// [N, K], in the type of A.
static Node *n_bits_weights(const OnnxCall *c) {
    enum { BYTE_ACCURACY = 4 };
    Graph *g = c->g;
    const int bits = attr_bits(c);
    const BlockFormat format = {bits, attr_positive(c, "block_size"), 1 << (bits - 1),
                                attr_int(c, "accuracy_level", 0) == BYTE_ACCURACY};
    const Dim depth = dim_of(attr_positive(c, "K")), columns = dim_of(attr_positive(c, "N"));
    const Dim block = dim_of(format.block), blocks = dim_div_up(depth, block);
    const Dim row_bytes = call_divide(c, dim_times(dim_mul(blocks, block), bits), dim_of(BYTE_BITS),
                                      "a block's bits must be a multiple of a byte's");
    const DType dtype = call_float(c, NBITS_A)->dtype;
    if (shape_is_empty(&call_bytes(c, NBITS_B)->shape)) // the projection is left out
        return emit_filled(g, dtype, &SHAPE(columns, depth), 0);
    Node *bytes = build_reshape(g, call_input(c, NBITS_B), &SHAPE(columns, row_bytes));
    Node *scales = build_reshape(g, call_float(c, NBITS_SCALES), &SHAPE(columns, blocks));
    Node *zeros = zero_points(c, &scales->shape, bits), *groups = shuffled_blocks(c, depth, format.block);
    if (!groups && format.block % BLOCK_UNIT == 0 && can_dequantize(dtype, bytes, scales, zeros)) {
        bytes = build_slice_axis(g, bytes, 1, dim_of(0), dim_div_up(depth, dim_of(BYTE_BITS / bits)));
        return build_dequantize(g, dtype, depth, bytes, scales, zeros, format);
    }
    zeros = zeros ? zeros : emit_filled(g, KILN_FLOAT32, &scales->shape, format.zero);
    scales = groups ? build_take(g, scales, groups, 1, INDEX_CHECKED) : spread(c, scales, 1, depth, block);
    zeros = groups ? build_take(g, zeros, groups, 1, INDEX_CHECKED) : spread(c, zeros, 1, depth, block);
    return call_narrow(c, emit_dequantize(g, unpack(c, bytes, bits, depth, false), scales, zeros));
}

static Node *lower_matmul_n_bits(const OnnxCall *c) {
    if (attr_int(c, "weight_prepacked", 0))
        graph_fail(c->g, KILN_UNSUPPORTED,
                   "attribute \"weight_prepacked\" says that the weights are arranged for ONNX "
                   "Runtime's CUDA kernels; quantise the model again without prepacking");
    Node *weights = emit_swap_last(c->g, n_bits_weights(c));
    return add_optional(c, STANDARD(c, "MatMul", {call_float(c, NBITS_A), weights}), NBITS_BIAS);
}

static Node *lower_matmul_bitsandbytes(const OnnxCall *c) {
    enum { A, B, LARGEST, BITS = 4, CODES = 16 };
    // The two formats of bitsandbytes: FP4, and NF4, which has the quantiles of a normal distribution.
    static const float values[][CODES] = {{0, 1.0F / 192, 2.0F / 3, 1, 1.0F / 3, 0.5F, 1.0F / 6, 0.25F, -0.0F,
                                           -1.0F / 192, -2.0F / 3, -1, -1.0F / 3, -0.5F, -1.0F / 6, -0.25F},
                                          {-1, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
                                           -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0,
                                           0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F,
                                           0.33791524171829224F, 0.44070982933044434F, 0.5626170039176941F,
                                           0.7229568362236023F, 1}};
    Graph *g = c->g;
    const int64_t format = attr_needed(c, "quant_type", ATTRIBUTE_INT)->i;
    if (format < 0 || format >= COUNT(values))
        call_fail(c, "attribute \"quant_type\" is %lld, but must be 0 or 1", (long long)format);
    const Shape shape = SHAPE(dim_of(attr_positive(c, "N")), dim_of(attr_positive(c, "K")));
    const Dim count = shape_elements(&shape);
    Node *codes = unpack(c, build_flatten(g, call_bytes(c, B)), BITS, count, true);
    Node *scales =
        spread(c, build_flatten(g, call_float(c, LARGEST)), 0, count, dim_of(attr_positive(c, "block_size")));
    Node *weights = build_take(g, emit_list(g, KILN_FLOAT32, values[format], CODES), build_cast(g, codes, KILN_INT32),
                               0, INDEX_TRUSTED);
    weights = build_reshape(g, call_narrow(c, build_mul(g, weights, emit_widen(g, scales))), &shape);
    return STANDARD(c, "MatMul", {call_float(c, A), attr_int(c, "transB", 1) ? emit_swap_last(g, weights) : weights});
}

// The element of a table, packed or not, at these coordinates.
static Node *read_code(Graph *g, Node *table, Node *const *coordinates, int bits) {
    const int last = rank_of(table) - 1, each = BYTE_BITS / bits;
    Node *at[MAX_RANK];
    memcpy((void *)at, (const void *)coordinates, (size_t)rank_of(table) * sizeof *at);
    at[last] = build_binary_with(g, MAP_DIV, at[last], each);
    Node *byte = build_gather(g, table, at, INDEX_TRUSTED);
    if (each == 1)
        return byte;
    Node *shift =
        build_cast(g, emit_times(g, build_binary_with(g, MAP_REM, coordinates[last], each), bits), KILN_UINT8);
    return build_binary_with(g, MAP_AND, build_binary(g, MAP_SHIFT_RIGHT, byte, shift), (1 << bits) - 1);
}

static Node *lower_gather_block_quantized(const OnnxCall *c) {
    enum { DATA, INDICES, SCALES, ZEROS };
    Graph *g = c->g;
    Node *data = call_ranked(c, DATA, 1, MAX_RANK), *indices = call_indices(c, INDICES),
         *zeros = call_optional(c, ZEROS);
    const int rank = rank_of(data), last = rank - 1, result_rank = last + rank_of(indices);
    const int gathered = call_axis(c, attr_int(c, "gather_axis", 0), rank),
              blocked = call_axis(c, attr_int(c, "quantize_axis", 1), rank);
    const bool is_packed = data->dtype == KILN_UINT8;
    const int bits = is_packed ? attr_bits(c) : BYTE_BITS;
    if (result_rank > KILN_MAX_RANK)
        graph_fail(g, KILN_UNSUPPORTED, "the result has rank %d; Kiln's limit is %d", result_rank, KILN_MAX_RANK);
    Shape shape = data->shape;
    shape.dims[last] = dim_times(shape.dims[last], BYTE_BITS / bits);
    const bool is_one_block = attr_int(c, "block_size", 1) == 0;
    const Dim block = is_one_block
                          ? dim_max(shape.dims[blocked], dim_of(1))
                          : dim_of(attr_find(c, "block_size", ATTRIBUTE_INT) ? attr_positive(c, "block_size") : 128);
    Shape each_block = shape;
    each_block.dims[blocked] = dim_div_up(shape.dims[blocked], block);
    call_float(c, SCALES);
    Node *scales = build_broadcast(g, call_ranked(c, SCALES, rank, rank), &each_block);

    // Unlike Gather's, an index that is out of range gives zeros.
    indices = build_select(g, emit_is_negative(g, indices), build_add(g, indices, emit_index(g, shape.dims[gathered])),
                           indices);
    indices = emit_align(g, indices, gathered, result_rank);
    graph_require(g, dim_less(dim_of(0), shape.dims[gathered]), "the size that is gathered from must be above zero",
                  shape.dims[gathered], dim_of(0));
    Node *at[MAX_RANK];
    for (int axis = 0; axis < rank; axis++)
        at[axis] = axis == gathered ? emit_clamp_index(g, indices, shape.dims[axis])
                                    : emit_positions(g, shape.dims[axis],
                                                     axis < gathered ? axis : axis + result_rank - rank, result_rank);
    if (zeros) {
        each_block.dims[last] = dim_div_up(each_block.dims[last], dim_of(BYTE_BITS / bits));
        if (zeros->dtype != data->dtype)
            call_fail(c, "the zero points are %s, but the data is %s", dtype_name(zeros->dtype),
                      dtype_name(data->dtype));
        zeros = build_conform(g, zeros, &each_block, "the sizes of the zero points and of the blocks must be equal");
    }
    Node *y;
    // In this form a table is stored once, where a MatMulNBits has it for its weights.
    if (is_packed && rank == 2 && blocked == last && dim_divisor(block) % BLOCK_UNIT == 0 &&
        can_dequantize(scales->dtype, data, scales, zeros)) {
        zeros = zeros ? unpack(c, zeros, bits, size_of(scales, last), false) : NULL;
        const BlockFormat format = {.bits = bits, .block = block.constant, .zero = 1 << (bits - 1)};
        y = build_gather(g, build_dequantize(g, scales->dtype, shape.dims[last], data, scales, zeros, format), at,
                         INDEX_TRUSTED);
    } else {
        Node *codes = read_code(g, data, at, bits);
        at[blocked] = build_div(g, at[blocked], emit_index(g, block));
        zeros = zeros       ? read_code(g, zeros, at, bits)
                : is_packed ? build_float(g, KILN_FLOAT32, 1 << (bits - 1))
                            : NULL;
        y = emit_dequantize(g, codes, build_gather(g, scales, at, INDEX_TRUSTED), zeros);
    }
    return build_cast(g, emit_where(g, emit_in_range(g, indices, shape.dims[gathered]), y, 0), scales->dtype);
}

static const OnnxRule rules[] = {
    {"GatherBlockQuantized",
     1,
     {3, 4},
     lower_gather_block_quantized,
     .attributes = "bits block_size gather_axis quantize_axis"},
    {"MatMulBnb4",
     1,
     {3, 3},
     lower_matmul_bitsandbytes,
     .attributes = "K N block_size quant_type training_mode transB"},
    {"MatMulNBits",
     1,
     {3, 6},
     lower_matmul_n_bits,
     .attributes = "K N accuracy_level bits block_size weight_prepacked",
     .note = "2, 4 and 8 bits, without `weight_prepacked`. At `accuracy_level` 4 the CPU rounds the activations to 8 "
             "bits; otherwise they keep their type."},
};

const OnnxFamily onnx_ms_low_bit = {"ONNX Runtime's low-bit weights", rules, COUNT(rules), MICROSOFT};
