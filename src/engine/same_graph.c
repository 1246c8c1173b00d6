// Nodes are matched by the names of their outputs, so their order and their own names do not count.
#include "engine/same_graph.h"

#include "base/key.h"

typedef struct {
    Arena *arena;
    const ModelWeights *own;
    TensorReader reader; // of the other model
    WeightPairing pair;
    void *argument;
} Matching;

static _Noreturn void fail_different(const char *what, const char *name) {
    fail(KILN_INVALID_ARGUMENT, "its graph is not the engine's: it differs in %s \"%s\"; build an engine from it", what,
         name);
}

// ---- Nodes, but for their bodies ----

static void put_tensor(Key *key, const TensorReader *reader, const OnnxTensor *stored) {
    OnnxTensor tensor = {stored->name, stored->message, stored->sparse};
    onnx_decode_tensor(reader, &tensor);
    size_t size = (size_t)dtype_size(tensor.dtype);
    for (int axis = 0; axis < tensor.dims.count; axis++)
        size *= (size_t)tensor.dims.items[axis];
    KEY_PUT(key, tensor.dtype, tensor.dims.count);
    key_put_all(key, tensor.dims.items, tensor.dims.count);
    key_put_digest(key, digest_bytes(tensor.data, tensor.is_packed ? size / 2 : size));
}

static void put_attribute(Key *key, const TensorReader *reader, const OnnxAttribute *attribute) {
    key_put_string(key, attribute->name);
    key_put_string(key, attribute->reference ? attribute->reference : "");
    key_put_bytes(key, &attribute->f, sizeof attribute->f);
    key_put_bytes(key, attribute->s.data, attribute->s.size);
    key_put_bytes(key, attribute->floats.items, (size_t)attribute->floats.count * sizeof(float));
    KEY_PUT(key, attribute->i, attribute->ints.count, attribute->strings.count, attribute->tensor != NULL,
            attribute->graph != NULL, attribute->type ? attribute->type->element : 0);
    key_put_all(key, attribute->ints.items, attribute->ints.count);
    for (int i = 0; i < attribute->strings.count; i++)
        key_put_bytes(key, attribute->strings.items[i].data, attribute->strings.items[i].size);
    if (attribute->tensor)
        put_tensor(key, reader, attribute->tensor);
}

static void put_names(Key *key, const NameList *names) {
    KEY_PUT(key, names->count);
    for (int i = 0; i < names->count; i++)
        key_put_string(key, names->items[i]);
}

static Digest node_digest(const TensorReader *reader, const OnnxNode *node) {
    Key key = {0};
    key_put_string(&key, node->op_type);
    key_put_string(&key, node->domain);
    key_put_string(&key, node->overload);
    put_names(&key, &node->inputs);
    put_names(&key, &node->outputs);
    for (int i = 0; i < node->attributes.count; i++)
        put_attribute(&key, reader, &node->attributes.items[i]);
    return key_digest(&key);
}

// ---- Graphs ----

static void match_graphs(const Matching *matching, const OnnxGraph *own, const OnnxGraph *other);

static void match_tensors(const Matching *matching, const char *name, const OnnxTensor *own, const OnnxTensor *other) {
    if (!own || !other)
        fail_different("the tensor", name);
    const ModelWeight *weight = table_get(matching->own->by_place, (const void *)&own->message.data, sizeof(void *));
    if (weight && !other->sparse) {
        OnnxTensor *tensor = arena_copy(matching->arena, &(OnnxTensor){name, other->message}, sizeof *tensor);
        const Bytes raw = onnx_raw_data(&matching->reader, tensor);
        matching->pair(matching->argument, weight,
                       &(kiln_tensor){name, tensor->dtype, tensor->dims.count, tensor->dims.items, raw.data, raw.size});
        return;
    }
    // One that cannot be read is in a branch that the engine never takes.
    if (!weight && !own->sparse && !tensor_if_readable(&matching->own->reader, own->message, name).data)
        return;
    Key keys[2] = {0};
    put_tensor(&keys[0], &matching->own->reader, own);
    put_tensor(&keys[1], &matching->reader, other);
    if (!digest_same(key_digest(&keys[0]), key_digest(&keys[1])))
        fail_different("the tensor", name);
}

