// Two products that are added, as at the end of a residual block, are one product over both depths. That saves a
// launch, and writing and reading the first one's result.
#include "cuda/product/problem.h"

const Node *only_user(const Group *group, const Node *node) {
    const Node *user = NULL;
    int uses = 0;
    for (int port = group->n_inputs; port < group->n_ports; port++)
        uses += group->ports[port].node == node;
    for (int i = 0; i < group->n_nodes; i++)
        for (int j = 0; j < group->nodes[i]->n_in; j++)
            if (group->nodes[i]->in[j] == node) {
                user = group->nodes[i];
                uses++;
            }
    return uses == 1 ? user : NULL;
}

// The node that `node` goes into as a plain summand, if it goes nowhere else.
static const Node *next_in_sum(const Group *group, const Node *node) {
    const Node *user = only_user(group, node);
    const bool keeps_value =
        user && (node_is_map(user, MAP_ADD) || node_is_map(user, MAP_COPY) || node_is_map(user, MAP_CAST));
    return keeps_value && dtype_is_float(user->dtype) && dtype_size(user->dtype) > 1 ? user : NULL;
}

static bool meet_in_sum(const Group *group, const Node *a, const Node *b) {
    while (a && b && a != b) {
        const Node **earlier = a->id < b->id ? &a : &b;
        *earlier = next_in_sum(group, *earlier);
    }
    return a && b;
}

static bool is_product(const Node *node) { return node->op == OP_MATMUL || node->op == OP_CONV; }

// Whether all that follows the products works element by element.
static bool only_maps_follow(Arena *arena, const Group *group) {
    bool *follows = NEW_ARRAY(arena, bool, group->n_nodes);
    for (int i = 0; i < group->n_nodes; i++) {
        const Node *node = group->nodes[i];
        for (int j = 0; j < node->n_in; j++)
            follows[i] |= node->in[j] && follows[node->in[j]->id];
        if (follows[i] && node->op != OP_MAP)
            return false;
        follows[i] |= is_product(node);
    }
    for (int port = group->n_inputs; port < group->n_ports; port++)
        if (!follows[group->ports[port].node->id])
            return false;
    return true;
}

bool find_summed_products(const Group *chain, const Node *products[2]) {
    int count = 0;
    for (int i = 0; chain->n_parts == 2 && i < chain->n_nodes && count < 2; i++)
        if (is_product(chain->nodes[i]))
            products[count++] = chain->nodes[i];
    if (count < 2 || !meet_in_sum(chain, products[0], products[1]))
        return false;
    Arena *scratch = arena_scratch();
    const bool fits = only_maps_follow(scratch, chain);
    arena_destroy(scratch);
    return fits && products[0]->in[LEFT]->dtype == products[1]->in[LEFT]->dtype &&
           products[0]->attrs.product.tf32 == products[1]->attrs.product.tf32 &&
           dim_is(product_of(products[0]).batch, 1) && dim_is(product_of(products[1]).batch, 1);
}

static bool is_product_group(const Group *group) { return group->kind == GROUP_MATMUL || group->kind == GROUP_CONV; }

void find_sums_of_products(Device *device, const Schedule *schedule, Chains *chains) {
    if (!gpu_target(device)->has_wgmma)
        return;
    Group **writers = NEW_ARRAY(chains->arena, Group *, schedule->buffers.count);
    for (int i = 0; i < schedule->groups.count; i++) {
        Group *group = schedule->groups.items[i];
        if (!is_product_group(group))
            continue;
        for (int port = 0; port < group->n_inputs; port++) {
            Group *writer = writers[group->ports[port].buffer->id];
            const Node *user = next_in_sum(group, group->ports[port].node), *products[2];
            if (!writer || !user || !shape_same(&writer->domain, &group->domain) ||
                !meet_in_sum(group, user, group->anchor))
                continue;
            Group *chain = schedule_chain(schedule, (Group *[]){writer, group}, 2);
            if (chain && find_summed_products(chain, products))
                VEC_PUSH(chains->arena, &chains->chains, chain);
        }
        if (group->n_ports == group->n_inputs + 1)
            writers[group->ports[group->n_inputs].buffer->id] = group;
    }
}
