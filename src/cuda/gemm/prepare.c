// Rewrites products into the forms that tensor cores take well: dense convolutions over whole vectors of channels.
// The weights are rearranged while building, and the inputs by the kernel that copies or casts them anyway.
#include "cuda/gemm/problem.h"
#include "cuda/tactics.h"
#include "ir/build.h"
#include "ir/magnitude.h"

enum {
    MAX_SPATIAL_RANK = 3,
    NARROWEST_GROUP_BYTES = 64,
    CHANNELS_WORTH_A_COPY = 128, // with this many, a product takes much longer than a copy of its operand or result
};

// A convolution that is being rewritten.
typedef struct {
    Node *x, *w;
    Window window;
    int64_t groups;
    Dim spatial[MAX_SPATIAL_RANK];
    bool has_gaps;
    Node *mixed_signs; // or NULL
} Conv;

static Dim last_size(const Node *node) { return node->shape.dims[node->shape.rank - 1]; }
static int vector_elements(const Node *node) { return VECTOR_BYTES / dtype_size(node->dtype); }

static Node *pad_axis_with(Graph *g, Node *x, int axis, Dim before, Dim new_size, Node *fill) {
    return build_pad_axis(g, x, axis, before, dim_sub(dim_sub(new_size, before), x->shape.dims[axis]), fill);
}

static Node *pad_axis(Graph *g, Node *x, int axis, Dim before, Dim new_size) {
    return pad_axis_with(g, x, axis, before, new_size, build_scalar(g, x->dtype, (Scalar){0}));
}

// Readies the weights for gaps, and returns what fills those: minus zero, which the weights' own zeros then never are.
static Node *open_gaps(Graph *g, Conv *conv) {
    const DType dtype = conv->w->dtype;
    if (!dtype_is_float(dtype))
        return build_scalar(g, dtype, (Scalar){0});
    if (!conv->has_gaps)
        conv->w = build_map(g, MAP_ADD, dtype, (Node *[]){conv->w, build_float(g, dtype_compute(dtype), 0)});
    conv->has_gaps = true;
    return build_scalar(g, dtype, (Scalar){.f = -0.0});
}

static void pad_window(Graph *g, Conv *conv, int axis, int64_t before, int64_t new_size) {
    if (dim_is(conv->w->shape.dims[axis + 1], new_size))
        return;
    Node *gap = open_gaps(g, conv);
    conv->w = pad_axis_with(g, conv->w, axis + 1, dim_of(before), dim_of(new_size), gap);
}

static Node *pad_to_vectors(Graph *g, Node *x) {
    return pad_axis(g, x, x->shape.rank - 1, dim_of(0), dim_of(round_up(last_size(x).constant, vector_elements(x))));
}

// A product with the type and settings of `like`.
static Node *insert_conv(Graph *g, const Node *like, const Conv *conv) {
    Shape shape = SHAPE(conv->x->shape.dims[0]);
    for (int axis = 0; axis < conv->window.rank; axis++)
        shape_append(&shape, conv->spatial[axis]);
    shape_append(&shape, conv->w->shape.dims[0]);
    Attrs attrs = like->attrs;
    attrs.gemm.window = arena_copy(g->model->arena, &conv->window, sizeof conv->window);
    attrs.gemm.groups = conv->groups;
    attrs.gemm.transposed = false;
    attrs.gemm.has_gaps = conv->has_gaps;
    return graph_insert(g, OP_CONV, like->dtype, &shape, (Node *[]){conv->x, conv->w, conv->mixed_signs},
                        conv->mixed_signs ? 3 : 2, attrs);
}

// [first, blocks * stride..., last] as [first, blocks..., stride..., last].
static Node *split_blocks(Graph *g, Node *x, const Window *window) {
    const int rank = window->rank;
    Shape split = SHAPE(x->shape.dims[0]);
    int order[MAX_RANK] = {0};
    for (int axis = 0; axis < rank; axis++) {
        shape_append(&split, dim_div(x->shape.dims[axis + 1], dim_of(window->stride[axis])));
        shape_append(&split, dim_of(window->stride[axis]));
        order[1 + axis] = 1 + 2 * axis;
        order[1 + rank + axis] = 2 + 2 * axis;
    }
    shape_append(&split, last_size(x));
    order[1 + 2 * rank] = 1 + 2 * rank;
    return build_transpose(g, build_reshape(g, x, &split), order);
}

