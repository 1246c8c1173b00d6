// Layers that make a tensor, or give one another shape.
#include "layers/lowering.h"

// A setting is NONE while an input takes its place.
static Value get_unless_replaced(Object *object, Slot slot) {
    const TensorList *inputs = &((Layer *)object)->inputs;
    const int index = slot.property->input;
    return index < inputs->count && inputs->items[index] ? (Value){KILN_TRT_NONE} : object_load(object, slot);
}

#define REPLACEABLE(name, index) \
    { name, KILN_TRT_DIMS, OPTIONAL, .get = get_unless_replaced, .input = index }

// ---- Sources ----

static kiln_value *lower_constant(Lowering *l) {
    Ints shape = ints_repeat(l->lead, 1);
    ints_add_all(&shape, sizes(l, "shape", -1));
    kiln_value *y = weights(l, "weights", shape);
    if (!y)
        layer_fail(l, "it has no weights");
    return y;
}

static const LayerKind constant = {
    {"Constant", PROPERTIES({"shape", KILN_TRT_DIMS}, {"weights", KILN_TRT_WEIGHTS}), &layer_class},
    LAYER_CONSTANT,
    {0, 0},
    lower_constant};

static kiln_value *lower_shape(Lowering *l) {
    return cast(l, NODE(l, "Shape", {l->in[0]}), int_of(l->layer->network, "has_no_int64") ? KILN_INT32 : KILN_INT64);
}

static const LayerKind shape_of = {
    {"Shape", .base = &layer_class}, LAYER_SHAPE, {1, 1}, lower_shape, .needs_explicit_batch = true};

enum { LINSPACE, RANDOM_UNIFORM, RANDOM_NORMAL, FILL_OPERATIONS };

// Input 0 takes the place of the shape, which `.input` cannot say.
static void set_fill_shape(Object *layer, Slot slot, Value shape) {
    object_store(layer, slot, shape);
    if (((Layer *)layer)->inputs.count)
        ((Layer *)layer)->inputs.items[0] = NULL;
}

// The later of alpha and alpha_int64 counts.
static void set_fill_float(Object *layer, Slot slot, Value value) {
    object_store(layer, slot, value);
    const char *twin = slot.property->input == 1 ? "alpha_int64" : "beta_int64";
    object_store(layer, object_slot(layer, twin, NULL, 0), (Value){KILN_TRT_NONE});
}

static kiln_value *fill_parameter(const Lowering *l, int index, kiln_dtype dtype) {
    const Value exact = setting(l, index == 1 ? "alpha_int64" : "beta_int64");
    if (input(l, index) || exact.kind)
        return cast(l, input(l, index) ? l->in[index] : index_number(l, exact.integer), dtype);
    return number(l, dtype, setting(l, index == 1 ? "alpha" : "beta").real);
}

static kiln_value *item(const Lowering *l, kiln_value *list, int index) {
    return NODE(l, "Gather", {list, vector(l, LIST(index))});
}

static kiln_dtype fill_type(const Lowering *l) {
    if (is_set(l->layer, "to_type"))
        return dtype_from_trt(integer(l, "to_type"));
    const kiln_dtype asked = layer_output_type(l->layer, 0);
    return asked ? asked : input(l, 1) ? dtype_of(l->in[1]) : KILN_FLOAT32;
}

