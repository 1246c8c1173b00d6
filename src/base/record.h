// The encoding of saved data: 64-bit little-endian words, and byte strings that their length precedes.
#pragma once

#include "base/text.h"

void record_put_word(Text *out, uint64_t word);
void record_put_double(Text *out, double value);
void record_put_bytes(Text *out, Bytes bytes);
void record_put_string(Text *out, const char *string);
static inline Bytes record_bytes_of(const Text *text) { return (Bytes){text->data, text->size}; }

// Each takes its value from the front of `in`, and fails with KILN_BAD_ENGINE if that is malformed.
uint64_t record_word(Bytes *in);
double record_double(Bytes *in);
Bytes record_bytes(Bytes *in);
const char *record_string(Bytes *in);
_Noreturn void record_fail(const char *problem);
