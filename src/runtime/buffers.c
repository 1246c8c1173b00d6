// The caller's buffers: refusing those that would not do, and staging those that kernels cannot use as they are.
#include "runtime/context.h"

typedef struct AddressSpan {
    uintptr_t start, end;
    int tensor; // -1 for the activation memory
} AddressSpan;

static const char *tensor_text(Arena *arena, const kiln_engine *engine, int tensor) {
    if (tensor < 0)
        return "the activation memory";
    return arena_format(arena, "%s \"%s\"", engine_role_name(engine, tensor), engine->tensors[tensor].name);
}

static void require_room(const kiln_engine *engine, int tensor, const int64_t *shape, size_t needed, size_t given) {
    if (given >= needed)
        return;
    Arena *scratch = arena_scratch();
    const kiln_tensor_info *info = &engine->tensors[tensor];
    fail(KILN_INVALID_ARGUMENT, "the buffer for %s is too small: %s %s needs %zu bytes, but %zu were given",
         tensor_text(scratch, engine, tensor), dtype_name(info->dtype), sizes_text(scratch, info->rank, shape), needed,
         given);
}

static void check_buffer(const kiln_context *context, int tensor, const void *data, size_t size, kiln_memory memory) {
    if (memory != KILN_MEMORY_HOST && memory != KILN_MEMORY_DEVICE)
        fail(KILN_INVALID_ARGUMENT, "the buffer for %s is in memory of the unknown kind %d",
             tensor_text(arena_scratch(), context->engine, tensor), (int)memory);
    if (!data && size)
        fail(KILN_INVALID_ARGUMENT, "the buffer for %s is NULL", tensor_text(arena_scratch(), context->engine, tensor));
    if (memory == KILN_MEMORY_HOST || context->device->is_host || !size)
        return;
    kiln_status status;
    CATCH(status, context->device->ops->check_pointer(context->device, data, size));
    if (status)
        fail_with(status_prefix(status, "the buffer for %s \"%s\"", engine_role_name(context->engine, tensor),
                                context->engine->tensors[tensor].name));
}

void context_check_buffer(const kiln_context *context, int tensor, const int64_t *shape, size_t needed,
                          const void *data, size_t size, kiln_memory memory) {
    require_room(context->engine, tensor, shape, needed, size);
    check_buffer(context, tensor, data, needed, memory);
}

// Results that lie in a buffer of the caller's cannot be read once it is no longer bound.
static void forget_buffer(kiln_context *context, Binding *binding) {
    if (binding->is_bound && binding->result == binding->data)
        binding->result = NULL;
    binding->is_bound = false;
    context_invalidate(context, MEMORY_READY);
}

void context_bind(kiln_context *context, int tensor, void *data, size_t size, kiln_memory memory) {
    check_buffer(context, tensor, data, size, memory);
    Binding *binding = &context->bindings[tensor];
    context->has_new_inputs |= tensor < context->engine->n_inputs;
    if (binding->is_bound && binding->data == data && binding->capacity == size && binding->memory == memory)
        return;
    forget_buffer(context, binding);
    binding->is_bound = true;
    binding->data = data;
    binding->capacity = size;
    binding->memory = memory;
}

void context_unbind(kiln_context *context, int tensor) {
    if (context->bindings[tensor].is_bound)
        forget_buffer(context, &context->bindings[tensor]);
}

void context_check_pointers(const kiln_context *context) {
    for (int i = 0; i < context->engine->n_tensors && !context->device->is_host; i++) {
        const Binding *binding = &context->bindings[i];
        if (binding->is_bound)
            check_buffer(context, i, binding->data, binding->capacity, binding->memory);
    }
}

// ---- Overlaps ----

static int compare_spans(const void *left, const void *right) {
    const AddressSpan *a = left;
    const AddressSpan *b = right;
    return a->start != b->start ? (a->start < b->start ? -1 : 1) : a->tensor - b->tensor;
}

static AddressSpan span_of(const void *data, size_t size, int tensor) {
    uintptr_t start = (uintptr_t)data;
    return (AddressSpan){start, size > UINTPTR_MAX - start ? UINTPTR_MAX : start + size, tensor};
}

