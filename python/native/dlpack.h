// The structures of DLPack that the binding uses.
#pragma once

#include "native.h"

enum { DLPACK_CPU = 1, DLPACK_CUDA = 2 };

// DLTensor.
typedef struct {
    void *data;
    int32_t device_type, device_id;
    int32_t rank;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DlpackTensor;

// DLPackExchangeAPI: C functions that an array's type may offer. They return 0, or -1 with a Python exception.
typedef struct {
    uint32_t major_version, minor_version;
    void *older_table, *allocate, *export_owned, *import_owned;
    int (*describe)(void *array, DlpackTensor *tensor); // may be NULL
    int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
} DlpackExchange;

bool dlpack_is_dense(const DlpackTensor *tensor);
