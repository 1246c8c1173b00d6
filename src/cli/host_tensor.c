#include "cli/host_tensor.h"

#include "cli/console.h"

#include <math.h>
#include <string.h>

// A floating-point type narrower than float32.
typedef struct {
    kiln_dtype dtype;
    int exponent_bits, mantissa_bits, bias;
    enum { IEEE, NAN_IS_ALL_ONES, NAN_IS_MINUS_ZERO, ALL_FINITE } specials;
} NarrowFloat;

static const NarrowFloat narrow_floats[] = {
    {KILN_FLOAT16, 5, 10, 15, IEEE},
    {KILN_BFLOAT16, 8, 7, 127, IEEE},
    {KILN_FLOAT8_E5M2, 5, 2, 15, IEEE},
    {KILN_FLOAT8_E4M3FN, 4, 3, 7, NAN_IS_ALL_ONES},
    {KILN_FLOAT8_E8M0, 8, 0, 127, NAN_IS_ALL_ONES},
    {KILN_FLOAT8_E4M3FNUZ, 4, 3, 8, NAN_IS_MINUS_ZERO},
    {KILN_FLOAT8_E5M2FNUZ, 5, 2, 16, NAN_IS_MINUS_ZERO},
    {KILN_FLOAT6_E2M3, 2, 3, 1, ALL_FINITE},
    {KILN_FLOAT6_E3M2, 3, 2, 3, ALL_FINITE},
    {KILN_FLOAT4_E2M1, 2, 1, 1, ALL_FINITE},
};

static const NarrowFloat *narrow_float(kiln_dtype dtype) {
    for (int i = 0; i < COUNT(narrow_floats); i++)
        if (narrow_floats[i].dtype == dtype)
            return &narrow_floats[i];
    return NULL;
}

bool is_float(kiln_dtype dtype) { return dtype == KILN_FLOAT32 || dtype == KILN_FLOAT64 || narrow_float(dtype); }

static double decode_narrow(const NarrowFloat *type, unsigned bits) {
    unsigned sign_bit = 1U << (type->exponent_bits + type->mantissa_bits), magnitude = bits & (sign_bit - 1);
    unsigned implicit_one = 1U << type->mantissa_bits, mantissa = magnitude % implicit_one;
    int exponent = (int)(magnitude / implicit_one);
    double value;
    if ((type->specials == NAN_IS_ALL_ONES && magnitude == sign_bit - 1) ||
        (type->specials == NAN_IS_MINUS_ZERO && bits == sign_bit))
        value = NAN;
    else if (type->specials == IEEE && exponent == (1 << type->exponent_bits) - 1)
        value = mantissa ? NAN : INFINITY;
    else if (exponent == 0 && type->mantissa_bits > 0)
        value = ldexp(mantissa, 1 - type->bias - type->mantissa_bits);
    else
        value = ldexp(implicit_one + mantissa, exponent - type->bias - type->mantissa_bits);
    return bits & sign_bit ? -value : value;
}

// Rounds toward zero. Magnitudes are ordered as their bits are, so the bits are found from the top down.
static unsigned encode_narrow(const NarrowFloat *type, double value) {
    unsigned sign_bit = 1U << (type->exponent_bits + type->mantissa_bits), bits = 0;
    if (isnan(value))
        return type->specials == NAN_IS_MINUS_ZERO ? sign_bit : sign_bit - 1;
    for (unsigned bit = sign_bit / 2; bit; bit /= 2)
        if (decode_narrow(type, bits | bit) <= fabs(value))
            bits |= bit;
    return signbit(value) && (bits || type->specials != NAN_IS_MINUS_ZERO) ? bits | sign_bit : bits;
}

static int integer_bits(kiln_dtype dtype) {
    switch (dtype) {
    case KILN_BOOL: return 1;
    case KILN_INT2:
    case KILN_UINT2: return 2;
    case KILN_INT4:
    case KILN_UINT4: return 4;
    default: return 8 * (int)kiln_dtype_size(dtype);
    }
}

// Elements are little-endian here, as they are in every file that Kiln reads.
long double tensor_element(const Tensor *tensor, size_t index) {
    union {
        uint64_t bits;
        float float32;
        double float64;
    } element = {0};
    memcpy(&element, (const char *)tensor->data + index * tensor->element_size, tensor->element_size);
    uint64_t bits = element.bits;
    if (tensor->dtype == KILN_FLOAT32)
        return element.float32;
    if (tensor->dtype == KILN_FLOAT64)
        return element.float64;
    if (is_float(tensor->dtype))
        return decode_narrow(narrow_float(tensor->dtype), (unsigned)bits);
    if (!starts_with(kiln_dtype_name(tensor->dtype), "int"))
        return bits;
    int unused_bits = 64 - integer_bits(tensor->dtype);
    return (int64_t)(bits << unused_bits) >> unused_bits;
}

