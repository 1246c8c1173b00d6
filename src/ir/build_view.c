// The builders of views. They keep a broadcast on top of the other views, where its reader sees the zero strides.
#include "ir/fold.h"

static const char *show(const Shape *shape) { return shape_text(arena_scratch(), shape); }

bool is_settled_broadcast(const Node *node) {
    if (node->op != OP_BROADCAST)
        return false;
    for (int axis = 0; axis < node->shape.rank; axis++) {
        Dim own = node->in[0]->shape.dims[axis];
        if (!dim_is(own, 1) && !dim_same(own, node->shape.dims[axis]))
            return false;
    }
    return true;
}

// ---- Reshape and transpose ----

// The shape to give a broadcast's source so that it broadcasts to `shape`. There is none if an axis of `shape` mixes
// repeated axes with others.
static bool reshape_under_broadcast(const Node *broadcast, const Shape *shape, Shape *source) {
    const Shape *own = &broadcast->in[0]->shape;
    *source = *shape;
    int next = 0;
    for (int axis = 0; axis < own->rank;) {
        bool repeats = dim_is(own->dims[axis], 1);
        Dim run = dim_of(1);
        for (; axis < own->rank && (dim_is(own->dims[axis], 1) == repeats || dim_is(broadcast->shape.dims[axis], 1));
             axis++)
            run = dim_mul(run, broadcast->shape.dims[axis]);
        for (Dim covered = dim_of(1); axis == own->rank ? next < shape->rank : !dim_same(covered, run); next++) {
            if (next == shape->rank)
                return false;
            covered = dim_mul(covered, shape->dims[next]);
            if (repeats)
                source->dims[next] = dim_of(1);
        }
    }
    return dim_same(shape_elements(source), shape_elements(own));
}

Node *build_reshape(Graph *g, Node *x, const Shape *shape) {
    if (shape_same(&x->shape, shape))
        return x;
    Dim before = shape_elements(&x->shape), after = shape_elements(shape);
    if (dim_provably_differ(before, after))
        graph_fail(g, KILN_BAD_MODEL, "cannot reshape %s to %s", show(&x->shape), show(shape));
    graph_require(g, dim_equals(before, after), "the element counts before and after a reshape must be equal", before,
                  after);
    if (shape_is_empty(&x->shape) && !shape_is_empty(shape))
        return build_full(g, x->dtype, shape, scalar_from_int(x->dtype, 0));
    if (x->op == OP_RESHAPE)
        return build_reshape(g, x->in[0], shape);
    if (x->op == OP_CONSTANT && shape_is_static(shape))
        return build_constant(g, x->dtype, shape, x->attrs.data);
    if (x->op == OP_DIMS && shape_is_static(shape))
        return build_dims(g, x->dtype, shape, x->attrs.values);
    Shape source;
    if (is_settled_broadcast(x) && reshape_under_broadcast(x, shape, &source))
        return build_broadcast(g, build_reshape(g, x->in[0], &source), shape);
    return fold_or_insert(g, OP_RESHAPE, x->dtype, shape, &x, 1, (Attrs){0});
}

Node *build_transpose(Graph *g, Node *x, const int *permutation) {
    int rank = x->shape.rank;
    Shape shape = {.rank = rank};
    Axes seen = 0;
    bool moves_data = false;
    for (int axis = 0, last = -1; axis < rank; axis++) {
        int from = permutation[axis];
        if (from < 0 || from >= rank || seen >> from & 1)
            graph_fail(g, KILN_BAD_MODEL, "the order of a transpose must name each of the %d axes once", rank);
        seen |= 1U << from;
        shape.dims[axis] = x->shape.dims[from];
        if (!dim_is(shape.dims[axis], 1)) {
            moves_data |= from < last;
            last = from;
        }
    }
    if (x->op == OP_BROADCAST)
        return build_broadcast(g, build_transpose(g, x->in[0], permutation), &shape);
    if (x->op == OP_TRANSPOSE) {
        int merged[MAX_RANK] = {0};
        for (int axis = 0; axis < rank; axis++)
            merged[axis] = x->attrs.permutation[permutation[axis]];
        return build_transpose(g, x->in[0], merged);
    }
    if (!moves_data)
        return build_reshape(g, x, &shape);
    Attrs attrs = {.permutation = arena_copy(g->model->arena, permutation, (size_t)rank * sizeof(int))};
    return fold_or_insert(g, OP_TRANSPOSE, x->dtype, &shape, &x, 1, attrs);
}

