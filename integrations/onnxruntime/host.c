#include "host.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MESSAGE_SIZE = 4096 };

Host ort;

#define BIND(place, result, name, parameters) ort.name = ((__typeof__(ort.name) const *)table)[place];

OrtStatus *host_bind(const OrtApiBase *base) {
    const char *version = base->GetVersionString(), *minor = strchr(version, '.');
    ort.version = minor ? (int)strtol(minor + 1, NULL, 10) : 0;
    if (ort.version < OLDEST_VERSION) {
        char message[MESSAGE_SIZE];
        (void)snprintf(message, sizeof message, "Kiln needs ONNX Runtime 1.%d or later, not %s", OLDEST_VERSION,
                       version);
        // It is the first call of every version.
        return (*(__typeof__(ort.CreateStatus) const *)base->GetApi(1))(ORT_FAIL, message);
    }
    const void *table = base->GetApi(OLDEST_VERSION);
    ORT_CALLS(BIND)
    table = ort.GetEpApi();
    ORT_EP_CALLS(BIND)
    table = ort.GetModelEditorApi();
    ORT_EDITOR_CALLS(BIND)
    return NULL;
}

// Declares `message`, from the enclosing function's `format` and the arguments after it.
#define FORMAT_MESSAGE()                                         \
    char message[MESSAGE_SIZE];                                  \
    va_list arguments;                                           \
    va_start(arguments, format);                                 \
    (void)vsnprintf(message, sizeof message, format, arguments); \
    va_end(arguments)

void host_log(const OrtLogger *logger, OrtLoggingLevel level, const char *format, ...) {
    FORMAT_MESSAGE();
    ort.ReleaseStatus(ort.Logger_LogMessage(logger, level, message, "kiln", 0, PROVIDER_NAME));
}

// ---- Failure ----

typedef struct Deferred {
    void (*release)(void *);
    void *resource;
    struct Deferred *earlier;
} Deferred;

static _Thread_local Guard *innermost;

static _Noreturn void unwind(OrtStatus *status) {
    innermost->status = status;
    longjmp(innermost->jump, 1);
}

void fail(OrtErrorCode code, const char *format, ...) {
    FORMAT_MESSAGE();
    unwind(ort.CreateStatus(code, message));
}

void check(OrtStatus *status) {
    if (status)
        unwind(status);
}

void check_kiln(kiln_status status) { check(host_status(status)); }

static OrtErrorCode host_code(kiln_code code) {
    switch (code) {
    case KILN_INVALID_ARGUMENT:
    case KILN_BAD_DATA: return ORT_INVALID_ARGUMENT;
    case KILN_BAD_ENGINE: return ORT_INVALID_GRAPH;
    // On this one, a Python session says so and goes on without the provider.
    case KILN_BAD_MODEL:
    case KILN_UNSUPPORTED: return ORT_EP_FAIL;
    default: return ORT_FAIL;
    }
}

OrtStatus *host_status(kiln_status status) {
    OrtStatus *same =
        status ? ort.CreateStatus(host_code(kiln_status_code(status)), kiln_status_message(status)) : NULL;
    kiln_status_free(status);
    return same;
}

void guard_enter(Guard *guard) {
    guard->outer = innermost;
    guard->deferred = NULL;
    guard->status = NULL;
    innermost = guard;
}

OrtStatus *guard_leave(Guard *guard) {
    for (Deferred *deferred = guard->deferred, *earlier; deferred; deferred = earlier) {
        earlier = deferred->earlier;
        deferred->release(deferred->resource);
        free(deferred);
    }
    innermost = guard->outer;
    return guard->status;
}

// ---- Memory ----

static _Noreturn void fail_memory(void) { fail(ORT_FAIL, "out of host memory"); }

void defer(void (*release)(void *), void *resource) {
    Deferred *deferred = malloc(sizeof *deferred);
    if (!deferred) {
        release(resource);
        fail_memory();
    }
    *deferred = (Deferred){release, resource, innermost->deferred};
    innermost->deferred = deferred;
}

void *allocate(size_t count, size_t size) {
    void *data = calloc(count ? count : 1, size);
    if (!data)
        fail_memory();
    return data;
}

char *copy_text(const char *text) {
    const size_t size = strlen(text) + 1;
    return memcpy(allocate(size, 1), text, size);
}

void *scratch(size_t count, size_t size) {
    void *data = allocate(count, size);
    defer(free, data);
    return data;
}

char *scratch_text(const char *format, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    const int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0)
        fail_memory();
    defer(free, text);
    return text;
}
