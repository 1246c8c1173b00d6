// What kernels report while they run, and cancellation: both reach the host through the context's flags.
#include "runtime/context.h"

#include "backend/labels.h"
#include "passes/pass_context.h"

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
    const Linker *linked = &context->engine->compiled->linked;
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
    states_settle(context, true);
    if (cancelled == CANCELLED_BY_CLOCK)
        fail(KILN_CANCELLED, "the run was cancelled: it passed its time limit of %g s", context->time_limit);
    if (cancelled)
        fail(KILN_CANCELLED, "the run was cancelled");
    report_fault(context, fault);
}

// ---- Runs that were queued earlier ----

static void raise_earlier(kiln_context *context, uint32_t fault) {
    if (fault)
        report_fault(context, fault);
    fail(KILN_CANCELLED, "the run was cancelled");
}

void context_settle_earlier_runs(kiln_context *context, bool may_wait) {
    if (context->has_queued_runs && may_wait)
        context->device->ops->synchronize(context->stream);
    // The clock's cancellation is for this call, which has started it.
    uint32_t expected = CANCELLED_BY_CALLER;
    const bool cancelled = __atomic_compare_exchange_n(&context->flags[CANCEL_FLAG], &expected, 0, false,
                                                       __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    if (!context->has_queued_runs)
        return;
    const uint32_t fault = __atomic_load_n(&context->flags[FAULT_FLAG], __ATOMIC_RELAXED);
    // The run that is about to be queued would follow the failed one, as its caller has not heard of that.
    context->states.runs_in_doubt += !may_wait && (fault || cancelled);
    if (may_wait || fault || cancelled)
        states_settle(context, fault || cancelled);
    if (!fault && !cancelled)
        return;
    if (fault)
        __atomic_store_n(&context->flags[FAULT_FLAG], 0, __ATOMIC_RELAXED);
    kiln_status status;
    CATCH(status, raise_earlier(context, fault));
    // A caller that waits on its own stream would never hear of it otherwise.
    if (fault)
        log_message(context->device->log, KILN_LOG_ERROR, "an earlier run, which was queued, gave wrong results: %s",
                    kiln_status_message(status));
    if (context->earlier_failure)
        kiln_status_free(status);
    else
        context->earlier_failure = status;
}

void context_forget_earlier_runs(kiln_context *context) {
    kiln_status_free(context->earlier_failure);
    context->earlier_failure = NULL;
    context->has_queued_runs = false;
}

void context_synchronize(kiln_context *context) {
    context->device->ops->synchronize(context->stream);
    kiln_status status, earlier = context->earlier_failure;
    context->earlier_failure = NULL;
    context->has_queued_runs = false;
    CATCH(status, context_poll(context));
    states_settle(context, false);
    if (earlier)
        kiln_status_free(status);
    if (earlier || status)
        fail_with(earlier ? earlier : status);
}
