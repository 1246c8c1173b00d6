// Sorting and top-k along the last axis.
//
// Candidates collect in a buffer a few times k long. Whenever it fills, a stable radix sort cuts it back to k, and the
// last of those becomes the bar that later elements must beat. A vector scan skips what cannot.
#include "base/scalar.h"
#include "cpu/interpreter/elementwise.h"
#include "cpu/tactics.h"

enum {
    BUFFER_FACTOR = 3,
    BUFFER_EXTRA = 64,
    CHUNK = 1024,
    LONGEST_INSERTION = 32,
    SHORT_DIGIT = 8,
    LONG_DIGIT = 11,
    SHORTEST_FOR_LONG_DIGITS = 2048,
    TASKS_PER_THREAD = 8,
};

static const double SORTED_NS = 10;
static const double SCANNED_NS = 0.3;

typedef struct {
    uint64_t key; // the wanted elements have the lowest
    int64_t index;
} SortEntry;

typedef struct {
    Dim rows, length, count, capacity;
} Sizes;

typedef struct {
    const Kernel *kernel;
    const KernelArgs *call;
    DType dtype;
    bool descending;
    int64_t rows, length, count, capacity, tasks;
} SortRun;

static uint64_t key_of_float(float x) {
    uint32_t bits = bits_of_float(x == 0 ? 0 : x);
    return x != x ? UINT32_MAX : bits ^ ((uint32_t)((int32_t)bits >> 31) | 1U << 31);
}

// A number that is ordered as the values are.
static uint64_t key_of(DType dtype, Scalar value) {
    const uint64_t sign = UINT64_C(1) << 63;
    if (dtype_compute(dtype) == KILN_FLOAT32)
        return key_of_float((float)value.f);
    if (dtype == KILN_FLOAT64)
        return value.f != value.f ? UINT64_MAX : value.f == 0 ? sign : value.u & sign ? ~value.u : value.u | sign;
    return value.u - dtype_lowest(dtype).u;
}

static void insertion_sort(SortEntry *entries, int64_t count) {
    for (int64_t i = 1; i < count; i++) {
        SortEntry entry = entries[i];
        int64_t place = i;
        for (; place > 0 && entries[place - 1].key > entry.key; place--)
            entries[place] = entries[place - 1];
        entries[place] = entry;
    }
}

static void distribute(SortEntry *to, const SortEntry *from, int64_t count, int shift, int digit_bits) {
    int64_t places[1 << LONG_DIGIT];
    const uint64_t mask = (UINT64_C(1) << digit_bits) - 1;
    memset(places, 0, (mask + 1) * sizeof places[0]);
    for (int64_t i = 0; i < count; i++)
        places[from[i].key >> shift & mask]++;
    int64_t total = 0;
    for (uint64_t digit = 0; digit <= mask; digit++) {
        int64_t size = places[digit];
        places[digit] = total;
        total += size;
    }
    for (int64_t i = 0; i < count; i++)
        to[places[from[i].key >> shift & mask]++] = from[i];
}

// Sorts buffers[0] stably. The two buffers may change places.
static void sort_entries(SortEntry *buffers[2], int64_t count) {
    if (count <= LONGEST_INSERTION) {
        insertion_sort(buffers[0], count);
        return;
    }
    uint64_t differing = 0;
    for (int64_t i = 1; i < count; i++)
        differing |= buffers[0][i].key ^ buffers[0][0].key;
    const int digit_bits = count < SHORTEST_FOR_LONG_DIGITS ? SHORT_DIGIT : LONG_DIGIT;
    while (differing) {
        int shift = __builtin_ctzll(differing);
        differing &= ~(((UINT64_C(1) << digit_bits) - 1) << shift);
        SortEntry *sorted = buffers[1];
        distribute(sorted, buffers[0], count, shift, digit_bits);
        buffers[1] = buffers[0];
        buffers[0] = sorted;
    }
}

typedef struct {
    const SortRun *run;
    const char *row;
    SortEntry *buffers[2];
    int64_t size;
    bool has_bar;
    uint64_t bar;
    float low, high; // floats within these cannot beat the bar
} Selection;

static void raise_bar(Selection *selection) {
    const SortRun *run = selection->run;
    sort_entries(selection->buffers, selection->size);
    const SortEntry last = selection->buffers[0][run->count - 1];
    selection->size = run->count;
    selection->bar = last.key;
    if (dtype_compute(run->dtype) != KILN_FLOAT32) {
        selection->has_bar = true;
        return;
    }
    float value = (float)scalar_load(run->dtype, selection->row, last.index).f;
    selection->has_bar = value == value;
    selection->low = run->descending ? -INFINITY : value;
    selection->high = run->descending ? value : INFINITY;
}

static inline void consider(Selection *selection, uint64_t key, int64_t index) {
    const SortRun *run = selection->run;
    key = run->descending ? ~key : key;
    if (selection->has_bar && key >= selection->bar)
        return;
    if (selection->size == run->capacity)
        raise_bar(selection);
    selection->buffers[0][selection->size++] = (SortEntry){key, index};
}

