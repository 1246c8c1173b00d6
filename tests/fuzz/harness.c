#include "harness.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST_BYTES = 1 << 16, DYNAMIC_SIZE = 3 };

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
    if (kiln_options_create(&options) || kiln_options_set(options, "device", "cpu") ||
        kiln_options_set(options, "threads", "1"))
        abort();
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

static int discard(void *user, const void *data, size_t size) {
    (void)user, (void)data, (void)size;
    return 0;
}

void exercise(kiln_engine *engine) {
    if (!engine)
        return;
    const char *json;
    kiln_context *context = NULL;
    bool ready = succeeded(kiln_engine_describe(engine, &json)) && kiln_engine_memory_size(engine) <= MOST_BYTES &&
                 succeeded(kiln_context_create(engine, &context)) &&
                 succeeded(kiln_context_set(context, "time-limit", "0.1"));
    for (int i = 0; ready && i < kiln_engine_input_count(engine); i++)
        ready = bind_input(context, kiln_engine_input(engine, i));
    for (int i = 0; ready && i < kiln_engine_output_count(engine); i++)
        ready = is_small(context, kiln_engine_output(engine, i));
    if (ready)
        succeeded(kiln_context_run(context));
    if (ready)
        succeeded(kiln_engine_serialize(engine, discard, NULL));
    kiln_context_destroy(context);
    kiln_engine_destroy(engine);
}
