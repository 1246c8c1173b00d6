// The CPU as a Device. Its streams hold nothing, since work is done as it is queued.
#include "cpu/cpu.h"

#include "base/hash.h"
#include "cpu/tactics.h"

#include <sys/mman.h>
#include <unistd.h>

enum { ALIGNMENT = 256, HUGE_PAGE = 2 << 20, MOST_REPEATS = 1000, SMALLEST_CACHE = 256 << 10, LARGEST_CACHE = 2 << 20 };

struct Stream {
    Device *device;
};

static void stay(Device *device) { (void)device; }

// The heap's own address is kept just before the aligned one.
static void *allocate(Device *device, size_t size) {
    (void)device;
    char *block = size <= SIZE_MAX - ALIGNMENT ? heap_alloc(size + ALIGNMENT) : NULL;
    if (!block)
        return NULL;
    char *data = block + ALIGNMENT - (uintptr_t)block % ALIGNMENT;
    ((void **)data)[-1] = block;
    // Huge pages save most page faults and address translations. They are only a wish.
    size_t before_first = -(uintptr_t)data % HUGE_PAGE;
    if (size >= before_first + HUGE_PAGE)
        (void)madvise(data + before_first, (size - before_first) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    return data;
}

static void release(Device *device, void *data) {
    (void)device;
    if (data)
        heap_free(((void **)data)[-1]);
}

// All of physical memory: the system gives up its file cache on demand, so free pages would say too little.
static size_t free_memory(Device *device) {
    (void)device;
    return (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
}

static void check_pointer(Device *device, const void *data, size_t size) { (void)device, (void)data, (void)size; }

static Stream *stream_create(Device *device, Arena *arena) {
    return arena_copy(arena, &(Stream){device}, sizeof(Stream));
}

static void stream_redirect(Stream *stream, bool own, void *native) { (void)stream, (void)own, (void)native; }

static bool stream_is_capturing(Stream *stream) {
    (void)stream;
    return false;
}

static void copy(Stream *stream, void *to, const void *from, size_t size) {
    (void)stream;
    if (size)
        memmove(to, from, size);
}

static void fill(Stream *stream, void *data, uint8_t byte, size_t size) {
    (void)stream;
    if (size)
        memset(data, byte, size);
}

static void synchronize(Stream *stream) { (void)stream; }

static void launch(Stream *stream, const LaunchList *list) {
    (void)stream;
    for (int i = 0; i < list->n_calls && !is_cancelled(&list->calls[i]); i++)
        list->kernels[i]->tactic->enqueue(list->kernels[i], &list->calls[i]);
}

static uint32_t *allocate_flags(Device *device, Arena *arena, int count) {
    (void)device;
    return NEW_ARRAY(arena, uint32_t, count);
}

static double time_once(Stream *stream, Work work) {
    const double microseconds = 1e6;
    double start = clock_seconds();
    work.enqueue(work.argument, stream);
    return (clock_seconds() - start) * microseconds;
}

// Other processes only ever add time, so the shortest run is the most telling.
static double time_repeated(Stream *stream, Work work, double budget_us) {
    double shortest = time_once(stream, work);
    double spent = shortest;
    for (int repeat = 1; repeat < MOST_REPEATS && spent < budget_us; repeat++) {
        double took = time_once(stream, work);
        shortest = fmin(shortest, took);
        spent += took;
    }
    return shortest;
}

static void randomize(Stream *stream, void *data, DType dtype, int64_t count, int64_t channels, double middle,
                      double amplitude, uint64_t seed) {
    (void)stream;
    for (int64_t i = 0; i < count; i++) {
        double unit = (double)hash_word(seed, (uint64_t)i) * 0x1p-64;
        const bool is_wide = dtype_is_float(dtype) && dtype_size(dtype) > 1;
        if (is_wide)
            unit = (3 * unit + (double)hash_word(~seed, (uint64_t)(i % channels)) * 0x1p-64) / 4;
        double value = dtype_is_float(dtype) ? is_wide * middle + (2 * unit - 1) * amplitude
                                             : fmin(amplitude, floor(unit * (amplitude + 1)));
        scalar_store(dtype, data, i, scalar_from_double(dtype, value));
    }
}

static Difference compare(Stream *stream, const void *data, const void *reference, DType dtype, int64_t count) {
    (void)stream;
    Difference difference = {0};
    for (int64_t i = 0; i < count; i++) {
        const Scalar ours = scalar_load(dtype, data, i);
        const Scalar theirs = scalar_load(dtype, reference, i);
        const double a = scalar_to_double(dtype, ours);
        const double b = scalar_to_double(dtype, theirs);
        if (!isfinite(a) || !isfinite(b)) {
            difference.mismatches += a != b && !(isnan(a) && isnan(b));
            continue;
        }
        difference.mismatches += !dtype_is_float(dtype) && ours.u != theirs.u;
        difference.error_squares += (a - b) * (a - b);
        difference.reference_squares += b * b;
        difference.largest_error = fmax(difference.largest_error, fabs(a - b));
        difference.largest_reference = fmax(difference.largest_reference, fabs(b));
    }
    return difference;
}

static const DeviceOps ops = {
    .enter = stay,
    .leave = stay,
    .allocate = allocate,
    .release = release,
    .free_memory = free_memory,
    .check_pointer = check_pointer,
    .stream_create = stream_create,
    .stream_redirect = stream_redirect,
    .stream_is_capturing = stream_is_capturing,
    .copy = copy,
    .fill = fill,
    .synchronize = synchronize,
    .launch = launch,
    .allocate_flags = allocate_flags,
    .time = time_once,
    .time_repeated = time_repeated,
    .randomize = randomize,
    .compare = compare,
    .prepare = cpu_prepare,
};

static const Tactic *const tactics[] = {
    &cpu_loop_nest,    &cpu_scan,        &cpu_sort,        &cpu_nms,         &cpu_attention_scalar, &cpu_rnn_scalar,
    &cpu_gemm,         &cpu_winograd,    &cpu_depthwise,   &cpu_pool,        &cpu_attention_flash,  &cpu_rnn_gemm,
    &cpu_batch_slices, &cpu_gemm_narrow, &cpu_tied_gather, &cpu_gemm_staged,
};

void cpu_list_tactics(Device *device) {
    device->tactics = tactics;
    device->n_tactics = COUNT(tactics);
}

Kernel cpu_choose(Arena *arena, Device *device, const Group *group) {
    Kernel best = {
        .group = group, .device = device, .arena = arena, .packings = NEW_ARRAY(arena, Packing, group->n_inputs)};
    for (int i = 0; i < COUNT(tactics); i++) {
        Proposals proposals = {.arena = arena, .workspace_limit = INT64_MAX};
        tactics[i]->propose(device, group, &proposals);
        for (int j = 0; j < proposals.configs.count; j++) {
            if (!best.tactic || proposals.configs.items[j].estimate_us < best.config.estimate_us) {
                best.tactic = tactics[i];
                best.config = proposals.configs.items[j];
            }
        }
    }
    assert(best.tactic);
    return best;
}

// Asking is slow in a virtual machine, and some systems do not say.
static int64_t second_level_cache(void) {
    static _Atomic int64_t size;
#ifdef _SC_LEVEL2_CACHE_SIZE
    if (!size)
        size = min_i64(sysconf(_SC_LEVEL2_CACHE_SIZE), LARGEST_CACHE);
#endif
    return max_i64(size, SMALLEST_CACHE);
}

Device *cpu_open(Arena *arena, const DeviceOptions *options) {
    const int threads = options->threads > 0 ? options->threads : threads_available();
    CpuDevice *cpu = NEW(arena, CpuDevice);
    cpu->routines = routines_best();
    cpu->cache_size = second_level_cache();
    cpu->device = (Device){
        .ops = &ops,
        .name = "cpu",
        .description =
            arena_format(arena, "CPU (%s, %d thread%s)", cpu->routines->name, threads, threads == 1 ? "" : "s"),
        .target = cpu->routines->name,
        .is_host = true,
        .threads = threads,
        .log = options->log,
        .cache = options->cache,
    };
    cpu_list_tactics(&cpu->device);
    return &cpu->device;
}
