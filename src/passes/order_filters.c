// Puts a convolution's filters in the order in which a shuffle of its result wants them. After a pixel shuffle, the
// channels of one pixel are then neighbours among the sums, and are stored as whole vectors.
#include "passes/pass.h"
#include "passes/shuffle.h"

enum { MAX_MEMBERS = 16 };

// A convolution and the maps after it, whose other operands are per-channel constants. Operands come before their
// users.
typedef struct {
    Node *nodes[MAX_MEMBERS];
    int count, inner_uses;
    bool has_convolution;
} Members;

static int place_of(const Members *members, const Node *node) {
    int place = members->count - 1;
    while (place >= 0 && members->nodes[place] != node)
        place--;
    return place;
}

static bool add_member(Members *members, Node *node, int depth) {
    if (place_of(members, node) >= 0)
        return true;
    if (node->op == OP_CONV) {
        if (members->has_convolution || node->attrs.gemm.groups != 1 || node->attrs.gemm.transposed ||
            !node->in[1]->is_constant)
            return false;
        members->has_convolution = true;
    } else if (node->op != OP_MAP || depth == MAX_MEMBERS) {
        return false;
    }
    for (int i = 0; node->op == OP_MAP && i < node->n_in; i++) {
        if (is_channel_constant(node->in[i]))
            continue;
        members->inner_uses++;
        if (!add_member(members, node->in[i], depth + 1))
            return false;
    }
    if (members->count == MAX_MEMBERS)
        return false;
    members->nodes[members->count++] = node;
    return true;
}

// Whether `last` ends such members, and nothing else uses them.
static bool find_members(Node *last, Members *members) {
    *members = (Members){0};
    if (!add_member(members, last, 0) || !members->has_convolution)
        return false;
    int uses = 0;
    for (int i = 0; i < members->count; i++)
        uses += members->nodes[i]->n_uses;
    return uses == members->inner_uses + 1;
}

// Along the first axis.
static Node *reordered(Graph *g, Node *x, Shuffle filters) {
    filters.pieces[filters.count] = (ShufflePiece){shape_product(&x->shape, 1, x->shape.rank), filters.count};
    filters.count++;
    return build_shuffle(g, x, &filters, &x->shape);
}

static Node *rebuild(Graph *g, const Members *members, const Shuffle *filters) {
    Node *built[MAX_MEMBERS], *last = NULL;
    const Origin *origin = g->origin;
    for (int i = 0; i < members->count; i++) {
        Node *node = members->nodes[i], *in[3] = {node->in[0]};
        g->origin = node->origin;
        for (int j = 0; node->op == OP_MAP && j < node->n_in; j++) {
            Node *operand = node->in[j];
            const int place = place_of(members, operand);
            in[j] = place >= 0 ? built[place]
                    : dim_is(shape_elements(&unbroadcast(operand)->shape), 1)
                        ? operand
                        : reordered(g, build_channel_values(g, operand), *filters);
        }
        last = built[i] = node->op == OP_MAP
                              ? build_map(g, node->attrs.map, node->dtype, in)
                              : build_like(g, node, (Node *[]){in[0], reordered(g, node->in[1], *filters)});
    }
    g->origin = origin;
    return last;
}

static Node *order_filters(Graph *g, Node *node, void *argument) {
    (void)argument;
    if (node->op != OP_TRANSPOSE || node->is_constant)
        return node;
    Shuffle shuffle, filters = {0};
    Node *source = shuffle_source(node, &shuffle);
    for (const Node *between = node->in[0]; source != node && between != source; between = between->in[0])
        if (between->n_uses != 1)
            return node;
    if (shuffle.count < 2 || !shuffle_cut_source(&shuffle, &source->shape) || shuffle.count == MAX_RANK)
        return node;
    const ShufflePiece innermost = shuffle.pieces[shuffle.count - 1];
    Members members;
    if (innermost.source_axis != last_axis(source) || innermost.place == shuffle.count - 1 ||
        !find_members(source, &members))
        return node;
    int first = shuffle.count;
    for (int i = 0; i < shuffle.count; i++)
        first -= shuffle.pieces[i].source_axis == innermost.source_axis;
    for (ShufflePiece *piece = shuffle.pieces; piece < shuffle.pieces + shuffle.count; piece++)
        if (piece->source_axis == innermost.source_axis) {
            filters.pieces[filters.count] = (ShufflePiece){piece->size, piece->place - first};
            piece->place = first + filters.count++;
        }
    return build_shuffle(g, rebuild(g, &members, &filters), &shuffle, &node->shape);
}

void pass_order_filters(Graph *g, const PassContext *context) {
    (void)context;
    graph_dce(g);
    graph_rewrite(g, order_filters, NULL);
}
