// GPU memory for the host's tensors. Each run allocates its inputs and outputs afresh, and the driver takes longer
// over that than a small model runs, so freed blocks are kept for reuse.
#include "gpu.h"

#include <kiln/gpu.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

enum { ALIGNMENT = 256, SIZES_PER_DOUBLING = 8 };

typedef struct Block {
    void *data;
    size_t size;
    struct Block *next_idle;
} Block;

// What a GPU's allocators share.
typedef struct {
    OrtMemoryInfo *info;
    void *used; // a tree of blocks, by address
    Block *idle;
    size_t used_bytes, idle_bytes, most_used_bytes;
} Pool;

typedef struct {
    OrtAllocator calls;
    int gpu;
} Allocator;

static Pool pools[MOST_GPUS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int compare_addresses(const void *left, const void *right) {
    const uintptr_t a = (uintptr_t)((const Block *)left)->data, b = (uintptr_t)((const Block *)right)->data;
    return (a > b) - (a < b);
}

// A tensor that grows from run to run, as a decoder's cache does, mostly gets the block that it had before.
static size_t block_size(size_t size) {
    size_t step = ALIGNMENT;
    while (step <= size / SIZES_PER_DOUBLING / 2)
        step *= 2;
    return size > SIZE_MAX - step ? size : (size + step - 1) / step * step;
}

static void destroy_block(int gpu, Block *block) {
    kiln_gpu_free(gpu, block->data);
    free(block);
}

static void trim(int gpu) {
    Pool *pool = &pools[gpu];
    while (pool->idle) {
        Block *block = pool->idle;
        pool->idle = block->next_idle;
        destroy_block(gpu, block);
    }
    pool->idle_bytes = 0;
}

static Block *take_idle(Pool *pool, size_t size) {
    for (Block **link = &pool->idle; *link; link = &(*link)->next_idle) {
        Block *block = *link;
        if (block->size == size) {
            *link = block->next_idle;
            pool->idle_bytes -= size;
            return block;
        }
    }
    return NULL;
}

static Block *create_block(int gpu, size_t size) {
    Block *block = calloc(1, sizeof *block);
    if (!block)
        return NULL;
    block->size = size;
    if (pools[gpu].idle_bytes > 2 * pools[gpu].most_used_bytes)
        trim(gpu);
    kiln_status_free(kiln_gpu_allocate(gpu, size, &block->data));
    if (!block->data) {
        trim(gpu);
        kiln_status_free(kiln_gpu_allocate(gpu, size, &block->data));
    }
    if (block->data)
        return block;
    free(block);
    return NULL;
}

static void *acquire(int gpu, size_t size) {
    Pool *pool = &pools[gpu];
    Block *block = take_idle(pool, size);
    if (!block)
        block = create_block(gpu, size);
    if (!block)
        return NULL;
    if (!tsearch(block, &pool->used, compare_addresses)) {
        destroy_block(gpu, block);
        return NULL;
    }
    pool->used_bytes += size;
    if (pool->used_bytes > pool->most_used_bytes)
        pool->most_used_bytes = pool->used_bytes;
    return block->data;
}

static void *allocate_tensor(OrtAllocator *self, size_t size) {
    pthread_mutex_lock(&lock);
    void *data = size ? acquire(((Allocator *)self)->gpu, block_size(size)) : NULL;
    pthread_mutex_unlock(&lock);
    return data;
}

static void free_tensor(OrtAllocator *self, void *data) {
    const int gpu = ((Allocator *)self)->gpu;
    Pool *pool = &pools[gpu];
    // A queued run may still use it. A fault is reported again by the next call.
    kiln_status_free(gpu_finish_queued_runs(gpu));
    pthread_mutex_lock(&lock);
    Block **found = tfind(&(Block){data}, &pool->used, compare_addresses);
    if (found) {
        Block *block = *found;
        tdelete(block, &pool->used, compare_addresses);
        block->next_idle = pool->idle;
        pool->idle = block;
        pool->used_bytes -= block->size;
        pool->idle_bytes += block->size;
    }
    pthread_mutex_unlock(&lock);
}

static const OrtMemoryInfo *describe(const OrtAllocator *self) { return pools[((const Allocator *)self)->gpu].info; }

// It has the name that the host gives CUDA's memory, so a tensor on the device "cuda" is one of these.
const OrtMemoryInfo *gpu_memory_info(int gpu) {
    Pool *pool = &pools[gpu];
    if (!pool->info)
        check(ort.CreateMemoryInfo_V2("Cuda", OrtMemoryInfoDeviceType_GPU, NVIDIA_VENDOR, gpu,
                                      OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator, &pool->info));
    return pool->info;
}

OrtAllocator *gpu_allocator_create(int gpu) {
    Allocator *allocator = ALLOCATE(Allocator, 1);
    *allocator = (Allocator){{.version = OLDEST_VERSION,
                              .Alloc = allocate_tensor,
                              .Free = free_tensor,
                              .Info = describe,
                              .Reserve = allocate_tensor},
                             gpu};
    return &allocator->calls;
}

void gpu_allocator_release(OrtAllocator *allocator) {
    pthread_mutex_lock(&lock);
    trim(((Allocator *)allocator)->gpu);
    pthread_mutex_unlock(&lock);
    free(allocator);
}