static kiln_value *lower_fill(Lowering *l) {
    const int64_t operation = integer(l, "operation");
    const kiln_dtype dtype = fill_type(l);
    const kiln_dtype working = operation == LINSPACE && !dtype_is_float(dtype) ? KILN_INT64 : KILN_FLOAT32;
    kiln_value *shape = input(l, 0) ? index_input(l, 0) : vector(l, sizes(l, "shape", -1));
    kiln_value *alpha = fill_parameter(l, 1, working), *beta = fill_parameter(l, 2, working), *y = alpha;
    if (rank_of(shape) != 1 || size_of(shape, 0) < 0 || size_of(shape, 0) > KILN_MAX_RANK)
        layer_fail(l, "its shape must be a vector whose length is not dynamic");
    if (operation != LINSPACE) {
        const bool is_uniform = operation == RANDOM_UNIFORM;
        y = NODE(l, is_uniform ? "RandomUniformLike" : "RandomNormalLike", {NODE(l, "ConstantOfShape", {shape})});
        y = binary(l, "Mul", y, is_uniform ? binary(l, "Sub", beta, alpha) : beta);
        return cast(l, binary(l, "Add", y, alpha), dtype);
    }
    const int rank = (int)size_of(shape, 0);
    if (rank_of(beta) ? size_of(beta, 0) != rank : rank != 1)
        layer_fail(l, "LINSPACE needs a beta for each of its %d axes", rank);
    for (int axis = 0; axis < rank; axis++) {
        kiln_value *steps = binary(l, "Mul", iota(l, item(l, shape, axis)), rank_of(beta) ? item(l, beta, axis) : beta);
        y = binary(l, "Add", y, along(l, steps, axis, rank));
    }
    return cast(l, y, dtype);
}

static const LayerKind fill = {
    {"Fill",
     PROPERTIES({"shape", KILN_TRT_DIMS, .set = set_fill_shape},
                {"operation", KILN_TRT_INT, .choices = FILL_OPERATIONS},
                {"alpha", KILN_TRT_FLOAT, .set = set_fill_float, .input = 1},
                {"beta", KILN_TRT_FLOAT, .fallback = 1, .set = set_fill_float, .input = 2},
                {"alpha_int64", KILN_TRT_INT, OPTIONAL, .input = 1}, {"beta_int64", KILN_TRT_INT, OPTIONAL, .input = 2},
                {"to_type", KILN_TRT_INT, .choices = TRT_TYPES}),
     &layer_class},
    LAYER_FILL,
    {0, 3},
    lower_fill,
    .needs_explicit_batch = true};

// ---- Rearranging ----

// A Permutation has room for any rank, and only its first items count.
static kiln_value *permute(const Lowering *l, kiln_value *x, const char *name) {
    if (!is_set(l->layer, name))
        return x;
    const Ints given = sizes(l, name, -1);
    const int rank = rank_of(x) - l->lead;
    Ints order = ints_range(0, l->lead);
    unsigned seen = 0;
    for (int i = 0; i < rank; i++) {
        if (i >= given.count || given.at[i] < 0 || given.at[i] >= rank || seen >> given.at[i] & 1)
            layer_fail(l, "%s is %s, which is no permutation of %d axes", name,
                       dims_text(min_i64(given.count, rank), given.at), rank);
        seen |= 1U << given.at[i];
        ints_add(&order, given.at[i] + l->lead);
    }
    return transpose(l, x, order);
}

static Value get_permutation(Object *layer, Slot slot) {
    enum { TENSORRT_MAX_RANK = 8 };
    const Ints same = ints_range(0, TENSORRT_MAX_RANK);
    return is_set(layer, slot.property->name) ? object_load(layer, slot) : dims_value(same.count, same.at);
}

static kiln_value *lower_shuffle(Lowering *l) {
    kiln_value *y = permute(l, l->in[0], "first_transpose"), *shape = index_input(l, 1);
    if (!shape && is_set(l->layer, "reshape_dims")) {
        Ints dims = ints_repeat(l->lead, 0);
        ints_add_all(&dims, sizes(l, "reshape_dims", -1));
        shape = vector(l, dims);
    }
    if (shape)
        y = NODE(l, "Reshape", {y, shape}, {INT("allowzero", !l->lead && !integer(l, "zero_is_placeholder"))});
    return permute(l, y, "second_transpose");
}

static const LayerKind shuffle = {
    {"Shuffle",
     PROPERTIES({"first_transpose", KILN_TRT_DIMS, .get = get_permutation}, REPLACEABLE("reshape_dims", 1),
                {"second_transpose", KILN_TRT_DIMS, .get = get_permutation},
                {"zero_is_placeholder", KILN_TRT_INT, .fallback = 1}),
     &layer_class},
    LAYER_SHUFFLE,
    {1, 2},
    lower_shuffle};

