// The ranges for an int8 build: from a calibrator's batches or its cache, and from tensors that have their own.
#include "build.h"

#include "base/dtype.h"
#include "engine.h"

enum { LEGACY, ENTROPY, ENTROPY_2, MINMAX };
enum { INT8_STEPS = 127 };

typedef struct {
    const Build *build;
    const kiln_engine *device; // for copies from it
    int count;
    kiln_tensor *sample;
    const char **names;
    void **addresses;
    kiln_status fault;
} Batches;

// Kiln reaches the default device, be that a GPU or the CPU, through an engine.
static const kiln_engine *open_device(void) {
    Arena *arena = arena_scratch();
    kiln_network *network;
    kiln_value *x;
    require_success(kiln_network_create(LAYER_OPSET, NULL, &network));
    arena_defer(arena, (void (*)(void *))kiln_network_destroy, network);
    require_success(kiln_graph_add_input(kiln_network_graph(network), "x", KILN_FLOAT32, 1, &(int64_t){0}, NULL, &x));
    require_success(kiln_graph_set_outputs(kiln_network_graph(network), 1, &x));
    kiln_engine **engine = engine_place();
    require_success(kiln_network_build(network, NULL, engine));
    return *engine;
}

static kiln_tensor make_room(const Build *build, Tensor *input) {
    const Object *profile = value_of(build->config, "calibration_profile").data;
    profile = profile ? profile : config_profile(build->config, 0);
    const kiln_tensor_info *info = tensor_info(input);
    Value shape = profile ? profile_item(profile, shape_properties[USUAL], info->name) : (Value){KILN_TRT_NONE};
    if (!shape.kind)
        shape = dims_value(info->rank, info->shape);
    if (build->network->is_implicit)
        shape.dims[0] = build->calibrator->batch_size;
    Arena *arena = arena_scratch();
    kiln_tensor tensor = {name_of(input), dtype_from_trt(int_of(input, "dtype")), (int)shape.count,
                          arena_copy(arena, shape.dims, sizeof shape.dims)};
    tensor.size = kiln_dtype_size(tensor.dtype);
    for (int axis = 0; axis < tensor.rank; axis++)
        if (shape.dims[axis] < 0 || __builtin_mul_overflow(tensor.size, shape.dims[axis], &tensor.size))
            fail(KILN_INVALID_ARGUMENT, "calibration needs a profile with the shape of input \"%s\"", tensor.name);
    tensor.data = arena_alloc_raw(arena, tensor.size);
    return tensor;
}

// As in TensorRT, a batch is float32 for any input that does not hold indices or truth values, whatever its type.
static void copy_batch(const kiln_engine *device, const kiln_tensor *tensor, const void *address) {
    const kiln_dtype dtype = tensor->dtype;
    const bool is_converted = dtype != KILN_FLOAT32 && dtype != KILN_INT32 && dtype != KILN_INT64 && dtype != KILN_BOOL;
    const size_t count = tensor->size / kiln_dtype_size(dtype),
                 size = is_converted ? count * sizeof(float) : tensor->size;
    if (buffer_room(device, tensor->name, address, size) < size)
        fail(KILN_INVALID_ARGUMENT, "the batch for input \"%s\" is smaller than its shape, %s, in %s", tensor->name,
             dims_text(tensor->rank, tensor->shape), kiln_dtype_name(is_converted ? KILN_FLOAT32 : dtype));
    Arena *scratch = arena_scratch();
    float *floats = is_converted ? arena_alloc_raw(scratch, size) : NULL;
    require_success(kiln_device_copy(device, is_converted ? floats : (void *)tensor->data, address, size));
    for (size_t i = 0; is_converted && i < count; i++)
        scalar_store(dtype, (void *)tensor->data, (int64_t)i, scalar_from_double(dtype, floats[i]));
    arena_destroy(scratch);
}

static int fetch_batch(const Batches *batches) {
    const kiln_trt_calibrator *calibrator = batches->build->calibrator;
    memset(batches->addresses, 0, (size_t)batches->count * sizeof(void *));
    const int answer = calibrator->get_batch(calibrator->user, batches->count, batches->names, batches->addresses);
    if (answer < 0)
        fail(KILN_CANCELLED, "the calibrator failed to give a batch");
    for (int i = 0; answer && i < batches->count; i++)
        copy_batch(batches->device, &batches->sample[i], batches->addresses[i]);
    return answer ? batches->count : 0;
}

