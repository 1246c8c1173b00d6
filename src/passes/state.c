// State that is updated in place.
//
// A cache that grows lies in a buffer with room for more rows, and the graph takes that buffer as its input:
//     concat(past, new)             becomes  slice(scatter(buffer, new, at the rows after the past ones))
//     scatter(pad(past), new, at)   becomes  slice(scatter(buffer, new, at))
// A scatter into state of a fixed size only needs marking.
#include "passes/state.h"

#include "passes/pass.h"

// How a value is multiplied, by a product or an attention.
enum { READ_NARROW = 1, READ_WIDE = 2 };

typedef struct {
    const PassContext *context;
    DType narrow;      // of layers' operands
    uint8_t *reads;    // by node id
    Table *capacities; // by the symbol of a length
} Rewrite;

static bool is_wide(const PassContext *context, const Node *node) {
    return node_float_precision(context, node) <= PRECISION_TF32;
}

static uint8_t *find_reads(Arena *arena, const PassContext *context) {
    const Graph *g = context->model->main;
    uint8_t *reads = NEW_ARRAY(arena, uint8_t, g->next_id);
    for (const Node *node = g->last; node; node = node->prev) {
        double factor;
        const bool multiplies = node->op == OP_MATMUL || node->op == OP_ATTENTION;
        if (multiplies || op_has(node->op, IS_STRIDED) || scaled_operand(node, &factor))
            for (int i = 0; i < node->n_in; i++)
                reads[node->in[i]->id] |= !multiplies              ? reads[node->id]
                                          : is_wide(context, node) ? READ_WIDE
                                                                   : READ_NARROW;
    }
    return reads;
}

// ---- Updates that can be made in place ----

// The one axis that a pad extends at its end with zeros, or -1.
static int extended_axis(const Node *pad) {
    int found = -1;
    for (int axis = 0; axis < pad->shape.rank; axis++) {
        if (!dim_is(pad->attrs.before[axis], 0))
            return -1;
        if (!dim_same(pad->shape.dims[axis], pad->in[0]->shape.dims[axis]))
            found = found < 0 ? axis : MAX_RANK;
    }
    return found < MAX_RANK && constant_is(pad->in[1], 0) ? found : -1;
}

// Whether `node` is the input, perhaps with its sizes written in another way, as build_conform gives it.
static bool stands_for(const Node *node, const Node *input) {
    if (node->op != OP_SLICE || node->in[0] != input)
        return node == input;
    for (int axis = 0; axis < node->shape.rank; axis++)
        if (!dim_is(node->attrs.slice.start[axis], 0) || node->attrs.slice.step[axis] != 1 ||
            (!dim_same(node->shape.dims[axis], input->shape.dims[axis]) && dim_is_constant(input->shape.dims[axis])))
            return false;
    return true;
}

// Whether it is a scatter, and nothing else reads the values that it overwrites.
static bool overwrites(const Node *update, const Node *data, const Node *input) {
    return update->op == OP_SCATTER && update->attrs.indexed.combine == COMBINE_REPLACE && stands_for(data, input) &&
           update->in[0]->n_uses == 1 && data->n_uses == 1 && input->n_uses == 1;
}

static int growing_axis(const Node *input, const Node *update) {
    const Node *pad = update->op == OP_SCATTER && update->in[0]->op == OP_PAD ? update->in[0] : NULL;
    const int axis = update->op == OP_CONCAT && stands_for(update->in[0], input) ? update->attrs.axis
                     : pad && overwrites(update, pad->in[0], input) && update->attrs.indexed.mode == INDEX_TRUSTED
                         ? extended_axis(pad)
                         : -1;
    if (axis < 0 || !dim_as_symbol(input->shape.dims[axis]) || dim_needs_run(shape_elements(&update->shape)))
        return -1;
    return dim_same((pad ? pad : update)->in[0]->shape.dims[axis], input->shape.dims[axis]) ? axis : -1;
}

// ---- The rewrite ----

