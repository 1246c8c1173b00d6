#include "cli/ledger.h"

#include "base/file.h"
#include "cli/console.h"
#include "cli/formats/sniff.h"

#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    const char *path, *role;
    struct stat status;   // of the file or, if there is none yet, of its folder
    const char *new_name; // in that folder; "" for a file that exists
} LedgerEntry;

static VEC(LedgerEntry) inputs, outputs;

static bool is_same_file(const LedgerEntry *a, const LedgerEntry *b) {
    return a->status.st_dev == b->status.st_dev && a->status.st_ino == b->status.st_ino &&
           equal(a->new_name, b->new_name);
}

static void expect_apart(const LedgerEntry *output, const LedgerEntry *other) {
    if (is_same_file(output, other))
        die("%s is %s itself%s; name another file to write", output->path, other->role,
            equal(output->path, other->path) ? "" : formatted(" (%s)", other->path));
}

void ledger_add_input(const char *path, const char *role) {
    LedgerEntry input = {path, role, .new_name = ""};
    if (!path || stat(path, &input.status) != 0)
        return;
    for (int i = 0; i < outputs.count; i++)
        expect_apart(&outputs.items[i], &input);
    PUSH(inputs, input);
}

// A link to nothing may come to lead to another output.
static const char *follow_dangling(const char *path) {
    enum { MOST_LINKS = 40 };
    char target[PATH_MAX];
    ssize_t size;
    for (int i = 0; i < MOST_LINKS && (size = readlink(path, target, sizeof target)) > 0; i++)
        path = formatted("%s%.*s", *target == '/' ? "" : file_folder(command_arena, path), (int)size, target);
    return path;
}

void ledger_add_output(const char *path) {
    if (!path)
        return;
    LedgerEntry output = {path, "another output", .new_name = ""};
    if (stat(path, &output.status) != 0) {
        const char *target = follow_dangling(path);
        output.new_name = basename(target);
        if (stat(file_folder(command_arena, target), &output.status) != 0 || !*output.new_name)
            file_fail("write", path);
    } else if (S_ISDIR(output.status.st_mode)) {
        die("cannot write \"%s\": it is a folder", path);
    } else if (!S_ISREG(output.status.st_mode)) {
        return; // a pipe or a device is written into, and loses nothing
    }
    for (int i = 0; i < inputs.count; i++)
        expect_apart(&output, &inputs.items[i]);
    for (int i = 0; i < outputs.count; i++)
        expect_apart(&output, &outputs.items[i]);
    PUSH(outputs, output);
    Arena *scratch = arena_scratch();
    file_create(scratch, path);
    arena_destroy(scratch);
}

bool ledger_replaces_raw_data(void) {
    bool found = false;
    for (int i = 0; i < outputs.count && !found; i++) {
        const char *path = outputs.items[i].path;
        if (access(path, R_OK) != 0)
            continue;
        Arena *scratch = arena_scratch();
        char start[256];
        ssize_t size = read(file_open(scratch, path), start, sizeof start);
        found = size > 0 && !sniff_format((Bytes){start, (size_t)size}, "", sizeof(float));
        arena_destroy(scratch);
    }
    return found;
}
