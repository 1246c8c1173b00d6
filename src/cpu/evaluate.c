// Computes constants, with the same tactics as run a model.
#include "cpu/cpu.h"

#include "cpu/tactics.h"
#include "fuse/constant.h"

// Less work is over before anyone could cancel it.
enum { LEAST_REPORTED_ELEMENTS = 1 << 20 };

typedef struct {
    Arena *arena;
    Device *device;
} Evaluation;

static size_t byte_size(const Node *node) {
    return (size_t)(shape_elements(&node->shape).constant * dtype_size(node->dtype));
}

// None of the group's inputs may need packing.
static void run_group(const Evaluation *evaluation, const Group *group, void *const *ports) {
    if (group_is_idle(group, NULL))
        return;
    if (group->anchor || shape_elements(&group->domain).constant >= LEAST_REPORTED_ELEMENTS)
        log_progress(evaluation->device->log, "folding constants", 0, 1);
    Arena *arena = arena_create(evaluation->arena);
    Kernel kernel = cpu_choose(arena, evaluation->device, group);
    kernel.tactic->load(&kernel, (Bytes){0});
    uint32_t flags[CALL_FLAGS] = {0};
    const KernelArgs call = {.ports = ports,
                             .workspace = arena_alloc_raw(arena, (size_t)kernel.workspace.constant),
                             .fault = flags,
                             .fault_base = 1};
    kernel.tactic->enqueue(&kernel, &call);
    if (flags[FAULT_FLAG]) {
        const Origin *origin = group->nodes[flags[FAULT_FLAG] - call.fault_base]->origin;
        fail(KILN_BAD_MODEL, "node \"%s\" (%s): a constant index is out of range", origin ? origin->name : "",
             origin ? origin->op_type : "constant");
    }
    arena_destroy(arena);
}

static void *address_in(const Port *port, const void *buffer) {
    return (char *)buffer + port->offset.constant * dtype_size(port->node->dtype);
}

// ---- Constants with anchors: a graph of their own, whose inputs are the stored constants ----

typedef struct {
    Arena *arena;
    Graph *graph;
    Table *copies;
    VEC(const Node *) sources; // of the graph's inputs
} Copier;

static Node *copy_of(const Copier *copier, const Node *node) {
    return node ? table_get(copier->copies, &node, sizeof node) : NULL;
}

static Node *insert_copy(Copier *copier, const Node *node) {
    Graph *graph = copier->graph;
    graph->origin = node->origin;
    Node **in = NEW_ARRAY(copier->arena, Node *, node->n_in);
    for (int i = 0; i < node->n_in; i++)
        in[i] = copy_of(copier, node->in[i]);
    const bool is_stored = node->op == OP_CONSTANT;
    Attrs attrs = is_stored ? (Attrs){.index = graph->inputs.count} : node->attrs;
    Node *copy = graph_insert(graph, is_stored ? OP_INPUT : node->op, node->dtype, &node->shape, in, node->n_in, attrs);
    copy->is_constant = false;
    table_put(copier->copies, &node, sizeof node, copy);
    if (is_stored) {
        VEC_PUSH(copier->arena, &graph->inputs, copy);
        VEC_PUSH(copier->arena, &copier->sources, node);
    }
    copy->results = NEW_ARRAY(copier->arena, Node *, node->n_results);
    copy->n_results = node->n_results;
    for (int i = 0; i < node->n_results; i++)
        copy->results[i] = insert_copy(copier, node->results[i]);
    return copy;
}

static void copy_deferred(Copier *copier, const Node *root) {
    VEC(const Node *) pending = {0};
    VEC_PUSH(copier->arena, &pending, root);
    while (pending.count) {
        const int depth = pending.count;
        const Node *node = pending.items[depth - 1];
        for (int i = 0; i < node->n_in; i++)
            if (node->in[i] && !copy_of(copier, node->in[i]))
                VEC_PUSH(copier->arena, &pending, node->in[i]);
        if (pending.count > depth)
            continue;
        pending.count--;
        if (!copy_of(copier, node))
            insert_copy(copier, node);
    }
    VEC_PUSH(copier->arena, &copier->graph->outputs, copy_of(copier, root));
}

static void *memory_for(Arena *arena, const Copier *copier, const Buffer *buffer, void *out) {
    if (buffer->kind == BUFFER_OUTPUT)
        return out;
    const void *stored = buffer->kind == BUFFER_INPUT ? copier->sources.items[buffer->index]->attrs.data : NULL;
    if (stored && (uintptr_t)stored % BUFFER_ALIGNMENT == 0)
        return (void *)stored;
    void *memory = arena_alloc_raw(arena, byte_size(buffer->node));
    if (stored)
        memcpy(memory, stored, byte_size(buffer->node));
    return memory;
}

static void evaluate_by_schedule(const Evaluation *evaluation, const Node *node, void *out) {
    Arena *arena = evaluation->arena;
    Model *model = model_create(arena, NULL, cpu_evaluate, evaluation->device->threads);
    Copier copier = {arena, graph_create(model), table_create(arena)};
    copy_deferred(&copier, node);
    const Schedule *schedule = schedule_create(copier.graph, FUSE_FOR_THREADS);
    void **buffers = NEW_ARRAY(arena, void *, schedule->buffers.count);
    for (int i = 0; i < schedule->buffers.count; i++)
        buffers[i] = memory_for(arena, &copier, schedule->buffers.items[i], out);
    for (int i = 0; i < schedule->groups.count; i++) {
        const Group *group = schedule->groups.items[i];
        void **ports = NEW_ARRAY(arena, void *, group->n_ports);
        for (int port = 0; port < group->n_ports; port++)
            ports[port] = address_in(&group->ports[port], buffers[group->ports[port].buffer->id]);
        run_group(evaluation, group, ports);
    }
}

void cpu_evaluate(const Node *node, void *out, int threads, const Log *log) {
    if (!byte_size(node))
        return;
    if (node->op == OP_CONSTANT) {
        memcpy(out, node->attrs.data, byte_size(node));
        return;
    }
    Arena *arena = arena_scratch();
    const Evaluation evaluation = {arena, cpu_open(arena, &(DeviceOptions){.threads = threads, .log = log})};
    const Group *group = group_of_constant(arena, node);
    if (group) {
        void **ports = NEW_ARRAY(arena, void *, group->n_ports);
        for (int port = 0; port < group->n_inputs; port++)
            ports[port] = address_in(&group->ports[port], group->ports[port].source->attrs.data);
        ports[group->n_inputs] = out;
        run_group(&evaluation, group, ports);
    } else {
        evaluate_by_schedule(&evaluation, node, out);
    }
    arena_destroy(arena);
}
