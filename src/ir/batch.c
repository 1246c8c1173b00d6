// The proof has two steps. A forward pass finds the tensors that are *shared*: the same whatever the batch holds, and
// however long it is. Then a backward pass claims of each output that its first axis is the batch, and reduces each
// claim to claims on the operands, until only the inputs' first axes and shared tensors are left. An operator without a
// rule ends the proof.
#include "ir/batch.h"

// That position (o * batch + row) * inner + i along `axis`, with o < outer and i < inner, depends on that row of the
// inputs alone: not on `row` itself, nor on `batch`.
typedef struct {
    const Node *node;
    int axis;
    Dim outer, inner;
} Claim;

typedef struct {
    bool varies;         // it is not shared
    const Node *mixer;   // for messages: where the batch's axis was lost on the way here
    const Node *control; // of a body's input: its OP_IF or OP_LOOP
    VEC(Claim) claims;
} Facts;

typedef struct {
    Arena *arena;
    const Model *model;
    DimPool *pool;
    Dim batch;    // a symbol, or a constant where the engine takes one size only
    Dim *symbols; // by id: what stands for each of the model's symbols in the proof
    Table *facts;
    bool has_changed;
    VEC(Claim) open;
} Proof;

static const char mixes_rows[] = "works across the rows of the batch";

static _Noreturn void refuse(const Node *node, const char *reason) {
    const Origin *origin = node->origin;
    if (!origin || !origin->op_type)
        fail(KILN_UNSUPPORTED, "the model %s", reason);
    fail(KILN_UNSUPPORTED, "node \"%s\" (%s) %s", origin->name, origin->op_type, reason);
}

static Facts *facts_of(const Proof *proof, const Node *node) {
    Facts *facts = table_get(proof->facts, (const void *)&node, sizeof(Node *));
    if (!facts) {
        facts = NEW(proof->arena, Facts);
        table_put(proof->facts, (const void *)&node, sizeof(Node *), facts);
    }
    return facts;
}

// ---- Sizes ----

static bool replace_symbol(void *argument, const Atom *atom, Dim *with) {
    *with = ((const Proof *)argument)->symbols[atom->symbol->id];
    return true;
}

static Dim restated(const Proof *proof, Dim dim) { return dim_substitute(dim, replace_symbol, (void *)proof); }

static Dim size_at(const Proof *proof, const Node *node, int axis) { return restated(proof, node->shape.dims[axis]); }

static Shape shape_of(const Proof *proof, const Node *node) {
    Shape shape = node->shape;
    for (int axis = 0; axis < shape.rank; axis++)
        shape.dims[axis] = size_at(proof, node, axis);
    return shape;
}

static Dim copy_symbol(const Proof *proof, const Symbol *symbol, int64_t min) {
    Symbol *copy = arena_copy(proof->arena, symbol, sizeof *symbol);
    copy->min = min_i64(max_i64(copy->min, min), copy->max);
    return dim_symbol(proof->pool, copy);
}

