#include "onnx/open_sizes.h"

#include <strings.h>

// The first guess at what to tune for, where no profile says.
enum { TYPICAL_BATCH = 8, TYPICAL_LENGTH = 128, TYPICAL_IMAGE_SIDE = 224, TYPICAL_VOLUME_SIDE = 32 };

enum { MOST_RAISED = 1 << 16 };

static int64_t guessed_size(int axis, int rank) {
    if (axis == 0)
        return rank == 1 ? TYPICAL_LENGTH : TYPICAL_BATCH;
    return rank < IMAGE_RANK ? TYPICAL_LENGTH : rank == IMAGE_RANK ? TYPICAL_IMAGE_SIDE : TYPICAL_VOLUME_SIDE;
}

bool is_placeholder_name(const char *name) {
    static const char *const words[] = {"none", "null", "nan", "unk", "unknown", "undefined", "dyn", "dynamic", "any"};
    for (int i = 0; i < COUNT(words); i++)
        if (strcasecmp(name, words[i]) == 0)
            return true;
    return !name[strspn(name, "?*_-.0123456789 ")];
}

OpenSizes open_sizes_create(Arena *arena) {
    return (OpenSizes){arena, .first_named = table_create(arena), table_create(arena), table_create(arena)};
}

OpenSize *open_sizes_add(OpenSizes *sizes, const char *input, int axis, int rank, const char *name,
                         const ShapeRange *range) {
    const bool is_named = name && !is_placeholder_name(name);
    const OpenSize *first = is_named ? table_get_string(sizes->first_named, name) : NULL;
    OpenSize *size = NEW(sizes->arena, OpenSize);
    *size = (OpenSize){.name = is_named ? name : arena_format(sizes->arena, "%s[%d]", input, axis),
                       .input = input,
                       .axis = axis,
                       .rank = rank,
                       .min = range ? range->min[axis] : 0,
                       .typical = range   ? range->opt[axis]
                                  : first ? first->typical
                                          : guessed_size(axis, rank),
                       .max = range && range->max[axis] >= 0 ? range->max[axis] : INT64_MAX,
                       .is_ranged = range,
                       .family = first ? first->family : sizes->families.count};
    if (!first)
        VEC_PUSH(sizes->arena, &sizes->families, (OpenSizeList){0});
    if (!first && is_named)
        table_put_string(sizes->first_named, name, size);
    VEC_PUSH(sizes->arena, &sizes->families.items[size->family], size);
    VEC_PUSH(sizes->arena, &sizes->all, size);
    return size;
}

bool open_sizes_share_ranges(OpenSizes *sizes) {
    bool has_namesakes = false;
    for (const OpenSizeList *family = sizes->families.items; family < sizes->families.items + sizes->families.count;
         family++) {
        OpenSize widest = {.min = INT64_MAX};
        for (int i = family->count - 1; i >= 0; i--) {
            const OpenSize *size = family->items[i];
            if (size->is_ranged)
                widest = (OpenSize){.min = min_i64(widest.min, size->min),
                                    .typical = size->typical,
                                    .max = max_i64(widest.max, size->max),
                                    .is_ranged = true};
        }
        int dynamic = 0;
        for (int i = 0; i < family->count; i++) {
            OpenSize *size = family->items[i];
            if (widest.is_ranged && !size->is_ranged) {
                size->min = widest.min;
                size->typical = widest.typical;
                size->max = widest.max;
                size->is_ranged = true;
            }
            dynamic += size->min < size->max;
        }
        has_namesakes |= dynamic > 1;
    }
    return has_namesakes;
}

void open_size_tie(OpenSize *size, OpenSize *equal) {
    if (size->min > equal->max || size->max < equal->min)
        fail(KILN_INVALID_ARGUMENT,
             "inputs \"%s\" and \"%s\" share the size \"%s\" in the model, but the shapes given for them have no "
             "value of it in common",
             equal->input, size->input, size->name);
    size->tie = equal;
    equal->min = max_i64(equal->min, size->min);
    equal->max = min_i64(equal->max, size->max);
    equal->typical = min_i64(max_i64(equal->typical, equal->min), equal->max);
}

