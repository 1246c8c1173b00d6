#include "tune/harness.h"

#include "backend/resources.h"

#include <inttypes.h>
#include <math.h>

enum { GUARD_BYTES = 4096 };
enum { REFERENCE, CANDIDATE, SIDES };

// Random integers: indices stay valid, quantised values span a good range, and lengths and limits cut nothing short.
enum { INDEX_AMPLITUDE = 3, QUANTIZED_AMPLITUDE = 15, LENGTH_AMPLITUDE = 1 << 16 };

// The relative L2 error that a different order of sums and roundings explains, by the coarsest type in the group.
static const double FLOAT64_TOLERANCE = 1e-9, FLOAT32_TOLERANCE = 1e-4, FLOAT16_TOLERANCE = 4e-3,
                    BFLOAT16_TOLERANCE = 3e-2, QUANTIZED_TOLERANCE = 3e-2;
// Errors add up along a chain or a recurrence.
static const double COMPOUNDING = 3;
// Integers that come from floats may fall on the other side of a tie: this share of them, and by this much if
// quantised.
static const double TIED_SHARE = 0.02, TIED_STEPS = 2;

// The stand-in for one buffer. One that is only read is shared by the two sides.
typedef struct {
    const Buffer *buffer;
    int64_t elements;
    size_t size;
    char *data[SIDES];
    bool is_input, is_output, is_written;
} Tensor;

struct Trial {
    Arena *arena;
    const Bench *bench;
    const DeviceOps *ops;
    const Group *group;
    const Kernel *const *reference;
    const int64_t *symbols;
    Weights *weights;
    VEC(Tensor) tensors;
    char *poison; // a guard band that nothing touches
    Arena *workspace_arena;
    char *workspace;
    size_t workspace_capacity;
};

// Kernels with their arguments, ready to be queued.
typedef struct {
    VEC(const Kernel *) kernels;
    VEC(Call) calls;
    size_t workspace_size;
} Sequence;

static int64_t size_in_trial(const Trial *trial, Dim size) { return dim_eval(size, trial->symbols, NULL); }

// ---- The tensors ----

static Tensor *tensor_for(Trial *trial, const Buffer *buffer) {
    for (int i = 0; i < trial->tensors.count; i++)
        if (trial->tensors.items[i].buffer == buffer)
            return &trial->tensors.items[i];
    Tensor tensor = {buffer, max_i64(0, size_in_trial(trial, shape_elements(&buffer->node->shape))),
                     (size_t)max_i64(0, size_in_trial(trial, tensor_bytes(buffer->node)))};
    VEC_PUSH(trial->arena, &trial->tensors, tensor);
    return &trial->tensors.items[trial->tensors.count - 1];
}

static void list_tensors(Trial *trial, const Group *group) {
    for (int port = 0; port < group->n_ports; port++) {
        if (group->ports[port].buffer->kind == BUFFER_CONSTANT)
            continue;
        Tensor *tensor = tensor_for(trial, group->ports[port].buffer);
        bool writes = port >= group->n_inputs;
        tensor->is_written |= writes;
        tensor->is_input |= group == trial->group && !writes;
        tensor->is_output |= group == trial->group && writes;
    }
}

static size_t guarded_size(size_t size) { return (size_t)round_up((int64_t)size, DEVICE_ALIGNMENT) + 2 * GUARD_BYTES; }

static void allocate_tensors(Trial *trial) {
    size_t total = GUARD_BYTES;
    for (int i = 0; i < trial->tensors.count; i++) {
        const Tensor *tensor = &trial->tensors.items[i];
        for (int side = 0; side < (tensor->is_written ? SIDES : 1); side++)
            if (__builtin_add_overflow(total, guarded_size(tensor->size), &total))
                fail(KILN_OUT_OF_MEMORY, "the tensors are too large to try");
    }
    trial->poison = device_allocate(trial->arena, trial->bench->device, total, "trying tactics");
    trial->ops->fill(trial->bench->stream, trial->poison, POISON, GUARD_BYTES);
    char *next = trial->poison + GUARD_BYTES;
    for (int i = 0; i < trial->tensors.count; i++) {
        Tensor *tensor = &trial->tensors.items[i];
        for (int side = 0; side < (tensor->is_written ? SIDES : 1); side++) {
            tensor->data[side] = tensor->data[CANDIDATE] = next + GUARD_BYTES;
            next += guarded_size(tensor->size);
        }
    }
}

