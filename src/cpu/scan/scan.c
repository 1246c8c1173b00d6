// Running sums, products and extremes along the last axis.
#include "cpu/interpreter/elementwise.h"
#include "cpu/tactics.h"

enum { CHUNK = 512 };

static const double ELEMENT_NS = 2;

typedef struct {
    const Kernel *kernel;
    const KernelArgs *call;
    BlockRoutine combine;
    int64_t rows, length, tasks;
} ScanRun;

static void scan_row(const ScanRun *run, int64_t row) {
    const Group *group = run->kernel->group;
    const Routines *routines = routines_of(run->kernel->device);
    const DType from_type = group->anchor->in[0]->dtype;
    const DType to_type = output_type(group, 0);
    const DType compute = dtype_compute(from_type);
    const int size = dtype_size(compute);
    const char *from = operand_data(group, run->call, 0);
    char *to = output_data(group, run->call, 0);
    Scalar memory[1 + CHUNK]; // the total so far lies just before a chunk
    char *chunk = (char *)memory + size;
    for (int64_t at = 0; at < run->length; at += CHUNK) {
        const int64_t count = min_i64(CHUNK, run->length - at);
        const int64_t index = row * run->length + at;
        convert_elements(routines, chunk, compute, from + index * dtype_size(from_type), from_type, count);
        char *first = at ? chunk : chunk + size;
        run->combine((StridedBlock[]){{first, 0, size}, {first - size, 0, size}, {first, 0, size}}, 1,
                     at ? count : count - 1);
        convert_elements(routines, to + index * dtype_size(to_type), to_type, chunk, compute, count);
        memcpy(memory, chunk + (count - 1) * size, (size_t)size);
    }
}

static void rows_task(void *argument, int64_t task, int worker) {
    (void)worker;
    const ScanRun *run = argument;
    for (int64_t row = share_start(run->rows, run->tasks, task); row < share_start(run->rows, run->tasks, task + 1);
         row++)
        scan_row(run, row);
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    (void)device;
    if (group->kind == GROUP_SCAN)
        propose_time(proposals, typical_elements(&group->anchor->shape) * ELEMENT_NS);
}

static void load(Kernel *kernel, Bytes built) {
    (void)built;
    const Shape *shape = &kernel->group->anchor->shape;
    kernel->state = arena_copy(kernel->arena, (Dim[]){shape_product(shape, 0, shape->rank - 1)}, sizeof(Dim));
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const Node *anchor = kernel->group->anchor;
    ScanRun run = {
        .kernel = kernel,
        .call = call,
        .combine = scalar_routine_for_map(combine_map(anchor->attrs.combine), dtype_compute(anchor->dtype)),
        .rows = evaluate(call, *(const Dim *)kernel->state),
        .length = evaluate(call, anchor->shape.dims[anchor->shape.rank - 1]),
    };
    const int threads = threads_for(kernel->device, (double)(run.rows * run.length) * ELEMENT_NS);
    run.tasks = min_i64(run.rows, threads);
    parallel_for(threads, run.tasks, rows_task, &run);
}

const Tactic cpu_scan = {.name = "scan.scalar", .generic = true, .propose = propose, .load = load, .enqueue = enqueue};
