#include "cpu/interpreter/elementwise.h"

#include "base/scalar.h"

// The expression is in a, b and c. Elements are copied in and out, since constants may be unaligned.
#define SCALAR_ROUTINE(name, Result, First, Rest, n_operands, expression)         \
    static void name(const StridedBlock *blocks, int64_t rows, int64_t columns) { \
        StridedBlock own[4];                                                      \
        memcpy(own, blocks, (1 + (n_operands)) * sizeof(StridedBlock));           \
        for (int64_t row = 0; row < rows; row++) {                                \
            for (int64_t column = 0; column < columns; column++) {                \
                First a;                                                          \
                Rest b;                                                           \
                Rest c;                                                           \
                memcpy(&a, element(&own[1], row, column), sizeof a);              \
                if ((n_operands) > 1)                                             \
                    memcpy(&b, element(&own[2], row, column), sizeof b);          \
                if ((n_operands) > 2)                                             \
                    memcpy(&c, element(&own[3], row, column), sizeof c);          \
                Result result = (Result)(expression);                             \
                memcpy(element(&own[0], row, column), &result, sizeof result);    \
            }                                                                     \
        }                                                                         \
    }

static inline char *element(const StridedBlock *block, int64_t row, int64_t column) {
    return block->data + row * block->row_step + column * block->column_step;
}

enum { DTYPE_LIMIT = KILN_FLOAT6_E3M2 + 1 };

// clang-format off
// X(DType, C type)
#define FLOAT_TYPES(X) X(KILN_FLOAT32, f32) X(KILN_FLOAT64, f64)
#define SIGNED_TYPES(X) X(KILN_INT8, i8) X(KILN_INT16, i16) X(KILN_INT32, i32) X(KILN_INT64, i64)
#define UNSIGNED_TYPES(X) X(KILN_UINT8, u8) X(KILN_UINT16, u16) X(KILN_UINT32, u32) X(KILN_UINT64, u64)
#define INTEGER_TYPES(X) SIGNED_TYPES(X) UNSIGNED_TYPES(X)
#define BOOL_BINARY_MAPS(X, ...) COMPARISON_MAPS(X, __VA_ARGS__) \
    X(AND, and, __VA_ARGS__) X(OR, or, __VA_ARGS__) X(XOR, xor, __VA_ARGS__) X(MIN, min, __VA_ARGS__) \
    X(MAX, max, __VA_ARGS__) X(ADD, add, __VA_ARGS__) X(MUL, mul, __VA_ARGS__)

// ---- Maps ----

