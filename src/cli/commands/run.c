// kiln run
#include "cli/commands/commands.h"
#include "cli/console.h"
#include "cli/engines.h"
#include "cli/formats/npy.h"
#include "cli/inputs.h"
#include "cli/pictures.h"
#include "cli/state.h"

#include <stdio.h>

enum { MOST_VALUES_SHOWN = 16 };

static const Flag flags[] = {
    {"-o --output", "FILE.npz", "save the outputs"},
    {"--save-state", "FILE.npz", "save the state that the run leaves"},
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

static void print_batch(const Session *session, Tensors outputs) {
    for (int i = 0; i < session->inputs.count; i++) {
        Words paths = picture_paths(&session->inputs.items[i]);
        if (paths.count)
            printf("%s\n", printable(join(paths, ", ")));
    }
    for (int i = 0; i < outputs.count; i++)
        print_output(&outputs.items[i]);
}

// One output of all the batches, end to end on its first axis. Scalars make a vector.
static Tensor join_batches(const Tensors *batches, int count, int output) {
    const Tensor *first = &batches[0].items[output];
    HostShape shape = first->shape;
    shape.rank = (int)max_i64(shape.rank, 1);
    shape.sizes[0] = 0;
    for (int i = 0; i < count; i++) {
        const HostShape *own = &batches[i].items[output].shape;
        if (memcmp(own->sizes + 1, shape.sizes + 1, (size_t)(shape.rank - 1) * sizeof *shape.sizes) != 0)
            die("output \"%s\" is %s in one batch and %s in another, which one array cannot hold; run those apart",
                first->name, host_shape_text(first->shape), host_shape_text(*own));
        shape.sizes[0] += own->rank ? own->sizes[0] : 1;
    }
    Tensor whole = new_tensor(first->name, first->dtype, shape);
    char *end = whole.data;
    for (int i = 0; i < count; i++)
        end = mempcpy(end, batches[i].items[output].data, tensor_size(&batches[i].items[output]));
    return whole;
}

// A folder of pictures may take many runs.
static void run_batches(const Session *session, const char *path) {
    VEC(Tensors) batches = {0};
    do {
        bind_inputs(session);
        check(kiln_context_run(session->context));
        PUSH(batches, read_outputs(session));
        print_batch(session, batches.items[batches.count - 1]);
    } while (next_pictures(session->inputs));
    Tensors outputs = batches.items[0];
    for (int i = 0; i < outputs.count && path && batches.count > 1; i++)
        outputs.items[i] = join_batches(batches.items, batches.count, i);
    if (path)
        write_tensors(path, outputs);
}

static void run(const Arguments *arguments) {
    const char *output = flag_value(arguments, "--output");
    double time_limit = flag_number(arguments, "--time-limit", 0, 0);
    ledger_add_output_flags(arguments, "--output --save-state");
    kiln_engine *engine = engine_from_flags(arguments);
    if (!has_input_files(arguments) && kiln_engine_input_count(engine) > 0)
        warn("no inputs were given, so random values are used");
    Session session = open_session(engine, inputs_from_flags(arguments, engine));
    if (flag_value(arguments, "--check"))
        check(kiln_context_set(session.context, "check", "1"));
    if (time_limit > 0)
        check(kiln_context_set(session.context, "time-limit", flag_value(arguments, "--time-limit")));
    set_state(&session, state_from_flags(arguments, engine));
    run_batches(&session, output);
    if (flag_value(arguments, "--save-state"))
        write_tensors(flag_value(arguments, "--save-state"), read_state(&session));
}

const Command run_command = {"run",
                             "ENGINE",
                             "Run an engine or a model once, and print or save its outputs",
                             {input_flags, flags, picture_flags, engine_flags},
                             run};
