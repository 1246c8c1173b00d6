// TensorRT's runtime, engine and execution context, over Kiln. Without a GPU, addresses are the host's.
#pragma once

#include "kiln/tensorrt_handle.h"
#include "kiln/tensorrt_missing.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace nvinfer1 {

enum class DeviceType : int32_t { kGPU, kDLA };
enum class EngineCapability : int32_t { kSTANDARD, kSAFETY, kDLA_STANDALONE, kDEFAULT = 0, kSAFE_GPU, kSAFE_DLA };
enum class ExecutionContextAllocationStrategy : int32_t { kSTATIC, kON_PROFILE_CHANGE, kUSER_MANAGED };
enum class HardwareCompatibilityLevel : int32_t { kNONE, kAMPERE_PLUS, kSAME_COMPUTE_CAPABILITY };
enum class LayerInformationFormat : int32_t { kONELINE, kJSON };
enum class OptProfileSelector : int32_t { kMIN, kOPT, kMAX };
enum class ProfilingVerbosity : int32_t { kLAYER_NAMES_ONLY, kNONE, kDETAILED, kDEFAULT = 0, kVERBOSE = kDETAILED };
enum class SerializationFlag : int32_t { kEXCLUDE_WEIGHTS, kEXCLUDE_LEAN_RUNTIME, kINCLUDE_REFIT };
enum class TacticSource : int32_t { kCUBLAS, kCUBLAS_LT, kCUDNN, kEDGE_MASK_CONVOLUTIONS, kJIT_CONVOLUTIONS };
enum class TempfileControlFlag : int32_t { kALLOW_IN_MEMORY_FILES, kALLOW_TEMPORARY_FILES };
enum class WeightsRole : int32_t { kKERNEL, kBIAS, kSHIFT, kSCALE, kCONSTANT, kANY };
using SerializationFlags = uint32_t;
using TacticSources = uint32_t;
using TempfileControlFlags = uint32_t;

KILN_TRT_LAST(DeviceType, kDLA)
KILN_TRT_LAST(OptProfileSelector, kMAX)
KILN_TRT_LAST(ProfilingVerbosity, kDETAILED)
KILN_TRT_LAST(TacticSource, kJIT_CONVOLUTIONS)

class ICudaEngine;

class IHostMemory {
  public:
    IHostMemory() = default;
    IHostMemory(IHostMemory const &) = delete;
    IHostMemory &operator=(IHostMemory const &) = delete;
    virtual ~IHostMemory() { std::free(mData); }
    void destroy() noexcept { delete this; }
    void *data() const noexcept { return mData; }
    std::size_t size() const noexcept { return mSize; }
    DataType type() const noexcept { return DataType::kINT8; }

    // Kiln's own: a kiln_write_fn that adds to one of these.
    static int append(void *self, void const *data, size_t size) noexcept {
        IHostMemory &memory = *static_cast<IHostMemory *>(self);
        void *grown = std::realloc(memory.mData, memory.mSize + size + 1);
        if (!grown)
            return 1;
        memory.mData = grown;
        std::memcpy(static_cast<char *>(grown) + memory.mSize, data, size);
        memory.mSize += size;
        return 0;
    }

  private:
    void *mData = nullptr;
    std::size_t mSize = 0;
};

} // namespace nvinfer1

namespace kiln_trt {

inline char const *shapeProperty(nvinfer1::OptProfileSelector select) {
    using nvinfer1::OptProfileSelector;
    return select == OptProfileSelector::kMIN   ? "min_shape"
           : select == OptProfileSelector::kOPT ? "opt_shape"
                                                : "max_shape";
}

inline char const *valuesProperty(nvinfer1::OptProfileSelector select) {
    using nvinfer1::OptProfileSelector;
    return select == OptProfileSelector::kMIN   ? "min_values"
           : select == OptProfileSelector::kOPT ? "opt_values"
                                                : "max_values";
}

// Keeps each list that a call has returned a pointer to.
template <typename T> class Lists {
  public:
    T const *keep(kiln_trt_value const &list) {
        std::lock_guard<std::mutex> const guard(mMutex);
        return list.kind ? mKept.emplace(std::vector<T>(list.dims, list.dims + list.count), true).first->first.data()
                         : nullptr;
    }

  private:
    std::mutex mMutex;
    std::map<std::vector<T>, bool> mKept;
};

} // namespace kiln_trt

