// The tuner and checked mode, against a tactic that misbehaves in each way that it can.
#include "backend/disk_cache.h"
#include "cpu/cpu.h"
#include "models.h"
#include "runtime/engine.h"

#include <glob.h>
#include <math.h>
#include <sys/wait.h>
#include <unistd.h>

typedef enum {
    BEHAVES,
    REFUSES,
    FAILS_TO_COMPILE,
    FAILS_TO_LOAD,
    NEEDS_WORKSPACE,
    GIVES_WRONG_VALUES,
    LEAVES_OUTPUT_UNWRITTEN,
    READS_ITS_WORKSPACE,
    OVERRUNS_OUTPUT,
    UNDERRUNS_WORKSPACE,
    FAULTS,
    MISSES_ONE_OF_MANY,
    FAILS_ON_ONE_ROW,
    FAILS_ON_RAGGED_ROWS,
    LACKS_LIBRARY,
    SUITS_ITS_NEIGHBOURS,
    LOSES_NANS,
} Behaviour;

enum { BATCH = 5, WORKSPACE = 64 };

static Behaviour behaviour;
static atomic_int n_builds;
static Text logged;
static bool rogue_ran;
static int rogue_runs, accomplice_runs;

// ---- The rogue: the generic tactic under another name, which the clock favours ----

static const Tactic *generic_for(Device *device, const Group *group, Config *config) {
    for (int i = 0;; i++) {
        Proposals proposals = {arena_scratch(), INT64_MAX};
        if (device->tactics[i]->generic)
            device->tactics[i]->propose(device, group, &proposals);
        if (proposals.configs.count) {
            *config = proposals.configs.items[0];
            return device->tactics[i];
        }
    }
}

static void rogue_propose(Device *device, const Group *group, Proposals *proposals) {
    (void)device;
    if (behaviour == REFUSES)
        fail(KILN_UNSUPPORTED, "not this configuration");
    proposals->lacks_library = behaviour == LACKS_LIBRARY;
    if (group->kind != GROUP_CHAIN && !proposals->lacks_library)
        VEC_PUSH(proposals->arena, &proposals->configs, (Config){0});
}

static Bytes rogue_build(Device *device, const Group *group, const Config *config, Arena *arena) {
    (void)device, (void)group, (void)config, (void)arena;
    n_builds++;
    if (behaviour == FAILS_TO_COMPILE)
        fail(KILN_INTERNAL, "a syntax error");
    return (Bytes){"code", sizeof "code"};
}

static void rogue_load(Kernel *kernel, Bytes built) {
    CHECK(!strcmp(built.data, "code"));
    if (behaviour == FAILS_TO_LOAD)
        fail(KILN_NO_DEVICE, "its library is missing");
    Config config;
    const Tactic *generic = generic_for(kernel->device, kernel->group, &config);
    Kernel *inner = kernel_load(kernel->arena, kernel->device, kernel->group, generic, &config, (Bytes){0});
    kernel->state = inner;
    kernel->packings = inner->packings;
    kernel->workspace = behaviour == BEHAVES ? inner->workspace : dim_plus(inner->workspace, WORKSPACE);
}

static void rogue_pack(const Kernel *kernel, int port, const void *dense, void *packed) {
    const Kernel *inner = kernel->state;
    inner->tactic->pack(inner, port, dense, packed);
}

