// Element types.
//
// A node's type is how it is stored. Arithmetic happens in the type's compute type: all floats up to float32
// compute in float32 and may be mixed freely, and rounding happens only at a store or an explicit cast.
#pragma once

#include "base/common.h"

#include <kiln/kiln.h>

typedef kiln_dtype DType;

// One value in its compute type. Which member holds it follows from the type: bool and signed types use `i`.
typedef union {
    double f;
    int64_t i;
    uint64_t u;
} Scalar;

bool dtype_is_valid(int64_t code);
static inline const char *dtype_name(DType dtype) { return kiln_dtype_name(dtype); }
static inline int dtype_size(DType dtype) { return (int)kiln_dtype_size(dtype); }
// 4 for int4, although it takes a byte; 1 for bool.
int dtype_bits(DType dtype);
bool dtype_is_float(DType dtype);
bool dtype_is_integer(DType dtype); // not bool
bool dtype_is_unsigned(DType dtype);
// float32 for the narrower floats, int8 or uint8 for the narrower integers, and otherwise the type itself.
DType dtype_compute(DType dtype);
// The type that products of `dtype` are summed in: int32 for integers up to 8 bits, and otherwise the compute type.
DType dtype_accumulator(DType dtype);
// The finite extremes.
Scalar dtype_lowest(DType dtype);
Scalar dtype_highest(DType dtype);

// Element number `index` of dense data, which may be unaligned.
Scalar scalar_load(DType dtype, const void *data, int64_t index);
void scalar_store(DType dtype, void *data, int64_t index, Scalar value);
// These two round, truncate and wrap as a cast to `dtype` does.
Scalar scalar_from_double(DType dtype, double value);
Scalar scalar_from_int(DType dtype, int64_t value);
double scalar_to_double(DType dtype, Scalar value);
