#include "base/json_reader.h"

#include "base/text.h"

enum { MOST_DEPTH = 64 };

typedef struct {
    Arena *arena;
    const char *start, *at, *end; // the text is terminated
    const char *name;
    kiln_code code;
} Reader;

static _Noreturn void fail_syntax(const Reader *reader, const char *expected) {
    int line = 1;
    for (const char *at = reader->start; at < reader->at; at++)
        line += *at == '\n';
    fail(reader->code, "%s is not valid JSON: line %d lacks %s", reader->name, line, expected);
}

static bool accept(Reader *reader, const char *word) {
    reader->at += strspn(reader->at, " \t\r\n");
    const bool is_there = !strncmp(reader->at, word, strlen(word));
    reader->at += is_there ? strlen(word) : 0;
    return is_there;
}

static void expect(Reader *reader, const char *word, const char *description) {
    if (!accept(reader, word))
        fail_syntax(reader, description);
}

static uint32_t read_hex(Reader *reader) {
    char digits[5] = {0};
    if (strspn(strncpy(digits, reader->at, 4), "0123456789abcdefABCDEF") != 4)
        fail_syntax(reader, "four digits after \\u");
    reader->at += 4;
    return (uint32_t)strtoul(digits, NULL, 16);
}

static void read_code_point(Reader *reader, Text *text) {
    uint32_t point = read_hex(reader);
    if (point >> 10 == 0xd800 >> 10 && !strncmp(reader->at, "\\u", 2)) { // a surrogate pair
        reader->at += 2;
        point = 0x10000 + ((point & 0x3ff) << 10 | (read_hex(reader) & 0x3ff));
    }
    const int trailing = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    text_append(text, &(uint8_t){(uint8_t)((trailing ? 0xff80 >> trailing : 0) | point >> 6 * trailing)}, 1);
    for (int i = trailing; i-- > 0;)
        text_append(text, &(uint8_t){0x80 | (point >> 6 * i & 0x3f)}, 1);
}

// After its opening quote.
static const char *read_string(Reader *reader) {
    static const char escapes[] = "\"\\/bfnrtu", meanings[] = "\"\\/\b\f\n\r\t";
    Text text = text_create(reader->arena);
    for (;;) {
        const size_t plain = strcspn(reader->at, "\"\\");
        text_append(&text, reader->at, plain);
        reader->at += plain;
        if (accept(reader, "\""))
            return text.data;
        const char *escape = reader->at[0] && reader->at[1] ? strchr(escapes, reader->at[1]) : NULL;
        if (!escape)
            fail_syntax(reader, "the end of a string, or a known escape");
        reader->at += 2;
        if (*escape == 'u')
            read_code_point(reader, &text);
        else
            text_append(&text, &meanings[escape - escapes], 1);
    }
}

static double read_number(Reader *reader) {
    const int length = (int)min_i64((int64_t)strspn(reader->at, "+-.0123456789eE"), INT16_MAX);
    const double number = parse_number(arena_format(reader->arena, "%.*s", length, reader->at));
    if (isnan(number))
        fail_syntax(reader, "a value");
    reader->at += length;
    return number;
}

static Json *read_value(Reader *reader, int depth);

static void read_items(Reader *reader, Json *json, const char *closer, int depth) {
    if (depth == MOST_DEPTH)
        fail(reader->code, "%s is nested more than %d deep", reader->name, MOST_DEPTH);
    if (accept(reader, closer))
        return;
    do {
        const char *key = NULL;
        if (json->kind == JSON_OBJECT) {
            expect(reader, "\"", "a key");
            key = read_string(reader);
            expect(reader, ":", "a colon");
        }
        Json *item = read_value(reader, depth + 1);
        item->key = key;
        VEC_PUSH(reader->arena, &json->items, item);
    } while (accept(reader, ","));
    expect(reader, closer, "a comma or a closing bracket");
}

static Json *read_value(Reader *reader, int depth) {
    static const struct {
        const char *word;
        Json value;
    } words[] = {{"null", {JSON_NULL}},
                 {"false", {JSON_BOOL}},
                 {"true", {JSON_BOOL, .number = 1}},
                 {"NaN", {JSON_NUMBER, .number = NAN}},
                 {"Infinity", {JSON_NUMBER, .number = INFINITY}},
                 {"-Infinity", {JSON_NUMBER, .number = -INFINITY}}};
    for (int i = 0; i < COUNT(words); i++)
        if (accept(reader, words[i].word))
            return arena_copy(reader->arena, &words[i].value, sizeof(Json));
    Json *json = NEW(reader->arena, Json);
    if (accept(reader, "\"")) {
        *json = (Json){JSON_STRING, .string = read_string(reader)};
    } else if (accept(reader, "[")) {
        json->kind = JSON_ARRAY;
        read_items(reader, json, "]", depth);
    } else if (accept(reader, "{")) {
        json->kind = JSON_OBJECT;
        read_items(reader, json, "}", depth);
    } else {
        *json = (Json){JSON_NUMBER, .number = read_number(reader)};
    }
    return json;
}

const Json *json_parse(Arena *arena, Bytes text, const char *name, kiln_code code) {
    Text copy = text_create(arena);
    text_append(&copy, text.data, text.size);
    Reader reader = {arena, copy.data, copy.data, copy.data + copy.size, name, code};
    const Json *json = read_value(&reader, 0);
    accept(&reader, "");
    if (reader.at != reader.end)
        fail_syntax(&reader, "the end of the text");
    return json;
}

const Json *json_member(const Json *object, const char *key) {
    for (int i = object && object->kind == JSON_OBJECT ? object->items.count : 0; i-- > 0;)
        if (!strcmp(object->items.items[i]->key, key))
            return object->items.items[i]->kind == JSON_NULL ? NULL : object->items.items[i];
    return NULL;
}
