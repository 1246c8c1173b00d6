#include "files.h"

#include "console.h"

#include <errno.h>
#include <libgen.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static Bytes read_stream(FILE *file) {
    size_t size = 0, capacity = BUFSIZ;
    uint8_t *data = NEW(uint8_t, capacity);
    while ((size += fread(data + size, 1, capacity - size, file)) == capacity) {
        capacity *= 2;
        data = memcpy(NEW(uint8_t, capacity), data, size);
    }
    return (Bytes){data, size};
}

Bytes read_file(const char *path) {
    FILE *file = fopen(path, "rb");
    struct stat status;
    if (!file || fstat(fileno(file), &status) != 0)
        die("cannot read %s: %s", path, strerror(errno));
    void *mapped = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fileno(file), 0);
    Bytes bytes = mapped == MAP_FAILED ? read_stream(file) : (Bytes){mapped, (size_t)status.st_size};
    if (ferror(file))
        die("cannot read %s: %s", path, strerror(errno));
    (void)fclose(file);
    return bytes;
}

// A device, a pipe or a link is written through, not replaced.
static bool is_special(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0 && !S_ISREG(status.st_mode);
}

void expect_writable(const char *path) {
    struct stat status;
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode))
        die("cannot write %s: it is a folder", path);
    if (!is_special(path) && access(dirname(format("%s", path)), W_OK) != 0)
        die("cannot write %s: %s", path, strerror(errno));
}

Output open_output(const char *path) {
    Output output = {.path = path, .temporary_path = is_special(path) ? NULL : format("%s.%d.tmp", path, getpid())};
    output.file = output.temporary_path ? fopen(output.temporary_path, "wbx") : fopen(path, "wb");
    if (!output.file)
        die("cannot write %s: %s", path, strerror(errno));
    return output;
}

void close_output(Output output) {
    bool written = !ferror(output.file);
    written &= fclose(output.file) == 0;
    if (written && (!output.temporary_path || rename(output.temporary_path, output.path) == 0))
        return;
    const char *reason = strerror(errno);
    if (output.temporary_path)
        (void)unlink(output.temporary_path);
    die("cannot write %s: %s", output.path, reason);
}

void write_text(const char *path, const char *text) {
    Output output = open_output(path);
    (void)fputs(text, output.file);
    close_output(output);
}
