#include "base/table.h"

#include "base/hash.h"

enum { FIRST_SLOTS = 16 };

typedef struct {
    uint64_t hash;
    Bytes key; // NULL data in a free slot
    void *value;
} Bucket;

// Open addressing, at most half full.
struct Table {
    Arena *arena;
    Bucket *slots;
    size_t n_slots, n_used;
};

Table *table_create(Arena *arena) {
    Table *table = NEW(arena, Table);
    *table = (Table){arena, NEW_ARRAY(arena, Bucket, FIRST_SLOTS), FIRST_SLOTS, 0};
    return table;
}

static Bucket *find(const Table *table, uint64_t hash, const void *key, size_t size) {
    for (size_t at = hash;; at++) {
        Bucket *slot = &table->slots[at & (table->n_slots - 1)];
        if (!slot->key.data)
            return slot;
        if (slot->hash == hash && slot->key.size == size && (!size || memcmp(slot->key.data, key, size) == 0))
            return slot;
    }
}

static void grow(Table *table) {
    Table old = *table;
    table->slots = NEW_ARRAY(table->arena, Bucket, 2 * old.n_slots);
    table->n_slots *= 2;
    for (const Bucket *slot = old.slots; slot < old.slots + old.n_slots; slot++)
        if (slot->key.data)
            *find(table, slot->hash, slot->key.data, slot->key.size) = *slot;
}

void *table_get(const Table *table, const void *key, size_t size) {
    return find(table, hash_bytes(0, key, size), key, size)->value;
}

void table_put(Table *table, const void *key, size_t size, void *value) {
    if (2 * table->n_used >= table->n_slots)
        grow(table);
    uint64_t hash = hash_bytes(0, key, size);
    Bucket *slot = find(table, hash, key, size);
    if (!slot->key.data) {
        *slot = (Bucket){hash, {arena_copy(table->arena, key, size), size}};
        table->n_used++;
    }
    slot->value = value;
}

void *table_get_string(const Table *table, const char *key) { return table_get(table, key, strlen(key)); }

void table_put_string(Table *table, const char *key, void *value) { table_put(table, key, strlen(key), value); }
