// The tactics of cuda/sort/sort.cu.
#include "cuda/sort/sort.h"

static const char *const method_switches[METHODS] = {"USES_NETWORK", "USES_PICK",    "USES_SEGMENTS",
                                                     "USES_SIFT",    "USES_ON_CHIP", "USES_SPREAD"};

enum { SEGMENT_THREADS = 256, SCAN_THREADS = 128, SIEVE_BYTES = 24, LINE_BYTES = 128 };

// These two are as in the kernels.
typedef struct {
    void *keys, *positions;
    uint32_t length;
} List;

typedef struct {
    void *by_tile, *totals;
    uint32_t tiles;
} Counts;

typedef struct {
    Sort sort;
    Dim best_keys_at, counts_at, totals_at, sieves_at, keys_at[2], positions_at[2]; // in the workspace
    GpuFunction *sort_short_rows, *pick_rows, *find_best_keys, *sort_on_chip, *scan_counts, *count_digits, *spread_tile,
        *sift_digit, *gather_sifted;
} SortState;

static bool may_use(const Sort *sort, SortMethod method) { return !dim_is(sort->uses[method], 0); }

// ---- Building and loading ----

// Rows are read 16 bytes at a time if they all start at a multiple of that.
static int segment_vector(const Group *group, const Sort *sort) {
    return dividing_width(sort->length,
                          (int)min_i64(group->ports[0].alignment, BUFFER_ALIGNMENT) / dtype_size(sort->dtype));
}

