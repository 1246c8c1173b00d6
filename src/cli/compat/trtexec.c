// kiln trtexec: the flags of TensorRT's trtexec, versions 7 to 11.
#include "cli/compat/trtexec.h"

#include "cli/commands/commands.h"
#include "cli/compat/tensorrt_flags.h"
#include "cli/console.h"
#include "cli/engines.h"
#include "cli/files.h"
#include "cli/inputs.h"
#include "cli/ledger.h"
#include "cli/process.h"

#include <stdio.h>
#include <time.h>

enum { MEBIBYTE = 1 << 20 };

static const Flag flags[] = {
    {"--onnx", "FILE", "the model to build"},
    {"--loadEngine", "FILE", "a saved engine, instead"},
    {"--saveEngine", "FILE", "where to save the engine"},
    {"--minShapes", "NAME:SHAPE,...", "the smallest shapes of the inputs"},
    {"--optShapes", "NAME:SHAPE,...", "the shapes to tune for"},
    {"--maxShapes", "NAME:SHAPE,...", "the largest shapes"},
    {"--profile", "N", "the shape flags after this belong to profile N"},
    {"--workspace", "MIB", "the most scratch memory for one layer"},
    {"--memPoolSize", "workspace:MIB", "the same"},
    {"--noTF32", NULL, "true float32"},
    {"--fp16", NULL, "compute in float16"},
    {"--bf16", NULL, "compute in bfloat16"},
    {"--fp8", NULL, "compute in float8 where the model's Q/DQ nodes say so"},
    {"--int8", NULL, "compute in int8; without scales, for timing only"},
    {"--best", NULL, "--int8 and --fp16"},
    {"--stronglyTyped", NULL, "keep the model's own types"},
    {"--refit", NULL, "let the weights be replaced"},
    {"--calib", "FILE", "a calibration cache"},
    {"--precisionConstraints", "none|prefer|obey", "whether --layerPrecisions applies"},
    {"--layerPrecisions", "LAYER:TYPE,...", "the precision of layers, by ONNX name; a name may hold *"},
    {"--inputIOFormats", "TYPE:chw,...", "the types of the inputs"},
    {"--outputIOFormats", "TYPE:chw,...", "the types of the outputs"},
    {"--staticPlugins --dynamicPlugins --plugins", "LIBRARY", "load custom operators, written for Kiln"},
    {"--device", "N", "the GPU to use"},
    {"--buildOnly --skipInference", NULL, "stop after the build"},
    {"--shapes", "NAME:SHAPE,...", "the shapes to run"},
    {"--useProfile", "N", "run the shapes that this profile was tuned for"},
    {"--loadInputs", "NAME:FILE,...", "inputs, from raw or .npy files; by default, random values"},
    {"--verbose", NULL, "log each layer and the tactics tried"},
    {"--batch", "N"},
    // Kiln always does what these ask for.
    {"--explicitBatch --explicitPrecision --useCudaGraph --separateProfileRun --includeDataTransfers --directIO "
     "--versionCompatible --vc --int4"},
    {0},
};

// Leaving these out changes no result.
static const Flag ignored_flags[] = {
    {"--tacticSources --timingCacheFile --noBuilderCache --builderOptimizationLevel --avgTiming --minTiming --nvtxMode "
     "--maxBatch --excludeLeanRuntime --allowGPUFallback --safe --allowWeightStreaming --noCompilationCache "
     "--heuristic --useDLACore --maxAuxStreams --preview --hardwareCompatibilityLevel --markDebug --maxTactics "
     "--minShapesCalib --optShapesCalib --maxShapesCalib --calibProfile --streams --infStreams --useSpinWait "
     "--noSpinWait --noCudaGraph --threads --exposeDMA --useManagedMemory --weightStreamingBudget --tempdir "
     "--tempfileControls --persistentCacheRatio --allocationStrategy --tilingOptimizationLevel --monitorMemory "
     "--dumpOptimizationProfile --dumpRefit --consistency --restricted --useRuntime --layerDeviceTypes "
     "--setPluginsToSerialize --ignoreParsedPluginLibs --pluginInstanceNorm --errorOnTimingCacheMiss --strictTypes"},
    {"--sparsity", "MODE"},
    {0},
};

