// Reads JSON into a tree.
#pragma once

#include "base/arena.h"
#include "base/error.h"

typedef enum { JSON_NULL, JSON_BOOL, JSON_NUMBER, JSON_STRING, JSON_ARRAY, JSON_OBJECT } JsonKind;

typedef struct Json {
    JsonKind kind;
    const char *key; // of a member
    double number;   // 0 or 1 for a bool
    const char *string;
    VEC(const struct Json *) items; // elements or members
} Json;

// It takes Python's NaN and Infinity too. Fails with `code`, the `name` of the text and the line.
const Json *json_parse(Arena *arena, Bytes text, const char *name, kiln_code code);
// NULL if the member is null or missing, or if `object` is NULL or no object.
const Json *json_member(const Json *object, const char *key);
