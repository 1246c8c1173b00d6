// The block routines: see BLOCK_ROUTINES.
#pragma once

#include "cpu/simd/math.h"

enum { MAX_OPERANDS = 3 };
// Independent vectors hide the latency of each step.
enum { CHAINS = 4 };

// Narrow elements travel in a vector's first bytes.
typedef Floats (*Operation)(Floats a, Floats b, Floats c);

INLINE Floats load_exactly(const void *from, int bytes) {
    if (bytes == VECTOR_BYTES)
        return load(from);
    if (LANES > 4)
        return load_bytes(from, bytes);
    Floats x = {0};
    memcpy(&x, from, (size_t)bytes);
    return x;
}

INLINE Floats repeat_element(const void *from, int size) {
    if (size == sizeof(float)) {
        float x;
        memcpy(&x, from, sizeof x);
        return splat(x);
    }
    uint64_t bits = 0;
    memcpy(&bits, from, (size_t)size);
    UNROLLED_FOR (int filled = size; filled < (int)sizeof bits; filled *= 2)
        bits |= bits << (8 * filled);
    return (Floats)((LongWords){0} + bits);
}

// A map at work on some rows. `sizes` has the element size of each block, and then zeros.
typedef struct {
    Operation operation;
    const int *sizes;
    int lanes;
    StridedBlock blocks[MAX_OPERANDS + 1]; // an operand that is the same all along a row is read from `copies`
    Floats (*copies)[CHAINS];
} MapRows;

// Some vectors that lie one below another, or else side by side. Each has `columns` elements.
INLINE void map_vectors(const MapRows *map, int64_t column, int count, bool are_stacked, int64_t columns) {
    char *at[MAX_OPERANDS + 1] = {0};
    ptrdiff_t gaps[MAX_OPERANDS + 1] = {0};
    UNROLLED_FOR (int i = 0; i <= MAX_OPERANDS; i++) {
        at[i] = map->blocks[i].data + column * (i ? map->blocks[i].column_step : map->sizes[0]);
        gaps[i] = are_stacked ? map->blocks[i].row_step : map->lanes * map->sizes[i];
    }
    Floats results[CHAINS];
    UNROLLED_FOR (int vector = 0; vector < count; vector++) {
        Floats x[MAX_OPERANDS + 1] = {0};
        UNROLLED_FOR (int i = 1; i <= MAX_OPERANDS; i++) {
            if (map->sizes[i])
                x[i] = columns == map->lanes ? load_exactly(at[i] + vector * gaps[i], map->lanes * map->sizes[i])
                                             : load_bytes(at[i] + vector * gaps[i], columns * map->sizes[i]);
        }
        results[vector] = map->operation(x[1], x[2], x[3]);
    }
    UNROLLED_FOR (int vector = 0; vector < count; vector++) {
        if (columns == map->lanes)
            memcpy(at[0] + vector * gaps[0], &results[vector], (size_t)map->lanes * (size_t)map->sizes[0]);
        else
            store_bytes(at[0] + vector * gaps[0], results[vector], columns * map->sizes[0]);
    }
}

// One row, or CHAINS of them.
INLINE void map_rows(MapRows *map, const StridedBlock *blocks, int64_t row, int rows, int64_t columns) {
    UNROLLED_FOR (int i = 0; i <= MAX_OPERANDS; i++) {
        if (!map->sizes[i])
            continue;
        StridedBlock block = blocks[i];
        block.data += row * block.row_step;
        if (i && !block.column_step) {
            UNROLLED_FOR (int copy = 0; copy < CHAINS; copy++)
                map->copies[i - 1][copy] = repeat_element(block.data + copy % rows * block.row_step, map->sizes[i]);
            block = (StridedBlock){(char *)map->copies[i - 1], VECTOR_BYTES};
        }
        map->blocks[i] = block;
    }
    int64_t column = 0;
    for (; rows == 1 && column + CHAINS * map->lanes <= columns; column += CHAINS * map->lanes)
        map_vectors(map, column, CHAINS, false, map->lanes);
    PRAGMA(GCC unroll 1)
    for (; column + map->lanes <= columns; column += map->lanes)
        map_vectors(map, column, rows, true, map->lanes);
    if (column < columns)
        map_vectors(map, column, rows, true, (columns - column) & (map->lanes - 1));
}

