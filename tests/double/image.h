// What the double's NVRTC makes in place of a cubin: this header, then a shared object for the host.
#pragma once

#include <stdint.h>

#define IMAGE_MAGIC "EMULATED"

typedef struct {
    char magic[sizeof IMAGE_MAGIC - 1];
    int64_t sm;
    uint64_t size;
} ImageHeader;
