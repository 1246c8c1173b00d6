// The micro-kernel of every product: a few rows by a few vectors of sums, held in registers.
// The left operand is read where it lies, a word at a time, so only the right one is ever packed.
#pragma once

#include "cpu/simd/math.h"

enum { PANEL_VECTORS = REGISTERS / 8, PANEL_WIDTH = PANEL_VECTORS * LANES };

typedef Floats (*Accumulate)(Floats left, Floats right, Floats sum);

INLINE void prefetch_line(const char *address) {
    enum { READ = 0, SECOND_LEVEL = 2 };
    __builtin_prefetch(address, READ, SECOND_LEVEL);
}

// A tile's size. Only its last vector may have fewer columns than lanes.
typedef struct {
    int rows, vectors;
    int64_t columns;
} TileSize;

INLINE Floats load_columns(const char *row, int vector, TileSize size) {
    const float *from = (const float *)row + vector * LANES;
    return vector == size.vectors - 1 ? load_up_to(from, size.columns - vector * LANES) : load(from);
}

INLINE void prefetch_tile(Rows rows, int64_t first, TileSize size) {
    const char *row = rows.data + first * rows.step;
    UNROLL for (int i = 0; i < size.rows; i++, row += rows.step) {
        UNROLL for (int at = 0; at < size.vectors * VECTOR_BYTES; at += CACHE_LINE) prefetch_line(row + at);
    }
}

INLINE void start_tile(Floats sums[][PANEL_VECTORS], Rows initial, int64_t first, TileSize size) {
    if (!initial.data) {
        UNROLL for (int row = 0; row < size.rows; row++) {
            UNROLL for (int i = 0; i < size.vectors; i++) sums[row][i] = splat(0);
        }
        return;
    }
    const char *from = initial.data + first * initial.step;
    UNROLL for (int row = 0; row < size.rows; row++, from += initial.step) {
        UNROLL for (int i = 0; i < size.vectors; i++) sums[row][i] = load_columns(from, i, size);
    }
}

INLINE void finish_tile(Floats sums[][PANEL_VECTORS], const Finish *finish, int64_t first, int64_t column,
                        TileSize size) {
    if (finish->addend.data) {
        const char *from = finish->addend.data + first * finish->addend.step + column * 4;
        UNROLL for (int row = 0; row < size.rows; row++, from += finish->addend.step) {
            UNROLL for (int i = 0; i < size.vectors; i++) sums[row][i] += load_columns(from, i, size);
        }
    }
    if (finish->clamps) {
        UNROLL for (int row = 0; row < size.rows; row++) {
            UNROLL for (int i = 0; i < size.vectors; i++) sums[row][i] = clamp(sums[row][i], finish->low, finish->high);
        }
    }
    const ptrdiff_t step = finish->out.step;
    const int last = size.vectors - 1;
    char *to = finish->out.data + first * step + column * 4;
    UNROLL for (int row = 0; row < size.rows; row++, to += step) {
        UNROLL for (int i = 0; i < last; i++) store(to + i * VECTOR_BYTES, sums[row][i]);
        store_up_to((float *)to + last * LANES, sums[row][last], size.columns - last * LANES);
    }
}

// What is fetched ahead, a little at each word of depth.
typedef struct {
    const char *next;
    ptrdiff_t step;
} Prefetch;

