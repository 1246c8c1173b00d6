#include "cli/engines.h"

#include "cli/console.h"
#include "cli/files.h"
#include "cli/ledger.h"
#include "cli/process.h"
#include "cli/samples.h"

#include <dirent.h>
#include <errno.h>
#include <kiln/precision.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

const Flag engine_flags[] = {
    {"--device", "auto|cpu|cuda[:N]", "where to run; auto takes a GPU if there is one"},
    {"--precision", "TYPE", "fp32 (the default), tf32, fp16, bf16, int8 or fp8"},
    {"--unquantized-precision", "TYPE", "for what int8 and fp8 leave in floating point; fp16 by default"},
    {"--weights", "int4|int8", "round the weights of products to this type, in blocks of 32"},
    {"--refittable", NULL, "let `kiln refit` replace the weights"},
    {"--shape", "NAME=MIN:OPT:MAX", "an input's range of shapes, or its one shape, such as x=1x3x224x224"},
    {"--profile", NULL, "the --shape flags after this make a further profile"},
    {"--type", "NAME=TYPE", "another type for an input or output, such as x=uint8"},
    {"--state", "INPUT=OUTPUT", "keep an output as the next run's input, such as 'past_key_values.*=present.*'"},
    {"--calibration", "DATA", "sample inputs (.npz, or a folder of pictures), for int8, fp8 and --max-error"},
    {"--calibration-method", "METHOD", "mse (the default), minmax, entropy or percentile[:P]"},
    {"--calibration-cache", "FILE", "a TensorRT calibration cache, instead of samples"},
    {"--max-error", "E", "widen layers until each output is within this relative L2 error"},
    {"--layer-precision", "PATTERN=TYPE", "the precision of the ONNX nodes whose names match, such as '*norm*=fp32'"},
    {"--threads", "N", "CPU threads; by default, as many as the process may use"},
    {"--workspace", "SIZE", "the most scratch memory for one layer, such as 4G"},
    {"--arch", "sm_NN", "build for a GPU that is absent"},
    {"--plugins", "LIBRARY", "load custom operators; repeatable"},
    {"--disable", "NAME,...", "leave out these passes and tactics"},
    {"--exact", NULL, "fail rather than tune or compile a saved engine again"},
    {"--tf-inputs", "NAME,...", "a frozen TensorFlow graph's inputs"},
    {"--tf-outputs", "NAME,...", "a frozen TensorFlow graph's outputs"},
    {"--channels-first", "NAME,...", "take these TensorFlow inputs as NCHW"},
    {"-v --verbose", NULL, "log each layer, the tactics tried and their times"},
    {0},
};

kiln_options *new_options(bool verbose) {
    kiln_options **options = ALLOCATE(kiln_options *, 1);
    check(kiln_options_create(options));
    attach_console(*options, verbose);
    return *options;
}

static int add_library(struct dl_phdr_info *library, size_t size, void *paths) {
    (void)size;
    PUSH(*(Words *)paths, library->dlpi_name);
    return 0;
}

void load_plugins(kiln_options *options, Words libraries) {
    for (int i = 0; i < libraries.count; i++)
        check(kiln_options_set(options, "plugin", libraries.items[i]));
    // Only the loader knows where it found a plugin, and the libraries that this needs.
    Words loaded = {0};
    dl_iterate_phdr(add_library, &loaded);
    for (int i = 0; i < loaded.count; i++)
        ledger_add_input(loaded.items[i], "a plugin or library");
}

void set_calibration_cache(kiln_options *options, const char *path) {
    ledger_add_input(path, "the calibration cache");
    Bytes file = read_file(path);
    kiln_status status = kiln_options_set_calibration_cache(options, file.data, file.size);
    if (status)
        die("%s: %s", path, kiln_status_message(status));
}

void set_shape_range(kiln_options *options, int profile, const char *input, HostShape min, HostShape opt,
                     HostShape max) {
    if (min.rank != opt.rank || opt.rank != max.rank)
        die_of_usage("the min, opt and max shapes of input \"%s\" differ in rank: %s, %s and %s", input,
                     host_shape_text(min), host_shape_text(opt), host_shape_text(max));
    check(kiln_options_set_shape(options, profile, input, opt.rank, min.sizes, opt.sizes, max.sizes));
}

