// The protobuf wire format of ONNX's files. Nothing is copied, and no read leaves the bytes that were given.
#pragma once

#include "base/common.h"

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
