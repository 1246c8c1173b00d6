// Operators that are built on sorting and matching.
#include "onnx/loop.h"
#include "onnx/operators.h"

#include <math.h>

// ---- Non-maximum suppression ----

enum { BOX_WIDTH = 4, MOST_CANDIDATES = 4096 };

// The two halves of boxes [..., 4]: two corners, or a center and a size.
typedef struct {
    Node *first, *second;
} Box;

static Box split_box(const Call *c, Node *boxes) {
    Graph *g = c->g;
    int last = rank_of(boxes) - 1;
    call_require_equal(c, size_of(boxes, last), dim_of(BOX_WIDTH), "the number of a box's values must equal four");
    boxes = build_cast(g, boxes, KILN_FLOAT32);
    return (Box){build_slice_axis(g, boxes, last, dim_of(0), dim_of(2)),
                 build_slice_axis(g, boxes, last, dim_of(2), dim_of(2))};
}

static Box corners_of(Graph *g, Box centered) {
    Node *half = emit_times(g, centered.second, 0.5);
    return (Box){build_sub(g, centered.first, half), build_add(g, centered.first, half)};
}

static Box low_and_high(Graph *g, Box corners) {
    return (Box){emit_min(g, corners.first, corners.second), emit_max(g, corners.first, corners.second)};
}