// Each list calls X(MapOp without its prefix, text, DType, suffix of the function, operand type, result type, operands).
#define MAPS_OF_FLOAT(X, D, T) \
    FLOAT_UNARY_MAPS(X, D, _##T, T, T, 1) X(IS_NAN, is_nan, D, _##T, T, u8, 1) \
    FLOAT_BINARY_MAPS(X, D, _##T, T, T, 2) COMPARISON_MAPS(X, D, _##T, T, u8, 2)
#define MAPS_OF_INTEGER(X, D, T) \
    INTEGER_UNARY_MAPS(X, D, _##T, T, T, 1) INTEGER_BINARY_MAPS(X, D, _##T, T, T, 2) COMPARISON_MAPS(X, D, _##T, T, u8, 2)
#define MAPS_OF_BOOL(X) X(NOT, not, KILN_BOOL, _bool, u8, u8, 1) BOOL_BINARY_MAPS(X, KILN_BOOL, _bool, u8, u8, 2)

#define ARGUMENTS_1 a
#define ARGUMENTS_2 a, b
#define DEFINE_MAP(OP, text, D, suffix, T, Result, n) \
    SCALAR_ROUTINE(each_##text##suffix, Result, T, T, n, map_##text##suffix(ARGUMENTS_##n))
#define LIST_MAP(OP, text, D, suffix, T, Result, n) {MAP_##OP, D, each_##text##suffix},
#define DEFINE_FLOAT(D, T) MAPS_OF_FLOAT(DEFINE_MAP, D, T)
#define DEFINE_INTEGER(D, T) MAPS_OF_INTEGER(DEFINE_MAP, D, T)
#define LIST_FLOAT(D, T) MAPS_OF_FLOAT(LIST_MAP, D, T)
#define LIST_INTEGER(D, T) MAPS_OF_INTEGER(LIST_MAP, D, T)
#define DEFINE_SELECT(D, T) SCALAR_ROUTINE(select_##T, T, u8, T, 3, a ? b : c)
#define LIST_SELECT(D, T) [sizeof(T)] = select_##T,

FLOAT_TYPES(DEFINE_FLOAT)
INTEGER_TYPES(DEFINE_INTEGER)
MAPS_OF_BOOL(DEFINE_MAP)
UNSIGNED_TYPES(DEFINE_SELECT)

static const struct {
    MapOp map;
    DType operand;
    BlockRoutine routine;
} scalar_maps[] = {FLOAT_TYPES(LIST_FLOAT) INTEGER_TYPES(LIST_INTEGER) MAPS_OF_BOOL(LIST_MAP)};

static const BlockRoutine selects_by_size[] = {UNSIGNED_TYPES(LIST_SELECT)};

// ---- Casts ----

#define DEFINE_WIDEN(Bridge, T) SCALAR_ROUTINE(widen_##T, Bridge, T, T, 1, a)
#define DEFINE_WIDEN_FLOAT(D, T) DEFINE_WIDEN(f64, T)
#define DEFINE_WIDEN_INTEGER(D, T) DEFINE_WIDEN(i64, T)
#define DEFINE_TO_FLOAT(D, T) \
    SCALAR_ROUTINE(T##_from_f64, T, f64, f64, 1, a) \
    SCALAR_ROUTINE(T##_from_i64, T, i64, i64, 1, a) \
    SCALAR_ROUTINE(T##_from_u64, T, u64, u64, 1, a)
#define DEFINE_TO_INTEGER(D, T) \
    SCALAR_ROUTINE(T##_from_f64, T, f64, f64, 1, (D) == KILN_UINT64 ? truncate_to_u64(a) : (u64)truncate_to_i64(a)) \
    SCALAR_ROUTINE(T##_from_i64, T, i64, i64, 1, a)
#define LIST_FLOAT_CASTS(D, T) [D] = {widen_##T, T##_from_f64, T##_from_i64, T##_from_u64},
#define LIST_INTEGER_CASTS(D, T) [D] = {widen_##T, T##_from_f64, T##_from_i64, T##_from_i64},

FLOAT_TYPES(DEFINE_WIDEN_FLOAT)
INTEGER_TYPES(DEFINE_WIDEN_INTEGER)
FLOAT_TYPES(DEFINE_TO_FLOAT)
INTEGER_TYPES(DEFINE_TO_INTEGER)
SCALAR_ROUTINE(widen_bool, i64, u8, u8, 1, a != 0)
SCALAR_ROUTINE(bool_from_f64, u8, f64, f64, 1, a != 0)
SCALAR_ROUTINE(bool_from_i64, u8, i64, i64, 1, a != 0)

static const struct {
    BlockRoutine to_bridge, from_float, from_signed, from_unsigned;
} casts[DTYPE_LIMIT] = {
    FLOAT_TYPES(LIST_FLOAT_CASTS) INTEGER_TYPES(LIST_INTEGER_CASTS)
    [KILN_BOOL] = {widen_bool, bool_from_f64, bool_from_i64, bool_from_i64},
};

// X(name, compute type, the value of the byte `a`, the byte for the value `a`)
#define MINIFLOAT(X, NAME) X(NAME, f32, minifloat_decode(a, FORMAT_##NAME), minifloat_encode(a, FORMAT_##NAME))
#define BYTE_FORMATS(X) \
    MINIFLOAT(X, FLOAT8_E4M3FNUZ) MINIFLOAT(X, FLOAT8_E5M2) MINIFLOAT(X, FLOAT8_E5M2FNUZ) \
    MINIFLOAT(X, FLOAT6_E2M3) MINIFLOAT(X, FLOAT6_E3M2) MINIFLOAT(X, FLOAT4_E2M1) \
    X(FLOAT8_E8M0, f32, e8m0_decode(a), e8m0_encode(a)) \
    X(INT4, i8, sign_extend(a, 4), a & 0xf) X(UINT4, u8, a & 0xf, a & 0xf) \
    X(INT2, i8, sign_extend(a, 2), a & 3) X(UINT2, u8, a & 3, a & 3)
#define DEFINE_FORMAT(NAME, T, value, byte) \
    SCALAR_ROUTINE(decode_##NAME, T, u8, u8, 1, value) SCALAR_ROUTINE(encode_##NAME, u8, T, T, 1, byte)
#define LIST_FORMAT(NAME, T, value, byte) [KILN_##NAME] = {decode_##NAME, encode_##NAME},

BYTE_FORMATS(DEFINE_FORMAT)

static const struct {
    BlockRoutine decode, encode;
} byte_formats[DTYPE_LIMIT] = {BYTE_FORMATS(LIST_FORMAT)};
// clang-format on

static const RoutineName float_maps[MAP_COUNT] = {
    [MAP_NEG] = ROUTINE_NEG,
    [MAP_ABS] = ROUTINE_ABS,
    [MAP_FLOOR] = ROUTINE_FLOOR,
    [MAP_ROUND] = ROUTINE_ROUND,
    [MAP_SQRT] = ROUTINE_SQRT,
    [MAP_RSQRT] = ROUTINE_RSQRT,
    [MAP_EXP] = ROUTINE_EXP,
    [MAP_LOG] = ROUTINE_LOG,
    [MAP_TANH] = ROUTINE_TANH,
    [MAP_ERF] = ROUTINE_ERF,
    [MAP_SIGMOID] = ROUTINE_SIGMOID,
    [MAP_GELU] = ROUTINE_GELU,
    [MAP_GELU_TANH] = ROUTINE_GELU_TANH,
    [MAP_ADD] = ROUTINE_ADD,
    [MAP_SUB] = ROUTINE_SUB,
    [MAP_MUL] = ROUTINE_MUL,
    [MAP_DIV] = ROUTINE_DIV,
    [MAP_MIN] = ROUTINE_MIN,
    [MAP_MAX] = ROUTINE_MAX,
    [MAP_EQUAL] = ROUTINE_EQUAL,
    [MAP_LESS] = ROUTINE_LESS,
    [MAP_LESS_EQUAL] = ROUTINE_LESS_EQUAL,
};
static const RoutineName int32_maps[MAP_COUNT] = {
    [MAP_ADD] = ROUTINE_ADD_INT32, [MAP_SUB] = ROUTINE_SUB_INT32, [MAP_MUL] = ROUTINE_MUL_INT32};
static const RoutineName to_float32[DTYPE_LIMIT] = {
    [KILN_FLOAT16] = ROUTINE_FROM_FLOAT16, [KILN_BFLOAT16] = ROUTINE_FROM_BFLOAT16,
    [KILN_INT8] = ROUTINE_FROM_INT8,       [KILN_UINT8] = ROUTINE_FROM_UINT8,
    [KILN_INT32] = ROUTINE_FROM_INT32,     [KILN_FLOAT8_E4M3FN] = ROUTINE_FROM_FLOAT8};
static const RoutineName from_float32[DTYPE_LIMIT] = {
    [KILN_FLOAT16] = ROUTINE_TO_FLOAT16, [KILN_BFLOAT16] = ROUTINE_TO_BFLOAT16,
    [KILN_INT8] = ROUTINE_TO_BYTE,       [KILN_UINT8] = ROUTINE_TO_BYTE,
    [KILN_INT32] = ROUTINE_TO_INT32,     [KILN_FLOAT8_E4M3FN] = ROUTINE_TO_FLOAT8};

BlockRoutine scalar_routine_for_map(MapOp map, DType operand) {
    if (map == MAP_SELECT)
        return selects_by_size[dtype_size(operand)];
    int i = 0;
    while (i < COUNT(scalar_maps) && (scalar_maps[i].map != map || scalar_maps[i].operand != operand))
        i++;
    assert(i < COUNT(scalar_maps));
    return scalar_maps[i].routine;
}

BlockRoutine routine_for_map(const Routines *routines, MapOp map, DType operand) {
    if (map == MAP_SELECT && dtype_size(operand) == sizeof(float))
        return routines->block[ROUTINE_SELECT];
    RoutineName name = operand == KILN_FLOAT32 ? float_maps[map]
                       : operand == KILN_INT32 ? int32_maps[map]
                                               : ROUTINE_NONE;
    return name ? routines->block[name] : scalar_routine_for_map(map, operand);
}

DType cast_bridge(DType dtype) {
    return dtype_is_float(dtype) ? KILN_FLOAT64 : dtype == KILN_UINT64 ? KILN_UINT64 : KILN_INT64;
}

BlockRoutine routine_for_cast(const Routines *routines, DType to, DType from) {
    RoutineName name = to == KILN_FLOAT32 ? to_float32[from] : from == KILN_FLOAT32 ? from_float32[to] : ROUTINE_NONE;
    if (name)
        return routines->block[name];
    if (from != dtype_compute(from))
        return to == dtype_compute(from) ? byte_formats[from].decode : NULL;
    if (to != dtype_compute(to))
        return from == dtype_compute(to) ? byte_formats[to].encode : NULL;
    switch (from) {
    case KILN_FLOAT64: return casts[to].from_float;
    case KILN_INT64: return casts[to].from_signed;
    case KILN_UINT64: return casts[to].from_unsigned;
    default: return to == cast_bridge(from) ? casts[from].to_bridge : NULL;
    }
}

void convert_elements(const Routines *routines, void *to, DType to_type, const void *from, DType from_type,
                      int64_t count) {
    if (to_type == from_type) {
        memcpy(to, from, (size_t)(count * dtype_size(to_type)));
        return;
    }
    StridedBlock blocks[] = {{to, 0, dtype_size(to_type)}, {(char *)from, 0, dtype_size(from_type)}};
    routine_for_cast(routines, to_type, from_type)(blocks, 1, count);
}
