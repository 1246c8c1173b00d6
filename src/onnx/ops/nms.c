// Boxes are sorted by score, the core operator marks those to keep, and the marked ones are gathered.
#include "onnx/operators.h"

enum { BOX_WIDTH = 4, MOST_CANDIDATES = 4096 };

// The two halves of boxes [..., 4]: two corners, or a center and a size.
typedef struct {
    Node *first, *second;
} BoxHalves;

static BoxHalves split_box(const OnnxCall *c, Node *boxes) {
    Graph *g = c->g;
    int last = rank_of(boxes) - 1;
    call_require_equal(c, size_of(boxes, last), dim_of(BOX_WIDTH), "the number of a box's values must equal four");
    boxes = build_cast(g, boxes, KILN_FLOAT32);
    return (BoxHalves){build_slice_axis(g, boxes, last, dim_of(0), dim_of(2)),
                       build_slice_axis(g, boxes, last, dim_of(2), dim_of(2))};
}

static BoxHalves corners_of(Graph *g, BoxHalves centered) {
    Node *half = emit_times(g, centered.second, 0.5);
    return (BoxHalves){build_sub(g, centered.first, half), build_add(g, centered.first, half)};
}

static BoxHalves low_and_high(Graph *g, BoxHalves corners) {
    return (BoxHalves){emit_min(g, corners.first, corners.second), emit_max(g, corners.first, corners.second)};
}

static Node *join_box(Graph *g, BoxHalves box) {
    return build_concat(g, (Node *[]){box.first, box.second}, 2, rank_of(box.first) - 1);
}

// Rows of `table` [B, N, W], for row numbers [B, ...]; the result is [B, ..., W].
static Node *take_rows(Graph *g, Node *table, Node *numbers) {
    int rank = rank_of(numbers) + 1;
    Node *images =
        dim_is(size_of(table, 0), 1) ? build_int(g, KILN_INT64, 0) : emit_positions(g, size_of(numbers, 0), 0, rank);
    Node *indices[] = {images, emit_align(g, numbers, 0, rank), emit_positions(g, size_of(table, 2), rank - 1, rank)};
    return build_gather(g, table, indices, INDEX_TRUSTED);
}

// Over `eligible` [B, C, N], with boxes that broadcast to [B, C, N, 4].
static Node *nms(const OnnxCall *c, BoxHalves corners, Node *eligible, Node *threshold, Node *limit) {
    Graph *g = c->g;
    Shape each = eligible->shape;
    shape_append(&each, dim_of(BOX_WIDTH));
    Shape groups = SHAPE(shape_product(&each, 0, 2));
    Node *boxes = emit_regroup(g, build_broadcast(g, join_box(g, low_and_high(g, corners)), &each), 0, 2, &groups);
    return build_reshape(g, build_nms(g, boxes, emit_regroup(g, eligible, 0, 2, &groups), threshold, limit),
                         &eligible->shape);
}

static Node *lower_non_max_suppression(const OnnxCall *c) {
    enum { BOXES, SCORES, LIMIT, OVERLAP, LEAST_SCORE };
    Graph *g = c->g;
    Node *boxes = call_ranked(c, BOXES, 3, 3), *scores = call_ranked(c, SCORES, 3, 3);
    Dim classes = size_of(scores, 1), count = size_of(scores, 2);
    boxes = build_conform(g, boxes, &SHAPE(size_of(scores, 0), count, size_of(boxes, 2)),
                          "the sizes of boxes and scores must be equal");
    const Node *sort = build_sort(g, scores, count, true);
    Node *order = sort->results[1], *eligible = emit_filled(g, KILN_BOOL, &scores->shape, 1);
    if (call_optional(c, LEAST_SCORE))
        eligible = emit_less(g, call_scalar(c, LEAST_SCORE, scores->dtype, -INFINITY), sort->results[0]);
    BoxHalves box = split_box(c, take_rows(g, boxes, order));
    Node *kept = nms(c, attr_int(c, "center_point_box", 0) ? corners_of(g, box) : box, eligible,
                     call_scalar(c, OVERLAP, KILN_FLOAT32, 0), call_scalar(c, LIMIT, KILN_INT64, 0));
    Node *places = build_compact(g, emit_flatten(g, kept)), *groups = build_div(g, places, emit_index(g, count));
    Node *columns[] = {build_div(g, groups, emit_index(g, classes)),
                       build_binary(g, MAP_REM, groups, emit_index(g, classes)),
                       build_take(g, emit_flatten(g, order), places, 0, INDEX_TRUSTED)};
    return emit_stack(g, columns, COUNT(columns), 1);
}

