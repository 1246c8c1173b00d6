// Builders for packed weights.
#include "ir/fold.h"

static bool is_common_float(DType dtype) {
    return dtype == KILN_FLOAT32 || dtype == KILN_FLOAT16 || dtype == KILN_BFLOAT16;
}

bool can_dequantize(DType dtype, const Node *codes, const Node *scales, const Node *zeros) {
    return is_common_float(dtype) && codes->is_constant && scales->is_constant && is_common_float(scales->dtype) &&
           (!zeros || (zeros->is_constant && (zeros->dtype == KILN_UINT8 || is_common_float(zeros->dtype))));
}

Node *build_dequantize(Graph *g, DType dtype, Dim depth, Node *codes, Node *scales, Node *zeros, BlockFormat format) {
    assert(can_dequantize(dtype, codes, scales, zeros));
    format.zero = zeros ? 0 : format.zero;
    return fold_or_insert(g, OP_DEQUANTIZE, dtype, &SHAPE(codes->shape.dims[0], depth),
                          (Node *[]){codes, scales, zeros}, zeros ? 3 : 2, (Attrs){.format = format});
}
