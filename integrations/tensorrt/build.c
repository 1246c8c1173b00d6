// From a network and its configuration to Kiln's options, and an engine.
#include "build.h"

#include "base/dtype.h"
#include "engine.h"
#include "weight_names.h"

static void set_option(const Build *build, const char *name, const char *value) {
    require_success(kiln_options_set(build->options, name, value));
}

// ---- The graph ----

static void finish_graph(Network *network) {
    if (!network->outputs.count)
        fail(KILN_BAD_MODEL, "the network has no outputs: parse a model into it, or mark one");
    // Weights are read now, as TensorRT reads them, and may have changed since a shape was asked for.
    network_touch_layers(network);
    // The bodies of a parsed node may read tensors that are not among its inputs.
    for (int i = 0; i < network->layers.count; i++)
        if (network->layers.items[i]->node)
            layer_update(network->layers.items[i]);
    kiln_value **outputs = NEW_ARRAY(arena_scratch(), kiln_value *, network->outputs.count);
    for (int i = 0; i < network->outputs.count; i++) {
        if (network->outputs.items[i]->producer)
            layer_update(network->outputs.items[i]->producer);
        outputs[i] = network->outputs.items[i]->value;
    }
    require_success(kiln_graph_set_outputs(graph_of(network), network->outputs.count, outputs));
}

// ---- What an engine remembers ----

static void forget_notes(Network *network) {
    for (int i = 0; i < network->notes.count; i++)
        require_success(kiln_network_set_metadata(network->onnx, network->notes.items[i], ""));
    network->notes.count = 0;
}

static void note(Network *network, const char *property, const char *tensor, int index, Value value) {
    Arena *arena = network->object.arena;
    const char *key = engine_note_key(arena, property, tensor, index);
    VEC_PUSH(arena, &network->notes, key);
    require_success(kiln_network_set_metadata(network->onnx, key, engine_note_text(arena, &value)));
}

// ---- Inputs and outputs ----

// Without strong typing, TensorRT passes a layer's narrow floats out as float32 unless the output is given its type.
// Its parser gives a model's outputs theirs.
static kiln_dtype edge_type(Tensor *tensor, kiln_dtype own) {
    if (is_set(tensor, "dtype") || own == KILN_FLOAT64 || own == KILN_INT64)
        return dtype_from_trt(int_of(tensor, "dtype"));
    const bool is_weak = tensor->producer && !tensor->producer->node && !(tensor->network->flags & STRONGLY_TYPED);
    return is_weak && (own == KILN_FLOAT16 || own == KILN_BFLOAT16) ? KILN_FLOAT32 : own;
}

static void set_edge(const Build *build, Tensor *tensor) {
    enum { LINEAR = 1 };
    const char *name = name_of(tensor);
    if (!(int_of(tensor, "allowed_formats") & LINEAR))
        fail(KILN_UNSUPPORTED, "\"%s\" must allow TensorFormat LINEAR: inputs and outputs are dense and row-major",
             name);
    if (int_of(tensor, "broadcast_across_batch"))
        fail(KILN_UNSUPPORTED, "\"%s\": Kiln does not support broadcast_across_batch", name);
    if (int_of(tensor, "location"))
        note(build->network, "tensor_location", name, 0, int_value(1));
    const kiln_dtype own = tensor_own_dtype(tensor), asked = edge_type(tensor, own);
    if (asked == KILN_INT8 && (dtype_is_float(own) || is_set(tensor, "dynamic_range")))
        fail(KILN_UNSUPPORTED, "\"%s\" cannot be passed as scaled int8; quantize it in the network", name);
    if (asked == KILN_INT4 || asked == KILN_FLOAT4_E2M1)
        fail(KILN_UNSUPPORTED, "\"%s\" is %s, which an input or output cannot be", name, kiln_dtype_name(asked));
    if (asked != own)
        require_success(kiln_options_set_type(build->options, name, asked));
}

static void set_implicit_profile(const Build *build) {
    const int64_t most = max_i64(int_of(build->config, "max_batch_size"), 1);
    note(build->network, "max_batch_size", NULL, 0, int_value(most));
    if (config_profile(build->config, 0))
        fail(KILN_INVALID_ARGUMENT, "a network with an implicit batch takes no optimization profile");
    for (int i = 0; i < build->network->inputs.count; i++) {
        const kiln_tensor_info *info = tensor_info(build->network->inputs.items[i]);
        Value least = dims_value(info->rank, info->shape), largest = least;
        least.dims[0] = 1;
        largest.dims[0] = most;
        require_success(
            kiln_options_set_shape(build->options, 0, info->name, info->rank, least.dims, largest.dims, largest.dims));
    }
}

