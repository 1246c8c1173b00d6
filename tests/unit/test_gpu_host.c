// The host side of the GPU back end: on the test double, or with the argument "real" on a GPU.
#include "gpu_check.h"

#include "cuda/doctor/memtest.h"
#include "cuda/driver/weight_prefetch.h"

#include <math.h>

enum { LENGTH = 300, BYTES = LENGTH * sizeof(int), STEPS = 4, BUFFERS = 40, THREADS = 128 };

static bool on_double;
static Arena *code_arena;

static int64_t calls(const char *name) {
    int64_t (*count)(const char *);
    *(void **)&count = double_symbol("kiln_double_calls");
    return count(name);
}

static int64_t resources(void) {
    int64_t (*count)(void);
    *(void **)&count = double_symbol("kiln_double_resources");
    return count();
}

static void fail_next(const char *name, CUresult result) {
    void (*plan_failure)(const char *, int, int);
    *(void **)&plan_failure = double_symbol("kiln_double_fail");
    plan_failure(name, result, 0);
}

// ---- A run of several kernels, each of which adds 1. The first and the last touch the user's buffers. ----

static const char add_one[] = "#include \"primitives/common.cuh\"\n"
                              "struct Args { char *workspace; unsigned *fault; u64 fault_base; int *ports[2]; };\n"
                              "typedef int Raw; typedef int Index;\n"
                              "enum { THREADS = 128, WIDTH = 1, PIECES = 300, PIECES_PER_ROW = 1 };\n"
                              "DEVICE void finish_piece(const Args &args, int row, int, const int *values) {\n"
                              "    args.ports[1][row] = values[0] + 1;\n"
                              "}\n";

static void enqueue_add_one(const Kernel *kernel, const KernelArgs *call) {
    const GpuGrid grid = {{divide_up(LENGTH, THREADS)}, THREADS};
    gpu_launch(kernel, call, kernel->state, grid, (void *[]){(void *)&call->ports[0]}, 1);
}

static void enqueue_after_fill(const Kernel *kernel, const KernelArgs *call) {
    kernel->device->ops->fill(call->stream, call->ports[1], 0, BYTES);
    enqueue_add_one(kernel, call);
}

typedef struct {
    Device *device;
    Stream *stream;
    Tactic tactic;
    Port ports[2];
    Packing packing;
    Group group;
    Kernel kernel;
    int *inputs[BUFFERS], *outputs[BUFFERS], *between[STEPS - 1];
    int n_runs;
} Rig;

static Rig *create_rig(Arena *arena) {
    Rig *rig = NEW(arena, Rig);
    rig->device = open_gpu(arena);
    rig->stream = rig->device->ops->stream_create(rig->device, arena);
    rig->tactic.enqueue = enqueue_add_one;
    Node *tensor = NEW(arena, Node);
    *tensor = (Node){.dtype = KILN_INT32, .shape = SHAPE(dim_of(LENGTH))};
    rig->ports[0] = rig->ports[1] = (Port){tensor, {dim_of(1)}};
    rig->group = (Group){.ports = rig->ports, .n_inputs = 1, .n_ports = 2};
    rig->kernel = (Kernel){&rig->tactic, &rig->group, rig->device, .arena = arena, .packings = &rig->packing};
    static Bytes code;
    if (!code.data)
        code = gpu_compile(rig->device, code_arena, "library/finish.cu", add_one);
    rig->kernel.state = gpu_function(gpu_load(&rig->kernel, code), "finish", 0);
    for (int i = 0; i < BUFFERS; i++) {
        rig->inputs[i] = allocate_on_gpu(rig->device, arena, BYTES);
        rig->outputs[i] = allocate_on_gpu(rig->device, arena, BYTES);
    }
    for (int i = 0; i < STEPS - 1; i++)
        rig->between[i] = allocate_on_gpu(rig->device, arena, BYTES);
    return rig;
}

