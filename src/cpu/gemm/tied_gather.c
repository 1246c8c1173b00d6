// An embedding whose table is also a product's weights reads them as the product has them, so that there is one copy.
#include "cpu/gemm/interleave.h"
#include "cpu/interpreter/loop_nest.h"

// ---- Finding them ----

// A gather and a product may read one table through different OP_DEQUANTIZE nodes.
static int table_id(const Node *weights) {
    return (weights->op == OP_DEQUANTIZE ? weights->in[DEQUANTIZE_CODES] : weights)->id;
}

void cpu_mark_tied_weights(Graph *graph) {
    Arena *scratch = arena_scratch();
    bool *is_multiplied = NEW_ARRAY(scratch, bool, graph->next_id), *is_tied = NEW_ARRAY(scratch, bool, graph->next_id);
    FOR_EACH_NODE (node, graph) {
        if (node->op == OP_MATMUL && !node->is_constant && can_interleave(node->in[1]))
            is_multiplied[table_id(node->in[1])] = true;
    }
    FOR_EACH_NODE (node, graph) {
        if (node->op == OP_GATHER && !node->is_constant && can_interleave(node->in[0]) &&
            is_multiplied[table_id(node->in[0])])
            node->attrs.indexed.is_tied = is_tied[table_id(node->in[0])] = true;
    }
    FOR_EACH_NODE (node, graph) {
        if (node->op == OP_MATMUL && is_tied[table_id(node->in[1])])
            node->attrs.gemm.is_tied = true;
    }
    arena_destroy(scratch);
}

// ---- The tactic ----

static const Node *tied_table(const Group *group) {
    for (int i = 0; group->kind == GROUP_MAP && i < group->n_nodes; i++) {
        const Node *node = group->nodes[i];
        if (node->op == OP_GATHER && node->attrs.indexed.is_tied)
            return node->in[0]->op == OP_INPUT || node->in[0]->op == OP_DEQUANTIZE ? node->in[0] : NULL;
    }
    return NULL;
}

typedef struct {
    LoopNestSpec spec;
    const Kernel *kernel;
} TiedSpec;

static void store_elements(const LoopNestSpec *spec, Formula *formula, const Dim *at) {
    const Kernel *kernel = ((const TiedSpec *)spec)->kernel;
    for (int port = 0; port < spec->group->n_inputs; port++)
        if (kernel->packings[port].size)
            interleave_intercept(formula, kernel, port);
    formula_store_outputs(formula, at, false);
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    (void)device;
    if (tied_table(group))
        propose_time(proposals, 0);
}

static void load(Kernel *kernel, Bytes built) {
    (void)built;
    const Group *group = kernel->group;
    interleave_weights(kernel, tied_table(group));
    const TiedSpec tied = {{group, group->domain, .store = store_elements, .combine = COMBINE_REPLACE}, kernel};
    kernel->state = loop_nest_create(kernel->arena, kernel->device, &tied.spec);
    kernel->workspace = loop_nest_workspace(kernel->state);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) { loop_nest_run(kernel->state, call); }

const Tactic cpu_tied_gather = {
    .name = "gather.tied", .propose = propose, .load = load, .pack = interleave_pack, .enqueue = enqueue};
