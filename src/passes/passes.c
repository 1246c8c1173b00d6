#include "passes/pass.h"

#include <string.h>

typedef struct {
    const char *name; // its off switch; NULL for a pass that decides what the results are
    void (*run)(Graph *g, const PassOptions *options);
} Pass;

static const Pass passes[] = {
    {"simplify", pass_simplify},
    {"loops", pass_loops},
    {"raise-gelu", pass_raise_gelu},
    {"raise-attention", pass_raise_attention},
    {"layout", pass_layout},
    {"narrow-slices", pass_narrow_slices},
    {"simplify", pass_simplify},
    {"fold-affine", pass_fold_affine},
    {"merge-products", pass_merge_products},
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
static void run_pass(const Pass *pass, Graph *g, const PassOptions *options) {
    FOR_EACH_NODE (node, g) {
        Graph *bodies[2];
        for (int i = node_bodies(node, bodies); i-- > 0;)
            run_pass(pass, bodies[i], options);
    }
    graph_sweep(g);
    pass->run(g, options);
#ifndef NDEBUG
    graph_verify(g);
#endif
}

void passes_run(Model *model, const PassOptions *options) {
    for (const Pass *pass = passes; pass < passes + COUNT(passes); pass++) {
        if (pass->name &&
            (name_is_listed(options->disabled, pass->name) || name_is_listed(options->disabled, "passes")))
            continue;
        kiln_status status;
        CATCH(status, run_pass(pass, model->main, options));
        if (kiln_status_code(status) == KILN_INTERNAL && pass->name)
            status = status_prefix(status, "in the pass \"%s\", which the option \"disable\" turns off", pass->name);
        if (status)
            fail_with(status);
    }
}
