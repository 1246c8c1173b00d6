// Pooling, and convolution in groups that are no wider than a vector. Channels lie along the vectors.
//
// A tile is one vector of channels for WINDOW_TILE outputs. It loads each pixel once for a whole run of taps.
#pragma once

#include "cpu/simd/microkernel.h"

typedef struct {
    Floats (*pool)(Floats, Floats); // NULL for a convolution
    float identity;
    int group;
    bool repeats;  // each channel serves several columns
    int64_t lanes; // that are in use
    // The channels that the vector in hand reads, and which of them each lane takes.
    int64_t channel, channels;
    Ints sources;
} WindowKind;

// Pixels `first` to below `end` are inside the image. Unless `is_cut`, that is all of them.
INLINE void slide_run(Floats *sums, const SlidingWindow *window, const char *input, const char *weights, int taps,
                      bool is_cut, int64_t first, int64_t end, WindowKind kind) {
    const unsigned inside = (1U << max_i64(0, min_i64(end, WINDOW_TILE + MAX_RUN_TAPS))) -
                            (1U << max_i64(0, min_i64(min_i64(first, end), WINDOW_TILE + MAX_RUN_TAPS)));
    const ptrdiff_t step = window->pixels.step;
    UNROLLED_FOR (int partner = 0; partner < kind.group; partner++) {
        Floats factors[MAX_RUN_TAPS];
        UNROLLED_FOR (int tap = 0; tap < taps; tap++)
            factors[tap] =
                kind.pool ? splat(0) : load(weights + tap * window->tap_step + partner * window->weights.step);
        const char *from = input;
        UNROLLED_FOR (int pixel = 0; pixel < WINDOW_TILE + taps - 1; pixel++, from += step) {
            // Otherwise the addresses are all computed ahead, and spilled.
            __asm__ volatile("" : "+r"(from));
            if (is_cut && !(inside >> pixel & 1))
                continue;
            const Floats x = permute(load_up_to((const float *)from, kind.channels), kind.sources ^ partner);
            UNROLLED_FOR (int tap = 0; tap < taps; tap++) {
                const int i = pixel - tap;
                if (i >= 0 && i < WINDOW_TILE)
                    sums[i] = kind.pool ? kind.pool(x, sums[i]) : multiply_add(x, factors[tap], sums[i]);
            }
        }
    }
}

INLINE void slide_lines(Floats *sums, const SlidingWindow *window, const TapRun *run, int64_t first, int64_t column,
                        int taps, WindowKind kind) {
    const char *input = window->pixels.data + first * window->pixels.step + kind.channel * WORD + run->input;
    const char *weights = kind.pool ? input : window->weights.data + column * WORD + run->weights;
    if (kind.lanes == LANES && first >= run->first && first + WINDOW_TILE + taps - 1 <= run->end) {
        for (int64_t line = 0; line < window->n_lines; line++)
            slide_run(sums, window, input + window->lines[line][0], weights + window->lines[line][1], taps, false, 0, 0,
                      kind);
        return;
    }
    for (int64_t line = 0; line < window->n_lines; line++)
        slide_run(sums, window, input + window->lines[line][0], weights + window->lines[line][1], taps, true,
                  run->first - first, run->end - first, kind);
}

INLINE void find_channels(WindowKind *kind, const SlidingWindow *window, int64_t column) {
    kind->channel = column;
    kind->channels = kind->lanes;
    kind->sources = floats_to_ints(lane_numbers());
    if (!kind->repeats)
        return;
    const int64_t multiplier = window->multiplier, phase = (window->phase + column) % multiplier;
    kind->channel = (window->phase + column) / multiplier;
    kind->channels = divide_up(phase + kind->lanes, multiplier) & (LANES - 1);
    kind->sources = floats_to_ints((lane_numbers() + (float)phase) / (float)multiplier);
}

INLINE void window_tile(const SlidingWindow *window, int64_t first, int64_t column, WindowKind kind) {
    const Finish *finish = &window->finish;
    find_channels(&kind, window, column);
    Floats sums[WINDOW_TILE];
    UNROLLED_FOR (int i = 0; i < WINDOW_TILE; i++)
        sums[i] = splat(kind.identity);
    for (const TapRun *run = window->runs; run < window->runs + window->n_runs; run++) {
        if (run->taps == 3)
            slide_lines(sums, window, run, first, column, 3, kind);
        else if (run->taps == 2)
            slide_lines(sums, window, run, first, column, 2, kind);
        else if (run->taps == 1 || kind.pool || kind.group > 1)
            slide_lines(sums, window, run, first, column, 1, kind);
        else if (run->taps == 4)
            slide_lines(sums, window, run, first, column, 4, kind);
        else
            slide_lines(sums, window, run, first, column, MAX_RUN_TAPS, kind);
    }
    if (finish->initial.data) {
        UNROLLED_FOR (int i = 0; i < WINDOW_TILE; i++)
            sums[i] += load_up_to((const float *)finish->initial.data + column, kind.lanes);
    }
    const int64_t count = window->count - first;
    const Rows addend = rows_at(finish->addend, first, column), out = rows_at(finish->out, first, column);
    const Floats low = splat(finish->low), high = splat(finish->high);
    const bool clamps = finish->clamps;
    UNROLLED_FOR (int i = 0; i < WINDOW_TILE; i++) {
        if (i >= count)
            break;
        Floats y =
            addend.data ? sums[i] + load_up_to((const float *)(addend.data + i * addend.step), kind.lanes) : sums[i];
        store_up_to((float *)(out.data + i * out.step), clamps ? at_most(high, at_least(low, y)) : y, kind.lanes);
    }
}

INLINE void slide_window(const SlidingWindow *given, WindowKind kind) {
    const SlidingWindow window = *given;
    for (int64_t first = 0; first < window.count; first += WINDOW_TILE) {
        if (window.columns < LANES) {
            kind.lanes = window.columns & (LANES - 1);
            window_tile(&window, first, 0, kind);
            continue;
        }
        // The last vector overlaps the one before it, rather than being a part.
        kind.lanes = LANES;
        for (int64_t column = 0; column < window.columns; column += LANES)
            window_tile(&window, first, min_i64(column, window.columns - LANES), kind);
    }
}

static void pool_max(const SlidingWindow *window) { slide_window(window, (WindowKind){vector_max, -INFINITY, 1}); }
static void pool_sum(const SlidingWindow *window) { slide_window(window, (WindowKind){vector_add, 0, 1}); }
static void convolve_ones(const SlidingWindow *window) { slide_window(window, (WindowKind){.group = 1}); }
static void convolve_repeated(const SlidingWindow *window) {
    slide_window(window, (WindowKind){.group = 1, .repeats = true});
}
static void convolve_twos(const SlidingWindow *window) { slide_window(window, (WindowKind){.group = 2}); }
static void convolve_fours(const SlidingWindow *window) { slide_window(window, (WindowKind){.group = 4}); }
#if LANES >= 8
static void convolve_eights(const SlidingWindow *window) { slide_window(window, (WindowKind){.group = 8}); }
#define CONVOLVE_GROUPS convolve_ones, convolve_twos, convolve_fours, convolve_eights
#else
#define CONVOLVE_GROUPS convolve_ones, convolve_twos, convolve_fours
#endif