namespace nvinfer1 {

class IRuntimeConfig {
  public:
    virtual ~IRuntimeConfig() = default;
    void setExecutionContextAllocationStrategy(ExecutionContextAllocationStrategy strategy) noexcept {
        mStrategy = strategy;
    }
    ExecutionContextAllocationStrategy getExecutionContextAllocationStrategy() const noexcept { return mStrategy; }

  private:
    ExecutionContextAllocationStrategy mStrategy = ExecutionContextAllocationStrategy::kSTATIC;
};

class ISerializationConfig {
  public:
    virtual ~ISerializationConfig() = default;
    bool setFlags(SerializationFlags flags) noexcept { return mFlags = flags, true; }
    SerializationFlags getFlags() const noexcept { return mFlags; }
    bool setFlag(SerializationFlag flag) noexcept { return setFlags(mFlags | kiln_trt::bitOf(flag)); }
    bool clearFlag(SerializationFlag flag) noexcept { return setFlags(mFlags & ~kiln_trt::bitOf(flag)); }
    bool getFlag(SerializationFlag flag) const noexcept { return mFlags & kiln_trt::bitOf(flag); }

  private:
    SerializationFlags mFlags = 0;
};

class IExecutionContext : public kiln_trt::Owner {
  public:
    IExecutionContext(kiln_trt_object *context, ICudaEngine const &engine, kiln_trt::Handle const &handle)
        : Owner(context, handle.mReporter), mEngine(engine), mEngineHandle(handle.mObject, mReporter) {}

    ICudaEngine const &getEngine() const noexcept { return mEngine; }
    KILN_TRT_PROPERTY(char const *, Name, "name")
    KILN_TRT_PROPERTY(bool, DebugSync, "debug_sync")

    // ---- Profiles and shapes ----

    bool setOptimizationProfile(int32_t profile) noexcept { return set("active_optimization_profile", profile); }
    bool setOptimizationProfileAsync(int32_t profile, cudaStream_t) noexcept { return setOptimizationProfile(profile); }
    KILN_TRT_GETTER(int32_t, getOptimizationProfile, "active_optimization_profile")
    bool setInputShape(char const *tensor, Dims const &shape) noexcept { return set("tensor_shape", shape, tensor); }
    Dims getTensorShape(char const *tensor) const noexcept { return get<Dims>("tensor_shape", tensor); }
    Dims getTensorStrides(char const *tensor) const noexcept { return get<Dims>("tensor_strides", tensor); }
    bool allInputDimensionsSpecified() const noexcept { return !has("unset_input"); }
    bool allInputShapesSpecified() const noexcept { return true; }

    int32_t inferShapes(int32_t room, char const **unsetInputs) noexcept {
        int32_t count = 0;
        for (; has("unset_input", count); count++)
            if (count < room && unsetInputs)
                unsetInputs[count] = get<char const *>("unset_input", nullptr, count);
        return count;
    }

    int64_t getMaxOutputSize(char const *tensor) const noexcept {
        kiln_trt_value const size = fetch("max_output_size", tensor);
        return size.kind ? size.integer : -1;
    }

    // ---- Memory ----

    bool setTensorAddress(char const *tensor, void *address) noexcept { return setInputTensorAddress(tensor, address); }
    bool setOutputTensorAddress(char const *tensor, void *address) noexcept {
        return setTensorAddress(tensor, address);
    }
    void const *getTensorAddress(char const *tensor) const noexcept { return getOutputTensorAddress(tensor); }
    void *getOutputTensorAddress(char const *tensor) const noexcept { return get<void *>("tensor_address", tensor); }

