#include "runtime/context.h"

#include "base/suggest.h"

static void release_engine(void *engine) { engine_release(engine); }

void context_wait_quietly(kiln_context *context) {
    kiln_status status;
    CATCH(status, context->device->ops->synchronize(context->stream));
    kiln_status_free(status);
    states_settle(context, __atomic_exchange_n(&context->flags[FAULT_FLAG], 0, __ATOMIC_RELAXED));
    context_forget_earlier_runs(context);
}

// Blocks must not be freed under work that is still in flight.
static void finish_work(void *context) {
    // This is the last chance to log the fault of a queued run that nobody asked about.
    kiln_status status;
    CATCH(status, context_settle_earlier_runs(context, true));
    kiln_status_free(status);
    context_wait_quietly(context);
}

static void allocate_for_largest_profile(kiln_context *context) {
    const CompiledModel *compiled = context->engine->compiled;
    int64_t n_symbols = 0;
    int64_t n_leading = 0;
    for (int i = 0; i < compiled->variants.count; i++) {
        n_symbols = max_i64(n_symbols, compiled->variants.items[i].model->symbols.count);
        n_leading = max_i64(n_leading, compiled->variants.items[i].main->n_leading);
    }
    Prepared *prepared = &context->prepared;
    context->n_symbols = (int)n_symbols;
    context->symbols = NEW_ARRAY(context->arena, int64_t, n_symbols);
    context->lengths.rounded = NEW_ARRAY(context->arena, int64_t, n_symbols);
    context->lengths.sent = NEW_ARRAY(context->arena, int64_t, n_symbols);
    for (int id = 0; id < n_symbols; id++)
        context->lengths.sent[id] = -1;
    prepared->list.kernels = prepared->kernels = NEW_ARRAY(context->arena, const Kernel *, n_leading);
    prepared->list.calls = prepared->calls = NEW_ARRAY(context->arena, KernelArgs, n_leading);
    prepared->list.may_vary = prepared->may_vary = NEW_ARRAY(context->arena, bool, n_leading);
    prepared->portion_ends = NEW_ARRAY(context->arena, int, n_leading);
    context->frames = NEW_ARRAY(context->arena, Frame *, compiled->linked.programs.count);
}

static void allocate_for_longest_stretch(kiln_context *context) {
    const Linker *linked = &context->engine->compiled->linked;
    int64_t count = 0;
    for (int i = 0; i < linked->programs.count; i++) {
        const Program *program = linked->programs.items[i];
        count = max_i64(count, program->layers.count - (program->parent ? 0 : program->n_leading));
    }
    context->stretch = (Stretch){.layers = NEW_ARRAY(context->arena, const Layer *, count),
                                 .kernels = NEW_ARRAY(context->arena, const Kernel *, count),
                                 .calls = NEW_ARRAY(context->arena, KernelArgs, count),
                                 .may_vary = NEW_ARRAY(context->arena, bool, count)};
}

kiln_context *context_create(Arena *arena, const kiln_engine *engine) {
    engine_require_runnable(engine);
    engine_retain(engine);
    arena_defer(arena, release_engine, (void *)engine);
    Device *device = engine->device;
    kiln_context *context = NEW(arena, kiln_context);
    *context = (kiln_context){.owner = arena, .arena = device_arena(arena, device), .engine = engine, .device = device};

    Arena *scratch = arena_scratch();
    device_enter_for(scratch, device);
    context->flags = device->ops->allocate_flags(device, context->arena, CALL_FLAGS);
    context->stream = device->ops->stream_create(device, context->arena);
    context->pool = pool_create(context->arena, device, context->stream);
    arena_defer(context->arena, finish_work, context);
    arena_destroy(scratch);

    context->overflow_limit = FLOAT16_OVERFLOW;
    context->watchdog = watchdog_create(context->arena, &context->flags[CANCEL_FLAG], CANCELLED_BY_CLOCK);
    context->bindings = NEW_ARRAY(context->arena, Binding, engine->n_tensors);
    for (int i = 0; i < engine->n_tensors; i++)
        memcpy(context->bindings[i].shape, engine->tensors[i].shape, (size_t)engine->tensors[i].rank * sizeof(int64_t));
    allocate_for_largest_profile(context);
    allocate_for_longest_stretch(context);
    states_create(context);
    return context;
}

void context_destroy(kiln_context *context) { arena_destroy(context->owner); }

static void release_activations(kiln_context *context) {
    pool_release(context->pool, context->activations);
    context->activations = NULL;
    context_invalidate(context, SHAPES_READY);
}

void context_set_overflow_limit(kiln_context *context, float limit) {
    context->overflow_limit = limit;
    context_invalidate(context, SHAPES_READY);
}

static void set_checked(kiln_context *context, bool is_checked) {
    if (context->is_checked == is_checked)
        return;
    context->is_checked = context->pool->is_guarded = is_checked;
    context->has_results = false;
    release_activations(context);
    for (int i = 0; i < context->engine->n_tensors; i++) {
        pool_release(context->pool, context->bindings[i].staging);
        context->bindings[i].staging = NULL;
    }
}

static double parse_seconds(const char *value) {
    double seconds = parse_number(value);
    if (isnan(seconds) || seconds < 0)
        fail(KILN_INVALID_ARGUMENT, "\"time-limit\" must be a number of seconds, or 0 for none, not \"%s\"", value);
    return seconds;
}

// Each series starts at a run of its own, which no other series reaches in practice.
static int64_t first_run_of(const char *series) {
    enum { SERIES_BITS = 15, RUN_BITS = 33 };
    return (int64_t)parse_count("random-series", series, 0, (1 << SERIES_BITS) - 1) << RUN_BITS;
}

void context_set(kiln_context *context, const char *name, const char *value) {
    static const char *const names[] = {"check", "allow-overflow", "time-limit", "random-series", "state-capacity"};
    if (!strcmp(name, "check"))
        set_checked(context, parse_switch(name, value));
    else if (!strcmp(name, "allow-overflow"))
        context_set_overflow_limit(context, parse_switch(name, value) ? 0 : FLOAT16_OVERFLOW);
    else if (!strcmp(name, "random-series"))
        context->n_runs = first_run_of(value);
    else if (!strcmp(name, "state-capacity"))
        states_set_capacity(context, parse_count(name, value, 0, INT32_MAX));
    else if (!strcmp(name, "time-limit"))
        context->time_limit = parse_seconds(value);
    else
        fail(KILN_INVALID_ARGUMENT, "a context has no option \"%s\"; %s", name,
             suggest_name(arena_scratch(), name, names, COUNT(names)));
}

void context_set_memory(kiln_context *context, void *data, size_t size) {
    if ((uintptr_t)data % DEVICE_ALIGNMENT)
        fail(KILN_INVALID_ARGUMENT, "activation memory must be aligned to %d bytes, and %p is not", DEVICE_ALIGNMENT,
             data);
    if (data && !context->device->is_host) {
        kiln_status status;
        CATCH(status, context->device->ops->check_pointer(context->device, data, size));
        if (status)
            fail_with(status_prefix(status, "the activation memory"));
    }
    context->given_memory = data;
    context->given_size = size;
    release_activations(context);
    pool_trim(context->pool);
}
