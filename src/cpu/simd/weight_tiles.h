// Products of a few rows with narrow weights, which are widened in registers: 16-bit floats, and codes with scales.
//
// This has what all such kernels share, and those that take the activations as bytes. See WeightPanels for the layout.
#pragma once

#include "cpu/simd/microkernel.h"

enum { WEIGHT_TILE_ROWS = 4, WORD_BITS = 32, NIBBLE_BITS = 4, PANEL_ROW_BYTES = PANEL_WIDTH * WORD };

// With so few rows a kernel waits for memory, and the processor's own prefetcher stops at every page.
enum { FLOATS_AHEAD = 1024, CODES_AHEAD = 3072, SCALES_AHEAD = 768 };

typedef Floats WeightTile[WEIGHT_TILE_ROWS][PANEL_VECTORS];

INLINE Floats splat_word(const char *from) {
    float word;
    memcpy(&word, from, sizeof word);
    return splat(word);
}

INLINE int size_of_float(DType dtype) { return dtype == KILN_FLOAT32 ? WORD : WORD / 2; }

// A whole vector of float32, float16, bfloat16 or uint8.
INLINE Floats load_widened(const char *from, DType dtype) {
    if (dtype == KILN_FLOAT32)
        return load(from);
    if (dtype == KILN_UINT8) {
        uint64_t words[2] = {0};
        memcpy(words, from, LANES);
        return ints_to_floats(widen_unsigned((Floats)(LongWords){words[0], words[1]}));
    }
    Shorts halves;
    memcpy(&halves, from, sizeof halves);
    return dtype == KILN_FLOAT16 ? widen_halves(halves) : widen_bfloats(halves);
}

INLINE void prefetch_bytes(const char *from, int size) {
    UNROLLED_FOR (int at = 0; at < size; at += CACHE_LINE)
        __builtin_prefetch(from + at);
}

// ---- Scales and zero points ----

// Where one panel's scales and zero points are for the step in hand.
typedef struct {
    const char *scales, *zeros;
    int64_t steps_left; // in their block
} BlockCursor;

INLINE const char *panel_of(const Interleaved *matrix, int64_t panel) {
    return matrix->data + panel * matrix->panel_size;
}

INLINE BlockCursor first_block(const WeightPanels *weights, int64_t panel) {
    return (BlockCursor){panel_of(&weights->scales, panel),
                         weights->zeros.data ? panel_of(&weights->zeros, panel) : NULL, weights->steps_per_block};
}

INLINE void next_step(BlockCursor *cursor, const WeightPanels *weights) {
    if (--cursor->steps_left)
        return;
    cursor->steps_left = weights->steps_per_block;
    cursor->scales += weights->scales.unit * PANEL_WIDTH;
    cursor->zeros = cursor->zeros ? cursor->zeros + weights->zeros.unit * PANEL_WIDTH : NULL;
    __builtin_prefetch(cursor->scales + SCALES_AHEAD);
}

INLINE void load_panel_row(Floats *to, const char *from, DType dtype, int size) {
    UNROLLED_FOR (int i = 0; i < PANEL_VECTORS; i++)
        to[i] = load_widened(from + i * LANES * size, dtype);
}

INLINE void load_any_floats(Floats *to, const char *from, DType dtype) {
    if (dtype == KILN_FLOAT32)
        load_panel_row(to, from, KILN_FLOAT32, WORD);
    else if (dtype == KILN_FLOAT16)
        load_panel_row(to, from, KILN_FLOAT16, WORD / 2);
    else
        load_panel_row(to, from, KILN_BFLOAT16, WORD / 2);
}

typedef struct {
    Floats scales[PANEL_VECTORS], zeros[PANEL_VECTORS];
} Block;

INLINE Block load_block(const BlockCursor *cursor, const WeightPanels *weights) {
    Block block;
    load_any_floats(block.scales, cursor->scales, weights->scales.dtype);
    if (!cursor->zeros) {
        UNROLLED_FOR (int i = 0; i < PANEL_VECTORS; i++)
            block.zeros[i] = splat(weights->zero);
    } else if (weights->zeros.dtype == KILN_UINT8) {
        load_panel_row(block.zeros, cursor->zeros, KILN_UINT8, 1);
    } else {
        load_any_floats(block.zeros, cursor->zeros, weights->zeros.dtype);
    }
    return block;
}