    bool setInputTensorAddress(char const *tensor, void const *address) noexcept {
        return set("tensor_address", kiln_trt::addressValue(address), tensor);
    }

    bool setOutputAllocator(char const *tensor, IOutputAllocator *allocator) noexcept {
        kiln_trt_allocator const calls = {allocator, reallocate, notifyShape};
        if (!mReporter.check(kiln_trt_set_allocator(mObject, tensor, allocator ? &calls : nullptr)))
            return false;
        mAllocators[tensor] = allocator;
        return true;
    }

    IOutputAllocator *getOutputAllocator(char const *tensor) const noexcept {
        auto const found = mAllocators.find(tensor ? tensor : "");
        return found == mAllocators.end() ? nullptr : found->second;
    }

    // Without this, a context allocates its own at its first run, whatever its allocation strategy.
    void setDeviceMemory(void *memory) noexcept { setDeviceMemoryV2(memory, 0); }

    void setDeviceMemoryV2(void *memory, int64_t size) noexcept {
        set("device_memory_size", size);
        set("device_memory", kiln_trt::addressValue(memory));
    }

    size_t updateDeviceMemorySizeForShapes() noexcept { return mEngineHandle.get<size_t>("device_memory_size"); }

    // ---- Running ----

    bool enqueueV3(cudaStream_t stream) noexcept { return run(0, stream, false); }
    bool executeV2(void *const *bindings) noexcept { return bind(bindings, mUsesBindings) && run(0, nullptr, true); }

    // It is recorded when the whole run has finished.
    bool setInputConsumedEvent(cudaEvent_t event) noexcept {
        return set("input_consumed_event", kiln_trt::addressValue(event));
    }
    cudaEvent_t getInputConsumedEvent() const noexcept {
        return static_cast<cudaEvent_t>(get<void *>("input_consumed_event"));
    }

    // With a profiler, a run waits, and is then repeated with each layer timed.
    void setProfiler(IProfiler *profiler) noexcept { mProfiler = profiler; }
    IProfiler *getProfiler() const noexcept { return mProfiler; }
    void setEnqueueEmitsProfile(bool emits) noexcept { mEnqueueEmitsProfile = emits; }
    bool getEnqueueEmitsProfile() const noexcept { return mEnqueueEmitsProfile; }
    bool reportToProfiler() const noexcept {
        return mProfiler && mReporter.check(kiln_trt_profile(mObject, report, mProfiler));
    }

    // ---- The bindings of TensorRT 8, which repeat the tensors for each profile ----

    bool setBindingDimensions(int32_t binding, Dims const &shape) noexcept {
        mUsesBindings = true;
        return setInputShape(nameOf(binding), shape);
    }

    Dims getBindingDimensions(int32_t binding) const noexcept { return getTensorShape(nameOf(binding)); }
    Dims getStrides(int32_t binding) const noexcept { return getTensorStrides(nameOf(binding)); }

    bool setInputShapeBinding(int32_t binding, int32_t const *values) noexcept {
        char const *tensor = nameOf(binding);
        if (!values || !mEngineHandle.get<bool>("is_shape_inference_io", tensor) ||
            mEngineHandle.get<DataType>("tensor_dtype", tensor) != DataType::kINT32)
            return mReporter.refuse("setInputShapeBinding needs an int32 input that was given setShapeValues");
        mShapeValues[tensor].assign(values, values + mEngineHandle.fetch("opt_values", tensor).count);
        return setInputTensorAddress(tensor, mShapeValues[tensor].data());
    }

    bool execute(int32_t batch, void *const *bindings) noexcept {
        return bind(bindings, true) && run(batch, nullptr, true);
    }

    bool enqueueV2(void *const *bindings, cudaStream_t stream, cudaEvent_t *inputConsumed) noexcept {
        return enqueue(0, bindings, stream, inputConsumed);
    }