// Makes the inputs' first sizes one, and all their sizes positive, which settles what reshapes and broadcasts left
// open.
static void restate_symbols(Proof *proof) {
    const Model *model = proof->model;
    const NodeList *inputs = &model->main->inputs;
    if (!inputs->count)
        fail(KILN_UNSUPPORTED, "the model has no inputs");
    proof->symbols = NEW_ARRAY(proof->arena, Dim, model->symbols.count);
    for (int i = 0; i < model->symbols.count; i++)
        proof->symbols[i] = copy_symbol(proof, model->symbols.items[i], INT64_MIN);
    Symbol batch = {.id = model->symbols.count, .name = "batch", .min = 1, .max = INT64_MAX};
    for (int i = 0; i < inputs->count; i++) {
        const Shape *shape = &inputs->items[i]->shape;
        if (shape->rank) {
            batch.min = max_i64(batch.min, dim_lower_bound(shape->dims[0]));
            batch.max = min_i64(batch.max, dim_upper_bound(shape->dims[0]));
        }
        if (!shape->rank || batch.min > batch.max)
            fail(KILN_UNSUPPORTED, "input \"%s\" does not start with the batch's size", model->input_names[i]);
        for (int axis = 1; axis < shape->rank; axis++) {
            const Symbol *symbol = dim_as_symbol(shape->dims[axis]);
            if (symbol)
                proof->symbols[symbol->id] = copy_symbol(proof, symbol, 1);
        }
    }
    proof->batch = batch.min == batch.max ? dim_of(batch.min) : copy_symbol(proof, &batch, 1);
    for (int i = 0; i < inputs->count; i++) {
        const Symbol *symbol = dim_as_symbol(inputs->items[i]->shape.dims[0]);
        if (symbol)
            proof->symbols[symbol->id] = proof->batch;
    }
    for (int id = 0; id < model->symbols.count; id++) {
        const Symbol *symbol = model->symbols.items[id];
        int n_batches = 0;
        for (int i = 0; i < symbol->operands.count; i++)
            n_batches += dim_same(proof->symbols[symbol->operands.items[i]->id], proof->batch);
        if (n_batches && n_batches < symbol->operands.count)
            fail(KILN_UNSUPPORTED, "the model broadcasts the batch against another axis");
        if (symbol->operands.count)
            proof->symbols[id] = n_batches ? proof->batch : copy_symbol(proof, symbol, 1);
    }
}

typedef struct {
    const Proof *proof;
    int skipped; // how many more Dims to pass over
    bool found;
} Search;

static void find_varying_symbol(void *argument, const Atom *atom) {
    Search *search = argument;
    const Node *definer = atom->symbol ? atom->symbol->definer : NULL;
    if (atom->symbol && atom->symbol->id == search->proof->model->symbols.count)
        search->found = true;
    if (!definer)
        return;
    // A loop whose number of trips varies is refused by itself.
    const Symbol *symbol = search->proof->model->symbols.items[atom->symbol->id];
    bool counts_trips =
        definer->op == OP_LOOP && (symbol == definer->attrs.loop.iteration || symbol == definer->attrs.loop.trips);
    search->found |= !counts_trips && facts_of(search->proof, definer)->varies;
}

// Whether a restated Dim may change with the batch.
static bool dim_varies(const Proof *proof, Dim dim) {
    Search search = {proof};
    dim_visit(dim, find_varying_symbol, &search);
    return search.found;
}

static void find_varying_dim(void *argument, Dim dim) {
    Search *search = argument;
    if (search->skipped-- <= 0)
        search->found |= dim_varies(search->proof, restated(search->proof, dim));
}

// Among the node's sizes and then its attributes, from number `first` on.
static bool dims_vary(const Proof *proof, const Node *node, int first) {
    Search search = {proof, first};
    node_visit_dims(node, find_varying_dim, &search);
    return search.found;
}

static bool divide_exactly(const Proof *proof, Dim a, Dim b, Dim *quotient) {
    *quotient = dim_div(a, b);
    return dim_same(dim_mul(*quotient, b), a) && !dim_varies(proof, *quotient);
}

// ---- Forward: what is shared ----

static bool varies(const Proof *proof, const Node *node) { return node && facts_of(proof, node)->varies; }

static void mark(Proof *proof, const Node *node, bool does_vary) {
    Facts *facts = facts_of(proof, node);
    proof->has_changed |= does_vary && !facts->varies;
    facts->varies |= does_vary;
}

// The operand of an OP_IF or OP_LOOP that a body's input gets, at first.
static const Node *operand_for(const Node *control, int input) {
    return control->in[input + (control->op == OP_LOOP ? 2 : 1)];
}

// What a loop's body gives to its own input in the next trip; NULL for a capture.
static const Node *carried_to(const Node *control, int input) {
    bool is_carried = control->op == OP_LOOP && input < control->attrs.loop.carried;
    return is_carried ? control->attrs.loop.body->outputs.items[1 + input] : NULL;
}

