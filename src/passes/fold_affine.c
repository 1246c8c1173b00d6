// Folds the per-channel scales and shifts after a product, such as a batch norm, into its weights and one bias.
// The new weights are recipes, so nothing is computed until they are loaded.
#include "passes/pass.h"

// base * scale + shift. The two are vectors in the compute type, or NULL.
typedef struct {
    Node *base, *scale, *shift;
} Affine;

// The operand of `node` that a per-channel constant is applied to, or NULL.
static Node *operand_of(Node *node, MapOp map, Node **constant) {
    bool commutes = map == MAP_ADD || map == MAP_MUL;
    for (int i = 0; node_is_map(node, map) && i <= commutes; i++)
        if (is_channel_constant(node->in[1 - i]) && node->in[i]->n_uses <= 1) {
            *constant = node->in[1 - i];
            return node->in[i];
        }
    return NULL;
}

static Node *wide_vector(Graph *g, Node *constant) {
    return constant ? build_cast(g, build_channel_values(g, constant), dtype_compute(constant->dtype)) : NULL;
}

// Reads what this pass has already made of the nodes up to `node`.
static bool read_affine(Graph *g, Node *node, Affine *affine) {
    Node *scale = NULL, *shift = NULL, *operand = operand_of(node, MAP_ADD, &shift);
    node = operand ? operand : node;
    operand = operand_of(node, MAP_MUL, &scale);
    node = operand ? operand : node;
    if (!node_is_product(node_is_map(node, MAP_CAST) ? node->in[0] : node))
        return false;
    *affine = (Affine){node, wide_vector(g, scale), wide_vector(g, shift)};
    return true;
}

static bool weights_take_scale(const Node *product) {
    return node_is_product(product) && product->n_uses <= 1 && product->in[1]->is_constant &&
           dtype_is_float(product->in[1]->dtype) && dtype_size(product->in[1]->dtype) > 1 &&
           (product->op == OP_CONV || product->shape.rank == 2);
}

static Node *build_affine(Graph *g, const Affine *affine, DType dtype) {
    Node *y = affine->base;
    if (affine->scale && weights_take_scale(y)) {
        Node *weights = y->in[1];
        Node *per_filter = build_unsqueeze(g, affine->scale, ((1U << weights->shape.rank) - 1) & ~1U);
        const Origin *origin = g->origin;
        g->origin = y->origin;
        y = build_like(g, y,
                       (Node *[]){y->in[0], build_map(g, MAP_MUL, weights->dtype, (Node *[]){weights, per_filter})});
        g->origin = origin;
    } else if (affine->scale) {
        y = build_map(g, MAP_MUL, dtype, (Node *[]){y, affine->scale});
    }
    return build_cast(g, affine->shift ? build_map(g, MAP_ADD, dtype, (Node *[]){y, affine->shift}) : y, dtype);
}

static Node *fold_affine(Graph *g, Node *node, void *argument) {
    (void)argument;
    if (node->op != OP_MAP || node->is_constant || !dtype_is_float(node->dtype))
        return node;
    MapOp map = node->attrs.map;
    bool scales = map == MAP_MUL || map == MAP_DIV;
    Node *constant = NULL,
         *operand = scales || map == MAP_ADD || map == MAP_SUB ? operand_of(node, map, &constant) : NULL;
    Affine affine;
    if (!operand || !read_affine(g, operand, &affine))
        return node;
    constant = wide_vector(g, constant);
    if (scales)
        affine.scale = build_binary(g, map, affine.scale ? affine.scale : build_float(g, node->dtype, 1), constant);
    if (affine.shift || !scales)
        affine.shift = build_binary(g, map, affine.shift ? affine.shift : build_float(g, node->dtype, 0), constant);
    return build_affine(g, &affine, node->dtype);
}

void pass_fold_affine(Graph *g, const PassContext *context) {
    (void)context;
    graph_rewrite(g, fold_affine, NULL);
}
