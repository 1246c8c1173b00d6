// Allocations start poisoned, and end as near to a guard page as their alignment allows.
#include "double.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { ALIGNMENT = 256 };

typedef struct Allocation {
    char *pages, *data;
    size_t size;
    unsigned memory_type;
    int ordinal;
    bool is_filled_by_host;
    struct Allocation *next;
} Allocation;

static Allocation *allocations;

char *map_guarded(size_t size) {
    char *start = mmap(NULL, size + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start != MAP_FAILED && mprotect(start + PAGE, size, PROT_READ | PROT_WRITE) == 0 ? start + PAGE : NULL;
}

void unmap_guarded(char *data, size_t size) { munmap(data - PAGE, size + 2 * PAGE); }

static size_t mapped_size(size_t size) { return (size_t)round_up((int64_t)size, PAGE); }
static size_t aligned_size(size_t size) { return (size_t)round_up((int64_t)size, ALIGNMENT); }

static Allocation *find(CUdeviceptr address) {
    Allocation *allocation = allocations;
    while (allocation && address - (uintptr_t)allocation->data >= allocation->size)
        allocation = allocation->next;
    return allocation;
}

static size_t free_bytes(void) {
    size_t used = 0;
    for (const Allocation *allocation = allocations; allocation; allocation = allocation->next)
        if (allocation->memory_type == CU_MEMORYTYPE_DEVICE && allocation->ordinal == current_ordinal())
            used += allocation->size;
    return (size_t)settings.memory_bytes - used;
}

static CUresult allocate(void **data, size_t size, unsigned memory_type) {
    REQUIRE(size > 0);
    const CUresult permission = capture_permits_allocation();
    if (permission)
        return permission;
    char *pages = memory_type == CU_MEMORYTYPE_HOST || size <= free_bytes() ? map_guarded(mapped_size(size)) : NULL;
    if (!pages)
        return CUDA_ERROR_OUT_OF_MEMORY;
    memset(pages, POISON, mapped_size(size));
    *data = pages + mapped_size(size) - aligned_size(size);
    Allocation *allocation = allocate_zeroed(sizeof *allocation);
    *allocation = (Allocation){pages, *data, size, memory_type, current_ordinal(), .next = allocations};
    allocations = allocation;
    n_resources++;
    return CUDA_SUCCESS;
}

static CUresult release(CUdeviceptr address, unsigned memory_type) {
    Allocation **link = &allocations;
    while (*link && (uintptr_t)(*link)->data != address)
        link = &(*link)->next;
    Allocation *allocation = *link;
    REQUIRE(allocation && allocation->memory_type == memory_type);
    *link = allocation->next;
    unmap_guarded(allocation->pages, mapped_size(allocation->size));
    free(allocation);
    n_resources--;
    return CUDA_SUCCESS;
}

bool memory_holds(CUdeviceptr address, size_t size, bool or_host) {
    const Allocation *allocation = find(address);
    return allocation ? address + size <= (uintptr_t)allocation->data + allocation->size : or_host && address;
}

static _Atomic int64_t uploaded_bytes;

int64_t kiln_double_uploaded_bytes(void) { return uploaded_bytes; }

void memory_note_copy(CUdeviceptr to, CUdeviceptr from, size_t size) {
    Allocation *allocation = find(to);
    const Allocation *source = find(from);
    if (allocation && allocation->memory_type == CU_MEMORYTYPE_DEVICE &&
        (!source || source->memory_type == CU_MEMORYTYPE_HOST))
        uploaded_bytes += (int64_t)size;
    if (allocation && (!source || source->memory_type == CU_MEMORYTYPE_HOST || source->is_filled_by_host))
        allocation->is_filled_by_host = true;
}

void memory_hide_results(bool hidden) {
    for (const Allocation *allocation = allocations; allocation; allocation = allocation->next)
        if (allocation->memory_type == CU_MEMORYTYPE_DEVICE && !allocation->is_filled_by_host)
            mprotect(allocation->pages, mapped_size(allocation->size), hidden ? PROT_NONE : PROT_READ | PROT_WRITE);
}

void memory_after_kernel(const char *kernel) {
    for (const Allocation *allocation = allocations; allocation; allocation = allocation->next) {
        uint8_t *bytes = (uint8_t *)allocation->data;
        for (size_t i = allocation->size; i < aligned_size(allocation->size); i++)
            if (bytes[i] != POISON) {
                set_fault(refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "kernel %s wrote byte %zu of an allocation of %zu", kernel,
                                 i, allocation->size));
                return;
            }
        const int64_t bit = settings.stuck_bit;
        if (bit >= 0 && (size_t)bit / 8 < allocation->size && allocation->memory_type == CU_MEMORYTYPE_DEVICE)
            bytes[bit / 8] |= 1U << bit % 8;
    }
}

CUresult cuMemGetInfo_v2(size_t *available, size_t *total) {
    BEGIN_CALL(NEEDS_CONTEXT);
    *available = free_bytes();
    *total = (size_t)settings.memory_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size) {
    BEGIN_CALL(NEEDS_CONTEXT);
    return allocate((void **)address, size, CU_MEMORYTYPE_DEVICE);
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    BEGIN_CALL(RELEASES);
    return release(address, CU_MEMORYTYPE_DEVICE);
}

CUresult cuMemHostAlloc(void **data, size_t size, unsigned flags) {
    BEGIN_CALL(NEEDS_CONTEXT);
    (void)flags;
    return allocate(data, size, CU_MEMORYTYPE_HOST);
}

CUresult cuMemFreeHost(void *data) {
    BEGIN_CALL(RELEASES);
    return release((uintptr_t)data, CU_MEMORYTYPE_HOST);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr address) {
    BEGIN_CALL(NEEDS_CONTEXT);
    const Allocation unknown = {.ordinal = -2}, *found = find(address);
    found = found ? found : &unknown;
    const bool reachable = found->memory_type == CU_MEMORYTYPE_HOST || found->ordinal == current_ordinal();
    for (unsigned i = 0; i < count; i++)
        switch (attributes[i]) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)values[i] = found->memory_type; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: *(CUdeviceptr *)values[i] = reachable ? address : 0; break;
        case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned *)values[i] = 0; break;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)values[i] = found->ordinal; break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)values[i] = (uintptr_t)found->data; break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)values[i] = found->size; break;
        }
    return CUDA_SUCCESS;
}