// Kernels are shared between namesakes, and between profiles. So a family's mark also stands for the whole list of
// symbols, which makes the ids that such a kernel reads mean the same in every model that uses it.
static void mark_namesakes(const OpenSizes *sizes) {
    Key key = {0};
    for (int i = 0; i < sizes->all.count; i++) {
        const Symbol *symbol = dim_as_symbol(sizes->all.items[i]->dim);
        if (symbol)
            KEY_PUT(&key, symbol->id, symbol->min, symbol->typical, symbol->max);
    }
    const Digest whole = key_digest(&key);
    for (int number = 0; number < sizes->families.count; number++) {
        const OpenSizeList *family = &sizes->families.items[number];
        Symbol *first = NULL;
        for (int i = 0; i < family->count; i++) {
            Symbol *symbol = dim_as_symbol(family->items[i]->dim);
            first = first ? first : symbol;
            if (symbol && symbol != first)
                symbol->family = first->family =
                    DIGEST_OF("family", number, (int64_t)whole.words[0], (int64_t)whole.words[1]);
        }
    }
}

static Dim define_symbol(Model *model, const OpenSize *size) {
    Symbol *symbol = model_add_symbol(model, size->name, size->min, size->max, size->typical);
    symbol->is_guessed = !size->is_ranged || size->max == INT64_MAX;
    return dim_symbol(model->dims, symbol);
}

void open_sizes_define(OpenSizes *sizes, Model *model) {
    for (int i = 0; i < sizes->all.count; i++) {
        OpenSize *size = sizes->all.items[i];
        if (size->tie)
            size->dim = size->tie->dim;
        else if (size->min == size->max)
            size->dim = dim_of(size->min);
        else
            size->dim = define_symbol(model, size);
    }
    for (int i = 0; i < sizes->all.count; i++) {
        const OpenSize *size = sizes->all.items[i], *joint = size->joint;
        Symbol *symbol = dim_as_symbol(size->dim), *result = joint ? dim_as_symbol(joint->dim) : NULL;
        if (!symbol || !result)
            continue;
        symbol->joint = result->joint = joint->dim;
        if (!joint->input && symbol != result)
            VEC_PUSH(model->arena, &result->operands, symbol);
    }
    mark_namesakes(sizes);
}

typedef struct {
    const Symbol *symbol;
    bool has_others;
} SoleSymbol;

static void note_symbol(void *argument, const Atom *atom) {
    SoleSymbol *sole = argument;
    if (atom->kind != ATOM_SYMBOL)
        return;
    sole->has_others |= sole->symbol && sole->symbol != atom->symbol;
    sole->symbol = atom->symbol;
}

bool raise_least_sizes(OpenSizes *sizes, const Model *model) {
    const int count = model->symbols.count;
    int64_t *least = NEW_ARRAY(sizes->arena, int64_t, count), *zeros = NEW_ARRAY(sizes->arena, int64_t, count);
    bool *refuses_zero = NEW_ARRAY(sizes->arena, bool, count), has_changed = false;
    FOR_EACH_NODE (node, model->main)
        for (int axis = 1; node->op == OP_CONV && axis < node->shape.rank - 1; axis++) {
            SoleSymbol sole = {0};
            const Dim positions = node->shape.dims[axis];
            dim_visit(positions, note_symbol, &sole);
            int64_t value;
            if (!sole.symbol || sole.has_others || !dim_try_eval(positions, zeros, &value))
                continue;
            const int id = sole.symbol->id;
            refuses_zero[id] |= value < 0;
            while (least[id] < MOST_RAISED && dim_try_eval(positions, least, &value) && value < 1)
                least[id]++;
        }
    for (int i = 0; i < sizes->all.count; i++) {
        OpenSize *size = sizes->all.items[i];
        const int id = size->is_ranged ? -1 : dim_as_symbol(size->dim)->id;
        if (id >= 0 && refuses_zero[id] && least[id] <= size->typical) {
            size->min = least[id];
            has_changed = true;
        }
    }
    return has_changed;
}

GraphList graphs_of(Arena *arena, const Graph *main) {
    GraphList graphs = {0};
    VEC_PUSH(arena, &graphs, main);
    for (int i = 0; i < graphs.count; i++)
        FOR_EACH_NODE (node, graphs.items[i]) {
            Graph *bodies[2];
            for (int side = 0, count = node_bodies(node, bodies); side < count; side++)
                VEC_PUSH(arena, &graphs, bodies[side]);
        }
    return graphs;
}

bool holds_for(const Requirement *requirement, const int64_t *values) {
    int64_t holds;
    return dim_try_eval(requirement->holds, values, &holds) && holds;
}
