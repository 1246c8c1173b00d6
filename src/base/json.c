#include "base/json.h"

#include <inttypes.h>

static void begin(Text *json, const char *key) {
    if (json->size && !strchr("{[", json->data[json->size - 1]))
        text_format(json, ", ");
    if (key) {
        text_json_string(json, key);
        text_format(json, ": ");
    }
}

void json_open(Text *json, const char *key, char bracket) {
    begin(json, key);
    text_append(json, &bracket, 1);
}

void json_close(Text *json, char bracket) { text_append(json, &bracket, 1); }

void json_put_string(Text *json, const char *key, const char *value) {
    begin(json, key);
    if (value)
        text_json_string(json, value);
    else
        text_format(json, "null");
}

void json_put_bool(Text *json, const char *key, bool value) {
    begin(json, key);
    text_format(json, "%s", value ? "true" : "false");
}

void json_put_integer(Text *json, const char *key, int64_t value) {
    begin(json, key);
    text_format(json, "%" PRId64, value);
}

void json_put_number(Text *json, const char *key, double value) {
    begin(json, key);
    size_t start = json->size;
    if (isfinite(value))
        text_format(json, "%.6g", value);
    else
        text_format(json, "null");
    for (char *c = json->data + start; *c; c++)
        *c = *c == ',' ? '.' : *c;
}

void json_put_decimal(Text *json, const char *key, double value) {
    begin(json, key);
    if (value >= 0 && value < INT32_MAX)
        text_format(json, "%lld.%03lld", llround(value * 1000) / 1000, llround(value * 1000) % 1000);
    else
        text_format(json, "null");
}
