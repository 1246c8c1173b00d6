// Convolutions, pooling, and the other layers of a classic image network.
#include "layers/lowering.h"

enum { ROUND_DOWN, ROUND_UP, SAME_UPPER, SAME_LOWER, CAFFE_ROUND_DOWN, CAFFE_ROUND_UP, PADDING_MODES };
enum { POOL_MAX, POOL_AVERAGE, POOL_BLEND, POOLING_TYPES };

static const char *window_name(const Object *layer) {
    return ((const Layer *)layer)->type == LAYER_POOLING ? "window_size_nd" : "kernel_size_nd";
}

// Until it is set, the property has its fallback for each axis of the window.
static Value get_spatial(Object *layer, Slot slot) {
    if (is_set(layer, slot.property->name))
        return object_load(layer, slot);
    const Ints items = ints_repeat((int)value_of(layer, window_name(layer)).count, (int64_t)slot.property->fallback);
    return dims_value(items.count, items.at);
}

static Value get_padding(Object *layer, Slot slot UNUSED) { return value_of(layer, "pre_padding"); }

static void set_padding(Object *layer, Slot slot UNUSED, Value padding) {
    object_store(layer, object_slot(layer, "pre_padding", NULL, 0), padding);
    object_store(layer, object_slot(layer, "post_padding", NULL, 0), padding);
}

// A window over all axes but the channels' shows that a network without flags was written for an implicit batch.
static void set_window(Object *object, Slot slot, Value window) {
    Layer *layer = (Layer *)object;
    object_store(object, slot, window);
    if (layer->network->is_implicit || !network_may_be_implicit(layer->network))
        return;
    Value shape;
    kiln_status_free(kiln_trt_get(&layer->inputs.items[0]->object, "shape", NULL, 0, &shape));
    if (shape.kind && shape.count == window.count + 1)
        network_make_implicit(layer->network);
}

#define WINDOW_PROPERTIES(window)                                                                                  \
    {window, KILN_TRT_DIMS, .set = set_window}, {"stride_nd", KILN_TRT_DIMS, .fallback = 1, .get = get_spatial},   \
        {"padding_nd", KILN_TRT_DIMS, .get = get_padding, .set = set_padding},                                     \
        {"pre_padding", KILN_TRT_DIMS, .get = get_spatial}, {"post_padding", KILN_TRT_DIMS, .get = get_spatial}, { \
        "padding_mode", KILN_TRT_INT, .choices = PADDING_MODES                                                     \
    }

typedef struct {
    int rank; // the spatial axes
    int64_t mode;
    Ints size, stride, before, after;
    kiln_value *batch; // the sizes before the channels, if there are several
} Window;

static Ints positive_sizes(const Lowering *l, const char *name, int count) {
    const Ints list = sizes(l, name, count);
    for (int i = 0; i < list.count; i++)
        if (list.at[i] < 1 || list.at[i] > INT32_MAX)
            layer_fail(l, "%s is %s, but must be positive", name, dims_text(list.count, list.at));
    return list;
}

// ONNX has one axis before the channels, so this joins those of the input if it has more.
static Window read_window(const Lowering *l) {
    Window w = {.mode = integer(l, "padding_mode"), .size = positive_sizes(l, window_name(&l->layer->object), -1)};
    w.rank = w.size.count;
    const int rank = rank_of(l->in[0]);
    if (rank < w.rank + 2)
        layer_fail(l, "a window with %d axes needs an input of rank %d or more, not %d", w.rank, w.rank + 2 - l->lead,
                   rank - l->lead);
    if (rank > w.rank + 2) {
        w.batch = NODE(l, "Shape", {l->in[0]}, {INT("end", rank - w.rank - 1)});
        kiln_value *item = NODE(l, "Shape", {l->in[0]}, {INT("start", rank - w.rank - 1)});
        l->in[0] = reshape_to(l, l->in[0], NODE(l, "Concat", {vector(l, LIST(-1)), item}, {INT("axis", 0)}));
    }
    w.stride = positive_sizes(l, "stride_nd", w.rank);
    w.before = sizes(l, "pre_padding", w.rank);
    w.after = w.mode >= CAFFE_ROUND_DOWN ? w.before : sizes(l, "post_padding", w.rank);
    return w;
}

static kiln_value *with_batch_axes(const Lowering *l, const Window *w, kiln_value *y) {
    if (!w->batch)
        return y;
    return reshape_to(l, y, NODE(l, "Concat", {w->batch, NODE(l, "Shape", {y}, {INT("start", 1)})}, {INT("axis", 0)}));
}

static bool is_same(const Window *w) { return w->mode == SAME_UPPER || w->mode == SAME_LOWER; }
static bool rounds_up(const Window *w) { return w->mode == ROUND_UP || w->mode == CAFFE_ROUND_UP; }

static Ints pads_of(const Window *w) {
    Ints pads = w->before;
    ints_add_all(&pads, w->after);
    return pads;
}

