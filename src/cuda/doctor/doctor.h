// The GPU's side of `kiln doctor`.
#pragma once

#include "backend/device.h"

typedef struct {
    Arena *arena;
    kiln_write_fn write;
    void *user;
} Report;

// One line, in two columns.
void report_line(Report *report, const char *subject, const char *format, ...) PRINTF_LIKE(3, 4);

// Looks at every GPU, or with `only_chosen` at the one in the options, which must then exist. Fails if one is unfit.
void examine_gpus(Report *report, const DeviceOptions *options, bool only_chosen);
// Tests nearly all the free memory of the GPU in the options. Fails with KILN_DEVICE_FAULT if a word is bad.
void test_free_memory(Report *report, const DeviceOptions *options);