static void rogue_enqueue(const Kernel *kernel, const KernelArgs *call) {
    const Kernel *inner = kernel->state;
    const Group *group = kernel->group;
    float *out = call->ports[group->n_inputs];
    int64_t count = dim_eval(port_span(&group->ports[group->n_inputs]), call->symbols, NULL);
    float last = out[count - 1];
    float unwritten = behaviour == READS_ITS_WORKSPACE ? *(float *)call->workspace : 0;
    inner->tactic->enqueue(inner, call);
    rogue_ran = true;
    ++*(strcmp(kernel->tactic->name, "rogue") ? &accomplice_runs : &rogue_runs);
    switch (behaviour) {
    case GIVES_WRONG_VALUES: out[count / 2] += 1; break;
    case LEAVES_OUTPUT_UNWRITTEN: out[count - 1] = last; break;
    case READS_ITS_WORKSPACE: out[0] += 0 * unwritten; break;
    case OVERRUNS_OUTPUT: out[count] = 0; break;
    case UNDERRUNS_WORKSPACE: ((char *)call->workspace)[-1] = 0; break;
    case MISSES_ONE_OF_MANY: out[count / 2] += 0.002F; break;
    case FAILS_ON_ONE_ROW: out[0] += count == CLASSES; break;
    case FAILS_ON_RAGGED_ROWS: out[0] += count == 7 * CLASSES; break;
    case LOSES_NANS:
        for (int64_t i = 0; i < count; i++)
            out[i] = isnan(out[i]) ? 0 : out[i];
        break;
    case FAULTS: fail(KILN_DEVICE_FAULT, "an illegal memory access");
    default: break;
    }
}

static const Tactic rogue = {"rogue", false, rogue_propose, rogue_build, rogue_load, rogue_pack, rogue_enqueue};
static const Tactic accomplice = {"accomplice", false,      rogue_propose, rogue_build,
                                  rogue_load,   rogue_pack, rogue_enqueue};

// Alone, the two tie, and the accomplice wins by its name.
static double biased_time_repeated(Stream *stream, Work work, double budget_us) {
    (void)budget_us;
    rogue_ran = false;
    rogue_runs = accomplice_runs = 0;
    work.enqueue(work.argument, stream);
    return rogue_ran ? 1 : 2;
}

static double biased_time(Stream *stream, Work work) {
    const double us = biased_time_repeated(stream, work, 0);
    return behaviour == SUITS_ITS_NEIGHBOURS && rogue_ran
               ? us + (double)accomplice_runs / (accomplice_runs + rogue_runs)
               : us;
}

// ---- Building ----

static void keep_message(void *user, kiln_log_level level, const char *message) {
    (void)user, (void)level;
    text_format(&logged, "%s\n", message);
}

static void use_fresh_cache(void) {
    char folder[] = "cache-XXXXXX";
    CHECK(mkdtemp(folder));
    setenv("KILN_CACHE_DIR", folder, 1);
}

static kiln_engine *build_graph(Text graph, const ShapeRange *range, Behaviour how, const char *workspace) {
    static const Log log = {KILN_LOG_INFO, keep_message};
    Arena *arena = arena_scratch();
    behaviour = how;
    n_builds = 0;
    logged = text_create(arena);
    Device *device = cpu_open(arena, &(DeviceOptions){.threads = 2, .log = &log, .cache = cache_open(arena, &log)});
    DeviceOps *ops = arena_copy(arena, device->ops, sizeof *ops);
    ops->time = biased_time;
    ops->time_repeated = biased_time_repeated;
    const Tactic **tactics = NEW_ARRAY(arena, const Tactic *, device->n_tactics + 2);
    memcpy((void *)tactics, (const void *)device->tactics, (size_t)device->n_tactics * sizeof(Tactic *));
    tactics[device->n_tactics++] = &rogue;
    tactics[device->n_tactics++] = &accomplice;
    device->tactics = tactics;
    device->ops = ops;
    device->times_tactics = true;

    EngineSource *source = engine_source_create(arena);
    source->model = model_of(graph);
    engine_source_set(source, "workspace", workspace);
    if (range)
        engine_source_set_shape(source, 0, range);
    return engine_create(arena, source, &(CompileOptions){.device = device, .evaluate = cpu_evaluate});
}

static kiln_engine *build(Behaviour how, const char *workspace) {
    return build_graph(perceptron_graph(arena_scratch(), BATCH), NULL, how, workspace);
}

static bool uses_rogue(const kiln_engine *engine) {
    const char *json = engine_describe(engine)->json.data;
    return strstr(json, "\"rogue\"") || strstr(json, "\"accomplice\"");
}

