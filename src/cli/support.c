#include "support.h"

#include "console.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { ALIGNMENT = 64, LONGEST_SUGGESTION = 256 };

// Each block starts with a link to the one before, so leak checkers see that they are all still in use.
static void *volatile newest_block;

void *allocate(size_t count, size_t size) {
    size_t bytes;
    bool overflows = __builtin_mul_overflow(count, size, &bytes) || bytes > PTRDIFF_MAX - 2 * ALIGNMENT;
    void **block = overflows ? NULL : calloc(1, bytes + sizeof *block + ALIGNMENT);
    if (!block)
        die("out of memory: %.0f bytes are needed", (double)count * (double)size);
    *block = newest_block;
    newest_block = block;
    char *data = (char *)(block + 1);
    return data + (-(uintptr_t)data) % ALIGNMENT;
}

void *make_room(void *items, int count, size_t size) {
    bool is_full = (count & (count - 1)) == 0;
    if (!is_full)
        return items;
    void *larger = allocate(count ? 2 * (size_t)count : 1, size);
    return count ? memcpy(larger, items, (size_t)count * size) : larger;
}

char *format_list(const char *pattern, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    size_t size = (size_t)vsnprintf(NULL, 0, pattern, again) + 1;
    va_end(again);
    char *text = NEW(char, size);
    (void)vsnprintf(text, size, pattern, arguments);
    return text;
}

char *format(const char *pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    char *text = format_list(pattern, arguments);
    va_end(arguments);
    return text;
}

char *copy_text(const char *start, const char *end) {
    return memcpy(NEW(char, end - start + 1), start, (size_t)(end - start));
}

bool equal(const char *a, const char *b) { return strcmp(a, b) == 0; }
bool starts_with(const char *text, const char *prefix) { return strncmp(text, prefix, strlen(prefix)) == 0; }

bool ends_with(const char *text, const char *suffix) {
    return strlen(text) >= strlen(suffix) && equal(text + strlen(text) - strlen(suffix), suffix);
}

int find_word(Words words, const char *word) {
    for (int i = 0; i < words.count; i++)
        if (equal(words.items[i], word))
            return i;
    return -1;
}

Words split(const char *text, const char *separators) {
    Words words = {0};
    for (text += strspn(text, separators); *text; text += strspn(text, separators)) {
        const char *end = text + strcspn(text, separators);
        PUSH(words, copy_text(text, end));
        text = end;
    }
    return words;
}

const char *join(Words words, const char *separator) {
    size_t size = 1;
    for (int i = 0; i < words.count; i++)
        size += strlen(words.items[i]) + strlen(separator);
    char *text = NEW(char, size), *end = text;
    for (int i = 0; i < words.count; i++)
        end = stpcpy(stpcpy(end, i ? separator : ""), words.items[i]);
    return text;
}

static int smaller(int a, int b) { return a < b ? a : b; }

// Levenshtein's distance, without regard to case.
static int edit_distance(const char *a, const char *b) {
    int row[LONGEST_SUGGESTION + 1], length = (int)strlen(b);
    for (int j = 0; j <= length; j++)
        row[j] = j;
    for (; *a; a++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= length; j++) {
            int replace = diagonal + (tolower((unsigned char)*a) != tolower((unsigned char)b[j - 1]));
            diagonal = row[j];
            row[j] = smaller(replace, smaller(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

const char *suggestion(const char *word, Words candidates) {
    const char *best = NULL;
    int limit = (int)strlen(word) / 3 + 1;
    for (int i = 0; i < candidates.count; i++) {
        int distance =
            strlen(candidates.items[i]) > LONGEST_SUGGESTION ? limit + 1 : edit_distance(word, candidates.items[i]);
        if (distance <= limit) {
            best = candidates.items[i];
            limit = distance - 1;
        }
    }
    return best ? format("; did you mean \"%s\"?", best) : "";
}

const char *bytes_text(double bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    int unit = 0;
    for (; bytes >= 1024 && unit + 1 < COUNT(units); unit++)
        bytes /= 1024;
    return format("%.*f %s", unit > 0, bytes, units[unit]);
}

double now_ms(void) {
    struct timespec now;
    (void)clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}
