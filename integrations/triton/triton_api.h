// The part of Triton's backend interface that Kiln uses, so that building needs none of Triton's headers.
// tests/hosts/test_triton_backend.py holds it against them.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct TRITONSERVER_Error TritonError;
typedef struct TRITONSERVER_Message TritonMessage;
typedef struct TRITONBACKEND_Backend TritonBackend;
typedef struct TRITONBACKEND_Model TritonModel;
typedef struct TRITONBACKEND_ModelInstance TritonInstance;
typedef struct TRITONBACKEND_Request TritonRequest;
typedef struct TRITONBACKEND_Response TritonResponse;
typedef struct TRITONBACKEND_Input TritonInput;
typedef struct TRITONBACKEND_Output TritonOutput;

// Each of Triton's enumerations is passed as one of these.
typedef unsigned TritonEnum;

enum {
    TRITONBACKEND_API_VERSION_MAJOR = 1,

    TRITONSERVER_ERROR_INTERNAL = 1,
    TRITONSERVER_ERROR_NOT_FOUND = 2,
    TRITONSERVER_ERROR_INVALID_ARG = 3,
    TRITONSERVER_ERROR_UNAVAILABLE = 4,
    TRITONSERVER_ERROR_UNSUPPORTED = 5,
    TRITONSERVER_ERROR_CANCELLED = 7,

    TRITONSERVER_LOG_INFO = 0,
    TRITONSERVER_LOG_WARN = 1,
    TRITONSERVER_LOG_ERROR = 2,
    TRITONSERVER_LOG_VERBOSE = 3,

    TRITONSERVER_TYPE_BOOL = 1,
    TRITONSERVER_TYPE_UINT8 = 2,
    TRITONSERVER_TYPE_UINT16 = 3,
    TRITONSERVER_TYPE_UINT32 = 4,
    TRITONSERVER_TYPE_UINT64 = 5,
    TRITONSERVER_TYPE_INT8 = 6,
    TRITONSERVER_TYPE_INT16 = 7,
    TRITONSERVER_TYPE_INT32 = 8,
    TRITONSERVER_TYPE_INT64 = 9,
    TRITONSERVER_TYPE_FP16 = 10,
    TRITONSERVER_TYPE_FP32 = 11,
    TRITONSERVER_TYPE_FP64 = 12,
    TRITONSERVER_TYPE_BF16 = 14,

    TRITONSERVER_MEMORY_CPU = 0,
    TRITONSERVER_MEMORY_GPU = 2,

    TRITONSERVER_INSTANCEGROUPKIND_CPU = 1,
    TRITONSERVER_INSTANCEGROUPKIND_GPU = 2,

    TRITONSERVER_REQUEST_RELEASE_ALL = 1,
    TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1,
};