// The corners of the candidates, which are numbered by box and then class. With anchors, the boxes are corrections.
static BoxHalves candidate_boxes(const OnnxCall *c, Node *candidates, Dim classes) {
    Graph *g = c->g;
    Node *boxes = call_ranked(c, 0, 3, 4), *numbers = build_div(g, candidates, emit_index(g, classes));
    bool is_shared = rank_of(boxes) == 3 || dim_is(size_of(boxes, 2), 1), is_centered = attr_int(c, "box_coding", 0);
    Dim count = size_of(call_input(c, 1), 1);
    boxes = build_reshape(
        g, boxes, &SHAPE(size_of(candidates, 0), is_shared ? count : dim_mul(count, classes), size_of(boxes, -1)));
    BoxHalves box = split_box(c, take_rows(g, boxes, is_shared ? numbers : candidates));
    if (!call_optional(c, 2))
        return is_centered ? corners_of(g, box) : box;
    Node *anchors = call_ranked(c, 2, 3, 3);
    call_require_equal(c, size_of(anchors, 1), count, "the numbers of anchors and boxes must be equal");
    BoxHalves anchor = split_box(c, take_rows(g, anchors, numbers));
    if (is_centered)
        return corners_of(g, (BoxHalves){build_add(g, build_mul(g, box.first, anchor.second), anchor.first),
                                         build_mul(g, build_unary(g, MAP_EXP, box.second), anchor.second)});
    box = low_and_high(g, box);
    anchor = low_and_high(g, anchor);
    return (BoxHalves){build_add(g, box.first, anchor.first), build_add(g, box.second, anchor.second)};
}

// Gives the kept candidates' `values` [B, K, W] first, in order, and zeros after them, as [B, limit, W].
static Node *detections(Graph *g, Node *values, const Node *kept_first, Dim limit) {
    Node *is_kept = emit_align(g, emit_is_positive(g, kept_first->results[0]), 0, 3);
    Node *y = emit_where(g, is_kept, take_rows(g, values, kept_first->results[1]), 0);
    return build_pad_axis(g, y, 1, dim_of(0), dim_sub(limit, size_of(y, 1)), emit_number(g, y, 0));
}

static Node *lower_efficient_nms(const OnnxCall *c) {
    Graph *g = c->g;
    call_float(c, 1);
    Node *all = call_ranked(c, 1, 3, 4), *scores = build_cast(g, all, KILN_FLOAT32);
    Dim images = size_of(all, 0), classes = size_of(all, 2), total = dim_mul(size_of(all, 1), classes);
    Dim limit = dim_of(attr_positive(c, "max_output_boxes")),
        count = dim_min(total, dim_max(dim_of(MOST_CANDIDATES), limit));
    Node *is_background = emit_equal(g, emit_positions(g, classes, 2, rank_of(all)),
                                     build_int(g, KILN_INT64, attr_int(c, "background_class", -1)));
    scores = build_reshape(g, emit_where(g, emit_not(g, is_background), scores, -INFINITY), &SHAPE(images, total));
    const Node *best = build_sort(g, scores, count, true);
    Node *labels = build_binary(g, MAP_REM, best->results[1], emit_index(g, classes));
    scores = attr_int(c, "score_activation", 0) ? build_unary(g, MAP_SIGMOID, best->results[0]) : best->results[0];
    Node *eligible =
        emit_and(g, emit_at_most(g, emit_number(g, scores, attr_float(c, "score_threshold", 0.5F)), scores),
                 emit_less(g, emit_number(g, scores, -INFINITY), best->results[0]));
    eligible = build_unsqueeze(g, eligible, axis_bit(1));
    if (!attr_int(c, "class_agnostic", 0))
        eligible = emit_and(g, eligible,
                            emit_equal(g, build_unsqueeze(g, labels, axis_bit(1)), emit_positions(g, classes, 1, 3)));
    BoxHalves box = candidate_boxes(c, best->results[1], classes);
    BoxHalves shared = {build_unsqueeze(g, box.first, axis_bit(1)), build_unsqueeze(g, box.second, axis_bit(1))};
    Node *kept = nms(c, shared, eligible, build_float(g, KILN_FLOAT32, attr_float(c, "iou_threshold", 0.5F)),
                     emit_index(g, limit));
    kept = emit_reduce_away(g, build_cast(g, kept, KILN_INT32), COMBINE_MAX, axis_bit(1));
    const Node *kept_first = build_sort(g, kept, dim_min(limit, count), true);
    call_give(c, 1, call_narrow(c, detections(g, join_box(g, box), kept_first, limit)));
    call_give(
        c, 2,
        call_narrow(c, build_squeeze(g, detections(g, emit_align(g, scores, 0, 3), kept_first, limit), axis_bit(2))));
    labels = emit_align(g, build_cast(g, labels, KILN_INT32), 0, 3);
    call_give(c, 3, build_squeeze(g, detections(g, labels, kept_first, limit), axis_bit(2)));
    return build_reduce(g, kept_first->results[0], COMBINE_SUM, axis_bit(1));
}

static const OnnxRule rules[] = {
    {"EfficientNMS_TRT",
     1,
     {2, 3},
     lower_efficient_nms,
     .any_domain = true,
     .note =
         "TensorRT's plugin, in any domain. It takes each image's best 4,096 scores, and never waits for the host."},
    {"NonMaxSuppression", 10, {2, 5}, lower_non_max_suppression},
};

const OnnxFamily onnx_nms = {"Non-maximum suppression", rules, COUNT(rules)};
