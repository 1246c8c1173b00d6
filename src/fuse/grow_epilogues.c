// Fusion's forward pass: which nodes can join which anchor, and which tensors the anchors need in memory.
#include "fuse/fusion.h"
#include "fuse/views.h"

// These bound a group's size, and with it the time to compile its kernel and the depth of every recursion over it.
enum { MAX_WORK = 192, MAX_LOADS = 40, MAX_EPILOGUE_COST = 256, MAX_INLINE_PIECES = 8, SLOW_MAP_WORK = 6 };

GroupBuilder *fusion_add_builder(Fusion *fusion, GroupKind kind, const Node *anchor, int birth) {
    GroupBuilder *builder = NEW(fusion->arena, GroupBuilder);
    *builder = (GroupBuilder){.group.kind = kind, .anchor = anchor, .birth = birth};
    VEC_PUSH(fusion->arena, &fusion->builders, builder);
    return builder;
}

static Placement *at(const Fusion *fusion, const Node *node) { return placement_of(fusion->schedule, node); }

// ---- Costs ----

static bool is_slow_map(const Node *node) { return node->op == OP_MAP && map_has(node->attrs.map, IS_SLOW); }

static bool is_procedural(const Fusion *fusion, const Node *node) {
    if (node->op == OP_IOTA || node->op == OP_DIMS || node_is_literal(node) ||
        (node->op == OP_BROADCAST && node->is_constant))
        return true;
    if ((node->op != OP_MAP && !op_has(node->op, IS_VIEW)) || is_slow_map(node))
        return false;
    for (int i = 0; i < node->n_in; i++)
        if (!at(fusion, node->in[i])->is_procedural)
            return false;
    return true;
}

static Cost with_own_cost(const Node *node, Cost of_operands) {
    Cost cost = {node->op == OP_BROADCAST ? 0 : of_operands.loads,
                 (is_slow_map(node) ? SLOW_MAP_WORK : 1) + of_operands.work};
    for (int axis = 0; node->op == OP_POOL && axis < node->attrs.pool.window->rank; axis++) {
        cost.loads *= (int)node->attrs.pool.window->size[axis];
        cost.work *= (int)node->attrs.pool.window->size[axis];
    }
    return cost;
}

static Cost larger_cost(Cost a, Cost b) { return (Cost){(int)max_i64(a.loads, b.loads), (int)max_i64(a.work, b.work)}; }

// An operand with several uses is computed once, so each use bears a share of it, but no node costs less than an
// operand. A view is not stored for its uses, so every other view of it reads it again, at other coordinates.
static void find_cost(Fusion *fusion, const Node *node) {
    Cost shares = {0}, largest = {0};
    for (int i = 0; i < node->n_in; i++) {
        const Placement *operand = at(fusion, node->in[i]);
        if (operand->sampling == COORDINATE && at(fusion, node)->sampling != COORDINATE)
            continue; // all the taps share it
        bool is_loaded =
            !operand->is_procedural && (operand->is_stored || operand->epilogue || node->in[i]->is_constant);
        bool is_shared = is_loaded || !op_has(node->op, IS_VIEW) || !op_has(node->in[i]->op, IS_VIEW);
        if (is_shared && i && node->in[i] == node->in[i - 1])
            continue;
        const int uses = is_shared ? node->in[i]->n_uses : 1;
        const Cost share = is_loaded ? (Cost){1, 1} : operand->share;
        shares.loads += (int)divide_up(share.loads, uses);
        shares.work += (int)divide_up(share.work, uses);
        largest = larger_cost(largest, is_loaded ? share : operand->cost);
    }
    at(fusion, node)->share = with_own_cost(node, shares);
    at(fusion, node)->cost = with_own_cost(node, larger_cost(shares, largest));
}

// ---- Operands ----

static bool has_even_pixels(const Shape *shape, const Dim *strides) {
    Dim expected = dim_of(0);
    for (int axis = shape->rank - 2; axis >= 0; axis--) {
        if (dim_is(shape->dims[axis], 1))
            continue;
        if (dim_lower_bound(strides[axis]) < 0 || dim_is(strides[axis], 0) ||
            (!dim_is(expected, 0) && !dim_same(strides[axis], expected)))
            return false;
        expected = dim_mul(strides[axis], shape->dims[axis]);
    }
    return true;
}