INLINE void map_blocks(const StridedBlock *blocks, int64_t rows, int64_t columns, Operation operation,
                       const int *sizes) {
    // Rows up to this long go several at a time, since starting one costs as much as a few vectors.
    enum { SHORT_ROW = 16 * LANES };
    Floats copies[MAX_OPERANDS][CHAINS];
    MapRows map = {operation, sizes, sizes[0] == sizeof(int64_t) ? LANES / 2 : LANES, .copies = copies};
    int64_t row = 0;
    for (; sizes[0] == sizeof(float) && columns < SHORT_ROW && row + CHAINS <= rows; row += CHAINS)
        map_rows(&map, blocks, row, CHAINS, columns);
    for (; row < rows; row++)
        map_rows(&map, blocks, row, 1, columns);
}

// After the expression in a, b and c come the element sizes of the result and of each operand.
#define MAP_ROUTINE(name, expression, ...)                                                               \
    INLINE Floats operation_##name(Floats a, Floats b, Floats c) {                                       \
        (void)b, (void)c;                                                                                \
        return (Floats)(expression);                                                                     \
    }                                                                                                    \
    static void block_##name(const StridedBlock *blocks, int64_t rows, int64_t columns) {                \
        map_blocks(blocks, rows, columns, operation_##name, (const int[MAX_OPERANDS + 1]){__VA_ARGS__}); \
    }

INLINE Shorts first_shorts(Floats x) {
    Shorts shorts;
    memcpy(&shorts, &x, sizeof shorts);
    return shorts;
}

INLINE Floats as_first_shorts(Shorts shorts) {
    Floats x = {0};
    memcpy(&x, &shorts, sizeof shorts);
    return x;
}

INLINE Shorts narrow_bfloats(Floats x) {
    Words bits = (Words)x;
    Words rounded = bits + (UINT16_MAX >> 1) + ((bits >> BFLOAT_SHIFT) & 1);
    bits = (Words)choose(equal(x, x), (Floats)rounded, splat(NAN));
    return __builtin_convertvector(bits >> BFLOAT_SHIFT, Shorts);
}

// E4M3FN: a sign, four bits of exponent and three of mantissa. All ones is NaN, and so is whatever is too large.
enum {
    FLOAT8_SIGN = 0x80,
    FLOAT8_NAN = 0x7f,
    FLOAT8_DROPPED = FLOAT_FRACTION_BITS - 3,
    FLOAT8_REBIAS = (FLOAT_BIAS - 7) << 3,
    FLOAT8_SIGN_SHIFT = 24
};
static const float FLOAT8_SMALLEST_NORMAL = 0x1p-6F;
static const float FLOAT8_SMALLEST = 0x1p-9F;

INLINE Floats widen_float8(Words bits) {
    Words code = bits & FLOAT8_NAN;
    Floats number = ints_to_floats((Ints)code);
    Floats subnormal = number * FLOAT8_SMALLEST;
    Floats size = choose(less(subnormal, splat(FLOAT8_SMALLEST_NORMAL)), subnormal,
                         (Floats)((code + FLOAT8_REBIAS) << FLOAT8_DROPPED));
    return (Floats)((Words)choose(equal(number, splat(FLOAT8_NAN)), splat(NAN), size) | (bits & FLOAT8_SIGN)
                                                                                            << FLOAT8_SIGN_SHIFT);
}

INLINE Floats narrow_float8(Floats x) {
    const Floats rounds_to_nan = splat(480);
    Floats size = choose(less(vector_abs(x), rounds_to_nan), vector_abs(x), rounds_to_nan);
    Words bits = (Words)size;
    Words normal =
        ((bits + ((1U << (FLOAT8_DROPPED - 1)) - 1) + (bits >> FLOAT8_DROPPED & 1)) >> FLOAT8_DROPPED) - FLOAT8_REBIAS;
    Ints subnormal = floats_to_ints(nearest_whole(size, 1 / FLOAT8_SMALLEST));
    Words code = (Words)choose(less(size, splat(FLOAT8_SMALLEST_NORMAL)), (Floats)subnormal, (Floats)normal);
    return narrow_bytes((Ints)(code | ((Words)x >> FLOAT8_SIGN_SHIFT & FLOAT8_SIGN)));
}

