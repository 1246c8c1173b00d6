// kiln inspect
#include "cli/commands/commands.h"
#include "cli/console.h"
#include "cli/engines.h"
#include "cli/inputs.h"
#include "cli/layers.h"

#include <stdio.h>
#include <string.h>

static const Flag flags[] = {
    {"--json", NULL, "print the whole description as JSON"},
    {"--html", "FILE", "write a page with the graph and each layer's time, which takes a run"},
    {0},
};

static const char *sizes_text(const Json *sizes) {
    Shape shape = {0};
    FOR_EACH_MEMBER (size, sizes)
        shape.sizes[shape.rank++] = (int64_t)size->number;
    return shape_text(shape);
}

static void print_profiles(const Json *profiles) {
    for (int i = 0; i < profiles->members.count; i++)
        FOR_EACH_MEMBER (input, json_get(profiles->members.items[i], "inputs")) {
            const char *min = sizes_text(json_get(input, "min")), *max = sizes_text(json_get(input, "max"));
            if (profiles->members.count > 1 || !equal(min, max))
                printf("Profile %d  %s: %s to %s, tuned for %s\n", i, printable(input->key), min, max,
                       sizes_text(json_get(input, "opt")));
        }
}

static void print_summary(const Json *description) {
    const Json *memory = json_get(description, "memory");
    printf("Device     %s (%s)\n", json_text(description, "device"), json_text(description, "description"));
    printf("Precision  %s\n", json_text(json_get(description, "options"), "precision"));
    FOR_EACH_MEMBER (input, json_get(description, "inputs"))
        printf("Input      %s: %s\n", printable(json_text(input, "name")), type_text(input));
    FOR_EACH_MEMBER (output, json_get(description, "outputs"))
        printf("Output     %s: %s\n", printable(json_text(output, "name")), type_text(output));
    print_profiles(json_get(description, "profiles"));
    printf("Memory     %s of weights, %s of activations\n\n",
           size_text((uint64_t)json_number(memory, "weight_bytes")).text,
           size_text((uint64_t)json_number(memory, "activation_bytes")).text);
    print_layers(description, NULL);
}

// An engine for an absent GPU cannot run, and random values may not suit a model. Either still gets its page.
static const Series *try_timing(const Arguments *arguments, kiln_engine *engine) {
    if (flag_value(arguments, "--arch"))
        return NULL;
    Session session = open_session(engine, inputs_from_flags(arguments, engine));
    allow_overflow(&session);
    check(bind_buffer_set(&session, new_buffer_set(&session)));
    kiln_status status = kiln_context_run(session.context);
    if (!status)
        return time_layers(&session);
    warn("the page shows the times from tuning, since the run failed: %s", kiln_status_message(status));
    kiln_status_free(status);
    return NULL;
}

static void inspect(const Arguments *arguments) {
    const char *page = flag_value(arguments, "--html"), *json;
    ledger_add_output_flags(arguments, "--html");
    kiln_engine *engine = engine_from_flags(arguments);
    if (page)
        write_page(page, basename(arguments->operands.items[0]), engine, try_timing(arguments, engine));
    check(kiln_engine_describe(engine, &json));
    if (flag_value(arguments, "--json"))
        printf("%s\n", json);
    else if (!page)
        print_summary(json_parse(json));
}

const Command inspect_command = {"inspect",
                                 "ENGINE",
                                 "Show an engine's inputs, outputs, memory and layers",
                                 {flags, input_flags, engine_flags},
                                 inspect};
