// kiln inspect
#include "cli/commands/commands.h"
#include "cli/console.h"
#include "cli/engines.h"
#include "cli/inputs.h"
#include "cli/layers.h"
#include "cli/pictures.h"
#include "cli/state.h"

#include <kiln/state.h>
#include <stdio.h>

static const Flag flags[] = {
    {"--json", NULL, "print the whole description as JSON"},
    {"--html", "FILE", "write a page with the graph and each layer's time, which takes a run"},
    {0},
};

static void print_profile(const kiln_engine *engine, int profile, const kiln_tensor_info *input) {
    HostShape min = {input->rank}, opt = min, max = min;
    check(kiln_engine_profile(engine, profile, input->name, min.sizes, opt.sizes, max.sizes));
    if (kiln_engine_profile_count(engine) > 1 || !equal(host_shape_text(min), host_shape_text(max)))
        printf("Profile %d  %s: %s to %s, tuned for %s\n", profile, printable(input->name), host_shape_text(min),
               host_shape_text(max), host_shape_text(opt));
}

static void print_summary(const kiln_engine *engine) {
    const kiln_engine_info *info = describe(engine);
    const kiln_tensor_info *tensor;
    printf("Device     %s (%s)\nPrecision  %s\n", printable(info->device), printable(info->description),
           printable(info->precision));
    for (int i = 0; (tensor = kiln_engine_input(engine, i)); i++)
        printf("Input      %s: %s\n", printable(tensor->name), type_text(tensor));
    for (int i = 0; (tensor = kiln_engine_output(engine, i)); i++)
        printf("Output     %s: %s\n", printable(tensor->name), type_text(tensor));
    for (int i = 0; (tensor = kiln_engine_state(engine, i)); i++)
        printf("State      %s: %s\n", printable(tensor->name), type_text(tensor));
    for (int profile = 0; profile < kiln_engine_profile_count(engine); profile++)
        for (int i = 0; (tensor = kiln_engine_input(engine, i)); i++)
            print_profile(engine, profile, tensor);
    printf("Memory     %s of weights, %s of activations\n\n", size_text((uint64_t)info->weight_bytes).text,
           size_text((uint64_t)info->activation_bytes).text);
    print_layers(info, NULL);
}

// An engine for an absent GPU cannot run, and random values may not suit a model. Either still gets its page.
static const Series *try_timing(const Arguments *arguments, kiln_engine *engine) {
    if (flag_value(arguments, "--arch"))
        return NULL;
    Session session = open_session(engine, inputs_from_flags(arguments, engine));
    const Tensors state = state_from_flags(arguments, engine);
    set_state(&session, state);
    allow_overflow(&session);
    check(bind_buffer_set(&session, new_buffer_set(&session)));
    kiln_status status = kiln_context_run(session.context);
    if (!status) {
        set_state(&session, state);
        return time_layers(&session);
    }
    warn("the page shows the times from tuning, since the run failed: %s", kiln_status_message(status));
    kiln_status_free(status);
    return NULL;
}

// The saved engine as it runs here, or NULL if it would have to be tuned again for that.
static kiln_engine *load_unchanged(const Arguments *arguments, const kiln_engine_info *info) {
    kiln_options *options = options_from_flags(arguments);
    kiln_engine **engine = ALLOCATE(kiln_engine *, 1);
    check(kiln_options_set(options, "exact", "1"));
    check(kiln_options_set(options, "device", equal(info->device, "cpu") ? "cpu" : "cuda"));
    kiln_status status = kiln_engine_load(arguments->operands.items[0], options, engine);
    clear_progress();
    if (status)
        warn("the page shows the times from tuning, since the engine cannot run here as it was built, for %s",
             info->description);
    kiln_status_free(status);
    return *engine;
}

static void inspect(const Arguments *arguments) {
    const char *page = flag_value(arguments, "--html"), *json;
    ledger_add_output_flags(arguments, "--html");
    kiln_options *options = options_from_flags(arguments);
    if (!flag_value(arguments, "--device") && !flag_value(arguments, "--arch") && !flag_value(arguments, "--exact"))
        check(kiln_options_set(options, "as-built", "1"));
    kiln_engine *engine = engine_with_options(arguments, options);
    if (page) {
        kiln_engine *runnable = describe(engine)->is_as_built ? load_unchanged(arguments, describe(engine)) : engine;
        write_page(page, basename(arguments->operands.items[0]), runnable ? runnable : engine,
                   runnable ? try_timing(arguments, runnable) : NULL);
    }
    check(kiln_engine_describe(engine, &json));
    if (flag_value(arguments, "--json"))
        printf("%s\n", json);
    else if (!page)
        print_summary(engine);
}

const Command inspect_command = {"inspect",
                                 "ENGINE",
                                 "Show an engine's inputs, outputs, memory and layers",
                                 {flags, input_flags, picture_flags, engine_flags},
                                 inspect};
