// TensorRT's network definition. A layer's parameters are checked when a shape is asked for, or the engine is built.
#pragma once

#include "tensorrt_layers.h"

#include <initializer_list>

namespace nvinfer1 {

enum class NetworkDefinitionCreationFlag : int32_t {
    kEXPLICIT_BATCH,
    kSTRONGLY_TYPED,
    kPREFER_JIT_PYTHON_PLUGINS,
    kPREFER_AOT_PYTHON_PLUGINS,
    kEXPLICIT_PRECISION
};
using NetworkDefinitionCreationFlags = uint32_t;

class IBuilder;

class INetworkDefinition : public kiln_trt::Owner {
  public:
    INetworkDefinition(kiln_trt_object *network, kiln_trt::Reporter const &reporter, IBuilder &builder)
        : Owner(network, reporter), mBuilder(builder), mParts(mReporter) {}

    IBuilder &getBuilder() const noexcept { return mBuilder; }
    KILN_TRT_PROPERTY(char const *, Name, "name")
    KILN_TRT_GETTER(NetworkDefinitionCreationFlags, getFlags, "flags")
    KILN_TRT_GETTER(bool, hasImplicitBatchDimension, "has_implicit_batch_dimension")
    KILN_TRT_GETTER(int32_t, getNbInputs, "num_inputs")
    KILN_TRT_GETTER(int32_t, getNbOutputs, "num_outputs")
    KILN_TRT_GETTER(int32_t, getNbLayers, "num_layers")
    bool getFlag(NetworkDefinitionCreationFlag flag) const noexcept { return getBit("flags", flag); }
    ITensor *getInput(int32_t index) const noexcept { return part<ITensor>("input", index); }
    ITensor *getOutput(int32_t index) const noexcept { return part<ITensor>("output", index); }

    // One that was parsed is only an ILayer. A cast to the class of its type gives calls that report a failure.
    ILayer *getLayer(int32_t index) const noexcept { return part<ILayer>("layer", index); }

    ITensor *addInput(char const *name, DataType type, Dims const &shape) noexcept {
        kiln_trt_value const sizes = kiln_trt::toValue(shape);
        kiln_trt_object *tensor;
        mReporter.check(kiln_trt_add_input(mObject, name, static_cast<int>(type), static_cast<int>(sizes.count),
                                           sizes.dims, &tensor));
        return mParts.of<ITensor>(tensor);
    }

    void markOutput(ITensor &tensor) noexcept { tensor.set("is_network_output", true); }
    void unmarkOutput(ITensor &tensor) noexcept { tensor.set("is_network_output", false); }
    bool markOutputForShapes(ITensor &tensor) noexcept {
        return tensor.set("location", TensorLocation::kHOST) && tensor.set("is_network_output", true);
    }
    bool unmarkOutputForShapes(ITensor &tensor) noexcept {
        return tensor.set("location", TensorLocation::kDEVICE) && tensor.set("is_network_output", false);
    }

    bool setWeightsName(Weights weights, char const *name) noexcept { return set("named_weights", weights, name); }
    bool markWeightsRefittable(char const *name) noexcept { return set("are_weights_marked_refittable", true, name); }
    bool unmarkWeightsRefittable(char const *name) noexcept {
        return set("are_weights_marked_refittable", false, name);
    }
    bool areWeightsMarkedRefittable(char const *name) const noexcept {
        return get<bool>("are_weights_marked_refittable", name);
    }

    bool markDebug(ITensor &) noexcept {
        return mReporter.refuse("Kiln does not support markDebug; mark the tensor as an output");
    }
    bool markUnfusedTensorsAsDebugTensors() noexcept {
        return mReporter.refuse("Kiln does not support markUnfusedTensorsAsDebugTensors; mark them as outputs");
    }
    bool unmarkDebug(ITensor &) noexcept { return false; }
    bool isDebugTensor(ITensor const &) const noexcept { return false; }
    bool hasExplicitPrecision() const noexcept { return false; }

    // ---- Windows ----

    IConvolutionLayer *addConvolutionNd(ITensor &input, int64_t maps, Dims const &size, Weights kernel,
                                        Weights bias) noexcept {
        return add<IConvolutionLayer>(LayerType::kCONVOLUTION, {&input}, "num_output_maps", maps, "kernel_size_nd",
                                      size, "kernel", kernel, "bias", bias);
    }

