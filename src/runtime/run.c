// Preparing, queueing and finishing a run.
#include "runtime/context.h"

#include "base/hash.h"
#include "passes/context.h"
#include "plan/report.h"

#include <string.h>

// Beyond the planned shape, a new block for the activations is this fraction larger than it has to be.
// ---- Preparing ----

static _Noreturn void fail_activations(const kiln_context *context, size_t size) {
    const Frame *frame = context->main;
    LargestUsers users = {0};
    for (int i = 0; i < frame->program->planned.count; i++)
        largest_users_add(&users, slot_label(&frame->program->slots.items[frame->program->planned.items[i]]),
                          frame->sizes[i]);
    device_fail_memory(context->device, size, "the activations", largest_users_text(arena_scratch(), &users));
}

static char *activation_memory(kiln_context *context, size_t size) {
    if (context->given_memory) {
        if (size > context->given_size)
            fail(KILN_INVALID_ARGUMENT,
                 "the activation memory is too small: these shapes need %zu bytes, but %zu were given", size,
                 context->given_size);
        return context->given_memory;
    }
    if (!context->activations || context->activations->capacity < size) {
        if (context->activations) {
            pool_release(context->pool, context->activations);
            context->activations = NULL;
            pool_trim(context->pool);
        }
        size_t planned = (size_t)plan_memory_size(context->engine->plan);
        size_t reserve = size <= planned ? planned : 0;
        context->activations = pool_try_acquire(context->pool, size, reserve, "activations");
        if (!context->activations)
            fail_activations(context, size);
        context->activations->state = BLOCK_KEPT;
    }
    return context->activations->data;
}

static bool touches_boundary(const Layer *layer) {
    for (int i = 0; i < layer->group->n_ports; i++) {
        BufferKind kind = layer->group->ports[i].buffer->kind;
        if (kind == BUFFER_INPUT || kind == BUFFER_OUTPUT)
            return true;
    }
    return false;
}

static void list_calls(kiln_context *context, const char *memory) {
    const Program *program = context->main->program;
    Prepared *prepared = &context->prepared;
    int count = 0;
    for (int i = 0; i < program->n_leading; i++) {
        const Layer *layer = &program->layers.items[i];
        if (group_is_idle(layer->group, context->symbols))
            continue;
        prepared->kernels[count] = layer->choice->kernel;
        prepared->calls[count] = frame_call(context, context->main, layer);
        prepared->touches_user_buffer[count++] = touches_boundary(layer);
    }
    prepared->list.n_calls = count;
    uint64_t key = hash_word((uint64_t)program->number, (uintptr_t)memory);
    key = hash_word(key, (uint64_t)context->overflow_limit);
    for (int i = 0; i < context->engine->n_inputs; i++)
        key = hash_bytes(key, context->bindings[i].shape, (size_t)context->engine->tensors[i].rank * sizeof(int64_t));
    prepared->list.shape_key = key;
}

static void patch_calls(kiln_context *context) {
    Frame *frame = context->main;
    const Program *program = frame->program;
    for (int i = 0; i < program->boundary_operands.count; i++) {
        int operand = program->boundary_operands.items[i];
        frame->ports[operand] = frame->addresses[program->operands.items[operand].slot] + frame->port_offsets[operand];
    }
    uint64_t key = 0;
    for (int i = 0; i < context->engine->n_tensors; i++)
        if (!context->bindings[i].is_late)
            key = hash_word(key, (uintptr_t)frame->addresses[i]);
    context->prepared.list.address_key = key;
}

static void prepare(kiln_context *context) {
    if (context->readiness == BUFFERS_READY)
        return;
    context_resolve_shapes(context);
    context_place_buffers(context);
    if (context->is_checked) // it starts afresh for each run
        return;
    if (context->readiness < MEMORY_READY) {
        char *memory = activation_memory(context, frame_measure(context->main, context->symbols));
        frame_place(context->main, memory);
        list_calls(context, memory);
    }
    patch_calls(context);
    context->readiness = BUFFERS_READY;
}

// ---- What went wrong ----

// The product, attention or recurrence of the same group whose result leads to the node; or NULL.
static const Node *layer_before(const Group *group, const Node *node) {
    bool *is_needed = NEW_ARRAY(arena_scratch(), bool, group->n_nodes);
    is_needed[node->id] = true;
    for (int id = node->id; id >= 0; id--) {
        const Node *earlier = group->nodes[id];
        if (is_needed[id] && node_is_layer(earlier))
            return earlier;
        for (int i = 0; is_needed[id] && i < earlier->n_in; i++)
            is_needed[earlier->in[i]->id] = true;
    }
    return NULL;
}

static _Noreturn void report_overflow(const Group *group, const Node *node) {
    Arena *scratch = arena_scratch();
    const Node *layer = layer_before(group, node);
    const char *after = layer && layer->origin != node->origin
                            ? arena_format(scratch, ", after %s", origin_label(scratch, layer->origin))
                            : "";
    fail(KILN_BAD_DATA,
         "%s%s: a value overflows float16, which ends at 65504. Build with these inputs as calibration data, which "
         "keeps such tensors in float32, or with the precision bf16",
         origin_label(scratch, node->origin), after);
}

