#include "cuda/doctor/doctor.h"

#include "cuda/cuda.h"
#include "cuda/doctor/memtest.h"
#include "cuda/doctor/nvml.h"
#include "cuda/library/library_tactic.h"

#include <inttypes.h>

enum {
    MIB = 1 << 20,
    SELF_TEST_BYTES = MIB / 4,
    SMALLEST_REGION = 2 * MIB,
    LARGEST_REGION = 1024 * MIB,
    WORD_BITS = 64
};
// The driver needs some memory to load and launch the test.
enum { LEFT_FREE = 128 * MIB, LEFT_FREE_SHARE = 4 };

void report_line(Report *report, const char *subject, const char *format, ...) {
    Text line = text_create(report->arena);
    text_format(&line, "%-17s", subject);
    va_list arguments;
    va_start(arguments, format);
    text_vformat(&line, format, arguments);
    va_end(arguments);
    text_append(&line, "\n", 1);
    if (report->write(report->user, line.data, line.size))
        fail(KILN_IO_ERROR, "the report could not be written");
}

// ---- Testing memory ----

typedef struct {
    Device *device;
    VEC(Region) regions;
    size_t size;
} Reservation;

static void release_claim(void *argument) {
    const Reservation *claim = argument;
    for (int i = 0; i < claim->regions.count; i++)
        gpu_release(claim->device, claim->regions.items[i].data);
}

// As much as it can get, up to `wanted`, in regions that get smaller.
static const Reservation *claim_memory(Arena *arena, Device *device, size_t wanted) {
    Reservation *claim = NEW(arena, Reservation);
    claim->device = device;
    arena_defer(arena, release_claim, claim);
    for (size_t size = LARGEST_REGION; size >= SMALLEST_REGION || (size >= wanted && size > 0); size /= 2)
        while (claim->size + size <= wanted) {
            VEC_PUSH(arena, &claim->regions, (Region){NULL, size});
            if (!(claim->regions.items[claim->regions.count - 1].data = gpu_allocate(device, size))) {
                claim->regions.count--;
                break;
            }
            claim->size += size;
        }
    if (claim->size == 0)
        fail(KILN_OUT_OF_MEMORY, "%s has no free memory to test; stop the programs that use it", device->name);
    return claim;
}

static void report_bad_words(Report *report, const MemoryVerdict *verdict) {
    for (int i = 0; i < verdict->n_bad_words; i++) {
        const BadWord *word = &verdict->bad_words[i];
        Text bits = text_create(report->arena);
        for (int bit = 0; bit < WORD_BITS; bit++)
            if (word->bits >> bit & 1)
                text_format(&bits, " %d", bit);
        report_line(report, "  Bad word", "at 0x%" PRIx64 ", bit%s%s", word->address,
                    word->bits & (word->bits - 1) ? "s" : "", bits.data);
    }
    if (verdict->n_bad_reads)
        fail(KILN_DEVICE_FAULT,
             "the GPU's memory is faulty: %" PRIu64 " reads did not give what was written. No program can work "
             "reliably on it; undo any overclocking, check its cooling, and otherwise replace it",
             verdict->n_bad_reads);
}

static size_t testable_bytes(Device *device) {
    const size_t available = gpu_free_memory(device);
    int is_integrated = 0;
    (void)driver.cuDeviceGetAttribute(&is_integrated, CU_DEVICE_ATTRIBUTE_INTEGRATED, gpu_of(device)->handle);
    // An integrated GPU shares its memory with the whole system.
    const size_t share = available / LEFT_FREE_SHARE;
    return available - (is_integrated || share < LEFT_FREE ? share : LEFT_FREE);
}

