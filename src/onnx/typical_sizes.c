// Sizes to tune for, where no profile gives them: the first guesses, changed until the graph takes them, and until its
// innermost layers have enough to do. Namesakes keep one value.
#include "onnx/open_sizes.h"

enum {
    LARGEST_SIZE = 1 << 22,
    ENOUGH_FRAMES = 128,     // for a length, after all its strides; an image or volume need only be left a pixel
    MOST_ELEMENTS = 1 << 27, // of a tensor, beyond which a length is not doubled
    NEARBY_SIZES = 64,       // tried above the guess, for a size that must be a multiple of something
    MOST_WORK = 1 << 24,     // in evaluations
};

typedef struct {
    const Model *model;
    int64_t *values;
    VEC(const Requirement *) requirements;
    VEC(const Node *) anchors;
    int64_t work;
} SizeSearch;

static void set_family(SizeSearch *search, const Symbol *symbol, int64_t value) {
    search->values[symbol->id] = value;
    for (int i = 0; i < search->model->symbols.count && symbol_has_namesakes(symbol); i++)
        if (symbols_are_namesakes(symbol, search->model->symbols.items[i]))
            search->values[i] = value;
    search->work += search->model->symbols.count / 16;
}

static int count_failures(SizeSearch *search) {
    int failures = 0;
    for (int i = 0; i < search->requirements.count; i++)
        failures += !holds_for(search->requirements.items[i], search->values);
    search->work += search->requirements.count;
    return failures;
}

static int64_t size_at(SizeSearch *search, Dim size) {
    int64_t value;
    search->work++;
    return dim_try_eval(size, search->values, &value) ? value : INT64_MAX;
}

// ---- Strides ----

// The least of the anchors' sizes that are enough once the symbol is very large, and so grow with it.
static int64_t narrowest_size(SizeSearch *search, const Symbol *symbol, int64_t value, int64_t enough) {
    int64_t narrowest = INT64_MAX, *sizes = NEW_ARRAY(arena_scratch(), int64_t, search->anchors.count * MAX_RANK);
    for (int is_large = 0; is_large <= 1; is_large++) {
        set_family(search, symbol, is_large ? LARGEST_SIZE : value);
        for (int i = 0; i < search->anchors.count; i++)
            for (int axis = 0; axis < search->anchors.items[i]->shape.rank; axis++) {
                const int64_t size = size_at(search, search->anchors.items[i]->shape.dims[axis]);
                if (!is_large)
                    sizes[i * MAX_RANK + axis] = size;
                else if (size >= enough)
                    narrowest = min_i64(narrowest, sizes[i * MAX_RANK + axis]);
            }
    }
    set_family(search, symbol, value);
    return narrowest;
}

static bool has_huge_tensor(SizeSearch *search) {
    for (int i = 0; i < search->anchors.count; i++) {
        const Shape *shape = &search->anchors.items[i]->shape;
        double elements = 1;
        for (int axis = 0; axis < shape->rank; axis++)
            elements *= (double)size_at(search, shape->dims[axis]);
        if (elements > MOST_ELEMENTS)
            return true;
    }
    return false;
}

// Returns the factor by which the size has grown.
static int64_t outgrow_strides(SizeSearch *search, const OpenSize *size) {
    const Symbol *symbol = dim_as_symbol(size->dim);
    const int64_t enough = size->rank < IMAGE_RANK ? ENOUGH_FRAMES : 1;
    int64_t value = search->values[symbol->id], best = value;
    int fewest = count_failures(search);
    while (value < LARGEST_SIZE && search->work < MOST_WORK && narrowest_size(search, symbol, value, enough) < enough) {
        set_family(search, symbol, value *= 2);
        if (has_huge_tensor(search))
            break;
        const int failures = count_failures(search);
        best = failures <= fewest ? value : best;
        fewest = (int)min_i64(fewest, failures);
    }
    set_family(search, symbol, best);
    return best / size->typical;
}

// Long signals come fewer at a time. And tactics for a small job suit a large one better than the other way round.
static void shrink_batch(SizeSearch *search, const OpenSizeList *free, const OpenSize *length, int64_t factor) {
    for (int i = 0; i < free->count && length->rank < IMAGE_RANK; i++)
        if (free->items[i]->axis == 0 && free->items[i] != length && free->items[i]->input == length->input) {
            const Symbol *batch = dim_as_symbol(free->items[i]->dim);
            set_family(search, batch, max_i64(search->values[batch->id] / factor, 1));
        }
}

// ---- Requirements ----

