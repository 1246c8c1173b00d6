// A refitter. It gathers weights by reference, and then gives the engine a new version that has them.
#include "weight_names.h"

#include "base/suggest.h"

#include <kiln/gpu.h>
#include <kiln/refit.h>

enum { ON_DEVICE, ON_HOST, LOCATIONS }; // TensorLocation

typedef struct {
    kiln_tensor tensor; // its data is NULL unless it has been set
    int64_t count;
    int location;
} Weight;

typedef struct {
    Object object;
    Engine *engine;
    int n_weights;
    Weight *weights;
    WeightNames names;
    VEC(const char *) distinct; // of those
    Version *from_model;        // what the next refit starts from, in the place of the engine's; or NULL
} Refitter;

#define REFITTER ((Refitter *)object)

// ---- Finding weights ----

static bool is_meant(const WeightName *name, Slot slot) {
    const bool is_by_role = slot.property->fallback;
    return is_by_role ? name->role == slot.index && !strcmp(name->layer, slot.key) : !strcmp(name->name, slot.key);
}

static Weight *first_meant(const Refitter *refitter, Slot slot) {
    for (int i = 0; i < refitter->names.count; i++)
        if (is_meant(&refitter->names.items[i], slot))
            return &refitter->weights[refitter->names.items[i].tensor];
    return NULL;
}

static Weight *find_weight(const Refitter *refitter, Slot slot) {
    Weight *weight = first_meant(refitter, slot);
    if (!weight && slot.property->fallback)
        fail(KILN_INVALID_ARGUMENT, "the engine has no layer \"%s\" with weights of that role", slot.key);
    if (!weight)
        fail(KILN_INVALID_ARGUMENT, "the engine has no weights named \"%s\"; %s", slot.key,
             suggest_name(arena_scratch(), slot.key, refitter->distinct.items, refitter->distinct.count));
    return weight;
}

// ---- Properties ----

static Value value_with(const Weight *weight, const void *data) {
    return (Value){KILN_TRT_WEIGHTS, dtype_to_trt(weight->tensor.dtype, weight->tensor.name), .count = weight->count,
                   .data = data};
}

static Value get_weights(Object *object, Slot slot) {
    const Weight *weight = first_meant(REFITTER, slot);
    return weight && weight->tensor.data ? value_with(weight, weight->tensor.data) : (Value){KILN_TRT_NONE};
}

static Value get_prototype(Object *object, Slot slot) { return value_with(find_weight(REFITTER, slot), NULL); }
static Value get_location(Object *object, Slot slot) { return int_value(find_weight(REFITTER, slot)->location); }

static void set_weights(Object *object, Slot slot, Value given) {
    const Refitter *refitter = REFITTER;
    const Weight *first = find_weight(refitter, slot);
    const bool is_by_role = slot.property->fallback;
    const int location = is_by_role || !given.kind ? ON_HOST : slot.index;
    if (location < 0 || location >= LOCATIONS)
        fail(KILN_INVALID_ARGUMENT, "%d is not a TensorLocation", location);
    for (int is_checked = 0; is_checked <= 1; is_checked++)
        for (int i = 0; i < refitter->names.count; i++) {
            Weight *weight = &refitter->weights[refitter->names.items[i].tensor];
            if (!is_meant(&refitter->names.items[i], slot))
                continue;
            if (is_by_role && weight != first)
                fail(KILN_INVALID_ARGUMENT, "several layers are called \"%s\"; give each a name of its own", slot.key);
            if (given.kind && (dtype_from_trt(given.integer) != weight->tensor.dtype || given.count != weight->count))
                fail(KILN_INVALID_ARGUMENT, "the weights of \"%s\" must be %lld of %s, but are %lld of %s", slot.key,
                     (long long)weight->count, kiln_dtype_name(weight->tensor.dtype), (long long)given.count,
                     kiln_dtype_name(dtype_from_trt(given.integer)));
            if (is_checked) {
                weight->tensor.data = given.data;
                weight->location = location;
            }
        }
}

