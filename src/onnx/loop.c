// A carried value is first assumed to keep its shape. Each size that the body changes becomes a symbol, and the body
// is built again, until the assumption holds.
#include "onnx/loop.h"

enum { TYPICAL_TRIPS = 32, MAX_DOUBLINGS = 48 };

// What holds for a carried value on every iteration.
typedef struct {
    Sequence sequence;
    bool is_sequence, is_optional;
    DType dtype;
    ItemShape data; // of the tensor, or of a sequence's elements
} Form;

typedef struct {
    const OnnxCall *c;
    const Loop *loop;
    Form *forms;
    int first_symbol; // this one and later ones mean nothing outside the body
    Closure closure;
    Symbol *iteration;
    VEC(Symbol *) defined;
    Iteration pass;
} LoopBuilder;

static bool is_symbol_from(const void *first, const Atom *atom) {
    return atom->kind == ATOM_SYMBOL && atom->symbol->id >= *(const int *)first;
}

bool uses_symbols_from(Dim value, int first) { return dim_any(value, is_symbol_from, &first); }

Dim late_size(Graph *g, Node *definer, int64_t typical) {
    Symbol *symbol = model_add_symbol(g->model, g->origin->name, 0, INT64_MAX, max_i64(typical, 1));
    symbol->definer = definer;
    return dim_symbol(g->model->dims, symbol);
}

static ItemShape vary_late_sizes(ItemShape item, int first) {
    for (int axis = 0; axis < item.shape.rank; axis++)
        if (uses_symbols_from(item.shape.dims[axis], first))
            item.varying |= axis_bit(axis);
    return item;
}

ItemShape item_shape_outside(const Sequence *packed, int first) { return vary_late_sizes(packed->item, first); }

static Form form_of(Graph *g, OnnxValue value) {
    if (value.tensor)
        return (Form){.is_optional = value.present, .dtype = value.tensor->dtype, .data = {value.tensor->shape}};
    Sequence packed = sequence_pack(g, value.sequence);
    return (Form){packed, true, value.present, packed.dtype, {packed.data->shape, .varying = 1}};
}

// Widens the form to cover what the body gives. Returns whether that changed it.
static bool cover_form(LoopBuilder *b, int index, OnnxValue next) {
    Form *form = &b->forms[index], other = form_of(b->pass.c->g, next);
    if (form->is_sequence != other.is_sequence || form->dtype != other.dtype)
        call_fail(b->c, "carried value %d changes its type in the body", index);
    if (form->data.shape.rank != other.data.shape.rank)
        graph_fail(b->c->g, KILN_UNSUPPORTED, "carried value %d changes its rank from %d to %d in the body", index,
                   form->data.shape.rank, other.data.shape.rank);
    // A state that meets a namesake of its size in the body is not taken to grow.
    Graph *body = b->pass.c->g;
    for (int axis = 0; axis < other.data.shape.rank && body->model->is_surveyed; axis++) {
        const Symbol *before = dim_as_symbol(form->data.shape.dims[axis]);
        const Symbol *after = dim_as_symbol(other.data.shape.dims[axis]);
        if (!symbols_are_namesakes(before, after))
            continue;
        VEC_PUSH(body->model->arena, &body->meetings, (Meeting){before, after, .is_equal = true});
        other.data.shape.dims[axis] = form->data.shape.dims[axis];
    }
    bool changed = item_shape_cover(&form->data, &other.data) || (other.is_optional && !form->is_optional);
    form->is_optional = form->is_optional || other.is_optional;
    if (!form->is_sequence)
        return changed;
    ItemShape item = item_shape_outside(&other.sequence, b->first_symbol);
    return item_shape_cover(&form->sequence.item, &item) || changed;
}

static Dim defined_size(LoopBuilder *b, Dim like) {
    Dim size = late_size(b->c->g, NULL, dim_typical(like));
    VEC_PUSH(b->c->im->arena, &b->defined, dim_as_symbol(size));
    return size;
}

