// kiln bench
#include "base/json.h"
#include "cli/commands/commands.h"
#include "cli/console.h"
#include "cli/engines.h"
#include "cli/formats/npy.h"
#include "cli/inputs.h"
#include "cli/layers.h"
#include "cli/pictures.h"
#include "cli/state.h"

#include <stdio.h>

enum {
    RUNS_PER_GROUP = 10,
    SLOW_RUN_MS = 100, // beyond this, a run is a group by itself
    WARM_UP_GROUPS = 5,
    WARM_UP_MS = 500,
    GROUPS = 20,
    FEWEST_GROUPS = 3, // once PATIENCE_MS has passed
    PATIENCE_MS = 5000,
};
static const double DEFAULT_SECONDS = 0.2;

static const Flag flags[] = {
    {"--duration", "SECONDS", "time it for at least this long (0.2)"},
    {"--rotate", "N", "take turns among N sets of input and output buffers"},
    {"--layers", NULL, "time each layer too"},
    {"--trace", "FILE.json", "write the layers' times as a Chrome trace"},
    {"--json", NULL, "print JSON"},
    {"-o --output", "FILE.npz", "save the outputs of the last timed run"},
    {0},
};

typedef struct {
    Session session;
    Tensors state; // that every timed run starts from
    VEC(BufferSet) sets;
    int turn, runs_per_group;
} Bench;

static kiln_status bind_next_set(void *user) {
    Bench *bench = user;
    bench->turn = (bench->turn + 1) % bench->sets.count;
    return bind_buffer_set(&bench->session, bench->sets.items[bench->turn]);
}

static double time_group(Bench *bench, int runs) {
    double milliseconds;
    check(kiln_context_time(bench->session.context, runs, bench->sets.count > 1 ? bind_next_set : NULL, bench,
                            &milliseconds));
    return milliseconds;
}

static Series time_groups(Bench *bench, double least_ms) {
    check(bind_next_set(bench));
    double began = now_ms();
    check(kiln_context_run(bench->session.context));
    set_state(&bench->session, bench->state);
    bench->runs_per_group = time_group(bench, 1) > SLOW_RUN_MS ? 1 : RUNS_PER_GROUP;
    for (int i = 0; i < WARM_UP_GROUPS && now_ms() - began < WARM_UP_MS; i++)
        time_group(bench, bench->runs_per_group);
    Series samples = {0};
    began = now_ms();
    while (now_ms() - began < least_ms || samples.count < (now_ms() - began < PATIENCE_MS ? GROUPS : FEWEST_GROUPS))
        PUSH(samples, time_group(bench, bench->runs_per_group));
    return samples;
}

static void print_json(const Bench *bench, const kiln_engine_info *info, Series samples, const Series *layer_times) {
    Statistics times = statistics(samples);
    Text json = text_create(command_arena);
    json_open(&json, NULL, '{');
    json_put_number(&json, "median_ms", times.median);
    json_put_number(&json, "min_ms", times.min);
    json_put_number(&json, "mean_ms", times.mean);
    json_put_number(&json, "max_ms", times.max);
    json_put_integer(&json, "groups", samples.count);
    json_put_integer(&json, "runs_per_group", bench->runs_per_group);
    json_put_integer(&json, "buffer_sets", bench->sets.count);
    json_put_string(&json, "device", kiln_engine_device(bench->session.engine));
    json_put_string(&json, "description", info->description);
    json_put_string(&json, "precision", info->precision);
    json_put_decimal(&json, "build_seconds", info->build_seconds);
    json_put_integer(&json, "weight_bytes", info->weight_bytes);
    json_put_integer(&json, "activation_bytes", info->activation_bytes);
    json_put_integer(&json, "live_peak_bytes", info->live_peak_bytes);
    if (layer_times) {
        json_open(&json, "layers", '[');
        for (int i = 0; i < info->layer_count; i++) {
            json_open(&json, NULL, '{');
            json_put_string(&json, "name", info->layers[i]->name);
            json_put_string(&json, "operators", operators_text(info->layers[i]));
            json_put_string(&json, "tactic", info->layers[i]->tactic);
            json_put_string(&json, "config", info->layers[i]->config);
            json_put_number(&json, "median_ms", statistics(layer_times[i]).median);
            json_close(&json, '}');
        }
        json_close(&json, ']');
    }
    json_close(&json, '}');
    printf("%s\n", json.data);
}

static void print_text(const Bench *bench, const kiln_engine_info *info, Series samples, const Series *layer_times) {
    if (layer_times) {
        print_layers(info, layer_times);
        printf("\n");
    }
    Statistics times = statistics(samples);
    printf("%.4g ms a run on %s (median of %d groups of %d; %.4g to %.4g ms)\n", times.median, info->description,
           samples.count, bench->runs_per_group, times.min, times.max);
}

static void bench(const Arguments *arguments) {
    const char *trace = flag_value(arguments, "--trace"), *output = flag_value(arguments, "--output");
    bool shows_layers = flag_value(arguments, "--layers");
    int set_count = flag_integer(arguments, "--rotate", 1, 1);
    double seconds = flag_number(arguments, "--duration", 0, DEFAULT_SECONDS);
    ledger_add_output_flags(arguments, "--trace --output");
    kiln_engine *engine = engine_from_flags(arguments);

    Bench bench = {open_session(engine, inputs_from_flags(arguments, engine)), state_from_flags(arguments, engine)};
    set_state(&bench.session, bench.state);
    if (!has_input_files(arguments))
        allow_overflow(&bench.session);
    while (bench.sets.count < set_count)
        PUSH(bench.sets, new_buffer_set(&bench.session));
    Series samples = time_groups(&bench, seconds * 1e3);
    if (output)
        write_tensors(output, read_outputs(&bench.session));

    const kiln_engine_info *info = describe(engine);
    const Series *layer_times = shows_layers || trace ? time_layers(&bench.session) : NULL;
    if (trace)
        write_trace(trace, info, layer_times);
    (flag_value(arguments, "--json") ? print_json : print_text)(&bench, info, samples,
                                                                shows_layers ? layer_times : NULL);
}

const Command bench_command = {"bench",
                               "ENGINE",
                               "Time an engine or a model, with its buffers on the device",
                               {input_flags, flags, picture_flags, engine_flags},
                               bench};
