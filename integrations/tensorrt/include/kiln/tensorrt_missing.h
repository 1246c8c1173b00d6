// The parts of TensorRT that Kiln leaves out. A program may name these types, but fails to compile, with the reason,
// where it derives from one, makes one or calls it.
#pragma once

#include <type_traits>

#define KILN_TRT_NO_PLUGINS                                                                                          \
    "Kiln does not have TensorRT's plugin classes. Write the operator for <kiln/plugin.h>, and use it from an ONNX " \
    "model."
#define KILN_TRT_NO_CONTROL \
    "Kiln does not have TensorRT's loop, conditional, assertion and RNN layers. Parse them from an ONNX model."
#define KILN_TRT_NO_OLD_FORMATS "Kiln reads neither Caffe nor UFF models. Convert the model to ONNX."
#define KILN_TRT_NO_SELECTOR "Kiln does not have TensorRT's algorithm selector."

// `Feature<Tag>` is an error wherever it has to be complete.
#define KILN_TRT_MISSING_FEATURE(Feature, reason) \
    template <typename Tag> struct Feature { static_assert(!std::is_same<Tag, Tag>::value, reason); };

#define KILN_TRT_MISSING_TYPE(Feature, Name) using Name = ::kiln_trt::Feature<struct Name##Tag>;

#define KILN_TRT_MISSING_CALL(Feature, function)                   \
    template <typename Tag = void, typename... Arguments>          \
    ::kiln_trt::Feature<Tag> *function(Arguments &&...) noexcept { \
        return new ::kiln_trt::Feature<Tag>;                       \
    }

namespace kiln_trt {
KILN_TRT_MISSING_FEATURE(Plugins, KILN_TRT_NO_PLUGINS)
KILN_TRT_MISSING_FEATURE(ControlFlow, KILN_TRT_NO_CONTROL)
KILN_TRT_MISSING_FEATURE(OldFormats, KILN_TRT_NO_OLD_FORMATS)
KILN_TRT_MISSING_FEATURE(AlgorithmSelector, KILN_TRT_NO_SELECTOR)
} // namespace kiln_trt

namespace nvinfer1 {
KILN_TRT_MISSING_TYPE(Plugins, IPluginV2)
KILN_TRT_MISSING_TYPE(Plugins, IPluginV2Ext)
KILN_TRT_MISSING_TYPE(Plugins, IPluginV2IOExt)
KILN_TRT_MISSING_TYPE(Plugins, IPluginV2DynamicExt)
KILN_TRT_MISSING_TYPE(Plugins, IPluginV3)
KILN_TRT_MISSING_TYPE(Plugins, IPluginV2Layer)
KILN_TRT_MISSING_TYPE(Plugins, IPluginV3Layer)
KILN_TRT_MISSING_TYPE(Plugins, IPluginCreator)
KILN_TRT_MISSING_TYPE(Plugins, IPluginCreatorInterface)
KILN_TRT_MISSING_TYPE(Plugins, IPluginCreatorV3One)
KILN_TRT_MISSING_TYPE(Plugins, IPluginRegistry)
KILN_TRT_MISSING_TYPE(Plugins, PluginField)
KILN_TRT_MISSING_TYPE(Plugins, PluginFieldCollection)
KILN_TRT_MISSING_TYPE(Plugins, PluginTensorDesc)
KILN_TRT_MISSING_TYPE(Plugins, DynamicPluginTensorDesc)
KILN_TRT_MISSING_TYPE(Plugins, DimsExprs)
KILN_TRT_MISSING_TYPE(Plugins, IExprBuilder)
KILN_TRT_MISSING_TYPE(Plugins, ILoggerFinder)
KILN_TRT_MISSING_TYPE(ControlFlow, ILoop)
KILN_TRT_MISSING_TYPE(ControlFlow, IIfConditional)
KILN_TRT_MISSING_TYPE(ControlFlow, IAssertionLayer)
KILN_TRT_MISSING_TYPE(ControlFlow, IRNNv2Layer)
KILN_TRT_MISSING_TYPE(ControlFlow, RNNOperation)
KILN_TRT_MISSING_TYPE(ControlFlow, TripLimit)
KILN_TRT_MISSING_TYPE(AlgorithmSelector, IAlgorithmSelector)
} // namespace nvinfer1

KILN_TRT_MISSING_CALL(Plugins, getPluginRegistry)
#define REGISTER_TENSORRT_PLUGIN(Creator) static_assert(false, KILN_TRT_NO_PLUGINS)