static Dim capacity_for(Rewrite *rewrite, const Symbol *length, Dim new_length) {
    Model *model = rewrite->context->model;
    Symbol *capacity = table_get(rewrite->capacities, (const void *)&length, sizeof(Symbol *));
    if (!capacity) {
        capacity = model_add_symbol(model, "capacity", 1, INT64_MAX, max_i64(dim_typical(new_length), 1));
        capacity->is_capacity = true;
        table_put(rewrite->capacities, (const void *)&length, sizeof(Symbol *), capacity);
    }
    const Dim rows = dim_symbol(model->dims, capacity);
    graph_require(model->main, dim_less_equal(new_length, rows), "the state must fit its capacity", new_length, rows);
    return rows;
}

// `node` keeps its users, and becomes the first rows of the buffer.
static void read_from(Graph *g, Node *node, Node *buffer, int axis) {
    Node *value = axis < 0 ? buffer : build_slice_axis(g, buffer, axis, dim_of(0), node->shape.dims[axis]);
    value = build_cast(g, build_conform(g, value, &node->shape, "a state's other sizes must not change"), node->dtype);
    node->op = OP_MAP;
    node->attrs = (Attrs){.map = MAP_COPY};
    node->in = arena_copy(g->model->arena, (const void *)&value, sizeof(Node *));
    node->n_in = 1;
}

// Whether every index of a scatter is in range.
static Node *build_validity(Graph *g, const Node *scatter) {
    Node *all = build_int(g, KILN_BOOL, 1);
    for (int axis = 0; axis < scatter->shape.rank; axis++) {
        const Dim size = scatter->shape.dims[axis];
        const int passed = gather_passed_axis(scatter->in[2 + axis]);
        if (passed >= 0 && dim_same(scatter->in[1]->shape.dims[passed], size))
            continue;
        Node *index = build_cast(g, unbroadcast(scatter->in[2 + axis]), KILN_INT64);
        Node *fits = build_binary(g, MAP_AND, build_binary(g, MAP_LESS, index, build_dim(g, KILN_INT64, size)),
                                  build_binary(g, MAP_LESS_EQUAL, build_dim(g, KILN_INT64, dim_negated(size)), index));
        all = build_binary(g, MAP_AND, all, build_reduce(g, fits, COMBINE_MIN, ((Axes)1 << fits->shape.rank) - 1));
    }
    return all;
}

static Node *build_update(Graph *g, const Node *update, Node *buffer, int axis) {
    const bool appends = update->op == OP_CONCAT;
    const IndexMode mode = appends ? INDEX_TRUSTED : update->attrs.indexed.mode;
    Node *rows = appends ? build_concat(g, update->in + 1, update->n_in - 1, axis) : update->in[1], *indices[MAX_RANK];
    for (int i = 0; i < buffer->shape.rank; i++)
        indices[i] = appends ? build_iota(g, &rows->shape, i) : update->in[2 + i];
    if (appends)
        indices[axis] = build_add(g, indices[axis], build_dim(g, KILN_INT64, update->in[0]->shape.dims[axis]));
    // The scatter is what stores the narrowed rows, so it is watched too.
    g->overflow_check = rows->dtype == buffer->dtype ? OVERFLOW_UNCHECKED : OVERFLOW_CHECKED;
    rows = build_cast(g, rows, buffer->dtype);
    // A run that fails of a bad index writes back what was there.
    if (mode == INDEX_CHECKED)
        rows = build_select(g, build_validity(g, update), rows, build_gather(g, buffer, indices, mode));
    Node *scatter = build_scatter(g, buffer, rows, indices, COMBINE_REPLACE, mode);
    scatter->attrs.indexed.is_in_place = true;
    g->overflow_check = OVERFLOW_UNCHECKED;
    return scatter;
}

