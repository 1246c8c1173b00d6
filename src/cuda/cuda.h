// The GPU back end.
#pragma once

#include "backend/device.h"

// Whether a driver is installed and reports a GPU, usable or not. It never fails.
bool cuda_is_present(void);
// Fails with KILN_NO_DEVICE, and the remedy, if the driver or the GPU is missing or unfit.
Device *cuda_open(Arena *arena, const DeviceOptions *options);
// Sets just the tactics of `device`. It needs no driver.
void cuda_list_tactics(Device *device);
// Fails as cuda_open does if no NVRTC can compile for the device. Running a saved engine needs none.
// Returns its major version, which is the least of a driver that loads its code.
int cuda_require_compiler(Device *device);
