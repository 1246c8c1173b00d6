#include "onnx/ops/control.h"

#include "onnx/loop.h"
#include "onnx/operators.h"

// ---- If ----

// Each fork doubles what follows it.
enum { MAX_FORKS = 3 };

typedef struct {
    const OnnxCall *c;
    Node *condition;
    const OnnxGraph *graphs[2];                    // then, else
    Node *(*lower)(const OnnxCall *c, bool holds); // or what makes the node's output, in their place
    Closure closure;
    OnnxValue *outputs[2];
    int n_outputs, first_symbol;
    // A tensor has one rank. Where the branches disagree on one, each gets its own copy of the rest of the graph, and
    // gives that graph's outputs.
    bool forks;
} Branching;

static const OnnxGraph *attr_graph(const OnnxCall *c, const char *name, int n_inputs, int n_outputs) {
    OnnxGraph *graph = arena_copy(c->im->arena, attr_needed(c, name, ATTRIBUTE_GRAPH)->graph, sizeof *graph);
    // Older exporters list a graph's weights after its real inputs.
    while (graph->inputs.count > n_inputs && graph->inputs.items[graph->inputs.count - 1].is_weight)
        graph->inputs.count--;
    if (graph->inputs.count != n_inputs || graph->outputs.count < n_outputs)
        call_fail(c, "graph \"%s\" has %d inputs and %d outputs, but needs %d and %d", name, graph->inputs.count,
                  graph->outputs.count, n_inputs, n_outputs);
    return graph;
}

static void give_values(const OnnxCall *c, const OnnxValue *values) {
    for (int i = 0; i < c->n_out; i++)
        c->out[i] = values[i];
}

static void inline_branch(const Branching *b, int side) {
    const OnnxCall *c = b->c;
    if (b->lower) {
        call_give(c, 0, b->lower(c, side == 0));
        return;
    }
    const OnnxValue *outputs = scope_lower_branch(scope_nest(c->scope, NULL, NULL), b->graphs[side], c->remainder);
    if (!c->remainder->outputs)
        give_values(c, outputs);
}

// Builds only one branch, and has each run check that it is the one taken.
static void insist_on_branch(const Branching *b, int side, const char *reason) {
    const OnnxCall *c = b->c;
    Dim taken = call_values_of(c, b->condition, 0).items[0], wanted = dim_of(side == 0);
    call_require_equal(
        c, taken, wanted,
        arena_format(c->im->model->arena, "%s, so the condition must equal %s", reason, side ? "false" : "true"));
    inline_branch(b, side);
}

static const char *const branch_names[] = {"then_branch", "else_branch"};

// Namesakes that only this branch makes equal are one size inside it.
static void tie_sizes(Branching *b, int side) {
    const OpenSizes *sizes = b->c->im->open_sizes;
    const OnnxGraph *branch = attr_needed(b->c, branch_names[side], ATTRIBUTE_GRAPH)->graph;
    Graph *body = b->closure.bodies[side];
    table_put(sizes->branches, (const void *)&body, sizeof(Graph *), (void *)branch);
    const BranchTies *ties = b->closure.ties[side] =
        table_get(sizes->branch_ties, (const void *)&branch, sizeof(OnnxGraph *));
    body->origin = b->c->origin;
    for (int i = 0; ties && i < ties->count; i++) {
        const OpenSize *size = ties->items[i].size, *equal = ties->items[i].equal;
        graph_require(body, dim_equals(size->dim, equal->dim),
                      arena_format(body->model->arena,
                                   "in the branch that is taken, input \"%s\" must agree with the "
                                   "others on the size \"%s\"",
                                   size->input ? size->input : equal->input, size->name),
                      size->dim, equal->dim);
    }
}

static OnnxValue *lower_branch(Branching *b, int side) {
    Scope *scope = scope_nest(b->c->scope, &b->closure, b->closure.bodies[side]);
    if (b->lower) {
        OnnxCall inner = *b->c;
        inner.scope = scope;
        inner.g = scope->g;
        inner.in = NEW_ARRAY(inner.im->arena, OnnxValue, inner.n_in);
        for (int i = 0; i < inner.n_in; i++)
            inner.in[i] = scope_capture_value(scope, b->c->in[i]);
        OnnxValue output = tensor_value(b->lower(&inner, side == 0));
        return scope_resume(scope, b->c->remainder, &output);
    }
    if (!b->forks)
        return scope_lower(scope, b->graphs[side]);
    return scope_resume(scope, b->c->remainder, scope_lower(scope_nest(scope, NULL, NULL), b->graphs[side]));
}

