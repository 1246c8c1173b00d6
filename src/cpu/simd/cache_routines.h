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

// Fetches as many bytes as a round of a kernel reads. Memory is a third faster in order than in the kernels' own order.
INLINE void prefetch_next(Prefetch *prefetch, int size) {
    UNROLLED_FOR (int at = 0; at < size; at += CACHE_LINE)
        prefetch_line(prefetch->next + at);
    prefetch->next += size * prefetch->step;
}

INLINE Prefetch start_prefetch(const CacheGemm *gemm, int64_t first) {
    return gemm->ahead && !first ? (Prefetch){gemm->ahead, 1} : (Prefetch){gemm->left.data, 0};
}

INLINE void score_tile(const CacheGemm *gemm, int64_t first, int rows, DType dtype) {
    Prefetch prefetch = start_prefetch(gemm, first);
    const Rows queries = rows_at(gemm->left, first, 0), scores = rows_at(gemm->out, first, 0);
    for (int64_t key = 0; key < gemm->keys; key += CACHE_TILE_WIDTH) {
        const char *keys[CACHE_TILE_WIDTH];
        UNROLLED_FOR (int i = 0; i < CACHE_TILE_WIDTH; i++)
            keys[i] = gemm->cache.data + min_i64(key + i, gemm->keys - 1) * gemm->cache.step;
        CacheTile sums;
        clear_cache_tile(sums);
        for (int64_t at = 0; at < gemm->columns; at += LANES) {
            const ptrdiff_t offset = at * size_of_float(dtype);
            prefetch_next(&prefetch, CACHE_TILE_WIDTH * LANES * size_of_float(dtype));
            Floats own[CACHE_TILE_ROWS];
            UNROLLED_FOR (int row = 0; row < rows; row++)
                own[row] = load(rows_at(queries, row, at).data);
            UNROLLED_FOR (int i = 0; i < CACHE_TILE_WIDTH; i++) {
                const Floats x = load_widened(keys[i] + offset, dtype);
                UNROLLED_FOR (int row = 0; row < rows; row++)
                    sums[row][i] = multiply_add(own[row], x, sums[row][i]);
            }
        }
        UNROLLED_FOR (int row = 0; row < rows; row++)
            store_four_sums((float *)(scores.data + row * scores.step) + key, sums[row]);
    }
}

INLINE void weigh_columns(const CacheGemm *gemm, int64_t first, int rows, DType dtype, int64_t column, int vectors,
                          Prefetch *prefetch) {
    const int size = size_of_float(dtype);
    const char *values = gemm->cache.data + column * size, *weights = rows_at(gemm->left, first, 0).data;
    CacheTile sums;
    clear_cache_tile(sums);
    for (int64_t key = 0; key < gemm->keys; key++, values += gemm->cache.step, weights += WORD) {
        prefetch_next(prefetch, vectors * LANES * size);
        Floats own[CACHE_TILE_ROWS];
        UNROLLED_FOR (int row = 0; row < rows; row++)
            own[row] = splat_word(weights + row * gemm->left.step);
        UNROLLED_FOR (int i = 0; i < vectors; i++) {
            const Floats x = pinned(load_widened(values + i * LANES * size, dtype));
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
    Prefetch prefetch = start_prefetch(gemm, first);
    int64_t column = 0;
    for (; column + CACHE_TILE_WIDTH * LANES <= gemm->columns; column += CACHE_TILE_WIDTH * LANES)
        weigh_columns(gemm, first, rows, dtype, column, CACHE_TILE_WIDTH, &prefetch);
    for (; column < gemm->columns; column += LANES)
        weigh_columns(gemm, first, rows, dtype, column, 1, &prefetch);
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
