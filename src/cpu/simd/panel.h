// The micro-kernel of every product: a few rows by a few vectors of sums, held in registers.
// The left operand is read where it lies, a word at a time, so only the right one is ever packed.
#pragma once

#include "cpu/simd/math.h"

enum { PANEL_VECTORS = REGISTERS / 8, PANEL_WIDTH = PANEL_VECTORS * LANES };

typedef Floats (*Accumulate)(Floats left, Floats right, Floats sum);

// `count` is how many columns are left, and only the `last` vector may have fewer than it has lanes.
INLINE Floats load_columns(Rows rows, int64_t row, int vector, bool last, int64_t count) {
    const float *from = (const float *)(rows.data + row * rows.step) + vector * LANES;
    return last ? load_up_to(from, count - vector * LANES) : load(from);
}

INLINE void start_tile(Floats sums[][PANEL_VECTORS], Rows initial, int64_t first, int64_t end, int64_t columns,
                       int rows, int vectors) {
    UNROLL for (int row = 0; row < rows; row++) { UNROLL for (int i = 0; i < vectors; i++) sums[row][i] = splat(0); }
    if (!initial.data)
        return;
    UNROLL for (int row = 0; row < rows; row++) {
        UNROLL for (int i = 0; i < vectors; i++) {
            sums[row][i] = load_columns(initial, min_i64(first + row, end - 1), i, i == vectors - 1, columns);
        }
    }
}

// Rows from `end` on are dropped.
INLINE void finish_tile(Floats sums[][PANEL_VECTORS], const Finish *finish, int64_t first, int64_t end, int64_t columns,
                        int rows, int vectors) {
    const Rows addend = finish->addend;
    if (addend.data) {
        UNROLL for (int row = 0; row < rows; row++) {
            UNROLL for (int i = 0; i < vectors; i++) {
                sums[row][i] += load_columns(addend, min_i64(first + row, end - 1), i, i == vectors - 1, columns);
            }
        }
    }
    if (finish->clamps) {
        const float low = finish->low;
        const float high = finish->high;
        UNROLL for (int row = 0; row < rows; row++) {
            UNROLL for (int i = 0; i < vectors; i++) sums[row][i] = clamp(sums[row][i], low, high);
        }
    }
    const Rows out = finish->out;
    UNROLL for (int row = 0; row < rows; row++) {
        if (first + row >= end)
            break;
        float *to = (float *)(out.data + (first + row) * out.step);
        UNROLL for (int i = 0; i < vectors - 1; i++) store(to + i * LANES, sums[row][i]);
        store_up_to(to + (vectors - 1) * LANES, sums[row][vectors - 1], columns - (vectors - 1) * LANES);
    }
}

// What is fetched ahead, a little at each word of depth.
typedef struct {
    const char *next;
    ptrdiff_t step;
} Prefetch;

INLINE void multiply_tile(const PanelProduct *product, int64_t first, Prefetch *prefetch, Accumulate accumulate,
                          int rows, int vectors) {
    enum { READ = 0, SECOND_LEVEL = 2 };
    Floats sums[NARROW_TILE_ROWS][PANEL_VECTORS];
    start_tile(sums, product->finish.initial, first, product->rows, product->columns, rows, vectors);
    const char *left[NARROW_TILE_ROWS];
    UNROLL for (int i = 0; i < rows; i++) {
        int64_t row = min_i64(first + i, product->rows - 1);
        left[i] = product->left.data + (product->row_offsets ? product->row_offsets[row] : row * product->left.step);
    }
    const char *right = product->right.data;
    const ptrdiff_t right_step = product->right.step;
    Prefetch ahead = *prefetch;
    for (int64_t segment = 0; segment < product->n_segments; segment++) {
        const ptrdiff_t end = product->segments[segment] + product->length * (ptrdiff_t)sizeof(float);
        for (ptrdiff_t at = product->segments[segment]; at != end; at += sizeof(float), right += right_step) {
            Floats columns[PANEL_VECTORS];
            UNROLL for (int i = 0; i < vectors; i++) columns[i] = load(right + i * VECTOR_BYTES);
            // Narrow tiles have no address registers to spare.
            if (rows <= WIDE_TILE_ROWS)
                __builtin_prefetch(ahead.next += ahead.step, READ, SECOND_LEVEL);
            UNROLL for (int row = 0; row < rows; row++) {
                float word;
                memcpy(&word, left[row] + at, sizeof word);
                UNROLL for (int i = 0; i < vectors; i++) sums[row][i] =
                    accumulate(splat(word), columns[i], sums[row][i]);
            }
        }
    }
    prefetch->next = ahead.next;
    finish_tile(sums, &product->finish, first, product->rows, product->columns, rows, vectors);
}

typedef void (*TileRoutine)(const PanelProduct *product, int64_t first, Prefetch *prefetch);

// For each width, tiles of 1, 2 and 4 rows and of the most rows. Those of 2 and 4 may be the tallest again.
enum { TILE_HEIGHTS = 4, TALLEST = TILE_HEIGHTS - 1 };

INLINE int tallest_tile(int vectors) { return vectors == PANEL_VECTORS ? WIDE_TILE_ROWS : NARROW_TILE_ROWS; }

INLINE void multiply_panel(const PanelProduct *product, const TileRoutine tiles[][TILE_HEIGHTS]) {
    const int vectors = (int)divide_up(product->columns, LANES);
    const int height = tallest_tile(vectors);
    Prefetch prefetch = {product->right.data};
    if (product->upcoming.size) {
        int64_t words = max_i64(1, divide_up(product->rows, WIDE_TILE_ROWS) * product->n_segments * product->length);
        prefetch =
            (Prefetch){product->upcoming.data, min_i64(CACHE_LINE, divide_up((int64_t)product->upcoming.size, words))};
    }
    for (int64_t first = 0; first < product->rows; first += height) {
        int64_t left = product->rows - first;
        tiles[vectors - 1][left > 4 ? TALLEST : left > 2 ? 2 : left - 1](product, first, &prefetch);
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
        multiply_tile(product, first, prefetch, accumulate, rows, vectors); \
    }
#define OUTER_TILES(vectors, name, accumulate) \
    TILE_ROUTINE(vectors, name, accumulate, one, 1) TILE_ROUTINE(vectors, name, accumulate, most, tallest_tile(vectors))
#define MIDDLE_TILES(vectors, name, accumulate) \
    TILE_ROUTINE(vectors, name, accumulate, two, 2) TILE_ROUTINE(vectors, name, accumulate, four, 4)
#define LIST_TILES(vectors, name, two, four) \
    {name##_one_by_##vectors, name##_##two##_by_##vectors, name##_##four##_by_##vectors, name##_most_by_##vectors},
#define PANEL_ROUTINE(name, accumulate, two, four) \
    EACH_WIDTH(OUTER_TILES, name, accumulate) \
    static void name(const PanelProduct *product) { \
        static const TileRoutine tiles[][TILE_HEIGHTS] = {EACH_WIDTH(LIST_TILES, name, two, four)}; \
        multiply_panel(product, tiles); \
    }
#define FLOAT_PANEL_ROUTINE(name, accumulate) \
    EACH_WIDTH(MIDDLE_TILES, name, accumulate) PANEL_ROUTINE(name, accumulate, two, four)
#define INTEGER_PANEL_ROUTINE(name, accumulate) PANEL_ROUTINE(name, accumulate, most, most)
// clang-format on
