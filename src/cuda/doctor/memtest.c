#include "cuda/doctor/memtest.h"

#include "base/hash.h"
#include "cuda/driver/stream.h"

enum { THREADS = 256, PAIRS_PER_THREAD = 4, PAIR_BYTES = 16, RANDOM_PATTERNS = 4, BITS_PER_BYTE = 8 };

// These two are as in cuda/doctor/memtest.cu.
typedef struct {
    uint64_t fixed, address_mask, seed;
} Pattern;

typedef struct {
    uint64_t n_bad_reads;
    uint32_t n_listed;
    BadWord listed[MAX_BAD_WORDS];
} MemoryFindings;

typedef VEC(Pattern) Patterns;

typedef struct {
    const Region *regions;
    int n_regions;
    GpuFunction *function;
    MemoryFindings *findings; // in the host's memory, which is not under suspicion
    Pattern expected, next;
    int checks, descends;
} MemorySweep;

// Each pattern is followed by its inverse, in a sweep that runs the other way: those are the moving inversions.
static void add_with_inverse(Arena *arena, Patterns *patterns, Pattern pattern) {
    VEC_PUSH(arena, patterns, pattern);
    pattern.fixed = ~pattern.fixed;
    VEC_PUSH(arena, patterns, pattern);
}

static Patterns list_patterns(Arena *arena) {
    const uint64_t lowest_of_each_byte = UINT64_MAX / UINT8_MAX, alternating = UINT64_MAX / 3;
    Patterns patterns = {0};
    add_with_inverse(arena, &patterns, (Pattern){.address_mask = UINT64_MAX});
    add_with_inverse(arena, &patterns, (Pattern){.fixed = 0});
    add_with_inverse(arena, &patterns, (Pattern){.fixed = alternating});
    for (int bit = 0; bit < BITS_PER_BYTE; bit++)
        add_with_inverse(arena, &patterns, (Pattern){.fixed = lowest_of_each_byte << bit});
    for (int i = 0; i < RANDOM_PATTERNS; i++)
        add_with_inverse(arena, &patterns, (Pattern){.seed = hash_word(1, (uint64_t)i)});
    return patterns;
}

static void enqueue_sweep(void *argument, Stream *stream) {
    MemorySweep *sweep = argument;
    for (int i = 0; i < sweep->n_regions; i++) {
        Region region = sweep->regions[sweep->descends ? sweep->n_regions - 1 - i : i];
        int64_t n_pairs = (int64_t)region.size / PAIR_BYTES;
        gpu_launch_alone(stream, sweep->function, (GpuGrid){{divide_up(n_pairs, THREADS * PAIRS_PER_THREAD)}, THREADS},
                         (void *[]){(void *)&region.data, &n_pairs, &sweep->expected, &sweep->next, &sweep->checks,
                                    &sweep->descends, (void *)&sweep->findings});
    }
}

static void enqueue_copy(void *argument, Stream *stream) {
    const Region *region = argument;
    stream_copy(stream, region->data, (char *)region->data + region->size / 2, region->size / 2);
}

static void add_findings(MemoryVerdict *verdict, MemoryFindings *findings) {
    verdict->n_bad_reads += findings->n_bad_reads;
    for (uint32_t i = 0; i < findings->n_listed; i++) {
        int place = 0;
        while (place < verdict->n_bad_words && verdict->bad_words[place].address != findings->listed[i].address)
            place++;
        if (place == MAX_BAD_WORDS)
            continue;
        verdict->n_bad_words += place == verdict->n_bad_words;
        verdict->bad_words[place].address = findings->listed[i].address;
        verdict->bad_words[place].bits |= findings->listed[i].bits;
    }
    *findings = (MemoryFindings){0};
}

MemoryVerdict test_regions(Device *device, const Region *regions, int n_regions) {
    Arena *arena = arena_scratch();
    gpu_enter_for(device, arena);
    Stream *stream = stream_create(device, arena);
    const char *prelude = arena_format(arena, "enum { THREADS = %d, PAIRS_PER_THREAD = %d, MAX_FINDINGS = %d };\n",
                                       THREADS, PAIRS_PER_THREAD, MAX_BAD_WORDS);
    GpuModule *module = gpu_load_module(device, arena, gpu_compile(device, arena, "doctor/memtest.cu", prelude));
    MemorySweep sweep = {regions, n_regions, gpu_function(module, "sweep", 0),
                         gpu_allocate_pinned(device, arena, sizeof(MemoryFindings))};
    const double copy_budget_us = 5000;
    MemoryVerdict verdict = {.copy_bytes_per_us =
                                 (double)regions[0].size /
                                 stream_time_repeated(stream, (Work){enqueue_copy, (void *)regions}, copy_budget_us)};

    double bytes = 0, time_us = 0;
    const Patterns patterns = list_patterns(arena);
    for (int i = 0; i <= patterns.count; i++) {
        log_progress(device->log, "testing memory", i, patterns.count + 1);
        sweep.expected = sweep.next;
        sweep.next = patterns.items[i % patterns.count];
        sweep.checks = i > 0;
        sweep.descends = i % 2;
        time_us += stream_time(stream, (Work){enqueue_sweep, &sweep});
        for (int region = 0; region < n_regions; region++)
            bytes += (double)regions[region].size * (1 + sweep.checks);
        add_findings(&verdict, sweep.findings);
    }
    log_progress(device->log, "testing memory", patterns.count + 1, patterns.count + 1);
    verdict.bytes_per_us = bytes / time_us;
    arena_destroy(arena);
    return verdict;
}
