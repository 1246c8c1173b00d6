// The twin of cuda/ptx/streaming.cuh.
#pragma once

typedef Vector<u32, 4> Bytes16;

DEVICE Bytes16 load_once(const void *from, bool is_wanted = true) {
    if (!is_wanted)
        return {};
    require_aligned("the address of a 16-byte load", (u64)from, 16);
    return *(const Bytes16 *)from;
}

DEVICE u32 mask_and_set(u32 word, u32 mask, u32 bits) { return (word & mask) | bits; }

DEVICE u32 multiply_add_halves(u32 a, u32 b, u32 c) {
    return floats_to_halves(half_to_float(a) * half_to_float(b) + half_to_float(c),
                            half_to_float(a >> 16) * half_to_float(b >> 16) + half_to_float(c >> 16));
}

DEVICE u32 multiply_halves(u32 a, u32 b) { return multiply_add_halves(a, b, 0x80008000); }
