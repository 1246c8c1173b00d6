// The part of ONNX Runtime's C interface that the provider uses, as of version 1.24.
// tests/hosts/test_ort_declarations.py holds it against the real header.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct OrtApi OrtApi;
typedef struct OrtEpApi OrtEpApi;
typedef struct OrtModelEditorApi OrtModelEditorApi;
typedef struct OrtStatus OrtStatus;
typedef struct OrtLogger OrtLogger;
typedef struct OrtKeyValuePairs OrtKeyValuePairs;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtRunOptions OrtRunOptions;
typedef struct OrtHardwareDevice OrtHardwareDevice;
typedef struct OrtEpDevice OrtEpDevice;
typedef struct OrtMemoryInfo OrtMemoryInfo;
typedef struct OrtMemoryDevice OrtMemoryDevice;
typedef struct OrtSyncStream OrtSyncStream;
typedef struct OrtValue OrtValue;
typedef struct OrtValueInfo OrtValueInfo;
typedef struct OrtTypeInfo OrtTypeInfo;
typedef struct OrtTensorTypeAndShapeInfo OrtTensorTypeAndShapeInfo;
typedef struct OrtGraph OrtGraph;
typedef struct OrtNode OrtNode;
typedef struct OrtOpAttr OrtOpAttr;
typedef struct OrtEpGraphSupportInfo OrtEpGraphSupportInfo;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtNodeComputeContext OrtNodeComputeContext;
typedef struct OrtApiBase OrtApiBase;
typedef struct OrtAllocator OrtAllocator;
typedef struct OrtDataTransferImpl OrtDataTransferImpl;
typedef struct OrtSyncNotificationImpl OrtSyncNotificationImpl;
typedef struct OrtSyncStreamImpl OrtSyncStreamImpl;
typedef struct OrtNodeFusionOptions OrtNodeFusionOptions;
typedef struct OrtNodeComputeInfo OrtNodeComputeInfo;
typedef struct OrtEp OrtEp;
typedef struct OrtEpFactory OrtEpFactory;

typedef enum { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2, ORT_INVALID_GRAPH = 10, ORT_EP_FAIL = 11 } OrtErrorCode;

typedef enum {
    ORT_LOGGING_LEVEL_VERBOSE = 0,
    ORT_LOGGING_LEVEL_INFO = 1,
    ORT_LOGGING_LEVEL_WARNING = 2,
    ORT_LOGGING_LEVEL_ERROR = 3,
} OrtLoggingLevel;

typedef enum {
    ORT_OP_ATTR_INT = 1,
    ORT_OP_ATTR_INTS = 2,
    ORT_OP_ATTR_FLOAT = 3,
    ORT_OP_ATTR_FLOATS = 4,
    ORT_OP_ATTR_STRING = 5,
    ORT_OP_ATTR_STRINGS = 6,
    ORT_OP_ATTR_GRAPH = 7,
    ORT_OP_ATTR_TENSOR = 8,
} OrtOpAttrType;

typedef enum { ONNX_TYPE_TENSOR = 1 } ONNXType;

// Numbered as in ONNX, but for these three.
typedef enum {
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2 = 24,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2 = 25,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E8M0 = 26,
} ONNXTensorElementDataType;

typedef enum { OrtHardwareDeviceType_CPU = 0, OrtHardwareDeviceType_GPU = 1 } OrtHardwareDeviceType;
typedef enum { OrtMemoryInfoDeviceType_CPU = 0, OrtMemoryInfoDeviceType_GPU = 1 } OrtMemoryInfoDeviceType;
typedef enum { OrtDeviceMemoryType_DEFAULT = 0 } OrtDeviceMemoryType;
typedef enum { OrtDeviceAllocator = 0 } OrtAllocatorType;

// ---- What the host provides ----

struct OrtApiBase {
    const OrtApi *(*GetApi)(uint32_t version);
    const char *(*GetVersionString)(void);
};