static void set_profile(const Build *build, const Object *profile, int number) {
    for (const Entry *entry = profile->entries.items; entry < profile->entries.items + profile->entries.count;
         entry++) {
        const char *property = entry->slot.property->name, *input = entry->slot.key;
        if (!strcmp(property, shape_properties[USUAL]) && entry->value.kind)
            require_success(kiln_options_set_shape(build->options, number, input, (int)entry->value.count,
                                                   profile_item(profile, shape_properties[LEAST], input).dims,
                                                   entry->value.dims,
                                                   profile_item(profile, shape_properties[MOST], input).dims));
    }
    for (int i = 0; i < build->network->inputs.count; i++) {
        Tensor *input = build->network->inputs.items[i];
        const char *name = name_of(input);
        // An input that has bounds on its values is a shape tensor, which TensorRT takes from host memory.
        for (int j = 0; j < SELECTORS && profile_item(profile, values_properties[j], name).kind; j++) {
            note(build->network, values_properties[j], name, number, profile_item(profile, values_properties[j], name));
            note(build->network, "tensor_location", name, 0, int_value(1));
        }
        // Kiln has no profile without shapes.
        const Value shape = value_of(input, "shape");
        if (!profile_item(profile, shape_properties[USUAL], name).kind && !is_dynamic(shape))
            require_success(kiln_options_set_shape(build->options, number, name, (int)shape.count, shape.dims,
                                                   shape.dims, shape.dims));
    }
}

// ---- Precision ----

static const char *precision_name(kiln_dtype dtype) {
    switch (dtype) {
    case KILN_FLOAT32: return "fp32";
    case KILN_FLOAT16: return "fp16";
    case KILN_BFLOAT16: return "bf16";
    case KILN_INT8: return "int8";
    case KILN_FLOAT8_E4M3FN: return "fp8";
    default: return NULL;
    }
}

// A layer's outputs have its precision, so the type of its output counts unless it has one.
static void set_layer_precision(const Build *build, Layer *layer) {
    const Value stated = value_of(layer, "precision");
    const char *precision = precision_name(stated.kind ? dtype_from_trt(stated.integer) : layer_output_type(layer, 0));
    if (!precision || layer->checked != build->network->edits)
        return;
    // The nodes of another opset than the model's are functions.
    const bool is_nested = !layer->node && kiln_network_opset(build->network->onnx) != LAYER_OPSET;
    char *rule = arena_format(arena_scratch(), "%s%s=%s", name_of(layer), is_nested ? "/*" : "", precision);
    for (char *comma = strchr(rule, ','); comma; comma = strchr(comma, ','))
        *comma = '*';
    set_option(build, "layer-precision", rule);
}

static void check_parsed_output_types(const Layer *layer) {
    for (int i = 0; layer->node && i < layer->outputs.count; i++) {
        const kiln_dtype asked = layer_output_type(layer, i);
        if (asked && !precision_name(asked) && asked != tensor_info(layer->outputs.items[i])->dtype)
            fail(KILN_UNSUPPORTED, "layer \"%s\" was parsed, so its output cannot become %s; add a cast layer",
                 name_of(layer), kiln_dtype_name(asked));
    }
}

// FP8 and the other quantized flags only permit what Q/DQ layers ask for, which Kiln does in any case.
static kiln_engine **build_with_precision(const Build *build) {
    Object *config = build->config;
    const bool is_free = !(build->network->flags & STRONGLY_TYPED);
    const char *floats = is_free && has_flag(config, FLAG_FP16)   ? "fp16"
                         : is_free && has_flag(config, FLAG_BF16) ? "bf16"
                         : has_flag(config, FLAG_TF32)            ? "tf32"
                                                                  : "fp32";
    const bool is_constrained = has_flag(config, FLAG_OBEY_PRECISION_CONSTRAINTS) ||
                                has_flag(config, FLAG_PREFER_PRECISION_CONSTRAINTS) ||
                                has_flag(config, KILN_TRT_STRICT_TYPES);
    for (int i = 0; i < build->network->layers.count; i++) {
        check_parsed_output_types(build->network->layers.items[i]);
        if (is_constrained)
            set_layer_precision(build, build->network->layers.items[i]);
    }
    if (!is_free || !has_flag(config, FLAG_INT8)) {
        set_option(build, "precision", floats);
        return build_engine(build);
    }
    set_option(build, "precision", "int8");
    set_option(build, "unquantized-precision", floats);
    // A program that measures what INT8 costs in accuracy must get INT8, on whichever GPU it runs.
    set_option(build, "disable", "fp16-fallback");
    return build_int8_engine(build);
}

// ---- Progress ----

