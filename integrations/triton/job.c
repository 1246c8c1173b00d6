#include "job.h"

#include <time.h>

uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static int gpu_of(TritonEnum memory, int64_t number) { return memory == TRITONSERVER_MEMORY_GPU ? (int)number : HOST; }

// Triton checks requests against the configuration, but not the inputs that it makes itself, and not in all versions.
static void check_input(const kiln_tensor_info *tensor, TritonEnum type, const JobInput *input) {
    size_t needed = kiln_dtype_size(tensor->dtype);
    bool overflows = false;
    for (int axis = 0; axis < input->shape.rank; axis++)
        overflows |= __builtin_mul_overflow(needed, input->shape.sizes[axis], &needed);
    if (type != triton_type(tensor)->code)
        fail(KILN_INVALID_ARGUMENT, "input \"%s\" must be %s", tensor->name, triton_type(tensor)->name);
    if (overflows || needed != input->size)
        fail(KILN_INVALID_ARGUMENT, "input \"%s\" has %zu bytes, which is not what its shape needs", tensor->name,
             input->size);
}

static JobInput read_input(Arena *arena, TritonRequest *request, const kiln_tensor_info *tensor) {
    TritonInput *given;
    TritonEnum type;
    const int64_t *shape;
    uint32_t rank, n_pieces;
    triton_must(TRITONBACKEND_RequestInput(request, tensor->name, &given));
    triton_must(TRITONBACKEND_InputProperties(given, NULL, &type, &shape, &rank, NULL, &n_pieces));
    const bool stands_for_scalar = !tensor->rank && rank == 1 && shape[0] == 1;
    if (rank != (uint32_t)tensor->rank && !stands_for_scalar)
        fail(KILN_INVALID_ARGUMENT, "input \"%s\" has rank %u, but the model takes %d", tensor->name, rank,
             tensor->rank);
    JobInput input = {.shape.rank = tensor->rank};
    for (int axis = 0; axis < tensor->rank; axis++)
        input.shape.sizes[axis] = shape[axis];
    for (uint32_t i = 0; i < n_pieces; i++) {
        const void *data;
        uint64_t size;
        TritonEnum memory = TRITONSERVER_MEMORY_CPU;
        int64_t gpu = 0;
        triton_must(TRITONBACKEND_InputBuffer(given, i, &data, &size, &memory, &gpu));
        VEC_PUSH(arena, &input.pieces, (Buffer){(char *)data, size, gpu_of(memory, gpu)});
        input.size += size;
    }
    check_input(tensor, type, &input);
    return input;
}

void job_read(Arena *arena, const Instance *instance, Job *job) {
    const kiln_engine *engine = instance->engine;
    triton_must(TRITONBACKEND_ResponseNew(&job->response, job->request));
    bool is_cancelled;
    triton_must(TRITONBACKEND_RequestIsCancelled(job->request, &is_cancelled));
    if (is_cancelled)
        fail(KILN_CANCELLED, "the request was cancelled");

    job->inputs = NEW_ARRAY(arena, JobInput, tensor_count(engine, INPUTS));
    for (int i = 0; i < tensor_count(engine, INPUTS); i++)
        job->inputs[i] = read_input(arena, job->request, tensor_at(engine, INPUTS, i));
    job->rows = instance->model->config.max_batch && tensor_count(engine, INPUTS) ? job->inputs[0].shape.sizes[0] : 1;

    job->is_wanted = NEW_ARRAY(arena, bool, tensor_count(engine, OUTPUTS));
    job->outputs = NEW_ARRAY(arena, Buffer, tensor_count(engine, OUTPUTS));
    uint32_t count;
    triton_must(TRITONBACKEND_RequestOutputCount(job->request, &count));
    for (uint32_t i = 0; i < count; i++) {
        const char *name;
        triton_must(TRITONBACKEND_RequestOutputName(job->request, i, &name));
        job->is_wanted[tensor_find(engine, OUTPUTS, name)] = true;
    }
}

bool jobs_match(const Instance *instance, const Job *a, const Job *b) {
    // That rows are independent is proved for inputs that are not empty and have equal first sizes.
    bool match = instance->model->joins_requests && tensor_count(instance->engine, INPUTS);
    for (int i = 0; match && i < tensor_count(instance->engine, INPUTS); i++) {
        const JobInput *x = &a->inputs[i], *y = &b->inputs[i];
        match = x->size && y->size && x->shape.sizes[0] == a->rows && y->shape.sizes[0] == b->rows &&
                !memcmp(x->shape.sizes + 1, y->shape.sizes + 1, (size_t)(x->shape.rank - 1) * sizeof(int64_t));
    }
    return match;
}

Buffer job_add_output(const Instance *instance, Job *job, int output, const Sizes *shape, size_t size) {
    const kiln_tensor_info *tensor = tensor_at(instance->engine, OUTPUTS, output);
    const Sizes *told = shape->rank ? shape : &(Sizes){1, {1}}; // Triton has no scalars
    TritonOutput *added;
    triton_must(TRITONBACKEND_ResponseOutput(job->response, &added, tensor->name, triton_type(tensor)->code,
                                             told->sizes, (uint32_t)told->rank));
    void *data;
    TritonEnum memory = instance->gpu == HOST ? TRITONSERVER_MEMORY_CPU : TRITONSERVER_MEMORY_GPU;
    int64_t gpu = max_i64(instance->gpu, 0);
    triton_must(TRITONBACKEND_OutputBuffer(added, &data, size, &memory, &gpu));
    if (size && !data)
        fail(KILN_OUT_OF_MEMORY, "the server has no memory for the %zu bytes of output \"%s\"", size, tensor->name);
    return job->outputs[output] = (Buffer){data, size, gpu_of(memory, gpu)};
}

void job_finish(const Instance *instance, Job *job) {
    const Times *times = &job->times;
    triton_log_failure(TRITONBACKEND_ModelInstanceReportStatistics(
        instance->host, job->request, !job->failure, times->began, times->run_began, times->run_ended, times->ended));
    TritonError *error = triton_error(job->failure);
    if (!job->response) {
        triton_log_failure(error);
    } else {
        triton_log_failure(TRITONBACKEND_ResponseSend(job->response, TRITONSERVER_RESPONSE_COMPLETE_FINAL, error));
        if (error)
            TRITONSERVER_ErrorDelete(error);
    }
    triton_log_failure(TRITONBACKEND_RequestRelease(job->request, TRITONSERVER_REQUEST_RELEASE_ALL));
    *job = (Job){0};
}