static void update_in_place(Rewrite *rewrite, State *state, int axis) {
    Graph *g = rewrite->context->model->main;
    Node *input = g->inputs.items[state->input], *update = g->outputs.items[state->output];
    const bool narrows =
        input->dtype == KILN_FLOAT32 && rewrite->reads[update->id] == READ_NARROW && !is_wide(rewrite->context, update);
    Shape room = update->shape;
    g->origin = update->origin;
    if (axis >= 0)
        room.dims[axis] = capacity_for(rewrite, dim_as_symbol(input->shape.dims[axis]), update->shape.dims[axis]);
    g->cursor = input;
    Node *buffer = graph_insert(g, OP_INPUT, narrows ? rewrite->narrow : input->dtype, &room, NULL, 0, input->attrs);
    buffer->tensor_name = input->tensor_name;
    read_from(g, input, buffer, axis);
    g->cursor = update;
    Node *scatter = build_update(g, update, buffer, axis);
    scatter->tensor_name = update->tensor_name;
    state->leaves_gaps = update->op == OP_SCATTER;
    read_from(g, update, scatter, axis);

    g->inputs.items[state->input] = buffer;
    g->outputs.items[state->output] = scatter;
    state->before->dtype = state->after->dtype = buffer->dtype;
    state->is_in_place = true;
    state->axis = axis;
    for (int i = 0; i < room.rank; i++)
        if (axis < 0 ? !dim_same(scatter->in[1]->shape.dims[i], room.dims[i]) : i == axis)
            state->added = scatter->in[1]->shape.dims[i];
}

// ---- The passes ----

static Node *skip_copy(Graph *g, Node *node, void *argument) {
    (void)g, (void)argument;
    return node_is_map(node, MAP_COPY) && node->dtype == node->in[0]->dtype ? node->in[0] : node;
}

static bool is_listed_once(const Graph *g, const Node *output) {
    int count = 0;
    for (int i = 0; i < g->outputs.count; i++)
        count += g->outputs.items[i] == output;
    return count == 1;
}

void state_update_in_place(Model *model, const PassOptions *options) {
    if (!model->states.count)
        return;
    Graph *g = model->main;
    graph_dce(g);
    Arena *scratch = arena_scratch();
    const PassContext context = {model, *options, decisions_read(scratch, options->decisions)};
    const Precision precision = precision_is_quantized(options->precision) ? options->unquantized : options->precision;
    const DType narrow = precision == PRECISION_FP16   ? KILN_FLOAT16
                         : precision == PRECISION_BF16 ? KILN_BFLOAT16
                                                       : KILN_FLOAT32;
    Rewrite rewrite = {&context, narrow, find_reads(scratch, &context), table_create(scratch)};
    for (State *state = model->states.items; state < model->states.items + model->states.count; state++) {
        const Node *input = g->inputs.items[state->input], *update = g->outputs.items[state->output];
        const int axis = growing_axis(input, update);
        if (is_listed_once(g, update) && update->dtype == input->dtype &&
            (axis >= 0 || (update->op == OP_SCATTER && overwrites(update, update->in[0], input))))
            update_in_place(&rewrite, state, axis);
    }
    g->cursor = NULL;
    g->origin = NULL;
    graph_dce(g);
    graph_rewrite(g, skip_copy, NULL);
    arena_destroy(scratch);
}

static void unmark(void *argument, const Atom *atom) {
    (void)argument;
    atom->symbol->is_length = false;
}

// The sizes of products and of attention's results choose tiles and grids, so those stay with the host.
void state_mark_lengths(Model *model) {
    bool grows = false;
    for (int i = 0; i < model->states.count; i++)
        grows |= model->states.items[i].axis >= 0;
    for (int i = 0; grows && i < model->symbols.count; i++) {
        Symbol *symbol = model->symbols.items[i];
        symbol->is_length = !symbol->definer && !symbol->counts_runs && !symbol->is_capacity;
    }
    FOR_EACH_NODE (node, model->main)
        for (int axis = 0; (op_has(node->op, IS_GEMM) || node->op == OP_ATTENTION) && axis < node->shape.rank; axis++)
            dim_visit(node->shape.dims[axis], unmark, NULL);
}