static void set_shape(kiln_options *options, int profile, const char *text) {
    Named named = parse_named(text, '=', "--shape");
    Words range = split(named.value, ":");
    if (range.count == 2 || range.count > 3)
        die_of_usage("--shape takes NAME=SHAPE or NAME=MIN:OPT:MAX, not \"%s\"", text);
    HostShape shapes[3];
    for (int i = 0; i < COUNT(shapes); i++)
        shapes[i] = parse_shape(range.count == 3 ? range.items[i] : named.value, "--shape");
    set_shape_range(options, profile, named.name, shapes[0], shapes[1], shapes[2]);
}

void set_from_flag(kiln_options *options, const char *flag, const char *name, const char *value) {
    kiln_status status = kiln_options_set(options, name, value);
    if (kiln_status_code(status) == KILN_INVALID_ARGUMENT)
        die_of_usage("%s: %s", flag, kiln_status_message(status));
    check(status);
}

kiln_options *options_from_flags(const Arguments *arguments) {
    Words same_in_library = split("--device --precision --unquantized-precision --threads --workspace --arch "
                                  "--calibration-method --max-error --layer-precision --weights --state",
                                  " ");
    kiln_options *options = new_options(flag_value(arguments, "--verbose"));
    load_plugins(options, flag_values(arguments, "--plugins"));
    int profile = 0;
    bool profile_has_shapes = false;
    for (int i = 0; i < arguments->flags.count; i++) {
        const char *flag = arguments->flags.items[i].flag, *value = arguments->flags.items[i].value;
        if (find_word(same_in_library, flag) >= 0) {
            set_from_flag(options, flag, flag + strlen("--"), value);
        } else if (equal(flag, "--disable")) {
            set_from_flag(options, flag, "disable", join(flag_values(arguments, flag), ","));
        } else if (equal(flag, "--calibration-cache")) {
            set_calibration_cache(options, value);
        } else if (equal(flag, "--exact") || equal(flag, "--refittable")) {
            set_from_flag(options, flag, flag + strlen("--"), "1");
        } else if (equal(flag, "--type")) {
            Named named = parse_named(value, '=', flag);
            check(kiln_options_set_type(options, named.name, parse_dtype(named.value, flag)));
        } else if (equal(flag, "--shape")) {
            set_shape(options, profile, value);
            profile_has_shapes = true;
        } else if (equal(flag, "--profile")) {
            profile += profile_has_shapes;
            profile_has_shapes = false;
        }
    }
    return options;
}

// A frozen graph starts with the tag of its first node, and an ONNX model with that of its IR version.
static bool is_tensorflow(const char *path) {
    enum { NODE_TAG = 0x0a };
    if (access(formatted("%s/saved_model.pb", path), F_OK) == 0)
        return true;
    Bytes file = ends_with(path, ".pb") ? read_file(path) : (Bytes){0};
    return file.size && *(const char *)file.data == NODE_TAG;
}

static void add_saved_model(const char *folder) {
    ledger_add_input(formatted("%s/saved_model.pb", folder), "the model");
    struct dirent **entries;
    int count = scandir(formatted("%s/variables", folder), &entries, NULL, NULL);
    for (int i = 0; i < count; i++) {
        const char *path = formatted("%s/variables/%s", folder, entries[i]->d_name);
        free(entries[i]);
        ledger_add_input(path, "the model's data");
    }
    if (count >= 0)
        free((void *)entries);
}

