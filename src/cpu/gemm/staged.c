// Matmul and convolution of bytes or bfloat16 with constant weights, by StagedRoutines.
//
// A task is one block of rows by one band of columns. Its thread stages the block, window after window, and keeps it
// while its next tasks are other bands. So threads never wait for each other, and no copy of the whole image is made.
// Each sum runs over the whole depth at once, however the work is divided.
#include "cpu/gemm/geometry.h"

enum {
    BAND_COLUMNS = 128,    // at most, in a task
    STRIP_ELEMENTS = 2048, // of the sums that are finished together, unless one tile has more
    MAX_BLOCK_ROWS = 512,
    STAGED_SHARE_OF_CACHE = 2,
    BAND_SHARE_OF_CACHE = 8,
    TASKS_PER_THREAD = 3,
    DEEPEST = 1 << 20, // in bytes; a thread's staged rows would be too large
    NO_BLOCK = -1,
};

// For each word of a row.
static const double GATHER_NS = 0.04, ANALYSIS_NS = 0.4;

typedef struct {
    Geometry geometry;
    const StagedRoutines *routines;
    const Epilogue *epilogue;
    int weights_port;
    int64_t columns, row_size; // of one group; the bytes of a window
    StagedWeights weights;     // without their addresses
    int64_t panels_size, matrix_size;
    ptrdiff_t row_step;              // of the gathered rows
    int64_t analysis_size;           // of a tile, or 0
    int64_t most_tiles, most_panels; // in a block, and in a band
    // A thread's share has the number of the block that it holds, the epilogue's memory, and then these.
    int64_t sums_at, gathered_at, staged_at, share_size;
} StagedState;

static StagedWeights weights_at(const StagedState *state, const void *packed, int64_t group) {
    StagedWeights weights = state->weights;
    weights.panels = (char *)packed + group * state->matrix_size;
    weights.notes = weights.panels + state->panels_size;
    return weights;
}

static void pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    (void)port;
    const StagedState *state = kernel->state;
    for (int64_t group = 0; group < state->geometry.groups; group++) {
        const StagedWeights weights = weights_at(state, packed, group);
        const Rows from = {(char *)dense + group * state->columns * state->row_size, state->row_size};
        pack_words(routines_of(kernel->device), state->routines, &weights, from, state->columns, state->row_size);
        memset(weights.notes, 0, (size_t)(state->matrix_size - state->panels_size));
        if (state->routines->annotate)
            state->routines->annotate(&weights);
    }
}

// ---- Staging operand A ----

typedef struct {
    const StagedState *state;
    const KernelArgs *call;
    Image image;
    Rows in_place; // if not NULL, whole tiles need no staging, and are read from here
    int threads;
    int64_t rows, tiles, panels;
    int64_t blocks, bands; // in each group
    int64_t tasks;
} StagedRun;

// The rows where they lie, if they are whole cache lines and evenly spaced.
static Rows rows_in_place(const StagedRun *run) {
    const StagedState *state = run->state;
    const Image *image = &run->image;
    Rows rows = {image->data};
    int64_t inner = 1;
    for (int axis = image->rank - 1; axis >= 0; axis--) {
        const ImageAxis *line = &image->lines[axis];
        const ptrdiff_t step = line->step * line->stride;
        rows.step = inner == 1 ? step : rows.step;
        if (line->taps > 1 || line->before || (line->positions - 1) * line->stride >= line->size ||
            (line->positions > 1 && step != inner * rows.step))
            return (Rows){0};
        inner *= line->positions;
    }
    const bool are_lines = ((uintptr_t)rows.data | (uintptr_t)rows.step | (uintptr_t)state->row_size) % CACHE_LINE == 0;
    return are_lines && !state->routines->analyze ? rows : (Rows){0};
}

// One line of a window, which starts at this position of a line of the image.
static void gather_line(char *to, const char *pixels, const ImageAxis *along, int64_t start, int64_t pixel_size) {
    if (along->step * along->dilation == pixel_size && start >= 0 &&
        start + (along->taps - 1) * along->dilation < along->size) {
        memcpy(to, pixels + start * along->step, (size_t)(along->taps * pixel_size));
        return;
    }
    for (int64_t tap = 0; tap < along->taps; tap++, to += pixel_size, start += along->dilation) {
        if (start >= 0 && start < along->size)
            memcpy(to, pixels + start * along->step, (size_t)pixel_size);
        else
            memset(to, 0, (size_t)pixel_size);
    }
}