static kiln_attribute padding_attribute(const Window *w, const Ints *pads) {
    const char *same = w->mode == SAME_UPPER ? "SAME_UPPER" : "SAME_LOWER";
    return is_same(w) ? (kiln_attribute)TEXT("auto_pad", same) : (kiln_attribute)INTS("pads", *pads);
}

// ---- Convolutions ----

// The input, the kernel and the bias, in one type. The weights come from settings unless inputs take their place.
static void read_operands(const Lowering *l, const Window *w, bool is_transposed, kiln_value *operands[3]) {
    const int64_t maps = integer(l, "num_output_maps"), groups = integer(l, "num_groups");
    const int64_t channels = size_of(l->in[0], 1);
    if (channels < 0)
        layer_fail(l, "the number of its input's channels must not be dynamic");
    if (groups < 1 || maps < 1 || maps % groups || channels % groups)
        layer_fail(l, "%lld groups do not divide %lld channels and %lld output maps", (long long)groups,
                   (long long)channels, (long long)maps);
    Ints shape = is_transposed ? LIST(channels, maps / groups) : LIST(maps, channels / groups);
    ints_add_all(&shape, w->size);
    operands[0] = l->in[0];
    operands[1] = input(l, 1) ? reshape(l, l->in[1], shape) : weights(l, "kernel", shape);
    operands[2] = input(l, 2) ? reshape(l, l->in[2], LIST(maps)) : weights(l, "bias", LIST(maps));
    if (!operands[1])
        layer_fail(l, "it has no kernel");
    promote(l, 3, operands);
}

static kiln_value *lower_convolution(Lowering *l) {
    Window w = read_window(l);
    kiln_value *in[3];
    read_operands(l, &w, false, in);
    for (int axis = 0; axis < w.rank && rounds_up(&w); axis++)
        w.after.at[axis] += w.stride.at[axis] - 1;
    const Ints pads = pads_of(&w), dilation = positive_sizes(l, "dilation_nd", w.rank);
    kiln_value *y = NODE(l, "Conv", {in[0], in[1], in[2]},
                         {INTS("strides", w.stride), INTS("dilations", dilation),
                          INT("group", integer(l, "num_groups")), padding_attribute(&w, &pads)});
    return with_batch_axes(l, &w, y);
}

static kiln_value *lower_deconvolution(Lowering *l) {
    Window w = read_window(l);
    kiln_value *in[3];
    read_operands(l, &w, true, in);
    const Ints dilation = positive_sizes(l, "dilation_nd", w.rank);
    Ints extra = {0};
    for (int axis = 0; axis < w.rank; axis++) {
        if (is_same(&w)) {
            const int64_t total = max_i64(1 + dilation.at[axis] * (w.size.at[axis] - 1) - w.stride.at[axis], 0);
            w.before.at[axis] = w.mode == SAME_UPPER ? total / 2 : total - total / 2;
            w.after.at[axis] = total - w.before.at[axis];
        }
        // Negative padding is how TensorRT says output padding.
        ints_add(&extra, max_i64(-w.after.at[axis], 0));
        w.after.at[axis] += extra.at[axis];
    }
    const Ints pads = pads_of(&w);
    kiln_value *y = NODE(l, "ConvTranspose", {in[0], in[1], in[2]},
                         {INTS("strides", w.stride), INTS("dilations", dilation),
                          INT("group", integer(l, "num_groups")), INTS("pads", pads), INTS("output_padding", extra)});
    return with_batch_axes(l, &w, y);
}

static const Property convolution_properties[] = {
    WINDOW_PROPERTIES("kernel_size_nd"),
    {"dilation_nd", KILN_TRT_DIMS, .fallback = 1, .get = get_spatial},
    {"num_output_maps", KILN_TRT_INT},
    {"num_groups", KILN_TRT_INT, .fallback = 1},
    {"kernel", KILN_TRT_WEIGHTS},
    {"bias", KILN_TRT_WEIGHTS},
    {0},
};

static const LayerKind convolution = {
    {"Convolution", convolution_properties, &layer_class}, LAYER_CONVOLUTION, {1, 3}, lower_convolution};
static const LayerKind deconvolution = {
    {"Deconvolution", convolution_properties, &layer_class}, LAYER_DECONVOLUTION, {1, 3}, lower_deconvolution};

// From [..., C, H, W] to [..., K, 1, 1].
static kiln_value *lower_fully_connected(Lowering *l) {
    const int outer = rank_of(l->in[0]) - 3;
    const int64_t channels = integer(l, "num_output_channels");
    int64_t inner = 1;
    for (int axis = outer; axis < outer + 3; axis++)
        if (outer < l->lead || size_of(l->in[0], axis) < 0 ||
            __builtin_mul_overflow(inner, size_of(l->in[0], axis), &inner))
            layer_fail(l, "its input must end with three axes whose sizes are not dynamic");
    const Ints shape = LIST(channels, inner);
    kiln_value *kernel = input(l, 1) ? reshape(l, l->in[1], shape) : weights(l, "kernel", shape);
    kiln_value *bias = weights(l, "bias", LIST(channels));
    if (!kernel)
        layer_fail(l, "it has no kernel");
    Ints rows = ints_repeat(outer, 0);
    ints_add(&rows, inner);
    kiln_value *y = binary(l, "MatMul", reshape(l, l->in[0], rows), transpose(l, kernel, LIST(1, 0)));
    return unsqueeze(l, bias ? binary(l, "Add", y, bias) : y, LIST(-2, -1));
}

