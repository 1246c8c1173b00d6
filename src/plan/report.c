#include "plan/report.h"

#include "plan/resources.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { MOST_NODES_LISTED = 12 };

typedef VEC(const Origin *) Origins;

static void add_origin(Arena *arena, Origins *origins, Table *seen, const Origin *origin) {
    if (!origin || table_get(seen, (const void *)&origin, sizeof(Origin *)))
        return;
    table_put(seen, (const void *)&origin, sizeof(Origin *), origins);
    VEC_PUSH(arena, origins, origin);
}

// Constants are shared between layers, and keep the origin of whichever node first needed them.
static bool is_own_work(const Node *node) { return node->op != OP_INPUT && !node->is_constant; }

static Origins group_origins(Arena *arena, const Group *group) {
    Origins origins = {0};
    Table *seen = table_create(arena);
    for (int i = 0; i < group->n_nodes; i++)
        if (is_own_work(group->nodes[i]))
            add_origin(arena, &origins, seen, group->nodes[i]->origin);
    if (group->anchor)
        add_origin(arena, &origins, seen, group->anchor->origin);
    return origins;
}

// The ONNX node that a layer is known by: its anchor's, or else its last. May be NULL.
static const Origin *group_origin(const Group *group) {
    const Origin *origin = group->anchor ? group->anchor->origin : NULL;
    for (int i = group->n_nodes - 1; i >= 0 && !origin; i--)
        origin = group->nodes[i]->origin;
    return origin;
}

static const char *or_empty(const char *string) { return string ? string : ""; }

static const char *layer_kind(const Group *group) {
    return group->kind == GROUP_HOST ? op_name(group->anchor->op) : group_kind_name(group->kind);
}

const char *origin_label(Arena *arena, const Origin *origin) {
    return origin ? arena_format(arena, "node \"%s\" (%s)", or_empty(origin->name), or_empty(origin->op_type))
                  : "the model";
}

const char *group_label(Arena *arena, const Group *group) {
    return arena_format(arena, "the %s layer of %s", layer_kind(group), origin_label(arena, group_origin(group)));
}

static const char *config_text(Arena *arena, const Tactic *tactic, const Config *config) {
    Text text = text_create(arena);
    if (tactic && tactic->describe)
        tactic->describe(config, &text);
    return text.data;
}

const char *config_label(Arena *arena, const Tactic *tactic, const Config *config) {
    const char *setting = config_text(arena, tactic, config);
    return *setting ? arena_format(arena, "%s (%s)", tactic->name, setting) : tactic->name;
}

// A host layer has no copies of its nodes.
static const Node *port_node(const Port *port) { return port->node ? port->node : port->source; }

static const char *port_layout(const Group *group, int port, const Kernel *kernel) {
    if (kernel && port < group->n_inputs && kernel->packings[port].size)
        return "packed";
    return group->kind == GROUP_HOST || port_is_dense(&group->ports[port]) ? "dense" : "strided";
}

void group_print(Text *text, const Group *group, const Kernel *kernel) {
    Arena *scratch = arena_scratch();
    text_format(text, "%s", layer_kind(group));
    Origins origins = group_origins(scratch, group);
    for (int i = 0; i < origins.count && i < MOST_NODES_LISTED; i++)
        text_format(text, "%s\"%s\" (%s)", i ? ", " : " ", or_empty(origins.items[i]->name),
                    or_empty(origins.items[i]->op_type));
    if (origins.count > MOST_NODES_LISTED)
        text_format(text, " and %d more", origins.count - MOST_NODES_LISTED);
    for (int i = 0; i < group->n_ports; i++) {
        const Port *port = &group->ports[i];
        const Node *node = port_node(port);
        text_format(text, "%s%s%s %s",
                    i == group->n_inputs ? " -> "
                    : i                  ? ", "
                                         : ": ",
                    port->is_constant ? "constant " : "", dtype_name(node->dtype), shape_text(scratch, &node->shape));
        const char *layout = port_layout(group, i, kernel);
        if (!strcmp(layout, "strided")) {
            Shape strides = {.rank = node->shape.rank};
            memcpy(strides.dims, port->strides, sizeof strides.dims);
            text_format(text, " strides %s", shape_text(scratch, &strides));
        } else if (!strcmp(layout, "packed")) {
            text_format(text, " packed");
        }
    }
    arena_destroy(scratch);
}

static int64_t weight_size(const Plan *plan) { return plan->linked.weights ? weights_size(plan->linked.weights) : 0; }

