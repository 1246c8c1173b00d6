#include "cpu/gemm/geometry.h"

enum { STAGED_TOGETHER = 16384 }; // bytes in a task, roughly

static bool is_transposed(const Node *node) { return node->op == OP_CONV && node->attrs.gemm.transposed; }

// Output position o has o + before = q * stride + phase, and reads the inputs just up to q. This is the first q.
static Dim first_quotient(const Window *window, int axis) {
    return dim_div(window->before[axis], dim_of(window->stride[axis]));
}

static void slide_window(Axis *axis, const Node *node, int number) {
    const Window *window = node_window(node);
    const int64_t stride = window->stride[number];
    if (!is_transposed(node)) {
        axis->before = window->before[number];
        axis->taps = window->size[number];
        axis->stride = stride;
        axis->dilation = window->dilation[number];
        return;
    }
    const Dim first = first_quotient(window, number);
    axis->taps = (window->size[number] - 1) * window->dilation[number] / stride + 1;
    axis->before = dim_sub(dim_of(axis->taps - 1), first);
    axis->positions = dim_sub(dim_div_up(dim_add(window->before[number], axis->positions), dim_of(stride)), first);
}

Geometry geometry_of_node(const Group *group, const Node *node, StridedView view) {
    const Shape *input = &node->in[0]->shape;
    const Shape *weights = node->op == OP_POOL ? input : &node->in[1]->shape;
    const int rank = input->rank - 1;
    const int64_t groups = node->op == OP_CONV ? node->attrs.gemm.groups : 1;
    Geometry geometry = {
        .node = node,
        .port = view.port,
        .dtype = group->ports[view.port].node->dtype,
        .offset = view.offset,
        .channel_step = dim_is(input->dims[rank], 1) ? dim_of(1) : view.strides[rank],
        .rank = rank,
        .groups = groups,
        .phases = 1,
        .taps = 1,
        .channels = weights->dims[weights->rank - 1],
        .columns = dim_div(node->shape.dims[rank], dim_of(groups)),
    };
    for (int axis = 0; axis < rank; axis++) {
        geometry.axes[axis] = (Axis){node->shape.dims[axis], input->dims[axis], dim_of(0), view.strides[axis], 1, 1, 1};
        if (node->op == OP_MATMUL || axis == 0)
            continue;
        slide_window(&geometry.axes[axis], node, axis - 1);
        geometry.taps *= geometry.axes[axis].taps;
        geometry.phases *= is_transposed(node) ? node->attrs.gemm.window->stride[axis - 1] : 1;
    }
    return geometry;
}

Geometry geometry_of(const Group *group) { return geometry_of_node(group, group->anchor, operand_view(group, 0)); }

Geometry geometry_as_one_group(Geometry geometry) {
    geometry.channels = dim_times(geometry.channels, geometry.groups);
    geometry.columns = dim_times(geometry.columns, geometry.groups);
    geometry.groups = 1;
    return geometry;
}

// From the first window's start to the last one's end.
static Dim reach(const Axis *axis) {
    Dim last = dim_times(dim_plus(axis->positions, -1), axis->stride);
    return dim_max(dim_of(0), dim_plus(last, (axis->taps - 1) * axis->dilation + 1));
}

static bool axis_pads(const Axis *axis) {
    if (!dim_is(axis->before, 0))
        return true;
    if (axis->taps == 1 && axis->stride == 1 && dim_same(axis->positions, axis->size))
        return false;
    return !dim_is(dim_less_equal(reach(axis), axis->size), 1);
}

bool geometry_pads(const Geometry *geometry) {
    for (int axis = 0; geometry->node->op == OP_CONV && axis < geometry->rank; axis++)
        if (axis_pads(&geometry->axes[axis]))
            return true;
    return false;
}

Dim geometry_positions(const Geometry *geometry, int first) {
    Dim positions = dim_of(1);
    for (int axis = first; axis < geometry->rank; axis++)
        positions = dim_mul(positions, geometry->axes[axis].positions);
    return positions;
}

int64_t geometry_weight_tap(const Geometry *geometry, int64_t phase, int64_t tap) {
    if (!is_transposed(geometry->node))
        return tap;
    const Window *window = geometry->node->attrs.gemm.window;
    int64_t found = 0;
    int64_t inner_taps = 1;
    for (int axis = window->rank - 1; axis >= 0; axis--) {
        const int64_t taps = geometry->axes[1 + axis].taps;
        const int64_t distance = phase % window->stride[axis] + (taps - 1 - tap % taps) * window->stride[axis];
        if (distance % window->dilation[axis] || distance / window->dilation[axis] >= window->size[axis])
            return -1;
        found += distance / window->dilation[axis] * inner_taps;
        inner_taps *= window->size[axis];
        phase /= window->stride[axis];
        tap /= taps;
    }
    return found;
}

static void place_pixel(const void *argument, Formula *formula, Dim plane, Dim row, Dim column, Dim *at) {
    const Geometry *geometry = argument;
    const Window *window = node_window(geometry->node);
    Dim positions[MAX_RANK];
    for (int axis = 0; axis < geometry->rank; axis++)
        positions[axis] = geometry->axes[axis].positions;
    index_split(geometry->rank, positions, row, at);
    at[geometry->rank] = dim_add(dim_mul(dim_div(plane, dim_of(geometry->phases)), geometry->columns), column);
    for (int axis = window->rank - 1; is_transposed(geometry->node) && axis >= 0; axis--) {
        const Dim stride = dim_of(window->stride[axis]);
        Dim *position = &at[1 + axis];
        *position = dim_mul(dim_add(*position, first_quotient(window, axis)), stride);
        *position = dim_sub(dim_add(*position, dim_mod(plane, stride)), window->before[axis]);
        plane = dim_div(plane, stride);
        Dim inside =
            dim_mul(dim_less_equal(dim_of(0), *position), dim_less(*position, geometry->node->shape.dims[1 + axis]));
        formula->guard = dim_mul(formula->guard, inside);
    }
}

