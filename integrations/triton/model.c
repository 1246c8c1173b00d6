#include "model.h"

#include "base/file.h"
#include "base/shape_range.h"
#include "base/text.h"

#include <inttypes.h>
#include <kiln/precision.h>
#include <stdio.h>
#include <sys/stat.h>

static void destroy_options(void *options) { kiln_options_destroy(options); }
static void destroy_engine(void *engine) { kiln_engine_destroy(engine); }

// ---- Files ----

static const char *version_folder(Arena *arena, TritonModel *host) {
    TritonEnum kind;
    const char *folder;
    uint64_t version;
    triton_must(TRITONBACKEND_ModelRepository(host, &kind, &folder));
    triton_must(TRITONBACKEND_ModelVersion(host, &version));
    return arena_format(arena, "%s/%" PRIu64, folder, version);
}

static const char *path_in(const char *folder, const char *name) {
    return *name == '/' ? name : arena_format(arena_scratch(), "%s/%s", folder, name);
}

static const char *model_path(const Config *config, const char *folder) {
    // Triton makes up the first of these for a model that is named NAME.kiln and has no configuration.
    static const char *const names[] = {"model.kiln", "model.engine", "model.plan", "model.onnx",
                                        "model.onnx/model.onnx"};
    const char *given = member_text(config->json, "default_model_filename");
    if (*given && strcmp(given, names[0]) != 0)
        return path_in(folder, given);
    for (int i = 0; i < COUNT(names); i++) {
        struct stat file;
        if (stat(path_in(folder, names[i]), &file) == 0 && S_ISREG(file.st_mode))
            return path_in(folder, names[i]);
    }
    fail(KILN_IO_ERROR, "\"%s\" has no model.engine, model.plan or model.onnx", folder);
}

// ---- Parameters ----

static void set_shape(kiln_options *options, const char *input, const char *text) {
    ShapeRange range;
    if (!shape_range_parse(text, &range))
        fail(KILN_INVALID_ARGUMENT, "\"%s\" is neither a shape, such as 8x3x224x224, nor three as MIN:OPT:MAX", text);
    require_success(kiln_options_set_shape(options, 0, input, range.rank, range.min, range.opt, range.max));
}

// A key OPTION:NAME stands for the option's NAME=VALUE, since a key cannot repeat.
static void apply_parameter(Model *model, const char *folder, const char *key, const char *value) {
    Arena *scratch = arena_scratch();
    const char *colon = strchr(key, ':'),
               *option = colon ? arena_format(scratch, "%.*s", (int)(colon - key), key) : key;
    if (!strcmp(option, "device"))
        fail(KILN_INVALID_ARGUMENT, "instance_group chooses the device");
    if (!strcmp(option, "time-limit")) {
        model->time_limit = value;
    } else if (!strcmp(option, "independent-rows")) {
        model->joins_requests = parse_switch(option, value);
    } else if (!strcmp(option, "shape") && colon) {
        set_shape(model->options, colon + 1, value);
    } else if (!strcmp(option, "calibration-cache")) {
        const Bytes cache = file_read(scratch, path_in(folder, value));
        require_success(kiln_options_set_calibration_cache(model->options, cache.data, cache.size));
    } else if (!strcmp(option, "plugin")) {
        require_success(kiln_options_set(model->options, option, path_in(folder, value)));
    } else {
        require_success(
            kiln_options_set(model->options, option, colon ? arena_format(scratch, "%s=%s", colon + 1, value) : value));
    }
}

static void take_parameter(Model *model, const char *folder, const Json *parameter) {
    if (!strncmp(parameter->key, "TRITON_", strlen("TRITON_"))) // the server's own
        return;
    kiln_status status;
    CATCH(status, apply_parameter(model, folder, parameter->key, member_text(parameter, "string_value")));
    if (status)
        fail_with(status_prefix(status, "the parameter \"%s\"", parameter->key));
}

static bool has_parameter(const Model *model, const char *key) {
    return json_member(json_member(model->config.json, "parameters"), key);
}

// Where the configuration settles all of an input's sizes, the build is for those. A batch has no limit here, since
// Kiln then tunes for smaller ones too.
static void tune_for_config(const Model *model, const kiln_tensor_info *input) {
    Sizes opt = {input->rank, {0}};
    if (!config_shape(&model->config, INPUTS, input->name, &opt))
        memcpy(opt.sizes, input->shape, (size_t)input->rank * sizeof(int64_t));
    if (!input->rank || has_parameter(model, arena_format(arena_scratch(), "shape:%s", input->name)))
        return;
    const bool is_batched = model->config.max_batch && input->shape[0] < 0;
    for (int axis = is_batched; axis < input->rank; axis++)
        if ((opt.sizes[axis] = max_i64(opt.sizes[axis], input->shape[axis])) < 0)
            return;
    Sizes min = opt, max = opt;
    if (is_batched) {
        min.sizes[0] = 1;
        opt.sizes[0] = model->config.max_batch;
        max.sizes[0] = -1;
    }
    require_success(
        kiln_options_set_shape(model->options, 0, input->name, input->rank, min.sizes, opt.sizes, max.sizes));
}

