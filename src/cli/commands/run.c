// kiln run
#include "cli/commands/commands.h"
#include "cli/console.h"
#include "cli/engines.h"
#include "cli/formats/npy.h"
#include "cli/inputs.h"
#include "cli/session.h"

#include <stdio.h>

enum { MOST_VALUES_SHOWN = 16 };

static const Flag flags[] = {
    {"-o --output", "FILE.npz", "save the outputs"},
    {"--check", NULL, "poison and fence every buffer, and name the layer at fault"},
    {"--time-limit", "SECONDS", "fail if the run takes longer"},
    {0},
};

static void print_output(const Tensor *tensor) {
    printf("%s: %s %s [", printable(tensor->name), kiln_dtype_name(tensor->dtype), host_shape_text(tensor->shape));
    size_t count = element_count(tensor->shape);
    for (size_t i = 0; i < count && i < MOST_VALUES_SHOWN; i++)
        printf("%s%.*Lg", i ? " " : "", dtype_is_float(tensor->dtype) ? 6 : 20, tensor_element(tensor, i));
    printf("%s]\n", count > MOST_VALUES_SHOWN ? " ..." : "");
}

static void run(const Arguments *arguments) {
    const char *output = flag_value(arguments, "--output");
    double time_limit = flag_number(arguments, "--time-limit", 0, 0);
    ledger_add_output_flags(arguments, "--output");
    kiln_engine *engine = engine_from_flags(arguments);
    if (!has_input_files(arguments) && kiln_engine_input_count(engine) > 0)
        warn("no inputs were given, so random values are used");
    Session session = open_session(engine, inputs_from_flags(arguments, engine));
    if (flag_value(arguments, "--check"))
        check(kiln_context_set(session.context, "check", "1"));
    if (time_limit > 0)
        check(kiln_context_set(session.context, "time-limit", flag_value(arguments, "--time-limit")));
    check(kiln_context_run(session.context));
    Tensors outputs = read_outputs(&session);
    if (output)
        write_tensors(output, outputs);
    for (int i = 0; i < outputs.count; i++)
        print_output(&outputs.items[i]);
}

const Command run_command = {"run",
                             "ENGINE",
                             "Run an engine or a model once, and print or save its outputs",
                             {input_flags, flags, engine_flags},
                             run};
