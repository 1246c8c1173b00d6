#include "base/dtype.h"

#include "base/scalar.h"

#include <float.h>

typedef enum { CLASS_BOOL, CLASS_SIGNED, CLASS_UNSIGNED, CLASS_FLOAT } Class;

typedef struct {
    const char *name;
    Class class;
    int bits;
    double highest;                         // for floats
    int exponent_bits, mantissa_bits, bias; // for those that minifloat_decode reads
    Specials specials;
} TypeTraits;

static const TypeTraits traits[] = {
    [KILN_BOOL] = {"bool", CLASS_BOOL, 1},
    [KILN_INT2] = {"int2", CLASS_SIGNED, 2},
    [KILN_INT4] = {"int4", CLASS_SIGNED, 4},
    [KILN_INT8] = {"int8", CLASS_SIGNED, 8},
    [KILN_INT16] = {"int16", CLASS_SIGNED, 16},
    [KILN_INT32] = {"int32", CLASS_SIGNED, 32},
    [KILN_INT64] = {"int64", CLASS_SIGNED, 64},
    [KILN_UINT2] = {"uint2", CLASS_UNSIGNED, 2},
    [KILN_UINT4] = {"uint4", CLASS_UNSIGNED, 4},
    [KILN_UINT8] = {"uint8", CLASS_UNSIGNED, 8},
    [KILN_UINT16] = {"uint16", CLASS_UNSIGNED, 16},
    [KILN_UINT32] = {"uint32", CLASS_UNSIGNED, 32},
    [KILN_UINT64] = {"uint64", CLASS_UNSIGNED, 64},
    [KILN_FLOAT4_E2M1] = {"float4_e2m1fn", CLASS_FLOAT, 4, 6, FORMAT_FLOAT4_E2M1},
    [KILN_FLOAT6_E2M3] = {"float6_e2m3fn", CLASS_FLOAT, 6, 7.5, FORMAT_FLOAT6_E2M3},
    [KILN_FLOAT6_E3M2] = {"float6_e3m2fn", CLASS_FLOAT, 6, 28, FORMAT_FLOAT6_E3M2},
    [KILN_FLOAT8_E4M3FN] = {"float8_e4m3fn", CLASS_FLOAT, 8, 448, FORMAT_FLOAT8_E4M3FN},
    [KILN_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", CLASS_FLOAT, 8, 240, FORMAT_FLOAT8_E4M3FNUZ},
    [KILN_FLOAT8_E5M2] = {"float8_e5m2", CLASS_FLOAT, 8, 57344, FORMAT_FLOAT8_E5M2},
    [KILN_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", CLASS_FLOAT, 8, 57344, FORMAT_FLOAT8_E5M2FNUZ},
    [KILN_FLOAT8_E8M0] = {"float8_e8m0fnu", CLASS_FLOAT, 8, 0x1p127},
    [KILN_FLOAT16] = {"float16", CLASS_FLOAT, 16, 65504, FORMAT_FLOAT16},
    [KILN_BFLOAT16] = {"bfloat16", CLASS_FLOAT, 16, 0x1.fep127},
    [KILN_FLOAT32] = {"float32", CLASS_FLOAT, 32, FLT_MAX},
    [KILN_FLOAT64] = {"float64", CLASS_FLOAT, 64, DBL_MAX},
};

bool dtype_is_valid(int64_t code) { return code >= 0 && code < COUNT(traits) && traits[code].name; }

const char *kiln_dtype_name(kiln_dtype dtype) { return dtype_is_valid(dtype) ? traits[dtype].name : NULL; }

size_t kiln_dtype_size(kiln_dtype dtype) { return dtype_is_valid(dtype) ? (size_t)divide_up(dtype_bits(dtype), 8) : 0; }

int dtype_bits(DType dtype) { return traits[dtype].bits; }

bool dtype_is_float(DType dtype) { return traits[dtype].class == CLASS_FLOAT; }

bool dtype_is_unsigned(DType dtype) { return traits[dtype].class == CLASS_UNSIGNED; }

bool dtype_is_integer(DType dtype) { return traits[dtype].class == CLASS_SIGNED || dtype_is_unsigned(dtype); }

DType dtype_compute(DType dtype) {
    if (dtype_is_float(dtype))
        return dtype == KILN_FLOAT64 ? dtype : KILN_FLOAT32;
    if (dtype_is_integer(dtype) && dtype_bits(dtype) < 8)
        return dtype_is_unsigned(dtype) ? KILN_UINT8 : KILN_INT8;
    return dtype;
}

DType dtype_accumulator(DType dtype) {
    return dtype_is_integer(dtype) && dtype_bits(dtype) <= 8 ? KILN_INT32 : dtype_compute(dtype);
}

static uint64_t low_bits(int count) { return count ? UINT64_MAX >> (64 - count) : 0; }

Scalar dtype_highest(DType dtype) {
    const TypeTraits *type = &traits[dtype];
    if (type->class == CLASS_FLOAT)
        return (Scalar){.f = type->highest};
    return (Scalar){.u = low_bits(type->bits - (type->class == CLASS_SIGNED))};
}

Scalar dtype_lowest(DType dtype) {
    if (dtype_is_float(dtype))
        return (Scalar){.f = dtype == KILN_FLOAT8_E8M0 ? 0x1p-127 : -traits[dtype].highest};
    return (Scalar){.i = traits[dtype].class == CLASS_SIGNED ? -dtype_highest(dtype).i - 1 : 0};
}

static Scalar decode(DType dtype, uint64_t bits) {
    const TypeTraits *type = &traits[dtype];
    switch (dtype) {
    case KILN_BOOL: return (Scalar){.i = bits != 0};
    case KILN_FLOAT64: return (Scalar){.u = bits};
    case KILN_FLOAT32: return (Scalar){.f = float_of_bits((u32)bits)};
    case KILN_BFLOAT16: return (Scalar){.f = bfloat_decode((u32)bits)};
    case KILN_FLOAT8_E8M0: return (Scalar){.f = e8m0_decode((u32)bits)};
    default: break;
    }
    if (type->class == CLASS_FLOAT)
        return (Scalar){
            .f = minifloat_decode((u32)bits, type->exponent_bits, type->mantissa_bits, type->bias, type->specials)};
    if (type->class == CLASS_SIGNED)
        return (Scalar){.i = (int64_t)(bits << (64 - type->bits)) >> (64 - type->bits)};
    return (Scalar){.u = bits & low_bits(type->bits)};
}

static uint64_t encode(DType dtype, Scalar value) {
    const TypeTraits *type = &traits[dtype];
    switch (dtype) {
    case KILN_BOOL: return value.i != 0;
    case KILN_FLOAT64: return value.u;
    case KILN_FLOAT32: return bits_of_float((float)value.f);
    case KILN_BFLOAT16: return bfloat_encode((float)value.f);
    case KILN_FLOAT8_E8M0: return e8m0_encode((float)value.f);
    default: break;
    }
    if (type->class == CLASS_FLOAT)
        return minifloat_encode((float)value.f, type->exponent_bits, type->mantissa_bits, type->bias, type->specials);
    return value.u & low_bits(type->bits);
}

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors and engine files are little-endian");

Scalar scalar_load(DType dtype, const void *data, int64_t index) {
    uint64_t bits = 0;
    memcpy(&bits, (const char *)data + index * dtype_size(dtype), kiln_dtype_size(dtype));
    return decode(dtype, bits);
}

void scalar_store(DType dtype, void *data, int64_t index, Scalar value) {
    uint64_t bits = encode(dtype, value);
    memcpy((char *)data + index * dtype_size(dtype), &bits, kiln_dtype_size(dtype));
}

static Scalar rounded(DType dtype, Scalar value) { return decode(dtype, encode(dtype, value)); }

Scalar scalar_from_double(DType dtype, double value) {
    if (dtype_is_float(dtype))
        return rounded(dtype, (Scalar){.f = value});
    if (dtype == KILN_BOOL)
        return (Scalar){.i = value != 0};
    return rounded(dtype, (Scalar){.u = dtype == KILN_UINT64 ? truncate_to_u64(value) : (u64)truncate_to_i64(value)});
}

Scalar scalar_from_int(DType dtype, int64_t value) {
    return rounded(dtype, dtype_is_float(dtype) ? (Scalar){.f = (double)value} : (Scalar){.i = value});
}

double scalar_to_double(DType dtype, Scalar value) {
    return dtype_is_float(dtype) ? value.f : dtype_is_unsigned(dtype) ? (double)value.u : (double)value.i;
}
