// The host side of cuda/conv/pixel_tiles.cuh, which runs depthwise convolutions and the first half of squeeze and
// excitation.
#pragma once

#include "cuda/tactics.h"

typedef struct {
    int32_t width, rows, columns; // a thread's tile has `width` channels of rows x columns pixels
    int32_t channel_threads,
        pixel_threads;       // a block has this many threads along the channels, for each of so many tiles
    int32_t early_constants; // whether the weights are loaded while the previous kernel still runs
} PixelTiling;

typedef struct PixelWork PixelWork;
struct PixelWork {
    const Group *group;
    const Shape *image; // [N, spatial..., C] with a static C
    const Node *conv;   // the depthwise convolution of that shape, or NULL
    // Stores what belongs to one element, once `conv` is provided. With `sums_pixels`, returns the value to sum.
    Value (*finish)(const PixelWork *work, Formula *formula, const Dim *coordinates);
    const void *argument;
    bool sums_pixels;
};

// Whether a GROUP_CONV has one float filter for each channel.
bool group_is_depthwise(const Group *group);
// Adds the `count` most promising tilings.
void pixel_tiles_propose(const Device *device, const PixelWork *work, Proposals *proposals, int count);
// Defines all that the kernel takes from its prelude.
void pixel_tiles_write(Prelude *prelude, const PixelWork *work, const PixelTiling *config);
// How many blocks share the pixels of one sample.
Dim pixel_tiles_parts(const Shape *image, const PixelTiling *config);
Dim pixel_tiles_blocks(const Shape *image, const PixelTiling *config);
static inline int pixel_tiles_threads(const PixelTiling *config) {
    return config->channel_threads * config->pixel_threads;
}
void pixel_tiles_describe(const Config *opaque, Text *text);
