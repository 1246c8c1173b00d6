// An interface that NVIDIA's sample helpers implement. The parser does not use it.
#pragma once

#include "NvInfer.h"

namespace nvonnxparser {

class IOnnxConfig {
  public:
    using Verbosity = int32_t;
    virtual ~IOnnxConfig() = default;

#define KILN_TRT_ABSTRACT(Type, Name) \
    virtual void set##Name(Type) = 0; \
    virtual Type get##Name() const = 0;

    KILN_TRT_ABSTRACT(nvinfer1::DataType, ModelDtype)
    KILN_TRT_ABSTRACT(char const *, ModelFileName)
    KILN_TRT_ABSTRACT(char const *, TextFileName)
    KILN_TRT_ABSTRACT(char const *, FullTextFileName)
    KILN_TRT_ABSTRACT(bool, PrintLayerInfo)
    KILN_TRT_ABSTRACT(Verbosity, VerbosityLevel)
    virtual void addVerbosity() = 0;
    virtual void reduceVerbosity() = 0;
#if NV_TENSORRT_MAJOR < 10
    virtual void destroy() = 0;
#endif
};

} // namespace nvonnxparser
