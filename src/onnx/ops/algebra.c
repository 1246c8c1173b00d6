#include "onnx/loop.h"
#include "onnx/operators.h"

#include <string.h>

// ---- Einsum: the operands are multiplied in order, two at a time, each pair by one batched matmul ----

// Labels are the axes under the ellipsis, aligned at their end; then A to Z; then a to z.
enum { LETTERS = 26, FIRST_LETTER = KILN_MAX_RANK, LABELS = FIRST_LETTER + 2 * LETTERS, MAX_OPERANDS = 64 };

typedef struct {
    int count;
    int items[MAX_RANK];
} Labels;

typedef struct {
    Node *x;
    Labels labels;
} Operand;

static int find_label(const Labels *labels, int label) {
    for (int i = 0; i < labels->count; i++)
        if (labels->items[i] == label)
            return i;
    return -1;
}

static void add_label(const Call *c, Labels *labels, int label) {
    if (labels->count == MAX_RANK)
        graph_fail(c->g, KILN_UNSUPPORTED, "the equation needs a tensor of rank above %d", MAX_RANK);
    labels->items[labels->count++] = label;
}

static int letter_label(char letter) {
    if (letter >= 'A' && letter <= 'Z')
        return FIRST_LETTER + letter - 'A';
    return letter >= 'a' && letter <= 'z' ? FIRST_LETTER + LETTERS + letter - 'a' : -1;
}

// Reads up to the next comma, arrow or the end. An ellipsis stands for `hidden` axes.
static Labels parse_term(const Call *c, const char **text, int hidden) {
    Labels labels = {0};
    for (; **text && **text != ',' && **text != '-'; ++*text) {
        if (strncmp(*text, "...", strlen("...")) == 0) {
            for (int i = hidden; i > 0; i--)
                add_label(c, &labels, FIRST_LETTER - i);
            *text += strlen("...") - 1;
        } else if (letter_label(**text) >= 0) {
            add_label(c, &labels, letter_label(**text));
        } else if (**text != ' ') {
            call_fail(c, "the equation has a character that is not a letter, a comma, an ellipsis or an arrow");
        }
    }
    return labels;
}

// Takes the diagonal wherever a label repeats.
static Operand without_repeats(const Call *c, Operand operand) {
    Operand result = {operand.x};
    Shape shape = {0};
    for (int axis = 0; axis < operand.labels.count; axis++) {
        int place = find_label(&result.labels, operand.labels.items[axis]);
        if (place >= 0) {
            call_require_equal(c, shape.dims[place], size_of(operand.x, axis), "the sizes of one label must be equal");
            continue;
        }
        add_label(c, &result.labels, operand.labels.items[axis]);
        shape_append(&shape, size_of(operand.x, axis));
    }
    if (shape.rank == operand.labels.count)
        return result;
    Node *indices[MAX_RANK];
    for (int axis = 0; axis < operand.labels.count; axis++)
        indices[axis] = build_iota(c->g, &shape, find_label(&result.labels, operand.labels.items[axis]));
    result.x = build_gather(c->g, operand.x, indices, INDEX_TRUSTED);
    return result;
}

// Sums over the labels that are not in `wanted`, and puts the others in its order.
static Node *arrange(Graph *g, Operand operand, const Labels *wanted) {
    int permutation[MAX_RANK], count = 0;
    Axes summed = 0;
    for (; count < wanted->count; count++)
        permutation[count] = find_label(&operand.labels, wanted->items[count]);
    for (int axis = 0; axis < operand.labels.count; axis++) {
        if (find_label(wanted, operand.labels.items[axis]) < 0) {
            permutation[count++] = axis;
            summed |= axis_bit(axis);
        }
    }
    Node *sorted = build_transpose(g, build_reduce(g, operand.x, COMBINE_SUM, summed), permutation);
    return build_squeeze(g, sorted, axis_range(wanted->count, count));
}

static Labels joined_labels(const Call *c, const Labels *first, const Labels *second, const Labels *third) {
    Labels labels = *first;
    for (int i = 0; i < second->count + third->count; i++)
        add_label(c, &labels, i < second->count ? second->items[i] : third->items[i - second->count]);
    return labels;
}

