// Which namesakes the graph makes equal. A wrong answer here costs speed or refuses a shape, but never changes a
// result: every run checks each tie, and each joint size.
#include "onnx/open_sizes.h"

// Disjoint sets of the first import's symbols, by id. The least id is a set's root, so inputs' sizes come first.
static int root_of(int *parents, int id) {
    while (parents[id] != id)
        id = parents[id] = parents[parents[id]];
    return id;
}

static void unite(int *parents, int a, int b) {
    a = root_of(parents, a);
    b = root_of(parents, b);
    parents[a > b ? a : b] = a > b ? b : a;
}

typedef struct {
    OpenSizes *sizes;
    const Model *model;
    int64_t *values;    // at which the requirements are probed
    OpenSize **size_of; // by id; NULL for a symbol that the second import will not have
} TieSearch;

typedef struct {
    Arena *arena;
    VEC(const Symbol *) list;
} Namesakes;

static void add_namesake(void *argument, const Atom *atom) {
    Namesakes *found = argument;
    for (int i = 0; i < found->list.count; i++)
        if (found->list.items[i] == atom->symbol)
            return;
    if (symbol_has_namesakes(atom->symbol))
        VEC_PUSH(found->arena, &found->list, atom->symbol);
}

// Whether the requirement holds with these symbols moved together, either up or down.
static bool allows_move(const TieSearch *search, const Requirement *requirement, const Symbol *const *symbols,
                        int count, int64_t distance) {
    bool holds = false;
    for (int64_t step = -distance; step <= distance && !holds; step += 2 * distance) {
        for (int i = 0; i < count; i++)
            search->values[symbols[i]->id] += step;
        holds = holds_for(requirement, search->values);
        for (int i = 0; i < count; i++)
            search->values[symbols[i]->id] -= step;
    }
    return holds;
}

// A requirement makes namesakes equal if none of them can move alone, but they can all move together.
static void unite_by_requirement(const TieSearch *search, const Requirement *requirement, int *parents) {
    Namesakes found = {search->sizes->arena};
    dim_visit(requirement->holds, add_namesake, &found);
    if (found.list.count < 2 || !holds_for(requirement, search->values))
        return;
    const Symbol **held = NEW_ARRAY(found.arena, const Symbol *, found.list.count);
    for (int first = 0; first < found.list.count; first++) {
        int count = 0;
        for (int i = first; i < found.list.count; i++)
            if (symbols_are_namesakes(found.list.items[first], found.list.items[i]) &&
                !allows_move(search, requirement, &found.list.items[i], 1, 1))
                held[count++] = found.list.items[i];
        if (count > 1 && allows_move(search, requirement, held, count, 1))
            for (int i = 1; i < count; i++)
                unite(parents, held[0]->id, held[i]->id);
    }
}

static const OnnxGraph *branch_of(const TieSearch *search, const Graph *body) {
    return table_get(search->sizes->branches, (const void *)&body, sizeof(Graph *));
}

// What runs whenever a graph does: it, and its bodies other than the branches of the model's Ifs.
typedef struct {
    GraphList graphs, branches;
} GraphScope;

static GraphScope scope_of(const TieSearch *search, const Graph *graph) {
    Arena *arena = search->sizes->arena;
    GraphScope scope = {0};
    VEC_PUSH(arena, &scope.graphs, graph);
    for (int i = 0; i < scope.graphs.count; i++)
        FOR_EACH_NODE (node, scope.graphs.items[i]) {
            Graph *bodies[2];
            for (int side = 0, count = node_bodies(node, bodies); side < count; side++) {
                GraphList *list = branch_of(search, bodies[side]) ? &scope.branches : &scope.graphs;
                VEC_PUSH(arena, list, bodies[side]);
            }
        }
    return scope;
}

static void unite_equals(const TieSearch *search, const GraphList *graphs, int *parents) {
    for (int i = 0; i < graphs->count; i++)
        for (int j = 0; j < graphs->items[i]->requirements.count; j++)
            unite_by_requirement(search, &graphs->items[i]->requirements.items[j], parents);
}

typedef VEC(Meeting) Meetings;

static Meetings meetings_in(const TieSearch *search, const GraphList *graphs) {
    Meetings all = {0};
    for (int i = 0; i < graphs->count; i++)
        for (int j = 0; j < graphs->items[i]->meetings.count; j++)
            VEC_PUSH(search->sizes->arena, &all, graphs->items[i]->meetings.items[j]);
    return all;
}

static int *copy_sets(const TieSearch *search, const int *parents) {
    return arena_copy(search->sizes->arena, parents, (size_t)search->model->symbols.count * sizeof *parents);
}

// ---- Branches ----

// Inside a branch, namesakes that are broadcast against each other are taken to be equal too.
static void tie_in_branches(const TieSearch *search, const GraphList *branches, const int *outer) {
    Arena *arena = search->sizes->arena;
    for (int i = 0; i < branches->count; i++) {
        const GraphScope scope = scope_of(search, branches->items[i]);
        const Meetings meetings = meetings_in(search, &scope.graphs);
        int *parents = copy_sets(search, outer);
        unite_equals(search, &scope.graphs, parents);
        for (int j = 0; j < meetings.count; j++)
            unite(parents, meetings.items[j].operand->id, meetings.items[j].result->id);
        BranchTies *ties = NEW(arena, BranchTies);
        for (int id = 0; id < search->model->symbols.count; id++) {
            const OpenSize *size = search->size_of[id], *equal = search->size_of[root_of(parents, id)];
            if (size && equal && size != equal)
                VEC_PUSH(arena, ties, (SizeTie){size, equal});
        }
        const OnnxGraph *branch = branch_of(search, branches->items[i]);
        table_put(search->sizes->branch_ties, (const void *)&branch, sizeof(OnnxGraph *), ties);
        tie_in_branches(search, &scope.branches, parents);
    }
}