static int place_in(Slot slot, int count) {
    if (slot.index < 0 || slot.index >= count)
        fail(KILN_INVALID_ARGUMENT, "there are %d weights, so there is no number %d", count, slot.index);
    return slot.index;
}

static const WeightName *name_at(Object *object, Slot slot) {
    return &REFITTER->names.items[place_in(slot, REFITTER->names.count)];
}

static Value count_names(Object *object, Slot slot UNUSED) { return int_value(REFITTER->distinct.count); }
static Value count_roles(Object *object, Slot slot UNUSED) { return int_value(REFITTER->names.count); }
static Value get_layer(Object *object, Slot slot) { return text_value(name_at(object, slot)->layer); }
static Value get_role(Object *object, Slot slot) { return int_value(name_at(object, slot)->role); }

static Value get_name(Object *object, Slot slot) {
    return text_value(REFITTER->distinct.items[place_in(slot, REFITTER->distinct.count)]);
}

static const Property refitter_properties[] = {
    // In a set, the index is the location.
    {"named_weights", KILN_TRT_WEIGHTS, KEYED | INDEXED | OPTIONAL, .get = get_weights, .set = set_weights},
    // The key is the layer, and the index the role.
    {"layer_weights", KILN_TRT_WEIGHTS, KEYED | INDEXED | OPTIONAL, true, .get = get_weights, .set = set_weights},
    {"weights_prototype", KILN_TRT_WEIGHTS, KEYED | READ_ONLY, .get = get_prototype},
    {"weights_location", KILN_TRT_INT, KEYED | READ_ONLY, .get = get_location},
    {"num_weights", KILN_TRT_INT, READ_ONLY, .get = count_names},
    {"weights_name", KILN_TRT_TEXT, INDEXED | READ_ONLY, .get = get_name},
    {"num_roles", KILN_TRT_INT, READ_ONLY, .get = count_roles},
    {"role_layer", KILN_TRT_TEXT, INDEXED | READ_ONLY, .get = get_layer},
    {"role", KILN_TRT_INT, INDEXED | READ_ONLY, .get = get_role},
    {"max_threads", KILN_TRT_INT},
    {"weights_validation", KILN_TRT_INT, .fallback = true}, // they are checked in any case
    {0},
};

static const Class refitter_class = {"a refitter", refitter_properties};

static void forget_model(void *argument) {
    Refitter *refitter = argument;
    kiln_trt_release((Object *)refitter->from_model);
    refitter->from_model = NULL;
}

static Weight weight_like(Arena *arena, const kiln_tensor_info *info) {
    const Value shape = dims_value(info->rank, info->shape);
    int64_t count = 1;
    for (int axis = 0; axis < info->rank; axis++)
        count *= info->shape[axis];
    const kiln_tensor tensor = {arena_format(arena, "%s", info->name), info->dtype, info->rank,
                                arena_copy(arena, shape.dims, sizeof shape.dims),
                                .size = weights_size(info->dtype, count)};
    return (Weight){tensor, count, ON_HOST};
}

static Object *create_refitter(Engine *engine) {
    if (!engine->is_refittable)
        fail(KILN_INVALID_ARGUMENT, "the engine has no weights that can be refitted; build it with BuilderFlag REFIT");
    Refitter *refitter = object_create(&refitter_class, sizeof *refitter);
    Arena *arena = refitter->object.arena;
    object_hold(&refitter->object, &engine->object);
    arena_defer(arena, forget_model, refitter);
    refitter->engine = engine;
    const kiln_engine *kiln = engine_now(engine);
    refitter->n_weights = kiln_engine_weight_count(kiln);
    refitter->weights = NEW_ARRAY(arena, Weight, refitter->n_weights);
    for (int i = 0; i < refitter->n_weights; i++)
        refitter->weights[i] = weight_like(arena, kiln_engine_weight(kiln, i));
    refitter->names = weight_names_read(arena, engine, kiln);
    Table *seen = table_create(arena_scratch());
    for (int i = 0; i < refitter->names.count; i++) {
        const char *name = refitter->names.items[i].name;
        if (!table_get_string(seen, name))
            VEC_PUSH(arena, &refitter->distinct, name);
        table_put_string(seen, name, seen);
    }
    return object_keep(refitter);
}

