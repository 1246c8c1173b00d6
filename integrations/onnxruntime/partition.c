// Every node starts as Kiln's. Those that it refuses go back to the host, which may split a part in two and so change
// what Kiln knows of the values between them. That repeats until each part is a model that Kiln can read.
#include "partition.h"

#include "context_model.h"
#include "translate.h"

#include <limits.h>
#include <string.h>

typedef struct Step Step;

// A value that a node reads or makes.
typedef struct {
    const OrtValueInfo *info;
    Step *producer;   // NULL unless a node of this graph makes it
    bool is_constant; // an initializer
    bool is_passable; // the host and Kiln can hand it to each other
    bool is_output;   // of the graph
    bool leaves_its_part;
} Edge;

typedef struct {
    Edge **items;
    size_t count;
} Edges;

struct Step {
    const OrtNode *node;
    Edges reads, makes;
    bool is_claimed;
    bool is_constant; // it is claimed, and follows from initializers alone
    // The claimed nodes of one stage are a part. The host's nodes of that stage run before it.
    int stage;
};

typedef struct {
    const OrtGraph *graph;
    const Settings *settings;
    Step *steps, *end;
    Table *edges;
    int n_stages;
    bool has_changed;
} Partition;

static void leave_to_host(Partition *partition, Step *step, const char *reason) {
    if (!step->is_claimed)
        return;
    step->is_claimed = false;
    partition->has_changed = true;
    host_log(partition->settings->logger, ORT_LOGGING_LEVEL_INFO, "\"%s\" (%s) is left to ONNX Runtime: %s",
             node_name(step->node), node_op_type(step->node), reason);
}

// Takes over the status, and keeps it until the innermost CATCH ends.
static const char *reason_of(kiln_status status) {
    defer((void (*)(void *))kiln_status_free, status);
    return kiln_status_message(status);
}

// ---- Reading the graph ----

// The host packs elements that are narrower than a byte, and Kiln does not.
static bool is_passable(kiln_dtype dtype) {
    return dtype && dtype != KILN_UINT4 && dtype != KILN_INT4 && dtype != KILN_FLOAT4_E2M1 && dtype != KILN_UINT2 &&
           dtype != KILN_INT2;
}

static void add_edges(Partition *partition, Edges *edges, Values values, Step *producer) {
    for (size_t i = 0; i < values.count; i++) {
        const OrtValueInfo *info = values.items[i];
        const char *name = value_name(info);
        if (!*name)
            continue;
        Edge *edge = table_get_string(partition->edges, name);
        if (!edge) {
            edge = SCRATCH(Edge, 1);
            *edge = (Edge){info, producer, value_is_constant(info), is_passable(value_type(info).dtype)};
            check(ort.ValueInfo_IsGraphOutput(info, &edge->is_output));
            table_put_string(partition->edges, name, edge);
        }
        edges->items[edges->count++] = edge;
    }
}

static bool is_assigned(const OrtNode *node) {
    const char *provider;
    check(ort.Node_GetEpName(node, &provider));
    return provider && *provider;
}

static bool can_claim_bodies(void) { return ort.version >= VERSION_WITH_CAPTURES; }

static void read_step(Partition *partition, Step *step, const OrtNode *node) {
    const Values inputs = node_inputs(node), captures = node_captures(node), outputs = node_outputs(node);
    *step = (Step){node, {SCRATCH(Edge *, inputs.count + captures.count)}, {SCRATCH(Edge *, outputs.count)}};
    add_edges(partition, &step->reads, inputs, NULL);
    add_edges(partition, &step->reads, captures, NULL);
    add_edges(partition, &step->makes, outputs, step);
    step->is_claimed = !is_assigned(node) && !is_context_node(node);
    if (captures.count && !can_claim_bodies())
        leave_to_host(partition, step, "this version of it cannot hand over a body that reads values from outside");
}

// ---- Stages ----

static bool is_in_part(const Step *step, int stage) { return step && step->is_claimed && step->stage == stage; }

// The host's node must wait for the whole part that it reads from.
static int stages_between(const Step *producer, const Step *consumer) {
    return producer->is_claimed && !consumer->is_claimed;
}

static void assign_earliest_stages(Partition *partition) {
    partition->n_stages = 0;
    for (Step *step = partition->steps; step < partition->end; step++) {
        step->stage = 0;
        step->is_constant = step->is_claimed;
        for (size_t i = 0; i < step->reads.count; i++) {
            const Edge *edge = step->reads.items[i];
            const Step *producer = edge->producer;
            step->is_constant &= producer ? producer->is_constant : edge->is_constant;
            if (producer && producer->stage + stages_between(producer, step) > step->stage)
                step->stage = producer->stage + stages_between(producer, step);
        }
        if (step->stage >= partition->n_stages)
            partition->n_stages = step->stage + 1;
    }
}

