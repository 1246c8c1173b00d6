#include "cuda/gemm/gemm_chains.h"

#include "cuda/gemm/trailers.h"

enum { MAX_GEMMS = MAX_LAYERS + 1 };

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
    if (!keeps_value || dtype_is_float(user->dtype) != dtype_is_float(node->dtype))
        return NULL;
    return (dtype_is_float(user->dtype) ? dtype_size(user->dtype) > 1 : user->dtype == node->dtype) ? user : NULL;
}

static bool meet_in_sum(const Group *group, const Node *a, const Node *b) {
    while (a && b && a != b) {
        const Node **earlier = a->id < b->id ? &a : &b;
        *earlier = next_in_sum(group, *earlier);
    }
    return a && b;
}

// ---- Reading a chain ----

typedef struct {
    const Group *group;
    const Node *gemms[MAX_GEMMS];
    int n_gemms;
    unsigned *follows;   // by node: a bit for each product that it is computed from, with no other product between
    bool *is_transposed; // by node: since those products
} Reading;

// Fails unless each element that follows a product comes from one of its elements, and in order if it feeds another.
static bool find_gemms(Reading *reading) {
    for (int i = 0; i < reading->group->n_nodes; i++) {
        const Node *node = reading->group->nodes[i];
        if (op_has(node->op, IS_GEMM)) {
            if (reading->n_gemms == MAX_GEMMS || reading->follows[node->in[SIDE_B]->id] ||
                reading->is_transposed[node->in[SIDE_A]->id] || !dim_is(gemm_of(node).batch, 1))
                return false;
            reading->follows[i] = 1U << reading->n_gemms;
            reading->gemms[reading->n_gemms++] = node;
            continue;
        }
        for (int j = 0; j < node->n_in && node->in[j]; j++) {
            reading->follows[i] |= reading->follows[node->in[j]->id];
            reading->is_transposed[i] |= reading->is_transposed[node->in[j]->id];
        }
        reading->is_transposed[i] |= reading->follows[i] && node->op == OP_TRANSPOSE;
        if (reading->follows[i] && node->op != OP_MAP && node->op != OP_RESHAPE && node->op != OP_TRANSPOSE)
            return false;
    }
    return reading->n_gemms == reading->group->n_parts;
}

static const Node *find_partner(const Reading *reading, const Node *gemm) {
    for (int i = 0; i < reading->n_gemms; i++) {
        const Node *other = reading->gemms[i];
        if (other != gemm && other->in[SIDE_A]->dtype == gemm->in[SIDE_A]->dtype &&
            other->attrs.gemm.tf32 == gemm->attrs.gemm.tf32 && meet_in_sum(reading->group, gemm, other))
            return other;
    }
    return NULL;
}

// Whether no node mixes this layer with another, and every output comes from some layer.
static bool stays_apart(const Reading *reading, unsigned own) {
    const Group *group = reading->group;
    for (int i = 0; i < group->n_nodes; i++)
        if (reading->follows[i] & own && reading->follows[i] & ~own)
            return false;
    for (int port = group->n_inputs; port < group->n_ports; port++)
        if (!reading->follows[group->ports[port].node->id])
            return false;
    return true;
}

static bool can_feed(const GemmProblem *from, const GemmProblem *to) {
    return gemm_is_pointwise(to->gemm.node) && dim_same(from->gemm.m, to->gemm.m) && dim_same(from->gemm.n, to->gemm.k);
}

static int read_layers(const Reading *reading, GemmProblem *layers) {
    const unsigned *follows = reading->follows;
    int count = 0;
    unsigned previous = 0;
    for (int i = 0; i < reading->n_gemms; i++) {
        const Node *gemm = reading->gemms[i], *addend = find_partner(reading, gemm);
        if (addend && addend->id > gemm->id)
            continue;
        if (addend && follows[addend->in[SIDE_A]->id]) {
            gemm = addend;
            addend = reading->gemms[i];
        }
        if (count == MAX_LAYERS || follows[gemm->in[SIDE_A]->id] != previous ||
            (addend && follows[addend->in[SIDE_A]->id]))
            return 0;
        GemmProblem *layer = &layers[count++];
        *layer = problem_create(reading->group, gemm, addend);
        if (previous)
            layer[-1].held = gemm->in[SIDE_A];
        if (previous && !can_feed(layer - 1, layer))
            return 0;
        previous = follows[gemm->id] | (addend ? follows[addend->id] : 0);
        if (!stays_apart(reading, previous))
            return 0;
    }
    return count;
}

int chain_layers(const Group *chain, GemmProblem layers[MAX_LAYERS]) {
    if (chain->kind != GROUP_CHAIN)
        return 0;
    Arena *scratch = arena_scratch();
    Reading reading = {chain, .follows = NEW_ARRAY(scratch, unsigned, chain->n_nodes),
                       NEW_ARRAY(scratch, bool, chain->n_nodes)};
    const int count = find_gemms(&reading) ? read_layers(&reading, layers) : 0;
    arena_destroy(scratch);
    return count;
}

