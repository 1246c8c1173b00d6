#include "base/log.h"

#include "base/error.h"
#include "base/text.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

enum { SHORT_MESSAGE = 1024 };

// Recursive, since a callback may itself call the library.
static pthread_mutex_t callback_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

void log_message(const Log *log, kiln_log_level level, const char *format, ...) {
    if (!log_wants(log, level))
        return;
    char start[SHORT_MESSAGE];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(start, sizeof start, format, arguments);
    va_end(arguments);
    if (length < 0)
        return;

    // Without memory for the whole of a long message, its start will do.
    char *whole = length >= SHORT_MESSAGE ? heap_alloc((size_t)length + 1) : NULL;
    if (whole) {
        va_start(arguments, format);
        (void)vsnprintf(whole, (size_t)length + 1, format, arguments);
        va_end(arguments);
    }
    pthread_mutex_lock(&callback_lock);
    log->log(log->log_user, level, make_printable(whole ? whole : start, "\n\t"));
    pthread_mutex_unlock(&callback_lock);
    heap_free(whole);
}

void log_progress(const Log *log, const char *phase, int64_t done, int64_t total) {
    if (log && log->progress && log->progress(log->progress_user, phase, done, total))
        fail(KILN_CANCELLED, "the build was cancelled");
}

double clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

SizeText size_text(uint64_t bytes) {
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double amount = (double)bytes;
    int unit = 0;
    for (; amount >= 1024; unit++)
        amount /= 1024;
    SizeText size;
    (void)snprintf(size.text, sizeof size.text, "%.*f %s", unit ? 1 : 0, amount, units[unit]);
    return size;
}
