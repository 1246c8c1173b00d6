// Operators that count equal values or runs of values.
#include "onnx/loop.h"
#include "onnx/operators.h"

// ---- Unique ----

// A vector's runs of equal values, once it is sorted.
typedef struct {
    Node *order;  // the positions of the sorted values
    Node *starts; // whether each sorted value begins a run
    Node *ranks;  // for each original position, the number of its run
} EqualRuns;

static Node *invert(Graph *g, Node *permutation, Node *values) {
    return build_scatter(g, emit_filled(g, KILN_INT64, &values->shape, 0), values, &permutation, COMBINE_REPLACE,
                         INDEX_TRUSTED);
}

static EqualRuns find_runs(Graph *g, Node *keys) {
    const Node *sort = build_sort(g, keys, size_of(keys, 0), false);
    Node *sorted = sort->results[0], *positions = build_iota(g, &keys->shape, 0);
    Node *previous =
        build_take(g, sorted, build_binary_with(g, MAP_MAX, emit_plus(g, positions, -1), 0), 0, INDEX_TRUSTED);
    Node *repeats = emit_equal(g, sorted, previous);
    if (dtype_is_float(keys->dtype)) // NaNs sort last
        repeats = emit_or(g, repeats, build_unary(g, MAP_IS_NAN, previous));
    Node *starts = emit_not(g, emit_and(g, repeats, emit_is_positive(g, positions)));
    Node *numbers = emit_plus(g, build_scan(g, build_cast(g, starts, KILN_INT64), COMBINE_SUM), -1);
    return (EqualRuns){sort->results[1], starts, invert(g, sort->results[1], numbers)};
}

static Node *rank_elements(Graph *g, Node *x) {
    return build_reshape(g, find_runs(g, build_flatten(g, x)).ranks, &x->shape);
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
static Node *slice_keys(const OnnxCall *c, Node *x, int axis) {
    Graph *g = c->g;
    Node *rows = build_move_axis(g, x, axis, 0);
    Dim width = shape_product(&rows->shape, 1, rank_of(rows));
    if (dim_is(width, 1))
        return build_flatten(g, rows);
    OnnxValue ranks = {rank_elements(g, build_reshape(g, rows, &SHAPE(size_of(rows, 0), width)))};
    Node *ranked = emit_loop(c, &(Loop){emit_doublings(g, width), NULL, &ranks, 1, double_stretches})->tensor;
    return emit_reduce_away(g, build_slice_axis(g, ranked, 1, dim_of(0), dim_min(width, dim_of(1))), COMBINE_SUM,
                            axis_bit(1));
}

static Node *lower_unique(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = attr_find(c, "axis", ATTRIBUTE_INT) ? call_input(c, 0) : build_flatten(g, call_input(c, 0));
    int axis = attr_axis(c, 0, rank_of(x));
    EqualRuns runs = find_runs(g, slice_keys(c, x, axis));
    Node *starts = build_compact(g, runs.starts), *firsts = build_take(g, runs.order, starts, 0, INDEX_TRUSTED);
    Dim count = size_of(starts, 0);
    Node *bounds = build_pad_axis(g, starts, 0, dim_of(0), dim_of(1), emit_index(g, size_of(x, axis)));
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

static Node *lower_tf_idf(const OnnxCall *c) {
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
    return rank == 1 ? build_flatten(g, y) : y;
}

static const OnnxRule rules[] = {
    {"TfIdfVectorizer", 9, {1, 1}, lower_tf_idf, .note = "Integer tokens only."},
    {"Unique", 11, {1, 1}, lower_unique},
};

const OnnxFamily onnx_counting = {"Counting", rules, COUNT(rules)};
