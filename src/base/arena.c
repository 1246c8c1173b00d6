#include "base/arena.h"

#include "base/error.h"
#include "base/text.h"

#include <limits.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
#define EVERY_ALLOCATION_APART 1 // so that the sanitizer sees each one's bounds
#elif defined(__has_feature)
#define EVERY_ALLOCATION_APART __has_feature(address_sanitizer)
#else
#define EVERY_ALLOCATION_APART 0
#endif

enum {
    HEAP_ALIGNMENT = 64,
    ARENA_ALIGNMENT = 16,
    FIRST_BLOCK = 4 << 10,
    LARGEST_BLOCK = 256 << 10,
    HUGE_PAGE = 2 << 20,
};

typedef struct ArenaBlock {
    _Alignas(HEAP_ALIGNMENT) struct ArenaBlock *older;
} ArenaBlock;

// A child arena is one of its parent's cleanups, so that children and cleanups end in one order.
typedef struct Cleanup {
    struct Cleanup *older, *newer;
    void (*run)(void *);
    void *resource;
} Cleanup;

struct Arena {
    ArenaBlock *blocks;
    char *next;
    size_t room, block_size;
    Cleanup *cleanups;
    Arena *parent;
    Cleanup in_parent;
};

static atomic_int_least64_t allocations_until_failure = -1;

static atomic_int_least64_t live_blocks;

int64_t heap_live_blocks(void) { return live_blocks; }

int64_t heap_fail_after(int64_t count) { return atomic_exchange(&allocations_until_failure, count); }