// Host and device memory share one range of addresses.
static void refuse_overlaps(kiln_context *context, bool after_run) {
    const kiln_engine *engine = context->engine;
    if (!context->spans)
        context->spans = NEW_ARRAY(context->arena, AddressSpan, engine->n_tensors + 1);
    AddressSpan *spans = context->spans;
    int count = 0;
    for (int i = 0; i < engine->n_tensors; i++) {
        const Binding *binding = &context->bindings[i];
        // Until the run, it is not known how far a late output will reach.
        size_t size = binding->is_late && !after_run ? binding->capacity > 0 : binding->size;
        if (binding->is_bound && size)
            spans[count++] = span_of(binding->data, size, i);
    }
    if (context->given_memory && context->given_size)
        spans[count++] = span_of(context->given_memory, context->given_size, -1);
    qsort(spans, (size_t)count, sizeof *spans, compare_spans);

    const AddressSpan *furthest = NULL;
    const AddressSpan *furthest_written = NULL;
    for (const AddressSpan *span = spans; span < spans + count; span++) {
        bool is_written = span->tensor < 0 || span->tensor >= engine->n_inputs;
        const AddressSpan *other = is_written ? furthest : furthest_written;
        if (other && other->end > span->start) {
            Arena *scratch = arena_scratch();
            fail(KILN_INVALID_ARGUMENT, "the buffers for %s and %s overlap; only inputs may share memory",
                 tensor_text(scratch, engine, other->tensor), tensor_text(scratch, engine, span->tensor));
        }
        if (!furthest || span->end > furthest->end)
            furthest = span;
        if (is_written && (!furthest_written || span->end > furthest_written->end))
            furthest_written = span;
    }
}

// ---- Staging ----

static bool is_usable(const kiln_context *context, const Binding *binding) {
    return binding->is_bound && binding->size && !context->is_checked &&
           (binding->memory == KILN_MEMORY_DEVICE || context->device->is_host) &&
           (uintptr_t)binding->data % BUFFER_ALIGNMENT == 0;
}

static char *stage(kiln_context *context, int tensor) {
    Binding *binding = &context->bindings[tensor];
    // Checked mode wants fresh poison, with the guard band right at the end.
    if (!binding->staging || binding->staging->capacity < binding->size || context->is_checked) {
        pool_release(context->pool, binding->staging);
        binding->staging = NULL;
        context->has_results = false;
        binding->staging = pool_acquire(context->pool, binding->size, context->engine->tensors[tensor].name);
        binding->staging->state = BLOCK_KEPT;
    }
    return binding->staging->data;
}

static void check_sizes(kiln_context *context, bool after_run) {
    const kiln_engine *engine = context->engine;
    for (int i = 0; i < engine->n_tensors; i++) {
        const Binding *binding = &context->bindings[i];
        if (!binding->is_bound && i < engine->n_inputs && binding->size && engine->state_of[i] < 0)
            fail(KILN_INVALID_ARGUMENT, "input \"%s\" was not given", engine->tensors[i].name);
        if (binding->is_bound && (after_run || !binding->is_late))
            require_room(engine, i, binding->shape, binding->size, binding->capacity);
    }
    refuse_overlaps(context, after_run);
}

void context_place_buffers(kiln_context *context) {
    check_sizes(context, false);
    for (int i = 0; i < context->engine->n_tensors; i++) {
        const Binding *binding = &context->bindings[i];
        if (binding->is_late || context->engine->state_of[i] >= 0)
            continue;
        bool is_direct = is_usable(context, binding);
        context->main->addresses[i] = is_direct ? binding->data : stage(context, i);
        context->main->blocks[i] = is_direct ? NULL : binding->staging;
    }
    states_place(context);
}

void context_copy_inputs(const kiln_context *context) {
    for (int i = 0; i < context->engine->n_inputs; i++) {
        const Binding *binding = &context->bindings[i];
        if (binding->is_bound && binding->size && context->main->addresses[i] != binding->data)
            context->device->ops->copy(context->stream, context->main->addresses[i], binding->data, binding->size);
    }
}

void context_collect_outputs(kiln_context *context) {
    const kiln_engine *engine = context->engine;
    bool any_bound_late = false;
    for (int i = engine->n_inputs; i < engine->n_tensors; i++) {
        Binding *binding = &context->bindings[i];
        if (binding->is_late)
            context_measure_output(context, i, true);
        binding->result = context->main->addresses[i];
        any_bound_late |= binding->is_late && binding->is_bound;
    }
    context->has_results = true;
    context->has_new_inputs = false;
    if (any_bound_late)
        check_sizes(context, true);
    for (int i = engine->n_inputs; i < engine->n_tensors; i++) {
        const Binding *binding = &context->bindings[i];
        if (binding->is_bound && binding->result != binding->data && binding->size)
            context->device->ops->copy(context->stream, binding->data, binding->result, binding->size);
    }
}

void context_read(kiln_context *context, int tensor, void *data, size_t size, kiln_memory memory) {
    const Binding *binding = &context->bindings[tensor];
    if (!context->has_results || (!binding->result && binding->size))
        fail(KILN_INVALID_ARGUMENT,
             "output \"%s\" has no value: no run has succeeded with the present shapes and buffers",
             context->engine->tensors[tensor].name);
    context_check_buffer(context, tensor, binding->shape, binding->size, data, size, memory);
    if (binding->size && data != binding->result)
        context->device->ops->copy(context->stream, data, binding->result, binding->size);
    context->device->ops->synchronize(context->stream);
}