static kiln_value *lower_squeeze(Lowering *l) {
    return NODE(l, l->layer->type == LAYER_SQUEEZE ? "Squeeze" : "Unsqueeze", {l->in[0], index_input(l, 1)});
}

static const LayerKind squeezing = {{"Squeeze", .base = &layer_class}, LAYER_SQUEEZE, {2, 2}, lower_squeeze};
static const LayerKind unsqueezing = {{"Unsqueeze", .base = &layer_class}, LAYER_UNSQUEEZE, {2, 2}, lower_squeeze};

static Value get_concatenation_axis(Object *layer, Slot slot) {
    return is_set(layer, "axis") ? object_load(layer, slot) : int_value(channel_axis_of(layer));
}

static kiln_value *lower_concatenation(Lowering *l) {
    const int count = l->layer->inputs.count;
    require_equal_ranks(l, count, l->in);
    promote(l, count, l->in);
    // With an implicit batch, a constant is the same for each of its items.
    kiln_value *batched = NULL;
    for (int i = 0; i < count && l->lead; i++)
        batched = size_of(l->in[i], 0) < 0 ? l->in[i] : batched;
    for (int i = 0; i < count && batched; i++)
        l->in[i] = size_of(l->in[i], 0) < 0 ? l->in[i] : expand_first(l, l->in[i], batched);
    const int axis = axis_setting(l, "axis", rank_of(l->in[0]));
    return NODE(l, "Concat", .attributes = {INT("axis", axis)}, .count = count, .list = l->in);
}

static const LayerKind concatenation = {
    {"Concatenation", PROPERTIES({"axis", KILN_TRT_INT, .get = get_concatenation_axis}), &layer_class},
    LAYER_CONCATENATION,
    {1, ANY_NUMBER},
    lower_concatenation};

// ---- Slices ----

enum { SLICE_START = 1, SLICE_SIZE, SLICE_STRIDE, SLICE_FILL, SLICE_AXES };

// The start, size or stride along one axis: a vector of one element, and its value if a setting gives that.
typedef struct {
    kiln_value *value;
    bool is_known;
    int64_t known;
} Bound;

static Bound read_bound(const Lowering *l, const char *name, int index, int place, int count) {
    kiln_value *list = index_input(l, index);
    if (list && (rank_of(list) != 1 || size_of(list, 0) != count))
        layer_fail(l, "input %d must be a vector of %d items", index, count);
    if (list)
        return (Bound){item(l, list, place)};
    const int64_t known = sizes(l, name, count).at[place];
    return (Bound){vector(l, LIST(known)), true, known};
}

static Ints sliced_axes(const Lowering *l, int rank) {
    Ints axes = is_set(l->layer, "axes") ? sizes(l, "axes", -1) : ints_range(0, rank - l->lead);
    if (input(l, SLICE_AXES)) {
        const kiln_tensor *given;
        require_success(kiln_value_constant(l->in[SLICE_AXES], &given));
        if (!given || given->rank != 1 || (given->dtype != KILN_INT32 && given->dtype != KILN_INT64))
            layer_fail(l, "its axes must be a vector of integers from a constant layer");
        axes = (Ints){0};
        for (int i = 0; i < given->shape[0]; i++)
            ints_add(&axes, scalar_load(given->dtype, given->data, i).i);
    }
    unsigned seen = 0;
    for (int i = 0; i < axes.count; i++) {
        axes.at[i] += axes.at[i] < 0 ? rank : l->lead;
        if (axes.at[i] < l->lead || axes.at[i] >= rank || seen >> axes.at[i] & 1)
            layer_fail(l, "its axes must be distinct axes of its input");
        seen |= 1U << axes.at[i];
    }
    return axes;
}

// Whether settings alone show that the slice lies within the axis.
static bool is_inside(int64_t length, Bound start, Bound size, Bound stride) {
    int64_t last;
    if (length < 0 || !start.is_known || !size.is_known || !stride.is_known ||
        __builtin_mul_overflow(size.known - 1, stride.known, &last) || __builtin_add_overflow(last, start.known, &last))
        return false;
    return !size.known || (min_i64(start.known, last) >= 0 && max_i64(start.known, last) < length);
}