// Quantised weights, for example, belong in the part that uses them, where they are constants and not inputs.
static void delay_constants(Partition *partition) {
    for (Step *step = partition->steps; step < partition->end; step++)
        if (step->is_constant)
            step->stage = INT_MAX;
    for (Step *step = partition->end; step-- > partition->steps;) {
        if (step->stage == INT_MAX)
            step->stage = 0;
        for (size_t i = 0; i < step->reads.count; i++) {
            Step *producer = step->reads.items[i]->producer;
            if (producer && producer->is_constant && step->stage - stages_between(producer, step) < producer->stage)
                producer->stage = step->stage - stages_between(producer, step);
        }
    }
}

static void refuse_edge(Partition *partition, Step *step, const Edge *edge) {
    if (step && step->is_claimed)
        leave_to_host(
            partition, step,
            scratch_text("\"%s\" is not a tensor that the two can hand to each other", value_name(edge->info)));
}

static void mark_crossings(Partition *partition, Step *step) {
    for (size_t i = 0; i < step->makes.count; i++) {
        Edge *edge = step->makes.items[i];
        edge->leaves_its_part = edge->is_output;
        if (edge->is_output && !edge->is_passable)
            refuse_edge(partition, step, edge);
    }
    for (size_t i = 0; i < step->reads.count; i++) {
        Edge *edge = step->reads.items[i];
        if (edge->is_constant || (step->is_claimed && is_in_part(edge->producer, step->stage)))
            continue;
        edge->leaves_its_part = true;
        if (!edge->is_passable) {
            refuse_edge(partition, step, edge);
            refuse_edge(partition, edge->producer, edge);
        }
    }
}

// ---- Asking Kiln ----

static Nodes part_nodes(const Partition *partition, int stage) {
    Nodes nodes = {SCRATCH(const OrtNode *, (size_t)(partition->end - partition->steps))};
    for (const Step *step = partition->steps; step < partition->end; step++)
        if (is_in_part(step, stage))
            nodes.items[nodes.count++] = step->node;
    return nodes;
}

static Values part_outputs(const Partition *partition, int stage) {
    size_t room = 0;
    for (const Step *step = partition->steps; step < partition->end; step++)
        room += step->makes.count;
    Values outputs = {SCRATCH(const OrtValueInfo *, room)};
    for (const Step *step = partition->steps; step < partition->end; step++)
        for (size_t i = 0; i < step->makes.count && is_in_part(step, stage); i++)
            if (step->makes.items[i]->leaves_its_part)
                outputs.items[outputs.count++] = step->makes.items[i]->info;
    return outputs;
}

// Fails unless Kiln can read these nodes as a model. Returns false if that cannot be known before a run.
static bool check_model(const OrtGraph *graph, const Settings *settings, Nodes nodes, Values outputs) {
    Translation *translation = translation_create(graph, settings, KILN_BORROW);
    for (size_t i = 0; i < nodes.count; i++)
        translate_node(translation, nodes.items[i]);
    translation_set_outputs(translation, outputs);
    if (translation->lacks_ranks)
        return false;
    kiln_options *options = settings_options(settings, translation->network);
    require_success(kiln_options_set(options, "interface-only", "1"));
    kiln_engine *engine;
    require_success(kiln_network_build(translation->network, options, &engine));
    kiln_engine_destroy(engine);
    return true;
}

// Kiln must know the length of a list of sizes or axes, and that of the part's own inputs is all that a run tells it.
static bool may_be_list_of_unknown_length(const Edge *edge, int stage) {
    const ValueType type = value_type(edge->info);
    return is_in_part(edge->producer, stage) && type.dtype == KILN_INT64 &&
           (type.rank < 0 || (type.rank == 1 && type.shape[0] < 0));
}

// Kiln sees such a node only at the first run, when it is too late to give it back. So none is claimed that may fail.
static void check_rankless_node(const Settings *settings, const Step *step) {
    bool is_risky = settings->writes_context_model || node_has_bodies(step->node);
    for (size_t i = 1; i < step->reads.count; i++)
        is_risky |= may_be_list_of_unknown_length(step->reads.items[i], step->stage);
    if (is_risky)
        fail(KILN_UNSUPPORTED, "it follows from a tensor whose rank is not known");
}

static void check_node(Translation *translation, const Step *step) {
    kiln_node *added = translate_node(translation, step->node);
    if (translation->reads_rankless)
        check_rankless_node(translation->settings, step);
    else
        require_success(kiln_node_check(added));
}

