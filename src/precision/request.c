#include "precision/precision.h"

#include "passes/precision/decisions.h"

const char *const precision_option_names[] = {"layer-precision", "calibration-method", "max-error", NULL};

const char *method_name(CalibrationMethod method) {
    static const char *const names[] = {"mse", "minmax", "entropy", "percentile", PLACEHOLDER_METHOD};
    return names[method];
}

static void set_layer_precisions(Arena *arena, PrecisionRequest *request, const char *list) {
    Text rules = text_create(arena);
    for (const char *at = list; *at;) {
        int length = (int)strcspn(at, ",");
        char *entry = arena_format(arena, "%.*s", length, at), *equals = strrchr(entry, '=');
        if (!equals || equals == entry)
            fail(KILN_INVALID_ARGUMENT, "a layer's precision must be written as PATTERN=PRECISION, not \"%s\"", entry);
        *equals = 0;
        decide_precision(&rules, DECISION_PATTERN, entry, precision_parse(equals + 1));
        at += length + (at[length] == ',');
    }
    if (!request->rules.arena)
        request->rules = text_create(arena);
    text_append(&request->rules, rules.data, rules.size);
}

static void set_method(PrecisionRequest *request, const char *value) {
    static const char prefix[] = "percentile:";
    static const double usual_percentile = 99.99, lowest_percentile = 50, all = 100;
    bool has_number = !strncmp(value, prefix, strlen(prefix));
    double percentile = has_number ? parse_number(value + strlen(prefix)) : usual_percentile;
    if (!(percentile >= lowest_percentile && percentile <= all))
        fail(KILN_INVALID_ARGUMENT, "the percentile must be a number from 50 to 100, not \"%s\"",
             value + strlen(prefix));
    for (CalibrationMethod method = METHOD_MSE; method <= METHOD_PLACEHOLDER; method++)
        if (has_number ? method == METHOD_PERCENTILE : !strcmp(value, method_name(method))) {
            request->method = method;
            request->percentile = percentile;
            return;
        }
    fail(KILN_INVALID_ARGUMENT,
         "the calibration method must be mse, minmax, entropy, percentile, percentile:P or placeholder, not \"%s\"",
         value);
}

static void set_max_error(PrecisionRequest *request, const char *value) {
    double error = parse_number(value);
    if (!(error > 0) || isinf(error))
        fail(KILN_INVALID_ARGUMENT, "max-error must be a positive number, such as 1e-2, not \"%s\"", value);
    request->max_error = error;
}

bool precision_request_set(Arena *arena, PrecisionRequest *request, const char *name, const char *value) {
    if (!strcmp(name, "layer-precision"))
        set_layer_precisions(arena, request, value);
    else if (!strcmp(name, "calibration-method"))
        set_method(request, value);
    else if (!strcmp(name, "max-error"))
        set_max_error(request, value);
    else
        return false;
    return true;
}
