// Making a GPU's context the current one, for calls to the driver and for cleanups.
#include "cuda/driver/gpu.h"

void gpu_require_real(const Device *device) {
    if (device->is_absent)
        fail(KILN_NO_DEVICE, "this was built ahead for %s, and cannot run here", device->description);
}

void gpu_enter(Device *device) {
    if (!device->is_absent)
        (void)driver.cuCtxPushCurrent(gpu_of(device)->context);
}

void gpu_leave(Device *device) {
    CUcontext popped;
    if (!device->is_absent)
        (void)driver.cuCtxPopCurrent(&popped);
}

CUstreamCaptureMode gpu_relax_capture(void) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    (void)driver.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

void gpu_restore_capture(CUstreamCaptureMode mode) { (void)driver.cuThreadExchangeStreamCaptureMode(&mode); }

static void leave_device(void *device) { gpu_leave(device); }

void gpu_enter_for(Device *device, Arena *arena) {
    gpu_enter(device);
    arena_defer(arena, leave_device, device);
}

// It holds the context and not the device, which may be gone by then.
typedef struct {
    CUcontext context;
    void (*release)(void *);
    void *resource;
} Deferred;

static void run_deferred(void *argument) {
    const Deferred *deferred = argument;
    const bool entered = driver.cuCtxPushCurrent(deferred->context) == CUDA_SUCCESS;
    const CUstreamCaptureMode mode = gpu_relax_capture();
    deferred->release(deferred->resource);
    gpu_restore_capture(mode);
    CUcontext popped;
    if (entered)
        (void)driver.cuCtxPopCurrent(&popped);
}

void gpu_defer(Device *device, Arena *arena, void (*release)(void *), void *resource) {
    Deferred deferred = {gpu_of(device)->context, release, resource};
    Deferred *kept = arena_try_alloc(arena, sizeof deferred);
    if (!kept) {
        run_deferred(&deferred);
        fail(KILN_OUT_OF_MEMORY, "out of host memory");
    }
    *kept = deferred;
    arena_defer(arena, run_deferred, kept);
}
