// Matmul and direct convolution, of floats or bytes, as products of rows with packed panels.
//
// A convolution's rows are never gathered: the kernel reads each line of a window where it lies. Its groups are side by
// side, as panels that read different channels.
#include "cpu/gemm/geometry.h"

enum {
    MAX_BLOCK_ROWS = 384,
    SHORT_BLOCK_ROWS = 96,       // for weights that stay in the cache anyway
    SHORT_BLOCK_SIZE = 64 << 10, // but a block of short rows has this many bytes, to be worth starting
    BAND_COLUMNS = 128, // are finished together, so that the epilogue's loops are long and write whole stretches
    MOST_CUTS = 16,
    TASKS_PER_THREAD = 4,
    PANEL_SHARE_OF_CACHE = 4,
    WEIGHTS_PER_RESULT = 8, // bytes of weights that come as quickly as one byte that another core wrote
    // Padding is left out tap by tap if there are few of them, each with enough channels. Otherwise it is staged.
    MOST_SEPARATE_TAPS = 49,
    FEWEST_SEPARATE_CHANNELS = 8,
};

typedef struct {
    Geometry geometry, joined; // the second is as one group
    Arithmetic arithmetic;
    const Epilogue *epilogue;
    // A matmul's planes are its first axes; those that share operand B count as rows.
    int plane_axes;
    Dim planes, rows;
    StridedView right;
    DType right_type;
    bool is_packed_ahead, is_staged;
    const char *zeros; // if not NULL, a pixel that stands for the padding, and each tap is a segment
    // Some phase of a transposed convolution meets fewer taps than it has. Zeros in their places would spread a NaN,
    // so each phase has only its own taps, first in its matrix, and each is a segment.
    bool has_gaps;
    Dim matrices;    // different matrices B
    Dim panel_rows;  // words of depth, and any correction
    Dim matrix_size; // packed, in bytes
    // The workspace has these in order, in whole cache lines, and then the threads' shares.
    Dim staged_size, packed_size;
    int64_t segments_size, offsets_at, share_size;
} GemmState;

static bool is_matmul(const GemmState *state) { return state->geometry.node->op == OP_MATMUL; }

static bool shares_right(const GemmState *state, int axis) {
    return dim_is(state->right.strides[axis], 0) || dim_is(state->geometry.axes[axis].positions, 1);
}

// ---- Packing operand B ----

typedef struct {
    const GemmState *state;
    const KernelArgs *call;
    const char *from;
    char *to;
    int64_t columns, channels, panels;
} GemmPacker;

// Matrix number `number`, with a row for each column.
static StridedBlock right_matrix(const GemmPacker *packer, int64_t number) {
    const GemmState *state = packer->state;
    const Geometry *geometry = &state->geometry;
    const KernelArgs *call = packer->call;
    const int size = dtype_size(state->right_type);
    const Dim *strides = state->right.strides;
    int64_t offset = evaluate(call, state->right.offset);
    for (int axis = state->plane_axes - 1; axis >= 0; axis--) {
        if (shares_right(state, axis))
            continue;
        int64_t count = evaluate(call, geometry->axes[axis].positions);
        offset += number % count * evaluate(call, strides[axis]);
        number /= count;
    }
    const int64_t column_stride = evaluate(call, strides[is_matmul(state) ? geometry->rank - 1 : 0]);
    offset += number / geometry->phases * packer->columns * column_stride;
    return (StridedBlock){(char *)packer->from + offset * size, column_stride * size,
                          is_matmul(state) ? evaluate(call, strides[geometry->rank]) * size : size};
}

