// What one node holds: its bodies and its Dims, and the hashes of those and of its attributes.
#include "base/hash.h"
#include "ir/graph.h"

#include <string.h>

int node_bodies(const Node *node, Graph *bodies[2]) {
    if (node->op == OP_LOOP) {
        bodies[0] = node->attrs.loop.body;
        return 1;
    }
    if (node->op != OP_IF)
        return 0;
    bodies[0] = node->attrs.branch.then;
    bodies[1] = node->attrs.branch.otherwise;
    return 2;
}

static const Window *node_window(const Node *node) {
    if (node->op == OP_CONV)
        return node->attrs.product.window;
    return node->op == OP_POOL ? node->attrs.pool.window : NULL;
}

// The run of Dims in the node's attributes.
static const Dim *attribute_dims(const Node *node, int64_t *count) {
    *count = node->shape.rank;
    switch (node->op) {
    case OP_DIMS: *count = shape_elements(&node->shape).constant; return node->attrs.values;
    case OP_SLICE: return node->attrs.slice.start;
    case OP_PAD: return node->attrs.before;
    case OP_SORT: *count = 1; return &node->attrs.sort.count;
    case OP_ATTENTION: *count = node->attrs.attention.causal; return &node->attrs.attention.causal_offset;
    case OP_CONV:
    case OP_POOL: *count = node_window(node)->rank; return node_window(node)->before;
    default: *count = 0; return NULL;
    }
}

void node_visit_dims(const Node *node, void (*visit)(void *argument, Dim dim), void *argument) {
    for (int axis = 0; axis < node->shape.rank; axis++)
        visit(argument, node->shape.dims[axis]);
    int64_t count;
    const Dim *dims = attribute_dims(node, &count);
    for (int64_t i = 0; i < count; i++)
        visit(argument, dims[i]);
}

void node_change_dims(Arena *arena, Node *node, Dim (*change)(void *argument, Dim dim), void *argument) {
    Attrs *attrs = &node->attrs;
    int64_t count;
    const Dim *before = attribute_dims(node, &count);
    Dim *after = NEW_ARRAY(arena, Dim, count);
    for (int64_t i = 0; i < count; i++)
        after[i] = change(argument, before[i]);
    for (int axis = 0; axis < node->shape.rank; axis++)
        node->shape.dims[axis] = change(argument, node->shape.dims[axis]);
    if (node_window(node)) {
        Window *window = arena_copy(arena, node_window(node), sizeof *window);
        memcpy(window->before, after, (size_t)count * sizeof *after);
        *(node->op == OP_CONV ? &attrs->product.window : &attrs->pool.window) = window;
    } else if (count) {
        switch (node->op) {
        case OP_DIMS: attrs->values = after; break;
        case OP_SLICE: attrs->slice.start = after; break;
        case OP_PAD: attrs->before = after; break;
        case OP_SORT: attrs->sort.count = *after; break;
        default: attrs->attention.causal_offset = *after; break;
        }
    }
}

// ---- Hashes ----

static uint64_t hash_float(uint64_t hash, float value) { return hash_bytes(hash, &value, sizeof value); }

static uint64_t hash_window(uint64_t hash, const Window *window) {
    for (int i = 0; window && i < window->rank; i++) {
        hash = hash_word(hash_word(hash, (uint64_t)window->size[i]), (uint64_t)window->stride[i]);
        hash = hash_word(hash, (uint64_t)window->dilation[i]);
    }
    return hash;
}

static uint64_t hash_recurrence(uint64_t hash, const Node *node) {
    const Recurrence *recurrence = node->attrs.recurrence;
    hash = hash_float(hash_word(hash, recurrence->cell), recurrence->clip);
    hash = hash_word(hash_word(hash, recurrence->input_forget), recurrence->linear_before_reset);
    for (int direction = 0; direction < recurrence->directions; direction++) {
        hash = hash_word(hash, recurrence->reverse[direction]);
        for (int i = 0; i < COUNT(recurrence->functions[0]); i++) {
            GateFunction function = recurrence->functions[direction][i];
            hash = hash_float(hash_float(hash_word(hash, function.kind), function.alpha), function.beta);
        }
    }
    for (int i = 0; i < node->n_in; i++)
        hash = hash_word(hash, node->in[i] != NULL);
    return hash;
}