Node *build_move_axis(Graph *g, Node *x, int from, int to) {
    int permutation[MAX_RANK] = {0};
    for (int axis = 0, next = 0; axis < x->shape.rank; axis++) {
        next += next == from;
        permutation[axis] = axis == to ? from : next++;
    }
    return build_transpose(g, x, permutation);
}

Node *build_unsqueeze(Graph *g, Node *x, Axes axes_of_result) {
    Shape shape = {0};
    int rank = x->shape.rank + __builtin_popcount(axes_of_result);
    for (int axis = 0, next = 0; axis < rank; axis++)
        shape_append(&shape, axes_of_result >> axis & 1 ? dim_of(1) : x->shape.dims[next++]);
    return build_reshape(g, x, &shape);
}

Node *build_squeeze(Graph *g, Node *x, Axes axes) {
    Shape shape = {0}, ones = x->shape;
    for (int axis = 0; axis < x->shape.rank; axis++)
        if (axes >> axis & 1)
            ones.dims[axis] = dim_of(1);
        else
            shape_append(&shape, x->shape.dims[axis]);
    return build_reshape(g, build_conform(g, x, &ones, "an axis to squeeze and the size 1 must be equal"), &shape);
}

// ---- Broadcast ----

// The sizes that met to make a broadcast size. Knowing them keeps the size from growing each time it meets one again.
enum { MAX_MET_SIZES = 8 };
typedef struct {
    int count;
    Dim sizes[MAX_MET_SIZES];
} MetSizes;

static MetSizes met_sizes(const Graph *g, Dim size) {
    DimKey key = dim_key(size);
    const MetSizes *met = g->broadcast ? table_get(g->broadcast, &key, sizeof key) : NULL;
    return met ? *met : (MetSizes){1, {size}};
}

static bool has_met(const MetSizes *met, Dim size) {
    for (int i = 0; i < met->count; i++)
        if (dim_same(met->sizes[i], size))
            return true;
    return false;
}

static bool absorbs(const Graph *g, Dim size, Dim other) {
    if (dim_is(other, 1) || dim_same(size, other))
        return true;
    MetSizes own = met_sizes(g, size), others = met_sizes(g, other);
    for (int i = 0; i < others.count; i++)
        if (!has_met(&own, others.sizes[i]))
            return false;
    return true;
}

static void record_meeting(Graph *g, Dim size, Dim a, Dim b) {
    MetSizes met = met_sizes(g, a), others = met_sizes(g, b);
    for (int i = 0; i < others.count; i++) {
        if (has_met(&met, others.sizes[i]))
            continue;
        if (met.count == MAX_MET_SIZES)
            return;
        met.sizes[met.count++] = others.sizes[i];
    }
    if (!g->broadcast)
        g->broadcast = table_create(g->model->arena);
    DimKey key = dim_key(size);
    table_put(g->broadcast, &key, sizeof key, arena_copy(g->model->arena, &met, sizeof met));
}

static const char broadcast_rule[] = "sizes that are broadcast must be equal or 1";

static bool has_namesakes(const void *unused, const Atom *atom) {
    (void)unused;
    return atom->kind == ATOM_SYMBOL && symbol_has_namesakes(atom->symbol);
}

// Whether `size` is `whole` cut off at some limit, as a position table sliced to the length is, or a decoder's mask to
// one layer's keys. The two are taken to be 1 only together, so neither stretches to the other.
static bool is_capped(Dim size, Dim whole) {
    int64_t limit = dim_upper_bound(size);
    if (size.poly && limit > 1 && limit < INT64_MAX && dim_same(dim_min(whole, dim_of(limit)), size))
        return true;
    const Atom *least = dim_as_atom(size);
    if (!least || least->kind != ATOM_MIN || !(dim_same(least->a, whole) || dim_same(least->b, whole)))
        return false;
    return dim_any(least->a, has_namesakes, NULL) && dim_any(least->b, has_namesakes, NULL);
}

static bool follows_product(const Node *x, int depth) {
    for (int i = 0; i < x->n_in && depth > 0 && (x->op == OP_MAP || op_has(x->op, IS_VIEW)); i++)
        if (!x->in[i]->is_constant && follows_product(x->in[i], depth - 1))
            return true;
    return op_has(x->op, IS_GEMM);
}

