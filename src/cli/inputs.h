// The inputs of a run: from files, or made up.
#pragma once

#include "cli/flags.h"
#include "cli/host_tensor.h"

extern const Flag input_flags[];

// Reads .npy, an .npz with one array, an ONNX .pb tensor, or raw elements. A raw file takes the shape `expected`,
// in which one size may be -1.
Tensor read_input(const char *path, const kiln_tensor_info *input, HostShape expected);

// The shape that a profile was tuned for.
HostShape usual_shape(const kiln_engine *engine, int profile, const kiln_tensor_info *input);

// The first shape that --shape gives the input; of a range, the middle one.
HostShape shape_from_flags(const Arguments *arguments, const char *input, HostShape fallback);

// As read_npz; but an .npy, or a lone array that was saved without a name, is for the engine's lone input.
Tensors read_named_arrays(const char *path, const kiln_engine *engine);

// All the engine's inputs, in its order: from the files that the flags name, or random if they name none.
Tensors inputs_from_flags(const Arguments *arguments, const kiln_engine *engine);
bool has_input_files(const Arguments *arguments);
