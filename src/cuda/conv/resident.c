// Many narrow convolutions in one kernel, where a whole sample and all the weights fit in shared memory.
#include "cuda/conv/on_chip.h"

enum { MAX_PARTS = 48, MAX_WARPS = 16, MAX_TEAM_WARPS = 8, MAX_BARRIERS = 15 };

// The weights leave a share of shared memory to the samples, and several layers of a sample must fit in that.
static const double WEIGHTS_SHARE = 0.6, TENSOR_SHARE = 0.15;

static int64_t weight_bytes(const Group *group) {
    return group->kind == GROUP_CONV ? shape_elements(&group->anchor->in[1]->shape).constant * OPERAND_BYTES : 0;
}

// For a chain that ends with the convolution `last`. The kernel has one type of operand.
static bool can_be_part(const Device *device, const Group *group, const Group *last) {
    if (group->kind == GROUP_MAP)
        return true;
    const Dim sample = shape_product(&group->domain, 1, group->domain.rank);
    return conv_fits_on_chip(device, group) && group->anchor->in[0]->dtype == last->anchor->in[0]->dtype &&
           dim_is_constant(sample) &&
           (double)sample.constant * OPERAND_BYTES <= TENSOR_SHARE * gpu_target(device)->shared_per_block;
}

static bool accepts(const void *device, const Group *group, const ChainParts *parts) {
    if (!parts->count)
        return group->kind == GROUP_CONV && can_be_part(device, group, group);
    int64_t bytes = weight_bytes(group);
    for (int i = 0; i < parts->count; i++)
        bytes += weight_bytes(parts->groups[i]);
    return can_be_part(device, group, parts->groups[0]) &&
           (double)bytes <= WEIGHTS_SHARE * gpu_target(device)->shared_per_block;
}

static bool has_several_convs(const ChainParts *parts) {
    int count = 0;
    for (int i = 0; i < parts->count; i++)
        count += parts->groups[i]->kind == GROUP_CONV;
    return count >= 2;
}

static void find_chains(Device *device, const Schedule *schedule, Chains *chains) {
    chains_search(schedule, &(ChainRule){2, MAX_PARTS, .accepts = accepts, has_several_convs}, device, chains);
}

// Other tactics' chains come here too.
static bool is_own_chain(const Device *device, const Group *group) {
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
    const OnChipConfig config = {.team_warps = MAX_TEAM_WARPS, .teams = 1, .column_blocks = 1};
    const OnChipPlan plan = on_chip_plan(arena, group, &config);
    Prelude prelude = prelude_create(arena, group);
    on_chip_write(&prelude, &plan);
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    const double warps_to_saturate = 10;
    if (!is_own_chain(device, group) || !chain_can_be_written(try_formulas, group))
        return;

    const GpuTarget *target = gpu_target(device);
    for (int warps = 1; warps <= MAX_TEAM_WARPS; warps *= 2) {
        OnChipConfig config = {.team_warps = warps, .column_blocks = 1};
        const OnChipPlan plan = on_chip_plan(proposals->arena, group, &config);
        const int64_t each = divide_up(max_i64(dim_typical(plan.items.dims[0]), 1), target->multiprocessors);
        const int64_t room = (target->shared_per_block - plan.teams_at) / plan.team_bytes;
        const int64_t teams = min_i64(min_i64(room, each), min_i64(MAX_WARPS / warps, MAX_BARRIERS));
        if (teams < 1)
            continue;
        config.teams = (int)teams;
        PROPOSE(proposals, config,
                LAUNCH_US + (double)round_up(each, teams) * on_chip_cycles(&plan) *
                                fmax(1, warps_to_saturate / (double)(teams * warps)) / target->cycles_per_us);
    }
}

const Tactic cuda_conv_resident = {.name = "conv.resident",
                                   .propose = propose,
                                   .build = on_chip_build,
                                   .load = on_chip_load,
                                   .pack = on_chip_pack,
                                   .enqueue = on_chip_enqueue,
                                   .find_chains = find_chains,
                                   .describe = on_chip_describe};