static Dim survey_meeting(Graph *g, Dim a, Dim b) {
    const Symbol *first = dim_as_symbol(a), *second = dim_as_symbol(b);
    Symbol *result = model_add_symbol(g->model, first->name, min_i64(first->min, second->min),
                                      max_i64(first->max, second->max), first->typical);
    result->family = first->family;
    VEC_PUSH(g->model->arena, &g->meetings, (Meeting){first, result});
    VEC_PUSH(g->model->arena, &g->meetings, (Meeting){second, result});
    const Dim size = dim_symbol(g->model->dims, result);
    record_meeting(g, size, a, b);
    return size;
}

static Dim broadcast_size(Graph *g, Dim a, Dim b) {
    if (absorbs(g, a, b))
        return a;
    if (absorbs(g, b, a))
        return b;
    if (is_capped(a, b) || is_capped(b, a)) {
        // With one length for all of a decoder's caches, its layers share their mask.
        const Atom *least = dim_as_atom(is_capped(a, b) ? a : b);
        if (g->model->is_surveyed && least && least->a.poly && least->b.poly && !dim_as_symbol(least->a))
            agree_on_size(g, least->a, least->b, broadcast_rule);
        agree_on_size(g, a, b, broadcast_rule);
        return is_capped(a, b) ? b : a;
    }
    const Symbol *first = dim_as_symbol(a), *second = dim_as_symbol(b);
    if (g->model->is_surveyed && symbols_are_namesakes(first, second))
        return survey_meeting(g, a, b);
    Dim a_is_one = dim_equals(a, dim_of(1)), b_is_one = dim_equals(b, dim_of(1));
    graph_require(g, dim_max(dim_equals(a, b), dim_max(a_is_one, b_is_one)), broadcast_rule, a, b);
    // One symbol for the result keeps all later sizes as simple as if the namesakes were equal.
    if (first && second && first->joint.poly && dim_same(first->joint, second->joint)) {
        graph_require(g, dim_equals(dim_select(a_is_one, b, a), first->joint),
                      "where both sizes are 1, the other axes of their name must be 1 too", a, first->joint);
        return first->joint;
    }
    if (dim_is_constant(b) || (dim_is(b_is_one, 0) && !dim_is_constant(a)))
        return b;
    if (dim_is(a_is_one, 0))
        return a;
    Dim size = dim_lower_bound(a) > 0 && dim_lower_bound(b) > 0 ? dim_max(a, b) : dim_select(a_is_one, b, a);
    record_meeting(g, size, a, b);
    return size;
}

Shape build_common_shape(Graph *g, const Shape *a, const Shape *b) {
    Shape shape = {.rank = a->rank > b->rank ? a->rank : b->rank};
    for (int back = 1; back <= shape.rank; back++) {
        Dim of_a = back <= a->rank ? a->dims[a->rank - back] : dim_of(1);
        Dim of_b = back <= b->rank ? b->dims[b->rank - back] : dim_of(1);
        if (dim_is_constant(of_a) && dim_is_constant(of_b) && !absorbs(g, of_a, of_b) && !dim_is(of_a, 1))
            graph_fail(g, KILN_BAD_MODEL, "shapes %s and %s cannot be broadcast together", show(a), show(b));
        shape.dims[shape.rank - back] = broadcast_size(g, of_a, of_b);
    }
    return shape;
}

Node *build_broadcast(Graph *g, Node *x, const Shape *shape) {
    if (shape_same(&x->shape, shape))
        return x;
    int added = shape->rank - x->shape.rank;
    if (added < 0)
        graph_fail(g, KILN_BAD_MODEL, "cannot broadcast %s to %s", show(&x->shape), show(shape));
    for (int axis = 0; axis < x->shape.rank; axis++) {
        Dim own = x->shape.dims[axis], size = shape->dims[added + axis];
        const Meeting meeting = {dim_as_symbol(own), dim_as_symbol(size)};
        if (g->model->is_surveyed && !dim_same(own, size) && symbols_are_namesakes(meeting.operand, meeting.result)) {
            enum { SEARCHED_DEPTH = 6 };
            VEC_PUSH(g->model->arena, &g->meetings, meeting);
            g->meetings.items[g->meetings.count - 1].is_product = follows_product(x, SEARCHED_DEPTH);
            continue;
        }
        if (absorbs(g, size, own))
            continue;
        if (is_capped(own, size)) {
            agree_on_size(g, own, size, broadcast_rule);
            x = build_slice_axis(g, x, axis, dim_of(0), size);
            continue;
        }
        Dim holds = dim_max(dim_equals(own, size), dim_equals(own, dim_of(1)));
        if (dim_is(holds, 0))
            graph_fail(g, KILN_BAD_MODEL, "cannot broadcast %s to %s", show(&x->shape), show(shape));
        graph_require(g, holds, broadcast_rule, own, size);
    }
    x = build_unsqueeze(g, unbroadcast(x), (1U << added) - 1);
    x = unbroadcast(x);
    return shape_same(&x->shape, shape) ? x : fold_or_insert(g, OP_BROADCAST, x->dtype, shape, &x, 1, (Attrs){0});
}