// ---- Tiles ----

INLINE void clear_tile(WeightTile tile, int rows) {
    UNROLLED_FOR (int row = 0; row < rows; row++) {
        UNROLLED_FOR (int i = 0; i < PANEL_VECTORS; i++)
            tile[row][i] = splat(0);
    }
}

static void finish_weight_tile(WeightTile sums, const Finish *finish, int64_t first, int64_t rows, int64_t column,
                               int64_t columns) {
    for (int64_t row = 0; row < rows; row++) {
        const float *initial = (const float *)rows_at(finish->initial, first + row, column).data;
        const float *addend = (const float *)rows_at(finish->addend, first + row, column).data;
        float *out = (float *)rows_at(finish->out, first + row, column).data;
        UNROLLED_FOR (int at = 0; at < PANEL_WIDTH; at += LANES) {
            if (at >= columns)
                break;
            Floats x = sums[row][at / LANES];
            x = initial ? x + load_up_to(initial + at, columns - at) : x;
            x = addend ? x + load_up_to(addend + at, columns - at) : x;
            store_up_to(out + at, finish->clamps ? clamp(x, finish->low, finish->high) : x, columns - at);
        }
    }
}

// Sets the sums of some rows, which start at `left`, with one panel.
typedef void (*WeightTileRoutine)(const WeightPanels *weights, int64_t panel, Rows left, WeightTile sums);

INLINE void multiply_weight_tiles(const WeightGemm *gemm, const WeightTileRoutine tiles[WEIGHT_TILE_ROWS]) {
    for (int64_t done = 0; done < gemm->columns; done += PANEL_WIDTH) {
        for (int64_t row = 0; row < gemm->rows; row += WEIGHT_TILE_ROWS) {
            const int64_t rows = min_i64(WEIGHT_TILE_ROWS, gemm->rows - row);
            WeightTile sums;
            tiles[rows - 1](gemm->weights, (gemm->column + done) / PANEL_WIDTH, rows_at(gemm->left, row, 0), sums);
            finish_weight_tile(sums, &gemm->finish, row, rows, done, gemm->columns - done);
        }
    }
}

// clang-format off
#define WEIGHT_TILE(rows, name, tile, ...) \
    static void name##_##rows(const WeightPanels *weights, int64_t panel, Rows left, WeightTile sums) { \
        tile(weights, panel, left, sums, rows, __VA_ARGS__); \
    }
