// Layers that take positions, or give them. Those that they give are int32 unless indices_type says int64.
#include "layers/lowering.h"

enum { GATHER_DEFAULT, GATHER_ELEMENT, GATHER_ND, GATHER_MODES };

static kiln_value *positions(const Lowering *l, kiln_value *x) {
    if (!dtype_is_integer(dtype_of(x)))
        layer_fail(l, "its indices must be integers, not %s", kiln_dtype_name(dtype_of(x)));
    return cast(l, x, KILN_INT64);
}

#define INDICES_TYPE \
    { "indices_type", KILN_TRT_INT, .fallback = TRT_INT32, .choices = TRT_TYPES }

static kiln_value *as_indices(const Lowering *l, kiln_value *x) {
    const kiln_dtype dtype = dtype_from_trt(integer(l, "indices_type"));
    if (dtype != KILN_INT32 && dtype != KILN_INT64)
        layer_fail(l, "indices_type must be int32 or int64, not %s", kiln_dtype_name(dtype));
    return cast(l, x, dtype);
}

// Each item along the first axis has its own indices.
static kiln_value *gather_by_item(const Lowering *l, kiln_value *data, kiln_value *indices, int axis) {
    if (axis < 1 || rank_of(indices) < 1)
        layer_fail(l, "its axis must come after the elementwise one, which its indices must have too");
    if (size_of(indices, 0) == 1)
        return NODE(l, "Gather", {data, NODE(l, "Squeeze", {indices, vector(l, LIST(0))})}, {INT("axis", axis)});
    if (size_of(data, 0) == 1)
        data = expand_first(l, data, indices);
    const int n_picked = rank_of(indices) - 1;
    kiln_value *y =
        NODE(l, "GatherND", {move_axis(l, data, axis, 1), unsqueeze(l, indices, LIST(-1))}, {INT("batch_dims", 1)});
    Ints order = LIST(0);
    ints_add_all(&order, ints_range(1 + n_picked, n_picked + axis));
    ints_add_all(&order, ints_range(1, 1 + n_picked));
    ints_add_all(&order, ints_range(n_picked + axis, rank_of(y)));
    return transpose(l, y, order);
}

static kiln_value *lower_gather(Lowering *l) {
    kiln_value *data = l->in[0], *indices = positions(l, l->in[1]);
    const int64_t mode = integer(l, "mode"), shared = integer(l, "num_elementwise_dims") + l->lead;
    if (mode == GATHER_ND && !l->lead)
        return NODE(l, "GatherND", {data, indices}, {INT("batch_dims", shared)});
    if (shared < 0 || shared > (mode == GATHER_DEFAULT))
        layer_fail(l, "its mode cannot have %lld elementwise axes, counting any implicit batch", (long long)shared);
    const int axis = axis_setting(l, "axis", rank_of(data));
    if (shared)
        return gather_by_item(l, data, indices, axis);
    return NODE(l, mode == GATHER_ELEMENT ? "GatherElements" : "Gather", {data, indices}, {INT("axis", axis)});
}

static const LayerKind gather = {{"Gather",
                                  PROPERTIES({"axis", KILN_TRT_INT}, {"mode", KILN_TRT_INT, .choices = GATHER_MODES},
                                             {"num_elementwise_dims", KILN_TRT_INT}),
                                  &layer_class},
                                 LAYER_GATHER,
                                 {2, 2},
                                 lower_gather};

static kiln_value *lower_scatter(Lowering *l) {
    kiln_value *data = l->in[0], *indices = positions(l, l->in[1]), *updates = cast(l, l->in[2], dtype_of(data));
    if (integer(l, "mode"))
        return NODE(l, "ScatterND", {data, indices, updates});
    return NODE(l, "ScatterElements", {data, indices, updates}, {INT("axis", axis_setting(l, "axis", rank_of(data)))});
}

static const LayerKind scatter = {
    {"Scatter", PROPERTIES({"mode", KILN_TRT_INT, .choices = 2}, {"axis", KILN_TRT_INT}), &layer_class},
    LAYER_SCATTER,
    {3, 3},
    lower_scatter,
    .needs_explicit_batch = true};

