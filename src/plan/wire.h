// The encoding of saved data: 64-bit little-endian words, and byte strings that their length precedes.
#pragma once

#include "base/text.h"

void wire_put_word(Text *out, uint64_t word);
void wire_put_double(Text *out, double value);
void wire_put_bytes(Text *out, Bytes bytes);
void wire_put_string(Text *out, const char *string);
static inline Bytes wire_bytes_of(const Text *text) { return (Bytes){text->data, text->size}; }

// Each takes its value from the front of `in`, and fails with KILN_BAD_ENGINE if that is malformed.
uint64_t wire_word(Bytes *in);
double wire_double(Bytes *in);
Bytes wire_bytes(Bytes *in);
const char *wire_string(Bytes *in);
_Noreturn void wire_fail(const char *problem);