static void pack_task(void *argument, int64_t task, int worker) {
    (void)worker;
    const GemmPacker *packer = argument;
    const GemmState *state = packer->state;
    const Geometry *geometry = &state->geometry;
    const Arithmetic *arithmetic = &state->arithmetic;
    const int64_t number = task / packer->panels;
    const int64_t column = task % packer->panels * arithmetic->routines->panel_width;
    const int64_t columns = min_i64(arithmetic->routines->panel_width, packer->columns - column);
    const Rows panel = panel_at(arithmetic->routines, packer->to + number * evaluate(packer->call, state->matrix_size),
                                evaluate(packer->call, state->panel_rows), packer->columns, column);
    const StridedBlock matrix = right_matrix(packer, number);
    const int64_t words = divide_up(packer->channels, arithmetic->per_word);
    const bool is_in_order = !geometry->node->attrs.gemm.transposed && packer->channels % arithmetic->per_word == 0;
    const int64_t together = is_in_order ? geometry->taps : 1;
    int64_t packed = 0;
    for (int64_t tap = 0; tap < geometry->taps; tap += together) {
        const int64_t source = geometry_weight_tap(geometry, number % geometry->phases, tap);
        if (source < 0)
            continue;
        StridedBlock from = matrix;
        from.data += column * from.row_step + source * packer->channels * from.column_step;
        pack_panel(arithmetic, rows_at(panel, packed * words, 0), from, state->right_type, columns,
                   packer->channels * together);
        packed += together;
    }
    for (; packed < geometry->taps; packed++)
        pack_panel(arithmetic, rows_at(panel, packed * words, 0), (StridedBlock){0}, state->right_type, columns,
                   packer->channels);
    if (arithmetic->left_shift)
        pack_correction(arithmetic, panel, geometry->taps * words);
}

static void pack_right(const Kernel *kernel, const KernelArgs *call, const void *from, void *to) {
    const GemmState *state = kernel->state;
    GemmPacker packer = {
        state, call, from, to, evaluate(call, state->geometry.columns), evaluate(call, state->geometry.channels)};
    packer.panels = divide_up(packer.columns, state->arithmetic.routines->panel_width);
    const int64_t matrices = evaluate(call, state->matrices);
    const int threads =
        threads_for(kernel->device, (double)(matrices * evaluate(call, state->matrix_size)) * MEMORY_NS);
    parallel_for(threads, matrices * packer.panels, pack_task, &packer);
}

static void pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    (void)port;
    pack_right(kernel, NULL, dense, packed);
}

// ---- Running ----

typedef struct {
    const GemmState *state;
    const KernelArgs *call;
    Image image;
    const char *packed;
    char *shares;
    ptrdiff_t *segments; // with gaps, they are followed by each phase's count and own segments
    int64_t n_segments, length;
    int64_t rows, columns, panel_rows, matrix_size;
    int64_t group_panels, panels; // of one group, and of all
    int64_t pass_words;           // of depth, so that a panel's part stays in the cache
    bool streams_weights;
    // A task is one cut of a block of tiles, for some panels.
    int64_t tile_rows, tiles, blocks, cuts, task_panels, panel_tasks;
} GemmRun;

// Taps whose channels follow each other in memory are read as one segment.
static void find_segments(GemmRun *run) {
    const Image *image = &run->image;
    run->length = divide_up(image->channels, run->state->arithmetic.per_word);
    run->n_segments = 1;
    run->segments[0] = 0;
    if (run->state->zeros) {
        run->n_segments = run->state->geometry.taps;
        memset(run->segments, 0, (size_t)run->n_segments * sizeof(ptrdiff_t));
        return;
    }
    for (int axis = image->rank - 1; axis >= 0; axis--) {
        const ImageAxis *line = &image->lines[axis];
        const ptrdiff_t step = line->step * line->dilation;
        if (run->n_segments == 1 && step == run->length * WORD && !run->state->has_gaps) {
            run->length *= line->taps;
            continue;
        }
        for (int64_t i = run->n_segments; i < run->n_segments * line->taps; i++)
            run->segments[i] = run->segments[i - run->n_segments] + step;
        run->n_segments *= line->taps;
    }
}

static ptrdiff_t *phase_segments(const GemmRun *run, int64_t phase) {
    return run->segments + (phase + 1) * (run->n_segments + 1);
}

static void drop_gaps(const GemmRun *run) {
    const Geometry *geometry = &run->state->geometry;
    for (int64_t phase = 0; phase < geometry->phases; phase++) {
        ptrdiff_t *own = phase_segments(run, phase), count = 0;
        own[0] = 0;
        for (int64_t tap = 0; tap < geometry->taps; tap++)
            if (geometry_weight_tap(geometry, phase, tap) >= 0)
                own[count++] = run->segments[tap];
        own[-1] = count;
    }
}