static kiln_value *cut(const Lowering *l, kiln_value *x, int axis, Bound start, Bound size, Bound stride) {
    kiln_value *end = binary(l, "Add", start.value, binary(l, "Mul", size.value, stride.value));
    kiln_value *y = NODE(l, "Slice", .count = 5,
                         .list = (kiln_value *[]){x, start.value, end, vector(l, LIST(axis)), stride.value});
    // ONNX shortens a slice that passes the end. This makes that an error.
    kiln_value *before = NODE(l, "Shape", {x}, {INT("end", axis)}),
               *after = NODE(l, "Shape", {x}, {INT("start", axis + 1)});
    return reshape_to(l, y, NODE(l, "Concat", {before, size.value, after}, {INT("axis", 0)}));
}

static kiln_value *sample(const Lowering *l, kiln_value *x, int axis, kiln_value *places, int64_t mode) {
    kiln_value *length = extent(l, x, axis), *zero = index_number(l, 0), *one = index_number(l, 1);
    kiln_value *last = binary(l, "Sub", length, one), *inside = binary(l, "Min", binary(l, "Max", places, zero), last);
    if (mode == SAMPLE_STRICT) // ONNX would count a negative place from the end
        inside = NODE(l, "Where", {binary(l, "Less", places, zero), length, places});
    if (mode == SAMPLE_WRAP)
        inside = binary(l, "Mod", places, length);
    if (mode == SAMPLE_REFLECT) {
        kiln_value *period = binary(l, "Max", binary(l, "Add", last, last), one);
        inside = binary(l, "Mod", places, period);
        inside = binary(l, "Min", inside, binary(l, "Sub", period, inside));
    }
    kiln_value *y = NODE(l, "Gather", {x, inside}, {INT("axis", axis)});
    if (mode != SAMPLE_FILL)
        return y;
    kiln_value *filler = input(l, SLICE_FILL) ? cast(l, l->in[SLICE_FILL], dtype_of(x)) : number(l, dtype_of(x), 0);
    kiln_value *is_real = along(l, binary(l, "Equal", places, inside), axis, rank_of(x));
    return NODE(l, "Where", {is_real, y, reshape(l, filler, (Ints){0})});
}

static kiln_value *lower_slice(Lowering *l) {
    kiln_value *y = l->in[0];
    const int64_t mode = integer(l, "mode");
    const Ints axes = sliced_axes(l, rank_of(y));
    if (input(l, SLICE_FILL) && mode != SAMPLE_FILL)
        layer_fail(l, "it has a fill value, but its mode is not FILL");
    for (int i = 0; i < axes.count; i++) {
        const int axis = (int)axes.at[i];
        const Bound start = read_bound(l, "start", SLICE_START, i, axes.count);
        const Bound size = read_bound(l, "shape", SLICE_SIZE, i, axes.count);
        const Bound stride = read_bound(l, "stride", SLICE_STRIDE, i, axes.count);
        const int64_t length = size_of(y, axis);
        const bool is_safe = size.known >= 0 && is_inside(length, start, size, stride);
        const bool is_static = length >= 0 && start.is_known && size.is_known && stride.is_known;
        if (size.known < 0 || (mode == SAMPLE_STRICT && (is_static ? !is_safe : start.known < 0)))
            layer_fail(l, "along axis %d, start %lld, size %lld and stride %lld do not lie within the size %lld",
                       axis - l->lead, (long long)start.known, (long long)size.known, (long long)stride.known,
                       (long long)length);
        if (is_safe && size.known == length && stride.known == 1)
            continue;
        if ((is_safe || mode == SAMPLE_STRICT) && stride.known > 0) {
            y = cut(l, y, axis, start, size, stride);
            continue;
        }
        y = sample(l, y, axis, binary(l, "Add", start.value, binary(l, "Mul", iota(l, size.value), stride.value)),
                   mode);
    }
    return y;
}

