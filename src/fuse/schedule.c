// Turns fusion's decisions into groups, in an order that they can run in.
#include "fuse/fusion.h"
#include "fuse/views.h"

#include <stdlib.h>

typedef struct {
    Schedule *schedule;
    Draft *draft;
} Builder;

Node *fusion_extract_operand(Schedule *schedule, Extraction *extraction, const Node *user, int operand) {
    const Node *base = fusion_operand_base(schedule, user, operand), *node = user->in[operand];
    if (!base)
        return NULL;
    Location location = fusion_location(schedule, base);
    if (!reads_strided_operands(user))
        return extract_another_input(extraction, node, (Location){location.buffer, location.offset});
    return extract_views(extraction, node, base, extract_input(extraction, base, location));
}

// ---- Dependencies ----

static void add_need(Arena *arena, Draft *draft, Draft *needed) {
    if (needed && needed != draft)
        VEC_PUSH(arena, &draft->needs, needed);
}

static void read_store(Builder *builder, Store *store) {
    Arena *arena = builder->schedule->graph->model->arena;
    add_need(arena, builder->draft, store->writer);
    VEC_PUSH(arena, &store->readers, builder->draft);
}

static void read_node(Builder *builder, const Node *node) {
    const Placement *placement = placement_of(builder->schedule, node);
    if (placement->store)
        read_store(builder, placement->store);
    for (int i = 0; placement->pieces && i < node->n_in; i++) {
        if (placement->pieces[i].copy)
            read_store(builder, placement->pieces[i].copy);
        else
            read_node(builder, node->in[i]);
    }
}

static void need_definer(void *argument, const Atom *atom) {
    Builder *builder = argument;
    add_need(builder->schedule->graph->model->arena, builder->draft, fusion_definer(builder->schedule, atom->symbol));
}

static void need_definers(void *builder, Dim dim) { dim_visit(dim, need_definer, builder); }

static void need_all_definers(Builder *builder) {
    const Group *group = &builder->draft->group;
    for (int i = 0; i < group->n_nodes; i++)
        node_visit_dims(group->nodes[i], need_definers, builder);
    for (int i = 0; i < group->n_ports; i++)
        node_visit_dims(group->ports[i].buffer->node, need_definers, builder);
}

// ---- Groups ----

static Node *load(Builder *builder, Extraction *extraction, const Node *node) {
    if (!extract_find(extraction, node))
        read_node(builder, node);
    return extract_input(extraction, node, fusion_location(builder->schedule, node));
}

static Node *boundary(Extraction *extraction, const Node *user, int operand) {
    Builder *builder = extraction->argument;
    const Node *node = user->in[operand], *base = fusion_operand_base(builder->schedule, user, operand);
    if (base) {
        read_node(builder, base);
        return fusion_extract_operand(builder->schedule, extraction, user, operand);
    }
    bool is_own = placement_of(builder->schedule, node)->spine == builder->draft;
    return !is_own && fusion_is_loaded(builder->schedule, node) ? load(builder, extraction, node) : NULL;
}

static void add_output(Builder *builder, Extraction *extraction, const Store *store) {
    const Schedule *schedule = builder->schedule;
    bool is_loaded = builder->draft->is_copy && fusion_is_loaded(schedule, store->node);
    Node *copy = is_loaded ? load(builder, extraction, store->node) : extract_node(extraction, store->node);
    if (builder->draft->is_copy)
        copy = extract_copy_as(extraction, copy, store->location.buffer->node->dtype);
    Port *port = extract_output(extraction, copy, store->node, store->location);
    if (builder->draft->group.kind == GROUP_MAP)
        return;

    port->per_row = placement_of(schedule, store->node)->per_row;
    for (const Node *node = store->node; node; node = placement_of(schedule, node)->parent)
        port->n_views += op_is_rearrangement(node->op);
    port->views = NEW_ARRAY(extraction->arena, Node *, port->n_views);
    int unfilled = port->n_views;
    for (const Node *node = store->node; node; node = placement_of(schedule, node)->parent)
        if (op_is_rearrangement(node->op))
            port->views[--unfilled] = extract_find(extraction, node);
}

static void extract_host_group(Builder *builder, Extraction *extraction) {
    const Node *anchor = builder->draft->anchor;
    for (int i = 0; i < anchor->n_in; i++)
        boundary(extraction, anchor, i);
    for (int i = 0; i < anchor->n_results; i++)
        extract_output(extraction, anchor->results[i], anchor->results[i],
                       fusion_location(builder->schedule, anchor->results[i]));
    builder->draft->group.anchor = (Node *)anchor;
    extract_finish(extraction, &builder->draft->group);
}