static Node *merge_axes(Graph *g, Node *x, int from, int to) {
    Shape merged = {0};
    for (int axis = 0; axis < x->shape.rank; axis = axis == from ? to : axis + 1)
        shape_append(&merged, shape_product(&x->shape, axis, axis == from ? to : axis + 1));
    return build_reshape(g, x, &merged);
}

// ---- Few or odd channels ----

// Writes an axis's padding out, and cuts off what no window reads.
static void make_padding_explicit(Graph *g, Conv *conv, int axis) {
    Window *window = &conv->window;
    const int64_t reach = (window->size[axis] - 1) * window->dilation[axis] + 1;
    const Dim size = dim_plus(dim_times(dim_plus(conv->spatial[axis], -1), window->stride[axis]), reach);
    conv->x = pad_axis(g, conv->x, axis + 1, window->before[axis], size);
    window->before[axis] = dim_of(0);
}

// Each block of `stride` pixels becomes one pixel, with all their channels.
static void move_strides_to_channels(Graph *g, Conv *conv) {
    Window *window = &conv->window;
    const int rank = window->rank;
    for (int axis = 0; axis < rank; axis++) {
        window->size[axis] = round_up(window->size[axis], window->stride[axis]);
        pad_window(g, conv, axis, 0, window->size[axis]);
        make_padding_explicit(g, conv, axis);
    }
    conv->x = merge_axes(g, split_blocks(g, conv->x, window), rank + 1, 2 * rank + 2);
    conv->w = merge_axes(g, split_blocks(g, conv->w, window), rank + 1, 2 * rank + 2);
    for (int axis = 0; axis < rank; axis++) {
        window->size[axis] /= window->stride[axis];
        window->stride[axis] = 1;
    }
}

// Whether a kernel has to make this operand in any case, so that rearranging it is free.
static bool is_copied_anyway(const Node *x) {
    bool changes = false;
    for (; x->op == OP_MAP || op_has(x->op, IS_VIEW); x = x->in[0])
        changes |= x->op != OP_RESHAPE;
    return changes && x->op == OP_INPUT;
}

static Node *widen_channels(Graph *g, Node *node, Conv conv) {
    const int rank = conv.window.rank;
    const int64_t channels = last_size(conv.x).constant;
    bool is_strided = false, is_dilated = false, has_taps = false;
    for (int axis = 0; axis < rank; axis++) {
        is_strided |= conv.window.stride[axis] > 1;
        is_dilated |= conv.window.dilation[axis] > 1;
        has_taps |= conv.window.size[axis] > 1;
    }
    if (channels % vector_elements(conv.x) == 0 || !(has_taps || is_copied_anyway(conv.x)))
        return node;
    if (channels < vector_elements(conv.x) && has_taps && !is_dilated) {
        // Without padding along the image's rows, a row of the window is one run of memory.
        make_padding_explicit(g, &conv, rank - 1);
        if (is_strided)
            move_strides_to_channels(g, &conv);
    }
    conv.x = pad_to_vectors(g, conv.x);
    conv.w = pad_to_vectors(g, conv.w);
    return insert_conv(g, node, &conv);
}

static Node *widen_depth(Graph *g, Node *node) {
    Node *a = node->in[SIDE_A];
    if (last_size(a).constant % vector_elements(a) == 0 ||
        !(is_copied_anyway(a) ||
          min_i64(dim_typical(gemm_of(node).m), dim_typical(last_size(node))) >= 2 * (int64_t)CHANNELS_WORTH_A_COPY))
        return node;
    Node *operands[] = {pad_to_vectors(g, a), pad_to_vectors(g, node->in[SIDE_B])};
    return graph_insert(g, OP_MATMUL, node->dtype, &node->shape, operands, 2, node->attrs);
}

// ---- Narrow groups: several become one, whose weights have gaps between them ----