INLINE void multiply_tile(const PanelProduct *product, int64_t first, Prefetch *prefetch, Accumulate accumulate,
                          TileSize size) {
    if (product->finish.destination.data)
        prefetch_tile(product->finish.destination, first, size);
    if (product->finish.addend.data)
        prefetch_tile(product->finish.addend, first, size);
    Floats sums[NARROW_TILE_ROWS][PANEL_VECTORS];
    start_tile(sums, product->finish.initial, first, size);
    const char *left[NARROW_TILE_ROWS];
    if (product->row_offsets) {
        UNROLL for (int i = 0; i < size.rows; i++) left[i] = product->left.data + product->row_offsets[first + i];
    } else {
        left[0] = product->left.data + first * product->left.step;
        UNROLL for (int i = 1; i < size.rows; i++) left[i] = left[i - 1] + product->left.step;
    }
    const char *right = product->right.data;
    const ptrdiff_t right_step = product->right.step;
    Prefetch ahead = *prefetch;
    for (int64_t segment = 0; segment < product->n_segments; segment++) {
        const ptrdiff_t end = product->segments[segment] + product->length * (ptrdiff_t)sizeof(float);
        for (ptrdiff_t at = product->segments[segment]; at != end; at += sizeof(float), right += right_step) {
            Floats columns[PANEL_VECTORS];
            UNROLL for (int i = 0; i < size.vectors; i++) columns[i] = load(right + i * VECTOR_BYTES);
            // The smallest tiles are limited by their loads as it is.
            if (size.rows > 1 && size.vectors > 1)
                prefetch_line(ahead.next += ahead.step);
            UNROLL for (int row = 0; row < size.rows; row++) {
                float word;
                memcpy(&word, left[row] + at, sizeof word);
                UNROLL for (int i = 0; i < size.vectors; i++) sums[row][i] =
                    accumulate(splat(word), columns[i], sums[row][i]);
            }
        }
    }
    prefetch->next = ahead.next;
    finish_tile(sums, &product->finish, first, 0, size);
}

typedef void (*TileRoutine)(const PanelProduct *product, int64_t first, Prefetch *prefetch);

// For each width there are tiles of the most rows, and of 4, 2 and 1. The two in the middle may be NULL.
enum { TILE_HEIGHTS = 4 };

INLINE int tallest_tile(int vectors) { return vectors == PANEL_VECTORS ? WIDE_TILE_ROWS : NARROW_TILE_ROWS; }

INLINE void multiply_panel(const PanelProduct *product, const TileRoutine tiles[][TILE_HEIGHTS]) {
    const int vectors = (int)divide_up(product->columns, LANES);
    const int heights[TILE_HEIGHTS] = {tallest_tile(vectors), 4, 2, 1};
    Prefetch prefetch = {product->right.data};
    if (product->upcoming.size) {
        int64_t words = max_i64(1, product->rows / heights[0] * product->n_segments * product->length);
        prefetch =
            (Prefetch){product->upcoming.data, min_i64(CACHE_LINE, divide_up((int64_t)product->upcoming.size, words))};
    }
    int64_t first = 0;
    UNROLL for (int i = 0; i < TILE_HEIGHTS; i++) {
        const TileRoutine tile = tiles[vectors - 1][i];
        for (; tile && first + heights[i] <= product->rows; first += heights[i])
            tile(product, first, &prefetch);
    }
}

// clang-format off
#if REGISTERS == 32
#define EACH_WIDTH(X, ...) X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__)
#else
#define EACH_WIDTH(X, ...) X(1, __VA_ARGS__) X(2, __VA_ARGS__)
#endif

#define TILE_ROUTINE(vectors, name, accumulate, suffix, rows) \
    static void name##_##suffix##_by_##vectors(const PanelProduct *product, int64_t first, Prefetch *prefetch) { \
        multiply_tile(product, first, prefetch, accumulate, (TileSize){rows, vectors, product->columns}); \
    }
#define OUTER_TILES(vectors, name, accumulate) \
    TILE_ROUTINE(vectors, name, accumulate, one, 1) TILE_ROUTINE(vectors, name, accumulate, most, tallest_tile(vectors))
#define ALL_TILES(vectors, name, accumulate) OUTER_TILES(vectors, name, accumulate) \
    TILE_ROUTINE(vectors, name, accumulate, two, 2) TILE_ROUTINE(vectors, name, accumulate, four, 4)
#define LIST_OUTER_TILES(vectors, name) {name##_most_by_##vectors, NULL, NULL, name##_one_by_##vectors},
#define LIST_ALL_TILES(vectors, name) \
    {name##_most_by_##vectors, name##_four_by_##vectors, name##_two_by_##vectors, name##_one_by_##vectors},
// TILES is ALL_TILES or OUTER_TILES.
#define PANEL_ROUTINE(name, accumulate, TILES) \
    EACH_WIDTH(TILES, name, accumulate) \
    static void name(const PanelProduct *product) { \
        static const TileRoutine tiles[][TILE_HEIGHTS] = {EACH_WIDTH(LIST_##TILES, name)}; \
        multiply_panel(product, tiles); \
    }
// clang-format on