static int segment_lanes(const Group *group, const Sort *sort) {
    enum { LEAST_LOADS = 4 };
    const int vector = segment_vector(group, sort);
    const int64_t to_fill_line = LINE_BYTES / (vector * dtype_size(sort->dtype));
    return (int)clamp_i64(min_i64(to_fill_line, sort->config->segment / vector / LEAST_LOADS), 2, WARP);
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

static Bytes build(Device *device, const Group *group, const Config *opaque, Arena *arena) {
    const SortConfig *config = &CONFIG_READ(SortConfig, opaque);
    const Sort sort = sort_of(group, config);
    Prelude prelude = prelude_create(arena, group);
    define_keys(&prelude, &sort);
    prelude_dim(&prelude, "ROWS", sort.rows);
    prelude_dim(&prelude, "LENGTH", sort.length);
    prelude_dim(&prelude, "WANTED", sort.wanted);
    for (SortMethod method = 0; method < METHODS; method++)
        prelude_int(&prelude, method_switches[method], may_use(&sort, method));
    prelude_int(&prelude, "NETWORK_THREADS", NETWORK_THREADS);
    prelude_int(&prelude, "NETWORK_ITEMS", config->network_items);
    prelude_int(&prelude, "PICK_THREADS", config->pick_threads);
    prelude_int(&prelude, "PICK_CAPACITY", config->pick_capacity);
    prelude_int(&prelude, "SEGMENT", max_i64(config->segment, 1));
    prelude_int(&prelude, "SEGMENT_THREADS", SEGMENT_THREADS);
    prelude_int(&prelude, "SEGMENT_VECTOR", segment_vector(group, &sort));
    prelude_int(&prelude, "SEGMENT_LANES", segment_lanes(group, &sort));
    prelude_int(&prelude, "TILE_THREADS", config->tile_threads);
    prelude_int(&prelude, "TILE_ITEMS", config->tile_items);
    prelude_int(&prelude, "SCAN_THREADS", SCAN_THREADS);
    return gpu_compile(device, arena, "sort/sort.cu", prelude.text.data);
}

static void lay_out_workspace(SortState *state, Dim *end) {
    const Sort *sort = &state->sort;
    const Dim *uses = sort->uses;
    const Dim segments = dim_div_up(sort->length, dim_of(max_i64(sort->config->segment, 1)));
    const Dim listing_rows = dim_mul(sort->rows, dim_max(uses[SIFT], uses[SPREAD]));
    const Dim tiles = dim_mul(listing_rows, dim_div_up(sort->length, dim_of(sort->tile)));
    state->best_keys_at =
        workspace_take(end, dim_times(dim_mul(dim_mul(sort->rows, segments), uses[SEGMENTS]), sort->key_bytes));
    state->counts_at = workspace_take(end, dim_times(tiles, RADIX * sizeof(uint32_t)));
    state->totals_at = workspace_take(end, dim_times(listing_rows, RADIX * sizeof(uint32_t)));
    state->sieves_at = workspace_take(end, dim_times(tiles, SIEVE_BYTES));
    for (int i = 0; i < 2; i++) {
        const Dim entries = dim_mul(i == 0 ? listing_rows : dim_mul(sort->rows, uses[SPREAD]), sort->listed);
        state->keys_at[i] = workspace_take(end, dim_times(entries, sort->key_bytes));
        state->positions_at[i] = workspace_take(end, dim_times(entries, sizeof(uint32_t)));
    }
}

static void load(Kernel *kernel, Bytes built) {
    const SortConfig *config = &CONFIG_READ(SortConfig, &kernel->config);
    SortState *state = kernel->state = NEW(kernel->arena, SortState);
    state->sort = sort_of(kernel->group, config);
    const Sort *sort = &state->sort;
    lay_out_workspace(state, &kernel->workspace);
    GpuModule *module = gpu_load(kernel, built);
    if (may_use(sort, NETWORK))
        state->sort_short_rows = gpu_function(module, "sort_short_rows", sort_network_shared(sort));
    if (may_use(sort, PICK))
        state->pick_rows = gpu_function(module, "pick_rows", sort_pick_shared(sort));
    if (may_use(sort, SEGMENTS))
        state->find_best_keys = gpu_function(module, "find_best_keys", 0);
    if (may_use(sort, ON_CHIP))
        state->sort_on_chip = gpu_function(module, "sort_on_chip", sort_tile_shared(sort, true));
    if (may_use(sort, SIFT) || may_use(sort, SPREAD))
        state->scan_counts = gpu_function(module, "scan_counts", 0);
    if (may_use(sort, SIFT)) {
        state->sift_digit = gpu_function(module, "sift_digit", 0);
        state->gather_sifted = gpu_function(module, "gather_sifted", 0);
    }
    if (may_use(sort, SPREAD)) {
        state->count_digits = gpu_function(module, "count_digits", 0);
        state->spread_tile = gpu_function(module, "spread_tile", sort_tile_shared(sort, false));
    }
}

// ---- Running ----

static void enqueue_network(const Kernel *kernel, const KernelArgs *call) {
    const SortState *state = kernel->state;
    const Sort *sort = &state->sort;
    const int64_t team = power_of_two_above(divide_up(size_in(call, sort->length), sort->config->network_items));
    const GpuGrid grid = {.blocks = {divide_up(size_in(call, sort->rows), NETWORK_THREADS / team)},
                          .threads = NETWORK_THREADS,
                          .shared_bytes = sort_network_shared(sort)};
    gpu_launch(kernel, call, state->sort_short_rows, grid, NULL, 0);
}

static void enqueue_pick(const Kernel *kernel, const KernelArgs *call) {
    const SortState *state = kernel->state;
    const Sort *sort = &state->sort;
    const int64_t rows = size_in(call, sort->rows);
    void *best_keys = NULL;
    if (size_in(call, sort->uses[SEGMENTS])) {
        const int64_t segments = rows * divide_up(size_in(call, sort->length), sort->config->segment);
        const GpuGrid grid = {.blocks = {divide_up(segments, SEGMENT_THREADS / segment_lanes(kernel->group, sort))},
                              .threads = SEGMENT_THREADS};
        best_keys = workspace_at(call, state->best_keys_at);
        LAUNCH_WITH(kernel, call, state->find_best_keys, grid, &best_keys);
    }
    const GpuGrid grid = {
        .blocks = {rows}, .threads = sort->config->pick_threads, .shared_bytes = sort_pick_shared(sort)};
    LAUNCH_WITH(kernel, call, state->pick_rows, grid, &best_keys);
}

static List list_in_workspace(const SortState *state, const KernelArgs *call, int which) {
    return (List){workspace_at(call, state->keys_at[which]), workspace_at(call, state->positions_at[which]),
                  (uint32_t)size_in(call, state->sort.listed)};
}

static Counts counts_for(const SortState *state, const KernelArgs *call, const List *list) {
    return (Counts){workspace_at(call, state->counts_at), workspace_at(call, state->totals_at),
                    (uint32_t)divide_up(list->length, state->sort.tile)};
}

static GpuGrid tile_grid(const Sort *sort, const KernelArgs *call, int64_t tiles, int shared_bytes) {
    return (GpuGrid){.blocks = {size_in(call, sort->rows) * tiles},
                     .threads = sort->config->tile_threads,
                     .shared_bytes = shared_bytes};
}

static void enqueue_scan(const Kernel *kernel, const KernelArgs *call, Counts *counts) {
    const SortState *state = kernel->state;
    const Sort *sort = &state->sort;
    const GpuGrid grid = {.blocks = {size_in(call, sort->rows) * RADIX * WARP / SCAN_THREADS}, .threads = SCAN_THREADS};
    LAUNCH_WITH(kernel, call, state->scan_counts, grid, counts);
}

static List enqueue_sift(const Kernel *kernel, const KernelArgs *call, const List *input) {
    const SortState *state = kernel->state;
    const Sort *sort = &state->sort;
    Counts counts = counts_for(state, call, input);
    void *sieves = workspace_at(call, state->sieves_at);
    List sifted = list_in_workspace(state, call, 0);
    const GpuGrid grid = tile_grid(sort, call, counts.tiles, 0);
    for (int shift = (dtype_size(sort->dtype) - 1) * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        LAUNCH_WITH(kernel, call, state->sift_digit, grid, &counts, &sieves, &shift);
        enqueue_scan(kernel, call, &counts);
    }
    LAUNCH_WITH(kernel, call, state->gather_sifted, grid, &counts, &sieves, &sifted);
    return sifted;
}

static void enqueue_spread(const Kernel *kernel, const KernelArgs *call, List from) {
    const SortState *state = kernel->state;
    const Sort *sort = &state->sort;
    const int digits = dtype_size(sort->dtype);
    Counts counts = counts_for(state, call, &from);
    for (int digit = 0; digit < digits; digit++) {
        int shift = digit * DIGIT_BITS;
        List to = digit == digits - 1 ? (List){0} : list_in_workspace(state, call, (digit + 1) % 2);
        LAUNCH_WITH(kernel, call, state->count_digits, tile_grid(sort, call, counts.tiles, 0), &from, &counts, &shift);
        enqueue_scan(kernel, call, &counts);
        LAUNCH_WITH(kernel, call, state->spread_tile,
                    tile_grid(sort, call, counts.tiles, sort_tile_shared(sort, false)), &from, &counts, &shift, &to);
        from = to;
    }
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const SortState *state = kernel->state;
    const Sort *sort = &state->sort;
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
            LAUNCH_WITH(kernel, call, state->sort_on_chip, tile_grid(sort, call, 1, sort_tile_shared(sort, true)),
                        &list);
        else
            enqueue_spread(kernel, call, list);
    }
}

static void describe(const Config *opaque, Text *text) {
    const SortConfig *config = &CONFIG_READ(SortConfig, opaque);
    text_format(text, "network to %d", config->network_limit);
    if (config->pick_capacity)
        text_format(text, ", %d threads pick", config->pick_threads);
    if (config->segment)
        text_format(text, " from segments of %d", config->segment);
    text_format(text, ", radix tiles of %dx%d", config->tile_threads, config->tile_items);
}

const Tactic cuda_sort_generic = {.name = "sort.generic",
                                  .generic = true,
                                  .propose = sort_propose_generic,
                                  .build = build,
                                  .load = load,
                                  .enqueue = enqueue,
                                  .describe = describe};

const Tactic cuda_sort_tuned = {.name = "sort.tuned",
                                .propose = sort_propose_tuned,
                                .build = build,
                                .load = load,
                                .enqueue = enqueue,
                                .describe = describe};