static Node *merge_groups(Graph *g, Node *node, Conv conv) {
    const int64_t channels = last_size(conv.w).constant, bytes = channels * dtype_size(conv.w->dtype);
    int64_t count = 1;
    while (count < conv.groups &&
           (conv.groups % count || count * bytes < NARROWEST_GROUP_BYTES || count * bytes % VECTOR_BYTES))
        count++;
    if (channels == 1 || count == 1 || count * bytes > 4 * (int64_t)NARROWEST_GROUP_BYTES)
        return node;
    Shape result = conv.w->shape;
    result.dims[result.rank - 1] = dim_of(count * channels);
    enum { OWN_GROUP = 1, READ_GROUP = 4 };
    Shape spread = SHAPE(dim_of(conv.groups / count), dim_of(count), dim_of(result.dims[0].constant / conv.groups),
                         shape_product(&result, 1, result.rank - 1), dim_of(1), dim_of(channels));
    Node *gap = open_gaps(g, &conv), *w = build_reshape(g, conv.w, &spread);
    spread.dims[READ_GROUP] = dim_of(count);
    Node *is_own = build_binary(g, MAP_EQUAL, build_iota(g, &spread, OWN_GROUP), build_iota(g, &spread, READ_GROUP));
    conv.w = build_reshape(g, build_select(g, is_own, w, gap), &result);
    conv.groups /= count;
    return insert_conv(g, node, &conv);
}

// ---- Transposed convolution: an ordinary one, whose output channels hold a block of `stride` pixels ----

// [N, blocks..., stride... * C] as [N, blocks * stride..., C].
static Node *spread_blocks(Graph *g, Node *y, const Window *window, Dim channels) {
    const int rank = window->rank;
    Shape split = y->shape, spread = y->shape;
    int order[MAX_RANK] = {0};
    split.rank--;
    for (int axis = 0; axis < rank; axis++) {
        shape_append(&split, dim_of(window->stride[axis]));
        spread.dims[axis + 1] = dim_times(spread.dims[axis + 1], window->stride[axis]);
        order[1 + 2 * axis] = 1 + axis;
        order[2 + 2 * axis] = 1 + rank + axis;
    }
    shape_append(&split, channels);
    spread.dims[rank + 1] = channels;
    order[1 + 2 * rank] = 1 + 2 * rank;
    return build_reshape(g, build_transpose(g, build_reshape(g, y, &split), order), &spread);
}

static Node *untranspose(Graph *g, Node *node, Conv conv) {
    const Window *old = node->attrs.gemm.window;
    const int rank = old->rank;
    for (int axis = 0; axis < rank; axis++)
        if (!dim_is_constant(old->before[axis]) || old->before[axis].constant < 0 ||
            (old->dilation[axis] > 1 && old->stride[axis] > 1))
            return node;
    Dim skipped[MAX_RANK] = {0};
    for (int axis = 0; axis < rank; axis++) {
        const int64_t stride = old->stride[axis], size = old->size[axis], before = old->before[axis].constant;
        // Blocks that start at the output's first pixel may need a larger window. Others need a copy to cut the edge.
        int64_t front = round_up(before, stride) - before;
        if (divide_up(front + size, stride) > divide_up(size, stride) &&
            last_size(conv.x).constant >= CHANNELS_WORTH_A_COPY) {
            skipped[axis + 1] = dim_of(before % stride);
            front = 0;
        }
        const int64_t taps = divide_up(front + size, stride), last_tap = (before + front) / stride;
        pad_window(g, &conv, axis, front, taps * stride);
        conv.window.size[axis] = taps;
        conv.window.stride[axis] = 1;
        conv.window.before[axis] = dim_of((taps - 1) * old->dilation[axis] - last_tap);
        conv.spatial[axis] = dim_div_up(dim_add(conv.spatial[axis], skipped[axis + 1]), dim_of(stride));
    }
    conv.w = split_blocks(g, conv.w, old);
    for (int axis = 0; axis < rank; axis++)
        conv.w = build_reverse(g, conv.w, axis + 1);
    for (int axis = 0; axis < rank; axis++)
        conv.w = build_move_axis(g, conv.w, 1 + rank + axis, axis);
    conv.w = merge_axes(g, conv.w, 0, rank + 1);
    return build_slice(g, spread_blocks(g, insert_conv(g, node, &conv), old, last_size(node)), skipped, NULL,
                       &node->shape);
}

// ---- After nearest upsampling: a convolution of the small image, whose output channels hold a block of pixels ----

// Taps that read copies of one pixel become one. With fewer pixels than this, the larger weights would cost more.
enum { PIXELS_WORTH_MERGING = 512, LARGEST_FACTOR = 8 };

