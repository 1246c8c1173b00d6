// Products of 8- and 16-bit operands by instructions that want operand A staged: copied into rows of their own.
#pragma once

#include "cpu/simd/routines.h"

// Operand B: whole panels that follow each other, with a row for each word of depth. Padding is zeros.
typedef struct {
    char *panels;
    int64_t words;   // of depth, a multiple of StagedRoutines.step_words
    int64_t columns; // a multiple of StagedRoutines.panel_width
    char *notes;     // what StagedRoutines.annotate wrote
} StagedWeights;

// The product of some rows with some panels. Sums are float32 or int32.
typedef struct {
    // Rows that are padded with zeros to whole cache lines; or, where there is an `analyze`, what that made of each
    // tile. They, and the sums, have room for whole tiles.
    Rows left;
    bool left_is_signed; // of bytes
    const StagedWeights *weights;
    int64_t rows, column, columns; // the last two are multiples of the panel width
    Rows sums;
    // Where there is an `analyze`, these must be all the weights' words, and false.
    int64_t words;         // of depth, in whole steps
    bool accumulates;      // adds to the sums
    Bytes weight_prefetch; // is fetched into the cache meanwhile
} StagedGemm;

typedef struct StagedRoutines {
    int tile_rows, panel_width, step_words;
    double word_ns; // for one word of one row with one panel
    void (*multiply)(const StagedGemm *gemm);
    // Asks the system's leave, the first time. May be NULL.
    bool (*is_permitted)(void);
    // A thread calls these before and after it multiplies. May be NULL.
    void (*begin)(void);
    void (*end)(void);

    // The rest is NULL, unless the kernel is exact only within bounds, which it finds from both operands' values.
    int64_t (*notes_size)(int64_t words, int64_t columns);
    // Writes the notes, and may recode the panels.
    void (*annotate)(const StagedWeights *weights);
    int64_t (*analysis_size)(int64_t words);
    // Rewrites the rows of one tile for the kernel.
    void (*analyze)(const StagedWeights *weights, void *to, Rows from, int64_t rows, bool is_signed);
} StagedRoutines;

// NULL if there are none for these types to go with `routines`.
const StagedRoutines *staged_routines_for(const Routines *routines, DType left, DType right);

// Rows of this many bytes start an odd number of cache lines apart, so that those of a tile fall in different sets.
static inline ptrdiff_t staged_row_step(int64_t size) { return (divide_up(size, CACHE_LINE) | 1) * CACHE_LINE; }

extern const StagedRoutines staged_avx2_bytes, staged_avx512_bfloats, staged_amx_bytes, staged_amx_bfloats;
