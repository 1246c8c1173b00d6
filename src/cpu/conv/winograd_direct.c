#include "cpu/conv/winograd.h"

static int side_of(const WinogradVariant *variant) { return variant->outputs + WINOGRAD_TAPS - 1; }
static int window_lines(const WinogradVariant *variant) { return variant->axes == 2 ? WINOGRAD_TAPS : 1; }

void direct_tile_fill(const DirectTile *tile, int64_t tap, const WinogradPatch *patch) {
    const WinogradVariant *variant = tile->variant;
    const size_t size = (size_t)variant->channels * WORD;
    for (int point = 0; point < variant->points; point++) {
        const int line = point / side_of(variant), pixel = point % side_of(variant);
        float *to = tile->values + point * variant->depth + tap * variant->channels;
        if (line >= patch->first_line && line < patch->end_line && pixel >= patch->first_pixel &&
            pixel < patch->end_pixel)
            memcpy(to, patch->pixels.data + line * patch->line_step + pixel * patch->pixels.step, size);
        else
            memset(to, 0, size);
    }
}

WinogradEnergy direct_tile_energy(const DirectTile *tile) {
    const WinogradVariant *variant = tile->variant;
    float of_pixels[WINOGRAD_MAX_POINTS * WINOGRAD_MAX_POINTS] = {0};
    WinogradEnergy energy = {0, INFINITY};
    for (int point = 0; point < variant->points; point++) {
        for (int64_t at = 0; at < variant->depth; at += variant->channels)
            of_pixels[point] += tile->routines->weighted_squares(tile->values + point * variant->depth + at,
                                                                 tile->weights.importance, variant->channels);
        energy.total += of_pixels[point];
    }
    for (int64_t line = 0; line < tile->lines; line++) {
        for (int64_t pixel = 0; pixel < tile->pixels; pixel++) {
            float window = 0;
            for (int tap = 0; tap < window_lines(variant) * WINOGRAD_TAPS; tap++)
                window += of_pixels[(line + tap / WINOGRAD_TAPS) * side_of(variant) + pixel + tap % WINOGRAD_TAPS];
            energy.least_window = window < energy.least_window ? window : energy.least_window;
        }
    }
    return energy;
}

void direct_tile_convolve(const DirectTile *tile, int64_t line, int64_t column, int64_t columns, Finish finish) {
    const WinogradVariant *variant = tile->variant;
    const ptrdiff_t pixel_step = variant->depth * WORD, line_step = side_of(variant) * pixel_step;
    const int64_t length = WINOGRAD_TAPS * variant->depth;
    tile->routines->multiply_floats(&(PanelGemm){
        .left = {(char *)tile->values + line * line_step, pixel_step},
        .segments = (ptrdiff_t[]){0, line_step, 2 * line_step},
        .n_segments = window_lines(variant),
        .length = length,
        .right =
            panel_at(tile->routines, tile->weights.plain, window_lines(variant) * length, variant->columns, column),
        .rows = tile->pixels,
        .columns = columns,
        .finish = finish,
    });
}
