#include "cuda/gemm/tma_operand.h"

#include "cuda/gemm/gemm_chains.h"

enum { MAX_TMA_STEP = 8 };

static void add_axis(TmaOperand *source, Dim size, Dim stride) {
    source->sizes[source->rank] = size;
    source->strides[source->rank++] = stride;
}

static bool matmul_source(const Node *operand, const StridedView *view, TmaOperand *source) {
    const Dim *sizes = operand->shape.dims;
    const int last = operand->shape.rank - 1;
    source->transposed = !dim_is(view->strides[last], 1);
    const int inner = last - source->transposed, outer = last - !source->transposed;
    add_axis(source, sizes[inner], view->strides[inner]);
    add_axis(source, sizes[outer], dim_is(sizes[outer], 1) ? dim_of(VECTOR_BYTES) : view->strides[outer]);
    source->taps = 1;
    source->channels = sizes[last];
    Dim divisor = dim_of(1);
    for (int axis = last - 2; axis >= 0; divisor = dim_mul(divisor, sizes[axis--])) {
        if (dim_is(sizes[axis], 1) || dim_is(view->strides[axis], 0))
            continue;
        const int top = source->rank - 1;
        if (top >= 2 && dim_same(dim_mul(source->batch_divisors[top], source->sizes[top]), divisor) &&
            dim_same(dim_mul(source->strides[top], source->sizes[top]), view->strides[axis])) {
            source->sizes[top] = dim_mul(source->sizes[top], sizes[axis]);
            continue;
        }
        if (source->rank == TMA_RANK)
            return false;
        source->batch_divisors[source->rank] = divisor;
        add_axis(source, sizes[axis], view->strides[axis]);
    }
    return true;
}

// The last place of a window's first pixel along an axis, from the image's last pixel.
static Dim upper_corner(const TmaOperand *source, int axis) {
    const Dim reach = dim_times(dim_plus(source->window[axis].outputs, -1), source->window[axis].stride);
    return dim_sub(dim_plus(reach, 1 - source->window[axis].before), source->sizes[axis + 1]);
}

// Where no window leaves the image's rows, the pixels in a row of a window are one run of memory. Then they become the
// channels of one pixel, which overlaps its neighbours: that takes fewer and wider loads.
static void fold_window_row(TmaOperand *source) {
    const int64_t size = source->window[0].size;
    if (source->window[0].dilation != 1 || source->window[0].before != 0 || source->batch_channels ||
        !dim_same(source->strides[1], source->channels) || dim_upper_bound(upper_corner(source, 0)) > 1 - size)
        return;
    source->sizes[0] = source->channels = dim_times(source->channels, size);
    source->sizes[1] = dim_plus(source->sizes[1], 1 - size);
    source->taps /= size;
    source->window[0].size = 1;
}

static bool window_fits_tma(const TmaOperand *source) {
    const int64_t offsets = 1 << 16 / source->window_rank; // the axes share 16 bits
    for (int axis = 0; axis < source->window_rank; axis++) {
        const int64_t reach = (source->window[axis].size - 1) * source->window[axis].dilation;
        const int64_t stride = source->window[axis].stride, before = source->window[axis].before;
        const Dim size = source->sizes[axis + 1];
        const bool may_be_all_padding =
            dim_lower_bound(size) < 1 && 2 * before > reach &&
            !dim_is(dim_less_equal(source->window[axis].outputs, dim_times(size, MAX_TMA_STEP)), 1);
        if (stride > MAX_TMA_STEP || reach >= offsets || llabs(before) >= offsets / 2 || may_be_all_padding ||
            llabs(dim_typical(upper_corner(source, axis))) + stride >= offsets / 2)
            return false;
    }
    return true;
}

