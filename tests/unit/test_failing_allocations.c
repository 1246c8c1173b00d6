// The public calls on the CPU, with their allocations failing in turn. The harnesses in tests/fuzz do the same for
// networks, generators and state.
#include "base/file.h"
#include "models.h"

#include <kiln/inspect.h>
#include <kiln/network.h>
#include <kiln/refit.h>

enum { ROWS = 2, WIDE = 256 };

static const char MODEL_PATH[] = "model.onnx", ENGINE_PATH[] = "model.engine";

// Those of the test that is running.
static Bytes model;
static const float *x;
static float expected[ROWS * CLASSES];
static bool knows_expected;

static void take_model(Text graph) {
    model = model_of(graph);
    x = test_values(graph.arena, (int64_t)ROWS * FEATURES, 1);
    knows_expected = false;
    FileWriter *file = file_create(graph.arena, MODEL_PATH);
    file_write(file, model.data, model.size);
    file_commit(file, false);
}

// ---- Handles that end with the CATCH ----

typedef struct {
    kiln_options *options;
    kiln_network *network;
    kiln_engine *built, *loaded, *refitted;
    kiln_context *context;
} Handles;

static void destroy_handles(void *argument) {
    const Handles *handles = argument;
    kiln_options_destroy(handles->options);
    kiln_network_destroy(handles->network);
    kiln_engine_destroy(handles->built);
    kiln_engine_destroy(handles->loaded);
    kiln_engine_destroy(handles->refitted);
    kiln_context_destroy(handles->context);
}

static Handles *handles_with(const char *option, const char *value) {
    Arena *arena = arena_scratch();
    Handles *handles = NEW(arena, Handles);
    arena_defer(arena, destroy_handles, handles);
    require_success(kiln_options_create(&handles->options));
    require_success(kiln_options_set(handles->options, "device", "cpu"));
    require_success(kiln_options_set(handles->options, option, value));
    return handles;
}

static void save_and_load(Handles *handles) {
    require_success(kiln_engine_save(handles->built, ENGINE_PATH));
    require_success(kiln_engine_load(ENGINE_PATH, handles->options, &handles->loaded));
}

// Where a failure was survived, the results must be those of the first try, which has none.
static void run(Handles *handles, const kiln_engine *engine) {
    float y[ROWS * CLASSES];
    require_success(kiln_context_create(engine, &handles->context));
    require_success(run_perceptron(handles->context, 1, x, y));
    require_success(kiln_context_set(handles->context, "check", "1"));
    require_success(run_perceptron(handles->context, ROWS, x, y));
    if (!knows_expected)
        memcpy(expected, y, sizeof y);
    knows_expected = true;
    CHECK(!memcmp((void *)y, (void *)expected, sizeof y));
}

// ---- The tests ----

static void build_save_load_and_refit(void) {
    Handles *handles = handles_with("precision", "bf16"); // so that a weight is saved narrow
    const char *json;
    require_success(kiln_options_set(handles->options, "refittable", "1"));
    require_success(kiln_engine_build_from_memory(model.data, model.size, handles->options, &handles->built));
    save_and_load(handles);
    require_success(kiln_engine_describe(handles->loaded, &json));
    require_success(
        kiln_engine_refit_from_memory(handles->loaded, model.data, model.size, NULL, NULL, &handles->refitted));
    run(handles, handles->refitted);
}

static void in_an_engines_life(void) {
    Text graph = perceptron_graph(arena_scratch(), DYNAMIC);
    graph_node(&graph, "NonZero", "active", "places");
    graph_output(&graph, "places");
    take_model(graph);
    check_any_allocation_may_fail(build_save_load_and_refit, 1);
}

static void load_a_network_and_refit_from_its_file(void) {
    Handles *handles = handles_with("refittable", "1");
    require_success(kiln_network_load(MODEL_PATH, handles->options, &handles->network));
    require_success(kiln_network_build(handles->network, handles->options, &handles->built));
    require_success(kiln_engine_refit_from_model(handles->built, MODEL_PATH, NULL, &handles->refitted));
    run(handles, handles->refitted);
}

static void with_a_models_file(void) {
    take_model(perceptron_graph(arena_scratch(), DYNAMIC));
    check_any_allocation_may_fail(load_a_network_and_refit_from_its_file, 1);
}

static void pack_weights(void) {
    Handles *handles = handles_with("weights", "int4");
    const kiln_engine_info *info;
    require_success(kiln_engine_build(MODEL_PATH, handles->options, &handles->built));
    save_and_load(handles);
    require_success(kiln_engine_inspect(handles->loaded, &info));
    CHECK(info->weight_bytes < (int64_t)model.size / 2);
    run(handles, handles->loaded);
}

static void with_packed_weights(void) {
    Text graph = text_create(arena_scratch());
    graph_input(&graph, "x", DYNAMIC, FEATURES);
    graph_weights(&graph, "w", FEATURES, HIDDEN);
    graph_weights(&graph, "u", HIDDEN, WIDE);
    graph_weights(&graph, "v", WIDE, CLASSES);
    graph_node(&graph, "MatMul", "x w", "hidden");
    graph_node(&graph, "MatMul", "hidden u", "wide");
    graph_node(&graph, "MatMul", "wide v", "y");
    graph_output(&graph, "y");
    take_model(graph);
    check_any_allocation_may_fail(pack_weights, 3);
}

static int give_one_sample(void *was_given, const kiln_tensor **tensors) {
    static const int64_t shape[] = {ROWS, FEATURES};
    static kiln_tensor sample;
    sample = (kiln_tensor){"x", KILN_FLOAT32, COUNT(shape), shape, x, sizeof(float[ROWS][FEATURES])};
    *tensors = &sample;
    return !(*(int *)was_given)++;
}

static int check_comparison(void *user, const kiln_comparison *comparison) {
    CHECK(!user && comparison->passed && comparison->samples == 1 && comparison->outputs[0]->error > 0);
    return 0;
}

static void calibrate_and_compare(void) {
    const Handles *handles = handles_with("precision", "int8");
    int was_given = 0;
    require_success(kiln_options_set(handles->options, "max-error", "0.05"));
    kiln_options_set_samples(handles->options, give_one_sample, &was_given);
    require_success(kiln_compare_into(MODEL_PATH, handles->options, 0.05, check_comparison, NULL));
}

static void in_a_comparison(void) {
    take_model(perceptron_graph(arena_scratch(), DYNAMIC));
    check_any_allocation_may_fail(calibrate_and_compare, 17);
}

int main(void) {
    RUN(in_an_engines_life);
    RUN(with_a_models_file);
    RUN(with_packed_weights);
    RUN(in_a_comparison);
    return 0;
}
