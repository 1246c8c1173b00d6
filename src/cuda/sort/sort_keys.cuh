// What the sorting kernels order: unsigned keys, the smallest first, whatever the elements' type and the direction.
//
// The prelude gives: Bits, an unsigned type of the elements' size; Key, which is u32 or u64; IS_FLOAT, IS_SIGNED,
// INFINITY_BITS and DESCENDING; and the sizes ROWS, LENGTH and WANTED.
#pragma once

constexpr int DIGIT_BITS = 8, RADIX = 1 << DIGIT_BITS, KEY_DIGITS = sizeof(Bits);
constexpr Key LAST_KEY = (Bits) ~(Bits)0, SIGN = LAST_KEY / 2 + 1;

DEVICE Key key_of(Bits bits) {
    Key key = IS_SIGNED ? bits ^ SIGN : bits;
    if (IS_FLOAT) {
        const Key magnitude = bits & (SIGN - 1);
        key = bits & SIGN ? SIGN - magnitude : SIGN + magnitude;
        key = magnitude > (Key)INFINITY_BITS ? LAST_KEY : key;
    }
    return DESCENDING ? key ^ LAST_KEY : key;
}

template <typename T> DEVICE u32 digit_of(T key, int shift) { return (u32)(key >> shift) & (RADIX - 1); }

DEVICE const Bits *input_row(const Args &args, i64 row) { return (const Bits *)args.ports[0] + row * LENGTH; }

// A key and where it came from. No two in a row are equal, so any way of sorting them is stable.
struct alignas(2 * sizeof(Key)) Entry {
    u32 position;
    Key key;
};

DEVICE Entry padding_entry() { return {~0u, LAST_KEY}; }

DEVICE Entry input_entry(const Args &args, i64 row, u32 position) {
    return position < (u32)LENGTH ? Entry{position, key_of(input_row(args, row)[position])} : padding_entry();
}

DEVICE bool operator<(const Entry &a, const Entry &b) {
    if constexpr (sizeof(Key) == 4)
        return ((u64)a.key << 32 | a.position) < ((u64)b.key << 32 | b.position);
    else
        return a.key < b.key || (a.key == b.key && a.position < b.position);
}

DEVICE void write_result(const Args &args, i64 row, u32 place, Entry entry) {
    const Key key = DESCENDING ? entry.key ^ LAST_KEY : entry.key;
    Bits bits = IS_SIGNED ? key ^ SIGN : key;
    if (IS_FLOAT) {
        bits = key > SIGN ? key - SIGN : (SIGN - key) | SIGN;
        if (key == SIGN || key == LAST_KEY) // a key forgets the sign of a zero and the payload of a NaN
            bits = input_row(args, row)[entry.position];
    }
    ((Bits *)args.ports[1])[row * WANTED + place] = bits;
    ((i64 *)args.ports[2])[row * WANTED + place] = entry.position;
}

// The sum over this lane and those before it.
template <typename T> DEVICE T warp_running_sum(T value) {
    UNROLLED_FOR (int distance = 1; distance < 32; distance *= 2) {
        const T other = __shfl_up_sync(~0u, value, distance);
        if (threadIdx.x % 32 >= distance)
            value += other;
    }
    return value;
}