// The tensors that a result of an OP_IF or OP_LOOP may be, or is stacked from. The second may be NULL.
static void result_sources(const Node *result, const Node *sources[2]) {
    const Node *control = result->in[0];
    int index = result->attrs.index;
    if (control->op == OP_IF) {
        sources[0] = control->attrs.branch.then->outputs.items[index];
        sources[1] = control->attrs.branch.otherwise->outputs.items[index];
    } else {
        sources[0] = control->attrs.loop.body->outputs.items[1 + index];
        sources[1] = index < control->attrs.loop.carried ? operand_for(control, index) : NULL;
    }
}

static bool is_control(const Node *node) { return node->op == OP_IF || node->op == OP_LOOP; }

static void mark_graph(Proof *proof, const Graph *graph);

static void mark_bodies(Proof *proof, const Node *control) {
    Graph *bodies[2];
    for (int i = node_bodies(control, bodies); i-- > 0;) {
        for (int input = 0; input < bodies[i]->inputs.count; input++) {
            const Node *node = bodies[i]->inputs.items[input];
            facts_of(proof, node)->control = control;
            mark(proof, node, varies(proof, operand_for(control, input)) || varies(proof, carried_to(control, input)));
        }
        mark_graph(proof, bodies[i]);
        for (int output = 0; output < bodies[i]->outputs.count; output++)
            mark(proof, control, varies(proof, bodies[i]->outputs.items[output]));
    }
    if (varies(proof, control->in[0]) ||
        (control->op == OP_LOOP && (varies(proof, control->in[1]) || varies(proof, bodies[0]->outputs.items[0]))))
        refuse(control, "takes its way by what the batch holds");
}

static void mark_node(Proof *proof, const Node *node) {
    bool follows_batch = dims_vary(proof, node, 0);
    mark(proof, node, follows_batch);
    if (node->op == OP_RESULT && is_control(node->in[0])) {
        const Node *sources[2];
        result_sources(node, sources);
        mark(proof, node, varies(proof, sources[0]) || varies(proof, sources[1]));
        return;
    }
    Facts *facts = facts_of(proof, node);
    for (int i = 0; i < node->n_in; i++) {
        if (!varies(proof, node->in[i]))
            continue;
        mark(proof, node, true);
        const Node *earlier = facts_of(proof, node->in[i])->mixer;
        if (!follows_batch && !dim_is_constant(proof->batch))
            facts->mixer = earlier ? earlier : node;
    }
    if (node->op == OP_MEASURE && facts->varies)
        refuse(node, "makes sizes that depend on what the batch holds");
    if (node->op == OP_PLUGIN)
        refuse(node, "is a plugin, of which nothing is known");
    if (is_control(node))
        mark_bodies(proof, node);
}

static void mark_graph(Proof *proof, const Graph *graph) {
    FOR_EACH_NODE (node, graph)
        mark_node(proof, node);
}

// ---- Indices as expressions ----

// The value of a constant whose elements are evenly spaced.
static bool progression_at(const Node *node, Dim position, Dim *value) {
    int64_t count = shape_elements(&node->shape).constant, first = 0, step = 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t element = scalar_load(node->dtype, node->attrs.data, i).i;
        if (element < INT32_MIN || element > INT32_MAX || (i > 1 && element != first + i * step))
            return false;
        first = i == 0 ? element : first;
        step = i == 1 ? element - first : step;
    }
    *value = dim_plus(dim_times(position, step), first);
    return true;
}

