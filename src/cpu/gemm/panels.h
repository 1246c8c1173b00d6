// Matrices in the forms that the panel routines take.
//
// A packed matrix is panels of Routines.panel_width columns, one after another. A panel has a row for each word of
// depth. The last may be narrower, but is padded with zeros to whole vectors.
#pragma once

#include "base/dtype.h"
#include "cpu/simd/staged.h"

// What a word holds, and how words are multiplied.
typedef struct {
    const Routines *routines;
    PanelRoutine multiply;
    int per_word; // one float, two int16 or four bytes
    // Added to each byte of operand A, to suit the instruction. An extra row of each panel takes it back.
    int left_shift;
} Arithmetic;

static inline Arithmetic float_arithmetic(const Routines *routines) {
    return (Arithmetic){routines, routines->multiply_floats, 1};
}
// False if products of these types have no panel routine.
bool arithmetic_for(const Routines *routines, DType left, DType right, Arithmetic *arithmetic);

// Converts a matrix with any steps, of floats up to 32 bits or of 8-bit integers.
void read_floats(const Routines *routines, Rows to, StridedBlock from, DType dtype, int64_t rows, int64_t columns);
// Converts rows of operand A, each to whole words.
void read_left(const Arithmetic *arithmetic, Rows to, StridedBlock from, DType dtype, int64_t rows, int64_t depth);
// The byte that operand A's padding is filled with.
static inline uint8_t left_zero(const Arithmetic *arithmetic) { return (uint8_t)arithmetic->left_shift; }

// The panel that starts at `column`, in a packed matrix with this many rows to a panel.
static inline Rows panel_at(const Routines *routines, const void *packed, int64_t rows, int64_t columns,
                            int64_t column) {
    int64_t width = min_i64(routines->panel_width, round_up(columns - column, routines->lanes));
    return (Rows){(char *)packed + column * rows * WORD, width * WORD};
}

// Fills rows of a panel from `from`, which has a row for each column. NULL data gives zeros.
void pack_panel(const Arithmetic *arithmetic, Rows panel, StridedBlock from, DType dtype, int64_t columns,
                int64_t depth);
// Makes the extra row after `words` rows of a panel: the sums that a product with a shifted operand A starts from.
void pack_correction(const Arithmetic *arithmetic, Rows panel, int64_t words);
// Packs a whole matrix of floats.
void pack_floats(const Routines *routines, void *packed, StridedBlock from, DType dtype, int64_t columns,
                 int64_t depth);

// The sizes of a matrix at `panels` for StagedRoutines, whose columns have this many bytes.
static inline StagedWeights staged_weights(const StagedRoutines *staged, char *panels, int64_t columns, int64_t size) {
    return (StagedWeights){panels, round_up(divide_up(size, WORD), staged->step_words),
                           round_up(columns, staged->panel_width)};
}
// Fills its panels from `from`, which has a row of `size` bytes for each column.
void pack_words(const Routines *routines, const StagedRoutines *staged, const StagedWeights *to, Rows from,
                int64_t columns, int64_t size);

// finish.out = finish.initial + left * packed ..., for columns `first` to below `end` of a packed float matrix.
typedef struct {
    Rows left;
    const void *packed;
    int64_t rows, columns, depth;
    Finish finish;
} FloatGemm;

void multiply_packed(const Routines *routines, const FloatGemm *gemm, int64_t first, int64_t end);
// A product of plain rows, each of `depth` words. Set `weight_prefetch` afterwards, if anything is.
PanelGemm plain_panel_gemm(Rows left, Rows right, int64_t rows, int64_t columns, int64_t depth, Finish finish);
