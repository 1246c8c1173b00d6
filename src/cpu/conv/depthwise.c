// Depthwise convolution of any rank, with the channels along the vectors. Taps in the padding are left out.
#include "cpu/gemm/geometry.h"

enum {
    STRIP_ELEMENTS = 4096, // finished together
    WIDEST_STRIP = 128,
    MAX_LINES = 256, // of a window
    // Up to this many products of bytes add up exactly in a float.
    MAX_INTEGER_TAPS = (1 << 24) / (UINT8_MAX * UINT8_MAX),
    TASKS_PER_THREAD = 4,
};

typedef struct {
    Geometry geometry; // as one group
    const Epilogue *epilogue;
    int weights_port;
    bool is_staged;
    Dim pixels;
    Dim staged_size;
    int64_t weights_step, share_size;
} DepthwiseState;

typedef struct {
    const DepthwiseState *state;
    const Routines *routines;
    const KernelArgs *call;
    Image image;
    char *shares;
    int64_t pixels, tasks;
    int64_t strip_pixels, strip_columns;
    int64_t inner_end; // from this position on, windows pass the end of a line
} DepthwiseWork;

// The lines of the windows that are inside the image, for one line of the output.
typedef struct {
    ptrdiff_t lines[MAX_LINES][2];
    int64_t n_lines;
} Windows;

static void find_lines(const DepthwiseWork *run, int64_t number, ptrdiff_t weights_step, Windows *windows) {
    const Image *image = &run->image;
    const int last = image->rank - 1;
    const int64_t taps = image->lines[last].taps;
    int64_t at[MAX_RANK];
    image_split(image, 0, last, number, at);
    windows->n_lines = 0;
    for (int64_t line = 0; line * taps < run->state->geometry.taps; line++)
        if (image_tap(image, last, at, line, &windows->lines[windows->n_lines][0]))
            windows->lines[windows->n_lines++][1] = line * taps * weights_step;
}

// Positions `first` to below `end` of a line. `whole` has the line's start, and the Finish of the first position.
static void convolve_line(const DepthwiseWork *run, const DepthwiseRun *whole, int64_t first, int64_t end) {
    const ImageAxis *line = &run->image.lines[run->image.rank - 1];
    DepthwiseRun piece = *whole;
    for (int64_t position = first; position < end; position += piece.count) {
        const int64_t corner = position * line->stride - line->before;
        int64_t first_tap = 0;
        int64_t end_tap = line->taps;
        while (first_tap < end_tap && corner + first_tap * line->dilation < 0)
            first_tap++;
        while (first_tap < end_tap && corner + (end_tap - 1) * line->dilation >= line->size)
            end_tap--;
        piece.count = end_tap - first_tap == line->taps ? min_i64(end, run->inner_end) - position : 1;
        piece.pixels.data = whole->pixels.data + (corner + first_tap * line->dilation) * line->step;
        piece.weights = rows_at(whole->weights, first_tap, 0);
        piece.taps = end_tap - first_tap;
        run->routines->depthwise(&piece);
        finish_move(&piece.finish, piece.count, 0);
    }
}

static void convolve_strip(const DepthwiseWork *run, Finisher *finisher, Tile tile, Rows sums) {
    const Image *image = &run->image;
    const ImageAxis *along = &image->lines[image->rank - 1];
    const DepthwiseState *state = run->state;
    Windows windows;
    DepthwiseRun whole = {
        .pixels = {image->data + tile.column * WORD, along->stride * along->step},
        .lines = windows.lines,
        .tap_step = along->dilation * along->step,
        .weights = rows_at((Rows){run->call->ports[state->weights_port], state->weights_step}, 0, tile.column),
        .columns = tile.columns,
        .finish = finisher_at(finisher, tile.row, tile.column, sums),
    };
    int64_t line = tile.row / along->positions;
    for (int64_t first = tile.row % along->positions, left = tile.rows; left > 0; line++, first = 0) {
        const int64_t count = min_i64(left, along->positions - first);
        find_lines(run, line, whole.weights.step, &windows);
        whole.n_lines = windows.n_lines;
        convolve_line(run, &whole, first, first + count);
        finish_move(&whole.finish, count, 0);
        left -= count;
    }
    finisher_complete(finisher, tile, sums);
}

static void strips_task(void *argument, int64_t task, int worker) {
    const DepthwiseWork *run = argument;
    const DepthwiseState *state = run->state;
    const int64_t width = run->strip_columns;
    const int64_t bands = divide_up(run->image.channels, width);
    const int64_t count = divide_up(run->pixels, run->strip_pixels) * bands;
    char *memory = run->shares + worker * state->share_size;
    Finisher finisher;
    finisher_start(&finisher, state->epilogue, run->call, memory, 0);
    const int64_t end = share_start(count, run->tasks, task + 1);
    for (int64_t i = share_start(count, run->tasks, task); i < end && !is_cancelled(run->call); i++) {
        const int64_t row = i / bands * run->strip_pixels;
        const int64_t column = i % bands * width;
        const Tile tile = {row, column, min_i64(run->strip_pixels, run->pixels - row),
                           min_i64(width, run->image.channels - column)};
        convolve_strip(run, &finisher, tile, (Rows){memory + epilogue_memory(state->epilogue), tile.columns * WORD});
    }
}