// Whether the anchor can read this operand straight from a dense `base`; see GroupKind.
static bool can_read_from(const Node *anchor, int operand, const Node *base) {
    const Node *node = anchor->in[operand];
    const int last = node->shape.rank - 1;
    StridedView layout = {0};
    shape_dense_strides(&base->shape, layout.strides);
    if (!view_layout(node, base, &layout))
        return false;
    for (int axis = 0; axis <= last; axis++)
        if (dim_typical(layout.strides[axis]) < 0)
            return false;
    bool last_is_unit = dim_is(layout.strides[last], 1);
    if (anchor->op == OP_ATTENTION)
        return operand == ATTENTION_BIAS || (last_is_unit && !dim_is(layout.strides[last - 1], 0));
    if (anchor->op == OP_MATMUL)
        return !dim_is(layout.strides[last], 0) && !dim_is(layout.strides[last - 1], 0) &&
               (last_is_unit || dim_is(layout.strides[last - 1], 1));
    if (operand == 1)
        return dim_is(layout.offset, 0) && layout_is_dense(&node->shape, layout.strides);
    return last_is_unit && has_even_pixels(&node->shape, layout.strides);
}

// The deepest of the views under `node` that the operand can be read from without a copy of its own.
static const Node *find_base(const Fusion *fusion, const Node *anchor, int operand, const Node *node) {
    const Placement *placement = at(fusion, node);
    bool is_view = op_has(node->op, IS_STRIDED) && (!node->is_constant || node->op == OP_BROADCAST);
    if (is_view && !placement->is_stored) {
        const Node *below = node->in[0];
        // Storing a whole tensor only to read one slice of it would be a waste.
        bool only_sliced = node->op == OP_SLICE && below->n_uses == 1 && !at(fusion, below)->epilogue &&
                           !at(fusion, below)->is_stored && !op_has(below->op, IS_STRIDED);
        const Node *base = only_sliced ? NULL : find_base(fusion, anchor, operand, below);
        if (base)
            return base;
        if (!placement->epilogue && !only_sliced)
            return NULL;
    }
    return can_read_from(anchor, operand, node) ? node : NULL;
}

const Node *fusion_operand_base(const Schedule *schedule, const Node *anchor, int operand) {
    if (op_has(anchor->op, READS_STRIDED))
        return placement_of(schedule, anchor)->bases[operand];
    if (!op_has(anchor->op, READS_DENSE))
        return NULL;
    const Node *base = anchor->in[operand];
    while (base && base->op == OP_RESHAPE && !base->is_constant)
        base = base->in[0];
    return base;
}

static void store_operands(Fusion *fusion, const Node *anchor) {
    for (int i = 0; i < anchor->n_in; i++) {
        if (op_has(anchor->op, READS_STRIDED) && !(i == 1 && node_is_packed_product(anchor))) {
            const Node *base = find_base(fusion, anchor, i, anchor->in[i]);
            if (anchor->op == OP_ATTENTION && i == ATTENTION_BIAS && fusion_computes_bias(fusion, anchor, base))
                continue;
            at(fusion, anchor)->bases[i] = base ? base : anchor->in[i];
        }
        const Node *base = fusion_operand_base(fusion->schedule, anchor, i);
        if (!base)
            continue;
        Placement *placement = at(fusion, base);
        placement->is_stored = placement->is_operand = true;
        const Node *sliced = anchor->in[i]->op == OP_SLICE ? anchor->in[i]->in[0] : NULL;
        placement->must_be_dense |= (base != anchor->in[i] && base != sliced) || !op_has(anchor->op, READS_STRIDED) ||
                                    (anchor->op == OP_CONV && i == 1);
    }
}

// ---- Epilogues ----

typedef struct {
    const Schedule *schedule;
    int latest;
} DefinerSearch;

static void note_definer(void *argument, const Atom *atom) {
    DefinerSearch *search = argument;
    const GroupBuilder *definer = fusion_definer(search->schedule, atom->symbol);
    if (definer && definer->birth > search->latest)
        search->latest = definer->birth;
}