INLINE Floats mask_to_bytes(Mask mask) { return narrow_bytes((Ints)choose(mask, (Floats)((Ints){0} + 1), splat(0))); }

// The low byte of the value as a saturated 64-bit integer. Floats beyond 32 bits are multiples of 256.
INLINE Floats truncate_to_bytes(Floats x) {
    Floats beyond = choose(less_equal(splat(0x1p63F), x), splat(-1), splat(0));
    return narrow_bytes(floats_to_ints(choose(less(vector_abs(x), splat(0x1p31F)), x, beyond)));
}

// The low 32 bits of the value as a saturated 64-bit integer.
INLINE Ints truncate_to_ints(Floats x) {
    Floats wrapped = x - round_even(x * 0x1p-32F) * 0x1p32F;
    wrapped = choose(less(wrapped, splat(0x1p31F)), wrapped, splat(-0x1p31F));
    Floats beyond = choose(less_equal(splat(0x1p63F), x), splat(-1), splat(0));
    return floats_to_ints(choose(less(vector_abs(x), splat(0x1p63F)), wrapped, beyond));
}

INLINE Longs choose_longs(Longs mask, Floats a, Floats b) { return (mask & (Longs)a) | (~mask & (Longs)b); }

MAP_ROUTINE(copy, a, 4, 4)
MAP_ROUTINE(neg, -a, 4, 4)
MAP_ROUTINE(abs, vector_abs(a), 4, 4)
MAP_ROUTINE(floor, round_down(a), 4, 4)
MAP_ROUTINE(round, round_even(a), 4, 4)
MAP_ROUTINE(sqrt, square_root(a), 4, 4)
MAP_ROUTINE(rsqrt, 1 / square_root(a), 4, 4)
MAP_ROUTINE(exp, vector_exp(a), 4, 4)
MAP_ROUTINE(log, vector_log(a), 4, 4)
MAP_ROUTINE(tanh, vector_tanh(a), 4, 4)
MAP_ROUTINE(erf, vector_erf(a), 4, 4)
MAP_ROUTINE(sigmoid, vector_sigmoid(a), 4, 4)
MAP_ROUTINE(silu, vector_silu(a), 4, 4)
MAP_ROUTINE(gelu, vector_gelu(a), 4, 4)
MAP_ROUTINE(gelu_tanh, vector_gelu_tanh(a), 4, 4)
MAP_ROUTINE(gelu_scaled, vector_gelu(a) * b * c, 4, 4, 4, 4)
MAP_ROUTINE(gelu_tanh_scaled, vector_gelu_tanh(a) * b * c, 4, 4, 4, 4)
MAP_ROUTINE(add, a + b, 4, 4, 4)
MAP_ROUTINE(sub, a - b, 4, 4, 4)
MAP_ROUTINE(mul, (a) * (b), 4, 4, 4)
MAP_ROUTINE(mul_add, pinned(a *b) + c, 4, 4, 4, 4)
MAP_ROUTINE(div, a / b, 4, 4, 4)
MAP_ROUTINE(min, vector_min(a, b), 4, 4, 4)
MAP_ROUTINE(max, vector_max(a, b), 4, 4, 4)
MAP_ROUTINE(clamp, at_most(c, at_least(b, a)), 4, 4, 4, 4)
MAP_ROUTINE(hard_swish, clamp(multiply_add(a, b, c), 0, 1) * a, 4, 4, 4, 4)
MAP_ROUTINE(equal, mask_to_bytes(equal(a, b)), 1, 4, 4)
MAP_ROUTINE(less, mask_to_bytes(less(a, b)), 1, 4, 4)
MAP_ROUTINE(less_equal, mask_to_bytes(less_equal(a, b)), 1, 4, 4)
MAP_ROUTINE(select, choose(equal(ints_to_floats(widen_unsigned(a)), splat(0)), c, b), 4, 1, 4, 4)
MAP_ROUTINE(from_float16, widen_halves(first_shorts(a)), 4, 2)
MAP_ROUTINE(to_float16, as_first_shorts(narrow_halves(a)), 2, 4)
MAP_ROUTINE(from_bfloat16, widen_bfloats(first_shorts(a)), 4, 2)
MAP_ROUTINE(to_bfloat16, as_first_shorts(narrow_bfloats(a)), 2, 4)
MAP_ROUTINE(pair_shorts, widen_shorts(first_shorts(a)) | widen_shorts(first_shorts(b)) << BFLOAT_SHIFT, 4, 2, 2)
MAP_ROUTINE(from_float8, widen_float8((Words)widen_unsigned(a)), 4, 1)
MAP_ROUTINE(to_float8, narrow_float8(a), 1, 4)
MAP_ROUTINE(from_int8, ints_to_floats(widen_signed(a)), 4, 1)
MAP_ROUTINE(from_uint8, ints_to_floats(widen_unsigned(a)), 4, 1)
MAP_ROUTINE(to_byte, truncate_to_bytes(a), 1, 4)
MAP_ROUTINE(from_int32, ints_to_floats((Ints)a), 4, 4)
MAP_ROUTINE(to_int32, truncate_to_ints(a), 4, 4)
MAP_ROUTINE(add_int32, (Words)a + (Words)b, 4, 4, 4)
MAP_ROUTINE(sub_int32, (Words)a - (Words)b, 4, 4, 4)
MAP_ROUTINE(mul_int32, ((Words)a) * ((Words)b), 4, 4, 4)
MAP_ROUTINE(index_multiply_add, ((LongWords)a) * ((LongWords)b) + (LongWords)c, 8, 8, 8, 8)
MAP_ROUTINE(index_min, choose_longs((Longs)a < (Longs)b, a, b), 8, 8, 8)
MAP_ROUTINE(index_max, choose_longs((Longs)a < (Longs)b, b, a), 8, 8, 8)
MAP_ROUTINE(index_negative, ((Longs)a < 0) & 1, 8, 8)
MAP_ROUTINE(index_zero, ((Longs)a == 0) & 1, 8, 8)

