#include "base/file.h"

#include "base/error.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SMALLEST_MAPPED = 1 << 20, FIRST_PIPE_CAPACITY = 1 << 16, PERMISSION_BITS = 0777, NEW_FILE_MODE = 0666 };
// So that an endless source, such as /dev/zero, is refused. No ONNX file is larger.
static const size_t PIPE_LIMIT = (size_t)2 << 30;

static _Noreturn void fail_on(const char *action, const char *path) {
    fail(errno == ENOMEM ? KILN_OUT_OF_MEMORY : KILN_IO_ERROR, "cannot %s \"%s\": %s", action, path, strerror(errno));
}

// ---- Reading ----

typedef struct Mapping {
    struct Mapping *previous, *next;
    char *data;
    const char *path;
    struct stat status;
} Mapping;

static pthread_mutex_t mappings_lock = PTHREAD_MUTEX_INITIALIZER;
static Mapping mappings = {.previous = &mappings, .next = &mappings};

static void unmap(void *resource) {
    Mapping *mapping = resource;
    pthread_mutex_lock(&mappings_lock);
    mapping->previous->next = mapping->next;
    mapping->next->previous = mapping->previous;
    pthread_mutex_unlock(&mappings_lock);
    munmap(mapping->data, (size_t)mapping->status.st_size);
}

// The caller holds the bytes, and so keeps their mapping alive.
static const Mapping *mapping_of(Bytes bytes) {
    pthread_mutex_lock(&mappings_lock);
    const Mapping *mapping = mappings.next;
    while (mapping != &mappings && (uintptr_t)bytes.data - (uintptr_t)mapping->data >= (size_t)mapping->status.st_size)
        mapping = mapping->next;
    pthread_mutex_unlock(&mappings_lock);
    return mapping == &mappings ? NULL : mapping;
}

static void close_descriptor(void *resource) {
    int *descriptor = resource;
    if (*descriptor >= 0)
        close(*descriptor);
}

static size_t read_up_to(int descriptor, const char *path, char *data, size_t size) {
    size_t done = 0;
    while (done < size) {
        ssize_t count = read(descriptor, data + done, size - done);
        if (count == 0)
            break;
        if (count > 0)
            done += (size_t)count;
        else if (errno != EINTR)
            fail_on("read", path);
    }
    return done;
}

static Bytes read_to_end(Arena *arena, int descriptor, const char *path, size_t capacity) {
    Arena *holder = NULL;
    char *data = NULL;
    for (size_t size = 0;; capacity *= 2) {
        Arena *larger = arena_create(arena);
        char *moved = arena_alloc_raw(larger, capacity);
        if (size)
            memcpy(moved, data, size);
        arena_destroy(holder);
        holder = larger;
        data = moved;
        size += read_up_to(descriptor, path, data + size, capacity - size);
        if (size < capacity)
            return (Bytes){data, size};
        if (capacity >= PIPE_LIMIT)
            fail(KILN_UNSUPPORTED, "\"%s\" is not a regular file, and gave 2 GiB or more; save it to a file", path);
    }
}