// A failure must not unwind through the library that calls this.
static int next_sample(void *argument, const kiln_tensor **tensors) {
    Batches *batches = argument;
    volatile int count = -1;
    CATCH(batches->fault, count = fetch_batch(batches));
    *tensors = batches->sample;
    return count;
}

static const char *method_of(const kiln_trt_calibrator *calibrator) {
    if (calibrator->algorithm != LEGACY)
        return calibrator->algorithm == MINMAX ? "minmax" : "entropy";
    if (!(calibrator->quantile > 0 && calibrator->quantile <= 1))
        return "percentile";
    // Without a decimal point, which depends on the locale.
    return arena_format(arena_scratch(), "percentile:%llde-10", llround(calibrator->quantile * 1e12));
}

static kiln_engine **calibrate(const Build *build) {
    Arena *arena = arena_scratch();
    const TensorList *inputs = &build->network->inputs;
    Batches batches = {build,
                       open_device(),
                       inputs->count,
                       NEW_ARRAY(arena, kiln_tensor, inputs->count),
                       NEW_ARRAY(arena, const char *, inputs->count),
                       NEW_ARRAY(arena, void *, inputs->count)};
    for (int i = 0; i < inputs->count; i++) {
        batches.sample[i] = make_room(build, inputs->items[i]);
        batches.names[i] = batches.sample[i].name;
    }
    require_success(kiln_options_set(build->options, "calibration-method", method_of(build->calibrator)));
    kiln_options_set_samples(build->options, next_sample, &batches);
    kiln_engine **engine = engine_place();
    kiln_status status = kiln_network_build(build->network->onnx, build->options, engine);
    kiln_options_set_samples(build->options, NULL, NULL);
    if (batches.fault)
        kiln_status_free(status);
    require_success(batches.fault ? batches.fault : status);
    return engine;
}

// The lines of the cache, but for the tensors that have their own ranges.
static void add_cached_lines(Text *text, Bytes cache, const Table *overridden) {
    for (const char *line = cache.data, *end = line + cache.size; line < end;) {
        const char *newline = memchr(line, '\n', (size_t)(end - line)), *next = newline ? newline + 1 : end;
        const char *colon = memrchr(line, ':', (size_t)(next - line));
        if (!colon || !table_get(overridden, line, (size_t)(colon - line))) {
            text_append(text, line, (size_t)(next - line));
            text_format(text, "%s", newline ? "" : "\n");
        }
        line = next;
    }
}

// Returns the cache itself if no tensor has a range.
static Bytes with_own_ranges(const Network *network, Bytes cache) {
    static const char header[] = "TRT-100000-EntropyCalibration2\n";
    Arena *arena = arena_scratch();
    Table *names = table_create(arena);
    Text lines = text_create(arena), all = text_create(arena);
    for (int i = 0; i < network->tensors.count; i++) {
        Tensor *tensor = network->tensors.items[i];
        const float *ends = value_of(tensor, "dynamic_range").data;
        if (!ends || table_get_string(names, name_of(tensor)))
            continue;
        const float scale = fmaxf(fabsf(ends[0]), fabsf(ends[1])) / INT8_STEPS;
        uint32_t bits;
        memcpy(&bits, &scale, sizeof bits);
        table_put_string(names, name_of(tensor), tensor);
        text_format(&lines, "%s: %08x\n", name_of(tensor), bits);
    }
    if (!lines.size)
        return cache;
    add_cached_lines(&all, cache.size ? cache : (Bytes){header, strlen(header)}, names);
    text_append(&all, lines.data, lines.size);
    return (Bytes){all.data, all.size};
}

kiln_engine **build_int8_engine(const Build *build) {
    const kiln_trt_calibrator *calibrator = build->calibrator;
    Bytes cache = {0};
    if (calibrator)
        cache.data = calibrator->read_cache(calibrator->user, &cache.size);
    cache.size = cache.data ? cache.size : 0;
    kiln_engine **calibrated = calibrator && !cache.size ? calibrate(build) : NULL;
    if (calibrated) {
        // A network that has its own Q/DQ layers is not calibrated, and has no cache.
        const char *text;
        kiln_status_free(kiln_engine_calibration_cache(*calibrated, &text));
        cache = (Bytes){text, text ? strlen(text) : 0};
        if (text)
            calibrator->write_cache(calibrator->user, cache.data, cache.size);
    }
    const Bytes ranges = with_own_ranges(build->network, cache);
    if (calibrated && ranges.data == cache.data)
        return calibrated;
    if (ranges.size)
        require_success(kiln_options_set_calibration_cache(build->options, ranges.data, ranges.size));
    return build_engine(build);
}