void *heap_alloc(size_t size) {
    if (atomic_load_explicit(&allocations_until_failure, memory_order_relaxed) >= 0 &&
        atomic_fetch_sub(&allocations_until_failure, 1) == 0)
        return NULL;
    // Large tensors take far fewer page faults and TLB misses in huge pages.
    bool huge = size >= 2 * (size_t)HUGE_PAGE;
    void *data = NULL;
    if (size > PTRDIFF_MAX / 2 || posix_memalign(&data, huge ? HUGE_PAGE : HEAP_ALIGNMENT, size ? size : 1))
        return NULL;
    if (huge)
        madvise(data, size / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    atomic_fetch_add_explicit(&live_blocks, 1, memory_order_relaxed);
    return data;
}

void heap_free(void *data) {
    if (data)
        atomic_fetch_sub_explicit(&live_blocks, 1, memory_order_relaxed);
    free(data);
}

static _Noreturn void out_of_memory(size_t size) {
    long long free_bytes = (long long)sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
    fail(KILN_OUT_OF_MEMORY, "out of host memory: %zu bytes needed, %lld free", size, free_bytes);
}

static void link_cleanup(Arena *arena, Cleanup *cleanup) {
    cleanup->older = arena->cleanups;
    cleanup->newer = NULL;
    if (arena->cleanups)
        arena->cleanups->newer = cleanup;
    arena->cleanups = cleanup;
}

static void unlink_cleanup(Arena *arena, const Cleanup *cleanup) {
    if (cleanup->older)
        cleanup->older->newer = cleanup->newer;
    if (cleanup->newer)
        cleanup->newer->older = cleanup->older;
    else
        arena->cleanups = cleanup->older;
}

static void destroy_child(void *child) {
    ((Arena *)child)->parent = NULL;
    arena_destroy(child);
}

void arena_adopt(Arena *parent, Arena *child) {
    if (child->parent)
        unlink_cleanup(child->parent, &child->in_parent);
    child->parent = parent;
    if (parent)
        link_cleanup(parent, &child->in_parent);
}

Arena *arena_create(Arena *parent) {
    Arena *arena = heap_alloc(sizeof *arena);
    if (!arena)
        out_of_memory(sizeof *arena);
    *arena = (Arena){.block_size = FIRST_BLOCK, .in_parent = {.run = destroy_child, .resource = arena}};
    arena_adopt(parent, arena);
    return arena;
}

Arena *arena_of_catch(void) {
    Trap *trap = trap_current();
    if (!trap->scratch)
        trap->scratch = arena_create(NULL);
    return trap->scratch;
}

Arena *arena_scratch(void) { return arena_create(arena_of_catch()); }

void arena_destroy(Arena *arena) {
    if (!arena)
        return;
    arena_adopt(NULL, arena);
    while (arena->cleanups) {
        Cleanup *cleanup = arena->cleanups;
        unlink_cleanup(arena, cleanup);
        cleanup->run(cleanup->resource);
    }
    while (arena->blocks) {
        ArenaBlock *block = arena->blocks;
        arena->blocks = block->older;
        heap_free(block);
    }
    heap_free(arena);
}

static char *add_block(Arena *arena, size_t size) {
    ArenaBlock *block = size <= PTRDIFF_MAX ? heap_alloc(sizeof *block + size) : NULL;
    if (!block)
        return NULL;
    block->older = arena->blocks;
    arena->blocks = block;
    return (char *)(block + 1);
}

static void *take(Arena *arena, size_t size, size_t alignment) {
    if (EVERY_ALLOCATION_APART || size > arena->block_size / 4)
        return add_block(arena, size);
    size_t padding = -(uintptr_t)arena->next % alignment;
    if (!arena->next || padding + size > arena->room) {
        char *fresh = add_block(arena, arena->block_size);
        if (!fresh)
            return NULL;
        arena->next = fresh;
        arena->room = arena->block_size;
        arena->block_size = (size_t)min_i64(2 * (int64_t)arena->block_size, LARGEST_BLOCK);
        padding = 0;
    }
    char *data = arena->next + padding;
    arena->next = data + size;
    arena->room -= padding + size;
    return data;
}

static void *take_or_fail(Arena *arena, size_t size, size_t alignment) {
    void *data = take(arena, size, alignment);
    if (!data)
        out_of_memory(size);
    return data;
}

void *arena_try_alloc(Arena *arena, size_t size) {
    void *data = take(arena, size, ARENA_ALIGNMENT);
    return data ? memset(data, 0, size) : NULL;
}

void *arena_alloc(Arena *arena, size_t count, size_t size) {
    size_t total;
    if (__builtin_mul_overflow(count, size, &total))
        out_of_memory(SIZE_MAX);
    // A type's alignment divides its size, so this also serves types that need more than the usual.
    return memset(take_or_fail(arena, total, size % HEAP_ALIGNMENT ? ARENA_ALIGNMENT : HEAP_ALIGNMENT), 0, total);
}

void *arena_alloc_raw(Arena *arena, size_t size) { return take_or_fail(arena, size, HEAP_ALIGNMENT); }

static void unmap(void *bytes) { munmap((void *)((Bytes *)bytes)->data, ((Bytes *)bytes)->size); }

void *arena_alloc_passing(Arena *arena, size_t size) {
    if (EVERY_ALLOCATION_APART || size < LARGEST_BLOCK)
        return arena_alloc_raw(arena, size);
    Bytes *mapping = NEW(arena, Bytes);
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        out_of_memory(size);
    madvise(data, size, MADV_HUGEPAGE);
    *mapping = (Bytes){data, size};
    arena_defer(arena, unmap, mapping);
    return data;
}

void *arena_copy(Arena *arena, const void *data, size_t size) {
    void *copy = take_or_fail(arena, size, ARENA_ALIGNMENT);
    return size ? memcpy(copy, data, size) : copy;
}

char *arena_format(Arena *arena, const char *format, ...) {
    Text text = text_create(arena);
    va_list arguments;
    va_start(arguments, format);
    text_vformat(&text, format, arguments);
    va_end(arguments);
    return text.data;
}

void arena_defer(Arena *arena, void (*cleanup)(void *), void *resource) {
    Cleanup *entry = arena_try_alloc(arena, sizeof *entry);
    if (!entry) {
        cleanup(resource);
        out_of_memory(sizeof *entry);
    }
    *entry = (Cleanup){.run = cleanup, .resource = resource};
    link_cleanup(arena, entry);
}

void *arena_grow(Arena *arena, void *items, int count, int *capacity, size_t size) {
    if (count < *capacity)
        return items;
    if (count > INT_MAX / 2)
        out_of_memory(SIZE_MAX);
    int larger = count < 2 ? 4 : 2 * count;
    void *moved = arena_alloc(arena, (size_t)larger, size);
    if (count)
        memcpy(moved, items, (size_t)count * size);
    *capacity = larger;
    return moved;
}
