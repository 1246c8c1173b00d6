#include "base/record.h"

#include "base/error.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are stored as they lie in memory");

void record_put_word(Text *out, uint64_t word) { text_append(out, &word, sizeof word); }

void record_put_double(Text *out, double value) { text_append(out, &value, sizeof value); }

void record_put_bytes(Text *out, Bytes bytes) {
    record_put_word(out, bytes.size);
    if (bytes.size)
        text_append(out, bytes.data, bytes.size);
}

void record_put_string(Text *out, const char *string) { record_put_bytes(out, (Bytes){string, strlen(string) + 1}); }

_Noreturn void record_fail(const char *problem) {
    fail(KILN_BAD_ENGINE, "the engine is damaged: %s; copy it again, or build it again from its model", problem);
}

static const void *take(Bytes *in, uint64_t size) {
    if (size > in->size)
        record_fail("a record is cut short");
    const char *front = in->data;
    *in = (Bytes){front + size, in->size - size};
    return front;
}

uint64_t record_word(Bytes *in) {
    uint64_t word;
    memcpy(&word, take(in, sizeof word), sizeof word);
    return word;
}

double record_double(Bytes *in) {
    double value;
    memcpy(&value, take(in, sizeof value), sizeof value);
    return value;
}

Bytes record_bytes(Bytes *in) {
    uint64_t size = record_word(in);
    return (Bytes){take(in, size), size};
}

const char *record_string(Bytes *in) {
    Bytes bytes = record_bytes(in);
    const char *string = bytes.data;
    if (!bytes.size || string[bytes.size - 1])
        record_fail("a string has no end");
    return string;
}