// ---- Slice, pad and concat ----

static Node *slice_broadcast(Graph *g, Node *x, Dim *start, const int64_t *step, const Shape *shape) {
    Shape source = *shape;
    for (int axis = 0; axis < shape->rank; axis++)
        if (dim_is(x->in[0]->shape.dims[axis], 1)) {
            source.dims[axis] = dim_of(1);
            start[axis] = dim_of(0);
        }
    return build_broadcast(g, build_slice(g, x->in[0], start, step, &source), shape);
}

// The piece of a concatenation that holds the whole slice, with `start` moved into it; or NULL.
static Node *piece_holding_slice(const Node *concat, Dim *start, const int64_t *step, const Shape *shape) {
    enum { MAX_SEARCHED_PIECES = 64 };
    int axis = concat->attrs.axis;
    Dim first = start[axis], reach = dim_times(dim_plus(shape->dims[axis], -1), step[axis]);
    for (int i = 0; i < concat->n_in && i < MAX_SEARCHED_PIECES; i++) {
        Dim size = concat->in[i]->shape.dims[axis], last = dim_add(first, reach);
        Dim low = step[axis] > 0 ? first : last, high = step[axis] > 0 ? last : first;
        if (dim_lower_bound(low) >= 0 && dim_is(dim_less(high, size), 1)) {
            start[axis] = first;
            return concat->in[i];
        }
        first = dim_sub(first, size);
    }
    return NULL;
}

Node *build_slice(Graph *g, Node *x, const Dim *start, const int64_t *step, const Shape *shape) {
    int rank = x->shape.rank;
    Dim starts[MAX_RANK] = {0};
    int64_t steps[MAX_RANK] = {0};
    bool is_whole = shape_same(&x->shape, shape);
    for (int axis = 0; axis < rank; axis++) {
        starts[axis] = start[axis];
        steps[axis] = step && dim_upper_bound(shape->dims[axis]) > 1 ? step[axis] : 1;
        is_whole = is_whole && dim_is(starts[axis], 0) && steps[axis] == 1;
    }
    if (is_whole)
        return x;
    if (x->op == OP_SLICE) {
        for (int axis = 0; axis < rank; axis++) {
            int64_t inner = x->attrs.slice.step[axis];
            starts[axis] = dim_add(x->attrs.slice.start[axis], dim_times(starts[axis], inner));
            steps[axis] = dim_times(dim_of(steps[axis]), inner).constant;
        }
        return build_slice(g, x->in[0], starts, steps, shape);
    }
    if (is_settled_broadcast(x))
        return slice_broadcast(g, x, starts, steps, shape);
    Node *piece = x->op == OP_CONCAT ? piece_holding_slice(x, starts, steps, shape) : NULL;
    if (piece)
        return build_slice(g, piece, starts, steps, shape);
    Arena *arena = g->model->arena;
    Attrs attrs = {.slice = {arena_copy(arena, starts, (size_t)rank * sizeof(Dim)),
                             arena_copy(arena, steps, (size_t)rank * sizeof(int64_t))}};
    return fold_or_insert(g, OP_SLICE, x->dtype, shape, &x, 1, attrs);
}

Node *build_slice_axis(Graph *g, Node *x, int axis, Dim start, Dim count) {
    Dim starts[MAX_RANK] = {0};
    Shape shape = x->shape;
    starts[axis] = start;
    shape.dims[axis] = count;
    return build_slice(g, x, starts, NULL, &shape);
}

