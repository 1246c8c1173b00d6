#include "cpu/conv/sliding.h"

enum {
    STRIP_ELEMENTS = 8192, // finished together
    MOST_PHASES = 16,
    TASKS_PER_THREAD = 4,
};

typedef struct {
    SlidingSpec spec;
    const Epilogue *epilogue;
    bool is_staged;
    Dim staged_size;
    int64_t runs_at, lines_at, share_size; // in a thread's share, after the epilogue's memory and a strip
} SlidingState;

typedef struct {
    const SlidingState *state;
    const KernelArgs *call;
    Image image;
    ImageAxis along;
    int64_t columns;
    char *shares;
    // Outputs that are `phases` apart meet the same pixels, through taps that are `tap_spacing` apart.
    int64_t phases, tap_spacing;
    int longest_run;
    // A unit is a band of columns in a piece of a line.
    int64_t piece_pixels, pieces, band_columns, bands, units, tasks;
} SlidingWork;

// The outputs that are finished together: a unit, or several whole lines.
typedef struct {
    int64_t line, n_lines, pixel, n_pixels, column, n_columns;
} WindowStrip;

static ptrdiff_t tap_size(const SlidingSpec *spec) { return spec->weights_step * spec->group; }

// How many steps from `start` it takes to reach `position`.
static int64_t steps_to(int64_t position, int64_t start, int64_t step) {
    return position <= start ? 0 : divide_up(position - start, step);
}

// For the outputs of a line from `pixel` on, in its phase. Returns how many there are.
static int64_t find_runs(const SlidingWork *work, int64_t pixel, TapRun *runs) {
    const ImageAxis *along = &work->along;
    const int64_t step = work->phases * along->stride;
    int64_t count = 0;
    for (int64_t remainder = 0; remainder < min_i64(along->taps, work->tap_spacing); remainder++) {
        const int64_t taps = divide_up(along->taps - remainder, work->tap_spacing);
        const int64_t n_runs = divide_up(taps, work->longest_run);
        for (int64_t run = 0; run < n_runs; run++) {
            const int64_t first = share_start(taps, n_runs, run);
            const int64_t tap = remainder + first * work->tap_spacing;
            const int64_t start = pixel * along->stride - along->before + tap * along->dilation;
            runs[count++] = (TapRun){start * along->step, tap * tap_size(&work->state->spec),
                                     (int)(share_start(taps, n_runs, run + 1) - first), steps_to(0, start, step),
                                     steps_to(along->size, start, step)};
        }
    }
    return count;
}

// The lines of the windows that are inside the image, for one line of the output. Returns how many there are.
static int64_t find_lines(const SlidingWork *work, int64_t number, ptrdiff_t (*lines)[2]) {
    const SlidingSpec *spec = &work->state->spec;
    const int last = work->image.rank - 1;
    int64_t at[MAX_RANK];
    image_split(&work->image, 0, last, number, at);
    int64_t count = 0;
    for (int64_t line = 0; line * work->along.taps < spec->geometry.taps; line++)
        if (image_tap(&work->image, last, at, line, &lines[count][0]))
            lines[count++][1] = line * work->along.taps * tap_size(spec);
    return count;
}

static void slide_strip(const SlidingWork *work, Finisher *finisher, WindowStrip strip, char *memory) {
    const SlidingState *state = work->state;
    const SlidingSpec *spec = &state->spec;
    const ImageAxis *along = &work->along;
    const Rows sums = {memory + epilogue_memory(state->epilogue), strip.n_columns * WORD};
    const Tile tile = {strip.line * along->positions + strip.pixel, strip.column, strip.n_lines * strip.n_pixels,
                       strip.n_columns};
    TapRun *runs = (TapRun *)(memory + state->runs_at);
    ptrdiff_t(*lines)[2] = (void *)(memory + state->lines_at);
    SlidingWindow window = {
        .pixels = {work->image.data + strip.column / spec->multiplier * WORD,
                   work->phases * along->stride * along->step},
        .lines = lines,
        .runs = runs,
        .tap_step = work->tap_spacing * tap_size(spec),
        .columns = strip.n_columns,
        .multiplier = spec->multiplier,
        .phase = strip.column % spec->multiplier,
    };
    if (spec->weights_step)
        window.weights = rows_at((Rows){work->call->ports[spec->weights_port], spec->weights_step}, 0, strip.column);
    for (int64_t phase = 0; phase < min_i64(work->phases, strip.n_pixels); phase++) {
        window.n_runs = find_runs(work, strip.pixel + phase, runs);
        window.count = divide_up(strip.n_pixels - phase, work->phases);
        for (int64_t line = 0; line < strip.n_lines; line++) {
            window.n_lines = find_lines(work, strip.line + line, lines);
            window.finish = finisher_at(finisher, tile.row, tile.column, sums);
            finish_move(&window.finish, line * strip.n_pixels + phase, 0);
            window.finish.addend.step *= work->phases;
            window.finish.out.step *= work->phases;
            spec->routine(&window);
        }
    }
    finisher_complete(finisher, tile, sums);
}

static void units_task(void *argument, int64_t task, int worker) {
    const SlidingWork *work = argument;
    const int64_t positions = work->along.positions, columns = work->columns;
    char *memory = work->shares + worker * work->state->share_size;
    Finisher finisher;
    finisher_start(&finisher, work->state->epilogue, work->call, memory, 0);
    const int64_t most_lines = work->pieces * work->bands > 1 ? 1 : STRIP_ELEMENTS / (positions * columns);
    const int64_t end = share_start(work->units, work->tasks, task + 1);
    for (int64_t unit = share_start(work->units, work->tasks, task); unit < end && !is_cancelled(work->call);
         unit += most_lines) {
        const int64_t pixel = unit / work->bands % work->pieces * work->piece_pixels;
        const int64_t column = unit % work->bands * work->band_columns;
        const WindowStrip strip = {unit / work->bands / work->pieces,
                                   min_i64(most_lines, end - unit),
                                   pixel,
                                   min_i64(work->piece_pixels, positions - pixel),
                                   column,
                                   min_i64(work->band_columns, columns - column)};
        slide_strip(work, &finisher, strip, memory);
    }
}

