#include "backend/resources.h"

// Asking the system what is free costs more than smaller allocations do.
enum { SMALLEST_CHECKED = 256 << 20 };

typedef struct {
    Device *device;
    void *resource;
} Held;

static void leave(void *resource) {
    Device *device = resource;
    device->ops->leave(device);
}

void device_enter_for(Arena *arena, Device *device) {
    if (device->is_absent)
        return;
    device->ops->enter(device);
    arena_defer(arena, leave, device);
}

static void destroy_inside(void *resource) {
    const Held *held = resource;
    Device *device = held->device;
    kiln_status status = NULL;
    if (!device->is_absent)
        CATCH(status, device->ops->enter(device));
    arena_destroy(held->resource);
    if (!device->is_absent && !status)
        leave(device);
    kiln_status_free(status);
}

Arena *device_arena(Arena *parent, Device *device) {
    Held *held = NEW(parent, Held);
    *held = (Held){device, arena_create(NULL)};
    arena_defer(parent, destroy_inside, held);
    return held->resource;
}

void *device_try_allocate(Device *device, size_t size) {
    if (device->is_host && size >= SMALLEST_CHECKED && size > device->ops->free_memory(device))
        return NULL;
    return device->ops->allocate(device, size ? size : 1);
}

_Noreturn void device_fail_memory(Device *device, size_t size, const char *purpose, const char *users) {
    size_t available = device->ops->free_memory(device);
    fail(KILN_OUT_OF_MEMORY,
         "out of memory on %s for %s: %zu bytes (%s) are needed, and %zu (%s) are free%s%s. "
         "Use smaller shapes, a lower precision or a smaller workspace, or free memory that other programs hold",
         device->name, purpose, size, size_text(size).text, available, size_text(available).text,
         users ? "; the largest users are " : "", users ? users : "");
}

static void release(void *resource) {
    const Held *held = resource;
    held->device->ops->release(held->device, held->resource);
}

void device_own(Arena *arena, Device *device, void *data) {
    Held *held = arena_try_alloc(arena, sizeof *held);
    if (!held) {
        device->ops->release(device, data);
        fail(KILN_OUT_OF_MEMORY, "out of host memory");
    }
    *held = (Held){device, data};
    arena_defer(arena, release, held);
}

void *device_allocate(Arena *arena, Device *device, size_t size, const char *purpose) {
    void *data = device_try_allocate(device, size);
    if (!data)
        device_fail_memory(device, size, purpose, NULL);
    device_own(arena, device, data);
    return data;
}

void largest_users_add(LargestUsers *users, const char *name, int64_t size) {
    for (int place = LARGEST_USERS - 1; place >= 0 && size > users->sizes[place]; place--) {
        if (place + 1 < LARGEST_USERS) {
            users->names[place + 1] = users->names[place];
            users->sizes[place + 1] = users->sizes[place];
        }
        users->names[place] = name;
        users->sizes[place] = size;
    }
}

const char *largest_users_text(Arena *arena, const LargestUsers *users) {
    Text text = text_create(arena);
    for (int i = 0; i < LARGEST_USERS && users->names[i]; i++)
        text_format(&text, "%s\"%s\" (%s)", i ? ", " : "", users->names[i], size_text((uint64_t)users->sizes[i]).text);
    return text.size ? text.data : NULL;
}

const char *tensor_label(const Node *node) {
    // A change of layout or type has no name, and stands for its operand.
    for (const Node *named = node; named; named = named->n_in == 1 ? named->in[0] : NULL)
        if (named->tensor_name)
            return named->tensor_name;
    return node->origin && node->origin->name ? node->origin->name : op_name(node->op);
}
