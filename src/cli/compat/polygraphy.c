// kiln polygraphy convert: the build options of NVIDIA's Polygraphy.
#include "cli/commands/commands.h"
#include "cli/compat/tensorrt_flags.h"
#include "cli/console.h"
#include "cli/engines.h"
#include "cli/ledger.h"

static const Flag flags[] = {
    {"-o --output", "FILE", "the engine file to write"},
    {"--trt-min-shapes", "NAME:[SHAPE]...", "the smallest shapes of the inputs; once for each profile"},
    {"--trt-opt-shapes", "NAME:[SHAPE]...", "the shapes to tune for"},
    {"--trt-max-shapes", "NAME:[SHAPE]...", "the largest shapes"},
    {"--inputs --model-input-shapes --input-shapes", "NAME:[SHAPE]...", "one shape for each input"},
    {"--tf32", NULL, "compute in TF32"},
    {"--fp16", NULL, "compute in float16"},
    {"--bf16", NULL, "compute in bfloat16"},
    {"--fp8", NULL, "compute in float8 where the model's Q/DQ nodes say so"},
    {"--int8", NULL, "compute in int8"},
    {"--strongly-typed", NULL, "keep the model's own types"},
    {"--calibration-cache", "FILE", "scales for int8"},
    {"--layer-precisions", "LAYER:TYPE...", "the precision of layers, by ONNX name"},
    {"--tensor-datatypes --tensor-dtypes", "NAME:TYPE...", "other types for inputs and outputs"},
    {"--refittable", NULL, "let the weights be replaced"},
    {"--workspace", "BYTES", "the most scratch memory for one layer, such as 4G"},
    {"--memory-pool-limit --pool-limit", "workspace:BYTES...", "the same"},
    {"--plugins", "LIBRARY...", "load custom operators, written for Kiln"},
    {"-vv -vvv -v --verbose", NULL, "log each layer and the tactics tried"},
    {"--convert-to", "trt"},
    // Kiln needs no telling.
    {"--model-type --precision-constraints", "WORD"},
    {"-q --quiet --silent --version-compatible --direct-io --obey-precision-constraints --fold-constants"},
    {0},
};

// Leaving these out changes no result.
static const Flag ignored_flags[] = {
    {"--load-timing-cache --save-timing-cache --timing-cache --builder-optimization-level --calib-base-cls "
     "--calibration-base-class --hardware-compatibility-level --max-aux-streams --profiling-verbosity --seed "
     "--iterations --iters --log-file",
     "VALUE"},
    {"--tactic-sources --preview-features --val-range --onnx-flags", "VALUE..."},
    {"--sparse-weights --use-dla --allow-gpu-fallback --exclude-lean-runtime --weight-streaming"},
    {0},
};

static const Flag refused_flags[] = {
    {"--data-loader-script --load-inputs", "FILE..."},
    {"--fp-to-fp16"},
    {"--trt-outputs --onnx-outputs", "NAME..."},
    {0},
};
static const char *const refusals[] = {
    "to calibrate, save the batches with numpy.savez and use kiln build --calibration",
    "Kiln writes no ONNX models; --fp16 gives an engine in half precision",
    "an engine has the model's own outputs; to see inner tensors, use kiln compare",
};

static Words list_items(const Arguments *arguments, const char *flag) {
    return split(join(flag_values(arguments, flag), "\n"), "\n");
}

static void set_profiles(kiln_options *options, const Arguments *arguments, const kiln_engine *interface) {
    static const char *const names[] = {"--trt-min-shapes", "--trt-opt-shapes", "--trt-max-shapes"};
    NamedShapes fallback = {0};
    add_named_shapes(&fallback, list_items(arguments, "--input-shapes"), "--input-shapes");
    for (int profile = 0;; profile++) {
        NamedShapes shapes[COUNT(names)] = {0};
        for (int i = 0; i < COUNT(names); i++) {
            Words given = flag_values(arguments, names[i]);
            if (profile < given.count)
                add_named_shapes(&shapes[i], split(given.items[profile], "\n"), names[i]);
        }
        if (profile > 0 && !shapes[0].count && !shapes[1].count && !shapes[2].count)
            return;
        set_profile(options, interface, profile, (ProfileRequest){shapes[0], shapes[1], shapes[2]}, fallback);
    }
}

static void set_types(kiln_options *options, const Arguments *arguments) {
    set_tensorrt_precision(options, flag_value(arguments, "--strongly-typed") ? &(Arguments){0} : arguments,
                           flag_value(arguments, "--tf32") ? "tf32" : "fp32");
    if (flag_value(arguments, "--calibration-cache"))
        set_calibration_cache(options, flag_value(arguments, "--calibration-cache"));
    set_layer_precisions(options, list_items(arguments, "--layer-precisions"), "--layer-precisions");
    Words tensors = list_items(arguments, "--tensor-dtypes");
    for (int i = 0; i < tensors.count; i++) {
        Named tensor = parse_named(tensors.items[i], ':', "--tensor-dtypes");
        check(kiln_options_set_type(options, tensor.name, parse_dtype(tensor.value, "--tensor-dtypes")));
    }
}

static void expect_convert(Words words) {
    if (!words.count || !equal(words.items[0], "convert"))
        die_of_usage("of Polygraphy's tools Kiln has only convert; in place of run and debug precision there is kiln "
                     "compare, and in place of inspect, kiln inspect");
}

static void convert(const Arguments *arguments) {
    Arguments rest = {.operands = {arguments->operands.items + 1, arguments->operands.count - 1}};
    const char *model = only_operand(&rest, "a model"), *output = flag_value(arguments, "--output");
    const char *target = flag_value(arguments, "--convert-to");
    if (!output)
        die_of_usage("the engine file must be named: -o FILE");
    if (target ? !equal(target, "trt") : ends_with(output, ".onnx"))
        die("Kiln converts only to engines");
    screen_tensorrt_flags(arguments, ignored_flags, refused_flags, refusals);
    ledger_add_output(output);

    kiln_options *options = new_options(flag_value(arguments, "--verbose"));
    load_plugins(options, list_items(arguments, "--plugins"));
    set_workspace(options, flag_value(arguments, "--workspace"), list_items(arguments, "--pool-limit"), 1);
    if (flag_value(arguments, "--refittable"))
        check(kiln_options_set(options, "refittable", "1"));
    set_types(options, arguments);
    kiln_engine *interface = open_interface(model, options);
    set_profiles(options, arguments, interface);
    kiln_engine_destroy(interface);
    check(kiln_engine_save(open_engine(model, options), output));
}

const Command polygraphy_command = {"polygraphy",
                                    "convert MODEL -o ENGINE",
                                    "Build an engine, with the options of Polygraphy's convert",
                                    {flags, ignored_flags, refused_flags},
                                    convert,
                                    expect_convert};
