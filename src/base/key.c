#include "base/key.h"

uint64_t *key_extend(Key *key, size_t count) {
    size_t needed = key->count + count;
    if (needed > KEY_INLINE_WORDS && needed > key->capacity) {
        if (!key->scratch)
            key->scratch = arena_scratch();
        key->capacity = 2 * needed;
        key->moved =
            memcpy(arena_alloc_raw(key->scratch, key->capacity * sizeof(uint64_t)), key_data(key), key_size(key));
    }
    key->count = needed;
    return (key->moved ? key->moved : key->words) + needed - count;
}

void key_put_bytes(Key *key, const void *data, size_t size) {
    key_put(key, size);
    if (!size)
        return;
    size_t count = (size + sizeof(uint64_t) - 1) / sizeof(uint64_t);
    uint64_t *words = key_extend(key, count);
    words[count - 1] = 0;
    memcpy(words, data, size);
}

void key_put_string(Key *key, const char *string) { key_put_bytes(key, string, strlen(string)); }

Digest key_digest(Key *key) {
    Digest digest = digest_bytes(key_data(key), key_size(key));
    key_end(key);
    return digest;
}

Digest digest_facts(const char *name, const void *facts, size_t size) {
    Key key = {0};
    key_put_string(&key, name);
    key_put_bytes(&key, facts, size);
    return key_digest(&key);
}
