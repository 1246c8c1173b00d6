#include "base/text.h"

#include "base/error.h"

#include <ctype.h>
#include <locale.h>
#include <stdio.h>
#include <strings.h>

enum { FIRST_CAPACITY = 32 };

Text text_create(Arena *arena) { return (Text){arena, NEW_ARRAY(arena, char, FIRST_CAPACITY), 0, FIRST_CAPACITY}; }

static void reserve(Text *text, size_t more) {
    if (text->size + more < text->capacity)
        return;
    size_t capacity = 2 * text->size + more + 1;
    text->data = memcpy(NEW_ARRAY(text->arena, char, capacity), text->data, text->size);
    text->capacity = capacity;
}

void text_append(Text *text, const void *data, size_t size) {
    if (!size)
        return;
    reserve(text, size);
    memcpy(text->data + text->size, data, size);
    text->size += size;
    text->data[text->size] = 0;
}

void text_vformat(Text *text, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    size_t room = text->capacity - text->size;
    size_t length = (size_t)max_i64(vsnprintf(text->data + text->size, room, format, again), 0);
    va_end(again);
    if (length >= room) {
        reserve(text, length);
        (void)vsnprintf(text->data + text->size, length + 1, format, arguments);
    }
    text->size += length;
}

void text_format(Text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    text_vformat(text, format, arguments);
    va_end(arguments);
}

// The length of the well-formed UTF-8 sequence of two or more bytes at `s`, or 0.
static int sequence_length(const unsigned char *s) {
    int length = s[0] >= 0xf5 ? 0 : s[0] >= 0xf0 ? 4 : s[0] >= 0xe0 ? 3 : s[0] >= 0xc2 ? 2 : 0;
    // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
    int lowest = s[0] == 0xe0 ? 0xa0 : s[0] == 0xf0 ? 0x90 : 0x80;
    int highest = s[0] == 0xed ? 0x9f : s[0] == 0xf4 ? 0x8f : 0xbf;
    if (!length || s[1] < lowest || s[1] > highest)
        return 0;
    for (int i = 2; i < length; i++)
        if ((s[i] & 0xc0) != 0x80)
            return 0;
    return length;
}

typedef struct {
    int32_t code; // negative for a byte that is not UTF-8
    int length;
} Character;

static Character first_character(const char *string) {
    const unsigned char *s = (const unsigned char *)string;
    int length = sequence_length(s);
    if (!length)
        return (Character){*s < 0x80 ? *s : -1, 1};
    int32_t code = *s & 0x7f >> length;
    for (int i = 1; i < length; i++)
        code = code << 6 | (s[i] & 0x3f);
    return (Character){code, length};
}

// C0 and C1 controls, the separators of lines, and Unicode's Bidi_Control.
static bool is_control(int32_t code) {
    return code < ' ' || (code >= 0x7f && code <= 0x9f) || code == 0x61c || code == 0x200e || code == 0x200f ||
           (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

void text_json_string(Text *text, const char *string) {
    text_append(text, "\"", 1);
    for (Character c; *string; string += c.length) {
        c = first_character(string);
        if (c.code == '"' || c.code == '\\')
            text_format(text, "\\%c", *string);
        else if (is_control(c.code))
            text_format(text, "\\u%04x", c.code < 0 ? 0xfffd : c.code);
        else
            text_append(text, string, (size_t)c.length);
    }
    text_append(text, "\"", 1);
}

char *make_printable(char *string, const char *kept) {
    char *to = string;
    Character c;
    for (const char *from = string; *from; from += c.length) {
        c = first_character(from);
        if (is_control(c.code) && !strchr(kept, *from))
            *to++ = '?';
        else
            to = (char *)memmove(to, from, (size_t)c.length) + c.length;
    }
    *to = 0;
    return string;
}

static double parse_leading_number(const char *text, char **end) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        fail(KILN_OUT_OF_MEMORY, "out of host memory");
    double number = strtod_l(text, end, plain);
    freelocale(plain);
    return number;
}

double parse_number(const char *text) {
    char *end;
    double number = parse_leading_number(text, &end);
    return end == text || *end ? NAN : number;
}

int parse_count(const char *name, const char *value, int least, int most) {
    const double count = parse_number(value);
    if (!(count >= least && count <= most) || count != floor(count))
        fail(KILN_INVALID_ARGUMENT, "%s must be a whole number from %d to %d, not \"%s\"", name, least, most, value);
    return (int)count;
}

bool parse_switch(const char *name, const char *value) {
    if (strcmp(value, "0") != 0 && strcmp(value, "1") != 0)
        fail(KILN_INVALID_ARGUMENT, "\"%s\" must be 0 or 1, not \"%s\"", name, value);
    return *value == '1';
}

int64_t parse_size(const char *value, const char *what) {
    static const char units[] = "KMGT";
    char *at;
    double size = parse_leading_number(value, &at);
    const bool has_digits = isdigit((unsigned char)*value) && !strpbrk(value, "xX");
    const char *unit = *at ? strchr(units, toupper((unsigned char)*at)) : NULL;
    if (unit) {
        size *= (double)((int64_t)1 << (10 * (unit - units + 1)));
        at += tolower((unsigned char)at[1]) == 'i' ? 2 : 1;
    }
    if (!has_digits || (*at && strcasecmp(at, "B") != 0) || size > 0x1p62)
        fail(KILN_INVALID_ARGUMENT, "%s must be a size such as 0, 512M or 4G, not \"%s\"", what, value);
    return (int64_t)size;
}
