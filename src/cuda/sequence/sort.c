// Sorting and top-k. A configuration says up to which sizes each method is used, so that any of them takes any shape.
#include "cuda/sequence/sequence.h"

#include <math.h>

enum {
    NETWORK_LIMIT, // rows up to this length go through a sorting network, several in a block
    NETWORK_ITEMS, // entries for each of its threads
    PICK_CAPACITY, // else, up to this many wanted entries are picked by one block
    PICK_THREADS,
    SEGMENT,      // elements for which the best key is noted before picking; 0 for none
    TILE_THREADS, // else a radix sort, in tiles of threads times items
    TILE_ITEMS
};

typedef enum { NETWORK, PICK, SEGMENTS, SIFT, ON_CHIP, SPREAD, METHODS } Method;
static const char *const method_switches[METHODS] = {"USES_NETWORK", "USES_PICK",    "USES_SEGMENTS",
                                                     "USES_SIFT",    "USES_ON_CHIP", "USES_SPREAD"};

enum {
    DIGIT_BITS = 8,
    RADIX = 1 << DIGIT_BITS,
    NETWORK_THREADS = 256,
    SEGMENT_THREADS = 256,
    SCAN_THREADS = 128,
    SIEVE_BYTES = 24,
    MOST_PICKED = 2048,
    LEAST_REDUCTION = 2, // picking, segments and sifting have to leave at most one entry in this many
    LINE_BYTES = 128
};

// These two are the kernels' own.
typedef struct {
    void *keys, *positions;
    uint32_t length;
} List;

typedef struct {
    void *by_tile, *totals;
    uint32_t tiles;
} Counts;

typedef struct {
    const int32_t *parameters;
    DType dtype;
    int key_bytes, tile;
    Dim rows, length, wanted;
    Dim listed;        // how many entries of a row the radix sort orders
    Dim uses[METHODS]; // conditions
    Dim workspace, best_keys_at, counts_at, totals_at, sieves_at, keys_at[2], positions_at[2];
    GpuFunction *sort_short_rows, *pick_rows, *find_best_keys, *sort_on_chip, *scan_counts, *count_digits, *spread_tile,
        *sift_digit, *gather_sifted;
} Sort;

static void choose_methods(Sort *sort) {
    const int32_t *parameters = sort->parameters;
    const Dim never = dim_of(0), tile = dim_of(sort->tile);
    Dim *uses = sort->uses;
    uses[NETWORK] = dim_less_equal(sort->length, dim_of(parameters[NETWORK_LIMIT]));
    const Dim is_long = dim_not(uses[NETWORK]);
    const Dim reduced = dim_div(sort->length, dim_of(LEAST_REDUCTION));
    const bool reduces = !dim_same(sort->wanted, sort->length);
    const Dim few = reduces && parameters[PICK_CAPACITY]
                        ? dim_less_equal(sort->wanted, dim_min(reduced, dim_of(parameters[PICK_CAPACITY])))
                        : never;
    const Dim by_radix = dim_mul(is_long, dim_not(few));
    uses[PICK] = dim_mul(is_long, few);
    uses[SEGMENTS] = never;
    if (parameters[SEGMENT])
        uses[SEGMENTS] =
            dim_mul(uses[PICK], dim_less_equal(sort->wanted, dim_div(reduced, dim_of(parameters[SEGMENT]))));

    const Dim sift_pays =
        reduces ? dim_mul(dim_less(tile, sort->length), dim_less_equal(sort->wanted, reduced)) : never;
    uses[SIFT] = dim_mul(by_radix, sift_pays);
    sort->listed = dim_select(sift_pays, sort->wanted, sort->length);
    uses[ON_CHIP] = dim_mul(by_radix, dim_less_equal(sort->listed, tile));
    uses[SPREAD] = dim_mul(by_radix, dim_less(tile, sort->listed));
}

