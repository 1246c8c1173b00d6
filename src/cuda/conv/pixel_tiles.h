// The host side of cuda/conv/pixel_tiles.cuh, which runs depthwise convolutions and the first half of a channel gate.
#pragma once

#include "cuda/map/memory_bound.h"

// The first parameters of a Config.
enum {
    TILE_WIDTH, // a thread's tile has this many channels of rows x columns pixels
    TILE_ROWS,
    TILE_COLUMNS,
    TILE_CHANNEL_THREADS, // a block has this many threads along the channels, for each of PIXEL_THREADS tiles
    TILE_PIXEL_THREADS,
    TILE_EARLY_CONSTANTS, // whether the weights are loaded while the previous kernel still runs
    TILE_PARAMETERS
};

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
void pixel_tiles_write(Prelude *prelude, const PixelWork *work, const int32_t *parameters);
// How many blocks share the pixels of one sample.
Dim pixel_tiles_parts(const Shape *image, const int32_t *parameters);
Dim pixel_tiles_blocks(const Shape *image, const int32_t *parameters);
static inline int pixel_tiles_threads(const int32_t *parameters) {
    return parameters[TILE_CHANNEL_THREADS] * parameters[TILE_PIXEL_THREADS];
}
void pixel_tiles_describe(const Config *config, Text *text);