static const Flag refused_flags[] = {
    {"--uff --uffInput --uffNHWC"},
    {"--deploy --model --output"},
    {"--loadRefOutputs --accuracyThreshold --accuracyAlgorithm --atol --rtol"},
    {"--layerOutputTypes"},
    {"--stripWeights --stripAllWeights --weightless"},
    {0},
};
static const char *const refusals[] = {
    "UFF files cannot be read. Use the .pb that the UFF file came from: "
    "kiln build model.pb --tf-inputs NAMES --tf-outputs NAMES -o model.engine",
    "Caffe models cannot be read; convert the model to ONNX",
    "to check outputs against saved ones, use kiln compare --reference",
    "a layer's outputs have its precision; use --layerPrecisions",
    "an engine always holds its weights",
};

// ---- The log ----

static void print_line(FILE *file, char level, const char *message) {
    char stamp[sizeof "MM/DD/YYYY-HH:MM:SS"];
    struct tm local;
    (void)strftime(stamp, sizeof stamp, "%m/%d/%Y-%H:%M:%S", localtime_r(&(time_t){time(NULL)}, &local));
    (void)fprintf(file, "[%s] [%c] %s\n", stamp, level, message);
    (void)fflush(file);
}

static void print_log(kiln_log_level level, const char *message) {
    print_line(level <= KILN_LOG_WARNING ? stderr : stdout, "EWIV"[level], message);
}

void say(const char *pattern, ...) {
    Text line = text_create(command_arena);
    va_list arguments;
    va_start(arguments, pattern);
    text_vformat(&line, pattern, arguments);
    va_end(arguments);
    print_log(KILN_LOG_INFO, printable(line.data));
}

static void print_verdict(const char *verdict) {
    printf("&&&& %s TensorRT.trtexec [Kiln v%s] # %s\n", verdict, kiln_version(), printable(join(command_line(), " ")));
}

static void finish_with_verdict(int status) {
    print_verdict(status == EXIT_SUCCESS ? "PASSED" : "FAILED");
    exit(status == EXIT_SUCCESS ? EXIT_SUCCESS : EXIT_FAILURE);
}

static void begin(Words words) {
    (void)words;
    print_verdict("RUNNING");
    set_voice((Voice){print_log, finish_with_verdict});
}

// ---- Building ----

static void screen_flags(const Arguments *arguments) {
    if (arguments->operands.count)
        die("Unknown option: %s; a value follows its flag after =, as in --onnx=FILE", arguments->operands.items[0]);
    screen_tensorrt_flags(arguments, ignored_flags, refused_flags, refusals);
    if (flag_integer(arguments, "--batch", 1, 1) != 1)
        die("--batch is for implicit batches, which ONNX does not have; use --shapes");
    if (find_word(flag_values(arguments, "--sparsity"), "force") >= 0)
        die("--sparsity=force would overwrite the weights, which Kiln does not do");
}

static Words list_items(const Arguments *arguments, const char *flag) {
    return split(join(flag_values(arguments, flag), ","), ",");
}

static const char *path_of(const Arguments *arguments, const char *flag) {
    const char *path = flag_value(arguments, flag), *home = getenv("HOME");
    return path && home && starts_with(path, "~/") ? formatted("%s%s", home, path + 1) : path;
}

static NamedShapes run_shapes(const Arguments *arguments) {
    NamedShapes shapes = {0};
    add_named_shapes(&shapes, list_items(arguments, "--shapes"), "--shapes");
    return shapes;
}