// The element of an int64 tensor at some coordinates, if it is simple arithmetic on them. `budget` counts nodes.
static bool index_at(const Proof *proof, const Node *node, const Dim *at, int *budget, Dim *value) {
    if (node->dtype != KILN_INT64 || (*budget)-- <= 0)
        return false;
    Shape shape = shape_of(proof, node);
    Dim from[MAX_RANK], a, b;
    switch (node->op) {
    case OP_IOTA: *value = at[0]; return true;
    case OP_CONSTANT: return progression_at(node, index_flatten(shape.rank, shape.dims, at), value);
    case OP_DIMS:
        if (!dim_is(shape_elements(&shape), 1))
            return false;
        *value = restated(proof, node->attrs.values[0]);
        return true;
    case OP_MAP:
        if ((node->attrs.map != MAP_ADD && node->attrs.map != MAP_MUL) ||
            !index_at(proof, node->in[0], at, budget, &a) || !index_at(proof, node->in[1], at, budget, &b))
            return false;
        *value = node->attrs.map == MAP_ADD ? dim_add(a, b) : dim_mul(a, b);
        return true;
    case OP_RESHAPE: {
        Shape source = shape_of(proof, node->in[0]);
        index_split(source.rank, source.dims, index_flatten(shape.rank, shape.dims, at), from);
        break;
    }
    case OP_TRANSPOSE:
        for (int axis = 0; axis < shape.rank; axis++)
            from[node->attrs.permutation[axis]] = at[axis];
        break;
    case OP_BROADCAST:
        for (int axis = 0; axis < shape.rank; axis++)
            from[axis] = dim_min(at[axis], dim_plus(size_at(proof, node->in[0], axis), -1));
        break;
    case OP_SLICE:
        for (int axis = 0; axis < shape.rank; axis++)
            from[axis] = dim_add(restated(proof, node->attrs.slice.start[axis]),
                                 dim_times(at[axis], node->attrs.slice.step[axis]));
        break;
    default: return false;
    }
    return index_at(proof, node->in[0], from, budget, value);
}

// Whether each row of the indices `rows.node` points into its own row of `data->node` along `data->axis`, whose parts
// it then fills in.
static bool stays_in_row(const Proof *proof, Claim rows, Claim *data) {
    enum { MAX_INDEX_NODES = 64 };
    Shape shape = shape_of(proof, rows.node);
    Dim at[MAX_RANK], row = dim_variable(proof->pool, "row", proof->batch), index, offset;
    for (int axis = 0; axis < shape.rank; axis++)
        at[axis] = dim_variable(proof->pool, "i", axis == rows.axis ? rows.inner : shape.dims[axis]);
    Dim block = dim_add(dim_mul(dim_variable(proof->pool, "o", rows.outer), proof->batch), row);
    at[rows.axis] = dim_add(dim_mul(block, rows.inner), at[rows.axis]);
    if (!index_at(proof, rows.node, at, &(int){MAX_INDEX_NODES}, &index))
        return false;
    Dim size = size_at(proof, data->node, data->axis);
    *data = (Claim){data->node, data->axis, rows.outer, rows.inner};
    if (dim_same(index, at[rows.axis]) && dim_same(size, shape.dims[rows.axis]))
        return true;
    // As in flattened[row * length + position].
    data->outer = dim_of(1);
    return dim_linear_in(index, row, &offset, &data->inner) && !dim_varies(proof, offset) &&
           dim_same(size, dim_mul(proof->batch, data->inner)) && dim_lower_bound(offset) >= 0 &&
           dim_is(dim_less(offset, data->inner), 1);
}

// ---- Backward: claims ----

static bool fits(const Proof *proof, Claim claim) {
    Shape shape = shape_of(proof, claim.node);
    for (int axis = 0; axis < shape.rank; axis++)
        if (axis != claim.axis && dim_varies(proof, shape.dims[axis]))
            return false;
    return claim.axis < shape.rank && !dim_varies(proof, claim.outer) && !dim_varies(proof, claim.inner) &&
           dim_same(shape.dims[claim.axis], dim_mul(dim_mul(claim.outer, proof->batch), claim.inner));
}