static void launch(Rig *rig, uint64_t shape, int buffer) {
    void *ports[STEPS + 1] = {[0] = rig->inputs[buffer], [STEPS] = rig->outputs[buffer]};
    const Kernel *kernels[STEPS];
    KernelArgs list[STEPS];
    const bool touches[STEPS] = {[0] = true, [STEPS - 1] = true};
    for (int i = 0; i < STEPS; i++) {
        if (i > 0)
            ports[i] = rig->between[i - 1];
        kernels[i] = &rig->kernel;
        list[i] = (KernelArgs){.ports = &ports[i], .stream = rig->stream};
    }
    rig->device->ops->launch(rig->stream,
                             &(LaunchList){STEPS, kernels, list, {{shape}}, {{(uint64_t)buffer}}, touches});
}

static int set_input(Rig *rig, int buffer) {
    int values[LENGTH];
    const int first = ++rig->n_runs * 1000;
    for (int i = 0; i < LENGTH; i++)
        values[i] = first + i;
    rig->device->ops->copy(rig->stream, rig->inputs[buffer], values, BYTES);
    return first;
}

static void check_output(Rig *rig, int buffer, int first) {
    int values[LENGTH];
    rig->device->ops->copy(rig->stream, values, rig->outputs[buffer], BYTES);
    rig->device->ops->synchronize(rig->stream);
    for (int i = 0; i < LENGTH; i++)
        CHECK(values[i] == first + i + STEPS);
}

static void run(Rig *rig, uint64_t shape, int buffer) {
    const int first = set_input(rig, buffer);
    launch(rig, shape, buffer);
    check_output(rig, buffer, first);
}

// Runs, and holds the driver's calls to these counts.
static void run_costing(Rig *rig, uint64_t shape, int buffer, int launches, int recordings, int patches) {
    const char *names[] = {"cuLaunchKernelEx", "cuGraphInstantiateWithFlags", "cuGraphExecKernelNodeSetParams_v2",
                           "cuMemAlloc_v2"};
    int64_t expected[] = {launches, recordings, patches, 0};
    for (int i = 0; i < COUNT(names) && on_double; i++)
        expected[i] += calls(names[i]);
    run(rig, shape, buffer);
    for (int i = 0; i < COUNT(names) && on_double; i++)
        CHECK(calls(names[i]) == expected[i]);
}

// ---- Graphs ----

static void test_graphs_are_reused(void) {
    Rig *rig = create_rig(arena_scratch());
    run_costing(rig, 1, 0, STEPS, 0, 0);
    run_costing(rig, 1, 0, STEPS, 1, 0);
    run_costing(rig, 1, 0, 0, 0, 0);
    for (int buffer = 1; buffer < 8; buffer++)
        run_costing(rig, 1, buffer, 0, 0, 2);
    for (int buffer = 0; buffer < 7; buffer++)
        run_costing(rig, 1, buffer, STEPS, 1, 0);
    for (int buffer = 0; buffer < 8; buffer++)
        run_costing(rig, 1, buffer, 0, 0, 0);
}

static void test_patching_leaves_queued_runs_alone(void) {
    Rig *rig = create_rig(arena_scratch());
    int firsts[BUFFERS];
    for (int round = 0; round < 3; round++) {
        for (int buffer = 0; buffer < BUFFERS; buffer++)
            firsts[buffer] = set_input(rig, buffer);
        for (int buffer = 0; buffer < BUFFERS; buffer++)
            launch(rig, 1, buffer);
        for (int buffer = 0; buffer < BUFFERS; buffer++)
            check_output(rig, buffer, firsts[buffer]);
    }
}

static void test_foreign_work_is_not_patched(void) {
    Rig *rig = create_rig(arena_scratch());
    rig->tactic.enqueue = enqueue_after_fill;
    run(rig, 1, 0);
    run_costing(rig, 1, 0, STEPS, 1, 0);
    run_costing(rig, 1, 1, STEPS, 0, 0);
    run_costing(rig, 1, 1, STEPS, 1, 0);
    run_costing(rig, 1, 0, 0, 0, 0);
}

static void test_graphs_are_bounded(void) {
    Rig *rig = create_rig(arena_scratch());
    int64_t halfway = 0;
    for (int shape = 0; shape < 200; shape++) {
        launch(rig, shape, 0);
        run(rig, shape, 0);
        halfway = shape == 100 && on_double ? resources() : halfway;
    }
    CHECK(!on_double || resources() == halfway);
}