// OrtApi, OrtEpApi and OrtModelEditorApi are tables of functions that only ever grow.
// X(its place in the table, result, name, parameters)
// clang-format off
#define ORT_CALLS(X) \
    X(0, OrtStatus *, CreateStatus, (OrtErrorCode code, const char *message)) \
    X(1, OrtErrorCode, GetErrorCode, (const OrtStatus *status)) \
    X(2, const char *, GetErrorMessage, (const OrtStatus *status)) \
    X(93, void, ReleaseStatus, (OrtStatus *status)) \
    X(247, OrtStatus *, Logger_LogMessage, \
      (const OrtLogger *logger, OrtLoggingLevel level, const char *message, const char *file, int line, \
       const char *function)) \
    X(248, OrtStatus *, Logger_GetLoggingSeverityLevel, (const OrtLogger *logger, OrtLoggingLevel *level)) \
    X(317, const OrtEpApi *, GetEpApi, (void)) \
    X(291, const OrtModelEditorApi *, GetModelEditorApi, (void)) \
    X(295, void, CreateKeyValuePairs, (OrtKeyValuePairs **pairs)) \
    X(296, void, AddKeyValuePair, (OrtKeyValuePairs *pairs, const char *key, const char *value)) \
    X(297, const char *, GetKeyValue, (const OrtKeyValuePairs *pairs, const char *key)) \
    X(298, void, GetKeyValuePairs, \
      (const OrtKeyValuePairs *pairs, const char *const **keys, const char *const **values, size_t *count)) \
    X(300, void, ReleaseKeyValuePairs, (OrtKeyValuePairs *pairs)) \
    X(379, OrtStatus *, GetSessionOptionsConfigEntries, (const OrtSessionOptions *options, OrtKeyValuePairs **pairs)) \
    X(373, const char *, GetRunConfigEntry, (const OrtRunOptions *options, const char *key)) \
    X(307, OrtHardwareDeviceType, HardwareDevice_Type, (const OrtHardwareDevice *device)) \
    X(310, uint32_t, HardwareDevice_DeviceId, (const OrtHardwareDevice *device)) \
    X(320, OrtStatus *, CreateMemoryInfo_V2, \
      (const char *name, OrtMemoryInfoDeviceType type, uint32_t vendor, int32_t device, OrtDeviceMemoryType memory, \
       size_t alignment, OrtAllocatorType allocator, OrtMemoryInfo **info)) \
    X(72, OrtStatus *, MemoryInfoGetId, (const OrtMemoryInfo *info, int *device)) \
    X(384, void *, SyncStream_GetHandle, (OrtSyncStream *stream)) \
    X(414, OrtStatus *, GetTensorElementTypeAndShapeDataReference, \
      (const OrtValue *value, ONNXTensorElementDataType *type, const int64_t **shape, size_t *rank)) \
    X(378, OrtStatus *, GetTensorData, (const OrtValue *value, const void **data)) \
    X(318, OrtStatus *, GetTensorSizeInBytes, (const OrtValue *value, size_t *size)) \
    X(96, void, ReleaseValue, (OrtValue *value)) \
    X(90, OrtStatus *, KernelContext_GetInput, (const OrtKernelContext *call, size_t index, const OrtValue **value)) \
    X(91, OrtStatus *, KernelContext_GetOutput, \
      (OrtKernelContext *call, size_t index, const int64_t *shape, size_t rank, OrtValue **value)) \
    X(193, OrtStatus *, KernelContext_GetGPUComputeStream, (const OrtKernelContext *call, void **stream)) \
    X(289, OrtStatus *, GetValueInfoName, (const OrtValueInfo *value, const char **name)) \
    X(290, OrtStatus *, GetValueInfoTypeInfo, (const OrtValueInfo *value, const OrtTypeInfo **type)) \
    X(331, OrtStatus *, ValueInfo_IsConstantInitializer, (const OrtValueInfo *value, bool *is_constant)) \
    X(330, OrtStatus *, ValueInfo_IsGraphOutput, (const OrtValueInfo *value, bool *is_output)) \
    X(326, OrtStatus *, ValueInfo_GetInitializerValue, (const OrtValueInfo *value, const OrtValue **data)) \
    X(56, OrtStatus *, GetOnnxTypeFromTypeInfo, (const OrtTypeInfo *type, ONNXType *kind)) \
    X(55, OrtStatus *, CastTypeInfoToTensorInfo, (const OrtTypeInfo *type, const OrtTensorTypeAndShapeInfo **tensor)) \
    X(60, OrtStatus *, GetTensorElementType, \
      (const OrtTensorTypeAndShapeInfo *tensor, ONNXTensorElementDataType *type)) \
    X(390, bool, TensorTypeAndShape_HasShape, (const OrtTensorTypeAndShapeInfo *tensor)) \
    X(61, OrtStatus *, GetDimensionsCount, (const OrtTensorTypeAndShapeInfo *tensor, size_t *rank)) \
    X(62, OrtStatus *, GetDimensions, (const OrtTensorTypeAndShapeInfo *tensor, int64_t *shape, size_t rank)) \
    X(63, OrtStatus *, GetSymbolicDimensions, \
      (const OrtTensorTypeAndShapeInfo *tensor, const char **names, size_t rank)) \
    X(334, OrtStatus *, Graph_GetModelPath, (const OrtGraph *graph, const char **path)) \
    X(346, OrtStatus *, Graph_GetParentNode, (const OrtGraph *graph, const OrtNode **node)) \
    X(336, OrtStatus *, Graph_GetNumOperatorSets, (const OrtGraph *graph, size_t *count)) \
    X(337, OrtStatus *, Graph_GetOperatorSets, \
      (const OrtGraph *graph, const char **domains, int64_t *versions, size_t count)) \
    X(344, OrtStatus *, Graph_GetNumNodes, (const OrtGraph *graph, size_t *count)) \
    X(345, OrtStatus *, Graph_GetNodes, (const OrtGraph *graph, const OrtNode **nodes, size_t count)) \
    X(338, OrtStatus *, Graph_GetNumInputs, (const OrtGraph *graph, size_t *count)) \
    X(339, OrtStatus *, Graph_GetInputs, (const OrtGraph *graph, const OrtValueInfo **values, size_t count)) \
    X(340, OrtStatus *, Graph_GetNumOutputs, (const OrtGraph *graph, size_t *count)) \
    X(341, OrtStatus *, Graph_GetOutputs, (const OrtGraph *graph, const OrtValueInfo **values, size_t count)) \
    X(342, OrtStatus *, Graph_GetNumInitializers, (const OrtGraph *graph, size_t *count)) \
    X(343, OrtStatus *, Graph_GetInitializers, (const OrtGraph *graph, const OrtValueInfo **values, size_t count)) \
    X(349, OrtStatus *, Node_GetName, (const OrtNode *node, const char **text)) \
    X(350, OrtStatus *, Node_GetOperatorType, (const OrtNode *node, const char **text)) \
    X(351, OrtStatus *, Node_GetDomain, (const OrtNode *node, const char **text)) \
    X(368, OrtStatus *, Node_GetEpName, (const OrtNode *node, const char **text)) \
    X(353, OrtStatus *, Node_GetNumInputs, (const OrtNode *node, size_t *count)) \
    X(354, OrtStatus *, Node_GetInputs, (const OrtNode *node, const OrtValueInfo **values, size_t count)) \
    X(357, OrtStatus *, Node_GetNumImplicitInputs, (const OrtNode *node, size_t *count)) \
    X(358, OrtStatus *, Node_GetImplicitInputs, (const OrtNode *node, const OrtValueInfo **values, size_t count)) \
    X(355, OrtStatus *, Node_GetNumOutputs, (const OrtNode *node, size_t *count)) \
    X(356, OrtStatus *, Node_GetOutputs, (const OrtNode *node, const OrtValueInfo **values, size_t count)) \
    X(359, OrtStatus *, Node_GetNumAttributes, (const OrtNode *node, size_t *count)) \
    X(360, OrtStatus *, Node_GetAttributes, (const OrtNode *node, const OrtOpAttr **attributes, size_t count)) \
    X(365, OrtStatus *, Node_GetNumSubgraphs, (const OrtNode *node, size_t *count)) \
    X(366, OrtStatus *, Node_GetSubgraphs, \
      (const OrtNode *node, const OrtGraph **bodies, size_t count, const char **names)) \
    X(364, OrtStatus *, OpAttr_GetName, (const OrtOpAttr *attribute, const char **name)) \
    X(363, OrtStatus *, OpAttr_GetType, (const OrtOpAttr *attribute, OrtOpAttrType *type)) \
    X(362, OrtStatus *, OpAttr_GetTensorAttributeAsOrtValue, (const OrtOpAttr *attribute, OrtValue **value)) \
    X(272, OrtStatus *, ReadOpAttr, \
      (const OrtOpAttr *attribute, OrtOpAttrType type, void *data, size_t room, size_t *size)) \
    X(211, OrtStatus *, CreateOpAttr, \
      (const char *name, const void *data, int count, OrtOpAttrType type, OrtOpAttr **attribute)) \
    X(212, void, ReleaseOpAttr, (OrtOpAttr *attribute))

