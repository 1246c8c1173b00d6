// The public calls on options.
#include "api/api.h"

#include "base/suggest.h"

#include <ctype.h>
#include <strings.h>

enum { MOST_THREADS = 1024, HIGHEST_ORDINAL = 1023, LOWEST_SM = 10, HIGHEST_SM = 999 };

const char *kiln_version(void) { return KILN_VERSION; }

static kiln_options *options_create(void) {
    Arena *arena = arena_scratch();
    kiln_options *options = NEW(arena, kiln_options);
    options->arena = arena;
    options->source = engine_source_create(arena);
    arena_adopt(NULL, arena);
    return options;
}

static Text copy_of(Arena *arena, const Text *text) {
    Text copy = text_create(arena);
    text_append(&copy, text->size ? text->data : "", text->size);
    return copy;
}

kiln_options *options_copy(Arena *arena, const kiln_options *options) {
    kiln_options *copy = options ? arena_copy(arena, options, sizeof *options) : NEW(arena, kiln_options);
    copy->arena = arena;
    copy->source = options ? engine_source_copy(arena, options->source) : engine_source_create(arena);
    copy->precision.rules = copy_of(arena, &copy->precision.rules);
    copy->precision.cache = copy_of(arena, &copy->precision.cache);
    copy->precision.next_sample = NULL;
    return copy;
}

kiln_status kiln_options_create(kiln_options **options) {
    REQUIRE_RESULT(options);
    RETURN_CAUGHT(*options = options_create());
}

void kiln_options_destroy(kiln_options *options) {
    if (options)
        arena_destroy(options->arena);
}

// The number in `text` between the prefix and an optional suffix; -1 if there is none in the range.
static int number_within(const char *text, const char *prefix, const char *suffix, int lowest, int highest) {
    size_t length = strlen(prefix);
    if (strncasecmp(text, prefix, length) != 0 || !isdigit((unsigned char)text[length]))
        return -1;
    char *end;
    long number = strtol(text + length, &end, 10);
    return (!*end || !strcasecmp(end, suffix)) && number >= lowest && number <= highest ? (int)number : -1;
}

static void set_device(kiln_options *options, const char *value) {
    int ordinal = strcasecmp(value, "cuda") != 0 ? number_within(value, "cuda:", "", 0, HIGHEST_ORDINAL) : 0;
    if (!strcasecmp(value, "auto"))
        options->device = DEVICE_AUTO;
    else if (!strcasecmp(value, "cpu"))
        options->device = DEVICE_CPU;
    else if (ordinal >= 0)
        options->device = DEVICE_CUDA;
    else
        fail(KILN_INVALID_ARGUMENT, "the device must be auto, cpu, cuda or cuda:N, not \"%s\"", value);
    options->ordinal = (int)max_i64(ordinal, 0);
}

static void set_threads(kiln_options *options, const char *value) {
    int threads = number_within(value, "", "", 1, MOST_THREADS);
    if (threads < 0)
        fail(KILN_INVALID_ARGUMENT, "the threads must be a number from 1 to %d, not \"%s\"", MOST_THREADS, value);
    options->threads = threads;
}

static void set_arch(kiln_options *options, const char *value) {
    int sm = number_within(value, "sm_", "a", LOWEST_SM, HIGHEST_SM);
    if (sm < 0)
        fail(KILN_INVALID_ARGUMENT, "the architecture must be such as sm_75 or sm_90a, not \"%s\"", value);
    options->absent_sm = sm;
}

static void set_exact(kiln_options *options, const char *value) { options->exact = parse_switch("exact", value); }

static void set_interface_only(kiln_options *options, const char *value) {
    options->interface_only = parse_switch("interface-only", value);
}

static void set_as_built(kiln_options *options, const char *value) {
    options->as_built = parse_switch("as-built", value);
}

static void add_plugin(kiln_options *options, const char *value) { engine_source_load_plugin(options->source, value); }

// The options that concern this process. The others are the source's, and are saved with the engine.
static const struct {
    const char *name;
    void (*set)(kiln_options *options, const char *value);
} setters[] = {
    {"device", set_device},     {"plugin", add_plugin}, {"threads", set_threads},
    {"arch", set_arch},         {"exact", set_exact},   {"interface-only", set_interface_only},
    {"as-built", set_as_built},
};

static void options_set(kiln_options *options, const char *name, const char *value) {
    for (int i = 0; i < COUNT(setters); i++) {
        if (!strcmp(name, setters[i].name)) {
            setters[i].set(options, value);
            return;
        }
    }
    // Not in engine_source_set, since a saved engine may name a pass or tactic that has since gone.
    if (!strcmp(name, "disable"))
        check_disabled_names(value);
    if (engine_source_set(options->source, name, value) ||
        precision_request_set(options->arena, &options->precision, name, value))
        return;
    Arena *scratch = arena_scratch();
    VEC(const char *) names = {0};
    for (int i = 0; i < COUNT(setters); i++)
        VEC_PUSH(scratch, &names, setters[i].name);
    for (const char *const *known = engine_source_setting_names; *known; known++)
        VEC_PUSH(scratch, &names, *known);
    for (const char *const *known = precision_option_names; *known; known++)
        VEC_PUSH(scratch, &names, *known);
    fail(KILN_INVALID_ARGUMENT, "there is no option \"%s\"; %s", name,
         suggest_name(scratch, name, names.items, names.count));
}

kiln_status kiln_options_set(kiln_options *options, const char *name, const char *value) {
    REQUIRE(options);
    REQUIRE(name);
    REQUIRE(value);
    RETURN_CAUGHT(options_set(options, name, value));
}

kiln_status kiln_options_set_shape(kiln_options *options, int profile, const char *input, int rank, const int64_t *min,
                                   const int64_t *opt, const int64_t *max) {
    REQUIRE(options);
    REQUIRE(input);
    if (rank < 0 || rank > KILN_MAX_RANK)
        return status_create(KILN_INVALID_ARGUMENT, "input \"%s\": the rank must be from 0 to %d, not %d", input,
                             KILN_MAX_RANK, rank);
    ShapeRange range = {.input = input, .rank = rank};
    for (int axis = 0; axis < rank; axis++) {
        REQUIRE(min);
        REQUIRE(opt);
        REQUIRE(max);
        range.min[axis] = min[axis];
        range.opt[axis] = opt[axis];
        range.max[axis] = max[axis];
    }
    RETURN_CAUGHT(engine_source_set_shape(options->source, profile, &range));
}

kiln_status kiln_options_set_type(kiln_options *options, const char *tensor, kiln_dtype dtype) {
    REQUIRE(options);
    REQUIRE(tensor);
    if (!dtype_is_valid(dtype))
        return status_create(KILN_INVALID_ARGUMENT, "\"%s\" cannot have the type %d, since there is none", tensor,
                             (int)dtype);
    RETURN_CAUGHT(
        engine_source_set(options->source, "type", arena_format(arena_scratch(), "%s=%s", tensor, dtype_name(dtype))));
}

void kiln_options_set_log(kiln_options *options, kiln_log_level level, kiln_log_fn log, void *user) {
    if (!options)
        return;
    options->log.level = level;
    options->log.log = log;
    options->log.log_user = user;
}

void kiln_options_set_progress(kiln_options *options, kiln_progress_fn progress, void *user) {
    if (!options)
        return;
    options->log.progress = progress;
    options->log.progress_user = user;
}
