// Many narrow convolutions in one kernel, where a whole sample and all the weights fit in shared memory.
#include "cuda/conv/on_chip.h"

#include <math.h>

enum { MAX_PARTS = 48, MAX_PRODUCERS = 8, MAX_WARPS = 16, MAX_TEAM_WARPS = 8, MAX_BARRIERS = 15 };

// The weights leave a share of shared memory to the samples, and several layers of a sample must fit in that.
static const double WEIGHTS_SHARE = 0.6, TENSOR_SHARE = 0.15;

static int64_t weight_bytes(const Group *group) {
    return group->kind == GROUP_CONV ? shape_elements(&group->anchor->in[1]->shape).constant * OPERAND_BYTES : 0;
}

// For a stack that ends with the convolution `last`. The kernel has one type of operand.
static bool can_be_part(const Device *device, const Group *group, const Group *last) {
    if (group->kind == GROUP_MAP)
        return true;
    const Dim sample = shape_product(&group->domain, 1, group->domain.rank);
    return conv_fits_on_chip(device, group) && group->anchor->in[0]->dtype == last->anchor->in[0]->dtype &&
           dim_is_constant(sample) &&
           (double)sample.constant * OPERAND_BYTES <= TENSOR_SHARE * gpu_target(device)->shared_per_block;
}

typedef struct {
    Group *parts[MAX_PARTS]; // from the last
    int n_parts, n_convs;
    int64_t weight_bytes;
} Stack;

// Walks back from a convolution, taking in each group whose outputs only the stack uses.
static Stack grow_stack(const Device *device, const Schedule *schedule, int last, const bool *is_taken) {
    Stack stack = {{schedule->groups.items[last]}, 1, 1, weight_bytes(schedule->groups.items[last])};
    for (int i = last - 1; i >= 0 && last - i < MAX_PARTS * MAX_PRODUCERS && stack.n_parts < MAX_PARTS; i--) {
        Group *group = schedule->groups.items[i];
        if (is_taken[i] || !group_only_feeds(group, stack.parts, stack.n_parts) ||
            !can_be_part(device, group, stack.parts[0]) ||
            (double)(stack.weight_bytes + weight_bytes(group)) > WEIGHTS_SHARE * gpu_target(device)->shared_per_block)
            continue;
        stack.parts[stack.n_parts++] = group;
        stack.n_convs += group->kind == GROUP_CONV;
        stack.weight_bytes += weight_bytes(group);
    }
    return stack;
}

static void find_chains(Device *device, const Schedule *schedule, Chains *chains) {
    bool *is_taken = NEW_ARRAY(chains->arena, bool, schedule->groups.count);
    for (int last = schedule->groups.count - 1; last >= 0; last--) {
        const Group *group = schedule->groups.items[last];
        if (is_taken[last] || group->kind != GROUP_CONV || !can_be_part(device, group, group))
            continue;
        const Stack stack = grow_stack(device, schedule, last, is_taken);
        if (stack.n_convs < 2)
            continue;
        Group *in_order[MAX_PARTS];
        for (int i = last, found = 0; found < stack.n_parts; i--) {
            if (schedule->groups.items[i] == stack.parts[found]) {
                is_taken[i] = true;
                in_order[stack.n_parts - ++found] = schedule->groups.items[i];
            }
        }
        Group *chain = schedule_chain(schedule, in_order, stack.n_parts);
        if (chain)
            VEC_PUSH(chains->arena, &chains->chains, chain);
    }
}

// Other tactics' chains come here too.
static bool is_stack(const Device *device, const Group *group) {
    const Group *last = group->kind == GROUP_CHAIN ? group->parts[group->n_parts - 1] : NULL;
    if (!last || last->kind != GROUP_CONV)
        return false;
    int n_convs = 0;
    for (int i = 0; i < group->n_parts; i++) {
        const Group *part = group->parts[i];
        if (!can_be_part(device, part, last) ||
            (part->kind == GROUP_MAP && !group_only_feeds(part, group->parts, group->n_parts)))
            return false;
        n_convs += part->kind == GROUP_CONV;
    }
    return n_convs >= 2;
}

static void try_formulas(Arena *arena, const void *group) {
    const int32_t parameters[CONFIG_PARAMETERS] = {[TEAM_WARPS] = MAX_TEAM_WARPS, [TEAMS] = 1, [COLUMN_BLOCKS] = 1};
    const OnChipPlan plan = on_chip_plan(arena, group, parameters);
    Prelude prelude = prelude_create(arena, group);
    on_chip_write(&prelude, &plan);
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    const double warps_to_saturate = 10;
    if (!is_stack(device, group) || !can_write(try_formulas, group))
        return;

    const GpuTarget *target = gpu_target(device);
    for (int warps = 1; warps <= MAX_TEAM_WARPS; warps *= 2) {
        Config config = {{[TEAM_WARPS] = warps, [COLUMN_BLOCKS] = 1}};
        const OnChipPlan plan = on_chip_plan(proposals->arena, group, config.parameters);
        const int64_t each = divide_up(max_i64(dim_typical(plan.items.dims[0]), 1), target->multiprocessors);
        const int64_t room = (target->shared_per_block - plan.teams_at) / plan.team_bytes;
        const int64_t teams = min_i64(min_i64(room, each), min_i64(MAX_WARPS / warps, MAX_BARRIERS));
        if (teams < 1)
            continue;
        config.parameters[TEAMS] = (int)teams;
        config.estimate_us = 2 + (double)round_up(each, teams) * on_chip_cycles(&plan) *
                                     fmax(1, warps_to_saturate / (double)(teams * warps)) / CYCLES_PER_US;
        VEC_PUSH(proposals->arena, &proposals->configs, config);
    }
}

const Tactic cuda_stack_tactic = {"stack",      false,           propose,     on_chip_build,   on_chip_load,
                                  on_chip_pack, on_chip_enqueue, find_chains, on_chip_describe};
