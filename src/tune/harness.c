#include "tune/harness.h"

#include "backend/resources.h"

#include <inttypes.h>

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
    bool is_input, is_output, is_written, is_positive;
} HarnessTensor;

struct Harness {
    Arena *arena;
    const HarnessSetup *setup;
    const DeviceOps *ops;
    const Group *group;
    const Kernel *const *reference;
    const int64_t *symbols;
    WeightStore *weights;
    VEC(HarnessTensor) tensors;
    char *poison; // a guard band that nothing touches
    Arena *workspace_arena;
    char *workspace;
    size_t workspace_capacity;
    Table *copies; // of weights
};

// Kernels with their arguments, ready to be queued.
typedef struct {
    VEC(const Kernel *) kernels;
    VEC(KernelArgs) calls;
    size_t workspace_size;
} LaunchSequence;

static int64_t size_in_trial(const Harness *harness, Dim size) { return dim_eval(size, harness->symbols, NULL); }

// ---- The tensors ----

static HarnessTensor *tensor_for(Harness *harness, const Buffer *buffer) {
    for (int i = 0; i < harness->tensors.count; i++)
        if (harness->tensors.items[i].buffer == buffer)
            return &harness->tensors.items[i];
    HarnessTensor tensor = {buffer, max_i64(0, size_in_trial(harness, shape_elements(&buffer->node->shape))),
                            (size_t)max_i64(0, size_in_trial(harness, tensor_bytes(buffer->node)))};
    VEC_PUSH(harness->arena, &harness->tensors, tensor);
    return &harness->tensors.items[harness->tensors.count - 1];
}

// By node: whether it goes under a root or a logarithm with its own sign, as a norm's statistics do. Random signs there
// would give NaNs that check nothing, and sums near 0 whose results overflow on one side only.
static const bool *find_positive(Arena *arena, const Group *group) {
    bool *is_positive = NEW_ARRAY(arena, bool, group->n_nodes);
    for (int i = group->n_nodes - 1; i >= 0; i--) {
        const Node *node = group->nodes[i];
        const bool keeps_signs =
            op_has(node->op, IS_VIEW) || node->op == OP_REDUCE || node->op == OP_POOL || node_is_map(node, MAP_ADD) ||
            node_is_map(node, MAP_CAST) || node_is_map(node, MAP_COPY) || node_is_map(node, MAP_MAX) ||
            node_is_map(node, MAP_DIV) || (node_is_map(node, MAP_MUL) && node->in[0] != node->in[1]);
        const bool needs_positive = node_is_map(node, MAP_SQRT) || node_is_map(node, MAP_RSQRT) ||
                                    node_is_map(node, MAP_LOG) || (is_positive[i] && keeps_signs);
        for (int j = 0; j < node->n_in && needs_positive; j++)
            if (node->in[j])
                is_positive[node->in[j]->id] = true;
    }
    return is_positive;
}

static void list_tensors(Harness *harness, const Group *group) {
    const bool *is_positive = find_positive(harness->arena, group);
    for (int port = 0; port < group->n_ports; port++) {
        if (group->ports[port].buffer->kind == BUFFER_CONSTANT)
            continue;
        HarnessTensor *tensor = tensor_for(harness, group->ports[port].buffer);
        bool writes = port >= group->n_inputs;
        tensor->is_written |= writes;
        tensor->is_positive |= is_positive[group->ports[port].node->id];
        tensor->is_input |= group == harness->group && !writes;
        tensor->is_output |= group == harness->group && writes;
    }
}

static size_t guarded_size(size_t size) { return (size_t)round_up((int64_t)size, DEVICE_ALIGNMENT) + 2 * GUARD_BYTES; }

static void allocate_tensors(Harness *harness) {
    size_t total = GUARD_BYTES;
    for (int i = 0; i < harness->tensors.count; i++) {
        const HarnessTensor *tensor = &harness->tensors.items[i];
        for (int side = 0; side < (tensor->is_written ? SIDES : 1); side++)
            if (__builtin_add_overflow(total, guarded_size(tensor->size), &total))
                fail(KILN_OUT_OF_MEMORY, "the tensors are too large to try");
    }
    harness->poison = device_allocate(harness->arena, harness->setup->device, total, "trying tactics");
    harness->ops->fill(harness->setup->stream, harness->poison, POISON, GUARD_BYTES);
    char *next = harness->poison + GUARD_BYTES;
    for (int i = 0; i < harness->tensors.count; i++) {
        HarnessTensor *tensor = &harness->tensors.items[i];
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
        bool counts = group->kind == GROUP_RECURRENCE || group->kind == GROUP_NMS || group->kind == GROUP_SORT;
        return counts ? fmin(LENGTH_AMPLITUDE, scalar_to_double(dtype, dtype_highest(dtype))) : INDEX_AMPLITUDE;
    }
    // Trained weights keep their sums near 1 by themselves. Two random operands need scaling by the sum's length.
    const Node *anchor = group->anchor;
    bool is_product = group_is_gemm(group) || group->kind == GROUP_RECURRENCE;
    StridedView weights;
    if (!is_product || group_is_packed_gemm(group) ||
        (group_operand(group, anchor->in[1], &weights) && group->ports[weights.port].is_constant))
        return 1;
    const Shape *shape = &anchor->in[1]->shape;
    double depth =
        (double)dim_typical(shape_product(shape, group->kind == GROUP_CONV ? 1 : shape->rank - 1, shape->rank));
    return fmin(1, 1 / sqrt(sqrt(depth)));
}

