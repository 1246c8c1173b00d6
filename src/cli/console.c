#include "cli/console.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

enum { BAR_WIDTH = 30, REDRAW_MS = 50 };

static atomic_bool progress_is_shown;

static void print_plainly(kiln_log_level level, const char *message) {
    const char *prefix = level == KILN_LOG_ERROR ? "kiln: error: " : level == KILN_LOG_WARNING ? "kiln: warning: " : "";
    (void)fprintf(stderr, "%s%s\n", prefix, message);
}

static Voice current_voice = {print_plainly, exit};

void set_voice(Voice voice) { current_voice = voice; }

const char *printable(const char *text) { return make_printable(formatted("%s", text), ""); }

void clear_progress(void) {
    if (atomic_exchange(&progress_is_shown, false))
        (void)fputs("\r\033[K", stderr);
}

// The library calls this from its own threads too, so it stays away from the command's arena.
static void print_message(void *user, kiln_log_level level, const char *message) {
    (void)user;
    // A line break may come from a name, so further lines are indented, and cannot pass for messages of their own.
    char *copy = malloc(strlen(message) * strlen("\n  ") + 1);
    for (char *to = copy; to && (*to++ = *message); message++)
        if (*message == '\n' && message[1] != ' ')
            to = stpcpy(to, "  ");
    clear_progress();
    current_voice.print(level, copy ? make_printable(copy, "\n\t") : "out of memory");
    free(copy);
}

static void print_formatted(kiln_log_level level, const char *pattern, va_list arguments) {
    char *message;
    bool made = vasprintf(&message, pattern, arguments) >= 0;
    print_message(NULL, level, made ? message : pattern);
    if (made)
        free(message);
}

void finish(int status) {
    if (status == EXIT_SUCCESS && (fflush(stdout) != 0 || ferror(stdout))) {
        print_message(NULL, KILN_LOG_ERROR, formatted("cannot write to standard output: %s", strerror(errno)));
        status = EXIT_FAILURE;
    }
    current_voice.finish(status);
    abort();
}

#define PRINT_ARGUMENTS(level, pattern)             \
    do {                                            \
        va_list arguments;                          \
        va_start(arguments, pattern);               \
        print_formatted(level, pattern, arguments); \
        va_end(arguments);                          \
    } while (0)

void die(const char *pattern, ...) {
    PRINT_ARGUMENTS(KILN_LOG_ERROR, pattern);
    finish(EXIT_FAILURE);
}

void die_of_usage(const char *pattern, ...) {
    PRINT_ARGUMENTS(KILN_LOG_ERROR, pattern);
    finish(EXIT_USAGE);
}

void warn(const char *pattern, ...) { PRINT_ARGUMENTS(KILN_LOG_WARNING, pattern); }

void check(kiln_status status) {
    if (status)
        die("%s", kiln_status_message(status));
}

static int show_progress(void *user, const char *phase, int64_t done, int64_t total) {
    static double drawn_at;
    (void)user;
    if (now_ms() - drawn_at < REDRAW_MS)
        return 0;
    drawn_at = now_ms();
    char bar[BAR_WIDTH + 1] = {0};
    for (int i = 0; i < BAR_WIDTH; i++)
        bar[i] = i * total < done * BAR_WIDTH ? '#' : '.';
    if (total > 1)
        (void)fprintf(stderr, "\r\033[K%-12s [%s] %lld/%lld", phase, bar, (long long)done, (long long)total);
    else
        (void)fprintf(stderr, "\r\033[K%s", phase);
    progress_is_shown = true;
    return 0;
}

void attach_console(kiln_options *options, bool verbose) {
    kiln_options_set_log(options, verbose ? KILN_LOG_VERBOSE : KILN_LOG_WARNING, print_message, NULL);
    const char *terminal = getenv("TERM");
    if (isatty(STDERR_FILENO) && !(terminal && equal(terminal, "dumb")))
        kiln_options_set_progress(options, show_progress, NULL);
}