    bool enqueue(int32_t batch, void *const *bindings, cudaStream_t stream, cudaEvent_t *inputConsumed) noexcept {
        setInputConsumedEvent(inputConsumed ? *inputConsumed : nullptr);
        bool const isQueued = bind(bindings, true) && run(batch, stream, false);
        setInputConsumedEvent(nullptr);
        return isQueued;
    }

    // ---- Hints that Kiln has no use for ----

    void setAuxStreams(cudaStream_t *, int32_t) noexcept {}
    void setPersistentCacheLimit(size_t) noexcept {}
    size_t getPersistentCacheLimit() const noexcept { return 0; }
    bool setNvtxVerbosity(ProfilingVerbosity) noexcept { return true; }
    ProfilingVerbosity getNvtxVerbosity() const noexcept { return ProfilingVerbosity::kNONE; }

    // ---- Refused ----

    bool setTemporaryStorageAllocator(IGpuAllocator *allocator) noexcept {
        return !allocator || mReporter.refuse("Kiln does not support setTemporaryStorageAllocator");
    }

    bool setDebugListener(IDebugListener *listener) noexcept { return setAllTensorsDebugState(listener); }
    bool setUnfusedTensorsDebugState(bool isOn) noexcept { return setAllTensorsDebugState(isOn); }
    bool setTensorDebugState(char const *, bool isOn) noexcept { return setAllTensorsDebugState(isOn); }

    bool setAllTensorsDebugState(bool isOn) noexcept {
        return !isOn ||
               mReporter.refuse("Kiln does not support debug tensors or setDebugListener; mark them as outputs");
    }

  private:
    char const *nameOf(int32_t binding) const {
        return mEngineHandle.get<char const *>("tensor_name", nullptr, binding);
    }

    bool bind(void *const *bindings, bool hasAllProfiles) {
        int32_t const count = mEngineHandle.get<int32_t>(hasAllProfiles ? "num_bindings" : "num_io_tensors");
        bool const isBound = mReporter.check(kiln_trt_set_bindings(mObject, count, bindings));
        for (auto const &shape : mShapeValues)
            setInputTensorAddress(shape.first.c_str(), shape.second.data());
        return isBound;
    }

    bool run(int32_t batch, cudaStream_t stream, bool waits) {
        return mReporter.check(kiln_trt_execute(mObject, batch, stream, waits)) &&
               (!mProfiler || !(waits || mEnqueueEmitsProfile) || reportToProfiler());
    }

    static void report(void *profiler, char const *layer, float milliseconds) noexcept {
        static_cast<IProfiler *>(profiler)->reportLayerTime(layer, milliseconds);
    }

    static void *reallocate(void *allocator, char const *tensor, void *memory, uint64_t size, uint64_t alignment,
                            void *stream) noexcept {
        return static_cast<IOutputAllocator *>(allocator)->reallocateOutputAsync(tensor, memory, size, alignment,
                                                                                 static_cast<cudaStream_t>(stream));
    }

    static void notifyShape(void *allocator, char const *tensor, int rank, int64_t const *shape) noexcept {
        Dims dims = Dims();
        kiln_trt::read(kiln_trt::listValue(shape, rank, KILN_MAX_RANK), dims);
        static_cast<IOutputAllocator *>(allocator)->notifyShape(tensor, dims);
    }

    ICudaEngine const &mEngine;
    kiln_trt::Handle const mEngineHandle; // valid even if the program deletes the engine first
    std::map<std::string, IOutputAllocator *> mAllocators;
    std::map<std::string, std::vector<int32_t>> mShapeValues;
    IProfiler *mProfiler = nullptr;
    bool mEnqueueEmitsProfile = true;
    bool mUsesBindings = NV_TENSORRT_MAJOR < 10;
};

class IEngineInspector : public kiln_trt::Owner {
  public:
    using Owner::Owner;
    // Dynamic sizes are shown as -1, whatever the context's are.
    bool setExecutionContext(IExecutionContext const *context) noexcept {
        mContext = context;
        return true;
    }