// Stores what the type makes of the value, which must be whole unless the type is a float.
static void set_element(const Tensor *tensor, size_t index, long double value) {
    if (tensor->dtype == KILN_FLOAT32) {
        ((float *)tensor->data)[index] = (float)value;
    } else if (tensor->dtype == KILN_FLOAT64) {
        ((double *)tensor->data)[index] = (double)value;
    } else {
        uint64_t bits;
        if (is_float(tensor->dtype))
            bits = encode_narrow(narrow_float(tensor->dtype), (double)value);
        else
            bits = (value < 0 ? (uint64_t)(int64_t)value : (uint64_t)value) &
                   UINT64_MAX >> (64 - integer_bits(tensor->dtype));
        memcpy((char *)tensor->data + index * tensor->element_size, &bits, tensor->element_size);
    }
}

Shape declared_shape(const kiln_tensor_info *info) {
    Shape shape = {info->rank};
    for (int axis = 0; axis < info->rank; axis++)
        shape.sizes[axis] = info->shape[axis];
    return shape;
}

bool has_dynamic_size(Shape shape) {
    for (int axis = 0; axis < shape.rank; axis++)
        if (shape.sizes[axis] < 0)
            return true;
    return false;
}

size_t element_count(Shape shape) {
    const int64_t most = INT64_MAX / (int64_t)sizeof(double);
    int64_t count = 1;
    for (int axis = 0; axis < shape.rank; axis++)
        if (shape.sizes[axis] < 0 || __builtin_mul_overflow(count, shape.sizes[axis], &count) || count > most)
            die("a tensor of shape %s is too large", shape_text(shape));
    return (size_t)count;
}

size_t tensor_size(const Tensor *tensor) { return element_count(tensor->shape) * tensor->element_size; }

Tensor new_tensor(const char *name, kiln_dtype dtype, Shape shape) {
    size_t size = kiln_dtype_size(dtype);
    return (Tensor){name, name, dtype, size, shape, arena_alloc_raw(command_arena, element_count(shape) * size)};
}

static bool numpy_lacks(kiln_dtype dtype) { return dtype >= KILN_BFLOAT16; }

Tensor convert_tensor(Tensor tensor, const kiln_tensor_info *input) {
    tensor.name = input->name;
    if (!tensor.dtype && numpy_lacks(input->dtype) && tensor.element_size == kiln_dtype_size(input->dtype))
        tensor.dtype = input->dtype;
    if (tensor.dtype == input->dtype)
        return tensor;
    const char *problem =
        formatted("input \"%s\" in %s is %s, but the engine takes %s", input->name, tensor.origin,
                  tensor.dtype ? kiln_dtype_name(tensor.dtype) : "raw bytes", kiln_dtype_name(input->dtype));
    if (!tensor.dtype || is_float(tensor.dtype) != is_float(input->dtype) || tensor.dtype == KILN_BOOL ||
        input->dtype == KILN_BOOL)
        die("%s", problem);
    Tensor result = new_tensor(input->name, input->dtype, tensor.shape);
    bool may_round = tensor.dtype == KILN_FLOAT64 && input->dtype == KILN_FLOAT32;
    for (size_t i = 0, count = element_count(tensor.shape); i < count; i++) {
        long double value = tensor_element(&tensor, i);
        set_element(&result, i, value);
        long double stored = tensor_element(&result, i);
        if (stored != value && !(isnan(stored) && isnan(value)) && !(may_round && isfinite(stored)))
            die("%s, which cannot hold its value %.*Lg", problem, is_float(tensor.dtype) ? 9 : 20, value);
    }
    return result;
}

// SplitMix64.
static uint64_t next_random(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

Tensor random_tensor(const kiln_tensor_info *input, Shape shape) {
    static uint64_t state;
    Tensor tensor = new_tensor(input->name, input->dtype, shape);
    bool floating = is_float(input->dtype);
    for (size_t i = 0, count = element_count(shape); i < count; i++) {
        uint64_t bits = next_random(&state);
        if (floating)
            set_element(&tensor, i, (double)(int64_t)bits / (double)INT64_MAX);
        else
            set_element(&tensor, i, bits % (tensor.element_size == 1 ? 256 : 2));
    }
    return tensor;
}
