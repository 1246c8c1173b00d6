// Assertions for the unit tests: they hold in every build type, and say where they failed.
#pragma once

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

// Runs one test function under a CATCH, so it can use arena_scratch().
#define RUN(test)                                                                      \
    do {                                                                               \
        kiln_status status_;                                                           \
        CATCH(status_, test());                                                        \
        check(!status_, status_ ? kiln_status_message(status_) : "", #test, __LINE__); \
    } while (0)
