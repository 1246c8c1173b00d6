#include "backend/labels.h"

enum { MOST_NODES_LISTED = 12 };

static void add_origin(Arena *arena, Origins *origins, Table *seen, const Origin *origin) {
    if (!origin || table_get(seen, (const void *)&origin, sizeof(Origin *)))
        return;
    table_put(seen, (const void *)&origin, sizeof(Origin *), origins);
    VEC_PUSH(arena, origins, origin);
}

static bool is_own_work(const Node *node) { return node->op != OP_INPUT && !node->is_constant; }

Origins group_origins(Arena *arena, const Group *group) {
    Origins origins = {0};
    Table *seen = table_create(arena);
    for (int i = 0; i < group->n_nodes; i++)
        if (is_own_work(group->nodes[i]))
            add_origin(arena, &origins, seen, group->nodes[i]->origin);
    if (group->anchor)
        add_origin(arena, &origins, seen, group->anchor->origin);
    return origins;
}

const Origin *group_origin(const Group *group) {
    const Origin *origin = group->anchor ? group->anchor->origin : NULL;
    for (int i = group->n_nodes - 1; i >= 0 && !origin; i--)
        origin = group->nodes[i]->origin;
    return origin;
}

const char *group_layer_kind(const Group *group) {
    return group->kind == GROUP_HOST ? op_name(group->anchor->op) : group_kind_name(group->kind);
}

const char *origin_label(Arena *arena, const Origin *origin) {
    return origin ? arena_format(arena, "node \"%s\" (%s)", origin->name, origin->op_type) : "the model";
}

const char *group_label(Arena *arena, const Group *group) {
    return arena_format(arena, "the %s layer of %s", group_layer_kind(group), origin_label(arena, group_origin(group)));
}

const char *config_text(Arena *arena, const Tactic *tactic, const Config *config) {
    Text text = text_create(arena);
    if (tactic && tactic->describe)
        tactic->describe(config, &text);
    return text.data;
}

const char *config_label(Arena *arena, const Tactic *tactic, const Config *config) {
    const char *setting = config_text(arena, tactic, config);
    return *setting ? arena_format(arena, "%s (%s)", tactic->name, setting) : tactic->name;
}

const char *port_layout(const Group *group, int port, const Kernel *kernel) {
    if (kernel && port < group->n_inputs && kernel->packings[port].size)
        return "packed";
    return group->kind == GROUP_HOST || port_is_dense(&group->ports[port]) ? "dense" : "strided";
}

void group_print(Text *text, const Group *group, const Kernel *kernel) {
    Arena *scratch = arena_scratch();
    text_format(text, "%s", group_layer_kind(group));
    Origins origins = group_origins(scratch, group);
    for (int i = 0; i < origins.count && i < MOST_NODES_LISTED; i++)
        text_format(text, "%s\"%s\" (%s)", i ? ", " : " ", origins.items[i]->name, origins.items[i]->op_type);
    if (origins.count > MOST_NODES_LISTED)
        text_format(text, " and %d more", origins.count - MOST_NODES_LISTED);
    for (int i = 0; i < group->n_ports; i++) {
        const Port *port = &group->ports[i];
        const Node *node = port->node;
        text_format(text, "%s%s%s %s",
                    i == group->n_inputs ? " -> "
                    : i                  ? ", "
                                         : ": ",
                    port->is_constant ? "constant " : "", dtype_name(node->dtype), shape_text(scratch, &node->shape));
        const char *layout = port_layout(group, i, kernel);
        if (!strcmp(layout, "strided")) {
            Shape strides = {.rank = node->shape.rank};
            memcpy(strides.dims, port->strides, sizeof strides.dims);
            text_format(text, " strides %s", shape_text(scratch, &strides));
        } else if (!strcmp(layout, "packed")) {
            text_format(text, " packed");
        }
    }
    arena_destroy(scratch);
}
