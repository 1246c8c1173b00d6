#include "onnx/loop.h"
#include "onnx/operators.h"

// A longer split is packed instead of listed.
enum { MAX_LISTED_ITEMS = 4096 };

static const Sequence *call_sequence(const OnnxCall *c, int index) {
    if (index >= c->n_in || !c->in[index].sequence)
        call_fail(c, "input %d must be a sequence", index);
    return c->in[index].sequence;
}

static Node *give_value(const OnnxCall *c, OnnxValue value) {
    if (c->n_out > 0)
        c->out[0] = value;
    return NULL;
}

static Node *give_sequence(const OnnxCall *c, Sequence sequence) {
    return give_value(c, sequence_value(c->g, sequence));
}

static Sequence insert_item(const OnnxCall *c, const Sequence *sequence, Dim position, Node *item) {
    Sequence typed = *sequence;
    if (!item)
        call_fail(c, "an item of a sequence must be a tensor");
    if (!typed.data && typed.items.count == 0)
        typed.dtype = item->dtype;
    if (item->dtype != typed.dtype)
        call_fail(c, "a sequence of %s cannot hold %s", dtype_name(typed.dtype), dtype_name(item->dtype));
    return sequence_splice(c->g, &typed, position, 0, item);
}

static Sequence append_item(const OnnxCall *c, const Sequence *sequence, Node *item) {
    return insert_item(c, sequence, sequence_length(sequence), item);
}

// A position below `limit`, which is the default less one. A negative one counts from the sequence's end.
static Dim call_position(const OnnxCall *c, int index, Dim length, Dim limit) {
    Dim position = dim_plus(limit, -1);
    if (call_optional(c, index)) {
        position = call_value(c, index, -INT32_MAX, position);
        position = dim_add(position, dim_mul(call_is_negative(c, position), length));
    }
    graph_require(c->g, dim_mul(dim_less_equal(dim_of(0), position), dim_less(position, limit)),
                  "a position must lie within the sequence's length", position, length);
    return position;
}

static Node *lower_empty(const OnnxCall *c) {
    return give_sequence(c, (Sequence){attr_dtype(c, "dtype", KILN_FLOAT32)});
}

static Node *lower_construct(const OnnxCall *c) {
    Sequence sequence = {0};
    for (int i = 0; i < c->n_in; i++)
        sequence = append_item(c, &sequence, call_input(c, i));
    return give_sequence(c, sequence);
}

static Node *lower_length(const OnnxCall *c) { return emit_index(c->g, sequence_length(call_sequence(c, 0))); }

static Node *lower_at(const OnnxCall *c) {
    const Sequence *sequence = call_sequence(c, 0);
    Dim length = sequence_length(sequence);
    return sequence_item(c->g, sequence, call_position(c, 1, length, length));
}

static Node *lower_insert(const OnnxCall *c) {
    const Sequence *sequence = call_sequence(c, 0);
    Dim length = sequence_length(sequence);
    return give_sequence(c,
                         insert_item(c, sequence, call_position(c, 2, length, dim_plus(length, 1)), call_input(c, 1)));
}

static Node *lower_erase(const OnnxCall *c) {
    const Sequence *sequence = call_sequence(c, 0);
    Dim length = sequence_length(sequence);
    return give_sequence(c, sequence_splice(c->g, sequence, call_position(c, 1, length, length), 1, NULL));
}

typedef struct {
    Node *x, *sizes; // `sizes` is NULL if all parts but the last have `chunk`
    int axis;
    Dim chunk;
} Splitting;

static Node *checked_part(const OnnxCall *c, Node *x, int axis, Dim start, Dim count) {
    Dim end = dim_add(start, call_shape(c, (DimList){&count, 1}).dims[0]);
    graph_require(c->g, dim_less_equal(end, size_of(x, axis)), "the sum of the parts must be at most the axis's size",
                  end, size_of(x, axis));
    return build_slice_axis(c->g, x, axis, start, count);
}

static void split_step(Iteration *pass, const void *argument) {
    const Splitting *s = argument;
    const OnnxCall *c = pass->c;
    Dim start = dim_mul(pass->number, s->chunk), count = dim_min(s->chunk, dim_sub(size_of(s->x, s->axis), start));
    if (s->sizes) {
        Node *earlier = build_slice_axis(c->g, iteration_read(pass, s->sizes), 0, dim_of(0), pass->number);
        start = call_values_of(c, build_reduce(c->g, earlier, COMBINE_SUM, axis_bit(0)), 0).items[0];
        count = call_values_of(c, iteration_pick(pass, s->sizes, 0), 0).items[0];
    }
    Node *part = checked_part(c, iteration_read(pass, s->x), s->axis, start, count);
    pass->carried[0] = sequence_value(c->g, append_item(c, pass->carried[0].sequence, part));
}