Results geometry_results(const Geometry *geometry, DType sums) {
    return (Results){dim_of(geometry->groups * geometry->phases),
                     geometry_positions(geometry, 0),
                     geometry->columns,
                     sums,
                     place_pixel,
                     geometry,
                     true,
                     geometry->node};
}

bool can_pack_ahead(const Group *group, int operand) {
    const Node *node = group->anchor->in[operand];
    while (node->op != OP_INPUT && node->n_uses == 1)
        node = node->in[0];
    return node->op == OP_INPUT && node->n_uses == 1 && group->ports[node->attrs.index].is_constant;
}

void image_of(const Geometry *geometry, const KernelArgs *call, Image *image) {
    const int size = dtype_size(geometry->dtype);
    image->data = (char *)call->ports[geometry->port] + evaluate(call, geometry->offset) * size;
    image->rank = geometry->rank;
    image->channels = evaluate(call, geometry->channels);
    image->channel_step = evaluate(call, geometry->channel_step) * size;
    image->group_step = image->channels * image->channel_step;
    for (int i = 0; i < geometry->rank; i++) {
        const Axis *axis = &geometry->axes[i];
        image->lines[i] = (ImageAxis){evaluate(call, axis->positions),
                                      evaluate(call, axis->size),
                                      evaluate(call, axis->before),
                                      evaluate(call, axis->step) * size,
                                      axis->taps,
                                      axis->stride,
                                      axis->dilation};
    }
}

// ---- Staging ----

Dim staged_size(const Geometry *geometry, const Arithmetic *arithmetic) {
    Dim size = dim_times(dim_div_up(geometry->channels, dim_of(arithmetic->per_word)), geometry->groups * WORD);
    for (int axis = 0; axis < geometry->rank; axis++)
        size = dim_mul(size, reach(&geometry->axes[axis]));
    return size;
}

typedef struct {
    const Image *from, *to;
    const Geometry *geometry;
    const Arithmetic *arithmetic;
    int64_t pixels, tasks;
} Staging;

// Some pixels of one line, which is counted over all the other axes.
static void stage_pixels(const Staging *staging, int64_t line, int64_t first, int64_t end) {
    const Image *from = staging->from;
    const Image *to = staging->to;
    const ImageAxis *along = &from->lines[from->rank - 1];
    const ptrdiff_t step = to->lines[to->rank - 1].step;
    char *target = to->data + line * to->lines[to->rank - 1].size * step;
    const char *source = from->data;
    bool is_inside = true;
    for (int axis = from->rank - 2; axis >= 0; axis--) {
        int64_t position = line % to->lines[axis].size - from->lines[axis].before;
        line /= to->lines[axis].size;
        is_inside &= position >= 0 && position < from->lines[axis].size;
        source += position * from->lines[axis].step;
    }
    const int64_t inner_first = is_inside ? min_i64(end, max_i64(first, along->before)) : end;
    const int64_t inner_end = max_i64(inner_first, min_i64(end, along->before + along->size));
    memset(target + first * step, left_zero(staging->arithmetic), (size_t)((inner_first - first) * step));
    memset(target + inner_end * step, left_zero(staging->arithmetic), (size_t)((end - inner_end) * step));
    const int64_t together = from->channels % staging->arithmetic->per_word ? 1 : staging->geometry->groups;
    for (int64_t group = 0; inner_first < inner_end && group < staging->geometry->groups; group += together) {
        StridedBlock pixels = {(char *)source + (inner_first - along->before) * along->step + group * from->group_step,
                               along->step, from->channel_step};
        read_left(staging->arithmetic, (Rows){target + inner_first * step + group * to->group_step, step}, pixels,
                  staging->geometry->dtype, inner_end - inner_first, from->channels * together);
    }
}

static void stage_task(void *argument, int64_t task, int worker) {
    (void)worker;
    const Staging *staging = argument;
    const int64_t length = staging->to->lines[staging->to->rank - 1].size;
    const int64_t end = share_start(staging->pixels, staging->tasks, task + 1);
    for (int64_t pixel = share_start(staging->pixels, staging->tasks, task); pixel < end;) {
        const int64_t first = pixel % length;
        const int64_t count = min_i64(length - first, end - pixel);
        stage_pixels(staging, pixel / length, first, first + count);
        pixel += count;
    }
}

void image_stage(Image *image, const Geometry *geometry, const Arithmetic *arithmetic, const Device *device,
                 char *memory) {
    const Image from = *image;
    image->data = memory;
    image->channel_step = WORD / arithmetic->per_word;
    image->group_step = divide_up(image->channels, arithmetic->per_word) * WORD;
    Staging staging = {&from, image, geometry, arithmetic, 1};
    for (int axis = image->rank - 1; axis >= 0; axis--) {
        ImageAxis *line = &image->lines[axis];
        line->size = (line->positions - 1) * line->stride + (line->taps - 1) * line->dilation + 1;
        line->before = 0;
        line->step = staging.pixels * geometry->groups * image->group_step;
        staging.pixels *= line->size;
    }
    const int64_t bytes = image->lines[0].size * image->lines[0].step;
    const int threads = threads_for(device, (double)bytes * MEMORY_NS);
    staging.tasks = min_i64(staging.pixels, threads > 1 ? divide_up(bytes, STAGED_TOGETHER) : 1);
    parallel_for(threads, staging.tasks, stage_task, &staging);
}
