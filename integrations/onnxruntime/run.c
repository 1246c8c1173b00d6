// One run of a part, on the host's own tensors.
#include "gpu.h"
#include "part.h"

typedef struct {
    kiln_tensor tensor;
    kiln_memory memory;
} Buffer;

typedef struct {
    OrtKernelContext *call;
    kiln_context *context;
    const Variant *variant;
    int n_inputs;
    Buffer *inputs;
    bool needs_host; // for a buffer of its memory, or for a copy after the run
} Run;

// Even on a GPU, what comes from one of the host's own nodes is in host memory.
static Buffer buffer_of(const OrtValue *value) {
    const bool is_host =
        ort.MemoryDevice_GetDeviceType(ort.Value_GetMemoryDevice(value)) == OrtMemoryInfoDeviceType_CPU;
    return (Buffer){tensor_read(value), is_host ? KILN_MEMORY_HOST : KILN_MEMORY_DEVICE};
}

static const OrtValue *input_value(const OrtKernelContext *call, size_t place) {
    const OrtValue *value;
    check(ort.KernelContext_GetInput(call, place, &value));
    return value;
}

kiln_tensor call_input(const OrtKernelContext *call, size_t place) { return tensor_read(input_value(call, place)); }

// A compiled model may name any engine.
static void check_type(const kiln_tensor_info *info, const Buffer *buffer) {
    if (buffer->tensor.dtype != info->dtype)
        fail(KILN_BAD_ENGINE, "the engine has \"%s\" as %s, unlike its node", info->name, kiln_dtype_name(info->dtype));
}

static void bind(Run *run, const char *name, const Buffer *buffer) {
    require_success(
        kiln_context_bind(run->context, name, (void *)buffer->tensor.data, buffer->tensor.size, buffer->memory));
    run->needs_host |= buffer->memory == KILN_MEMORY_HOST;
}

static void bind_input(Run *run, int index) {
    const kiln_tensor_info *info = kiln_engine_input(run->variant->engine, index);
    Buffer *input = &run->inputs[index];
    *input = buffer_of(input_value(run->call, run->variant->places[index]));
    check_type(info, input);
    require_success(kiln_context_set_shape(run->context, info->name, input->tensor.rank, input->tensor.shape));
    bind(run, info->name, input);
}

// Returns false if its shape depends on data, and the run has not been made.
static bool get_output(const Run *run, int index, Buffer *output) {
    const kiln_tensor_info *info = kiln_engine_output(run->variant->engine, index);
    int64_t shape[KILN_MAX_RANK];
    require_success(kiln_context_get_shape(run->context, info->name, shape));
    for (int axis = 0; axis < info->rank; axis++)
        if (shape[axis] < 0)
            return false;
    const size_t place = run->variant->places[run->n_inputs + index];
    OrtValue *value;
    check(ort.KernelContext_GetOutput(run->call, place, shape, (size_t)info->rank, &value));
    *output = buffer_of(value);
    check_type(info, output);
    return true;
}

// An IOBinding may give one buffer for an input and an output, as for a cache that is updated in place.
static bool overlaps_an_input(const Run *run, const kiln_tensor *output) {
    const uintptr_t start = (uintptr_t)output->data;
    for (int i = 0; i < run->n_inputs; i++) {
        const kiln_tensor *input = &run->inputs[i].tensor;
        if ((uintptr_t)input->data < start + output->size && start < (uintptr_t)input->data + input->size)
            return true;
    }
    return false;
}

// Returns false if the output is to be copied after the run instead.
static bool bind_output(Run *run, int index) {
    const char *name = kiln_engine_output(run->variant->engine, index)->name;
    Buffer output;
    if (get_output(run, index, &output) && !overlaps_an_input(run, &output.tensor)) {
        bind(run, name, &output);
        return true;
    }
    require_success(kiln_context_unbind(run->context, name));
    run->needs_host = true;
    return false;
}

static void copy_output(const Run *run, int index) {
    Buffer output = {0};
    get_output(run, index, &output);
    require_success(kiln_context_read(run->context, kiln_engine_output(run->variant->engine, index)->name,
                                      (void *)output.tensor.data, output.tensor.size, output.memory));
}

static void run_on_gpu(const Run *run, int gpu, bool waits) {
    void *stream;
    check(ort.KernelContext_GetGPUComputeStream(run->call, &stream));
    kiln_status status = kiln_context_enqueue(run->context, stream);
    // After a failure the host frees the tensors, which some layers may have been queued for.
    if (status)
        kiln_status_free(kiln_context_synchronize(run->context));
    else if (waits)
        status = kiln_context_synchronize(run->context);
    else
        gpu_note_queued_run(gpu);
    require_success(status);
}

void part_run(Part *part, OrtKernelContext *call, bool waits) {
    const int gpu = part->settings->gpu;
    const Worker *worker = part_lend_worker(part, call);
    const kiln_engine *engine = worker->variant->engine;
    const int n_inputs = kiln_engine_input_count(engine), n_outputs = kiln_engine_output_count(engine);
    Run run = {call, worker->context, worker->variant, n_inputs, SCRATCH(Buffer, (size_t)n_inputs)};
    for (int i = 0; i < n_inputs; i++)
        bind_input(&run, i);
    int *copied = SCRATCH(int, (size_t)n_outputs), n_copied = 0;
    for (int i = 0; i < n_outputs; i++)
        if (!bind_output(&run, i))
            copied[n_copied++] = i;
    if (gpu == NO_GPU)
        require_success(kiln_context_run(run.context));
    else
        run_on_gpu(&run, gpu, waits || run.needs_host);
    for (int i = 0; i < n_copied; i++)
        copy_output(&run, copied[i]);
}