static void test_the_callers_stream_and_capture(void) {
    Rig *rig = create_rig(arena_scratch());
    const DeviceOps *ops = rig->device->ops;
    CUstream native;
    CUgraph graph;
    CUgraphExec executable;
    CHECK(driver.cuStreamCreate(&native, CU_STREAM_NON_BLOCKING) == CUDA_SUCCESS);
    CHECK(driver.cuStreamBeginCapture(native, 0) == CUDA_SUCCESS);
    ops->stream_redirect(rig->stream, false, native);
    CHECK(ops->stream_is_capturing(rig->stream));
    Arena *brief = arena_scratch();
    allocate_on_gpu(rig->device, brief, BYTES);
    ops->allocate_flags(rig->device, brief, 1);
    arena_destroy(brief);
    for (int i = 0; i < 3; i++)
        launch(rig, 1, 0);
    ops->stream_redirect(rig->stream, true, NULL);
    CHECK(driver.cuStreamEndCapture(native, &graph) == CUDA_SUCCESS);
    CHECK(driver.cuGraphInstantiateWithFlags(&executable, graph, 0) == CUDA_SUCCESS);

    int first = set_input(rig, 0);
    ops->synchronize(rig->stream);
    CHECK(driver.cuGraphLaunch(executable, native) == CUDA_SUCCESS);
    CHECK(driver.cuStreamSynchronize(native) == CUDA_SUCCESS);
    check_output(rig, 0, first);
    driver.cuGraphExecDestroy(executable);
    driver.cuGraphDestroy(graph);

    // Work keeps its order across streams, even once one of them is gone.
    first = set_input(rig, 1);
    ops->stream_redirect(rig->stream, false, native);
    launch(rig, 1, 1);
    ops->stream_redirect(rig->stream, true, NULL);
    driver.cuStreamDestroy(native);
    check_output(rig, 1, first);
}

static void test_a_refused_graph_only_costs_time(void) {
    const char *steps[] = {"cuLaunchKernelEx", "cuStreamGetCaptureInfo_v2", "cuGraphInstantiateWithFlags",
                           "cuGraphExecKernelNodeSetParams_v2"};
    Rig *rig = create_rig(arena_scratch());
    for (int i = 0; i < COUNT(steps); i++) {
        run(rig, i, 0);
        fail_next(steps[i], CUDA_ERROR_OUT_OF_MEMORY);
        for (int buffer = 0; buffer < 4; buffer++)
            run(rig, i, buffer / 2);
    }
}

static void test_weight_prefetches_fit_the_cache(void) {
    enum { N_CALLS = 5, MIB = 1 << 20 };
    Arena *arena = arena_scratch();
    Device *device = cuda_open(arena, &(DeviceOptions){.absent_sm = 80}); // with a cache of 40 MiB
    const size_t weight_bytes[N_CALLS] = {MIB, 100, 2 * MIB, 30 * MIB, MIB};
    Node tensor = {.dtype = KILN_INT32};
    const Group group = {GROUP_MATMUL, .ports = &(Port){&tensor, .is_constant = true}, .n_inputs = 1, .n_ports = 1};
    Kernel kernels[N_CALLS];
    const Kernel *listed[N_CALLS];
    Packing packings[N_CALLS];
    void *addresses[N_CALLS];
    KernelArgs list[N_CALLS];
    for (int i = 0; i < N_CALLS; i++) {
        packings[i] = (Packing){weight_bytes[i]};
        kernels[i] = (Kernel){.group = &group, .packings = &packings[i]};
        listed[i] = &kernels[i];
        addresses[i] = arena_alloc(arena, 1, 1);
        list[i] = (KernelArgs){&addresses[i]};
    }
    const Bytes *weight_prefetch = plan_weight_prefetches(arena, device, &(LaunchList){N_CALLS, listed, list});
    CHECK(weight_prefetch[0].data == addresses[2] && weight_prefetch[0].size == 2 * MIB);
    CHECK(weight_prefetch[2].data == addresses[3] && weight_prefetch[2].size == 5 * MIB);
    CHECK(weight_prefetch[3].size == 0 && weight_prefetch[4].size == 0);
}

// ---- Memory ----

