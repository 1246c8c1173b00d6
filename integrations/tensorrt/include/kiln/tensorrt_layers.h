// TensorRT's tensors and layers. They belong to their network.
#pragma once

#include <NvInferRuntime.h>

#include <limits>

namespace nvinfer1 {

enum class LayerType : int32_t {
    kCONVOLUTION,
    kCAST,
    kACTIVATION,
    kPOOLING,
    kLRN,
    kSCALE,
    kSOFTMAX,
    kDECONVOLUTION,
    kCONCATENATION,
    kELEMENTWISE,
    kPLUGIN,
    kUNARY,
    kPADDING,
    kSHUFFLE,
    kREDUCE,
    kTOPK,
    kGATHER,
    kMATRIX_MULTIPLY,
    kRAGGED_SOFTMAX,
    kCONSTANT,
    kIDENTITY,
    kPLUGIN_V2,
    kSLICE,
    kSHAPE,
    kPARAMETRIC_RELU,
    kRESIZE,
    kTRIP_LIMIT,
    kRECURRENCE,
    kITERATOR,
    kLOOP_OUTPUT,
    kSELECT,
    kFILL,
    kQUANTIZE,
    kDEQUANTIZE,
    kCONDITION,
    kCONDITIONAL_INPUT,
    kCONDITIONAL_OUTPUT,
    kSCATTER,
    kEINSUM,
    kASSERTION,
    kONE_HOT,
    kNON_ZERO,
    kGRID_SAMPLE,
    kNMS,
    kREVERSE_SEQUENCE,
    kNORMALIZATION,
    kPLUGIN_V3,
    kSQUEEZE,
    kUNSQUEEZE,
    kCUMULATIVE,
    kDYNAMIC_QUANTIZE,
    kFULLY_CONNECTED = KILN_TRT_FULLY_CONNECTED,
    kONNX_NODE = KILN_TRT_ONNX_NODE,
    kRNN_V2
};
enum class ActivationType : int32_t {
    kRELU,
    kSIGMOID,
    kTANH,
    kLEAKY_RELU,
    kELU,
    kSELU,
    kSOFTSIGN,
    kSOFTPLUS,
    kCLIP,
    kHARD_SIGMOID,
    kSCALED_TANH,
    kTHRESHOLDED_RELU,
    kGELU_ERF,
    kGELU_TANH
};
enum class UnaryOperation : int32_t {
    kEXP,
    kLOG,
    kSQRT,
    kRECIP,
    kABS,
    kNEG,
    kSIN,
    kCOS,
    kTAN,
    kSINH,
    kCOSH,
    kASIN,
    kACOS,
    kATAN,
    kASINH,
    kACOSH,
    kATANH,
    kCEIL,
    kFLOOR,
    kERF,
    kNOT,
    kSIGN,
    kROUND,
    kISINF,
    kISNAN
};
enum class ElementWiseOperation : int32_t {
    kSUM,
    kPROD,
    kMAX,
    kMIN,
    kSUB,
    kDIV,
    kPOW,
    kFLOOR_DIV,
    kAND,
    kOR,
    kXOR,
    kEQUAL,
    kGREATER,
    kLESS
};
enum class PaddingMode : int32_t {
    kEXPLICIT_ROUND_DOWN,
    kEXPLICIT_ROUND_UP,
    kSAME_UPPER,
    kSAME_LOWER,
    kCAFFE_ROUND_DOWN,
    kCAFFE_ROUND_UP
};
enum class BoundingBoxFormat : int32_t { kCORNER_PAIRS, kCENTER_SIZES };
enum class CumulativeOperation : int32_t { kSUM };
enum class FillOperation : int32_t { kLINSPACE, kRANDOM_UNIFORM, kRANDOM_NORMAL };
enum class GatherMode : int32_t { kDEFAULT, kELEMENT, kND };
enum class InterpolationMode : int32_t { kNEAREST, kLINEAR, kCUBIC };
enum class MatrixOperation : int32_t { kNONE, kTRANSPOSE, kVECTOR };
enum class PoolingType : int32_t { kMAX, kAVERAGE, kMAX_AVERAGE_BLEND };
enum class ReduceOperation : int32_t { kSUM, kPROD, kMAX, kMIN, kAVG };
enum class ResizeCoordinateTransformation : int32_t { kALIGN_CORNERS, kASYMMETRIC, kHALF_PIXEL };
enum class ResizeRoundMode : int32_t { kHALF_UP, kHALF_DOWN, kFLOOR, kCEIL };
enum class ResizeSelector : int32_t { kFORMULA, kUPPER };
enum class SampleMode : int32_t { kSTRICT_BOUNDS, kWRAP, kCLAMP, kFILL, kREFLECT, kDEFAULT = 0 };
enum class ScaleMode : int32_t { kUNIFORM, kCHANNEL, kELEMENTWISE };
enum class ScatterMode : int32_t { kELEMENT, kND };
enum class TopKOperation : int32_t { kMAX, kMIN };
using ResizeMode = InterpolationMode;
using SliceMode = SampleMode;

KILN_TRT_LAST(LayerType, kDYNAMIC_QUANTIZE)

class ITensor;

} // namespace nvinfer1

