#include "tune/choice.h"

#include "backend/plugin_tactic.h"
#include "base/record.h"

#include <string.h>

Choices *choices_create(Arena *arena) {
    Choices *choices = NEW(arena, Choices);
    choices->arena = arena;
    choices->by_key = table_create(arena);
    return choices;
}

Choice *choices_find(const Choices *choices, Digest key) { return table_get(choices->by_key, &key, sizeof key); }

Choice *choices_add(Choices *choices, const Choice *choice) {
    Choice *kept = choices_find(choices, choice->key);
    if (!kept) {
        kept = NEW(choices->arena, Choice);
        VEC_PUSH(choices->arena, &choices->all, kept);
        table_put(choices->by_key, &choice->key, sizeof choice->key, kept);
    }
    *kept = *choice;
    return kept;
}

void choice_write(Text *out, const Choice *choice) {
    for (int i = 0; i < COUNT(choice->key.words); i++)
        record_put_word(out, choice->key.words[i]);
    record_put_string(out, choice->tactic);
    for (int i = 0; i < CONFIG_PARAMETERS; i++)
        record_put_word(out, (uint32_t)choice->config.parameters[i]);
    record_put_double(out, choice->config.estimate_us);
    record_put_bytes(out, choice->built);
    record_put_double(out, choice->time_us);
    record_put_double(out, choice->gain_us);
    record_put_word(out, choice->is_timed);
}

Choice choice_read(Bytes *in) {
    Choice choice = {0};
    for (int i = 0; i < COUNT(choice.key.words); i++)
        choice.key.words[i] = record_word(in);
    choice.tactic = record_string(in);
    for (int i = 0; i < CONFIG_PARAMETERS; i++)
        choice.config.parameters[i] = (int32_t)record_word(in);
    choice.config.estimate_us = record_double(in);
    choice.built = record_bytes(in);
    choice.time_us = record_double(in);
    choice.gain_us = record_double(in);
    choice.is_timed = record_word(in) != 0;
    return choice;
}

void choices_write(Text *out, const Choices *choices) {
    for (int i = 0; i < choices->all.count; i++) {
        const Choice *choice = choices->all.items[i];
        if (choice->is_used)
            choice_write(out, choice);
        else if (choice->is_chain)
            choice_write(out, &(Choice){.key = choice->key, .tactic = ""});
    }
}

void kernel_enqueue(const Kernel *kernel, const KernelArgs *call) {
    if (!call->label) {
        kernel->tactic->enqueue(kernel, call);
        return;
    }
    kernel->device->push_range(call->label);
    kiln_status status;
    CATCH(status, kernel->tactic->enqueue(kernel, call));
    kernel->device->pop_range();
    if (status)
        fail_with(status);
}

Kernel *kernel_load(Arena *arena, Device *device, const Group *group, const Tactic *tactic, const Config *config,
                    Bytes built) {
    // Until it is whole, the kernel belongs to the nearest CATCH.
    Arena *own = arena_scratch();
    Kernel *kernel = NEW(own, Kernel);
    *kernel = (Kernel){.tactic = tactic, .group = group, .device = device, .config = *config, .arena = own};
    kernel->packings = NEW_ARRAY(own, Packing, group->n_inputs);
    // Saved bytes may lie at any address, and code images need an aligned one.
    Arena *scratch = arena_scratch();
    if (built.size)
        built.data = arena_copy(scratch, built.data, built.size);
    tactic->load(kernel, built);
    arena_destroy(scratch);
    arena_adopt(arena, own);
    return kernel;
}

const Tactic *tactic_named(const Device *device, const char *name) {
    for (int i = 0; i < device->n_tactics; i++)
        if (!strcmp(device->tactics[i]->name, name))
            return device->tactics[i];
    return strcmp(plugin_tactic.name, name) ? NULL : &plugin_tactic;
}
