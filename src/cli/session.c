#include "cli/session.h"

#include "cli/console.h"
#include "cli/engines.h"

enum { MOST_LAYER_RUNS = 11, LAYER_BUDGET_MS = 2000 };

void bind_inputs(const Session *session) {
    for (int i = 0; i < session->inputs.count; i++) {
        const Tensor *input = &session->inputs.items[i];
        check(kiln_context_set_shape(session->context, input->name, input->shape.rank, input->shape.sizes));
        check(kiln_context_bind(session->context, input->name, input->data, tensor_size(input), KILN_MEMORY_HOST));
    }
}

Session open_session(kiln_engine *engine, Tensors inputs) {
    kiln_context **context = ALLOCATE(kiln_context *, 1);
    check(kiln_context_create(engine, context));
    const Session session = {engine, *context, inputs};
    bind_inputs(&session);
    return session;
}

void allow_overflow(const Session *session) { check(kiln_context_set(session->context, "allow-overflow", "1")); }

static HostShape current_shape(const Session *session, const kiln_tensor_info *info) {
    HostShape shape = {info->rank};
    check(kiln_context_get_shape(session->context, info->name, shape.sizes));
    return shape;
}

Tensors read_tensors(const Session *session, ListTensors list, ReadTensor read) {
    Tensors tensors = {0};
    for (const kiln_tensor_info *info; (info = list(session->engine, tensors.count));) {
        Tensor tensor = new_tensor(info->name, info->dtype, current_shape(session, info));
        check(read(session->context, info->name, tensor.data, tensor_size(&tensor), KILN_MEMORY_HOST));
        PUSH(tensors, tensor);
    }
    return tensors;
}

Tensors read_outputs(const Session *session) { return read_tensors(session, kiln_engine_output, kiln_context_read); }

static Resident make_resident(const Session *session, const Tensor *tensor, bool is_input) {
    Resident resident = {tensor->name, tensor->data, .size = tensor_size(tensor), .is_input = is_input};
    check(kiln_device_allocate(session->engine, resident.size, &resident.device));
    if (is_input)
        check(kiln_device_copy(session->engine, resident.device, resident.host, resident.size));
    return resident;
}

BufferSet new_buffer_set(const Session *session) {
    BufferSet set = {0};
    for (int i = 0; i < session->inputs.count; i++)
        PUSH(set, make_resident(session, &session->inputs.items[i], true));
    Words taken = input_names(session->engine);
    for (int i = 0; i < kiln_engine_output_count(session->engine); i++) {
        const kiln_tensor_info *info = kiln_engine_output(session->engine, i);
        HostShape shape = current_shape(session, info);
        if (has_dynamic_size(shape) || find_word(taken, info->name) >= 0)
            continue;
        Tensor output = new_tensor(info->name, info->dtype, shape);
        PUSH(set, make_resident(session, &output, false));
    }
    return set;
}

kiln_status bind_buffer_set(const Session *session, BufferSet set) {
    kiln_status status = NULL;
    for (int i = 0; i < set.count && !status; i++)
        status = kiln_context_bind(session->context, set.items[i].name, set.items[i].device, set.items[i].size,
                                   KILN_MEMORY_DEVICE);
    return status;
}

Series *time_layers(const Session *session) {
    int count = kiln_engine_layer_count(session->engine);
    Series *layers = ALLOCATE(Series, count);
    double *times = ALLOCATE(double, count), began = now_ms();
    for (int run = 0; run < MOST_LAYER_RUNS && (run == 0 || now_ms() - began < LAYER_BUDGET_MS); run++) {
        check(kiln_context_time_layers(session->context, times, count));
        for (int i = 0; i < count; i++)
            PUSH(layers[i], times[i]);
    }
    return layers;
}
