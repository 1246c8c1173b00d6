#include "passes/loop_body.h"

typedef struct {
    const LoopBody *loop;
    Variance variance;
} DimSurvey;

static void survey_symbol(void *argument, const Atom *atom) {
    DimSurvey *survey = argument;
    const LoopBody *loop = survey->loop;
    const Node *definer = atom->symbol->definer;
    if (atom->symbol == loop->loop->attrs.loop.iteration)
        survey->variance = survey->variance == VARIES_NEVER ? VARIES_BY_STEP : survey->variance;
    else if (definer && (definer == loop->loop || (definer->id < loop->n_nodes && loop->nodes[definer->id] == definer)))
        survey->variance = VARIES_WITH_STATE;
}

static void survey_dim(void *survey, Dim dim) { dim_visit(dim, survey_symbol, survey); }

bool loop_knows(const LoopBody *loop, Dim dim, bool may_use_iteration) {
    DimSurvey survey = {loop, VARIES_NEVER};
    survey_dim(&survey, dim);
    return survey.variance <= (may_use_iteration ? VARIES_BY_STEP : VARIES_NEVER);
}

typedef struct {
    const Symbol *symbol;
    Dim value;
} Substitution;

static bool bind_symbol(void *argument, const Atom *atom, Dim *with) {
    const Substitution *binding = argument;
    *with = binding->value;
    return atom->symbol == binding->symbol;
}

Dim loop_at(const LoopBody *loop, Dim dim, Dim iteration) {
    return dim_substitute(dim, bind_symbol, &(Substitution){loop->loop->attrs.loop.iteration, iteration});
}

static Variance variance_of(const LoopBody *loop, const Node *node) {
    // A bad index must fail only if the loop reaches it.
    bool may_fail = (node->op == OP_GATHER || node->op == OP_SCATTER) && node->attrs.indexed.mode == INDEX_CHECKED;
    if (op_has(node->op, IS_HOST) || may_fail ||
        (node->op == OP_INPUT && node->attrs.index < loop->loop->attrs.loop.carried))
        return VARIES_WITH_STATE;
    DimSurvey survey = {loop, VARIES_NEVER};
    node_visit_dims(node, survey_dim, &survey);
    for (int i = 0; i < node->n_in; i++)
        if (node->in[i] && loop_variance(loop, node->in[i]) > survey.variance)
            survey.variance = loop_variance(loop, node->in[i]);
    return survey.variance;
}

LoopBody loop_body_of(Arena *arena, Graph *outer, Node *node) {
    Graph *body = node->attrs.loop.body;
    LoopBody loop = {.outer = outer,
                     .body = body,
                     .loop = node,
                     .iteration = dim_symbol(outer->model->dims, node->attrs.loop.iteration),
                     .values = NEW_ARRAY(arena, BodyValue, body->next_id),
                     .nodes = NEW_ARRAY(arena, Node *, body->next_id),
                     .n_nodes = body->next_id};
    FOR_EACH_NODE (inner, body) {
        loop.nodes[inner->id] = inner;
    }
    FOR_EACH_NODE (inner, body) {
        loop.values[inner->id].variance = variance_of(&loop, inner);
    }
    return loop;
}

// ---- All iterations at once ----

static Shape stacked_shape(const LoopBody *loop, const Shape *shape) {
    Shape stacked = SHAPE(loop->count);
    for (int axis = 0; axis < shape->rank; axis++)
        shape_append(&stacked, shape->dims[axis]);
    return stacked;
}

Node *loop_stacked(const LoopBody *loop, const Node *node) {
    const BodyValue *value = &loop->values[node->id];
    if (!value->outside || value->variance != VARIES_NEVER)
        return value->outside;
    Shape shape = stacked_shape(loop, &node->shape);
    return build_broadcast(loop->outer, value->outside, &shape);
}

// A slice of an invariant tensor that takes one row along some axis in each iteration, forwards or backwards.
static Node *stack_steps(const LoopBody *loop, const Node *node) {
    Dim start[MAX_RANK] = {0};
    int64_t step[MAX_RANK] = {0};
    Shape shape = node->shape;
    int time_axis = -1;
    for (int axis = 0; axis < shape.rank; axis++) {
        Dim own = node->attrs.slice.start[axis];
        start[axis] = loop_at(loop, own, dim_of(0));
        step[axis] = node->attrs.slice.step[axis];
        if (loop_knows(loop, own, false))
            continue;
        Dim moved = dim_sub(own, start[axis]);
        step[axis] = dim_same(moved, loop->iteration) ? 1 : -1;
        if (time_axis >= 0 || !dim_is(shape.dims[axis], 1) || !dim_same(moved, dim_times(loop->iteration, step[axis])))
            return NULL;
        time_axis = axis;
        shape.dims[axis] = loop->count;
    }
    if (time_axis < 0)
        return NULL;
    Node *steps = build_slice(loop->outer, loop->values[node->in[0]->id].outside, start, step, &shape);
    shape = stacked_shape(loop, &node->shape);
    return build_reshape(loop->outer, build_move_axis(loop->outer, steps, time_axis, 0), &shape);
}