static int compare_sides(SizeSearch *search, const Requirement *requirement, const Symbol *symbol, int64_t value) {
    set_family(search, symbol, value);
    const int64_t a = size_at(search, requirement->shown[0]), b = size_at(search, requirement->shown[1]);
    return (a > b) - (a < b);
}

// The least value at which the requirement's two sizes compare otherwise than at 1.
static int64_t crossing(SizeSearch *search, const Requirement *requirement, const Symbol *symbol) {
    const int first = compare_sides(search, requirement, symbol, 1);
    int64_t low = 1, high = LARGEST_SIZE;
    while (low + 1 < high) {
        const int64_t middle = (low + high) / 2;
        *(compare_sides(search, requirement, symbol, middle) == first ? &low : &high) = middle;
    }
    return high;
}

typedef struct {
    const Symbol *symbol;
    int64_t value;
    int failures;
    double distance;
} SizeChange;

static void consider(SizeSearch *search, const Requirement *requirement, const OpenSize *size, int64_t value,
                     SizeChange *best) {
    const double batch_penalty = 100; // where either would do, another size changes
    const Symbol *symbol = dim_as_symbol(size->dim);
    set_family(search, symbol, value);
    if (value >= LARGEST_SIZE - 1 || !holds_for(requirement, search->values))
        return;
    const SizeChange change = {symbol, value, count_failures(search),
                               fabs(log((double)value / (double)size->typical)) + (size->axis ? 0 : batch_penalty)};
    if (change.failures < best->failures || (change.failures == best->failures && change.distance < best->distance))
        *best = change;
}

static bool is_in_family(const void *symbol, const Atom *atom) {
    return atom->symbol == symbol || symbols_are_namesakes(symbol, atom->symbol);
}

// Changes one size so that the requirement holds, if fewer fail then.
static void satisfy(SizeSearch *search, const Requirement *requirement, const OpenSizeList *free) {
    SizeChange best = {.failures = count_failures(search)};
    for (int i = 0; i < free->count && search->work++ < MOST_WORK; i++) {
        const OpenSize *size = free->items[i];
        const Symbol *symbol = dim_as_symbol(size->dim);
        if (!dim_any(requirement->holds, is_in_family, symbol))
            continue;
        const int64_t before = search->values[symbol->id], edge = crossing(search, requirement, symbol);
        consider(search, requirement, size, edge, &best);
        consider(search, requirement, size, edge - 1, &best);
        for (int step = 1; step <= NEARBY_SIZES; step++)
            consider(search, requirement, size, before + step, &best);
        set_family(search, symbol, before);
    }
    if (best.symbol)
        set_family(search, best.symbol, best.value);
}

static void list_work(Arena *arena, SizeSearch *search) {
    const GraphList graphs = graphs_of(arena, search->model->main);
    for (int i = 0; i < graphs.count; i++) {
        const Graph *graph = graphs.items[i];
        for (int j = 0; j < graph->requirements.count; j++)
            if (!dim_needs_run(graph->requirements.items[j].holds))
                VEC_PUSH(arena, &search->requirements, &graph->requirements.items[j]);
        FOR_EACH_NODE (node, graph)
            if ((op_has(node->op, IS_GEMM) || node->op == OP_POOL) && !shape_is_static(&node->shape))
                VEC_PUSH(arena, &search->anchors, node);
    }
}

int64_t *choose_typical_sizes(OpenSizes *sizes, const Model *model) {
    SizeSearch search = {model, NEW_ARRAY(sizes->arena, int64_t, model->symbols.count)};
    for (int i = 0; i < model->symbols.count; i++)
        search.values[i] = model->symbols.items[i]->typical;
    OpenSizeList free = {0};
    for (int i = 0; i < sizes->families.count; i++)
        if (!sizes->families.items[i].items[0]->is_ranged)
            VEC_PUSH(sizes->arena, &free, sizes->families.items[i].items[0]);
    if (!free.count)
        return search.values;
    list_work(sizes->arena, &search);
    for (int i = 0; i < free.count && search.work < MOST_WORK; i++)
        if (free.items[i]->axis > 0 || free.items[i]->rank == 1)
            shrink_batch(&search, &free, free.items[i], outgrow_strides(&search, free.items[i]));
    for (int i = 0; i < search.requirements.count && search.work < MOST_WORK; i++)
        if (!holds_for(search.requirements.items[i], search.values))
            satisfy(&search, search.requirements.items[i], &free);
    for (int i = 0; i < sizes->all.count; i++)
        if (!sizes->all.items[i]->is_ranged)
            sizes->all.items[i]->typical = search.values[dim_as_symbol(sizes->all.items[i]->dim)->id];
    return search.values;
}
