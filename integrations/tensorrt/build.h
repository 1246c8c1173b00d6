// One build of a network.
#pragma once

#include "config.h"
#include "network.h"

typedef struct {
    Network *network;
    Object *config;
    const kiln_trt_calibrator *calibrator; // may be NULL
    kiln_options *options;
} Build;

// Builds with the options as they are now. The engine ends with the CATCH, unless the caller clears its place.
kiln_engine **build_engine(const Build *build);
// The same in int8, with ranges from the calibrator and the tensors.
kiln_engine **build_int8_engine(const Build *build);
