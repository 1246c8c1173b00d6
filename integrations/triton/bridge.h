// Between Triton's errors, log and element types, and Kiln's. Inside the backend, failure unwinds as in the library.
#pragma once

#include "base/error.h"
#include "triton_api.h"

// Fails if the call of Triton's did.
void triton_must(TritonError *error);
// For a call whose failure nobody else can be told of.
void triton_log_failure(TritonError *error);
// Takes over `status`. NULL gives NULL.
TritonError *triton_error(kiln_status status);

// A kiln_log_fn, whose `user` is the model's name.
void triton_log(void *model, kiln_log_level level, const char *message);

typedef struct {
    kiln_dtype dtype;
    TritonEnum code;
    const char *name; // in a configuration
} TritonType;

// Fails if Triton lacks the tensor's type.
const TritonType *triton_type(const kiln_tensor_info *tensor);
