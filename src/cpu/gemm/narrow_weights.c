// Matmul with constant weights that stay as narrow as the model has them: codes with block scales, or 16-bit floats.
//
// One interleaved copy serves any number of rows. Few rows are bound by memory, and widen the weights in registers.
// Many rows share a panel that is widened into the cache. Where the model allows it, the activations are rounded to
// bytes instead, and integer dot products take the codes as they are.
#include "cpu/gemm/epilogue.h"
#include "cpu/gemm/interleave.h"
#include "cpu/gemm/panels.h"
#include "fuse/gemm.h"

#include <float.h>
#include <limits.h>

enum {
    FEW_ROWS = 12,
    MAX_BLOCK_ROWS = 192,
    BAND_COLUMNS = 128,       // are finished together; more if the rows are few
    BAND_ELEMENTS = 2048,     // of such a wider band
    WIDENED_BYTES = 96 << 10, // the part of a panel that is widened at a time
    STAGED_RUN = 16 * STEP_DEPTH,
    TASKS_PER_THREAD = 4,
    LEAST_NARROW_COLUMNS = 64, // of 16-bit floats; fewer would leave most of a panel empty
};

// multiply_by_codes sums 32 products, each up to 2^16 times an activation.
static const float LARGEST_STAGED = FLT_MAX / (1 << 22);

typedef enum {
    BY_BYTES,  // multiply_bytes, on ByteSteps
    BY_CODES,  // multiply_by_codes, on staged floats
    BY_FLOATS, // multiply_by_floats
    BY_PANELS, // widen_panel and multiply_floats
} Method;

typedef struct {
    const Routines *routines;
    WeightPanels weights;         // without their addresses
    int ports[3];                 // of the values, scales and zero points
    WeightRoutine multiply_bytes; // NULL if the activations keep their type
    StridedView left;
    DType left_type;
    bool is_left_in_place; // it is float32, with its rows dense
    Dim rows;
    int64_t columns;
    const Epilogue *epilogue;
    // The workspace has the staged rows, and then for each thread: the epilogue's memory, a band and a widened panel.
    Dim staged_size;
    int64_t band_at, widened_at, share_size;
} NarrowState;

typedef struct {
    const NarrowState *state;
    const KernelArgs *call;
    WeightPanels weights;
    Method method;
    StridedBlock source;
    Rows left;
    char *shares;
    int64_t rows, block_rows, blocks, cuts; // a task is one block of rows, by one cut of the panels
    _Atomic bool is_extraordinary;          // some activation is too large to be staged for BY_CODES, or NaN
} NarrowRun;

// ---- Staging operand A ----

static int64_t staged_row_size(const WeightPanels *weights, Method method) {
    if (method == BY_BYTES)
        return weights->steps * (int64_t)sizeof(ByteStep);
    return (method == BY_CODES ? weights->steps * (weights->step_depth + 1) : weights->depth) * WORD;
}

static void stage_row(NarrowRun *run, int64_t row) {
    const Routines *routines = run->state->routines;
    const WeightPanels *weights = &run->weights;
    const int64_t step_size = staged_row_size(weights, run->method) / weights->steps;
    float values[STAGED_RUN];
    for (int64_t first = 0; first < weights->depth; first += STAGED_RUN) {
        const int64_t count = min_i64(STAGED_RUN, weights->depth - first),
                      steps = divide_up(count, weights->step_depth);
        StridedBlock from = run->source;
        from.data += row * from.row_step + first * from.column_step;
        read_floats(routines, (Rows){(char *)values}, from, run->state->left_type, 1, count);
        memset(values + count, 0, (size_t)(steps * weights->step_depth - count) * WORD);
        if (run->method == BY_CODES && routines->count_within(values, count, -LARGEST_STAGED, LARGEST_STAGED) < count)
            run->is_extraordinary = true;
        char *to = rows_at(run->left, row, 0).data + first / weights->step_depth * step_size;
        (run->method == BY_BYTES ? routines->stage_bytes : routines->stage_floats)(weights, to, values, steps);
    }
}