static bool conv_source(const Gemm *gemm, const StridedView *view, TmaOperand *source) {
    const Node *node = gemm->node;
    const Window *window = node->attrs.gemm.window;
    const Dim *sizes = node->in[SIDE_A]->shape.dims;
    const int rank = window->rank;
    if (node->attrs.gemm.transposed)
        return false;
    // The stride of an axis of size 1 says nothing, so take the pixels' spacing from another.
    Dim spacing = sizes[rank + 1];
    for (int axis = 0; axis <= rank; axis++)
        spacing = dim_is(sizes[axis], 1) ? spacing : view->strides[axis];
    source->taps = 1;
    for (int axis = 0; axis < rank; axis++)
        source->taps *= window->size[axis];
    source->channels = node->in[SIDE_B]->shape.dims[rank + 1];
    if (!dim_is_constant(source->channels))
        return false;
    source->batch_channels = dim_is(gemm->batch, 1) ? 0 : source->channels.constant;
    add_axis(source, sizes[rank + 1], dim_of(1));
    if (gemm_is_pointwise(node)) {
        add_axis(source, gemm->m, spacing);
        return true;
    }
    if (rank > TMA_WINDOW_RANK)
        return false;
    for (int axis = rank; axis >= 0; spacing = dim_mul(spacing, sizes[axis--]))
        add_axis(source, sizes[axis], spacing);
    source->window_rank = rank;
    for (int axis = 0; axis < rank; axis++) {
        const int from = rank - 1 - axis;
        if (!dim_is_constant(window->before[from]))
            return false;
        source->window[axis].size = window->size[from];
        source->window[axis].stride = window->stride[from];
        source->window[axis].dilation = window->dilation[from];
        source->window[axis].before = window->before[from].constant;
        source->window[axis].outputs = node->shape.dims[from + 1];
    }
    return true;
}

static bool find_source(const GemmProblem *problem, Side side, bool folds_rows, TmaOperand *source) {
    const Node *node = problem->gemm.node;
    StridedView view;
    if (!group_operand(problem->group, problem->raw ? problem->raw : node->in[side], &view) ||
        dim_lower_bound(problem->gemm.k) < 1)
        return false;
    if (problem->raw)
        shape_dense_strides(&node->in[side]->shape, view.strides);
    *source = (TmaOperand){.port = view.port, .dtype = node->in[side]->dtype, .offset = view.offset};
    source->rounds_to_tf32 = source->dtype == KILN_FLOAT32 && !problem->is_split;
    if (node->op == OP_MATMUL ? !matmul_source(node->in[side], &view, source)
                              : side == SIDE_B || !conv_source(&problem->gemm, &view, source))
        return false;
    if (source->window_rank && folds_rows)
        fold_window_row(source);
    if (source->window_rank && !window_fits_tma(source))
        return false;
    const int unit = VECTOR_BYTES / problem->element;
    for (int axis = 1; axis < source->rank; axis++)
        if (dim_divisor(source->strides[axis]) % unit || dim_is(source->strides[axis], 0))
            return false;
    return dim_is(source->strides[0], 1) && dim_divisor(source->offset) % unit == 0 &&
           source->batch_channels % unit == 0 && problem->group->ports[view.port].alignment >= VECTOR_BYTES;
}

bool tma_operand_of(const GemmProblem *problem, Side side, TmaOperand *source) {
    return find_source(problem, side, true, source);
}

bool tma_image_of(const GemmProblem *problem, TmaOperand *source) {
    return find_source(problem, SIDE_A, false, source);
}

static Dim slices_per_tap(const TmaOperand *source, int row_bytes) {
    return dim_div_up(source->channels, dim_of(row_bytes / dtype_size(source->dtype)));
}

Dim tma_slices(const TmaOperand *source, int row_bytes) {
    return dim_times(slices_per_tap(source, row_bytes), source->taps);
}

// The lines from one output along the outermost axis to the next.
static Dim outer_pitch(const TmaOperand *source) {
    Dim pitch = dim_of(1);
    for (int axis = 0; axis < source->window_rank - 1; axis++)
        pitch = dim_mul(pitch, source->window[axis].outputs);
    return pitch;
}

double tma_share_with_data(const TmaOperand *source, int lines) {
    enum { SAMPLES = 32 };
    if (!source->window_rank)
        return 1;
    const TmaWindow *window = &source->window[source->window_rank - 1];
    const double outputs = (double)dim_typical(window->outputs),
                 size = (double)dim_typical(source->sizes[source->window_rank]),
                 span = lines / fmax(1, (double)dim_typical(outer_pitch(source)));
    const double taps = (double)window->size, stride = (double)window->stride, dilation = (double)window->dilation;
    double sum = 0;
    for (int i = 0; i < SAMPLES; i++) {
        const double top = outputs * (i + 0.5) / SAMPLES, bottom = top + span;
        const double begin = ceil(((double)window->before - floor(bottom) * stride) / dilation),
                     end = ceil((size + (double)window->before - floor(top) * stride) / dilation);
        sum += bottom >= outputs ? 1 : fmax(fmin(end, taps) - fmax(begin, 0), 1) / taps;
    }
    return sum / SAMPLES;
}

