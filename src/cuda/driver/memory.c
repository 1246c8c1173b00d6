// Memory on the GPU, and checks of the addresses that users give.
#include "cuda/driver/gpu.h"

void *gpu_allocate(Device *device, size_t size) {
    gpu_require_real(device);
    CUdeviceptr address = 0;
    gpu_enter(device);
    const CUstreamCaptureMode mode = gpu_relax_capture();
    const CUresult result = driver.cuMemAlloc(&address, size ? size : 1);
    gpu_restore_capture(mode);
    gpu_leave(device);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return NULL;
    driver_check(result, "allocate GPU memory");
    return (void *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
}

void gpu_release(Device *device, void *data) {
    if (!data)
        return;
    gpu_enter(device);
    const CUstreamCaptureMode mode = gpu_relax_capture();
    (void)driver.cuMemFree(device_address(data));
    gpu_restore_capture(mode);
    gpu_leave(device);
}

size_t gpu_free_memory(Device *device) {
    gpu_require_real(device);
    size_t available = 0, total = 0;
    gpu_enter(device);
    const CUresult result = driver.cuMemGetInfo(&available, &total);
    gpu_leave(device);
    driver_check(result, "ask for the GPU's free memory");
    return available;
}

typedef struct {
    unsigned memory_type; // 0 if the driver does not know the address
    unsigned is_managed;
    int ordinal;
    CUdeviceptr address_here; // what this GPU calls it; 0 if it cannot reach it
    CUdeviceptr start;
    size_t size;
} Allocation;

static Allocation find_allocation(Device *device, const void *data) {
    Allocation found = {0};
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,      CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,   CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                   CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void *values[] = {&found.memory_type,  &found.is_managed, &found.ordinal,
                      &found.address_here, &found.start,      &found.size};
    gpu_enter(device);
    const CUresult result = driver.cuPointerGetAttributes(COUNT(names), names, values, device_address(data));
    gpu_leave(device);
    driver_check(result, "look up an address");
    return found;
}

static size_t room_after(const Allocation *found, const void *data) {
    return found->size ? found->start + found->size - device_address(data) : SIZE_MAX;
}

size_t gpu_extent(Device *device, const void *data) {
    gpu_require_real(device);
    const Allocation found = find_allocation(device, data);
    return room_after(&found, data);
}

void gpu_check_pointer(Device *device, const void *data, size_t size) {
    gpu_require_real(device);
    if (size == 0)
        return;
    const Allocation found = find_allocation(device, data);
    if (!found.memory_type)
        fail(KILN_INVALID_ARGUMENT,
             "%p is not memory that the GPU can reach: it has been freed, or it is ordinary host memory, which must "
             "be bound as such",
             data);
    if (found.address_here != device_address(data)) {
        if (found.memory_type == CU_MEMORYTYPE_DEVICE && !found.is_managed)
            fail(KILN_INVALID_ARGUMENT, "%p is memory of cuda:%d, which %s cannot reach", data, found.ordinal,
                 device->name);
        fail(KILN_INVALID_ARGUMENT, "%p is host memory that is not mapped at that address for %s", data, device->name);
    }
    const size_t room = room_after(&found, data);
    if (size > room)
        fail(KILN_INVALID_ARGUMENT, "%zu bytes are claimed at %p, but its allocation ends after %zu", size, data, room);
}

static void free_pinned(void *data) { (void)driver.cuMemFreeHost(data); }

void *gpu_allocate_pinned(Device *device, Arena *arena, size_t size) {
    gpu_require_real(device);
    void *data = NULL;
    gpu_enter(device);
    const CUstreamCaptureMode mode = gpu_relax_capture();
    const CUresult result = driver.cuMemHostAlloc(&data, size, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    gpu_restore_capture(mode);
    gpu_leave(device);
    driver_check(result, "allocate pinned host memory");
    gpu_defer(device, arena, free_pinned, data);
    return memset(data, 0, size);
}

uint32_t *gpu_allocate_flags(Device *device, Arena *arena, int count) {
    return gpu_allocate_pinned(device, arena, (size_t)count * sizeof(uint32_t));
}
