// Named ranges for profilers such as Nsight Systems, through the protocol that NVTX's headers implement.
#pragma once

#include "backend/device.h"

// Sets the device's push_range and pop_range, if the process runs under a profiler.
void profiler_attach(Device *device);