static kiln_status run(const kiln_engine *engine, const char *check, float *y) {
    kiln_context *context;
    CHECK_OK(kiln_context_create(engine, &context));
    CHECK_OK(kiln_context_set(context, "check", check));
    kiln_status status = run_perceptron(context, BATCH, test_values(arena_scratch(), (int64_t)BATCH * FEATURES, 1), y);
    kiln_context_destroy(context);
    return status;
}

static void check_answers(const kiln_engine *engine) {
    float expected[BATCH * CLASSES];
    float y[BATCH * CLASSES];
    kiln_engine *plain = build_on("cpu", model_of(perceptron_graph(arena_scratch(), BATCH)));
    CHECK_OK(run(plain, "0", expected));
    kiln_engine_destroy(plain);
    CHECK_OK(run(engine, "1", y));
    for (int i = 0; i < COUNT(y); i++)
        CHECK(fabsf(y[i] - expected[i]) < 1e-6F);
}

// ---- Tests ----

static void the_fastest_wins_and_is_cached(void) {
    use_fresh_cache();
    const kiln_engine *engine = build(BEHAVES, "4G");
    CHECK(uses_rogue(engine) && n_builds > 0);
    check_answers(engine);
    engine = build(BEHAVES, "4G");
    CHECK(uses_rogue(engine) && n_builds == 0);
    check_answers(engine);

    engine = build(FAILS_TO_LOAD, "4G");
    CHECK(!uses_rogue(engine) && strstr(logged.data, "no longer loads"));
    check_answers(engine);
}

static void a_failing_tactic_is_dropped_with_its_reason(void) {
    static const char *const reasons[] = {
        [REFUSES] = "not this configuration",
        [FAILS_TO_COMPILE] = "a syntax error",
        [FAILS_TO_LOAD] = "its library is missing",
        [NEEDS_WORKSPACE] = "over the limit",
        [GIVES_WRONG_VALUES] = "has a relative error",
        [LEAVES_OUTPUT_UNWRITTEN] = "unwritten",
        [READS_ITS_WORKSPACE] = "NaN",
        [OVERRUNS_OUTPUT] = "guard band after \"y\"",
        [UNDERRUNS_WORKSPACE] = "guard band before its workspace",
    };
    for (Behaviour how = REFUSES; how < FAULTS; how++) {
        use_fresh_cache();
        const kiln_engine *engine = build(how, how == NEEDS_WORKSPACE ? "0" : "4G");
        CHECK(!uses_rogue(engine) && strstr(logged.data, "rogue") && strstr(logged.data, reasons[how]));
        CHECK((strstr(logged.data, "kiln doctor --memtest") != NULL) == (how >= GIVES_WRONG_VALUES));
        check_answers(engine);
    }
}

static void a_winner_is_checked_more_closely(void) {
    enum { MANY_ROWS = 20000, ANY_ROWS = -1 }; // which are tuned as 8
    static const struct {
        Behaviour how;
        int rows;
        const char *reason;
    } cases[] = {{MISSES_ONE_OF_MANY, MANY_ROWS, "wrong values"},
                 {FAILS_ON_ONE_ROW, ANY_ROWS, "at a least shape"},
                 {FAILS_ON_RAGGED_ROWS, ANY_ROWS, "at a ragged shape"}};
    for (int i = 0; i < COUNT(cases); i++) {
        use_fresh_cache();
        build_graph(perceptron_graph(arena_scratch(), cases[i].rows), NULL, cases[i].how, "4G");
        CHECK(strstr(logged.data, "dropped rogue") && strstr(logged.data, cases[i].reason));
    }
}

static void what_goes_under_a_root_is_tried_with_positive_values(void) {
    use_fresh_cache();
    Text graph = text_create(arena_scratch());
    graph_input(&graph, "squares", BATCH, FEATURES);
    graph_node(&graph, "Sqrt", "squares", "y");
    graph_output(&graph, "y");
    CHECK(uses_rogue(build_graph(graph, NULL, LOSES_NANS, "4G")));
}