// How often a gather's index repeats each place along this axis; or 0.
static int64_t repeats_of(const Node *gather, int axis) {
    Node *index = gather->in[1 + axis];
    const Dim size = gather->shape.dims[axis], source_size = gather->in[0]->shape.dims[axis];
    if (dim_same(size, source_size))
        return dim_is(size, 1) || gather_passed_axis(index) == axis;
    const Node *line = unbroadcast(index), *quotient = line->op == OP_RESHAPE ? line->in[0] : line;
    Scalar factor;
    const bool repeats = node_is_map(quotient, MAP_DIV) && quotient->in[0]->op == OP_IOTA &&
                         dim_same(line->shape.dims[axis], quotient->shape.dims[0]) &&
                         constant_uniform(quotient->in[1], &factor) && factor.i > 0 && factor.i <= LARGEST_FACTOR &&
                         dim_same(size, dim_times(source_size, factor.i));
    return repeats ? factor.i : 0;
}

// What `x` is a nearest upsampling of, by the factors that it multiplies `stride` with.
static Node *undo_upsampling(Graph *g, Node *x, int64_t *stride) {
    const int last = x->shape.rank - 1;
    if (node_is_map(x, MAP_CAST) && x->n_uses == 1) {
        Node *small = undo_upsampling(g, x->in[0], stride);
        return small == x->in[0] ? x : build_cast(g, small, x->dtype);
    }
    if (x->op != OP_GATHER || x->n_uses > 1 || x->in[0]->shape.rank != x->shape.rank)
        return x;
    for (int axis = 0; axis <= last; axis++)
        if (axis == 0 || axis == last ? repeats_of(x, axis) != 1 : !repeats_of(x, axis))
            return x;
    for (int axis = 1; axis < last; axis++)
        stride[axis - 1] *= repeats_of(x, axis);
    return undo_upsampling(g, x->in[0], stride);
}

// For each pixel of a block, the sums of the weights whose taps meet. `blocks` has the new sizes, and the factors as
// its strides.
static Node *merge_taps(Graph *g, Node *w, const Window *blocks) {
    for (int axis = blocks->rank - 1; axis >= 0; axis--) {
        const int64_t factor = blocks->stride[axis];
        Shape merged = w->shape;
        merged.dims[axis + 1] = dim_of(blocks->size[axis]);
        Node *pixels[LARGEST_FACTOR];
        for (int64_t pixel = 0; pixel < factor; pixel++) {
            Node *padded = pad_axis(g, w, axis + 1, dim_of(pixel), dim_of(blocks->size[axis] * factor));
            Dim start[MAX_RANK] = {0};
            int64_t step[MAX_RANK];
            for (int i = 0; i < merged.rank; i++)
                step[i] = i == axis + 1 ? factor : 1;
            for (int64_t tap = 0; tap < factor; tap++) {
                start[axis + 1] = dim_of(tap);
                Node *taps = build_slice(g, padded, start, step, &merged);
                pixels[pixel] = tap ? build_add(g, pixels[pixel], taps) : taps;
            }
        }
        w = build_concat(g, pixels, (int)factor, 0);
    }
    return w;
}

static void merge_weights(Graph *g, Conv *conv, const Window *blocks) {
    Node *w = build_cast(g, conv->w, KILN_FLOAT32), *zero = build_float(g, KILN_FLOAT32, 0);
    Node *below = build_select(g, build_binary(g, MAP_LESS, w, zero), build_float(g, KILN_FLOAT32, -1), zero);
    Node *signs = build_select(g, build_binary(g, MAP_LESS, zero, w), build_float(g, KILN_FLOAT32, 1), below);
    Node *counts = merge_taps(g, build_full(g, KILN_FLOAT32, &w->shape, (Scalar){.f = 1}), blocks);
    conv->mixed_signs = build_binary(g, MAP_LESS, build_unary(g, MAP_ABS, merge_taps(g, signs, blocks)), counts);
    conv->w = build_cast(g, merge_taps(g, w, blocks), conv->w->dtype);
    Node *gap = open_gaps(g, conv);
    conv->w = build_select(g, build_binary(g, MAP_LESS, zero, counts), conv->w, gap);
}

