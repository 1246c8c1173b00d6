// kiln refit
#include "cli/commands/commands.h"
#include "cli/console.h"
#include "cli/engines.h"
#include "cli/formats/npy.h"
#include "cli/formats/zip.h"
#include "cli/ledger.h"
#include "cli/pictures.h"

#include <kiln/refit.h>
#include <stdio.h>

static const Flag flags[] = {
    {"-o --output", "FILE", "the engine file to write"},
    {"--device", "auto|cpu|cuda[:N]", "where the engine runs; auto takes a GPU if there is one"},
    {"--arch", "sm_NN", "the absent GPU that the engine was built for"},
    {"--threads", "N", "CPU threads; by default, as many as the process may use"},
    {"--plugins", "LIBRARY", "load custom operators; repeatable"},
    {"--exact", NULL, "fail rather than tune or compile any layer again"},
    {"-v --verbose", NULL, "log each layer"},
    {0},
};

// These are for the new weights, not for loading the old engine.
static const Flag precision_flags[] = {
    {"--calibration", "DATA", "sample inputs, for new ranges in int8 and fp8, for overflow and for --max-error"},
    {"--calibration-method", "METHOD", "mse (the default), minmax, entropy or percentile[:P]"},
    {"--calibration-cache", "FILE", "a TensorRT calibration cache, instead of samples"},
    {"--max-error", "E", "widen layers until each output is within this relative L2 error"},
    {"--layer-precision", "PATTERN=TYPE", "another precision for the ONNX nodes whose names match"},
    {0},
};

static kiln_engine *load(const Arguments *arguments) {
    Arguments own = {0};
    for (int i = 0; i < arguments->flags.count; i++)
        if (find_flag(flags, arguments->flags.items[i].flag))
            PUSH(own.flags, arguments->flags.items[i]);
    return open_engine(arguments->operands.items[0], options_from_flags(&own));
}

// NumPy saves a type that it lacks, such as bfloat16, as raw bytes.
static kiln_dtype type_of(const Tensor *array, const kiln_engine *engine) {
    const kiln_tensor_info *weight;
    for (int i = 0; !array->dtype && (weight = kiln_engine_weight(engine, i)); i++)
        if (equal(weight->name, array->name) && numpy_lacks(weight->dtype))
            return weight->dtype;
    return array->dtype;
}

static kiln_status refit_from_arrays(const kiln_engine *engine, Tensors arrays, const kiln_options *options,
                                     kiln_engine **refitted) {
    kiln_tensor *weights = ALLOCATE(kiln_tensor, arrays.count);
    for (int i = 0; i < arrays.count; i++) {
        const Tensor *array = &arrays.items[i];
        weights[i] = (kiln_tensor){array->name, type_of(array, engine), array->shape.rank, array->shape.sizes,
                                   array->data, tensor_size(array)};
    }
    return kiln_engine_refit(engine, weights, arrays.count, options, refitted);
}

static void refit(const Arguments *arguments) {
    if (arguments->operands.count != 2)
        die_of_usage("give an engine, and then an ONNX model or an .npz file with its new weights");
    const char *output = flag_value(arguments, "--output"), *weights = arguments->operands.items[1];
    if (!output)
        die_of_usage("the engine file must be named: -o FILE");
    ledger_add_output_flags(arguments, "--output");
    ledger_add_input(weights, "the weights");
    add_input_files(arguments);

    const double began = now_ms();
    const kiln_engine *engine = load(arguments);
    kiln_options *options = options_from_flags(arguments);
    if (flag_value(arguments, "--calibration"))
        set_calibration_data(options, arguments, engine);
    kiln_engine **refitted = ALLOCATE(kiln_engine *, 1);
    const Bytes file = read_file(weights);
    kiln_status status = is_zip(file) ? refit_from_arrays(engine, read_npz(file, weights), options, refitted)
                                      : kiln_engine_refit_from_model(engine, weights, options, refitted);
    clear_progress();
    check(status);
    check(kiln_engine_save(*refitted, output));
    printf("Refitted %s for %s in %.2f s\n", printable(output), describe(*refitted)->description,
           (now_ms() - began) / 1e3);
}

const Command refit_command = {"refit",
                               "ENGINE WEIGHTS -o ENGINE",
                               "Give an engine new weights, from a model with the same graph or an .npz file",
                               {flags, precision_flags, picture_flags},
                               refit};
