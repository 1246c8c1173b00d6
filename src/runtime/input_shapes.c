// From the inputs' shapes to a profile, its symbols and the outputs' shapes.
#include "runtime/context.h"

#include "backend/labels.h"

#include <inttypes.h>

static const char *dim_text(Arena *arena, Dim dim) {
    Text text = text_create(arena);
    dim_print(&text, dim);
    return text.data;
}

void requirements_check(const Requirements *requirements, const int64_t *symbols, kiln_code code) {
    for (int i = 0; i < requirements->count; i++) {
        const Requirement *requirement = requirements->items[i];
        int64_t holds;
        const bool fits = dim_try_eval(requirement->holds, symbols, &holds);
        if (fits && holds)
            continue;
        Arena *scratch = arena_scratch();
        if (!fits)
            fail(code, "%s: a size overflows 64 bits", origin_label(scratch, requirement->origin));
        const char *shown[2];
        for (int j = 0; j < COUNT(shown); j++) {
            Dim dim = requirement->shown[j];
            shown[j] = dim_is_constant(dim) ? dim_text(scratch, dim)
                                            : arena_format(scratch, "%" PRId64 " (%s)", dim_eval(dim, symbols, NULL),
                                                           dim_text(scratch, dim));
        }
        fail(code, "%s: %s, but they are %s and %s", origin_label(scratch, requirement->origin), requirement->message,
             shown[0], shown[1]);
    }
}

// ---- Profiles ----

static bool input_fits(const Variant *variant, int input, const int64_t *sizes) {
    const Shape *shape = &variant_tensor(variant, input)->shape;
    for (int axis = 0; axis < shape->rank; axis++) {
        const Symbol *symbol = dim_as_symbol(shape->dims[axis]);
        if (symbol ? sizes[axis] < symbol->min || sizes[axis] > symbol->max : sizes[axis] != shape->dims[axis].constant)
            return false;
    }
    return true;
}

// Such as "[1..32, 3, 224, 224]".
static void print_range(Text *text, const Variant *variant, int input) {
    const Shape *shape = &variant_tensor(variant, input)->shape;
    text_format(text, "[");
    for (int axis = 0; axis < shape->rank; axis++) {
        const Symbol *symbol = dim_as_symbol(shape->dims[axis]);
        text_format(text, "%s", axis ? ", " : "");
        if (!symbol)
            text_format(text, "%" PRId64, shape->dims[axis].constant);
        else if (symbol->max < INT32_MAX)
            text_format(text, "%" PRId64 "..%" PRId64, symbol->min, symbol->max);
        else if (symbol->min > 0)
            text_format(text, "%s >= %" PRId64, symbol->name, symbol->min);
        else
            text_format(text, "%s", symbol->name);
    }
    text_format(text, "]");
}

static _Noreturn void refuse_shape(const kiln_engine *engine, int input, int rank, const int64_t *shape) {
    const CompiledModel *compiled = engine->compiled;
    Text text = text_create(arena_scratch());
    for (int i = 0; i < compiled->n_profiles; i++) {
        text_format(&text, "%s", i ? " or " : "");
        print_range(&text, &compiled->variants.items[i], input);
    }
    bool by_profile = compiled->source->profiles.count && rank == engine->tensors[input].rank;
    fail(KILN_INVALID_ARGUMENT, "input \"%s\" has the shape %s, %s %s%s", engine->tensors[input].name,
         sizes_text(text.arena, rank, shape),
         by_profile ? "which is outside the engine's profile:" : "but the model takes", text.data,
         by_profile ? "; build the engine with a profile that holds this shape" : "");
}

void context_check_shape(const kiln_engine *engine, int input, int rank, const int64_t *shape) {
    if (rank < 0 || (rank && !shape))
        fail(KILN_INVALID_ARGUMENT, "input \"%s\" was given no shape", engine->tensors[input].name);
    int profile = 0;
    while (rank != engine->tensors[input].rank || !input_fits(&engine->compiled->variants.items[profile], input, shape))
        if (++profile == engine->compiled->n_profiles)
            refuse_shape(engine, input, rank, shape);
}

void context_set_shape(kiln_context *context, int input, int rank, const int64_t *shape) {
    const kiln_engine *engine = context->engine;
    if (rank == 1 && shape && shape[0] == 1 && engine->tensors[input].rank == 0) // as ONNX Runtime takes a scalar
        return;
    context_check_shape(engine, input, rank, shape);
    Binding *binding = &context->bindings[input];
    if (!rank || memcmp(binding->shape, shape, (size_t)rank * sizeof *shape) == 0)
        return;
    memcpy(binding->shape, shape, (size_t)rank * sizeof *shape);
    context->has_results = false;
    context_invalidate(context, NOTHING_READY);
}

