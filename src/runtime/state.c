// A context's state. What is updated in place has one buffer, and the rest has two that take turns.
#include "runtime/context.h"

#include <inttypes.h>

enum { DEFAULT_CAPACITY = 4096 };

static const Model *first_model(const kiln_context *context) {
    return context->engine->compiled->variants.items[0].model;
}

static const State *pair_of(const kiln_context *context, const HeldState *held) {
    return &first_model(context)->states.items[held - context->states.all];
}

static const kiln_tensor_info *info_of(const kiln_context *context, const HeldState *held) {
    return &context->engine->tensors[pair_of(context, held)->input];
}

static int output_tensor(const kiln_context *context, const HeldState *held) {
    return context->engine->n_inputs + pair_of(context, held)->output;
}

#define FOR_EACH_STATE(held, context) \
    for (HeldState *held = (context)->states.all; held < (context)->states.all + (context)->engine->n_states; held++)

void states_create(kiln_context *context) {
    context->states.all = NEW_ARRAY(context->arena, HeldState, context->engine->n_states);
    states_reset(context);
}

void states_reset(kiln_context *context) {
    FOR_EACH_STATE(held, context)
    held->is_fresh = true;
    context->states.have_moved = context->has_new_inputs = true;
    context->states.is_lost = context->states.has_advanced = false;
}

// ---- Memory ----

// The most rows that any profile takes along an axis.
static int64_t most_rows(const kiln_context *context, int input, int axis) {
    const CompiledModel *compiled = context->engine->compiled;
    int64_t most = 0;
    for (int i = 0; i < compiled->variants.count; i++)
        most = max_i64(most, dim_upper_bound(variant_tensor(&compiled->variants.items[i], input)->shape.dims[axis]));
    return most;
}

static int64_t capacity_of(const kiln_context *context, const State *pair) {
    const int64_t most = most_rows(context, pair->input, pair->axis), asked = context->states.capacity;
    return max_i64(1, asked ? min_i64(asked, most) : most < INT32_MAX ? most : DEFAULT_CAPACITY);
}

// A value lies in its buffer as `count` runs of `size` bytes, which start `pitch` bytes apart.
typedef struct {
    int64_t count, size, pitch;
} Runs;

static Runs runs_of(const kiln_context *context, const HeldState *held, const int64_t *shape) {
    const State *pair = pair_of(context, held);
    const kiln_tensor_info *info = info_of(context, held);
    Dim count = dim_of(1), row = dim_of(dtype_size(info->dtype));
    for (int axis = 0; axis < info->rank; axis++) {
        Dim *factor = axis < pair->axis ? &count : &row;
        *factor = dim_times(*factor, axis == pair->axis ? 1 : shape[axis]);
    }
    if (pair->axis < 0)
        return (Runs){1, row.constant, row.constant};
    const Dim pitch = dim_times(row, capacity_of(context, pair));
    return (Runs){dim_is(dim_mul(count, pitch), 0) ? 0 : count.constant, row.constant * shape[pair->axis],
                  pitch.constant};
}

// What the buffer held is lost if it has to grow.
static void reserve(kiln_context *context, StateBuffer *buffer, size_t size, const char *name) {
    if (buffer->arena && size <= buffer->size)
        return;
    Arena *arena = arena_scratch();
    // A value that is copied may grow with every run.
    const size_t room = max_i64(1, (int64_t)(buffer->arena ? size + size / 4 : size));
    char *data = device_allocate(arena, context->device, room, arena_format(arena, "the state \"%s\"", name));
    context->device->ops->synchronize(context->stream);
    arena_destroy(buffer->arena);
    arena_adopt(context->arena, arena);
    *buffer = (StateBuffer){arena, data, room};
}

static void fill_with_zeros(kiln_context *context, HeldState *held, const int64_t *shape) {
    const State *pair = pair_of(context, held);
    const Runs runs = runs_of(context, held, shape);
    const size_t size = (size_t)(runs.count * runs.pitch);
    reserve(context, &held->value, size, info_of(context, held)->name);
    if (size && (runs.size || pair->leaves_gaps))
        context->device->ops->fill(context->stream, held->value.data, 0, size);
}

// ---- Runs ----

static void require_whole(const kiln_context *context) {
    if (context->states.is_lost)
        fail(KILN_INVALID_ARGUMENT, "the state is spoilt, since one of several queued runs failed%s%s; reset it",
             context->earlier_failure ? ": " : "",
             context->earlier_failure ? kiln_status_message(context->earlier_failure) : "");
}

void states_show_shapes(kiln_context *context) {
    States *states = &context->states;
    if (!states->have_moved || (context->has_results && !context->has_new_inputs))
        return;
    states->have_moved = false;
    FOR_EACH_STATE(held, context) {
        Binding *binding = &context->bindings[pair_of(context, held)->input];
        if (held->is_fresh || memcmp(binding->shape, held->shape, sizeof held->shape) != 0)
            context_invalidate(context, NOTHING_READY);
        memcpy(binding->shape, held->shape, sizeof held->shape);
        context_invalidate(context, MEMORY_READY);
    }
}