static const LayerKind fully_connected = {
    {"Fully Connected",
     PROPERTIES({"num_output_channels", KILN_TRT_INT}, {"kernel", KILN_TRT_WEIGHTS}, {"bias", KILN_TRT_WEIGHTS}),
     &layer_class},
    KILN_TRT_FULLY_CONNECTED,
    {1, 2},
    lower_fully_connected};

// ---- Pooling ----

// TensorRT's rounding up keeps a last window that holds none of the input, and ONNX's drops it.
static void refuse_empty_window(const Lowering *l, const Window *w) {
    for (int axis = 0; axis < w->rank && w->mode == ROUND_UP; axis++) {
        const int64_t size = size_of(l->in[0], axis + 2), end = size + w->before.at[axis];
        const int64_t last = round_up(max_i64(end + w->after.at[axis] - w->size.at[axis], 0), w->stride.at[axis]);
        if (size > 0 && last >= end)
            layer_fail(l, "with EXPLICIT_ROUND_UP, its last window would lie wholly outside the input");
    }
}

static kiln_value *pool(const Lowering *l, const Window *w, bool is_average) {
    const Ints pads = pads_of(w);
    const int64_t includes_padding = !integer(l, "average_count_excludes_padding");
    kiln_value *y = NODE(l, is_average ? "AveragePool" : "MaxPool", {l->in[0]},
                         {INTS("kernel_shape", w->size), INTS("strides", w->stride), INT("ceil_mode", rounds_up(w)),
                          padding_attribute(w, &pads), INT(is_average ? "count_include_pad" : NULL, includes_padding)});
    return with_batch_axes(l, w, y);
}

static kiln_value *lower_pooling(Lowering *l) {
    const Window w = read_window(l);
    refuse_empty_window(l, &w);
    if (integer(l, "pooling_type") != POOL_BLEND)
        return pool(l, &w, integer(l, "pooling_type") == POOL_AVERAGE);
    const kiln_dtype dtype = dtype_of(l->in[0]);
    const float blend = real(l, "blend_factor");
    return binary(l, "Add", binary(l, "Mul", pool(l, &w, false), number(l, dtype, 1 - blend)),
                  binary(l, "Mul", pool(l, &w, true), number(l, dtype, blend)));
}

static const LayerKind pooling = {
    {"Pooling",
     PROPERTIES(WINDOW_PROPERTIES("window_size_nd"), {"pooling_type", KILN_TRT_INT, .choices = POOLING_TYPES},
                {"blend_factor", KILN_TRT_FLOAT}, {"average_count_excludes_padding", KILN_TRT_INT, .fallback = 1}),
     &layer_class},
    LAYER_POOLING,
    {1, 1},
    lower_pooling};

// ---- Others ----

static kiln_value *lower_lrn(Lowering *l) {
    if (rank_of(l->in[0]) != 4)
        layer_fail(l, "it needs an input of rank %d", 4 - l->lead);
    return NODE(l, "LRN", {l->in[0]},
                {INT("size", integer(l, "window_size")), FLOAT("alpha", real(l, "alpha")),
                 FLOAT("beta", real(l, "beta")), FLOAT("bias", real(l, "k"))});
}

static const LayerKind lrn = {{"LRN",
                               PROPERTIES({"window_size", KILN_TRT_INT}, {"alpha", KILN_TRT_FLOAT},
                                          {"beta", KILN_TRT_FLOAT}, {"k", KILN_TRT_FLOAT}),
                               &layer_class},
                              LAYER_LRN,
                              {1, 1},
                              lower_lrn};

static kiln_value *lower_padding(Lowering *l) {
    Ints pads = sizes(l, "pre_padding_nd", -1);
    const int rank = rank_of(l->in[0]), count = pads.count;
    if (count > rank - l->lead)
        layer_fail(l, "it pads %d axes, but its input has only %d", count, rank - l->lead);
    ints_add_all(&pads, sizes(l, "post_padding_nd", count));
    return NODE(l, "Pad", {l->in[0], vector(l, pads), NULL, vector(l, ints_range(rank - count, rank))});
}

static const LayerKind padding = {
    {"Padding", PROPERTIES({"pre_padding_nd", KILN_TRT_DIMS}, {"post_padding_nd", KILN_TRT_DIMS}), &layer_class},
    LAYER_PADDING,
    {1, 1},
    lower_padding};

const LayerKind *const window_layers[] = {&convolution, &deconvolution, &fully_connected, &pooling, &lrn, &padding,
                                          NULL};
