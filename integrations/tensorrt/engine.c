#include "engine.h"

#include "base/suggest.h"
#include "config.h"

#include <kiln/network.h>
#include <kiln/refit.h>

#define ENGINE ((Engine *)object)

// ---- Notes ----

const char *engine_note_key(Arena *arena, const char *property, const char *tensor, int index) {
    return arena_format(arena, "tensorrt.%s.%d.%s", property, index, tensor ? tensor : "");
}

const char *engine_note_text(Arena *arena, const Value *value) {
    if (value->kind == KILN_TRT_TEXT)
        return value->data;
    const Value list = value->kind == KILN_TRT_INT ? dims_value(1, &value->integer) : *value;
    Text text = text_create(arena);
    for (int i = 0; i < list.count; i++)
        text_format(&text, "%lld ", (long long)list.dims[i]);
    return text.data;
}

const char *engine_read_note(const Engine *engine, const char *property, const char *tensor, int index) {
    Arena *arena = arena_scratch();
    const char *text;
    size_t size;
    require_success(
        kiln_engine_metadata(engine_now(engine), engine_note_key(arena, property, tensor, index), &text, &size));
    return text ? memcpy(arena_alloc(arena, size + 1, 1), text, size) : "";
}

static Value noted_list(const Engine *engine, const char *property, const char *tensor, int index) {
    Value list = {KILN_TRT_NONE};
    char *end;
    for (const char *at = engine_read_note(engine, property, tensor, index); list.count < KILN_MAX_RANK; at = end) {
        list.dims[list.count] = strtoll(at, &end, 10);
        if (end == at)
            break;
        list.kind = KILN_TRT_DIMS;
        list.count++;
    }
    return list;
}

// ---- Ports ----

int engine_find_port(const Engine *engine, const char *name) {
    const Port *port = name ? table_get_string(engine->ports_by_name, name) : NULL;
    if (!port)
        fail(KILN_INVALID_ARGUMENT, "the engine has no tensor \"%s\"; %s", name ? name : "",
             suggest_name(arena_scratch(), name ? name : "", engine->binding_names, engine->n_ports));
    return (int)(port - engine->ports);
}

Value engine_shown_shape(const Engine *engine, Value shape) {
    return engine->max_batch && shape.count ? dims_value((int)shape.count - 1, shape.dims + 1) : shape;
}

void engine_profile(const Engine *engine, int profile, const char *input, Value shapes[3]) {
    const int rank = engine->ports[engine_find_port(engine, input)].info->rank;
    for (int i = 0; i < SELECTORS; i++)
        shapes[i] = (Value){KILN_TRT_DIMS, .count = rank};
    require_success(kiln_engine_profile(engine_now(engine), profile, input, shapes[LEAST].dims, shapes[USUAL].dims,
                                        shapes[MOST].dims));
}

size_t buffer_room(const kiln_engine *engine, const char *tensor, const void *address, size_t size) {
    if (!size)
        return 0;
    if (!address)
        fail(KILN_INVALID_ARGUMENT, "\"%s\" has no address", tensor);
    size_t extent;
    kiln_status status = kiln_device_extent(engine, address, &extent);
    if (status)
        fail_with(status_prefix(status, "the address of \"%s\" cannot be used", tensor));
    return extent < size ? extent : size;
}

// A size that is the same throughout every profile is not dynamic.
static Value input_shape(const Engine *engine, const char *input) {
    Value shape, bounds[SELECTORS];
    for (int profile = 0; profile < engine->n_profiles; profile++) {
        engine_profile(engine, profile, input, bounds);
        shape = profile ? shape : bounds[LEAST];
        for (int axis = 0; axis < shape.count; axis++)
            if (bounds[LEAST].dims[axis] != shape.dims[axis] || bounds[MOST].dims[axis] != shape.dims[axis])
                shape.dims[axis] = -1;
    }
    return shape;
}

// It outlasts a refit.
static const kiln_tensor_info *copy_info(Arena *arena, const kiln_tensor_info *info) {
    const Value shape = dims_value(info->rank, info->shape);
    const kiln_tensor_info copy = {arena_format(arena, "%s", info->name), info->dtype, info->rank,
                                   arena_copy(arena, shape.dims, sizeof shape.dims)};
    return arena_copy(arena, &copy, sizeof copy);
}

