// Builders for packed weights.
#include "ir/fold.h"

#include <limits.h>

static bool is_common_float(DType dtype) {
    return dtype == KILN_FLOAT32 || dtype == KILN_FLOAT16 || dtype == KILN_BFLOAT16;
}

bool can_dequantize(DType dtype, const Node *codes, const Node *scales, const Node *zeros) {
    return is_common_float(dtype) && codes->is_constant && scales->is_constant && is_common_float(scales->dtype) &&
           (!zeros || (zeros->is_constant && (zeros->dtype == KILN_UINT8 || is_common_float(zeros->dtype))));
}

Node *build_packed_codes(Graph *g, Node *codes, int bits) {
    const int each = CHAR_BIT / bits;
    const Dim depth = codes->shape.dims[1];
    const Shape shape = SHAPE(codes->shape.dims[0], dim_div_up(depth, dim_of(each)));
    codes = build_pad_axis(g, codes, 1, dim_of(0), dim_sub(dim_times(shape.dims[1], each), depth),
                           build_int(g, KILN_UINT8, 0));
    Node *bytes = NULL;
    for (int i = 0; i < each; i++) {
        Node *part = build_slice(g, codes, (Dim[]){dim_of(0), dim_of(i)}, (int64_t[]){1, each}, &shape);
        bytes = i ? build_binary(g, MAP_OR, bytes, build_binary_with(g, MAP_SHIFT_LEFT, part, i * bits)) : part;
    }
    return bytes;
}

Node *build_unpacked_codes(Graph *g, Node *bytes, int bits, bool high_first) {
    const int last = bytes->shape.rank - 1, each = CHAR_BIT / bits;
    if (each == 1)
        return bytes;
    uint8_t *shifts = NEW_ARRAY(g->model->arena, uint8_t, each);
    for (int i = 0; i < each; i++)
        shifts[i] = (uint8_t)(bits * (high_first ? each - 1 - i : i));
    Node *codes = build_binary(g, MAP_SHIFT_RIGHT, build_unsqueeze(g, bytes, 1U << (last + 1)),
                               build_constant(g, KILN_UINT8, &SHAPE(dim_of(each)), shifts));
    Shape shape = bytes->shape;
    shape.dims[last] = dim_times(shape.dims[last], each);
    return build_reshape(g, build_binary_with(g, MAP_AND, codes, (1 << bits) - 1), &shape);
}

Node *build_dequantize(Graph *g, DType dtype, Dim depth, Node *codes, Node *scales, Node *zeros, BlockFormat format) {
    assert(can_dequantize(dtype, codes, scales, zeros));
    format.zero = zeros ? 0 : format.zero;
    return fold_or_insert(g, OP_DEQUANTIZE, dtype, &SHAPE(codes->shape.dims[0], depth),
                          (Node *[]){codes, scales, zeros}, zeros ? 3 : 2, (Attrs){.format = format});
}
