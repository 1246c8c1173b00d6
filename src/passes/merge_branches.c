// Turns a sum of convolutions of one input into one convolution with the sum of their weights. Networks such as RepVGG
// and MobileOne are trained with such branches, and often exported with them.
#include "ir/magnitude.h"
#include "passes/pass.h"

enum { MAX_TERMS = 12 };

typedef struct {
    Node *terms[MAX_TERMS];
    int count;
} Sum;

static bool is_float_sum(const Node *node) {
    return node_is_map(node, MAP_ADD) && !node->is_constant && node->dtype == KILN_FLOAT32 &&
           node->in[0]->dtype == KILN_FLOAT32 && node->in[1]->dtype == KILN_FLOAT32 && node->in[0] != node->in[1];
}

static Sum terms_of(Node *node) {
    Sum sum = {{node->in[0], node->in[1]}, 2};
    for (int i = 0; i < sum.count && sum.count < MAX_TERMS;) {
        const Node *term = sum.terms[i];
        if (is_float_sum(term) && term->n_uses <= 1) {
            sum.terms[i] = term->in[0];
            sum.terms[sum.count++] = term->in[1];
        } else {
            i++;
        }
    }
    return sum;
}

static bool is_branch(const Node *node) {
    return node->op == OP_CONV && node->n_uses <= 1 && !node->attrs.gemm.transposed && node->in[1]->is_constant &&
           !node->in[1]->is_refittable && node->in[1]->dtype == KILN_FLOAT32;
}

// Whether every tap of `inner` is one of `outer`. Then no zero that pads its weights meets a pixel that the sum would
// not have read, which might be NaN. Sets that padding.
static bool lies_within(const Node *inner, const Node *outer, Dim *before, Dim *after) {
    if (inner->in[0] != outer->in[0] || inner->attrs.gemm.groups != outer->attrs.gemm.groups)
        return false;
    const Window *small = inner->attrs.gemm.window, *large = outer->attrs.gemm.window;
    for (int axis = 0; axis < large->rank; axis++) {
        const Dim distance = dim_sub(large->before[axis], small->before[axis]);
        const int64_t dilation = large->dilation[axis], first = distance.constant / dilation;
        const int64_t rest = large->size[axis] - small->size[axis] - first;
        if (small->stride[axis] != large->stride[axis] ||
            (small->size[axis] > 1 && small->dilation[axis] != dilation) || !dim_is(distance, first * dilation) ||
            first < 0 || rest < 0)
            return false;
        before[1 + axis] = dim_of(first);
        after[1 + axis] = dim_of(rest);
    }
    return true;
}

// NULL if they are not such branches.
static Node *merge_pair(Graph *g, const PassContext *context, const Node *inner, const Node *outer) {
    Dim before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    if (!is_branch(inner) || !is_branch(outer) || !lies_within(inner, outer, before, after) ||
        node_precision(context, inner) != node_precision(context, outer) || !is_movable_addend(g, inner->in[1]) ||
        !is_movable_addend(g, outer->in[1]))
        return NULL;
    const Origin *of_sum = g->origin;
    g->origin = outer->origin;
    Node *padded = build_pad(g, inner->in[1], before, after, build_float(g, KILN_FLOAT32, 0));
    Node *merged = build_like(g, outer, (Node *[]){outer->in[0], build_add(g, outer->in[1], padded)});
    g->origin = of_sum;
    return merged;
}

// Returns whether it found two. Their sum becomes the first term, so that it takes the others in its epilogue.
static bool merge_two_terms(Graph *g, const PassContext *context, Sum *sum) {
    for (int i = 0; i < sum->count; i++) {
        for (int j = 0; j < sum->count; j++) {
            Node *merged = i == j ? NULL : merge_pair(g, context, sum->terms[i], sum->terms[j]);
            if (!merged)
                continue;
            Sum shorter = {{merged}, 1};
            for (int k = 0; k < sum->count; k++)
                if (k != i && k != j)
                    shorter.terms[shorter.count++] = sum->terms[k];
            *sum = shorter;
            return true;
        }
    }
    return false;
}

static Node *merge_branches(Graph *g, Node *node, void *context) {
    if (!is_float_sum(node))
        return node;
    Sum sum = terms_of(node);
    const int count = sum.count;
    while (merge_two_terms(g, context, &sum))
        continue;
    if (sum.count == count)
        return node;
    Node *y = sum.terms[0], *bias = NULL;
    for (int i = 1; i < sum.count; i++) {
        Node *term = sum.terms[i];
        if (term->is_constant && !is_movable_addend(g, unbroadcast(term)))
            return node;
        if (is_channel_constant(term))
            bias = bias ? build_add(g, bias, build_channel_values(g, term)) : build_channel_values(g, term);
    }
    y = bias ? build_add(g, y, bias) : y;
    for (int i = 1; i < sum.count; i++)
        y = is_channel_constant(sum.terms[i]) ? y : build_add(g, y, sum.terms[i]);
    return y;
}

void pass_merge_branches(Graph *g, const PassContext *context) { graph_rewrite(g, merge_branches, (void *)context); }