static void stage_task(void *argument, int64_t task, int worker) {
    (void)worker;
    NarrowRun *run = argument;
    const int64_t first = task * FEW_ROWS, count = min_i64(FEW_ROWS, run->rows - first);
    if (run->method == BY_BYTES || run->method == BY_CODES) {
        for (int64_t row = first; row < first + count; row++)
            stage_row(run, row);
        return;
    }
    StridedBlock from = run->source;
    from.data += first * from.row_step;
    read_floats(run->state->routines, rows_at(run->left, first, 0), from, run->state->left_type, count,
                run->weights.depth);
}

static void stage(NarrowRun *run, const Device *device, Method method) {
    const double element_ns = 0.3;
    run->method = method;
    if (method != BY_BYTES && method != BY_CODES && run->state->is_left_in_place) {
        run->left = (Rows){run->source.data, run->source.row_step};
        return;
    }
    run->left = (Rows){workspace_share(run->call, 0, 0), staged_row_size(&run->weights, method)};
    parallel_for(threads_for(device, (double)(run->rows * run->weights.depth) * element_ns),
                 divide_up(run->rows, FEW_ROWS), stage_task, run);
}

// ---- Multiplying ----

// The partial sums of the passes over the depth are kept in `sums`.
static void multiply_widened(const NarrowRun *run, const WeightGemm *gemm, Rows sums, float *widened) {
    const Routines *routines = run->state->routines;
    const WeightPanels *weights = &run->weights;
    const int64_t width = routines->panel_width, pass = WIDENED_BYTES / (width * WORD);
    for (int64_t done = 0; done < gemm->columns; done += width) {
        const int64_t panel = (gemm->column + done) / width;
        Finish finish = gemm->finish;
        finish_move(&finish, 0, done);
        for (int64_t first = 0; first < weights->depth; first += pass) {
            const int64_t count = min_i64(pass, weights->depth - first);
            const int64_t size = weights->bits ? count * weights->bits / CHAR_BIT : count * weights->values.unit;
            const char *own = weights->values.data + panel * weights->values.panel_size +
                              (weights->bits ? first * weights->bits / CHAR_BIT : first * weights->values.unit) * width;
            const bool is_wide = weights->values.dtype == KILN_FLOAT32;
            if (!is_wide)
                routines->widen_panel(weights, panel, first, count, widened);
            const Rows partial = rows_at(sums, 0, done);
            PanelGemm part = plain_panel_gemm(rows_at(gemm->left, 0, first),
                                              (Rows){is_wide ? (char *)own : (char *)widened, width * WORD}, gemm->rows,
                                              min_i64(width, gemm->columns - done), count,
                                              first + count == weights->depth ? finish : (Finish){.out = partial});
            part.finish.initial = first ? partial : finish.initial;
            part.weight_prefetch = (Bytes){own + size * width, (size_t)(size * width)};
            routines->multiply_floats(&part);
        }
    }
}

static void product_task(void *argument, int64_t task, int worker) {
    const NarrowRun *run = argument;
    const NarrowState *state = run->state;
    const Routines *routines = state->routines;
    const int64_t width = routines->panel_width, panels = divide_up(state->columns, width), cut = task % run->cuts;
    const int64_t row = task / run->cuts * run->block_rows, rows = min_i64(run->block_rows, run->rows - row);
    const int64_t end = min_i64(state->columns, share_start(panels, run->cuts, cut + 1) * width);
    const int64_t band = max_i64(BAND_COLUMNS, BAND_ELEMENTS / rows / width * width);
    char *memory = run->shares + worker * state->share_size;
    Finisher finisher;
    finisher_start(&finisher, state->epilogue, run->call, memory, 0);
    for (int64_t column = share_start(panels, run->cuts, cut) * width; column < end; column += band) {
        if (is_cancelled(run->call))
            return;
        const Tile tile = {row, column, rows, min_i64(band, end - column)};
        const Rows sums = {memory + state->band_at, tile.columns * WORD};
        const WeightGemm gemm = {&run->weights, rows_at(run->left, row, 0),
                                 rows,          column,
                                 tile.columns,  finisher_at(&finisher, row, column, sums)};
        switch (run->method) {
        case BY_BYTES: state->multiply_bytes(&gemm); break;
        case BY_CODES: routines->multiply_by_codes(&gemm); break;
        case BY_FLOATS: routines->multiply_by_floats(&gemm); break;
        case BY_PANELS: multiply_widened(run, &gemm, sums, (float *)(memory + state->widened_at)); break;
        }
        finisher_complete(&finisher, tile, sums);
    }
}

