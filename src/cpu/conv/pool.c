// A group of maps that is one pool of a float32 tensor, with the rest as its epilogue.
#include "cpu/conv/sliding.h"

// The group's one pool, if each of its elements is used only at its own place in the domain.
static const Node *lone_pool(Arena *arena, const Group *group) {
    const Node *pool = NULL;
    bool *follows = NEW_ARRAY(arena, bool, group->n_nodes);
    for (int id = 0; id < group->n_nodes; id++) {
        const Node *node = group->nodes[id];
        for (int i = 0; i < node->n_in; i++)
            follows[id] |= follows[node->in[i]->id];
        if ((follows[id] && node->op != OP_MAP) || (node->op == OP_POOL && pool))
            return NULL;
        if (node->op == OP_POOL) {
            pool = node;
            follows[id] = true;
        }
    }
    return pool && shape_same(&pool->shape, &group->domain) ? pool : NULL;
}

static bool spec_of(Arena *arena, const Device *device, const Group *group, SlidingSpec *spec) {
    const Node *pool = group->kind == GROUP_MAP ? lone_pool(arena, group) : NULL;
    StridedView view;
    if (!pool || pool->dtype != KILN_FLOAT32 || !group_operand(group, pool->in[0], &view))
        return false;
    const Routines *routines = routines_of(device);
    const Combine combine = pool->attrs.pool.combine;
    *spec = (SlidingSpec){
        .geometry = geometry_of_node(group, pool, view),
        .routine = combine == COMBINE_MAX   ? routines->pool_max
                   : combine == COMBINE_SUM ? routines->pool_sum
                                            : NULL,
        .longest_run = SHORT_RUN_TAPS,
        .group = 1,
        .multiplier = 1,
    };
    return spec->routine && spec->geometry.dtype == KILN_FLOAT32 && dim_is(spec->geometry.channel_step, 1);
}

static void load(Kernel *kernel, Bytes built) {
    (void)built;
    SlidingSpec spec = {0};
    spec_of(kernel->arena, kernel->device, kernel->group, &spec);
    sliding_load(kernel, &spec);
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    SlidingSpec spec;
    if (spec_of(proposals->arena, device, group, &spec))
        propose_time(proposals, sliding_ns(routines_of(device), &spec));
}

const Tactic cpu_pool = {.name = "pool.sliding", .propose = propose, .load = load, .enqueue = sliding_enqueue};