// `uses` counts, for each label, the later operands and the output that have it.
static Operand contract(const Call *c, Operand a, Operand b, const int *uses) {
    Graph *g = c->g;
    Labels batch = {0}, rows = {0}, columns = {0}, inner = {0};
    for (int i = 0; i < a.labels.count; i++) {
        int label = a.labels.items[i];
        bool is_shared = find_label(&b.labels, label) >= 0;
        if (is_shared || uses[label])
            add_label(c, !is_shared ? &rows : uses[label] ? &batch : &inner, label);
    }
    for (int i = 0; i < b.labels.count; i++)
        if (uses[b.labels.items[i]] && find_label(&a.labels, b.labels.items[i]) < 0)
            add_label(c, &columns, b.labels.items[i]);
    Labels left_labels = joined_labels(c, &batch, &rows, &inner),
           right_labels = joined_labels(c, &batch, &columns, &inner);
    Node *sides[] = {arrange(g, a, &left_labels), arrange(g, b, &right_labels)};
    Shape free_sizes = {0}, shapes[] = {sides[0]->shape, sides[1]->shape};
    for (int i = 1; i <= inner.count; i++) {
        Shape common = build_common_shape(g, &SHAPE(size_of(sides[0], -i)), &SHAPE(size_of(sides[1], -i)));
        shapes[0].dims[shapes[0].rank - i] = shapes[1].dims[shapes[1].rank - i] = common.dims[0];
    }
    for (int side = 0; side < 2; side++) {
        const Shape *shape = &shapes[side];
        int split = shape->rank - inner.count;
        for (int axis = batch.count; axis < split; axis++)
            shape_append(&free_sizes, shape->dims[axis]);
        sides[side] =
            emit_regroup(g, build_broadcast(g, sides[side], shape), batch.count, shape->rank,
                         &SHAPE(shape_product(shape, batch.count, split), shape_product(shape, split, shape->rank)));
    }
    Node *right = emit_swap_last(g, sides[1]);
    Node *y = inner.count ? build_cast(g, build_matmul(g, sides[0], right), a.x->dtype) : build_mul(g, sides[0], right);
    return (Operand){emit_regroup(g, y, batch.count, batch.count + 2, &free_sizes),
                     joined_labels(c, &batch, &rows, &columns)};
}

// Without an arrow, the output has the ellipsis and then the letters that occur once, in order.
static Labels output_labels(const Call *c, const char *text, int hidden, const int *occurrences) {
    Labels labels = {0};
    if (!*text) {
        for (int label = 0; label < LABELS; label++)
            if (label < FIRST_LETTER ? occurrences[label] : occurrences[label] == 1)
                add_label(c, &labels, label);
        return labels;
    }
    if (strncmp(text, "->", 2) == 0) {
        text += 2;
        labels = parse_term(c, &text, hidden);
    }
    if (*text)
        call_fail(c, "the equation does not have one term for each of the %d inputs, and at most one arrow", c->n_in);
    for (int i = 0; i < labels.count; i++)
        if (!occurrences[labels.items[i]] || find_label(&labels, labels.items[i]) != i)
            call_fail(c, "the equation's output has a label that repeats, or that no input has");
    return labels;
}

static Node *lower_einsum(const Call *c) {
    Bytes equation = attr_needed(c, "equation", ATTRIBUTE_STRING)->s;
    Text copy = text_create(c->im->arena);
    text_append(&copy, equation.data, equation.size);
    const char *text = copy.data;
    Operand operands[MAX_OPERANDS] = {0};
    int occurrences[LABELS] = {0}, uses[LABELS] = {0}, most_hidden = 0;
    for (int i = 0; i < c->n_in; i++) {
        text += i > 0 && *text == ',';
        Node *x = call_input(c, i);
        const char *again = text;
        int hidden = (int)max_i64(rank_of(x) - parse_term(c, &again, 0).count, 0);
        Labels labels = parse_term(c, &text, hidden);
        if (labels.count != rank_of(x))
            call_fail(c, "the equation gives input %d %d axes, but it has %d", i, labels.count, rank_of(x));
        most_hidden = (int)max_i64(most_hidden, hidden);
        operands[i] = without_repeats(c, (Operand){x, labels});
        for (int j = 0; j < labels.count; j++)
            occurrences[labels.items[j]]++;
        for (int j = 0; j < operands[i].labels.count && i > 0; j++)
            uses[operands[i].labels.items[j]]++;
    }
    Labels output = output_labels(c, text, most_hidden, occurrences);
    for (int i = 0; i < output.count; i++)
        uses[output.items[i]]++;
    Operand result = operands[0];
    for (int i = 1; i < c->n_in; i++) {
        for (int j = 0; j < operands[i].labels.count; j++)
            uses[operands[i].labels.items[j]]--;
        result = contract(c, result, operands[i], uses);
    }
    return arrange(c->g, result, &output);
}

// ---- The others ----

