// cuDNN's graph API: describing operations, choosing an engine for them, and running its plan.
#pragma once

#include "cuda/library/library_tactic.h"
#include "cuda/vendor/cudnn_api.h"

typedef cudnnBackendDescriptor_t Descriptor;

enum { MAX_CUDNN_RANK = 5, MAX_CUDNN_OPERATIONS = 16, MAX_CUDNN_TENSORS = 6 };

// Its descriptors last as long as the arena. Once cuDNN refuses something, building goes on but does nothing.
typedef struct {
    Device *device;
    Arena *arena;
    Descriptor operations[MAX_CUDNN_OPERATIONS];
    int n_operations, n_intermediates;
    cudnnStatus_t refusal;
} CudnnGraph;

typedef struct {
    int rank;
    int64_t sizes[MAX_CUDNN_RANK], strides[MAX_CUDNN_RANK];
} CudnnShape;

// A descriptor is created, given its attributes and finalised, and only then used.
Descriptor cudnn_create(CudnnGraph *graph, cudnnBackendDescriptorType_t type);
void cudnn_set(CudnnGraph *graph, Descriptor descriptor, cudnnBackendAttributeName_t name,
               cudnnBackendAttributeType_t type, int64_t count, const void *values);
// Sets an attribute that is another descriptor.
void cudnn_link(CudnnGraph *graph, Descriptor descriptor, cudnnBackendAttributeName_t name, Descriptor value);
// Sets an attribute that is a type to float32.
void cudnn_compute_in_float(CudnnGraph *graph, Descriptor descriptor, cudnnBackendAttributeName_t name);
Descriptor cudnn_finalize(CudnnGraph *graph, Descriptor descriptor);
// Finalises it too.
void cudnn_add_operation(CudnnGraph *graph, Descriptor operation);

bool cudnn_takes(DType dtype);
// A tensor in memory. `slot` is the place of its address in cudnn_run's list.
Descriptor cudnn_tensor(CudnnGraph *graph, int slot, DType dtype, int alignment, const CudnnShape *shape);
// A float32 that is passed by its address on the host.
Descriptor cudnn_scalar(CudnnGraph *graph, int slot, int rank);
// A tensor between two operations, which is never stored.
Descriptor cudnn_intermediate(CudnnGraph *graph, DType dtype, const CudnnShape *shape);
// Adds result = mode(x, other), and returns `result`. `other` is NULL for unary modes.
Descriptor cudnn_pointwise(CudnnGraph *graph, cudnnPointwiseMode_t mode, Descriptor x, Descriptor other,
                           Descriptor result);

typedef struct {
    int choice;
    int64_t workspace_limit;
    bool allows_tensor_cores; // which round float32 to TF32
    bool allows_compiling;    // about a second for each engine
} EngineWishes;

// The plan of the wished choice among the acceptable engines. It is empty if there are none, and fails if too few.
VendorPlan cudnn_plan(CudnnGraph *graph, EngineWishes wishes);

typedef struct {
    Loaded loaded;
    Descriptor plan;
} CudnnKernel;

CudnnKernel cudnn_load(Kernel *kernel, Bytes built);
// Queues the plan and what follows it. `addresses` is by slot, with NULL for the slots that the graph left out.
void cudnn_run(const Kernel *kernel, const CudnnKernel *loaded, const KernelArgs *call,
               void *const addresses[MAX_CUDNN_TENSORS]);
