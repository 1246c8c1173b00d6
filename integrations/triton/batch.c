#include "batch.h"

#include "job.h"

// Jobs that run together. One that is alone runs on Triton's own buffers; those of several are joined by copying.
typedef struct {
    Instance *instance;
    Job **jobs;
    int count;
    int64_t rows;
    Buffer *results; // where the run writes each output; no data if that is the context's own memory
    Times times;
} Batch;

static kiln_memory memory_of(Buffer buffer) { return buffer.gpu == HOST ? KILN_MEMORY_HOST : KILN_MEMORY_DEVICE; }

static void bind_buffer(const Batch *batch, const char *name, Buffer buffer) {
    require_success(kiln_context_bind(batch->instance->context, name, buffer.data, buffer.size, memory_of(buffer)));
}

// ---- Inputs ----

static Buffer gather(const Batch *batch, int index) {
    const JobInput *first = &batch->jobs[0]->inputs[index];
    if (batch->count == 1 && first->pieces.count == 1 && instance_reaches(batch->instance, &first->pieces.items[0]))
        return first->pieces.items[0];
    size_t size = 0;
    for (int j = 0; j < batch->count; j++)
        size += batch->jobs[j]->inputs[index].size;
    const Buffer joined = instance_stage(batch->instance, INPUTS, index, size);
    Buffer rest = joined;
    for (int j = 0; size && j < batch->count; j++) {
        const JobInput *input = &batch->jobs[j]->inputs[index];
        for (int p = 0; p < input->pieces.count; p++) {
            instance_copy(batch->instance, rest, input->pieces.items[p]);
            rest.data += input->pieces.items[p].size;
        }
    }
    return joined;
}

static void bind_inputs(const Batch *batch) {
    for (int i = 0; i < tensor_count(batch->instance->engine, INPUTS); i++) {
        const char *name = tensor_at(batch->instance->engine, INPUTS, i)->name;
        Sizes shape = batch->jobs[0]->inputs[i].shape;
        if (batch->count > 1)
            shape.sizes[0] = batch->rows;
        require_success(kiln_context_set_shape(batch->instance->context, name, shape.rank, shape.sizes));
        bind_buffer(batch, name, gather(batch, i));
    }
}

// ---- Outputs ----

static bool is_wanted(const Batch *batch, int output) {
    for (int j = 0; j < batch->count; j++)
        if (batch->jobs[j]->is_wanted[output])
            return true;
    return false;
}

// Returns the bytes; or 0 if it is empty, or if only a run will tell.
static size_t measure_output(const Batch *batch, const kiln_tensor_info *tensor, Sizes *shape) {
    shape->rank = tensor->rank;
    require_success(kiln_context_get_shape(batch->instance->context, tensor->name, shape->sizes));
    size_t size = kiln_dtype_size(tensor->dtype);
    for (int axis = 0; axis < shape->rank; axis++)
        size *= (size_t)max_i64(shape->sizes[axis], 0);
    return size;
}

static bool is_input_too(const kiln_engine *engine, const char *name) {
    for (int i = 0; i < tensor_count(engine, INPUTS); i++)
        if (!strcmp(tensor_at(engine, INPUTS, i)->name, name))
            return true;
    return false;
}

// A client may give one region of shared memory for both.
static bool overlaps_inputs(const Batch *batch, Buffer buffer) {
    for (int i = 0; i < tensor_count(batch->instance->engine, INPUTS); i++) {
        const JobInput *input = &batch->jobs[0]->inputs[i];
        for (const Buffer *piece = input->pieces.items; piece < input->pieces.items + input->pieces.count; piece++)
            if ((uintptr_t)piece->data < (uintptr_t)buffer.data + buffer.size &&
                (uintptr_t)buffer.data < (uintptr_t)piece->data + piece->size)
                return true;
    }
    return false;
}

static Buffer place_output(const Batch *batch, int index, const Sizes *shape, size_t size) {
    if (batch->count == 1) {
        const Buffer own = job_add_output(batch->instance, batch->jobs[0], index, shape, size);
        if (instance_reaches(batch->instance, &own) && !overlaps_inputs(batch, own))
            return own;
    }
    return instance_stage(batch->instance, OUTPUTS, index, size);
}

static void bind_outputs(const Batch *batch) {
    const kiln_engine *engine = batch->instance->engine;
    for (int i = 0; i < tensor_count(engine, OUTPUTS); i++) {
        const kiln_tensor_info *tensor = tensor_at(engine, OUTPUTS, i);
        if (is_input_too(engine, tensor->name))
            continue;
        Sizes shape;
        // Without an input to bind, the library would give the last run's sizes.
        const size_t size =
            is_wanted(batch, i) && tensor_count(engine, INPUTS) ? measure_output(batch, tensor, &shape) : 0;
        if (size)
            bind_buffer(batch, tensor->name, batch->results[i] = place_output(batch, i, &shape, size));
        else
            require_success(kiln_context_unbind(batch->instance->context, tensor->name));
    }
}