// Returns why the branch is invalid for the shapes that reach it, or NULL. Exporters write such branches, for shapes
// that the model never has.
static const char *try_branch(Branching *b, int side) {
    kiln_status status;
    b->c->im->forks += b->forks;
    CATCH(status, b->outputs[side] = lower_branch(b, side));
    b->c->im->forks -= b->forks;
    if (!status)
        return NULL;
    if (kiln_status_code(status) != KILN_BAD_MODEL)
        fail_with(status);
    Arena *arena = b->c->im->arena;
    arena_defer(arena, (void (*)(void *))kiln_status_free, status);
    return arena_format(arena, "the %s branch is invalid (%s)", side ? "else" : "then", kiln_status_message(status));
}

// Gives both values the same parts. Returns false if they are tensors of different ranks.
static bool reconcile(Branching *b, int index) {
    OnnxValue *values[] = {&b->outputs[0][index], &b->outputs[1][index]};
    ItemShape item = {.shape.rank = RANK_OF_NONE};
    Sequence packed[2] = {0};
    if (!values[0]->tensor != !values[1]->tensor)
        call_fail(b->c, "output %d is a tensor in one branch and a sequence in the other", index);
    for (int side = 0; side < 2; side++) {
        Graph *body = b->closure.bodies[side];
        OnnxValue *own = values[side];
        const OnnxValue *other = values[!side];
        if (other->present && !own->present)
            own->present = build_int(body, KILN_BOOL, 1);
        if (own->tensor && own->present && constant_is(own->present, 0))
            own->tensor = emit_filled(body, other->tensor->dtype, &(Shape){rank_of(other->tensor)}, 0);
        if (own->sequence) {
            packed[side] = sequence_pack(body, own->sequence);
            ItemShape outside = item_shape_outside(&packed[side], b->first_symbol);
            item_shape_cover(&item, &outside);
        }
    }
    for (int side = 0; side < 2 && !values[side]->tensor; side++) {
        packed[side].item = item;
        values[side]->sequence = sequence_value(b->c->g, packed[side]).sequence;
    }
    return !values[0]->tensor || rank_of(values[0]->tensor) == rank_of(values[1]->tensor);
}

static Node *branch_result(const Branching *b, Node *node, const Node *then, const Node *otherwise) {
    Graph *g = b->c->g;
    if (then->dtype != otherwise->dtype)
        call_fail(b->c, "an output is %s in one branch and %s in the other", dtype_name(then->dtype),
                  dtype_name(otherwise->dtype));
    const Dim *taken = known_values(g, b->condition);
    Shape shape = then->shape;
    for (int axis = 0; axis < shape.rank; axis++) {
        Dim first = size_of(then, axis), second = size_of(otherwise, axis);
        bool is_late = uses_symbols_from(first, b->first_symbol) || uses_symbols_from(second, b->first_symbol);
        if (is_late || (!taken && !dim_same(first, second)))
            shape.dims[axis] = late_size(g, node, max_i64(dim_typical(first), dim_typical(second)));
        else if (taken)
            shape.dims[axis] = choose_size(*taken, first, second);
    }
    return build_result(g, node, then->dtype, &shape);
}

static void insert_if(Branching *b) {
    const OnnxCall *c = b->c;
    Arena *arena = c->im->model->arena;
    Graph *const *bodies = b->closure.bodies;
    for (int side = 0; side < 2; side++) {
        for (int i = 0; i < b->n_outputs; i++) {
            Node *parts[MAX_VALUE_PARTS];
            int count = value_parts(bodies[side], b->outputs[side][i], parts);
            for (int j = 0; j < count; j++)
                VEC_PUSH(arena, &bodies[side]->outputs, parts[j]);
        }
    }
    NodeList in = {0};
    VEC_PUSH(arena, &in, b->condition);
    for (int i = 0; i < b->closure.captures.count; i++)
        VEC_PUSH(arena, &in, b->closure.captures.items[i]);
    Node *node = graph_insert(c->g, OP_IF, KILN_BOOL, &(Shape){0}, in.items, in.count,
                              (Attrs){.branch = {bodies[0], bodies[1]}});
    for (int i = 0; i < bodies[0]->outputs.count; i++)
        branch_result(b, node, bodies[0]->outputs.items[i], bodies[1]->outputs.items[i]);
    Node *const *parts = node->results;
    OnnxValue *outputs = b->forks ? NEW_ARRAY(c->im->arena, OnnxValue, b->n_outputs) : c->out;
    for (Remainder *remainder = c->remainder; b->forks && remainder; remainder = remainder->outer)
        remainder->outputs = outputs;
    for (int i = 0; i < b->n_outputs; i++)
        outputs[i] = value_from_parts(c->g, b->outputs[0][i], &parts);
}