    IDeconvolutionLayer *addDeconvolutionNd(ITensor &input, int64_t maps, Dims const &size, Weights kernel,
                                            Weights bias) noexcept {
        return add<IDeconvolutionLayer>(LayerType::kDECONVOLUTION, {&input}, "num_output_maps", maps, "kernel_size_nd",
                                        size, "kernel", kernel, "bias", bias);
    }

    IPoolingLayer *addPoolingNd(ITensor &input, PoolingType type, Dims const &size) noexcept {
        return add<IPoolingLayer>(LayerType::kPOOLING, {&input}, "pooling_type", type, "window_size_nd", size);
    }

    IPaddingLayer *addPaddingNd(ITensor &input, Dims const &before, Dims const &after) noexcept {
        return add<IPaddingLayer>(LayerType::kPADDING, {&input}, "pre_padding_nd", before, "post_padding_nd", after);
    }

    ILRNLayer *addLRN(ITensor &input, int64_t size, float alpha, float beta, float k) noexcept {
        return add<ILRNLayer>(LayerType::kLRN, {&input}, "window_size", size, "alpha", alpha, "beta", beta, "k", k);
    }

    // ---- Of TensorRT 8 ----

    IConvolutionLayer *addConvolution(ITensor &input, int32_t maps, DimsHW size, Weights kernel,
                                      Weights bias) noexcept {
        return addConvolutionNd(input, maps, size, kernel, bias);
    }

    IDeconvolutionLayer *addDeconvolution(ITensor &input, int32_t maps, DimsHW size, Weights kernel,
                                          Weights bias) noexcept {
        return addDeconvolutionNd(input, maps, size, kernel, bias);
    }

    IPoolingLayer *addPooling(ITensor &input, PoolingType type, DimsHW size) noexcept {
        return addPoolingNd(input, type, size);
    }
    IPaddingLayer *addPadding(ITensor &input, DimsHW before, DimsHW after) noexcept {
        return addPaddingNd(input, before, after);
    }

    IFullyConnectedLayer *addFullyConnected(ITensor &input, int32_t channels, Weights kernel, Weights bias) noexcept {
        return add<IFullyConnectedLayer>(LayerType::kFULLY_CONNECTED, {&input}, "num_output_channels", channels,
                                         "kernel", kernel, "bias", bias);
    }

    // ---- Arithmetic ----

    IActivationLayer *addActivation(ITensor &input, ActivationType type) noexcept {
        return add<IActivationLayer>(LayerType::kACTIVATION, {&input}, "activation_type", type);
    }

    IUnaryLayer *addUnary(ITensor &input, UnaryOperation op) noexcept {
        return add<IUnaryLayer>(LayerType::kUNARY, {&input}, "op", op);
    }

    IElementWiseLayer *addElementWise(ITensor &a, ITensor &b, ElementWiseOperation op) noexcept {
        return add<IElementWiseLayer>(LayerType::kELEMENTWISE, {&a, &b}, "op", op);
    }

    IParametricReLULayer *addParametricReLU(ITensor &input, ITensor &slope) noexcept {
        return add<IParametricReLULayer>(LayerType::kPARAMETRIC_RELU, {&input, &slope});
    }

    ISelectLayer *addSelect(ITensor &condition, ITensor &ifTrue, ITensor &ifFalse) noexcept {
        return add<ISelectLayer>(LayerType::kSELECT, {&condition, &ifTrue, &ifFalse});
    }

    IScaleLayer *addScale(ITensor &input, ScaleMode mode, Weights shift, Weights scale, Weights power) noexcept {
        return add<IScaleLayer>(LayerType::kSCALE, {&input}, "mode", mode, "shift", shift, "scale", scale, "power",
                                power);
    }

    IScaleLayer *addScaleNd(ITensor &input, ScaleMode mode, Weights shift, Weights scale, Weights power,
                            int32_t axis) noexcept {
        return with(addScale(input, mode, shift, scale, power), "channel_axis", axis);
    }

    ISoftMaxLayer *addSoftMax(ITensor &input) noexcept { return add<ISoftMaxLayer>(LayerType::kSOFTMAX, {&input}); }

    IRaggedSoftMaxLayer *addRaggedSoftMax(ITensor &input, ITensor &bounds) noexcept {
        return add<IRaggedSoftMaxLayer>(LayerType::kRAGGED_SOFTMAX, {&input, &bounds});
    }

