// The routines for narrow weights that every instruction set has: those that take the activations as floats, and
// those that ready the activations.
#pragma once

#include "cpu/simd/weight_tiles.h"

// A tile of one or two rows has too few sums to hide their latency, so each is kept in several parts.
INLINE int parts_of_sum(int rows) { return WEIGHT_TILE_ROWS / rows; }

INLINE Floats sum_of_parts(WeightTile parts, int rows, int row, int vector) {
    Floats sum = parts[row * parts_of_sum(rows)][vector];
    UNROLLED_FOR (int part = 1; part < parts_of_sum(rows); part++)
        sum += parts[row * parts_of_sum(rows) + part][vector];
    return sum;
}

// Adds one word of depth, which is number `number` of some that are taken together.
INLINE void add_word(WeightTile parts, const Floats *columns, Rows left, int rows, int number) {
    UNROLLED_FOR (int row = 0; row < rows; row++) {
        const Floats x = splat_word(left.data + row * left.step + number * WORD);
        Floats *sums = parts[row * parts_of_sum(rows) + number % parts_of_sum(rows)];
        UNROLLED_FOR (int i = 0; i < PANEL_VECTORS; i++)
            sums[i] = pinned(multiply_add(x, columns[i], sums[i]));
    }
}

// ---- Floats ----

INLINE void add_float_words(WeightTile parts, const char *values, Rows left, int rows, DType dtype, int count) {
    const int size = size_of_float(dtype);
    prefetch_bytes(values + FLOATS_AHEAD, count * PANEL_WIDTH * size);
    UNROLLED_FOR (int number = 0; number < count; number++) {
        Floats columns[PANEL_VECTORS];
        UNROLLED_FOR (int i = 0; i < PANEL_VECTORS; i++)
            columns[i] = load_widened(values + (number * PANEL_WIDTH + i * LANES) * size, dtype);
        add_word(parts, columns, left, rows, number);
    }
}

INLINE void float_tile(const WeightPanels *weights, int64_t panel, Rows left, WeightTile sums, int rows, DType dtype) {
    enum { TOGETHER = 4 };
    const char *values = panel_of(&weights->values, panel);
    const int64_t step = PANEL_WIDTH * weights->values.unit;
    WeightTile parts;
    clear_tile(parts, WEIGHT_TILE_ROWS);
    int64_t at = 0;
    for (; at + TOGETHER <= weights->depth; at += TOGETHER)
        add_float_words(parts, values + at * step, rows_at(left, 0, at), rows, dtype, TOGETHER);
    for (; at < weights->depth; at++)
        add_float_words(parts, values + at * step, rows_at(left, 0, at), rows, dtype, 1);
    UNROLLED_FOR (int row = 0; row < rows; row++) {
        UNROLLED_FOR (int i = 0; i < PANEL_VECTORS; i++)
            sums[row][i] = sum_of_parts(parts, rows, row, i);
    }
}

WEIGHT_ROUTINE(multiply_float32, float_tile, KILN_FLOAT32)
WEIGHT_ROUTINE(multiply_float16, float_tile, KILN_FLOAT16)
WEIGHT_ROUTINE(multiply_bfloat16, float_tile, KILN_BFLOAT16)

static void multiply_by_floats(const WeightGemm *gemm) {
    const DType dtype = gemm->weights->values.dtype;
    (dtype == KILN_FLOAT32 ? multiply_float32 : dtype == KILN_FLOAT16 ? multiply_float16 : multiply_bfloat16)(gemm);
}

// ---- Codes, by activations as floats ----
//
// A code is masked where it lies in its half of a word, and never shifted down. Each activation is staged times a power
// of two that makes every product 2^(16 - bits) times too large.

enum { HALF_WORD_BITS = WORD_BITS / 2 };

