// What NVIDIA's management library knows, where it is installed.
#pragma once

#include "cuda/doctor/doctor.h"

// Such as "580.65.06"; NULL if it cannot tell.
const char *driver_release(Arena *arena);
// Reports ECC, and retired pages or remapped rows. Returns what is wrong with the memory, or NULL.
const char *report_memory_errors(Report *report, Device *device);
