// The public calls on a context.
#include "api/api.h"

#include "runtime/context.h"

#include <kiln/state.h>

// What a call has changed, and has to put back however it ends. It is kept out of arenas so that runs allocate nothing.
typedef struct {
    kiln_context *context;
    volatile bool is_inside, is_redirected, is_watched;
} Visit;

static kiln_context *enter(Visit *visit) {
    Device *device = visit->context->device;
    device->ops->enter(device);
    visit->is_inside = true;
    return visit->context;
}

// Starts the time limit.
static kiln_context *enter_watched(Visit *visit) {
    kiln_context *context = enter(visit);
    // The clock may have struck just as an earlier call ended.
    __atomic_compare_exchange_n(&context->flags[CANCEL_FLAG], &(uint32_t){CANCELLED_BY_CLOCK}, 0, false,
                                __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    if (context->time_limit > 0) {
        watchdog_arm(context->watchdog, context->time_limit);
        visit->is_watched = true;
    }
    return context;
}

static kiln_status leave(const Visit *visit, kiln_status status) {
    kiln_context *context = visit->context;
    if (visit->is_watched)
        watchdog_disarm(context->watchdog);
    if (visit->is_redirected)
        context->device->ops->stream_redirect(context->stream, true, NULL);
    if (visit->is_inside)
        context->device->ops->leave(context->device);
    return status;
}

// Returns the status of `call`, which may enter the device through `visit`.
#define RETURN_VISIT(context, call)    \
    do {                               \
        REQUIRE(context);              \
        Visit visit = {context};       \
        kiln_status caught_;           \
        CATCH(caught_, call);          \
        return leave(&visit, caught_); \
    } while (0)

static kiln_context *create(const kiln_engine *engine) {
    Arena *arena = arena_scratch();
    kiln_context *context = context_create(arena, engine);
    arena_adopt(NULL, arena);
    return context;
}

kiln_status kiln_context_create(const kiln_engine *engine, kiln_context **context) {
    REQUIRE_RESULT(context);
    REQUIRE(engine);
    RETURN_CAUGHT(*context = create(engine));
}

void kiln_context_destroy(kiln_context *context) {
    if (context)
        context_destroy(context);
}

kiln_status kiln_context_set(kiln_context *context, const char *name, const char *value) {
    REQUIRE(context);
    REQUIRE(name);
    REQUIRE(value);
    RETURN_CAUGHT(context_set(context, name, value));
}

kiln_status kiln_context_set_memory(kiln_context *context, void *data, size_t size) {
    RETURN_VISIT(context, context_set_memory(enter(&visit), data, size));
}

// ---- Shapes and buffers ----

kiln_status kiln_context_set_shape(kiln_context *context, const char *input, int rank, const int64_t *shape) {
    REQUIRE(context);
    RETURN_CAUGHT(context_set_shape(context, engine_find(context->engine, input, INPUT_TENSOR), rank, shape));
}

static void get_shape(kiln_context *context, int tensor, int64_t *shape) {
    const kiln_tensor_info *info = &context->engine->tensors[tensor];
    if (info->rank && !shape)
        fail(KILN_INVALID_ARGUMENT, "kiln_context_get_shape: `shape` is NULL");
    if (context->engine->state_of[tensor] >= 0) {
        state_get_shape(context, context->engine->state_of[tensor], shape);
        return;
    }
    const Binding *binding = &context->bindings[tensor];
    for (int axis = 0; axis < info->rank; axis++) {
        bool follows_inputs = tensor >= context->engine->n_inputs && info->shape[axis] < 0;
        if (follows_inputs)
            context_resolve_shapes(context);
        bool waits = follows_inputs && binding->is_late && (!context->has_results || context->has_new_inputs) &&
                     dim_needs_run(variant_tensor(context->variant, tensor)->shape.dims[axis]);
        shape[axis] = waits ? -1 : binding->shape[axis];
    }
}

kiln_status kiln_context_get_shape(kiln_context *context, const char *name, int64_t *shape) {
    REQUIRE(context);
    RETURN_CAUGHT(get_shape(
        context, engine_find(context->engine, name, engine_role_or_state(context->engine, name, ANY_TENSOR)), shape));
}

kiln_status kiln_context_bind(kiln_context *context, const char *name, void *data, size_t size, kiln_memory memory) {
    REQUIRE(context);
    RETURN_CAUGHT(context_bind(context, engine_find(context->engine, name, ANY_TENSOR), data, size, memory));
}

kiln_status kiln_context_unbind(kiln_context *context, const char *name) {
    REQUIRE(context);
    RETURN_CAUGHT(context_unbind(context, engine_find(context->engine, name, ANY_TENSOR)));
}

kiln_status kiln_context_read(kiln_context *context, const char *output, void *data, size_t size, kiln_memory memory) {
    RETURN_VISIT(context,
                 context_read(enter(&visit), engine_find(context->engine, output, OUTPUT_TENSOR), data, size, memory));
}

// ---- State ----

static int find_state(const kiln_context *context, const char *name) {
    return context->engine->state_of[engine_find(context->engine, name, STATE_TENSOR)];
}

kiln_status kiln_context_read_state(kiln_context *context, const char *name, void *data, size_t size,
                                    kiln_memory memory) {
    RETURN_VISIT(context, state_read(enter(&visit), find_state(context, name), data, size, memory));
}

kiln_status kiln_context_write_state(kiln_context *context, const char *name, int rank, const int64_t *shape,
                                     const void *data, size_t size, kiln_memory memory) {
    RETURN_VISIT(context, state_write(enter(&visit), find_state(context, name), rank, shape, data, size, memory));
}

kiln_status kiln_context_reset_state(kiln_context *context) {
    REQUIRE(context);
    states_reset(context);
    return NULL;
}

// ---- Running ----

kiln_status kiln_context_run(kiln_context *context) { RETURN_VISIT(context, context_run(enter_watched(&visit))); }

static void enqueue(Visit *visit, void *stream) {
    kiln_context *context = enter_watched(visit);
    context->device->ops->stream_redirect(context->stream, false, stream);
    visit->is_redirected = true;
    context_enqueue(context);
    if (__atomic_load_n(&context->flags[CANCEL_FLAG], __ATOMIC_RELAXED) == CANCELLED_BY_CLOCK &&
        context->device->is_host)
        context_poll(context); // its layers have stopped short
}

kiln_status kiln_context_enqueue(kiln_context *context, void *stream) {
    RETURN_VISIT(context, enqueue(&visit, stream));
}

kiln_status kiln_context_synchronize(kiln_context *context) {
    RETURN_VISIT(context, context_synchronize(enter_watched(&visit)));
}

void kiln_context_cancel(kiln_context *context) {
    if (context)
        __atomic_store_n(&context->flags[CANCEL_FLAG], CANCELLED_BY_CALLER, __ATOMIC_RELAXED);
}

kiln_status kiln_context_time(kiln_context *context, int runs, kiln_status (*before_run)(void *user), void *user,
                              double *milliseconds) {
    REQUIRE(milliseconds);
    RETURN_VISIT(context, *milliseconds = context_time(enter_watched(&visit), runs, before_run, user));
}

kiln_status kiln_context_time_layers(kiln_context *context, double *milliseconds, int count) {
    REQUIRE(milliseconds);
    RETURN_VISIT(context, context_time_layers(enter_watched(&visit), milliseconds, count));
}
