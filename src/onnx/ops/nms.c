// Boxes are sorted by score, the core operator marks those to keep, and the marked ones are gathered.
#include "onnx/ops/nms.h"

#include "onnx/operators.h"

BoxHalves split_box(const OnnxCall *c, Node *boxes) {
    Graph *g = c->g;
    int last = rank_of(boxes) - 1;
    call_require_equal(c, size_of(boxes, last), dim_of(BOX_WIDTH), "the number of a box's values must equal four");
    boxes = build_cast(g, boxes, KILN_FLOAT32);
    return (BoxHalves){build_slice_axis(g, boxes, last, dim_of(0), dim_of(2)),
                       build_slice_axis(g, boxes, last, dim_of(2), dim_of(2))};
}

BoxHalves corners_of(Graph *g, BoxHalves centered) {
    Node *half = emit_times(g, centered.second, 0.5);
    return (BoxHalves){build_sub(g, centered.first, half), build_add(g, centered.first, half)};
}

BoxHalves low_and_high(Graph *g, BoxHalves corners) {
    return (BoxHalves){emit_min(g, corners.first, corners.second), emit_max(g, corners.first, corners.second)};
}

Node *join_box(Graph *g, BoxHalves box) {
    return build_concat(g, (Node *[]){box.first, box.second}, 2, rank_of(box.first) - 1);
}

Node *take_rows(Graph *g, Node *table, Node *numbers) {
    int rank = rank_of(numbers) + 1;
    Node *images =
        dim_is(size_of(table, 0), 1) ? build_int(g, KILN_INT64, 0) : emit_positions(g, size_of(numbers, 0), 0, rank);
    Node *indices[] = {images, emit_align(g, numbers, 0, rank), emit_positions(g, size_of(table, 2), rank - 1, rank)};
    return build_gather(g, table, indices, INDEX_TRUSTED);
}

Node *emit_nms(const OnnxCall *c, BoxHalves corners, Node *eligible, Node *threshold, Node *limit) {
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
    Node *kept = emit_nms(c, attr_int(c, "center_point_box", 0) ? corners_of(g, box) : box, eligible,
                          call_scalar(c, OVERLAP, KILN_FLOAT32, 0), call_scalar(c, LIMIT, KILN_INT64, 0));
    Node *places = build_compact(g, build_flatten(g, kept)), *groups = build_div(g, places, emit_index(g, count));
    Node *columns[] = {build_div(g, groups, emit_index(g, classes)),
                       build_binary(g, MAP_REM, groups, emit_index(g, classes)),
                       build_take(g, build_flatten(g, order), places, 0, INDEX_TRUSTED)};
    return emit_stack(g, columns, COUNT(columns), 1);
}

static const OnnxRule rules[] = {{"NonMaxSuppression", 10, {2, 5}, lower_non_max_suppression}};

const OnnxFamily onnx_nms = {"Non-maximum suppression", rules, COUNT(rules)};
