// The helpers of TensorRT 8's samples include this, whatever they parse.
#pragma once

#include "NvInfer.h"

namespace nvcaffeparser1 {
KILN_TRT_MISSING_TYPE(OldFormats, ICaffeParser)
KILN_TRT_MISSING_CALL(OldFormats, createCaffeParser)
inline void shutdownProtobufLibrary() noexcept {}
} // namespace nvcaffeparser1