// One item for each position of the axis.
static Sequence split_every_position(Graph *g, Node *x, int axis, bool keeps_axis) {
    Node *stacked = build_move_axis(g, x, axis, 0);
    Shape item = x->shape;
    item.dims[axis] = dim_of(1);
    Node *sample = build_squeeze(g, emit_filled(g, x->dtype, &item, 0), keeps_axis ? 0 : axis_bit(axis));
    Sequence packed = sequence_pack(g, &(Sequence){x->dtype, {&sample, 1}});
    packed.data = build_flatten(g, stacked);
    packed.shapes = build_broadcast(g, packed.shapes, &SHAPE(size_of(x, axis), dim_of(KILN_MAX_RANK)));
    return packed;
}

static Node *lower_split(const OnnxCall *c) {
    Graph *g = c->g;
    Node *x = call_input(c, 0), *split = call_optional(c, 1);
    Splitting s = {x, split && rank_of(split) ? build_flatten(g, split) : NULL, attr_axis(c, 0, rank_of(x)), dim_of(1)};
    if (!s.sizes)
        s.chunk = call_value(c, 1, 1, s.chunk);
    graph_require(g, dim_less(dim_of(0), s.chunk), "the size of a part must be above zero", s.chunk, dim_of(0));
    Dim size = size_of(x, s.axis), count = s.sizes ? size_of(s.sizes, 0) : dim_div_up(size, s.chunk);
    bool keeps_axis = split || attr_int(c, "keepdims", 1);
    Sequence sequence = {x->dtype};
    if (dim_is_constant(count) && count.constant <= MAX_LISTED_ITEMS) {
        const Dim *sizes = s.sizes ? call_values_of(c, s.sizes, 0).items : NULL;
        Dim start = dim_of(0);
        for (int i = 0; i < count.constant; i++) {
            Node *part = checked_part(c, x, s.axis, start, sizes ? sizes[i] : dim_min(s.chunk, dim_sub(size, start)));
            start = dim_add(start, size_of(part, s.axis));
            sequence = append_item(c, &sequence, build_squeeze(g, part, keeps_axis ? 0 : axis_bit(s.axis)));
        }
        if (sizes)
            call_require_equal(c, start, size, "the sum of the parts and the size of the axis must be equal");
        return give_sequence(c, sequence);
    }
    if (!s.sizes && dim_is(s.chunk, 1))
        return give_sequence(c, split_every_position(g, x, s.axis, keeps_axis));
    OnnxValue empty = sequence_value(g, sequence);
    return give_value(c, *emit_loop(c, &(Loop){emit_index(g, count), NULL, &empty, 1, split_step, &s}));
}

// Joins packed items whose sizes differ along `axis`. `shape` is that of the first.
static Node *join_ragged(Graph *g, const Sequence *packed, Shape shape, int axis) {
    Node *lengths = emit_pick(g, packed->shapes, 1, dim_of(axis));
    shape.dims[axis] = build_values(g, build_reduce(g, lengths, COMBINE_SUM, axis_bit(0)), 0)[0];
    Dim outer = shape_product(&shape, 0, axis), inner = shape_product(&shape, axis + 1, shape.rank);
    if (dim_is(outer, 1))
        return build_reshape(g, packed->data, &shape);
    // Seen as matrices of `outer` rows, each column of the result belongs to the item that the most ends precede.
    Dim columns = dim_mul(shape.dims[axis], inner);
    Node *widths = build_mul(g, lengths, emit_index(g, inner)), *ends = build_scan(g, widths, COMBINE_SUM);
    Node *marks = build_scatter(g, emit_filled(g, KILN_INT64, &SHAPE(dim_plus(columns, 1)), 0),
                                emit_filled(g, KILN_INT64, &ends->shape, 1), &ends, COMBINE_SUM, INDEX_CHECKED);
    Node *owners = build_slice_axis(g, build_scan(g, marks, COMBINE_SUM), 0, dim_of(0), columns);
    Node *starts = build_take(g, build_sub(g, ends, widths), owners, 0, INDEX_TRUSTED);
    Node *rows = build_mul(g, emit_positions(g, outer, 0, 2), build_take(g, widths, owners, 0, INDEX_TRUSTED));
    Node *within =
        build_add(g, build_mul(g, starts, emit_index(g, dim_plus(outer, -1))), emit_positions(g, columns, 0, 1));
    return build_reshape(g, build_take(g, packed->data, build_add(g, rows, within), 0, INDEX_CHECKED), &shape);
}

static Node *lower_concat(const OnnxCall *c) {
    Graph *g = c->g;
    const Sequence *sequence = call_sequence(c, 0);
    Dim length = sequence_length(sequence);
    graph_require(g, dim_less(dim_of(0), length), "the sequence's length must be above zero", length, dim_of(0));
    const Node *first = sequence_item(g, sequence, dim_of(0));
    bool stacks = attr_int(c, "new_axis", 0);
    int axis = attr_axis(c, 0, rank_of(first) + stacks);
    if (!sequence->data) {
        Node **pieces = NEW_ARRAY(c->im->arena, Node *, length.constant);
        for (int i = 0; i < length.constant; i++)
            pieces[i] = build_unsqueeze(g, sequence->items.items[i], stacks ? axis_bit(axis) : 0);
        return build_concat(g, pieces, sequence->items.count, axis);
    }
    if (!stacks && sequence->item.varying & axis_bit(axis))
        return join_ragged(g, sequence, first->shape, axis);
    Shape shape = SHAPE(length);
    for (int i = 0; i < rank_of(first); i++)
        shape_append(&shape, size_of(first, i));
    Node *stacked = build_move_axis(g, build_reshape(g, sequence->data, &shape), 0, axis);
    return stacks ? stacked : emit_regroup(g, stacked, axis, axis + 2, &SHAPE(dim_mul(length, size_of(first, axis))));
}