#define WEIGHT_ROUTINE(name, ...) \
    WEIGHT_TILE(1, name, __VA_ARGS__) WEIGHT_TILE(2, name, __VA_ARGS__) \
    WEIGHT_TILE(3, name, __VA_ARGS__) WEIGHT_TILE(4, name, __VA_ARGS__) \
    static void name(const WeightGemm *gemm) { \
        static const WeightTileRoutine tiles[] = {name##_1, name##_2, name##_3, name##_4}; \
        multiply_weight_tiles(gemm, tiles); \
    }
// clang-format on

// ---- Activations as bytes ----

// How an instruction set multiplies the four codes in each lane by four signed bytes.
typedef struct {
    Accumulate add;
    // The sums are two int16 in each lane. A step of nibbles cannot overflow those, so bytes are taken as two nibbles.
    bool is_narrow;
    int flip; // taken from each code of 8 bits, for an instruction that wants those signed
} ByteDots;

INLINE Floats dots_to_floats(Floats dots, ByteDots how) {
    enum { PAIR_OF_ONES = 0x00010001 };
    return ints_to_floats(how.is_narrow ? dot_pairs((Ints)dots, (Ints){0} + PAIR_OF_ONES) : (Ints)dots);
}

// Which bits of each byte of the codes a pass over a step takes.
typedef enum { BOTH_NIBBLES, LOW_NIBBLES, HIGH_NIBBLES, WHOLE_BYTES } CodePart;

// The sums over one step of codes times bytes, as floats.
INLINE void dot_step(WeightTile dots, const char *codes, Rows left, int rows, CodePart part, ByteDots how) {
    enum { EACH_BYTE = 0x01010101, NIBBLES = 0x0F0F0F0F };
    const int per_word = part == BOTH_NIBBLES ? 2 : 1;
    clear_tile(dots, rows);
    UNROLLED_FOR (int quad = 0; quad < STEP_DEPTH / WORD; quad++) {
        const char *word = codes + quad / per_word * PANEL_ROW_BYTES;
        if (quad % per_word == 0 && part != HIGH_NIBBLES)
            prefetch_bytes(word + CODES_AHEAD, PANEL_ROW_BYTES);
        Floats columns[PANEL_VECTORS];
        UNROLLED_FOR (int i = 0; i < PANEL_VECTORS; i++) {
            const Words all = (Words)load(word + i * VECTOR_BYTES);
            const bool is_high = part == HIGH_NIBBLES || quad % per_word;
            columns[i] = (Floats)(part == WHOLE_BYTES ? all ^ (uint32_t)how.flip * EACH_BYTE
                                                      : (is_high ? all >> NIBBLE_BITS : all) & NIBBLES);
        }
        UNROLLED_FOR (int row = 0; row < rows; row++) {
            const Floats bytes = splat_word(left.data + row * left.step + quad * WORD);
            UNROLLED_FOR (int i = 0; i < PANEL_VECTORS; i++)
                dots[row][i] = pinned(how.add(bytes, columns[i], dots[row][i]));
        }
    }
    UNROLLED_FOR (int row = 0; row < rows; row++) {
        UNROLLED_FOR (int i = 0; i < PANEL_VECTORS; i++)
            dots[row][i] = dots_to_floats(dots[row][i], how);
    }
}

// Within a step, sum((code - zero) * byte) = sum(code * byte) - zero * sum(byte), and both terms are exact.
INLINE void byte_tile(const WeightPanels *weights, int64_t panel, Rows left, WeightTile sums, int rows, int bits,
                      ByteDots how) {
    const char *codes = panel_of(&weights->values, panel);
    const bool in_two_passes = bits > NIBBLE_BITS && how.is_narrow;
    BlockCursor cursor = first_block(weights, panel);
    WeightTile totals;
    clear_tile(totals, rows);
    for (int64_t step = 0; step < weights->steps; step++) {
        WeightTile dots, high;
        dot_step(dots, codes, left, rows,
                 bits == NIBBLE_BITS ? BOTH_NIBBLES
                 : in_two_passes     ? LOW_NIBBLES
                                     : WHOLE_BYTES,
                 how);
        if (in_two_passes)
            dot_step(high, codes, left, rows, HIGH_NIBBLES, how);
        const Block block = load_block(&cursor, weights);
        UNROLLED_FOR (int row = 0; row < rows; row++) {
            const char *own = left.data + row * left.step;
            const Floats negated_sum = splat_word(own + offsetof(ByteStep, negated_sum));
            const Floats scale = splat_word(own + offsetof(ByteStep, scale));
            UNROLLED_FOR (int i = 0; i < PANEL_VECTORS; i++) {
                const Floats zeros = bits > NIBBLE_BITS && how.flip ? block.zeros[i] - (float)how.flip : block.zeros[i];
                Floats x = multiply_add(zeros, negated_sum, dots[row][i]);
                x = in_two_passes ? multiply_add(high[row][i], splat(1 << NIBBLE_BITS), x) : x;
                totals[row][i] = multiply_add(x * scale, block.scales[i], totals[row][i]);
            }
        }
        codes += STEP_DEPTH * bits / WORD_BITS * PANEL_ROW_BYTES;
        left.data += sizeof(ByteStep);
        next_step(&cursor, weights);
    }
    UNROLLED_FOR (int row = 0; row < rows; row++) {
        UNROLLED_FOR (int i = 0; i < PANEL_VECTORS; i++)
            sums[row][i] = totals[row][i];
    }
}
