// The C interface on the test double of the driver: bad pointers, a full device, faults and teardown.
#include "gpu_check.h"
#include "models.h"

#include <kiln/gpu.h>
#include <math.h>

enum { BATCH = 4, X_BYTES = BATCH * FEATURES * 4, Y_BYTES = BATCH * CLASSES * 4, ILLEGAL_ADDRESS = 700 };

static int64_t (*calls_of)(const char *name);
static int64_t (*resources)(void);
static void (*fail_call)(const char *name, int result, int skip);

typedef struct {
    kiln_engine *engine;
    kiln_context *context;
    char *x, *y; // on the device
    float expected[BATCH * CLASSES];
} Session;

// One generic kernel for each layer keeps the compiling short.
static kiln_status build_untuned(Bytes model, kiln_engine **engine) {
    Arena *scratch = arena_scratch();
    const Device *device = open_gpu(scratch);
    Text disabled = text_create(scratch);
    for (int i = 0; i < device->n_tactics; i++)
        text_format(&disabled, "%s,", device->tactics[i]->name);
    kiln_options *options;
    CHECK_OK(kiln_options_create(&options));
    CHECK_OK(kiln_options_set(options, "device", "cuda"));
    CHECK_OK(kiln_options_set(options, "disable", disabled.data));
    arena_destroy(scratch);
    kiln_status status = kiln_engine_build_from_memory(model.data, model.size, options, engine);
    kiln_options_destroy(options);
    return status;
}

static Session session_open(void) {
    Arena *arena = arena_scratch();
    Bytes model = model_of(perceptron_graph(arena, BATCH));
    const float *x = test_values(arena, (int64_t)BATCH * FEATURES, 1);
    Session session = {.engine = build_on("cpu", model)};
    CHECK_OK(kiln_context_create(session.engine, &session.context));
    CHECK_OK(run_perceptron(session.context, BATCH, x, session.expected));
    kiln_context_destroy(session.context);
    kiln_engine_destroy(session.engine);

    CHECK_OK(build_untuned(model, &session.engine));
    CHECK_OK(kiln_context_create(session.engine, &session.context));
    CHECK_OK(kiln_device_allocate(session.engine, X_BYTES, (void **)&session.x));
    CHECK_OK(kiln_device_allocate(session.engine, Y_BYTES, (void **)&session.y));
    CHECK_OK(kiln_device_copy(session.engine, session.x, x, X_BYTES));
    CHECK_OK(kiln_context_bind(session.context, "x", session.x, X_BYTES, KILN_MEMORY_DEVICE));
    return session;
}

static void session_close(const Session *session) {
    kiln_device_free(session->engine, session->x);
    kiln_device_free(session->engine, session->y);
    kiln_engine_destroy(session->engine);
    kiln_context_destroy(session->context);
    CHECK(resources() == 0);
}

static void check_run_into(const Session *session, char *buffer) {
    float y[BATCH * CLASSES] = {0};
    CHECK_OK(kiln_device_copy(session->engine, buffer, y, Y_BYTES));
    CHECK_OK(kiln_context_bind(session->context, "y", buffer, Y_BYTES, KILN_MEMORY_DEVICE));
    CHECK_OK(kiln_context_enqueue(session->context, NULL));
    CHECK_OK(kiln_context_synchronize(session->context));
    CHECK_OK(kiln_device_copy(session->engine, y, buffer, Y_BYTES));
    for (int i = 0; i < COUNT(y); i++)
        CHECK(fabsf(y[i] - session->expected[i]) < 1e-5F);
}

