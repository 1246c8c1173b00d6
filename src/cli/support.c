#include "cli/support.h"

#include "base/suggest.h"

Arena *command_arena;

char *copy_text(const char *start, const char *end) {
    return memcpy(ALLOCATE(char, end - start + 1), start, (size_t)(end - start));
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
    Text text = text_create(command_arena);
    for (int i = 0; i < words.count; i++)
        text_format(&text, "%s%s", i ? separator : "", words.items[i]);
    return text.data;
}

const char *suggestion(const char *word, Words candidates) {
    const char *closest = closest_name(word, candidates.items, candidates.count);
    return closest ? formatted("; did you mean \"%s\"?", closest) : "";
}
