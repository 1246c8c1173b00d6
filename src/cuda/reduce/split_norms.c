// Divides a large norm over pixels into its statistics and a map that applies them. It passes through memory three
// times either way, but then the convolutions on both sides can each take over one half: see cuda/conv/halo_chains.h.
#include "cuda/tactics.h"
#include "ir/build.h"

// A tensor of less than this share of the L2 cache is normed faster by one kernel.
enum { CACHE_SHARE = 6, MOST_STEPS = 8 };

// The reduction that maps of one tensor lead to a broadcast from; or NULL.
static const Node *reduction_under(const Node *broadcast) {
    const Node *node = broadcast->op == OP_BROADCAST ? broadcast->in[0] : NULL;
    for (int steps = 0; node && node->op == OP_MAP && steps < MOST_STEPS; steps++)
        node = node->in[node->n_in > 1 && node->in[0]->is_constant];
    return node && node->op == OP_REDUCE ? node : NULL;
}

static Node *handed_on(Graph *g, Node *broadcast) {
    Node *statistic = broadcast->in[0];
    Node *copy = graph_insert(g, OP_MAP, statistic->dtype, &statistic->shape, &statistic, 1, (Attrs){.map = MAP_COPY});
    copy->is_statistic = true;
    return build_broadcast(g, copy, &broadcast->shape);
}

// Whether kept axes lie within reduced ones, as channels do within pixels.
static bool is_over_pixels(const Node *sum) {
    int axis = sum->shape.rank - 1;
    while (axis >= 0 && sum->attrs.reduce.axes >> axis & 1)
        axis--;
    return axis > 0 && sum->attrs.reduce.axes & ((1U << axis) - 1);
}

static Node *split_norm(Graph *g, Node *node, void *target) {
    if ((!node_is_map(node, MAP_MUL) && !node_is_map(node, MAP_DIV)) || !node_is_map(node->in[0], MAP_SUB))
        return node;
    Node *centered = node->in[0], *x = centered->in[0];
    const Node *sum = reduction_under(centered->in[1]), *squares = reduction_under(node->in[1]);
    if (!sum || !squares || sum->in[0] != x || !node_is_map(squares->in[0], MAP_MUL) ||
        squares->in[0]->in[0] != centered || !is_over_pixels(sum) || dtype_size(x->dtype) != 2 ||
        typical_bytes(x) * CACHE_SHARE < (double)((const GpuTarget *)target)->l2_bytes)
        return node;
    Node *again = build_like(g, centered, (Node *[]){x, handed_on(g, centered->in[1])});
    return build_like(g, node, (Node *[]){again, handed_on(g, node->in[1])});
}

void cuda_split_norms(const GpuTarget *target, Graph *graph) {
    if (target_has(target, GPU_WGMMA))
        graph_rewrite(graph, split_norm, (void *)target);
}
