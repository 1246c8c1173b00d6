#include "config.h"

const char *const shape_properties[] = {"min_shape", "opt_shape", "max_shape"};
const char *const values_properties[] = {"min_values", "opt_values", "max_values"};

// ---- Profiles ----

Value profile_item(const Object *profile, const char *property, const char *input) {
    return object_load(profile, object_slot(profile, property, input, 0));
}

static bool is_ordered(const Object *profile, const char *const *properties, const char *input) {
    for (int i = LEAST; i < MOST; i++) {
        const Value low = profile_item(profile, properties[i], input);
        const Value high = profile_item(profile, properties[i + 1], input);
        if (low.kind != high.kind || low.count != high.count)
            return false;
        for (int axis = 0; axis < low.count; axis++)
            if (low.dims[axis] > high.dims[axis])
                return false;
    }
    return true;
}

static Value get_is_valid(Object *profile, Slot slot UNUSED) {
    bool is_valid = true;
    for (int i = 0; i < profile->entries.count; i++) {
        const char *input = profile->entries.items[i].slot.key;
        is_valid &=
            !input || (is_ordered(profile, shape_properties, input) && is_ordered(profile, values_properties, input));
    }
    return int_value(is_valid);
}

static void set_shape(Object *profile, Slot slot, Value shape) {
    for (int axis = 0; axis < shape.count; axis++)
        if (shape.dims[axis] < 0)
            fail(KILN_INVALID_ARGUMENT, "a profile's shape for \"%s\" is %s, but no size may be negative", slot.key,
                 dims_text(shape.count, shape.dims));
    object_store(profile, slot, shape);
}

static const Property profile_properties[] = {
    {"min_shape", KILN_TRT_DIMS, KEYED | OPTIONAL, .set = set_shape},
    {"opt_shape", KILN_TRT_DIMS, KEYED | OPTIONAL, .set = set_shape},
    {"max_shape", KILN_TRT_DIMS, KEYED | OPTIONAL, .set = set_shape},
    {"min_values", KILN_TRT_DIMS, KEYED | OPTIONAL},
    {"opt_values", KILN_TRT_DIMS, KEYED | OPTIONAL},
    {"max_values", KILN_TRT_DIMS, KEYED | OPTIONAL},
    {"extra_memory_target", KILN_TRT_FLOAT, .fallback = 1},
    {"is_valid", KILN_TRT_INT, READ_ONLY, .get = get_is_valid},
    {0},
};

const Class profile_class = {"an optimization profile", profile_properties};

kiln_status kiln_trt_create_profile(kiln_trt_object **profile) {
    *profile = NULL;
    RETURN_CAUGHT(*profile = object_keep(object_create(&profile_class, sizeof(Object))));
}

// ---- The configuration ----

Object *config_profile(Object *config, int index) {
    return (Object *)object_load(config, object_slot(config, "profile", NULL, index)).data;
}

static Value count_profiles(Object *config, Slot slot UNUSED) {
    int count = 0;
    while (config_profile(config, count))
        count++;
    return int_value(count);
}

static void set_profile(Object *config, Slot slot, Value profile) {
    if (slot.index < 0 || slot.index > count_profiles(config, slot).integer)
        fail(KILN_INVALID_ARGUMENT, "profiles are numbered without gaps, so there can be none with the number %d",
             slot.index);
    if (profile.kind)
        object_hold(config, object_as(profile.data, &profile_class));
    object_store(config, slot, profile);
}

