#include "ir/derivation.h"

#include "base/snapshot.h"

Derivation derivation_of(Arena *arena, const Node *constant) {
    Derivation found = {.places = table_create(arena)};
    VEC_PUSH(arena, &found.nodes, constant);
    for (int next = 0; next < found.nodes.count; next++) {
        const Node *user = found.nodes.items[next];
        for (int i = 0; i < user->n_in; i++) {
            const Node *input = user->in[i];
            if (!input || table_get(found.places, (const void *)&input, sizeof(Node *)))
                continue;
            table_put(found.places, (const void *)&input, sizeof(Node *),
                      arena_copy(arena, &found.nodes.count, sizeof(int)));
            VEC_PUSH(arena, &found.nodes, input);
        }
    }
    return found;
}

void constant_release_sources(const Node *constant) {
    Arena *scratch = arena_scratch();
    const Derivation derivation = derivation_of(scratch, constant);
    for (int i = 0; i < derivation.nodes.count; i++) {
        const Node *node = derivation.nodes.items[i];
        if (node->op == OP_CONSTANT)
            snapshot_release_pages((Bytes){node->attrs.data, constant_size(node)});
    }
    arena_destroy(scratch);
}

const void *constant_stored_data(const Node *constant) {
    while (constant->op == OP_RESHAPE)
        constant = constant->in[0];
    return constant->op == OP_CONSTANT ? constant->attrs.data : NULL;
}
