// The calls that Triton makes. It finalizes a model or an instance even if initializing it failed.
#include "batch.h"

#define RETURN_AS_TRITON(call)        \
    do {                              \
        kiln_status caught_;          \
        CATCH(caught_, call);         \
        return triton_error(caught_); \
    } while (0)

static void require_version(void) {
    uint32_t major, minor;
    triton_must(TRITONBACKEND_ApiVersion(&major, &minor));
    if (major != TRITONBACKEND_API_VERSION_MAJOR)
        fail(KILN_UNSUPPORTED, "this server has version %u.%u of the backend interface, and Kiln needs version %d",
             major, minor, TRITONBACKEND_API_VERSION_MAJOR);
}

TritonError *TRITONBACKEND_Initialize(TritonBackend *backend) {
    (void)backend;
    RETURN_AS_TRITON(require_version());
}

// ---- Models ----

static Model *model_of(TritonModel *host) {
    void *model;
    triton_must(TRITONBACKEND_ModelState(host, &model));
    return model;
}

static void load_model(TritonModel *host) {
    Arena *arena = arena_scratch();
    triton_must(TRITONBACKEND_ModelSetState(host, model_create(arena, host)));
    arena_adopt(NULL, arena);
}

static void unload_model(const Model *model) { arena_destroy(model ? model->arena : NULL); }

TritonError *TRITONBACKEND_ModelInitialize(TritonModel *host) { RETURN_AS_TRITON(load_model(host)); }

TritonError *TRITONBACKEND_ModelFinalize(TritonModel *host) { RETURN_AS_TRITON(unload_model(model_of(host))); }

// ---- Instances ----

static Instance *instance_of(TritonInstance *host) {
    void *instance;
    triton_must(TRITONBACKEND_ModelInstanceState(host, &instance));
    return instance;
}

static void start_instance(TritonInstance *host) {
    TritonModel *model;
    triton_must(TRITONBACKEND_ModelInstanceModel(host, &model));
    Arena *arena = arena_scratch();
    triton_must(TRITONBACKEND_ModelInstanceSetState(host, instance_create(arena, model_of(model), host)));
    arena_adopt(NULL, arena);
}

static void stop_instance(const Instance *instance) { arena_destroy(instance ? instance->arena : NULL); }

static void require_sound(const Instance *instance) {
    if (instance->has_faulted)
        fail(KILN_NO_DEVICE, "the GPU has faulted, and stays unusable until the server is restarted");
}

TritonError *TRITONBACKEND_ModelInstanceInitialize(TritonInstance *host) { RETURN_AS_TRITON(start_instance(host)); }

TritonError *TRITONBACKEND_ModelInstanceFinalize(TritonInstance *host) {
    RETURN_AS_TRITON(stop_instance(instance_of(host)));
}

TritonError *TRITONBACKEND_ModelInstanceReady(TritonInstance *host) {
    RETURN_AS_TRITON(require_sound(instance_of(host)));
}

TritonError *TRITONBACKEND_ModelInstanceExecute(TritonInstance *host, TritonRequest **requests, uint32_t count) {
    RETURN_AS_TRITON(batch_execute(instance_of(host), requests, (int)count));
}
