// The micro-kernel of every product: a few rows by a few vectors of sums, held in registers.
// Operand A is read where it lies, a word at a time, so only the right one is ever packed.
#pragma once

#include "cpu/simd/math.h"

enum { PANEL_VECTORS = REGISTERS / 8, PANEL_WIDTH = PANEL_VECTORS * LANES };

typedef Floats (*Accumulate)(Floats left, Floats right, Floats sum);

INLINE void prefetch_line(const char *address) {
    enum { READ = 0, SECOND_LEVEL = 2 };
    __builtin_prefetch(address, READ, SECOND_LEVEL);
}

// Also takes the line from any other core that has it, which a store would otherwise wait for.
INLINE void prefetch_to_write(const char *address) {
#if defined(__x86_64__)
    __asm__ volatile("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch(address, 1);
#endif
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

INLINE void prefetch_tile(Rows rows, int64_t first, TileSize size, void (*prefetch)(const char *)) {
    const char *row = rows.data + first * rows.step;
    UNROLLED_FOR (int i = 0; i < size.rows; i++, row += rows.step) {
        UNROLLED_FOR (int at = 0; at < size.vectors * VECTOR_BYTES; at += CACHE_LINE)
            prefetch(row + at);
    }
}

INLINE void start_tile(Floats sums[][PANEL_VECTORS], Rows initial, int64_t first, TileSize size) {
    if (!initial.data) {
        UNROLLED_FOR (int row = 0; row < size.rows; row++) {
            UNROLLED_FOR (int i = 0; i < size.vectors; i++)
                sums[row][i] = splat(0);
        }
        return;
    }
    const char *from = initial.data + first * initial.step;
    UNROLLED_FOR (int row = 0; row < size.rows; row++, from += initial.step) {
        UNROLLED_FOR (int i = 0; i < size.vectors; i++)
            sums[row][i] = load_columns(from, i, size);
    }
}

INLINE void finish_tile(Floats sums[][PANEL_VECTORS], const Finish *finish, int64_t first, int64_t column,
                        TileSize size) {
    if (finish->addend.data) {
        const char *from = finish->addend.data + first * finish->addend.step + column * 4;
        UNROLLED_FOR (int row = 0; row < size.rows; row++, from += finish->addend.step) {
            UNROLLED_FOR (int i = 0; i < size.vectors; i++)
                sums[row][i] += load_columns(from, i, size);
        }
    }
    if (finish->clamps) {
        UNROLLED_FOR (int row = 0; row < size.rows; row++) {
            UNROLLED_FOR (int i = 0; i < size.vectors; i++)
                sums[row][i] = clamp(sums[row][i], finish->low, finish->high);
        }
    }
    const ptrdiff_t step = finish->out.step;
    const int last = size.vectors - 1;
    char *to = finish->out.data + first * step + column * 4;
    UNROLLED_FOR (int row = 0; row < size.rows; row++, to += step) {
        UNROLLED_FOR (int i = 0; i < last; i++)
            store(to + i * VECTOR_BYTES, sums[row][i]);
        store_up_to((float *)to + last * LANES, sums[row][last], size.columns - last * LANES);
    }
}

// Each round of the inner loop takes this many words of depth, so that counting is a small share of its instructions.
enum { WORDS_TOGETHER = REGISTERS == 16 ? 2 : 1 };

// What is fetched ahead, a little in each round.
typedef struct {
    const char *next;
    ptrdiff_t step;
} Prefetch;

INLINE void multiply_word(Floats sums[][PANEL_VECTORS], const char *const *left, ptrdiff_t at, const char *right,
                          Accumulate accumulate, TileSize size) {
    Floats columns[PANEL_VECTORS];
    UNROLLED_FOR (int i = 0; i < size.vectors; i++)
        columns[i] = load(right + i * VECTOR_BYTES);
    UNROLLED_FOR (int row = 0; row < size.rows; row++) {
        float word;
        memcpy(&word, left[row] + at, sizeof word);
        UNROLLED_FOR (int i = 0; i < size.vectors; i++)
            sums[row][i] = accumulate(splat(word), columns[i], sums[row][i]);
    }
}

// Returns whether any of them is outside the padding.
INLINE bool find_window_rows(const PanelGemm *gemm, int64_t segment, int64_t first, int rows, const char **left) {
    const ptrdiff_t *offsets = gemm->row_offsets + segment * gemm->offsets_per_segment + first;
    UNROLLED_FOR (int i = 0; i < rows; i++)
        left[i] = (const char *)((uintptr_t)gemm->left.data + (uintptr_t)offsets[i]);
    UNROLLED_FOR (int i = 0; i < rows; i++) {
        if (offsets[i] != gemm->padding)
            return true;
    }
    return false;
}

INLINE void multiply_tile(const PanelGemm *gemm, int64_t first, Prefetch *prefetch, Accumulate accumulate,
                          TileSize size) {
    if (gemm->finish.destination.data)
        prefetch_tile(gemm->finish.destination, first, size, prefetch_to_write);
    if (gemm->finish.addend.data)
        prefetch_tile(gemm->finish.addend, first, size, prefetch_line);
    Floats sums[NARROW_TILE_ROWS][PANEL_VECTORS];
    start_tile(sums, gemm->finish.initial, first, size);
    const char *left[NARROW_TILE_ROWS];
    if (gemm->row_offsets) {
        UNROLLED_FOR (int i = 0; i < size.rows; i++)
            left[i] = (const char *)((uintptr_t)gemm->left.data + (uintptr_t)gemm->row_offsets[first + i]);
    } else {
        left[0] = gemm->left.data + first * gemm->left.step;
        UNROLLED_FOR (int i = 1; i < size.rows; i++)
            left[i] = left[i - 1] + gemm->left.step;
    }
    const char *right = gemm->right.data;
    const ptrdiff_t right_step = size.vectors == PANEL_VECTORS ? PANEL_WIDTH * WORD : gemm->right.step;
    // The smallest tiles are limited by their loads as it is.
    const bool prefetches = size.rows > 1 && size.vectors > 1;
    Prefetch ahead = *prefetch;
    for (int64_t segment = 0; segment < gemm->n_segments; segment++) {
        if (gemm->offsets_per_segment && !find_window_rows(gemm, segment, first, size.rows, left)) {
            right += gemm->length * right_step;
            continue;
        }
        ptrdiff_t at = gemm->segments[segment];
        const ptrdiff_t end = at + gemm->length * WORD;
        for (; at <= end - WORDS_TOGETHER * WORD; at += WORDS_TOGETHER * WORD) {
            if (prefetches)
                prefetch_line(ahead.next += ahead.step);
            UNROLLED_FOR (int i = 0; i < WORDS_TOGETHER; i++, right += right_step)
                multiply_word(sums, left, at + i * WORD, right, accumulate, size);
        }
        for (; WORDS_TOGETHER > 1 && at < end; at += WORD, right += right_step)
            multiply_word(sums, left, at, right, accumulate, size);
    }
    prefetch->next = ahead.next;
    finish_tile(sums, &gemm->finish, first, 0, size);
}

typedef void (*TileRoutine)(const PanelGemm *gemm, int64_t first, Prefetch *prefetch);

INLINE int tallest_tile(int vectors) { return vectors == PANEL_VECTORS ? WIDE_TILE_ROWS : NARROW_TILE_ROWS; }

// For each width there are tiles of 1 to WIDE_TILE_ROWS rows, and then the tallest.
enum { TILE_HEIGHTS = WIDE_TILE_ROWS + 1, EVENED_TILES = 3 };

INLINE void multiply_panel(const PanelGemm *gemm, const TileRoutine tiles[][TILE_HEIGHTS]) {
    const int vectors = (int)divide_up(gemm->columns, LANES);
    const int tallest = tallest_tile(vectors);
    Prefetch prefetch = {gemm->right.data};
    if (gemm->weight_prefetch.size) {
        const int64_t rounds = divide_up(gemm->rows, tallest) * gemm->n_segments * (gemm->length / WORDS_TOGETHER);
        prefetch = (Prefetch){gemm->weight_prefetch.data,
                              min_i64(CACHE_LINE, divide_up((int64_t)gemm->weight_prefetch.size, max_i64(1, rounds)))};
    }
    int64_t first = 0;
    // A short tile waits on its own sums, so the last few share their rows evenly.
    const int64_t evened = gemm->rows % tallest ? EVENED_TILES * WIDE_TILE_ROWS : 0;
    for (; gemm->rows - first > evened; first += tallest)
        tiles[vectors - 1][TILE_HEIGHTS - 1](gemm, first, &prefetch);
    for (int64_t left = divide_up(gemm->rows - first, WIDE_TILE_ROWS); left > 0; left--) {
        const int64_t height = divide_up(gemm->rows - first, left);
        tiles[vectors - 1][height - 1](gemm, first, &prefetch);
        first += height;
    }
}

// One row has too few sums in a panel to hide their latency, so this takes several whole panels at a time.
INLINE void multiply_row_tile(const PanelGemm *gemm, int64_t first, int panels) {
    const TileSize size = {panels, PANEL_VECTORS, PANEL_WIDTH};
    const ptrdiff_t panel_size = gemm->length * PANEL_WIDTH * WORD;
    Floats sums[NARROW_TILE_ROWS][PANEL_VECTORS];
    start_tile(sums, gemm->finish.initial, first, size);
    const char *left = gemm->left.data;
    const char *right = gemm->right.data + first * panel_size;
    for (int64_t word = 0; word < gemm->length; word++, right += PANEL_WIDTH * WORD) {
        UNROLLED_FOR (int i = 0; i < panels; i++)
            multiply_word(sums + i, &left, word * WORD, right + i * panel_size, multiply_add,
                          (TileSize){1, PANEL_VECTORS});
    }
    finish_tile(sums, &gemm->finish, first, 0, size);
}

// clang-format off
#if REGISTERS == 32
#define EACH_WIDTH(X, ...) X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__)
#else
#define EACH_WIDTH(X, ...) X(1, __VA_ARGS__) X(2, __VA_ARGS__)
#endif
#define EACH_HEIGHT(X, ...) X(1, __VA_ARGS__) X(2, __VA_ARGS__) X(3, __VA_ARGS__) X(4, __VA_ARGS__) X(5, __VA_ARGS__) \
    X(6, __VA_ARGS__) X(8, __VA_ARGS__)

#define TILE_ROUTINE(rows, vectors, name, accumulate) \
    static void name##_##rows##_by_##vectors(const PanelGemm *gemm, int64_t first, Prefetch *prefetch) { \
        multiply_tile(gemm, first, prefetch, accumulate, (TileSize){rows, vectors, gemm->columns}); \
    }
#define TILE_ROUTINES(vectors, ...) EACH_HEIGHT(TILE_ROUTINE, vectors, __VA_ARGS__)
#define LIST_TILE(rows, vectors, name) \
    (vectors) == PANEL_VECTORS && (rows) > WIDE_TILE_ROWS ? name##_6_by_##vectors : name##_##rows##_by_##vectors,
#define LIST_TILES(vectors, name) {EACH_HEIGHT(LIST_TILE, vectors, name)},
#define PANEL_ROUTINE(name, accumulate) \
    EACH_WIDTH(TILE_ROUTINES, name, accumulate) \
    static void name(const PanelGemm *gemm) { \
        static const TileRoutine tiles[][TILE_HEIGHTS] = {EACH_WIDTH(LIST_TILES, name)}; \
        multiply_panel(gemm, tiles); \
    }
// clang-format on
