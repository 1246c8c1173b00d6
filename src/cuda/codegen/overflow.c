#include "cuda/codegen/overflow.h"

NarrowedStores narrowed_stores(Arena *arena, const Formula *formula) {
    NodeStores *nodes = NEW_ARRAY(arena, NodeStores, formula->group->n_nodes);
    const Step *steps = formula->steps.items;
    for (const Step *store = steps; store < steps + formula->steps.count; store++)
        if (store->kind == STEP_STORE && store->node) {
            nodes[store->node->id].count++;
            nodes[store->node->id].needs_low |=
                store->node->overflow_check != OVERFLOW_UPWARD && !steps[store->args[0]].fits_below;
        }
    Text list = text_create(arena);
    for (int id = 0; id < formula->group->n_nodes; id++)
        if (nodes[id].count)
            text_format(&list, "%sNarrowedValues<%d, %d, %d>", list.size ? ", " : "", id, !nodes[id].needs_low,
                        nodes[id].count);
    return (NarrowedStores){formula, nodes, list.size > 0, arena_format(arena, "NarrowedNodes<%s>", list.data)};
}

// A ReLU is free as a part of the rounding, as long as nothing else wants its result.
static Value before_relu(const Formula *formula, Value value) {
    const Step *step = &formula->steps.items[value];
    if (step->kind != STEP_MAP || step->map != MAP_MAX)
        return value;
    const Step *floor = &formula->steps.items[step->args[1]];
    return floor->kind == STEP_LITERAL && floor->literal.f == 0 ? step->args[0] : value;
}

void print_narrowed(Text *text, NarrowedStores *narrowed, const Step *store, const char *guard) {
    if (!store->node)
        return;
    NodeStores *node = &narrowed->nodes[store->node->id];
    text_format(text, "    elements_of<%d>(narrowed)[%d] = {v%d, %s};\n", store->node->id, node->n_printed++,
                node->needs_low ? store->args[0] : before_relu(narrowed->formula, store->args[0]), guard);
}
