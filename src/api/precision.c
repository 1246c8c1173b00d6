// The calls of kiln/precision.h.
#include "api/api.h"

#include "runtime/engine.h"

void kiln_options_set_samples(kiln_options *options, kiln_sample_fn next, void *user) {
    if (!options)
        return;
    options->precision.next_sample = next;
    options->precision.sample_user = user;
}

kiln_status kiln_options_set_calibration_cache(kiln_options *options, const void *text, size_t size) {
    REQUIRE(options);
    REQUIRE(text);
    RETURN_CAUGHT(options->precision.cache = calibration_cache_read(options->arena, (Bytes){text, size}));
}

// Any thread may ask, so the text is made in an arena of its own, and the first to finish is kept.
static const char *calibration_cache(kiln_engine *engine) {
    if (!engine->calibration_cache) {
        Arena *arena = arena_scratch();
        Text *text = NEW(arena, Text), *none = NULL;
        *text = calibration_cache_write(arena, engine->compiled->source->decisions);
        if (atomic_compare_exchange_strong(&engine->calibration_cache, &none, text))
            arena_adopt(NULL, arena);
    }
    const Text *text = engine->calibration_cache;
    return text->data;
}

kiln_status kiln_engine_calibration_cache(const kiln_engine *engine, const char **text) {
    REQUIRE_RESULT(text);
    REQUIRE(engine);
    RETURN_CAUGHT(*text = calibration_cache((kiln_engine *)engine));
}

// The comparison is a step of the build, after the decisions that it judges.
static const kiln_comparison *compare(const char *model_path, const kiln_options *given, double tolerance) {
    if (!(tolerance >= 0) || isinf(tolerance))
        fail(KILN_INVALID_ARGUMENT, "the tolerance must be a number of at least 0, not %g", tolerance);
    Arena *arena = arena_scratch();
    kiln_options options = *given;
    options.interface_only = false;
    options.precision.comparison = arena_copy(arena, &(Comparison){tolerance, arena}, sizeof(Comparison));
    kiln_engine *engine;
    kiln_status status = kiln_engine_build(model_path, &options, &engine);
    if (status)
        fail_with(status);
    kiln_engine_destroy(engine);
    return &options.precision.comparison->report;
}

static void check_delivery(int has_failed) {
    if (has_failed)
        fail(KILN_IO_ERROR, "the report could not be written");
}

static void write_json(const kiln_comparison *report, kiln_write_fn write, void *user) {
    check_delivery(write(user, report->json, strlen(report->json)));
}

kiln_status kiln_compare(const char *model_path, const kiln_options *options, double tolerance, kiln_write_fn write,
                         void *user) {
    REQUIRE(model_path);
    REQUIRE(options);
    REQUIRE(write);
    RETURN_CAUGHT(write_json(compare(model_path, options, tolerance), write, user));
}

kiln_status kiln_compare_into(const char *model_path, const kiln_options *options, double tolerance,
                              int (*receive)(void *user, const kiln_comparison *comparison), void *user) {
    REQUIRE(model_path);
    REQUIRE(options);
    REQUIRE(receive);
    RETURN_CAUGHT(check_delivery(receive(user, compare(model_path, options, tolerance))));
}
