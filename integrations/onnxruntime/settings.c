#include "settings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

// The host puts this before each of the provider's options.
#define PREFIX "ep.kilnexecutionprovider."

// Those that go to Kiln as they are.
static const struct {
    const char *name, *kiln_name;
} build_options[] = {
    {"precision", "precision"},
    {"unquantized_precision", "unquantized-precision"},
    {"layer_precision", "layer-precision"},
    {"threads", "threads"},
    {"workspace", "workspace"},
    {"disable", "disable"},
};

const char *settings_device_name(int gpu) { return gpu == NO_GPU ? "cpu" : scratch_text("cuda:%d", gpu); }

const char *settings_entry(const Settings *settings, const char *key) {
    return ort.GetKeyValue(settings->entries, key);
}

// ---- Shapes ----

static void read_shapes(Settings *settings, const char *value) {
    InputShapes **last = &settings->shapes;
    char *profiles = *value ? scratch_text("%s", value) : NULL;
    for (int profile = 0; profiles; profile++) {
        for (char *entries = strsep(&profiles, ";"); entries;) {
            const char *text = strsep(&entries, ","), *equals = strrchr(text, '=');
            const size_t length = equals ? (size_t)(equals - text) : 0;
            InputShapes *entry = *last = allocate(1, sizeof *entry + length + 1);
            last = &entry->next;
            entry->profile = profile;
            memcpy(entry->input, text, length);
            if (!equals || !shape_range_parse(equals + 1, &entry->range))
                fail(KILN_INVALID_ARGUMENT,
                     "\"shapes\" takes NAME=SHAPE or NAME=MIN:OPT:MAX, such as x=1x3:8x3:64x3, not \"%s\"", text);
        }
    }
}

int settings_input_rank(const Settings *settings, const char *input) {
    for (const InputShapes *entry = settings->shapes; entry; entry = entry->next)
        if (!strcmp(entry->input, input))
            return entry->range.rank;
    return -1;
}

void settings_check_inputs(const Settings *settings, Values inputs) {
    for (const InputShapes *entry = settings->shapes; entry; entry = entry->next) {
        size_t i = 0;
        while (i < inputs.count && strcmp(value_name(inputs.items[i]), entry->input) != 0)
            i++;
        if (i == inputs.count)
            fail(KILN_INVALID_ARGUMENT, "\"shapes\" names \"%s\", but the model has no such input", entry->input);
    }
}

static bool has_input(kiln_network *network, const char *name) {
    const kiln_value *input;
    for (int i = 0; (input = kiln_graph_input(kiln_network_graph(network), i)); i++)
        if (!strcmp(kiln_value_name(input), name))
            return true;
    return false;
}

// A part of the model may read only some of its inputs, or none.
static void set_shapes(const Settings *settings, kiln_network *network, kiln_options *options) {
    int n_profiles = 0, last_given = -1;
    for (const InputShapes *entry = settings->shapes; entry; entry = entry->next) {
        if (!has_input(network, entry->input))
            continue;
        n_profiles += entry->profile != last_given;
        last_given = entry->profile;
        require_success(kiln_options_set_shape(options, n_profiles - 1, entry->input, entry->range.rank,
                                               entry->range.min, entry->range.opt, entry->range.max));
    }
}

// ---- Kiln's options ----

static const OrtLoggingLevel host_levels[] = {[KILN_LOG_ERROR] = ORT_LOGGING_LEVEL_ERROR,
                                              [KILN_LOG_WARNING] = ORT_LOGGING_LEVEL_WARNING,
                                              [KILN_LOG_INFO] = ORT_LOGGING_LEVEL_INFO,
                                              [KILN_LOG_VERBOSE] = ORT_LOGGING_LEVEL_VERBOSE};

static void forward_log(void *logger, kiln_log_level level, const char *message) {
    host_log(logger, host_levels[level], "%s", message);
}

