// kiln compare
#include "cli/commands/commands.h"
#include "cli/console.h"
#include "cli/engines.h"
#include "cli/formats/npy.h"
#include "cli/inputs.h"
#include "cli/samples.h"

#include <kiln/precision.h>
#include <stdio.h>
#include <stdlib.h>

static const double DEFAULT_TOLERANCE = 1e-2;

static const Flag flags[] = {
    {"--reference", "FILE.npz", "saved outputs or inner tensors, to stand for the float32 values"},
    {"--tolerance", "E", "the relative L2 error that an output may have (0.01)"},
    {"--json", NULL, "print JSON"},
    {0},
};

static Tensors read_samples(const Arguments *arguments, const kiln_engine *interface) {
    const char *reference = flag_value(arguments, "--reference");
    if (!has_input_files(arguments) && reference)
        die_of_usage("--reference needs the inputs that it was made from: --inputs FILE.npz");
    if (!has_input_files(arguments))
        warn("no inputs were given, so random values are used; real ones show the errors that matter");
    Tensors arrays = inputs_from_flags(arguments, interface),
            saved = reference ? read_npz(read_file(reference), reference) : (Tensors){0};
    for (int i = 0; i < saved.count; i++)
        PUSH(arrays, saved.items[i]);
    return arrays;
}

static int append(void *pieces, const void *data, size_t size) {
    PUSH(*(Words *)pieces, copy_text(data, (const char *)data + size));
    return 0;
}

static const char *figure(const Json *row, const char *key) {
    return *json_text(row, key) ? formatted("%.3g", json_number(row, key)) : "not finite";
}

static void print_report(const Json *report) {
    printf("%10s %13s %13s  %-9s %s\n", "error", "largest error", "largest value", "type", "layer");
    FOR_EACH_MEMBER (layer, json_get(report, "layers"))
        printf("%10s %13s %13s  %-9s %s (%s)\n", figure(layer, "error"), figure(layer, "largest_error"),
               figure(layer, "largest_value"), json_text(layer, "dtype"), printable(json_text(layer, "name")),
               printable(json_text(layer, "op_type")));
    printf("\n");
    FOR_EACH_MEMBER (output, json_get(report, "outputs"))
        printf("Output %s: relative error %s, largest error %s\n", printable(json_text(output, "name")),
               figure(output, "error"), figure(output, "largest_error"));
    if (*json_text(report, "first_overflow"))
        printf("The first layer to overflow is %s\n", printable(json_text(report, "first_overflow")));
    if (*json_text(report, "first_divergence"))
        printf("The first layer to diverge is %s\n", printable(json_text(report, "first_divergence")));
    printf("%s the tolerance of %g\n", equal(json_text(report, "passed"), "true") ? "PASSED: within" : "FAILED: beyond",
           json_number(report, "tolerance"));
}

static void compare(const Arguments *arguments) {
    double tolerance = flag_number(arguments, "--tolerance", 0, DEFAULT_TOLERANCE);
    if (flag_value(arguments, "--calibration"))
        die_of_usage("compare calibrates on its own inputs; to keep the two apart, give --calibration-cache");
    kiln_options *options = options_from_flags(arguments);
    const char *model = source_path(arguments);
    kiln_engine *interface = open_interface(model, options);
    Tensors arrays = read_samples(arguments, interface);
    set_samples(options, arguments, interface, (Datasets){&arrays, 1});

    Words pieces = {0};
    kiln_status status = kiln_compare(model, options, tolerance, append, &pieces);
    clear_progress();
    check(status);
    const Json *report = json_parse(join(pieces, ""));
    if (flag_value(arguments, "--json"))
        printf("%s\n", join(pieces, ""));
    else
        print_report(report);
    finish(equal(json_text(report, "passed"), "true") ? EXIT_SUCCESS : EXIT_FAILURE);
}

const Command compare_command = {"compare",
                                 "MODEL",
                                 "Show the error of each output and layer against float32",
                                 {input_flags, flags, engine_flags},
                                 compare};
