#include "cli/layers.h"

#include "base/json.h"
#include "cli/console.h"
#include "cli/engines.h"
#include "cli/files.h"

#include <stdio.h>

enum { MOST_OPERATORS_SHOWN = 6 };

// The text of inspect.html, which the build embeds. DATA_MARK stands where the engine's description goes.
extern const char inspect_page[];
static const char DATA_MARK[] = "\"the engine goes here\"";

const char *type_text(const kiln_tensor_info *tensor) {
    bool symbolic = false;
    for (int axis = 0; axis < tensor->rank; axis++)
        symbolic |= tensor->shape[axis] < 0;
    const char *sizes = join((Words){(const char **)tensor->sizes, tensor->rank}, symbolic ? " x " : "x");
    return printable(formatted("%s %s", kiln_dtype_name(tensor->dtype), tensor->rank ? sizes : "scalar"));
}

const char *operators_text(const kiln_layer_info *layer) {
    Words operators = {0};
    for (int i = 0; i < layer->node_count && i <= MOST_OPERATORS_SHOWN; i++)
        PUSH(operators, i < MOST_OPERATORS_SHOWN ? layer->op_types[i] : "...");
    return printable(join(operators, "+"));
}

void print_layers(const kiln_engine_info *info, const Series *times) {
    double total = 0;
    for (int i = 0; times && i < info->layer_count; i++)
        total += info->layers[i]->parent < 0 ? statistics(times[i]).median : 0;
    printf("%4s %10s %6s  %-22s %-28s %s\n", "#", times ? "time us" : "tuned us", times ? "share" : "", "tactic",
           "output", "layer");
    for (int i = 0; i < info->layer_count; i++) {
        const kiln_layer_info *layer = info->layers[i];
        double microseconds = times ? statistics(times[i]).median * 1e3 : layer->time_us;
        printf("%4d %10s %6s  %-22s %-28s %s%s (%s)%s\n", i, microseconds > 0 ? formatted("%.1f", microseconds) : "-",
               total > 0 ? formatted("%.1f%%", microseconds / 1e3 / total * 100) : "", layer->tactic,
               layer->output_count ? type_text(layer->outputs[0]->tensor) : "", layer->parent < 0 ? "" : "  ",
               printable(layer->name), operators_text(layer), *layer->config ? formatted(" [%s]", layer->config) : "");
    }
}

void write_trace(const char *path, const kiln_engine_info *info, const Series *times) {
    Text json = text_create(command_arena);
    json_open(&json, NULL, '{');
    json_open(&json, "traceEvents", '[');
    double clock = 0;
    for (int i = 0; i < info->layer_count; i++) {
        const kiln_layer_info *layer = info->layers[i];
        double duration = statistics(times[i]).median * 1e3;
        if (duration <= 0 || layer->parent >= 0)
            continue;
        json_open(&json, NULL, '{');
        json_put_string(&json, "name", layer->name);
        json_put_string(&json, "cat", layer->kind);
        json_put_string(&json, "ph", "X");
        json_put_integer(&json, "pid", 0);
        json_put_integer(&json, "tid", 0);
        json_put_decimal(&json, "ts", clock);
        json_put_decimal(&json, "dur", duration);
        json_open(&json, "args", '{');
        json_put_string(&json, "tactic", layer->tactic);
        json_put_string(&json, "operators", operators_text(layer));
        json_close(&json, '}');
        json_close(&json, '}');
        clock += duration;
    }
    json_close(&json, ']');
    json_close(&json, '}');
    write_line(path, &json);
}

void write_page(const char *path, const char *title, const kiln_engine *engine, const Series *times) {
    const char *description;
    check(kiln_engine_describe(engine, &description));
    Text json = text_create(command_arena);
    json_open(&json, NULL, '{');
    json_put_string(&json, "title", title);
    json_open(&json, "times", '[');
    for (int i = 0; times && i < kiln_engine_layer_count(engine); i++)
        json_put_decimal(&json, NULL, statistics(times[i]).median * 1e3);
    json_close(&json, ']');
    const char *data = formatted("%s, \"engine\": %s}", json.data, description);
    const char *mark = strstr(inspect_page, DATA_MARK);
    Text page = text_create(command_arena);
    text_append(&page, inspect_page, (size_t)(mark - inspect_page));
    // JSON has "<" only inside strings, and without that character nothing can end the script element.
    for (; *data; data++)
        text_append(&page, *data == '<' ? "\\u003c" : data, *data == '<' ? strlen("\\u003c") : 1);
    text_format(&page, "%s", mark + strlen(DATA_MARK));
    write_text(path, page.data);
}