#define ORT_EP_CALLS(X) \
    X(16, OrtStatus *, CreateHardwareDevice, \
      (OrtHardwareDeviceType type, uint32_t vendor, uint32_t id, const char *vendor_name, \
       const OrtKeyValuePairs *metadata, OrtHardwareDevice **device)) \
    X(0, OrtStatus *, CreateEpDevice, \
      (OrtEpFactory *factory, const OrtHardwareDevice *hardware, const OrtKeyValuePairs *metadata, \
       const OrtKeyValuePairs *options, OrtEpDevice **device)) \
    X(5, OrtStatus *, EpDevice_AddAllocatorInfo, (OrtEpDevice *device, const OrtMemoryInfo *info)) \
    X(2, OrtStatus *, EpGraphSupportInfo_AddNodesToFuse, \
      (OrtEpGraphSupportInfo *claims, const OrtNode *const *nodes, size_t count, const OrtNodeFusionOptions *options)) \
    X(7, const OrtMemoryDevice *, Value_GetMemoryDevice, (const OrtValue *value)) \
    X(9, OrtMemoryInfoDeviceType, MemoryDevice_GetDeviceType, (const OrtMemoryDevice *device)) \
    X(11, uint32_t, MemoryDevice_GetVendorId, (const OrtMemoryDevice *device)) \
    X(12, uint32_t, MemoryDevice_GetDeviceId, (const OrtMemoryDevice *device))