// Applies the body to the inputs' items at `position`, in the scope of `c`, and appends to `results`.
static void map_item(const OnnxCall *c, Dim position, OnnxValue *results) {
    const OnnxGraph *body = attr_needed(c, "body", ATTRIBUTE_GRAPH)->graph;
    for (int i = 0; i < c->n_in; i++) {
        OnnxValue value = scope_capture_value(c->scope, c->in[i]);
        scope_define(c->scope, body->inputs.items[i].name,
                     value.sequence ? tensor_value(sequence_item(c->g, value.sequence, position)) : value);
    }
    const OnnxValue *outputs = scope_lower(c->scope, body);
    for (int i = 0; i < c->n_out; i++)
        results[i] = sequence_value(c->g, append_item(c, results[i].sequence, outputs[i].tensor));
}

static void map_step(Iteration *pass, const void *argument) {
    (void)argument;
    map_item(pass->c, pass->number, pass->carried);
}

static Node *lower_map(const OnnxCall *c) {
    const OnnxGraph *body = attr_needed(c, "body", ATTRIBUTE_GRAPH)->graph;
    if (body->inputs.count != c->n_in || body->outputs.count != c->n_out)
        call_fail(c, "the body must have as many inputs and outputs as the node");
    const Sequence *first = call_sequence(c, 0);
    Dim length = sequence_length(first);
    for (int i = 1; i < c->n_in; i++)
        if (c->in[i].sequence)
            call_require_equal(c, length, sequence_length(c->in[i].sequence), "the sequences' lengths must be equal");
    for (int i = 0; i < c->n_out; i++) {
        int64_t declared = body->outputs.items[i].type.element;
        c->out[i] = sequence_value(c->g, (Sequence){dtype_is_valid(declared) ? (DType)declared : first->dtype});
    }
    for (int i = 0; !first->data && i < length.constant; i++) {
        OnnxCall inner = *c;
        inner.scope = scope_nest(c->scope, NULL, NULL);
        map_item(&inner, dim_of(i), c->out);
    }
    const OnnxValue *results =
        first->data ? emit_loop(c, &(Loop){emit_index(c->g, length), NULL, c->out, c->n_out, map_step}) : c->out;
    for (int i = 0; i < c->n_out; i++)
        c->out[i] = results[i];
    return NULL;
}

static Node *lower_optional(const OnnxCall *c) {
    Graph *g = c->g;
    OnnxValue value = c->n_in ? c->in[0] : (OnnxValue){0};
    if (c->n_in == 0) {
        const OnnxType *type = attr_needed(c, "type", ATTRIBUTE_TYPE)->type;
        DType dtype = onnx_dtype(type->element, "an optional value");
        Shape nothing = {(int)min_i64(type->dims.count, KILN_MAX_RANK)};
        value =
            type->sequence ? sequence_value(g, (Sequence){dtype}) : tensor_value(emit_filled(g, dtype, &nothing, 0));
    }
    value.present = build_int(g, KILN_BOOL, c->n_in);
    return give_value(c, value);
}

static Node *lower_has_element(const OnnxCall *c) {
    return c->n_in && c->in[0].present ? c->in[0].present : build_int(c->g, KILN_BOOL, c->n_in);
}

static Node *lower_get_element(const OnnxCall *c) {
    OnnxValue value = c->in[0];
    call_require_equal(c, call_values_of(c, lower_has_element(c), 0).items[0], dim_of(1),
                       "the optional value is absent, and its presence must equal true");
    value.present = NULL;
    return give_value(c, value);
}

static const OnnxRule rules[] = {
    {"ConcatFromSequence", 11, {1, 1}, lower_concat},
    {"Optional", 15, {0, 1}, lower_optional},
    {"OptionalGetElement", 15, {1, 1}, lower_get_element},
    {"OptionalHasElement", 15, {0, 1}, lower_has_element},
    {"SequenceAt", 11, {2, 2}, lower_at, .note = "A position that is not constant needs items of one rank."},
    {"SequenceConstruct", 11, {1, ANY_NUMBER}, lower_construct},
    {"SequenceEmpty", 11, {0, 0}, lower_empty},
    {"SequenceErase", 11, {1, 2}, lower_erase},
    {"SequenceInsert", 11, {2, 3}, lower_insert},
    {"SequenceLength", 11, {1, 1}, lower_length},
    {"SequenceMap", 17, {1, ANY_NUMBER}, lower_map},
    {"SplitToSequence", 11, {1, 2}, lower_split},
};

const OnnxFamily onnx_sequences = {"Sequences and optionals", rules, COUNT(rules)};
