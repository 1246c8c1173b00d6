// What attention does between its two products.
#pragma once

#include "cpu/simd/math.h"

static void decode_bias(float *scores, float *bias, const void *bits, int64_t count) {
    for (int64_t at = 0; at < count; at += LANES) {
        const Words words = (Words)load_up_to((const float *)bits + at, count - at), kept = (words & 1) - 1;
        store_up_to(bias + at, (Floats)(words & ~1U), count - at);
        store_up_to(scores + at, (Floats)((Words)load_up_to(scores + at, count - at) & kept), count - at);
    }
}

INLINE void scale_scores(ScoreRow *row, const float *bias, Floats scale) {
    float *scores = row->scores;
    const int64_t count = row->count;
    // A NaN among the scores reaches the sum, so the maximum need not keep it.
    Floats top = splat(row->highest);
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) {
        const Floats x = multiply_add(load(scores + at), scale, bias ? load(bias + at) : splat(0));
        store(scores + at, x);
        top = at_least(x, top);
    }
    if (at < count) {
        Floats x =
            multiply_add(load_part(scores + at, count - at), scale, bias ? load_part(bias + at, count - at) : splat(0));
        x = choose(less(lane_numbers(), splat((float)(count - at))), x, splat(-INFINITY));
        store(scores + at, x);
        top = at_least(x, top);
    }
    row->highest = combine_lanes(top, at_least);
}

// For x that is at most 0, or NaN.
INLINE Floats exp_of_negative(Floats x) {
    return choose(less(x, splat(EXP_LOWEST)), splat(0), exp_in_range(at_least(splat(EXP_LOWEST), x)));
}

// A short row is one chain of waits, so each pass takes all the rows, which the processor then overlaps.
static void weigh_scores(ScoreRow *rows, int64_t count, float scale) {
    for (ScoreRow *row = rows; row < rows + count; row++) {
        if (row->bias)
            scale_scores(row, row->bias, splat(scale));
        else
            scale_scores(row, NULL, splat(scale));
    }
    for (ScoreRow *row = rows; row < rows + count; row++) {
        const Floats shift = splat(row->highest == -INFINITY ? 0 : row->highest);
        Floats sum = splat(0);
        for (float *at = row->scores, *end = at + row->count; at < end; at += LANES) {
            const Floats weights = exp_of_negative(load(at) - shift);
            store(at, weights);
            sum += weights;
        }
        row->total = combine_lanes(sum, vector_add);
    }
}