static void set_log(const Settings *settings, kiln_options *options) {
    OrtLoggingLevel wanted;
    check(ort.Logger_GetLoggingSeverityLevel(settings->logger, &wanted));
    kiln_log_level level = KILN_LOG_VERBOSE;
    while (level > KILN_LOG_ERROR && host_levels[level] < wanted)
        level--;
    kiln_options_set_log(options, level, forward_log, (void *)settings->logger);
}

static void destroy_options(void *options) { kiln_options_destroy(options); }

kiln_options *settings_options(const Settings *settings, kiln_network *network) {
    kiln_options *options;
    require_success(kiln_options_create(&options));
    defer(destroy_options, options);
    set_log(settings, options);
    require_success(kiln_options_set(options, "device", settings_device_name(settings->gpu)));
    for (int i = 0; i < COUNT(build_options); i++) {
        const char *value = settings_entry(settings, scratch_text(PREFIX "%s", build_options[i].name));
        if (value)
            require_success(kiln_options_set(options, build_options[i].kiln_name, value));
    }
    if (network)
        set_shapes(settings, network, options);
    return options;
}

// ---- Reading ----

// The host has chosen the device by now, and will put the tensors there.
static void check_device(const Settings *settings, const char *asked) {
    const char *chosen = settings_device_name(settings->gpu);
    if (strcasecmp(asked, "auto") != 0 && strcasecmp(strcasecmp(asked, "cuda") ? asked : "cuda:0", chosen) != 0)
        fail(KILN_INVALID_ARGUMENT,
             "the options ask for the device %s, but the session was given Kiln's %s; choose among the host's EP "
             "devices by their metadata \"device\"",
             asked, chosen);
}

static void read_stream(Settings *settings, const char *value) {
    char *end;
    settings->user_stream = (void *)(uintptr_t)strtoull(value, &end, 0); // NOLINT(performance-no-int-to-ptr)
    settings->has_user_stream = true;
    if (!isdigit((unsigned char)*value) || *end)
        fail(KILN_INVALID_ARGUMENT, "\"user_compute_stream\" takes the address of a CUDA stream, not \"%s\"", value);
}

static void require_build_option(const char *name) {
    const char *names = "device, device_id, shapes, user_compute_stream";
    for (int i = 0; i < COUNT(build_options); i++) {
        if (!strcmp(name, build_options[i].name))
            return;
        names = scratch_text("%s, %s", names, build_options[i].name);
    }
    fail(KILN_INVALID_ARGUMENT, PROVIDER_NAME " has no option \"%s\"; it has %s", name, names);
}

static void read_option(Settings *settings, const char *name, const char *value) {
    if (!strcmp(name, "device"))
        check_device(settings, value);
    else if (!strcmp(name, "device_id"))
        check_device(settings, scratch_text("cuda:%s", value));
    else if (!strcmp(name, "shapes"))
        read_shapes(settings, value);
    else if (!strcmp(name, "user_compute_stream"))
        read_stream(settings, value);
    else
        require_build_option(name);
}

void settings_read(Settings *settings, int gpu, const OrtSessionOptions *options, const OrtLogger *logger) {
    settings->gpu = gpu;
    settings->logger = logger;
    check(ort.GetSessionOptionsConfigEntries(options, &settings->entries));
    const char *const *keys, *const *values;
    size_t count;
    ort.GetKeyValuePairs(settings->entries, &keys, &values, &count);
    for (size_t i = 0; i < count; i++)
        if (!strncmp(keys[i], PREFIX, strlen(PREFIX)))
            read_option(settings, keys[i] + strlen(PREFIX), values[i]);
    const char *writes = settings_entry(settings, "ep.context_enable");
    settings->writes_context_model = writes && !strcmp(writes, "1");
    settings_options(settings, NULL); // Kiln checks the values
}

void settings_release(Settings *settings) {
    for (InputShapes *entry = settings->shapes, *next; entry; entry = next) {
        next = entry->next;
        free(entry);
    }
    ort.ReleaseKeyValuePairs(settings->entries);
}