static double amplitude(const Group *group, DType dtype) {
    if (dtype == KILN_BOOL)
        return 1;
    if (dtype_is_integer(dtype) && dtype_size(dtype) == 1)
        return fmin(QUANTIZED_AMPLITUDE, scalar_to_double(dtype, dtype_highest(dtype)));
    if (dtype_is_integer(dtype)) {
        bool counts = group->kind == GROUP_RECURRENCE || group->kind == GROUP_SUPPRESS || group->kind == GROUP_SORT;
        return counts ? fmin(LENGTH_AMPLITUDE, scalar_to_double(dtype, dtype_highest(dtype))) : INDEX_AMPLITUDE;
    }
    // Trained weights keep their sums near 1 by themselves. Two random operands need scaling by the sum's length.
    const Node *anchor = group->anchor;
    bool is_product = group->kind == GROUP_MATMUL || group->kind == GROUP_CONV || group->kind == GROUP_RECURRENCE;
    StridedView weights;
    if (!is_product || (group_operand(group, anchor->in[1], &weights) && group->ports[weights.port].is_constant))
        return 1;
    const Shape *shape = &anchor->in[1]->shape;
    double depth =
        (double)dim_typical(shape_product(shape, group->kind == GROUP_CONV ? 1 : shape->rank - 1, shape->rank));
    return fmin(1, 1 / sqrt(sqrt(depth)));
}

static void poison_guarded(const Trial *trial, char *data, size_t size) {
    trial->ops->fill(trial->bench->stream, data - GUARD_BYTES, POISON, guarded_size(size));
}

static void reset_tensors(const Trial *trial, int side, bool shared_too) {
    for (int i = 0; i < trial->tensors.count; i++) {
        const Tensor *tensor = &trial->tensors.items[i];
        if (!tensor->is_written && !shared_too)
            continue;
        poison_guarded(trial, tensor->data[side], tensor->size);
        DType dtype = tensor->buffer->node->dtype;
        const Shape *shape = &tensor->buffer->node->shape;
        const int64_t channels = shape->rank ? max_i64(size_in_trial(trial, shape->dims[shape->rank - 1]), 1) : 1;
        if (tensor->is_input && tensor->elements)
            trial->ops->randomize(trial->bench->stream, tensor->data[side], dtype, tensor->elements, channels,
                                  amplitude(trial->group, dtype), (uint64_t)i + 1);
    }
}

// ---- Running ----

static void reserve_workspace(Trial *trial, size_t size) {
    if (trial->workspace && size <= trial->workspace_capacity)
        return;
    trial->ops->synchronize(trial->bench->stream);
    arena_destroy(trial->workspace_arena);
    trial->workspace_arena = NULL;
    trial->workspace = NULL;
    trial->workspace_arena = arena_create(trial->arena);
    char *start = device_allocate(trial->workspace_arena, trial->bench->device, guarded_size(size), "a workspace");
    trial->workspace = start + GUARD_BYTES;
    trial->workspace_capacity = size;
}

static void *port_address(Trial *trial, const Group *group, int index, const Kernel *kernel, int side) {
    const Port *port = &group->ports[index];
    int64_t offset = size_in_trial(trial, port->offset) * dtype_size(port->buffer->node->dtype);
    if (port->buffer->kind != BUFFER_CONSTANT)
        return tensor_for(trial, port->buffer)->data[side] + offset;
    const Weight *weight = weights_for_port(trial->weights, group, index, kernel);
    weights_upload(trial->weights, trial->bench->stream, NULL);
    return (char *)weight->address + (weight->packer ? 0 : offset);
}

static void sequence_add(Trial *trial, Sequence *sequence, const Group *group, const Kernel *kernel, int side) {
    if (group_is_idle(group, trial->symbols))
        return;
    void **ports = NEW_ARRAY(trial->arena, void *, group->n_ports);
    for (int port = 0; port < group->n_ports; port++)
        ports[port] = port_address(trial, group, port, kernel, side);
    Call call = {.ports = ports, .symbols = trial->symbols, .stream = trial->bench->stream};
    call.fault = trial->bench->flags;
    call.fault_base = 1;
    VEC_PUSH(trial->arena, &sequence->kernels, kernel);
    VEC_PUSH(trial->arena, &sequence->calls, call);
    sequence->workspace_size =
        (size_t)max_i64((int64_t)sequence->workspace_size, size_in_trial(trial, kernel->workspace));
}

