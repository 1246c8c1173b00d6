#include "cli/process.h"

#include "cli/console.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_RESTARTS = 8 };
static const char RESTARTS_VARIABLE[] = "KILN_RESTARTS";

static char **original;

void remember_command_line(char **argv) { original = argv; }

Words command_line(void) {
    Words words = {0};
    for (char **word = original; *word; word++)
        PUSH(words, *word);
    return words;
}

void restart(void) {
    const char *text = getenv(RESTARTS_VARIABLE);
    long restarts = text ? strtol(text, NULL, 10) : 0;
    if (restarts >= MOST_RESTARTS)
        return;
    (void)setenv(RESTARTS_VARIABLE, formatted("%ld", restarts + 1), true);
    (void)fflush(NULL);
    (void)execv("/proc/self/exe", original);
}

static char **python_command(Words first, Words rest) {
    const char *python = getenv("KILN_PYTHON");
    Words words = {0};
    PUSH(words, python ? python : "python3");
    for (int i = 0; i < first.count + rest.count; i++)
        PUSH(words, i < first.count ? first.items[i] : rest.items[i - first.count]);
    PUSH(words, NULL);
    return (char **)words.items;
}

static bool succeeds(char **command) {
    pid_t child;
    int status;
    return posix_spawnp(&child, command[0], NULL, NULL, command, environ) == 0 && waitpid(child, &status, 0) == child &&
           status == 0;
}

static char **package_command(Words words, const char *extra) {
    const char *probe = "import importlib.util as util, sys; sys.exit(not util.find_spec('kilnrt'))";
    if (!succeeds(python_command((Words){(const char *[]){"-c", probe}, 2}, (Words){0})))
        die("this needs Kiln's Python package with its extra \"%s\"; in Kiln's source folder, run: pip install '.[%s]'",
            extra, extra);
    // Without -P, a file of the current folder could take the place of a module.
    return python_command(split("-P -m kilnrt", " "), words);
}

void run_python(Words words, const char *extra) {
    if (!succeeds(package_command(words, extra)))
        finish(EXIT_FAILURE); // it has said why
}

FILE *read_from_python(Words words, Words input, const char *extra) {
    char **command = package_command(words, extra);
    int list = memfd_create("words", MFD_CLOEXEC), ends[2];
    bool ready = list >= 0 && pipe2(ends, O_CLOEXEC) == 0;
    for (int i = 0; i < input.count && ready; i++)
        ready = dprintf(list, "%s%c", input.items[i], '\0') > 0;
    if (!ready || lseek(list, 0, SEEK_SET) != 0)
        die("cannot start %s: %s", command[0], strerror(errno));
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, list, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    int error = posix_spawnp(NULL, command[0], &actions, NULL, command, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error)
        die("cannot start %s: %s", command[0], strerror(error));
    close(list);
    close(ends[1]);
    return fdopen(ends[0], "r");
}

void become_python(Words words, const char *extra) {
    char **command = package_command(words, extra);
    (void)execvp(command[0], command);
    die("cannot start %s: %s", command[0], strerror(errno));
}
