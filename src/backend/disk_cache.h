// The cache on disk, of tuning choices and compiled kernels. It never fails: trouble with it only costs time.
// It is safe from any thread, and processes may share it.
#pragma once

#include "base/arena.h"
#include "base/log.h"

typedef struct Cache Cache;

typedef enum { CACHE_KERNELS, CACHE_CHOICES, CACHE_FAULTS, CACHE_CHECKS, CACHE_KINDS } CacheKind;

// In KILN_CACHE_DIR, else in the XDG cache folder. It fails only if KILN_CACHE_SIZE is no size.
Cache *cache_open(Arena *arena, const Log *log);
// `key` is all that the value depends on. A missing or damaged entry has NULL data.
Bytes cache_get(Cache *cache, Arena *arena, CacheKind kind, Bytes key);
// Beyond the size limit, the entries that were used longest ago are deleted.
void cache_put(Cache *cache, CacheKind kind, Bytes key, Bytes value);
