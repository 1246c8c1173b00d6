// A string that grows in an arena.
#pragma once

#include "base/arena.h"

#include <stdarg.h>

typedef struct {
    Arena *arena;
    char *data; // always terminated
    size_t size, capacity;
} Text;

Text text_create(Arena *arena);
void text_append(Text *text, const void *data, size_t size);
void text_format(Text *text, const char *format, ...) PRINTF_LIKE(2, 3);
void text_vformat(Text *text, const char *format, va_list arguments) PRINTF_LIKE(2, 0);
// A quoted JSON string, which is safe to print. Bytes that are not UTF-8 become U+FFFD.
void text_json_string(Text *text, const char *string);
// Puts ? for all that could steer a terminal: control characters other than `kept`, those that turn the direction of
// text, and bytes that are not UTF-8. Returns `string`.
char *make_printable(char *string, const char *kept);

// NaN unless the whole text is a number. The decimal point is a full stop in any locale.
double parse_number(const char *text);
// A whole number within these bounds. `name` is the option's.
int parse_count(const char *name, const char *value, int least, int most);
// "0" or "1". `name` is the option's.
bool parse_switch(const char *name, const char *value);
// Bytes, such as "512M" or "1.5GiB". `what` names the setting, for the message.
int64_t parse_size(const char *value, const char *what);
