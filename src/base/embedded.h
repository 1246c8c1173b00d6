// What the build puts into the library (see cmake/embed.cmake).
#pragma once

#include "base/common.h"

typedef struct {
    const char *name; // as kernels include it: "primitives/common.cuh", "ptx/basic.cuh", "base/scalar.h"
    const char *text;
} EmbeddedFile;

// The GPU kernels' sources. A NULL name ends the list.
extern const EmbeddedFile embedded_kernels[];
// A digest, in hexadecimal, of all of the library's sources: what cached choices and code are keyed by.
extern const char source_digest[];