namespace kiln_trt {

// Each of a network's tensors and layers has one C++ object, which is made when it is first asked for.
class Parts {
  public:
    explicit Parts(Reporter const &reporter) : mReporter(reporter) {}

    template <typename Part> Part *of(kiln_trt_object *object) {
        if (!object)
            return nullptr;
        std::unique_ptr<Handle> &part = mParts[object];
        if (!part)
            part.reset(new Part(object, *this));
        return static_cast<Part *>(part.get());
    }

    Reporter const &mReporter;

  private:
    std::map<kiln_trt_object *, std::unique_ptr<Handle>> mParts;
};

} // namespace kiln_trt

namespace nvinfer1 {

class ITensor : public kiln_trt::Handle {
  public:
    ITensor(kiln_trt_object *object, kiln_trt::Parts &parts) : Handle(object, parts.mReporter) {}

    KILN_TRT_PROPERTY(char const *, Name, "name")
    KILN_TRT_PROPERTY(Dims, Dimensions, "shape")
    KILN_TRT_PROPERTY(DataType, Type, "dtype")
    KILN_TRT_PROPERTY(TensorLocation, Location, "location")
    KILN_TRT_PROPERTY(TensorFormats, AllowedFormats, "allowed_formats")
    KILN_TRT_PROPERTY(bool, BroadcastAcrossBatch, "broadcast_across_batch")
    KILN_TRT_GETTER(bool, isNetworkInput, "is_network_input")
    KILN_TRT_GETTER(bool, isNetworkOutput, "is_network_output")
    KILN_TRT_GETTER(bool, isShapeTensor, "is_shape_tensor")
    KILN_TRT_GETTER(bool, isExecutionTensor, "is_execution_tensor")
    void setDimensionName(int32_t axis, char const *name) noexcept { set("dimension_name", name, nullptr, axis); }
    char const *getDimensionName(int32_t axis) const noexcept {
        return get<char const *>("dimension_name", nullptr, axis);
    }

    bool setDynamicRange(float min, float max) noexcept {
        float const ends[] = {min, max};
        return set("dynamic_range", kiln_trt::valueOfKind(KILN_TRT_FLOATS, ends, 2));
    }

    bool dynamicRangeIsSet() const noexcept { return has("dynamic_range"); }
    void resetDynamicRange() noexcept { clear("dynamic_range"); }
    float getDynamicRangeMin() const noexcept { return rangeEnd(0); }
    float getDynamicRangeMax() const noexcept { return rangeEnd(1); }

  private:
    float rangeEnd(int end) const {
        float const *ends = static_cast<float const *>(fetch("dynamic_range").data);
        return ends ? ends[end] : std::numeric_limits<float>::quiet_NaN();
    }
};

// A layer that was parsed from ONNX has only these calls, whatever its type.
class ILayer : public kiln_trt::Handle {
  public:
    ILayer(kiln_trt_object *object, kiln_trt::Parts &parts) : Handle(object, parts.mReporter), mParts(parts) {}

    KILN_TRT_GETTER(LayerType, getType, "type")
    KILN_TRT_PROPERTY(char const *, Name, "name")
    KILN_TRT_PROPERTY(char const *, Metadata, "metadata")
    KILN_TRT_GETTER(int32_t, getNbInputs, "num_inputs")
    KILN_TRT_GETTER(int32_t, getNbOutputs, "num_outputs")
    ITensor *getInput(int32_t index) const noexcept {
        return mParts.of<ITensor>(get<kiln_trt_object *>("input", nullptr, index));
    }
    ITensor *getOutput(int32_t index) const noexcept {
        return mParts.of<ITensor>(get<kiln_trt_object *>("output", nullptr, index));
    }
    void setInput(int32_t index, ITensor &tensor) noexcept {
        set("input", kiln_trt::valueOfKind(KILN_TRT_OBJECT, tensor.mObject), nullptr, index);
    }

