// Lengths on the device, so that one recorded graph serves a state that grows.
//
// Kernels that serve any length read the exact ones from the device. The host sees them rounded up to a power of two,
// and those give the grids and the room for activations. So a new graph is recorded only when a length doubles.
#include "runtime/context.h"

enum { LEAST_ROUNDED = 256 };

static bool has_lengths(const Model *model) {
    for (int i = 0; i < model->symbols.count; i++)
        if (model->symbols.items[i]->is_length)
            return true;
    return false;
}

void lengths_round(kiln_context *context) {
    const Model *model = context->variant->model;
    Lengths *lengths = &context->lengths;
    lengths->are_on_device = !context->device->is_host && has_lengths(model);
    for (int id = 0; id < model->symbols.count; id++) {
        const Symbol *symbol = model->symbols.items[id];
        int64_t value = context->symbols[id], rounded = LEAST_ROUNDED;
        if (symbol->is_length && value > INT32_MAX)
            fail(KILN_UNSUPPORTED, "beside state that grows, the size \"%s\" must be below 2^31", symbol->name);
        while (symbol->is_length && rounded < value)
            rounded *= 2;
        lengths->rounded[id] = symbol->is_length ? min_i64(rounded, symbol->max) : value;
    }
    if (lengths->are_on_device && !lengths->on_device)
        lengths->on_device = device_allocate(context->arena, context->device,
                                             (size_t)context->n_symbols * sizeof *lengths->on_device, "the lengths");
}

bool lengths_serve(kiln_context *context, const Layer *layer, const Kernel *kernel, KernelArgs *call) {
    const Lengths *lengths = &context->lengths;
    const Group *group = layer->group;
    bool has_any = false;
    for (int i = 0; i < group->n_symbols; i++)
        has_any |= group->symbols[i]->is_length;
    if (!has_any || !kernel->serves_any_length)
        return !has_any;
    const uint32_t ***addresses = &context->main->lengths[layer - context->main->program->layers.items];
    if (!*addresses)
        *addresses = NEW_ARRAY(context->arena, const uint32_t *, group->n_symbols);
    for (int i = 0; i < group->n_symbols; i++)
        (*addresses)[i] = group->symbols[i]->is_length ? &lengths->on_device[group->symbols[i]->id] : NULL;
    call->lengths = *addresses;
    call->symbols = frame_symbols(context->main, layer, lengths->rounded);
    return true;
}

void lengths_send(kiln_context *context) {
    const Model *model = context->variant->model;
    Lengths *lengths = &context->lengths;
    for (int id = 0; id < model->symbols.count && lengths->are_on_device; id++) {
        if (!model->symbols.items[id]->is_length || lengths->sent[id] == context->symbols[id])
            continue;
        context->device->ops->set_word(context->stream, &lengths->on_device[id], (uint32_t)context->symbols[id]);
        lengths->sent[id] = context->symbols[id];
    }
}