static void set_profiles(kiln_options *options, const Arguments *arguments, const kiln_engine *interface) {
    int numbered = flag_values(arguments, "--profile").count, count = numbered ? numbered : 1, current = 0;
    ProfileRequest *requests = ALLOCATE(ProfileRequest, count);
    for (int i = 0; i < arguments->flags.count; i++) {
        const char *flag = arguments->flags.items[i].flag, *value = arguments->flags.items[i].value;
        if (equal(flag, "--profile") && (current = parse_integer(value, flag, 0)) >= count)
            die("--profile=%d: the profiles must be numbered from 0, without gaps", current);
        if (equal(flag, "--minShapes"))
            add_named_shapes(&requests[current].min, split(value, ","), flag);
        else if (equal(flag, "--optShapes"))
            add_named_shapes(&requests[current].opt, split(value, ","), flag);
        else if (equal(flag, "--maxShapes"))
            add_named_shapes(&requests[current].max, split(value, ","), flag);
    }
    for (int profile = 0; profile < count; profile++)
        set_profile(options, interface, profile, requests[profile], run_shapes(arguments));
}

static void set_precision(kiln_options *options, const Arguments *arguments) {
    const char *plain = flag_value(arguments, "--noTF32") ? "fp32" : "tf32";
    const char *constraints = flag_value(arguments, "--precisionConstraints");
    const bool keeps_types = flag_value(arguments, "--stronglyTyped");
    const Words narrowing = split("--int8 --best --fp16 --bf16", " ");
    for (int i = 0; keeps_types && i < narrowing.count; i++)
        if (flag_value(arguments, narrowing.items[i]))
            warn("%s is ignored, since --stronglyTyped keeps the model's own types", narrowing.items[i]);
    const bool is_int8 = set_tensorrt_precision(options, keeps_types ? &(Arguments){0} : arguments, plain);
    if (flag_value(arguments, "--calib"))
        set_calibration_cache(options, path_of(arguments, "--calib"));
    else if (is_int8)
        check(kiln_options_set(options, "calibration-method", "placeholder"));

    Words layers = list_items(arguments, "--layerPrecisions");
    if (layers.count && (!constraints || equal(constraints, "none")))
        warn("--layerPrecisions is ignored without --precisionConstraints=prefer or obey");
    else
        set_layer_precisions(options, layers, "--layerPrecisions");
}

static void set_formats(kiln_options *options, const Arguments *arguments, const kiln_engine *interface, bool inputs) {
    const char *flag = inputs ? "--inputIOFormats" : "--outputIOFormats";
    Words formats = list_items(arguments, flag);
    int count = (inputs ? kiln_engine_input_count : kiln_engine_output_count)(interface);
    if (formats.count > 1 && formats.count != count)
        die("%s has %d entries; it needs 1, or one for each of the %d tensors", flag, formats.count, count);
    for (int i = 0; formats.count && i < count; i++) {
        const kiln_tensor_info *tensor = (inputs ? kiln_engine_input : kiln_engine_output)(interface, i);
        const char *text = formats.items[i % formats.count], *colon = strchr(text, ':');
        if (find_word(split(colon ? colon + 1 : text, "+"), "chw") < 0)
            die("%s=%s: inputs and outputs are always dense and row-major, which is chw", flag, text);
        kiln_dtype dtype = colon ? parse_dtype(copy_text(text, colon), flag) : tensor->dtype;
        if (dtype == KILN_INT8 && dtype_is_float(tensor->dtype))
            die("%s=%s: \"%s\" cannot be passed as scaled int8; quantize it in the model", flag, text, tensor->name);
        if (dtype != tensor->dtype)
            check(kiln_options_set_type(options, tensor->name, dtype));
    }
}

