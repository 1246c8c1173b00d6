// Which precision holds for a node, given the options, the decisions and what the device has.
#include "passes/pass_context.h"

#include <strings.h>

const char *precision_name(Precision precision) {
    static const char *const names[] = {"fp32", "tf32", "fp16", "bf16", "int8", "fp8"};
    return names[precision];
}

Precision precision_parse(const char *name) {
    for (Precision precision = PRECISION_FP32; precision <= PRECISION_FP8; precision++)
        if (!strcasecmp(name, precision_name(precision)))
            return precision;
    fail(KILN_INVALID_ARGUMENT, "the precision must be fp32, tf32, fp16, bf16, int8 or fp8, not \"%s\"", name);
}

// bfloat16 is chosen for its range, which only float32 has too.
static Precision available(const PassContext *context, Precision precision) {
    if (!(context->options.lacking >> precision & 1))
        return precision;
    return precision_is_quantized(precision) ? available(context, context->options.unquantized) : PRECISION_FP32;
}

bool node_has_own_precision(const PassContext *context, const Node *node) {
    Precision precision;
    return node->origin && decisions_precision(&context->decisions, node->origin->name, &precision);
}

Precision node_precision(const PassContext *context, const Node *node) {
    Precision precision = context->options.precision;
    if (node->origin)
        decisions_precision(&context->decisions, node->origin->name, &precision);
    return available(context, precision);
}

Precision node_float_precision(const PassContext *context, const Node *node) {
    Precision precision = node_precision(context, node);
    return precision_is_quantized(precision) ? available(context, context->options.unquantized) : precision;
}

static void warn_about_precision(const PassContext *context) {
    const Log *log = context->model->log;
    unsigned wanted = 1U << context->options.precision;
    for (int i = 0; i < context->decisions.rules.count; i++)
        wanted |= 1U << context->decisions.rules.items[i].precision;
    for (Precision precision = PRECISION_FP32; precision <= PRECISION_FP8; precision++)
        if (wanted >> precision & 1 && available(context, precision) != precision)
            log_message(log, KILN_LOG_WARNING, "this device lacks %s, so %s is used instead", precision_name(precision),
                        precision_name(available(context, precision)));
    if (!strcmp(context->decisions.method, PLACEHOLDER_METHOD))
        log_message(log, KILN_LOG_WARNING,
                    "this engine has placeholder ranges: it is for timing only, and its results are wrong");
}

PassContext *pass_context_create(Arena *arena, Model *model, const PassOptions *options) {
    PassContext *context = NEW(arena, PassContext);
    *context = (PassContext){model, *options, decisions_read(arena, options->decisions)};
    warn_about_precision(context);
    return context;
}