// ---- Engines ----

// Finds the faults of the configuration before the time of a build is spent.
static void examine_interface(const Model *model, const char *path) {
    Arena *scratch = arena_scratch();
    kiln_engine *interface;
    require_success(kiln_options_set(model->options, "interface-only", "1"));
    require_success(kiln_engine_load(path, model->options, &interface));
    arena_defer(scratch, destroy_engine, interface);
    require_success(kiln_options_set(model->options, "interface-only", "0"));
    config_check(&model->config, interface);
    for (int i = 0; i < tensor_count(interface, INPUTS); i++)
        tune_for_config(model, tensor_at(interface, INPUTS, i));
    arena_destroy(scratch);
}

static const char *first_device(const Config *config) {
    const Json *group = member_at(config->json, "instance_group", 0), *gpu = member_at(group, "gpus", 0);
    if (!strcmp(member_text(group, "kind"), "KIND_CPU"))
        return "cpu";
    return gpu ? arena_format(arena_scratch(), "cuda:%.0f", gpu->number) : "auto";
}

static const kiln_engine *keep_engine(Model *model, kiln_engine *engine) {
    arena_defer(model->arena, destroy_engine, engine);
    VEC_PUSH(model->arena, &model->engines, engine);
    return engine;
}

// "" if the graph proves that the rows of a batch cannot affect each other.
static const char *batching_obstacle(const kiln_engine *engine) {
    const char *text;
    require_success(kiln_engine_describe(engine, &text));
    const Json *json = json_parse(arena_scratch(), (Bytes){text, strlen(text)}, "the description", KILN_INTERNAL);
    return member_text(json_member(json, "batching"), "obstacle");
}

Model *model_create(Arena *arena, TritonModel *host) {
    Model *model = NEW(arena, Model);
    const char *name;
    triton_must(TRITONBACKEND_ModelName(host, &name));
    *model = (Model){.arena = arena, .name = arena_format(arena, "%s", name), .config = config_read(arena, host)};
    require_success(kiln_options_create(&model->options));
    arena_defer(arena, destroy_options, model->options);
    const bool is_verbose = TRITONSERVER_LogIsEnabled(TRITONSERVER_LOG_VERBOSE);
    kiln_options_set_log(model->options, is_verbose ? KILN_LOG_VERBOSE : KILN_LOG_INFO, triton_log,
                         (void *)model->name);

    Arena *scratch = arena_scratch();
    const char *folder = version_folder(scratch, host), *path = model_path(&model->config, folder);
    for (int i = 0; i < member_count(model->config.json, "parameters"); i++)
        take_parameter(model, folder, member_at(model->config.json, "parameters", i));
    examine_interface(model, path);
    kiln_engine *engine;
    require_success(kiln_options_set(model->options, "device", first_device(&model->config)));
    require_success(kiln_engine_load(path, model->options, &engine));
    keep_engine(model, engine);

    const char *obstacle = has_parameter(model, "independent-rows") ? NULL : batching_obstacle(engine);
    if (obstacle)
        model->joins_requests = !*obstacle;
    if (obstacle && *obstacle && model->config.max_batch > 1)
        triton_log((void *)model->name, KILN_LOG_WARNING,
                   arena_format(scratch, "each request runs alone, since they might affect each other: %s", obstacle));
    config_complete(&model->config, host, engine, model->joins_requests);
    model->joins_requests &= model->config.max_batch > 1;
    return model;
}

static int write_to_stream(void *stream, const void *data, size_t size) {
    return fwrite(data, 1, size, stream) != size;
}

// The file may have been replaced by now, and what is tuned for one GPU serves its like.
static kiln_engine *copy_engine(const kiln_engine *original, const kiln_options *options) {
    char *data = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&data, &size);
    if (!stream)
        fail(KILN_OUT_OF_MEMORY, "there is no memory to copy the engine");
    kiln_engine *engine = NULL;
    kiln_status status = kiln_engine_serialize(original, write_to_stream, stream);
    if (fclose(stream) != 0 && !status)
        status = status_create(KILN_OUT_OF_MEMORY, "there is no memory to copy the engine");
    if (!status)
        status = kiln_engine_load_from_memory(data, size, options, &engine);
    free(data);
    require_success(status);
    return engine;
}

const kiln_engine *model_engine(Model *model, const char *device) {
    for (int i = 0; i < model->engines.count; i++)
        if (!strcmp(device, "auto") || !strcmp(device, kiln_engine_device(model->engines.items[i])))
            return model->engines.items[i];
    require_success(kiln_options_set(model->options, "device", device));
    return keep_engine(model, copy_engine(model->engines.items[0], model->options));
}
