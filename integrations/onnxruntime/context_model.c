#include "context_model.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OP_TYPE "EPContext"
#define DOMAIN "com.microsoft"

// Its data is NULL if the node has no such attribute.
static kiln_attribute find_attribute(const OrtNode *node, const char *name, kiln_attribute_kind kind) {
    const Attributes attributes = node_attributes(node);
    for (size_t i = 0; i < attributes.count; i++) {
        const char *own;
        check(ort.OpAttr_GetName(attributes.items[i], &own));
        const kiln_attribute attribute = strcmp(own, name) ? (kiln_attribute){0} : attribute_read(attributes.items[i]);
        if (attribute.kind == kind)
            return attribute;
    }
    return (kiln_attribute){0};
}

bool is_context_node(const OrtNode *node) {
    if (strcmp(node_op_type(node), OP_TYPE) != 0 || strcmp(node_domain(node), DOMAIN) != 0)
        return false;
    const char *source = find_attribute(node, "source", KILN_ATTRIBUTE_STRING).data;
    return source && !strcmp(source, PROVIDER_NAME);
}

// "" for a model in memory.
static const char *model_path(const OrtGraph *graph) {
    const char *path;
    check(ort.Graph_GetModelPath(graph, &path));
    return path ? path : "";
}

static const char *given_path(const Settings *settings) {
    const char *path = settings_entry(settings, "ep.context_file_path");
    return path ? path : "";
}

static const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

// ---- Loading ----

static const char *engine_path(const OrtGraph *graph, const kiln_attribute *name, const Settings *settings) {
    if (strlen(name->data) != (size_t)name->count || strchr(name->data, '/'))
        fail(KILN_BAD_ENGINE, "an engine must lie beside its model, but this one names \"%s\"",
             (const char *)name->data);
    const char *model = *model_path(graph) ? model_path(graph) : given_path(settings);
    if (!*model)
        fail(KILN_BAD_ENGINE,
             "the engine is in the file \"%s\": give the model by its path, or set \"ep.context_file_path\" to that",
             (const char *)name->data);
    return scratch_text("%.*s%s", (int)(file_name(model) - model), model, (const char *)name->data);
}

kiln_engine *context_node_load(const OrtGraph *graph, const OrtNode *node, const Settings *settings) {
    const kiln_attribute held = find_attribute(node, "ep_cache_context", KILN_ATTRIBUTE_STRING);
    const int64_t *embeds = find_attribute(node, "embed_mode", KILN_ATTRIBUTE_INT).data;
    if (!held.data)
        fail(KILN_BAD_ENGINE, "node \"%s\" has no engine", node_name(node));
    const kiln_options *options = settings_options(settings, NULL);
    kiln_engine *engine;
    require_success(!embeds || *embeds ? kiln_engine_load_from_memory(held.data, (size_t)held.count, options, &engine)
                                       : kiln_engine_load(engine_path(graph, &held, settings), options, &engine));
    return engine;
}

// ---- Saving ----

typedef struct {
    char *data;
    size_t size;
} Buffer;

static int write_to_file(void *file, const void *data, size_t size) { return fwrite(data, 1, size, file) != size; }

static Buffer serialize(const kiln_engine *engine) {
    Buffer buffer = {0};
    FILE *file = open_memstream(&buffer.data, &buffer.size);
    if (!file)
        fail(KILN_OUT_OF_MEMORY, "out of host memory");
    kiln_status status = kiln_engine_serialize(engine, write_to_file, file);
    const bool is_whole = fclose(file) == 0;
    defer(free, buffer.data);
    require_success(status);
    if (!is_whole || buffer.size > INT_MAX)
        fail(KILN_IO_ERROR, "an engine of %zu bytes does not fit in the model; keep it in a file of its own",
             buffer.size);
    return buffer;
}

// Gives the file's name.
static Buffer save_beside(const char *model, const kiln_engine *engine, int number) {
    const char *dot = strrchr(file_name(model), '.');
    char *path = scratch_text("%.*s_kiln_%d.engine", (int)(dot ? (size_t)(dot - model) : strlen(model)), model, number);
    require_success(kiln_engine_save(engine, path));
    return (Buffer){(char *)file_name(path), strlen(file_name(path))};
}

static const char **names_of(Values values) {
    const char **names = SCRATCH(const char *, values.count);
    for (size_t i = 0; i < values.count; i++)
        names[i] = value_name(values.items[i]);
    return names;
}

enum { N_ATTRIBUTES = 4 };

// The host clears those that it takes over.
static void release_attributes(void *attributes) {
    for (int i = 0; i < N_ATTRIBUTES; i++)
        ort.ReleaseOpAttr(((OrtOpAttr **)attributes)[i]);
}

static void text_attribute(const char *name, const char *text, OrtOpAttr **attribute) {
    check(ort.CreateOpAttr(name, text, (int)strlen(text), ORT_OP_ATTR_STRING, attribute));
}

OrtNode *context_node_create(const OrtGraph *graph, const OrtNode *fused, const kiln_engine *engine, int number,
                             const Settings *settings) {
    const char *model = *given_path(settings) ? given_path(settings) : model_path(graph);
    const char *mode = settings_entry(settings, "ep.context_embed_mode");
    const int64_t embeds = !*model || (mode && !strcmp(mode, "1"));
    const Buffer held = embeds ? serialize(engine) : save_beside(model, engine, number);

    OrtOpAttr **attributes = SCRATCH(OrtOpAttr *, N_ATTRIBUTES);
    defer(release_attributes, attributes);
    check(ort.CreateOpAttr("ep_cache_context", held.data, (int)held.size, ORT_OP_ATTR_STRING, &attributes[0]));
    check(ort.CreateOpAttr("embed_mode", &embeds, 1, ORT_OP_ATTR_INT, &attributes[1]));
    text_attribute("source", PROVIDER_NAME, &attributes[2]);
    text_attribute("ep_sdk_version", kiln_version(), &attributes[3]);
    const Values inputs = node_inputs(fused), outputs = node_outputs(fused);
    OrtNode *node;
    check(ort.CreateNode(OP_TYPE, DOMAIN, node_name(fused), names_of(inputs), inputs.count, names_of(outputs),
                         outputs.count, attributes, N_ATTRIBUTES, &node));
    return node;
}