static double product_ns(const Routines *routines, double rows, double weights, double bytes) {
    return fmax(rows * weights / routines->lanes * VECTOR_NS, bytes * MEMORY_NS);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const NarrowState *state = kernel->state;
    const ptrdiff_t size = dtype_size(state->left_type);
    NarrowRun run = {
        .state = state,
        .call = call,
        .weights = state->weights,
        .source = {(char *)call->ports[state->left.port] + evaluate(call, state->left.offset) * size,
                   evaluate(call, state->left.strides[0]) * size, evaluate(call, state->left.strides[1]) * size},
        .shares = workspace_share(call, evaluate(call, state->staged_size), 1),
        .rows = evaluate(call, state->rows),
    };
    Interleaved *matrices[] = {&run.weights.values, &run.weights.scales, &run.weights.zeros};
    for (int i = 0; i < COUNT(matrices); i++)
        matrices[i]->data = matrices[i]->unit ? call->ports[state->ports[i]] : NULL;

    stage(&run, kernel->device,
          state->multiply_bytes ? BY_BYTES
          : run.rows > FEW_ROWS ? BY_PANELS
          : run.weights.bits    ? BY_CODES
                                : BY_FLOATS);
    if (run.is_extraordinary)
        stage(&run, kernel->device, BY_PANELS);

    const int64_t panels = divide_up(state->columns, state->routines->panel_width);
    const int threads = threads_for(kernel->device, product_ns(state->routines, (double)run.rows,
                                                               (double)(state->columns * run.weights.depth),
                                                               (double)(panels * run.weights.values.panel_size)));
    run.block_rows = round_up(divide_up(run.rows, divide_up(run.rows, MAX_BLOCK_ROWS)), FEW_ROWS);
    run.blocks = divide_up(run.rows, run.block_rows);
    run.cuts = threads > 1 ? min_i64(panels, round_up(divide_up(threads * TASKS_PER_THREAD, run.blocks), threads)) : 1;
    parallel_for(threads, run.blocks * run.cuts, product_task, &run);
}

// ---- Planning ----

// Whether the weights are a dense constant, or an OP_DEQUANTIZE of such, that nothing else in the group reads.
static bool is_own(const Node *weights) {
    for (int i = 0; weights->op == OP_DEQUANTIZE && i < weights->n_in; i++)
        if (!is_own(weights->in[i]))
            return false;
    return weights->n_uses == 1 && (weights->op == OP_INPUT || weights->op == OP_DEQUANTIZE);
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    const Node *weights = group->kind == GROUP_MATMUL ? group->anchor->in[1] : NULL;
    if (!weights || !is_own(weights) || !can_interleave(weights) ||
        dtype_compute(group->anchor->in[0]->dtype) != KILN_FLOAT32)
        return;
    const bool is_narrow = dtype_size(weights->dtype) < WORD && weights->shape.dims[0].constant >= LEAST_NARROW_COLUMNS;
    // Below the estimate of gemm.packed, which would keep a wider copy, but above that of instructions for bfloat16.
    const double advantage = 0.75;
    if (weights->op == OP_DEQUANTIZE || is_narrow || group->anchor->attrs.gemm.is_tied)
        propose_time(proposals, advantage * product_ns(routines_of(device), (double)dim_typical(group->domain.dims[0]),
                                                       typical_elements(&weights->shape), 0));
}