static Sequence sequence_for(Trial *trial, const Kernel *kernel) {
    Sequence sequence = {0};
    const Group *group = trial->group;
    if (kernel)
        sequence_add(trial, &sequence, group, kernel, CANDIDATE);
    else if (group->kind != GROUP_CHAIN)
        sequence_add(trial, &sequence, group, trial->reference[0], REFERENCE);
    else
        for (int i = 0; i < group->n_parts; i++)
            sequence_add(trial, &sequence, group->parts[i], trial->reference[i], REFERENCE);
    reserve_workspace(trial, sequence.workspace_size);
    for (int i = 0; i < sequence.calls.count; i++)
        sequence.calls.items[i].workspace = trial->workspace;
    return sequence;
}

static void sequence_enqueue(void *argument, Stream *stream) {
    (void)stream;
    const Sequence *sequence = argument;
    for (int i = 0; i < sequence->calls.count; i++)
        sequence->kernels.items[i]->tactic->enqueue(sequence->kernels.items[i], &sequence->calls.items[i]);
}

static void run_on_poison(const Trial *trial, Sequence *sequence) {
    poison_guarded(trial, trial->workspace, sequence->workspace_size);
    sequence_enqueue(sequence, trial->bench->stream);
    trial->ops->synchronize(trial->bench->stream);
}

static Trial *run_reference(Trial *trial) {
    const Group *group = trial->group;
    list_tensors(trial, group);
    for (int i = 0; i < group->n_parts; i++)
        list_tensors(trial, group->parts[i]);
    allocate_tensors(trial);

    Sequence sequence = sequence_for(trial, NULL);
    reset_tensors(trial, REFERENCE, true);
    run_on_poison(trial, &sequence);
    return trial;
}

Trial *trial_create(Arena *arena, const Bench *bench, const Group *group, const Kernel *const *reference) {
    int64_t *symbols = NEW_ARRAY(arena, int64_t, bench->model->symbols.count);
    for (int i = 0; i < bench->model->symbols.count; i++)
        symbols[i] = bench->model->symbols.items[i]->typical;
    Trial *trial = NEW(arena, Trial);
    *trial = (Trial){arena,
                     bench,
                     bench->device->ops,
                     group,
                     reference,
                     symbols,
                     weights_create(arena, bench->device, bench->recipe, bench->model->evaluate)};
    return run_reference(trial);
}

double trial_time(Trial *trial, const Kernel *kernel, double budget_us) {
    Sequence sequence = sequence_for(trial, kernel);
    Work work = {sequence_enqueue, &sequence};
    Stream *stream = trial->bench->stream;
    return budget_us > 0 ? trial->ops->time_repeated(stream, work, budget_us) : trial->ops->time(stream, work);
}

// ---- Judging ----

static double node_tolerance(const Node *node) {
    bool tf32 = (node->op == OP_MATMUL || node->op == OP_CONV) ? node->attrs.product.tf32
                                                               : node->op == OP_ATTENTION && node->attrs.attention.tf32;
    switch (node->dtype) {
    case KILN_FLOAT64: return FLOAT64_TOLERANCE;
    case KILN_FLOAT32: return tf32 ? FLOAT16_TOLERANCE : FLOAT32_TOLERANCE;
    case KILN_FLOAT16: return FLOAT16_TOLERANCE;
    case KILN_BFLOAT16: return BFLOAT16_TOLERANCE;
    default: {
        bool quantizes = node_is_map(node, MAP_CAST) && dtype_size(node->dtype) == 1 && node->dtype != KILN_BOOL &&
                         dtype_is_float(node->in[0]->dtype);
        return quantizes ? QUANTIZED_TOLERANCE : 0;
    }
    }
}

// 0 if the results must be exact.
static double tolerance_of(const Group *group) {
    double tolerance = 0;
    for (int i = 0; i < group->n_nodes && group->kind != GROUP_SORT; i++)
        tolerance = fmax(tolerance, node_tolerance(group->nodes[i]));
    for (int i = 0; i < group->n_parts; i++)
        tolerance = fmax(tolerance, tolerance_of(group->parts[i]));
    return group->kind == GROUP_CHAIN || group->kind == GROUP_RECURRENCE ? tolerance * COMPOUNDING : tolerance;
}