static void find_rows(const GemmRun *run, int64_t first, int64_t count, ptrdiff_t *offsets) {
    const Image *image = &run->image;
    const ImageAxis *along = &image->lines[image->rank - 1];
    for (int64_t done = 0; done < count;) {
        int64_t at[MAX_RANK];
        image_split(image, run->state->plane_axes, image->rank, first + done, at);
        ptrdiff_t offset = 0;
        for (int axis = run->state->plane_axes; axis < image->rank; axis++)
            offset += at[axis] * image->lines[axis].stride * image->lines[axis].step;
        const int64_t end = min_i64(count, done + along->positions - at[image->rank - 1]);
        for (; done < end; done++, offset += along->stride * along->step)
            offsets[done] = offset;
    }
}

// The same for each tap in turn, with `padding` where that is outside the image.
static void find_windows(const GemmRun *run, int64_t first, int64_t count, ptrdiff_t padding, ptrdiff_t *offsets) {
    const Image *image = &run->image;
    const int last = image->rank - 1;
    const ImageAxis along = image->lines[last];
    for (int64_t done = 0, length; done < count; done += length) {
        int64_t at[MAX_RANK] = {0};
        image_split(image, 0, image->rank, first + done, at);
        length = min_i64(count - done, along.positions - at[last]);
        ptrdiff_t *to = offsets + done;
        for (int64_t line = 0; line * along.taps < run->n_segments; line++) {
            ptrdiff_t start;
            const uint64_t size = image_tap(image, last, at, line, &start) ? (uint64_t)along.size : 0;
            for (int64_t tap = 0; tap < along.taps; tap++, to += count) {
                int64_t position = at[last] * along.stride - along.before + tap * along.dilation;
                for (int64_t i = 0; i < length; i++, position += along.stride)
                    to[i] = (uint64_t)position < size ? start + position * along.step : padding;
            }
        }
    }
}

// Returns the number of the plane's operand B; for a convolution, that of its first group.
static int64_t find_plane(const GemmRun *run, int64_t plane, char **left) {
    const GemmState *state = run->state;
    *left = run->image.data;
    if (!is_matmul(state))
        return plane;
    int64_t at[MAX_RANK];
    int64_t number = 0;
    image_split(&run->image, 0, state->plane_axes, plane, at);
    for (int axis = 0; axis < state->plane_axes; axis++) {
        *left += at[axis] * run->image.lines[axis].step;
        if (!shares_right(state, axis))
            number = number * run->image.lines[axis].positions + at[axis];
    }
    return number;
}

// Runs a product over the whole depth, in passes whose partial sums are kept in `sums`.
static void multiply_in_passes(const GemmRun *run, PanelGemm gemm, Rows sums) {
    const Finish finish = gemm.finish;
    char *left = gemm.left.data;
    const PanelGemm whole = gemm;
    const int64_t length = max_i64(1, whole.length);
    const int64_t pieces = divide_up(length, run->pass_words);
    const int64_t together = max_i64(1, run->pass_words / length);
    for (int64_t segment = 0; segment < whole.n_segments; segment += together) {
        for (int64_t piece = 0; piece < pieces; piece++) {
            const int64_t first = share_start(whole.length, pieces, piece);
            gemm.left.data = left + first * WORD;
            gemm.length = share_start(whole.length, pieces, piece + 1) - first;
            gemm.segments = whole.segments + segment;
            gemm.row_offsets = whole.row_offsets + segment * whole.offsets_per_segment;
            gemm.n_segments = min_i64(together, whole.n_segments - segment);
            const bool is_last = segment + together >= whole.n_segments && piece == pieces - 1;
            gemm.finish = is_last ? finish : (Finish){.out = sums};
            gemm.finish.initial = segment || piece ? sums : finish.initial;
            const size_t size = (size_t)(gemm.n_segments * gemm.length * gemm.right.step);
            gemm.weight_prefetch = (Bytes){gemm.right.data + size, run->streams_weights ? size : 0};
            run->state->arithmetic.multiply(&gemm);
            gemm.right.data += size;
        }
    }
}