static void match_nodes(const Matching *matching, const OnnxNode *own, const OnnxNode *other) {
    if (!digest_same(node_digest(&matching->own->reader, own), node_digest(&matching->reader, other)))
        fail_different("the node", other->name);
    for (int i = 0; i < own->attributes.count; i++)
        if (own->attributes.items[i].graph)
            match_graphs(matching, own->attributes.items[i].graph, other->attributes.items[i].graph);
}

// Old exporters list the initializers as inputs too.
static NameList declared_names(Arena *arena, const OnnxDeclaration *declarations, int count) {
    NameList names = {0};
    for (int i = 0; i < count; i++)
        if (!declarations[i].is_weight)
            VEC_PUSH(arena, &names, declarations[i].name);
    return names;
}

static void match_names(const char *what, NameList own, NameList other) {
    for (int i = 0; i < max_i64(own.count, other.count); i++)
        if (i >= min_i64(own.count, other.count) || strcmp(own.items[i], other.items[i]) != 0)
            fail_different(what, i < other.count ? other.items[i] : own.items[i]);
}

// It walks back from the outputs, so that it meets all that either graph needs.
static void match_graphs(const Matching *matching, const OnnxGraph *own, const OnnxGraph *other) {
    Arena *arena = matching->arena;
    NameList pending = declared_names(arena, other->outputs.items, other->outputs.count);
    match_names("the output", declared_names(arena, own->outputs.items, own->outputs.count), pending);
    match_names("the input", declared_names(arena, own->inputs.items, own->inputs.count),
                declared_names(arena, other->inputs.items, other->inputs.count));
    const GraphIndex ours = graph_index_create(arena, own), theirs = graph_index_create(arena, other);
    Table *seen = table_create(arena);
    while (pending.count) {
        const char *name = pending.items[--pending.count];
        if (!*name || table_get_string(seen, name))
            continue;
        table_put_string(seen, name, seen);
        const OnnxTensor *tensor = graph_index_tensor(&ours, name), *twin = table_get_string(theirs.tensors, name);
        const OnnxNode *node = table_get_string(ours.producers, name), *like = table_get_string(theirs.producers, name);
        if (tensor || twin || !node != !like) {
            match_tensors(matching, name, tensor, twin);
        } else if (node) {
            match_nodes(matching, node, like);
            for (int i = 0; i < node->outputs.count; i++)
                table_put_string(seen, node->outputs.items[i], seen);
            for (int i = 0; i < node->inputs.count; i++)
                VEC_PUSH(arena, &pending, node->inputs.items[i]);
            for (int i = 0; i < node->attributes.count; i++) {
                const OnnxGraph *body = node->attributes.items[i].graph;
                for (int j = 0; body && j < body->free_names.count; j++)
                    VEC_PUSH(arena, &pending, body->free_names.items[j]);
            }
        }
    }
}

static Digest function_digest(const TensorReader *reader, const OnnxFunction *function) {
    const OnnxNode like = {"", function->name, function->domain, function->overload, .attributes = function->defaults};
    return node_digest(reader, &like);
}

void pair_weights(const ModelWeights *own, EngineSource *other, WeightPairing pair, void *argument) {
    Arena *arena = own->reader.arena;
    const OnnxSource files = {.open_external = engine_source_open_external, .argument = other};
    const Matching matching = {arena, own, {arena, &files, table_create(arena)}, pair, argument};
    const OnnxModel *ours = own->onnx, *theirs = onnx_parse(arena, arena, other->model);
    if (ours->opset != theirs->opset)
        fail(KILN_INVALID_ARGUMENT,
             "its graph is not the engine's: it has opset %lld, not %lld; build an engine from it",
             (long long)theirs->opset, (long long)ours->opset);
    for (int i = 0; i < max_i64(ours->functions.count, theirs->functions.count); i++) {
        const OnnxFunction *a = i < ours->functions.count ? ours->functions.items[i] : NULL;
        const OnnxFunction *b = i < theirs->functions.count ? theirs->functions.items[i] : NULL;
        if (!a || !b || a->opset != b->opset ||
            !digest_same(function_digest(&own->reader, a), function_digest(&matching.reader, b)))
            fail_different("the function", (i < theirs->functions.count ? theirs : ours)->functions.items[i]->name);
        match_graphs(&matching, &a->body, &b->body);
    }
    match_graphs(&matching, ours->graph, theirs->graph);
    // Files that are read one after another must all be of one export.
    for (int i = 0; other->externals.count && i < other->sources.count; i++)
        snapshot_require_current(&other->sources.items[i]);
}