static int64_t live_peak(const Plan *plan) {
    int64_t peak = 0;
    for (int i = 0; i < plan->variants.count; i++)
        if (plan->variants.items[i].main)
            peak = max_i64(peak, plan->variants.items[i].main->layout.live_peak);
    return peak;
}

void plan_log(const Plan *plan) {
    const Log *log = plan->device->log;
    for (int i = 0; i < plan->linked.layers.count && log_wants(log, KILN_LOG_VERBOSE); i++) {
        const Layer *layer = plan->linked.layers.items[i];
        const Choice *choice = layer->choice;
        Arena *scratch = arena_scratch();
        Text text = text_create(scratch);
        group_print(&text, layer->group, choice ? choice->kernel : NULL);
        if (choice)
            text_format(&text, "\n    %s, %s%.2f us",
                        config_label(scratch, tactic_named(plan->device, choice->tactic), &choice->config),
                        choice->is_timed ? "" : "estimated ", choice->time_us);
        log_message(log, KILN_LOG_VERBOSE, "layer %d: %s", i, text.data);
        arena_destroy(scratch);
    }
    if (plan->linked.programs.count)
        log_message(log, KILN_LOG_INFO, "%d layers on %s in %.2f s: weights %s, activations %s (%s alive at once)",
                    plan->linked.layers.count, plan->device->description, plan->seconds,
                    size_text((uint64_t)weight_size(plan)).text, size_text((uint64_t)plan_memory_size(plan)).text,
                    size_text((uint64_t)live_peak(plan)).text);
}

// ---- JSON ----

// Starts a member or, with a NULL key, an element.
static void json_key(Text *json, const char *key) {
    if (!strchr("{[", json->data[json->size - 1]))
        text_format(json, ", ");
    if (key) {
        text_json_string(json, key);
        text_format(json, ": ");
    }
}

static void json_open(Text *json, const char *key, char bracket) {
    json_key(json, key);
    text_append(json, &bracket, 1);
}

static void json_close(Text *json, char bracket) { text_append(json, &bracket, 1); }

static void json_string(Text *json, const char *key, const char *value) {
    json_key(json, key);
    text_json_string(json, or_empty(value));
}

static void json_integer(Text *json, const char *key, int64_t value) {
    json_key(json, key);
    text_format(json, "%" PRId64, value);
}

// With three decimals, and a point whatever the locale. NaN gives null.
static void json_decimal(Text *json, const char *key, double value) {
    json_key(json, key);
    if (value >= 0 && value < INT32_MAX)
        text_format(json, "%lld.%03lld", llround(value * 1000) / 1000, llround(value * 1000) % 1000);
    else
        text_format(json, "null");
}

static void json_tensor(Text *json, const char *name, const Node *node) {
    json_string(json, "name", name);
    json_string(json, "dtype", dtype_name(node->dtype));
    json_open(json, "shape", '[');
    for (int axis = 0; axis < node->shape.rank; axis++) {
        Dim dim = node->shape.dims[axis];
        if (dim_is_constant(dim)) {
            json_integer(json, NULL, dim.constant);
            continue;
        }
        Text expression = text_create(arena_scratch());
        dim_print(&expression, dim);
        json_string(json, NULL, expression.data);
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
                json_integer(json, NULL, sizes[key][axis]);
            json_close(json, ']');
        }
        json_close(json, '}');
    }
    json_close(json, '}');
    json_integer(json, "activation_bytes", variant->main ? variant->main->planned_size : 0);
    json_integer(json, "live_peak_bytes", variant->main ? variant->main->layout.live_peak : 0);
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
        json_tensor(json, buffer_name(layer, port->buffer), port_node(port));
        json_integer(json, "buffer", first_buffer + port->buffer->id);
        json_string(json, "role", roles[port->buffer->kind]);
        json_string(json, "layout", port_layout(layer->group, i, layer->choice ? layer->choice->kernel : NULL));
        json_close(json, '}');
    }
    json_close(json, ']');
}

// The type that a layer works in: that of its anchor's first operand, or else of its last output.
static const char *layer_precision(const Group *group) {
    if (group->kind != GROUP_HOST && group->anchor && group->anchor->n_in)
        return dtype_name(group->anchor->in[0]->dtype);
    return group->n_ports ? dtype_name(port_node(&group->ports[group->n_ports - 1])->dtype) : "";
}

