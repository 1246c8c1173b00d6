// Messages, progress and the ways a command ends.
#pragma once

#include "cli/support.h"

#include <kiln/kiln.h>

enum { EXIT_USAGE = 2 };

// Lets `kiln trtexec` speak in that program's voice.
typedef struct {
    void (*print)(kiln_log_level level, const char *message);
    void (*finish)(int status); // ends the process
} Voice;
void set_voice(Voice voice);

_Noreturn void finish(int status);
_Noreturn void die(const char *pattern, ...) PRINTF_LIKE(1, 2);
_Noreturn void die_of_usage(const char *pattern, ...) PRINTF_LIKE(1, 2);
void warn(const char *pattern, ...) PRINTF_LIKE(1, 2);
// Dies of a failure.
void check(kiln_status status);

// Sends the library's log and progress to standard error.
void attach_console(kiln_options *options, bool verbose);
void clear_progress(void);

// A name from a model, made safe for a terminal.
const char *printable(const char *text);