static kiln_engine *make_engine(const Arguments *arguments) {
    const char *saved = path_of(arguments, "--loadEngine"), *model = path_of(arguments, "--onnx");
    if (!saved && !model)
        die("Model missing or format not recognized; give --onnx=FILE or --loadEngine=FILE");
    kiln_options *options = new_options(flag_value(arguments, "--verbose"));
    if (flag_value(arguments, "--device"))
        check(kiln_options_set(options, "device", formatted("cuda:%d", flag_integer(arguments, "--device", 0, 0))));
    load_plugins(options, flag_values(arguments, "--plugins"));
    double began = now_ms();
    if (!saved) {
        kiln_engine *interface = open_interface(model, options);
        set_profiles(options, arguments, interface);
        set_formats(options, arguments, interface, true);
        set_formats(options, arguments, interface, false);
        set_workspace(options, flag_value(arguments, "--workspace"), list_items(arguments, "--memPoolSize"), MEBIBYTE);
        set_precision(options, arguments);
        if (flag_value(arguments, "--refit"))
            check(kiln_options_set(options, "refittable", "1"));
        kiln_engine_destroy(interface);
    }
    kiln_engine *engine = open_engine(saved ? saved : model, options);
    say("Selected Device: %s", describe(engine)->description);
    say("Engine %s in %g sec.", saved ? "loaded" : "built", (now_ms() - began) / 1e3);
    return engine;
}

// ---- Running ----

static Tensors make_inputs(const Arguments *arguments, const kiln_engine *engine) {
    NamedShapes shapes = run_shapes(arguments);
    expect_inputs(engine, shapes);
    Words files = list_items(arguments, "--loadInputs");
    Tensors inputs = {0};
    for (int i = 0; i < kiln_engine_input_count(engine); i++) {
        const kiln_tensor_info *input = kiln_engine_input(engine, i);
        const HostShape *given = find_shape(shapes, input->name);
        HostShape shape = given ? *given : usual_shape(engine, flag_integer(arguments, "--useProfile", 0, 0), input);
        const char *path = NULL;
        for (int j = 0; j < files.count; j++) {
            Named file = parse_named(files.items[j], ':', "--loadInputs");
            if (!strchr(file.name, '*'))
                expect_input(engine, file.name);
            if (equal(file.name, input->name) || (!path && matches_wildcard(file.name, input->name)))
                path = file.value;
        }
        say("Using %s for input %s", path ? formatted("values loaded from %s", path) : "random values", input->name);
        PUSH(inputs, path ? read_input(path, input, shape) : random_tensor(input, shape));
        say("Input binding for %s with dimensions %s is created.", input->name, host_shape_text(inputs.items[i].shape));
    }
    return inputs;
}

static void trtexec(const Arguments *arguments) {
    screen_flags(arguments);
    const char *output = path_of(arguments, "--saveEngine");
    Words inputs = list_items(arguments, "--loadInputs");
    for (int i = 0; i < inputs.count; i++)
        ledger_add_input(parse_named(inputs.items[i], ':', "--loadInputs").value, "an input");
    ledger_add_input(path_of(arguments, "--onnx"), "the model");
    ledger_add_input(path_of(arguments, "--calib"), "the calibration cache");
    ledger_add_output(output);
    ledger_add_output_flags(arguments, "--exportOutput --exportProfile --exportTimes --exportLayerInfo");
    kiln_engine *engine = make_engine(arguments);
    if (output)
        check(kiln_engine_save(engine, output));
    report_layer_info(arguments, engine);
    if (flag_value(arguments, "--skipInference")) {
        say("Skipped inference phase since --skipInference is added.");
        return;
    }
    Session session = open_session(engine, make_inputs(arguments, engine));
    if (!flag_value(arguments, "--loadInputs"))
        allow_overflow(&session);
    time_and_report(arguments, &session);
}

const Command trtexec_command = {"trtexec",
                                 "--onnx=FILE",
                                 "Build and time an engine, with the flags and the report of TensorRT's trtexec",
                                 {flags, trtexec_report_flags, ignored_flags, refused_flags},
                                 trtexec,
                                 .begin = begin,
                                 .values_follow_equals = true};
