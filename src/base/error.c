#include "base/error.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>

struct kiln_error {
    kiln_code code;
    const char *message;
    bool is_static; // a flag and not an address, since the command has a copy of this file too
};

// What is reported when there is no memory left for the report itself.
static struct kiln_error no_memory = {KILN_OUT_OF_MEMORY, "out of host memory", true};

static _Thread_local Trap *innermost;

// The message is the formatted text, then ": " and `cause` if there is one.
PRINTF_LIKE(3, 0)
static kiln_status create(kiln_code code, const char *cause, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    size_t length = (size_t)max_i64(vsnprintf(NULL, 0, format, again), 0);
    va_end(again);

    size_t room = length + (cause ? strlen(": ") + strlen(cause) : 0) + 1;
    struct kiln_error *error = heap_alloc(sizeof *error + room);
    if (!error)
        return &no_memory;
    char *message = (char *)(error + 1);
    (void)vsnprintf(message, room, format, arguments);
    if (cause)
        (void)snprintf(message + length, room - length, ": %s", cause);
    *error = (struct kiln_error){code, make_printable(message, "\n\t")};
    return error;
}

kiln_status status_create(kiln_code code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    kiln_status status = create(code, NULL, format, arguments);
    va_end(arguments);
    return status;
}

kiln_status status_prefix(kiln_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    kiln_status longer = create(status->code, status->message, format, arguments);
    va_end(arguments);
    if (longer == &no_memory)
        return status;
    kiln_status_free(status);
    return longer;
}

void fail(kiln_code code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    kiln_status status = create(code, NULL, format, arguments);
    va_end(arguments);
    fail_with(status);
}

void fail_with(kiln_status status) {
    assert(innermost && status);
    innermost->status = status;
    longjmp(innermost->jump, 1);
}

void trap_enter(Trap *trap) {
    trap->outer = innermost;
    trap->scratch = NULL;
    trap->status = NULL;
    innermost = trap;
}

kiln_status trap_leave(Trap *trap) {
    assert(innermost == trap);
    arena_destroy(trap->scratch);
    innermost = trap->outer;
    return trap->status;
}

Trap *trap_current(void) { return innermost; }

kiln_code kiln_status_code(kiln_status status) { return status ? status->code : KILN_OK; }

const char *kiln_status_message(kiln_status status) { return status ? status->message : "success"; }

void kiln_status_free(kiln_status status) {
    if (status && !status->is_static)
        heap_free(status);
}