static int by_node_id(const void *a, const void *b) {
    return (*(Store *const *)a)->node->id - (*(Store *const *)b)->node->id;
}

static void extract_kernel_group(Builder *builder, Extraction *extraction) {
    Draft *draft = builder->draft;
    Group *group = &draft->group;
    const Node *anchor = draft->anchor;
    if (anchor && anchor->op != OP_REDUCE)
        group->anchor = extract_node(extraction, anchor); // first, so that its operands are the first ports
    if (anchor && anchor->n_results) {
        for (int i = 0; i < anchor->n_results; i++)
            add_output(builder, extraction, placement_of(builder->schedule, anchor->results[i])->store);
    } else {
        qsort(draft->stores.items, (size_t)draft->stores.count, sizeof(Store *), by_node_id);
        for (int i = 0; i < draft->stores.count; i++)
            add_output(builder, extraction, draft->stores.items[i]);
    }
    for (int i = 0; anchor && !group->anchor; i++)
        if (extraction->nodes.items[i]->op == OP_REDUCE)
            group->anchor = extraction->nodes.items[i];

    const Node *domain = !anchor                                        ? draft->stores.items[0]->node
                         : anchor->op == OP_SCATTER                     ? anchor->in[1]
                         : anchor->op == OP_REDUCE || anchor->n_results ? anchor->in[0]
                                                                        : anchor;
    group->domain = domain->shape;
    group->may_approximate = builder->schedule->graph->model->may_approximate;
    extract_finish(extraction, group);
}

static bool has_work(const Draft *draft) {
    for (int i = 0; i < draft->stores.count; i++)
        if (!dim_is(shape_elements(&draft->stores.items[i]->node->shape), 0))
            return true;
    return draft->group.kind == GROUP_HOST;
}

// ---- Order ----

static int by_birth(const void *a, const void *b) {
    const Draft *x = *(Draft *const *)a, *y = *(Draft *const *)b;
    return x->birth != y->birth ? x->birth - y->birth : x->position - y->position;
}

// Groups run in the model's own order, except that what one needs is pulled ahead of it.
static void put_in_order(Fusion *fusion) {
    Arena *scratch = arena_scratch();
    VEC(Draft *) stack = {0};
    for (int i = fusion->drafts.count - 1; i >= 0; i--)
        VEC_PUSH(scratch, &stack, fusion->drafts.items[i]);
    while (stack.count) {
        Draft *draft = stack.items[stack.count - 1];
        if (draft->state == UNSEEN) {
            draft->state = OPEN;
            for (int i = draft->needs.count - 1; i >= 0; i--) {
                assert(draft->needs.items[i]->state != OPEN);
                if (draft->needs.items[i]->state == UNSEEN)
                    VEC_PUSH(scratch, &stack, draft->needs.items[i]);
            }
            continue;
        }
        stack.count--;
        if (draft->state == OPEN && has_work(draft)) {
            draft->position = fusion->schedule->groups.count;
            VEC_PUSH(fusion->arena, &fusion->schedule->groups, &draft->group);
        } else if (draft->state == OPEN) {
            draft->position = -1;
        }
        draft->state = PLACED;
    }
    arena_destroy(scratch);
}

Schedule *schedule_create(Graph *graph, bool fuse) {
    Arena *arena = graph->model->arena;
    graph_sweep(graph);
    Schedule *schedule = NEW(arena, Schedule);
    *schedule = (Schedule){.graph = graph, .placements = NEW_ARRAY(arena, Placement, graph->next_id)};
    Fusion fusion = {schedule, arena, fuse};
    fusion_grow_spines(&fusion);
    fusion_place_tensors(&fusion);

    for (int i = 0; i < fusion.drafts.count; i++)
        fusion.drafts.items[i]->position = i;
    if (fusion.drafts.count)
        qsort(fusion.drafts.items, (size_t)fusion.drafts.count, sizeof(Draft *), by_birth);
    Draft *last_host = NULL;
    for (int i = 0; i < fusion.drafts.count; i++) {
        Builder builder = {schedule, fusion.drafts.items[i]};
        Extraction extraction = {arena, boundary, &builder};
        if (builder.draft->group.kind == GROUP_HOST) {
            // A body may use any symbol that was set before it, so host groups keep their order.
            add_need(arena, builder.draft, last_host);
            last_host = builder.draft;
            extract_host_group(&builder, &extraction);
        } else if (has_work(builder.draft)) {
            extract_kernel_group(&builder, &extraction);
        }
        need_all_definers(&builder);
    }
    put_in_order(&fusion);
    return schedule;
}
