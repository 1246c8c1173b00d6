// The C interface on the CPU: buffers that must be refused, threads and long use.
#include "models.h"

#include <pthread.h>

enum { BATCH = 4096, X_BYTES = BATCH * FEATURES * 4, Y_BYTES = BATCH * CLASSES * 4 };

static void destroy_context(void *context) { kiln_context_destroy(context); }

// The context alone keeps its engine alive.
static kiln_context *context_for(Arena *arena, Text graph) {
    kiln_engine *engine = build_on("cpu", model_of(graph));
    kiln_context *context;
    CHECK_OK(kiln_context_create(engine, &context));
    kiln_engine_destroy(engine);
    arena_defer(arena, destroy_context, context);
    return context;
}

// Adds an output, "places", whose size depends on the data.
static Text graph_with_late_output(Arena *arena) {
    Text graph = perceptron_graph(arena, DYNAMIC);
    graph_node(&graph, "NonZero", "active", "places");
    graph_output(&graph, "places");
    return graph;
}

static void a_short_buffer_is_refused_before_anything_runs(void) {
    Arena *arena = arena_scratch();
    kiln_context *context = context_for(arena, perceptron_graph(arena, BATCH));
    float *x = test_values(arena, (int64_t)BATCH * FEATURES, 1);
    float one_row[CLASSES] = {0};
    CHECK_REFUSED(kiln_context_run(context), KILN_INVALID_ARGUMENT, "input \"x\" was not given");
    CHECK_OK(kiln_context_bind(context, "x", x, X_BYTES, KILN_MEMORY_HOST));
    CHECK_OK(kiln_context_bind(context, "y", one_row, sizeof one_row, KILN_MEMORY_HOST));
    CHECK_REFUSED(kiln_context_run(context), KILN_INVALID_ARGUMENT,
                  "output \"y\" is too small: float32 [4096, 8] needs 131072 bytes, but 32 were given");
    CHECK(one_row[0] == 0);
    float *y = arena_alloc(arena, Y_BYTES, 1);
    CHECK_OK(run_perceptron(context, BATCH, x, y));
    CHECK(y[BATCH * CLASSES - 1] > 0);
}

static void overlapping_buffers_are_refused(void) {
    Arena *arena = arena_scratch();
    Text graph = perceptron_graph(arena, DYNAMIC);
    graph_output(&graph, "scores");
    kiln_context *context = context_for(arena, graph);
    float *x = test_values(arena, 1000, 1);
    float *y = x + FEATURES;
    CHECK_REFUSED(run_perceptron(context, 2, x, y), KILN_INVALID_ARGUMENT, "input \"x\" and output \"y\" overlap");
    CHECK_OK(run_perceptron(context, 1, x, y));
    CHECK_OK(kiln_context_bind(context, "scores", y + CLASSES - 1, CLASSES * sizeof *y, KILN_MEMORY_HOST));
    CHECK_REFUSED(kiln_context_run(context), KILN_INVALID_ARGUMENT, "output \"y\" and output \"scores\" overlap");
    CHECK_OK(kiln_context_unbind(context, "scores"));
    CHECK_OK(kiln_context_run(context));
}

