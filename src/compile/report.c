#include "compile/report.h"

#include "base/record.h"

// ---- Writing ----

static void put_integer(Text *out, int64_t value) { record_put_word(out, (uint64_t)value); }

static void put_port(Text *out, const kiln_port_info *port) {
    record_put_string(out, port->tensor->name);
    put_integer(out, port->tensor->dtype);
    put_integer(out, port->tensor->rank);
    for (int axis = 0; axis < port->tensor->rank; axis++) {
        put_integer(out, port->tensor->shape[axis]);
        record_put_string(out, port->tensor->sizes[axis]);
    }
    record_put_string(out, port->role);
    record_put_string(out, port->layout);
    put_integer(out, port->buffer);
}

static void put_ports(Text *out, const kiln_port_info *const *ports, int count) {
    put_integer(out, count);
    for (int i = 0; i < count; i++)
        put_port(out, ports[i]);
}

static void put_layer(Text *out, const kiln_layer_info *layer) {
    const char *texts[] = {layer->name, layer->kind, layer->tactic, layer->config, layer->precision};
    for (int i = 0; i < COUNT(texts); i++)
        record_put_string(out, texts[i]);
    const int64_t numbers[] = {layer->profile,         layer->is_step,      layer->parent,
                               layer->workspace_bytes, layer->weight_bytes, layer->output_bytes};
    for (int i = 0; i < COUNT(numbers); i++)
        put_integer(out, numbers[i]);
    record_put_double(out, layer->time_us);
    put_integer(out, layer->node_count);
    for (int i = 0; i < layer->node_count; i++) {
        record_put_string(out, layer->node_names[i]);
        record_put_string(out, layer->op_types[i]);
    }
    put_ports(out, layer->inputs, layer->input_count);
    put_ports(out, layer->outputs, layer->output_count);
}

void report_write(Text *out, const Report *report) {
    const kiln_engine_info *info = &report->info;
    const char *texts[] = {report->version, report->target,    report->batch_obstacle ? report->batch_obstacle : "",
                           info->device,    info->description, info->precision};
    for (int i = 0; i < COUNT(texts); i++)
        record_put_string(out, texts[i]);
    put_integer(out, info->weight_bytes);
    put_integer(out, info->activation_bytes);
    put_integer(out, info->live_peak_bytes);
    put_integer(out, report->profiles.count);
    for (int i = 0; i < report->profiles.count; i++) {
        put_integer(out, report->profiles.items[i].activation_bytes);
        put_integer(out, report->profiles.items[i].live_peak_bytes);
    }
    put_integer(out, info->layer_count);
    for (int i = 0; i < info->layer_count; i++)
        put_layer(out, info->layers[i]);
}

// ---- Reading ----

static int64_t get_integer(Bytes *in) { return (int64_t)record_word(in); }

// Each item takes at least a word.
static int get_count(Bytes *in) {
    uint64_t count = record_word(in);
    if (count > in->size / sizeof count || count > INT32_MAX)
        record_fail("its report is malformed");
    return (int)count;
}

static const kiln_port_info *get_port(Arena *arena, Bytes *in) {
    kiln_tensor_info *tensor = NEW(arena, kiln_tensor_info);
    tensor->name = record_string(in);
    tensor->dtype = (kiln_dtype)get_integer(in);
    if (!dtype_is_valid(tensor->dtype))
        record_fail("its report is malformed");
    tensor->rank = get_count(in);
    int64_t *shape = NEW_ARRAY(arena, int64_t, tensor->rank);
    const char **sizes = NEW_ARRAY(arena, const char *, tensor->rank);
    for (int axis = 0; axis < tensor->rank; axis++) {
        shape[axis] = get_integer(in);
        sizes[axis] = record_string(in);
    }
    tensor->shape = shape;
    tensor->sizes = sizes;
    kiln_port_info *port = NEW(arena, kiln_port_info);
    port->tensor = tensor;
    port->role = record_string(in);
    port->layout = record_string(in);
    port->buffer = get_integer(in);
    return port;
}

static const kiln_port_info **get_ports(Arena *arena, Bytes *in, int *count) {
    *count = get_count(in);
    const kiln_port_info **ports = NEW_ARRAY(arena, const kiln_port_info *, *count);
    for (int i = 0; i < *count; i++)
        ports[i] = get_port(arena, in);
    return ports;
}

static const kiln_layer_info *get_layer(Arena *arena, Bytes *in) {
    kiln_layer_info *layer = NEW(arena, kiln_layer_info);
    const char **texts[] = {&layer->name, &layer->kind, &layer->tactic, &layer->config, &layer->precision};
    for (int i = 0; i < COUNT(texts); i++)
        *texts[i] = record_string(in);
    layer->profile = (int)get_integer(in);
    layer->is_step = (int)get_integer(in);
    layer->parent = (int)get_integer(in);
    layer->workspace_bytes = get_integer(in);
    layer->weight_bytes = get_integer(in);
    layer->output_bytes = get_integer(in);
    layer->time_us = record_double(in);
    layer->node_count = get_count(in);
    const char **names = NEW_ARRAY(arena, const char *, layer->node_count);
    const char **op_types = NEW_ARRAY(arena, const char *, layer->node_count);
    for (int i = 0; i < layer->node_count; i++) {
        names[i] = record_string(in);
        op_types[i] = record_string(in);
    }
    layer->node_names = names;
    layer->op_types = op_types;
    layer->inputs = get_ports(arena, in, &layer->input_count);
    layer->outputs = get_ports(arena, in, &layer->output_count);
    return layer;
}

Report report_read(Arena *arena, Bytes in) {
    Report report = {.info.is_as_built = true};
    kiln_engine_info *info = &report.info;
    const char **texts[] = {&report.version, &report.target,     &report.batch_obstacle,
                            &info->device,   &info->description, &info->precision};
    for (int i = 0; i < COUNT(texts); i++)
        *texts[i] = record_string(&in);
    report.batch_obstacle = *report.batch_obstacle ? report.batch_obstacle : NULL;
    info->weight_bytes = get_integer(&in);
    info->activation_bytes = get_integer(&in);
    info->live_peak_bytes = get_integer(&in);
    for (int count = get_count(&in); report.profiles.count < count;) {
        const int64_t activation_bytes = get_integer(&in);
        VEC_PUSH(arena, &report.profiles, (ProfileMemory){activation_bytes, get_integer(&in)});
    }
    info->layer_count = get_count(&in);
    const kiln_layer_info **layers = NEW_ARRAY(arena, const kiln_layer_info *, info->layer_count);
    for (int i = 0; i < info->layer_count; i++)
        layers[i] = get_layer(arena, &in);
    info->layers = layers;
    return report;
}