static kiln_value *lower_one_hot(Lowering *l) {
    return NODE(l, "OneHot", {positions(l, l->in[0]), index_input(l, 2), l->in[1]}, {INT("axis", integer(l, "axis"))});
}

static const LayerKind one_hot = {
    {"OneHot", PROPERTIES({"axis", KILN_TRT_INT, .fallback = -1}), &layer_class}, LAYER_ONE_HOT, {3, 3}, lower_one_hot};

static kiln_value *lower_non_zero(Lowering *l) { return as_indices(l, NODE(l, "NonZero", {l->in[0]})); }

static const LayerKind non_zero = {{"NonZero", PROPERTIES(INDICES_TYPE), &layer_class},
                                   LAYER_NON_ZERO,
                                   {1, 1},
                                   lower_non_zero,
                                   .needs_explicit_batch = true};

// Returns the places. Equal values keep their order.
static kiln_value *top(const Lowering *l, kiln_value *x, kiln_value *k, int axis, bool largest, kiln_value **values) {
    kiln_value *places, *found = NODE(l, "TopK", {x, k}, {INT("axis", axis), INT("largest", largest)}, &places);
    if (values)
        *values = found;
    return places;
}

static kiln_value *lower_topk(Lowering *l) {
    kiln_value *k = input(l, 1) ? reshape(l, index_input(l, 1), LIST(1)) : vector(l, LIST(integer(l, "k"))), *values;
    const int axis = single_axis_setting(l, "axes", rank_of(l->in[0]));
    l->second = as_indices(l, top(l, l->in[0], k, axis, !integer(l, "op"), &values));
    return values;
}

static const LayerKind topk = {{"TopK",
                                PROPERTIES({"op", KILN_TRT_INT, .choices = 2}, {"k", KILN_TRT_INT, .input = 1},
                                           {"axes", KILN_TRT_INT}, INDICES_TYPE),
                                &layer_class},
                               LAYER_TOPK,
                               {1, 2},
                               lower_topk,
                               .has_second_output = true};

static kiln_value *lower_reverse_sequence(Lowering *l) {
    const int rank = rank_of(l->in[0]);
    const int batch = axis_setting(l, "batch_axis", rank), time = axis_setting(l, "sequence_axis", rank);
    if (batch == time)
        layer_fail(l, "batch_axis and sequence_axis must differ");
    // ONNX has them as the first two.
    Ints order = LIST(batch, time), back = ints_repeat(rank, 0);
    for (int axis = 0; axis < rank; axis++)
        if (axis != batch && axis != time)
            ints_add(&order, axis);
    for (int axis = 0; axis < rank; axis++)
        back.at[order.at[axis]] = axis;
    kiln_value *y = NODE(l, "ReverseSequence", {transpose(l, l->in[0], order), index_input(l, 1)},
                         {INT("batch_axis", 0), INT("time_axis", 1)});
    return transpose(l, y, back);
}

static const LayerKind reverse_sequence = {
    {"ReverseSequence", PROPERTIES({"batch_axis", KILN_TRT_INT, .fallback = 1}, {"sequence_axis", KILN_TRT_INT}),
     &layer_class},
    LAYER_REVERSE_SEQUENCE,
    {2, 2},
    lower_reverse_sequence};

static kiln_value *lower_grid_sample(Lowering *l) {
    static const char *const outside[SAMPLE_MODES] = {
        [SAMPLE_CLAMP] = "border", [SAMPLE_FILL] = "zeros", [SAMPLE_REFLECT] = "reflection"};
    const char *mode = interpolation_modes[integer(l, "interpolation_mode")];
    const char *padding = outside[integer(l, "sample_mode")];
    if (!padding)
        layer_fail(l, "sample_mode must be CLAMP, FILL or REFLECT");
    promote(l, 2, l->in);
    return NODE(
        l, "GridSample", {l->in[0], l->in[1]},
        {TEXT("mode", mode), TEXT("padding_mode", padding), INT("align_corners", integer(l, "align_corners") != 0)});
}

