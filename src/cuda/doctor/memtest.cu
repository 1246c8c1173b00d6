// One sweep of the memory test: checks the pattern that the last sweep left, and writes the next.
#include "prelude.cuh" // THREADS, PAIRS_PER_THREAD and MAX_FINDINGS
#include "primitives/common.cuh"

// A word is `fixed`, XOR its own address, XOR a hash of that address and `seed`. The last two may be masked out.
struct Pattern {
    u64 fixed, address_mask, seed;
};

struct MemoryFindings {
    u64 n_bad_reads;
    u32 n_listed;
    struct {
        u64 address, bits;
    } listed[MAX_FINDINGS];
};

typedef Vector<u64, 2> Pair;

DEVICE u64 word_at(const Pattern &pattern, u64 address) {
    u64 word = pattern.fixed ^ (address & pattern.address_mask);
    if (pattern.seed) {
        const u64 mixed = (address ^ pattern.seed) * 0x9e3779b97f4a7c15ULL;
        word ^= (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93ULL;
    }
    return word;
}

KERNEL(THREADS)
sweep(Pair *data, i64 n_pairs, Pattern expected, Pattern next, int checks, int descends, MemoryFindings *findings) {
    const i64 block = descends ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const i64 first = block * (THREADS * PAIRS_PER_THREAD) + threadIdx.x;
    Pair found[PAIRS_PER_THREAD] = {};
    UNROLLED_FOR (int i = 0; i < PAIRS_PER_THREAD; i++) {
        if (checks && first + i * THREADS < n_pairs)
            found[i] = data[first + i * THREADS];
    }
    UNROLLED_FOR (int i = 0; i < PAIRS_PER_THREAD; i++) {
        if (first + i * THREADS >= n_pairs)
            break;
        Pair *place = &data[first + i * THREADS], written;
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            const u64 address = (u64)&place->at[half];
            const u64 wrong_bits = found[i].at[half] ^ word_at(expected, address);
            written.at[half] = word_at(next, address);
            if (checks && wrong_bits && atomicAdd(&findings->n_bad_reads, 1ULL) < MAX_FINDINGS)
                findings->listed[atomicAdd(&findings->n_listed, 1U)] = {address, wrong_bits};
        }
        *place = written;
    }
}
