// The GPU as a Device, for the files of the back end's host side. Tactics use launch.h instead.
#pragma once

#include "cuda/driver/driver.h"
#include "cuda/driver/launch.h"

enum { MAX_GPUS = 64 };

typedef struct {
    Device device;
    GpuTarget target;
    int real_sm;                    // zero, unless the GPU poses as an older target
    struct CompileWorkers *workers; // NULL unless builds are running side by side
    // The rest is zero for an absent GPU.
    int ordinal;
    CUdevice handle;
    CUcontext context;
    int driver_version;
    bool has_dependent_launch;
    bool lacks_cublaslt, lacks_cudnn; // and the log has said so
} Gpu;

static inline Gpu *gpu_of(const Device *device) { return (Gpu *)device; }

// ---- context.c ----

// Fails with KILN_NO_DEVICE for an absent GPU.
void gpu_require_real(const Device *device);
// Makes the GPU's context the thread's current one, and puts the earlier one back. They nest, and never fail.
void gpu_enter(Device *device);
void gpu_leave(Device *device);
// Lets this thread allocate and free without spoiling a graph that the process is capturing, until what it returns is
// given to the second call.
CUstreamCaptureMode gpu_relax_capture(void);
void gpu_restore_capture(CUstreamCaptureMode mode);
// Enters until the arena ends, which must be on this thread.
void gpu_enter_for(Device *device, Arena *arena);
// Calls release(resource), with the GPU entered, when the arena ends.
void gpu_defer(Device *device, Arena *arena, void (*release)(void *), void *resource);

// ---- memory.c: the DeviceOps of the same names ----

void *gpu_allocate(Device *device, size_t size);
void gpu_release(Device *device, void *data);
size_t gpu_free_memory(Device *device);
void gpu_check_pointer(Device *device, const void *data, size_t size);
size_t gpu_extent(Device *device, const void *data);
uint32_t *gpu_allocate_flags(Device *device, Arena *arena, int count);
// Zeroed host memory that kernels reach at the same address.
void *gpu_allocate_pinned(Device *device, Arena *arena, size_t size);

// ---- launch.c ----

// As gpu_load, for kernels that belong to no tactic.
GpuModule *gpu_load_module(Device *device, Arena *arena, Bytes image);
// Launches function(parameters...) once all earlier work has ended, and lets nothing start before its own end.
void gpu_launch_alone(Stream *stream, const GpuFunction *function, GpuGrid grid, void **parameters);

// ---- compile.c ----

typedef struct {
    int major, minor;
    const char *path;
} CompilerVersion;

// The NVRTC that gpu_compile uses for this device. Fails as cuda_require_compiler does.
CompilerVersion gpu_compiler_version(Device *device);