Node *build_conform(Graph *g, Node *x, const Shape *shape, const char *message) {
    if (x->shape.rank != shape->rank)
        graph_fail(g, KILN_BAD_MODEL, "%s, but the shapes are %s and %s", message, show(&x->shape), show(shape));
    for (int axis = 0; axis < shape->rank; axis++)
        agree_on_size(g, x->shape.dims[axis], shape->dims[axis], message);
    return build_slice(g, x, (Dim[MAX_RANK]){0}, NULL, shape);
}

Node *build_pad(Graph *g, Node *x, const Dim *before, const Dim *after, Node *fill) {
    if (dtype_compute(fill->dtype) != dtype_compute(x->dtype))
        graph_fail(g, KILN_BAD_MODEL, "cannot pad %s with %s", dtype_name(x->dtype), dtype_name(fill->dtype));
    const Dim zero = dim_of(0);
    Shape kept = x->shape, shape = x->shape;
    Dim cropped[MAX_RANK] = {0}, *added = NEW_ARRAY(g->model->arena, Dim, shape.rank);
    bool adds = false;
    for (int axis = 0; axis < shape.rank; axis++) {
        Dim size = x->shape.dims[axis], growth = dim_add(before[axis], after[axis]);
        graph_require(g, dim_less_equal(zero, dim_add(size, growth)),
                      "a size and its padding must not add up to less than 0", size, growth);
        shape.dims[axis] = dim_max(dim_add(size, growth), zero);
        added[axis] = dim_max(before[axis], zero);
        cropped[axis] = dim_max(dim_times(before[axis], -1), zero);
        kept.dims[axis] = dim_max(dim_add(dim_sub(size, cropped[axis]), dim_min(after[axis], zero)), zero);
        adds = adds || !dim_is(added[axis], 0) || !dim_same(kept.dims[axis], shape.dims[axis]);
    }
    Node *in[] = {build_slice(g, x, cropped, NULL, &kept), build_reshape(g, fill, &(Shape){0})};
    if (!adds)
        return in[0];
    if (shape_is_empty(&kept))
        return build_broadcast(g, build_cast(g, in[1], x->dtype), &shape);
    return fold_or_insert(g, OP_PAD, x->dtype, &shape, in, 2, (Attrs){.before = added});
}

Node *build_concat(Graph *g, Node *const *pieces, int count, int axis) {
    static const char rule[] = "the sizes of joined tensors along their other axes must be equal";
    DType dtype = pieces[0]->dtype;
    Shape shape = pieces[0]->shape;
    for (int i = 1; i < count; i++) {
        const Node *piece = pieces[i];
        if (piece->shape.rank != shape.rank || dtype_compute(piece->dtype) != dtype_compute(dtype))
            graph_fail(g, KILN_BAD_MODEL, "cannot join %s %s and %s %s", dtype_name(dtype), show(&pieces[0]->shape),
                       dtype_name(piece->dtype), show(&piece->shape));
        if (dtype_bits(piece->dtype) < dtype_bits(dtype))
            dtype = piece->dtype;
        for (int other = 0; other < shape.rank; other++)
            shape.dims[other] = other == axis ? dim_add(shape.dims[axis], piece->shape.dims[axis])
                                              : agree_on_size(g, shape.dims[other], piece->shape.dims[other], rule);
    }
    Node **in = NEW_ARRAY(g->model->arena, Node *, count);
    int n_in = 0;
    for (int i = 0; i < count; i++) {
        Shape own = shape;
        own.dims[axis] = pieces[i]->shape.dims[axis];
        if (!dim_is(own.dims[axis], 0))
            in[n_in++] = build_conform(g, build_cast(g, pieces[i], dtype), &own, rule);
    }
    return n_in == 1 ? in[0] : fold_or_insert(g, OP_CONCAT, dtype, &shape, in, n_in, (Attrs){.axis = axis});
}

Node *build_reverse(Graph *g, Node *x, int axis) {
    Dim start[MAX_RANK] = {0};
    int64_t step[MAX_RANK];
    for (int i = 0; i < MAX_RANK; i++)
        step[i] = i == axis ? -1 : 1;
    start[axis] = dim_plus(x->shape.dims[axis], -1);
    return build_slice(g, x, start, step, &x->shape);
}

Node *build_pad_axis(Graph *g, Node *x, int axis, Dim before, Dim after, Node *fill) {
    Dim befores[MAX_RANK] = {0}, afters[MAX_RANK] = {0};
    befores[axis] = before;
    afters[axis] = after;
    return build_pad(g, x, befores, afters, fill);
}
