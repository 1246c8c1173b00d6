// Memory and words for the command line.
#pragma once

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

// Holds all that a command allocates, until the process ends. Only the main thread may use it.
extern Arena *command_arena;

#define ALLOCATE(Type, count) NEW_ARRAY(command_arena, Type, count)
#define PUSH(vec, ...) VEC_PUSH(command_arena, &(vec), __VA_ARGS__)
#define formatted(...) arena_format(command_arena, __VA_ARGS__)

typedef VEC(const char *) Words;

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

static inline double now_ms(void) { return clock_seconds() * 1e3; }
