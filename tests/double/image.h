// What the double's NVRTC makes in place of a cubin: this header, then a shared object for the host.
#pragma once

#include <stdint.h>

#define IMAGE_MAGIC "EMULATED"

typedef struct {
    char magic[sizeof IMAGE_MAGIC - 1];
    int32_t sm;
    int32_t is_ptx; // so newer GPUs take it too
    uint64_t size;
} ImageHeader;