static const Property config_properties[] = {
    {"flags", KILN_TRT_INT, .fallback = 1 << FLAG_TF32},
    {"memory_pool_limit", KILN_TRT_INT, INDEXED, .fallback = (double)((int64_t)4 << 30)},
    {"profile", KILN_TRT_OBJECT, INDEXED | OPTIONAL, .set = set_profile},
    {"calibration_profile", KILN_TRT_OBJECT, OPTIONAL, .set = set_profile},
    {"num_optimization_profiles", KILN_TRT_INT, READ_ONLY, .get = count_profiles},
    {"max_batch_size", KILN_TRT_INT},
    {"max_threads", KILN_TRT_INT},
    {"profiling_verbosity", KILN_TRT_INT, .choices = 3},
    // These are refused unless they have their defaults.
    {"default_device_type", KILN_TRT_INT},
    {"engine_capability", KILN_TRT_INT},
    {"runtime_platform", KILN_TRT_INT},
    {"unsupported", KILN_TRT_TEXT, OPTIONAL},
    // These change no result.
    {"preview_feature", KILN_TRT_INT, INDEXED},
    {"DLA_core", KILN_TRT_INT, .fallback = -1},
    {"hardware_compatibility_level", KILN_TRT_INT},
    {"builder_optimization_level", KILN_TRT_INT, .fallback = 3},
    {"avg_timing_iterations", KILN_TRT_INT, .fallback = 1},
    {"min_timing_iterations", KILN_TRT_INT, .fallback = 1},
    {"tactic_sources", KILN_TRT_INT, .fallback = DEFAULT_TACTIC_SOURCES},
    {"quantization_flags", KILN_TRT_INT},
    {"max_aux_streams", KILN_TRT_INT, .fallback = -1},
    {"max_num_tactics", KILN_TRT_INT, .fallback = -1},
    {"tiling_optimization_level", KILN_TRT_INT},
    {"l2_limit_for_tiling", KILN_TRT_INT, .fallback = -1},
    {0},
};

const Class config_class = {"a builder config", config_properties};

kiln_status kiln_trt_create_config(kiln_trt_object **config) {
    *config = NULL;
    RETURN_CAUGHT(*config = object_keep(object_create(&config_class, sizeof(Object))));
}

// Any flag that neither this nor the build looks at is a hint, or permits what Kiln does anyway.
static const struct {
    int flag;
    bool is_refused;
    const char *name, *reason;
} unmet_flags[] = {
    {FLAG_SAFETY_SCOPE, true, "SAFETY_SCOPE", "Kiln has no safety runtime"},
    {FLAG_STRIP_PLAN, true, "STRIP_PLAN", "an engine always holds its weights"},
    {FLAG_ERROR_ON_TIMING_CACHE_MISS, true, "ERROR_ON_TIMING_CACHE_MISS", "Kiln does not read timing caches"},
    {FLAG_DISTRIBUTIVE_INDEPENDENCE, true, "DISTRIBUTIVE_INDEPENDENCE", "equal rows may be rounded differently"},
    {FLAG_WEIGHT_STREAMING, false, "WEIGHT_STREAMING", "all weights stay on the device"},
};

void config_check(Object *config, const Log *log) {
    static const char *const only_default[][2] = {{"default_device_type", "Kiln does not run on a DLA"},
                                                  {"engine_capability", "Kiln builds only standard engines"},
                                                  {"runtime_platform", "Kiln runs only on Linux"}};
    for (int i = 0; i < COUNT(only_default); i++)
        if (int_of(config, only_default[i][0]))
            fail(KILN_UNSUPPORTED, "%s must keep its default: %s", only_default[i][0], only_default[i][1]);
    if (is_set(config, "unsupported"))
        fail(KILN_UNSUPPORTED, "Kiln does not support %s", text_of(config, "unsupported"));
    for (int i = 0; i < COUNT(unmet_flags); i++) {
        if (!has_flag(config, unmet_flags[i].flag))
            continue;
        if (unmet_flags[i].is_refused)
            fail(KILN_UNSUPPORTED, "BuilderFlag %s is not supported: %s", unmet_flags[i].name, unmet_flags[i].reason);
        log_message(log, KILN_LOG_WARNING, "BuilderFlag %s has no effect: %s", unmet_flags[i].name,
                    unmet_flags[i].reason);
    }
    for (int i = 0; config_profile(config, i); i++)
        if (!int_of(config_profile(config, i), "is_valid"))
            fail(KILN_INVALID_ARGUMENT,
                 "profile %d must give each of its inputs a min, an opt and a max, in that order of size", i);
}