    IExecutionContext const *getExecutionContext() const noexcept { return mContext; }

    char const *getLayerInformation(int32_t layer, LayerInformationFormat format) const noexcept {
        return get<char const *>(format == LayerInformationFormat::kJSON ? "layer_information" : "layer_line", nullptr,
                                 layer);
    }

    char const *getEngineInformation(LayerInformationFormat format) const noexcept {
        return get<char const *>("engine_information", nullptr, static_cast<int32_t>(format));
    }

  private:
    IExecutionContext const *mContext = nullptr;
};

// A call that takes a tensor's name, and its twin of TensorRT 8, which takes a binding.
#define KILN_TRT_TENSOR_CALL(Type, byName, byBinding, value)                    \
    Type byName(char const *tensor, int32_t /* profile */ = 0) const noexcept { \
        return static_cast<void>(tensor), value;                                \
    }                                                                           \
    Type byBinding(int32_t binding) const noexcept { return byName(getIOTensorName(binding)); }

class ICudaEngine : public kiln_trt::Owner {
  public:
    using Owner::Owner;

    KILN_TRT_GETTER(char const *, getName, "name")
    KILN_TRT_GETTER(int32_t, getNbIOTensors, "num_io_tensors")
    KILN_TRT_GETTER(int32_t, getNbBindings, "num_bindings")
    KILN_TRT_GETTER(int32_t, getNbLayers, "num_layers")
    KILN_TRT_GETTER(int32_t, getNbOptimizationProfiles, "num_optimization_profiles")
    KILN_TRT_GETTER(int32_t, getMaxBatchSize, "max_batch_size")
    KILN_TRT_GETTER(bool, hasImplicitBatchDimension, "has_implicit_batch_dimension")
    KILN_TRT_GETTER(size_t, getDeviceMemorySize, "device_memory_size")
    KILN_TRT_GETTER(int64_t, getDeviceMemorySizeV2, "device_memory_size")
    KILN_TRT_GETTER(TacticSources, getTacticSources, "tactic_sources")
    KILN_TRT_GETTER(ProfilingVerbosity, getProfilingVerbosity, "profiling_verbosity")
    KILN_TRT_GETTER(HardwareCompatibilityLevel, getHardwareCompatibilityLevel, "hardware_compatibility_level")
    size_t getDeviceMemorySizeForProfile(int32_t) const noexcept { return getDeviceMemorySize(); }
    int64_t getDeviceMemorySizeForProfileV2(int32_t) const noexcept { return getDeviceMemorySizeV2(); }
    EngineCapability getEngineCapability() const noexcept { return EngineCapability::kSTANDARD; }
    int32_t getNbAuxStreams() const noexcept { return 0; }
    KILN_TRT_GETTER(bool, isRefittable, "refittable")
    bool isDebugTensor(char const *) const noexcept { return false; }

    // ---- All the weights stay on the device ----

    int64_t getStreamableWeightsSize() const noexcept { return 0; }
    int64_t getMinimumWeightStreamingBudget() const noexcept { return 0; }
    int64_t getWeightStreamingAutomaticBudget() const noexcept { return 0; }
    int64_t getWeightStreamingScratchMemorySize() const noexcept { return 0; }
    int64_t getWeightStreamingBudget() const noexcept { return 0; }
    int64_t getWeightStreamingBudgetV2() const noexcept { return 0; }
    bool setWeightStreamingBudget(int64_t size) noexcept { return setWeightStreamingBudgetV2(size); }
    bool setWeightStreamingBudgetV2(int64_t size) noexcept {
        return !size || mReporter.refuse("Kiln does not support setWeightStreamingBudget");
    }

    // ---- Inputs and outputs, which are all dense and row-major ----