static void note_definers(void *search, Dim dim) { dim_visit(dim, note_definer, search); }

GroupBuilder *fusion_definer(const Schedule *schedule, const Symbol *symbol) {
    const Node *node = symbol->definer;
    bool is_here = node && node->id < schedule->graph->next_id && placement_of(schedule, node)->node == node;
    return is_here ? placement_of(schedule, node)->epilogue : NULL;
}

static int ready_after(const Fusion *fusion, const Node *node) {
    DefinerSearch search = {fusion->schedule, -1};
    node_visit_dims(node, note_definers, &search);
    for (int i = 0; i < node->n_in; i++)
        if (node->in[i] && at(fusion, node->in[i])->ready > search.latest)
            search.latest = at(fusion, node->in[i])->ready;
    return search.latest;
}

// The operand through which `node` could join the epilogue of the last anchor that it depends on. All that it takes
// from that anchor must come along the epilogue, in one order.
static const Node *epilogue_operand(const Fusion *fusion, const Node *node) {
    const Node *chosen = NULL;
    for (int i = 0; i < node->n_in; i++) {
        const Placement *operand = at(fusion, node->in[i]);
        if (operand->ready != at(fusion, node)->ready)
            continue;
        if (!operand->epilogue || (chosen && (!digest_same(operand->order, at(fusion, chosen)->order) ||
                                              operand->per_row != at(fusion, chosen)->per_row)))
            return NULL;
        chosen = node->in[i];
    }
    return chosen;
}

static bool same_rows(const Node *a, const Node *b) {
    return a->attrs.reduce.axes == b->attrs.reduce.axes && shape_same(&a->in[0]->shape, &b->in[0]->shape);
}

static bool can_follow(const Node *node, const Node *parent, const Placement *from) {
    const Node *anchor = from->epilogue->anchor;
    if (parent->is_statistic)
        return false;
    // An 8-bit tensor that is stored for another reader is widened where it is used, not stored a second time.
    if (node_is_map(node, MAP_CAST) && dtype_size(parent->dtype) == 1 && dtype_size(node->dtype) > 1 &&
        parent->n_uses > 1)
        return false;
    if (anchor->op != OP_REDUCE)
        return op_has(anchor->op, READS_STRIDED) && (node->op == OP_MAP || op_is_rearrangement(node->op));
    if (node->op == OP_BROADCAST)
        return from->per_row && !from->is_transposed && shape_same(&parent->shape, &anchor->shape) &&
               shape_same(&node->shape, &anchor->in[0]->shape);
    if (node->op == OP_REDUCE)
        return !from->per_row && !from->is_transposed && same_rows(node, anchor);
    return node->op == OP_MAP || op_is_rearrangement(node->op);
}

static bool join_epilogue(Fusion *fusion, const Node *node) {
    Placement *placement = at(fusion, node);
    const Node *parent = fusion->fuse ? epilogue_operand(fusion, node) : NULL;
    if (!parent)
        return false;
    const Placement *from = at(fusion, parent);
    if (!can_follow(node, parent, from) || from->epilogue->epilogue_cost + placement->cost.work > MAX_EPILOGUE_COST)
        return false;
    from->epilogue->epilogue_cost += placement->cost.work;
    placement->epilogue = from->epilogue;
    placement->parent = node->op == OP_BROADCAST || node->op == OP_REDUCE ? NULL : parent;
    placement->per_row = node->op == OP_REDUCE || (from->per_row && node->op != OP_BROADCAST);
    placement->order = from->order;
    placement->is_transposed = from->is_transposed || node->op == OP_TRANSPOSE;
    if (node->op == OP_TRANSPOSE) {
        Key key = {0};
        key_put_digest(&key, from->order);
        key_put_operation(&key, node);
        placement->order = key_digest(&key);
    }
    return true;
}

