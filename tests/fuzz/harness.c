#include "harness.h"

#include "base/arena.h"

#include <kiln/inspect.h>
#include <kiln/network.h>
#include <kiln/refit.h>
#include <kiln/state.h>
#include <stdio.h>
#include <stdlib.h>

enum { DYNAMIC_SIZE = 3 };

int harness_runs;

bool succeeded(kiln_status status) {
    if (kiln_status_code(status) == KILN_INTERNAL) {
        (void)fprintf(stderr, "%s\n", kiln_status_message(status));
        abort();
    }
    bool is_success = !status;
    kiln_status_free(status);
    return is_success;
}

kiln_options *harness_options(void) {
    kiln_options *options;
    const int64_t until_failure = heap_fail_after(-1);
    if (kiln_options_create(&options) || kiln_options_set(options, "device", "cpu") ||
        kiln_options_set(options, "threads", "1"))
        abort();
    heap_fail_after(until_failure);
    return options;
}

// Every input is a prefix of this: small numbers as integers, and valid as booleans.
static _Alignas(64) const uint8_t values[MOST_BYTES] = {1, [8] = 0, [16] = 1, [24] = 1};

static bool bind_input(kiln_context *context, const kiln_tensor_info *input) {
    int64_t shape[KILN_MAX_RANK];
    for (int axis = 0; axis < input->rank; axis++)
        shape[axis] = input->shape[axis] < 0 ? DYNAMIC_SIZE : input->shape[axis];
    return succeeded(kiln_context_set_shape(context, input->name, input->rank, shape)) &&
           succeeded(kiln_context_bind(context, input->name, (void *)values, sizeof values, KILN_MEMORY_HOST));
}

static bool is_small(kiln_context *context, const kiln_tensor_info *output) {
    int64_t shape[KILN_MAX_RANK];
    double elements = 1;
    if (!succeeded(kiln_context_get_shape(context, output->name, shape)))
        return false;
    for (int axis = 0; axis < output->rank; axis++)
        elements *= shape[axis] < 0 ? 1 : (double)shape[axis];
    return elements <= MOST_BYTES;
}

int discard(void *user, const void *data, size_t size) {
    (void)user, (void)data, (void)size;
    return 0;
}

// Reads each state, writes it back, and runs on from there and from the start.
static void move_state(const kiln_engine *engine, kiln_context *context) {
    static _Alignas(64) uint8_t copy[MOST_BYTES];
    for (int i = 0; i < kiln_engine_state_count(engine); i++) {
        const kiln_tensor_info *state = kiln_engine_state(engine, i);
        int64_t shape[KILN_MAX_RANK];
        if (succeeded(kiln_context_get_shape(context, state->name, shape)) &&
            succeeded(kiln_context_read_state(context, state->name, copy, sizeof copy, KILN_MEMORY_HOST)))
            succeeded(kiln_context_write_state(context, state->name, state->rank, shape, copy, sizeof copy,
                                               KILN_MEMORY_HOST));
    }
    succeeded(kiln_context_run(context));
    succeeded(kiln_context_reset_state(context));
    succeeded(kiln_context_run(context));
}

static void refit_one(const kiln_engine *engine, int index) {
    const kiln_tensor_info *weight = kiln_engine_weight(engine, index);
    double size = (double)kiln_dtype_size(weight->dtype);
    for (int axis = 0; axis < weight->rank; axis++)
        size *= (double)weight->shape[axis];
    kiln_engine *refitted = NULL;
    const kiln_tensor tensor = {weight->name,  weight->dtype, weight->rank,
                                weight->shape, values,        size < MOST_BYTES ? (size_t)size : MOST_BYTES};
    if (succeeded(kiln_engine_refit(engine, &tensor, 1, NULL, &refitted)))
        succeeded(kiln_engine_serialize(refitted, discard, NULL));
    kiln_engine_destroy(refitted);
}

bool describe(const kiln_engine *engine) {
    const kiln_engine_info *info;
    const char *text;
    size_t size;
    return succeeded(kiln_engine_metadata(engine, "key", &text, &size)) &&
           succeeded(kiln_engine_inspect(engine, &info)) && succeeded(kiln_engine_describe(engine, &text));
}

// A context would reserve enough for typical shapes, which is mostly far more than these need.
static bool limit_memory(const kiln_engine *engine, kiln_context *context) {
    static _Alignas(256) uint8_t memory[MOST_MEMORY];
    return kiln_engine_memory_size(engine) <= sizeof memory ||
           succeeded(kiln_context_set_memory(context, memory, sizeof memory));
}

void exercise(kiln_engine *engine) {
    if (!engine)
        return;
    kiln_context *context = NULL;
    bool ready = describe(engine) && succeeded(kiln_context_create(engine, &context)) &&
                 limit_memory(engine, context) && succeeded(kiln_context_set(context, "time-limit", "0.1")) &&
                 succeeded(kiln_context_set(context, "state-capacity", "16"));
    for (int i = 0; ready && i < kiln_engine_input_count(engine); i++)
        ready = bind_input(context, kiln_engine_input(engine, i));
    for (int i = 0; ready && i < kiln_engine_output_count(engine); i++)
        ready = is_small(context, kiln_engine_output(engine, i));
    if (ready)
        harness_runs += succeeded(kiln_context_run(context));
    if (ready && kiln_engine_state_count(engine))
        move_state(engine, context);
    if (ready && kiln_engine_weight_count(engine))
        refit_one(engine, kiln_engine_weight_count(engine) / 2);
    if (ready)
        succeeded(kiln_engine_serialize(engine, discard, NULL));
    kiln_context_destroy(context);
    kiln_engine_destroy(engine);
}
