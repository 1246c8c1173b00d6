// ONNX's .pb tensor files, as found in its test data and model zoo.
#pragma once

#include "cli/files.h"
#include "cli/host_tensor.h"

Tensor read_tensor_proto(Bytes file, const char *path);