static void bad_pointers_are_refused_before_any_launch(void) {
    Session session = session_open();
    kiln_context *context = session.context;
    int64_t launches = calls_of("cuLaunchKernelEx");
    float host[BATCH * CLASSES];
    size_t extent;
    CHECK_OK(kiln_device_extent(session.engine, session.y + 16, &extent));
    CHECK(extent == Y_BYTES - 16);
    CHECK_REFUSED(kiln_context_bind(context, "y", session.y + 16, Y_BYTES, KILN_MEMORY_DEVICE), KILN_INVALID_ARGUMENT,
                  "output \"y\": 128 bytes are claimed");
    CHECK_REFUSED(kiln_context_bind(context, "y", host, Y_BYTES, KILN_MEMORY_DEVICE), KILN_INVALID_ARGUMENT,
                  "host memory");
    CHECK_OK(kiln_context_bind(context, "y", session.y, Y_BYTES / BATCH, KILN_MEMORY_DEVICE));
    CHECK_REFUSED(kiln_context_run(context), KILN_INVALID_ARGUMENT, "needs 128 bytes, but 32 were given");
    CHECK_OK(kiln_context_bind(context, "y", session.x, Y_BYTES, KILN_MEMORY_DEVICE));
    CHECK_REFUSED(kiln_context_run(context), KILN_INVALID_ARGUMENT, "overlap");
    void *freed;
    CHECK_OK(kiln_device_allocate(session.engine, Y_BYTES, &freed));
    CHECK_OK(kiln_context_bind(context, "y", freed, Y_BYTES, KILN_MEMORY_DEVICE));
    kiln_device_free(session.engine, freed);
    CHECK_REFUSED(kiln_context_run(context), KILN_INVALID_ARGUMENT, "has been freed");
    CHECK(calls_of("cuLaunchKernelEx") == launches);
    check_run_into(&session, session.y);
    session_close(&session);
}

static void rotating_buffers_replay_graphs(void) {
    enum { BUFFERS = 8, SETTLED = 3 * BUFFERS };
    Session session = session_open();
    char *buffers;
    CHECK_OK(kiln_device_allocate(session.engine, (size_t)BUFFERS * Y_BYTES + 4, (void **)&buffers));
    int64_t work = 0;
    for (int run = 0; run < 2 * SETTLED; run++) {
        if (run == SETTLED)
            work = calls_of("cuLaunchKernelEx") + calls_of("cuMemAlloc_v2");
        check_run_into(&session, buffers + (size_t)(run % BUFFERS) * Y_BYTES);
    }
    CHECK(work == calls_of("cuLaunchKernelEx") + calls_of("cuMemAlloc_v2"));
    check_run_into(&session, buffers + 4);
    kiln_device_free(session.engine, buffers);
    session_close(&session);
}

static void a_full_device_names_the_largest_users(void) {
    kiln_engine *engine;
    fail_call("cuMemAlloc_v2", CUDA_ERROR_OUT_OF_MEMORY, 0);
    CHECK_REFUSED(build_untuned(model_of(perceptron_graph(arena_scratch(), BATCH)), &engine), KILN_OUT_OF_MEMORY,
                  "are free; the largest users are \"w\" (2.0 KiB), ");
    CHECK(resources() == 0);
}

// The first call that gets far enough opens the GPU for good, so this comes before the others that do.
static void opening_a_gpu_survives_any_failed_allocation(void) {
    int times_grown = 0;
    kiln_code code = KILN_OUT_OF_MEMORY;
    for (int64_t allowed = 0; code == KILN_OUT_OF_MEMORY; allowed++) {
        const int64_t live = heap_live_blocks();
        heap_fail_after(allowed);
        kiln_status status = kiln_gpu_synchronize(0);
        heap_fail_after(-1);
        code = kiln_status_code(status);
        kiln_status_free(status);
        times_grown += heap_live_blocks() != live;
    }
    CHECK(code == KILN_OK && times_grown == 1);
}

static void free_data(void *data) { kiln_gpu_free(0, data); }
static void destroy_stream(void *stream) { kiln_gpu_stream_destroy(0, stream); }

static void copy_on_a_stream(void) {
    Arena *arena = arena_scratch();
    int is_capturing = 1;
    void *data, *stream;
    require_success(kiln_gpu_allocate(0, sizeof is_capturing, &data));
    arena_defer(arena, free_data, data);
    require_success(kiln_gpu_stream_create(0, &stream));
    arena_defer(arena, destroy_stream, stream);
    require_success(kiln_gpu_stream_is_capturing(0, stream, &is_capturing));
    require_success(kiln_gpu_copy(0, data, &is_capturing, sizeof is_capturing, stream));
    require_success(kiln_gpu_stream_synchronize(0, stream));
}

