// How operands of the tensor cores lie in shared memory.
#pragma once

// Operand types that exist only for the tensor cores: float32 of which they read 19 bits, float32 that is split
// into terms (see primitives/split_float.cuh), and 8-bit floats.
struct SplitFloat {
    float value;
};
struct Tf32 {
    u32 bits;
};
struct E4m3 {
    u8 bits;
};

template <typename A, typename B> constexpr bool is_type = false;
template <typename A> constexpr bool is_type<A, A> = true;

// Where byte `offset` of a tile is kept, if its rows have ROW_BYTES (16, 32, 64 or 128) and it is aligned to 8 rows.
// This is TMA's swizzle of that width, and it lets ldmatrix read 8 rows without bank conflicts.
template <int ROW_BYTES> DEVICE u32 swizzle(u32 offset) { return offset ^ (offset >> 7 & (ROW_BYTES / 16 - 1)) << 4; }

// Describes such a tile to wgmma. Adding bytes / 16 to the result moves on by that many bytes, also within a row.
//
// Normally a row runs along the depth, and `group_bytes` lie from one group of 8 rows to the next. In a transposed
// operand a row is one depth, and `panel_bytes` lie between tiles that hold successive runs of ROW_BYTES of columns.
// With ROW_BYTES of 16 there is no swizzle, and `panel_bytes` lie between the two halves of an instruction's depth.
template <int ROW_BYTES>
DEVICE u64 tile_descriptor(u32 address, u32 panel_bytes = 16, u32 group_bytes = 8 * ROW_BYTES) {
    constexpr u64 MODE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : ROW_BYTES == 32 ? 3 : 0;
    return ((address & 0x3ffff) >> 4 | panel_bytes >> 4 << 16) | (u64)(group_bytes >> 4) << 32 | MODE << 62;
}
