// Messages and progress for the caller's callbacks.
#pragma once

#include "base/common.h"

#include <kiln/kiln.h>

typedef struct {
    kiln_log_level level;
    kiln_log_fn log;
    void *log_user;
    kiln_progress_fn progress;
    void *progress_user;
} Log;

static inline bool log_wants(const Log *log, kiln_log_level level) { return log && log->log && level <= log->level; }
// Safe from any thread, and never fails. `log` may be NULL.
void log_message(const Log *log, kiln_log_level level, const char *format, ...) PRINTF_LIKE(3, 4);
// Fails with KILN_CANCELLED if the callback asks for that.
void log_progress(const Log *log, const char *phase, int64_t done, int64_t total);
// Seconds on a monotonic clock.
double clock_seconds(void);

typedef struct {
    char text[16];
} SizeText;

// For messages, such as "1.5 GiB". Pass size_text(n).text straight to the call that prints it.
SizeText size_text(uint64_t bytes);
