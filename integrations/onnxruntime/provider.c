#include "provider.h"

#include "context_model.h"
#include "gpu.h"
#include "part.h"
#include "partition.h"

#include <kiln/gpu.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    OrtEp calls;
    Settings settings;
    Part *parts;
    int n_parts;
    // The host only logs a failure to partition, so one that is the user's to mend waits here until it compiles.
    kiln_status bad_shapes;
} Provider;

// The run that this thread has started asks for no waiting.
static _Thread_local bool only_queues;

static const char *name(const OrtEp *self) {
    (void)self;
    return PROVIDER_NAME;
}

// ---- Partitioning and compiling ----

static void offer(Provider *provider, const OrtGraph *graph, OrtEpGraphSupportInfo *claims) {
    const OrtNode *parent;
    check(ort.Graph_GetParentNode(graph, &parent));
    if (!parent && !provider->bad_shapes)
        CATCH(provider->bad_shapes, settings_check_inputs(&provider->settings, graph_inputs(graph)));
    partition_graph(graph, &provider->settings, claims);
}

static OrtStatus *get_capability(OrtEp *self, const OrtGraph *graph, OrtEpGraphSupportInfo *claims) {
    RETURN_TO_HOST(offer((Provider *)self, graph, claims));
}

static OrtStatus *create_state(OrtNodeComputeInfo *self, OrtNodeComputeContext *context, void **state) {
    (void)context;
    *state = self;
    return NULL;
}

static OrtStatus *compute(OrtNodeComputeInfo *self, void *state, OrtKernelContext *call) {
    (void)state;
    RETURN_TO_HOST(part_run((Part *)self, call, !only_queues));
}

static void release_state(OrtNodeComputeInfo *self, void *state) { (void)self, (void)state; }

static void compile_part(Provider *provider, const OrtGraph *graph, const OrtNode *fused, OrtNodeComputeInfo **compiled,
                         OrtNode **context_node) {
    const Settings *settings = &provider->settings;
    Part *part = ALLOCATE(Part, 1);
    part->calls = (OrtNodeComputeInfo){OLDEST_VERSION, create_state, compute, release_state};
    part->next = provider->parts;
    provider->parts = part;
    part_compile(part, graph, fused, settings);
    *compiled = &part->calls;
    if (settings->writes_context_model)
        *context_node = context_node_create(graph, fused, part->variants->engine, provider->n_parts, settings);
    provider->n_parts++;
}

static kiln_status try_compile_part(Provider *provider, const OrtGraph *graph, const OrtNode *fused,
                                    OrtNodeComputeInfo **compiled, OrtNode **context_node) {
    RETURN_CAUGHT(compile_part(provider, graph, fused, compiled, context_node));
}

static OrtStatus *compile(OrtEp *self, const OrtGraph **graphs, const OrtNode **fused_nodes, size_t count,
                          OrtNodeComputeInfo **compiled, OrtNode **context_nodes) {
    Provider *provider = (Provider *)self;
    kiln_status status = provider->bad_shapes;
    provider->bad_shapes = NULL;
    for (size_t i = 0; i < count && !status; i++)
        status = try_compile_part(provider, graphs[i], fused_nodes[i], &compiled[i], &context_nodes[i]);
    return host_status(status);
}

// They end with the provider, which follows at once.
static void keep_parts(OrtEp *self, OrtNodeComputeInfo **compiled, size_t count) {
    (void)self, (void)compiled, (void)count;
}

// ---- Runs ----

static OrtStatus *start_run(OrtEp *self, const OrtRunOptions *options) {
    (void)self;
    const char *value = ort.GetRunConfigEntry(options, "disable_synchronize_execution_providers");
    only_queues = ort.version >= VERSION_WITH_SYNC && value && !strcmp(value, "1");
    return NULL;
}

static OrtStatus *end_run(OrtEp *self, const OrtRunOptions *options, bool waits) {
    (void)self, (void)options, (void)waits;
    only_queues = false;
    return NULL;
}

static OrtStatus *synchronize(OrtEp *self) {
    const Provider *provider = (Provider *)self;
    if (provider->settings.gpu == NO_GPU)
        return NULL;
    kiln_status status = kiln_gpu_synchronize(provider->settings.gpu);
    for (Part *part = provider->parts; part && !status; part = part->next)
        status = part_synchronize(part);
    return host_status(status);
}

static OrtStatus *create_stream(OrtEp *self, const OrtMemoryDevice *device, OrtSyncStreamImpl **stream) {
    (void)device;
    const Settings *settings = &((Provider *)self)->settings;
    RETURN_TO_HOST(*stream = settings->has_user_stream ? gpu_stream_borrow(settings->gpu, settings->user_stream)
                                                       : gpu_stream_create(settings->gpu));
}

// ---- Its life ----

static void create(int gpu, const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **self) {
    Provider *provider = ALLOCATE(Provider, 1);
    provider->calls =
        (OrtEp){.ort_version_supported = ort.version >= VERSION_WITH_SYNC ? VERSION_WITH_SYNC : OLDEST_VERSION,
                .GetName = name,
                .GetCapability = get_capability,
                .Compile = compile,
                .ReleaseNodeComputeInfos = keep_parts,
                .OnRunStart = start_run,
                .OnRunEnd = end_run,
                .CreateSyncStreamForDevice = create_stream,
                .Sync = synchronize};
    *self = &provider->calls;
    settings_read(&provider->settings, gpu, options, logger);
}

OrtStatus *provider_create(int gpu, const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **provider) {
    kiln_status status;
    *provider = NULL;
    CATCH(status, create(gpu, options, logger, provider));
    if (status && *provider) {
        provider_release(*provider);
        *provider = NULL;
    }
    return host_status(status);
}

void provider_release(OrtEp *self) {
    Provider *provider = (Provider *)self;
    for (Part *part = provider->parts, *next; part; part = next) {
        next = part->next;
        part_destroy(part);
    }
    kiln_status_free(provider->bad_shapes);
    settings_release(&provider->settings);
    free(provider);
}