void tma_define_outer_axis(Prelude *prelude, const TmaOperand *source) {
    const TmaWindow *window = &source->window[source->window_rank - 1];
    prelude_int(prelude, "OUTER_TAPS", window->size);
    prelude_int(prelude, "OUTER_STRIDE", window->stride);
    prelude_int(prelude, "OUTER_DILATION", window->dilation);
    prelude_int(prelude, "OUTER_BEFORE", window->before);
    prelude_dim(prelude, "OUTER_SIZE", source->sizes[source->window_rank]);
    prelude_dim(prelude, "OUTER_OUTPUTS", window->outputs);
    prelude_dim(prelude, "OUTER_PITCH", outer_pitch(source));
}

static void yield_element(Formula *formula, const char *array, int index, Dim value) {
    formula_yield(formula, arena_format(formula->arena, "%s[%d]", array, index),
                  formula_from_index(formula, KILN_INT32, value));
}

void tma_define(Prelude *prelude, const char *name, const TmaOperand *source, Dim batches, Dim lines, int row_bytes,
                bool may_start_beyond) {
    Formula *formula = formula_create(prelude->arena, prelude->group);
    const Dim batch = formula_variable(formula, "batch", batches);
    Dim line = formula_variable(formula, "line", source->transposed || may_start_beyond ? dim_of(INT32_MAX) : lines);
    if (may_start_beyond) // a window outside its image is an illegal instruction
        line = dim_min(line, dim_plus(lines, -1));
    const Dim slice = formula_variable(formula, "slice", tma_slices(source, row_bytes));
    const Dim per_tap = slices_per_tap(source, row_bytes);
    const Dim channel =
        dim_times(source->taps > 1 ? dim_mod(slice, per_tap) : slice, row_bytes / dtype_size(source->dtype));
    yield_element(formula, "at", source->transposed, dim_add(channel, dim_times(batch, source->batch_channels)));
    Dim tap = dim_div(slice, per_tap);
    for (int axis = 0; axis < source->window_rank; axis++) {
        const Dim size = dim_of(source->window[axis].size), outputs = source->window[axis].outputs;
        const Dim start = dim_times(dim_mod(line, outputs), source->window[axis].stride);
        yield_element(formula, "at", axis + 1, dim_plus(start, -source->window[axis].before));
        yield_element(formula, "tap", axis, dim_times(dim_mod(tap, size), source->window[axis].dilation));
        line = dim_div(line, outputs);
        tap = dim_div(tap, size);
    }
    yield_element(formula, "at", source->window_rank + !source->transposed, line);
    for (int axis = source->window_rank + 2; axis < source->rank; axis++)
        yield_element(formula, "at", axis, dim_mod(dim_div(batch, source->batch_divisors[axis]), source->sizes[axis]));
    text_format(&prelude->text, "struct %s {\nstatic constexpr int RANK = %d, IM2COL = %d;\n", name, source->rank,
                source->window_rank > 0);
    define_member(prelude, "locate", "Index batch, Index line, Index slice, int *at, u16 *tap", formula);
    text_format(&prelude->text, "};\n");
}

TensorLayout tma_layout(const TmaOperand *source, const KernelArgs *call, int row_bytes) {
    const int element = dtype_size(source->dtype);
    TensorLayout layout = {
        .data = (const char *)call->ports[source->port] + size_in(call, source->offset) * element,
        .dtype = source->dtype,
        .rank = source->rank,
        .swizzle = row_bytes,
        .round_to_tf32 = source->rounds_to_tf32,
    };
    for (int axis = 0; axis < source->rank; axis++) {
        layout.sizes[axis] = size_in(call, source->sizes[axis]);
        if (axis > 0)
            layout.strides[axis - 1] = size_in(call, source->strides[axis]) * element;
    }
    return layout;
}

TensorMap tma_map(const Device *device, const TmaOperand *source, const KernelArgs *call, int lines, int row_bytes) {
    const int depth = row_bytes / dtype_size(source->dtype);
    TensorLayout layout = tma_layout(source, call, row_bytes);
    if (!source->window_rank)
        return gpu_tiled_map(
            device, &layout,
            (int[]){source->transposed ? PANEL_COLUMNS : depth, source->transposed ? depth : lines, 1, 1, 1});
    int lower[TMA_WINDOW_RANK], upper[TMA_WINDOW_RANK];
    for (int axis = 0; axis < source->window_rank; axis++) {
        const int64_t stride = source->window[axis].stride, outputs = size_in(call, source->window[axis].outputs);
        layout.steps[axis + 1] = (int)stride;
        lower[axis] = (int)-source->window[axis].before;
        upper[axis] = (int)(lower[axis] + (outputs - 1) * stride + 1 - layout.sizes[axis + 1]); // upper_corner
    }
    return gpu_im2col_map(device, &layout, lower, upper, depth, lines);
}