// What the server provides. An error that a call returns belongs to the caller, and so does a message.
#define TRITON_CALLS(X)                                                                                            \
    X(TritonError *, TRITONSERVER_ErrorNew, (TritonEnum code, const char *text))                                   \
    X(void, TRITONSERVER_ErrorDelete, (TritonError *))                                                             \
    X(TritonEnum, TRITONSERVER_ErrorCode, (TritonError *))                                                         \
    X(const char *, TRITONSERVER_ErrorMessage, (TritonError *))                                                    \
    X(bool, TRITONSERVER_LogIsEnabled, (TritonEnum level))                                                         \
    X(TritonError *, TRITONSERVER_LogMessage, (TritonEnum level, const char *file, int line, const char *text))    \
    X(TritonError *, TRITONSERVER_MessageNewFromSerializedJson, (TritonMessage **, const char *json, size_t size)) \
    X(TritonError *, TRITONSERVER_MessageSerializeToJson, (TritonMessage *, const char **json, size_t *size))      \
    X(TritonError *, TRITONSERVER_MessageDelete, (TritonMessage *))                                                \
    X(TritonError *, TRITONBACKEND_ApiVersion, (uint32_t * major, uint32_t * minor))                               \
    X(TritonError *, TRITONBACKEND_BackendConfig, (TritonBackend *, TritonMessage * *borrowed))                    \
    X(TritonError *, TRITONBACKEND_ModelBackend, (TritonModel *, TritonBackend **))                                \
    X(TritonError *, TRITONBACKEND_ModelName, (TritonModel *, const char **))                                      \
    X(TritonError *, TRITONBACKEND_ModelVersion, (TritonModel *, uint64_t *))                                      \
    X(TritonError *, TRITONBACKEND_ModelRepository, (TritonModel *, TritonEnum * kind, const char **folder))       \
    X(TritonError *, TRITONBACKEND_ModelConfig, (TritonModel *, uint32_t format, TritonMessage **))                \
    X(TritonError *, TRITONBACKEND_ModelAutoCompleteConfig, (TritonModel *, bool *))                               \
    X(TritonError *, TRITONBACKEND_ModelSetConfig, (TritonModel *, uint32_t format, TritonMessage *))              \
    X(TritonError *, TRITONBACKEND_ModelState, (TritonModel *, void **))                                           \
    X(TritonError *, TRITONBACKEND_ModelSetState, (TritonModel *, void *))                                         \
    X(TritonError *, TRITONBACKEND_ModelInstanceModel, (TritonInstance *, TritonModel **))                         \
    X(TritonError *, TRITONBACKEND_ModelInstanceKind, (TritonInstance *, TritonEnum *))                            \
    X(TritonError *, TRITONBACKEND_ModelInstanceDeviceId, (TritonInstance *, int32_t *))                           \
    X(TritonError *, TRITONBACKEND_ModelInstanceState, (TritonInstance *, void **))                                \
    X(TritonError *, TRITONBACKEND_ModelInstanceSetState, (TritonInstance *, void *))                              \
    X(TritonError *, TRITONBACKEND_ModelInstanceReportStatistics,                                                  \
      (TritonInstance *, TritonRequest *, bool succeeded, uint64_t began_ns, uint64_t run_began_ns,                \
       uint64_t run_ended_ns, uint64_t ended_ns))                                                                  \
    X(TritonError *, TRITONBACKEND_ModelInstanceReportBatchStatistics,                                             \
      (TritonInstance *, uint64_t rows, uint64_t began_ns, uint64_t run_began_ns, uint64_t run_ended_ns,           \
       uint64_t ended_ns))                                                                                         \
    X(TritonError *, TRITONBACKEND_RequestIsCancelled, (TritonRequest *, bool *))                                  \
    X(TritonError *, TRITONBACKEND_RequestInput, (TritonRequest *, const char *name, TritonInput **))              \
    X(TritonError *, TRITONBACKEND_RequestOutputCount, (TritonRequest *, uint32_t *))                              \
    X(TritonError *, TRITONBACKEND_RequestOutputName, (TritonRequest *, uint32_t index, const char **))            \
    X(TritonError *, TRITONBACKEND_RequestRelease, (TritonRequest *, uint32_t flags))                              \
    X(TritonError *, TRITONBACKEND_InputProperties,                                                                \
      (TritonInput *, const char **name, TritonEnum *type, const int64_t **shape, uint32_t *rank, uint64_t *size,  \
       uint32_t *pieces))                                                                                          \
    X(TritonError *, TRITONBACKEND_InputBuffer,                                                                    \
      (TritonInput *, uint32_t piece, const void **data, uint64_t *size, TritonEnum *memory, int64_t *gpu))        \
    X(TritonError *, TRITONBACKEND_ResponseNew, (TritonResponse **, TritonRequest *))                              \
    X(TritonError *, TRITONBACKEND_ResponseOutput,                                                                 \
      (TritonResponse *, TritonOutput **, const char *name, TritonEnum type, const int64_t *shape, uint32_t rank)) \
    X(TritonError *, TRITONBACKEND_OutputBuffer,                                                                   \
      (TritonOutput *, void **data, uint64_t size, TritonEnum *memory, int64_t *gpu))                              \
    X(TritonError *, TRITONBACKEND_ResponseSend, (TritonResponse *, uint32_t flags, TritonError * borrowed))

// What the backend provides.
#define TRITON_ENTRIES(X)                                                            \
    X(TritonError *, TRITONBACKEND_Initialize, (TritonBackend * backend))            \
    X(TritonError *, TRITONBACKEND_ModelInitialize, (TritonModel * host))            \
    X(TritonError *, TRITONBACKEND_ModelFinalize, (TritonModel * host))              \
    X(TritonError *, TRITONBACKEND_ModelInstanceInitialize, (TritonInstance * host)) \
    X(TritonError *, TRITONBACKEND_ModelInstanceFinalize, (TritonInstance * host))   \
    X(TritonError *, TRITONBACKEND_ModelInstanceReady, (TritonInstance * host))      \
    X(TritonError *, TRITONBACKEND_ModelInstanceExecute,                             \
      (TritonInstance * host, TritonRequest * *requests, uint32_t count))

#ifndef TRITON_DECLARE
#define TRITON_DECLARE(result, name, parameters) __attribute__((visibility("default"))) result name parameters;
#endif
TRITON_CALLS(TRITON_DECLARE)
TRITON_ENTRIES(TRITON_DECLARE)
