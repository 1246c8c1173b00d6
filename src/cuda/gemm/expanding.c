// A product of many rows with packed weights. Its time goes into the arithmetic, so the weights are expanded into the
// workspace, one layer's at a time, and a tactic for plain weights takes them from there.
#include "base/record.h"
#include "cuda/gemm/problem.h"

enum { THREADS = 256, TURNS = 4, FEWEST_ROWS = 16, MOST_PORTS = 512 };
// The config is the inner tactic's, with that one's number in a parameter that none of them uses.
enum { INNER_PARAMETER = CONFIG_PARAMETERS - 1 };

static const Tactic *const inner_tactics[] = {&cuda_gemm_wgmma, &cuda_gemm_mma, &cuda_gemm_simt};

typedef struct {
    GpuFunction *expand;
    int64_t blocks;
    int port;
    Dim inner_workspace_at;
    Kernel *inner;
} ExpandingState;

static const Tactic *inner_of(const Config *config) { return inner_tactics[config->parameters[INNER_PARAMETER]]; }

// The group, with the expanded weights as an input in the place of their codes.
static Group *plain_group(Arena *arena, const Group *group, int port) {
    Group *plain = arena_copy(arena, group, sizeof *group);
    plain->nodes = NEW_ARRAY(arena, Node *, group->n_nodes);
    for (int i = 0; i < group->n_nodes; i++) {
        Node *node = plain->nodes[i] = arena_copy(arena, group->nodes[i], sizeof(Node));
        node->in = NEW_ARRAY(arena, Node *, node->n_in);
        for (int j = 0; j < node->n_in; j++)
            node->in[j] = plain->nodes[group->nodes[i]->in[j]->id];
    }
    plain->anchor = plain->nodes[group->anchor->id];
    plain->ports = arena_copy(arena, group->ports, (size_t)group->n_ports * sizeof(Port));
    for (Port *copy = plain->ports; copy < plain->ports + plain->n_ports; copy++)
        copy->node = plain->nodes[copy->node->id];
    Node *weights = plain->anchor->in[SIDE_B];
    weights->op = OP_INPUT;
    weights->attrs = (Attrs){.index = port};
    weights->n_in = 0;
    plain->ports[port] = (Port){.node = weights, .alignment = BUFFER_ALIGNMENT};
    shape_dense_strides(&weights->shape, plain->ports[port].strides);
    return plain;
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    PackedWeights packed;
    if (!gemm_packed_weights(group, &packed) || dim_typical(gemm_of(group->anchor).m) < FEWEST_ROWS ||
        group->ports[packed.codes].node->n_uses > 1 || group->anchor->in[SIDE_B]->n_uses > 1)
        return;
    const double bytes = typical_bytes(group->anchor->in[SIDE_B]);
    if (bytes > (double)proposals->workspace_limit)
        return;
    const Group *plain = plain_group(proposals->arena, group, packed.codes);
    const int first = proposals->configs.count;
    for (int i = 0; i < COUNT(inner_tactics) && proposals->configs.count == first; i++) {
        Proposals inner = {proposals->arena, proposals->workspace_limit};
        inner_tactics[i]->propose(device, plain, &inner);
        for (Config *config = inner.configs.items; config < inner.configs.items + inner.configs.count; config++) {
            config->parameters[INNER_PARAMETER] = i;
            config->estimate_us += LAUNCH_US + bytes / gpu_target(device)->bytes_per_us;
            VEC_PUSH(proposals->arena, &proposals->configs, *config);
        }
    }
}

static int piece_width(const Node *weights) {
    return dividing_width(weights->shape.dims[1], VECTOR_BYTES / dtype_size(weights->dtype));
}

static Bytes build_expansion(Device *device, const Group *group, Arena *arena) {
    const Node *weights = group->anchor->in[SIDE_B];
    const int width = piece_width(weights);
    const Dim pieces = dim_div(shape_elements(&weights->shape), dim_of(width));
    const Dim in_row = dim_div(weights->shape.dims[1], dim_of(width));
    Prelude prelude = prelude_create(arena, group);
    Formula *formula = formula_create(arena, group);
    const Dim piece = formula_variable(formula, "piece", pieces);
    for (int i = 0; i < width; i++) {
        const Dim at[] = {dim_div(piece, in_row), dim_plus(dim_times(dim_mod(piece, in_row), width), i)};
        formula_store_local(formula, weights, dim_plus(dim_times(piece, width), i),
                            formula_value(formula, weights, at));
    }
    prelude_formula_staged(&prelude, "expand_piece", "Index piece, char *local", "", formula);
    prelude_int(&prelude, "THREADS", THREADS);
    prelude_int(&prelude, "TURNS", TURNS);
    prelude_dim(&prelude, "PIECES", pieces);
    return gpu_compile(device, arena, "gemm/expanding.cu", prelude.text.data);
}

static Bytes build(Device *device, const Group *group, const Config *config, Arena *arena) {
    PackedWeights packed;
    gemm_packed_weights(group, &packed);
    Text both = text_create(arena);
    record_put_bytes(&both, build_expansion(device, group, arena));
    record_put_bytes(&both, inner_of(config)->build(device, plain_group(arena, group, packed.codes), config, arena));
    return record_bytes_of(&both);
}

static void load(Kernel *kernel, Bytes built) {
    const Node *weights = kernel->group->anchor->in[SIDE_B];
    const int64_t elements = shape_elements(&weights->shape).constant;
    PackedWeights packed;
    gemm_packed_weights(kernel->group, &packed);
    ExpandingState *state = kernel->state = NEW(kernel->arena, ExpandingState);
    state->expand = gpu_function(gpu_load(kernel, record_bytes(&built)), "expand", 0);
    state->blocks = divide_up(elements / piece_width(weights), (int64_t)THREADS * TURNS);
    state->port = packed.codes;
    state->inner = kernel_load(kernel->arena, kernel->device, plain_group(kernel->arena, kernel->group, packed.codes),
                               inner_of(&kernel->config), &kernel->config, record_bytes(&built));
    workspace_take(&kernel->workspace, dim_of(elements * dtype_size(weights->dtype)));
    state->inner_workspace_at = workspace_take(&kernel->workspace, state->inner->workspace);
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const ExpandingState *state = kernel->state;
    gpu_launch(kernel, call, state->expand, (GpuGrid){{state->blocks}, THREADS}, NULL, 0);
    void *ports[MOST_PORTS]; // the launch has refused more
    memcpy((void *)ports, (const void *)call->ports, (size_t)kernel->group->n_ports * sizeof *ports);
    ports[state->port] = call->workspace;
    KernelArgs inner = *call;
    inner.ports = ports;
    inner.workspace = workspace_at(call, state->inner_workspace_at);
    state->inner->tactic->enqueue(state->inner, &inner);
}

static void describe(const Config *config, Text *text) {
    text_format(text, "then %s, ", inner_of(config)->name);
    inner_of(config)->describe(config, text);
}

const Tactic cuda_gemm_expanding = {.name = "gemm.expanding",
                                    .propose = propose,
                                    .build = build,
                                    .load = load,
                                    .enqueue = enqueue,
                                    .describe = describe};
