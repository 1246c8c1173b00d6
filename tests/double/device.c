// The emulated GPUs, their contexts, and what every call goes through.
#include "double.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_GPUS = 8, MAX_CONTEXT_DEPTH = 32, MAX_CALLS = 128, NAME_SIZE = 64, KIB = 1024 };

struct CUctx_st {
    int ordinal;
};

typedef struct {
    char name[NAME_SIZE];
    int64_t count;
    CUresult failure;
    int skip;
} CallRecord;

Settings settings;
int64_t n_resources;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static CallRecord records[MAX_CALLS];
static CUresult sticky_fault;
static struct CUctx_st contexts[MAX_GPUS];
static _Thread_local CUcontext context_stack[MAX_CONTEXT_DEPTH];
static _Thread_local int context_depth;

static int64_t setting(const char *name, int64_t otherwise) {
    const char *text = getenv(name);
    return text && *text ? strtoll(text, NULL, 0) : otherwise;
}

static int shared_kib_per_multiprocessor(int sm) {
    switch (sm) {
    case 75: return 64;
    case 80:
    case 87: return 164;
    case 90:
    case 100: return 228;
    default: return sm < 75 ? 96 : 100;
    }
}

__attribute__((constructor)) static void read_settings(void) {
    settings = (Settings){.sm = (int)setting("KILN_DOUBLE_SM", SM_HOPPER),
                          .multiprocessors = (int)setting("KILN_DOUBLE_MULTIPROCESSORS", 8),
                          .gpus = (int)min_i64(setting("KILN_DOUBLE_GPUS", 1), MAX_GPUS),
                          .driver_version = (int)setting("KILN_DOUBLE_DRIVER", 13000),
                          .memory_bytes = setting("KILN_DOUBLE_MEMORY_MIB", 4096) * KIB * KIB,
                          .ecc_errors = (int)setting("KILN_DOUBLE_ECC_ERRORS", 0),
                          .stuck_bit = setting("KILN_DOUBLE_STUCK_BIT", -1)};
    settings.shared_per_multiprocessor = shared_kib_per_multiprocessor(settings.sm) * KIB;
    settings.shared_per_block =
        settings.sm < 70 ? 48 * KIB : settings.shared_per_multiprocessor - (settings.sm >= 80) * KIB;

    const char *failure = getenv("KILN_DOUBLE_FAIL"), *colon = failure ? strchr(failure, ':') : NULL;
    if (colon) {
        char name[NAME_SIZE], *rest = NULL;
        (void)snprintf(name, sizeof name, "%.*s", (int)(colon - failure), failure);
        const long result = strtol(colon + 1, &rest, 10);
        kiln_double_fail(name, (int)result, *rest ? (int)strtol(rest + 1, NULL, 10) : 0);
    }
}

void *allocate_zeroed(size_t size) {
    enum { ALIGNMENT = 64 };
    void *data = aligned_alloc(ALIGNMENT, (size_t)round_up((int64_t)size + 1, ALIGNMENT));
    if (!data)
        abort();
    return memset(data, 0, size);
}

CUresult refuse(CUresult result, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)fputs("test double: ", stderr);
    (void)vfprintf(stderr, format, arguments);
    (void)fputc('\n', stderr);
    va_end(arguments);
    return result;
}

void set_fault(CUresult fault) { sticky_fault = sticky_fault ? sticky_fault : fault; }

bool has_faulted(void) { return sticky_fault; }

int current_ordinal(void) { return context_stack[context_depth - 1]->ordinal; }

const char *temporary_folder(void) {
    const char *folder = getenv("TMPDIR");
    return folder && *folder ? folder : "/tmp";
}

// ---- Counting calls, and failing them ----

static CallRecord *record_of(const char *name) {
    CallRecord *record = records;
    while (record->name[0] && strcmp(record->name, name) != 0)
        record++;
    if (!record->name[0])
        (void)snprintf(record->name, sizeof record->name, "%s", name);
    return record;
}

CUresult call_begin(const char *name, Needs needs) {
    pthread_mutex_lock(&lock);
    CallRecord *record = record_of(name);
    record->count++;
    if (record->failure && record->skip-- == 0) {
        const CUresult failure = record->failure;
        record->failure = CUDA_SUCCESS;
        if (failure == CUDA_ERROR_ECC_UNCORRECTABLE ||
            (failure >= CUDA_ERROR_ILLEGAL_ADDRESS && failure <= CUDA_ERROR_LAUNCH_FAILED))
            set_fault(failure);
        return failure;
    }
    if (needs != NEEDS_NOTHING && context_depth == 0)
        return refuse(CUDA_ERROR_INVALID_CONTEXT, "%s was called with no current context", name);
    return needs == NEEDS_CONTEXT ? sticky_fault : CUDA_SUCCESS;
}

void call_end(const CUresult *refusal) {
    (void)refusal;
    pthread_mutex_unlock(&lock);
}

int64_t kiln_double_calls(const char *name) {
    pthread_mutex_lock(&lock);
    const int64_t count = record_of(name)->count;
    pthread_mutex_unlock(&lock);
    return count;
}

int64_t kiln_double_resources(void) { return n_resources + context_depth; }

void kiln_double_fail(const char *name, int result, int skip) {
    pthread_mutex_lock(&lock);
    CallRecord *record = record_of(name);
    record->failure = result;
    record->skip = skip;
    pthread_mutex_unlock(&lock);
}

// ---- The driver's calls ----

CUresult cuInit(unsigned flags) {
    BEGIN_CALL(NEEDS_NOTHING);
    REQUIRE(flags == 0);
    return settings.gpus > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) {
    *version = settings.driver_version;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    static _Thread_local char text[NAME_SIZE];
    (void)snprintf(text, sizeof text, "CUDA error %d", error);
    *name = text;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access" : "the test double failed the call";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = settings.gpus;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return ordinal >= 0 && ordinal < settings.gpus ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    (void)device;
    (void)snprintf(name, (size_t)size, "Emulated GPU");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device) {
    (void)snprintf(id, (size_t)size, "ffff:%02x:00.0", device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    BEGIN_CALL(NEEDS_NOTHING);
    REQUIRE(device >= 0 && device < settings.gpus);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = settings.multiprocessors; break;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: *value = 0; break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: *value = 2619000; break;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *value = 5120; break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 50 * KIB * KIB; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = settings.sm / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = settings.sm % 10; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *value = settings.shared_per_multiprocessor; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = settings.shared_per_block; break;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    BEGIN_CALL(NEEDS_NOTHING);
    REQUIRE(device >= 0 && device < settings.gpus);
    contexts[device].ordinal = device;
    *context = &contexts[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    REQUIRE(context && context_depth < MAX_CONTEXT_DEPTH);
    context_stack[context_depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    REQUIRE(context_depth > 0);
    *context = context_stack[--context_depth];
    return CUDA_SUCCESS;
}
