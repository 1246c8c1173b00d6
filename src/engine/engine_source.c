#include "engine/engine_source.h"

#include "onnx/state_names.h"

#include <inttypes.h>
#include <strings.h>

static const int64_t DEFAULT_WORKSPACE = (int64_t)4 << 30;

const char *const engine_source_setting_names[] = {
    "precision", "unquantized-precision", "weights", "workspace", "disable", "type", "state", NULL};

EngineSource *engine_source_create(Arena *arena) {
    EngineSource *source = NEW(arena, EngineSource);
    source->arena = arena;
    source->unquantized = PRECISION_FP16;
    source->workspace = DEFAULT_WORKSPACE;
    return source;
}

void engine_source_add_custom(EngineSource *source, const EngineSource *from) {
    for (int i = 0; i < from->custom.count; i++)
        VEC_PUSH(source->arena, &source->custom, from->custom.items[i]);
}

EngineSource *engine_source_copy(Arena *arena, const EngineSource *source) {
    EngineSource *copy = engine_source_create(arena);
    engine_source_add_custom(copy, source);
    copy->model = source->model;
    copy->model_path = source->model_path;
    copy->from_engine_file = source->from_engine_file;
    copy->decisions = source->decisions;
    for (int i = 0; i < source->externals.count; i++)
        VEC_PUSH(arena, &copy->externals, source->externals.items[i]);
    for (int i = 0; i < source->settings.count; i++)
        engine_source_set(copy, source->settings.items[i].name, source->settings.items[i].value);
    for (int profile = 0; profile < source->profiles.count; profile++)
        for (int i = 0; i < source->profiles.items[profile].count; i++)
            engine_source_set_shape(copy, profile, &source->profiles.items[profile].items[i]);
    return copy;
}

Bytes engine_source_open_external(void *argument, const char *location) {
    EngineSource *source = argument;
    for (int i = 0; i < source->externals.count; i++)
        if (!strcmp(source->externals.items[i].location, location))
            return source->externals.items[i].bytes;
    if (!source->model_path)
        fail(KILN_BAD_MODEL,
             "the model keeps weights in the external file \"%s\", which cannot be found from bytes in memory; "
             "give the model's path instead",
             location);
    Snapshot onnx = snapshot_take(source->arena, onnx_find_external(source->arena, source->model_path, location));
    VEC_PUSH(source->arena, &source->sources, onnx);
    VEC_PUSH(source->arena, &source->externals,
             (ExternalFile){arena_format(source->arena, "%s", location), onnx.bytes});
    return onnx.bytes;
}

// ---- Settings ----

static Precision parse_float_precision(const char *value) {
    for (Precision precision = PRECISION_FP32; precision <= PRECISION_BF16; precision++)
        if (!strcasecmp(value, precision_name(precision)))
            return precision;
    fail(KILN_INVALID_ARGUMENT, "the unquantized precision must be fp32, tf32, fp16 or bf16, not \"%s\"", value);
}

static int parse_weight_bits(const char *value) {
    if (strcasecmp(value, "int4") != 0 && strcasecmp(value, "int8") != 0)
        fail(KILN_INVALID_ARGUMENT, "the weights must be int4 or int8, not \"%s\"", value);
    return value[strlen("int")] - '0';
}

static TypeOverride parse_type(Arena *arena, const char *value) {
    const char *equals = strrchr(value, '=');
    for (int code = 0; equals && code <= UINT8_MAX; code++)
        if (dtype_is_valid(code) && !strcmp(equals + 1, dtype_name((DType)code)))
            return (TypeOverride){arena_format(arena, "%.*s", (int)(equals - value), value), (DType)code};
    fail(KILN_INVALID_ARGUMENT, "a type is set as NAME=TYPE, such as image=uint8 or x=float16, not \"%s\"", value);
}

// Two overrides of one tensor would convert it twice, so the later takes the place of the earlier.
static void set_type(EngineSource *source, TypeOverride type) {
    for (int i = 0; i < source->types.count; i++) {
        if (!strcmp(source->types.items[i].tensor, type.tensor)) {
            source->types.items[i] = type;
            return;
        }
    }
    VEC_PUSH(source->arena, &source->types, type);
}

bool engine_source_set(EngineSource *source, const char *name, const char *value) {
    Arena *arena = source->arena;
    Setting setting = {arena_format(arena, "%s", name), arena_format(arena, "%s", value)};
    bool repeats = false;
    if (!strcmp(name, "precision")) {
        source->precision = precision_parse(value);
    } else if (!strcmp(name, "unquantized-precision")) {
        source->unquantized = parse_float_precision(value);
    } else if (!strcmp(name, "weights")) {
        source->weight_bits = parse_weight_bits(value);
    } else if (!strcmp(name, "workspace")) {
        source->workspace = parse_size(value, "the workspace");
    } else if (!strcmp(name, "disable")) {
        source->disabled = setting.value;
    } else if (!strcmp(name, "type")) {
        set_type(source, parse_type(arena, value));
        repeats = true;
    } else if (!strcmp(name, "state")) {
        state_pattern_check(value);
        VEC_PUSH(arena, &source->state_patterns, setting.value);
        repeats = true;
    } else {
        return false;
    }
    for (int i = 0; !repeats && i < source->settings.count; i++) {
        if (!strcmp(source->settings.items[i].name, name)) {
            source->settings.items[i] = setting;
            return true;
        }
    }
    VEC_PUSH(arena, &source->settings, setting);
    return true;
}

void engine_source_set_shape(EngineSource *source, int profile, const ShapeRange *range) {
    if (profile < 0 || profile >= MAX_PROFILES)
        fail(KILN_INVALID_ARGUMENT, "profiles are numbered from 0 to %d, not %d", MAX_PROFILES - 1, profile);
    for (int axis = 0; axis < range->rank; axis++)
        if (range->min[axis] < 0 || range->min[axis] > range->opt[axis] ||
            (range->max[axis] != -1 && range->opt[axis] > range->max[axis]))
            fail(KILN_INVALID_ARGUMENT,
                 "input \"%s\", axis %d: the sizes must be 0 <= min <= opt <= max, not %" PRId64 ", %" PRId64
                 " and %" PRId64,
                 range->input, axis, range->min[axis], range->opt[axis], range->max[axis]);
    ShapeRange copy = *range;
    copy.input = arena_format(source->arena, "%s", range->input);
    while (source->profiles.count <= profile)
        VEC_PUSH(source->arena, &source->profiles, (Profile){0});
    Profile *ranges = &source->profiles.items[profile];
    for (int i = 0; i < ranges->count; i++) {
        if (!strcmp(ranges->items[i].input, range->input)) {
            ranges->items[i] = copy;
            return;
        }
    }
    VEC_PUSH(source->arena, ranges, copy);
}

static bool bytes_hold(Bytes bytes, const void *data) { return (uintptr_t)data - (uintptr_t)bytes.data < bytes.size; }

bool engine_source_holds(const EngineSource *source, const void *data) {
    for (int i = 0; i < source->externals.count; i++)
        if (bytes_hold(source->externals.items[i].bytes, data))
            return true;
    return bytes_hold(source->model, data);
}