static void memory_and_streams_survive_any_failed_allocation(void) {
    const int64_t held = resources();
    check_any_allocation_may_fail(copy_on_a_stream, 1);
    CHECK(resources() == held);
}

static void memory_and_streams_need_no_engine(void) {
    const int64_t before = resources();
    const char text[] = "there and back";
    char copy[sizeof text] = "";
    void *data, *stream;
    CHECK(kiln_gpu_count() == 1);
    CHECK_REFUSED(kiln_gpu_allocate(1, 1, &data), KILN_NO_DEVICE, "no GPU cuda:1");
    CHECK_REFUSED(kiln_gpu_stream_create(-1, &stream), KILN_NO_DEVICE, "no GPU cuda:-1");
    CHECK_REFUSED(kiln_gpu_allocate(0, (size_t)1 << 40, &data), KILN_OUT_OF_MEMORY, "are needed");
    CHECK_OK(kiln_gpu_allocate(0, sizeof text, &data));
    CHECK_OK(kiln_gpu_stream_create(0, &stream));
    CHECK_OK(kiln_gpu_copy(0, data, text, sizeof text, stream));
    CHECK_OK(kiln_gpu_stream_synchronize(0, stream));
    CHECK_OK(kiln_gpu_copy(0, copy, data, sizeof text, NULL));
    CHECK_OK(kiln_gpu_synchronize(0));
    CHECK(strcmp(copy, text) == 0);
    kiln_gpu_stream_destroy(0, stream);
    kiln_gpu_free(0, data);
    CHECK(resources() == before);
}

static void a_callers_event_is_recorded(void) {
    Arena *arena = arena_scratch();
    CUevent event;
    gpu_enter_for(open_gpu(arena), arena);
    CHECK(driver.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING) == CUDA_SUCCESS);
    const int64_t before = calls_of("cuEventRecord");
    CHECK_OK(kiln_gpu_event_record(0, event, NULL));
    CHECK(calls_of("cuEventRecord") == before + 1 && driver.cuEventDestroy(event) == CUDA_SUCCESS);
}

// The device stays faulted, so this comes last.
static void after_a_fault_calls_explain_and_teardown_is_clean(void) {
    Session session = session_open();
    kiln_context *other;
    float y[BATCH * CLASSES];
    fail_call("cuLaunchKernelEx", ILLEGAL_ADDRESS, 1);
    CHECK_OK(kiln_context_set(session.context, "check", "1"));
    CHECK_REFUSED(kiln_context_run(session.context), KILN_DEVICE_FAULT, "node \"scores\" (MatMul)");
    CHECK_OK(kiln_context_set(session.context, "check", "0"));
    CHECK_REFUSED(kiln_context_run(session.context), KILN_DEVICE_FAULT, "kiln doctor --memtest");
    CHECK_REFUSED(kiln_context_synchronize(session.context), KILN_DEVICE_FAULT, "kiln doctor --memtest");
    CHECK_REFUSED(kiln_context_create(session.engine, &other), KILN_DEVICE_FAULT, "kiln doctor --memtest");
    CHECK_REFUSED(kiln_device_copy(session.engine, y, session.y, sizeof y), KILN_DEVICE_FAULT, "kiln doctor --memtest");
    session_close(&session);
}

int main(void) {
    if (!use_double())
        return 0;
    *(void **)&calls_of = double_symbol("kiln_double_calls");
    *(void **)&resources = double_symbol("kiln_double_resources");
    *(void **)&fail_call = double_symbol("kiln_double_fail");
    RUN(bad_pointers_are_refused_before_any_launch);
    RUN(rotating_buffers_replay_graphs);
    RUN(a_full_device_names_the_largest_users);
    RUN(opening_a_gpu_survives_any_failed_allocation);
    RUN(memory_and_streams_survive_any_failed_allocation);
    RUN(memory_and_streams_need_no_engine);
    RUN(a_callers_event_is_recorded);
    RUN(after_a_fault_calls_explain_and_teardown_is_clean);
    return 0;
}