    KILN_TRT_PROPERTY(DataType, Precision, "precision")
    bool precisionIsSet() const noexcept { return has("precision"); }
    void resetPrecision() noexcept { clear("precision"); }
    void setOutputType(int32_t index, DataType type) noexcept { set("output_type", type, nullptr, index); }
    bool outputTypeIsSet(int32_t index) const noexcept { return has("output_type", index); }
    void resetOutputType(int32_t index) noexcept { clear("output_type", index); }

    DataType getOutputType(int32_t index) const noexcept {
        bool const isInferred = !outputTypeIsSet(index) && getOutput(index);
        return isInferred ? getOutput(index)->getType() : get<DataType>("output_type", nullptr, index);
    }

  private:
    kiln_trt::Parts &mParts;
};

#define KILN_TRT_LAYER(Class, ...) \
    class Class : public ILayer {  \
      public:                      \
        using ILayer::ILayer;      \
        __VA_ARGS__                \
    };

// Also under the name that TensorRT 8 had for two axes.
#define KILN_TRT_SPATIAL(Name, property)                            \
    KILN_TRT_PROPERTY(Dims, Name##Nd, property)                     \
    void set##Name(DimsHW sizes) noexcept { set##Name##Nd(sizes); } \
    DimsHW get##Name() const noexcept { return DimsHW(get##Name##Nd().d[0], get##Name##Nd().d[1]); }

// clang-format off

#define KILN_TRT_WINDOW                                         \
    KILN_TRT_SPATIAL(Stride, "stride_nd")                       \
    KILN_TRT_SPATIAL(Padding, "padding_nd")                     \
    KILN_TRT_PROPERTY(Dims, PrePadding, "pre_padding")          \
    KILN_TRT_PROPERTY(Dims, PostPadding, "post_padding")        \
    KILN_TRT_PROPERTY(PaddingMode, PaddingMode, "padding_mode")

#define KILN_TRT_CONVOLUTION                                     \
    KILN_TRT_WINDOW                                              \
    KILN_TRT_SPATIAL(KernelSize, "kernel_size_nd")               \
    KILN_TRT_SPATIAL(Dilation, "dilation_nd")                    \
    KILN_TRT_PROPERTY(KilnSize, NbOutputMaps, "num_output_maps") \
    KILN_TRT_PROPERTY(KilnSize, NbGroups, "num_groups")          \
    KILN_TRT_PROPERTY(Weights, KernelWeights, "kernel")          \
    KILN_TRT_PROPERTY(Weights, BiasWeights, "bias")

KILN_TRT_LAYER(IConvolutionLayer, KILN_TRT_CONVOLUTION)
KILN_TRT_LAYER(IDeconvolutionLayer, KILN_TRT_CONVOLUTION)
KILN_TRT_LAYER(IFullyConnectedLayer,
    KILN_TRT_PROPERTY(int32_t, NbOutputChannels, "num_output_channels")
    KILN_TRT_PROPERTY(Weights, KernelWeights, "kernel")
    KILN_TRT_PROPERTY(Weights, BiasWeights, "bias"))
KILN_TRT_LAYER(IPoolingLayer,
    KILN_TRT_WINDOW
    KILN_TRT_SPATIAL(WindowSize, "window_size_nd")
    KILN_TRT_PROPERTY(PoolingType, PoolingType, "pooling_type")
    KILN_TRT_PROPERTY(float, BlendFactor, "blend_factor")
    KILN_TRT_PROPERTY(bool, AverageCountExcludesPadding, "average_count_excludes_padding"))
KILN_TRT_LAYER(ILRNLayer,
    KILN_TRT_PROPERTY(KilnSize, WindowSize, "window_size")
    KILN_TRT_PROPERTY(float, Alpha, "alpha")
    KILN_TRT_PROPERTY(float, Beta, "beta")
    KILN_TRT_PROPERTY(float, K, "k"))
KILN_TRT_LAYER(IPaddingLayer,
    KILN_TRT_SPATIAL(PrePadding, "pre_padding_nd")
    KILN_TRT_SPATIAL(PostPadding, "post_padding_nd"))

KILN_TRT_LAYER(IActivationLayer,
    KILN_TRT_PROPERTY(ActivationType, ActivationType, "activation_type")
    KILN_TRT_PROPERTY(float, Alpha, "alpha")
    KILN_TRT_PROPERTY(float, Beta, "beta"))
KILN_TRT_LAYER(IUnaryLayer, KILN_TRT_PROPERTY(UnaryOperation, Operation, "op"))
KILN_TRT_LAYER(IElementWiseLayer, KILN_TRT_PROPERTY(ElementWiseOperation, Operation, "op"))
KILN_TRT_LAYER(IParametricReLULayer, )
KILN_TRT_LAYER(ISelectLayer, )
KILN_TRT_LAYER(IScaleLayer,
    KILN_TRT_PROPERTY(ScaleMode, Mode, "mode")
    KILN_TRT_PROPERTY(Weights, Shift, "shift")
    KILN_TRT_PROPERTY(Weights, Scale, "scale")
    KILN_TRT_PROPERTY(Weights, Power, "power")
    KILN_TRT_PROPERTY(int32_t, ChannelAxis, "channel_axis"))
KILN_TRT_LAYER(ISoftMaxLayer, KILN_TRT_PROPERTY(uint32_t, Axes, "axes"))
KILN_TRT_LAYER(IRaggedSoftMaxLayer, )
KILN_TRT_LAYER(IReduceLayer,
    KILN_TRT_PROPERTY(ReduceOperation, Operation, "op")
    KILN_TRT_PROPERTY(uint32_t, ReduceAxes, "axes")
    KILN_TRT_PROPERTY(bool, KeepDimensions, "keep_dims"))
KILN_TRT_LAYER(INormalizationLayer,
    KILN_TRT_PROPERTY(float, Epsilon, "epsilon")
    KILN_TRT_PROPERTY(uint32_t, Axes, "axes")
    KILN_TRT_PROPERTY(KilnSize, NbGroups, "num_groups")
    KILN_TRT_PROPERTY(DataType, ComputePrecision, "compute_precision"))
KILN_TRT_LAYER(ICumulativeLayer,
    KILN_TRT_CHECKED_PROPERTY(CumulativeOperation, Operation, "op")
    KILN_TRT_PROPERTY(bool, Exclusive, "exclusive")
    KILN_TRT_PROPERTY(bool, Reverse, "reverse"))
KILN_TRT_LAYER(IMatrixMultiplyLayer,
    void setOperation(int32_t index, MatrixOperation op) noexcept { set(index ? "op1" : "op0", op); }
    MatrixOperation getOperation(int32_t index) const noexcept { return get<MatrixOperation>(index ? "op1" : "op0"); })
KILN_TRT_LAYER(IEinsumLayer, KILN_TRT_CHECKED_PROPERTY(char const *, Equation, "equation"))
KILN_TRT_LAYER(IIdentityLayer, )
KILN_TRT_LAYER(ICastLayer, KILN_TRT_PROPERTY(DataType, ToType, "to_type"))
KILN_TRT_LAYER(IQuantizeLayer,
    KILN_TRT_PROPERTY(int32_t, Axis, "axis")
    KILN_TRT_PROPERTY(DataType, ToType, "to_type"))
KILN_TRT_LAYER(IDequantizeLayer,
    KILN_TRT_PROPERTY(int32_t, Axis, "axis")
    KILN_TRT_PROPERTY(DataType, ToType, "to_type"))

KILN_TRT_LAYER(IConstantLayer,
    KILN_TRT_PROPERTY(Weights, Weights, "weights")
    KILN_TRT_PROPERTY(Dims, Dimensions, "shape"))
KILN_TRT_LAYER(IShapeLayer, )
KILN_TRT_LAYER(IFillLayer,
    KILN_TRT_PROPERTY(Dims, Dimensions, "shape")
    KILN_TRT_PROPERTY(FillOperation, Operation, "operation")
    KILN_TRT_PROPERTY(double, Alpha, "alpha")
    KILN_TRT_PROPERTY(double, Beta, "beta")
    KILN_TRT_PROPERTY(int64_t, AlphaInt64, "alpha_int64")
    KILN_TRT_PROPERTY(int64_t, BetaInt64, "beta_int64")
    KILN_TRT_PROPERTY(DataType, ToType, "to_type")
    bool isAlphaBetaInt64() const noexcept { return has("alpha_int64"); })
KILN_TRT_LAYER(IShuffleLayer,
    KILN_TRT_PROPERTY(Permutation, FirstTranspose, "first_transpose")
    KILN_TRT_PROPERTY(Dims, ReshapeDimensions, "reshape_dims")
    KILN_TRT_PROPERTY(Permutation, SecondTranspose, "second_transpose")
    KILN_TRT_PROPERTY(bool, ZeroIsPlaceholder, "zero_is_placeholder"))
KILN_TRT_LAYER(ISqueezeLayer, )
KILN_TRT_LAYER(IUnsqueezeLayer, )
KILN_TRT_LAYER(IConcatenationLayer, KILN_TRT_PROPERTY(int32_t, Axis, "axis"))
KILN_TRT_LAYER(ISliceLayer,
    KILN_TRT_PROPERTY(Dims, Start, "start")
    KILN_TRT_PROPERTY(Dims, Size, "shape")
    KILN_TRT_PROPERTY(Dims, Stride, "stride")
    KILN_TRT_PROPERTY(Dims, Axes, "axes")
    KILN_TRT_PROPERTY(SampleMode, Mode, "mode"))

KILN_TRT_LAYER(IGatherLayer,
    KILN_TRT_PROPERTY(int32_t, GatherAxis, "axis")
    KILN_TRT_PROPERTY(int32_t, NbElementWiseDims, "num_elementwise_dims")
    KILN_TRT_PROPERTY(GatherMode, Mode, "mode"))
KILN_TRT_LAYER(IScatterLayer,
    KILN_TRT_PROPERTY(ScatterMode, Mode, "mode")
    KILN_TRT_PROPERTY(int32_t, Axis, "axis"))
KILN_TRT_LAYER(IOneHotLayer, KILN_TRT_PROPERTY(int32_t, Axis, "axis"))
KILN_TRT_LAYER(INonZeroLayer, KILN_TRT_CHECKED_PROPERTY(DataType, IndicesType, "indices_type"))
KILN_TRT_LAYER(ITopKLayer,
    KILN_TRT_CHECKED_PROPERTY(DataType, IndicesType, "indices_type")
    KILN_TRT_PROPERTY(TopKOperation, Operation, "op")
    KILN_TRT_PROPERTY(int32_t, K, "k")
    KILN_TRT_PROPERTY(uint32_t, ReduceAxes, "axes"))
KILN_TRT_LAYER(IReverseSequenceLayer,
    KILN_TRT_PROPERTY(int32_t, BatchAxis, "batch_axis")
    KILN_TRT_PROPERTY(int32_t, SequenceAxis, "sequence_axis"))
KILN_TRT_LAYER(IGridSampleLayer,
    KILN_TRT_PROPERTY(InterpolationMode, InterpolationMode, "interpolation_mode")
    KILN_TRT_PROPERTY(bool, AlignCorners, "align_corners")
    KILN_TRT_CHECKED_PROPERTY(SampleMode, SampleMode, "sample_mode"))
KILN_TRT_LAYER(INMSLayer,
    KILN_TRT_CHECKED_PROPERTY(DataType, IndicesType, "indices_type")
    KILN_TRT_PROPERTY(BoundingBoxFormat, BoundingBoxFormat, "bounding_box_format")
    KILN_TRT_PROPERTY(int32_t, TopKBoxLimit, "topk_box_limit"))

// clang-format on

class IResizeLayer : public ILayer {
  public:
    using ILayer::ILayer;
    KILN_TRT_PROPERTY(Dims, OutputDimensions, "shape")
    KILN_TRT_PROPERTY(InterpolationMode, ResizeMode, "resize_mode")
    KILN_TRT_PROPERTY(ResizeCoordinateTransformation, CoordinateTransformation, "coordinate_transformation")
    KILN_TRT_PROPERTY(ResizeSelector, SelectorForSinglePixel, "selector_for_single_pixel")
    KILN_TRT_PROPERTY(ResizeRoundMode, NearestRounding, "nearest_rounding")
    KILN_TRT_PROPERTY(float, CubicCoeff, "cubic_coeff")
    KILN_TRT_PROPERTY(bool, ExcludeOutside, "exclude_outside")

    void setScales(float const *scales, int32_t count) noexcept {
        set("scales", kiln_trt::valueOfKind(KILN_TRT_FLOATS, scales, count));
    }

    int32_t getScales(int32_t count, float *scales) const noexcept {
        kiln_trt_value const own = fetch("scales");
        if (scales && own.count && own.count == count)
            std::memcpy(scales, own.data, static_cast<size_t>(count) * sizeof(float));
        return own.kind ? static_cast<int32_t>(own.count) : -1;
    }

    void setAlignCorners(bool aligns) noexcept {
        setCoordinateTransformation(aligns ? ResizeCoordinateTransformation::kALIGN_CORNERS
                                           : ResizeCoordinateTransformation::kASYMMETRIC);
    }

    bool getAlignCorners() const noexcept {
        return getCoordinateTransformation() == ResizeCoordinateTransformation::kALIGN_CORNERS;
    }
};

} // namespace nvinfer1
