#include "compile/dry_run.h"

#include "backend/resources.h"

static const double SERIES_US = 1500;
enum { SERIES = 3, MOST_RUNS = 50, RUNS_UNTIL_RECORDED = 2 };

DryRun dry_run_create(Arena *arena, const HarnessSetup *setup) {
    const Model *model = setup->model;
    DryRun run = {arena, *setup, NEW_ARRAY(arena, int64_t, model->symbols.count)};
    for (int i = 0; i < model->symbols.count; i++)
        run.symbols[i] = model->symbols.items[i]->typical;
    run.setup.stream = setup->device->ops->stream_create(setup->device, arena);
    return run;
}

// ---- Recording ----

static char *allocate(const DryRun *run, int64_t size) {
    return device_allocate(run->arena, run->setup.device, (size_t)max_i64(size, 1), "a rehearsal");
}

static void make_up_boundary(DryRun *run, const Program *program) {
    run->boundary = NEW_ARRAY(run->arena, char *, program->graph->inputs.count + program->graph->outputs.count);
    for (int i = 0; i < program->graph->inputs.count + program->graph->outputs.count; i++) {
        const Slot *slot = &program->slots.items[i];
        const int64_t size = slot->is_late ? 0 : dim_typical(slot->size);
        run->boundary[i] = allocate(run, size);
        if (slot->kind == BUFFER_INPUT && size)
            run->setup.device->ops->randomize(run->setup.stream, run->boundary[i], slot->node->dtype,
                                              size / dtype_size(slot->node->dtype), 1, 0, 1, (uint64_t)i + 1);
    }
}

static char **place_slots(DryRun *run, const Program *program) {
    Arena *arena = run->arena;
    int64_t *sizes = NEW_ARRAY(arena, int64_t, program->planned.count);
    int64_t *offsets = NEW_ARRAY(arena, int64_t, program->planned.count);
    for (int i = 0; i < program->planned.count; i++)
        sizes[i] = size_eval(program->slots.items[program->planned.items[i]].size, run->symbols);
    const int64_t size = memory_plan_offsets(&program->memory_plan, sizes, offsets);
    if (!run->activations || size > run->capacity)
        run->activations = allocate(run, run->capacity = size + size / 2);
    char **addresses = NEW_ARRAY(arena, char *, program->slots.count);
    for (int i = 0; i < program->graph->inputs.count + program->graph->outputs.count; i++)
        addresses[i] = run->boundary[i];
    program_place_slots(program, offsets, run->activations, addresses);
    return addresses;
}

// A kernel that another profile made knows its sizes by that profile's numbers.
static const int64_t *symbols_of(Arena *arena, const Kernel *kernel) {
    const Group *group = kernel->group;
    int64_t count = 0;
    for (int i = 0; i < group->n_symbols; i++)
        count = max_i64(count, group->symbols[i]->id + 1);
    int64_t *symbols = NEW_ARRAY(arena, int64_t, count);
    for (int i = 0; i < group->n_symbols; i++)
        symbols[group->symbols[i]->id] = group->symbols[i]->typical;
    return symbols;
}

static KernelArgs call_of(const DryRun *run, const Layer *layer, char *const *addresses) {
    void **ports = NEW_ARRAY(run->arena, void *, layer->group->n_ports);
    for (int i = 0; i < layer->group->n_ports; i++) {
        const Operand *operand = &layer->program->operands.items[layer->first_operand + i];
        ports[i] = (operand->weight ? (char *)operand->weight->address : addresses[operand->slot]) +
                   dim_typical(operand->offset);
    }
    return (KernelArgs){.ports = ports,
                        .symbols = symbols_of(run->arena, layer->choice->kernel),
                        .workspace = layer->workspace < 0 ? NULL : addresses[layer->workspace],
                        .stream = run->setup.stream,
                        .fault = run->setup.flags,
                        .fault_base = layer->fault_base};
}

LaunchList dry_run_record(DryRun *run, const Program *program) {
    Arena *arena = run->arena;
    const int count = program->n_leading;
    if (!run->boundary)
        make_up_boundary(run, program);
    char *const *addresses = place_slots(run, program);
    const Kernel **kernels = NEW_ARRAY(arena, const Kernel *, count);
    KernelArgs *calls = NEW_ARRAY(arena, KernelArgs, count);
    run->n_recorded++;
    LaunchList list = {.kernels = kernels,
                       .calls = calls,
                       .shape_key = DIGEST_OF("rehearsal", run->n_recorded),
                       .may_vary = NEW_ARRAY(arena, bool, count)};
    for (const Layer *layer = program->layers.items; layer < program->layers.items + count; layer++)
        if (!group_is_idle(layer->group, run->symbols)) {
            kernels[list.n_calls] = layer->choice->kernel;
            calls[list.n_calls++] = call_of(run, layer, addresses);
        }
    if (program->predecessors && list.n_calls == count)
        list.predecessors = arena_copy(arena, program->predecessors, (size_t)count * sizeof *list.predecessors);
    for (int i = 0; i < RUNS_UNTIL_RECORDED; i++)
        run->setup.device->ops->launch(run->setup.stream, &list);
    if (!run->runs) { // not from the layers' own times, some of which are only estimates
        run->runs = 1;
        run->first_us = dry_run_time(run, &list);
        run->runs = (int)fmin(ceil(SERIES_US / run->first_us), MOST_RUNS);
    }
    return list;
}

// ---- Timing ----

typedef struct {
    const DryRun *run;
    const LaunchList *list;
} Series;

static void enqueue_series(void *argument, Stream *stream) {
    const Series *series = argument;
    for (int i = 0; i < series->run->runs; i++)
        series->run->setup.device->ops->launch(stream, series->list);
}

// The run before the clock starts fills the cache, and keeps the device busy while the others are queued.
double dry_run_time(const DryRun *run, const LaunchList *list) {
    const DeviceOps *ops = run->setup.device->ops;
    ops->launch(run->setup.stream, list);
    return ops->time(run->setup.stream, (Work){enqueue_series, &(Series){run, list}}) / run->runs;
}

// They take turns, since the device's clock drifts.
bool dry_run_beats(const DryRun *run, const LaunchList *challenger, const LaunchList *best, double least_gain) {
    for (int i = 0; i < SERIES; i++)
        if (dry_run_time(run, challenger) > dry_run_time(run, best) * (1 - least_gain))
            return false;
    return true;
}
