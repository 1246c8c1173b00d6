// An engine's layers, in the forms of TensorRT's engine inspector.
#include "base/json.h"
#include "engine.h"

#include <kiln/inspect.h>

enum { DETAILED = 2 };   // a ProfilingVerbosity
enum { ONE_LINE, JSON }; // LayerInformationFormat

typedef struct {
    Object object;
    Engine *engine;
    const kiln_engine_info *info;
    bool is_detailed;
} Inspector;

static void put_ports(Text *json, const char *key, int count, const kiln_port_info *const *ports) {
    json_open(json, key, '[');
    for (int i = 0; i < count; i++) {
        const kiln_tensor_info *tensor = ports[i]->tensor;
        if (!strcmp(ports[i]->role, "constant"))
            continue;
        json_open(json, NULL, '{');
        json_put_string(json, "Name", tensor->name ? tensor->name : "");
        json_put_string(json, "Location", "Device");
        json_open(json, "Dimensions", '[');
        for (int axis = 0; axis < tensor->rank; axis++)
            json_put_integer(json, NULL, tensor->shape[axis]);
        json_close(json, ']');
        json_put_string(json, "Format/Datatype", format_text(tensor->dtype));
        json_close(json, '}');
    }
    json_close(json, ']');
}

static void put_layer(const Inspector *inspector, Text *json, const kiln_layer_info *layer) {
    if (!inspector->is_detailed) {
        json_put_string(json, NULL, layer->name);
        return;
    }
    Text origins = text_create(json->arena);
    for (int i = 0; i < layer->node_count; i++)
        text_format(&origins, "[ONNX Layer: %s]", layer->node_names[i]);
    json_open(json, NULL, '{');
    json_put_string(json, "Name", layer->name);
    json_put_string(json, "LayerType", layer->kind);
    put_ports(json, "Inputs", layer->input_count, layer->inputs);
    put_ports(json, "Outputs", layer->output_count, layer->outputs);
    json_put_string(json, "TacticName", layer->tactic);
    json_put_string(json, "TacticValue", layer->config);
    json_put_string(json, "Precision", layer->precision);
    json_put_integer(json, "StreamId", 0);
    json_put_string(json, "Metadata", origins.data);
    json_close(json, '}');
}

static void put_line(const Inspector *inspector, Text *text, const kiln_layer_info *layer) {
    if (inspector->is_detailed)
        text_format(text, "Name: %s, LayerType: %s, TacticName: %s, Precision: %s\n", layer->name, layer->kind,
                    layer->tactic, layer->precision);
    else
        text_format(text, "%s\n", layer->name);
}

static void put_engine(const Inspector *inspector, Text *text, int format) {
    const kiln_engine_info *info = inspector->info;
    if (format == ONE_LINE) {
        for (int i = 0; i < info->layer_count; i++)
            put_line(inspector, text, info->layers[i]);
        return;
    }
    json_open(text, NULL, '{');
    json_open(text, "Layers", '[');
    for (int i = 0; i < info->layer_count; i++)
        put_layer(inspector, text, info->layers[i]);
    json_close(text, ']');
    json_open(text, "Bindings", '[');
    for (int i = 0; i < inspector->engine->n_ports; i++)
        json_put_string(text, NULL, inspector->engine->binding_names[i]);
    json_close(text, ']');
    json_close(text, '}');
}

enum { LAYER_AS_LINE, LAYER_AS_JSON, WHOLE_ENGINE };

// Each text is made once, and kept.
static Value get_text(Object *object, Slot slot) {
    const Inspector *inspector = (Inspector *)object;
    const int subject = (int)slot.property->fallback;
    if (object_load(object, slot).kind)
        return object_load(object, slot);
    if (slot.index < 0 || slot.index >= (subject == WHOLE_ENGINE ? JSON + 1 : inspector->info->layer_count))
        fail(KILN_INVALID_ARGUMENT, "there is no %s %d", subject == WHOLE_ENGINE ? "format" : "layer", slot.index);
    Text text = text_create(arena_scratch());
    if (subject == WHOLE_ENGINE)
        put_engine(inspector, &text, slot.index);
    else
        (subject == LAYER_AS_JSON ? put_layer : put_line)(inspector, &text, inspector->info->layers[slot.index]);
    object_store(object, slot, text_value(text.data));
    return object_load(object, slot);
}

#define REPORT(name, subject) \
    { name, KILN_TRT_TEXT, READ_ONLY | INDEXED | OPTIONAL, subject, .get = get_text }

static const Class inspector_class = {"an engine inspector", PROPERTIES(REPORT("layer_line", LAYER_AS_LINE),
                                                                        REPORT("layer_information", LAYER_AS_JSON),
                                                                        REPORT("engine_information", WHOLE_ENGINE))};

static Object *create_inspector(Engine *engine) {
    Inspector *inspector = object_create(&inspector_class, sizeof *inspector);
    object_hold(&inspector->object, &engine->object);
    inspector->engine = engine;
    inspector->is_detailed = int_of(engine, "profiling_verbosity") == DETAILED;
    require_success(kiln_engine_inspect(engine_hold(engine, inspector->object.arena)->kiln, &inspector->info));
    return object_keep(inspector);
}

kiln_status kiln_trt_create_inspector(kiln_trt_object *engine, kiln_trt_object **inspector) {
    *inspector = NULL;
    RETURN_CAUGHT(*inspector = create_inspector(object_as(engine, &engine_class)));
}