static int64_t divide_down(int64_t a, int64_t b) {
    if (b == 0 || b == -1)
        return (int64_t)((uint64_t)a * (uint64_t)b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// Nearly every division is of coordinates below 2^31 by one size, which a multiplication and a shift do exactly.
static bool divide_small(char *to, const char *from, int64_t divisor, int64_t count) {
    enum { SMALL_BITS = 31 };
    const int64_t bytes = count * (int64_t)sizeof(int64_t);
    LongWords seen = {(uint64_t)divisor};
    for (int64_t at = 0; at < bytes; at += VECTOR_BYTES)
        seen |= (LongWords)load_up_to((const float *)(from + at), (bytes - at) / 4);
    uint64_t any = 0;
    for (int lane = 0; lane < LANES / 2; lane++)
        any |= seen[lane];
    if (any >> SMALL_BITS || !divisor)
        return false;
    int shift = SMALL_BITS + 63 - __builtin_clzll(2 * (uint64_t)divisor - 1);
    uint64_t multiplier = (UINT64_C(1) << shift) / (uint64_t)divisor + 1;
    for (int64_t at = 0; at < bytes; at += VECTOR_BYTES) {
        LongWords x = (LongWords)load_up_to((const float *)(from + at), (bytes - at) / 4);
        store_up_to((float *)(to + at), (Floats)(x * multiplier >> shift), (bytes - at) / 4);
    }
    return true;
}

static void block_index_div(const StridedBlock *blocks, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++) {
        int64_t *to = (int64_t *)(blocks[0].data + row * blocks[0].row_step);
        const char *a = blocks[1].data + row * blocks[1].row_step;
        const char *b = blocks[2].data + row * blocks[2].row_step;
        if (blocks[1].column_step && !blocks[2].column_step &&
            divide_small((char *)to, a, *(const int64_t *)b, columns))
            continue;
        for (int64_t i = 0; i < columns; i++)
            to[i] = divide_down(*(const int64_t *)(a + i * blocks[1].column_step),
                                *(const int64_t *)(b + i * blocks[2].column_step));
    }
}

// ---- Reductions ----

INLINE void fold_across(const StridedBlock *blocks, int64_t rows, int64_t columns, Floats (*combine)(Floats, Floats),
                        float identity) {
    for (int64_t row = 0; row < rows; row++) {
        const float *from = (const float *)(blocks[1].data + row * blocks[1].row_step);
        float *to = (float *)(blocks[0].data + row * blocks[0].row_step);
        Floats sums[CHAINS];
        UNROLLED_FOR (int i = 0; i < CHAINS; i++)
            sums[i] = splat(identity);
        int64_t at = 0;
        for (; at + CHAINS * LANES <= columns; at += CHAINS * LANES) {
            UNROLLED_FOR (int i = 0; i < CHAINS; i++)
                sums[i] = combine(load(from + at + i * LANES), sums[i]);
        }
        for (; at + LANES <= columns; at += LANES)
            sums[0] = combine(sums[0], load(from + at));
        if (at < columns)
            sums[1] = combine(sums[1], load_filled(from + at, columns - at, identity));
        Floats sum = combine(combine(sums[0], sums[1]), combine(sums[2], sums[3]));
        *to = combine(splat(*to), splat(combine_lanes(sum, combine)))[0];
    }
}

// Folds some vectors of `lanes` columns. If they are few, the rows take turns at several sums for each.
INLINE void fold_columns(float *to, Rows from, int64_t rows, int vectors, int64_t lanes,
                         Floats (*combine)(Floats, Floats), float identity) {
    const int turns = CHAINS / vectors;
    Floats sums[CHAINS];
    UNROLLED_FOR (int i = 0; i < CHAINS; i++)
        sums[i] = splat(identity);
    for (int64_t row = 0; row < rows; row += turns) {
        UNROLLED_FOR (int i = 0; i < CHAINS; i++) {
            const float *terms = (const float *)(from.data + (row + i / vectors) * from.step) + i % vectors * LANES;
            if (row + i / vectors < rows)
                sums[i] = combine(load_up_to(terms, lanes), sums[i]);
        }
    }
    UNROLLED_FOR (int i = vectors; i < CHAINS; i++)
        sums[i % vectors] = combine(sums[i % vectors], sums[i]);
    UNROLLED_FOR (int i = 0; i < vectors; i++)
        store_up_to(to + i * LANES, combine(load_up_to(to + i * LANES, lanes), sums[i]), lanes);
}

INLINE void fold_down(const StridedBlock *blocks, int64_t rows, int64_t columns, Floats (*combine)(Floats, Floats),
                      float identity) {
    const Rows from = {blocks[1].data, blocks[1].row_step};
    float *to = (float *)blocks[0].data;
    int64_t at = 0;
    for (; at + CHAINS * LANES <= columns; at += CHAINS * LANES)
        fold_columns(to + at, rows_at(from, 0, at), rows, CHAINS, LANES, combine, identity);
    for (; at < columns; at += LANES)
        fold_columns(to + at, rows_at(from, 0, at), rows, 1, columns - at, combine, identity);
}

#define FOLD_ROUTINES(name, combine, identity)                                                     \
    static void block_##name##_across(const StridedBlock *blocks, int64_t rows, int64_t columns) { \
        fold_across(blocks, rows, columns, combine, identity);                                     \
    }                                                                                              \
    static void block_##name##_down(const StridedBlock *blocks, int64_t rows, int64_t columns) {   \
        fold_down(blocks, rows, columns, combine, identity);                                       \
    }

