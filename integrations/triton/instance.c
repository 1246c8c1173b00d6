#include "instance.h"

#include <kiln/gpu.h>

enum { RANDOM_SERIES = 1 << 15 };

static const char *device_of(TritonInstance *host) {
    TritonEnum kind;
    int32_t gpu;
    triton_must(TRITONBACKEND_ModelInstanceKind(host, &kind));
    triton_must(TRITONBACKEND_ModelInstanceDeviceId(host, &gpu));
    if (kind == TRITONSERVER_INSTANCEGROUPKIND_GPU)
        return arena_format(arena_scratch(), "cuda:%d", gpu);
    return kind == TRITONSERVER_INSTANCEGROUPKIND_CPU ? "cpu" : "auto";
}

static void release(void *argument) {
    const Instance *instance = argument;
    kiln_context_destroy(instance->context);
    for (Side side = INPUTS; side <= OUTPUTS; side++)
        for (int i = 0; i < tensor_count(instance->engine, side); i++)
            kiln_device_free(instance->engine, instance->staging[side][i].data);
    if (instance->stream)
        kiln_gpu_stream_destroy(instance->gpu, instance->stream);
}

Instance *instance_create(Arena *arena, Model *model, TritonInstance *host) {
    const kiln_engine *engine = model_engine(model, device_of(host));
    const char *number = strchr(kiln_engine_device(engine), ':');
    Instance *instance = NEW(arena, Instance);
    *instance = (Instance){.arena = arena, .host = host, .model = model, .engine = engine};
    instance->gpu = number ? (int)strtol(number + 1, NULL, 10) : HOST;
    for (Side side = INPUTS; side <= OUTPUTS; side++)
        instance->staging[side] = NEW_ARRAY(arena, Buffer, tensor_count(engine, side));
    arena_defer(arena, release, instance);

    if (instance->gpu != HOST)
        require_success(kiln_gpu_stream_create(instance->gpu, &instance->stream));
    require_success(kiln_context_create(engine, &instance->context));
    const char *series = arena_format(arena_scratch(), "%d", model->n_instances++ % RANDOM_SERIES);
    require_success(kiln_context_set(instance->context, "random-series", series));
    if (model->time_limit)
        require_success(kiln_context_set(instance->context, "time-limit", model->time_limit));
    return instance;
}

Buffer instance_stage(Instance *instance, Side side, int tensor, size_t size) {
    Buffer *staging = &instance->staging[side][tensor];
    if (staging->size < size) {
        kiln_device_free(instance->engine, staging->data);
        *staging = (Buffer){0};
        void *data;
        require_success(kiln_device_allocate(instance->engine, size, &data));
        *staging = (Buffer){data, size};
    }
    return (Buffer){staging->data, size, instance->gpu};
}

bool instance_reaches(const Instance *instance, const Buffer *buffer) {
    return buffer->gpu == HOST || buffer->gpu == instance->gpu;
}

void instance_copy(const Instance *instance, Buffer to, Buffer from) {
    if (!from.size)
        return;
    const int other_gpu = to.gpu == HOST ? from.gpu : to.gpu;
    if (instance->gpu != HOST) {
        require_success(kiln_gpu_copy(instance->gpu, to.data, from.data, from.size, instance->stream));
    } else if (other_gpu != HOST) {
        require_success(kiln_gpu_copy(other_gpu, to.data, from.data, from.size, NULL));
        require_success(kiln_gpu_stream_synchronize(other_gpu, NULL));
    } else {
        memcpy(to.data, from.data, from.size);
    }
}

kiln_status instance_wait(const Instance *instance) {
    return instance->gpu == HOST ? NULL : kiln_gpu_stream_synchronize(instance->gpu, instance->stream);
}
