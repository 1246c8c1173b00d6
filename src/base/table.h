// A hash table in an arena, from byte strings to pointers.
#pragma once

#include "base/arena.h"

typedef struct Table Table;

Table *table_create(Arena *arena);
// NULL if the key is absent.
void *table_get(const Table *table, const void *key, size_t size);
// Copies the key, and replaces any earlier value.
void table_put(Table *table, const void *key, size_t size, void *value);
void *table_get_string(const Table *table, const char *key);
void table_put_string(Table *table, const char *key, void *value);
