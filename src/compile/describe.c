#include "compile/describe.h"

#include "backend/labels.h"
#include "backend/resources.h"
#include "base/json.h"
#include "ir/batch.h"

#include <math.h>
#include <string.h>

static void json_tensor(Text *json, const char *name, const Node *node) {
    json_put_string(json, "name", name);
    json_put_string(json, "dtype", dtype_name(node->dtype));
    json_open(json, "shape", '[');
    for (int axis = 0; axis < node->shape.rank; axis++) {
        Dim dim = node->shape.dims[axis];
        if (dim_is_constant(dim)) {
            json_put_integer(json, NULL, dim.constant);
            continue;
        }
        Text expression = text_create(arena_scratch());
        dim_print(&expression, dim);
        json_put_string(json, NULL, expression.data);
        arena_destroy(expression.arena);
    }
    json_close(json, ']');
}

static void json_tensors(Text *json, const char *key, const NodeList *nodes, const char *const *names) {
    json_open(json, key, '[');
    for (int i = 0; i < nodes->count; i++) {
        json_open(json, NULL, '{');
        json_tensor(json, names[i], nodes->items[i]);
        json_close(json, '}');
    }
    json_close(json, ']');
}

static void json_profile(Text *json, const Variant *variant) {
    static const char *const keys[] = {"min", "opt", "max"};
    const NodeList *inputs = &variant->model->main->inputs;
    json_open(json, NULL, '{');
    json_open(json, "inputs", '{');
    for (int i = 0; i < inputs->count; i++) {
        int64_t sizes[COUNT(keys)][MAX_RANK];
        variant_input_range(variant, i, sizes[0], sizes[1], sizes[2]);
        json_open(json, variant->model->input_names[i], '{');
        for (int key = 0; key < COUNT(keys); key++) {
            json_open(json, keys[key], '[');
            for (int axis = 0; axis < inputs->items[i]->shape.rank; axis++)
                json_put_integer(json, NULL, sizes[key][axis]);
            json_close(json, ']');
        }
        json_close(json, '}');
    }
    json_close(json, '}');
    json_put_integer(json, "activation_bytes", variant->main ? variant->main->planned_size : 0);
    json_put_integer(json, "live_peak_bytes", variant->main ? variant->main->memory_plan.live_peak : 0);
    json_close(json, '}');
}

static const char *buffer_name(const Layer *layer, const Buffer *buffer) {
    const Model *model = layer->program->graph->model;
    if (layer->program->parent || buffer->kind == BUFFER_CONSTANT || buffer->kind == BUFFER_ACTIVATION)
        return tensor_label(buffer->node);
    return (buffer->kind == BUFFER_INPUT ? model->input_names : model->output_names)[buffer->index];
}

static void json_ports(Text *json, const char *key, const Layer *layer, int from, int to, int64_t first_buffer) {
    static const char *const roles[] = {[BUFFER_INPUT] = "input",
                                        [BUFFER_OUTPUT] = "output",
                                        [BUFFER_CONSTANT] = "constant",
                                        [BUFFER_ACTIVATION] = "activation"};
    json_open(json, key, '[');
    for (int i = from; i < to; i++) {
        const Port *port = &layer->group->ports[i];
        json_open(json, NULL, '{');
        json_tensor(json, buffer_name(layer, port->buffer), port->node);
        json_put_integer(json, "buffer", first_buffer + port->buffer->id);
        json_put_string(json, "role", roles[port->buffer->kind]);
        json_put_string(json, "layout", port_layout(layer->group, i, layer->choice ? layer->choice->kernel : NULL));
        json_close(json, '}');
    }
    json_close(json, ']');
}

// The type that a layer works in: that of its anchor's first operand, or else of its last output.
static const char *layer_precision(const Group *group) {
    if (group->kind != GROUP_HOST && group->anchor && group->anchor->n_in)
        return dtype_name(group->anchor->in[0]->dtype);
    return group->n_ports ? dtype_name(group->ports[group->n_ports - 1].node->dtype) : "";
}

static void json_layer_memory(Text *json, const Layer *layer) {
    const Program *program = layer->program;
    int64_t weights = 0;
    Dim outputs = dim_of(0);
    for (int i = 0; i < layer->group->n_ports; i++) {
        const Weight *weight = program->operands.items[layer->first_operand + i].weight;
        weights += weight ? (int64_t)weight->size : 0;
        if (i >= layer->group->n_inputs)
            outputs = dim_add(outputs, tensor_bytes(layer->group->ports[i].node));
    }
    json_put_integer(json, "workspace_bytes",
                     layer->workspace < 0 ? 0 : dim_typical(program->slots.items[layer->workspace].size));
    json_put_integer(json, "weight_bytes", weights);
    json_put_integer(json, "output_bytes", dim_typical(outputs));
}

