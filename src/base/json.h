// Writes JSON into a text. Each call adds a member of an object or, with a NULL key, an element of an array.
// Numbers have a full stop in any locale.
#pragma once

#include "base/text.h"

// `bracket` starts or ends an object or an array.
void json_open(Text *json, const char *key, char bracket);
void json_close(Text *json, char bracket);
// NULL gives null.
void json_put_string(Text *json, const char *key, const char *value);
void json_put_bool(Text *json, const char *key, bool value);
void json_put_integer(Text *json, const char *key, int64_t value);
// With six significant digits. What is not finite gives null.
void json_put_number(Text *json, const char *key, double value);
// With three decimals, for times. What is NaN, negative or huge gives null.
void json_put_decimal(Text *json, const char *key, double value);
