#include "tune/check_shapes.h"

typedef struct {
    const Model *model;
    VEC(Dim) requirements;
    int64_t *values;
    bool moves_only_guesses;
} ShapeSearch;

static bool may_move(const ShapeSearch *search, const Symbol *symbol) {
    return search->moves_only_guesses ? symbol->is_guessed : !symbol->definer;
}

// Sizes with one typical value move together, since the model may need them to be equal.
static bool try_value(const ShapeSearch *search, int64_t typical, int64_t value) {
    for (int i = 0; i < search->model->symbols.count; i++) {
        const Symbol *symbol = search->model->symbols.items[i];
        if (may_move(search, symbol) && symbol->typical == typical)
            search->values[i] = max_i64(symbol->min, value);
    }
    for (int i = 0; i < search->requirements.count; i++)
        if (!dim_eval(search->requirements.items[i], search->values, NULL))
            return false;
    return true;
}

// Steps double, so that a size which must be a multiple of a power of two is found too.
static void lower_size(const ShapeSearch *search, int64_t typical, OtherShape shape) {
    for (int64_t step = 1; step < typical && step <= INT32_MAX; step *= 2)
        if (try_value(search, typical, shape == SHAPE_LEAST ? step : typical - step))
            return;
    try_value(search, typical, typical);
}

static ShapeSearch search_from_typical(Arena *arena, const Model *model, Schedule *const *schedules, int count) {
    ShapeSearch search = {model, .values = NEW_ARRAY(arena, int64_t, model->symbols.count)};
    for (int i = 0; i < model->symbols.count; i++)
        search.values[i] = model->symbols.items[i]->typical;
    for (int i = 0; i < count; i++) {
        const Graph *graph = schedules[i]->graph;
        for (int j = 0; j < graph->requirements.count; j++)
            if (dim_typical(graph->requirements.items[j].holds))
                VEC_PUSH(arena, &search.requirements, graph->requirements.items[j].holds);
    }
    return search;
}

// The typical values of the sizes that may move, each once, in the order of the inputs and their axes.
static int list_typical_values(Arena *arena, const ShapeSearch *search, int64_t **values) {
    Table *listed = table_create(arena);
    int count = 0;
    *values = NEW_ARRAY(arena, int64_t, search->model->symbols.count);
    for (int i = 0; i < search->model->symbols.count; i++) {
        const Symbol *symbol = search->model->symbols.items[i];
        if (!may_move(search, symbol) || table_get(listed, &symbol->typical, sizeof symbol->typical))
            continue;
        table_put(listed, &symbol->typical, sizeof symbol->typical, listed);
        (*values)[count++] = symbol->typical;
    }
    return count;
}

static const int64_t *other_symbols(Arena *arena, const Model *model, Schedule *const *schedules, int count,
                                    OtherShape shape) {
    ShapeSearch search = search_from_typical(arena, model, schedules, count);
    int64_t *typical;
    for (int i = 0, n = list_typical_values(arena, &search, &typical); i < n; i++)
        lower_size(&search, typical[i], shape);
    return search.values;
}

int64_t *scaled_symbols(Arena *arena, const Model *model, Schedule *const *schedules, int count, double factor) {
    ShapeSearch search = search_from_typical(arena, model, schedules, count);
    search.moves_only_guesses = true;
    int64_t *typical;
    for (int i = 0, n = list_typical_values(arena, &search, &typical); i < n; i++) {
        const int64_t scaled = (int64_t)((double)typical[i] * factor);
        if (scaled > 0 && try_value(&search, typical[i], scaled))
            break;
        try_value(&search, typical[i], typical[i]);
    }
    return search.values;
}

static bool has_positive_sizes(const Node *node, const int64_t *symbols) {
    for (int axis = 0; axis < node->shape.rank; axis++)
        if (dim_eval(node->shape.dims[axis], symbols, NULL) <= 0)
            return false;
    return true;
}

static bool lies_in_buffer(const Port *port, const int64_t *symbols) {
    if (dim_needs_run(port->offset) || !has_positive_sizes(port->buffer->node, symbols))
        return false;
    const int64_t offset = dim_eval(port->offset, symbols, NULL);
    return offset >= 0 && offset + dim_eval(port_span(port), symbols, NULL) <=
                              dim_eval(shape_elements(&port->buffer->node->shape), symbols, NULL);
}

static bool is_safe(const Group *group, const int64_t *symbols) {
    for (int i = 0; i < group->n_symbols; i++)
        if (group->symbols[i]->definer)
            return false;
    for (int i = 0; i < group->n_nodes; i++)
        if (!has_positive_sizes(group->nodes[i], symbols))
            return false;
    for (int i = 0; i < group->n_ports; i++)
        if (!lies_in_buffer(&group->ports[i], symbols))
            return false;
    for (int i = 0; i < group->n_parts; i++)
        if (!is_safe(group->parts[i], symbols))
            return false;
    return true;
}

bool can_run_other_shape(const Group *group, const int64_t *symbols) {
    bool differ = false;
    for (int i = 0; i < group->n_symbols; i++)
        differ |= symbols[group->symbols[i]->id] != group->symbols[i]->typical;
    return differ && is_safe(group, symbols);
}

static void mark_unfit(void *is_unfit, const Atom *atom) {
    if (atom->kind == ATOM_SYMBOL)
        ((bool *)is_unfit)[atom->symbol->id] = true;
}

CheckShapes check_shapes_of(Arena *arena, const Model *model, Schedule *const *schedules, int count) {
    // Typical values are guesses, one symbol at a time, so together they need not make shapes that the model takes.
    bool *is_unfit = NEW_ARRAY(arena, bool, model->symbols.count);
    for (int i = 0; i < count; i++) {
        const Graph *graph = schedules[i]->graph;
        for (int j = 0; j < graph->requirements.count; j++)
            if (!dim_typical(graph->requirements.items[j].holds))
                dim_visit(graph->requirements.items[j].holds, mark_unfit, is_unfit);
    }
    CheckShapes shapes = {is_unfit};
    for (OtherShape shape = 0; shape < OTHER_SHAPES; shape++)
        shapes.others[shape] = other_symbols(arena, model, schedules, count, shape);
    return shapes;
}

static bool is_unfit_symbol(const void *is_unfit, const Atom *atom) {
    return atom->kind == ATOM_SYMBOL && ((const bool *)is_unfit)[atom->symbol->id];
}

bool can_run_typical_shape(const Group *group, const CheckShapes *shapes) {
    bool is_unfit = false;
    for (int i = 0; i < group->n_symbols; i++)
        is_unfit |= shapes->is_unfit[group->symbols[i]->id];
    for (int port = 0; port < group->n_ports; port++)
        is_unfit |= dim_any(group->ports[port].offset, is_unfit_symbol, shapes->is_unfit);
    for (int port = group->n_inputs; port < group->n_ports && !is_unfit; port++)
        if (dim_typical(shape_elements(&group->ports[port].node->shape)) > 0)
            return true;
    return false;
}