// Takes panels from `first` on, until the band is full or they reach `end`. Returns the next one.
static int64_t multiply_band(const GemmRun *run, PanelGemm gemm, const char *matrix, Finisher *finisher, int64_t row,
                             int64_t first, int64_t end, char *memory) {
    const GemmState *state = run->state;
    const Arithmetic *arithmetic = &state->arithmetic;
    const int width = arithmetic->routines->panel_width;
    const int64_t all_columns = run->columns * state->geometry.groups;
    const Rows sums = {memory, min_i64(BAND_COLUMNS, all_columns) * WORD};
    char *left = gemm.left.data;
    int64_t group = first / run->group_panels, column = first % run->group_panels * width;
    Tile band = {row, group * run->columns + column, gemm.rows};
    for (; first < end; first++) {
        gemm.columns = min_i64(width, run->columns - column);
        if (band.columns + gemm.columns > BAND_COLUMNS)
            break;
        const Rows own_sums = rows_at(sums, 0, band.columns);
        gemm.left.data = left + group * run->image.group_step;
        gemm.right = panel_at(arithmetic->routines, matrix + group * state->geometry.phases * run->matrix_size,
                              run->panel_rows, run->columns, column);
        gemm.finish = finisher_at(finisher, row, band.column + band.columns, own_sums);
        if (arithmetic->left_shift)
            gemm.finish.initial = (Rows){rows_at(gemm.right, run->panel_rows - 1, 0).data};
        multiply_in_passes(run, gemm, own_sums);
        band.columns += gemm.columns;
        column += width;
        if (column >= run->columns) {
            column = 0;
            group++;
        }
    }
    finisher_complete(finisher, band, sums);
    return first;
}

static void product_task(void *argument, int64_t task, int worker) {
    const GemmRun *run = argument;
    const GemmState *state = run->state;
    const int64_t first_panel = task / run->cuts % run->panel_tasks * run->task_panels;
    const int64_t block = task / run->cuts / run->panel_tasks;
    const int64_t plane = block / run->blocks;
    const int64_t first_tile = share_start(run->tiles, run->blocks, block % run->blocks);
    const int64_t tiles = share_start(run->tiles, run->blocks, block % run->blocks + 1) - first_tile;
    const int64_t cut = task % run->cuts;
    const int64_t row = (first_tile + share_start(tiles, run->cuts, cut)) * run->tile_rows;
    const int64_t rows =
        min_i64(run->rows, (first_tile + share_start(tiles, run->cuts, cut + 1)) * run->tile_rows) - row;
    if (rows <= 0 || is_cancelled(run->call))
        return;

    char *memory = run->shares + worker * state->share_size;
    Finisher finisher;
    finisher_start(&finisher, state->epilogue, run->call, memory, plane);
    ptrdiff_t *offsets = (ptrdiff_t *)(memory + state->offsets_at);
    PanelGemm gemm = {.row_offsets = offsets,
                      .rows = rows,
                      .segments = run->segments,
                      .n_segments = run->n_segments,
                      .length = run->length};
    if (state->zeros) {
        gemm.offsets_per_segment = rows;
        gemm.padding = (ptrdiff_t)((uintptr_t)state->zeros - (uintptr_t)run->image.data);
        find_windows(run, row, rows, gemm.padding, offsets);
    } else {
        find_rows(run, row, rows, offsets);
    }
    if (state->has_gaps) {
        gemm.segments = phase_segments(run, plane);
        gemm.n_segments = max_i64(gemm.segments[-1], 1);
        gemm.length = gemm.segments[-1] ? run->length : 0;
    }
    const char *matrix = run->packed + find_plane(run, plane, &gemm.left.data) * run->matrix_size;
    const int64_t end = min_i64(run->panels, first_panel + run->task_panels);
    for (int64_t panel = first_panel; panel < end;)
        panel = multiply_band(run, gemm, matrix, &finisher, row, panel, end, memory + epilogue_memory(state->epilogue));
}

// Into how many stretches of rows the threads divide, before they divide the columns. Keeping to its rows from layer to
// layer spares a core the others' results, which come several times slower than weights, but it reads all the weights.
static int row_parts(const GemmRun *run, int threads) {
    const int64_t groups = run->state->geometry.groups;
    const int64_t row_size = groups * (run->image.channels + run->columns) * WORD;
    const int64_t fewest_rows = max_i64(WHOLE_TILES_ROWS, groups * run->matrix_size / row_size / WEIGHTS_PER_RESULT);
    int parts = (int)max_i64(1, min_i64(threads, run->rows / fewest_rows));
    while (threads % parts)
        parts--;
    return parts;
}

