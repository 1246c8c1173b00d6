#include "base/digest.h"

#include <inttypes.h>
#include <stdio.h>

enum { STATE_WORDS = 8, BLOCK_WORDS = 16, BLOCK_SIZE = BLOCK_WORDS * sizeof(uint64_t), ROUNDS = 12 };
// The parameter block's first word: a depth and a fanout of 1, no key, and the digest's size.
enum { PARAMETERS = 0x01010000 | sizeof(Digest) };

static const uint64_t INITIAL[STATE_WORDS] = {0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b,
                                              0xa54ff53a5f1d36f1, 0x510e527fade682d1, 0x9b05688c2b3e6c1f,
                                              0x1f83d9abfb41bd6b, 0x5be0cd19137e2179};

// The order in which each round takes the block's words.
static const uint8_t SIGMA[][BLOCK_WORDS] = {
    {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, {14, 10, 4, 8, 9, 15, 13, 6, 1, 12, 0, 2, 11, 7, 5, 3},
    {11, 8, 12, 0, 5, 2, 15, 13, 10, 14, 3, 6, 7, 1, 9, 4}, {7, 9, 3, 1, 13, 12, 11, 14, 2, 6, 5, 10, 4, 0, 15, 8},
    {9, 0, 5, 7, 2, 4, 10, 15, 14, 1, 11, 12, 6, 8, 3, 13}, {2, 12, 6, 10, 0, 11, 8, 3, 4, 13, 7, 5, 15, 14, 1, 9},
    {12, 5, 1, 15, 14, 13, 4, 10, 0, 7, 6, 3, 9, 2, 8, 11}, {13, 11, 7, 14, 12, 1, 3, 9, 5, 0, 15, 4, 8, 6, 2, 10},
    {6, 15, 14, 9, 11, 3, 0, 8, 12, 2, 13, 7, 1, 4, 10, 5}, {10, 2, 8, 4, 7, 6, 1, 5, 15, 11, 9, 14, 3, 12, 13, 0},
};

static inline uint64_t rotate_right(uint64_t x, int bits) { return x >> bits | x << (64 - bits); }

// Mixes two words into one column of the 4x4 state or, with a `slant` of 1, into one diagonal.
static inline void mix(uint64_t v[4][4], int column, int slant, uint64_t x, uint64_t y) {
    uint64_t *a = &v[0][column], *b = &v[1][(column + slant) % 4], *c = &v[2][(column + 2 * slant) % 4],
             *d = &v[3][(column + 3 * slant) % 4];
    *a += *b + x;
    *d = rotate_right(*d ^ *a, 32);
    *c += *d;
    *b = rotate_right(*b ^ *c, 24);
    *a += *b + y;
    *d = rotate_right(*d ^ *a, 16);
    *c += *d;
    *b = rotate_right(*b ^ *c, 63);
}

static void compress(uint64_t state[STATE_WORDS], const uint64_t block[BLOCK_WORDS], size_t done, bool is_last) {
    uint64_t v[4][4];
    for (int i = 0; i < STATE_WORDS; i++) {
        v[i / 4][i % 4] = state[i];
        v[2 + i / 4][i % 4] = INITIAL[i];
    }
    v[3][0] ^= done;
    v[3][2] ^= is_last ? UINT64_MAX : 0;
#pragma GCC unroll 12
    for (int round = 0; round < ROUNDS; round++) {
        const uint8_t *order = SIGMA[round % COUNT(SIGMA)];
#pragma GCC unroll 8
        for (int i = 0; i < BLOCK_WORDS / 2; i++)
            mix(v, i % 4, i / 4, block[order[2 * i]], block[order[2 * i + 1]]);
    }
    for (int i = 0; i < STATE_WORDS; i++)
        state[i] ^= v[i / 4][i % 4] ^ v[2 + i / 4][i % 4];
}

Digest digest_bytes(const void *data, size_t size) {
    uint64_t state[STATE_WORDS];
    memcpy(state, INITIAL, sizeof state);
    state[0] ^= PARAMETERS;
    size_t done = 0;
    do {
        uint64_t block[BLOCK_WORDS] = {0};
        size_t taken = size - done < BLOCK_SIZE ? size - done : BLOCK_SIZE;
        if (taken)
            memcpy(block, (const char *)data + done, taken);
        done += taken;
        compress(state, block, done, done == size);
    } while (done < size);
    return (Digest){{state[0], state[1]}};
}

DigestText digest_text(Digest digest) {
    DigestText hex;
    (void)snprintf(hex.text, sizeof hex.text, "%016" PRIx64 "%016" PRIx64, __builtin_bswap64(digest.words[0]),
                   __builtin_bswap64(digest.words[1]));
    return hex;
}
