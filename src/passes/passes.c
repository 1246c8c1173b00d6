#include "passes/quantize.h"

#include <string.h>

typedef struct {
    const char *name; // its off switch; NULL for a pass that decides what the results are
    void (*run)(Graph *g, const PassContext *context);
} Pass;

static const Pass optimizing_passes[] = {
    {"simplify", pass_simplify},       {"loops", pass_loops},
    {"raise-gelu", pass_raise_gelu},   {"raise-attention", pass_raise_attention},
    {"layout", pass_layout},           {"narrow-slices", pass_narrow_slices},
    {"simplify", pass_simplify},       {"raise-quantized", pass_raise_quantized},
    {"fold-affine", pass_fold_affine}, {"merge-products", pass_merge_products},
};

static const Pass typing_passes[] = {
    {NULL, pass_quantize},
    {"fold-requantization", pass_fold_affine},
    {NULL, pass_precision},
};

bool name_is_listed(const char *list, const char *name) {
    for (size_t length = strlen(name); list && *list;) {
        list += strspn(list, ", ");
        size_t own = strcspn(list, ", ");
        if (own == length && memcmp(list, name, length) == 0)
            return true;
        list += own;
    }
    return false;
}

// Inner bodies go first, so that what leaves them is treated with the graph around them.
static void run_pass(const Pass *pass, Graph *g, const PassContext *context) {
    FOR_EACH_NODE (node, g) {
        Graph *bodies[2];
        for (int i = node_bodies(node, bodies); i-- > 0;)
            run_pass(pass, bodies[i], context);
    }
    graph_sweep_if_grown(g);
    pass->run(g, context);
#ifndef NDEBUG
    graph_verify(g);
#endif
}

static void run_passes(const Pass *passes, int count, const PassContext *context) {
    const char *disabled = context->options.disabled;
    for (const Pass *pass = passes; pass < passes + count; pass++) {
        if (pass->name && (name_is_listed(disabled, pass->name) || name_is_listed(disabled, "passes")))
            continue;
        kiln_status status;
        CATCH(status, run_pass(pass, context->model->main, context));
        if (kiln_status_code(status) == KILN_INTERNAL && pass->name)
            status = status_prefix(status, "in the pass \"%s\", which the option \"disable\" turns off", pass->name);
        if (status)
            fail_with(status);
    }
}

// ---- Precision ----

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
    return precision_is_quantized(precision) ? available(context, PRECISION_FP16) : PRECISION_FP32;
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

// ---- Running them ----

PassContext *passes_optimize(Arena *arena, Model *model, const PassOptions *options) {
    PassContext *context = NEW(arena, PassContext);
    *context = (PassContext){model, *options, decisions_read(arena, options->decisions)};
    warn_about_precision(context);
    attach_ranges(arena, context);
    run_passes(optimizing_passes, COUNT(optimizing_passes), context);
    return context;
}

void passes_choose_types(const PassContext *context) { run_passes(typing_passes, COUNT(typing_passes), context); }

void passes_run(Model *model, const PassOptions *options) {
    Arena *scratch = arena_scratch();
    passes_choose_types(passes_optimize(scratch, model, options));
    arena_destroy(scratch);
}