// Layers that each raise their results to another least value.
static Text floored_layers(Arena *arena) {
    enum { LAYERS = 4 };
    Text graph = text_create(arena);
    graph_input(&graph, "x", BATCH, FEATURES);
    graph_weights(&graph, "w", FEATURES, FEATURES);
    graph_weights(&graph, "v", FEATURES, CLASSES);
    graph_node(&graph, "Relu", "x", "x0");
    for (int i = 0; i < LAYERS; i++) {
        Text least = text_create(arena);
        put_integer(&least, 2, KILN_FLOAT32);
        put_string(&least, 8, arena_format(arena, "least%d", i));
        put_bytes(&least, 9, &(float){0.1F * (float)(i + 1)}, sizeof(float));
        put_message(&graph, 5, least);
        graph_node(&graph, "MatMul", arena_format(arena, "x%d w", i), arena_format(arena, "p%d", i));
        graph_node(&graph, "Max", arena_format(arena, "p%d least%d", i, i), arena_format(arena, "x%d", i + 1));
    }
    graph_node(&graph, "MatMul", arena_format(arena, "x%d v", LAYERS), "y");
    graph_output(&graph, "y");
    return graph;
}

static void followers_take_what_the_rehearsal_prefers_with_their_own_literals(void) {
    use_fresh_cache();
    const Text graph = floored_layers(arena_scratch());
    float expected[BATCH * CLASSES], y[BATCH * CLASSES];
    kiln_engine *plain = build_on("cpu", model_of(graph));
    CHECK_OK(run(plain, "0", expected));
    kiln_engine_destroy(plain);
    for (int is_cached = 0; is_cached < 2; is_cached++) {
        const kiln_engine *engine = build_graph(graph, NULL, SUITS_ITS_NEIGHBOURS, "4G");
        CHECK(uses_rogue(engine) && !strstr(engine_describe(engine)->json.data, "accomplice"));
        // Both tactics for each of three distinct layers, and for three followers one and then the other.
        CHECK(is_cached ? !n_builds : n_builds == 2 * 3 + 3 + 3);
        CHECK_OK(run(engine, "1", y));
        for (int i = 0; i < COUNT(y); i++)
            CHECK(fabsf(y[i] - expected[i]) < 1e-5F);
    }
}

static void a_library_that_is_installed_later_is_tried(void) {
    use_fresh_cache();
    CHECK(!uses_rogue(build(LACKS_LIBRARY, "4G")));
    CHECK(uses_rogue(build(BEHAVES, "4G")));
}

static void a_candidate_that_faults_is_skipped_next_time(void) {
    use_fresh_cache();
    kiln_engine *engine = NULL;
    int faults = 0;
    for (; !engine; faults++) {
        kiln_status status;
        CATCH(status, (engine = build(FAULTS, "4G"), arena_adopt(NULL, engine->arena)));
        if (status)
            CHECK_REFUSED(status, KILN_DEVICE_FAULT, "will be skipped from now on");
        CHECK(faults < 10);
    }
    CHECK(faults > 1 && !uses_rogue(engine) && strstr(logged.data, "faulted the device in an earlier build"));
    check_answers(engine);
    kiln_engine_destroy(engine);
}

static void a_forced_tactic_must_not_fail(void) {
    setenv("KILN_TACTIC", "rogue:0", 1);
    CHECK(strstr(engine_describe(build(BEHAVES, "4G"))->json.data, "\"rogue\""));
    CHECK_FAILS(build(GIVES_WRONG_VALUES, "4G"), KILN_INTERNAL, "rogue failed for the matmul layer");
    unsetenv("KILN_TACTIC");
}

// The profile's optimal width is not the HIDDEN + 1 that the product needs.
static void nothing_is_tried_at_shapes_that_the_model_refuses(void) {
    use_fresh_cache();
    Text graph = text_create(arena_scratch());
    graph_input(&graph, "x", BATCH, DYNAMIC);
    graph_weights(&graph, "w", HIDDEN + 1, CLASSES);
    graph_node(&graph, "MatMul", "x w", "y");
    graph_output(&graph, "y");
    rogue_ran = false;
    build_graph(graph, &(ShapeRange){"x", 2, {BATCH, 1}, {BATCH, HIDDEN}, {BATCH, HIDDEN + 1}}, FAULTS, "4G");
    CHECK(!rogue_ran);
}