static double vector_operations(const Routines *routines, int64_t pixels, int64_t channels, int64_t taps) {
    const int loads_per_tap = 3;
    return (double)pixels * (double)divide_up(channels, routines->lanes) * (double)(taps * loads_per_tap);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const DepthwiseState *state = kernel->state;
    DepthwiseWork run = {state, routines_of(kernel->device), call, .pixels = evaluate(call, state->pixels)};
    image_of(&state->geometry, call, &run.image);
    char *memory = workspace_share(call, 0, 0);
    const Arithmetic floats = float_arithmetic(run.routines);
    if (state->is_staged)
        image_stage(&run.image, &state->geometry, &floats, kernel->device, memory);
    run.shares = memory + round_up(evaluate(call, state->staged_size), CACHE_LINE);
    const ImageAxis *line = &run.image.lines[run.image.rank - 1];
    run.inner_end = (line->size + line->before - (line->taps - 1) * line->dilation - 1) / line->stride + 1;
    run.strip_columns = min_i64(run.image.channels, WIDEST_STRIP);
    run.strip_pixels = STRIP_ELEMENTS / run.strip_columns / DEPTHWISE_ROWS * DEPTHWISE_ROWS;
    const int threads =
        threads_for(kernel->device,
                    vector_operations(run.routines, run.pixels, run.image.channels, state->geometry.taps) * VECTOR_NS);
    run.tasks = threads > 1 ? threads * TASKS_PER_THREAD : 1;
    parallel_for(threads, run.tasks, strips_task, &run);
}

static void pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    const DepthwiseState *state = kernel->state;
    const DType dtype = kernel->group->ports[port].node->dtype;
    const StridedBlock weights = {(char *)dense, state->geometry.taps * dtype_size(dtype), dtype_size(dtype)};
    const Arithmetic floats = float_arithmetic(routines_of(kernel->device));
    pack_panel(&floats, (Rows){packed, state->weights_step}, weights, dtype, state->geometry.channels.constant,
               state->geometry.taps);
}

static void load(Kernel *kernel, Bytes built) {
    (void)built;
    const Routines *routines = routines_of(kernel->device);
    DepthwiseState *state = NEW(kernel->arena, DepthwiseState);
    Geometry *geometry = &state->geometry;
    *geometry = geometry_of(kernel->group);
    geometry->channels = geometry->columns = dim_of(geometry->groups);
    geometry->groups = 1;
    const Results results = geometry_results(geometry, KILN_FLOAT32);
    state->epilogue = epilogue_create(kernel, &results);
    state->pixels = results.rows;
    state->weights_port = operand_view(kernel->group, 1).port;
    state->is_staged = geometry->dtype != KILN_FLOAT32;
    const Arithmetic floats = float_arithmetic(routines);
    state->staged_size = state->is_staged ? staged_size(geometry, &floats) : dim_of(0);
    state->share_size = (int64_t)epilogue_memory(state->epilogue) + STRIP_ELEMENTS * WORD;
    state->weights_step = round_up(geometry->channels.constant, routines->lanes) * WORD;
    kernel->state = state;
    kernel->packings[state->weights_port] =
        (Packing){(size_t)(state->weights_step * geometry->taps), DIGEST_OF(kernel->tactic->name, geometry->taps)};
    kernel->workspace = dim_add(dim_plus(state->staged_size, CACHE_LINE),
                                workspace_of_shares(dim_of(kernel->device->threads), dim_of(state->share_size)));
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    Arithmetic arithmetic;
    if (group->kind != GROUP_CONV || group->anchor->attrs.gemm.transposed || !can_pack_ahead(group, 1) ||
        !arithmetic_for(routines_of(device), group->anchor->in[0]->dtype, group->anchor->in[1]->dtype, &arithmetic))
        return;
    const Geometry geometry = geometry_of(group);
    if (!dim_is(geometry.channels, 1) || !dim_is(geometry.columns, 1) ||
        geometry.taps / geometry.axes[geometry.rank - 1].taps > MAX_LINES ||
        (arithmetic.per_word > 1 && geometry.taps > MAX_INTEGER_TAPS))
        return;
    propose_time(proposals, vector_operations(arithmetic.routines, dim_typical(geometry_positions(&geometry, 0)),
                                              geometry.groups, geometry.taps) *
                                VECTOR_NS);
}

const Tactic cpu_depthwise = {.name = "depthwise", .propose = propose, .load = load, .pack = pack, .enqueue = enqueue};
