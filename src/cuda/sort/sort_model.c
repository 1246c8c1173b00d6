// Which method sorts each shape, which configs are worth trying, and about how long each takes.
#include "cuda/sort/sort.h"

enum {
    MOST_PICKED = 2048,
    LEAST_REDUCTION = 2, // picking, segments and sifting have to leave at most one entry in this many
};

static void choose_methods(Sort *sort) {
    const SortConfig *config = sort->config;
    const Dim never = dim_of(0), tile = dim_of(sort->tile);
    Dim *uses = sort->uses;
    uses[NETWORK] = dim_less_equal(sort->length, dim_of(config->network_limit));
    const Dim is_long = dim_not(uses[NETWORK]);
    const Dim reduced = dim_div(sort->length, dim_of(LEAST_REDUCTION));
    const bool reduces = !dim_same(sort->wanted, sort->length);
    const Dim few = reduces && config->pick_capacity
                        ? dim_less_equal(sort->wanted, dim_min(reduced, dim_of(config->pick_capacity)))
                        : never;
    const Dim by_radix = dim_mul(is_long, dim_not(few));
    uses[PICK] = dim_mul(is_long, few);
    uses[SEGMENTS] = never;
    if (config->segment)
        uses[SEGMENTS] = dim_mul(uses[PICK], dim_less_equal(sort->wanted, dim_div(reduced, dim_of(config->segment))));

    const Dim sift_pays =
        reduces ? dim_mul(dim_less(tile, sort->length), dim_less_equal(sort->wanted, reduced)) : never;
    uses[SIFT] = dim_mul(by_radix, sift_pays);
    sort->listed = dim_select(sift_pays, sort->wanted, sort->length);
    uses[ON_CHIP] = dim_mul(by_radix, dim_less_equal(sort->listed, tile));
    uses[SPREAD] = dim_mul(by_radix, dim_less(tile, sort->listed));
}

static Sort sizes_of(const Group *group) {
    const Node *input = group->anchor->in[0];
    const int last = input->shape.rank - 1;
    return (Sort){.dtype = input->dtype,
                  .key_bytes = dtype_size(input->dtype) == 8 ? 8 : 4,
                  .rows = shape_product(&input->shape, 0, last),
                  .length = input->shape.dims[last],
                  .wanted = group->anchor->attrs.sort.count};
}

Sort sort_of(const Group *group, const SortConfig *config) {
    Sort sort = sizes_of(group);
    sort.config = config;
    sort.tile = config->tile_threads * config->tile_items;
    choose_methods(&sort);
    return sort;
}

// ---- Shared memory ----

int sort_network_shared(const Sort *sort) {
    return NETWORK_THREADS * (sort->config->network_items + 1) * 2 * sort->key_bytes;
}

int sort_pick_shared(const Sort *sort) {
    enum { HISTOGRAMS = 3, COUNTER_BYTES = 16 };
    return sort->config->pick_capacity * (2 * sort->key_bytes + 4) + HISTOGRAMS * RADIX * 4 + COUNTER_BYTES;
}

int sort_tile_shared(const Sort *sort, bool with_origins) {
    const int counters = sort->config->tile_threads / WARP * RADIX * 2;
    return WARP * 8 + RADIX * 4 + counters + sort->tile * (sort->key_bytes + (with_origins ? 2 : 0));
}

// ---- Proposals ----

// The time of `blocks` blocks that each keep a multiprocessor busy for `busy_us`, or wait for `latency_us`.
static double grid_us(const GpuTarget *gpu, double blocks, double busy_us, double latency_us) {
    return LAUNCH_US + latency_us + ceil(blocks / gpu->multiprocessors) * busy_us;
}

static double estimate_us(const GpuTarget *gpu, const Sort *sort) {
    // What a multiprocessor spends on one entry in one pass or stage.
    const double rank_us = 4.5e-4, count_us = 1e-4, compare_us = 4e-5, pass_latency_us = 1;
    const double rows = (double)dim_typical(sort->rows), length = (double)max_i64(dim_typical(sort->length), 1);
    const double wanted = (double)dim_typical(sort->wanted), digits = dtype_size(sort->dtype);
    const double read_us = rows * length * digits / gpu->bytes_per_us;
    const SortConfig *config = sort->config;
    if (dim_typical(sort->uses[NETWORK])) {
        const double width = (double)power_of_two_above((int64_t)length), stages = log2(width) * (log2(width) + 1) / 2;
        const double entries = NETWORK_THREADS * config->network_items;
        const double shuffling = 1 + 1.0 / config->network_items;
        return grid_us(gpu, rows * width / entries, entries * stages * compare_us * shuffling, 1) + read_us;
    }
    if (dim_typical(sort->uses[PICK])) {
        const bool segmented = dim_typical(sort->uses[SEGMENTS]);
        const double seen = segmented ? length / config->segment + wanted * config->segment : length;
        const double threads = config->pick_threads;
        return grid_us(gpu, rows, (seen + 4 * threads + 8 * wanted) * digits * count_us, 2 + seen / threads / 8) +
               read_us + (segmented ? 2 * LAUNCH_US : 0);
    }
    const double tile = sort->tile, listed = (double)dim_typical(sort->listed);
    const double rank_latency_us = pass_latency_us + 0.1 * config->tile_items;
    double total = read_us;
    if (dim_typical(sort->uses[SIFT]))
        total += (digits + 1) * (grid_us(gpu, rows * length / tile, tile * count_us, LAUNCH_US) + read_us);
    if (dim_typical(sort->uses[ON_CHIP]))
        return total + grid_us(gpu, rows, 2 * tile * rank_us, 2 * rank_latency_us);
    const double moved_us = rows * listed * (3 * sort->key_bytes + 8) / gpu->bytes_per_us;
    return total + digits * (grid_us(gpu, rows * ceil(listed / tile), tile * (rank_us + count_us),
                                     2 * LAUNCH_US + rank_latency_us) +
                             moved_us);
}