// An output that is also an input has no buffer of its own.
static void add_port(Engine *engine, const kiln_tensor_info *info, bool is_input) {
    if (table_get_string(engine->ports_by_name, info->name))
        return;
    Port *port = &engine->ports[engine->n_ports++];
    *port = (Port){copy_info(engine->object.arena, info), is_input,
                   noted_list(engine, "tensor_location", info->name, 0).kind};
    port->is_shape_input = noted_list(engine, values_properties[USUAL], info->name, 0).kind;
    port->is_sized_by_shape_inputs = noted_list(engine, "sized_by_shape_inputs", info->name, 0).kind;
    table_put_string(engine->ports_by_name, info->name, port);
    port->shape = is_input ? input_shape(engine, info->name) : dims_value(info->rank, info->shape);
}

static int n_bindings(const Engine *engine) { return engine->n_ports * engine->n_profiles; }

static void add_ports(Engine *engine) {
    Arena *arena = engine->object.arena;
    const kiln_engine *kiln = engine_now(engine);
    const int n_outputs = kiln_engine_output_count(kiln);
    engine->n_inputs = kiln_engine_input_count(kiln);
    engine->ports = NEW_ARRAY(arena, Port, engine->n_inputs + n_outputs);
    engine->ports_by_name = table_create(arena);
    for (int i = 0; i < engine->n_inputs; i++)
        add_port(engine, kiln_engine_input(kiln, i), true);
    for (int i = 0; i < n_outputs; i++)
        add_port(engine, kiln_engine_output(kiln, i), false);
    engine->binding_names = NEW_ARRAY(arena, const char *, n_bindings(engine));
    for (int i = 0; i < n_bindings(engine); i++) {
        const char *name = engine->ports[i % engine->n_ports].info->name;
        const int profile = i / engine->n_ports;
        engine->binding_names[i] = profile ? arena_format(arena, "%s [profile %d]", name, profile) : name;
    }
}

// ---- Properties ----

static const Port *port_of(Object *object, Slot slot) { return &ENGINE->ports[engine_find_port(ENGINE, slot.key)]; }

static Value count_ports(Object *object, Slot slot UNUSED) { return int_value(ENGINE->n_ports); }
static Value count_bindings(Object *object, Slot slot UNUSED) { return int_value(n_bindings(ENGINE)); }
static Value count_profiles(Object *object, Slot slot UNUSED) { return int_value(ENGINE->n_profiles); }
static Value count_layers(Object *object, Slot slot UNUSED) {
    return int_value(kiln_engine_layer_count(engine_now(ENGINE)));
}
static Value get_is_implicit(Object *object, Slot slot UNUSED) { return int_value(ENGINE->max_batch > 0); }
static Value get_max_batch(Object *object, Slot slot UNUSED) { return int_value(max_i64(ENGINE->max_batch, 1)); }
static Value get_is_refittable(Object *object, Slot slot UNUSED) { return int_value(ENGINE->is_refittable); }
static Value get_shape(Object *object, Slot slot) { return engine_shown_shape(ENGINE, port_of(object, slot)->shape); }
static Value get_location(Object *object, Slot slot) { return int_value(port_of(object, slot)->is_on_host); }

static Value get_memory_size(Object *object, Slot slot UNUSED) {
    return int_value((int64_t)kiln_engine_memory_size(engine_now(ENGINE)));
}

static Value get_noted_integer(Object *object, Slot slot) {
    const Value list = noted_list(ENGINE, slot.property->name, NULL, 0);
    return list.kind ? int_value(list.dims[0]) : object_load(object, slot);
}

static Value get_binding_name(Object *object, Slot slot) {
    if (slot.index < 0 || slot.index >= n_bindings(ENGINE))
        fail(KILN_INVALID_ARGUMENT, "the engine has %d bindings, so there is no number %d", n_bindings(ENGINE),
             slot.index);
    return text_value(ENGINE->binding_names[slot.index]);
}

