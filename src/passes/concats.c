// Makes concatenations of as few pieces as can be, since each piece that cannot be written in place is a copy.
#include "passes/pass.h"

// The slice that is `first` and then `second` along the axis, or NULL.
static Node *join_slices(Graph *g, const Node *first, const Node *second, int axis) {
    if (first->op != OP_SLICE || second->op != OP_SLICE || first->in[0] != second->in[0])
        return NULL;
    const Dim *start = first->attrs.slice.start;
    const int64_t *step = first->attrs.slice.step;
    Shape shape = first->shape;
    for (int i = 0; i < shape.rank; i++) {
        Dim expected = i == axis ? dim_add(start[i], dim_times(shape.dims[i], step[i])) : start[i];
        if (second->attrs.slice.step[i] != step[i] || !dim_same(second->attrs.slice.start[i], expected))
            return NULL;
    }
    shape.dims[axis] = dim_add(shape.dims[axis], second->shape.dims[axis]);
    return build_slice(g, first->in[0], start, step, &shape);
}

// The first pieces of some concatenation, as a branch of a tree that holds them all.
typedef struct Prefix {
    struct {
        const struct Prefix *shorter;
        const Node *last;
        int64_t axis;
    } key;
    Node *concat; // that has just these pieces, or NULL
} Prefix;

typedef struct {
    Arena *arena;
    Table *prefixes;
} Seen;

static Prefix *extend(const Seen *seen, const Prefix *shorter, const Node *piece, int axis) {
    const Prefix wanted = {{shorter, piece, axis}};
    Prefix *prefix = table_get(seen->prefixes, &wanted.key, sizeof wanted.key);
    if (!prefix) {
        prefix = arena_copy(seen->arena, &wanted, sizeof wanted);
        table_put(seen->prefixes, &wanted.key, sizeof wanted.key, prefix);
    }
    return prefix;
}

// Neighbouring slices of one tensor become one piece. So do the pieces of an earlier concatenation that this one
// continues, which lets a tensor that grows layer by layer do so in one buffer.
static Node *shorten(Graph *g, Node *node, void *argument) {
    const Seen *seen = argument;
    if (node->op != OP_CONCAT || node->is_constant)
        return node;
    const int axis = node->attrs.axis;
    Node **pieces = NEW_ARRAY(seen->arena, Node *, node->n_in);
    int count = 0;
    Prefix *prefix = NULL;
    for (int i = 0; i < node->n_in; i++) {
        prefix = extend(seen, prefix, node->in[i], axis);
        if (prefix->concat) {
            pieces[0] = prefix->concat;
            count = 1;
            continue;
        }
        Node *joined = count ? join_slices(g, pieces[count - 1], node->in[i], axis) : NULL;
        count += !joined;
        pieces[count - 1] = joined ? joined : node->in[i];
    }
    assert(prefix);
    prefix->concat = count < node->n_in ? build_concat(g, pieces, count, axis) : node;
    return prefix->concat;
}

void pass_concats(Graph *g, const PassContext *context) {
    (void)context;
    Arena *scratch = arena_scratch();
    graph_rewrite(g, shorten, &(Seen){scratch, table_create(scratch)});
    arena_destroy(scratch);
}
