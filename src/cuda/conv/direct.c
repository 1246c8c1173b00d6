// One narrow convolution from tiles in shared memory, with the maps, pools and views before it.
#include "cuda/conv/on_chip.h"

#include <math.h>

enum { MAX_COLUMNS = 128, MAX_PARTS = 4, MAX_WARPS = 16, MAX_TILE_PIXELS = 512, CANDIDATES = 5 };

static bool applies(const Device *device, const Group *conv, bool has_prologue) {
    if (!conv_fits_on_chip(device, conv))
        return false;
    const Shape *weights = &conv->anchor->in[1]->shape;
    const int64_t columns = weights->dims[0].constant;
    // Without taps to share or a copy to save, the products that stream their operands are as good.
    return columns <= MAX_COLUMNS &&
           (has_prologue || columns % CHUNK || !dim_is(shape_product(weights, 1, weights->rank - 1), 1));
}

static void find_chains(Device *device, const Schedule *schedule, Chains *chains) {
    for (int i = 0; i < schedule->groups.count; i++) {
        Group *conv = schedule->groups.items[i], *parts[MAX_PARTS];
        if (!applies(device, conv, true))
            continue;
        int count = 0;
        const int n_producers = (int)min_i64(group_producers(conv, parts, MAX_PARTS - 1), MAX_PARTS - 1);
        for (int j = 0; j < n_producers; j++)
            if (parts[j]->kind == GROUP_MAP && group_only_feeds(parts[j], &conv, 1))
                parts[count++] = parts[j];
        parts[count++] = conv;
        Group *chain = count > 1 ? schedule_chain(schedule, parts, count) : NULL;
        if (chain)
            VEC_PUSH(chains->arena, &chains->chains, chain);
    }
}

static double estimate_us(const Device *device, const OnChipPlan *plan) {
    const double load_latency = 900, warps_to_saturate = 7, weight_bytes_per_cycle = 100;
    const int32_t *parameters = plan->parameters;
    const int64_t tiles = max_i64(dim_typical(shape_elements(&plan->items)), 1) * parameters[COLUMN_BLOCKS];
    const int64_t each = divide_up(tiles, gpu_target(device)->multiprocessors);
    const int64_t at_once = min_i64(each, parameters[TEAMS]);
    const double busy = on_chip_cycles(plan);
    // A team by itself waits for its loads, and has too few warps to keep the tensor cores busy.
    const double alone = busy * fmax(1, warps_to_saturate / parameters[TEAM_WARPS]) + 2 * load_latency;
    const double cycles = fmax((double)each * busy, (double)divide_up(each, at_once) * alone) +
                          0.15 * (double)each * busy + (double)plan->teams_at / weight_bytes_per_cycle;
    return fmax(cycles / CYCLES_PER_US + 1, group_memory_us(device, plan->group));
}

// Tiles that differ only in their outer proportions take about the same time, so one of them is enough to try.
static bool are_alike(const int32_t *a, const int32_t *b, int rank) {
    int64_t a_pixels = 1, b_pixels = 1;
    for (int axis = 0; axis < rank; axis++) {
        a_pixels *= a[TILE_SIZES + axis];
        b_pixels *= b[TILE_SIZES + axis];
    }
    return a_pixels == b_pixels && a[COLUMN_BLOCKS] == b[COLUMN_BLOCKS] &&
           (a[TILE_SIZES + rank - 1] == CHUNK) == (b[TILE_SIZES + rank - 1] == CHUNK);
}

// Adds the best way to divide a block for this tile, if any fits.
static void propose_tile(const Device *device, const Group *group, Config config, Proposals *proposals) {
    const GpuTarget *target = gpu_target(device);
    int32_t *parameters = config.parameters;
    Config best = {.estimate_us = INFINITY};
    Arena *scratch = arena_scratch();
    for (parameters[TEAM_WARPS] = 4; parameters[TEAM_WARPS] <= 8; parameters[TEAM_WARPS] *= 2) {
        OnChipPlan plan = on_chip_plan(scratch, group, parameters);
        const int64_t each = divide_up(max_i64(dim_typical(shape_elements(&plan.items)), 1) * parameters[COLUMN_BLOCKS],
                                       target->multiprocessors);
        const int64_t room = (target->shared_per_block - plan.teams_at) / plan.team_bytes;
        parameters[TEAMS] = (int)min_i64(min_i64(room, each), MAX_WARPS / parameters[TEAM_WARPS]);
        config.estimate_us = parameters[TEAMS] > 0 ? estimate_us(device, &plan) : INFINITY;
        best = config.estimate_us < best.estimate_us ? config : best;
    }
    arena_destroy(scratch);
    if (!isfinite(best.estimate_us))
        return;
    for (Config *other = proposals->configs.items; other < proposals->configs.items + proposals->configs.count;
         other++) {
        if (are_alike(other->parameters, best.parameters, group->domain.rank - 2)) {
            *other = best.estimate_us < other->estimate_us ? best : *other;
            return;
        }
    }
    VEC_PUSH(proposals->arena, &proposals->configs, best);
}

// Tries powers of two for the tile's size along `axis` and the axes before it.
static void propose_tiles(const Device *device, const Group *group, Config config, int axis, int pixels,
                          Proposals *proposals) {
    if (axis < 0) {
        if (pixels >= 4 * MMA_ROWS)
            propose_tile(device, group, config, proposals);
        return;
    }
    // The rows of one ldmatrix must be neighbours.
    const int smallest = pixels == 1 ? CHUNK : 1,
              largest = axis == 0 ? MAX_TILE_PIXELS / pixels : (int)min_i64(MAX_TILE_PIXELS / pixels, 32);
    for (int size = smallest; size <= largest; size *= 2) {
        config.parameters[TILE_SIZES + axis] = size;
        propose_tiles(device, group, config, axis - 1, pixels * size, proposals);
        if (size >= dim_upper_bound(group->domain.dims[1 + axis]) && (axis || pixels * size >= 4 * MMA_ROWS))
            break;
    }
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    const Group *conv = group->kind == GROUP_CHAIN ? group->parts[group->n_parts - 1] : group;
    for (int i = 0; i < group->n_parts - 1; i++)
        if (group->parts[i]->kind != GROUP_MAP)
            return;
    if (!applies(device, conv, conv != group) || group->n_ports - group->n_inputs != conv->n_ports - conv->n_inputs)
        return;
    const int first = proposals->configs.count, last = conv->domain.rank - 1;
    for (int blocks = 1; blocks == 1 || conv->domain.dims[last].constant / blocks >= 4LL * MMA_COLUMNS; blocks *= 2)
        propose_tiles(device, group, (Config){{[COLUMN_BLOCKS] = blocks}}, last - 2, 1, proposals);
    proposals_keep_best(proposals, first, CANDIDATES);
}

const Tactic cuda_halo_tactic = {"halo",       false,           propose,     on_chip_build,   on_chip_load,
                                 on_chip_pack, on_chip_enqueue, find_chains, on_chip_describe};