static Node *join_box(Graph *g, Box box) {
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
static Node *suppress(const Call *c, Box corners, Node *eligible, Node *threshold, Node *limit) {
    Graph *g = c->g;
    Shape each = eligible->shape;
    shape_append(&each, dim_of(BOX_WIDTH));
    Shape groups = SHAPE(shape_product(&each, 0, 2));
    Node *boxes = emit_regroup(g, build_broadcast(g, join_box(g, low_and_high(g, corners)), &each), 0, 2, &groups);
    return build_reshape(g, build_suppress(g, boxes, emit_regroup(g, eligible, 0, 2, &groups), threshold, limit),
                         &eligible->shape);
}

static Node *lower_non_max_suppression(const Call *c) {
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
    Box box = split_box(c, take_rows(g, boxes, order));
    Node *kept = suppress(c, attr_int(c, "center_point_box", 0) ? corners_of(g, box) : box, eligible,
                          call_scalar(c, OVERLAP, KILN_FLOAT32, 0), call_scalar(c, LIMIT, KILN_INT64, 0));
    Node *places = build_compact(g, emit_flatten(g, kept)), *groups = build_div(g, places, emit_index(g, count));
    Node *columns[] = {build_div(g, groups, emit_index(g, classes)),
                       build_binary(g, MAP_REM, groups, emit_index(g, classes)),
                       build_take(g, emit_flatten(g, order), places, 0, INDEX_TRUSTED)};
    return emit_stack(g, columns, COUNT(columns), 1);
}

// The corners of the candidates, which are numbered by box and then class. With anchors, the boxes are corrections.
static Box candidate_boxes(const Call *c, Node *candidates, Dim classes) {
    Graph *g = c->g;
    Node *boxes = call_ranked(c, 0, 3, 4), *numbers = build_div(g, candidates, emit_index(g, classes));
    bool is_shared = rank_of(boxes) == 3 || dim_is(size_of(boxes, 2), 1), is_centered = attr_int(c, "box_coding", 0);
    Dim count = size_of(call_input(c, 1), 1);
    boxes = build_reshape(
        g, boxes, &SHAPE(size_of(candidates, 0), is_shared ? count : dim_mul(count, classes), size_of(boxes, -1)));
    Box box = split_box(c, take_rows(g, boxes, is_shared ? numbers : candidates));
    if (!call_optional(c, 2))
        return is_centered ? corners_of(g, box) : box;
    Node *anchors = call_ranked(c, 2, 3, 3);
    call_require_equal(c, size_of(anchors, 1), count, "the numbers of anchors and boxes must be equal");
    Box anchor = split_box(c, take_rows(g, anchors, numbers));
    if (is_centered)
        return corners_of(g, (Box){build_add(g, build_mul(g, box.first, anchor.second), anchor.first),
                                   build_mul(g, build_unary(g, MAP_EXP, box.second), anchor.second)});
    box = low_and_high(g, box);
    anchor = low_and_high(g, anchor);
    return (Box){build_add(g, box.first, anchor.first), build_add(g, box.second, anchor.second)};
}

// Gives the kept candidates' `values` [B, K, W] first, in order, and zeros after them, as [B, limit, W].
static Node *detections(Graph *g, Node *values, const Node *kept_first, Dim limit) {
    Node *is_kept = emit_align(g, emit_is_positive(g, kept_first->results[0]), 0, 3);
    Node *y = emit_where(g, is_kept, take_rows(g, values, kept_first->results[1]), 0);
    return emit_pad_axis(g, y, 1, dim_of(0), dim_sub(limit, size_of(y, 1)), emit_number(g, y, 0));
}

static Node *lower_efficient_nms(const Call *c) {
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
    Box box = candidate_boxes(c, best->results[1], classes);
    Box shared = {build_unsqueeze(g, box.first, axis_bit(1)), build_unsqueeze(g, box.second, axis_bit(1))};
    Node *kept = suppress(c, shared, eligible, build_float(g, KILN_FLOAT32, attr_float(c, "iou_threshold", 0.5F)),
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

// ---- Unique ----

// A vector's runs of equal values, once it is sorted.
typedef struct {
    Node *order;  // the positions of the sorted values
    Node *starts; // whether each sorted value begins a run
    Node *ranks;  // for each original position, the number of its run
} Runs;

static Node *invert(Graph *g, Node *permutation, Node *values) {
    return build_scatter(g, emit_filled(g, KILN_INT64, &values->shape, 0), values, &permutation, COMBINE_REPLACE,
                         INDEX_TRUSTED);
}

static Runs find_runs(Graph *g, Node *keys) {
    const Node *sort = build_sort(g, keys, size_of(keys, 0), false);
    Node *sorted = sort->results[0], *positions = build_iota(g, &keys->shape, 0);
    Node *previous =
        build_take(g, sorted, build_binary_with(g, MAP_MAX, emit_plus(g, positions, -1), 0), 0, INDEX_TRUSTED);
    Node *repeats = emit_equal(g, sorted, previous);
    if (dtype_is_float(keys->dtype)) // NaNs sort last
        repeats = emit_or(g, repeats, build_unary(g, MAP_IS_NAN, previous));
    Node *starts = emit_not(g, emit_and(g, repeats, emit_is_positive(g, positions)));
    Node *numbers = emit_plus(g, build_cumulate(g, build_cast(g, starts, KILN_INT64), COMBINE_SUM), -1);
    return (Runs){sort->results[1], starts, invert(g, sort->results[1], numbers)};
}

static Node *rank_elements(Graph *g, Node *x) {
    return build_reshape(g, find_runs(g, emit_flatten(g, x)).ranks, &x->shape);
}

// Each element's rank stands for a stretch of its row. Pairing it with the next stretch's doubles the length.
static void double_stretches(Iteration *pass, const void *argument) {
    (void)argument;
    Graph *g = pass->c->g;
    Node *ranks = pass->carried[0].tensor;
    Node *places = build_add(g, emit_positions(g, size_of(ranks, 1), 0, 1), iteration_distance(pass));
    Node *next = build_take(g, ranks, emit_clamp_index(g, places, size_of(ranks, 1)), 1, INDEX_TRUSTED);
    Node *pairs = build_add(g, build_mul(g, ranks, emit_index(g, shape_elements(&ranks->shape))), next);
    pass->carried[0].tensor = rank_elements(g, pairs);
}

// A vector that sorts as the slices of x along `axis` do.
static Node *slice_keys(const Call *c, Node *x, int axis) {
    Graph *g = c->g;
    Node *rows = build_move_axis(g, x, axis, 0);
    Dim width = shape_product(&rows->shape, 1, rank_of(rows));
    if (dim_is(width, 1))
        return emit_flatten(g, rows);
    OnnxValue ranks = {rank_elements(g, build_reshape(g, rows, &SHAPE(size_of(rows, 0), width)))};
    Node *ranked = emit_loop(c, &(Loop){emit_doublings(g, width), NULL, &ranks, 1, double_stretches})->tensor;
    return emit_reduce_away(g, build_slice_axis(g, ranked, 1, dim_of(0), dim_min(width, dim_of(1))), COMBINE_SUM,
                            axis_bit(1));
}

static Node *lower_unique(const Call *c) {
    Graph *g = c->g;
    Node *x = attr_find(c, "axis", ATTRIBUTE_INT) ? call_input(c, 0) : emit_flatten(g, call_input(c, 0));
    int axis = attr_axis(c, 0, rank_of(x));
    Runs runs = find_runs(g, slice_keys(c, x, axis));
    Node *starts = build_compact(g, runs.starts), *firsts = build_take(g, runs.order, starts, 0, INDEX_TRUSTED);
    Dim count = size_of(starts, 0);
    Node *bounds = emit_pad_axis(g, starts, 0, dim_of(0), dim_of(1), emit_index(g, size_of(x, axis)));
    Node *counts = build_sub(g, build_slice_axis(g, bounds, 0, dim_of(1), count), starts), *inverse = runs.ranks;
    if (!attr_int(c, "sorted", 1)) {
        const Node *by_arrival = build_sort(g, firsts, count, false);
        firsts = by_arrival->results[0];
        counts = build_take(g, counts, by_arrival->results[1], 0, INDEX_TRUSTED);
        inverse =
            build_take(g, invert(g, by_arrival->results[1], emit_positions(g, count, 0, 1)), inverse, 0, INDEX_TRUSTED);
    }
    call_give(c, 1, firsts);
    call_give(c, 2, inverse);
    call_give(c, 3, counts);
    return build_take(g, x, firsts, axis, INDEX_TRUSTED);
}

// ---- TfIdfVectorizer ----

// How often each of `grams` [count, length] occurs in the rows of x, with `skips` different distances between items.
static Node *count_grams(Graph *g, Node *x, Node *grams, Dim skips) {
    enum { ROW, GRAM, SKIP, START, ITEM, RANK };
    Dim width = size_of(x, 1);
    Node *offsets = build_mul(g, emit_plus(g, emit_positions(g, skips, SKIP, RANK), 1),
                              emit_positions(g, size_of(grams, 1), ITEM, RANK));
    Node *places = build_add(g, emit_positions(g, width, START, RANK), offsets);
    Node *indices[] = {emit_positions(g, size_of(x, 0), ROW, RANK), emit_clamp_index(g, places, width)};
    Node *wanted = build_unsqueeze(g, grams, axis_bit(ROW) | axis_bit(SKIP) | axis_bit(START));
    Node *equal =
        emit_and(g, emit_equal(g, build_gather(g, x, indices, INDEX_TRUSTED), wanted), emit_in_range(g, places, width));
    Node *matches = build_reduce(g, build_cast(g, equal, KILN_FLOAT32), COMBINE_MIN, axis_bit(ITEM));
    return emit_reduce_away(g, matches, COMBINE_SUM, axis_range(SKIP, RANK));
}

static Node *lower_tf_idf(const Call *c) {
    enum { TF, IDF, TF_IDF, LONGEST_GRAM = 64 };
    Graph *g = c->g;
    int rank = rank_of(call_ranked(c, 0, 1, 2));
    Node *x = emit_align(g, call_indices(c, 0), 2 - rank, 2);
    IntList pool = attr_ints(c, "pool_int64s"), starts = attr_ints(c, "ngram_counts"),
            targets = attr_ints(c, "ngram_indexes");
    FloatList weights = attr_floats(c, "weights");
    Dim size = dim_of(0),
        skips = dim_min(dim_plus(dim_of(max_i64(attr_int(c, "max_skip_count", 0), 0)), 1), size_of(x, 1));
    for (int i = 0; i < targets.count; i++)
        size = dim_max(size, dim_plus(dim_of(targets.items[i]), 1));
    if (starts.count > LONGEST_GRAM)
        graph_fail(g, KILN_UNSUPPORTED, "it has n-grams of %d items; Kiln's limit is %d", starts.count, LONGEST_GRAM);
    Node *y = emit_filled(g, KILN_FLOAT32, &SHAPE(size_of(x, 0), size), 0);
    for (int length = 1, done = 0; length <= starts.count; length++) {
        int64_t start = starts.items[length - 1], end = length < starts.count ? starts.items[length] : pool.count;
        if (start < 0 || end < start || end > pool.count || (end - start) / length > targets.count - done)
            call_fail(c, "ngram_counts and ngram_indexes do not fit the pool");
        int count = (int)((end - start) / length);
        done += count;
        if (count == 0 || length < attr_positive(c, "min_gram_length") || length > attr_positive(c, "max_gram_length"))
            continue;
        Node *grams = build_reshape(g, emit_list(g, KILN_INT64, pool.items + start, count * length),
                                    &SHAPE(dim_of(count), dim_of(length)));
        Node *indices[] = {emit_positions(g, size_of(x, 0), 0, 2),
                           emit_list(g, KILN_INT64, targets.items + done - count, count)};
        y = build_scatter(g, y, count_grams(g, x, grams, length > 1 ? skips : dim_of(1)), indices, COMBINE_SUM,
                          INDEX_CHECKED);
    }
    int mode = attr_choice(c, "mode", CHOICES("TF", "IDF", "TFIDF"));
    if (mode == IDF)
        y = build_binary_with(g, MAP_MIN, y, 1);
    if (mode != TF && weights.count > 0)
        y = build_mul(g, y, emit_list(g, KILN_FLOAT32, weights.items, weights.count));
    return rank == 1 ? emit_flatten(g, y) : y;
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
    {"TfIdfVectorizer", 9, {1, 1}, lower_tf_idf, .note = "Integer tokens only."},
    {"Unique", 11, {1, 1}, lower_unique},
};

const OnnxFamily onnx_selection = {"Selection", rules, COUNT(rules)};