// Outputs share their loads only where each phase has enough of them to fill most of a tile.
static void choose_phases(SlidingWork *work) {
    const ImageAxis *along = &work->along;
    int64_t divisor = along->stride;
    for (int64_t rest = along->dilation; rest;) {
        const int64_t next = divisor % rest;
        divisor = rest;
        rest = next;
    }
    const int64_t phases = along->dilation / divisor;
    const bool shares = phases == 1 || (phases <= MOST_PHASES && along->positions > phases * WINDOW_TILE / 2);
    work->phases = shares ? phases : 1;
    work->tap_spacing = shares ? along->stride / divisor : 1;
    work->longest_run = shares ? work->state->spec.longest_run : 1;
}

static void divide_work(SlidingWork *work, int64_t lines, int threads) {
    enum { LINE_COLUMNS = CACHE_LINE / WORD };
    const int64_t positions = work->along.positions, columns = work->columns;
    const int64_t tile_pixels = work->phases * WINDOW_TILE;
    const int64_t wanted_units = threads > 1 ? threads * TASKS_PER_THREAD : 1;
    const int64_t widest = STRIP_ELEMENTS / tile_pixels / LINE_COLUMNS * LINE_COLUMNS;
    const bool has_few = lines * divide_up(positions, tile_pixels) < wanted_units;
    const int64_t bands = max_i64(divide_up(columns, widest), has_few ? threads : 1);
    work->band_columns = min_i64(columns, round_up(divide_up(columns, bands), LINE_COLUMNS));
    work->bands = divide_up(columns, work->band_columns);
    work->piece_pixels = min_i64(STRIP_ELEMENTS / work->band_columns / tile_pixels * tile_pixels,
                                 round_up(divide_up(positions, divide_up(wanted_units, lines)), tile_pixels));
    work->pieces = divide_up(positions, work->piece_pixels);
    work->units = lines * work->pieces * work->bands;
    work->tasks = min_i64(work->units, wanted_units);
}

static double time_of(const Routines *routines, const SlidingSpec *spec, double pixels, int64_t columns) {
    const int loads_and_stores = 6;
    const double vectors = pixels * (double)divide_up(columns, routines->lanes);
    return vectors * (double)(spec->geometry.taps * spec->group + loads_and_stores) * VECTOR_NS;
}

double sliding_ns(const Routines *routines, const SlidingSpec *spec) {
    return time_of(routines, spec, (double)dim_typical(geometry_positions(&spec->geometry, 0)),
                   dim_typical(spec->geometry.columns));
}

void sliding_enqueue(const Kernel *kernel, const KernelArgs *call) {
    const SlidingState *state = kernel->state;
    const Routines *routines = routines_of(kernel->device);
    SlidingWork work = {state, call, .columns = evaluate(call, state->spec.geometry.columns)};
    Image *image = &work.image;
    image_of(&state->spec.geometry, call, image);
    char *memory = workspace_share(call, 0, 0);
    const Arithmetic floats = float_arithmetic(routines);
    if (state->is_staged)
        image_stage(image, &state->spec.geometry, &floats, kernel->device, memory);
    work.shares = memory + round_up(evaluate(call, state->staged_size), CACHE_LINE);
    // A signal that is written as an image one pixel wide slides along its length.
    for (const ImageAxis *last = &image->lines[image->rank - 1];
         image->rank > 1 && last->positions == 1 && last->size && last->taps == 1 && !last->before; last--)
        image->rank--;
    work.along = image->lines[image->rank - 1];
    int64_t lines = 1;
    for (int axis = 0; axis < image->rank - 1; axis++)
        lines *= image->lines[axis].positions;
    const double pixels = (double)(lines * work.along.positions);
    const int threads = threads_for(kernel->device, time_of(routines, &state->spec, pixels, work.columns));
    choose_phases(&work);
    divide_work(&work, lines, threads);
    parallel_for(threads, work.tasks, units_task, &work);
}

void sliding_load(Kernel *kernel, const SlidingSpec *spec) {
    SlidingState *state = kernel->state = NEW(kernel->arena, SlidingState);
    state->spec = *spec;
    const Geometry *geometry = &state->spec.geometry;
    const Results results = geometry_results(geometry, KILN_FLOAT32);
    state->epilogue = epilogue_create(kernel, &results);
    state->is_staged = geometry->dtype != KILN_FLOAT32;
    const Arithmetic floats = float_arithmetic(routines_of(kernel->device));
    state->staged_size = state->is_staged ? staged_size(geometry, &floats) : dim_of(0);
    state->runs_at = (int64_t)epilogue_memory(state->epilogue) + STRIP_ELEMENTS * WORD;
    state->lines_at = state->runs_at + geometry->taps * (int64_t)sizeof(TapRun);
    state->share_size = round_up(state->lines_at + geometry->taps * (int64_t)sizeof(ptrdiff_t[2]), CACHE_LINE);
    kernel->workspace = dim_add(dim_plus(state->staged_size, CACHE_LINE),
                                workspace_of_shares(dim_of(kernel->device->threads), dim_of(state->share_size)));
}