static void gather_rows(const StagedRun *run, int64_t group, int64_t first, int64_t count, char *to) {
    const StagedState *state = run->state;
    const Image *image = &run->image;
    const int last = image->rank - 1;
    const ImageAxis *along = &image->lines[last];
    const int64_t pixel_size = image->channels * image->channel_step, line_size = along->taps * pixel_size;
    const int64_t lines = state->geometry.taps / along->taps;
    int64_t at[MAX_RANK];
    image_split(image, 0, image->rank, first, at);
    for (int64_t row = 0; row < count; row++, to += state->row_step) {
        if (state->row_size % CACHE_LINE)
            memset(to + state->row_size / CACHE_LINE * CACHE_LINE, 0, CACHE_LINE);
        for (int64_t line = 0; line < lines; line++) {
            ptrdiff_t offset;
            if (image_tap(image, last, at, line, &offset))
                gather_line(to + line * line_size, image->data + group * image->group_step + offset, along,
                            at[last] * along->stride - along->before, pixel_size);
            else
                memset(to + line * line_size, 0, (size_t)line_size);
        }
        for (int axis = last; axis >= 0 && ++at[axis] == image->lines[axis].positions; axis--)
            at[axis] = 0;
    }
}

static bool is_signed(const StagedState *state) { return state->geometry.dtype == KILN_INT8; }

static void stage_rows(const StagedRun *run, const StagedWeights *weights, int64_t group, int64_t first, int64_t count,
                       char *share) {
    const StagedState *state = run->state;
    const StagedRoutines *routines = state->routines;
    char *to = share + state->staged_at;
    if (!routines->analyze) {
        gather_rows(run, group, first, count, to);
        return;
    }
    const Rows gathered = {share + state->gathered_at, state->row_step};
    for (int64_t row = 0; row < count; row += routines->tile_rows, to += state->analysis_size) {
        const int64_t rows = min_i64(routines->tile_rows, count - row);
        gather_rows(run, group, first + row, rows, gathered.data);
        routines->analyze(weights, to, gathered, rows, is_signed(state));
    }
}

static int64_t *held_block(const StagedRun *run, int worker) {
    return (int64_t *)workspace_share(run->call, run->state->share_size, worker);
}

// Operand A of a task, as StagedGemm takes it.
static Rows left_of(const StagedRun *run, const StagedWeights *weights, int64_t block, Tile area, int worker) {
    const StagedState *state = run->state;
    const int64_t group = block / run->blocks;
    if (run->in_place.data && area.rows % state->routines->tile_rows == 0)
        return (Rows){rows_at(run->in_place, area.row, 0).data + group * run->image.group_step, run->in_place.step};
    char *share = workspace_share(run->call, state->share_size, worker);
    if (*held_block(run, worker) != block)
        stage_rows(run, weights, group, area.row, area.rows, share);
    *held_block(run, worker) = block;
    return (Rows){share + state->staged_at, state->routines->analyze ? state->analysis_size : state->row_step};
}

// ---- Multiplying ----

// Its columns are whole panels.
static Tile area_of(const StagedRun *run, int64_t task) {
    const StagedRoutines *routines = run->state->routines;
    const int64_t band = task % run->bands, block = task / run->bands % run->blocks;
    const int64_t row = share_start(run->tiles, run->blocks, block) * routines->tile_rows;
    const int64_t column = share_start(run->panels, run->bands, band) * routines->panel_width;
    return (Tile){row, column,
                  min_i64(run->rows, share_start(run->tiles, run->blocks, block + 1) * routines->tile_rows) - row,
                  share_start(run->panels, run->bands, band + 1) * routines->panel_width - column};
}

static StagedWeights weights_of(const StagedRun *run, int64_t task) {
    return weights_at(run->state, run->call->ports[run->state->weights_port], task / run->bands / run->blocks);
}

// The panels of the task that this thread will most likely do next.
static Bytes next_panels(const StagedRun *run, int64_t task, int worker) {
    const int64_t next = task + 1, column_size = run->state->weights.words * WORD;
    if (next == run->tasks || next == share_start(run->tasks, run->threads, worker + 1))
        return (Bytes){run->call->ports[run->state->weights_port], 0};
    const Tile area = area_of(run, next);
    return (Bytes){weights_of(run, next).panels + area.column * column_size, (size_t)(area.columns * column_size)};
}