INLINE void code_tile(const WeightPanels *weights, int64_t panel, Rows left, WeightTile sums, int rows, int bits) {
    const int per_word = WORD_BITS / bits;
    const Floats shrink = splat(1.0F / (float)(1 << (HALF_WORD_BITS - bits)));
    const char *codes = panel_of(&weights->values, panel);
    BlockCursor cursor = first_block(weights, panel);
    clear_tile(sums, rows);
    for (int64_t step = 0; step < weights->steps; step++) {
        WeightTile parts;
        clear_tile(parts, WEIGHT_TILE_ROWS);
        for (int at = 0; at < weights->step_depth; at += per_word) {
            prefetch_bytes(codes + CODES_AHEAD, PANEL_ROW_BYTES);
            UNROLLED_FOR (int number = 0; number < per_word; number++) {
                const int place = number * bits;
                Floats columns[PANEL_VECTORS];
                UNROLLED_FOR (int i = 0; i < PANEL_VECTORS; i++) {
                    const Words half = (Words)load(codes + i * VECTOR_BYTES) >> (place & HALF_WORD_BITS);
                    columns[i] = ints_to_floats((Ints)half & ((1 << bits) - 1) << place % HALF_WORD_BITS);
                }
                add_word(parts, columns, left, rows, number);
            }
            codes += PANEL_ROW_BYTES;
            left.data += per_word * WORD;
        }
        const Block block = load_block(&cursor, weights);
        UNROLLED_FOR (int i = 0; i < PANEL_VECTORS; i++) {
            UNROLLED_FOR (int row = 0; row < rows; row++) {
                const Floats x = multiply_add(block.zeros[i], splat_word(left.data + row * left.step),
                                              sum_of_parts(parts, rows, row, i) * shrink);
                sums[row][i] = multiply_add(x, block.scales[i], sums[row][i]);
            }
        }
        left.data += WORD;
        next_step(&cursor, weights);
    }
}

WEIGHT_ROUTINE(multiply_crumbs, code_tile, 2)
WEIGHT_ROUTINE(multiply_nibbles, code_tile, 4)
WEIGHT_ROUTINE(multiply_octets, code_tile, 8)

static void multiply_by_codes(const WeightGemm *gemm) {
    const int bits = gemm->weights->bits;
    (bits < NIBBLE_BITS ? multiply_crumbs : bits == NIBBLE_BITS ? multiply_nibbles : multiply_octets)(gemm);
}

static void stage_floats(const WeightPanels *weights, void *staged, const float *values, int64_t steps) {
    float growth[STEP_DEPTH], *to = staged;
    for (int i = 0; i < STEP_DEPTH; i++)
        growth[i] = (float)(1 << (HALF_WORD_BITS - weights->bits - i * weights->bits % HALF_WORD_BITS));
    for (int64_t step = 0; step < steps; step++) {
        Floats sum = splat(0);
        for (int at = 0; at < weights->step_depth; at += LANES, values += LANES, to += LANES) {
            sum -= load(values);
            store(to, load(values) * load(growth + at));
        }
        *to++ = combine_lanes(sum, vector_add);
    }
}

// ---- Codes, by activations as bytes ----

INLINE Floats add_narrow_dots(Floats bytes, Floats codes, Floats sum) {
    return (Floats)((HalfWords)sum + (HalfWords)dot_bytes((Ints)codes, (Ints)bytes));
}

WEIGHT_ROUTINE(multiply_bytes_by_nibbles, byte_tile, 4, (ByteDots){add_narrow_dots, .is_narrow = true})
WEIGHT_ROUTINE(multiply_bytes_by_octets, byte_tile, 8, (ByteDots){add_narrow_dots, .is_narrow = true})

// In each eight of a step's bytes, as the low and then the high nibbles of a word of codes have them.
INLINE void put_even_bytes_first(int8_t *step) {
    enum { BYTE = 8, PAIR = 16 };
    typedef uint64_t Eights __attribute__((vector_size(STEP_DEPTH)));
    Eights bytes;
    memcpy(&bytes, step, sizeof bytes);
    Eights swapped = (bytes ^ bytes >> BYTE) & UINT64_C(0x0000FF000000FF00);
    bytes ^= swapped | swapped << BYTE;
    swapped = (bytes ^ bytes >> PAIR) & UINT64_C(0x00000000FFFF0000);
    bytes ^= swapped | swapped << PAIR;
    memcpy(step, &bytes, sizeof bytes);
}

// Lane i combines all of vectors[i]. One tree does that for all of them in little more than the time of one.
INLINE Floats combine_each(Floats vectors[LANES], Floats (*combine)(Floats, Floats)) {
    UNROLLED_FOR (int count = LANES / 2; count; count /= 2) {
        UNROLLED_FOR (int i = 0; i < count; i++)
            vectors[i] = combine(interleave_low(vectors[i], vectors[i + count]),
                                 interleave_high(vectors[i], vectors[i + count]));
    }
    return vectors[0];
}