bool state_is_fresh(const kiln_context *context, int input) {
    const int state = context->engine->state_of[input];
    return state >= 0 && context->states.all[state].is_fresh;
}

static bool is_unset(const void *symbols, const Atom *atom) { return ((const int64_t *)symbols)[atom->symbol->id] < 0; }

static bool as_zero(void *symbol, const Atom *atom, Dim *with) {
    *with = dim_of(0);
    return atom->symbol == symbol;
}

static int64_t fresh_size(const Model *model, const State *pair, int axis, const int64_t *symbols) {
    const Dim size = pair->before->shape.dims[axis], after = pair->after->shape.dims[axis];
    const Symbol *symbol = dim_as_symbol(size);
    if (!symbol || axis == pair->axis)
        return dim_lower_bound(size);
    for (int id = 0; id < model->symbols.count; id++)
        if (symbols[id] >= 0 && (id == symbol->id || symbols_are_namesakes(symbol, model->symbols.items[id])))
            return symbols[id];
    if (!dim_any(after, is_unset, symbols))
        return dim_eval(after, symbols, NULL);
    // An axis that would stay empty for ever is no cache's length, but such as a batch without a name.
    return max_i64(symbol->min, symbol->max && dim_is(dim_substitute(after, as_zero, (void *)symbol), 0));
}

void states_assume_shapes(kiln_context *context, const Variant *variant) {
    const Model *model = variant->model;
    bool has_fresh = false;
    FOR_EACH_STATE(held, context)
    has_fresh |= held->is_fresh;
    if (!has_fresh)
        return;
    memset(context->symbols, -1, (size_t)model->symbols.count * sizeof *context->symbols);
    for (int input = 0; input < context->engine->n_inputs; input++) {
        const Shape *shape = &variant_tensor(variant, input)->shape;
        for (int axis = 0; axis < shape->rank && !state_is_fresh(context, input); axis++)
            if (!dim_is_constant(shape->dims[axis]))
                context->symbols[dim_as_symbol(shape->dims[axis])->id] = context->bindings[input].shape[axis];
    }
    for (const State *pair = model->states.items; pair < model->states.items + model->states.count; pair++)
        for (int axis = 0; axis < pair->before->shape.rank && state_is_fresh(context, pair->input); axis++)
            context->bindings[pair->input].shape[axis] = fresh_size(model, pair, axis, context->symbols);
}

static void require_room(const kiln_context *context, const State *pair, int axis, int64_t rows) {
    const int64_t capacity = axis == pair->axis ? capacity_of(context, pair) : most_rows(context, pair->input, axis);
    if (rows > capacity)
        fail(KILN_INVALID_ARGUMENT,
             "the state \"%s\" would have the size %" PRId64 " along axis %d, and its capacity is %" PRId64
             "; reset it, or raise %s",
             context->engine->tensors[pair->input].name, rows, axis, capacity,
             capacity < most_rows(context, pair->input, axis) ? "the context's option \"state-capacity\""
                                                              : "the limit in the engine's profile");
}

void states_check_capacity(kiln_context *context) {
    const Model *model = context->variant->model;
    for (const State *pair = model->states.items; pair < model->states.items + model->states.count; pair++) {
        for (int axis = 0; axis < pair->after->shape.rank; axis++) {
            const Dim size = pair->after->shape.dims[axis];
            if (size.poly && !dim_needs_run(size) && !dim_same(size, pair->before->shape.dims[axis]))
                require_room(context, pair, axis, dim_eval(size, context->symbols, NULL));
        }
        if (pair->axis >= 0)
            context->symbols[dim_as_symbol(model->main->inputs.items[pair->input]->shape.dims[pair->axis])->id] =
                capacity_of(context, pair);
    }
}

void states_place(kiln_context *context) {
    FOR_EACH_STATE(held, context) {
        const State *pair = pair_of(context, held);
        const int output = output_tensor(context, held);
        if (held->is_fresh)
            fill_with_zeros(context, held, context->bindings[pair->input].shape);
        if (!pair->is_in_place && !context->bindings[output].is_late)
            reserve(context, &held->spare, context->bindings[output].size, info_of(context, held)->name);
        context->main->addresses[pair->input] = held->value.data;
        context->main->addresses[output] = pair->is_in_place ? held->value.data : held->spare.data;
    }
}

void states_refuse_capture(const kiln_context *context) {
    FOR_EACH_STATE(held, context)
    if (held->is_fresh || !pair_of(context, held)->is_in_place || pair_of(context, held)->axis >= 0)
        fail(KILN_UNSUPPORTED, "a captured graph could not move the state \"%s\" on, so enqueue each run instead",
             info_of(context, held)->name);
}

