// The cache on disk, of tuning choices and compiled kernels. It never fails: trouble with it only costs time.
// It is safe from any thread, and processes may share it.
#pragma once

#include "base/arena.h"
#include "base/log.h"

typedef struct Cache Cache;

// In KILN_CACHE_DIR, else in the XDG cache folder.
Cache *cache_open(Arena *arena, const Log *log);
// `kind` is a short word, and `key` is all that the value depends on. A missing or damaged entry has NULL data.
Bytes cache_get(Cache *cache, Arena *arena, const char *kind, Bytes key);
void cache_put(Cache *cache, const char *kind, Bytes key, Bytes value);
