// The facts that identify something, as a row of words: to look up in a table, which compares them all, or to digest.
//
// Whoever writes a key must keep it unambiguous: a list needs its length, unless earlier words imply that.
#pragma once

#include "base/arena.h"
#include "base/digest.h"

enum { KEY_INLINE_WORDS = 48 };

// Zero-initialise it. One that outgrows its inline words takes scratch memory, which key_end gives back.
typedef struct {
    size_t count, capacity;
    Arena *scratch;
    uint64_t *moved;
    uint64_t words[KEY_INLINE_WORDS];
} Key;

// For key_put: the place of `count` more words.
uint64_t *key_extend(Key *key, size_t count);

static inline void key_put(Key *key, uint64_t word) {
    *(key->count < KEY_INLINE_WORDS ? &key->words[key->count++] : key_extend(key, 1)) = word;
}

// Puts each of some integers.
#define KEY_PUT(key, ...) key_put_all(key, (int64_t[]){__VA_ARGS__}, COUNT(((int64_t[]){__VA_ARGS__})))

static inline void key_put_all(Key *key, const int64_t *values, int count) {
    for (int i = 0; i < count; i++)
        key_put(key, (uint64_t)values[i]);
}

static inline void key_put_digest(Key *key, Digest digest) {
    key_put(key, digest.words[0]);
    key_put(key, digest.words[1]);
}

// With their length.
void key_put_bytes(Key *key, const void *data, size_t size);
void key_put_string(Key *key, const char *string);

static inline const void *key_data(const Key *key) { return key->moved ? key->moved : key->words; }
static inline size_t key_size(const Key *key) { return key->count * sizeof(uint64_t); }
static inline void key_end(Key *key) { arena_destroy(key->scratch); }
// Ends the key.
Digest key_digest(Key *key);
// The digest of a key that is a name and some bytes.
Digest digest_facts(const char *name, const void *facts, size_t size);
// The same, for a name and some integers.
#define DIGEST_OF(name, ...) digest_facts(name, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}))