// Divides the work so that every thread gets about as much, while reading each weight as few times as can be.
static void divide_work(GemmRun *run, int64_t planes, int threads, int64_t cache_size) {
    const Routines *routines = run->state->arithmetic.routines;
    const int64_t groups = run->state->geometry.groups;
    const int64_t fitting = cache_size / 2 / max_i64(1, run->image.channels * WORD);
    const bool weights_fit = groups * run->matrix_size <= cache_size / 2;
    const int64_t filling = SHORT_BLOCK_SIZE / max_i64(1, groups * (run->image.channels + run->columns) * WORD);
    const int64_t longest = min_i64(MAX_BLOCK_ROWS, weights_fit ? max_i64(filling, SHORT_BLOCK_ROWS)
                                                                : max_i64(fitting, MAX_BLOCK_ROWS / 2));
    run->tile_rows = run->columns > routines->panel_width - routines->lanes ? WIDE_TILE_ROWS : NARROW_TILE_ROWS;
    run->tiles = divide_up(run->rows, run->tile_rows);
    run->blocks = round_up(divide_up(run->tiles, longest / run->tile_rows), planes > 1 ? 1 : row_parts(run, threads));
    run->streams_weights = !weights_fit || run->blocks <= threads * TASKS_PER_THREAD;
    run->pass_words = cache_size / PANEL_SHARE_OF_CACHE / (routines->panel_width * WORD);
    const int64_t wanted_tasks = 2 * threads * TASKS_PER_THREAD;
    const bool has_enough = threads == 1 || planes * run->blocks >= wanted_tasks;
    const int64_t task_panels = max_i64(1, planes * run->blocks * run->panels / wanted_tasks);
    run->task_panels = has_enough ? run->panels : min_i64(task_panels, BAND_COLUMNS / routines->panel_width);
    run->panel_tasks = divide_up(run->panels, run->task_panels);
    run->cuts = 1;
    const int64_t tasks = planes * run->blocks * run->panel_tasks;
    const int64_t block_tiles = divide_up(run->tiles, run->blocks);
    int64_t shortest = INT64_MAX;
    for (int64_t cuts = 1; !has_enough && cuts <= MOST_CUTS; cuts++) {
        const int64_t time = divide_up(tasks * cuts, threads) * (divide_up(block_tiles, cuts) + 1);
        if (time < shortest) {
            shortest = time;
            run->cuts = cuts;
        }
    }
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const GemmState *state = kernel->state;
    const Routines *routines = state->arithmetic.routines;
    GemmRun run = {
        .state = state,
        .call = call,
        .packed = call->ports[state->right.port],
        .rows = evaluate(call, state->rows),
        .columns = evaluate(call, state->geometry.columns),
        .panel_rows = evaluate(call, state->panel_rows),
        .matrix_size = evaluate(call, state->matrix_size),
    };
    char *memory = workspace_share(call, 0, 0);
    image_of(&state->geometry, call, &run.image);
    if (state->is_staged)
        image_stage(&run.image, &state->geometry, &state->arithmetic, kernel->device, memory);
    memory += evaluate(call, state->staged_size);
    if (!state->is_packed_ahead) {
        pack_right(kernel, call, run.packed, memory);
        run.packed = memory;
    }
    memory += evaluate(call, state->packed_size);
    run.segments = (ptrdiff_t *)memory;
    run.shares = memory + state->segments_size;
    find_segments(&run);
    if (state->has_gaps)
        drop_gaps(&run);

    const int64_t planes = evaluate(call, state->planes);
    const int64_t groups = state->geometry.groups;
    run.group_panels = divide_up(run.columns, routines->panel_width);
    run.panels = groups * run.group_panels;
    const double vectors = (double)(planes * groups * divide_up(run.columns, routines->lanes)) *
                           (double)(run.panel_rows + routines->lanes);
    const int threads = threads_for(kernel->device, vectors * (double)(run.rows + WIDE_TILE_ROWS) * VECTOR_NS);
    divide_work(&run, planes, threads, cache_size_of(kernel->device));
    parallel_for(threads, planes * run.blocks * run.panel_tasks * run.cuts, product_task, &run);
}