typedef struct {
    const kiln_trt_monitor *monitor;
    char phase[64]; // empty before the first
    int64_t done, total;
} Progress;

static void finish_phase(void *argument) {
    const Progress *progress = argument;
    if (*progress->phase)
        progress->monitor->phase_finish(progress->monitor->user, progress->phase);
}

static int report_progress(void *argument, const char *phase, int64_t done, int64_t total) {
    Progress *progress = argument;
    const kiln_trt_monitor *monitor = progress->monitor;
    total = min_i64(max_i64(total, 1), INT32_MAX);
    done = min_i64(max_i64(done, 1), total);
    if (strncmp(phase, progress->phase, sizeof progress->phase - 1) != 0 || total != progress->total ||
        done < progress->done) {
        finish_phase(progress);
        *progress = (Progress){monitor, .total = total};
        strncat(progress->phase, phase, sizeof progress->phase - 1);
        monitor->phase_start(monitor->user, progress->phase, (int)total);
    }
    const bool is_new = done > progress->done;
    progress->done = done;
    return is_new && !monitor->step_complete(monitor->user, progress->phase, (int)done - 1);
}

static void watch(const Build *build, const kiln_trt_monitor *monitor) {
    Arena *arena = arena_scratch();
    Progress *progress = arena_copy(arena, &(Progress){monitor}, sizeof *progress);
    arena_defer(arena, finish_phase, progress);
    kiln_options_set_progress(build->options, report_progress, progress);
}

// ---- Building ----

// The first of the pools. The others are a DLA's, or limit what only a build uses.
static void set_workspace(const Build *build) {
    const uint64_t unlimited = (uint64_t)1 << 50, limit = (uint64_t)int_of(build->config, "memory_pool_limit");
    if (is_set(build->config, "memory_pool_limit"))
        set_option(build, "workspace",
                   arena_format(arena_scratch(), "%llu", (unsigned long long)(limit < unlimited ? limit : unlimited)));
}

kiln_engine **build_engine(const Build *build) {
    kiln_engine **engine = engine_place();
    require_success(kiln_network_build(build->network->onnx, build->options, engine));
    return engine;
}

static Object *run_build(Network *network, Object *config, const kiln_trt_calibrator *calibrator,
                         const kiln_trt_monitor *monitor) {
    static const char *const remembered[] = {"profiling_verbosity", "tactic_sources", "hardware_compatibility_level"};
    const Build build = {network, config, calibrator, options_with(&network->log, int_of(config, "max_threads"))};
    config_check(config, &network->log);
    // Only TensorRT 8 has a maximum batch size, and there a network without flags has an implicit batch.
    if (int_of(config, "max_batch_size") > 0 && !config_profile(config, 0) && network_may_be_implicit(network))
        network_make_implicit(network);
    const bool *is_sized = outputs_sized_by_shape_inputs(network, config_profile(config, 0));
    finish_graph(network);

    forget_notes(network);
    for (int i = 0; i < network->outputs.count; i++)
        if (is_sized[i])
            note(network, "sized_by_shape_inputs", name_of(network->outputs.items[i]), 0, int_value(1));
    if (is_set(network, "name"))
        note(network, "name", NULL, 0, value_of(network, "name"));
    for (int i = 0; i < COUNT(remembered); i++)
        if (is_set(config, remembered[i]))
            note(network, remembered[i], NULL, 0, value_of(config, remembered[i]));
    for (int i = 0; i < network->tensors.count; i++)
        if (network->tensors.items[i]->is_input || network->tensors.items[i]->is_output)
            set_edge(&build, network->tensors.items[i]);
    if (network->is_implicit)
        set_implicit_profile(&build);
    for (int i = 0; config_profile(config, i); i++)
        set_profile(&build, config_profile(config, i), i);
    set_workspace(&build);
    if (has_flag(config, FLAG_REFIT) || has_flag(config, FLAG_REFIT_IDENTICAL) ||
        has_flag(config, FLAG_REFIT_INDIVIDUAL)) {
        set_option(&build, "refittable", "1");
        note(network, WEIGHT_NAMES_NOTE, NULL, 0, text_value(weight_names_write(network)));
    }
    if (monitor)
        watch(&build, monitor);
    return engine_wrap(build_with_precision(&build), &network->log);
}

kiln_status kiln_trt_build(kiln_trt_object *network, kiln_trt_object *config, const kiln_trt_calibrator *calibrator,
                           const kiln_trt_monitor *monitor, kiln_trt_object **engine) {
    *engine = NULL;
    RETURN_CAUGHT(*engine = run_build(object_as(network, &network_class), object_as(config, &config_class), calibrator,
                                      monitor));
}