// Sets the symbols from the inputs. Where the profile does not hold them, says why in `reason` if that is given.
static bool try_profile(kiln_context *context, const Variant *variant, Text *reason) {
    const kiln_engine *engine = context->engine;
    states_assume_shapes(context, variant);
    // Backwards, so that a symbol that inputs share ends up with its first size.
    for (int input = engine->n_inputs - 1; input >= 0; input--) {
        const Shape *shape = &variant_tensor(variant, input)->shape;
        const int64_t *sizes = context->bindings[input].shape;
        if (!input_fits(variant, input, sizes)) {
            if (reason) {
                text_format(reason, "input \"%s\" has the shape %s, not ", engine->tensors[input].name,
                            sizes_text(reason->arena, shape->rank, sizes));
                print_range(reason, variant, input);
            }
            return false;
        }
        for (int axis = shape->rank - 1; axis >= 0; axis--)
            if (!dim_is_constant(shape->dims[axis]))
                context->symbols[dim_as_symbol(shape->dims[axis])->id] = sizes[axis];
    }
    for (int input = 0; input < engine->n_inputs; input++) {
        const Shape *shape = &variant_tensor(variant, input)->shape;
        const int64_t *sizes = context->bindings[input].shape;
        for (int axis = 0; axis < shape->rank; axis++) {
            const Symbol *symbol = dim_as_symbol(shape->dims[axis]);
            if (!symbol || context->symbols[symbol->id] == sizes[axis])
                continue;
            if (reason)
                text_format(reason,
                            "input \"%s\" has the shape %s, but the model needs its axis %d to be the size \"%s\", "
                            "which is %" PRId64 " from an earlier input or axis",
                            engine->tensors[input].name, sizes_text(reason->arena, shape->rank, sizes), axis,
                            symbol->name, context->symbols[symbol->id]);
            return false;
        }
    }
    return true;
}

static void set_joint_sizes(const Model *model, int64_t *values) {
    for (int id = 0; id < model->symbols.count; id++) {
        const Symbol *symbol = model->symbols.items[id];
        for (int i = 0; i < symbol->operands.count && (i == 0 || values[id] == 1); i++)
            values[id] = values[symbol->operands.items[i]->id];
    }
}

static const Variant *choose_profile(kiln_context *context) {
    const CompiledModel *compiled = context->engine->compiled;
    for (int i = 0; i < compiled->variants.count; i++) { // the steps first
        const Variant *variant = &compiled->variants.items[(compiled->n_profiles + i) % compiled->variants.count];
        if (try_profile(context, variant, NULL))
            return variant;
    }
    Text reason = text_create(arena_scratch());
    for (int i = 0; i < compiled->n_profiles; i++) {
        if (compiled->n_profiles > 1)
            text_format(&reason, "%s in profile %d, ", i ? ";" : "no profile holds all the inputs' shapes:", i);
        try_profile(context, &compiled->variants.items[i], &reason);
    }
    fail(KILN_INVALID_ARGUMENT, "%s", reason.data);
}

// ---- Sizes ----

static void set_size(kiln_context *context, int tensor) {
    const kiln_tensor_info *info = &context->engine->tensors[tensor];
    Binding *binding = &context->bindings[tensor];
    int64_t size = dtype_size(info->dtype);
    bool overflows = false;
    bool is_empty = false;
    for (int axis = 0; axis < info->rank; axis++) {
        overflows |= __builtin_mul_overflow(size, binding->shape[axis], &size);
        is_empty |= binding->shape[axis] == 0;
    }
    if (overflows && !is_empty)
        fail(KILN_UNSUPPORTED, "%s \"%s\" would have the shape %s, which takes more than 2^63 bytes",
             engine_role_name(context->engine, tensor), info->name,
             sizes_text(arena_scratch(), info->rank, binding->shape));
    binding->size = (size_t)size;
}

void context_measure_output(kiln_context *context, int tensor, bool after_run) {
    const Shape *shape = &variant_tensor(context->variant, tensor)->shape;
    Binding *binding = &context->bindings[tensor];
    binding->is_late = context->variant->main->slots.items[tensor].is_late;
    bool is_known = true;
    for (int axis = 0; axis < shape->rank; axis++) {
        bool waits = !after_run && dim_needs_run(shape->dims[axis]);
        binding->shape[axis] = waits ? -1 : size_eval(shape->dims[axis], context->symbols);
        is_known &= !waits;
    }
    binding->size = 0;
    if (is_known)
        set_size(context, tensor);
}

void context_resolve_shapes(kiln_context *context) {
    states_show_shapes(context);
    if (context->readiness >= SHAPES_READY)
        return;
    const kiln_engine *engine = context->engine;
    for (int input = 0; input < engine->n_inputs; input++) {
        const kiln_tensor_info *info = &engine->tensors[input];
        for (int axis = 0; axis < info->rank; axis++)
            if (context->bindings[input].shape[axis] < 0 && !state_is_fresh(context, input))
                fail(KILN_INVALID_ARGUMENT, "input \"%s\" has the dynamic shape %s; set its shape first", info->name,
                     sizes_text(arena_scratch(), info->rank, info->shape));
    }
    context->variant = choose_profile(context);
    for (int input = 0; input < engine->n_inputs; input++)
        set_size(context, input);
    set_joint_sizes(context->variant->model, context->symbols);
    states_check_capacity(context);
    requirements_check(&context->variant->main->requirements, context->symbols, KILN_INVALID_ARGUMENT);
    for (int tensor = engine->n_inputs; tensor < engine->n_tensors; tensor++)
        context_measure_output(context, tensor, false);
    context->main = frame_of(context, context->variant->main);
    context->readiness = SHAPES_READY;
}
