#include "ir/op.h"

#include <math.h>

const char *op_name(Op op) {
    static const char *const names[OP_COUNT] = {
        [OP_INPUT] = "input",
        [OP_CONSTANT] = "constant",
        [OP_DIMS] = "dims",
        [OP_IOTA] = "iota",
        [OP_MAP] = "map",
        [OP_RESHAPE] = "reshape",
        [OP_TRANSPOSE] = "transpose",
        [OP_BROADCAST] = "broadcast",
        [OP_SLICE] = "slice",
        [OP_PAD] = "pad",
        [OP_CONCAT] = "concat",
        [OP_GATHER] = "gather",
        [OP_SCATTER] = "scatter",
        [OP_REDUCE] = "reduce",
        [OP_SCAN] = "scan",
        [OP_SORT] = "sort",
        [OP_NMS] = "nms",
        [OP_MATMUL] = "matmul",
        [OP_CONV] = "conv",
        [OP_POOL] = "pool",
        [OP_ATTENTION] = "attention",
        [OP_RECURRENCE] = "recurrence",
        [OP_PLUGIN] = "plugin",
        [OP_MEASURE] = "measure",
        [OP_IF] = "if",
        [OP_LOOP] = "loop",
        [OP_RESULT] = "result",
    };
    return names[op];
}

#define MAP_TEXT(name, text, inputs) text,
const char *map_name(MapOp map) {
    static const char *const names[MAP_COUNT] = {MAP_OPS(MAP_TEXT)};
    return names[map];
}

#define MAP_INPUT_COUNT(name, text, inputs) inputs,
int map_inputs(MapOp map) {
    static const int counts[MAP_COUNT] = {MAP_OPS(MAP_INPUT_COUNT)};
    return counts[map];
}

MapOp combine_map(Combine combine) {
    static const MapOp maps[] = {
        [COMBINE_SUM] = MAP_ADD, [COMBINE_PRODUCT] = MAP_MUL, [COMBINE_MIN] = MAP_MIN, [COMBINE_MAX] = MAP_MAX};
    assert(combine != COMBINE_REPLACE);
    return maps[combine];
}

Scalar combine_identity(Combine combine, DType dtype) {
    switch (combine) {
    case COMBINE_PRODUCT: return scalar_from_int(dtype, 1);
    case COMBINE_MIN: return dtype_is_float(dtype) ? (Scalar){.f = INFINITY} : dtype_highest(dtype);
    case COMBINE_MAX: return dtype_is_float(dtype) ? (Scalar){.f = -INFINITY} : dtype_lowest(dtype);
    default: return scalar_from_int(dtype, 0);
    }
}
