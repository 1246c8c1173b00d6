// Every vector routine, and the table of them. Each instruction set's file includes this after its primitives.
#pragma once

#include "cpu/simd/block_routines.h"
#include "cpu/simd/cache_routines.h"
#include "cpu/simd/microkernel.h"
#include "cpu/simd/sliding_window.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/weight_routines.h"
#include "cpu/simd/winograd_transforms.h"

// Sums of 32 bits wrap, and nothing narrower is ever summed.
INLINE Floats add_pairs(Floats left, Floats right, Floats sum) {
    return (Floats)((Words)sum + (Words)dot_pairs((Ints)left, (Ints)right));
}

PANEL_ROUTINE(multiply_floats, multiply_add)
PANEL_ROUTINE(multiply_pairs, add_pairs)

static void multiply_row(const PanelGemm *gemm) {
    enum { PANELS_TOGETHER = 8 / PANEL_VECTORS };
    int64_t first = 0;
    for (; first + PANELS_TOGETHER <= gemm->rows; first += PANELS_TOGETHER)
        multiply_row_tile(gemm, first, PANELS_TOGETHER);
    for (; first + 2 <= gemm->rows; first += 2)
        multiply_row_tile(gemm, first, 2);
    if (first < gemm->rows)
        multiply_row_tile(gemm, first, 1);
}

#define ROUTINE_ENTRY(NAME, name) [ROUTINE_##NAME] = block_##name,

const Routines ROUTINES = {
    .name = ROUTINES_NAME,
    .lanes = LANES,
    .panel_width = PANEL_WIDTH,
    .block = {BLOCK_ROUTINES(ROUTINE_ENTRY)},
    .pick_columns = pick_columns,
    .count_within = count_within,
    .weigh_scores = weigh_scores,
    .decode_bias = decode_bias,
    .score_keys = score_keys,
    .weigh_values = weigh_values,
    .multiply_floats = multiply_floats,
    .multiply_row = multiply_row,
    .multiply_pairs = multiply_pairs,
    .multiply_by_floats = multiply_by_floats,
    .multiply_by_codes = multiply_by_codes,
    .stage_floats = stage_floats,
    .multiply_bytes = {multiply_bytes_by_nibbles, multiply_bytes_by_octets},
    .stage_bytes = stage_bytes,
    .widen_panel = widen_panel,
    .convolve_groups = {CONVOLVE_GROUPS},
    .convolve_repeated = convolve_repeated,
    .pool_max = pool_max,
    .pool_sum = pool_sum,
    .winograd_weights = winograd_weights,
    .winograd_input = winograd_input,
    .weighted_squares = weighted_squares,
    .winograd_output = winograd_output,
};