static void poison_guarded(const Harness *harness, char *data, size_t size) {
    harness->ops->fill(harness->setup->stream, data - GUARD_BYTES, POISON, guarded_size(size));
}

static void reset_tensors(const Harness *harness, int side, bool shared_too) {
    for (int i = 0; i < harness->tensors.count; i++) {
        const HarnessTensor *tensor = &harness->tensors.items[i];
        if (!tensor->is_written && !shared_too)
            continue;
        poison_guarded(harness, tensor->data[side], tensor->size);
        DType dtype = tensor->buffer->node->dtype;
        const Shape *shape = &tensor->buffer->node->shape;
        const int64_t channels = shape->rank ? max_i64(size_in_trial(harness, shape->dims[shape->rank - 1]), 1) : 1;
        const double size = amplitude(harness->group, dtype);
        if (tensor->is_input && tensor->elements)
            harness->ops->randomize(harness->setup->stream, tensor->data[side], dtype, tensor->elements, channels,
                                    tensor->is_positive ? 2 * size : 0, size, (uint64_t)i + 1);
    }
}

// ---- Running ----

static void reserve_workspace(Harness *harness, size_t size) {
    if (harness->workspace && size <= harness->workspace_capacity)
        return;
    harness->ops->synchronize(harness->setup->stream);
    arena_destroy(harness->workspace_arena);
    harness->workspace_arena = NULL;
    harness->workspace = NULL;
    harness->workspace_arena = arena_create(harness->arena);
    char *start = device_allocate(harness->workspace_arena, harness->setup->device, guarded_size(size), "a workspace");
    harness->workspace = start + GUARD_BYTES;
    harness->workspace_capacity = size;
}

static void *port_address(Harness *harness, const Group *group, int index, const Kernel *kernel, int side) {
    const Port *port = &group->ports[index];
    int64_t offset = size_in_trial(harness, port->offset) * dtype_size(port->buffer->node->dtype);
    if (port->buffer->kind != BUFFER_CONSTANT)
        return tensor_for(harness, port->buffer)->data[side] + offset;
    const Weight *weight = weight_store_for_port(harness->weights, group, index, kernel);
    weight_store_upload(harness->weights, harness->setup->stream, NULL);
    return (char *)weight->address + (weight->packer ? 0 : offset);
}

static void sequence_add(Harness *harness, LaunchSequence *sequence, const Group *group, const Kernel *kernel,
                         int side) {
    if (group_is_idle(group, harness->symbols))
        return;
    void **ports = NEW_ARRAY(harness->arena, void *, group->n_ports);
    for (int port = 0; port < group->n_ports; port++)
        ports[port] = port_address(harness, group, port, kernel, side);
    KernelArgs call = {.ports = ports, .symbols = harness->symbols, .stream = harness->setup->stream};
    call.fault = harness->setup->flags;
    call.fault_base = 1;
    VEC_PUSH(harness->arena, &sequence->kernels, kernel);
    VEC_PUSH(harness->arena, &sequence->calls, call);
    sequence->workspace_size =
        (size_t)max_i64((int64_t)sequence->workspace_size, size_in_trial(harness, kernel->workspace));
}

static LaunchSequence sequence_for(Harness *harness, const Kernel *kernel) {
    LaunchSequence sequence = {0};
    const Group *group = harness->group;
    if (kernel)
        sequence_add(harness, &sequence, group, kernel, CANDIDATE);
    else if (group->kind != GROUP_CHAIN)
        sequence_add(harness, &sequence, group, harness->reference[0], REFERENCE);
    else
        for (int i = 0; i < group->n_parts; i++)
            sequence_add(harness, &sequence, group->parts[i], harness->reference[i], REFERENCE);
    reserve_workspace(harness, sequence.workspace_size);
    for (int i = 0; i < sequence.calls.count; i++)
        sequence.calls.items[i].workspace = harness->workspace;
    return sequence;
}