#define ORT_EDITOR_CALLS(X) \
    X(6, OrtStatus *, CreateNode, \
      (const char *op_type, const char *domain, const char *name, const char *const *inputs, size_t n_inputs, \
       const char *const *outputs, size_t n_outputs, OrtOpAttr **attributes, size_t n_attributes, OrtNode **node))
// clang-format on

// ---- What a provider fills in. A member of type `void *` is a function that this one leaves out. ----

struct OrtAllocator {
    uint32_t version;
    void *(*Alloc)(OrtAllocator *self, size_t size);
    void (*Free)(OrtAllocator *self, void *data);
    const OrtMemoryInfo *(*Info)(const OrtAllocator *self);
    void *(*Reserve)(OrtAllocator *self, size_t size);
    void *GetStats;
    void *AllocOnStream;
};

struct OrtDataTransferImpl {
    uint32_t ort_version_supported;
    void (*Release)(OrtDataTransferImpl *self);
    bool (*CanCopy)(const OrtDataTransferImpl *self, const OrtMemoryDevice *from, const OrtMemoryDevice *to);
    OrtStatus *(*CopyTensors)(OrtDataTransferImpl *self, const OrtValue **from, OrtValue **to, OrtSyncStream **streams,
                              size_t count);
};

struct OrtSyncNotificationImpl {
    uint32_t ort_version_supported;
    void (*Release)(OrtSyncNotificationImpl *self);
    OrtStatus *(*Activate)(OrtSyncNotificationImpl *self);
    OrtStatus *(*WaitOnDevice)(OrtSyncNotificationImpl *self, OrtSyncStream *consumer);
    OrtStatus *(*WaitOnHost)(OrtSyncNotificationImpl *self);
};

