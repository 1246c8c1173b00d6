// The timing loop of `kiln trtexec`, and the lines and files that scripts read from it.
#include "cli/compat/trtexec.h"

#include "base/json.h"
#include "cli/console.h"
#include "cli/engines.h"
#include "cli/files.h"
#include "cli/layers.h"
#include "cli/ledger.h"

#include <stdio.h>
#include <unistd.h>

enum { MOST_AVERAGE_LINES = 200 };

const Flag trtexec_report_flags[] = {
    {"--warmUp", "MS", "run for this long before timing (200)"},
    {"--iterations", "N", "time at least this many runs (10)"},
    {"--duration", "SECONDS", "time for at least this long (3); -1 never stops"},
    {"--sleepTime", "MS", "wait before the first run"},
    {"--idleTime", "MS", "wait between runs"},
    {"--avgRuns", "N", "runs in each \"Average on\" line (10)"},
    {"--percentile", "P,...", "the percentiles to report (90,95,99)"},
    {"--noDataTransfers", NULL, "leave out the copies to and from the device"},
    {"--dumpOutput", NULL, "print the outputs of the last run"},
    {"--exportOutput", "FILE", "write them as JSON"},
    {"--dumpRawBindingsToFile", NULL, "write each input and output to a raw file"},
    {"--dumpProfile", NULL, "print each layer's time"},
    {"--exportProfile", "FILE", "write those as JSON"},
    {"--exportTimes", "FILE", "write each run's times as JSON"},
    {"--dumpLayerInfo", NULL, "print the layers"},
    {"--exportLayerInfo", "FILE", "write them as JSON"},
    {"--profilingVerbosity", "detailed", "with their tensors and tactics"},
    {0},
};

// ---- Layers ----

static void put_ports(Text *json, const char *key, const kiln_port_info *const *ports, int count) {
    json_open(json, key, '[');
    for (int i = 0; i < count; i++) {
        const kiln_tensor_info *tensor = ports[i]->tensor;
        if (equal(ports[i]->role, "constant"))
            continue;
        json_open(json, NULL, '{');
        json_put_string(json, "Name", tensor->name);
        json_put_string(json, "Location", "Device");
        json_open(json, "Dimensions", '[');
        for (int axis = 0; axis < tensor->rank; axis++)
            json_put_integer(json, NULL, tensor->shape[axis]);
        json_close(json, ']');
        json_put_string(json, "Format/Datatype", formatted("%s %s", ports[i]->layout, kiln_dtype_name(tensor->dtype)));
        json_close(json, '}');
    }
    json_close(json, ']');
}

static const char *layer_json(const kiln_layer_info *layer) {
    Text json = text_create(command_arena), nodes = text_create(command_arena);
    for (int i = 0; i < layer->node_count; i++)
        text_format(&nodes, "[ONNX Layer: %s]", layer->node_names[i]);
    json_open(&json, NULL, '{');
    json_put_string(&json, "Name", layer->name);
    json_put_string(&json, "LayerType", layer->kind);
    put_ports(&json, "Inputs", layer->inputs, layer->input_count);
    put_ports(&json, "Outputs", layer->outputs, layer->output_count);
    json_put_string(&json, "ParameterType", layer->kind);
    json_put_string(&json, "TacticName", layer->tactic);
    json_put_string(&json, "TacticValue", layer->config);
    json_put_integer(&json, "StreamId", 0);
    json_put_string(&json, "Metadata", nodes.data);
    json_close(&json, '}');
    return json.data;
}

static const char *quoted(const char *text) {
    Text json = text_create(command_arena);
    json_put_string(&json, NULL, text);
    return json.data;
}

