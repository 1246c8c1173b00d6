#include "cuda/map/memory_bound.h"

#include "cuda/tactics.h"

const Tactic *const cuda_map_tactics[] = {&cuda_map_tactic, &cuda_reduce_tactic, &cuda_depthwise_tactic, NULL};

static int64_t typical_elements(const Port *port) { return dim_typical(shape_elements(&port->node->shape)); }

int group_vector_width(const Group *group) {
    enum { ACCESS_BYTES = 16, LARGE_SHARE = 8 };
    int64_t largest = 0;
    int narrowest = sizeof(int64_t);
    for (int i = 0; i < group->n_ports; i++)
        largest = max_i64(largest, typical_elements(&group->ports[i]));
    for (int i = 0; i < group->n_ports; i++)
        if (typical_elements(&group->ports[i]) >= largest / LARGE_SHARE)
            narrowest = (int)min_i64(narrowest, dtype_size(group->ports[i].node->dtype));
    return ACCESS_BYTES / narrowest;
}

double group_memory_us(const Device *device, const Group *group) {
    const double launch_us = 1.5;
    double bytes = 0;
    for (int i = 0; i < group->n_ports; i++)
        bytes += (double)typical_elements(&group->ports[i]) * dtype_size(group->ports[i].node->dtype);
    return launch_us + bytes / gpu_target(device)->bytes_per_us;
}