static uint64_t hash_attributes(uint64_t hash, const Node *node) {
    const Attrs *attrs = &node->attrs;
    size_t rank = (size_t)node->shape.rank;
    switch (node->op) {
    case OP_INPUT:
    case OP_RESULT: return hash_word(hash, (uint64_t)attrs->index);
    case OP_MAP: return hash_word(hash, attrs->map);
    case OP_TRANSPOSE: return hash_bytes(hash, attrs->permutation, rank * sizeof(int));
    case OP_SLICE: return hash_bytes(hash, attrs->slice.step, rank * sizeof(int64_t));
    case OP_CONCAT: return hash_word(hash, (uint64_t)attrs->axis);
    case OP_GATHER: return hash_word(hash, attrs->indexed.mode);
    case OP_SCATTER: return hash_word(hash_word(hash, attrs->indexed.mode), attrs->indexed.combine);
    case OP_REDUCE: return hash_word(hash_word(hash, attrs->reduce.combine), attrs->reduce.axes);
    case OP_CUMULATE: return hash_word(hash, attrs->combine);
    case OP_SORT: return hash_word(hash, attrs->sort.descending);
    case OP_MATMUL: return hash_word(hash, attrs->product.tf32);
    case OP_CONV:
        hash = hash_word(hash_word(hash, attrs->product.tf32), attrs->product.transposed);
        hash = hash_word(hash_word(hash, attrs->product.has_gaps), attrs->product.skips_padding);
        return hash_word(hash, (uint64_t)attrs->product.groups);
    case OP_POOL: return hash_word(hash, attrs->pool.combine);
    case OP_ATTENTION:
        hash = hash_word(hash_float(hash, attrs->attention.scale), attrs->attention.causal);
        hash = hash_float(hash_float(hash, attrs->attention.query_scale), attrs->attention.fill);
        hash = hash_word(hash_word(hash, attrs->attention.adds_fill), attrs->attention.zero_nan_rows);
        return hash_word(hash_word(hash, attrs->attention.zero_empty_rows), attrs->attention.tf32);
    case OP_RECURRENCE: return hash_recurrence(hash, node);
    case OP_PLUGIN: return hash_word(hash, attrs->plugin->hash);
    default: return hash;
    }
}

static void add_dim_to_hash(void *hash, Dim dim) { *(uint64_t *)hash = hash_word(*(uint64_t *)hash, dim_hash(dim)); }

static uint64_t hash_without_data(const Node *node) {
    uint64_t hash = hash_word(hash_word(hash_word(0, node->op), node->dtype), (uint64_t)node->shape.rank);
    node_visit_dims(node, add_dim_to_hash, &hash);
    return hash_attributes(hash_window(hash, node_window(node)), node);
}

static size_t constant_bytes(const Node *node) {
    return (size_t)shape_elements(&node->shape).constant * (size_t)dtype_size(node->dtype);
}

uint64_t node_hash(const Node *node) {
    uint64_t hash = hash_without_data(node);
    return node->op == OP_CONSTANT ? hash_bytes(hash, node->attrs.data, constant_bytes(node)) : hash;
}

// Larger constants are told apart by their address, so that sharing never reads the weights.
enum { MAX_COMPARED_BYTES = 256 };

uint64_t node_sharing_key(const Node *node) {
    uint64_t hash = hash_without_data(node);
    if (node->op == OP_CONSTANT) {
        size_t size = constant_bytes(node);
        return size <= MAX_COMPARED_BYTES ? hash_bytes(hash, node->attrs.data, size)
                                          : hash_word(hash, (uintptr_t)node->attrs.data);
    }
    for (int i = 0; i < node->n_in; i++)
        hash = hash_word(hash, (uintptr_t)node->in[i]);
    return hash;
}