static void test_pointers_are_checked(void) {
    Arena *arena = arena_scratch();
    Device *device = open_gpu(arena);
    const DeviceOps *ops = device->ops;
    char *data = ops->allocate(device, 1000), ordinary[8];
    ops->check_pointer(device, data + 200, 800);
    CHECK(ops->extent(device, data + 200) == 800);
    ops->check_pointer(device, ops->allocate_flags(device, arena, 2), 8);
    CHECK_FAILS(ops->check_pointer(device, data + 200, 801), KILN_INVALID_ARGUMENT, "ends after 800");
    CHECK_FAILS(ops->check_pointer(device, ordinary, 8), KILN_INVALID_ARGUMENT, "host memory");
    ops->release(device, data);
    CHECK_FAILS(ops->check_pointer(device, data, 8), KILN_INVALID_ARGUMENT, "freed");
    CHECK(!ops->allocate(device, (size_t)1 << 46));
    if (!on_double)
        return;
    Device *other = cuda_open(arena, &(DeviceOptions){.ordinal = 1});
    CHECK_FAILS(ops->check_pointer(device, allocate_on_gpu(other, arena, 8), 8), KILN_INVALID_ARGUMENT, "of cuda:1");
    CHECK_FAILS(cuda_open(arena, &(DeviceOptions){.ordinal = 2}), KILN_NO_DEVICE, "the driver reports 2");
}

typedef struct {
    Rig *rig;
    uint8_t *byte;
} Saboteur;

static int flip_a_bit_halfway(void *user, const char *phase, int64_t done, int64_t total) {
    (void)phase;
    const Saboteur *saboteur = user;
    Stream *stream = saboteur->rig->stream;
    const DeviceOps *ops = saboteur->rig->device->ops;
    uint8_t value = 0;
    ops->copy(stream, &value, saboteur->byte, 1);
    ops->synchronize(stream);
    value ^= (done == total / 2) << 5;
    ops->copy(stream, saboteur->byte, &value, 1);
    ops->synchronize(stream);
    return 0;
}

static void test_the_memory_test_finds_a_flipped_bit(void) {
    enum { SIZE = 40000, WORD = 39992, BYTE_IN_WORD = 3 };
    Arena *arena = arena_scratch();
    Rig *rig = create_rig(arena);
    uint8_t *data = allocate_on_gpu(rig->device, arena, SIZE);
    const Region regions[] = {{allocate_on_gpu(rig->device, arena, SIZE), SIZE}, {data, SIZE}};
    rig->device->log =
        &(Log){.progress = flip_a_bit_halfway, .progress_user = &(Saboteur){rig, data + WORD + BYTE_IN_WORD}};
    const MemoryVerdict verdict = test_regions(rig->device, regions, COUNT(regions));
    CHECK(verdict.n_bad_reads == 1 && verdict.n_bad_words == 1);
    CHECK(verdict.bad_words[0].address == device_address(data + WORD));
    CHECK(verdict.bad_words[0].bits == 1ULL << (8 * BYTE_IN_WORD + 5));
}

// ---- Test data and timing ----

static void check_test_data(Rig *rig, Arena *arena, DType dtype, double amplitude) {
    enum { ELEMENTS = 9000, CHANGED = 8191 };
    const DeviceOps *ops = rig->device->ops;
    const size_t bytes = (size_t)ELEMENTS * dtype_size(dtype);
    void *data = allocate_on_gpu(rig->device, arena, bytes), *reference = allocate_on_gpu(rig->device, arena, bytes);
    void *host = arena_alloc_raw(arena, bytes);
    ops->randomize(rig->stream, data, dtype, ELEMENTS, ELEMENTS, 0, amplitude, 7);
    ops->randomize(rig->stream, reference, dtype, ELEMENTS, ELEMENTS, 0, amplitude, 7);
    ops->copy(rig->stream, host, data, bytes);
    Difference difference = ops->compare(rig->stream, data, reference, dtype, ELEMENTS);
    double squares = 0, lowest = INFINITY, highest = -INFINITY;
    for (int i = 0; i < ELEMENTS; i++) {
        const double value = scalar_to_double(dtype, scalar_load(dtype, host, i));
        squares += value * value;
        lowest = fmin(lowest, value);
        highest = fmax(highest, value);
    }
    const bool is_float = dtype_is_float(dtype);
    CHECK(highest <= amplitude && highest > 0.9 * amplitude);
    CHECK(is_float ? lowest >= -amplitude && lowest < -0.9 * amplitude : lowest == 0);
    CHECK(difference.error_squares == 0 && difference.mismatches == 0);
    CHECK(difference.largest_reference == fmax(highest, -lowest));
    CHECK(fabs(difference.reference_squares - squares) <= 1e-9 * squares);

    const double old = scalar_to_double(dtype, scalar_load(dtype, host, CHANGED)), changed = old == 0;
    scalar_store(dtype, host, CHANGED, scalar_from_double(dtype, changed));
    if (is_float)
        scalar_store(dtype, host, 0, scalar_from_double(dtype, NAN));
    ops->copy(rig->stream, data, host, bytes);
    difference = ops->compare(rig->stream, data, reference, dtype, ELEMENTS);
    CHECK(difference.mismatches == 1 && difference.largest_error == fabs(old - changed));
}

