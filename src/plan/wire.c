#include "plan/wire.h"

#include "base/error.h"

#include <string.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are stored as they lie in memory");

void wire_put_word(Text *out, uint64_t word) { text_append(out, &word, sizeof word); }

void wire_put_double(Text *out, double value) { text_append(out, &value, sizeof value); }

void wire_put_bytes(Text *out, Bytes bytes) {
    wire_put_word(out, bytes.size);
    if (bytes.size)
        text_append(out, bytes.data, bytes.size);
}

void wire_put_string(Text *out, const char *string) { wire_put_bytes(out, (Bytes){string, strlen(string) + 1}); }

_Noreturn void wire_fail(const char *problem) {
    fail(KILN_BAD_ENGINE, "the engine is damaged: %s; copy it again, or build it again from its model", problem);
}

static const void *take(Bytes *in, uint64_t size) {
    if (size > in->size)
        wire_fail("a record is cut short");
    const char *front = in->data;
    *in = (Bytes){front + size, in->size - size};
    return front;
}

uint64_t wire_word(Bytes *in) {
    uint64_t word;
    memcpy(&word, take(in, sizeof word), sizeof word);
    return word;
}

double wire_double(Bytes *in) {
    double value;
    memcpy(&value, take(in, sizeof value), sizeof value);
    return value;
}

Bytes wire_bytes(Bytes *in) {
    uint64_t size = wire_word(in);
    return (Bytes){take(in, size), size};
}

const char *wire_string(Bytes *in) {
    Bytes bytes = wire_bytes(in);
    const char *string = bytes.data;
    if (!bytes.size || string[bytes.size - 1])
        wire_fail("a string has no end");
    return string;
}
