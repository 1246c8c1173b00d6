#include "cuda/library/cudnn.h"

enum { MAX_SUGGESTIONS = 96, MAX_NOTES = 32, ERROR_SIZE = 1024 };

// ---- The library ----

typedef struct {
    CUDNN_CALLS(AS_MEMBER)
} Calls;

static Calls cudnn;
static const LibrarySymbol symbols[] = {CUDNN_CALLS(AS_SYMBOL)};
static Library library = LIBRARY("libcudnn.so.9", &cudnn, symbols);

// The library above only forwards to this one, and aborts the process if it cannot load it.
static Calls graph_calls;
static Library graph_library = LIBRARY("libcudnn_graph.so.9", &graph_calls, symbols);

// One handle for each GPU, since destroying one waits for the whole GPU. The lock keeps it on one stream for a call.
static cudnnHandle_t handles[MAX_GPUS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static uint64_t find_cudnn(const Device *device, const char **path, const char **problem) {
    *path = library.path;
    *problem = library.problem;
    if (!library_load(&library))
        return 0;
    if (!library_load(&graph_library)) {
        *problem = graph_library.problem;
        return 0;
    }
    if (cuda_major((int)cudnn.cudnnGetCudartVersion()) > cuda_major(gpu_of(device)->driver_version)) {
        *problem = "it was built for a newer CUDA than the driver's";
        return 0;
    }
    return cudnn.cudnnGetVersion();
}

const Vendor vendor_cudnn = {"cuDNN", find_cudnn, {"nvidia-cudnn-cu12", "nvidia-cudnn-cu13"}};

static void check(cudnnStatus_t status) {
    if (status == CUDNN_STATUS_SUCCESS)
        return;
    char detail[ERROR_SIZE] = "";
    cudnn.cudnnGetLastErrorString(detail, sizeof detail);
    detail[strcspn(detail, "\n")] = '\0';
    fail(KILN_INTERNAL, "cuDNN failed with %s: %s", cudnn.cudnnGetErrorString(status), detail);
}

// The GPU must be entered.
static cudnnHandle_t handle_for(const Device *device) {
    // cuDNN opens cuBLASLt by its bare name, which finds a copy that is loaded already.
    const char *path, *problem;
    vendor_cublaslt.find(device, &path, &problem);
    cudnnHandle_t *kept = &handles[gpu_of(device)->ordinal];
    pthread_mutex_lock(&lock);
    const cudnnStatus_t status = *kept ? CUDNN_STATUS_SUCCESS : cudnn.cudnnCreate(kept);
    cudnnHandle_t handle = *kept;
    pthread_mutex_unlock(&lock);
    check(status);
    return handle;
}

// ---- Descriptors ----

static void destroy_descriptor(void *descriptor) { (void)cudnn.cudnnBackendDestroyDescriptor(descriptor); }

Descriptor cudnn_create(CudnnGraph *graph, cudnnBackendDescriptorType_t type) {
    Descriptor descriptor = NULL;
    check(cudnn.cudnnBackendCreateDescriptor(type, &descriptor));
    arena_defer(graph->arena, destroy_descriptor, descriptor);
    return descriptor;
}

void cudnn_set(CudnnGraph *graph, Descriptor descriptor, cudnnBackendAttributeName_t name,
               cudnnBackendAttributeType_t type, int64_t count, const void *values) {
    if (!graph->refusal)
        graph->refusal = cudnn.cudnnBackendSetAttribute(descriptor, name, type, count, values);
}

void cudnn_link(CudnnGraph *graph, Descriptor descriptor, cudnnBackendAttributeName_t name, Descriptor value) {
    cudnn_set(graph, descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, (const void *)&value);
}

void cudnn_compute_in_float(CudnnGraph *graph, Descriptor descriptor, cudnnBackendAttributeName_t name) {
    cudnn_set(graph, descriptor, name, CUDNN_TYPE_DATA_TYPE, 1, &(cudnnDataType_t){CUDNN_DATA_FLOAT});
}

Descriptor cudnn_finalize(CudnnGraph *graph, Descriptor descriptor) {
    if (!graph->refusal)
        graph->refusal = cudnn.cudnnBackendFinalize(descriptor);
    return descriptor;
}

void cudnn_add_operation(CudnnGraph *graph, Descriptor operation) {
    assert(graph->n_operations < MAX_CUDNN_OPERATIONS);
    graph->operations[graph->n_operations++] = cudnn_finalize(graph, operation);
}

// Returns how many values there are; 0 if cuDNN refuses.
static int64_t get(Descriptor descriptor, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                   int64_t room, void *values) {
    int64_t count = 0;
    return cudnn.cudnnBackendGetAttribute(descriptor, name, type, room, &count, values) == CUDNN_STATUS_SUCCESS ? count
                                                                                                                : 0;
}

// ---- Tensors and operations ----

bool cudnn_takes(DType dtype) { return dtype == KILN_FLOAT32 || dtype == KILN_FLOAT16 || dtype == KILN_BFLOAT16; }

static int64_t slot_id(int slot) { return slot + 1; }

static Descriptor begin_tensor(CudnnGraph *graph, int64_t id, DType dtype, int64_t alignment, const CudnnShape *shape) {
    const cudnnDataType_t type = dtype == KILN_FLOAT16    ? CUDNN_DATA_HALF
                                 : dtype == KILN_BFLOAT16 ? CUDNN_DATA_BFLOAT16
                                                          : CUDNN_DATA_FLOAT;
    Descriptor tensor = cudnn_create(graph, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    cudnn_set(graph, tensor, CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &type);
    cudnn_set(graph, tensor, CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, shape->rank, shape->sizes);
    cudnn_set(graph, tensor, CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, shape->rank, shape->strides);
    cudnn_set(graph, tensor, CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, 1, &id);
    cudnn_set(graph, tensor, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, 1, &alignment);
    return tensor;
}

Descriptor cudnn_tensor(CudnnGraph *graph, int slot, DType dtype, int alignment, const CudnnShape *shape) {
    return cudnn_finalize(graph, begin_tensor(graph, slot_id(slot), dtype, alignment, shape));
}

Descriptor cudnn_scalar(CudnnGraph *graph, int slot, int rank) {
    const CudnnShape ones = {rank, {1, 1, 1, 1, 1}, {1, 1, 1, 1, 1}};
    Descriptor tensor = begin_tensor(graph, slot_id(slot), KILN_FLOAT32, BUFFER_ALIGNMENT, &ones);
    cudnn_set(graph, tensor, CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, 1, &(bool){true});
    return cudnn_finalize(graph, tensor);
}

Descriptor cudnn_intermediate(CudnnGraph *graph, DType dtype, const CudnnShape *shape) {
    const int64_t id = slot_id(MAX_CUDNN_TENSORS + graph->n_intermediates++);
    Descriptor tensor = begin_tensor(graph, id, dtype, BUFFER_ALIGNMENT, shape);
    cudnn_set(graph, tensor, CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, 1, &(bool){true});
    return cudnn_finalize(graph, tensor);
}

Descriptor cudnn_pointwise(CudnnGraph *graph, cudnnPointwiseMode_t mode, Descriptor x, Descriptor other,
                           Descriptor result) {
    Descriptor how = cudnn_create(graph, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    cudnn_set(graph, how, CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, 1, &mode);
    cudnn_compute_in_float(graph, how, CUDNN_ATTR_POINTWISE_MATH_PREC);
    Descriptor operation = cudnn_create(graph, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    cudnn_link(graph, operation, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, cudnn_finalize(graph, how));
    cudnn_link(graph, operation, CUDNN_ATTR_OPERATION_POINTWISE_XDESC, x);
    if (other)
        cudnn_link(graph, operation, CUDNN_ATTR_OPERATION_POINTWISE_BDESC, other);
    cudnn_link(graph, operation, CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result);
    cudnn_add_operation(graph, operation);
    return result;
}

// ---- Choosing an engine ----

// Fills `configs`, best first, and returns how many there are.
static int ask_heuristics(CudnnGraph *graph, Descriptor operations, cudnnBackendHeurMode_t mode,
                          Descriptor configs[MAX_SUGGESTIONS]) {
    CudnnGraph asking = {graph->device, graph->arena};
    Descriptor heuristics = cudnn_create(&asking, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    cudnn_link(&asking, heuristics, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, operations);
    cudnn_set(&asking, heuristics, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode);
    cudnn_finalize(&asking, heuristics);
    if (asking.refusal)
        return 0;
    const int64_t room = min_i64(get(heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, NULL),
                                 MAX_SUGGESTIONS);
    for (int i = 0; i < room; i++)
        configs[i] = cudnn_create(&asking, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    if (room == 0)
        return 0;
    return (int)min_i64(
        room, get(heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, room, (void *)configs));
}

// An engine's notes of one kind, as bits.
static uint64_t notes_of(Descriptor engine, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type) {
    int notes[MAX_NOTES];
    int64_t count = 0;
    if (cudnn.cudnnBackendGetAttribute(engine, name, type, 0, &count, NULL) != CUDNN_STATUS_SUCCESS ||
        count > MAX_NOTES || (count && get(engine, name, type, count, notes) != count))
        return UINT64_MAX; // so that what cannot be read is not taken to be harmless
    uint64_t bits = 0;
    for (int i = 0; i < count; i++)
        bits |= 1ULL << (notes[i] & 63);
    return bits;
}

static bool is_acceptable(CudnnGraph *graph, Descriptor config, EngineWishes wishes) {
    Descriptor engine = cudnn_create(graph, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    if (get(config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, (void *)&engine) != 1)
        return false;
    // Transforms carry an outlier or a NaN beyond its window.
    uint64_t unwanted = 1U << CUDNN_NUMERICAL_NOTE_FFT | 1U << CUDNN_NUMERICAL_NOTE_WINOGRAD |
                        1U << CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC |
                        1U << CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION |
                        1U << CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS;
    if (!wishes.allows_tensor_cores)
        unwanted |= 1U << CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
    const uint64_t unwanted_behaviour = wishes.allows_compiling ? 0 : 1U << CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION;
    const uint64_t notes = notes_of(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE);
    return !(notes & unwanted) &&
           !(notes_of(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE) & unwanted_behaviour);
}

// NULL if the engine turns out not to take the graph, or needs too much workspace.
static Descriptor try_engine(const CudnnGraph *graph, Descriptor config, int64_t limit, int64_t *workspace) {
    CudnnGraph trying = {graph->device, graph->arena};
    cudnnHandle_t handle = handle_for(graph->device);
    Descriptor plan = cudnn_create(&trying, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    cudnn_set(&trying, plan, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, (const void *)&handle);
    cudnn_link(&trying, plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config);
    cudnn_finalize(&trying, plan);
    return !trying.refusal &&
                   get(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, workspace) == 1 &&
                   *workspace <= limit
               ? plan
               : NULL;
}

static Bytes serialize(Arena *arena, Descriptor plan) {
    const int64_t size = get(plan, CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, 0, NULL);
    char *json = arena_alloc(arena, (size_t)size + 1, 1);
    const int64_t written = get(plan, CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, size, json);
    if (size == 0 || written == 0)
        fail(KILN_UNSUPPORTED, "cuDNN cannot save this plan");
    return (Bytes){json, (size_t)written};
}

VendorPlan cudnn_plan(CudnnGraph *graph, EngineWishes wishes) {
    cudnnHandle_t handle = handle_for(graph->device);
    Descriptor operations = cudnn_create(graph, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    cudnn_set(graph, operations, CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, graph->n_operations,
              (const void *)graph->operations);
    cudnn_set(graph, operations, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1, (const void *)&handle);
    cudnn_finalize(graph, operations);

    const cudnnBackendHeurMode_t modes[] = {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK};
    int n_found = 0;
    for (int mode = 0; mode < COUNT(modes) && !graph->refusal && n_found == 0; mode++) {
        Descriptor configs[MAX_SUGGESTIONS];
        const int count = ask_heuristics(graph, operations, modes[mode], configs);
        for (int i = 0; i < count; i++) {
            int64_t workspace = 0;
            Descriptor plan = is_acceptable(graph, configs[i], wishes)
                                  ? try_engine(graph, configs[i], wishes.workspace_limit, &workspace)
                                  : NULL;
            if (plan && n_found++ == wishes.choice)
                return (VendorPlan){serialize(graph->arena, plan), workspace};
        }
    }
    if (n_found)
        fail(KILN_UNSUPPORTED, "cuDNN has only %d choices for it", n_found);
    return (VendorPlan){0};
}

// ---- Running ----

CudnnKernel cudnn_load(Kernel *kernel, Bytes built) {
    CudnnKernel loaded = {load_with_library(kernel, &vendor_cudnn, built)};
    Arena *scratch = arena_scratch();
    gpu_enter_for(kernel->device, scratch);
    cudnnHandle_t handle = handle_for(kernel->device);
    const Bytes plan = loaded.loaded.plan.bytes;
    const char *json = memcpy(arena_alloc(scratch, plan.size + 1, 1), plan.data, plan.size);
    check(cudnn.cudnnBackendCreateDescriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &loaded.plan));
    gpu_defer(kernel->device, kernel->arena, destroy_descriptor, loaded.plan);
    CudnnGraph graph = {kernel->device, scratch};
    cudnn_set(&graph, loaded.plan, CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, (int64_t)plan.size,
              json);
    cudnn_set(&graph, loaded.plan, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, (const void *)&handle);
    cudnn_finalize(&graph, loaded.plan);
    check(graph.refusal);
    arena_destroy(scratch);
    return loaded;
}

static Descriptor describe_addresses(CudnnGraph *graph, void *const addresses[MAX_CUDNN_TENSORS], void *workspace) {
    int64_t ids[MAX_CUDNN_TENSORS];
    void *used[MAX_CUDNN_TENSORS];
    int count = 0;
    for (int slot = 0; slot < MAX_CUDNN_TENSORS; slot++)
        if (addresses[slot]) {
            ids[count] = slot_id(slot);
            used[count++] = addresses[slot];
        }
    Descriptor pack = cudnn_create(graph, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    cudnn_set(graph, pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, count, ids);
    cudnn_set(graph, pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, count, (const void *)used);
    cudnn_set(graph, pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, (const void *)&workspace);
    cudnn_finalize(graph, pack);
    check(graph->refusal);
    return pack;
}

void cudnn_run(const Kernel *kernel, const CudnnKernel *loaded, const KernelArgs *call,
               void *const addresses[MAX_CUDNN_TENSORS]) {
    CudnnGraph graph = {kernel->device, arena_scratch()};
    Descriptor pack = describe_addresses(&graph, addresses, vendor_workspace(&loaded->loaded, call));
    CUstream native = stream_for_foreign_work(call->stream);
    pthread_mutex_lock(&lock);
    cudnnHandle_t handle = handles[gpu_of(kernel->device)->ordinal];
    cudnnStatus_t status = cudnn.cudnnSetStream(handle, native);
    if (status == CUDNN_STATUS_SUCCESS)
        status = cudnn.cudnnBackendExecute(handle, loaded->plan, pack);
    // The stream may be destroyed before the handle's next use.
    (void)cudnn.cudnnSetStream(handle, NULL);
    pthread_mutex_unlock(&lock);
    if (status != CUDNN_STATUS_SUCCESS)
        stream_check_fault(call->stream);
    check(status);
    arena_destroy(graph.arena);
    finish_call(kernel, &loaded->loaded, call);
}
