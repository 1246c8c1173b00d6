#include "passes/precision/quantize.h"

typedef struct {
    const char *name; // its off switch; NULL for a pass that decides what the results are
    void (*run)(Graph *g, const PassContext *context);
} Pass;

static const Pass optimizing_passes[] = {
    {"simplify", pass_simplify},
    {"loops", pass_loops},
    {"raise-gelu", pass_raise_gelu},
    {"raise-attention", pass_raise_attention},
    {"layout", pass_layout},
    {"narrow-slices", pass_narrow_slices},
    {"concats", pass_concats},
    {"simplify", pass_simplify},
    {"raise-quantized", pass_raise_quantized},
    {"fold-affine", pass_fold_affine},
    {"order-filters", pass_order_filters},
    {"merge-branches", pass_merge_branches},
    {"tie-embeddings", pass_tie_embeddings},
    {NULL, pass_pack_weights},
    {"merge-products", pass_merge_gemms},
};

static const Pass typing_passes[] = {
    {NULL, pass_quantize},
    {"fold-requantization", pass_fold_affine},
    {NULL, pass_precision},
    {"fold-norms", pass_fold_norms},
};

int passes_count(void) { return COUNT(optimizing_passes) + COUNT(typing_passes); }

const char *passes_name(int index) {
    int first_typing = COUNT(optimizing_passes);
    return index < first_typing ? optimizing_passes[index].name : typing_passes[index - first_typing].name;
}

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
    graph_dce_if_grown(g);
    pass->run(g, context);
#ifndef NDEBUG
    graph_verify(g);
#endif
}

static void run_passes(const Pass *passes, int count, const PassContext *context) {
    const char *disabled = context->options.disabled;
    for (const Pass *volatile pass = passes; pass < passes + count; pass++) {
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

PassContext *passes_optimize(Arena *arena, Model *model, const PassOptions *options) {
    PassContext *context = pass_context_create(arena, model, options);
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