static Bytes read_open_file(Arena *arena, int descriptor, const char *path) {
    Mapping *mapping = NEW(arena, Mapping);
    if (fstat(descriptor, &mapping->status))
        fail_on("read", path);
    if (S_ISDIR(mapping->status.st_mode))
        fail(KILN_IO_ERROR, "cannot read \"%s\": it is a folder, not a file", path);
    size_t size = (size_t)mapping->status.st_size;
    if (!S_ISREG(mapping->status.st_mode))
        return read_to_end(arena, descriptor, path, FIRST_PIPE_CAPACITY);
    if (size < SMALLEST_MAPPED)
        return read_to_end(arena, descriptor, path, size + 1);

    char absolute[PATH_MAX];
    mapping->path = arena_format(arena, "%s", realpath(path, absolute) ? absolute : path);
    mapping->data = mmap(NULL, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (mapping->data == MAP_FAILED)
        fail_on("map", path);
    pthread_mutex_lock(&mappings_lock);
    mapping->previous = &mappings;
    mapping->next = mappings.next;
    mappings.next->previous = mapping;
    mappings.next = mapping;
    pthread_mutex_unlock(&mappings_lock);
    arena_defer(arena, unmap, mapping);
    return (Bytes){mapping->data, size};
}

Bytes file_map(Arena *arena, const char *path) {
    Arena *scratch = arena_scratch();
    int *descriptor = NEW(scratch, int);
    *descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (*descriptor < 0)
        fail_on("open", path);
    arena_defer(scratch, close_descriptor, descriptor);
    Bytes bytes = read_open_file(arena, *descriptor, path);
    arena_destroy(scratch);
    return bytes;
}

void file_release_pages(Bytes bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    if (bytes.size < page || !mapping_of(bytes))
        return;
    size_t lead = (uintptr_t)bytes.data % page;
    madvise((char *)bytes.data - lead, bytes.size + lead, MADV_DONTNEED);
}

bool file_is_mapped(Bytes bytes) { return mapping_of(bytes) != NULL; }

void file_require_unchanged(Bytes bytes) {
    const Mapping *mapping = mapping_of(bytes);
    struct stat now;
    // A file that was removed or replaced lives on, as it was, for as long as it is mapped.
    if (!mapping || stat(mapping->path, &now) || now.st_dev != mapping->status.st_dev ||
        now.st_ino != mapping->status.st_ino)
        return;
    if (now.st_size != mapping->status.st_size || now.st_mtim.tv_sec != mapping->status.st_mtim.tv_sec ||
        now.st_mtim.tv_nsec != mapping->status.st_mtim.tv_nsec)
        fail(KILN_IO_ERROR, "\"%s\" was overwritten while the engine still needed it; build the engine again",
             mapping->path);
}

// ---- Writing ----

struct FileWriter {
    int descriptor;
    const char *shown;     // the path as the caller gave it
    const char *path;      // with links followed
    const char *temporary; // NULL if there is nothing to rename or remove
};

static void abandon(void *resource) {
    FileWriter *writer = resource;
    close_descriptor(&writer->descriptor);
    if (writer->temporary)
        unlink(writer->temporary);
}

static void open_temporary(Arena *arena, FileWriter *writer) {
    static atomic_uint serial;
    const char *slash = strrchr(writer->path, '/');
    int folder = slash ? (int)(slash + 1 - writer->path) : 0;
    const char *name;
    do {
        name = arena_format(arena, "%.*s.kiln-%ld-%u.tmp", folder, writer->path, (long)getpid(), serial++);
        writer->descriptor = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, NEW_FILE_MODE);
    } while (writer->descriptor < 0 && errno == EEXIST);
    if (writer->descriptor >= 0)
        writer->temporary = name;
}

FileWriter *file_create(Arena *arena, const char *path) {
    FileWriter *writer = NEW(arena, FileWriter);
    char resolved[PATH_MAX];
    writer->descriptor = -1;
    writer->shown = arena_format(arena, "%s", path);
    writer->path = arena_format(arena, "%s", realpath(path, resolved) ? resolved : path);
    arena_defer(arena, abandon, writer);

    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (exists && !S_ISREG(old.st_mode))
        writer->descriptor = open(path, O_WRONLY | O_CLOEXEC);
    else
        open_temporary(arena, writer);
    if (writer->descriptor < 0)
        fail_on("write", path);
    if (exists && writer->temporary)
        fchmod(writer->descriptor, old.st_mode & PERMISSION_BITS);
    return writer;
}

void file_write(FileWriter *writer, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = write(writer->descriptor, (const char *)data + done, size - done);
        if (count >= 0)
            done += (size_t)count;
        else if (errno != EINTR)
            fail_on("write", writer->shown);
    }
}

void file_commit(FileWriter *writer, bool durable) {
    if (durable && writer->temporary && fdatasync(writer->descriptor) && errno != EINVAL)
        fail_on("write", writer->shown);
    int descriptor = writer->descriptor;
    writer->descriptor = -1;
    if (close(descriptor) || (writer->temporary && rename(writer->temporary, writer->path)))
        fail_on("write", writer->shown);
    writer->temporary = NULL;
}