static void add_claim(Proof *proof, Claim claim) {
    enum { MAX_CLAIMS = 16 }; // on one tensor
    Facts *facts = facts_of(proof, claim.node);
    for (int i = 0; i < facts->claims.count; i++) {
        const Claim *known = &facts->claims.items[i];
        if (known->axis == claim.axis && dim_same(known->outer, claim.outer) && dim_same(known->inner, claim.inner))
            return;
    }
    if (facts->claims.count == MAX_CLAIMS)
        refuse(claim.node, mixes_rows);
    VEC_PUSH(proof->arena, &facts->claims, claim);
    VEC_PUSH(proof->arena, &proof->open, claim);
}

// Claims of an operand, which may be absent, that its `axis` is laid out as the user's is.
static void pass_on(Proof *proof, Claim user, const Node *operand, int axis) {
    Claim claim = {operand, axis, user.outer, user.inner};
    if (operand && !fits(proof, claim))
        refuse(user.node, mixes_rows);
    if (operand)
        add_claim(proof, claim);
}

static void pass_to_all(Proof *proof, Claim claim, int first_operand) {
    for (int i = first_operand; i < claim.node->n_in; i++)
        pass_on(proof, claim, claim.node->in[i], claim.axis);
}

static void expect_shared(const Proof *proof, Claim user, const Node *operand) {
    if (!varies(proof, operand))
        return;
    const Node *mixer = facts_of(proof, operand)->mixer;
    if (operand->op == OP_DIMS || (mixer && mixer->in[0]->op == OP_DIMS))
        refuse(user.node, "uses the size of the batch");
    refuse(mixer ? mixer : user.node, mixes_rows);
}

static void expect(Claim claim, bool holds) {
    if (!holds)
        refuse(claim.node, mixes_rows);
}

// A reshape keeps the number of elements before the batch in row-major order, and the number after it. Either settles
// its place, and sizes that only a run finds equal may hide the other.
static void reduce_reshape(Proof *proof, Claim claim) {
    Shape to = shape_of(proof, claim.node), from = shape_of(proof, claim.node->in[0]);
    Dim before = dim_mul(shape_product(&to, 0, claim.axis), claim.outer);
    Dim after = dim_mul(claim.inner, shape_product(&to, claim.axis + 1, to.rank));
    for (int axis = 0; axis < from.rank; axis++) {
        Claim source = {claim.node->in[0], axis};
        Dim rest;
        if (!divide_exactly(proof, from.dims[axis], proof->batch, &rest))
            continue;
        bool is_placed = (divide_exactly(proof, before, shape_product(&from, 0, axis), &source.outer) &&
                          divide_exactly(proof, rest, source.outer, &source.inner)) ||
                         (divide_exactly(proof, after, shape_product(&from, axis + 1, from.rank), &source.inner) &&
                          divide_exactly(proof, rest, source.inner, &source.outer));
        if (is_placed && fits(proof, source)) {
            add_claim(proof, source);
            return;
        }
    }
    refuse(claim.node, mixes_rows);
}

static void reduce_gather(Proof *proof, Claim claim) {
    const Node *node = claim.node;
    bool is_placed = !varies(proof, node->in[0]);
    for (int axis = 0; axis < node->in[0]->shape.rank; axis++) {
        Claim rows = {node->in[1 + axis], claim.axis, claim.outer, claim.inner}, data = {node->in[0], axis};
        if (!is_placed && stays_in_row(proof, rows, &data) && fits(proof, data)) {
            add_claim(proof, data);
            is_placed = true;
        } else {
            pass_on(proof, claim, rows.node, rows.axis);
        }
    }
    expect(claim, is_placed);
}

