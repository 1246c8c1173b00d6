// An entry is one file, named by a digest of its key, and replaced in one step. It holds a checksum, then the value.
#include "plan/cache.h"

#include "base/digest.h"
#include "base/error.h"
#include "base/file.h"
#include "base/hash.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

// Entries hold machine code, so the folders that Kiln makes are private.
enum { FOLDER_MODE = 0700 };

struct Cache {
    const char *folder; // NULL if there is nowhere to keep entries
    const Log *log;
    atomic_bool warned;
};

static const char *variable(const char *name) {
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}

Cache *cache_open(Arena *arena, const Log *log) {
    Cache *cache = NEW(arena, Cache);
    cache->log = log;
    const char *own = variable("KILN_CACHE_DIR");
    const char *shared = variable("XDG_CACHE_HOME");
    const char *home = variable("HOME");
    if (own)
        cache->folder = arena_format(arena, "%s", own);
    else if (shared)
        cache->folder = arena_format(arena, "%s/kiln", shared);
    else if (home)
        cache->folder = arena_format(arena, "%s/.cache/kiln", home);
    return cache;
}

static char *entry_path(const Cache *cache, Arena *arena, const char *kind, Bytes key) {
    return arena_format(arena, "%s/%s/%s", cache->folder, kind, digest_text(digest_bytes(key.data, key.size)).text);
}

static uint64_t checksum(Bytes key, Bytes value) {
    return hash_bytes(hash_bytes(0, key.data, key.size), value.data, value.size);
}

static void read_entry(const Cache *cache, Arena *arena, const char *kind, Bytes key, Bytes *found) {
    Arena *scratch = arena_scratch();
    const char *path = entry_path(cache, scratch, kind, key);
    Bytes file = file_read(scratch, path);
    uint64_t stored;
    if (file.size >= sizeof stored) {
        memcpy(&stored, file.data, sizeof stored);
        Bytes value = {(const char *)file.data + sizeof stored, file.size - sizeof stored};
        if (stored == checksum(key, value)) {
            *found = (Bytes){memcpy(arena_alloc(arena, value.size + 1, 1), value.data, value.size), value.size};
            return;
        }
    }
    log_message(cache->log, KILN_LOG_INFO, "dropped the damaged cache entry \"%s\"", path);
    unlink(path);
}

Bytes cache_get(Cache *cache, Arena *arena, const char *kind, Bytes key) {
    Bytes found = {0};
    if (cache && cache->folder) {
        kiln_status status;
        CATCH(status, read_entry(cache, arena, kind, key, &found));
        kiln_status_free(status);
    }
    return found;
}

static void make_folders_above(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, FOLDER_MODE);
        *slash = '/';
    }
}

static void write_entry(const Cache *cache, const char *kind, Bytes key, Bytes value) {
    Arena *scratch = arena_scratch();
    char *path = entry_path(cache, scratch, kind, key);
    make_folders_above(path);
    uint64_t sum = checksum(key, value);
    FileWriter *writer = file_create(scratch, path);
    file_write(writer, &sum, sizeof sum);
    file_write(writer, value.data, value.size);
    file_commit(writer, false);
}

void cache_put(Cache *cache, const char *kind, Bytes key, Bytes value) {
    if (!cache || !cache->folder)
        return;
    kiln_status status;
    CATCH(status, write_entry(cache, kind, key, value));
    if (status && !atomic_exchange(&cache->warned, true))
        log_message(cache->log, KILN_LOG_WARNING,
                    "the cache cannot be written, so the next build will be as slow as this one (%s); "
                    "set KILN_CACHE_DIR to a writable folder",
                    kiln_status_message(status));
    kiln_status_free(status);
}
