#include "settings.h"

#include <ctype.h>
#include <errno.h>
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
enum { N_BUILD_OPTIONS = sizeof build_options / sizeof *build_options };

const char *settings_device_name(int gpu) { return gpu == NO_GPU ? "cpu" : scratch_text("cuda:%d", gpu); }

const char *settings_entry(const Settings *settings, const char *key) {
    return ort.GetKeyValue(settings->entries, key);
}

// ---- Shapes ----

// Such as 8x3x224x224. Returns the rank, or -1.
static int parse_shape(const char *text, int64_t *sizes) {
    for (int rank = 0; rank < KILN_MAX_RANK && isdigit((unsigned char)*text);) {
        char *end;
        errno = 0;
        sizes[rank++] = strtoll(text, &end, 10);
        if (errno || *end != 'x')
            return errno || *end ? -1 : rank;
        text = end + 1;
    }
    return -1;
}

// SHAPE or MIN:OPT:MAX.
static bool parse_range(char *text, ShapeRange *range) {
    const bool is_fixed = !strchr(text, ':');
    for (int i = 0; i < 3 && text; i++) {
        const int rank = parse_shape(is_fixed ? text : strsep(&text, ":"), range->sizes[i]);
        if (rank < 0 || (i && rank != range->rank))
            return false;
        range->rank = rank;
        if (i == 2)
            return is_fixed || !text;
    }
    return false;
}

static void read_shapes(Settings *settings, const char *value) {
    ShapeRange **last = &settings->shapes;
    char *profiles = *value ? scratch_text("%s", value) : NULL;
    for (int profile = 0; profiles; profile++) {
        for (char *entries = strsep(&profiles, ";"); entries;) {
            const char *entry = strsep(&entries, ","), *equals = strrchr(entry, '=');
            const size_t length = equals ? (size_t)(equals - entry) : 0;
            ShapeRange *range = *last = allocate(1, sizeof *range + length + 1);
            last = &range->next;
            range->profile = profile;
            memcpy(range->input, entry, length);
            if (!equals || !parse_range(scratch_text("%s", equals + 1), range))
                fail(ORT_INVALID_ARGUMENT,
                     "\"shapes\" takes NAME=SHAPE or NAME=MIN:OPT:MAX, such as x=1x3:8x3:64x3, not \"%s\"", entry);
        }
    }
}

int settings_input_rank(const Settings *settings, const char *input) {
    for (const ShapeRange *range = settings->shapes; range; range = range->next)
        if (!strcmp(range->input, input))
            return range->rank;
    return -1;
}

void settings_check_inputs(const Settings *settings, Values inputs) {
    for (const ShapeRange *range = settings->shapes; range; range = range->next) {
        size_t i = 0;
        while (i < inputs.count && strcmp(value_name(inputs.items[i]), range->input) != 0)
            i++;
        if (i == inputs.count)
            fail(ORT_INVALID_ARGUMENT, "\"shapes\" names \"%s\", but the model has no such input", range->input);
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
    for (const ShapeRange *range = settings->shapes; range; range = range->next) {
        if (!has_input(network, range->input))
            continue;
        n_profiles += range->profile != last_given;
        last_given = range->profile;
        check_kiln(kiln_options_set_shape(options, n_profiles - 1, range->input, range->rank, range->sizes[0],
                                          range->sizes[1], range->sizes[2]));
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
    check_kiln(kiln_options_create(&options));
    defer(destroy_options, options);
    set_log(settings, options);
    check_kiln(kiln_options_set(options, "device", settings_device_name(settings->gpu)));
    for (int i = 0; i < N_BUILD_OPTIONS; i++) {
        const char *value = settings_entry(settings, scratch_text(PREFIX "%s", build_options[i].name));
        if (value)
            check_kiln(kiln_options_set(options, build_options[i].kiln_name, value));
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
        fail(ORT_INVALID_ARGUMENT,
             "the options ask for the device %s, but the session was given Kiln's %s; choose among the host's EP "
             "devices by their metadata \"device\"",
             asked, chosen);
}

static void read_stream(Settings *settings, const char *value) {
    char *end;
    settings->user_stream = (void *)(uintptr_t)strtoull(value, &end, 0); // NOLINT(performance-no-int-to-ptr)
    settings->has_user_stream = true;
    if (!isdigit((unsigned char)*value) || *end)
        fail(ORT_INVALID_ARGUMENT, "\"user_compute_stream\" takes the address of a CUDA stream, not \"%s\"", value);
}

static void require_build_option(const char *name) {
    const char *names = "device, device_id, shapes, user_compute_stream";
    for (int i = 0; i < N_BUILD_OPTIONS; i++) {
        if (!strcmp(name, build_options[i].name))
            return;
        names = scratch_text("%s, %s", names, build_options[i].name);
    }
    fail(ORT_INVALID_ARGUMENT, PROVIDER_NAME " has no option \"%s\"; it has %s", name, names);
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
    for (ShapeRange *range = settings->shapes, *next; range; range = next) {
        next = range->next;
        free(range);
    }
    ort.ReleaseKeyValuePairs(settings->entries);
}
