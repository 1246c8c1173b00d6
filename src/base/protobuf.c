#include "base/protobuf.h"

#include "base/error.h"

enum { VARINT_BITS = 7, VARINT_MORE = 0x80, TYPE_BITS = 3, MAX_FIELD_NUMBER = (1 << 29) - 1 };

static _Noreturn void fail_damaged(const char *cause) {
    fail(KILN_BAD_MODEL, "not a valid ONNX model: %s; the file is damaged or of another kind", cause);
}

static const uint8_t *take_bytes(Wire *wire, uint64_t size) {
    size_t left = (size_t)(wire->end - wire->at);
    if (size > left)
        fail(KILN_BAD_MODEL,
             "the file is truncated, or is not an ONNX model: a field needs %llu bytes, but only %zu are left",
             (unsigned long long)size, left);
    wire->at += size;
    return wire->at - size;
}

uint64_t wire_word(Wire *wire, WireType type) {
    uint64_t word = 0;
    if (type != WIRE_VARINT) {
        size_t size = type == WIRE_FIXED32 ? sizeof(uint32_t) : sizeof(uint64_t);
        memcpy(&word, take_bytes(wire, size), size);
        return word;
    }
    for (int shift = 0; shift < 64; shift += VARINT_BITS) {
        uint64_t byte = *take_bytes(wire, 1);
        word |= (byte & (VARINT_MORE - 1)) << shift;
        if (byte < VARINT_MORE)
            return word;
    }
    fail_damaged("a number has more than 64 bits");
}

bool wire_next(Wire *wire, Field *field) {
    if (wire->at == wire->end)
        return false;
    uint64_t key = wire_word(wire, WIRE_VARINT);
    uint64_t number = key >> TYPE_BITS, type = key & ((1 << TYPE_BITS) - 1);
    if (number == 0 || number > MAX_FIELD_NUMBER)
        fail_damaged("a field has an impossible number");
    if (type != WIRE_VARINT && type != WIRE_FIXED64 && type != WIRE_BYTES && type != WIRE_FIXED32)
        fail_damaged("a field has an unknown encoding");
    *field = (Field){.number = (uint32_t)number, .type = (WireType)type};
    if (type == WIRE_BYTES) {
        uint64_t size = wire_word(wire, WIRE_VARINT);
        field->bytes = (Bytes){take_bytes(wire, size), (size_t)size};
    } else {
        const uint8_t *start = wire->at;
        field->word = wire_word(wire, field->type);
        field->bytes = (Bytes){start, (size_t)(wire->at - start)};
    }
    return true;
}

static void expect_type(const Field *field, WireType type) {
    if (field->type != type)
        fail_damaged("a field has the wrong encoding");
}

int64_t field_int(const Field *field) {
    expect_type(field, WIRE_VARINT);
    return (int64_t)field->word;
}

float field_float(const Field *field) {
    expect_type(field, WIRE_FIXED32);
    float value;
    memcpy(&value, field->bytes.data, sizeof value);
    return value;
}

Bytes field_bytes(const Field *field) {
    expect_type(field, WIRE_BYTES);
    return field->bytes;
}

Wire field_list(const Field *field, WireType element) {
    if (field->type != WIRE_BYTES)
        expect_type(field, element);
    return wire_over(field->bytes);
}
