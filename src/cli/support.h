// Memory, text and time for the command line. What is allocated lasts until the process ends.
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define PRINTF_LIKE(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

// Zeroed, and aligned for any vector load.
void *allocate(size_t count, size_t size);
#define NEW(type, count) ((type *)allocate((size_t)(count), sizeof(type)))

#define LIST(type)   \
    struct {         \
        type *items; \
        int count;   \
    }
// Returns `items`, moved if that is what it takes to hold one more.
void *make_room(void *items, int count, size_t size);
#define PUSH(list, item)                                                             \
    do {                                                                             \
        (list).items = make_room((list).items, (list).count, sizeof(*(list).items)); \
        (list).items[(list).count] = (item);                                         \
        (list).count++;                                                              \
    } while (0)

typedef LIST(const char *) Words;

char *format(const char *pattern, ...) PRINTF_LIKE(1, 2);
char *format_list(const char *pattern, va_list arguments) PRINTF_LIKE(1, 0);
char *copy_text(const char *start, const char *end);
bool equal(const char *a, const char *b);
bool starts_with(const char *text, const char *prefix);
bool ends_with(const char *text, const char *suffix);
// The index of `word`, or -1.
int find_word(Words words, const char *word);
// Leaves out empty pieces.
Words split(const char *text, const char *separators);
const char *join(Words words, const char *separator);
// `; did you mean "x"?` if one of the candidates is close to `word`, else "".
const char *suggestion(const char *word, Words candidates);
// Such as "1.5 MiB".
const char *bytes_text(double bytes);

double now_ms(void);
