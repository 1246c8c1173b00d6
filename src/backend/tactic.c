#include "backend/tactic.h"

#include "backend/device.h"

bool kernels_pack_alike(const Kernel *a, const Kernel *b) {
    for (int port = 0; port < a->group->n_inputs; port++)
        if (!packing_same(a->packings[port], b->packings[port]))
            return false;
    return true;
}

void kernel_enqueue(const Kernel *kernel, const KernelArgs *call) {
    if (!call->label) {
        kernel->tactic->enqueue(kernel, call);
        return;
    }
    kernel->device->push_range(call->label);
    kiln_status status;
    CATCH(status, kernel->tactic->enqueue(kernel, call));
    kernel->device->pop_range();
    if (status)
        fail_with(status);
}

Kernel *kernel_load(Arena *arena, Device *device, const Group *group, const Tactic *tactic, const Config *config,
                    Bytes built) {
    // Until it is whole, the kernel belongs to the nearest CATCH.
    Arena *own = arena_scratch();
    Kernel *kernel = NEW(own, Kernel);
    *kernel = (Kernel){.tactic = tactic, .group = group, .device = device, .config = *config, .arena = own};
    kernel->packings = NEW_ARRAY(own, Packing, group->n_inputs);
    // Saved bytes may lie at any address, and code images need an aligned one.
    Arena *scratch = arena_scratch();
    if (built.size)
        built.data = arena_copy(scratch, built.data, built.size);
    tactic->load(kernel, built);
    arena_destroy(scratch);
    arena_adopt(arena, own);
    return kernel;
}

const Tactic *tactic_named(const Device *device, const char *name) {
    for (int i = 0; i < device->n_tactics; i++)
        if (!strcmp(device->tactics[i]->name, name))
            return device->tactics[i];
    return strcmp(plugin_tactic.name, name) ? NULL : &plugin_tactic;
}

// ---- Proposals ----

void proposals_add(Proposals *proposals, const void *parameters, size_t size, double estimate_us) {
    Config config = {.estimate_us = estimate_us};
    assert(size <= sizeof config.parameters);
    if (size)
        memcpy(config.parameters, parameters, size);
    VEC_PUSH(proposals->arena, &proposals->configs, config);
}

static double factor_for(const Config *config, const Config *kept, int n_kept, Penalty penalty) {
    for (int i = 0; i < n_kept; i++)
        if (!memcmp(kept[i].parameters, config->parameters, sizeof config->parameters))
            return INFINITY;
    return penalty ? penalty(config, kept, n_kept) : 1;
}

void proposals_keep_best(Proposals *proposals, int first, int count, Penalty penalty) {
    Config *configs = proposals->configs.items;
    int end = first;
    for (; end - first < count; end++) {
        int best = -1;
        double lowest = 0;
        for (int i = end; i < proposals->configs.count; i++) {
            const double factor = factor_for(&configs[i], configs + first, end - first, penalty);
            if (isfinite(factor) && (best < 0 || configs[i].estimate_us * factor < lowest)) {
                best = i;
                lowest = configs[i].estimate_us * factor;
            }
        }
        if (best < 0)
            break;
        const Config chosen = configs[best];
        memmove(configs + end + 1, configs + end, (size_t)(best - end) * sizeof chosen);
        configs[end] = chosen;
    }
    proposals->configs.count = end;
}