// ---- The main graph ----

// A namesake that the graph holds to a constant, such as a head's width, is that constant.
static void fix_constants(const TieSearch *search, const Graph *graph, int *parents) {
    for (int i = 0; i < graph->requirements.count; i++) {
        const Requirement *requirement = &graph->requirements.items[i];
        for (int side = 0; side < 2; side++) {
            const Symbol *symbol = dim_as_symbol(requirement->shown[side]);
            const Dim value = requirement->shown[!side];
            OpenSize *size = symbol ? search->size_of[root_of(parents, symbol->id)] : NULL;
            if (size && symbol_has_namesakes(symbol) && dim_is_constant(value) && size->min <= value.constant &&
                value.constant <= size->max &&
                dim_same(requirement->holds, dim_equals(requirement->shown[0], requirement->shown[1])))
                size->min = size->typical = size->max = value.constant;
        }
    }
}

// Gives each set of broadcasts one result: an input's size if the graph makes them equal, or else a new one.
static void join_operands(const TieSearch *search, const Meetings *meetings, int *parents) {
    OpenSizes *sizes = search->sizes;
    for (int i = 0; i < meetings->count; i++) {
        OpenSize **result = &search->size_of[root_of(parents, meetings->items[i].result->id)];
        OpenSize *operand = search->size_of[root_of(parents, meetings->items[i].operand->id)];
        if (!operand || !operand->input || operand == *result)
            continue;
        if (!*result) {
            *result = arena_copy(sizes->arena, operand, sizeof *operand);
            (*result)->input = NULL;
            VEC_PUSH(sizes->arena, &sizes->all, *result);
            VEC_PUSH(sizes->arena, &sizes->families.items[operand->family], *result);
        }
        if (!(*result)->input) {
            (*result)->min = min_i64((*result)->min, operand->min);
            (*result)->typical = max_i64((*result)->typical, operand->typical);
            (*result)->max = max_i64((*result)->max, operand->max);
        }
        operand->joint = *result;
    }
}

// Broadcasts that share an operand have one result.
static void unite_results(const TieSearch *search, const Meetings *meetings, int *parents) {
    const Symbol **results = NEW_ARRAY(search->sizes->arena, const Symbol *, search->model->symbols.count);
    int *before = copy_sets(search, parents);
    for (const Meeting *meeting = meetings->items; meeting < meetings->items + meetings->count; meeting++)
        results[root_of(before, meeting->result->id)] = meeting->result;
    for (const Meeting *meeting = meetings->items; meeting < meetings->items + meetings->count; meeting++) {
        const Symbol **earlier = &results[root_of(before, meeting->operand->id)];
        if (*earlier)
            unite(parents, (*earlier)->id, meeting->result->id);
        *earlier = meeting->result;
    }
}

void find_ties(OpenSizes *sizes, const Model *model, int64_t *typical, bool (*is_read)(const void *, Dim),
               const void *argument) {
    enum { LEAST_PROBED = 3 }; // so that no step reaches 1, which broadcasts
    const int count = model->symbols.count;
    const TieSearch search = {sizes, model, typical, NEW_ARRAY(sizes->arena, OpenSize *, count)};
    int *parents = NEW_ARRAY(sizes->arena, int, count);
    Table *family_values = table_create(sizes->arena);
    for (int id = 0; id < count; id++) {
        const Symbol *symbol = model->symbols.items[id];
        const int64_t *first = table_get(family_values, &symbol->family, sizeof symbol->family);
        parents[id] = id;
        if (symbol_has_namesakes(symbol))
            typical[id] = first ? *first : max_i64(typical[id], LEAST_PROBED);
        table_put(family_values, &symbol->family, sizeof symbol->family, &typical[id]);
    }
    for (int i = 0; i < sizes->all.count; i++)
        if (dim_as_symbol(sizes->all.items[i]->dim))
            search.size_of[dim_as_symbol(sizes->all.items[i]->dim)->id] = sizes->all.items[i];

    const GraphScope scope = scope_of(&search, model->main);
    const Meetings meetings = meetings_in(&search, &scope.graphs);
    unite_equals(&search, &scope.graphs, parents);
    unite_results(&search, &meetings, parents);
    // Masks and positions are computed from a length that the model reads, and are recognised only if it is the data's.
    bool *is_read_length = NEW_ARRAY(sizes->arena, bool, count);
    for (const Meeting *meeting = meetings.items; meeting < meetings.items + meetings.count; meeting++) {
        const OpenSize *operand = search.size_of[meeting->operand->id];
        if (operand && operand->axis > 0 && is_read(argument, operand->dim))
            is_read_length[root_of(parents, meeting->result->id)] = true;
    }
    int *results = copy_sets(&search, parents);
    for (const Meeting *meeting = meetings.items; meeting < meetings.items + meetings.count; meeting++) {
        const OpenSize *operand = search.size_of[meeting->operand->id];
        // A model that reads its activations' batch reshapes with it later, so it cannot mean that to be stretched.
        const bool is_read_batch = meeting->is_product && operand && is_read(argument, operand->dim);
        if (meeting->is_equal || is_read_batch || is_read_length[root_of(results, meeting->result->id)])
            unite(parents, meeting->operand->id, meeting->result->id);
    }
    for (int id = 0; id < count; id++)
        if (search.size_of[id] && root_of(parents, id) != id)
            open_size_tie(search.size_of[id], search.size_of[root_of(parents, id)]);
    fix_constants(&search, model->main, parents);
    join_operands(&search, &meetings, parents);
    tie_in_branches(&search, &scope.branches, parents);
}
