// ONNX Runtime's calls, and its statuses. Inside the provider, failure unwinds as in the library.
#pragma once

#include "base/arena.h"
#include "base/error.h"
#include "ort_api.h"

#define PROVIDER_NAME "KilnExecutionProvider"

// The N of ONNX Runtime 1.N.
enum {
    OLDEST_VERSION = 24,
    VERSION_WITH_SYNC = 25,     // IOBinding's waits reach the provider
    VERSION_WITH_CAPTURES = 27, // a fused node is given the values that the bodies in it read from outside
};

#define AS_MEMBER(place, result, name, parameters) result(*name) parameters;
typedef struct {
    int version;
    ORT_CALLS(AS_MEMBER)
    ORT_EP_CALLS(AS_MEMBER)
    ORT_EDITOR_CALLS(AS_MEMBER)
} Host;

extern Host ort;

// Sets `ort`, or says that the host is too old.
OrtStatus *host_bind(const OrtApiBase *base);

void host_log(const OrtLogger *logger, OrtLoggingLevel level, const char *format, ...) PRINTF_LIKE(3, 4);

// ---- Failure ----

// Takes over the status, and unwinds unless it is NULL.
void check(OrtStatus *status);
// What the host would take this failure for.
OrtErrorCode host_code(kiln_status status);
// Takes over `status`, which may be NULL.
OrtStatus *host_status(kiln_status status);

// The body of a callback.
#define RETURN_TO_HOST(call)         \
    do {                             \
        kiln_status caught_;         \
        CATCH(caught_, call);        \
        return host_status(caught_); \
    } while (0)

// ---- Memory. It is zeroed, and these calls fail rather than return NULL. ----

// For free().
void *allocate(size_t count, size_t size);
char *copy_text(const char *text);
#define ALLOCATE(Type, count) ((Type *)allocate(count, sizeof(Type)))

// Until the innermost CATCH ends.
#define SCRATCH(Type, count) NEW_ARRAY(arena_of_catch(), Type, count)
#define scratch_text(...) arena_format(arena_of_catch(), __VA_ARGS__)
static inline void defer(void (*release)(void *), void *resource) { arena_defer(arena_of_catch(), release, resource); }