bool layer_of(const Group *group, GemmProblem *layer) {
    GemmProblem layers[MAX_LAYERS];
    if (chain_layers(group, layers) != 1)
        return problem_of(group, layer) || problem_with_trailers(group, layer);
    *layer = layers[0];
    return true;
}

// ---- Finding them ----

// A group's neighbours, as places in the schedule, or -1.
typedef struct {
    int source, summand; // the product groups that make its operand A, and something that it adds to its sums
    int reader;          // a narrow pointwise product of its result
} Links;

static bool is_narrow(const Group *group) { return dim_upper_bound(gemm_of(group->anchor).n) <= MAX_HELD_COLUMNS; }

// Whether the group's one output is its product, with at most something added.
static bool ends_in_summand(const Group *group) {
    const Node *node = group->anchor;
    while (next_in_sum(group, node))
        node = next_in_sum(group, node);
    return group->n_ports == group->n_inputs + 1 && group->ports[group->n_inputs].node == node;
}

static Links *link_gemms(Arena *arena, const Schedule *schedule) {
    Links *links = NEW_ARRAY(arena, Links, schedule->groups.count);
    int *writers = NEW_ARRAY(arena, int, schedule->buffers.count); // one more than their places
    for (int i = 0; i < schedule->groups.count; i++) {
        const Group *group = schedule->groups.items[i];
        links[i] = (Links){-1, -1, -1};
        if (!group_is_gemm(group) || group_is_packed_gemm(group))
            continue;
        StridedView a;
        if (gemm_is_pointwise(group->anchor) && group_operand(group, group->anchor->in[SIDE_A], &a))
            links[i].source = writers[group->ports[a.port].buffer->id] - 1;
        if (links[i].source >= 0 && is_narrow(group) && links[links[i].source].reader < 0)
            links[links[i].source].reader = i;
        for (int port = 0; port < group->n_inputs; port++) {
            const int writer = writers[group->ports[port].buffer->id] - 1;
            if (writer >= 0 && meet_in_sum(group, group->ports[port].node, group->anchor) &&
                ends_in_summand(schedule->groups.items[writer]))
                links[i].summand = writer;
        }
        for (int port = group->n_inputs; port < group->n_ports; port++)
            writers[group->ports[port].buffer->id] = i + 1;
    }
    return links;
}

// Adds the chain of the groups at these places, of which some may be -1, if it has that many layers.
static void add_chain(const Schedule *schedule, const int places[MAX_GEMMS], int n_layers, Chains *chains) {
    Group *parts[MAX_GEMMS];
    int count = 0;
    for (int i = 0; i < MAX_GEMMS; i++)
        if (places[i] >= 0)
            parts[count++] = schedule->groups.items[places[i]];
    Group *chain = schedule_chain(schedule, parts, count);
    GemmProblem layers[MAX_LAYERS];
    if (chain && chain_layers(chain, layers) == n_layers)
        VEC_PUSH(chains->arena, &chains->chains, chain);
}

void find_sums_of_gemms(const Schedule *schedule, Chains *chains) {
    const Links *links = link_gemms(chains->arena, schedule);
    for (int i = 0; i < schedule->groups.count; i++)
        if (links[i].summand >= 0)
            add_chain(schedule, (int[]){links[i].summand, i, -1, -1}, 1, chains);
}

// Tries each way to put narrow layers around the one that ends with the group at `last`.
static void add_back_to_back(const Schedule *schedule, const Links *links, int last, Chains *chains) {
    const int summand = links[last].summand;
    Group *const *groups = schedule->groups.items;
    const int source = links[summand >= 0 && links[summand].source >= 0 ? summand : last].source,
              reader = links[last].reader;
    if (source < 0 && reader < 0)
        return;
    const int64_t columns = dim_typical(gemm_of(groups[last]->anchor).n);
    const bool has_head =
        source >= 0 && is_narrow(groups[source]) && dim_typical(gemm_of(groups[source]->anchor).n) <= columns;
    const bool has_tail = reader >= 0 && dim_typical(gemm_of(groups[reader]->anchor).n) < columns;
    const int first = has_head && summand >= 0 && summand < source ? summand : source,
              second = first == source ? summand : source;
    if (has_head)
        add_chain(schedule, (int[]){first, second, last, -1}, 2, chains);
    if (has_tail)
        add_chain(schedule, (int[]){-1, summand, last, reader}, 2, chains);
    if (has_head && has_tail)
        add_chain(schedule, (int[]){first, second, last, reader}, 3, chains);
}

void find_back_to_back_gemms(Device *device, const Schedule *schedule, Chains *chains) {
    if (!target_has(gpu_target(device), GPU_ASYNC_COPY))
        return;
    const Links *links = link_gemms(chains->arena, schedule);
    for (int i = 0; i < schedule->groups.count; i++)
        add_back_to_back(schedule, links, i, chains);
}
