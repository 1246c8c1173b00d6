// ONNX Runtime's calls, and how a callback of the provider fails.
//
// Failure unwinds to the nearest GUARD, which gives it as the host's kind of status. What a callback holds for the
// while is deferred to the end of its GUARD, and no lock is held across a call that can fail.
#pragma once

#include "ort_api.h"

#include <kiln/kiln.h>
#include <setjmp.h>

#define PROVIDER_NAME "KilnExecutionProvider"
#define PRINTF_LIKE(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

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

_Noreturn void fail(OrtErrorCode code, const char *format, ...) PRINTF_LIKE(2, 3);
// Each takes over the status, and unwinds unless it is NULL.
void check(OrtStatus *status);
void check_kiln(kiln_status status);
// Takes over `status`, which may be NULL.
OrtStatus *host_status(kiln_status status);

typedef struct Guard {
    jmp_buf jump;
    struct Guard *outer;
    struct Deferred *volatile deferred;
    OrtStatus *volatile status;
} Guard;

void guard_enter(Guard *guard);
OrtStatus *guard_leave(Guard *guard);

// Runs `call`, and sets `status` to its failure or to NULL.
#define GUARD(status, call)              \
    do {                                 \
        Guard guard_;                    \
        guard_enter(&guard_);            \
        if (!setjmp(guard_.jump))        \
            call;                        \
        (status) = guard_leave(&guard_); \
    } while (0)

#define RETURN_GUARDED(call)  \
    do {                      \
        OrtStatus *status_;   \
        GUARD(status_, call); \
        return status_;       \
    } while (0)

// ---- Memory. It is zeroed, and these calls fail rather than return NULL. ----

// Calls release(resource) when the innermost GUARD ends, or at once if this call fails. The newest goes first.
void defer(void (*release)(void *), void *resource);
// For free().
void *allocate(size_t count, size_t size);
char *copy_text(const char *text);
// Until the innermost GUARD ends.
void *scratch(size_t count, size_t size);
char *scratch_text(const char *format, ...) PRINTF_LIKE(1, 2);

#define ALLOCATE(Type, count) ((Type *)allocate(count, sizeof(Type)))
#define SCRATCH(Type, count) ((Type *)scratch(count, sizeof(Type)))