static void lay_out_workspace(Sort *sort) {
    const Dim *uses = sort->uses;
    const Dim segments = dim_div_up(sort->length, dim_of(max_i64(sort->parameters[SEGMENT], 1)));
    const Dim listing_rows = dim_mul(sort->rows, dim_max(uses[SIFT], uses[SPREAD]));
    const Dim tiles = dim_mul(listing_rows, dim_div_up(sort->length, dim_of(sort->tile)));
    Dim *end = &sort->workspace;
    sort->best_keys_at =
        workspace_take(end, dim_times(dim_mul(dim_mul(sort->rows, segments), uses[SEGMENTS]), sort->key_bytes));
    sort->counts_at = workspace_take(end, dim_times(tiles, RADIX * sizeof(uint32_t)));
    sort->totals_at = workspace_take(end, dim_times(listing_rows, RADIX * sizeof(uint32_t)));
    sort->sieves_at = workspace_take(end, dim_times(tiles, SIEVE_BYTES));
    for (int i = 0; i < 2; i++) {
        const Dim entries = dim_mul(i == 0 ? listing_rows : dim_mul(sort->rows, uses[SPREAD]), sort->listed);
        sort->keys_at[i] = workspace_take(end, dim_times(entries, sort->key_bytes));
        sort->positions_at[i] = workspace_take(end, dim_times(entries, sizeof(uint32_t)));
    }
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

static Sort sort_of(const Group *group, const Config *config) {
    Sort sort = sizes_of(group);
    sort.parameters = config->parameters;
    sort.tile = config->parameters[TILE_THREADS] * config->parameters[TILE_ITEMS];
    choose_methods(&sort);
    return sort;
}

static bool may_use(const Sort *sort, Method method) { return !dim_is(sort->uses[method], 0); }

// ---- Shared memory, as the kernels lay it out ----

static int network_shared(const Sort *sort) {
    return NETWORK_THREADS * (sort->parameters[NETWORK_ITEMS] + 1) * 2 * sort->key_bytes;
}

static int pick_shared(const Sort *sort) {
    enum { HISTOGRAMS = 3, COUNTER_BYTES = 16 };
    return sort->parameters[PICK_CAPACITY] * (2 * sort->key_bytes + 4) + HISTOGRAMS * RADIX * 4 + COUNTER_BYTES;
}

static int tile_shared(const Sort *sort, bool with_origins) {
    const int counters = sort->parameters[TILE_THREADS] / WARP * RADIX * 2;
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
    const int32_t *parameters = sort->parameters;
    if (dim_typical(sort->uses[NETWORK])) {
        const double width = (double)power_of_two_above((int64_t)length), stages = log2(width) * (log2(width) + 1) / 2;
        const double entries = NETWORK_THREADS * parameters[NETWORK_ITEMS];
        const double shuffling = 1 + 1.0 / parameters[NETWORK_ITEMS];
        return grid_us(gpu, rows * width / entries, entries * stages * compare_us * shuffling, 1) + read_us;
    }
    if (dim_typical(sort->uses[PICK])) {
        const bool segmented = dim_typical(sort->uses[SEGMENTS]);
        const double seen = segmented ? length / parameters[SEGMENT] + wanted * parameters[SEGMENT] : length;
        const double threads = parameters[PICK_THREADS];
        return grid_us(gpu, rows, (seen + 4 * threads + 8 * wanted) * digits * count_us, 2 + seen / threads / 8) +
               read_us + (segmented ? 2 * LAUNCH_US : 0);
    }
    const double tile = sort->tile, listed = (double)dim_typical(sort->listed);
    const double rank_latency_us = pass_latency_us + 0.1 * parameters[TILE_ITEMS];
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

static void propose_config(const GpuTarget *gpu, const Group *group, Config config, Proposals *proposals) {
    Sort sort = sort_of(group, &config);
    if (tile_shared(&sort, true) > gpu->shared_per_block)
        return;
    config.estimate_us = estimate_us(gpu, &sort);
    VEC_PUSH(proposals->arena, &proposals->configs, config);
}

// Where the length is only known later, there is a fair method for any that may come.
static Config generic_config(const Group *group) {
    Config config = {
        .parameters = {[NETWORK_LIMIT] = 256, [NETWORK_ITEMS] = 4, [TILE_THREADS] = 256, [TILE_ITEMS] = 8}};
    if (!dim_is_constant(sizes_of(group).length)) {
        config.parameters[PICK_CAPACITY] = 1024;
        config.parameters[PICK_THREADS] = config.parameters[TILE_THREADS] = 512;
        config.parameters[SEGMENT] = 128;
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

static void propose_generic(Device *device, const Group *group, Proposals *proposals) {
    if (is_sort(group))
        propose_config(gpu_target(device), group, generic_config(group), proposals);
}

static void propose_networks(const GpuTarget *gpu, const Group *group, int64_t length, Proposals *proposals) {
    for (int items = 2; items <= 8; items *= 4) {
        Config config = generic_config(group);
        config.parameters[NETWORK_ITEMS] = items;
        config.parameters[NETWORK_LIMIT] = NETWORK_THREADS * items;
        if (length <= config.parameters[NETWORK_LIMIT])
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
            Config config = generic_config(group);
            config.parameters[NETWORK_LIMIT] = WARP;
            config.parameters[PICK_THREADS] = threads;
            config.parameters[PICK_CAPACITY] = (int32_t)max_i64(capacity, threads);
            if (segments[i] || dim_is_constant(sort->length))
                config.parameters[SEGMENT] = (int32_t)segments[i];
            propose_config(gpu, group, config, proposals);
        }
    }
}

static void propose_tiles(const GpuTarget *gpu, const Group *group, const Sort *sort, Proposals *proposals) {
    const int64_t length = dim_typical(sort->length);
    const int most_items = 64 / sort->key_bytes; // for the sake of registers
    for (int threads = RADIX; threads <= 1024 && length > threads; threads *= 2) {
        const int64_t items = divide_up(length, threads);
        Config config = generic_config(group);
        config.parameters[TILE_THREADS] = threads;
        config.parameters[TILE_ITEMS] = (int32_t)min_i64(items, most_items);
        propose_config(gpu, group, config, proposals);
    }
}

static void propose_tuned(Device *device, const Group *group, Proposals *proposals) {
    if (!is_sort(group))
        return;
    const GpuTarget *gpu = gpu_target(device);
    const Sort sort = sizes_of(group);
    propose_networks(gpu, group, dim_typical(sort.length), proposals);
    if (dim_typical(sort.length) > WARP)
        propose_picks(gpu, group, &sort, proposals);
    propose_tiles(gpu, group, &sort, proposals);
}

// ---- Building and loading ----

// Rows are read 16 bytes at a time if they all start at a multiple of that.
static int segment_vector(const Group *group, const Sort *sort) {
    int vector = min_i64(group->ports[0].alignment, BUFFER_ALIGNMENT) / dtype_size(sort->dtype);
    while (vector > 1 && dim_divisor(sort->length) % vector != 0)
        vector /= 2;
    return vector;
}

static int segment_lanes(const Group *group, const Sort *sort) {
    enum { LEAST_LOADS = 4 };
    const int vector = segment_vector(group, sort);
    const int64_t to_fill_line = LINE_BYTES / (vector * dtype_size(sort->dtype));
    return (int)clamp_i64(min_i64(to_fill_line, sort->parameters[SEGMENT] / vector / LEAST_LOADS), 2, WARP);
}

static void define_keys(Prelude *prelude, const Sort *sort) {
    const int size = dtype_size(sort->dtype);
    uint64_t infinity = 0;
    if (dtype_is_float(sort->dtype))
        scalar_store(sort->dtype, &infinity, 0, (Scalar){.f = INFINITY});
    text_format(&prelude->text, "typedef u%d Bits;\ntypedef u%d Key;\n", 8 * size, 8 * sort->key_bytes);
    prelude_int(prelude, "IS_FLOAT", dtype_is_float(sort->dtype));
    prelude_int(prelude, "IS_SIGNED", dtype_is_integer(sort->dtype) && !dtype_is_unsigned(sort->dtype));
    prelude_int(prelude, "INFINITY_BITS", (int64_t)infinity);
    prelude_int(prelude, "DESCENDING", prelude->group->anchor->attrs.sort.descending);
}

static Bytes build(Device *device, const Group *group, const Config *config, Arena *arena) {
    const Sort sort = sort_of(group, config);
    Prelude prelude = prelude_create(arena, group);
    define_keys(&prelude, &sort);
    prelude_dim(&prelude, "ROWS", sort.rows);
    prelude_dim(&prelude, "LENGTH", sort.length);
    prelude_dim(&prelude, "WANTED", sort.wanted);
    for (Method method = 0; method < METHODS; method++)
        prelude_int(&prelude, method_switches[method], may_use(&sort, method));
    prelude_int(&prelude, "NETWORK_THREADS", NETWORK_THREADS);
    prelude_int(&prelude, "NETWORK_ITEMS", config->parameters[NETWORK_ITEMS]);
    prelude_int(&prelude, "PICK_THREADS", config->parameters[PICK_THREADS]);
    prelude_int(&prelude, "PICK_CAPACITY", config->parameters[PICK_CAPACITY]);
    prelude_int(&prelude, "SEGMENT", max_i64(config->parameters[SEGMENT], 1));
    prelude_int(&prelude, "SEGMENT_THREADS", SEGMENT_THREADS);
    prelude_int(&prelude, "SEGMENT_VECTOR", segment_vector(group, &sort));
    prelude_int(&prelude, "SEGMENT_LANES", segment_lanes(group, &sort));
    prelude_int(&prelude, "TILE_THREADS", config->parameters[TILE_THREADS]);
    prelude_int(&prelude, "TILE_ITEMS", config->parameters[TILE_ITEMS]);
    prelude_int(&prelude, "SCAN_THREADS", SCAN_THREADS);
    return gpu_compile(device, arena, "sequence/sort.cu", prelude.text.data);
}

static void load(Kernel *kernel, Bytes built) {
    Sort *sort = kernel->state = NEW(kernel->arena, Sort);
    *sort = sort_of(kernel->group, &kernel->config);
    lay_out_workspace(sort);
    kernel->workspace = sort->workspace;
    GpuModule *module = gpu_load(kernel, built);
    if (may_use(sort, NETWORK))
        sort->sort_short_rows = gpu_function(module, "sort_short_rows", network_shared(sort));
    if (may_use(sort, PICK))
        sort->pick_rows = gpu_function(module, "pick_rows", pick_shared(sort));
    if (may_use(sort, SEGMENTS))
        sort->find_best_keys = gpu_function(module, "find_best_keys", 0);
    if (may_use(sort, ON_CHIP))
        sort->sort_on_chip = gpu_function(module, "sort_on_chip", tile_shared(sort, true));
    if (may_use(sort, SIFT) || may_use(sort, SPREAD))
        sort->scan_counts = gpu_function(module, "scan_counts", 0);
    if (may_use(sort, SIFT)) {
        sort->sift_digit = gpu_function(module, "sift_digit", 0);
        sort->gather_sifted = gpu_function(module, "gather_sifted", 0);
    }
    if (may_use(sort, SPREAD)) {
        sort->count_digits = gpu_function(module, "count_digits", 0);
        sort->spread_tile = gpu_function(module, "spread_tile", tile_shared(sort, false));
    }
}

// ---- Running ----

static void enqueue_network(const Kernel *kernel, const Call *call) {
    const Sort *sort = kernel->state;
    const int64_t team = power_of_two_above(divide_up(size_in(call, sort->length), sort->parameters[NETWORK_ITEMS]));
    const GpuGrid grid = {.blocks = {divide_up(size_in(call, sort->rows), NETWORK_THREADS / team)},
                          .threads = NETWORK_THREADS,
                          .shared_bytes = network_shared(sort)};
    gpu_launch(kernel, call, sort->sort_short_rows, grid, NULL, 0);
}

static void enqueue_pick(const Kernel *kernel, const Call *call) {
    const Sort *sort = kernel->state;
    const int64_t rows = size_in(call, sort->rows);
    void *best_keys = NULL;
    if (size_in(call, sort->uses[SEGMENTS])) {
        const int64_t segments = rows * divide_up(size_in(call, sort->length), sort->parameters[SEGMENT]);
        const GpuGrid grid = {.blocks = {divide_up(segments, SEGMENT_THREADS / segment_lanes(kernel->group, sort))},
                              .threads = SEGMENT_THREADS};
        best_keys = workspace_at(call, sort->best_keys_at);
        LAUNCH_WITH(kernel, call, sort->find_best_keys, grid, &best_keys);
    }
    const GpuGrid grid = {
        .blocks = {rows}, .threads = sort->parameters[PICK_THREADS], .shared_bytes = pick_shared(sort)};
    LAUNCH_WITH(kernel, call, sort->pick_rows, grid, &best_keys);
}

static List list_in_workspace(const Sort *sort, const Call *call, int which) {
    return (List){workspace_at(call, sort->keys_at[which]), workspace_at(call, sort->positions_at[which]),
                  (uint32_t)size_in(call, sort->listed)};
}

static Counts counts_for(const Sort *sort, const Call *call, const List *list) {
    return (Counts){workspace_at(call, sort->counts_at), workspace_at(call, sort->totals_at),
                    (uint32_t)divide_up(list->length, sort->tile)};
}

static GpuGrid tile_grid(const Sort *sort, const Call *call, int64_t tiles, int shared_bytes) {
    return (GpuGrid){.blocks = {size_in(call, sort->rows) * tiles},
                     .threads = sort->parameters[TILE_THREADS],
                     .shared_bytes = shared_bytes};
}

static void enqueue_scan(const Kernel *kernel, const Call *call, Counts *counts) {
    const Sort *sort = kernel->state;
    const GpuGrid grid = {.blocks = {size_in(call, sort->rows) * RADIX * WARP / SCAN_THREADS}, .threads = SCAN_THREADS};
    LAUNCH_WITH(kernel, call, sort->scan_counts, grid, counts);
}

static List enqueue_sift(const Kernel *kernel, const Call *call, const List *input) {
    const Sort *sort = kernel->state;
    Counts counts = counts_for(sort, call, input);
    void *sieves = workspace_at(call, sort->sieves_at);
    List sifted = list_in_workspace(sort, call, 0);
    const GpuGrid grid = tile_grid(sort, call, counts.tiles, 0);
    for (int shift = (dtype_size(sort->dtype) - 1) * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        LAUNCH_WITH(kernel, call, sort->sift_digit, grid, &counts, &sieves, &shift);
        enqueue_scan(kernel, call, &counts);
    }
    LAUNCH_WITH(kernel, call, sort->gather_sifted, grid, &counts, &sieves, &sifted);
    return sifted;
}

static void enqueue_spread(const Kernel *kernel, const Call *call, List from) {
    const Sort *sort = kernel->state;
    const int digits = dtype_size(sort->dtype);
    Counts counts = counts_for(sort, call, &from);
    for (int digit = 0; digit < digits; digit++) {
        int shift = digit * DIGIT_BITS;
        List to = digit == digits - 1 ? (List){0} : list_in_workspace(sort, call, (digit + 1) % 2);
        LAUNCH_WITH(kernel, call, sort->count_digits, tile_grid(sort, call, counts.tiles, 0), &from, &counts, &shift);
        enqueue_scan(kernel, call, &counts);
        LAUNCH_WITH(kernel, call, sort->spread_tile, tile_grid(sort, call, counts.tiles, tile_shared(sort, false)),
                    &from, &counts, &shift, &to);
        from = to;
    }
}

static void enqueue(const Kernel *kernel, const Call *call) {
    const Sort *sort = kernel->state;
    const int64_t length = size_in(call, sort->length);
    if (length > INT32_MAX)
        fail(KILN_UNSUPPORTED, "a GPU sorts rows of up to %d elements, and this one has %lld; run the model on the CPU",
             INT32_MAX, (long long)length);
    if (size_in(call, sort->uses[NETWORK])) {
        enqueue_network(kernel, call);
    } else if (size_in(call, sort->uses[PICK])) {
        enqueue_pick(kernel, call);
    } else {
        List list = {.length = (uint32_t)length};
        if (size_in(call, sort->uses[SIFT]))
            list = enqueue_sift(kernel, call, &list);
        if (size_in(call, sort->uses[ON_CHIP]))
            LAUNCH_WITH(kernel, call, sort->sort_on_chip, tile_grid(sort, call, 1, tile_shared(sort, true)), &list);
        else
            enqueue_spread(kernel, call, list);
    }
}

static void describe(const Config *config, Text *text) {
    const int32_t *parameters = config->parameters;
    text_format(text, "network to %d", parameters[NETWORK_LIMIT]);
    if (parameters[PICK_CAPACITY])
        text_format(text, ", %d threads pick", parameters[PICK_THREADS]);
    if (parameters[SEGMENT])
        text_format(text, " from segments of %d", parameters[SEGMENT]);
    text_format(text, ", radix tiles of %dx%d", parameters[TILE_THREADS], parameters[TILE_ITEMS]);
}

const Tactic cuda_sort_tactic = {.name = "cuda.sort",
                                 .generic = true,
                                 .propose = propose_generic,
                                 .build = build,
                                 .load = load,
                                 .enqueue = enqueue,
                                 .describe = describe};

const Tactic cuda_tuned_sort_tactic = {.name = "cuda.sort.tuned",
                                       .propose = propose_tuned,
                                       .build = build,
                                       .load = load,
                                       .enqueue = enqueue,
                                       .describe = describe};