static void swap_buffers(const kiln_context *context, HeldState *held) {
    if (pair_of(context, held)->is_in_place)
        return;
    const StateBuffer value = held->value;
    held->value = held->spare;
    held->spare = value;
}

void states_advance(kiln_context *context) {
    FOR_EACH_STATE(held, context) {
        const Binding *result = &context->bindings[output_tensor(context, held)];
        if (!result->is_late)
            continue;
        reserve(context, &held->spare, result->size, info_of(context, held)->name);
        if (result->size)
            context->device->ops->copy(context->stream, held->spare.data, result->result, result->size);
    }
    FOR_EACH_STATE(held, context) {
        memcpy(held->shape_before, held->shape, sizeof held->shape);
        memcpy(held->shape, context->bindings[output_tensor(context, held)].shape, sizeof held->shape);
        held->was_fresh = held->is_fresh;
        held->is_fresh = false;
        swap_buffers(context, held);
    }
    context->states.have_moved = context->states.has_advanced = context->engine->n_states > 0;
}

void states_begin_run(kiln_context *context) {
    require_whole(context);
    context->states.runs_in_doubt += context->states.runs_in_doubt < 2;
    context->states.has_advanced = false;
}

void states_settle(kiln_context *context, bool has_failed) {
    States *states = &context->states;
    states->is_lost |= has_failed && states->runs_in_doubt > 1 && context->engine->n_states;
    if (has_failed && states->runs_in_doubt == 1 && states->has_advanced) {
        FOR_EACH_STATE(held, context) {
            memcpy(held->shape, held->shape_before, sizeof held->shape);
            held->is_fresh = held->was_fresh;
            swap_buffers(context, held);
        }
        states->have_moved = true;
    }
    states->runs_in_doubt = 0;
}

// ---- The caller's access ----

void states_set_capacity(kiln_context *context, int64_t capacity) {
    FOR_EACH_STATE(held, context)
    if (!held->is_fresh && pair_of(context, held)->axis >= 0 && capacity != context->states.capacity)
        fail(KILN_INVALID_ARGUMENT, "\"state-capacity\" cannot change while the state \"%s\" has a value; reset it",
             info_of(context, held)->name);
    context->states.capacity = capacity;
    context_invalidate(context, NOTHING_READY);
}

void state_get_shape(const kiln_context *context, int state, int64_t *shape) {
    const HeldState *held = &context->states.all[state];
    const Shape *declared = &pair_of(context, held)->before->shape;
    for (int axis = 0; axis < declared->rank; axis++)
        shape[axis] = held->is_fresh ? dim_lower_bound(declared->dims[axis]) : held->shape[axis];
}

static void copy_runs(const kiln_context *context, Runs runs, char *to, int64_t to_pitch, const char *from,
                      int64_t from_pitch) {
    for (int64_t i = 0; i < runs.count && runs.size; i++)
        context->device->ops->copy(context->stream, to + i * to_pitch, from + i * from_pitch, (size_t)runs.size);
    context->device->ops->synchronize(context->stream);
}

void state_read(kiln_context *context, int state, void *data, size_t size, kiln_memory memory) {
    HeldState *held = &context->states.all[state];
    context_synchronize(context);
    require_whole(context);
    int64_t shape[KILN_MAX_RANK];
    state_get_shape(context, state, shape);
    const Runs runs = runs_of(context, held, shape);
    context_check_buffer(context, pair_of(context, held)->input, shape, (size_t)(runs.count * runs.size), data, size,
                         memory);
    if (held->is_fresh && runs.count && runs.size)
        fill_with_zeros(context, held, shape);
    copy_runs(context, runs, data, runs.size, held->value.data, runs.pitch);
}

void state_write(kiln_context *context, int state, int rank, const int64_t *shape, const void *data, size_t size,
                 kiln_memory memory) {
    HeldState *held = &context->states.all[state];
    const State *pair = pair_of(context, held);
    context_check_shape(context->engine, pair->input, rank, shape);
    if (pair->axis >= 0)
        require_room(context, pair, pair->axis, shape[pair->axis]);
    const Runs runs = runs_of(context, held, shape);
    if (data)
        context_check_buffer(context, pair->input, shape, (size_t)(runs.count * runs.size), data, size, memory);
    context_synchronize(context);
    fill_with_zeros(context, held, shape);
    if (data)
        copy_runs(context, runs, held->value.data, runs.pitch, data, runs.size);
    memset(held->shape, 0, sizeof held->shape);
    for (int axis = 0; axis < rank; axis++)
        held->shape[axis] = shape[axis];
    held->is_fresh = false;
    context->states.have_moved = context->has_new_inputs = true;
}
