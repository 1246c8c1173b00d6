// What ONNX Runtime loads: the factory, which lists Kiln's devices and makes a provider for each session.
#include "gpu.h"
#include "provider.h"

#include <kiln/gpu.h>

static const char *name(const OrtEpFactory *self) {
    (void)self;
    return PROVIDER_NAME;
}

static const char *vendor(const OrtEpFactory *self) {
    (void)self;
    return "Kiln";
}

static uint32_t vendor_id(const OrtEpFactory *self) {
    (void)self;
    return 0;
}

static const char *version(const OrtEpFactory *self) {
    (void)self;
    return kiln_version();
}

// ---- Devices ----

static OrtEpDevice *offer(OrtEpFactory *factory, const OrtHardwareDevice *hardware, int gpu) {
    const char *device_name = settings_device_name(gpu);
    OrtKeyValuePairs *metadata;
    ort.CreateKeyValuePairs(&metadata);
    ort.AddKeyValuePair(metadata, "device", device_name);
    OrtEpDevice *device;
    OrtStatus *status = ort.CreateEpDevice(factory, hardware, metadata, NULL, &device);
    ort.ReleaseKeyValuePairs(metadata);
    check(status);
    return device;
}

// The host finds GPUs through /sys, which a container may hide, and knows nothing of CUDA_VISIBLE_DEVICES. So these
// are the driver's, each with CUDA's number as its id. They come first, since that is the order of preference.
static void list_devices(OrtEpFactory *factory, const OrtHardwareDevice *const *hardware, size_t n_hardware,
                         OrtEpDevice **devices, size_t room, size_t *count) {
    static OrtHardwareDevice *gpus[MOST_GPUS];
    const int n_gpus = kiln_gpu_count();
    *count = 0;
    for (int gpu = 0; gpu < n_gpus && gpu < MOST_GPUS && *count < room; gpu++) {
        if (!gpus[gpu])
            check(ort.CreateHardwareDevice(OrtHardwareDeviceType_GPU, NVIDIA_VENDOR, (uint32_t)gpu, "NVIDIA", NULL,
                                           &gpus[gpu]));
        OrtEpDevice *device = offer(factory, gpus[gpu], gpu);
        devices[(*count)++] = device;
        check(ort.EpDevice_AddAllocatorInfo(device, gpu_memory_info(gpu)));
    }
    for (size_t i = 0; i < n_hardware && *count < room; i++) {
        if (ort.HardwareDevice_Type(hardware[i]) == OrtHardwareDeviceType_CPU) {
            OrtEpDevice *device = offer(factory, hardware[i], NO_GPU);
            devices[(*count)++] = device;
            return;
        }
    }
}

static OrtStatus *supported_devices(OrtEpFactory *self, const OrtHardwareDevice *const *hardware, size_t n_hardware,
                                    OrtEpDevice **devices, size_t room, size_t *count) {
    RETURN_TO_HOST(list_devices(self, hardware, n_hardware, devices, room, count));
}

// ---- What sessions are made of ----

// Of several devices it takes the first, where the host puts the tensors.
static OrtStatus *create_provider(OrtEpFactory *self, const OrtHardwareDevice *const *hardware,
                                  const OrtKeyValuePairs *const *metadata, size_t count,
                                  const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **provider) {
    (void)self, (void)metadata, (void)count;
    const bool is_gpu = ort.HardwareDevice_Type(*hardware) == OrtHardwareDeviceType_GPU;
    return provider_create(is_gpu ? (int)ort.HardwareDevice_DeviceId(*hardware) : NO_GPU, options, logger, provider);
}

static void release_provider(OrtEpFactory *self, OrtEp *provider) {
    (void)self;
    provider_release(provider);
}

static OrtAllocator *allocator_for(const OrtMemoryInfo *memory) {
    int gpu;
    check(ort.MemoryInfoGetId(memory, &gpu));
    return gpu_allocator_create(gpu);
}

static OrtStatus *create_allocator(OrtEpFactory *self, const OrtMemoryInfo *memory, const OrtKeyValuePairs *options,
                                   OrtAllocator **allocator) {
    (void)self, (void)options;
    RETURN_TO_HOST(*allocator = allocator_for(memory));
}

static void release_allocator(OrtEpFactory *self, OrtAllocator *allocator) {
    (void)self;
    gpu_allocator_release(allocator);
}

static OrtStatus *create_transfer(OrtEpFactory *self, OrtDataTransferImpl **transfer) {
    (void)self;
    *transfer = gpu_transfer();
    return NULL;
}

static bool has_streams(const OrtEpFactory *self) {
    (void)self;
    return true;
}

static OrtStatus *create_stream(OrtEpFactory *self, const OrtMemoryDevice *device, const OrtKeyValuePairs *options,
                                OrtSyncStreamImpl **stream) {
    (void)self, (void)options;
    RETURN_TO_HOST(*stream = gpu_stream_create((int)ort.MemoryDevice_GetDeviceId(device)));
}

// ---- The library's two exports ----

// Like all that it shares with sessions, it is never freed: they use it even after the library has been unregistered.
static OrtEpFactory the_factory = {.ort_version_supported = OLDEST_VERSION,
                                   .GetName = name,
                                   .GetVendor = vendor,
                                   .GetSupportedDevices = supported_devices,
                                   .CreateEp = create_provider,
                                   .ReleaseEp = release_provider,
                                   .GetVendorId = vendor_id,
                                   .GetVersion = version,
                                   .CreateAllocator = create_allocator,
                                   .ReleaseAllocator = release_allocator,
                                   .CreateDataTransfer = create_transfer,
                                   .IsStreamAware = has_streams,
                                   .CreateSyncStreamForDevice = create_stream};

KILN_API OrtStatus *CreateEpFactories(const char *registered_name, const OrtApiBase *base, const OrtLogger *logger,
                                      OrtEpFactory **factories, size_t room, size_t *count) {
    (void)registered_name, (void)logger;
    OrtStatus *status = host_bind(base);
    *count = !status && room;
    if (*count)
        *factories = &the_factory;
    return status;
}

KILN_API OrtStatus *ReleaseEpFactory(OrtEpFactory *factory) {
    (void)factory;
    return NULL;
}