static Value get_tensor_name(Object *object, Slot slot) {
    get_binding_name(object, slot);
    return text_value(ENGINE->binding_names[slot.index % ENGINE->n_ports]);
}

static Value get_binding_index(Object *object, Slot slot) {
    int index = n_bindings(ENGINE) - 1;
    while (index >= 0 && strcmp(ENGINE->binding_names[index], slot.key) != 0)
        index--;
    return int_value(index);
}

static Value get_mode(Object *object, Slot slot) {
    enum { NONE, INPUT, OUTPUT };
    const Port *port = table_get_string(ENGINE->ports_by_name, slot.key);
    return int_value(!port ? NONE : port->is_input ? INPUT : OUTPUT);
}

static Value get_dtype(Object *object, Slot slot) {
    ENGINE->has_shown_types = true;
    return int_value(dtype_to_trt(port_of(object, slot)->info->dtype, slot.key));
}

static Value get_element_size(Object *object, Slot slot) {
    return int_value((int64_t)kiln_dtype_size(port_of(object, slot)->info->dtype));
}

static Value get_format_text(Object *object, Slot slot) {
    return text_value(format_text(port_of(object, slot)->info->dtype));
}

static Value get_is_shape_tensor(Object *object, Slot slot) { return int_value(port_of(object, slot)->is_shape_input); }

static Value get_profile_shape(Object *object, Slot slot) {
    Value shapes[SELECTORS];
    engine_profile(ENGINE, slot.index, slot.key, shapes);
    return engine_shown_shape(ENGINE, shapes[(int)slot.property->fallback]);
}

static Value get_profile_values(Object *object, Slot slot) {
    return noted_list(ENGINE, slot.property->name, port_of(object, slot)->info->name, slot.index);
}

#define BY_PROFILE (READ_ONLY | KEYED | INDEXED)

static const Property engine_properties[] = {
    {"tensor_name", KILN_TRT_TEXT, READ_ONLY | INDEXED, .get = get_tensor_name},
    {"tensor_shape", KILN_TRT_DIMS, READ_ONLY | KEYED, .get = get_shape},
    {"tensor_mode", KILN_TRT_INT, READ_ONLY | KEYED, .get = get_mode},
    {"tensor_dtype", KILN_TRT_INT, READ_ONLY | KEYED, .get = get_dtype},
    {"tensor_location", KILN_TRT_INT, READ_ONLY | KEYED, .get = get_location},
    {"tensor_bytes_per_component", KILN_TRT_INT, READ_ONLY | KEYED, .get = get_element_size},
    {"tensor_format_desc", KILN_TRT_TEXT, READ_ONLY | KEYED, .get = get_format_text},
    {"is_shape_inference_io", KILN_TRT_INT, READ_ONLY | KEYED, .get = get_is_shape_tensor},
    {"binding_name", KILN_TRT_TEXT, READ_ONLY | INDEXED, .get = get_binding_name},
    {"binding_index", KILN_TRT_INT, READ_ONLY | KEYED, .get = get_binding_index},
    {"num_io_tensors", KILN_TRT_INT, READ_ONLY, .get = count_ports},
    {"num_bindings", KILN_TRT_INT, READ_ONLY, .get = count_bindings},
    {"num_optimization_profiles", KILN_TRT_INT, READ_ONLY, .get = count_profiles},
    {"num_layers", KILN_TRT_INT, READ_ONLY, .get = count_layers},
    {"min_shape", KILN_TRT_DIMS, BY_PROFILE, LEAST, .get = get_profile_shape},
    {"opt_shape", KILN_TRT_DIMS, BY_PROFILE, USUAL, .get = get_profile_shape},
    {"max_shape", KILN_TRT_DIMS, BY_PROFILE, MOST, .get = get_profile_shape},
    {"min_values", KILN_TRT_DIMS, BY_PROFILE | OPTIONAL, .get = get_profile_values},
    {"opt_values", KILN_TRT_DIMS, BY_PROFILE | OPTIONAL, .get = get_profile_values},
    {"max_values", KILN_TRT_DIMS, BY_PROFILE | OPTIONAL, .get = get_profile_values},
    {"name", KILN_TRT_TEXT, READ_ONLY},
    {"device", KILN_TRT_TEXT, READ_ONLY},
    {"refittable", KILN_TRT_INT, READ_ONLY, .get = get_is_refittable},
    {"device_memory_size", KILN_TRT_INT, READ_ONLY, .get = get_memory_size},
    {"has_implicit_batch_dimension", KILN_TRT_INT, READ_ONLY, .get = get_is_implicit},
    {"max_batch_size", KILN_TRT_INT, READ_ONLY, .get = get_max_batch},
    {"profiling_verbosity", KILN_TRT_INT, READ_ONLY, .get = get_noted_integer},
    {"tactic_sources", KILN_TRT_INT, READ_ONLY, DEFAULT_TACTIC_SOURCES, .get = get_noted_integer},
    {"hardware_compatibility_level", KILN_TRT_INT, READ_ONLY, .get = get_noted_integer},
    {0},
};