    IReduceLayer *addReduce(ITensor &input, ReduceOperation op, uint32_t axes, bool keepsAxes) noexcept {
        return add<IReduceLayer>(LayerType::kREDUCE, {&input}, "op", op, "axes", axes, "keep_dims", keepsAxes);
    }

    INormalizationLayer *addNormalization(ITensor &input, ITensor &scale, ITensor &bias, uint32_t axes) noexcept {
        return add<INormalizationLayer>(LayerType::kNORMALIZATION, {&input, &scale, &bias}, "axes", axes);
    }

    ICumulativeLayer *addCumulative(ITensor &input, ITensor &axis, CumulativeOperation op, bool exclusive,
                                    bool reverse) noexcept {
        return add<ICumulativeLayer>(LayerType::kCUMULATIVE, {&input, &axis}, "op", op, "exclusive", exclusive,
                                     "reverse", reverse);
    }

    IMatrixMultiplyLayer *addMatrixMultiply(ITensor &a, MatrixOperation opA, ITensor &b, MatrixOperation opB) noexcept {
        return add<IMatrixMultiplyLayer>(LayerType::kMATRIX_MULTIPLY, {&a, &b}, "op0", opA, "op1", opB);
    }

    IEinsumLayer *addEinsum(ITensor *const *inputs, int32_t count, char const *equation) noexcept {
        return with(addLayer<IEinsumLayer>(LayerType::kEINSUM, inputs, count), "equation", equation);
    }

    // ---- Conversions ----

    IIdentityLayer *addIdentity(ITensor &input) noexcept { return add<IIdentityLayer>(LayerType::kIDENTITY, {&input}); }
    ICastLayer *addCast(ITensor &input, DataType type) noexcept {
        return add<ICastLayer>(LayerType::kCAST, {&input}, "to_type", type);
    }
    IQuantizeLayer *addQuantize(ITensor &input, ITensor &scale) noexcept {
        return add<IQuantizeLayer>(LayerType::kQUANTIZE, {&input, &scale});
    }
    IQuantizeLayer *addQuantize(ITensor &input, ITensor &scale, DataType type) noexcept {
        return with(addQuantize(input, scale), "to_type", type);
    }
    IDequantizeLayer *addDequantize(ITensor &input, ITensor &scale) noexcept {
        return add<IDequantizeLayer>(LayerType::kDEQUANTIZE, {&input, &scale});
    }
    IDequantizeLayer *addDequantize(ITensor &input, ITensor &scale, DataType type) noexcept {
        return with(addDequantize(input, scale), "to_type", type);
    }

    // ---- Shapes ----

    IConstantLayer *addConstant(Dims const &shape, Weights weights) noexcept {
        return add<IConstantLayer>(LayerType::kCONSTANT, {}, "shape", shape, "weights", weights);
    }

    IFillLayer *addFill(Dims const &shape, FillOperation op) noexcept {
        return add<IFillLayer>(LayerType::kFILL, {}, "shape", shape, "operation", op);
    }
    IFillLayer *addFill(Dims const &shape, FillOperation op, DataType type) noexcept {
        return with(addFill(shape, op), "to_type", type);
    }
    IShapeLayer *addShape(ITensor &input) noexcept { return add<IShapeLayer>(LayerType::kSHAPE, {&input}); }
    IShuffleLayer *addShuffle(ITensor &input) noexcept { return add<IShuffleLayer>(LayerType::kSHUFFLE, {&input}); }
    IResizeLayer *addResize(ITensor &input) noexcept { return add<IResizeLayer>(LayerType::kRESIZE, {&input}); }
    ISqueezeLayer *addSqueeze(ITensor &input, ITensor &axes) noexcept {
        return add<ISqueezeLayer>(LayerType::kSQUEEZE, {&input, &axes});
    }
    IUnsqueezeLayer *addUnsqueeze(ITensor &input, ITensor &axes) noexcept {
        return add<IUnsqueezeLayer>(LayerType::kUNSQUEEZE, {&input, &axes});
    }

    IConcatenationLayer *addConcatenation(ITensor *const *inputs, int32_t count) noexcept {
        return addLayer<IConcatenationLayer>(LayerType::kCONCATENATION, inputs, count);
    }