// ---- Planning ----

static void place_element(const void *argument, Formula *formula, Dim plane, Dim row, Dim column, Dim *at) {
    (void)formula;
    const GemmState *state = argument;
    const Shape *shape = &state->geometry.node->shape;
    index_split(state->plane_axes, shape->dims, plane, at);
    index_split(shape->rank - 1 - state->plane_axes, shape->dims + state->plane_axes, row, at + state->plane_axes);
    at[shape->rank - 1] = column;
}

static Results matmul_results(GemmState *state, DType sums) {
    const Geometry *geometry = &state->geometry;
    state->plane_axes = geometry->rank - 1;
    while (state->plane_axes > 0 && shares_right(state, state->plane_axes - 1))
        state->plane_axes--;
    return (Results){shape_product(&geometry->node->shape, 0, state->plane_axes),
                     geometry_positions(geometry, state->plane_axes),
                     geometry->columns,
                     sums,
                     place_element,
                     state,
                     true};
}

static Dim whole_lines(Dim size) { return dim_times(dim_div_up(size, dim_of(CACHE_LINE)), CACHE_LINE); }

static bool arithmetic_of(const Device *device, const Group *group, Arithmetic *arithmetic) {
    return group_is_gemm(group) && !group_is_packed_gemm(group) &&
           arithmetic_for(routines_of(device), group->anchor->in[0]->dtype, group->anchor->in[1]->dtype, arithmetic);
}

// Covers all that decides where pack_right puts each element.
static Digest format_of(const GemmState *state) {
    const Geometry *geometry = &state->geometry;
    Key key = {0};
    KEY_PUT(&key, state->arithmetic.per_word, state->arithmetic.left_shift, state->right.offset.constant,
            geometry->groups, geometry->columns.constant, geometry->channels.constant, state->matrices.constant,
            geometry->rank);
    for (int axis = 0; axis <= geometry->rank; axis++)
        key_put_dim(&key, state->right.strides[axis]);
    if (geometry->node->attrs.gemm.transposed)
        key_put_operation(&key, geometry->node);
    return key_digest(&key);
}

static bool has_static_right(const GemmState *state) {
    bool is_static = !state->matrices.poly && !state->matrix_size.poly && !state->right.offset.poly &&
                     !state->geometry.columns.poly && !state->geometry.channels.poly;
    for (int axis = 0; axis <= state->geometry.rank; axis++)
        is_static &= !state->right.strides[axis].poly;
    return is_static && state->matrices.constant && state->matrix_size.constant;
}

static bool separates_taps(const Geometry *geometry) {
    return geometry->dtype == KILN_FLOAT32 && dim_is(geometry->channel_step, 1) && !geometry->channels.poly &&
           geometry->channels.constant >= FEWEST_SEPARATE_CHANNELS && geometry->taps <= MOST_SEPARATE_TAPS;
}