// A value of this form, made of the body's inputs if `producer` is NULL, and otherwise of its results.
static OnnxValue receive(LoopBuilder *b, Graph *g, Node *producer, const Form *form) {
    Shape shapes[MAX_VALUE_PARTS] = {form->data.shape};
    DType dtypes[MAX_VALUE_PARTS] = {form->dtype, form->is_sequence ? KILN_INT64 : KILN_BOOL, KILN_BOOL};
    for (int axis = 0; axis < shapes[0].rank; axis++)
        if (form->data.varying & axis_bit(axis))
            shapes[0].dims[axis] = defined_size(b, shapes[0].dims[axis]);
    if (form->is_sequence)
        shapes[1] = SHAPE(defined_size(b, dim_of(TYPICAL_TRIPS)), dim_of(KILN_MAX_RANK));
    Node *parts[MAX_VALUE_PARTS] = {0}, *const *next = parts;
    for (int i = 0; i < 1 + form->is_sequence + form->is_optional; i++)
        parts[i] = producer ? build_result(g, producer, dtypes[i], &shapes[i]) : build_input(g, dtypes[i], &shapes[i]);
    OnnxValue like = {.sequence = form->is_sequence ? &form->sequence : NULL,
                      .present = form->is_optional ? *parts : NULL};
    return value_from_parts(g, like, &next);
}

static void send(Graph *g, const Form *form, OnnxValue value, NodeList *list) {
    if (form->is_optional && !value.present)
        value.present = build_int(g, KILN_BOOL, 1);
    Node *parts[MAX_VALUE_PARTS];
    int count = value_parts(g, value, parts);
    for (int i = 0; i < count; i++)
        VEC_PUSH(g->model->arena, list, parts[i]);
}

// Returns whether the forms held.
static bool build_body(LoopBuilder *b, Dim most_trips) {
    const OnnxCall *c = b->c;
    const Loop *loop = b->loop;
    Graph *body = graph_create(c->im->model);
    int64_t most = dim_upper_bound(most_trips);
    b->closure = (Closure){{body}, 1};
    b->iteration = model_add_symbol(body->model, "iteration", 0, most == INT64_MAX ? most : max_i64(most, 1) - 1, 0);
    OnnxCall *inner = arena_copy(c->im->arena, c, sizeof *c);
    inner->g = body;
    inner->scope = scope_nest(c->scope, &b->closure, body);
    inner->scope->iteration = b->iteration;
    VEC_PUSH(c->im->arena, &b->defined, b->iteration);
    b->pass = (Iteration){inner, dim_symbol(body->model->dims, b->iteration),
                          NEW_ARRAY(c->im->arena, OnnxValue, loop->n_carried)};
    for (int i = 0; i < loop->n_carried; i++)
        b->pass.carried[i] = receive(b, body, NULL, &b->forms[i]);
    b->pass.condition = build_int(body, KILN_BOOL, 1);
    loop->body(&b->pass, loop->argument);
    bool held = true;
    for (int i = 0; i < loop->n_carried; i++)
        held = !cover_form(b, i, b->pass.carried[i]) && held;
    return held;
}

static Node *insert_loop(LoopBuilder *b, Node *condition, Symbol *trips) {
    Graph *g = b->c->g, *body = b->pass.c->g;
    Arena *arena = g->model->arena;
    NodeList in = {0};
    VEC_PUSH(arena, &in, b->loop->ceiling);
    VEC_PUSH(arena, &in, condition);
    VEC_PUSH(arena, &body->outputs, b->pass.condition);
    for (int i = 0; i < b->loop->n_carried; i++) {
        send(g, &b->forms[i], b->loop->initial[i], &in);
        send(body, &b->forms[i], b->pass.carried[i], &body->outputs);
    }
    Attrs attrs = {.loop = {body, body->outputs.count - 1, b->iteration, trips}};
    for (int i = 0; i < b->pass.scanned.count; i++)
        VEC_PUSH(arena, &body->outputs, b->pass.scanned.items[i]);
    for (int i = 0; i < b->closure.captures.count; i++)
        VEC_PUSH(arena, &in, b->closure.captures.items[i]);
    return graph_insert(g, OP_LOOP, KILN_BOOL, &(Shape){0}, in.items, in.count, attrs);
}

