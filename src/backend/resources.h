// A device's resources, owned by arenas.
#pragma once

#include "backend/device.h"

// What `allocate` aligns to, and what planned offsets are multiples of.
enum { DEVICE_ALIGNMENT = 256 };
// Memory that nothing should read before writing it is filled with this: a NaN in the usual float types.
enum { POISON = 0xff };

// Keeps this thread inside the device until `arena` ends.
void device_enter_for(Arena *arena, Device *device);
// A child arena for a device's resources: whichever thread ends the parent enters the device to release them.
Arena *device_arena(Arena *parent, Device *device);

// NULL if there is not enough. On the host, that includes what the system would promise but could not supply.
void *device_try_allocate(Device *device, size_t size);
// Fails with the bytes needed and free. `purpose` is such as "the weights", and `users` may be NULL.
_Noreturn void device_fail_memory(Device *device, size_t size, const char *purpose, const char *users);
// Releases `data` when the arena ends, or at once if this call fails.
void device_own(Arena *arena, Device *device, void *data);
// Owned by the arena. Fails as device_fail_memory does.
void *device_allocate(Arena *arena, Device *device, size_t size, const char *purpose);

// The few largest of some named sizes, for a message.
enum { LARGEST_USERS = 3 };
typedef struct {
    const char *names[LARGEST_USERS];
    int64_t sizes[LARGEST_USERS];
} LargestUsers;

void largest_users_add(LargestUsers *users, const char *name, int64_t size);
// NULL if there are none.
const char *largest_users_text(Arena *arena, const LargestUsers *users);

static inline Dim tensor_bytes(const Node *node) {
    return dim_times(shape_elements(&node->shape), dtype_size(node->dtype));
}
// The ONNX name of the tensor, or else of the node that makes it.
const char *tensor_label(const Node *node);
