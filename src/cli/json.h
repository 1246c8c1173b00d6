// Reads the JSON that the library writes, and quotes text for the JSON that the commands write.
#pragma once

#include "cli/support.h"

typedef struct Json {
    const char *key;  // in its object
    const char *text; // of a string, number, true or false; "" otherwise
    double number;
    VEC(const struct Json *) members; // of an array or object
    const struct Json *first, *next;  // its first member, and the member after it
} Json;

const Json *json_parse(const char *text);
// An empty value if the key is absent.
const Json *json_get(const Json *object, const char *key);
const char *json_text(const Json *object, const char *key);
double json_number(const Json *object, const char *key);
#define FOR_EACH_MEMBER(member, json) for (const Json *member = (json)->first; member; member = member->next)

// A string in its quotes.
const char *json_quote(const char *text);