FOLD_ROUTINES(sum, vector_add, 0)
FOLD_ROUTINES(min, vector_min, INFINITY)
FOLD_ROUTINES(max, vector_max, -INFINITY)

// Transposes to dense rows of a few columns, such as an image's colours. Returns how many rows it has done.
INLINE int64_t interleave_columns(char *to, StridedBlock from, int64_t rows, int columns) {
    int64_t row = 0;
    for (; row + LANES <= rows; row += LANES, to += columns * VECTOR_BYTES) {
        Floats x[4];
        UNROLLED_FOR (int i = 0; i < columns; i++)
            x[i] = load(from.data + row * WORD + i * from.column_step);
        UNROLLED_FOR (int vector = 0; vector < columns; vector++) {
            const Ints elements = floats_to_ints(lane_numbers()) + vector * LANES;
            Floats y = permute(x[0], elements / columns);
            UNROLLED_FOR (int i = 1; i < columns; i++)
                y = choose(equal(ints_to_floats(elements % columns), splat((float)i)),
                           permute(x[i], elements / columns), y);
            store(to + vector * VECTOR_BYTES, y);
        }
    }
    return row;
}

static void block_transpose(const StridedBlock *blocks, int64_t rows, int64_t columns) {
    const StridedBlock to = blocks[0];
    const StridedBlock from = blocks[1];
    const bool is_dense = to.row_step == columns * WORD;
    const int64_t first_row = !is_dense      ? 0
                              : columns == 2 ? interleave_columns(to.data, from, rows, 2)
                              : columns == 3 ? interleave_columns(to.data, from, rows, 3)
                              : columns == 4 ? interleave_columns(to.data, from, rows, 4)
                                             : 0;
    for (int64_t column = 0; column < columns; column += LANES) {
        for (int64_t row = first_row; row < rows; row += LANES) {
            const char *source = from.data + row * 4 + column * from.column_step;
            char *target = to.data + row * to.row_step + column * 4;
            Floats square[LANES];
            UNROLLED_FOR (int i = 0; i < LANES; i++) {
                square[i] = column + i < columns
                                ? load_up_to((const float *)(source + i * from.column_step), rows - row)
                                : splat(0);
            }
            transpose_square(square);
            UNROLLED_FOR (int i = 0; i < LANES; i++) {
                if (row + i < rows)
                    store_up_to((float *)(target + i * to.row_step), square[i], columns - column);
            }
        }
    }
}

