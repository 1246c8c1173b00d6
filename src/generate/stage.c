#include "generate/stage.h"

static void destroy_network(void *network) { kiln_network_destroy(network); }
static void destroy_engine(void *engine) { kiln_engine_destroy(engine); }
static void destroy_context(void *context) { kiln_context_destroy(context); }

kiln_network *stage_load(Arena *arena, const char *path, Bytes model, const kiln_options *options) {
    kiln_network *network;
    require_success(path ? kiln_network_load(path, options, &network)
                         : kiln_network_load_from_memory(model.data, model.size, NULL, options, &network));
    arena_defer(arena, destroy_network, network);
    return network;
}

Stage stage_build(Arena *arena, kiln_network *network, const kiln_options *options) {
    Stage stage;
    require_success(kiln_network_build(network, options, &stage.engine));
    arena_defer(arena, destroy_engine, stage.engine);
    require_success(kiln_context_create(stage.engine, &stage.context));
    arena_defer(arena, destroy_context, stage.context);
    return stage;
}

const kiln_tensor_info *stage_input(const Stage *stage, const char *name) {
    const kiln_tensor_info *input;
    for (int i = 0; (input = kiln_engine_input(stage->engine, i)); i++)
        if (!strcmp(input->name, name))
            break;
    return input;
}

void stage_bind(const Stage *stage, const kiln_tensor *tensor, kiln_memory memory) {
    if (!stage_input(stage, tensor->name))
        return;
    require_success(kiln_context_set_shape(stage->context, tensor->name, tensor->rank, tensor->shape));
    require_success(kiln_context_bind(stage->context, tensor->name, (void *)tensor->data, tensor->size, memory));
}