static void consider_floats(Selection *selection, const float *values, int64_t first, int64_t count) {
    const Routines *routines = routines_of(selection->run->kernel->device);
    for (int64_t i = 0; i < count; i++) {
        if (selection->has_bar)
            i += routines->count_within(values + i, count - i, selection->low, selection->high);
        if (i < count)
            consider(selection, key_of_float(values[i]), first + i);
    }
}

static void consider_row(Selection *selection) {
    const SortRun *run = selection->run;
    if (run->dtype == KILN_FLOAT32) {
        consider_floats(selection, (const float *)selection->row, 0, run->length);
    } else if (dtype_compute(run->dtype) == KILN_FLOAT32) {
        float chunk[CHUNK];
        for (int64_t at = 0; at < run->length; at += CHUNK) {
            int64_t count = min_i64(CHUNK, run->length - at);
            convert_elements(routines_of(run->kernel->device), chunk, KILN_FLOAT32,
                             selection->row + at * dtype_size(run->dtype), run->dtype, count);
            consider_floats(selection, chunk, at, count);
        }
    } else {
        for (int64_t i = 0; i < run->length; i++)
            consider(selection, key_of(run->dtype, scalar_load(run->dtype, selection->row, i)), i);
    }
}

static void sort_row(const SortRun *run, int64_t row, SortEntry *memory) {
    const Group *group = run->kernel->group;
    const char *input = operand_data(group, run->call, 0);
    Selection selection = {run, input + row * run->length * dtype_size(run->dtype), {memory, memory + run->capacity}};
    consider_row(&selection);
    sort_entries(selection.buffers, selection.size);

    const SortEntry *entries = selection.buffers[0];
    const DType to_type = output_type(group, 0);
    const int64_t count = run->count, size = dtype_size(to_type);
    void *values = (char *)output_data(group, run->call, 0) + row * count * size;
    int64_t *indices = (int64_t *)output_data(group, run->call, 1) + row * count;
    const bool all_float32 = to_type == KILN_FLOAT32 && run->dtype == KILN_FLOAT32;
    for (int64_t i = 0; i < count; i++) {
        indices[i] = entries[i].index;
        if (all_float32)
            ((float *)values)[i] = ((const float *)selection.row)[entries[i].index];
        else if (to_type == run->dtype) // a conversion would not keep a NaN's bits
            memcpy((char *)values + i * size, selection.row + entries[i].index * size, (size_t)size);
        else
            scalar_store(to_type, values, i, scalar_load(run->dtype, selection.row, entries[i].index));
    }
}

static void rows_task(void *argument, int64_t task, int worker) {
    const SortRun *run = argument;
    SortEntry *memory = (SortEntry *)workspace_share(run->call, 2 * run->capacity * (int64_t)sizeof(SortEntry), worker);
    const int64_t last = share_start(run->rows, run->tasks, task + 1);
    for (int64_t row = share_start(run->rows, run->tasks, task); row < last && !is_cancelled(run->call); row++)
        sort_row(run, row, memory);
}

static void propose(Device *device, const Group *group, Proposals *proposals) {
    (void)device;
    if (group->kind == GROUP_SORT)
        propose_time(proposals, typical_elements(&group->anchor->in[0]->shape) * SCANNED_NS +
                                    typical_elements(&group->ports[group->n_inputs].node->shape) * SORTED_NS);
}

static void load(Kernel *kernel, Bytes built) {
    (void)built;
    const Node *anchor = kernel->group->anchor;
    const Shape *shape = &anchor->in[0]->shape;
    Sizes *sizes = NEW(kernel->arena, Sizes);
    sizes->rows = shape_product(shape, 0, shape->rank - 1);
    sizes->length = shape->dims[shape->rank - 1];
    sizes->count = anchor->attrs.sort.count;
    sizes->capacity = dim_min(sizes->length, dim_plus(dim_times(sizes->count, BUFFER_FACTOR), BUFFER_EXTRA));
    kernel->state = sizes;
    kernel->workspace = workspace_of_shares(dim_min(sizes->rows, dim_of(kernel->device->threads)),
                                            dim_times(sizes->capacity, 2 * sizeof(SortEntry)));
}

static void enqueue(const Kernel *kernel, const KernelArgs *call) {
    const Sizes *sizes = kernel->state;
    const Node *anchor = kernel->group->anchor;
    SortRun run = {
        .kernel = kernel,
        .call = call,
        .dtype = anchor->in[0]->dtype,
        .descending = anchor->attrs.sort.descending,
        .rows = evaluate(call, sizes->rows),
        .length = evaluate(call, sizes->length),
        .count = evaluate(call, sizes->count),
        .capacity = evaluate(call, sizes->capacity),
    };
    const double row_ns = (double)run.length * SCANNED_NS + (double)run.capacity * SORTED_NS;
    const int threads = threads_for(kernel->device, (double)run.rows * row_ns);
    run.tasks = min_i64(run.rows, threads * TASKS_PER_THREAD);
    parallel_for(threads, run.tasks, rows_task, &run);
}

const Tactic cpu_sort = {.name = "sort.radix", .generic = true, .propose = propose, .load = load, .enqueue = enqueue};