kiln_status kiln_trt_create_refitter(kiln_trt_object *engine, kiln_trt_object **refitter) {
    *refitter = NULL;
    RETURN_CAUGHT(*refitter = create_refitter(object_as(engine, &engine_class)));
}

// ---- Refitting ----

static kiln_options *options_of(Refitter *refitter) {
    return options_with(&refitter->engine->log, int_of(refitter, "max_threads"));
}

// The work is done now, so that a model that does not fit is refused by this call.
static void take_model(Refitter *refitter, const void *model, size_t size, const char *path) {
    const kiln_engine *now = engine_now(refitter->engine);
    const kiln_options *options = options_of(refitter);
    kiln_engine **place = engine_place();
    require_success(model ? kiln_engine_refit_from_memory(now, model, size, path && *path ? path : NULL, options, place)
                          : kiln_engine_refit_from_model(now, path, options, place));
    Version *version = version_create(place);
    forget_model(refitter);
    refitter->from_model = version;
    for (int i = 0; i < refitter->n_weights; i++)
        refitter->weights[i].tensor.data = NULL;
}

kiln_status kiln_trt_take_model(kiln_trt_object *refitter, const void *model, size_t size, const char *path) {
    RETURN_CAUGHT(take_model(object_as(refitter, &refitter_class), model, size, path));
}

static kiln_tensor on_host(Arena *arena, const kiln_engine *kiln, const Weight *weight) {
    kiln_tensor tensor = weight->tensor;
    if (weight->location == ON_HOST)
        return tensor;
    if (buffer_room(kiln, tensor.name, tensor.data, tensor.size) < tensor.size)
        fail(KILN_INVALID_ARGUMENT, "the allocation of \"%s\" ends before its %zu bytes do", tensor.name, tensor.size);
    void *copy = arena_alloc_raw(arena, tensor.size);
    require_success(kiln_device_copy(kiln, copy, tensor.data, tensor.size));
    tensor.data = copy;
    return tensor;
}

static void refit(Refitter *refitter, void *stream) {
    Engine *engine = refitter->engine;
    const kiln_engine *start = refitter->from_model ? refitter->from_model->kiln : engine_now(engine);
    if (engine->gpu >= 0)
        require_success(kiln_gpu_stream_synchronize(engine->gpu, stream));
    Arena *scratch = arena_scratch();
    VEC(kiln_tensor) tensors = {0};
    for (int i = 0; i < refitter->n_weights; i++)
        if (refitter->weights[i].tensor.data) {
            const kiln_tensor tensor = on_host(scratch, start, &refitter->weights[i]);
            VEC_PUSH(scratch, &tensors, tensor);
        }
    if (tensors.count) {
        kiln_engine **place = engine_place();
        require_success(kiln_engine_refit(start, tensors.items, tensors.count, options_of(refitter), place));
        engine_replace(engine, version_create(place));
        forget_model(refitter);
    } else if (refitter->from_model) {
        engine_replace(engine, refitter->from_model);
        refitter->from_model = NULL;
    }
    if (engine->n_captured)
        log_message(&engine->log, KILN_LOG_WARNING,
                    "a CUDA graph that was captured from this engine keeps the old weights; capture it again");
}

kiln_status kiln_trt_refit(kiln_trt_object *refitter, void *stream) {
    RETURN_CAUGHT(refit(object_as(refitter, &refitter_class), stream));
}