void report_layer_info(const Arguments *arguments, const kiln_engine *engine) {
    const char *verbosity = flag_value(arguments, "--profilingVerbosity"),
               *path = flag_value(arguments, "--exportLayerInfo");
    bool detailed = verbosity && (equal(verbosity, "detailed") || equal(verbosity, "verbose"));
    const kiln_engine_info *info = describe(engine);
    Words layers = {0}, bindings = {0};
    for (int i = 0; i < info->layer_count; i++)
        PUSH(layers, detailed ? layer_json(info->layers[i]) : quoted(info->layers[i]->name));
    for (int i = 0; i < kiln_engine_input_count(engine); i++)
        PUSH(bindings, quoted(kiln_engine_input(engine, i)->name));
    for (int i = 0; i < kiln_engine_output_count(engine); i++)
        PUSH(bindings, quoted(kiln_engine_output(engine, i)->name));
    if (path)
        write_text(path, formatted("{\"Layers\": [\n%s\n],\n\"Bindings\": [%s]}\n", join(layers, ",\n"),
                                   join(bindings, ", ")));
    if (flag_value(arguments, "--dumpLayerInfo")) {
        say("Layer Information:");
        printf("Layers:\n%s\n\nBindings:\n%s\n", join(layers, "\n"), join(bindings, "\n"));
    }
}

static void report_profile(const Arguments *arguments, const Session *session) {
    const char *path = flag_value(arguments, "--exportProfile");
    bool printed = flag_value(arguments, "--dumpProfile");
    if (!path && !printed)
        return;
    const Series *times = time_layers(session);
    const kiln_engine_info *info = describe(session->engine);
    int runs = info->layer_count ? times[0].count : 0;
    Statistics sum = {0};
    for (int i = 0; i < info->layer_count; i++) {
        Statistics layer = info->layers[i]->parent < 0 ? statistics(times[i]) : (Statistics){0};
        sum = (Statistics){
            .total = sum.total + layer.total, .mean = sum.mean + layer.mean, .median = sum.median + layer.median};
    }
    if (printed) {
        say("=== Profile (%d iterations ) ===", runs);
        say("%11s %12s %12s %9s   Layer", "Time(ms)", "Avg.(ms)", "Median(ms)", "Time(%)");
    }
    Text json = text_create(command_arena);
    text_format(&json, "[{\"count\": %d}", runs);
    for (int i = 0; i <= info->layer_count; i++) {
        bool is_total = i == info->layer_count;
        const char *name = is_total ? "Total" : info->layers[i]->name;
        Statistics layer = is_total ? sum : statistics(times[i]);
        double share = sum.total > 0 ? 100 * layer.total / sum.total : 0;
        if (printed)
            say("%11.2f %12.4f %12.4f %9.1f   %s", layer.total, layer.mean, layer.median, share, name);
        if (is_total)
            break;
        json_open(&json, NULL, '{');
        json_put_string(&json, "name", name);
        json_put_number(&json, "timeMs", layer.total);
        json_put_number(&json, "averageMs", layer.mean);
        json_put_number(&json, "medianMs", layer.median);
        json_put_number(&json, "percentage", share);
        json_close(&json, '}');
    }
    json_close(&json, ']');
    if (path)
        write_line(path, &json);
}

// ---- Tensors ----

static void put_values(Text *text, const Tensor *tensor, bool as_json) {
    int digits = dtype_is_float(tensor->dtype) && tensor->dtype != KILN_FLOAT64 ? 9 : 20;
    for (size_t i = 0, count = element_count(tensor->shape); i < count; i++) {
        long double value = tensor_element(tensor, i);
        const char *separator = i == 0 ? "" : as_json ? ", " : " ";
        if (as_json && !isfinite(value))
            text_format(text, "%s%s", separator, isnan(value) ? "NaN" : value < 0 ? "-Infinity" : "Infinity");
        else
            text_format(text, "%s%.*Lg", separator, digits, value);
    }
}

static void export_outputs(const char *path, Tensors outputs) {
    Text json = text_create(command_arena);
    json_open(&json, NULL, '[');
    for (int i = 0; i < outputs.count; i++) {
        json_open(&json, NULL, '{');
        json_put_string(&json, "name", outputs.items[i].name);
        json_put_string(&json, "dimensions", host_shape_text(outputs.items[i].shape));
        json_open(&json, "values", '[');
        put_values(&json, &outputs.items[i], true);
        json_close(&json, ']');
        json_close(&json, '}');
    }
    json_close(&json, ']');
    write_line(path, &json);
}

