#include "cuda/doctor/nvml.h"

#include "cuda/driver/gpu.h"
#include "cuda/vendor/nvml_api.h"

enum { TEXT_SIZE = 96 };

typedef struct {
    NVML_CALLS(AS_MEMBER)
} Calls;

static Calls nvml;
static const LibrarySymbol symbols[] = {NVML_CALLS(AS_SYMBOL)};
static Library library = LIBRARY("libnvidia-ml.so.1", &nvml, symbols, .comes_with_driver = true);

static void shut_down(void *unused) {
    (void)unused;
    (void)nvml.nvmlShutdown();
}

static bool start_for(Arena *arena) {
    if (!library_load(&library) || nvml.nvmlInit() != NVML_SUCCESS)
        return false;
    arena_defer(arena, shut_down, NULL);
    return true;
}

const char *driver_release(Arena *arena) {
    char *release = arena_alloc(arena, TEXT_SIZE, 1);
    return start_for(arena) && nvml.nvmlSystemGetDriverVersion(release, TEXT_SIZE) == NVML_SUCCESS ? release : NULL;
}

static const char *report_ecc(Report *report, nvmlDevice_t handle) {
    nvmlEnableState_t current = NVML_FEATURE_DISABLED, pending;
    unsigned long long corrected = 0, uncorrected = 0;
    if (nvml.nvmlDeviceGetEccMode(handle, &current, &pending) != NVML_SUCCESS || current != NVML_FEATURE_ENABLED)
        report_line(report, "  ECC", "off or absent, so only `kiln doctor --memtest` can find bad memory");
    else if (nvml.nvmlDeviceGetTotalEccErrors(handle, NVML_MEMORY_ERROR_TYPE_CORRECTED, NVML_VOLATILE_ECC,
                                              &corrected) ||
             nvml.nvmlDeviceGetTotalEccErrors(handle, NVML_MEMORY_ERROR_TYPE_UNCORRECTED, NVML_VOLATILE_ECC,
                                              &uncorrected))
        report_line(report, "  ECC", "on; its counts are not available");
    else
        report_line(report, "  ECC", "on; %llu corrected and %llu uncorrected errors since the driver started",
                    corrected, uncorrected);
    return uncorrected
               ? "its memory has had errors that ECC could not correct; reboot, and if they come back, replace it"
               : NULL;
}

static bool count_retired_pages(nvmlDevice_t handle, nvmlPageRetirementCause_t cause, unsigned *count) {
    unsigned long long no_room;
    const nvmlReturn_t result = nvml.nvmlDeviceGetRetiredPages(handle, cause, count, &no_room);
    return result == NVML_SUCCESS || result == NVML_ERROR_INSUFFICIENT_SIZE;
}

// GPUs before Ampere retire bad pages, and later ones remap bad rows.
static const char *report_repairs(Report *report, nvmlDevice_t handle) {
    unsigned corrected = 0, uncorrected = 0, is_pending = 0, has_failed = 0;
    if (count_retired_pages(handle, NVML_PAGE_RETIREMENT_CAUSE_MULTIPLE_SINGLE_BIT_ECC_ERRORS, &corrected) &&
        count_retired_pages(handle, NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR, &uncorrected))
        report_line(report, "  Retired pages", "%u for corrected errors, %u for uncorrected ones", corrected,
                    uncorrected);
    if (nvml.nvmlDeviceGetRemappedRows(handle, &corrected, &uncorrected, &is_pending, &has_failed) != NVML_SUCCESS)
        return NULL;
    report_line(report, "  Remapped rows", "%u for corrected errors, %u for uncorrected ones%s", corrected, uncorrected,
                is_pending ? "; more are waiting for a reboot" : "");
    return has_failed ? "it has bad memory that could not be remapped; replace it" : NULL;
}

const char *report_memory_errors(Report *report, Device *device) {
    char bus[TEXT_SIZE] = "";
    nvmlDevice_t handle = NULL;
    if (!start_for(report->arena) ||
        driver.cuDeviceGetPCIBusId(bus, sizeof bus, gpu_of(device)->handle) != CUDA_SUCCESS ||
        nvml.nvmlDeviceGetHandleByPciBusId(bus, &handle) != NVML_SUCCESS) {
        report_line(report, "  ECC", "unknown, since NVML does not report on this GPU");
        return NULL;
    }
    const char *ecc_problem = report_ecc(report, handle), *repair_problem = report_repairs(report, handle);
    return repair_problem ? repair_problem : ecc_problem;
}