void test_free_memory(Report *report, const DeviceOptions *options) {
    Device *device = cuda_open(report->arena, options);
    const double started = clock_seconds(), bytes_per_us_in_gb_per_s = 1e3;
    const Reservation *claim = claim_memory(report->arena, device, testable_bytes(device));
    const MemoryVerdict verdict = test_regions(device, claim->regions.items, claim->regions.count);
    report_line(report, "Memory test", "%s: %zu MiB of %s in %.1f s, at %.0f GB/s (%.0f%% of a copy's speed)",
                verdict.n_bad_reads ? "FAILED" : "passed", claim->size / MIB, device->name, clock_seconds() - started,
                verdict.bytes_per_us / bytes_per_us_in_gb_per_s,
                100 * verdict.bytes_per_us / verdict.copy_bytes_per_us);
    report_bad_words(report, &verdict);
}

// ---- One GPU ----

static void report_vendor(Report *report, Device *device, const Vendor *vendor) {
    const char *path = NULL, *problem = NULL, *subject = arena_format(report->arena, "  %s", vendor->name);
    const int version = (int)vendor->find(device, &path, &problem);
    if (version)
        report_line(report, subject, "%d.%d.%d, %s", version / 10000, version / 100 % 100, version % 100, path);
    else
        report_line(report, subject, "not used: %s. It is optional; `pip install %s` adds it", problem,
                    vendor->packages[cuda_major(gpu_of(device)->driver_version) >= 13]);
}

static void examine_gpu(Report *report, const DeviceOptions *options) {
    Arena *arena = arena_scratch();
    Device *device = cuda_open(arena, options);
    report_line(report, device->name, "%s, %zu MiB free", device->description, gpu_free_memory(device) / MIB);
    const char *memory_problem = report_memory_errors(report, device);
    report_vendor(report, device, &vendor_cublaslt);
    report_vendor(report, device, &vendor_cudnn);
    const CompilerVersion compiler = gpu_compiler_version(device);
    report_line(report, "  NVRTC", "%d.%d, %s", compiler.major, compiler.minor, compiler.path);

    const Reservation *claim = claim_memory(arena, device, SELF_TEST_BYTES);
    const MemoryVerdict verdict = test_regions(device, claim->regions.items, claim->regions.count);
    report_bad_words(report, &verdict);
    report_line(report, "  Self-test", "passed: a kernel compiles, loads and runs correctly");
    if (memory_problem)
        fail(KILN_DEVICE_FAULT, "%s", memory_problem);
}

// ---- All GPUs ----

typedef struct {
    kiln_code code; // of the first
    Text messages;
} Problems;

static void free_status(void *status) { kiln_status_free(status); }

static void add_problem(Problems *problems, int ordinal, kiln_status status) {
    arena_defer(problems->messages.arena, free_status, status);
    text_format(&problems->messages, "%scuda:%d: %s", problems->code ? "\n" : "", ordinal, kiln_status_message(status));
    problems->code = problems->code ? problems->code : kiln_status_code(status);
}

void examine_gpus(Report *report, const DeviceOptions *options, bool only_chosen) {
    volatile int count = 0;
    kiln_status status;
    CATCH(status, count = driver_start());
    if (status && (only_chosen || cuda_is_present()))
        fail_with(status);
    if (status) {
        arena_defer(report->arena, free_status, status);
        report_line(report, "GPU", "none, so engines run on the CPU (%s)", kiln_status_message(status));
        return;
    }
    const char *release = driver_release(report->arena);
    const int version = driver_version();
    report_line(report, "Driver", "%s%sfor CUDA up to %d.%d, %s", release ? release : "", release ? ", " : "",
                cuda_major(version), cuda_minor(version), driver_path());

    Problems problems = {.messages = text_create(report->arena)};
    DeviceOptions each = *options;
    const volatile int end = only_chosen ? options->ordinal + 1 : count;
    for (each.ordinal = only_chosen ? options->ordinal : 0; each.ordinal < end; each.ordinal++) {
        CATCH(status, examine_gpu(report, &each));
        if (status)
            add_problem(&problems, each.ordinal, status);
    }
    if (problems.code)
        fail(problems.code, "%s", problems.messages.data);
}