static void reduce_scatter(Proof *proof, Claim claim) {
    const Node *node = claim.node, *index = node->in[2 + claim.axis];
    pass_on(proof, claim, node->in[0], claim.axis);
    for (int axis = 0; axis < index->shape.rank; axis++) {
        Claim rows = {index, axis, claim.outer}, data = {node, claim.axis};
        if (!divide_exactly(proof, size_at(proof, index, axis), dim_mul(rows.outer, proof->batch), &rows.inner) ||
            !stays_in_row(proof, rows, &data) || !dim_same(data.outer, claim.outer))
            continue;
        rows.node = node;
        for (int i = 1; i < node->n_in; i++)
            if (i != 2 + claim.axis)
                pass_on(proof, rows, node->in[i], axis);
        return;
    }
    refuse(node, mixes_rows);
}

static void reduce_matmul(Proof *proof, Claim claim) {
    int m_axis = claim.node->shape.rank - 2;
    if (claim.axis < m_axis) {
        pass_to_all(proof, claim, 0);
        return;
    }
    int side = claim.axis - m_axis;
    expect_shared(proof, claim, claim.node->in[1 - side]);
    pass_on(proof, claim, claim.node->in[side], m_axis);
}

static void reduce_attention(Proof *proof, Claim claim) {
    enum { BATCH, HEADS, QUERIES };
    const Node *node = claim.node;
    if (claim.axis <= HEADS) {
        pass_to_all(proof, claim, 0);
        return;
    }
    expect(claim, claim.axis == QUERIES && !node->attrs.attention.causal);
    expect_shared(proof, claim, node->in[1]);
    expect_shared(proof, claim, node->in[2]);
    pass_on(proof, claim, node->in[0], QUERIES);
    pass_to_all(proof, claim, 3);
}

static void reduce_recurrence(Proof *proof, Claim claim, const Node *node) {
    expect(claim, claim.axis == 1);
    for (int i = 0; i < RECURRENCE_INPUTS; i++)
        if (i == RECURRENCE_GATES || i == RECURRENCE_H || i == RECURRENCE_C || i == RECURRENCE_LENGTHS)
            pass_on(proof, claim, node->in[i], i == RECURRENCE_LENGTHS ? 0 : 1);
        else
            expect_shared(proof, claim, node->in[i]);
}

static void reduce_result(Proof *proof, Claim claim) {
    const Node *producer = claim.node->in[0], *sources[2];
    if (producer->op == OP_RECURRENCE) {
        reduce_recurrence(proof, claim, producer);
    } else if (producer->op == OP_SORT) {
        expect(claim, claim.axis < claim.node->shape.rank - 1);
        pass_on(proof, claim, producer->in[0], claim.axis);
    } else {
        expect(claim, is_control(producer));
        result_sources(claim.node, sources);
        int axis = claim.axis - (sources[1] ? 0 : 1);
        expect(claim, axis >= 0);
        pass_on(proof, claim, sources[0], axis);
        pass_on(proof, claim, sources[1], axis);
    }
}

static void reduce_input(Proof *proof, Claim claim) {
    const Node *control = facts_of(proof, claim.node)->control;
    if (!control) {
        expect(claim, claim.axis == 0);
        return;
    }
    pass_on(proof, claim, operand_for(control, claim.node->attrs.index), claim.axis);
    pass_on(proof, claim, carried_to(control, claim.node->attrs.index), claim.axis);
}

// A model with a fixed batch may hold a constant once for each row.
static bool rows_are_equal(const Proof *proof, Claim claim) {
    const Shape *shape = &claim.node->shape;
    Dim elements = dim_mul(claim.inner, shape_product(shape, claim.axis + 1, shape->rank));
    size_t row = (size_t)elements.constant * (size_t)dtype_size(claim.node->dtype);
    size_t block = row * (size_t)proof->batch.constant;
    const char *data = claim.node->attrs.data;
    for (int64_t i = dim_mul(shape_product(shape, 0, claim.axis), claim.outer).constant; i-- > 0; data += block)
        if (memcmp(data, data + row, block - row) != 0)
            return false;
    return true;
}