    char const *getIOTensorName(int32_t index) const noexcept {
        return get<char const *>("tensor_name", nullptr, index);
    }
    char const *getBindingName(int32_t binding) const noexcept {
        return get<char const *>("binding_name", nullptr, binding);
    }
    int32_t getBindingIndex(char const *name) const noexcept { return name ? get<int32_t>("binding_index", name) : -1; }
    TensorIOMode getTensorIOMode(char const *tensor) const noexcept { return get<TensorIOMode>("tensor_mode", tensor); }
    bool bindingIsInput(int32_t binding) const noexcept {
        return getTensorIOMode(getIOTensorName(binding)) == TensorIOMode::kINPUT;
    }
    bool isExecutionBinding(int32_t binding) const noexcept { return !isShapeBinding(binding); }

    KILN_TRT_TENSOR_CALL(Dims, getTensorShape, getBindingDimensions, get<Dims>("tensor_shape", tensor))
    KILN_TRT_TENSOR_CALL(DataType, getTensorDataType, getBindingDataType, get<DataType>("tensor_dtype", tensor))
    KILN_TRT_TENSOR_CALL(TensorLocation, getTensorLocation, getLocation, get<TensorLocation>("tensor_location", tensor))
    KILN_TRT_TENSOR_CALL(bool, isShapeInferenceIO, isShapeBinding, get<bool>("is_shape_inference_io", tensor))
    KILN_TRT_TENSOR_CALL(int32_t, getTensorBytesPerComponent, getBindingBytesPerComponent,
                         get<int32_t>("tensor_bytes_per_component", tensor))
    KILN_TRT_TENSOR_CALL(char const *, getTensorFormatDesc, getBindingFormatDesc,
                         get<char const *>("tensor_format_desc", tensor))
    KILN_TRT_TENSOR_CALL(TensorFormat, getTensorFormat, getBindingFormat, TensorFormat::kLINEAR)
    KILN_TRT_TENSOR_CALL(int32_t, getTensorComponentsPerElement, getBindingComponentsPerElement, 1)
    KILN_TRT_TENSOR_CALL(int32_t, getTensorVectorizedDim, getBindingVectorizedDim, -1)

    // ---- Profiles ----

    Dims getProfileShape(char const *tensor, int32_t profile, OptProfileSelector select) const noexcept {
        return get<Dims>(kiln_trt::shapeProperty(select), tensor, profile);
    }

    Dims getProfileDimensions(int32_t binding, int32_t profile, OptProfileSelector select) const noexcept {
        return getProfileShape(getIOTensorName(binding), profile, select);
    }

    int64_t const *getProfileTensorValuesV2(char const *tensor, int32_t profile,
                                            OptProfileSelector select) const noexcept {
        return mWideLists.keep(fetch(kiln_trt::valuesProperty(select), tensor, profile));
    }

    int32_t const *getProfileTensorValues(char const *tensor, int32_t profile,
                                          OptProfileSelector select) const noexcept {
        return mNarrowLists.keep(fetch(kiln_trt::valuesProperty(select), tensor, profile));
    }

    int32_t const *getProfileShapeValues(int32_t profile, int32_t binding, OptProfileSelector select) const noexcept {
        return getProfileTensorValues(getIOTensorName(binding), profile, select);
    }

    // ---- What is made from it ----

    IExecutionContext *
    createExecutionContext(ExecutionContextAllocationStrategy = ExecutionContextAllocationStrategy::kSTATIC) noexcept {
        kiln_trt_object *context;
        return mReporter.check(kiln_trt_create_context(mObject, &context))
                   ? new IExecutionContext(context, *this, *this)
                   : nullptr;
    }

    IExecutionContext *createExecutionContext(IRuntimeConfig *) noexcept { return createExecutionContext(); }
    IExecutionContext *createExecutionContextWithoutDeviceMemory() noexcept { return createExecutionContext(); }
    IRuntimeConfig *createRuntimeConfig() noexcept { return new IRuntimeConfig; }

    IEngineInspector *createEngineInspector() const noexcept {
        kiln_trt_object *inspector;
        return mReporter.check(kiln_trt_create_inspector(mObject, &inspector))
                   ? new IEngineInspector(inspector, mReporter)
                   : nullptr;
    }

