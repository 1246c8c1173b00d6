// The protobuf wire format of ONNX's files. Nothing is copied, and no read leaves the bytes that were given.
#pragma once

#include "base/text.h"

#include <kiln/kiln.h>

typedef enum { WIRE_VARINT = 0, WIRE_FIXED64 = 1, WIRE_BYTES = 2, WIRE_FIXED32 = 5 } WireType;

typedef struct {
    const uint8_t *at, *end;
} Wire;

typedef struct {
    uint32_t number;
    WireType type;
    uint64_t word; // the value of a varint, or the bits of a fixed field
    Bytes bytes;   // the encoded value, without its key and length
} Field;

static inline Wire wire_over(Bytes bytes) {
    const uint8_t *start = bytes.data;
    return (Wire){start, bytes.size ? start + bytes.size : start};
}

// False at the end of the message. Fails with KILN_BAD_MODEL if the bytes are not a field.
bool wire_next(Wire *wire, Field *field);
// One value of a type other than WIRE_BYTES, as in a packed list.
uint64_t wire_word(Wire *wire, WireType type);

// These fail if the field has another type.
int64_t field_int(const Field *field);
float field_float(const Field *field);
Bytes field_bytes(const Field *field);
// The values of a repeated field, which may be packed or come one at a time.
Wire field_list(const Field *field, WireType element);

#define FOR_EACH_FIELD(field, bytes) for (Wire wire_ = wire_over(bytes); wire_next(&wire_, &(field));)

// ---- Writing ----

// Bytes that belong at `offset` in a message's text.
typedef struct {
    size_t offset;
    Bytes bytes;
} Insertion;

// Long byte strings are not copied, and must outlive the message.
typedef struct {
    Text text;
    VEC(Insertion) insertions;
    size_t inserted_size;
} Message;

static inline Message message_create(Arena *arena) { return (Message){text_create(arena)}; }
static inline size_t message_size(const Message *message) { return message->text.size + message->inserted_size; }

void message_put_int(Message *message, uint32_t number, int64_t value);
void message_put_float(Message *message, uint32_t number, float value);
void message_put_bytes(Message *message, uint32_t number, Bytes bytes);
void message_put_string(Message *message, uint32_t number, const char *string);
void message_put_message(Message *message, uint32_t number, const Message *inner);
// As it was read.
void message_put_field(Message *message, const Field *field);
// Hands over the bytes in pieces. Returns false as soon as `write` fails.
bool message_emit(const Message *message, kiln_write_fn write, void *user);
