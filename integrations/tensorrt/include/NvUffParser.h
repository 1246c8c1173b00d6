// The helpers of TensorRT 8's samples include this, whatever they parse.
#pragma once

#include "NvInfer.h"

namespace nvuffparser {
KILN_TRT_MISSING_TYPE(OldFormats, IUffParser)
KILN_TRT_MISSING_CALL(OldFormats, createUffParser)
inline void shutdownProtobufLibrary() noexcept {}
} // namespace nvuffparser
