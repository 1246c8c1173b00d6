// The note is a list of a tensor, a name, a layer and a role. Each is written as its length, a colon and its text.
#include "weight_names.h"

#include "layers/lowering.h"

#include <kiln/refit.h>

// The layers' properties that have them.
static const char *const role_names[ROLES] = {"kernel", "bias", "shift", "scale", "weights", "power"};

static int role_of(const char *property) {
    int role = 0;
    while (role < ROLE_ANY && strcmp(role_names[role], property) != 0)
        role++;
    return role;
}

// ---- Writing ----

static void put_entry(Text *note, const char *tensor, const char *name, const Layer *layer, const char *property) {
    const char *parts[] = {tensor, name ? name : tensor, name_of(layer), property};
    for (int i = 0; i < COUNT(parts); i++)
        text_format(note, "%zu:%s", strlen(parts[i]), parts[i]);
}

// The last that the program has given them; or NULL.
static const char *given_name(const Network *network, Value weights) {
    const Object *object = &network->object;
    for (int i = object->entries.count - 1; i >= 0; i--) {
        const Entry *entry = &object->entries.items[i];
        if (entry->value.kind == KILN_TRT_WEIGHTS && weights_are_same(entry->value, weights))
            return entry->slot.key;
    }
    return NULL;
}

// A constant layer's value has the name of its output. Kiln would change a name that is taken.
static const char *name_tensor(Table *uses, const Layer *layer, const LayerWeights *weights) {
    const Tensor *output = layer->outputs.items[0];
    if (weights->value == output->value) {
        if (table_get_string(uses, name_of(output)) != output)
            fail(KILN_BAD_MODEL, "two tensors are called \"%s\", so a refit could not tell them apart",
                 name_of(output));
        return name_of(output);
    }
    Arena *scratch = arena_scratch();
    const char *name = arena_format(scratch, "%s %s", name_of(layer), weights->property);
    while (table_get_string(uses, name))
        name = arena_format(scratch, "%s'", name);
    table_put_string(uses, name, uses);
    require_success(kiln_value_set_name(weights->value, name));
    arena_destroy(scratch);
    return kiln_value_name(weights->value);
}

const char *weight_names_write(Network *network) {
    Arena *arena = arena_scratch();
    Text note = text_create(arena);
    Table *uses = table_create(arena); // by name: the tensor, or the table itself if there are several
    for (int i = 0; i < network->tensors.count; i++) {
        Tensor *tensor = network->tensors.items[i];
        table_put_string(uses, name_of(tensor), table_get_string(uses, name_of(tensor)) ? (void *)uses : tensor);
    }
    for (int i = 0; i < network->layers.count; i++) {
        Layer *layer = network->layers.items[i];
        for (int j = 0; j < layer->weights.count; j++) {
            const LayerWeights *weights = &layer->weights.items[j];
            put_entry(&note, name_tensor(uses, layer, weights), given_name(network, value_of(layer, weights->property)),
                      layer, weights->property);
        }
        const bool has_kernel = layer->node && (layer->type == LAYER_CONVOLUTION || layer->type == LAYER_DECONVOLUTION);
        for (int role = ROLE_KERNEL; has_kernel && role <= ROLE_BIAS && role + 1 < layer->inputs.count; role++)
            if (layer->inputs.items[role + 1])
                put_entry(&note, name_of(layer->inputs.items[role + 1]), NULL, layer, role_names[role]);
    }
    return note.data;
}

// ---- Reading ----

static const char *take_part(Arena *arena, const char **note) {
    char *end;
    const size_t size = strtoul(*note, &end, 10);
    if (*end != ':' || strnlen(end + 1, size) != size)
        fail(KILN_BAD_ENGINE, "the engine's list of the names of its weights is malformed");
    *note = end + 1 + size;
    return memcpy(arena_alloc(arena, size + 1, 1), end + 1, size);
}

WeightNames weight_names_read(Arena *arena, const Engine *engine, const kiln_engine *kiln) {
    const int count = kiln_engine_weight_count(kiln);
    Arena *scratch = arena_scratch();
    bool *is_named = NEW_ARRAY(scratch, bool, count);
    Table *tensors = table_create(scratch);
    for (int i = 0; i < count; i++)
        table_put_string(tensors, kiln_engine_weight(kiln, i)->name, &is_named[i]);
    WeightNames names = {0};
    for (const char *note = engine_read_note(engine, WEIGHT_NAMES_NOTE, NULL, 0); *note;) {
        bool *found = table_get_string(tensors, take_part(scratch, &note));
        const char *name = take_part(arena, &note), *layer = take_part(arena, &note);
        const int role = role_of(take_part(scratch, &note));
        if (!found) // no output needs it, or it is computed
            continue;
        *found = true;
        VEC_PUSH(arena, &names, (WeightName){(int)(found - is_named), name, layer, role});
    }
    // TensorRT's parser makes a constant layer of each other tensor.
    for (int i = 0; i < count; i++) {
        const char *name = arena_format(arena, "%s", kiln_engine_weight(kiln, i)->name);
        if (!is_named[i])
            VEC_PUSH(arena, &names, (WeightName){i, name, name, ROLE_CONSTANT});
    }
    return names;
}
