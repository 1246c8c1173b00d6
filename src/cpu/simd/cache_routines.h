// The two products of attention for a few queries, with keys and values that are read where they lie.
#pragma once

#include "cpu/simd/weight_tiles.h"

// The sums of a tile fill three quarters of the registers, or half of 32.
enum { CACHE_TILE_ROWS = REGISTERS == 16 ? 3 : 4, CACHE_TILE_WIDTH = 4 };

typedef Floats CacheTile[CACHE_TILE_ROWS][CACHE_TILE_WIDTH];

INLINE void clear_cache_tile(CacheTile sums) {
    UNROLLED_FOR (int i = 0; i < CACHE_TILE_ROWS * CACHE_TILE_WIDTH; i++)
        sums[i / CACHE_TILE_WIDTH][i % CACHE_TILE_WIDTH] = splat(0);
}

INLINE Floats add_halves(Floats a, Floats b) { return interleave_low(a, b) + interleave_high(a, b); }

// Its first four lanes are the sums of the four vectors.
INLINE Floats sum_each(const Floats *vectors) {
    Floats sums = add_halves(add_halves(vectors[0], vectors[2]), add_halves(vectors[1], vectors[3]));
    Floats all = sums;
    UNROLLED_FOR (int lane = CACHE_TILE_WIDTH; lane < LANES; lane++)
        all[lane % CACHE_TILE_WIDTH] += sums[lane];
    return all;
}

INLINE void score_tile(const CacheGemm *gemm, int64_t first, int rows, DType dtype) {
    const Rows queries = rows_at(gemm->left, first, 0), scores = rows_at(gemm->out, first, 0);
    for (int64_t key = 0; key < gemm->keys; key += CACHE_TILE_WIDTH) {
        const char *keys[CACHE_TILE_WIDTH];
        UNROLLED_FOR (int i = 0; i < CACHE_TILE_WIDTH; i++)
            keys[i] = gemm->cache.data + min_i64(key + i, gemm->keys - 1) * gemm->cache.step;
        CacheTile sums;
        clear_cache_tile(sums);
        for (int64_t at = 0; at < gemm->columns; at += LANES) {
            const ptrdiff_t offset = at * size_of_float(dtype);
            Floats own[CACHE_TILE_ROWS];
            UNROLLED_FOR (int row = 0; row < rows; row++)
                own[row] = load(rows_at(queries, row, at).data);
            UNROLLED_FOR (int i = 0; i < CACHE_TILE_WIDTH; i++) {
                if (offset % CACHE_LINE == 0)
                    prefetch_line(keys[i] + offset + gemm->ahead);
                const Floats x = load_widened(keys[i] + offset, dtype);
                UNROLLED_FOR (int row = 0; row < rows; row++)
                    sums[row][i] = multiply_add(own[row], x, sums[row][i]);
            }
        }
        UNROLLED_FOR (int row = 0; row < rows; row++) {
            const Floats four = sum_each(sums[row]);
            memcpy(scores.data + row * scores.step + key * WORD, &four, CACHE_TILE_WIDTH * WORD);
        }
    }
}

INLINE void weigh_columns(const CacheGemm *gemm, int64_t first, int rows, DType dtype, int64_t column, int vectors) {
    const int size = size_of_float(dtype);
    const char *values = gemm->cache.data + column * size, *weights = rows_at(gemm->left, first, 0).data;
    CacheTile sums;
    clear_cache_tile(sums);
    for (int64_t key = 0; key < gemm->keys; key++, values += gemm->cache.step, weights += WORD) {
        Floats own[CACHE_TILE_ROWS];
        UNROLLED_FOR (int row = 0; row < rows; row++)
            own[row] = splat_word(weights + row * gemm->left.step);
        UNROLLED_FOR (int i = 0; i < vectors; i++) {
            if (i * LANES * size % CACHE_LINE == 0)
                prefetch_line(values + i * LANES * size + gemm->ahead);
            const Floats x = load_widened(values + i * LANES * size, dtype);
            UNROLLED_FOR (int row = 0; row < rows; row++)
                sums[row][i] = multiply_add(own[row], x, sums[row][i]);
        }
    }
    UNROLLED_FOR (int row = 0; row < rows; row++) {
        UNROLLED_FOR (int i = 0; i < vectors; i++)
            store(rows_at(gemm->out, first + row, column + i * LANES).data, sums[row][i]);
    }
}

INLINE void weigh_tile(const CacheGemm *gemm, int64_t first, int rows, DType dtype) {
    int64_t column = 0;
    for (; column + CACHE_TILE_WIDTH * LANES <= gemm->columns; column += CACHE_TILE_WIDTH * LANES)
        weigh_columns(gemm, first, rows, dtype, column, CACHE_TILE_WIDTH);
    for (; column < gemm->columns; column += LANES)
        weigh_columns(gemm, first, rows, dtype, column, 1);
}

typedef void (*CacheTileRoutine)(const CacheGemm *gemm, int64_t first, int rows, DType dtype);

// The tiles share the rows evenly.
INLINE void each_cache_tile(const CacheGemm *gemm, CacheTileRoutine tile, DType dtype) {
    for (int64_t first = 0, left = divide_up(gemm->rows, CACHE_TILE_ROWS); left > 0; left--) {
        const int64_t height = divide_up(gemm->rows - first, left);
        UNROLLED_FOR (int rows = 1; rows <= CACHE_TILE_ROWS; rows++) {
            if (height == rows)
                tile(gemm, first, rows, dtype);
        }
        first += height;
    }
}

INLINE void multiply_cache(const CacheGemm *gemm, CacheTileRoutine tile) {
    if (gemm->dtype == KILN_FLOAT32)
        each_cache_tile(gemm, tile, KILN_FLOAT32);
    else if (gemm->dtype == KILN_FLOAT16)
        each_cache_tile(gemm, tile, KILN_FLOAT16);
    else
        each_cache_tile(gemm, tile, KILN_BFLOAT16);
}

static void score_keys(const CacheGemm *gemm) { multiply_cache(gemm, score_tile); }
static void weigh_values(const CacheGemm *gemm) { multiply_cache(gemm, weigh_tile); }
