#include "cli/json.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Gives the character after a backslash. The library escapes only ASCII, and writes the rest as UTF-8.
static char *unescape(const char **at, char *out) {
    static const char letters[] = "bfnrt", controls[] = "\b\f\n\r\t";
    char letter = *(*at)++;
    if (letter != 'u') {
        *out++ = strchr(letters, letter) ? controls[strchr(letters, letter) - letters] : letter;
        return out;
    }
    long code = strtol(copy_text(*at, *at + 4), NULL, 16);
    *at += 4;
    *out++ = (char)(code < 0x80 ? code : '?');
    return out;
}

static const char *parse_string(const char **at) {
    const char *end = ++*at;
    while (*end != '"')
        end += *end == '\\' ? 2 : 1;
    char *text = ALLOCATE(char, end - *at + 1), *out = text;
    while (*at < end) {
        char character = *(*at)++;
        if (character == '\\')
            out = unescape(at, out);
        else
            *out++ = character;
    }
    ++*at;
    return text;
}

static char next_token(const char **at) {
    *at += strspn(*at, " \n\r\t,:");
    return **at;
}

static Json *parse_value(const char **at, const char *key) {
    Json *json = ALLOCATE(Json, 1);
    *json = (Json){.key = key, .text = ""};
    char first = next_token(at);
    if (first == '"') {
        json->text = parse_string(at);
    } else if (first == '[' || first == '{') {
        const Json **link = &json->first;
        for (++*at; !strchr("]}", next_token(at));) {
            const char *member_key = first == '{' ? parse_string(at) : "";
            Json *member = parse_value(at, member_key);
            *link = member;
            link = &member->next;
            PUSH(json->members, member);
        }
        ++*at;
    } else {
        const char *start = *at;
        *at += strcspn(start, " \n\r\t,]}");
        json->text = starts_with(start, "null") ? "" : copy_text(start, *at);
        json->number = strtod(json->text, NULL);
    }
    return json;
}

const Json *json_parse(const char *text) { return parse_value(&text, ""); }

const Json *json_get(const Json *object, const char *key) {
    static const Json absent = {.key = "", .text = ""};
    FOR_EACH_MEMBER (member, object)
        if (equal(member->key, key))
            return member;
    return &absent;
}

const char *json_text(const Json *object, const char *key) { return json_get(object, key)->text; }
double json_number(const Json *object, const char *key) { return json_get(object, key)->number; }

const char *json_quote(const char *text) {
    Text quoted = text_create(command_arena);
    text_json_string(&quoted, text);
    return quoted.data;
}