// Whether rounding in the sums can move no result by a whole step, as it can after a comparison or a quantisation.
static bool is_continuous(const Group *group) {
    for (int i = 0; i < group->n_nodes; i++) {
        const Node *node = group->nodes[i];
        const MapOp map = node->op == OP_MAP && group->follows_anchor[i] ? node->attrs.map : MAP_COPY;
        if (map == MAP_FLOOR || map == MAP_CEIL || map == MAP_ROUND || map == MAP_REM ||
            (map != MAP_COPY && (!dtype_is_float(node->dtype) || dtype_size(node->dtype) == 1)))
            return false;
    }
    for (int i = 0; i < group->n_parts; i++)
        if (!is_continuous(group->parts[i]))
            return false;
    return true;
}

static const char *guard_problem(const Trial *trial, const char *data, size_t size, const char *name) {
    const char *const bands[] = {data - GUARD_BYTES, data + size};
    for (int i = 0; i < COUNT(bands); i++)
        if (trial->ops->compare(trial->bench->stream, bands[i], trial->poison, KILN_UINT8, GUARD_BYTES).mismatches)
            return arena_format(trial->arena, "it wrote into the guard band %s %s", i ? "after" : "before", name);
    return NULL;
}

static const char *value_problem(const Trial *trial, const Tensor *tensor, const char *name) {
    DType dtype = tensor->buffer->node->dtype;
    Difference difference = trial->ops->compare(trial->bench->stream, tensor->data[CANDIDATE], tensor->data[REFERENCE],
                                                dtype, tensor->elements);
    double tolerance = tolerance_of(trial->group);
    if (!dtype_is_float(dtype)) {
        bool ties = tolerance > 0 && (double)difference.mismatches <= ceil(TIED_SHARE * (double)tensor->elements) &&
                    (dtype_size(dtype) > 1 || difference.largest_error <= TIED_STEPS);
        if (!difference.mismatches || ties)
            return NULL;
        return arena_format(trial->arena, "it gave wrong values: %" PRId64 " of the %" PRId64 " elements of %s differ",
                            difference.mismatches, tensor->elements, name);
    }
    if (difference.mismatches)
        return arena_format(trial->arena,
                            "it gave wrong values: %" PRId64 " of the %" PRId64
                            " elements of %s are NaN, infinite or unwritten on one side only",
                            difference.mismatches, tensor->elements, name);
    // A few wrong elements hardly show in the error of a whole large tensor.
    const bool has_outlier = difference.largest_error > tolerance * difference.largest_reference;
    if (difference.error_squares <= tolerance * tolerance * difference.reference_squares &&
        !(has_outlier && is_continuous(trial->group)))
        return NULL;
    return arena_format(
        trial->arena, "it gave wrong values: %s has a relative error of %.3g (limit %.3g, largest %.3g)", name,
        sqrt(difference.error_squares / difference.reference_squares), tolerance, difference.largest_error);
}

const char *trial_check(Trial *trial, const Kernel *kernel) {
    Sequence sequence = sequence_for(trial, kernel);
    reset_tensors(trial, CANDIDATE, false);
    run_on_poison(trial, &sequence);

    const char *problem = guard_problem(trial, trial->workspace, sequence.workspace_size, "its workspace");
    for (int i = 0; i < trial->tensors.count && !problem; i++) {
        const Tensor *tensor = &trial->tensors.items[i];
        if (!tensor->is_output)
            continue;
        const char *name = arena_format(trial->arena, "\"%s\"", tensor_label(tensor->buffer->node));
        problem = guard_problem(trial, tensor->data[CANDIDATE], tensor->size, name);
        if (!problem && tensor->elements)
            problem = value_problem(trial, tensor, name);
    }
    // It may have damaged the inputs too, and the next candidate is not to blame for that.
    if (problem)
        reset_tensors(trial, CANDIDATE, true);
    return problem;
}

const char *trial_check_at(Trial *trial, const Kernel *kernel, const int64_t *symbols) {
    Trial other = {arena_scratch(), trial->bench, trial->ops, trial->group, trial->reference, symbols, trial->weights};
    const char *problem = trial_check(run_reference(&other), kernel);
    problem = problem ? arena_format(trial->arena, "%s", problem) : NULL;
    arena_destroy(other.arena);
    return problem;
}
