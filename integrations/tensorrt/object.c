#include "object.h"

#include "base/dtype.h"
#include "base/shape_range.h"

#include <limits.h>

static const char *const kind_names[] = {"nothing",          "an integer", "a number", "a list of sizes",
                                         "a list of floats", "text",       "weights",  "an object"};

void *object_create(const Class *class, size_t size) {
    Arena *arena = arena_scratch();
    Object *object = arena_alloc(arena, 1, size);
    *object = (Object){class, arena, 1};
    return object;
}

Object *object_keep(void *object) {
    arena_adopt(NULL, ((Object *)object)->arena);
    return object;
}

void kiln_trt_release(kiln_trt_object *object) {
    if (object && object->references && atomic_fetch_sub(&object->references, 1) == 1)
        arena_destroy(object->arena);
}

void object_hold(Object *owner, Object *object) {
    atomic_fetch_add(&object->references, 1);
    arena_defer(owner->arena, (void (*)(void *))kiln_trt_release, object);
}

void *object_as(const Object *object, const Class *class) {
    for (const Class *own = object ? object->class : NULL; own; own = own->base)
        if (own == class)
            return (void *)object;
    fail(KILN_INVALID_ARGUMENT, "expected %s, but got %s", class->name,
         object ? object->class->name : "a null pointer");
}

// ---- Finding a property ----

// Those of the base come first. NULL after the last.
static const Property *nth_property(const Class *class, int *number) {
    const Property *inherited = class->base ? nth_property(class->base, number) : NULL;
    if (inherited)
        return inherited;
    for (const Property *property = class->properties; property && property->name; property++)
        if (!(*number)--)
            return property;
    return NULL;
}

int kiln_trt_list(const kiln_trt_object *object, int number, kiln_trt_property *property) {
    const Property *found = object && number >= 0 ? nth_property(object->class, &number) : NULL;
    if (found)
        *property = (kiln_trt_property){found->name, found->kind, (found->flags & KEYED) != 0,
                                        (found->flags & INDEXED) != 0, !(found->flags & READ_ONLY)};
    return found != NULL;
}

static const Property *find_property(const Object *object, const char *name) {
    if (!object || !name)
        fail(KILN_INVALID_ARGUMENT, "an object or the name of a property is a null pointer");
    for (const Class *class = object->class; class; class = class->base)
        for (const Property *property = class->properties; property && property->name; property++)
            if (!strcmp(property->name, name))
                return property;
    fail(KILN_UNSUPPORTED, "%s has no property \"%s\" in Kiln", object->class->name, name);
}

Slot object_slot(const Object *object, const char *property, const char *key, int index) {
    const Property *found = find_property(object, property);
    if (found->flags & KEYED && !key)
        fail(KILN_INVALID_ARGUMENT, "%s needs the name of a tensor, which is a null pointer", property);
    return (Slot){found, found->flags & KEYED ? key : NULL, found->flags & INDEXED ? index : 0};
}

// ---- Stored values ----

static Entry *find_entry(const Object *object, Slot slot) {
    for (Entry *entry = object->entries.items; entry < object->entries.items + object->entries.count; entry++)
        if (entry->slot.property == slot.property && entry->slot.index == slot.index &&
            (!slot.key || !strcmp(entry->slot.key, slot.key)))
            return entry;
    return NULL;
}

Value object_load(const Object *object, Slot slot) {
    const Entry *entry = find_entry(object, slot);
    const Property *property = slot.property;
    if (entry && entry->value.kind)
        return entry->value;
    if (property->flags & OPTIONAL)
        return (Value){KILN_TRT_NONE};
    return (Value){property->kind, (int64_t)property->fallback, property->fallback,
                   .data = property->kind == KILN_TRT_TEXT ? "" : NULL};
}

void object_store(Object *object, Slot slot, Value value) {
    Arena *arena = object->arena;
    if (value.kind == KILN_TRT_TEXT)
        value.data = arena_format(arena, "%s", (const char *)value.data);
    if (value.kind == KILN_TRT_FLOATS && value.count)
        value.data = arena_copy(arena, value.data, (size_t)value.count * sizeof(float));
    Entry *entry = find_entry(object, slot);
    if (entry) {
        entry->value = value;
        return;
    }
    slot.key = slot.key ? arena_format(arena, "%s", slot.key) : NULL;
    VEC_PUSH(arena, &object->entries, (Entry){slot, value});
}

bool is_set(const void *object, const char *property) {
    const Entry *entry = find_entry(object, object_slot(object, property, NULL, 0));
    return entry && entry->value.kind;
}

// ---- Getting and setting ----

static Value get(Object *object, const char *property, const char *key, int index) {
    const Slot slot = object_slot(object, property, key, index);
    return slot.property->get ? slot.property->get(object, slot) : object_load(object, slot);
}

Value value_of(void *object, const char *property) { return get(object, property, NULL, 0); }

kiln_status kiln_trt_get(kiln_trt_object *object, const char *property, const char *key, int index,
                         kiln_trt_value *value) {
    *value = (Value){KILN_TRT_NONE};
    RETURN_CAUGHT(*value = get(object, property, key, index));
}

