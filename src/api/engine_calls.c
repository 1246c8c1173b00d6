// The public calls on an engine.
#include "api/api.h"

#include "base/embedded.h"
#include "base/file.h"
#include "compile/lean_source.h"
#include "compile/report.h"
#include "engine/engine_file.h"
#include "runtime/engine.h"

#include <kiln/state.h>

void kiln_engine_destroy(kiln_engine *engine) {
    if (engine)
        engine_release(engine);
}

// ---- Saving ----

static void write_engine(const kiln_engine *engine, EngineSink sink, void *argument) {
    if (!engine->device->is_absent)
        engine_require_runnable(engine);
    const Device *device = engine->device;
    Text choices = text_create(arena_scratch());
    choices_write(&choices, engine->compiled->linked.choices);
    Text report = text_create(arena_scratch());
    report_write(&report, &engine_describe(engine)->report);
    const EngineFile file = {lean_source(arena_scratch(), engine->compiled),
                             KILN_VERSION,
                             source_digest,
                             device->target,
                             device->description,
                             {choices.data, choices.size},
                             device->code_version,
                             {report.data, report.size}};
    engine_file_write(&file, device->threads, sink, argument);
}

static void write_to_file(void *writer, const void *data, size_t size) { file_write(writer, data, size); }

static void save(const kiln_engine *engine, const char *path) {
    const EngineSource *source = engine->compiled->source;
    for (int i = source->n_engine_files; i < source->sources.count; i++)
        if (snapshot_is_of(&source->sources.items[i], path))
            fail(KILN_INVALID_ARGUMENT,
                 "saving to \"%s\" would replace \"%s\", which the engine was built from; choose another name", path,
                 source->sources.items[i].path);
    FileWriter *writer = file_create(arena_scratch(), path);
    write_engine(engine, write_to_file, writer);
    file_commit(writer, true);
}

kiln_status kiln_engine_save(const kiln_engine *engine, const char *path) {
    REQUIRE(engine);
    REQUIRE(path);
    RETURN_CAUGHT(save(engine, path));
}

typedef struct {
    kiln_write_fn write;
    void *user;
} Callback;

static void write_to_callback(void *argument, const void *data, size_t size) {
    const Callback *callback = argument;
    if (callback->write(callback->user, data, size))
        fail(KILN_IO_ERROR, "the engine was not written, since the callback failed");
}

kiln_status kiln_engine_serialize(const kiln_engine *engine, kiln_write_fn write, void *user) {
    REQUIRE(engine);
    REQUIRE(write);
    Callback callback = {write, user};
    RETURN_CAUGHT(write_engine(engine, write_to_callback, &callback));
}

// ---- Looking at it ----

const char *kiln_engine_device(const kiln_engine *engine) { return engine ? engine->device->name : NULL; }

const char *kiln_engine_source_path(const kiln_engine *engine, int index) {
    const EngineSource *source = engine ? engine->compiled->source : NULL;
    return source && index >= 0 && index < source->sources.count ? source->sources.items[index].path : NULL;
}

kiln_status kiln_engine_describe(const kiln_engine *engine, const char **json) {
    REQUIRE_RESULT(json);
    REQUIRE(engine);
    RETURN_CAUGHT(*json = engine_describe(engine)->json.data);
}

kiln_status kiln_engine_inspect(const kiln_engine *engine, const kiln_engine_info **info) {
    REQUIRE_RESULT(info);
    REQUIRE(engine);
    RETURN_CAUGHT(*info = &engine_describe(engine)->report.info);
}

int kiln_engine_input_count(const kiln_engine *engine) { return engine ? engine->n_inputs - engine->n_states : 0; }

int kiln_engine_output_count(const kiln_engine *engine) {
    return engine ? engine->n_tensors - engine->n_inputs - engine->n_states : 0;
}

const kiln_tensor_info *kiln_engine_input(const kiln_engine *engine, int index) {
    return index >= 0 && index < kiln_engine_input_count(engine) ? &engine->tensors[engine->listed[index]] : NULL;
}

const kiln_tensor_info *kiln_engine_output(const kiln_engine *engine, int index) {
    return index >= 0 && index < kiln_engine_output_count(engine)
               ? &engine->tensors[engine->listed[kiln_engine_input_count(engine) + index]]
               : NULL;
}

int kiln_engine_state_count(const kiln_engine *engine) { return engine ? engine->n_states : 0; }

const kiln_tensor_info *kiln_engine_state(const kiln_engine *engine, int index) {
    if (index < 0 || index >= kiln_engine_state_count(engine))
        return NULL;
    return &engine->tensors[engine->compiled->variants.items[0].model->states.items[index].input];
}

int kiln_engine_profile_count(const kiln_engine *engine) { return engine ? engine->compiled->n_profiles : 0; }

kiln_status kiln_engine_profile(const kiln_engine *engine, int profile, const char *input, int64_t *min, int64_t *opt,
                                int64_t *max) {
    REQUIRE(engine);
    REQUIRE(min);
    REQUIRE(opt);
    REQUIRE(max);
    const CompiledModel *compiled = engine->compiled;
    if (profile < 0 || profile >= compiled->n_profiles)
        return status_create(KILN_INVALID_ARGUMENT, "the engine's profiles are numbered from 0 to %d, not %d",
                             compiled->n_profiles - 1, profile);
    RETURN_CAUGHT(variant_input_range(&compiled->variants.items[profile],
                                      engine_find(engine, input, engine_role_or_state(engine, input, INPUT_TENSOR)),
                                      min, opt, max));
}

int kiln_engine_layer_count(const kiln_engine *engine) { return engine ? engine->compiled->linked.layers.count : 0; }

size_t kiln_engine_memory_size(const kiln_engine *engine) {
    return engine ? (size_t)compiled_memory_size(engine->compiled) : 0;
}
