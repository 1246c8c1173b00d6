// Arenas own memory and other resources, and release them all at once. An arena serves one thread at a time.
#pragma once

#include "base/common.h"

typedef struct Arena Arena;

// A child is destroyed with its parent, or earlier by hand. `parent` may be NULL.
Arena *arena_create(Arena *parent);
// The one arena that all of this thread's innermost CATCH shares, and that ends with it.
Arena *arena_of_catch(void);
// A new child of that, which may be destroyed or adopted earlier.
Arena *arena_scratch(void);
// Runs the cleanups and destroys the children, newest first. Accepts NULL.
void arena_destroy(Arena *arena);
// Moves `child` under another parent, or under none: how a finished object outlives the CATCH that made it.
void arena_adopt(Arena *parent, Arena *child);

// Zeroed and aligned to 16 bytes. Like the calls below, it fails instead of returning NULL.
void *arena_alloc(Arena *arena, size_t count, size_t size);
// Not zeroed, and aligned to 64 bytes: for tensor data.
void *arena_alloc_raw(Arena *arena, size_t size);
// The same, but a large one goes back to the system when the arena ends, whereas the heap might keep it.
void *arena_alloc_passing(Arena *arena, size_t size);
void *arena_copy(Arena *arena, const void *data, size_t size);
char *arena_format(Arena *arena, const char *format, ...) PRINTF_LIKE(2, 3);
// Calls cleanup(resource) when the arena is destroyed, or at once if this call fails. Cleanups must not fail.
void arena_defer(Arena *arena, void (*cleanup)(void *), void *resource);
// As arena_alloc, but returns NULL: for use under a lock.
void *arena_try_alloc(Arena *arena, size_t size);

#define NEW(arena, Type) ((Type *)arena_alloc(arena, 1, sizeof(Type)))
#define NEW_ARRAY(arena, Type, count) ((Type *)arena_alloc(arena, (size_t)(count), sizeof(Type)))

// A growing array in an arena. Zero-initialise it. `item` must not itself push to the same array.
#define VEC(Type)            \
    struct {                 \
        Type *items;         \
        int count, capacity; \
    }
#define VEC_PUSH(arena, vec, ...)                                                                            \
    ((vec)->items =                                                                                          \
         arena_grow(arena, (vec)->items, (vec)->count, &(vec)->capacity, sizeof(__typeof__(*(vec)->items))), \
     (vec)->items[(vec)->count] = (__VA_ARGS__), (void)(vec)->count++)
// For VEC_PUSH: `items`, or a larger copy if there is no room for one more.
void *arena_grow(Arena *arena, void *items, int count, int *capacity, size_t size);

// All of the library's heap memory comes from here, so that tests can fail any allocation. NULL on failure.
void *heap_alloc(size_t size); // aligned to 64 bytes
void heap_free(void *data);
// Makes the allocation after `count` more fail; a negative count turns that off. Returns what was left to count.
int64_t heap_fail_after(int64_t count);
// How many allocations have not been freed, so that tests see leaks and growth.
int64_t heap_live_blocks(void);