static void sequence_enqueue(void *argument, Stream *stream) {
    (void)stream;
    const LaunchSequence *sequence = argument;
    for (int i = 0; i < sequence->calls.count; i++)
        sequence->kernels.items[i]->tactic->enqueue(sequence->kernels.items[i], &sequence->calls.items[i]);
}

static void run_on_poison(const Harness *harness, LaunchSequence *sequence) {
    poison_guarded(harness, harness->workspace, sequence->workspace_size);
    sequence_enqueue(sequence, harness->setup->stream);
    harness->ops->synchronize(harness->setup->stream);
}

static Harness *run_reference(Harness *harness) {
    const Group *group = harness->group;
    list_tensors(harness, group);
    for (int i = 0; i < group->n_parts; i++)
        list_tensors(harness, group->parts[i]);
    allocate_tensors(harness);

    LaunchSequence sequence = sequence_for(harness, NULL);
    reset_tensors(harness, REFERENCE, true);
    run_on_poison(harness, &sequence);
    return harness;
}

Harness *harness_create(Arena *arena, const HarnessSetup *setup, const Group *group, const Kernel *const *reference) {
    int64_t *symbols = NEW_ARRAY(arena, int64_t, setup->model->symbols.count);
    for (int i = 0; i < setup->model->symbols.count; i++)
        symbols[i] = setup->model->symbols.items[i]->typical;
    Harness *harness = NEW(arena, Harness);
    *harness = (Harness){arena,
                         setup,
                         setup->device->ops,
                         group,
                         reference,
                         symbols,
                         weight_store_create(arena, setup->device, setup->source, setup->model->evaluate)};
    weight_store_keep_values(harness->weights);
    harness->copies = table_create(arena);
    return run_reference(harness);
}

// ---- Timing ----

static size_t weight_bytes(const Harness *harness, const Kernel *kernel, int port) {
    const Port *own = &kernel->group->ports[port];
    const size_t packed = kernel->packings[port].size;
    return !own->is_constant ? 0
           : packed          ? packed
                             : (size_t)size_in_trial(harness, port_span(own)) * dtype_size(own->node->dtype);
}

// The address of a weight's copy with this number.
static void *cold_copy(Harness *harness, const void *weight, size_t size, int number) {
    const uintptr_t key[] = {(uintptr_t)weight, size, (uintptr_t)number};
    void *copy = table_get(harness->copies, key, sizeof key);
    if (!copy) {
        copy = device_allocate(harness->arena, harness->setup->device, size, "trying tactics");
        harness->ops->copy(harness->setup->stream, copy, weight, size);
        table_put(harness->copies, key, sizeof key, copy);
    }
    return copy;
}

// A step of a model with state never finds its weights in the cache, nor does a layer with more than the one before
// could prefetch. So these products are repeated on copies of their weights, until those are more than the cache
// holds. Returns how often the sequence then stands.
static int repeat_on_cold_weights(Harness *harness, LaunchSequence *sequence) {
    enum { MOST_COPIES = 24, MOST_COPIES_OUTSIDE_STEPS = 12 };
    const int count = sequence->calls.count;
    const int64_t enough = 2 * harness->setup->device->cache_bytes;
    int64_t bytes = 0;
    for (int i = 0; i < count; i++)
        for (int port = 0; port < sequence->kernels.items[i]->group->n_inputs; port++)
            bytes += (int64_t)weight_bytes(harness, sequence->kernels.items[i], port);
    const Group *last = harness->group->n_parts ? harness->group->parts[harness->group->n_parts - 1] : harness->group;
    const bool is_step = harness->setup->model->is_step && last->kind == GROUP_MATMUL;
    const Node *anchor = harness->group->anchor;
    const bool has_gemm = anchor && op_has(anchor->op, IS_GEMM);
    if (bytes * (is_step ? MOST_COPIES : has_gemm ? MOST_COPIES_OUTSIDE_STEPS : 0) < enough || bytes >= enough)
        return 1;
    for (int i = count; i < divide_up(enough, bytes) * count; i++) {
        const Kernel *kernel = sequence->kernels.items[i % count];
        KernelArgs call = sequence->calls.items[i % count];
        void **ports =
            arena_copy(harness->arena, (const void *)call.ports, (size_t)kernel->group->n_ports * sizeof *ports);
        for (int port = 0; port < kernel->group->n_inputs; port++)
            if (weight_bytes(harness, kernel, port))
                ports[port] = cold_copy(harness, ports[port], weight_bytes(harness, kernel, port), i / count);
        call.ports = ports;
        VEC_PUSH(harness->arena, &sequence->kernels, kernel);
        VEC_PUSH(harness->arena, &sequence->calls, call);
    }
    return sequence->calls.count / count;
}