static void check_value(const Property *property, const Value *value) {
    const char *name = property->name;
    if (value->kind == KILN_TRT_NONE && property->flags & OPTIONAL)
        return;
    if (value->kind != property->kind)
        fail(KILN_INVALID_ARGUMENT, "%s must be %s", name, kind_names[property->kind]);
    if (property->choices && (value->integer < 0 || value->integer >= property->choices))
        fail(KILN_INVALID_ARGUMENT, "%s has no choice with the number %lld", name, (long long)value->integer);
    const bool is_list = value->kind == KILN_TRT_DIMS || value->kind == KILN_TRT_FLOATS;
    if (is_list && (value->count < 0 || value->count > KILN_MAX_RANK))
        fail(KILN_INVALID_ARGUMENT, "%s has %lld items; it can have 0 to %d", name, (long long)value->count,
             KILN_MAX_RANK);
    if (value->kind == KILN_TRT_WEIGHTS && (value->count < 0 || value->count > INT64_MAX / 64))
        fail(KILN_INVALID_ARGUMENT, "%s has the impossible count %lld", name, (long long)value->count);
    const bool is_counted = value->kind == KILN_TRT_FLOATS || value->kind == KILN_TRT_WEIGHTS;
    if (!value->data && (is_counted ? value->count > 0 : value->kind >= KILN_TRT_TEXT))
        fail(KILN_INVALID_ARGUMENT, "%s is a null pointer", name);
}

static void set(Object *object, const char *name, const char *key, int index, Value value) {
    const Slot slot = object_slot(object, name, key, index);
    const Property *property = slot.property;
    if (property->flags & READ_ONLY)
        fail(KILN_INVALID_ARGUMENT, "%s of %s cannot be set", name, object->class->name);
    if (property->kind == KILN_TRT_FLOAT && value.kind == KILN_TRT_INT)
        value = (Value){KILN_TRT_FLOAT, .real = (double)value.integer};
    check_value(property, &value);
    (property->set ? property->set : object_store)(object, slot, value);
    for (const Class *class = object->class; class; class = class->base)
        if (class->on_set)
            class->on_set(object, slot);
}

kiln_status kiln_trt_set(kiln_trt_object *object, const char *property, const char *key, int index,
                         const kiln_trt_value *value) {
    RETURN_CAUGHT(set(object, property, key, index, *value));
}

Value dims_value(int count, const int64_t *dims) {
    Value value = {KILN_TRT_DIMS, .count = count};
    for (int i = 0; i < count; i++)
        value.dims[i] = dims[i];
    return value;
}

bool is_dynamic(Value shape) {
    for (int axis = 0; axis < shape.count; axis++)
        if (shape.dims[axis] < 0)
            return true;
    return false;
}

const char *dims_text(int64_t count, const int64_t *dims) { return sizes_text(arena_scratch(), (int)count, dims); }

// ---- What several classes need ----

#define ROW(dtype, label) \
    { dtype, "Row major linear " label " format" }

static const struct {
    kiln_dtype dtype;
    const char *format;
} types[TRT_TYPES] = {ROW(KILN_FLOAT32, "FP32"),      ROW(KILN_FLOAT16, "FP16"),    ROW(KILN_INT8, "Int8"),
                      ROW(KILN_INT32, "Int32"),       ROW(KILN_BOOL, "Bool"),       ROW(KILN_UINT8, "UInt8"),
                      ROW(KILN_FLOAT8_E4M3FN, "FP8"), ROW(KILN_BFLOAT16, "BF16"),   ROW(KILN_INT64, "Int64"),
                      ROW(KILN_INT4, "Int4"),         ROW(KILN_FLOAT4_E2M1, "FP4"), ROW(KILN_FLOAT8_E8M0, "E8M0")};

const char *format_text(kiln_dtype dtype) {
    for (int type = 0; type < TRT_TYPES; type++)
        if (types[type].dtype == dtype)
            return types[type].format;
    return kiln_dtype_name(dtype);
}

kiln_dtype dtype_from_trt(int64_t type) {
    if (type < 0 || type >= TRT_TYPES)
        fail(KILN_INVALID_ARGUMENT, "%lld is not a DataType", (long long)type);
    return types[type].dtype;
}

int dtype_to_trt(kiln_dtype dtype, const char *tensor) {
    for (int type = 0; type < TRT_TYPES; type++)
        if (types[type].dtype == dtype)
            return type;
    fail(KILN_UNSUPPORTED, "\"%s\" is %s, for which TensorRT has no DataType", tensor, kiln_dtype_name(dtype));
}

size_t weights_size(kiln_dtype dtype, int64_t count) {
    return (size_t)divide_up(count * (dtype == KILN_BOOL ? CHAR_BIT : dtype_bits(dtype)), CHAR_BIT);
}

Log log_of(const kiln_trt_logger *logger) {
    return logger ? (Log){logger->level, logger->log, logger->user} : (Log){0};
}

kiln_options *options_with(const Log *log, int64_t threads) {
    Arena *arena = arena_scratch();
    kiln_options *options;
    require_success(kiln_options_create(&options));
    arena_defer(arena, (void (*)(void *))kiln_options_destroy, options);
    kiln_options_set_log(options, log->level, log->log, log->log_user);
    if (threads > 0)
        require_success(kiln_options_set(options, "threads", arena_format(arena, "%lld", (long long)threads)));
    return options;
}