static void checked_mode_names_a_layer_that_goes_wrong_later(void) {
    use_fresh_cache();
    const kiln_engine *engine = build(NEEDS_WORKSPACE, "4G");
    float y[BATCH * CLASSES];
    behaviour = OVERRUNS_OUTPUT;
    CHECK_REFUSED(run(engine, "1", y), KILN_INTERNAL,
                  "node \"hidden\" (MatMul), with the tactic accomplice, wrote out of bounds");
    behaviour = UNDERRUNS_WORKSPACE;
    CHECK_REFUSED(run(engine, "1", y), KILN_INTERNAL, "at byte -1 of \"workspace\"");
    behaviour = READS_ITS_WORKSPACE;
    CHECK_REFUSED(run(engine, "1", y), KILN_BAD_DATA, "the first to make a NaN was layer 0");
    behaviour = FAULTS;
    CHECK_REFUSED(run(engine, "1", y), KILN_DEVICE_FAULT, "layer 0, the matmul layer of node \"hidden\"");
}

static void damaged_cache_entries_are_dropped(void) {
    use_fresh_cache();
    build(BEHAVES, "4G");
    int cold_builds = n_builds;
    glob_t entries;
    CHECK(!glob(arena_format(arena_scratch(), "%s/*/*", getenv("KILN_CACHE_DIR")), 0, NULL, &entries));
    for (size_t i = 0; i < entries.gl_pathc; i++)
        CHECK(!truncate(entries.gl_pathv[i], (off_t)i * 20));
    globfree(&entries);
    const kiln_engine *engine = build(BEHAVES, "4G");
    CHECK(n_builds == cold_builds && strstr(logged.data, "dropped the damaged cache entry"));
    check_answers(engine);
}

static void a_cache_that_cannot_be_written_only_warns(void) {
    setenv("KILN_CACHE_DIR", "/dev/null/cache", 1);
    const kiln_engine *engine = build(BEHAVES, "4G");
    const char *warning = strstr(logged.data, "the cache cannot be written");
    CHECK(warning && !strstr(warning + 1, "the cache cannot be written"));
    check_answers(engine);
}

// Each process keeps replacing one entry, and must always read back a whole value of its own or of the other's.
static void processes_share_the_cache(void) {
    enum { ROUNDS = 200, VALUE_SIZE = 100000 };
    use_fresh_cache();
    pid_t child = fork();
    Arena *arena = arena_scratch();
    Cache *cache = cache_open(arena, NULL);
    Bytes key = {"key", sizeof "key"};
    Bytes own = {memset(arena_alloc_raw(arena, VALUE_SIZE), child ? 'p' : 'c', VALUE_SIZE), VALUE_SIZE};
    for (int i = 0; i < ROUNDS; i++) {
        cache_put(cache, CACHE_KERNELS, key, own);
        Bytes found = cache_get(cache, arena, CACHE_KERNELS, key);
        CHECK(found.size == VALUE_SIZE && !memcmp(found.data, (const char *)found.data + 1, VALUE_SIZE - 1));
    }
    if (!child)
        _exit(0);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

int main(void) {
    RUN(processes_share_the_cache);
    RUN(the_fastest_wins_and_is_cached);
    RUN(a_failing_tactic_is_dropped_with_its_reason);
    RUN(a_winner_is_checked_more_closely);
    RUN(what_goes_under_a_root_is_tried_with_positive_values);
    RUN(followers_take_what_the_rehearsal_prefers_with_their_own_literals);
    RUN(a_library_that_is_installed_later_is_tried);
    RUN(a_candidate_that_faults_is_skipped_next_time);
    RUN(a_forced_tactic_must_not_fail);
    RUN(nothing_is_tried_at_shapes_that_the_model_refuses);
    RUN(checked_mode_names_a_layer_that_goes_wrong_later);
    RUN(damaged_cache_entries_are_dropped);
    RUN(a_cache_that_cannot_be_written_only_warns);
    return 0;
}
