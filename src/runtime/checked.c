// Checked mode. Every tensor has a poisoned block of its own between guard bands, and each layer is looked at as soon
// as it has run.
#include "runtime/context.h"

#include "backend/labels.h"

enum { HAS_NAN = 1, HAS_INFINITY = 2 };

// The bytes where the host can read them.
static const void *fetch(Arena *arena, const kiln_context *context, const void *data, size_t size) {
    if (context->device->is_host)
        return data;
    void *copy = arena_alloc_raw(arena, size);
    context->device->ops->copy(context->stream, copy, data, size);
    context->device->ops->synchronize(context->stream);
    return copy;
}

static unsigned classify(double value) { return isnan(value) ? HAS_NAN : isinf(value) ? HAS_INFINITY : 0; }

// What is not finite among the elements of a strided tensor.
static unsigned survey(const kiln_context *context, const char *data, const Node *node, const Dim *strides) {
    if (!dtype_is_float(node->dtype))
        return 0;
    int rank = node->shape.rank;
    int64_t sizes[MAX_RANK];
    int64_t steps[MAX_RANK];
    int64_t lowest = 0;
    int64_t highest = 0;
    for (int axis = 0; axis < rank; axis++) {
        sizes[axis] = dim_eval(node->shape.dims[axis], context->symbols, NULL);
        steps[axis] = dim_eval(strides[axis], context->symbols, NULL);
        if (sizes[axis] <= 0)
            return 0;
        *(steps[axis] < 0 ? &lowest : &highest) += (sizes[axis] - 1) * steps[axis];
    }
    Arena *scratch = arena_scratch();
    int size = dtype_size(node->dtype);
    const void *values = fetch(scratch, context, data + lowest * size, (size_t)((highest - lowest + 1) * size));
    int64_t coordinates[MAX_RANK] = {0};
    unsigned found = 0;
    for (int64_t at = -lowest, axis = 0; axis >= 0;) {
        found |= classify(scalar_load(node->dtype, values, at).f);
        for (axis = rank - 1; axis >= 0; axis--) {
            at += steps[axis];
            if (++coordinates[axis] < sizes[axis])
                break;
            at -= sizes[axis] * steps[axis];
            coordinates[axis] = 0;
        }
    }
    arena_destroy(scratch);
    return found;
}

static unsigned survey_ports(const kiln_context *context, const Layer *layer, const KernelArgs *call, int from,
                             int to) {
    unsigned found = 0;
    for (int i = from; i < to; i++) {
        const Port *port = &layer->group->ports[i];
        if (!port->is_constant)
            found |= survey(context, call->ports[i], port->node, port->strides);
    }
    return found;
}

static const char *layer_label(Arena *arena, const kiln_context *context, const Layer *layer) {
    const Kernel *kernel = layer_kernel(layer, context->symbols);
    return arena_format(arena, "layer %d, %s, with the tactic %s", layer->number, group_label(arena, layer->group),
                        config_label(arena, kernel->tactic, &kernel->config));
}

static void check_guards(const kiln_context *context, const Layer *layer, const Block *block) {
    if (!block)
        return;
    Arena *scratch = arena_scratch();
    const char *const bands[] = {block->data - POOL_GUARD_BYTES, block->data + block->size};
    for (int side = 0; side < COUNT(bands); side++) {
        const uint8_t *band = fetch(scratch, context, bands[side], POOL_GUARD_BYTES);
        for (int i = 0; i < POOL_GUARD_BYTES; i++)
            if (band[i] != POISON)
                fail(KILN_INTERNAL,
                     "%s, wrote out of bounds: at byte %td of \"%s\", which has %zu bytes. "
                     "Build with that tactic in the option \"disable\", and report this",
                     layer_label(scratch, context, layer), bands[side] + i - block->data, block->name, block->size);
    }
    arena_destroy(scratch);
}

static void run_and_wait(const kiln_context *context, const Kernel *kernel, const KernelArgs *call) {
    kernel->tactic->enqueue(kernel, call);
    context->device->ops->synchronize(context->stream);
}

void checked_call(kiln_context *context, const Frame *frame, const Layer *layer, const KernelArgs *call) {
    const Group *group = layer->group;
    context->device->ops->synchronize(context->stream);
    Arena *scratch = arena_scratch();
    const char *label = layer_label(scratch, context, layer);
    kiln_status status;
    CATCH(status, run_and_wait(context, layer_kernel(layer, context->symbols), call));
    if (status)
        fail_with(status_prefix(status, "%s, failed", label));
    arena_destroy(scratch);
    context_poll(context);

    for (int i = group->n_inputs; i < group->n_ports; i++)
        check_guards(context, layer, frame->blocks[frame->program->operands.items[layer->first_operand + i].slot]);
    if (layer->workspace >= 0)
        check_guards(context, layer, frame->blocks[layer->workspace]);

    NonFiniteSources *findings = &context->findings;
    unsigned made = survey_ports(context, layer, call, group->n_inputs, group->n_ports);
    made &= (findings->first_nan ? 0 : HAS_NAN) | (findings->first_infinity ? 0 : HAS_INFINITY);
    if (made)
        made &= ~survey_ports(context, layer, call, 0, group->n_inputs);
    if (made & HAS_NAN)
        findings->first_nan = layer;
    if (made & HAS_INFINITY)
        findings->first_infinity = layer;
}

// The first of the engine's tensors in this range that has a value of this kind; or NULL.
static const char *find_tensor_with(const kiln_context *context, unsigned kind, int from, int to) {
    for (int i = from; i < to; i++) {
        const Node *node = variant_tensor(context->variant, i);
        Dim strides[MAX_RANK];
        shape_dense_strides(&context->main->program->slots.items[i].node->shape, strides); // a state's has spare room
        if (survey(context, context->main->addresses[i], node, strides) & kind)
            return context->engine->tensors[i].name;
    }
    return NULL;
}

static void print_source(Text *text, const kiln_context *context, unsigned kind) {
    const char *what = kind == HAS_NAN ? "a NaN" : "an infinity";
    const Layer *layer = kind == HAS_NAN ? context->findings.first_nan : context->findings.first_infinity;
    const char *input = find_tensor_with(context, kind, 0, context->engine->n_inputs);
    if (input)
        text_format(text, "; input \"%s\" already has %s", input, what);
    if (layer) {
        text_format(text, "; the first to make %s was layer %d: ", what, layer->number);
        group_print(text, layer->group, NULL);
    }
}

void checked_finish(kiln_context *context) {
    const kiln_engine *engine = context->engine;
    const char *with_nan = find_tensor_with(context, HAS_NAN, engine->n_inputs, engine->n_tensors);
    const char *with_infinity = find_tensor_with(context, HAS_INFINITY, engine->n_inputs, engine->n_tensors);
    if (!with_nan && !with_infinity && !context->findings.first_nan && !context->findings.first_infinity)
        return;
    Text sources = text_create(arena_scratch());
    print_source(&sources, context, HAS_NAN);
    print_source(&sources, context, HAS_INFINITY);
    if (with_nan || with_infinity)
        fail(KILN_BAD_DATA, "output \"%s\" has %s%s", with_nan ? with_nan : with_infinity,
             with_nan ? "a NaN" : "an infinity", sources.data);
    // Masks are made of infinities, and a branch that is not selected may hold NaNs.
    log_message(context->device->log, KILN_LOG_WARNING, "the outputs are finite, but some values on the way were not%s",
                sources.data);
    arena_destroy(sources.arena);
}
