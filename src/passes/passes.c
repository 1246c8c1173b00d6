#include "passes/passes.h"

#include <string.h>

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

static void run_on(Graph *graph) {
    FOR_EACH_NODE (node, graph) {
        Graph *bodies[2];
        for (int i = node_bodies(node, bodies); i-- > 0;)
            run_on(bodies[i]);
    }
    graph_sweep(graph);
    graph_verify(graph);
}

void passes_run(Model *model, const PassOptions *options) {
    (void)options;
    run_on(model->main);
}