// Returns false, having added nothing to the graph, if an output's rank differs between the branches.
static bool build_if(Branching *b, bool forks) {
    const OnnxCall *c = b->c;
    Model *model = c->im->model;
    b->forks = forks;
    b->n_outputs = c->n_out;
    for (const Remainder *remainder = c->remainder; forks && remainder; remainder = remainder->outer)
        b->n_outputs = remainder->graph->outputs.count;
    b->closure = (Closure){{graph_create(model), graph_create(model)}, 2};
    for (int side = 0; side < 2 && !b->lower; side++)
        tie_sizes(b, side);
    for (int side = 0; side < 2; side++) {
        const char *fault = try_branch(b, side);
        if (fault) {
            log_message(model->log, KILN_LOG_INFO, "node \"%s\" (If): %s", c->origin->name, fault);
            insist_on_branch(b, !side, fault);
            return true;
        }
    }
    for (int i = 0; i < b->n_outputs; i++)
        if (!reconcile(b, i))
            return false;
    insert_if(b);
    return true;
}

// Whether the model's outputs, as one side of a fork gives them, have the ranks that it declares.
static bool has_declared_ranks(const Branching *b, int side) {
    const Remainder *outermost = b->c->remainder;
    while (outermost->outer)
        outermost = outermost->outer;
    for (int i = 0; outermost->graph == b->c->im->main && i < b->n_outputs; i++) {
        const OnnxType *type = &outermost->graph->outputs.items[i].type;
        const Node *output = b->outputs[side][i].tensor;
        if (output && type->has_shape && type->dims.count != rank_of(output))
            return false;
    }
    return true;
}

bool lower_either(const OnnxCall *c, Dim condition, Node *(*lower)(const OnnxCall *c, bool holds),
                  bool follows_declaration) {
    // Each try lowers the rest of the graph twice.
    enum { MOST_TRIES = 2 };
    if (c->im->forks >= MAX_FORKS || c->im->squeeze_forks++ >= MOST_TRIES)
        return false;
    Branching b = {c, build_dim(c->g, KILN_BOOL, condition), .lower = lower,
                   .first_symbol = c->im->model->symbols.count};
    if (build_if(&b, true))
        return true;
    if (!follows_declaration || has_declared_ranks(&b, 0) == has_declared_ranks(&b, 1))
        return false;
    inline_branch(&b, has_declared_ranks(&b, 1));
    return true;
}

static Node *lower_if(const OnnxCall *c) {
    Branching b = {c,
                   build_cast(c->g, emit_scalar(c->g, call_input(c, 0)), KILN_BOOL),
                   {attr_graph(c, branch_names[0], 0, c->n_out), attr_graph(c, branch_names[1], 0, c->n_out)},
                   .first_symbol = c->im->model->symbols.count};
    const Dim *taken = known_values(c->g, b.condition);
    if (taken && dim_is_constant(*taken)) {
        inline_branch(&b, taken->constant == 0);
        return NULL;
    }
    if (build_if(&b, false) || (c->im->forks < MAX_FORKS && build_if(&b, true)))
        return NULL;
    if (!taken)
        graph_fail(c->g, KILN_UNSUPPORTED,
                   "the branches differ in rank, so the rank of an output would depend on data");
    insist_on_branch(&b, dim_typical(*taken) == 0,
                     "the branches differ in rank and the engine has the one for the profile's optimal shapes");
    return NULL;
}

// ---- Loop ----

enum { LOOP_CEILING, LOOP_CONDITION, LOOP_CARRIED };