static Node *convolve_before_upsampling(Graph *g, Node *node, Conv conv) {
    Window blocks = {conv.window.rank, .stride = {1, 1, 1}};
    conv.x = undo_upsampling(g, conv.x, blocks.stride);
    const Shape *small = &conv.x->shape;
    if (conv.x == node->in[SIDE_A] || !dtype_is_float(conv.w->dtype) || dtype_size(conv.w->dtype) == 1 ||
        last_size(conv.x).constant % vector_elements(conv.x) ||
        dim_typical(shape_product(small, 0, small->rank - 1)) < PIXELS_WORTH_MERGING)
        return NULL;
    Dim skipped[MAX_RANK] = {0};
    double taps_before = 1, taps_after = 1;
    for (int axis = 0; axis < blocks.rank; axis++) {
        const int64_t factor = blocks.stride[axis], before = conv.window.before[axis].constant;
        if (conv.window.stride[axis] > 1 || conv.window.dilation[axis] > 1 || factor > LARGEST_FACTOR ||
            !dim_is_constant(conv.window.before[axis]) || before < 0)
            return NULL;
        taps_before *= (double)conv.window.size[axis];
        conv.window.size[axis] = blocks.size[axis] = divide_up(conv.window.size[axis] + factor - 1, factor);
        taps_after *= (double)blocks.size[axis];
        conv.window.before[axis] = dim_of(divide_up(before, factor));
        skipped[axis + 1] = dim_of(round_up(before, factor) - before);
        const Dim pixels = conv.spatial[axis];
        conv.spatial[axis] = dim_div_up(dim_add(pixels, skipped[axis + 1]), dim_of(factor));
        if (dim_lower_bound(pixels) < 1) // an empty image stays so
            conv.spatial[axis] = dim_min(conv.spatial[axis], pixels);
    }
    if (taps_after >= taps_before || !constant_within(g, conv.w, 0, dtype_highest(conv.w->dtype).f / taps_before))
        return NULL;
    merge_weights(g, &conv, &blocks);
    return build_slice(g, spread_blocks(g, insert_conv(g, node, &conv), &blocks, last_size(node)), skipped, NULL,
                       &node->shape);
}

static Node *prepare_node(Graph *g, Node *node, void *target) {
    if (!op_has(node->op, IS_GEMM) || node->is_constant || !node->in[SIDE_B]->is_constant ||
        !dim_is_constant(last_size(node->in[SIDE_A])) || dim_is(shape_elements(&node->in[SIDE_B]->shape), 0))
        return node;
    const bool on_tensor_cores = gemm_tensor_type(node, target);
    if (node->op == OP_MATMUL)
        return on_tensor_cores ? widen_depth(g, node) : node;
    Conv conv = {node->in[SIDE_A], node->in[SIDE_B], *node->attrs.gemm.window, node->attrs.gemm.groups};
    if (conv.window.rank > MAX_SPATIAL_RANK)
        return node;
    for (int axis = 0; axis < conv.window.rank; axis++)
        conv.spatial[axis] = node->shape.dims[axis + 1];
    if (node->attrs.gemm.transposed)
        return conv.groups == 1 && conv.w->dtype != KILN_FLOAT64 ? untranspose(g, node, conv) : node;
    if (!on_tensor_cores)
        return node;
    if (conv.groups > 1)
        return merge_groups(g, node, conv);
    Node *smaller = convolve_before_upsampling(g, node, conv);
    return smaller ? smaller : widen_channels(g, node, conv);
}

// ---- Weights with several readers ----

static void mark_shared_weights(const Graph *g) {
    Arena *scratch = arena_scratch();
    bool *is_gathered = NEW_ARRAY(scratch, bool, g->next_id);
    FOR_EACH_NODE (node, g)
        if (node->op == OP_GATHER)
            is_gathered[node->in[0]->id] = true;
    FOR_EACH_NODE (node, g)
        if (node->op == OP_MATMUL && node->in[SIDE_B]->is_constant)
            node->attrs.gemm.shares_weights = g->model->shares_weights || is_gathered[node->in[SIDE_B]->id];
    arena_destroy(scratch);
}

void cuda_prepare(Device *device, Graph *graph) {
    graph_rewrite(graph, prepare_node, (void *)gpu_target(device));
    mark_shared_weights(graph);
    cuda_split_norms(gpu_target(device), graph);
}
