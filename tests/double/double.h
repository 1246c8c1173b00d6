// What the files of the test double share. It does all work at once, on the calling thread, under one lock.
//
// Settings, read from the environment when it starts:
//   KILN_DOUBLE_SM               the compute capability (90)
//   KILN_DOUBLE_MULTIPROCESSORS  how many (8)
//   KILN_DOUBLE_MEMORY_MIB       the memory of each GPU (4096)
//   KILN_DOUBLE_GPUS             how many there are (1)
//   KILN_DOUBLE_DRIVER           the driver's CUDA version (13000)
//   KILN_DOUBLE_OPTIMISE         the flag that kernels are compiled with (-Og); -O2 pays for large ones
//   KILN_DOUBLE_FAIL             name:result[:skip] does as kiln_double_fail
//   KILN_DOUBLE_ECC_ERRORS       how many uncorrected errors the management library reports (0)
//   KILN_DOUBLE_STUCK_BIT        a bit, by its place in each allocation, that is 1 again after every kernel
#pragma once

#include "base/common.h"
#include "emulator.h"

#pragma GCC visibility push(default)
#include "cuda/vendor/cublaslt_api.h"
#include "cuda/vendor/cuda_api.h"
#include "cuda/vendor/nvml_api.h"
#include "cuda/vendor/nvrtc_api.h"

#define AS_PROTOTYPE(result, name, suffix, parameters) result name##suffix parameters;
DRIVER_CALLS(AS_PROTOTYPE)
NVRTC_CALLS(AS_PROTOTYPE)
NVML_CALLS(AS_PROTOTYPE)
CUBLASLT_CALLS(AS_PROTOTYPE)

// ---- For tests ----

// How often the driver's call with this symbol has been made.
int64_t kiln_double_calls(const char *name);
// How many allocations, modules, streams, events and graphs exist, and contexts are current on this thread.
int64_t kiln_double_resources(void);
// How many bytes have been copied from the host to a device.
int64_t kiln_double_uploaded_bytes(void);
// After `skip` more calls of `name`, the next returns `result`. A device fault is repeated by all calls after it.
void kiln_double_fail(const char *name, int result, int skip);
#pragma GCC visibility pop

// Results that Kiln itself does not tell apart.
enum {
    CUDA_ERROR_INVALID_DEVICE = 101,
    CUDA_ERROR_INVALID_CONTEXT = 201,
    CUDA_ERROR_INVALID_HANDLE = 400,
    CUDA_ERROR_ILLEGAL_STATE = 401,
    CUDA_ERROR_NOT_FOUND = 500,
    CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE = 720,
    CUDA_ERROR_NOT_SUPPORTED = 801,
    CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900,
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901,
    CUDA_ERROR_STREAM_CAPTURE_UNJOINED = 904,
    CUDA_ERROR_STREAM_CAPTURE_ISOLATION = 905,
    CUDA_ERROR_INVALID_CLUSTER_SIZE = 912,
};

enum { PAGE = 4096, POISON = 0xff, MAX_PARAMETER_BYTES = 4096, SM_HOPPER = 90 };

typedef struct {
    int sm, multiprocessors, gpus, driver_version, ecc_errors;
    int shared_per_block, shared_per_multiprocessor;
    int64_t memory_bytes, stuck_bit;
} Settings;

// ---- device.c ----

extern Settings settings;
extern int64_t n_resources;

typedef enum {
    NEEDS_NOTHING,
    NEEDS_CONTEXT, // and no fault
    RELEASES,      // needs a context, and works after a fault
} Needs;

CUresult call_begin(const char *name, Needs needs);
void call_end(const CUresult *refusal);
// Starts each call: takes the lock until it returns, counts it, and returns at once if it is to fail.
#define BEGIN_CALL(needs)                                                                    \
    __attribute__((cleanup(call_end))) const CUresult refusal = call_begin(__func__, needs); \
    if (refusal)                                                                             \
    return refusal

// Prints why a call is refused, and returns `result`.
CUresult refuse(CUresult result, const char *format, ...) PRINTF_LIKE(2, 3);
#define REQUIRE(condition) \
    if (!(condition))      \
    return refuse(CUDA_ERROR_INVALID_VALUE, "%s requires that %s", __func__, #condition)

int current_ordinal(void);
void set_fault(CUresult fault);
bool has_faulted(void);
const char *temporary_folder(void);
// Zeroed; the process ends if there is no memory.
void *allocate_zeroed(size_t size);

// ---- memory.c ----

// `size` usable bytes, a multiple of PAGE, between two guard pages; NULL if there is no room.
char *map_guarded(size_t size);
void unmap_guarded(char *data, size_t size);
// Whether the bytes lie within one allocation. With `or_host`, memory that the driver does not know is fine too.
bool memory_holds(CUdeviceptr address, size_t size, bool or_host);
// Allocations that the host has copied into may hold constants. All others hold the results of kernels.
void memory_note_copy(CUdeviceptr to, CUdeviceptr from, size_t size);
void memory_hide_results(bool hidden);
// Faults if a kernel wrote just past an allocation, where no guard page is, and applies KILN_DOUBLE_STUCK_BIT.
void memory_after_kernel(const char *kernel);

// ---- module.c ----

struct CUfunc_st {
    char *name;
    CUmodule module;
    const EmulatedKernel *kernel;
    int max_dynamic_shared;
    bool allows_large_clusters;
    CUfunction next;
};

typedef struct {
    CUfunction function;
    EmulatedIndex grid, block;
    unsigned shared_bytes, cluster;
    bool cooperative, dependent;
    _Alignas(64) char parameters[2 * MAX_PARAMETER_BYTES];
} KernelLaunch;

CUresult launch_set_parameters(KernelLaunch *launch, const CUDA_KERNEL_NODE_PARAMS *parameters);
void launch_run(const KernelLaunch *launch);

// ---- stream.c ----

CUresult stream_add_kernel(CUstream stream, const KernelLaunch *launch);
// Stands for a library's kernel. The argument is copied.
CUresult stream_add_function(CUstream stream, void (*function)(const void *), const void *argument, size_t size);
// Fails, and spoils the capture, if this thread must not allocate now because of one.
CUresult capture_permits_allocation(void);

// ---- emulator.c ----

typedef struct {
    char *data;
    size_t size;
} StaticShared;

// Runs the whole grid, and returns its fault, if any.
CUresult emulator_run(const KernelLaunch *launch, void *const *parameters, StaticShared static_shared);
