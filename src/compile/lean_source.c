// Passes decide by the values of weights, so a narrowed weight may lead to other layers or other numbers. The narrowed
// model is therefore compiled as far as fusion and compared with the engine. What differs is stored wide after all.
#include "compile/lean_source.h"

#include "compile/narrow_forms.h"
#include "ir/derivation.h"

enum { MOST_ATTEMPTS = 8 };

typedef struct {
    const CompiledModel *compiled;
    NarrowForms *forms;
    Table *compared; // by both constants
} Check;

static const void *value_of(Arena *arena, const Model *model, const Node *constant) {
    if (constant_stored_data(constant))
        return constant_stored_data(constant);
    void *data = arena_alloc_raw(arena, constant_size(constant));
    model->evaluate(constant, data, model->threads, NULL);
    constant_release_sources(constant);
    return data;
}

static bool values_equal(const Check *check, const Node *own, const Node *other) {
    const Node *both[] = {own, other};
    if (table_get(check->compared, (const void *)both, sizeof both))
        return true;
    table_put(check->compared, (const void *)both, sizeof both, check->compared);
    const Model *model = check->compiled->variants.items[0].model;
    Arena *scratch = arena_scratch();
    const void *known = narrow_forms_value(check->forms, own);
    const void *a = known ? known : value_of(scratch, model, own), *b = value_of(scratch, model, other);
    const bool is_equal = a == b || !memcmp(a, b, constant_size(own));
    snapshot_release_pages((Bytes){a, constant_size(own)});
    arena_destroy(scratch);
    constant_release_sources(own);
    constant_release_sources(other);
    return is_equal;
}

static bool groups_equal(const Group *own, const Group *other) {
    // A host group has no kernel, and its digest depends on how its graph's nodes are numbered.
    if (own->kind != other->kind || own->n_ports != other->n_ports ||
        (own->kind != GROUP_HOST && !digest_same(own->digest, other->digest)))
        return false;
    for (int i = 0; i < own->n_ports; i++) {
        const Buffer *a = own->ports[i].buffer, *b = other->ports[i].buffer;
        Key keys[2] = {0};
        key_put_dim(&keys[0], own->ports[i].offset);
        key_put_dim(&keys[1], other->ports[i].offset);
        if (!digest_same(key_digest(&keys[0]), key_digest(&keys[1])) || a->id != b->id || a->kind != b->kind ||
            (a->kind == BUFFER_CONSTANT && constant_size(a->node) != constant_size(b->node)))
            return false;
    }
    return true;
}

static void blame(const Check *check, const Group *group) {
    for (const Port *port = group->ports; port < group->ports + group->n_inputs; port++)
        if (port->buffer->kind == BUFFER_CONSTANT)
            narrow_forms_drop(check->forms, port->buffer->node);
}

static bool weights_equal(const Check *check, const Group *own, const Group *other) {
    for (int port = 0; port < own->n_inputs; port++)
        if (own->ports[port].buffer->kind == BUFFER_CONSTANT &&
            !values_equal(check, own->ports[port].buffer->node, other->ports[port].buffer->node))
            return false;
    return true;
}

// Drops the narrow forms of the groups that differ. If those have none, the next that has is likeliest to be the cause.
static bool gives_the_same(const Check *check, const CompiledModel *lean) {
    const Groups *own = &check->compiled->fused, *other = &lean->fused;
    const int before = narrow_forms_count(check->forms);
    int first_different = own->count, at = 0;
    for (; at < min_i64(own->count, other->count) && groups_equal(own->items[at], other->items[at]); at++) {
        if (!weights_equal(check, own->items[at], other->items[at])) {
            blame(check, own->items[at]);
            first_different = (int)min_i64(first_different, at);
        }
    }
    first_different = (int)min_i64(first_different, at);
    for (int i = first_different; i < own->count && narrow_forms_count(check->forms) == before; i++)
        blame(check, own->items[i]);
    return first_different == own->count && own->count == other->count;
}

// NULL if the model's opset is too old for the nodes that it got.
static const CompiledModel *fuse_again(Arena *arena, const CompiledModel *compiled, EngineSource *source) {
    const CompileOptions options = {compiled->device, compiled->variants.items[0].model->evaluate, .fuses_only = true};
    const CompiledModel *volatile lean = NULL;
    kiln_status status;
    CATCH(status, lean = compile_model(arena, source, &options));
    if (status && kiln_status_code(status) != KILN_BAD_MODEL && kiln_status_code(status) != KILN_UNSUPPORTED)
        fail_with(status);
    kiln_status_free(status);
    return lean;
}

EngineSource *lean_source(Arena *arena, const CompiledModel *compiled) {
    NarrowForms *forms = narrow_forms_find(arena, compiled);
    for (int attempt = 0, before = -1; attempt < MOST_ATTEMPTS; attempt++) {
        const int count = narrow_forms_count(forms);
        if (!count || count == before)
            break;
        before = count;
        EngineSource *source = model_edit(arena, compiled->source, narrow_forms_replace, forms);
        Arena *scratch = arena_scratch();
        const CompiledModel *lean = fuse_again(scratch, compiled, source);
        const bool is_same = lean && gives_the_same(&(Check){compiled, forms, table_create(scratch)}, lean);
        arena_destroy(scratch);
        log_message(compiled->device->log, KILN_LOG_VERBOSE, "storing %d weights narrow %s", count,
                    is_same ? "changes no result" : "would change results");
        if (is_same)
            return source;
    }
    return compiled->source;
}