static void json_layer(Text *json, const CompiledModel *compiled, const Layer *layer, int64_t first_buffer) {
    Arena *scratch = arena_scratch();
    const Group *group = layer->group;
    const Choice *choice = layer->choice;
    const Origin *origin = group_origin(group);
    json_open(json, NULL, '{');
    json_put_string(json, "name", origin ? origin->name : group_layer_kind(group));
    json_put_string(json, "kind", group_layer_kind(group));
    json_put_integer(json, "profile", layer->program->profile);
    json_put_integer(json, "parent", layer->program->parent ? layer->program->parent->number : -1);
    json_open(json, "nodes", '[');
    Origins origins = group_origins(scratch, group);
    for (int i = 0; i < origins.count; i++) {
        json_open(json, NULL, '{');
        json_put_string(json, "name", origins.items[i]->name);
        json_put_string(json, "op_type", origins.items[i]->op_type);
        json_close(json, '}');
    }
    json_close(json, ']');
    json_put_string(json, "tactic", choice ? choice->tactic : "host");
    json_put_string(json, "config",
                    choice ? config_text(scratch, tactic_named(compiled->device, choice->tactic), &choice->config)
                           : "");
    json_put_string(json, "precision", layer_precision(group));
    json_put_decimal(json, "time_us", choice && choice->is_timed ? choice->time_us : NAN);
    json_layer_memory(json, layer);
    json_ports(json, "inputs", layer, 0, group->n_inputs, first_buffer);
    json_ports(json, "outputs", layer, group->n_inputs, group->n_ports, first_buffer);
    json_close(json, '}');
    arena_destroy(scratch);
}

static void json_options(Text *json, const EngineSource *source) {
    json_open(json, "options", '{');
    json_put_string(json, "precision", precision_name(source->precision));
    for (int i = 0; i < source->settings.count; i++) {
        const Setting *setting = &source->settings.items[i];
        // Types show in the inputs and outputs.
        if (strcmp(setting->name, "precision") != 0 && strcmp(setting->name, "type") != 0)
            json_put_string(json, setting->name, setting->value);
    }
    json_close(json, '}');
}

static void json_batching(Text *json, const CompiledModel *compiled) {
    const char *obstacle = NULL;
    for (int i = 0; i < compiled->variants.count && !obstacle; i++)
        obstacle = batch_obstacle(arena_scratch(), compiled->variants.items[i].model);
    json_open(json, "batching", '{');
    json_put_bool(json, "independent_rows", !obstacle);
    json_put_string(json, "obstacle", obstacle);
    json_close(json, '}');
}

void compiled_describe(Text *json, const CompiledModel *compiled) {
    const Model *model = compiled->variants.items[0].model;
    json_open(json, NULL, '{');
    json_put_string(json, "version", KILN_VERSION);
    json_put_string(json, "device", compiled->device->name);
    json_put_string(json, "description", compiled->device->description);
    json_put_string(json, "target", compiled->device->target);
    json_options(json, compiled->source);
    json_put_bool(json, "rebuilt", compiled->is_retuned && compiled->source->from_engine_file);
    json_put_decimal(json, "build_seconds", compiled->seconds);
    json_tensors(json, "inputs", &model->main->inputs, model->input_names);
    json_tensors(json, "outputs", &model->main->outputs, model->output_names);
    json_open(json, "profiles", '[');
    for (int i = 0; i < compiled->variants.count; i++)
        json_profile(json, &compiled->variants.items[i]);
    json_close(json, ']');
    json_batching(json, compiled);
    json_open(json, "memory", '{');
    json_put_integer(json, "weight_bytes", compiled_weight_size(compiled));
    json_put_integer(json, "activation_bytes", compiled_memory_size(compiled));
    json_put_integer(json, "live_peak_bytes", compiled_live_peak(compiled));
    json_close(json, '}');

    const Linker *linked = &compiled->linked;
    int64_t *first_buffers = NEW_ARRAY(json->arena, int64_t, linked->programs.count + 1);
    for (int i = 0; i < linked->programs.count; i++)
        first_buffers[i + 1] = first_buffers[i] + linked->programs.items[i]->slots.count;
    json_open(json, "layers", '[');
    for (int i = 0; i < linked->layers.count; i++)
        json_layer(json, compiled, linked->layers.items[i], first_buffers[linked->layers.items[i]->program->number]);
    json_close(json, ']');
    json_close(json, '}');
}

void compiled_log(const CompiledModel *compiled) {
    const Log *log = compiled->device->log;
    for (int i = 0; i < compiled->linked.layers.count && log_wants(log, KILN_LOG_VERBOSE); i++) {
        const Layer *layer = compiled->linked.layers.items[i];
        const Choice *choice = layer->choice;
        Arena *scratch = arena_scratch();
        Text text = text_create(scratch);
        group_print(&text, layer->group, choice ? choice->kernel : NULL);
        if (choice)
            text_format(&text, "\n    %s, %s%.2f us",
                        config_label(scratch, tactic_named(compiled->device, choice->tactic), &choice->config),
                        choice->is_timed ? "" : "estimated ", choice->time_us);
        log_message(log, KILN_LOG_VERBOSE, "layer %d: %s", i, text.data);
        arena_destroy(scratch);
    }
    if (compiled->linked.programs.count)
        log_message(log, KILN_LOG_INFO, "%d layers on %s in %.2f s: weights %s, activations %s (%s alive at once)",
                    compiled->linked.layers.count, compiled->device->description, compiled->seconds,
                    size_text((uint64_t)compiled_weight_size(compiled)).text,
                    size_text((uint64_t)compiled_memory_size(compiled)).text,
                    size_text((uint64_t)compiled_live_peak(compiled)).text);
}