static Node *stacked_result(LoopBuilder *b, Node *node, const Node *each, Dim trips) {
    Shape shape = SHAPE(trips);
    for (int axis = 0; axis < rank_of(each); axis++) {
        Dim size = size_of(each, axis);
        shape_append(&shape, uses_symbols_from(size, b->first_symbol) ? defined_size(b, size) : size);
    }
    return build_result(b->c->g, node, each->dtype, &shape);
}

OnnxValue *emit_loop(const OnnxCall *c, const Loop *loop) {
    Graph *g = c->g;
    LoopBuilder b = {c, loop, NEW_ARRAY(c->im->arena, Form, loop->n_carried)};
    for (int i = 0; i < loop->n_carried; i++)
        b.forms[i] = form_of(g, loop->initial[i]);
    Node *condition = loop->condition ? loop->condition : build_int(g, KILN_BOOL, 1);
    const Dim *ceiling = known_values(g, loop->ceiling);
    Dim most_trips = ceiling ? dim_max(*ceiling, dim_of(0)) : dim_of(INT64_MAX);
    b.first_symbol = g->model->symbols.count;
    while (!build_body(&b, most_trips))
        continue;

    bool runs_out = !dim_is(most_trips, INT64_MAX) && constant_is(condition, 1) && constant_is(b.pass.condition, 1);
    Dim trips = defined_size(&b, runs_out ? most_trips : dim_min(most_trips, dim_of(TYPICAL_TRIPS)));
    Node *node = insert_loop(&b, condition, dim_as_symbol(trips));
    OnnxValue *results = NEW_ARRAY(c->im->arena, OnnxValue, loop->n_carried + b.pass.scanned.count);
    for (int i = 0; i < loop->n_carried; i++)
        results[i] = receive(&b, g, node, &b.forms[i]);
    OnnxValue *stacked = results + loop->n_carried;
    for (int i = 0; i < b.pass.scanned.count; i++)
        stacked[i].tensor = stacked_result(&b, node, b.pass.scanned.items[i], trips);
    for (int i = 0; i < b.defined.count; i++)
        b.defined.items[i]->definer = node;
    for (int i = 0; i < b.pass.scanned.count && runs_out; i++)
        stacked[i].tensor = emit_regroup(g, stacked[i].tensor, 0, 1, &SHAPE(most_trips));
    return results;
}

Node *iteration_pick(const Iteration *iteration, Node *outer, int axis) {
    Graph *g = iteration->c->g;
    return build_squeeze(g, build_slice_axis(g, iteration_read(iteration, outer), axis, iteration->number, dim_of(1)),
                         axis_bit(axis));
}

void iteration_scan(Iteration *iteration, Node *value) {
    if (!value)
        graph_fail(iteration->c->g, KILN_BAD_MODEL, "a scan output must be a tensor");
    VEC_PUSH(iteration->c->im->arena, &iteration->scanned, value);
}

Node *emit_doublings(Graph *g, Dim size) {
    Dim count = dim_of(0);
    for (int i = 0; i < MAX_DOUBLINGS; i++)
        count = dim_add(count, dim_less(dim_of(INT64_C(1) << i), size));
    return emit_index(g, count);
}

Node *iteration_distance(const Iteration *iteration) {
    Graph *g = iteration->c->g;
    return build_binary(g, MAP_SHIFT_LEFT, build_int(g, KILN_INT64, 1), emit_index(g, iteration->number));
}
