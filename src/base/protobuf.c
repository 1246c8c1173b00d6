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

// ---- Writing ----

static void put_varint(Message *message, uint64_t word) {
    do {
        const uint8_t byte = word < VARINT_MORE ? (uint8_t)word : (uint8_t)(word | VARINT_MORE);
        text_append(&message->text, &byte, 1);
    } while (word >>= VARINT_BITS);
}

static void put_key(Message *message, uint32_t number, WireType type) {
    put_varint(message, (uint64_t)number << TYPE_BITS | type);
}

static void insert(Message *message, size_t offset, Bytes bytes) {
    VEC_PUSH(message->text.arena, &message->insertions, (Insertion){offset, bytes});
    message->inserted_size += bytes.size;
}

void message_put_field(Message *message, const Field *field) {
    enum { MOST_COPIED = 256 };
    put_key(message, field->number, field->type);
    if (field->type == WIRE_BYTES)
        put_varint(message, field->bytes.size);
    if (field->bytes.size > MOST_COPIED)
        insert(message, message->text.size, field->bytes);
    else if (field->bytes.size)
        text_append(&message->text, field->bytes.data, field->bytes.size);
}

void message_put_int(Message *message, uint32_t number, int64_t value) {
    put_key(message, number, WIRE_VARINT);
    put_varint(message, (uint64_t)value);
}

void message_put_float(Message *message, uint32_t number, float value) {
    message_put_field(message, &(Field){number, WIRE_FIXED32, .bytes = {&value, sizeof value}});
}

void message_put_bytes(Message *message, uint32_t number, Bytes bytes) {
    message_put_field(message, &(Field){number, WIRE_BYTES, .bytes = bytes});
}

void message_put_string(Message *message, uint32_t number, const char *string) {
    message_put_bytes(message, number, (Bytes){string, strlen(string)});
}

void message_put_message(Message *message, uint32_t number, const Message *inner) {
    put_key(message, number, WIRE_BYTES);
    put_varint(message, message_size(inner));
    for (int i = 0; i < inner->insertions.count; i++)
        insert(message, message->text.size + inner->insertions.items[i].offset, inner->insertions.items[i].bytes);
    text_append(&message->text, inner->text.data, inner->text.size);
}

bool message_emit(const Message *message, kiln_write_fn write, void *user) {
    size_t done = 0;
    for (int i = 0; i < message->insertions.count; i++) {
        const Insertion *next = &message->insertions.items[i];
        if (write(user, message->text.data + done, next->offset - done) ||
            write(user, next->bytes.data, next->bytes.size))
            return false;
        done = next->offset;
    }
    return done == message->text.size || !write(user, message->text.data + done, message->text.size - done);
}