const char *source_path(const Arguments *arguments) {
    const char *path = only_operand(arguments, "a model or an engine");
    ledger_add_input(path, "the model");
    Words words = {0};
    PUSH(words, "convert-tensorflow");
    Words passed_on = split("--tf-inputs --tf-outputs --channels-first", " ");
    for (int i = 0; i < passed_on.count; i++)
        if (flag_value(arguments, passed_on.items[i]))
            PUSH(words, formatted("%s=%s", passed_on.items[i], join(flag_values(arguments, passed_on.items[i]), ",")));
    if (words.count == 1 && !is_tensorflow(path))
        return path;
    add_saved_model(path);
    // A file without a name leaves nothing behind, however the command ends.
    int converted = memfd_create("model.onnx", 0);
    if (converted < 0)
        die("cannot make a file for the converted model: %s", strerror(errno));
    const char *converted_path = formatted("/proc/self/fd/%d", converted);
    PUSH(words, "--");
    PUSH(words, path);
    PUSH(words, converted_path);
    run_python(words, "tensorflow");
    return converted_path;
}

kiln_engine *open_engine(const char *path, const kiln_options *options) {
    ledger_add_input(path, "the model");
    kiln_engine **engine = ALLOCATE(kiln_engine *, 1);
    kiln_status status = kiln_engine_load(path, options, engine);
    clear_progress();
    // A faulted device is lost to this process. The cache now bars the candidate that did it.
    if (kiln_status_code(status) == KILN_DEVICE_FAULT && strstr(kiln_status_message(status), "will be skipped")) {
        warn("%s\nStarting the build again.", kiln_status_message(status));
        restart();
    }
    check(status);
    for (int i = 0; kiln_engine_source_path(*engine, i); i++)
        ledger_add_input(formatted("%s", kiln_engine_source_path(*engine, i)),
                         i ? "the model's external data" : "the model");
    return *engine;
}

void add_input_files(const Arguments *arguments) {
    for (int i = 0; i < arguments->flags.count; i++) {
        const char *flag = arguments->flags.items[i].flag, *value = arguments->flags.items[i].value;
        if (equal(flag, "--input"))
            ledger_add_input(strchr(value, '=') ? strchr(value, '=') + 1 : value, "an input");
        else if (equal(flag, "--inputs") || equal(flag, "--load-state"))
            ledger_add_input(value, "an input");
        else if (equal(flag, "--calibration"))
            ledger_add_input(value, "the calibration data");
    }
}

void set_calibration_data(kiln_options *options, const Arguments *arguments, const kiln_engine *interface) {
    Words files = flag_values(arguments, "--calibration");
    Datasets datasets = {0};
    for (int i = 0; i < files.count; i++)
        PUSH(datasets, read_dataset(files.items[i], arguments, interface));
    set_samples(options, arguments, interface, datasets);
}

kiln_engine *engine_from_flags(const Arguments *arguments) {
    return engine_with_options(arguments, options_from_flags(arguments));
}

kiln_engine *engine_with_options(const Arguments *arguments, kiln_options *options) {
    add_input_files(arguments);
    const char *path = source_path(arguments);
    if (flag_value(arguments, "--calibration")) {
        set_calibration_data(options, arguments, open_interface(path, options));
    } else if (ledger_replaces_raw_data()) {
        // Only reading the model tells which files its external data is in.
        kiln_engine_destroy(open_interface(path, options));
    }
    return open_engine(path, options);
}

kiln_engine *open_interface(const char *path, kiln_options *options) {
    check(kiln_options_set(options, "interface-only", "1"));
    kiln_engine *interface = open_engine(path, options);
    check(kiln_options_set(options, "interface-only", "0"));
    return interface;
}

const kiln_engine_info *describe(const kiln_engine *engine) {
    const kiln_engine_info *info;
    check(kiln_engine_inspect(engine, &info));
    return info;
}

Words input_names(const kiln_engine *engine) {
    Words names = {0};
    for (int i = 0; i < kiln_engine_input_count(engine); i++)
        PUSH(names, kiln_engine_input(engine, i)->name);
    return names;
}

const kiln_tensor_info *expect_input(const kiln_engine *engine, const char *name) {
    Words names = input_names(engine);
    if (find_word(names, name) >= 0)
        return kiln_engine_input(engine, find_word(names, name));
    const char *hint = suggestion(name, names);
    die("there is no input \"%s\"%s", name, *hint ? hint : formatted("; the inputs are: %s", join(names, ", ")));
}
