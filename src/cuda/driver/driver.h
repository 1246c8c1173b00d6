// The CUDA driver: starting it, and turning its results into failures.
#pragma once

#include "cuda/driver/loader.h"
#include "cuda/vendor/cuda_api.h"

typedef struct {
    DRIVER_CALLS(AS_MEMBER)
} Driver;

// Bound once driver_start has returned.
extern Driver driver;

// CUDA numbers its versions as 1000 * major + 10 * minor.
static inline int cuda_major(int version) { return version / 1000; }
static inline int cuda_minor(int version) { return version % 1000 / 10; }

// Returns the number of GPUs, which is at least 1, or fails with KILN_NO_DEVICE and the remedy.
int driver_start(void);
// Whether there is a driver, and it does not say that there is no GPU. It never fails.
bool driver_sees_gpu(void);
// The newest CUDA that the driver supports.
int driver_version(void);
const char *driver_path(void);

// Whether the result leaves the GPU unusable until the process ends.
bool driver_result_is_fault(CUresult result);
// Fails unless `result` is success. `action` completes "could not ...".
void driver_check(CUresult result, const char *action);

static inline CUdeviceptr device_address(const void *data) { return (uintptr_t)data; }
