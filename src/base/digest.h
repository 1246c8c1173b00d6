// BLAKE2b of 128 bits (RFC 7693): what stands for a thing where the thing itself is not at hand to be compared.
#pragma once

#include "base/common.h"

typedef struct {
    uint64_t words[2];
} Digest;

Digest digest_bytes(const void *data, size_t size);
static inline bool digest_same(Digest a, Digest b) { return a.words[0] == b.words[0] && a.words[1] == b.words[1]; }

typedef struct {
    char text[2 * sizeof(Digest) + 1];
} DigestText;

// In hexadecimal. Pass digest_text(digest).text straight to the call that prints it.
DigestText digest_text(Digest digest);
