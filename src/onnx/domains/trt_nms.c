// The plugins of TensorRT and MMDeploy for non-maximum suppression. Their results have fixed shapes, so a run never
// waits for the host.
#include "onnx/operators.h"
#include "onnx/ops/nms.h"

enum { MOST_CANDIDATES = 4096 };

// ---- The best candidates of all classes ----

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
    Node *kept = emit_nms(c, shared, eligible, build_float(g, KILN_FLOAT32, attr_float(c, "iou_threshold", 0.5F)),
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

// ---- The best candidates of each class ----

typedef struct {
    int64_t background, each_class, each_image;
    float least_score, overlap;
    bool clips;
    bool orders_corners; // else a box whose corners are the wrong way round has no area
    bool counts_pixels;  // both corners are inside a box, which is then one pixel larger
} BatchedNms;

// Each is [B, kept, ...], with the detections first. After them, boxes and scores are 0 and the others -1.
typedef struct {
    Node *boxes, *scores, *labels, *numbers;
} Detections;

static Node *padded(Graph *g, Node *x, Node *is_found, Dim count, double fill) {
    x = emit_where(g, emit_align(g, is_found, 0, rank_of(x)), x, fill);
    return build_pad_axis(g, x, 1, dim_of(0), dim_sub(count, size_of(x, 1)), emit_number(g, x, fill));
}

// Of boxes [B, N, 1 or C, 4] and scores [B, N, C].
static Detections batched_nms(const OnnxCall *c, BatchedNms settings, int64_t n_classes) {
    Graph *g = c->g;
    call_float(c, 0);
    call_float(c, 1);
    Node *all = call_ranked(c, 1, 3, 4), *boxes = call_ranked(c, 0, 4, 4);
    const Dim images = size_of(all, 0), count = size_of(all, 1), classes = dim_of(n_classes);
    const Dim sets = size_of(boxes, 2), is_shared = dim_equals(sets, dim_of(1));
    const Dim each = settings.each_class > 0 ? dim_min(count, dim_of(settings.each_class)) : count;
    const Dim kept = dim_of(settings.each_image), candidates = dim_mul(classes, each);
    graph_require(g, dim_max(is_shared, dim_equals(sets, classes)),
                  "there must be one set of boxes, or one for each class", sets, classes);
    boxes = build_conform(g, boxes, &SHAPE(images, count, sets, dim_of(BOX_WIDTH)),
                          "the sizes of boxes and scores must be equal");
    boxes = build_reshape(g, build_move_axis(g, boxes, 2, 1),
                          &SHAPE(images, dim_mul(size_of(boxes, 2), count), dim_of(BOX_WIDTH)));
    Node *label = emit_positions(g, classes, 1, 3);
    Node *scores =
        emit_swap_last(g, build_reshape(g, build_cast(g, all, KILN_FLOAT32), &SHAPE(images, count, classes)));
    Node *is_eligible = emit_and(g, emit_less(g, emit_number(g, scores, settings.least_score), scores),
                                 emit_not(g, emit_equal(g, label, build_int(g, KILN_INT64, settings.background))));
    const Node *best = build_sort(g, emit_where(g, is_eligible, scores, -INFINITY), each, true);
    Node *numbers =
        build_add(g, best->results[1], build_mul(g, label, emit_index(g, dim_select(is_shared, dim_of(0), count))));

    BoxHalves box = split_box(c, take_rows(g, boxes, numbers));
    box = settings.orders_corners ? low_and_high(g, box) : (BoxHalves){box.first, emit_max(g, box.first, box.second)};
    box.second = emit_plus(g, box.second, settings.counts_pixels);
    Node *lowest = emit_number(g, scores, -INFINITY);
    Node *is_kept = emit_nms(c, box, emit_less(g, lowest, best->results[0]),
                             build_float(g, KILN_FLOAT32, settings.overlap), emit_index(g, kept));

    const Shape flat = SHAPE(images, candidates);
    best = build_sort(g, build_reshape(g, build_select(g, is_kept, best->results[0], lowest), &flat),
                      dim_min(kept, candidates), true);
    Node *is_found = emit_less(g, lowest, best->results[0]);
    Node *labels = build_cast(g, build_div(g, best->results[1], emit_index(g, dim_max(each, dim_of(1)))), KILN_INT32);
    numbers = emit_take_along(g, build_reshape(g, numbers, &flat), best->results[1], 1, INDEX_TRUSTED);
    boxes = take_rows(g, boxes, numbers);
    return (Detections){padded(g, settings.clips ? emit_clamp(g, boxes, 0, 1) : boxes, is_found, kept, 0),
                        call_narrow(c, padded(g, best->results[0], is_found, kept, 0)),
                        padded(g, labels, is_found, kept, -1),
                        padded(g, build_cast(g, numbers, KILN_INT32), is_found, kept, -1)};
}

static Node *lower_batched_nms(const OnnxCall *c) {
    Graph *g = c->g;
    const bool is_dynamic = c->rule->variant;
    const int64_t classes = attr_positive(c, "numClasses");
    if (attr_find(c, "shareLocation", ATTRIBUTE_INT))
        call_require_equal(c, size_of(call_ranked(c, 0, 4, 4), 2),
                           dim_of(attr_int(c, "shareLocation", 0) ? 1 : classes),
                           "the sets of boxes must be as many as \"shareLocation\" says");
    const BatchedNms settings = {.background = attr_int(c, "backgroundLabelId", -1),
                                 .each_class = attr_positive(c, "topK"),
                                 .each_image = attr_positive(c, "keepTopK"),
                                 .least_score = attr_needed(c, "scoreThreshold", ATTRIBUTE_FLOAT)->f,
                                 .overlap = attr_needed(c, "iouThreshold", ATTRIBUTE_FLOAT)->f,
                                 .clips = attr_int(c, "clipBoxes", 1),
                                 .orders_corners = true,
                                 .counts_pixels = !attr_int(c, "isNormalized", 1) && attr_int(c, "caffeSemantics", 1)};
    const Detections found = batched_nms(c, settings, classes);
    call_give(c, 1, found.boxes);
    call_give(c, 2, found.scores);
    call_give(c, 3, call_narrow(c, found.labels));
    Node *counts = build_reduce(g, build_cast(g, emit_not(g, emit_is_negative(g, found.labels)), KILN_INT32),
                                COMBINE_SUM, axis_bit(1));
    return is_dynamic ? counts : build_squeeze(g, counts, axis_bit(1));
}

static Node *lower_mmdeploy_nms(const OnnxCall *c) {
    const BatchedNms settings = {.background = attr_int(c, "background_label_id", -1),
                                 .each_class = attr_int(c, "topk", -1),
                                 .each_image = attr_positive(c, "keep_topk"),
                                 .least_score = attr_needed(c, "score_threshold", ATTRIBUTE_FLOAT)->f,
                                 .overlap = attr_needed(c, "iou_threshold", ATTRIBUTE_FLOAT)->f,
                                 .clips = attr_int(c, "clip_boxes", 1)};
    const Detections found = batched_nms(c, settings, attr_positive(c, "num_classes"));
    call_give(c, 1, found.labels);
    call_give(c, 2, found.numbers);
    return build_concat(c->g, (Node *[]){found.boxes, build_unsqueeze(c->g, found.scores, axis_bit(2))}, 2, 2);
}

#define BATCHED_ATTRIBUTES                                                                                \
    "backgroundLabelId caffeSemantics clipBoxes iouThreshold isNormalized keepTopK numClasses scoreBits " \
    "scoreThreshold shareLocation topK"

static const OnnxRule rules[] = {
    {"BatchedNMSDynamic_TRT",
     1,
     {2, 2},
     lower_batched_nms,
     true,
     .attributes = BATCHED_ATTRIBUTES,
     .note = "Scores are sorted with all their bits, whatever `scoreBits` says. Boxes that are not normalised are one "
             "pixel larger, unless `caffeSemantics` is 0."},
    {"BatchedNMS_TRT", 1, {2, 2}, lower_batched_nms, false, .attributes = BATCHED_ATTRIBUTES, .note = "Likewise."},
    {"EfficientNMS_TRT",
     1,
     {2, 3},
     lower_efficient_nms,
     .attributes = ANY_ATTRIBUTES,
     .note = "It takes each image's best 4,096 scores."},
    {"TRTBatchedNMS",
     1,
     {2, 2},
     lower_mmdeploy_nms,
     .attributes = "background_label_id clip_boxes iou_threshold is_normalized keep_topk num_classes return_index "
                   "score_threshold topk"},
};

const OnnxFamily onnx_trt_nms = {"TensorRT's and MMDeploy's plugins for suppression", rules, COUNT(rules), ANY_DOMAIN};