static void reduce_claim(Proof *proof, Claim claim) {
    const Node *node = claim.node;
    int axis = claim.axis, last = node->shape.rank - 1;
    if (dims_vary(proof, node, node->shape.rank))
        refuse(node, "uses the size of the batch");
    switch (node->op) {
    case OP_INPUT: reduce_input(proof, claim); break;
    case OP_CONSTANT:
    case OP_DIMS:
    case OP_IOTA:
        if (node->op != OP_CONSTANT || !rows_are_equal(proof, claim))
            refuse(node, "gives values that depend on a row's position");
        break;
    case OP_MAP: pass_to_all(proof, claim, 0); break;
    case OP_RESHAPE: reduce_reshape(proof, claim); break;
    case OP_TRANSPOSE: pass_on(proof, claim, node->in[0], node->attrs.permutation[axis]); break;
    case OP_BROADCAST:
        if (dim_is(size_at(proof, node->in[0], axis), 1))
            expect_shared(proof, claim, node->in[0]);
        else
            pass_to_all(proof, claim, 0);
        break;
    case OP_SLICE:
        expect(claim, dim_is(restated(proof, node->attrs.slice.start[axis]), 0) && node->attrs.slice.step[axis] == 1);
        pass_to_all(proof, claim, 0);
        break;
    case OP_PAD:
    case OP_CONV:
        expect(claim, node->op == OP_PAD ? dim_is(restated(proof, node->attrs.before[axis]), 0) : axis == 0);
        expect_shared(proof, claim, node->in[1]);
        pass_on(proof, claim, node->in[0], axis);
        break;
    case OP_CONCAT:
    case OP_REDUCE:
        // Along the batch, the operands' sizes would differ from the result's, and so fit no claim.
        pass_to_all(proof, claim, 0);
        break;
    case OP_SCAN:
    case OP_POOL:
        expect(claim, node->op == OP_POOL ? axis == 0 || axis == last : axis < last);
        pass_to_all(proof, claim, 0);
        break;
    case OP_GATHER: reduce_gather(proof, claim); break;
    case OP_SCATTER: reduce_scatter(proof, claim); break;
    case OP_MATMUL: reduce_matmul(proof, claim); break;
    case OP_ATTENTION: reduce_attention(proof, claim); break;
    case OP_RESULT: reduce_result(proof, claim); break;
    default: refuse(node, mixes_rows);
    }
}

static void prove(const Model *model) {
    Arena *arena = arena_scratch();
    Proof proof = {.arena = arena, .model = model, .pool = dim_pool_create(arena), .facts = table_create(arena)};
    const Graph *graph = model->main;
    restate_symbols(&proof);
    if (dim_is(proof.batch, 1))
        fail(KILN_UNSUPPORTED, "the engine takes one row at a time");
    if (model->run_counter)
        fail(KILN_UNSUPPORTED, "the model draws random numbers");
    for (int i = 0; i < graph->inputs.count; i++)
        mark(&proof, graph->inputs.items[i], true);
    // What a loop carries may start out shared, and vary from a later trip on.
    while (proof.has_changed) {
        proof.has_changed = false;
        mark_graph(&proof, graph);
    }
    for (int i = 0; i < graph->outputs.count; i++) {
        Claim claim = {graph->outputs.items[i], 0, dim_of(1), dim_of(1)};
        if (!fits(&proof, claim))
            fail(KILN_UNSUPPORTED, "output \"%s\" does not have one row for each row of the inputs",
                 model->output_names[i]);
        add_claim(&proof, claim);
    }
    while (proof.open.count)
        reduce_claim(&proof, proof.open.items[--proof.open.count]);
}

const char *batch_obstacle(Arena *arena, const Model *model) {
    if (model->states.count)
        return "the engine has state";
    kiln_status status;
    CATCH(status, prove(model));
    if (!status)
        return NULL;
    // Sizes that outgrow a Dim end the proof in the same way.
    if (kiln_status_code(status) != KILN_UNSUPPORTED)
        fail_with(status);
    arena_defer(arena, (void (*)(void *))kiln_status_free, status);
    return kiln_status_message(status);
}
