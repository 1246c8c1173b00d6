// kiln compare
#include "cli/commands/commands.h"
#include "cli/console.h"
#include "cli/engines.h"
#include "cli/formats/npy.h"
#include "cli/inputs.h"
#include "cli/pictures.h"
#include "cli/samples.h"
#include "cli/state.h"

#include <kiln/precision.h>
#include <stdio.h>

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
    for (int i = 0; i < arrays.count && reference; i++)
        if (has_further_batches(&arrays.items[i]))
            die("--reference is for one batch, and %s holds more", arrays.items[i].origin);
    for (int i = 0; i < saved.count; i++)
        PUSH(arrays, saved.items[i]);
    const Tensors state = given_state(arguments, interface);
    for (Tensor *tensor = state.items; tensor < state.items + state.count; tensor++) {
        tensor->data = tensor->data ? tensor->data : ALLOCATE(char, tensor_size(tensor));
        PUSH(arrays, *tensor);
    }
    return arrays;
}

typedef struct {
    double tolerance;
    bool as_json, has_passed;
} Verdict;

static const char *figure(double value) { return isfinite(value) ? formatted("%.3g", value) : "not finite"; }

static void print_table(const kiln_comparison *report, double tolerance) {
    printf("%10s %13s %13s  %-9s %s\n", "error", "largest error", "largest value", "type", "layer");
    for (int i = 0; i < report->layer_count; i++) {
        const kiln_deviation *layer = report->layers[i];
        printf("%10s %13s %13s  %-9s %s (%s)\n", figure(layer->error), figure(layer->largest_error),
               figure(layer->largest_value), kiln_dtype_name(layer->dtype), printable(layer->name),
               printable(layer->op_type));
    }
    printf("\n");
    for (int i = 0; i < report->output_count; i++)
        printf("Output %s: relative error %s, largest error %s\n", printable(report->outputs[i]->name),
               figure(report->outputs[i]->error), figure(report->outputs[i]->largest_error));
    if (report->first_overflow)
        printf("The first layer to overflow is %s\n", printable(report->first_overflow));
    if (report->first_divergence)
        printf("The first layer to diverge is %s\n", printable(report->first_divergence));
    printf("%s the tolerance of %g\n", report->passed ? "PASSED: within" : "FAILED: beyond", tolerance);
}

static int print_report(void *user, const kiln_comparison *report) {
    Verdict *verdict = user;
    clear_progress();
    if (verdict->as_json)
        printf("%s\n", report->json);
    else
        print_table(report, verdict->tolerance);
    verdict->has_passed = report->passed;
    return 0;
}

static void compare(const Arguments *arguments) {
    Verdict verdict = {flag_number(arguments, "--tolerance", 0, DEFAULT_TOLERANCE), flag_value(arguments, "--json")};
    if (flag_value(arguments, "--calibration"))
        die_of_usage("compare calibrates on its own inputs; to keep the two apart, give --calibration-cache");
    kiln_options *options = options_from_flags(arguments);
    const char *model = source_path(arguments);
    kiln_engine *interface = open_interface(model, options);
    Tensors arrays = read_samples(arguments, interface);
    set_samples(options, arguments, interface, (Datasets){&arrays, 1});

    kiln_status status = kiln_compare_into(model, options, verdict.tolerance, print_report, &verdict);
    clear_progress();
    check(status);
    finish(verdict.has_passed ? EXIT_SUCCESS : EXIT_FAILURE);
}

const Command compare_command = {"compare",
                                 "MODEL",
                                 "Show the error of each output and layer against float32",
                                 {input_flags, flags, picture_flags, engine_flags},
                                 compare};