struct OrtSyncStreamImpl {
    uint32_t ort_version_supported;
    void (*Release)(OrtSyncStreamImpl *self);
    void *(*GetHandle)(OrtSyncStreamImpl *self);
    OrtStatus *(*CreateNotification)(OrtSyncStreamImpl *self, OrtSyncNotificationImpl **notification);
    OrtStatus *(*Flush)(OrtSyncStreamImpl *self);
    OrtStatus *(*OnSessionRunEnd)(OrtSyncStreamImpl *self);
};

struct OrtNodeFusionOptions {
    uint32_t ort_version_supported;
    bool drop_constant_initializers;
};

struct OrtNodeComputeInfo {
    uint32_t ort_version_supported;
    OrtStatus *(*CreateState)(OrtNodeComputeInfo *self, OrtNodeComputeContext *context, void **state);
    OrtStatus *(*Compute)(OrtNodeComputeInfo *self, void *state, OrtKernelContext *call);
    void (*ReleaseState)(OrtNodeComputeInfo *self, void *state);
};

// The last two members are of version 1.25.
struct OrtEp {
    uint32_t ort_version_supported;
    const char *(*GetName)(const OrtEp *self);
    OrtStatus *(*GetCapability)(OrtEp *self, const OrtGraph *graph, OrtEpGraphSupportInfo *claims);
    OrtStatus *(*Compile)(OrtEp *self, const OrtGraph **graphs, const OrtNode **fused_nodes, size_t count,
                          OrtNodeComputeInfo **compiled, OrtNode **context_nodes);
    void (*ReleaseNodeComputeInfos)(OrtEp *self, OrtNodeComputeInfo **compiled, size_t count);
    void *GetPreferredDataLayout;
    void *ShouldConvertDataLayoutForOp;
    void *SetDynamicOptions;
    OrtStatus *(*OnRunStart)(OrtEp *self, const OrtRunOptions *options);
    OrtStatus *(*OnRunEnd)(OrtEp *self, const OrtRunOptions *options, bool waits);
    void *CreateAllocator;
    OrtStatus *(*CreateSyncStreamForDevice)(OrtEp *self, const OrtMemoryDevice *device, OrtSyncStreamImpl **stream);
    void *GetCompiledModelCompatibilityInfo;
    void *GetKernelRegistry;
    void *IsConcurrentRunSupported;
    OrtStatus *(*Sync)(OrtEp *self);
    void *CreateProfiler;
};

struct OrtEpFactory {
    uint32_t ort_version_supported;
    const char *(*GetName)(const OrtEpFactory *self);
    const char *(*GetVendor)(const OrtEpFactory *self);
    OrtStatus *(*GetSupportedDevices)(OrtEpFactory *self, const OrtHardwareDevice *const *hardware, size_t n_hardware,
                                      OrtEpDevice **devices, size_t room, size_t *count);
    OrtStatus *(*CreateEp)(OrtEpFactory *self, const OrtHardwareDevice *const *hardware,
                           const OrtKeyValuePairs *const *metadata, size_t count, const OrtSessionOptions *options,
                           const OrtLogger *logger, OrtEp **provider);
    void (*ReleaseEp)(OrtEpFactory *self, OrtEp *provider);
    uint32_t (*GetVendorId)(const OrtEpFactory *self);
    const char *(*GetVersion)(const OrtEpFactory *self);
    void *ValidateCompiledModelCompatibilityInfo;
    OrtStatus *(*CreateAllocator)(OrtEpFactory *self, const OrtMemoryInfo *memory, const OrtKeyValuePairs *options,
                                  OrtAllocator **allocator);
    void (*ReleaseAllocator)(OrtEpFactory *self, OrtAllocator *allocator);
    OrtStatus *(*CreateDataTransfer)(OrtEpFactory *self, OrtDataTransferImpl **transfer);
    bool (*IsStreamAware)(const OrtEpFactory *self);
    OrtStatus *(*CreateSyncStreamForDevice)(OrtEpFactory *self, const OrtMemoryDevice *device,
                                            const OrtKeyValuePairs *options, OrtSyncStreamImpl **stream);
    void *GetHardwareDeviceIncompatibilityDetails;
    void *CreateExternalResourceImporterForDevice;
    void *GetNumCustomOpDomains;
    void *GetCustomOpDomains;
};
