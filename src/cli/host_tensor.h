// Tensors in host memory.
#pragma once

#include "base/dtype.h"
#include "cli/values.h"

typedef struct Pictures Pictures;

typedef struct {
    const char *name;
    const char *origin; // the file that it came from, for messages
    kiln_dtype dtype;   // 0 where a file gives only the size of an element
    size_t element_size;
    HostShape shape;
    void *data;         // may lie in a mapped file, unaligned and read-only
    Pictures *pictures; // where further batches come from, or NULL
} Tensor;

typedef VEC(Tensor) Tensors;

static inline bool numpy_lacks(kiln_dtype dtype) { return dtype >= KILN_BFLOAT16; }
HostShape declared_shape(const kiln_tensor_info *info);
bool has_dynamic_size(HostShape shape);
// Dies if the tensor could not fit in memory.
size_t element_count(HostShape shape);
size_t tensor_size(const Tensor *tensor);
Tensor new_tensor(const char *name, kiln_dtype dtype, HostShape shape);

// Holds every 64-bit integer exactly.
long double tensor_element(const Tensor *tensor, size_t index);

// The tensor in an input's type. No value may change, except that float64 rounds to float32.
Tensor convert_tensor(Tensor tensor, const kiln_tensor_info *input);
// The same values every time: floats in [-1, 1], any byte, and 0 or 1 in wider integers, which may be indices.
Tensor random_tensor(const kiln_tensor_info *input, HostShape shape);