// Reads the wanted outputs that had no buffer, and makes sure that each can be divided among the jobs.
static void collect_outputs(const Batch *batch) {
    for (int i = 0; i < tensor_count(batch->instance->engine, OUTPUTS); i++) {
        if (!is_wanted(batch, i))
            continue;
        const kiln_tensor_info *tensor = tensor_at(batch->instance->engine, OUTPUTS, i);
        Sizes shape;
        const size_t size = measure_output(batch, tensor, &shape);
        if (batch->instance->model->config.max_batch && (!shape.rank || shape.sizes[0] != batch->rows))
            fail(KILN_BAD_MODEL, "output \"%s\" has no batch axis, so the model needs a max_batch_size of 0",
                 tensor->name);
        if (batch->results[i].data)
            continue;
        const Buffer result = batch->results[i] = instance_stage(batch->instance, OUTPUTS, i, size);
        require_success(
            kiln_context_read(batch->instance->context, tensor->name, result.data, size, memory_of(result)));
    }
}

// Gives a job its part of each output, which starts at `first_row`.
static void scatter(const Batch *batch, Job *job, int64_t first_row) {
    for (int i = 0; i < tensor_count(batch->instance->engine, OUTPUTS); i++) {
        if (!job->is_wanted[i])
            continue;
        Sizes shape;
        Buffer part = batch->results[i];
        measure_output(batch, tensor_at(batch->instance->engine, OUTPUTS, i), &shape);
        if (batch->count > 1) {
            const size_t row_size = part.size / (size_t)batch->rows;
            shape.sizes[0] = job->rows;
            part = (Buffer){row_size ? part.data + row_size * (size_t)first_row : NULL, row_size * (size_t)job->rows,
                            part.gpu};
        }
        const Buffer own =
            job->outputs[i].data ? job->outputs[i] : job_add_output(batch->instance, job, i, &shape, part.size);
        if (own.data != part.data)
            instance_copy(batch->instance, own, part);
    }
}

// ---- Running ----

static void run(Batch *batch, Arena *arena) {
    const Instance *instance = batch->instance;
    batch->results = NEW_ARRAY(arena, Buffer, tensor_count(instance->engine, OUTPUTS));
    bind_inputs(batch);
    bind_outputs(batch);
    batch->times.run_began = now_ns();
    require_success(kiln_context_enqueue(instance->context, instance->stream));
    require_success(kiln_context_synchronize(instance->context));
    batch->times.run_ended = now_ns();
    collect_outputs(batch);
}

static void set_failure(Instance *instance, Job *job, kiln_status status) {
    if (kiln_status_code(status) == KILN_DEVICE_FAULT)
        instance->has_faulted = true;
    if (status && !job->failure)
        job->failure = status_create(kiln_status_code(status), "%s", kiln_status_message(status));
}

static kiln_status deliver(const Batch *batch, Job *job, int64_t first_row) {
    kiln_status status;
    CATCH(status, scatter(batch, job, first_row));
    return status;
}

static kiln_status try_run(Batch *batch, Arena *arena) {
    kiln_status status;
    CATCH(status, run(batch, arena));
    if (status) {
        // Nothing may still use the requests' memory, or report into the next run.
        kiln_status_free(kiln_context_synchronize(batch->instance->context));
        kiln_status_free(instance_wait(batch->instance));
    }
    return status;
}

static void execute(Instance *instance, Arena *arena, Job **jobs, int count) {
    Batch batch = {instance, jobs, count, .times.began = now_ns()};
    for (int j = 0; j < count; j++)
        batch.rows += jobs[j]->rows;
    kiln_status status = try_run(&batch, arena);
    if (status && count > 1) {
        // One request's values may be at fault, or the batch may be too large.
        kiln_status_free(status);
        execute(instance, arena, jobs, count / 2);
        execute(instance, arena, jobs + count / 2, count - count / 2);
        return;
    }
    Times *times = &batch.times;
    if (!status) {
        int64_t first_row = 0;
        for (int j = 0; j < count; first_row += jobs[j++]->rows)
            jobs[j]->failure = deliver(&batch, jobs[j], first_row);
        status = instance_wait(instance);
        times->ended = now_ns();
        triton_log_failure(TRITONBACKEND_ModelInstanceReportBatchStatistics(
            instance->host, (uint64_t)batch.rows, times->began, times->run_began, times->run_ended, times->ended));
    }
    for (int j = 0; j < count; j++) {
        set_failure(instance, jobs[j], status);
        jobs[j]->times = *times;
        job_finish(instance, jobs[j]);
    }
    kiln_status_free(status);
}

static void take_request(Arena *arena, const Instance *instance, Job *job, TritonRequest *request) {
    *job = (Job){.request = request, .times.began = now_ns()};
    CATCH(job->failure, job_read(arena, instance, job));
    if (job->failure)
        job_finish(instance, job);
}

void batch_execute(Instance *instance, TritonRequest **requests, int count) {
    Arena *arena = arena_scratch();
    Job *jobs = NEW_ARRAY(arena, Job, count);
    Job **matching = NEW_ARRAY(arena, Job *, count);
    for (int i = 0; i < count; i++)
        take_request(arena, instance, &jobs[i], requests[i]);
    // A job that is finished has no request.
    for (int first = 0; first < count; first++) {
        if (!jobs[first].request)
            continue;
        int n_matching = 0;
        for (int i = first; i < count; i++)
            if (i == first || (jobs[i].request && jobs_match(instance, &jobs[first], &jobs[i])))
                matching[n_matching++] = &jobs[i];
        execute(instance, arena, matching, n_matching);
    }
}