// None unless the raw files are asked for.
static Words raw_paths(const Arguments *arguments, Tensors tensors, const char *direction) {
    Words paths = {0};
    for (int i = 0; flag_value(arguments, "--dumpRawBindingsToFile") && i < tensors.count; i++) {
        const Tensor *tensor = &tensors.items[i];
        // A name from the model must not lead out of this folder.
        const char *name = join(split(printable(tensor->name), "/"), "_");
        PUSH(paths, formatted("%s.%s.%s.%s.raw", name, direction, join(split(host_shape_text(tensor->shape), "x"), "."),
                              kiln_dtype_name(tensor->dtype)));
        ledger_add_output(paths.items[i]);
    }
    return paths;
}

static void dump_raw(Words paths, Tensors tensors) {
    for (int i = 0; i < paths.count; i++)
        write_file(paths.items[i], (Pieces){&(Bytes){tensors.items[i].data, tensor_size(&tensors.items[i])}, 1});
}

static void report_tensors(const Arguments *arguments, const Session *session) {
    Tensors outputs = read_outputs(session);
    for (int i = 0; flag_value(arguments, "--dumpOutput") && i < outputs.count; i++) {
        if (i == 0)
            say("Output Tensors:");
        say("%s: (%s)", outputs.items[i].name, host_shape_text(outputs.items[i].shape));
        Text values = text_create(command_arena);
        put_values(&values, &outputs.items[i], false);
        printf("%s\n", values.data);
    }
    if (flag_value(arguments, "--exportOutput"))
        export_outputs(flag_value(arguments, "--exportOutput"), outputs);
    dump_raw(raw_paths(arguments, outputs, "output"), outputs);
}

// ---- Runs ----

typedef enum { LATENCY, ENQUEUE, TO_DEVICE, COMPUTE, TO_HOST, START, MEASURE_COUNT } Measure;

typedef struct {
    double ms[MEASURE_COUNT];
} Run;

typedef VEC(Run) Runs;

static double time_copies(const Session *session, BufferSet set, bool inputs) {
    double began = now_ms();
    for (const Resident *buffer = set.items; buffer < set.items + set.count; buffer++)
        if (buffer->is_input == inputs)
            check(kiln_device_copy(session->engine, inputs ? buffer->device : buffer->host,
                                   inputs ? buffer->host : buffer->device, buffer->size));
    return now_ms() - began;
}

// The device's clock cannot be read around an enqueue, so the host's cost of one is timed in the warm-up.
static double warm_up(const Session *session, double milliseconds) {
    Series enqueues = {0};
    for (double began = now_ms(); enqueues.count < 2 || now_ms() - began < milliseconds;) {
        double before = now_ms();
        check(kiln_context_enqueue(session->context, NULL));
        PUSH(enqueues, now_ms() - before);
        check(kiln_context_synchronize(session->context));
    }
    return statistics(enqueues).median;
}

static void pause_for(double milliseconds) {
    if (milliseconds > 0)
        (void)usleep((useconds_t)(milliseconds * 1e3));
}

static Runs time_runs(const Arguments *arguments, const Session *session) {
    double duration = flag_number(arguments, "--duration", -1, 3) * 1e3,
           idle = flag_number(arguments, "--idleTime", 0, 0);
    int iterations = flag_integer(arguments, "--iterations", 0, 10);
    bool transfers = !flag_value(arguments, "--noDataTransfers");
    BufferSet set = new_buffer_set(session);
    check(bind_buffer_set(session, set));
    pause_for(flag_number(arguments, "--sleepTime", 0, 0));
    double enqueue = warm_up(session, flag_number(arguments, "--warmUp", 0, 200));

    Runs runs = {0};
    for (double began = now_ms(); !runs.count || runs.count < iterations || now_ms() - began < duration;) {
        Run run = {{[START] = now_ms() - began, [ENQUEUE] = enqueue}};
        run.ms[TO_DEVICE] = transfers ? time_copies(session, set, true) : 0;
        check(kiln_context_time(session->context, 1, NULL, NULL, &run.ms[COMPUTE]));
        run.ms[TO_HOST] = transfers ? time_copies(session, set, false) : 0;
        run.ms[LATENCY] = run.ms[TO_DEVICE] + run.ms[COMPUTE] + run.ms[TO_HOST];
        if (duration >= 0)
            PUSH(runs, run);
        pause_for(idle);
    }
    return runs;
}