static void test_random_data_and_comparison(void) {
    Arena *arena = arena_scratch();
    Rig *rig = create_rig(arena);
    const DType dtypes[] = {KILN_FLOAT32, KILN_FLOAT16, KILN_BFLOAT16, KILN_FLOAT64, KILN_FLOAT8_E4M3FN,
                            KILN_INT8,    KILN_UINT16,  KILN_INT32,    KILN_INT64};
    for (int i = 0; i < COUNT(dtypes); i++)
        check_test_data(rig, arena, dtypes[i], 4);
    check_test_data(rig, arena, KILN_BOOL, 1);
}

static void enqueue_run(void *rig, Stream *stream) {
    (void)stream;
    launch(rig, 1, 0);
}

static void test_timing_runs_the_work(void) {
    Rig *rig = create_rig(arena_scratch());
    const int first = set_input(rig, 0);
    CHECK(rig->device->ops->time_repeated(rig->stream, (Work){enqueue_run, rig}, 2000) > 0);
    check_output(rig, 0, first);
}

// ---- Faults ----

static void exercise(void) {
    Rig *rig = create_rig(arena_scratch());
    for (int turn = 0; turn < 4; turn++)
        run(rig, 1, turn == 2);
    rig->device->ops->time_repeated(rig->stream, (Work){enqueue_run, rig}, 1);
}

static void test_no_failed_allocation_leaks(void) {
    check_any_allocation_may_fail(exercise, 1);
    CHECK(resources() == 0);
}

static void test_a_fault_sticks(void) {
    Rig *rig = create_rig(arena_scratch());
    run(rig, 1, 0);
    run(rig, 1, 0);
    fail_next("cuStreamSynchronize", CUDA_ERROR_ILLEGAL_ADDRESS);
    CHECK_FAILS(run(rig, 1, 0), KILN_DEVICE_FAULT, "kiln doctor --memtest");
    CHECK_FAILS(launch(rig, 1, 0), KILN_DEVICE_FAULT, "kiln doctor --memtest");
    CHECK_FAILS(launch(rig, 1, 1), KILN_DEVICE_FAULT, "kiln doctor --memtest");
    CHECK_FAILS(launch(rig, 2, 0), KILN_DEVICE_FAULT, "kiln doctor --memtest");
    CHECK_FAILS(rig->device->ops->allocate(rig->device, 1), KILN_DEVICE_FAULT, "kiln doctor --memtest");
}

int main(int argc, char **argv) {
    on_double = argc < 2 || strcmp(argv[1], "real") != 0;
    setenv("KILN_DOUBLE_GPUS", "2", 1);
    if (on_double && !use_double())
        return 0;
    code_arena = arena_create(NULL);
    RUN(test_graphs_are_reused);
    RUN(test_patching_leaves_queued_runs_alone);
    RUN(test_foreign_work_is_not_patched);
    RUN(test_graphs_are_bounded);
    RUN(test_the_callers_stream_and_capture);
    RUN(test_weight_prefetches_fit_the_cache);
    RUN(test_pointers_are_checked);
    RUN(test_the_memory_test_finds_a_flipped_bit);
    RUN(test_random_data_and_comparison);
    RUN(test_timing_runs_the_work);
    if (on_double) {
        RUN(test_a_refused_graph_only_costs_time);
        RUN(test_no_failed_allocation_leaks);
        RUN(test_a_fault_sticks);
        CHECK(resources() == 0);
    }
    arena_destroy(code_arena);
    return 0;
}
