#include "cuda/driver/weight_prefetch.h"

#include "cuda/driver/launch.h"

enum { LEAST_WEIGHT_BYTES = 16 * 1024 };
// Shares of the cache. Some GPUs keep two copies of a line, so they hold half of their nominal size.
enum { USABLE_SHARE = 2, PREFETCHED_SHARE = 8 };

typedef struct {
    Bytes weights; // its largest constant
    int64_t bytes; // of all its tensors
} Traffic;

static Traffic traffic_of(const Kernel *kernel, const KernelArgs *call) {
    const Group *group = kernel->group;
    Traffic traffic = {0};
    for (int i = 0; i < group->n_ports; i++) {
        const Port *port = &group->ports[i];
        const size_t packed = i < group->n_inputs ? kernel->packings[i].size : 0;
        const size_t size = packed ? packed : (size_t)size_in(call, port_span(port)) * dtype_size(port->node->dtype);
        traffic.bytes += (int64_t)size;
        // Only a product is sure to read all of a constant, which may otherwise be a table to look things up in.
        const bool is_weights = port->is_constant && (packed || group_is_gemm(group));
        if (is_weights && size > traffic.weights.size && (uintptr_t)call->ports[i] % WEIGHT_PREFETCH_ALIGNMENT == 0)
            traffic.weights = (Bytes){call->ports[i], size};
    }
    return traffic;
}

Bytes *plan_weight_prefetches(Arena *arena, const Device *device, const LaunchList *list) {
    const int64_t cache_bytes = gpu_target(device)->l2_bytes;
    Bytes *weight_prefetch = NEW_ARRAY(arena, Bytes, list->n_calls);
    Bytes next = {0};
    int64_t bytes_until_next = 0;
    for (int i = list->n_calls - 1; i >= 0; i--) {
        const Traffic traffic = traffic_of(list->kernels[i], &list->calls[i]);
        bytes_until_next += traffic.bytes;
        if (bytes_until_next <= cache_bytes / USABLE_SHARE)
            weight_prefetch[i] = next;
        if (traffic.weights.size >= LEAST_WEIGHT_BYTES) {
            const int64_t size = min_i64((int64_t)traffic.weights.size, cache_bytes / PREFETCHED_SHARE);
            next =
                (Bytes){traffic.weights.data, (size_t)(size / WEIGHT_PREFETCH_ALIGNMENT * WEIGHT_PREFETCH_ALIGNMENT)};
            bytes_until_next = 0;
        }
    }
    return weight_prefetch;
}