static Series series_of(const Run *runs, int count, Measure measure) {
    Series samples = {ALLOCATE(double, count), count};
    for (int i = 0; i < count; i++)
        samples.items[i] = runs[i].ms[measure];
    return samples;
}

static void print_averages(Runs runs, int size) {
    for (int line = 0; line < runs.count / size && line < MOST_AVERAGE_LINES; line++) {
        const Run *first = runs.items + (size_t)line * (size_t)size;
        say("Average on %d runs - GPU latency: %g ms - Host latency: %g ms (enqueue %g ms)", size,
            statistics(series_of(first, size, COMPUTE)).mean, statistics(series_of(first, size, LATENCY)).mean,
            first->ms[ENQUEUE]);
    }
}

static void print_summary(Runs runs, Series percents) {
    static const char *const headings[] = {"Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency"};
    const Run *last = &runs.items[runs.count - 1];
    double seconds = (last->ms[START] + last->ms[LATENCY]) / 1e3;
    say("=== Performance summary ===");
    say("Throughput: %g qps", runs.count / seconds);
    for (int measure = 0; measure < COUNT(headings); measure++) {
        Series samples = series_of(runs.items, runs.count, measure);
        Statistics times = statistics(samples);
        const char *line = formatted("%s: min = %g ms, max = %g ms, mean = %g ms, median = %g ms", headings[measure],
                                     times.min, times.max, times.mean, times.median);
        for (int i = 0; i < percents.count; i++)
            line = formatted("%s, percentile(%g%%) = %g ms", line, percents.items[i],
                             percentile(samples, percents.items[i]));
        say("%s", line);
    }
    say("Total Host Walltime: %g s", seconds);
    say("Total GPU Compute Time: %g s", statistics(series_of(runs.items, runs.count, COMPUTE)).total / 1e3);
}

static void export_times(const char *path, Runs runs) {
    Text json = text_create(command_arena);
    json_open(&json, NULL, '[');
    for (int i = 0; i < runs.count; i++) {
        const double *ms = runs.items[i].ms;
        double compute_start = ms[START] + ms[TO_DEVICE], compute_end = compute_start + ms[COMPUTE];
        // The JSON writer has too few digits for a nanosecond of a long trace.
        text_format(&json,
                    "%s\n{\"startEnqMs\": %f, \"endEnqMs\": %f, \"startH2dMs\": %f, \"endH2dMs\": %f, "
                    "\"startComputeMs\": %f, \"endComputeMs\": %f, \"startD2hMs\": %f, \"endD2hMs\": %f, "
                    "\"h2dMs\": %g, \"computeMs\": %g, \"d2hMs\": %g, \"latencyMs\": %g}",
                    i ? "," : "", compute_start, compute_start + ms[ENQUEUE], ms[START], compute_start, compute_start,
                    compute_end, compute_end, compute_end + ms[TO_HOST], ms[TO_DEVICE], ms[COMPUTE], ms[TO_HOST],
                    ms[LATENCY]);
    }
    json_close(&json, ']');
    write_line(path, &json);
}

static Series parse_percents(const char *text) {
    Words words = split(text ? text : "90,95,99", ",");
    Series percents = {0};
    for (int i = 0; i < words.count; i++) {
        PUSH(percents, parse_real(words.items[i], "--percentile", 0));
        if (percents.items[i] > 100)
            die("--percentile takes numbers from 0 to 100, not %s", words.items[i]);
    }
    return percents;
}

void time_and_report(const Arguments *arguments, const Session *session) {
    Series percents = parse_percents(flag_value(arguments, "--percentile"));
    int runs_per_average = flag_integer(arguments, "--avgRuns", 1, 10);
    Words raw_inputs = raw_paths(arguments, session->inputs, "input");
    say("Starting inference");
    Runs runs = time_runs(arguments, session);
    say("Timing trace has %d queries", runs.count);
    print_averages(runs, runs_per_average);
    print_summary(runs, percents);
    if (flag_value(arguments, "--exportTimes"))
        export_times(flag_value(arguments, "--exportTimes"), runs);
    report_tensors(arguments, session);
    dump_raw(raw_inputs, session->inputs);
    report_profile(arguments, session);
}