    ISliceLayer *addSlice(ITensor &input, Dims const &start, Dims const &size, Dims const &stride) noexcept {
        return add<ISliceLayer>(LayerType::kSLICE, {&input}, "start", start, "shape", size, "stride", stride);
    }

    // ---- Indexing ----

    IGatherLayer *addGather(ITensor &data, ITensor &indices, int32_t axis) noexcept {
        return add<IGatherLayer>(LayerType::kGATHER, {&data, &indices}, "axis", axis);
    }
    IGatherLayer *addGatherV2(ITensor &data, ITensor &indices, GatherMode mode) noexcept {
        return with(addGather(data, indices, 0), "mode", mode);
    }

    IScatterLayer *addScatter(ITensor &data, ITensor &indices, ITensor &updates, ScatterMode mode) noexcept {
        return add<IScatterLayer>(LayerType::kSCATTER, {&data, &indices, &updates}, "mode", mode);
    }

    IOneHotLayer *addOneHot(ITensor &indices, ITensor &values, ITensor &depth, int32_t axis) noexcept {
        return add<IOneHotLayer>(LayerType::kONE_HOT, {&indices, &values, &depth}, "axis", axis);
    }

    INonZeroLayer *addNonZero(ITensor &input, DataType indices = DataType::kINT32) noexcept {
        return add<INonZeroLayer>(LayerType::kNON_ZERO, {&input}, "indices_type", indices);
    }

    ITopKLayer *addTopK(ITensor &input, TopKOperation op, int32_t k, uint32_t axes,
                        DataType indices = DataType::kINT32) noexcept {
        return add<ITopKLayer>(LayerType::kTOPK, {&input}, "op", op, "k", k, "axes", axes, "indices_type", indices);
    }

    IReverseSequenceLayer *addReverseSequence(ITensor &input, ITensor &lengths) noexcept {
        return add<IReverseSequenceLayer>(LayerType::kREVERSE_SEQUENCE, {&input, &lengths});
    }

    IGridSampleLayer *addGridSample(ITensor &input, ITensor &grid) noexcept {
        return add<IGridSampleLayer>(LayerType::kGRID_SAMPLE, {&input, &grid});
    }
    INMSLayer *addNMS(ITensor &boxes, ITensor &scores, ITensor &mostPerClass,
                      DataType indices = DataType::kINT32) noexcept {
        return add<INMSLayer>(LayerType::kNMS, {&boxes, &scores, &mostPerClass}, "indices_type", indices);
    }

    KILN_TRT_MISSING_CALL(Plugins, addPluginV2)
    KILN_TRT_MISSING_CALL(Plugins, addPluginV3)
    KILN_TRT_MISSING_CALL(ControlFlow, addLoop)
    KILN_TRT_MISSING_CALL(ControlFlow, addIfConditional)
    KILN_TRT_MISSING_CALL(ControlFlow, addAssertion)
    KILN_TRT_MISSING_CALL(ControlFlow, addRNNv2)

  private:
    template <typename Part> Part *part(char const *list, int32_t index) const {
        return mParts.of<Part>(get<kiln_trt_object *>(list, nullptr, index));
    }

    template <typename Layer> Layer *addLayer(LayerType type, ITensor *const *inputs, int32_t count) {
        std::vector<kiln_trt_object *> objects;
        for (int32_t i = 0; inputs && i < count; i++)
            objects.push_back(inputs[i] ? inputs[i]->mObject : nullptr);
        kiln_trt_object *layer;
        mReporter.check(kiln_trt_add_layer(mObject, static_cast<int>(type), static_cast<int>(objects.size()),
                                           objects.data(), &layer));
        return mParts.of<Layer>(layer);
    }

    // Sets properties, each of which is a name and then a value. Null if any is refused.
    template <typename Layer> static Layer *with(Layer *layer) { return layer; }

    template <typename Layer, typename Value, typename... Rest>
    static Layer *with(Layer *layer, char const *property, Value const &value, Rest const &...rest) {
        return layer && layer->set(property, value) ? with(layer, rest...) : nullptr;
    }

    template <typename Layer, typename... Properties>
    Layer *add(LayerType type, std::initializer_list<ITensor *> inputs, Properties const &...properties) {
        return with(addLayer<Layer>(type, inputs.begin(), static_cast<int32_t>(inputs.size())), properties...);
    }

    IBuilder &mBuilder;
    mutable kiln_trt::Parts mParts;
};

} // namespace nvinfer1
