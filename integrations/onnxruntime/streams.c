// The host's streams on a GPU, and its copies to and from one.
#include "gpu.h"
#include "graph.h"

#include <kiln/gpu.h>
#include <stdatomic.h>
#include <stdlib.h>

// ---- Runs that nobody waits for ----

static struct { atomic_uint_fast64_t queued, finished; } runs[MOST_GPUS];

void gpu_note_queued_run(int gpu) { runs[gpu].queued++; }

kiln_status gpu_finish_queued_runs(int gpu) {
    const uint_fast64_t queued = runs[gpu].queued;
    if (runs[gpu].finished == queued)
        return NULL;
    kiln_status status = kiln_gpu_synchronize(gpu);
    runs[gpu].finished = queued;
    return status;
}

// ---- Copies ----

static bool is_gpu(const OrtMemoryDevice *device) {
    return ort.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
           ort.MemoryDevice_GetVendorId(device) == NVIDIA_VENDOR && ort.MemoryDevice_GetDeviceId(device) < MOST_GPUS;
}

static bool is_reachable(const OrtMemoryDevice *device) {
    return is_gpu(device) || ort.MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU;
}

static bool can_copy(const OrtDataTransferImpl *self, const OrtMemoryDevice *from, const OrtMemoryDevice *to) {
    (void)self;
    return is_reachable(from) && is_reachable(to) && (is_gpu(from) || is_gpu(to));
}

static void copy(const OrtValue *from, OrtValue *to, OrtSyncStream *stream) {
    const OrtMemoryDevice *device = ort.Value_GetMemoryDevice(from);
    const int gpu = (int)ort.MemoryDevice_GetDeviceId(is_gpu(device) ? device : ort.Value_GetMemoryDevice(to));
    const kiln_tensor source = tensor_read(from), target = tensor_read(to);
    if (source.size != target.size)
        fail(KILN_INVALID_ARGUMENT, "%zu bytes cannot be copied into a tensor of %zu", source.size, target.size);
    void *native = stream ? ort.SyncStream_GetHandle(stream) : NULL;
    if (!stream)
        require_success(gpu_finish_queued_runs(gpu));
    require_success(kiln_gpu_copy(gpu, (void *)target.data, source.data, source.size, native));
    require_success(kiln_gpu_stream_synchronize(gpu, native));
}

static OrtStatus *copy_tensors(OrtDataTransferImpl *self, const OrtValue **from, OrtValue **to, OrtSyncStream **streams,
                               size_t count) {
    (void)self;
    RETURN_TO_HOST(for (size_t i = 0; i < count; i++) copy(from[i], to[i], streams ? streams[i] : NULL));
}

static void keep_transfer(OrtDataTransferImpl *self) { (void)self; }

OrtDataTransferImpl *gpu_transfer(void) {
    static OrtDataTransferImpl transfer = {.ort_version_supported = OLDEST_VERSION,
                                           .Release = keep_transfer,
                                           .CanCopy = can_copy,
                                           .CopyTensors = copy_tensors};
    return &transfer;
}

// ---- Streams ----

typedef struct {
    OrtSyncStreamImpl calls;
    int gpu;
    void *native;
    bool is_borrowed;
} Stream;

// Only a run that nobody waits for leaves work behind, so a notification needs no event.
typedef struct {
    OrtSyncNotificationImpl calls;
    int gpu;
} Notification;

static void release_notification(OrtSyncNotificationImpl *self) { free(self); }

static OrtStatus *activate(OrtSyncNotificationImpl *self) {
    (void)self;
    return NULL;
}

static OrtStatus *wait_on_host(OrtSyncNotificationImpl *self) {
    return host_status(gpu_finish_queued_runs(((Notification *)self)->gpu));
}

static OrtStatus *wait_on_device(OrtSyncNotificationImpl *self, OrtSyncStream *consumer) {
    (void)consumer;
    return wait_on_host(self);
}

static OrtSyncNotificationImpl *new_notification(int gpu) {
    Notification *notification = ALLOCATE(Notification, 1);
    *notification = (Notification){{.ort_version_supported = OLDEST_VERSION,
                                    .Release = release_notification,
                                    .Activate = activate,
                                    .WaitOnDevice = wait_on_device,
                                    .WaitOnHost = wait_on_host},
                                   gpu};
    return &notification->calls;
}

static OrtStatus *create_notification(OrtSyncStreamImpl *self, OrtSyncNotificationImpl **notification) {
    RETURN_TO_HOST(*notification = new_notification(((Stream *)self)->gpu));
}

static void release_stream(OrtSyncStreamImpl *self) {
    Stream *stream = (Stream *)self;
    if (!stream->is_borrowed)
        kiln_gpu_stream_destroy(stream->gpu, stream->native);
    free(stream);
}

static void *native_stream(OrtSyncStreamImpl *self) { return ((Stream *)self)->native; }

static OrtStatus *flush(OrtSyncStreamImpl *self) {
    const Stream *stream = (Stream *)self;
    return host_status(kiln_gpu_stream_synchronize(stream->gpu, stream->native));
}

static OrtStatus *end_run(OrtSyncStreamImpl *self) {
    (void)self;
    return NULL;
}

OrtSyncStreamImpl *gpu_stream_borrow(int gpu, void *native) {
    Stream *stream = ALLOCATE(Stream, 1);
    *stream = (Stream){{.ort_version_supported = OLDEST_VERSION,
                        .Release = release_stream,
                        .GetHandle = native_stream,
                        .CreateNotification = create_notification,
                        .Flush = flush,
                        .OnSessionRunEnd = end_run},
                       gpu,
                       native,
                       .is_borrowed = true};
    return &stream->calls;
}

OrtSyncStreamImpl *gpu_stream_create(int gpu) {
    Stream *stream = (Stream *)gpu_stream_borrow(gpu, NULL);
    stream->is_borrowed = false;
    kiln_status status = kiln_gpu_stream_create(gpu, &stream->native);
    if (!status)
        return &stream->calls;
    free(stream);
    require_success(status);
    return NULL;
}