// Returns the negated bytes, still to be summed across the lanes.
INLINE Floats round_step(ByteStep *to, const float *values, float factor) {
    Floats sum = splat(0);
    UNROLLED_FOR (int at = 0; at < STEP_DEPTH; at += LANES) {
        const Floats whole = factor ? nearest_whole(load(values + at), factor) : splat(0);
        const Floats bytes = narrow_bytes(floats_to_ints(whole));
        memcpy(to->bytes + at, &bytes, LANES);
        sum -= whole;
    }
    return sum;
}

// A step with a NaN or an infinity gets bytes of 0, and that for its scale.
static void stage_bytes(const WeightPanels *weights, void *staged, const float *values, int64_t steps) {
    const Floats least_invertible = splat(2 * INT8_MAX / FLT_MAX);
    for (ByteStep *to = staged; steps > 0; steps -= LANES, to += LANES, values += LANES * STEP_DEPTH) {
        const int64_t count = min_i64(steps, LANES);
        Floats each[LANES] = {0};
        for (int64_t i = 0; i < count; i++) {
            UNROLLED_FOR (int at = 0; at < STEP_DEPTH; at += LANES)
                each[i] = vector_max(each[i], vector_abs(load(values + i * STEP_DEPTH + at)));
        }
        const Floats largest = combine_each(each, vector_max), scales = largest / INT8_MAX;
        const Floats factors = choose(less_equal(least_invertible, largest), INT8_MAX / largest, splat(0));
        for (int64_t i = 0; i < count; i++)
            each[i] = round_step(to + i, values + i * STEP_DEPTH, factors[i]);
        const Floats sums = combine_each(each, vector_add);
        for (int64_t i = 0; i < count; i++) {
            to[i].scale = scales[i];
            to[i].negated_sum = sums[i];
            if (weights->bits == NIBBLE_BITS)
                put_even_bytes_first(to[i].bytes);
        }
    }
}

// ---- For many rows, a panel is widened once and then multiplied like any other ----

INLINE void widen_floats(const char *from, int64_t count, float *to, DType dtype) {
    for (int64_t at = 0; at < count * PANEL_WIDTH; at += LANES)
        store(to + at, load_widened(from + at * (WORD / 2), dtype));
}

INLINE void widen_codes(const WeightPanels *weights, int64_t panel, int64_t first, int64_t count, float *to, int bits) {
    const int per_word = WORD_BITS / bits;
    const char *codes = panel_of(&weights->values, panel) + first / per_word * PANEL_ROW_BYTES;
    BlockCursor cursor = first_block(weights, panel);
    for (int64_t skipped = 0; skipped < first; skipped += weights->step_depth)
        next_step(&cursor, weights);
    for (int64_t done = 0; done < count; done += weights->step_depth, next_step(&cursor, weights)) {
        const Block block = load_block(&cursor, weights);
        for (int at = 0; at < weights->step_depth; at += per_word, codes += PANEL_ROW_BYTES) {
            prefetch_bytes(codes + CODES_AHEAD, PANEL_ROW_BYTES);
            UNROLLED_FOR (int i = 0; i < PANEL_VECTORS; i++) {
                const Floats scales = block.scales[i], zeros = block.zeros[i];
                const Words all = (Words)load(codes + i * VECTOR_BYTES);
                UNROLLED_FOR (int number = 0; number < per_word; number++)
                    store(to + (done + at + number) * PANEL_WIDTH + i * LANES,
                          (ints_to_floats((Ints)(all >> number * bits) & ((1 << bits) - 1)) - zeros) * scales);
            }
        }
    }
}

static void widen_panel(const WeightPanels *weights, int64_t panel, int64_t first, int64_t count, float *to) {
    const char *floats = panel_of(&weights->values, panel) + first * PANEL_WIDTH * (WORD / 2);
    if (weights->values.dtype == KILN_FLOAT16)
        widen_floats(floats, count, to, KILN_FLOAT16);
    else if (weights->values.dtype == KILN_BFLOAT16)
        widen_floats(floats, count, to, KILN_BFLOAT16);
    else if (weights->bits < NIBBLE_BITS)
        widen_codes(weights, panel, first, count, to, NIBBLE_BITS / 2);
    else if (weights->bits == NIBBLE_BITS)
        widen_codes(weights, panel, first, count, to, NIBBLE_BITS);
    else
        widen_codes(weights, panel, first, count, to, 2 * NIBBLE_BITS);
}
