// The public calls on device memory and streams.
#include "api/api.h"

#include "backend/resources.h"
#include "cuda/cuda.h"
#include "cuda/driver/gpu.h"
#include "runtime/engine.h"

#include <kiln/gpu.h>
#include <stdatomic.h>

// ---- On an engine's device ----

// Until the CATCH ends.
static Device *enter(const kiln_engine *engine) {
    engine_require_runnable(engine);
    device_enter_for(arena_scratch(), engine->device);
    return engine->device;
}

static void *allocate(Device *device, size_t size) {
    void *data = device_try_allocate(device, size);
    if (!data)
        device_fail_memory(device, size, "a buffer", NULL);
    return data;
}

kiln_status kiln_device_allocate(const kiln_engine *engine, size_t size, void **data) {
    REQUIRE_RESULT(data);
    REQUIRE(engine);
    RETURN_CAUGHT(*data = allocate(enter(engine), size));
}

void kiln_device_free(const kiln_engine *engine, void *data) {
    if (engine && data)
        engine->device->ops->release(engine->device, data);
}

static size_t extent(Device *device, const void *data) {
    if (device->is_host)
        return SIZE_MAX;
    device->ops->check_pointer(device, data, 1);
    return device->ops->extent(device, data);
}

kiln_status kiln_device_extent(const kiln_engine *engine, const void *data, size_t *size) {
    REQUIRE(engine);
    REQUIRE(data);
    REQUIRE(size);
    RETURN_CAUGHT(*size = extent(enter(engine), data));
}

static void copy(Device *device, void *to, const void *from, size_t size) {
    Stream *stream = device->ops->stream_create(device, arena_scratch());
    device->ops->copy(stream, to, from, size);
    device->ops->synchronize(stream);
}

kiln_status kiln_device_copy(const kiln_engine *engine, void *to, const void *from, size_t size) {
    REQUIRE(engine);
    if (!size)
        return NULL;
    REQUIRE(to);
    REQUIRE(from);
    RETURN_CAUGHT(copy(enter(engine), to, from, size));
}

// ---- On a GPU, without an engine ----

typedef struct {
    Arena *arena;
    Device *device;
} OpenGpu;

// Each is opened once, and kept until the process ends.
static Device *open_gpu(int ordinal) {
    static _Atomic(OpenGpu *) opened[MAX_GPUS];
    OpenGpu *earlier = ordinal >= 0 && ordinal < MAX_GPUS ? opened[ordinal] : NULL;
    if (earlier)
        return earlier->device;
    Arena *arena = arena_scratch();
    OpenGpu *gpu = NEW(arena, OpenGpu);
    *gpu = (OpenGpu){arena, cuda_open(arena, &(DeviceOptions){.ordinal = ordinal, .threads = 1})};
    if (!atomic_compare_exchange_strong(&opened[ordinal], &earlier, gpu))
        return earlier->device;
    arena_adopt(NULL, arena);
    return gpu->device;
}

// Until the CATCH ends.
static Device *enter_gpu(int ordinal) {
    Device *device = open_gpu(ordinal);
    gpu_enter_for(device, arena_scratch());
    return device;
}

// Returns the status of a call of the driver, which is made with the GPU entered.
#define RETURN_DRIVER_CALL(gpu, call, action) RETURN_CAUGHT((enter_gpu(gpu), driver_check(driver.call, action)))

int kiln_gpu_count(void) {
    volatile int count = 0;
    kiln_status status;
    CATCH(status, count = (int)min_i64(driver_start(), MAX_GPUS));
    kiln_status_free(status);
    return count;
}

kiln_status kiln_gpu_allocate(int gpu, size_t size, void **data) {
    REQUIRE_RESULT(data);
    RETURN_CAUGHT(*data = allocate(enter_gpu(gpu), size));
}

void kiln_gpu_free(int gpu, void *data) {
    kiln_status status = NULL;
    if (data)
        CATCH(status, gpu_release(open_gpu(gpu), data));
    kiln_status_free(status);
}

kiln_status kiln_gpu_copy(int gpu, void *to, const void *from, size_t size, void *stream) {
    if (!size)
        return NULL;
    REQUIRE(to);
    REQUIRE(from);
    RETURN_DRIVER_CALL(gpu, cuMemcpyAsync(device_address(to), device_address(from), size, stream), "copy memory");
}

kiln_status kiln_gpu_stream_create(int gpu, void **stream) {
    REQUIRE_RESULT(stream);
    RETURN_DRIVER_CALL(gpu, cuStreamCreate((CUstream *)stream, CU_STREAM_DEFAULT), "create a stream");
}

// It must not need memory, as enter_gpu does.
static void destroy_stream(Device *device, void *stream) {
    gpu_enter(device);
    (void)driver.cuStreamDestroy(stream);
    gpu_leave(device);
}

void kiln_gpu_stream_destroy(int gpu, void *stream) {
    kiln_status status = NULL;
    if (stream)
        CATCH(status, destroy_stream(open_gpu(gpu), stream));
    kiln_status_free(status);
}

static bool stream_is_capturing(int gpu, void *stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    enter_gpu(gpu);
    driver_check(driver.cuStreamIsCapturing(stream, &status), "use the given stream");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

kiln_status kiln_gpu_stream_is_capturing(int gpu, void *stream, int *is_capturing) {
    REQUIRE(is_capturing);
    RETURN_CAUGHT(*is_capturing = stream_is_capturing(gpu, stream));
}

kiln_status kiln_gpu_event_record(int gpu, void *event, void *stream) {
    REQUIRE(event);
    RETURN_DRIVER_CALL(gpu, cuEventRecord(event, stream), "record an event");
}

kiln_status kiln_gpu_stream_synchronize(int gpu, void *stream) {
    RETURN_DRIVER_CALL(gpu, cuStreamSynchronize(stream), "wait for the GPU");
}

kiln_status kiln_gpu_synchronize(int gpu) { RETURN_DRIVER_CALL(gpu, cuCtxSynchronize(), "wait for the GPU"); }
