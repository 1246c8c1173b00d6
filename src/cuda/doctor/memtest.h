// Writes patterns over GPU memory, and finds the words that do not keep them.
#pragma once

#include "backend/device.h"

enum { MAX_BAD_WORDS = 32 };

typedef struct {
    void *data;
    size_t size; // a multiple of 16
} Region;

typedef struct {
    uint64_t address;
    uint64_t bits; // all that were ever wrong
} BadWord;

typedef struct {
    uint64_t n_bad_reads;
    int n_bad_words; // the first that were found
    BadWord bad_words[MAX_BAD_WORDS];
    double bytes_per_us, copy_bytes_per_us; // both count reading and writing
} MemoryVerdict;

// It reports progress between the sweeps, to the device's log.
MemoryVerdict test_regions(Device *device, const Region *regions, int n_regions);