static void propose_config(const GpuTarget *gpu, const Group *group, SortConfig config, Proposals *proposals) {
    Sort sort = sort_of(group, &config);
    if (sort_tile_shared(&sort, true) > gpu->shared_per_block)
        return;
    PROPOSE(proposals, config, estimate_us(gpu, &sort));
}

// Where the length is only known later, there is a fair method for any that may come.
static SortConfig generic_config(const Group *group) {
    SortConfig config = {.network_limit = 256, .network_items = 4, .tile_threads = 256, .tile_items = 8};
    if (!dim_is_constant(sizes_of(group).length)) {
        config.pick_capacity = 1024;
        config.pick_threads = config.tile_threads = 512;
        config.segment = 128;
    }
    return config;
}

// No ONNX operator sorts floats of 8 bits or fewer, or integers of fewer.
static bool is_sort(const Group *group) {
    if (group->kind != GROUP_SORT)
        return false;
    const DType dtype = group->anchor->in[0]->dtype;
    return dtype == KILN_BOOL || dtype_bits(dtype) >= (dtype_is_float(dtype) ? 16 : 8);
}

void sort_propose_generic(Device *device, const Group *group, Proposals *proposals) {
    if (is_sort(group))
        propose_config(gpu_target(device), group, generic_config(group), proposals);
}

static void propose_networks(const GpuTarget *gpu, const Group *group, int64_t length, Proposals *proposals) {
    for (int items = 2; items <= 8; items *= 4) {
        SortConfig config = generic_config(group);
        config.network_items = items;
        config.network_limit = NETWORK_THREADS * items;
        if (length <= config.network_limit)
            propose_config(gpu, group, config, proposals);
    }
}

static void propose_picks(const GpuTarget *gpu, const Group *group, const Sort *sort, Proposals *proposals) {
    enum { SHORTEST_SEGMENT = 32, LONGEST_SEGMENT = 256, LEAST_PER_THREAD = 4, MOST_ITEMS = 8 };
    const int64_t length = dim_typical(sort->length), wanted = max_i64(dim_typical(sort->wanted), 1);
    if (wanted > MOST_PICKED || wanted * LEAST_REDUCTION > length)
        return;
    const int64_t capacity = power_of_two_above(min_i64(dim_upper_bound(sort->wanted), MOST_PICKED));
    // Segments of about the square root of length / wanted leave the least to pick from.
    const int64_t balanced = power_of_two_above((int64_t)sqrt((double)length / (double)wanted));
    const int64_t segments[] = {0, clamp_i64(balanced, SHORTEST_SEGMENT, LONGEST_SEGMENT)};
    for (int i = 0; i < COUNT(segments); i++) {
        const int64_t seen = segments[i] ? length / segments[i] + wanted * segments[i] : length;
        if (wanted * segments[i] * LEAST_REDUCTION > length)
            continue;
        for (int threads = 64; threads <= 1024; threads *= 4) {
            if (capacity > (int64_t)threads * MOST_ITEMS || (threads > 256 && seen < threads * LEAST_PER_THREAD))
                continue;
            SortConfig config = generic_config(group);
            config.network_limit = WARP;
            config.pick_threads = threads;
            config.pick_capacity = (int32_t)max_i64(capacity, threads);
            if (segments[i] || dim_is_constant(sort->length))
                config.segment = (int32_t)segments[i];
            propose_config(gpu, group, config, proposals);
        }
    }
}

static void propose_tiles(const GpuTarget *gpu, const Group *group, const Sort *sort, Proposals *proposals) {
    const int64_t length = dim_typical(sort->length);
    const int most_items = 64 / sort->key_bytes; // for the sake of registers
    for (int threads = RADIX; threads <= 1024 && length > threads; threads *= 2) {
        const int64_t items = divide_up(length, threads);
        SortConfig config = generic_config(group);
        config.tile_threads = threads;
        config.tile_items = (int32_t)min_i64(items, most_items);
        propose_config(gpu, group, config, proposals);
    }
}

void sort_propose_tuned(Device *device, const Group *group, Proposals *proposals) {
    if (!is_sort(group))
        return;
    const GpuTarget *gpu = gpu_target(device);
    const Sort sort = sizes_of(group);
    propose_networks(gpu, group, dim_typical(sort.length), proposals);
    if (dim_typical(sort.length) > WARP)
        propose_picks(gpu, group, &sort, proposals);
    propose_tiles(gpu, group, &sort, proposals);
}
