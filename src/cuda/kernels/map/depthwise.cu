// A depthwise convolution with its epilogue, all of it in the generated make_tile().
#include "prelude.cuh"

#include "map/pixel_tiles.cuh"
