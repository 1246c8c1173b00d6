// An entry is one file, named by a digest of its key, and replaced in one step. It holds a checksum, then the value.
#include "backend/disk_cache.h"

#include "base/digest.h"
#include "base/error.h"
#include "base/file.h"
#include "base/hash.h"

#include "base/text.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/stat.h>
#include <unistd.h>

// Entries hold machine code, so the folders that Kiln makes are private.
enum { FOLDER_MODE = 0700 };

static const int64_t DEFAULT_LIMIT = (int64_t)2 << 30;
// The folder is trimmed at the first write, and again whenever this share of the limit has been written. Trimming
// leaves that much room.
enum { TRIMMING_SHARE = 16 };

static const char *const kind_folders[CACHE_KINDS] = {"kernel", "choices", "faults", "checks"};

struct Cache {
    int64_t limit;
    _Atomic int64_t room; // what may still be written before the next trimming
    const char *folder;   // NULL if there is nowhere to keep entries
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
    const char *limit = variable("KILN_CACHE_SIZE");
    cache->limit = limit ? parse_size(limit, "KILN_CACHE_SIZE") : DEFAULT_LIMIT;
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

static char *entry_path(const Cache *cache, Arena *arena, CacheKind kind, Bytes key) {
    return arena_format(arena, "%s/%s/%s", cache->folder, kind_folders[kind],
                        digest_text(digest_bytes(key.data, key.size)).text);
}

static uint64_t checksum(Bytes key, Bytes value) {
    return hash_bytes(hash_bytes(0, key.data, key.size), value.data, value.size);
}

static void read_entry(const Cache *cache, Arena *arena, CacheKind kind, Bytes key, Bytes *found) {
    Arena *scratch = arena_scratch();
    const char *path = entry_path(cache, scratch, kind, key);
    Bytes file = file_read(scratch, path);
    uint64_t stored;
    if (file.size >= sizeof stored) {
        memcpy(&stored, file.data, sizeof stored);
        Bytes value = {(const char *)file.data + sizeof stored, file.size - sizeof stored};
        if (stored == checksum(key, value)) {
            *found = (Bytes){memcpy(arena_alloc(arena, value.size + 1, 1), value.data, value.size), value.size};
            (void)utimensat(AT_FDCWD, path, NULL, 0);
            return;
        }
    }
    log_message(cache->log, KILN_LOG_INFO, "dropped the damaged cache entry \"%s\"", path);
    unlink(path);
}

Bytes cache_get(Cache *cache, Arena *arena, CacheKind kind, Bytes key) {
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

typedef struct {
    const char *path;
    int64_t size, last_use_ns;
} CacheFile;

typedef VEC(CacheFile) CacheFiles;

static void close_folder(void *folder) { closedir(folder); }

// The user may have named a folder that holds other things too, so only what is named like an entry counts.
static void list_entries(Arena *arena, const char *path, CacheFiles *files) {
    DIR *folder = opendir(path);
    if (!folder)
        return;
    arena_defer(arena, close_folder, folder);
    struct stat status;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        const size_t digits = strspn(entry->d_name, "0123456789abcdef");
        if (digits >= sizeof(Digest) && !entry->d_name[digits] &&
            fstatat(dirfd(folder), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISREG(status.st_mode))
            VEC_PUSH(arena, files,
                     (CacheFile){arena_format(arena, "%s/%s", path, entry->d_name), status.st_size,
                                 status.st_mtim.tv_sec * 1000000000LL + status.st_mtim.tv_nsec});
    }
}

static int newest_first(const void *left, const void *right) {
    const CacheFile *a = left, *b = right;
    return (a->last_use_ns < b->last_use_ns) - (a->last_use_ns > b->last_use_ns);
}

static void trim(const Cache *cache, Arena *scratch) {
    CacheFiles files = {0};
    for (CacheKind kind = 0; kind < CACHE_KINDS; kind++)
        list_entries(scratch, arena_format(scratch, "%s/%s", cache->folder, kind_folders[kind]), &files);
    if (files.count)
        qsort(files.items, (size_t)files.count, sizeof(CacheFile), newest_first);
    int64_t room = cache->limit - cache->limit / TRIMMING_SHARE;
    for (int i = 0; i < files.count; i++)
        if ((room -= files.items[i].size) < 0)
            unlink(files.items[i].path);
}

static void write_entry(Cache *cache, CacheKind kind, Bytes key, Bytes value) {
    Arena *scratch = arena_scratch();
    char *path = entry_path(cache, scratch, kind, key);
    make_folders_above(path);
    uint64_t sum = checksum(key, value);
    FileWriter *writer = file_create(scratch, path);
    file_write(writer, &sum, sizeof sum);
    file_write(writer, value.data, value.size);
    file_commit(writer, false);
    const int64_t size = (int64_t)(sizeof sum + value.size);
    if (atomic_fetch_sub(&cache->room, size) < size) {
        cache->room = cache->limit / TRIMMING_SHARE;
        trim(cache, scratch);
    }
}

void cache_put(Cache *cache, CacheKind kind, Bytes key, Bytes value) {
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
