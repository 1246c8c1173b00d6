#include "bridge.h"

#include <stdio.h>

void triton_must(TritonError *error) {
    if (!error)
        return;
    const bool is_callers = TRITONSERVER_ErrorCode(error) == TRITONSERVER_ERROR_INVALID_ARG;
    kiln_status status =
        status_create(is_callers ? KILN_INVALID_ARGUMENT : KILN_INTERNAL, "%s", TRITONSERVER_ErrorMessage(error));
    TRITONSERVER_ErrorDelete(error);
    fail_with(status);
}

static void write_log(TritonEnum level, const char *text) {
    TritonError *error = TRITONSERVER_LogMessage(level, "kiln", 0, text);
    if (error)
        TRITONSERVER_ErrorDelete(error);
}

void triton_log_failure(TritonError *error) {
    if (!error)
        return;
    write_log(TRITONSERVER_LOG_ERROR, TRITONSERVER_ErrorMessage(error));
    TRITONSERVER_ErrorDelete(error);
}

static TritonEnum error_code(kiln_code code) {
    switch (code) {
    case KILN_INVALID_ARGUMENT:
    case KILN_BAD_MODEL:
    case KILN_BAD_ENGINE:
    case KILN_BAD_DATA: return TRITONSERVER_ERROR_INVALID_ARG;
    case KILN_IO_ERROR: return TRITONSERVER_ERROR_NOT_FOUND;
    case KILN_UNSUPPORTED: return TRITONSERVER_ERROR_UNSUPPORTED;
    case KILN_OUT_OF_MEMORY:
    case KILN_NO_DEVICE: return TRITONSERVER_ERROR_UNAVAILABLE;
    case KILN_CANCELLED: return TRITONSERVER_ERROR_CANCELLED;
    default: return TRITONSERVER_ERROR_INTERNAL;
    }
}

TritonError *triton_error(kiln_status status) {
    if (!status)
        return NULL;
    TritonError *error = TRITONSERVER_ErrorNew(error_code(kiln_status_code(status)), kiln_status_message(status));
    kiln_status_free(status);
    return error;
}

void triton_log(void *model, kiln_log_level level, const char *message) {
    static const TritonEnum levels[] = {[KILN_LOG_ERROR] = TRITONSERVER_LOG_ERROR,
                                        [KILN_LOG_WARNING] = TRITONSERVER_LOG_WARN,
                                        [KILN_LOG_INFO] = TRITONSERVER_LOG_INFO,
                                        [KILN_LOG_VERBOSE] = TRITONSERVER_LOG_VERBOSE};
    char *text;
    if (asprintf(&text, "model \"%s\": %s", (const char *)model, message) < 0)
        return;
    write_log(levels[level], text);
    free(text);
}

#define TYPE(kiln, triton) \
    { KILN_##kiln, TRITONSERVER_TYPE_##triton, "TYPE_" #triton }

const TritonType *triton_type(const kiln_tensor_info *tensor) {
    static const TritonType types[] = {
        TYPE(BOOL, BOOL),    TYPE(UINT8, UINT8),  TYPE(UINT16, UINT16), TYPE(UINT32, UINT32), TYPE(UINT64, UINT64),
        TYPE(INT8, INT8),    TYPE(INT16, INT16),  TYPE(INT32, INT32),   TYPE(INT64, INT64),   TYPE(FLOAT16, FP16),
        TYPE(FLOAT32, FP32), TYPE(FLOAT64, FP64), TYPE(BFLOAT16, BF16),
    };
    for (int i = 0; i < COUNT(types); i++)
        if (types[i].dtype == tensor->dtype)
            return &types[i];
    fail(KILN_UNSUPPORTED, "\"%s\" is %s, which Triton lacks; give it another type with the parameter \"type:%s\"",
         tensor->name, kiln_dtype_name(tensor->dtype), tensor->name);
}