static void load(Kernel *kernel, Bytes built) {
    (void)built;
    const Group *group = kernel->group;
    GemmState *state = NEW(kernel->arena, GemmState);
    kernel->state = state;
    const Geometry *geometry = &state->geometry;
    const Arithmetic *arithmetic = &state->arithmetic;
    state->geometry = geometry_of(group);
    arithmetic_of(kernel->device, group, &state->arithmetic);
    state->right = operand_view(group, 1);
    state->right_type = group->ports[state->right.port].node->dtype;

    const DType sums = dtype_accumulator(geometry->dtype);
    state->joined = geometry_as_one_group(*geometry);
    const Results results = is_matmul(state) ? matmul_results(state, sums) : geometry_results(&state->joined, sums);
    state->epilogue = epilogue_create(kernel, &results);
    state->planes = results.planes;
    state->rows = results.rows;
    state->matrices = dim_of(geometry->groups * geometry->phases);
    for (int axis = 0; axis < state->plane_axes; axis++)
        if (!shares_right(state, axis))
            state->matrices = dim_mul(state->matrices, geometry->axes[axis].positions);

    const int lanes = arithmetic->routines->lanes;
    const Dim words = dim_times(dim_div_up(geometry->channels, dim_of(arithmetic->per_word)), geometry->taps);
    state->panel_rows = dim_plus(words, arithmetic->left_shift != 0);
    state->matrix_size =
        dim_mul(state->panel_rows, dim_times(dim_div_up(geometry->columns, dim_of(lanes)), lanes * WORD));
    const Dim packed_size = dim_mul(state->matrices, state->matrix_size);
    state->is_packed_ahead = can_pack_ahead(group, 1) && has_static_right(state);
    if (state->is_packed_ahead)
        kernel->packings[state->right.port] = (Packing){(size_t)packed_size.constant, format_of(state)};
    else
        state->packed_size = whole_lines(packed_size);

    const Shape *weights = &geometry->node->in[1]->shape;
    state->has_gaps = geometry->node->attrs.gemm.transposed &&
                      !dim_is(shape_product(weights, 1, weights->rank - 1), geometry->phases * geometry->taps);
    const bool is_in_words = dtype_size(geometry->dtype) * arithmetic->per_word == WORD && !arithmetic->left_shift &&
                             dim_divisor(geometry->channels) % arithmetic->per_word == 0 &&
                             dim_is(geometry->channel_step, 1);
    if (geometry_pads(geometry) && !state->has_gaps && separates_taps(geometry))
        state->zeros = NEW_ARRAY(kernel->arena, char, (size_t)state->joined.channels.constant *WORD);
    state->is_staged = !is_in_words || (geometry_pads(geometry) && !state->zeros);
    if (state->is_staged)
        state->staged_size = whole_lines(staged_size(geometry, arithmetic));
    const int64_t lists = 1 + (state->has_gaps ? geometry->phases : 0);
    state->segments_size = round_up(lists * (geometry->taps + 1) * (int64_t)sizeof(ptrdiff_t), CACHE_LINE);
    const int64_t most_rows = min_i64(MAX_BLOCK_ROWS, dim_upper_bound(state->rows));
    const int64_t most_columns = min_i64(BAND_COLUMNS, dim_upper_bound(state->joined.columns));
    state->offsets_at =
        (int64_t)epilogue_memory(state->epilogue) + round_up(most_rows * most_columns * WORD, CACHE_LINE);
    const int64_t offsets = most_rows * (state->zeros ? geometry->taps : 1);
    state->share_size = state->offsets_at + round_up(offsets * (int64_t)sizeof(ptrdiff_t), CACHE_LINE);
    kernel->workspace = dim_add(dim_plus(dim_add(state->staged_size, state->packed_size), state->segments_size),
                                workspace_of_shares(dim_of(kernel->device->threads), dim_of(state->share_size)));
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    Arithmetic arithmetic;
    if (!arithmetic_of(device, group, &arithmetic))
        return;
    const Geometry geometry = geometry_of(group);
    const int lanes = arithmetic.routines->lanes;
    const double words = (double)(divide_up(dim_typical(geometry.channels), arithmetic.per_word) * geometry.taps);
    const double vectors =
        (double)(divide_up(dim_typical(geometry.columns), lanes) * geometry.groups * geometry.phases) * words;
    // A group of one vector needs a load for each product.
    const double slowdown = geometry.groups > 1 && dim_typical(geometry.columns) <= lanes ? 1.3 : 1;
    const double compute_ns = slowdown * vectors * (double)dim_typical(geometry_positions(&geometry, 0)) * VECTOR_NS;
    const double staging_ns = geometry_pads(&geometry) && !separates_taps(&geometry)
                                  ? (double)dim_typical(staged_size(&geometry, &arithmetic)) * MEMORY_NS
                                  : 0;
    const double weights_ns = typical_elements(&group->anchor->in[1]->shape) * WORD / arithmetic.per_word * MEMORY_NS;
    propose_time(proposals, (group->kind == GROUP_CONV ? fmax(compute_ns, weights_ns) : compute_ns) + staging_ns);
}

const Tactic cpu_gemm = {.name = "gemm.packed", .propose = propose, .load = load, .pack = pack, .enqueue = enqueue};