static void define_input(const Iteration *pass, const OnnxGraph *body, int index, OnnxValue value) {
    scope_define(pass->c->scope, body->inputs.items[index].name, value);
}

// The number and the condition have rank 0, unless the body declares them as vectors of one element.
static void define_scalar_input(const Iteration *pass, const OnnxGraph *body, int index, Node *value) {
    bool is_vector = body->inputs.items[index].type.dims.count == 1;
    define_input(pass, body, index, tensor_value(emit_align(pass->c->g, value, 0, is_vector)));
}

// Takes the carried values, then the scanned ones.
static void take_outputs(Iteration *pass, const OnnxValue *outputs, int n_carried, int count) {
    for (int i = 0; i < count; i++) {
        if (i < n_carried)
            pass->carried[i] = outputs[i];
        else
            iteration_scan(pass, outputs[i].tensor);
    }
}

static void loop_body(Iteration *pass, const void *argument) {
    const OnnxGraph *body = argument;
    Graph *g = pass->c->g;
    int n_carried = body->inputs.count - LOOP_CARRIED;
    define_scalar_input(pass, body, LOOP_CEILING, emit_index(g, pass->number));
    define_scalar_input(pass, body, LOOP_CONDITION, pass->condition);
    for (int i = 0; i < n_carried; i++)
        define_input(pass, body, LOOP_CARRIED + i, pass->carried[i]);
    const OnnxValue *outputs = scope_lower(pass->c->scope, body);
    if (!outputs[0].tensor)
        call_fail(pass->c, "the body's first output must be the condition");
    pass->condition = build_cast(g, emit_scalar(g, outputs[0].tensor), KILN_BOOL);
    take_outputs(pass, outputs + 1, n_carried, body->outputs.count - 1);
}

static const OnnxValue *present_inputs(const OnnxCall *c, int first) {
    for (int i = first; i < c->n_in; i++)
        if (!value_exists(c->in[i]))
            call_fail(c, "input %d is missing", i);
    return c->in + min_i64(first, c->n_in);
}

static Node *lower_loop(const OnnxCall *c) {
    int n_carried = (int)max_i64(c->n_in - LOOP_CARRIED, 0);
    const OnnxGraph *body = attr_graph(c, "body", LOOP_CARRIED + n_carried, 1 + (int)max_i64(n_carried, c->n_out));
    Loop loop = {call_optional(c, LOOP_CEILING) ? call_scalar(c, LOOP_CEILING, KILN_INT64, 0)
                                                : build_int(c->g, KILN_INT64, INT64_MAX),
                 call_scalar(c, LOOP_CONDITION, KILN_BOOL, 1),
                 present_inputs(c, LOOP_CARRIED),
                 n_carried,
                 loop_body,
                 body};
    give_values(c, emit_loop(c, &loop));
    return NULL;
}

// ---- Scan ----

// The states, then the scanned inputs with their steps along the first axis.
typedef struct {
    const OnnxGraph *body;
    OnnxValue *inputs;
    int n_states;
    Node *lengths; // opset 8 only, where every tensor also has a batch axis in front; may be NULL
} OnnxScan;

static void scan_body(Iteration *pass, const void *argument) {
    const OnnxScan *scan = argument;
    for (int i = 0; i < scan->body->inputs.count; i++)
        define_input(pass, scan->body, i,
                     i < scan->n_states ? pass->carried[i]
                                        : tensor_value(iteration_pick(pass, scan->inputs[i].tensor, 0)));
    take_outputs(pass, scope_lower(pass->c->scope, scan->body), scan->n_states, scan->body->outputs.count);
}

static int64_t attr_item(const OnnxCall *c, const char *name, int index) {
    IntList list = attr_ints(c, name);
    return index < list.count ? list.items[index] : 0;
}

