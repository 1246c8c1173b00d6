// The error of each output and each layer against float32, or against values that the samples hold.
#include "base/json.h"
#include "precision/calibration_session.h"

typedef struct {
    const char *tensor;
    Origin origin;
    DType dtype;
    bool is_measured;
    Deviation deviation;
} Measured;

typedef struct {
    Arena *arena;
    VEC(Measured) items;
} MeasuredList;

// ---- Exposing the layers ----

// Where the ONNX node that makes a tensor stands, which passes do not keep.
typedef struct {
    Origin origin;
    int position;
} Maker;

static Table *find_makers(Arena *arena, const Graph *g) {
    Table *makers = table_create(arena);
    FOR_EACH_NODE (node, g) {
        if (node->tensor_name && node->origin && node->op != OP_INPUT)
            table_put_string(makers, node->tensor_name,
                             arena_copy(arena, &(Maker){*node->origin, node->id}, sizeof(Maker)));
    }
    return makers;
}

// The tensors that outlast the passes become outputs only afterwards, so they have the types of the real engine.
static void expose_layers(void *argument, Model *model, const PassOptions *options) {
    MeasuredList *layers = argument;
    const Table *makers = find_makers(layers->arena, model->main);
    Measured *by_position = NEW_ARRAY(layers->arena, Measured, model->main->next_id);
    int positions = model->main->next_id;
    // Folding the next layer's scale into an 8-bit layer would leave it with no value of its own.
    PassOptions kept = *options;
    kept.disabled = arena_format(layers->arena, "fold-requantization,%s", options->disabled ? options->disabled : "");
    model->keeps_names = true;
    passes_run(model, &kept);
    model->keeps_names = false;

    NodeList nodes = {0};
    FOR_EACH_NODE (node, model->main) {
        const Maker *maker = node->tensor_name ? table_get_string(makers, node->tensor_name) : NULL;
        if (!maker || !dtype_is_float(node->dtype) || node->is_constant || node->op == OP_BROADCAST ||
            node->shape.rank > KILN_MAX_RANK)
            continue;
        by_position[maker->position] = (Measured){node->tensor_name, maker->origin, node->dtype};
        VEC_PUSH(layers->arena, &nodes, node);
    }
    for (int i = 0; i < positions; i++)
        if (by_position[i].tensor)
            VEC_PUSH(layers->arena, &layers->items, by_position[i]);
    probe_add_outputs(model, &nodes);
}

static void expose_exact_layers(void *argument, Model *model, const PassOptions *options) {
    PassOptions exact = *options;
    exact.weight_bits = 0;
    expose_layers(argument, model, &exact);
}

// ---- Measuring ----

static bool has_output(const Probe *probe, Table **outputs, Arena *arena, const char *name) {
    if (!*outputs) {
        *outputs = table_create(arena);
        for (int i = 0; i < kiln_engine_output_count(probe->engine); i++)
            table_put_string(*outputs, kiln_engine_output(probe->engine, i)->name, *outputs);
    }
    return table_get_string(*outputs, name) != NULL;
}

static void measure(const CalibrationSession *session, MeasuredList *list, const Probe *actual, const Probe *exact) {
    Table *exact_outputs = NULL;
    for (const Sample *sample = session->kept.items; sample < session->kept.items + session->kept.count; sample++) {
        log_progress(session->log, "comparing", sample - session->kept.items, session->kept.count);
        probe_run(actual, sample);
        probe_run(exact, sample);
        for (Measured *item = list->items.items; item < list->items.items + list->items.count; item++) {
            const kiln_tensor *saved = sample_find(sample, item->tensor);
            if (!saved && !has_output(exact, &exact_outputs, list->arena, item->tensor))
                continue;
            Arena *scratch = arena_scratch();
            kiln_tensor value = probe_read(scratch, actual, item->tensor);
            kiln_tensor reference = saved ? *saved : probe_read(scratch, exact, item->tensor);
            deviation_add(&item->deviation, &value, &reference);
            item->is_measured = true;
            arena_destroy(scratch);
        }
    }
}

// ---- The report ----

static const char *kept_text(Arena *arena, const char *text) { return text ? arena_format(arena, "%s", text) : NULL; }