static void mistakes_are_named(void) {
    Arena *arena = arena_scratch();
    kiln_context *context = context_for(arena, perceptron_graph(arena, DYNAMIC));
    float y[CLASSES];
    CHECK_REFUSED(kiln_context_run(context), KILN_INVALID_ARGUMENT, "set its shape first");
    CHECK_REFUSED(kiln_context_bind(context, "X", y, 1, KILN_MEMORY_HOST), KILN_INVALID_ARGUMENT, "did you mean \"x\"");
    CHECK_REFUSED(kiln_context_bind(context, "x", NULL, 1, KILN_MEMORY_HOST), KILN_INVALID_ARGUMENT, "is NULL");
    CHECK_REFUSED(kiln_context_set_shape(context, "x", 2, (int64_t[]){-1, FEATURES}), KILN_INVALID_ARGUMENT,
                  "[-1, 16]");
    CHECK_REFUSED(kiln_context_read(context, "y", y, sizeof y, KILN_MEMORY_HOST), KILN_INVALID_ARGUMENT,
                  "has no value");
    CHECK_REFUSED(kiln_context_set(context, "time_limit", "1"), KILN_INVALID_ARGUMENT, "did you mean \"time-limit\"");
    CHECK_REFUSED(kiln_context_run(NULL), KILN_INVALID_ARGUMENT, "kiln_context_run: `context` is NULL");
    CHECK_REFUSED(run_perceptron(context, INT64_MAX / 2, y, y), KILN_UNSUPPORTED, "more than 2^63 bytes");

    kiln_options *options;
    CHECK_OK(kiln_options_create(&options));
    CHECK_REFUSED(kiln_options_set(options, "precison", "fp16"), KILN_INVALID_ARGUMENT, "did you mean \"precision\"");
    CHECK_REFUSED(kiln_options_set(options, "workspace", "4X"), KILN_INVALID_ARGUMENT, "such as 0, 512M or 4G");
    CHECK_REFUSED(kiln_options_set(options, "device", "cuda:"), KILN_INVALID_ARGUMENT, "cuda:N");
    CHECK_OK(kiln_options_set(options, "workspace", "1.5GiB"));
    kiln_options_destroy(options);
}

static void a_failed_call_leaves_its_handle_null(void) {
    char junk;
    kiln_engine *engine = (kiln_engine *)&junk;
    kiln_context *context = (kiln_context *)&junk;
    void *data = &junk;
    CHECK_REFUSED(kiln_engine_load(NULL, NULL, &engine), KILN_INVALID_ARGUMENT, "`path` is NULL");
    CHECK_REFUSED(kiln_context_create(engine, &context), KILN_INVALID_ARGUMENT, "`engine` is NULL");
    CHECK_REFUSED(kiln_device_allocate(engine, 1, &data), KILN_INVALID_ARGUMENT, "`engine` is NULL");
    CHECK(!engine && !context && !data);
}

static void an_output_that_depends_on_data_gets_its_exact_shape(void) {
    Arena *arena = arena_scratch();
    kiln_context *context = context_for(arena, graph_with_late_output(arena));
    float y[CLASSES];
    int64_t shape[2];
    int64_t places[2 * HIDDEN];
    int64_t again[2 * HIDDEN];
    CHECK_OK(kiln_context_set_shape(context, "x", 2, (int64_t[]){1, FEATURES}));
    CHECK_OK(kiln_context_get_shape(context, "places", shape));
    CHECK(shape[0] == 2 && shape[1] == -1);
    CHECK_OK(kiln_context_bind(context, "places", places, sizeof *places, KILN_MEMORY_HOST));
    CHECK_REFUSED(run_perceptron(context, 1, test_values(arena, FEATURES, 1), y), KILN_INVALID_ARGUMENT,
                  "output \"places\" is too small");
    CHECK_OK(kiln_context_bind(context, "places", places, sizeof places, KILN_MEMORY_HOST));
    CHECK_OK(kiln_context_run(context));
    CHECK_OK(kiln_context_get_shape(context, "places", shape));
    CHECK(shape[1] > 0 && shape[1] < HIDDEN);
    CHECK_OK(kiln_context_read(context, "places", again, sizeof again, KILN_MEMORY_HOST));
    CHECK(!memcmp(places, again, (size_t)(2 * shape[1]) * sizeof *places));
    CHECK_OK(kiln_context_bind(context, "x", y, sizeof y, KILN_MEMORY_HOST));
    CHECK_OK(kiln_context_get_shape(context, "places", shape));
    CHECK(shape[1] == -1);
}

