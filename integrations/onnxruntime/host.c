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

void host_log(const OrtLogger *logger, OrtLoggingLevel level, const char *format, ...) {
    char message[MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    ort.ReleaseStatus(ort.Logger_LogMessage(logger, level, message, "kiln", 0, PROVIDER_NAME));
}

// ---- Failure ----

static const struct {
    kiln_code kiln;
    OrtErrorCode host;
} codes[] = {
    {KILN_INVALID_ARGUMENT, ORT_INVALID_ARGUMENT},
    {KILN_BAD_DATA, ORT_INVALID_ARGUMENT},
    {KILN_BAD_ENGINE, ORT_INVALID_GRAPH},
    // On this one, a Python session says so and goes on without the provider.
    {KILN_UNSUPPORTED, ORT_EP_FAIL},
    {KILN_BAD_MODEL, ORT_EP_FAIL},
};

static kiln_code own_code(const OrtStatus *status) {
    for (int i = 0; i < COUNT(codes); i++)
        if (codes[i].host == ort.GetErrorCode(status))
            return codes[i].kiln;
    return KILN_INTERNAL;
}

void check(OrtStatus *status) {
    if (!status)
        return;
    kiln_status same = status_create(own_code(status), "%s", ort.GetErrorMessage(status));
    ort.ReleaseStatus(status);
    fail_with(same);
}

OrtErrorCode host_code(kiln_status status) {
    for (int i = 0; i < COUNT(codes); i++)
        if (codes[i].kiln == kiln_status_code(status))
            return codes[i].host;
    return ORT_FAIL;
}

OrtStatus *host_status(kiln_status status) {
    OrtStatus *same = status ? ort.CreateStatus(host_code(status), kiln_status_message(status)) : NULL;
    kiln_status_free(status);
    return same;
}

// ---- Memory ----

void *allocate(size_t count, size_t size) {
    void *data = calloc(count ? count : 1, size);
    if (!data)
        fail(KILN_OUT_OF_MEMORY, "out of host memory");
    return data;
}

char *copy_text(const char *text) {
    const size_t size = strlen(text) + 1;
    return memcpy(allocate(size, 1), text, size);
}
