#include "base/suggest.h"

#include "base/text.h"

#include <ctype.h>

enum { LONGEST_COMPARED = 128, MOST_LISTED = 12, LETTERS_PER_EDIT = 3 };

// Insertions, deletions, substitutions and swaps of neighbours. Case is ignored.
static int64_t edit_distance(const char *a, const char *b) {
    int a_length = (int)strnlen(a, LONGEST_COMPARED);
    int b_length = (int)strnlen(b, LONGEST_COMPARED);
    int64_t rows[3][LONGEST_COMPARED + 1] = {0};
    for (int i = 0; i <= a_length; i++) {
        int64_t *row = rows[i % 3];
        const int64_t *above = rows[(i + 2) % 3];
        const int64_t *two_above = rows[(i + 1) % 3];
        for (int j = 0; j <= b_length; j++) {
            if (!i || !j) {
                row[j] = i + j;
                continue;
            }
            bool differ = tolower((unsigned char)a[i - 1]) != tolower((unsigned char)b[j - 1]);
            row[j] = min_i64(min_i64(above[j], row[j - 1]) + 1, above[j - 1] + differ);
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                row[j] = min_i64(row[j], two_above[j - 2] + 1);
        }
    }
    return rows[a_length % 3][b_length];
}

const char *closest_name(const char *given, const char *const *names, int count) {
    const char *closest = NULL;
    int64_t least = max_i64(1, (int64_t)strnlen(given, LONGEST_COMPARED) / LETTERS_PER_EDIT) + 1;
    for (int i = 0; i < count; i++) {
        int64_t distance = edit_distance(given, names[i]);
        if (distance < least) {
            least = distance;
            closest = names[i];
        }
    }
    return closest;
}

const char *suggest_name(Arena *arena, const char *given, const char *const *names, int count) {
    const char *closest = closest_name(given, names, count);
    if (closest)
        return arena_format(arena, "did you mean \"%s\"?", closest);

    Text text = text_create(arena);
    text_format(&text, "%s", count == 0 ? "there are none" : count == 1 ? "there is only " : "there are ");
    for (int i = 0; i < count && i < MOST_LISTED; i++)
        text_format(&text, "%s\"%s\"", i ? ", " : "", names[i]);
    if (count > MOST_LISTED)
        text_format(&text, " and %d more", count - MOST_LISTED);
    return text.data;
}
