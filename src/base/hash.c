#include "base/hash.h"

enum { LANES = 4, WORD = sizeof(uint64_t), STRIPE = LANES * WORD };

// Each step is a bijection of the lane, so damage to a single word always changes it.
static uint64_t absorb(uint64_t lane, uint64_t word) {
    uint64_t mixed = (lane ^ word) * 0x9e3779b97f4a7c15U;
    return mixed ^ (mixed >> 29);
}

uint64_t hash_bytes(uint64_t seed, const void *data, size_t size) {
    const char *bytes = data;
    uint64_t hash = hash_word(seed, size);
    if (size >= STRIPE) {
        // Independent lanes keep the multiplier busy, which lets this run at the speed of memory.
        uint64_t lanes[LANES] = {hash, hash + 1, hash + 2, hash + 3};
        for (; size >= STRIPE; bytes += STRIPE, size -= STRIPE) {
#pragma GCC unroll 4
            for (size_t i = 0; i < LANES; i++) {
                uint64_t word;
                memcpy(&word, bytes + i * WORD, WORD);
                lanes[i] = absorb(lanes[i], word);
            }
        }
        for (int i = 0; i < LANES; i++)
            hash = hash_word(hash, lanes[i]);
    }
    while (size) {
        size_t taken = size < WORD ? size : WORD;
        uint64_t word = 0;
        memcpy(&word, bytes, taken);
        hash = hash_word(hash, word);
        bytes += taken;
        size -= taken;
    }
    return hash;
}