static void contexts_share_the_callers_activation_memory(void) {
    enum { ROWS = 7 };
    Arena *arena = arena_scratch();
    kiln_engine *engine = build_on("cpu", model_of(perceptron_graph(arena, ROWS)));
    size_t size = kiln_engine_memory_size(engine);
    char *memory;
    CHECK_OK(kiln_device_allocate(engine, size, (void **)&memory));
    float *x = test_values(arena, (int64_t)ROWS * FEATURES, 1);
    float y[2][ROWS * CLASSES];
    for (int i = 0; i < COUNT(y); i++) {
        kiln_context *context;
        CHECK_OK(kiln_context_create(engine, &context));
        CHECK_OK(run_perceptron(context, ROWS, x, y[0]));
        CHECK_REFUSED(kiln_context_set_memory(context, memory + 1, size), KILN_INVALID_ARGUMENT, "aligned to 256");
        CHECK_OK(kiln_context_set_memory(context, memory, size - 1));
        CHECK_REFUSED(kiln_context_run(context), KILN_INVALID_ARGUMENT, "activation memory is too small");
        CHECK_OK(kiln_context_set_memory(context, memset(memory, 1, size), size));
        CHECK_OK(run_perceptron(context, ROWS, x, y[1]));
        CHECK(memcmp(memory, memory + 1, size - 1) != 0 && !memcmp((void *)y[0], (void *)y[1], sizeof y[0]));
        kiln_context_destroy(context);
    }
    kiln_device_free(engine, memory);
    kiln_engine_destroy(engine);
}

// ---- Load ----

enum { THREADS = 8, ROUNDS = 40 };

typedef struct {
    const kiln_engine *engine;
    const float *x;
    float y[ROUNDS][ROUNDS * CLASSES];
} Worker;

static void *work(void *argument) {
    Worker *worker = argument;
    kiln_context *context;
    const char *json;
    CHECK_OK(kiln_context_create(worker->engine, &context));
    CHECK_OK(kiln_context_set(context, "time-limit", "1000"));
    for (int round = 0; round < ROUNDS; round++)
        CHECK_OK(run_perceptron(context, round + 1, worker->x, worker->y[round]));
    CHECK_OK(kiln_engine_describe(worker->engine, &json));
    kiln_context_destroy(context);
    return NULL;
}

static void eight_threads_match_one(void) {
    Arena *arena = arena_scratch();
    kiln_engine *engine = build_on("cpu", model_of(graph_with_late_output(arena)));
    Worker *workers = NEW_ARRAY(arena, Worker, THREADS + 1);
    pthread_t threads[THREADS];
    for (int i = 0; i <= THREADS; i++) {
        workers[i].engine = engine;
        workers[i].x = test_values(arena, (int64_t)ROUNDS * FEATURES, 1);
    }
    for (int i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, work, &workers[i]));
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    work(&workers[THREADS]);
    for (int i = 0; i < THREADS; i++)
        CHECK(!memcmp((void *)workers[i].y, (void *)workers[THREADS].y, sizeof workers->y));
    kiln_engine_destroy(engine);
}

// Arenas grow a block at a time, so growth of any kind shows as more blocks.
static void many_runs_do_not_grow_memory(void) {
    enum { RUNS = 100000, SETTLED = 1000, MOST_ROWS = 5 };
    Arena *arena = arena_scratch();
    kiln_context *context = context_for(arena, graph_with_late_output(arena));
    const float *x = test_values(arena, (int64_t)MOST_ROWS * FEATURES, 1);
    float y[MOST_ROWS * CLASSES];
    int64_t live = 0;
    for (int run = 0; run < RUNS; run++) {
        CHECK_OK(run_perceptron(context, 1 + run % MOST_ROWS, x, y));
        live = run == SETTLED ? heap_live_blocks() : live;
    }
    CHECK(heap_live_blocks() <= live);
}

static void an_ordinary_run_allocates_nothing(void) {
    Arena *arena = arena_scratch();
    kiln_context *context = context_for(arena, perceptron_graph(arena, 1));
    const float *x = test_values(arena, (int64_t)2 * FEATURES, 1);
    float y[CLASSES];
    CHECK_OK(run_perceptron(context, 1, x, y));
    heap_fail_after(0);
    kiln_status status = run_perceptron(context, 1, x + FEATURES, y);
    CHECK(heap_fail_after(-1) == 0 && !status);
}

int main(void) {
    RUN(a_short_buffer_is_refused_before_anything_runs);
    RUN(overlapping_buffers_are_refused);
    RUN(mistakes_are_named);
    RUN(a_failed_call_leaves_its_handle_null);
    RUN(an_output_that_depends_on_data_gets_its_exact_shape);
    RUN(contexts_share_the_callers_activation_memory);
    RUN(eight_threads_match_one);
    RUN(many_runs_do_not_grow_memory);
    RUN(an_ordinary_run_allocates_nothing);
    return 0;
}
