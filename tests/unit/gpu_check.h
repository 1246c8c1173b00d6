// For unit tests of the GPU back end.
#pragma once

#include "check.h"
#include "cuda/cuda.h"
#include "cuda/driver/gpu.h"

#include <dlfcn.h>
#include <limits.h>
#include <unistd.h>

static void *double_library;

// Has Kiln use the test double of the driver, and says whether it was built.
static inline bool use_double(void) {
    char folder[PATH_MAX] = "", path[2 * PATH_MAX];
    CHECK(readlink("/proc/self/exe", folder, sizeof folder - 1) > 0);
    *strrchr(folder, '/') = '\0';
    (void)snprintf(path, sizeof path, "%s/../double/libcuda.so.1", folder);
    double_library = dlopen(path, RTLD_NOW);
    if (!double_library)
        (void)fprintf(stderr, "skipped: %s\n", dlerror());
    *strrchr(path, '/') = '\0';
    setenv("KILN_CUDA_LIBRARIES", path, 1);
    return double_library;
}

static inline void *double_symbol(const char *name) {
    void *symbol = dlsym(double_library, name);
    CHECK(symbol);
    return symbol;
}

// Entered until the arena ends.
static inline Device *open_gpu(Arena *arena) {
    Device *device = cuda_open(arena, &(DeviceOptions){.threads = 1});
    gpu_enter_for(device, arena);
    return device;
}

static inline void free_on_gpu(void *data) { CHECK(driver.cuMemFree(device_address(data)) == CUDA_SUCCESS); }

static inline void *allocate_on_gpu(Device *device, Arena *arena, size_t size) {
    void *data = device->ops->allocate(device, size);
    CHECK(data);
    gpu_defer(device, arena, free_on_gpu, data);
    return data;
}
