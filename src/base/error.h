// Failure unwinds to the nearest CATCH, which every public call has.
//
// That is safe because every resource belongs to an arena (see arena.h) from the moment it exists, and no lock is
// held across a call that can fail. Asserts are for Kiln's own bugs, never for bad input.
#pragma once

#include "base/common.h"

#include <kiln/kiln.h>
#include <setjmp.h>

// Unwinds with this code and message. The thread must be inside a CATCH.
_Noreturn void fail(kiln_code code, const char *format, ...) PRINTF_LIKE(2, 3);
// Takes over `status`, which must not be NULL.
_Noreturn void fail_with(kiln_status status);

// Unwinds with the status of a public call, if it failed.
static inline void require_success(kiln_status status) {
    if (status)
        fail_with(status);
}

// A failure to return, for kiln_status_free. It never fails: without memory it gives a static one that says so.
kiln_status status_create(kiln_code code, const char *format, ...) PRINTF_LIKE(2, 3);
// Takes over `status`, and returns it with "<text>: " before its message.
kiln_status status_prefix(kiln_status status, const char *format, ...) PRINTF_LIKE(2, 3);

// One CATCH. Only that macro and arena_of_catch() need these.
typedef struct Trap {
    jmp_buf jump;
    struct Trap *outer;
    struct Arena *volatile scratch; // made when it is first asked for
    kiln_status volatile status;
} Trap;

void trap_enter(Trap *trap);
kiln_status trap_leave(Trap *trap);
Trap *trap_current(void);

// Runs `call` and sets `status` to its failure, or to NULL. Keep `call` to one call or one assignment from a call.
#define CATCH(status, call)            \
    do {                               \
        Trap trap_;                    \
        trap_enter(&trap_);            \
        if (!setjmp(trap_.jump)) {     \
            call;                      \
        }                              \
        (status) = trap_leave(&trap_); \
    } while (0)

// Returns the status of `call` from a public function.
#define RETURN_CAUGHT(call)   \
    do {                      \
        kiln_status caught_;  \
        CATCH(caught_, call); \
        return caught_;       \
    } while (0)
