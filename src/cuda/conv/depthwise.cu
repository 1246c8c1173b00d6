// A depthwise convolution with its epilogue, all of it in the generated make_tile().
#include "prelude.cuh"

#include "conv/pixel_tiles.cuh"
