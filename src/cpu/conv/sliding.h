// Slides a window over an image of any rank, with the channels along the vectors. Taps in the padding are left out.
// This is all that depthwise convolution and pooling do at run time.
#pragma once

#include "cpu/gemm/geometry.h"

typedef struct {
    Geometry geometry; // as one group
    WindowRoutine routine;
    int longest_run;
    int group;          // channels that meet each other
    int64_t multiplier; // columns for each channel
    int weights_port;   // if `weights_step` is not 0
    int64_t weights_step;
} SlidingSpec;

// Sets the kernel's state, which starts with the spec, and its workspace.
void sliding_load(Kernel *kernel, const SlidingSpec *spec);
void sliding_enqueue(const Kernel *kernel, const KernelArgs *call);
// On one thread, at the typical shape.
double sliding_ns(const Routines *routines, const SlidingSpec *spec);