static void product_task(void *argument, int64_t task, int worker) {
    const StagedRun *run = argument;
    const StagedState *state = run->state;
    const StagedRoutines *routines = state->routines;
    if (is_cancelled(run->call))
        return;
    const int64_t block = task / run->bands;
    const Tile area = area_of(run, task);
    const StagedWeights weights = weights_of(run, task);
    char *share = workspace_share(run->call, state->share_size, worker);
    StagedGemm gemm = {.left = left_of(run, &weights, block, area, worker),
                       .left_is_signed = is_signed(state),
                       .weights = &weights,
                       .words = weights.words,
                       .column = area.column,
                       .columns = area.columns,
                       .sums = {share + state->sums_at, area.columns * WORD}};
    const int64_t strip_tiles = max_i64(1, STRIP_ELEMENTS / area.columns / routines->tile_rows);
    const int64_t strip = strip_tiles * routines->tile_rows;
    const Bytes next = next_panels(run, task, worker);
    const int64_t fetched_by_row = (int64_t)next.size / area.rows;
    Finisher finisher;
    finisher_start(&finisher, state->epilogue, run->call, share + CACHE_LINE, block / run->blocks);
    if (routines->begin)
        routines->begin();
    for (int64_t row = 0; row < area.rows; row += strip) {
        gemm.rows = min_i64(strip, area.rows - row);
        gemm.weight_prefetch =
            (Bytes){(const char *)next.data + row * fetched_by_row, (size_t)(gemm.rows * fetched_by_row)};
        routines->multiply(&gemm);
        const Tile done = {area.row + row, area.column, gemm.rows, min_i64(area.columns, state->columns - area.column)};
        finisher_complete(&finisher, done, gemm.sums);
        gemm.left = rows_at(gemm.left, routines->analyze ? strip_tiles : strip, 0);
    }
    if (routines->end)
        routines->end();
}

static double staging_ns(const StagedRoutines *routines) { return GATHER_NS + (routines->analyze ? ANALYSIS_NS : 0); }

// For one word of depth. A thread reads the weights once for each block that it has a part in. Where threads share a
// block, each stages it, and the next layer has to fetch its rows from several cores.
static double thread_ns(const StagedRun *run, int64_t blocks) {
    const StagedRoutines *routines = run->state->routines;
    const int64_t all = blocks * run->state->geometry.groups;
    const double rows = (double)min_i64(run->rows, divide_up(run->tiles, blocks) * routines->tile_rows);
    const double panels = (double)divide_up(all * run->panels, run->threads);
    const double met = (double)(divide_up(all, run->threads) + (all % run->threads && run->threads % all));
    const double panel_row_ns = routines->panel_width * WORD * MEMORY_NS;
    const double crossing_ns = all < run->threads ? rows * panel_row_ns / (double)run->state->weights.words : 0;
    return panels * (fmax(rows * routines->word_ns, panel_row_ns) + crossing_ns) +
           met * rows * (staging_ns(routines) + WORD * MEMORY_NS);
}

static void divide_work(StagedRun *run) {
    const int64_t fewest = divide_up(run->tiles, run->state->most_tiles);
    run->blocks = fewest;
    for (int64_t blocks = fewest + 1; blocks <= min_i64(run->tiles, round_up(fewest, run->threads)); blocks++)
        if (thread_ns(run, blocks) < thread_ns(run, run->blocks))
            run->blocks = blocks;
    const int64_t all = run->blocks * run->state->geometry.groups;
    run->bands = divide_up(run->panels, run->state->most_panels);
    if (run->threads > 1 && all * run->bands < run->threads * TASKS_PER_THREAD)
        run->bands = divide_up(run->threads * TASKS_PER_THREAD, all);
    run->bands = min_i64(run->bands, run->panels);
    run->tasks = all * run->bands;
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const StagedState *state = kernel->state;
    const StagedRoutines *routines = state->routines;
    StagedRun run = {state, call, .rows = 1, .panels = state->weights.columns / routines->panel_width};
    image_of(&state->geometry, call, &run.image);
    for (int axis = 0; axis < run.image.rank; axis++)
        run.rows *= run.image.lines[axis].positions;
    run.in_place = rows_in_place(&run);
    run.tiles = divide_up(run.rows, routines->tile_rows);
    const double panel_words = (double)(state->geometry.groups * run.panels * state->weights.words);
    run.threads = threads_for(kernel->device, panel_words * ((double)run.rows * routines->word_ns +
                                                             routines->panel_width * WORD * MEMORY_NS));
    divide_work(&run);
    for (int worker = 0; worker < run.threads; worker++)
        *held_block(&run, worker) = NO_BLOCK;
    parallel_for(run.threads, run.tasks, product_task, &run);
}

// ---- Planning ----

static void place_element(const void *argument, Formula *formula, Dim plane, Dim row, Dim column, Dim *at) {
    (void)argument, (void)formula, (void)plane;
    at[0] = row;
    at[1] = column;
}