const Class engine_class = {"an engine", engine_properties};

// ---- Making and saving ----

static void destroy_at(void *place) { kiln_engine_destroy(*(kiln_engine **)place); }

kiln_engine **engine_place(void) {
    Arena *arena = arena_scratch();
    kiln_engine **place = NEW(arena, kiln_engine *);
    arena_defer(arena, destroy_at, place);
    return place;
}

Version *version_create(kiln_engine **place) {
    static const Class version_class = {"a version of an engine"};
    Version *version = object_create(&version_class, sizeof *version);
    arena_defer(version->object.arena, destroy_at, &version->kiln);
    version->kiln = *place;
    *place = NULL;
    object_keep(version);
    return version;
}

Version *engine_hold(const Engine *engine, Arena *holder) {
    pthread_mutex_lock((pthread_mutex_t *)&engine->lock);
    Version *version = engine->version;
    version->object.references++;
    pthread_mutex_unlock((pthread_mutex_t *)&engine->lock);
    arena_defer(holder, (void (*)(void *))kiln_trt_release, version);
    return version;
}

void engine_replace(Engine *engine, Version *version) {
    pthread_mutex_lock(&engine->lock);
    Version *old = atomic_exchange(&engine->version, version);
    pthread_mutex_unlock(&engine->lock);
    kiln_trt_release((Object *)old);
}

static void release_version(void *engine) { engine_replace(engine, NULL); }

Object *engine_wrap(kiln_engine **place, const Log *log) {
    Engine *engine = object_create(&engine_class, sizeof *engine);
    Object *object = &engine->object;
    const kiln_engine *kiln = *place;
    engine->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    arena_defer(object->arena, release_version, engine);
    engine->version = version_create(place);
    const char *device = kiln_engine_device(kiln), *ordinal = strchr(device, ':');
    object_store(object, object_slot(object, "device", NULL, 0), text_value(device));
    engine->gpu = ordinal ? (int)strtol(ordinal + 1, NULL, 10) : -1;
    engine->is_refittable = kiln_engine_weight_count(kiln) > 0;
    engine->log = *log;
    engine->n_profiles = kiln_engine_profile_count(kiln);
    engine->max_batch = max_i64(noted_list(engine, "max_batch_size", NULL, 0).dims[0], 0);
    add_ports(engine);
    const char *name = engine_read_note(engine, "name", NULL, 0);
    object_store(object, object_slot(object, "name", NULL, 0), text_value(*name ? name : "Unnamed Network 0"));
    return object_keep(engine);
}

static Object *deserialize(Log log, const void *data, size_t size, int threads) {
    kiln_engine **place = engine_place();
    require_success(kiln_engine_load_from_memory(data, size, options_with(&log, threads), place));
    return engine_wrap(place, &log);
}

kiln_status kiln_trt_deserialize(const kiln_trt_logger *logger, const void *data, size_t size, int threads,
                                 kiln_trt_object **engine) {
    *engine = NULL;
    RETURN_CAUGHT(*engine = deserialize(log_of(logger), data, size, threads));
}

kiln_status kiln_trt_serialize(kiln_trt_object *engine, kiln_write_fn write, void *user) {
    RETURN_CAUGHT(require_success(kiln_engine_serialize(engine_now(object_as(engine, &engine_class)), write, user)));
}