static kiln_status try_node(Translation *translation, const Step *step) {
    RETURN_CAUGHT(check_node(translation, step));
}

// Returns whether it has refused any.
static bool check_nodes(Partition *partition, int stage) {
    bool has_refused = false;
    Translation *translation = translation_create(partition->graph, partition->settings, KILN_BORROW);
    for (Step *step = partition->steps; step < partition->end; step++) {
        kiln_status status = is_in_part(step, stage) ? try_node(translation, step) : NULL;
        if (status) {
            leave_to_host(partition, step, reason_of(status));
            translation_drop(translation, step->node);
            has_refused = true;
        }
    }
    return has_refused;
}

static void check_part(Partition *partition, int stage) {
    const Nodes nodes = part_nodes(partition, stage);
    if (!nodes.count)
        return;
    const Values outputs = part_outputs(partition, stage);
    volatile bool is_readable = false;
    kiln_status status;
    CATCH(status, is_readable = check_model(partition->graph, partition->settings, nodes, outputs));
    // An option that does not suit the model is reported by the build.
    const bool blames_model = status && host_code(status) != ORT_INVALID_ARGUMENT;
    const char *reason = status ? reason_of(status) : NULL;
    if (is_readable || check_nodes(partition, stage) || !blames_model)
        return;
    if (outputs.count)
        host_log(partition->settings->logger, ORT_LOGGING_LEVEL_WARNING, "%zu nodes are left to ONNX Runtime: %s",
                 nodes.count, reason);
    for (Step *step = partition->steps; step < partition->end; step++)
        if (is_in_part(step, stage))
            leave_to_host(partition, step, reason);
}

// Its scratch memory ends with it.
static kiln_status try_part(Partition *partition, int stage) { RETURN_CAUGHT(check_part(partition, stage)); }

// ---- The whole ----

static void claim(OrtEpGraphSupportInfo *claims, Nodes nodes) {
    const OrtNodeFusionOptions options = {OLDEST_VERSION, .drop_constant_initializers = true};
    if (nodes.count)
        check(ort.EpGraphSupportInfo_AddNodesToFuse(claims, nodes.items, nodes.count, &options));
}

// Of a node with bodies: such as SequenceMap, which the host expands into a Loop.
static bool is_function(const OrtNode *node) {
    const char *op_type = node_op_type(node);
    return !*node_domain(node) && strcmp(op_type, "If") != 0 && strcmp(op_type, "Loop") != 0 &&
           strcmp(op_type, "Scan") != 0;
}

// The host offers a body before the graph around it. One that is claimed then can only run inside the host's own If
// or Loop, which is slower and holds the weights once for each body.
static bool waits_for_parent(const OrtGraph *graph, const Settings *settings) {
    const OrtNode *parent;
    check(ort.Graph_GetParentNode(graph, &parent));
    if (!parent)
        return false;
    // The host saves no engine of a body. Nor can it copy one, as it does before it offers a function's body again.
    if (settings->writes_context_model || is_function(parent))
        return true;
    if (node_captures(parent).count && !can_claim_bodies())
        return false;
    volatile bool is_readable = false;
    kiln_status status;
    CATCH(status, is_readable = check_model(graph, settings, (Nodes){&parent, 1}, node_outputs(parent)));
    kiln_status_free(status);
    return is_readable;
}

static void settle(Partition *partition) {
    do {
        partition->has_changed = false;
        assign_earliest_stages(partition);
        delay_constants(partition);
        for (Step *step = partition->steps; step < partition->end; step++)
            mark_crossings(partition, step);
        if (partition->has_changed)
            continue;
        for (int stage = 0; stage < partition->n_stages; stage++)
            require_success(try_part(partition, stage));
    } while (partition->has_changed);
}

void partition_graph(const OrtGraph *graph, const Settings *settings, OrtEpGraphSupportInfo *claims) {
    if (waits_for_parent(graph, settings))
        return;
    const Nodes nodes = graph_nodes(graph);
    Partition *partition = SCRATCH(Partition, 1);
    *partition = (Partition){graph, settings, SCRATCH(Step, nodes.count), .edges = table_create(arena_of_catch())};
    partition->end = partition->steps + nodes.count;
    for (size_t i = 0; i < nodes.count; i++) {
        read_step(partition, &partition->steps[i], nodes.items[i]);
        if (!is_assigned(nodes.items[i]) && is_context_node(nodes.items[i]))
            claim(claims, (Nodes){&nodes.items[i], 1});
    }
    settle(partition);
    for (int stage = 0; stage < partition->n_stages; stage++)
        claim(claims, part_nodes(partition, stage));
}
