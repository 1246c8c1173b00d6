// The operands are multiplied in order, two at a time, each pair by one batched matmul.
#include "onnx/operators.h"

// Labels are the axes under the ellipsis, aligned at their end; then A to Z; then a to z.
enum { LETTERS = 26, FIRST_LETTER = KILN_MAX_RANK, LABELS = FIRST_LETTER + 2 * LETTERS, MAX_OPERANDS = 64 };

typedef struct {
    int count;
    int items[MAX_RANK];
} Labels;

typedef struct {
    Node *x;
    Labels labels;
} EinsumOperand;

static int find_label(const Labels *labels, int label) {
    for (int i = 0; i < labels->count; i++)
        if (labels->items[i] == label)
            return i;
    return -1;
}

static void add_label(const OnnxCall *c, Labels *labels, int label) {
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
static Labels parse_term(const OnnxCall *c, const char **text, int hidden) {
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
static EinsumOperand without_repeats(const OnnxCall *c, EinsumOperand operand) {
    EinsumOperand result = {operand.x};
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
static Node *arrange(Graph *g, EinsumOperand operand, const Labels *wanted) {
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

static Labels joined_labels(const OnnxCall *c, const Labels *first, const Labels *second, const Labels *third) {
    Labels labels = *first;
    for (int i = 0; i < second->count + third->count; i++)
        add_label(c, &labels, i < second->count ? second->items[i] : third->items[i - second->count]);
    return labels;
}

// `uses` counts, for each label, the later operands and the output that have it.
static EinsumOperand contract(const OnnxCall *c, EinsumOperand a, EinsumOperand b, const int *uses) {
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
    return (EinsumOperand){emit_regroup(g, y, batch.count, batch.count + 2, &free_sizes),
                           joined_labels(c, &batch, &rows, &columns)};
}

// Without an arrow, the output has the ellipsis and then the letters that occur once, in order.
static Labels output_labels(const OnnxCall *c, const char *text, int hidden, const int *occurrences) {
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

static Node *lower_einsum(const OnnxCall *c) {
    Bytes equation = attr_needed(c, "equation", ATTRIBUTE_STRING)->s;
    Text copy = text_create(c->im->arena);
    text_append(&copy, equation.data, equation.size);
    const char *text = copy.data;
    EinsumOperand operands[MAX_OPERANDS] = {0};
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
        operands[i] = without_repeats(c, (EinsumOperand){x, labels});
        for (int j = 0; j < labels.count; j++)
            occurrences[labels.items[j]]++;
        for (int j = 0; j < operands[i].labels.count && i > 0; j++)
            uses[operands[i].labels.items[j]]++;
    }
    Labels output = output_labels(c, text, most_hidden, occurrences);
    for (int i = 0; i < output.count; i++)
        uses[output.items[i]]++;
    EinsumOperand result = operands[0];
    for (int i = 1; i < c->n_in; i++) {
        for (int j = 0; j < operands[i].labels.count; j++)
            uses[operands[i].labels.items[j]]--;
        result = contract(c, result, operands[i], uses);
    }
    return arrange(c->g, result, &output);
}

static const OnnxRule rules[] = {
    {"Einsum", 12, {1, MAX_OPERANDS}, lower_einsum, .note = "Up to 64 operands, multiplied from left to right."},
};

const OnnxFamily onnx_einsum = {"Einstein summation", rules, COUNT(rules)};