// Gives the measured items, and adds them to the JSON.
static const kiln_deviation *const *report_list(Text *json, const char *key, const MeasuredList *list, int *count) {
    Arena *arena = json->arena;
    const kiln_deviation **rows = NEW_ARRAY(arena, const kiln_deviation *, list->items.count);
    json_open(json, key, '[');
    for (const Measured *item = list->items.items; item < list->items.items + list->items.count; item++) {
        if (!item->is_measured)
            continue;
        const bool is_layer = item->origin.name;
        const kiln_deviation row = {.name = kept_text(arena, is_layer ? item->origin.name : item->tensor),
                                    .op_type = kept_text(arena, item->origin.op_type),
                                    .tensor = kept_text(arena, is_layer ? item->tensor : NULL),
                                    .dtype = item->dtype,
                                    .error = deviation_error(&item->deviation),
                                    .largest_error = item->deviation.largest_error,
                                    .largest_value = item->deviation.largest_value,
                                    .non_finite = item->deviation.non_finite};
        rows[(*count)++] = arena_copy(arena, &row, sizeof row);
        json_open(json, NULL, '{');
        json_put_integer(json, "non_finite", row.non_finite);
        json_put_string(json, "name", row.name);
        if (is_layer) {
            json_put_string(json, "op_type", row.op_type);
            json_put_string(json, "tensor", row.tensor);
            json_put_string(json, "dtype", dtype_name(row.dtype));
        }
        json_put_number(json, "error", row.error);
        json_put_number(json, "largest_error", row.largest_error);
        json_put_number(json, "largest_value", row.largest_value);
        json_close(json, '}');
    }
    json_close(json, ']');
    return rows;
}

static const Measured *first_beyond(const MeasuredList *list, double tolerance, bool must_overflow) {
    for (const Measured *item = list->items.items; item < list->items.items + list->items.count; item++)
        if (must_overflow ? item->deviation.non_finite > 0 : deviation_error(&item->deviation) > tolerance)
            return item;
    return NULL;
}

static void write_report(const CalibrationSession *session, const MeasuredList *outputs, const MeasuredList *layers) {
    Comparison *comparison = session->request->comparison;
    const Measured *divergence = first_beyond(layers, comparison->tolerance, false),
                   *overflow = first_beyond(layers, 0, true);
    kiln_comparison *report = &comparison->report;
    Text json = text_create(comparison->arena);
    *report = (kiln_comparison){.samples = session->kept.count,
                                .passed = !first_beyond(outputs, comparison->tolerance, false),
                                .first_divergence = divergence ? kept_text(json.arena, divergence->origin.name) : NULL,
                                .first_overflow = overflow ? kept_text(json.arena, overflow->origin.name) : NULL};
    json_open(&json, NULL, '{');
    json_put_integer(&json, "samples", report->samples);
    json_put_bool(&json, "passed", report->passed);
    json_put_number(&json, "tolerance", comparison->tolerance);
    json_put_string(&json, "first_divergence", report->first_divergence);
    json_put_string(&json, "first_overflow", report->first_overflow);
    report->outputs = report_list(&json, "outputs", outputs, &report->output_count);
    report->layers = report_list(&json, "layers", layers, &report->layer_count);
    json_close(&json, '}');
    report->json = json.data;
}

// Storing every layer changes what is fused, so the outputs are measured on an engine that has nothing exposed.
void compare_with_float32(CalibrationSession *session) {
    session_keep_samples(session, "comparing");
    Arena *arena = arena_scratch();
    Precision precision = session->source->precision;
    MeasuredList outputs = {arena}, layers = {arena}, exact_layers = {arena};
    Probe exact = probe_create(arena, session, PRECISION_FP32, NULL, expose_exact_layers, &exact_layers);
    Probe real = probe_create(arena, session, precision, &session->decisions, NULL, NULL);
    for (int i = 0; i < kiln_engine_output_count(real.engine); i++)
        VEC_PUSH(arena, &outputs.items, (Measured){kiln_engine_output(real.engine, i)->name});
    measure(session, &outputs, &real, &exact);
    Probe exposed = probe_create(arena, session, precision, &session->decisions, expose_layers, &layers);
    measure(session, &layers, &exposed, &exact);
    write_report(session, &outputs, &layers);
    arena_destroy(arena);
}