INLINE void pick_down(Rows to, Rows from, int64_t rows, const ColumnPick *pick, bool is_whole, int64_t columns) {
    const Ints lanes = widen_signed(load_exactly(pick->lanes, LANES));
    const Mask stays = less(ints_to_floats(lanes), splat(0));
    const int64_t span = pick->span;
    char *target = rows_at(to, 0, pick->column).data;
    const char *source = from.data + pick->source * WORD;
    for (int64_t row = 0; row < rows; row++, target += to.step, source += from.step) {
        const Floats x = permute(load_up_to((const float *)source, span), lanes & (LANES - 1));
        store_up_to((float *)target, is_whole ? x : choose(stays, load_up_to((float *)target, columns), x), columns);
    }
}

static void pick_columns(Rows to, Rows from, int64_t rows, const ColumnPick *picks, int64_t count) {
    for (const ColumnPick *pick = picks; pick < picks + count; pick++) {
        if (pick->columns < LANES)
            pick_down(to, from, rows, pick, false, pick->columns & (LANES - 1));
        else if (pick->is_whole)
            pick_down(to, from, rows, pick, true, LANES);
        else
            pick_down(to, from, rows, pick, false, LANES);
    }
}

static int64_t count_within(const float *values, int64_t count, float low, float high) {
    enum { ALL_LANES = (1 << LANES) - 1, PREFETCH_DISTANCE = 1024 };
    for (int64_t at = 0; at < count; at += LANES) {
        __builtin_prefetch(values + at + PREFETCH_DISTANCE);
        Floats x = load_up_to(values + at, count - at);
        unsigned within = mask_bits(equal(clamp(x, low, high), x));
        if (within != ALL_LANES)
            return min_i64(count, at + __builtin_ctz(~within));
    }
    return count;
}