    IHostMemory *serialize() const noexcept {
        std::unique_ptr<IHostMemory> memory(new IHostMemory);
        return mReporter.check(kiln_trt_serialize(mObject, IHostMemory::append, memory.get())) ? memory.release()
                                                                                               : nullptr;
    }

    ISerializationConfig *createSerializationConfig() noexcept { return new ISerializationConfig; }

    IHostMemory *serializeWithConfig(ISerializationConfig &config) const noexcept {
        if (!config.getFlag(SerializationFlag::kEXCLUDE_WEIGHTS))
            return serialize();
        mReporter.refuse("Kiln does not support kEXCLUDE_WEIGHTS: an engine holds its weights");
        return nullptr;
    }

  private:
    mutable kiln_trt::Lists<int64_t> mWideLists;
    mutable kiln_trt::Lists<int32_t> mNarrowLists;
};

} // namespace nvinfer1

namespace kiln_trt {

// What a runtime and a builder have in common.
class Factory : public Root {
  public:
    explicit Factory(nvinfer1::ILogger &logger) : Root(Reporter(logger)) {}
    nvinfer1::ILogger *getLogger() const noexcept { return &mOwnReporter.logger(); }
    int32_t getNbDLACores() const noexcept { return 0; }
    int32_t getMaxThreads() const noexcept { return mThreads ? mThreads : 1; }
    void setGpuAllocator(nvinfer1::IGpuAllocator *allocator) noexcept { mHasAllocator = allocator; }
    KILN_TRT_MISSING_CALL(Plugins, getPluginRegistry)

    bool setMaxThreads(int32_t threads) noexcept {
        mThreads = threads > 0 ? threads : mThreads;
        return threads > 0;
    }

  protected:
    bool checkAllocator() const {
        return !mHasAllocator ||
               mOwnReporter.refuse("Kiln does not support setGpuAllocator; setDeviceMemory gives a context its memory");
    }

    int32_t mThreads = 0; // all
    bool mHasAllocator = false;
};

} // namespace kiln_trt

namespace nvinfer1 {

class IRuntime : public kiln_trt::Factory {
  public:
    using Factory::Factory;

    // The last argument was TensorRT 8's plugin factory.
    ICudaEngine *deserializeCudaEngine(void const *data, std::size_t size, std::nullptr_t = nullptr) noexcept {
        kiln_trt_logger const logger = mOwnReporter.libraryLogger();
        kiln_trt_object *engine;
        if (!checkAllocator() || !mOwnReporter.check(kiln_trt_deserialize(&logger, data, size, mThreads, &engine)))
            return nullptr;
        return new ICudaEngine(engine, mOwnReporter);
    }

    ICudaEngine *deserializeCudaEngine(IStreamReader &reader) noexcept {
        return deserializeStream([&](void *to, int64_t size) { return reader.read(to, size); });
    }

    ICudaEngine *deserializeCudaEngine(IStreamReaderV2 &reader) noexcept {
        return deserializeStream([&](void *to, int64_t size) { return reader.read(to, size, nullptr); });
    }

    IRuntime *loadRuntime(char const *) noexcept {
        mOwnReporter.refuse("Kiln does not support loadRuntime: it opens the engines of its earlier versions itself");
        return nullptr;
    }

    // ---- These change nothing: no engine of Kiln's uses a DLA, host code or temporary libraries ----

    void setDLACore(int32_t) noexcept {}
    int32_t getDLACore() const noexcept { return -1; }
    void setEngineHostCodeAllowed(bool isAllowed) noexcept { mAllowsHostCode = isAllowed; }
    bool getEngineHostCodeAllowed() const noexcept { return mAllowsHostCode; }
    void setTemporaryDirectory(char const *) noexcept {}
    void setTempfileControlFlags(TempfileControlFlags) noexcept {}

