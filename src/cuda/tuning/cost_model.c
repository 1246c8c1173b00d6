#include "cuda/tuning/cost_model.h"

double typical_bytes(const Node *node) {
    return (double)dim_typical(shape_elements(&node->shape)) * dtype_size(node->dtype);
}

double group_bytes(const Group *group) {
    double bytes = 0;
    for (int port = 0; port < group->n_ports; port++)
        bytes += typical_bytes(group->ports[port].node);
    return bytes;
}

double group_memory_us(const Device *device, const Group *group) {
    return LAUNCH_US + group_bytes(group) / gpu_target(device)->bytes_per_us;
}

double cached_memory_us(double bytes, const GpuTarget *target) {
    const double cache_speedup = 1.6, cached = fmin(bytes, (double)target->l2_bytes / 2);
    return (cached / cache_speedup + bytes - cached) / target->bytes_per_us;
}

double contended(double a, double b) { return sqrt(hypot(a * a, b * b)); }
