// NumPy's .npy and .npz files.
#pragma once

#include "cli/files.h"
#include "cli/host_tensor.h"

bool is_npy(Bytes file);
// Takes either byte order and either memory order.
Tensor read_npy(Bytes file, const char *origin);
Tensors read_npz(Bytes file, const char *path);
// Writes .npy if the path ends so, else .npz.
void write_tensors(const char *path, Tensors tensors);
