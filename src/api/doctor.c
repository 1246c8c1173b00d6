// The calls of kiln/doctor.h.
#include "cuda/doctor/doctor.h"

#include "api/api.h"
#include "backend/disk_cache.h"
#include "base/threads.h"
#include "cpu/cpu.h"

#include <kiln/doctor.h>

static DeviceOptions device_options(Arena *arena, const kiln_options *options) {
    const Log *log = options ? &options->log : NULL;
    return (DeviceOptions){.ordinal = options ? options->ordinal : 0,
                           .threads = threads_available(),
                           .log = log,
                           .cache = cache_open(arena, log)};
}

static void examine(const kiln_options *options, kiln_write_fn write, void *user) {
    Report report = {arena_scratch(), write, user};
    const DeviceOptions settings = device_options(report.arena, options);
    const DeviceKind kind = options ? options->device : DEVICE_AUTO;
    report_line(&report, "Kiln", "%s", kiln_version());
    report_line(&report, "CPU", "%s", cpu_open(report.arena, &settings)->description);
    if (kind != DEVICE_CPU)
        examine_gpus(&report, &settings, kind == DEVICE_CUDA);
}

static void test_memory(const kiln_options *options, kiln_write_fn write, void *user) {
    if (options && options->device == DEVICE_CPU)
        fail(KILN_INVALID_ARGUMENT, "the memory test is for a GPU, so the device cannot be cpu");
    Report report = {arena_scratch(), write, user};
    const DeviceOptions settings = device_options(report.arena, options);
    test_free_memory(&report, &settings);
}

kiln_status kiln_doctor(const kiln_options *options, kiln_write_fn write, void *user) {
    REQUIRE(write);
    RETURN_CAUGHT(examine(options, write, user));
}

kiln_status kiln_memtest(const kiln_options *options, kiln_write_fn write, void *user) {
    REQUIRE(write);
    RETURN_CAUGHT(test_memory(options, write, user));
}