// Sets what both proposing and loading need. False if the tactic does not apply.
static bool read_product(const Device *device, const Group *group, StagedState *state) {
    if (!group_is_gemm(group))
        return false;
    const Node *node = group->anchor, *weights = node->in[1];
    if (node->attrs.gemm.transposed || node->attrs.gemm.is_tied || (node->op == OP_MATMUL && node->shape.rank != 2) ||
        weights->op != OP_INPUT || !can_pack_ahead(group, 1) || !shape_is_static(&weights->shape) ||
        !port_is_dense(&group->ports[weights->attrs.index]))
        return false;
    const Geometry *geometry = &state->geometry;
    state->geometry = geometry_of(group);
    state->weights_port = weights->attrs.index;
    state->columns = geometry->columns.constant;
    state->row_size = geometry->taps * geometry->channels.constant * dtype_size(weights->dtype);
    if (!dim_is(geometry->channel_step, 1) || !state->columns || !state->row_size || state->row_size > DEEPEST)
        return false;
    state->routines = staged_routines_for(routines_of(device), geometry->dtype, weights->dtype);
    if (state->routines)
        state->weights = staged_weights(state->routines, NULL, state->columns, state->row_size);
    return state->routines;
}

static void load(Kernel *kernel, Bytes built) {
    (void)built;
    StagedState *state = kernel->state = NEW(kernel->arena, StagedState);
    if (!read_product(kernel->device, kernel->group, state))
        fail(KILN_UNSUPPORTED, "this processor has no instructions for gemm.staged");
    const Geometry *geometry = &state->geometry;
    const StagedRoutines *routines = state->routines;
    const int64_t words = state->weights.words, columns = state->weights.columns;
    state->panels_size = words * columns * WORD;
    state->matrix_size =
        round_up(state->panels_size + (routines->annotate ? routines->notes_size(words, columns) : 0), CACHE_LINE);
    Key format = {0};
    KEY_PUT(&format, routines->panel_width, words, geometry->groups, routines->annotate != NULL);
    kernel->packings[state->weights_port] =
        (Packing){(size_t)(geometry->groups * state->matrix_size), key_digest(&format)};

    const DType sums = dtype_accumulator(geometry->dtype);
    Results results = geometry->node->op == OP_CONV ? geometry_results(geometry, sums)
                                                    : (Results){dim_of(1), geometry_positions(geometry, 0),
                                                                geometry->columns, sums, place_element};
    results.takes_finish = false;
    state->epilogue = epilogue_create(kernel, &results);

    state->row_step = staged_row_step(state->row_size);
    const int64_t gathered_size = routines->tile_rows * state->row_step;
    state->analysis_size = routines->analyze ? routines->analysis_size(words) : 0;
    const int64_t fitting = cache_size_of(kernel->device) / STAGED_SHARE_OF_CACHE / state->row_step;
    const int64_t most_rows = min_i64(MAX_BLOCK_ROWS, dim_upper_bound(results.rows));
    state->most_tiles = max_i64(1, min_i64(fitting / routines->tile_rows, divide_up(most_rows, routines->tile_rows)));
    const int64_t band_columns = cache_size_of(kernel->device) / BAND_SHARE_OF_CACHE / (words * WORD);
    state->most_panels = max_i64(1, min_i64(BAND_COLUMNS, band_columns) / routines->panel_width);
    state->sums_at = CACHE_LINE + (int64_t)epilogue_memory(state->epilogue);
    state->gathered_at = state->sums_at + max_i64(STRIP_ELEMENTS, routines->tile_rows * BAND_COLUMNS) * WORD;
    state->staged_at = state->gathered_at + (routines->analyze ? gathered_size : 0);
    state->share_size =
        state->staged_at + state->most_tiles * (routines->analyze ? state->analysis_size : gathered_size);
    kernel->workspace = workspace_of_shares(dim_of(kernel->device->threads), dim_of(state->share_size));
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    StagedState state;
    if (!read_product(device, group, &state))
        return;
    const StagedRoutines *routines = state.routines;
    const double line_ns = 4;
    const Geometry *geometry = &state.geometry;
    const int64_t panels = state.weights.columns / routines->panel_width;
    const int64_t lines = geometry->taps / geometry->axes[geometry->rank - 1].taps;
    const double row_ns = (double)state.weights.words * ((double)panels * routines->word_ns + staging_ns(routines)) +
                          (double)lines * line_ns;
    propose_time(proposals, (double)(geometry->groups * dim_typical(geometry_positions(geometry, 0))) * row_ns);
}

const Tactic cpu_gemm_staged = {
    .name = "gemm.staged", .propose = propose, .load = load, .pack = pack, .enqueue = enqueue};
