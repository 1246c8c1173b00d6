// Fast hashing, for tables and checksums. Collisions are easily made, so equal hashes never prove two things equal:
// see base/key.h for that. Engine files store these values, so the functions must never change.
#pragma once

#include "base/common.h"

uint64_t hash_bytes(uint64_t seed, const void *data, size_t size);

static inline uint64_t hash_word(uint64_t seed, uint64_t word) {
    uint64_t x = (seed ^ (seed >> 29)) * 0x9e3779b97f4a7c15U + word + 0x632be59bd9b4e019U;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93U;
    x = (x ^ (x >> 32)) * 0xd6e8feb86659fd93U;
    return x ^ (x >> 32);
}