double harness_time(Harness *harness, const Kernel *kernel, double budget_us) {
    LaunchSequence sequence = sequence_for(harness, kernel);
    Work work = {sequence_enqueue, &sequence};
    Stream *stream = harness->setup->stream;
    if (!(budget_us > 0))
        return harness->ops->time(stream, work);
    const int repeats = repeat_on_cold_weights(harness, &sequence);
    return harness->ops->time_repeated(stream, work, budget_us) / repeats;
}

// ---- Judging ----

static double node_tolerance(const Node *node, bool is_host) {
    bool tf32 =
        op_has(node->op, IS_GEMM) ? node->attrs.gemm.tf32 : node->op == OP_ATTENTION && node->attrs.attention.tf32;
    if (is_host && node->op == OP_DEQUANTIZE && node->attrs.format.allows_bytes)
        return QUANTIZED_TOLERANCE;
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
static double tolerance_of(const Group *group, bool is_host) {
    double tolerance = 0;
    for (int i = 0; i < group->n_nodes && group->kind != GROUP_SORT; i++)
        tolerance = fmax(tolerance, node_tolerance(group->nodes[i], is_host));
    for (int i = 0; i < group->n_parts; i++)
        tolerance = fmax(tolerance, tolerance_of(group->parts[i], is_host));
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

static const char *guard_problem(const Harness *harness, const char *data, size_t size, const char *name) {
    const char *const bands[] = {data - GUARD_BYTES, data + size};
    for (int i = 0; i < COUNT(bands); i++)
        if (harness->ops->compare(harness->setup->stream, bands[i], harness->poison, KILN_UINT8, GUARD_BYTES)
                .mismatches)
            return arena_format(harness->arena, "it wrote into the guard band %s %s", i ? "after" : "before", name);
    return NULL;
}

static const char *value_problem(const Harness *harness, const HarnessTensor *tensor, const char *name) {
    DType dtype = tensor->buffer->node->dtype;
    Difference difference = harness->ops->compare(harness->setup->stream, tensor->data[CANDIDATE],
                                                  tensor->data[REFERENCE], dtype, tensor->elements);
    double tolerance = tolerance_of(harness->group, harness->setup->device->is_host);
    if (!dtype_is_float(dtype)) {
        bool ties = tolerance > 0 && (double)difference.mismatches <= ceil(TIED_SHARE * (double)tensor->elements) &&
                    (dtype_size(dtype) > 1 || difference.largest_error <= TIED_STEPS);
        if (!difference.mismatches || ties)
            return NULL;
        return arena_format(harness->arena,
                            "it gave wrong values: %" PRId64 " of the %" PRId64 " elements of %s differ",
                            difference.mismatches, tensor->elements, name);
    }
    if (difference.mismatches)
        return arena_format(harness->arena,
                            "it gave wrong values: %" PRId64 " of the %" PRId64
                            " elements of %s are NaN, infinite or unwritten on one side only",
                            difference.mismatches, tensor->elements, name);
    // A few wrong elements hardly show in the error of a whole large tensor.
    const bool has_outlier = difference.largest_error > tolerance * difference.largest_reference;
    if (difference.error_squares <= tolerance * tolerance * difference.reference_squares &&
        !(has_outlier && is_continuous(harness->group)))
        return NULL;
    return arena_format(
        harness->arena, "it gave wrong values: %s has a relative error of %.3g (limit %.3g, largest %.3g)", name,
        sqrt(difference.error_squares / difference.reference_squares), tolerance, difference.largest_error);
}

const char *harness_check(Harness *harness, const Kernel *kernel) {
    LaunchSequence sequence = sequence_for(harness, kernel);
    reset_tensors(harness, CANDIDATE, false);
    run_on_poison(harness, &sequence);

    const char *problem = guard_problem(harness, harness->workspace, sequence.workspace_size, "its workspace");
    for (int i = 0; i < harness->tensors.count && !problem; i++) {
        const HarnessTensor *tensor = &harness->tensors.items[i];
        if (!tensor->is_output)
            continue;
        const char *name = arena_format(harness->arena, "\"%s\"", tensor_label(tensor->buffer->node));
        problem = guard_problem(harness, tensor->data[CANDIDATE], tensor->size, name);
        if (!problem && tensor->elements)
            problem = value_problem(harness, tensor, name);
    }
    // It may have damaged the inputs too, and the next candidate is not to blame for that.
    if (problem)
        reset_tensors(harness, CANDIDATE, true);
    return problem;
}

const char *harness_check_at(Harness *harness, const Kernel *kernel, const int64_t *symbols) {
    Harness other = {arena_scratch(),    harness->setup, harness->ops,    harness->group,
                     harness->reference, symbols,        harness->weights};
    const char *problem = harness_check(run_reference(&other), kernel);
    problem = problem ? arena_format(harness->arena, "%s", problem) : NULL;
    arena_destroy(other.arena);
    return problem;
}