static _Noreturn void report_fault(kiln_context *context, uint32_t fault) {
    const Linker *linked = &context->engine->plan->linked;
    const Origin *origin = NULL;
    for (int i = 0; i < linked->layers.count; i++) {
        const Layer *layer = linked->layers.items[i];
        if (fault - layer->fault_base >= (uint32_t)layer->group->n_nodes)
            continue;
        const Node *node = layer->group->nodes[fault - layer->fault_base];
        if (node->overflow_check) {
            context->overflowed = node;
            report_overflow(layer->group, node);
        }
        origin = node->origin;
    }
    fail(KILN_BAD_DATA, "%s: an index in the data is out of range", origin_label(arena_scratch(), origin));
}

void context_poll(kiln_context *context) {
    uint32_t cancelled = __atomic_load_n(&context->flags[CANCEL_FLAG], __ATOMIC_RELAXED);
    uint32_t fault = __atomic_load_n(&context->flags[FAULT_FLAG], __ATOMIC_RELAXED);
    if (!cancelled && !fault)
        return;
    // Kernels that are still running must see the flag, and must not report into the next run.
    context->has_results = false;
    context->device->ops->synchronize(context->stream);
    __atomic_store_n(&context->flags[FAULT_FLAG], 0, __ATOMIC_RELAXED);
    __atomic_store_n(&context->flags[CANCEL_FLAG], 0, __ATOMIC_RELAXED);
    if (cancelled == CANCELLED_BY_CLOCK)
        fail(KILN_CANCELLED, "the run was cancelled: it passed its time limit of %g s", context->time_limit);
    if (cancelled)
        fail(KILN_CANCELLED, "the run was cancelled");
    report_fault(context, fault);
}

// ---- Running ----

static void execute(kiln_context *context) {
    Frame *frame = context->main;
    const Program *program = frame->program;
    const Symbol *run_counter = context->variant->model->run_counter;
    bool one_by_one = context->is_checked || context->layer_times;
    if (run_counter)
        context->symbols[run_counter->id] = context->n_runs;
    context->n_runs++;
    if (!one_by_one && context->prepared.list.n_calls) {
        LaunchList list = context->prepared.list;
        if (run_counter)
            list.shape_key = hash_word(list.shape_key, (uint64_t)context->n_runs);
        context->device->ops->launch(context->stream, &list);
    }
    if (one_by_one || program->n_leading < program->layers.count) {
        pool_end_run(context->pool);
        frame_run(context, frame, one_by_one ? 0 : program->n_leading);
    }
}

static void begin(kiln_context *context) {
    context->has_results = false;
    context->findings = (Findings){0};
    if (!context->device->is_host && context->device->ops->stream_is_capturing(context->stream)) {
        if (context->is_checked)
            fail(KILN_UNSUPPORTED,
                 "checked mode waits after each layer, so it cannot run while the stream is being captured");
        context->pool->is_captured = true;
    }
    context_resolve_shapes(context);
    // Before any allocation, which could take the place of a buffer that was freed.
    context_check_pointers(context);
    prepare(context);
    context_copy_inputs(context);
}

void context_enqueue(kiln_context *context) {
    begin(context);
    execute(context);
    context_collect_outputs(context);
    if (context->is_checked)
        checked_finish(context);
}

void context_synchronize(kiln_context *context) {
    context->device->ops->synchronize(context->stream);
    context_poll(context);
}

// ---- Timing ----

typedef struct {
    kiln_context *context;
    int runs;
    kiln_status (*before_run)(void *user);
    void *user;
} Series;

static void enqueue_series(void *argument, Stream *stream) {
    (void)stream;
    const Series *series = argument;
    for (int i = 0; i < series->runs; i++) {
        kiln_status status = series->before_run ? series->before_run(series->user) : NULL;
        if (status)
            fail_with(status);
        prepare(series->context);
        execute(series->context);
        context_poll(series->context);
    }
}

static void refuse_checked(const kiln_context *context) {
    if (context->is_checked)
        fail(KILN_INVALID_ARGUMENT, "runs in checked mode cannot be timed");
}

double context_time(kiln_context *context, int runs, kiln_status (*before_run)(void *user), void *user) {
    refuse_checked(context);
    if (runs < 1)
        fail(KILN_INVALID_ARGUMENT, "at least one run must be timed, not %d", runs);
    begin(context);
    Series series = {context, runs, before_run, user};
    double microseconds = context->device->ops->time(context->stream, (Work){enqueue_series, &series});
    context_collect_outputs(context);
    context_synchronize(context);
    return microseconds / 1000 / runs;
}

void context_time_layers(kiln_context *context, double *milliseconds, int count) {
    refuse_checked(context);
    int n_layers = context->engine->plan->linked.layers.count;
    if (count < n_layers)
        fail(KILN_INVALID_ARGUMENT, "the engine has %d layers, but there is room for the times of only %d", n_layers,
             count);
    begin(context);
    memset(milliseconds, 0, (size_t)n_layers * sizeof *milliseconds);
    context->layer_times = milliseconds;
    kiln_status status;
    CATCH(status, execute(context));
    context->layer_times = NULL;
    if (status)
        fail_with(status);
    context_collect_outputs(context);
    context_synchronize(context);
    for (int i = 0; i < n_layers; i++)
        milliseconds[i] /= 1000;
}