// Reductions of the same rows that do not depend on each other, such as a sum and a sum of squares, share a pass.
static GroupBuilder *sibling_reduction(const Fusion *fusion, const Node *node) {
    GroupBuilder *last =
        fusion->fuse && fusion->builders.count ? fusion->builders.items[fusion->builders.count - 1] : NULL;
    if (!last || node->op != OP_REDUCE || last->anchor->op != OP_REDUCE || !same_rows(node, last->anchor) ||
        at(fusion, node)->ready >= last->birth || last->epilogue_cost + at(fusion, node)->cost.work > MAX_EPILOGUE_COST)
        return NULL;
    return last;
}

static void start_epilogue(Fusion *fusion, const Node *node) {
    static const GroupKind kinds[OP_COUNT] = {
        [OP_SCATTER] = GROUP_SCATTER,
        [OP_REDUCE] = GROUP_REDUCE,
        [OP_SCAN] = GROUP_SCAN,
        [OP_SORT] = GROUP_SORT,
        [OP_NMS] = GROUP_NMS,
        [OP_MATMUL] = GROUP_MATMUL,
        [OP_CONV] = GROUP_CONV,
        [OP_ATTENTION] = GROUP_ATTENTION,
        [OP_RECURRENCE] = GROUP_RECURRENCE,
        [OP_PLUGIN] = GROUP_PLUGIN,
        [OP_MEASURE] = GROUP_HOST,
        [OP_IF] = GROUP_HOST,
        [OP_LOOP] = GROUP_HOST,
    };
    Placement *placement = at(fusion, node);
    GroupBuilder *sibling = sibling_reduction(fusion, node);
    placement->epilogue = sibling ? sibling : fusion_add_builder(fusion, kinds[node->op], node, node->id);
    placement->epilogue->epilogue_cost += placement->cost.work;
    placement->ready = placement->epilogue->birth;
    placement->per_row = node->op == OP_REDUCE;
    if (node->op != OP_REDUCE && !op_has(node->op, READS_STRIDED)) {
        placement->is_stored = !node->n_results && !op_has(node->op, IS_HOST);
        placement->must_be_dense = true;
    }
    store_operands(fusion, node);
}

// Whether a concatenation is better stored than read piece by piece in each consumer. One that adds an anchor's result
// to an earlier one that others read too is stored for nothing, since both are written in place.
static bool is_worth_storing(const Fusion *fusion, const Node *concat) {
    const Node *first = concat->in[0];
    const bool grows = first->op == OP_CONCAT && first->attrs.axis == concat->attrs.axis && first->n_uses > 1;
    return concat->n_in > MAX_INLINE_PIECES || (grows && at(fusion, concat->in[concat->n_in - 1])->epilogue);
}

static void visit(Fusion *fusion, const Node *node) {
    Placement *placement = at(fusion, node);
    placement->node = node;
    placement->ready = ready_after(fusion, node);
    bool is_inlinable = op_has(node->op, IS_INLINABLE);
    if (is_inlinable || node->op == OP_REDUCE)
        find_cost(fusion, node);
    if (node->is_recomputed)
        placement->cost = placement->share = (Cost){0, 1};
    bool is_large = placement->cost.work > MAX_WORK || placement->cost.loads > MAX_LOADS;
    placement->is_procedural = is_inlinable && !is_large && is_procedural(fusion, node);

    if (node->is_constant || placement->is_procedural || node->op == OP_DEQUANTIZE)
        return;
    if (node->op == OP_INPUT || node->op == OP_RESULT) {
        placement->is_stored = placement->must_be_dense = true;
        placement->epilogue = node->op == OP_RESULT ? at(fusion, node->in[0])->epilogue : NULL;
    } else if (!is_inlinable) {
        if (node->op != OP_REDUCE || !join_epilogue(fusion, node))
            start_epilogue(fusion, node);
    } else if (!join_epilogue(fusion, node)) {
        placement->is_stored = is_large || (node->op == OP_GATHER && node->attrs.indexed.is_tied) ||
                               (node->op == OP_CONCAT && is_worth_storing(fusion, node)) ||
                               (!fusion->fuse && !op_has(node->op, IS_VIEW));
    }
}

void fusion_grow_epilogues(Fusion *fusion) {
    FOR_EACH_NODE (node, fusion->schedule->graph)
        visit(fusion, node);
}