static const LayerKind slice = {{"Slice",
                                 PROPERTIES(REPLACEABLE("start", SLICE_START), REPLACEABLE("shape", SLICE_SIZE),
                                            REPLACEABLE("stride", SLICE_STRIDE), REPLACEABLE("axes", SLICE_AXES),
                                            {"mode", KILN_TRT_INT, .choices = SAMPLE_MODES}),
                                 &layer_class},
                                LAYER_SLICE,
                                {1, SLICE_AXES + 1},
                                lower_slice};

// ---- Resizing ----

static const char *const coordinate_modes[] = {"align_corners", "asymmetric", "half_pixel"};
static const char *const roundings[] = {"round_prefer_ceil", "round_prefer_floor", "floor", "ceil"};
enum { ASYMMETRIC = 1, HALF_PIXEL = 2, ROUND_FLOOR = 2 };

// The later of the shape and the scales counts.
static void set_resize_target(Object *layer, Slot slot, Value value) {
    const char *other = slot.property->kind == KILN_TRT_DIMS ? "scales" : "shape";
    object_store(layer, slot, value);
    object_store(layer, object_slot(layer, other, NULL, 0), (Value){KILN_TRT_NONE});
}

static kiln_value *lower_resize(Lowering *l) {
    const Ints axes = ints_range(l->lead, rank_of(l->in[0]));
    const Value given = setting(l, "scales");
    kiln_value *shape = index_input(l, 1), *scales = NULL;
    if (!shape && is_set(l->layer, "shape"))
        shape = vector(l, sizes(l, "shape", axes.count));
    if (!shape && !given.kind)
        return l->in[0];
    if (!shape && given.count != axes.count)
        layer_fail(l, "it needs an output shape, or %d scales", axes.count);
    if (!shape) {
        const kiln_tensor tensor = {NULL, KILN_FLOAT32, 1, &given.count, given.data, given.count * sizeof(float)};
        require_success(kiln_graph_add_constant(graph_of(l->layer->network), &tensor, KILN_COPY, &scales));
    }
    // The other two map a single pixel to the first in any case.
    const int64_t mapping = integer(l, "coordinate_transformation");
    const char *coordinates = mapping == HALF_PIXEL && integer(l, "selector_for_single_pixel")
                                  ? "pytorch_half_pixel"
                                  : coordinate_modes[mapping];
    const char *mode = interpolation_modes[integer(l, "resize_mode")];
    const char *rounding = roundings[integer(l, "nearest_rounding")];
    return NODE(l, "Resize", {l->in[0], NULL, scales, shape},
                {INTS("axes", axes), TEXT("mode", mode), TEXT("coordinate_transformation_mode", coordinates),
                 TEXT("nearest_mode", rounding), FLOAT("cubic_coeff_a", real(l, "cubic_coeff")),
                 INT("exclude_outside", integer(l, "exclude_outside") != 0)});
}

static const LayerKind resize = {
    {"Resize",
     PROPERTIES({"shape", KILN_TRT_DIMS, OPTIONAL, .set = set_resize_target},
                {"scales", KILN_TRT_FLOATS, OPTIONAL, .set = set_resize_target},
                {"resize_mode", KILN_TRT_INT, .choices = COUNT(interpolation_modes)},
                {"coordinate_transformation", KILN_TRT_INT, .fallback = ASYMMETRIC, .choices = COUNT(coordinate_modes)},
                {"selector_for_single_pixel", KILN_TRT_INT, .choices = 2},
                {"nearest_rounding", KILN_TRT_INT, .fallback = ROUND_FLOOR, .choices = COUNT(roundings)},
                {"cubic_coeff", KILN_TRT_FLOAT, .fallback = -0.75}, {"exclude_outside", KILN_TRT_INT}),
     &layer_class},
    LAYER_RESIZE,
    {1, 2},
    lower_resize};

const LayerKind *const shape_layers[] = {&constant,    &shape_of,      &fill,  &shuffle, &squeezing,
                                         &unsqueezing, &concatenation, &slice, &resize,  NULL};