// One column of Gaussian elimination with partial pivoting, on matrices [count, n, n] and determinants [count, 1, 1].
static void eliminate_column(Iteration *pass, const void *argument) {
    enum { ROWS = 1, COLUMNS = 2, RANK = 3 };
    (void)argument;
    Graph *g = pass->c->g;
    Node *a = pass->carried[0].tensor, *here = emit_index(g, pass->number);
    Node *rows = emit_positions(g, size_of(a, ROWS), ROWS, RANK);
    Node *sizes = build_unary(g, MAP_ABS, build_slice_axis(g, a, COLUMNS, pass->number, dim_of(1)));
    Node *best = emit_arg_extreme(g, emit_where(g, emit_at_most(g, here, rows), sizes, -1), COMBINE_MAX, ROWS, false);
    Node *swapped =
        build_select(g, emit_equal(g, rows, here), best, build_select(g, emit_equal(g, rows, best), here, rows));
    a = emit_take_along(g, a, build_broadcast(g, swapped, &a->shape), ROWS, INDEX_TRUSTED);
    Node *row = build_slice_axis(g, a, ROWS, pass->number, dim_of(1));
    Node *pivot = build_slice_axis(g, row, COLUMNS, pass->number, dim_of(1));
    Node *divisor = emit_where(g, emit_not(g, build_binary_with(g, MAP_EQUAL, pivot, 0)), pivot, 1);
    Node *factors = build_div(g, build_slice_axis(g, a, COLUMNS, pass->number, dim_of(1)), divisor);
    pass->carried[0].tensor = build_sub(g, a, build_mul(g, factors, row));
    Node *signed_pivot = build_select(g, emit_equal(g, best, here), pivot, build_unary(g, MAP_NEG, pivot));
    pass->carried[1].tensor = build_mul(g, pass->carried[1].tensor, signed_pivot);
}

static Node *lower_det(const Call *c) {
    Graph *g = c->g;
    Node *x = call_ranked(c, 0, 2, MAX_RANK);
    Shape batch = x->shape;
    batch.rank -= 2;
    Dim count = shape_elements(&batch), n = size_of(x, -1);
    call_require_equal(c, size_of(x, -2), n, "the numbers of rows and columns must be equal");
    Node *a = build_reshape(g, emit_widen(g, call_float(c, 0)), &SHAPE(count, n, n));
    OnnxValue initial[] = {{a}, {emit_filled(g, a->dtype, &SHAPE(count, dim_of(1), dim_of(1)), 1)}};
    const OnnxValue *results = emit_loop(c, &(Loop){emit_index(g, n), NULL, initial, COUNT(initial), eliminate_column});
    return build_reshape(g, call_narrow(c, results[1].tensor), &batch);
}

// Each row meets other weights, so there is nothing for a matmul to reuse: it is a reduction over a gather.
static Node *lower_grouped_matmul(const Call *c) {
    enum { RANK = 4 };
    Graph *g = c->g;
    Node *x = emit_widen(g, call_ranked(c, 0, 2, 2)), *weights = call_ranked(c, 1, 3, 3),
         *groups = call_ranked(c, 2, 2, 2);
    if (!attr_int(c, "transB", 0))
        weights = emit_swap_last(g, weights);
    call_require_equal(c, size_of(x, 1), size_of(weights, 2), "the inner sizes must be equal");
    Node *terms = build_mul(g, build_unsqueeze(g, x, axis_bit(1) | axis_bit(2)),
                            build_take(g, weights, groups, 0, INDEX_CHECKED));
    Node *y = emit_reduce_away(g, terms, COMBINE_SUM, axis_bit(RANK - 1));
    if (call_optional(c, 3))
        y = build_add(g, y, build_take(g, call_ranked(c, 3, 2, 2), groups, 0, INDEX_CHECKED));
    return call_narrow(c, y);
}

// Joins each element's sum with the one that ends just before its own terms begin.
static void double_log_sums(Iteration *pass, const void *argument) {
    Graph *g = pass->c->g;
    int axis = *(const int *)argument;
    Node *own = pass->carried[0].tensor;
    Node *sources = build_sub(g, emit_positions(g, size_of(own, axis), 0, 1), iteration_distance(pass));
    Node *earlier = build_take(g, own, build_binary_with(g, MAP_MAX, sources, 0), axis, INDEX_TRUSTED);
    // Equal infinities have no difference.
    Node *gap = build_sub(g, emit_min(g, own, earlier), emit_max(g, own, earlier));
    gap = emit_where(g, emit_not(g, emit_equal(g, own, earlier)), gap, 0);
    Node *sum = build_add(g, emit_max(g, own, earlier), build_unary(g, MAP_LOG1P, build_unary(g, MAP_EXP, gap)));
    pass->carried[0].tensor =
        build_select(g, emit_align(g, emit_is_negative(g, sources), axis, rank_of(own)), own, sum);
}

static Node *lower_log_cum_sum_exp(const Call *c) {
    OnnxValue x = {emit_widen(c->g, call_float(c, 0))};
    int axis = attr_axis(c, 0, rank_of(x.tensor));
    Loop loop = {emit_doublings(c->g, size_of(x.tensor, axis)), NULL, &x, 1, double_log_sums, &axis};
    return call_narrow(c, emit_loop(c, &loop)->tensor);
}

static const OnnxRule rules[] = {
    {"Det", 11, {1, 1}, lower_det},
    {"Einsum", 12, {1, MAX_OPERANDS}, lower_einsum, .note = "Up to 64 operands, multiplied from left to right."},
    {"GroupedMatMul", 29, {3, 4}, lower_grouped_matmul},
    {"LogCumSumExp", 29, {1, 1}, lower_log_cum_sum_exp},
};

const OnnxFamily onnx_algebra = {"Other algebra", rules, COUNT(rules)};
