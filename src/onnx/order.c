// Puts a graph's nodes in an order in which they can be lowered. A sorted graph keeps its order.
#include "onnx/proto.h"

typedef struct {
    OnnxNode *node;
    NameList reads; // its inputs, and what its graphs read from outside
    int next_read;
    bool needed, entered, placed;
} OrderedNode;

typedef struct {
    Arena *arena, *scratch;
    OnnxGraph *graph;
    Table *producers; // name -> Entry
    Table *others;    // names that are inputs, initializers or already listed as free
    OrderedNode **stack;
} Ordering;

static void add_entry(Ordering *o, OrderedNode *entry, OnnxNode *node) {
    entry->node = node;
    for (int i = 0; i < node->inputs.count; i++)
        if (*node->inputs.items[i])
            VEC_PUSH(o->scratch, &entry->reads, node->inputs.items[i]);
    for (int i = 0; i < node->attributes.count; i++) {
        const OnnxGraph *nested = node->attributes.items[i].graph;
        for (int j = 0; nested && j < nested->free_names.count; j++)
            VEC_PUSH(o->scratch, &entry->reads, nested->free_names.items[j]);
    }
    for (int i = 0; i < node->outputs.count; i++) {
        const char *name = node->outputs.items[i];
        if (!*name)
            continue;
        if (table_get_string(o->producers, name) || table_get_string(o->others, name))
            fail(KILN_BAD_MODEL, "node \"%s\" (%s): tensor \"%s\" is defined twice", node->name, node->op_type, name);
        table_put_string(o->producers, name, entry);
    }
}

static void need_name(Ordering *o, const char *name, int *depth) {
    OrderedNode *producer = table_get_string(o->producers, name);
    if (producer && !producer->needed) {
        producer->needed = true;
        o->stack[(*depth)++] = producer;
    } else if (!producer && !table_get_string(o->others, name)) {
        table_put_string(o->others, name, o);
        VEC_PUSH(o->arena, &o->graph->free_names, name);
    }
}

static void mark_needed(Ordering *o) {
    int depth = 0;
    for (int i = 0; i < o->graph->outputs.count; i++)
        need_name(o, o->graph->outputs.items[i].name, &depth);
    while (depth > 0) {
        const OrderedNode *entry = o->stack[--depth];
        for (int i = 0; i < entry->reads.count; i++)
            need_name(o, entry->reads.items[i], &depth);
    }
}

// Appends the node after all that it reads.
static void place(Ordering *o, OrderedNode *root) {
    int depth = 0;
    root->entered = true;
    o->stack[depth++] = root;
    while (depth > 0) {
        OrderedNode *entry = o->stack[depth - 1];
        if (entry->next_read == entry->reads.count) {
            entry->placed = true;
            o->graph->nodes.items[o->graph->nodes.count++] = entry->node;
            depth--;
            continue;
        }
        const char *name = entry->reads.items[entry->next_read++];
        OrderedNode *producer = table_get_string(o->producers, name);
        if (!producer || producer->placed)
            continue;
        if (producer->entered)
            fail(KILN_BAD_MODEL, "node \"%s\" (%s): the graph has a cycle through tensor \"%s\"", entry->node->name,
                 entry->node->op_type, name);
        producer->entered = true;
        o->stack[depth++] = producer;
    }
}

void onnx_order_graph(Arena *arena, OnnxGraph *graph) {
    int count = graph->nodes.count;
    Arena *scratch = arena_create(arena);
    Ordering o = {arena, scratch, graph, table_create(scratch), table_create(scratch)};
    o.stack = NEW_ARRAY(scratch, OrderedNode *, count);
    for (int i = 0; i < graph->initializers.count; i++)
        table_put_string(o.others, graph->initializers.items[i]->name, &o);
    for (int i = 0; i < graph->inputs.count; i++)
        graph->inputs.items[i].is_weight = table_get_string(o.others, graph->inputs.items[i].name);
    for (int i = 0; i < graph->inputs.count; i++)
        table_put_string(o.others, graph->inputs.items[i].name, &o);
    OrderedNode *entries = NEW_ARRAY(scratch, OrderedNode, count);
    for (int i = 0; i < count; i++)
        add_entry(&o, &entries[i], graph->nodes.items[i]);
    mark_needed(&o);
    graph->nodes.count = 0;
    for (int i = 0; i < count; i++)
        if (entries[i].needed && !entries[i].placed)
            place(&o, &entries[i]);
    arena_destroy(scratch);
}