static void place_element(const void *argument, Formula *formula, Dim plane, Dim row, Dim column, Dim *at) {
    (void)argument, (void)formula, (void)plane;
    at[0] = row;
    at[1] = column;
}

static void read_weights(const Kernel *kernel, NarrowState *state, const Node *node) {
    WeightPanels *weights = &state->weights;
    weights->depth = node->shape.dims[1].constant;
    PackedWeights packed;
    if (!gemm_packed_weights(kernel->group, &packed)) {
        weights->values = interleaved_input(kernel, node);
        state->ports[0] = node->attrs.index;
        return;
    }
    Interleaved *matrices[] = {&weights->values, &weights->scales, &weights->zeros};
    for (int i = 0; i < node->n_in; i++) {
        *matrices[i] = interleaved_input(kernel, node->in[i]);
        state->ports[i] = node->in[i]->attrs.index;
    }
    weights->bits = packed.format.bits;
    weights->zero = (float)packed.format.zero;
    weights->step_depth = packed.format.block % STEP_DEPTH ? STEP_DEPTH / 2 : STEP_DEPTH;
    weights->steps = divide_up(weights->depth, weights->step_depth);
    weights->steps_per_block = packed.format.block / weights->step_depth;
    if (packed.format.allows_bytes && weights->step_depth == STEP_DEPTH && weights->bits >= CHAR_BIT / 2) {
        const QuadRoutines *quads = state->routines->quads;
        state->multiply_bytes =
            (quads ? quads->multiply_bytes : state->routines->multiply_bytes)[weights->bits / CHAR_BIT];
    }
}

static void load(Kernel *kernel, Bytes built) {
    (void)built;
    const Group *group = kernel->group;
    NarrowState *state = kernel->state = NEW(kernel->arena, NarrowState);
    state->routines = routines_of(kernel->device);
    state->left = operand_view(group, 0);
    state->left_type = group->anchor->in[0]->dtype;
    state->is_left_in_place = state->left_type == KILN_FLOAT32 && dim_is(state->left.strides[1], 1);
    state->rows = group->domain.dims[0];
    state->columns = group->domain.dims[1].constant;
    read_weights(kernel, state, group->anchor->in[1]);
    interleave_weights(kernel, group->anchor->in[1]);
    state->epilogue = epilogue_create(kernel, &(Results){dim_of(1), state->rows, dim_of(state->columns), KILN_FLOAT32,
                                                         place_element, .takes_finish = true});

    const WeightPanels *weights = &state->weights;
    const Dim few = dim_min(state->rows, dim_of(FEW_ROWS));
    state->staged_size =
        state->multiply_bytes
            ? dim_times(state->rows, staged_row_size(weights, BY_BYTES))
            : dim_max(dim_times(few, staged_row_size(weights, BY_CODES)),
                      dim_times(state->rows, state->is_left_in_place ? 0 : staged_row_size(weights, BY_PANELS)));
    const int64_t most_rows = min_i64(MAX_BLOCK_ROWS, dim_upper_bound(state->rows));
    state->band_at = (int64_t)epilogue_memory(state->epilogue);
    state->widened_at = state->band_at + max_i64(BAND_ELEMENTS, most_rows * BAND_COLUMNS) * WORD;
    state->share_size = state->widened_at + (state->multiply_bytes ? 0 : WIDENED_BYTES);
    kernel->workspace = dim_add(workspace_of_shares(dim_of(1), state->staged_size),
                                dim_of(kernel->device->threads * state->share_size));
}

const Tactic cpu_gemm_narrow = {
    .name = "gemm.narrow", .propose = propose, .load = load, .pack = interleave_pack, .enqueue = enqueue};