static const LayerKind grid_sample = {
    {"GridSample",
     PROPERTIES({"interpolation_mode", KILN_TRT_INT, .fallback = 1, .choices = COUNT(interpolation_modes)},
                {"align_corners", KILN_TRT_INT},
                {"sample_mode", KILN_TRT_INT, .fallback = SAMPLE_FILL, .choices = SAMPLE_MODES}),
     &layer_class},
    LAYER_GRID_SAMPLE,
    {2, 2},
    lower_grid_sample,
    .needs_explicit_batch = true};

// ---- Non-maximum suppression ----

// Only the best scores of each image are candidates.
static kiln_value *limit_candidates(const Lowering *l, kiln_value *scores) {
    const int64_t limit = integer(l, "topk_box_limit"), boxes = size_of(scores, 1), classes = size_of(scores, 2);
    if (boxes >= 0 && classes >= 0 && boxes * classes <= limit)
        return scores;
    kiln_value *flat = reshape(l, scores, LIST(0, -1)), *best;
    kiln_value *places = top(l, flat, binary(l, "Min", extent(l, flat, 1), index_number(l, limit)), 1, true, &best);
    kiln_value *none = NODE(l, "Expand", {number(l, KILN_FLOAT32, -INFINITY), NODE(l, "Shape", {flat})});
    flat = NODE(l, "ScatterElements", {none, places, best}, {INT("axis", 1)});
    return reshape_to(l, flat, NODE(l, "Shape", {scores}));
}

static kiln_value *threshold(const Lowering *l, int index) {
    return input(l, index) ? cast(l, l->in[index], KILN_FLOAT32) : number(l, KILN_FLOAT32, 0);
}

// Rows of (image, class, box), by image and then by falling score; and their number.
static kiln_value *lower_nms(Lowering *l) {
    enum { BOXES, SCORES, MOST_PER_CLASS, OVERLAP, LEAST_SCORE };
    kiln_value *boxes = cast(l, l->in[BOXES], KILN_FLOAT32);
    if (rank_of(boxes) == 4 && size_of(boxes, 2) == 1)
        boxes = NODE(l, "Squeeze", {boxes, vector(l, LIST(2))});
    if (rank_of(boxes) != 3 || rank_of(l->in[SCORES]) != 3)
        layer_fail(l, "Kiln needs scores of rank 3, and boxes that all classes share");
    kiln_value *scores = move_axis(l, limit_candidates(l, cast(l, l->in[SCORES], KILN_FLOAT32)), 2, 1);
    kiln_value *operands[] = {boxes, scores, index_input(l, MOST_PER_CLASS), threshold(l, OVERLAP),
                              threshold(l, LEAST_SCORE)};
    kiln_value *rows =
        NODE(l, "NonMaxSuppression", .attributes = {INT("center_point_box", integer(l, "bounding_box_format"))},
             .count = COUNT(operands), .list = operands);
    kiln_value *count = extent(l, rows, 0);
    rows = NODE(l, "Gather", {rows, top(l, NODE(l, "GatherND", {scores, rows}), count, 0, true, NULL)});
    kiln_value *images = NODE(l, "Gather", {rows, index_number(l, 0)}, {INT("axis", 1)});
    rows = NODE(l, "Gather", {rows, top(l, images, count, 0, false, NULL)});
    l->second = cast(l, reshape(l, count, (Ints){0}), KILN_INT32);
    return as_indices(l, rows);
}

static const LayerKind nms = {{"NMS",
                               PROPERTIES({"bounding_box_format", KILN_TRT_INT, .choices = 2},
                                          {"topk_box_limit", KILN_TRT_INT, .fallback = 5000}, INDICES_TYPE),
                               &layer_class},
                              LAYER_NMS,
                              {3, 5},
                              lower_nms,
                              .has_second_output = true,
                              .needs_explicit_batch = true};

const LayerKind *const indexing_layers[] = {&gather,           &scatter,     &one_hot, &non_zero, &topk,
                                            &reverse_sequence, &grid_sample, &nms,     NULL};