static OnnxValue *run_scan(const OnnxCall *c, const OnnxScan *scan) {
    Graph *g = c->g;
    Dim steps = dim_of(0);
    for (int i = 0; i < scan->body->inputs.count - scan->n_states; i++) {
        Node **x = &scan->inputs[scan->n_states + i].tensor;
        *x = build_move_axis(g, *x, call_axis(c, attr_item(c, "scan_input_axes", i), rank_of(*x)), 0);
        if (attr_item(c, c->opset < 9 ? "directions" : "scan_input_directions", i))
            *x = build_reverse(g, *x, 0);
        steps = i ? steps : size_of(*x, 0);
        call_require_equal(c, steps, size_of(*x, 0), "the lengths of the scanned inputs must be equal");
    }
    OnnxValue *results =
        emit_loop(c, &(Loop){emit_index(g, steps), NULL, scan->inputs, scan->n_states, scan_body, scan});
    for (int i = 0; i < scan->body->outputs.count - scan->n_states; i++) {
        Node **y = &results[scan->n_states + i].tensor;
        if (attr_item(c, "scan_output_directions", i))
            *y = build_reverse(g, *y, 0);
        *y = build_move_axis(g, *y, 0, call_axis(c, attr_item(c, "scan_output_axes", i), rank_of(*y)));
    }
    return results;
}

// Opset 8: a whole scan of one item of the batch, whose outputs are padded to the longest length.
static void scan_batch_item(Iteration *pass, const void *argument) {
    const OnnxCall *c = pass->c;
    const OnnxScan *batch = argument;
    OnnxScan scan = *batch;
    Dim longest = size_of(batch->inputs[batch->n_states].tensor, 1), steps = longest;
    if (batch->lengths)
        steps = dim_min(call_values_of(c, iteration_pick(pass, batch->lengths, 0), 0).items[0], longest);
    scan.inputs = NEW_ARRAY(c->im->arena, OnnxValue, scan.body->inputs.count);
    for (int i = 0; i < scan.body->inputs.count; i++) {
        Node *x = iteration_pick(pass, batch->inputs[i].tensor, 0);
        scan.inputs[i].tensor = i < scan.n_states ? x : build_slice_axis(c->g, x, 0, dim_of(0), steps);
    }
    const OnnxValue *results = run_scan(c, &scan);
    for (int i = 0; i < scan.body->outputs.count; i++) {
        Node *y = results[i].tensor;
        if (i >= scan.n_states)
            y = build_pad_axis(c->g, y, 0, dim_of(0), dim_sub(longest, steps), emit_number(c->g, y, 0));
        iteration_scan(pass, y);
    }
}

static Node *lower_scan(const OnnxCall *c) {
    bool is_batched = c->opset < 9;
    int count = c->n_in - is_batched;
    int64_t n_scanned = attr_positive(c, "num_scan_inputs");
    if (n_scanned > count)
        call_fail(c, "num_scan_inputs is %lld, but it has only %d inputs", (long long)n_scanned, count);
    OnnxScan scan = {.n_states = count - (int)n_scanned, .inputs = NEW_ARRAY(c->im->arena, OnnxValue, count)};
    scan.body = attr_graph(c, "body", count, (int)max_i64(scan.n_states, c->n_out));
    for (int i = 0; i < count; i++)
        scan.inputs[i].tensor = call_ranked(c, is_batched + i, is_batched + (i >= scan.n_states), MAX_RANK);
    if (!is_batched) {
        give_values(c, run_scan(c, &scan));
        return NULL;
    }
    Dim batch = size_of(scan.inputs[0].tensor, 0);
    scan.lengths = call_optional(c, 0) ? build_reshape(c->g, call_input(c, 0), &SHAPE(batch)) : NULL;
    for (int i = 0; i < count; i++) {
        const Node *x = scan.inputs[i].tensor;
        call_require_equal(c, batch, size_of(x, 0), "the inputs' batch sizes must be equal");
        if (i >= scan.n_states)
            call_require_equal(c, size_of(scan.inputs[scan.n_states].tensor, 1), size_of(x, 1),
                               "the lengths of the scanned inputs must be equal");
    }
    give_values(c, emit_loop(c, &(Loop){emit_index(c->g, batch), .body = scan_batch_item, .argument = &scan}));
    return NULL;
}

static const OnnxRule rules[] = {
    {"If", 1, {1, 1}, lower_if, .note = "Branches may differ in shape, and in rank too if the model's outputs do not."},
    {"Loop",
     1,
     {0, ANY_NUMBER},
     lower_loop,
     .note = "The trip count is only a ceiling. Carried values may change shape, but not rank."},
    {"Scan", 8, {2, ANY_NUMBER}, lower_scan},
    {"Scan", 9, {1, ANY_NUMBER}, lower_scan},
};

const OnnxFamily onnx_control = {"Control flow", rules, COUNT(rules)};