static void json_layer_memory(Text *json, const Layer *layer) {
    const Program *program = layer->program;
    int64_t weights = 0;
    Dim outputs = dim_of(0);
    for (int i = 0; i < layer->group->n_ports; i++) {
        const Weight *weight = program->operands.items[layer->first_operand + i].weight;
        weights += weight ? (int64_t)weight->size : 0;
        if (i >= layer->group->n_inputs)
            outputs = dim_add(outputs, tensor_bytes(port_node(&layer->group->ports[i])));
    }
    json_integer(json, "workspace_bytes",
                 layer->workspace < 0 ? 0 : dim_typical(program->slots.items[layer->workspace].size));
    json_integer(json, "weight_bytes", weights);
    json_integer(json, "output_bytes", dim_typical(outputs));
}

static void json_layer(Text *json, const Plan *plan, const Layer *layer, int64_t first_buffer) {
    Arena *scratch = arena_scratch();
    const Group *group = layer->group;
    const Choice *choice = layer->choice;
    const Origin *origin = group_origin(group);
    json_open(json, NULL, '{');
    json_string(json, "name", origin ? origin->name : layer_kind(group));
    json_string(json, "kind", layer_kind(group));
    json_integer(json, "profile", layer->program->profile);
    json_integer(json, "parent", layer->program->parent ? layer->program->parent->number : -1);
    json_open(json, "nodes", '[');
    Origins origins = group_origins(scratch, group);
    for (int i = 0; i < origins.count; i++) {
        json_open(json, NULL, '{');
        json_string(json, "name", origins.items[i]->name);
        json_string(json, "op_type", origins.items[i]->op_type);
        json_close(json, '}');
    }
    json_close(json, ']');
    json_string(json, "tactic", choice ? choice->tactic : "host");
    json_string(json, "config",
                choice ? config_text(scratch, tactic_named(plan->device, choice->tactic), &choice->config) : "");
    json_string(json, "precision", layer_precision(group));
    json_decimal(json, "time_us", choice && choice->is_timed ? choice->time_us : NAN);
    json_layer_memory(json, layer);
    json_ports(json, "inputs", layer, 0, group->n_inputs, first_buffer);
    json_ports(json, "outputs", layer, group->n_inputs, group->n_ports, first_buffer);
    json_close(json, '}');
    arena_destroy(scratch);
}

static void json_options(Text *json, const Recipe *recipe) {
    json_open(json, "options", '{');
    json_string(json, "precision", precision_name(recipe->precision));
    for (int i = 0; i < recipe->settings.count; i++) {
        const Setting *setting = &recipe->settings.items[i];
        // Types show in the inputs and outputs.
        if (strcmp(setting->name, "precision") != 0 && strcmp(setting->name, "type") != 0)
            json_string(json, setting->name, setting->value);
    }
    json_close(json, '}');
}

void plan_describe(Text *json, const Plan *plan) {
    const Model *model = plan->variants.items[0].model;
    text_format(json, "{");
    json_string(json, "version", KILN_VERSION);
    json_string(json, "device", plan->device->name);
    json_string(json, "description", plan->device->description);
    json_string(json, "target", plan->device->target);
    json_options(json, plan->recipe);
    json_key(json, "rebuilt");
    text_format(json, "%s", plan->is_retuned && plan->recipe->from_engine_file ? "true" : "false");
    json_decimal(json, "build_seconds", plan->seconds);
    json_tensors(json, "inputs", &model->main->inputs, model->input_names);
    json_tensors(json, "outputs", &model->main->outputs, model->output_names);
    json_open(json, "profiles", '[');
    for (int i = 0; i < plan->variants.count; i++)
        json_profile(json, &plan->variants.items[i]);
    json_close(json, ']');
    json_open(json, "memory", '{');
    json_integer(json, "weight_bytes", weight_size(plan));
    json_integer(json, "activation_bytes", plan_memory_size(plan));
    json_integer(json, "live_peak_bytes", live_peak(plan));
    json_close(json, '}');

    const Linker *linked = &plan->linked;
    int64_t *first_buffers = NEW_ARRAY(json->arena, int64_t, linked->programs.count + 1);
    for (int i = 0; i < linked->programs.count; i++)
        first_buffers[i + 1] = first_buffers[i] + linked->programs.items[i]->slots.count;
    json_open(json, "layers", '[');
    for (int i = 0; i < linked->layers.count; i++)
        json_layer(json, plan, linked->layers.items[i], first_buffers[linked->layers.items[i]->program->number]);
    json_close(json, ']');
    json_close(json, '}');
}
