// Kiln has the usual plugins of ONNX models, such as EfficientNMS_TRT, as operators. They need no registering.
#pragma once

#include "NvInfer.h"

inline bool initLibNvInferPlugins(void * /* logger */, char const * /* namespace */) { return true; }
