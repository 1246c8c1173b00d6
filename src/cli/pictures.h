// Pictures, and folders of them, as batches for an input. The Python package decodes and resizes them.
#pragma once

#include "cli/flags.h"
#include "cli/host_tensor.h"

extern const Flag picture_flags[];

// Whether the path is a folder, or a file that is named as a picture.
bool is_pictures(const char *path);
// The first batch for one of the engine's inputs.
Tensor open_pictures(const char *path, const Arguments *arguments, const kiln_engine *engine,
                     const kiln_tensor_info *input);
// Overwrites each tensor that is from pictures with its next batch. False once there is none.
bool next_pictures(Tensors tensors);
bool has_further_batches(const Tensor *tensor);
// The files of the tensor's present batch.
Words picture_paths(const Tensor *tensor);
