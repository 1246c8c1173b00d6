// The pipeline's first step: from an engine's source to the graph of one profile.
#include "compile/pipeline.h"

#include "base/suggest.h"
#include "ir/build.h"
#include "onnx/state_names.h"
#include "passes/state.h"

static void retype_input(Graph *graph, int index, DType dtype) {
    Node *old = graph->inputs.items[index];
    if (old->dtype == dtype)
        return;
    // The old node keeps its users, and becomes the conversion.
    graph->cursor = old;
    Node *input = graph_insert(graph, OP_INPUT, dtype, &old->shape, NULL, 0, old->attrs);
    graph->cursor = NULL;
    graph->inputs.items[index] = input;
    input->tensor_name = old->tensor_name;
    input->origin = old->origin;
    old->op = OP_MAP;
    old->attrs = (Attrs){.map = MAP_CAST};
    old->in = arena_copy(graph->model->arena, (const void *)&input, sizeof(Node *));
    old->n_in = 1;
}

static void override_type(Model *model, TypeOverride type) {
    Graph *graph = model->main;
    Arena *scratch = arena_scratch();
    VEC(const char *) names = {0};
    bool found = false;
    for (int i = 0; i < graph->inputs.count; i++) {
        VEC_PUSH(scratch, &names, model->input_names[i]);
        if (!strcmp(model->input_names[i], type.tensor)) {
            retype_input(graph, i, type.dtype);
            found = true;
        }
    }
    for (int i = 0; i < graph->outputs.count; i++) {
        VEC_PUSH(scratch, &names, model->output_names[i]);
        if (!strcmp(model->output_names[i], type.tensor)) {
            graph->origin = graph->outputs.items[i]->origin;
            graph->outputs.items[i] = build_cast(graph, graph->outputs.items[i], type.dtype);
            found = true;
        }
    }
    if (!found)
        fail(KILN_INVALID_ARGUMENT, "a type is set for \"%s\", which is not an input or output of the model; %s",
             type.tensor, suggest_name(scratch, type.tensor, names.items, names.count));
    arena_destroy(scratch);
}

void import_source(EngineSource *source, int profile, Model *model) {
    const Profile *shapes = source->profiles.count ? &source->profiles.items[profile] : &(Profile){0};
    if (source->profiles.count && !shapes->count)
        fail(KILN_INVALID_ARGUMENT, "profile %d has no shapes; number the profiles from 0, without gaps", profile);
    import_source_with(source, shapes, model);
}

void import_source_with(EngineSource *source, const Profile *shapes, Model *model) {
    OnnxSource onnx = {.model = source->model, .open_external = engine_source_open_external, .argument = source};
    onnx.was_accepted = source->from_engine_file;
    onnx.custom = source->custom.items;
    onnx.n_custom = source->custom.count;
    onnx.ranges = shapes->items;
    onnx.n_ranges = shapes->count;
    onnx.state_patterns = source->state_patterns.items;
    onnx.n_state_patterns = source->state_patterns.count;
    if (source->refittable)
        model->refittable_data = table_create(model->arena);
    int n_sources = source->sources.count;
    onnx_import(model, &onnx);
    // Files that are read one after another must all be of one export.
    if (source->sources.count > n_sources)
        for (int i = 0; i < source->sources.count; i++)
            snapshot_require_current(&source->sources.items[i]);
    for (int i = 0; i < source->types.count; i++)
        override_type(model, source->types.items[i]);
    states_find_outputs(model);
    state_update_in_place(model, &(PassOptions){.precision = source->precision,
                                                .unquantized = source->unquantized,
                                                .decisions = source->decisions});
}
