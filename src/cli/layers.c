#include "cli/layers.h"

#include "cli/console.h"
#include "cli/engines.h"
#include "cli/files.h"

#include <stdio.h>
#include <string.h>

enum { MOST_OPERATORS_SHOWN = 6 };

// The text of inspect.html, which the build embeds. DATA_MARK stands where the engine's description goes.
extern const char inspect_page[];
static const char DATA_MARK[] = "\"the engine goes here\"";

const char *type_text(const Json *tensor) {
    Words sizes = {0};
    bool symbolic = false;
    FOR_EACH_MEMBER (size, json_get(tensor, "shape")) {
        PUSH(sizes, size->text);
        symbolic |= size->text[strspn(size->text, "0123456789")] != '\0';
    }
    return printable(
        formatted("%s %s", json_text(tensor, "dtype"), sizes.count ? join(sizes, symbolic ? " x " : "x") : "scalar"));
}

const char *operators_text(const Json *layer) {
    Words operators = {0};
    FOR_EACH_MEMBER (node, json_get(layer, "nodes"))
        PUSH(operators, operators.count < MOST_OPERATORS_SHOWN ? json_text(node, "op_type") : "...");
    if (operators.count > MOST_OPERATORS_SHOWN)
        operators.count = MOST_OPERATORS_SHOWN + 1;
    return printable(join(operators, "+"));
}

void print_layers(const Json *description, const Series *times) {
    const Json *layers = json_get(description, "layers");
    double total = 0;
    for (int i = 0; times && i < layers->members.count; i++)
        total += json_number(layers->members.items[i], "parent") < 0 ? statistics(times[i]).median : 0;
    printf("%4s %10s %6s  %-22s %-28s %s\n", "#", times ? "time us" : "tuned us", times ? "share" : "", "tactic",
           "output", "layer");
    for (int i = 0; i < layers->members.count; i++) {
        const Json *layer = layers->members.items[i], *outputs = json_get(layer, "outputs");
        double microseconds = times ? statistics(times[i]).median * 1e3 : json_number(layer, "time_us");
        const char *config = json_text(layer, "config");
        printf("%4d %10s %6s  %-22s %-28s %s%s (%s)%s\n", i, microseconds > 0 ? formatted("%.1f", microseconds) : "-",
               total > 0 ? formatted("%.1f%%", microseconds / 1e3 / total * 100) : "", json_text(layer, "tactic"),
               outputs->members.count ? type_text(outputs->members.items[0]) : "",
               json_number(layer, "parent") < 0 ? "" : "  ", printable(json_text(layer, "name")), operators_text(layer),
               *config ? formatted(" [%s]", config) : "");
    }
}

void write_trace(const char *path, const Json *description, const Series *times) {
    const Json *layers = json_get(description, "layers");
    Words events = {0};
    double clock = 0;
    for (int i = 0; i < layers->members.count; i++) {
        const Json *layer = layers->members.items[i];
        double duration = statistics(times[i]).median * 1e3;
        if (duration <= 0 || json_number(layer, "parent") >= 0)
            continue;
        PUSH(
            events,
            formatted("{\"name\": %s, \"cat\": %s, \"ph\": \"X\", \"pid\": 0, \"tid\": 0, \"ts\": %.3f, \"dur\": %.3f, "
                      "\"args\": {\"tactic\": %s, \"operators\": %s}}",
                      json_quote(json_text(layer, "name")), json_quote(json_text(layer, "kind")), clock, duration,
                      json_quote(json_text(layer, "tactic")), json_quote(operators_text(layer))));
        clock += duration;
    }
    write_text(path, formatted("{\"traceEvents\": [\n%s\n]}\n", join(events, ",\n")));
}

void write_page(const char *path, const char *title, const kiln_engine *engine, const Series *times) {
    Words microseconds = {0};
    for (int i = 0; times && i < kiln_engine_layer_count(engine); i++)
        PUSH(microseconds, formatted("%.3f", statistics(times[i]).median * 1e3));
    const char *description;
    check(kiln_engine_describe(engine, &description));
    const char *data = formatted("{\"title\": %s, \"times\": [%s], \"engine\": %s}", json_quote(title),
                                 join(microseconds, ","), description);
    const char *mark = strstr(inspect_page, DATA_MARK);
    Text page = text_create(command_arena);
    text_append(&page, inspect_page, (size_t)(mark - inspect_page));
    // JSON has "<" only inside strings, and without that character nothing can end the script element.
    for (; *data; data++)
        text_append(&page, *data == '<' ? "\\u003c" : data, *data == '<' ? strlen("\\u003c") : 1);
    text_format(&page, "%s", mark + strlen(DATA_MARK));
    write_text(path, page.data);
}
