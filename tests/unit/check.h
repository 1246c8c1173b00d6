// Assertions for the unit tests: they hold in every build type, and say where they failed.
#pragma once

#include "base/arena.h"
#include "base/error.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline void check(bool holds, const char *text, const char *file, int line) {
    if (holds)
        return;
    (void)fprintf(stderr, "%s:%d: failed: %s\n", file, line, text);
    abort();
}

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)

// `call` must fail with this code, and with `words` in its message.
#define CHECK_FAILS(call, code, words)                      \
    do {                                                    \
        kiln_status status_;                                \
        CATCH(status_, call);                               \
        CHECK(kiln_status_code(status_) == (code));         \
        CHECK(strstr(kiln_status_message(status_), words)); \
        kiln_status_free(status_);                          \
    } while (0)

// Each try starts from the beginning, so under a sanitizer they would take minutes.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
enum { SANITIZER_STEP = 11 };
#else
enum { SANITIZER_STEP = 1 };
#endif

// Runs `scenario` under a CATCH, with one in every `step` of its allocations failing in turn. It must not leak, nor
// fail of anything else.
static inline void check_any_allocation_may_fail(void (*scenario)(void), int step) {
    kiln_status status;
    CATCH(status, scenario());
    check(!status, kiln_status_message(status), __FILE__, __LINE__);
    const int64_t live = heap_live_blocks();
    for (volatile int64_t allowed = 0;; allowed += (int64_t)step * SANITIZER_STEP) {
        heap_fail_after(allowed);
        CATCH(status, scenario());
        const bool has_failed = heap_fail_after(-1) < 0;
        check(!status || (has_failed && kiln_status_code(status) == KILN_OUT_OF_MEMORY), kiln_status_message(status),
              __FILE__, __LINE__);
        kiln_status_free(status);
        CHECK(heap_live_blocks() == live);
        if (!has_failed)
            return;
    }
}

// Runs one test function under a CATCH, so it can use arena_scratch().
#define RUN(test)                                                                      \
    do {                                                                               \
        kiln_status status_;                                                           \
        CATCH(status_, test());                                                        \
        check(!status_, status_ ? kiln_status_message(status_) : "", #test, __LINE__); \
    } while (0)