static Node *stack_slice(const LoopBody *loop, const Node *node, Node *stacked, const Shape *shape) {
    Dim start[MAX_RANK] = {0};
    int64_t step[MAX_RANK] = {1};
    for (int axis = 0; axis < node->shape.rank; axis++) {
        start[1 + axis] = node->attrs.slice.start[axis];
        step[1 + axis] = node->attrs.slice.step[axis];
        if (!loop_knows(loop, start[1 + axis], false))
            return NULL;
    }
    return build_slice(loop->outer, stacked, start, step, shape);
}

static Node *stack(Arena *arena, const LoopBody *loop, const Node *node) {
    Graph *g = loop->outer;
    int rank = node->shape.rank;
    if (rank == MAX_RANK)
        return NULL;
    for (int axis = 0; axis < rank; axis++)
        if (!loop_knows(loop, node->shape.dims[axis], false))
            return NULL;
    Node **in = NEW_ARRAY(arena, Node *, node->n_in);
    for (int i = 0; i < node->n_in; i++)
        if (!node->in[i] || node->in[i]->shape.rank == MAX_RANK || !(in[i] = loop_stacked(loop, node->in[i])))
            return NULL;
    Shape shape = stacked_shape(loop, &node->shape);
    int permutation[MAX_RANK] = {0};
    switch (node->op) {
    case OP_MAP: return build_map(g, node->attrs.map, node->dtype, in);
    case OP_RESHAPE: return build_reshape(g, in[0], &shape);
    case OP_BROADCAST: return build_broadcast(g, in[0], &shape);
    case OP_CONCAT: return build_concat(g, in, node->n_in, node->attrs.axis + 1);
    case OP_REDUCE:
        return build_reduce_as(g, in[0], node->attrs.reduce.combine, node->attrs.reduce.axes << 1, node->dtype);
    case OP_TRANSPOSE:
        for (int axis = 0; axis < rank; axis++)
            permutation[1 + axis] = 1 + node->attrs.permutation[axis];
        return build_transpose(g, in[0], permutation);
    case OP_SLICE:
        return loop_variance(loop, node->in[0]) == VARIES_NEVER ? stack_steps(loop, node)
                                                                : stack_slice(loop, node, in[0], &shape);
    case OP_MATMUL:
        in[1] = loop->values[node->in[1]->id].outside;
        return build_matmul(g, in[0], build_move_axis(g, in[1], last_axis(in[1]), last_axis(in[1]) - 1));
    default: return NULL;
    }
}

// A requirement that uses the iteration bounds an index, so it is checked for the first iteration and the last.
static void require_outside(const LoopBody *loop, const Requirement *requirement) {
    Dim holds = requirement->holds, ends[] = {dim_of(0), dim_plus(loop->count, -1)};
    bool is_invariant = loop_knows(loop, holds, false);
    if (!is_invariant && !(loop->is_counted && loop_knows(loop, holds, true)))
        return;
    loop->outer->origin = requirement->origin;
    for (int i = 0; i < (is_invariant ? 1 : COUNT(ends)); i++) {
        Dim shown[2];
        for (int j = 0; j < 2; j++)
            shown[j] = loop_knows(loop, requirement->shown[j], true) ? loop_at(loop, requirement->shown[j], ends[i])
                                                                     : dim_of(0);
        Dim excused = is_invariant ? dim_of(0) : dim_less(loop->count, dim_of(1));
        graph_require(loop->outer, dim_max(excused, loop_at(loop, holds, ends[i])), requirement->message, shown[0],
                      shown[1]);
    }
}

static bool at_minimum_if_counted(void *count, const Atom *atom, Dim *with) {
    *with = dim_of(atom->min);
    return atom->min >= 0 && dim_uses(*(const Dim *)count, (Dim){0, atom->alone});
}

// Whether the body needs something that is false just where the loop does not run, as reading x[0] is in a loop over x.
static bool relies_on_running(const LoopBody *loop) {
    Dim count = loop->count;
    if (!loop->is_counted || !dim_is(dim_substitute(count, at_minimum_if_counted, &count), 0))
        return false;
    for (int i = 0; i < loop->body->requirements.count; i++) {
        Dim holds = loop->body->requirements.items[i].holds;
        if (loop_knows(loop, holds, false) && dim_is(dim_substitute(holds, at_minimum_if_counted, &count), 0))
            return true;
    }
    return false;
}

bool loop_build_outside(LoopBody *loop) {
    if (relies_on_running(loop))
        return false;
    Arena *scratch = arena_scratch();
    Graph *g = loop->outer;
    for (int i = 0; i < loop->body->requirements.count; i++)
        require_outside(loop, &loop->body->requirements.items[i]);
    FOR_EACH_NODE (node, loop->body) {
        BodyValue *value = &loop->values[node->id];
        g->origin = node->origin;
        if (value->variance == VARIES_BY_STEP && loop->is_counted) {
            value->outside = stack(scratch, loop, node);
        } else if (value->variance == VARIES_NEVER && node->op == OP_INPUT) {
            value->outside = loop->loop->in[LOOP_FIRST_CARRIED + node->attrs.index];
        } else if (value->variance == VARIES_NEVER) {
            Node **in = NEW_ARRAY(scratch, Node *, node->n_in);
            for (int i = 0; i < node->n_in; i++)
                in[i] = node->in[i] ? loop->values[node->in[i]->id].outside : NULL;
            value->outside = build_like(g, node, in);
        }
    }
    g->origin = loop->loop->origin;
    arena_destroy(scratch);
    return true;
}
