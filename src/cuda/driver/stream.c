#include "cuda/driver/stream.h"

static void destroy_native(void *native) {
    (void)driver.cuStreamSynchronize(native);
    (void)driver.cuStreamDestroy(native);
}

static CUstream create_native(Device *device, Arena *arena, unsigned flags) {
    CUstream native = NULL;
    gpu_enter(device);
    const CUresult result = driver.cuStreamCreate(&native, flags);
    gpu_leave(device);
    driver_check(result, "create a stream");
    gpu_defer(device, arena, destroy_native, native);
    return native;
}

static void destroy_event(void *event) { (void)driver.cuEventDestroy(event); }

CUevent stream_create_event(Stream *stream, unsigned flags) {
    CUevent event = NULL;
    gpu_enter(stream->device);
    const CUresult result = driver.cuEventCreate(&event, flags);
    gpu_leave(stream->device);
    driver_check(result, "create an event");
    gpu_defer(stream->device, stream->arena, destroy_event, event);
    return event;
}

Stream *stream_create(Device *device, Arena *arena) {
    gpu_require_real(device);
    Stream *stream = NEW(arena, Stream);
    stream->device = device;
    stream->arena = arena;
    stream->own = stream->native = create_native(device, arena, CU_STREAM_DEFAULT);
    stream->recorder = create_native(device, arena, CU_STREAM_NON_BLOCKING);
    stream->handover = stream_create_event(stream, CU_EVENT_DISABLE_TIMING);
    return stream;
}

bool stream_is_capturing(Stream *stream) { return stream->is_capturing; }

static bool native_is_capturing(CUstream native) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    driver_check(driver.cuStreamIsCapturing(native, &status), "use the given stream");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// Going back to its own stream never fails. An error in recording the event is a fault, which the next call repeats.
void stream_redirect(Stream *stream, bool own, void *native) {
    const bool is_capturing = !own && native_is_capturing(native);
    if (stream->has_work && driver.cuEventRecord(stream->handover, stream->native) == CUDA_SUCCESS)
        stream->is_behind = true;
    stream->native = own ? stream->own : native;
    stream->is_capturing = is_capturing;
    stream->has_work = stream->may_overlap = false;
}

// Captured work does not run now, so it takes no part in the handover.
CUstream stream_for_work(Stream *stream) {
    if (stream->is_capturing)
        return stream->native;
    if (stream->is_behind)
        driver_check(driver.cuStreamWaitEvent(stream->native, stream->handover, 0), "follow the earlier work");
    stream->is_behind = false;
    stream->has_work = true;
    return stream->native;
}

CUstream stream_for_foreign_work(Stream *stream) {
    stream->may_overlap = false;
    stream->n_foreign++;
    return stream_for_work(stream);
}

void launch_issue(const Launch *launch) {
    driver_check(driver.cuLaunchKernelEx(&launch->config, launch->function, launch->parameters, NULL),
                 "launch a kernel");
}

void stream_copy(Stream *stream, void *to, const void *from, size_t size) {
    if (size)
        driver_check(
            driver.cuMemcpyAsync(device_address(to), device_address(from), size, stream_for_foreign_work(stream)),
            "copy memory");
}

void stream_fill(Stream *stream, void *data, uint8_t byte, size_t size) {
    if (size)
        driver_check(driver.cuMemsetD8Async(device_address(data), byte, size, stream_for_foreign_work(stream)),
                     "fill memory");
}

// A fill takes its value along, whereas a copy would read it later.
void stream_set_word(Stream *stream, uint32_t *word, uint32_t value) {
    driver_check(driver.cuMemsetD32Async(device_address(word), value, 1, stream_for_foreign_work(stream)),
                 "set a word");
}

void stream_synchronize(Stream *stream) {
    driver_check(driver.cuStreamSynchronize(stream_for_foreign_work(stream)), "wait for the GPU");
    stream->has_work = false;
}

void stream_wait_for_previous_mark(Stream *stream) {
    CUevent previous = stream->marks[0];
    if (!stream->marks[1])
        stream->marks[1] = stream_create_event(stream, CU_EVENT_DISABLE_TIMING);
    stream->marks[0] = stream->marks[1];
    stream->marks[1] = previous;
    driver_check(driver.cuEventRecord(stream->marks[0], stream_for_foreign_work(stream)), "record an event");
    if (previous)
        driver_check(driver.cuEventSynchronize(previous), "wait for the GPU");
}

static void destroy_graph(void *graph) { (void)driver.cuGraphDestroy(graph); }
static void destroy_executable(void *executable) { (void)driver.cuGraphExecDestroy(executable); }

static CUgraph capture(Stream *stream, Arena *arena, Work work) {
    const Stream before = *stream;
    driver_check(driver.cuStreamBeginCapture(stream->recorder, CU_STREAM_CAPTURE_MODE_RELAXED), "record a graph");
    stream->native = stream->recorder;
    stream->is_capturing = true;
    stream->may_overlap = false;
    kiln_status status;
    CATCH(status, work.enqueue(work.argument, stream));
    stream->native = before.native;
    stream->is_capturing = before.is_capturing;
    stream->may_overlap = false;
    CUgraph graph = NULL;
    const bool ended = driver.cuStreamEndCapture(stream->recorder, &graph) == CUDA_SUCCESS;
    const bool is_whole = ended && !status;
    if (status)
        log_message(stream->device->log, KILN_LOG_VERBOSE, "no graph was recorded: %s", kiln_status_message(status));
    kiln_status_free(status);
    if (ended && graph)
        gpu_defer(stream->device, arena, destroy_graph, graph);
    return is_whole ? graph : NULL;
}

Recorded stream_record(Stream *stream, Arena *arena, Work work) {
    Recorded recorded = {.graph = capture(stream, arena, work)};
    if (!recorded.graph)
        return recorded;
    const CUresult result = driver.cuGraphInstantiateWithFlags(&recorded.executable, recorded.graph, 0);
    if (result != CUDA_SUCCESS) {
        log_message(stream->device->log, KILN_LOG_VERBOSE, "a graph was not instantiated: CUDA error %d", result);
        return (Recorded){0};
    }
    gpu_defer(stream->device, arena, destroy_executable, recorded.executable);
    return recorded;
}

void stream_replay(Stream *stream, Recorded recorded) {
    driver_check(driver.cuGraphLaunch(recorded.executable, stream_for_foreign_work(stream)), "launch a graph");
}

void stream_check_fault(Stream *stream) {
    if (stream->is_capturing)
        return;
    const CUresult result = driver.cuStreamSynchronize(stream->native);
    if (driver_result_is_fault(result))
        driver_check(result, "wait for the GPU");
}