  private:
    template <typename Read> ICudaEngine *deserializeStream(Read read) {
        std::vector<char> piece(1 << 20);
        IHostMemory all;
        for (int64_t size; (size = read(piece.data(), static_cast<int64_t>(piece.size()))) > 0;)
            if (IHostMemory::append(&all, piece.data(), static_cast<size_t>(size))) {
                mOwnReporter.refuse("out of host memory", ErrorCode::kFAILED_ALLOCATION);
                return nullptr;
            }
        return deserializeCudaEngine(all.data(), all.size());
    }

    bool mAllowsHostCode = false;
};

inline IRuntime *createInferRuntime(ILogger &logger) noexcept { return new IRuntime(logger); }

// Weights are kept by reference, and read by each refit. Any of them may change alone, so none is ever missing.
class IRefitter : public kiln_trt::Owner {
  public:
    using Owner::Owner;

    bool setNamedWeights(char const *name, Weights weights, TensorLocation location = TensorLocation::kHOST) noexcept {
        return set("named_weights", weights, name, static_cast<int32_t>(location));
    }
    bool setWeights(char const *layer, WeightsRole role, Weights weights) noexcept {
        return set("layer_weights", weights, layer, static_cast<int32_t>(role));
    }
    bool unsetNamedWeights(char const *name) noexcept {
        return getNamedWeights(name).values && set("named_weights", kiln_trt::valueOfKind(KILN_TRT_NONE), name);
    }
    Weights getNamedWeights(char const *name) const noexcept { return get<Weights>("named_weights", name); }
    TensorLocation getWeightsLocation(char const *name) const noexcept {
        return get<TensorLocation>("weights_location", name);
    }
    Weights getWeightsPrototype(char const *name) const noexcept {
        Weights const prototype = get<Weights>("weights_prototype", name);
        return {prototype.type, nullptr, prototype.count ? prototype.count : -1};
    }

    bool refitCudaEngine() noexcept { return refitCudaEngineAsync(nullptr); }
    bool refitCudaEngineAsync(cudaStream_t stream) noexcept { return mReporter.check(kiln_trt_refit(mObject, stream)); }

    // These fill in up to `size` items, and return how many there are.
    int32_t getAllWeights(int32_t size, char const **names) noexcept {
        int32_t const count = get<int32_t>("num_weights");
        for (int32_t i = 0; names && i < size && i < count; i++)
            names[i] = get<char const *>("weights_name", nullptr, i);
        return count;
    }
    int32_t getAll(int32_t size, char const **layers, WeightsRole *roles) noexcept {
        int32_t const count = get<int32_t>("num_roles");
        for (int32_t i = 0; i < size && i < count; i++) {
            if (layers)
                layers[i] = get<char const *>("role_layer", nullptr, i);
            if (roles)
                roles[i] = get<WeightsRole>("role", nullptr, i);
        }
        return count;
    }
    int32_t getMissingWeights(int32_t, char const **) noexcept { return 0; }
    int32_t getMissing(int32_t, char const **, WeightsRole *) noexcept { return 0; }

    int32_t getTensorsWithDynamicRange(int32_t, char const **) const noexcept { return 0; }
    bool setDynamicRange(char const *, float, float) noexcept {
        return mReporter.refuse("Kiln does not support a refitter's setDynamicRange; build the engine again");
    }

    ILogger *getLogger() const noexcept { return &mReporter.logger(); }
    bool setMaxThreads(int32_t threads) noexcept { return threads > 0 && set("max_threads", threads); }
    int32_t getMaxThreads() const noexcept { return std::max(get<int32_t>("max_threads"), 1); }
    KILN_TRT_PROPERTY(bool, WeightsValidation, "weights_validation")
};

inline IRefitter *createInferRefitter(ICudaEngine &engine, ILogger &logger) noexcept {
    kiln_trt::Reporter const reporter(logger);
    kiln_trt_object *refitter;
    if (!reporter.check(kiln_trt_create_refitter(engine.mObject, &refitter)))
        return nullptr;
    return new IRefitter(refitter, reporter);
}

} // namespace nvinfer1
