// TensorRT's builder, with its configuration, profiles and calibrators, over Kiln.
//
// A setting is obeyed, or is only a hint about speed, or makes the build fail with its name.
#pragma once

#include "kiln/tensorrt_network.h"

#include <set>

namespace nvinfer1 {

enum class BuilderFlag : int32_t {
    kFP16,
    kINT8,
    kDEBUG,
    kGPU_FALLBACK,
    kREFIT,
    kDISABLE_TIMING_CACHE,
    kTF32,
    kSPARSE_WEIGHTS,
    kSAFETY_SCOPE,
    kOBEY_PRECISION_CONSTRAINTS,
    kPREFER_PRECISION_CONSTRAINTS,
    kDIRECT_IO,
    kREJECT_EMPTY_ALGORITHMS,
    kVERSION_COMPATIBLE,
    kEXCLUDE_LEAN_RUNTIME,
    kFP8,
    kERROR_ON_TIMING_CACHE_MISS,
    kBF16,
    kDISABLE_COMPILATION_CACHE,
    kSTRIP_PLAN,
    kWEIGHTLESS = kSTRIP_PLAN,
    kREFIT_IDENTICAL,
    kWEIGHT_STREAMING,
    kINT4,
    kREFIT_INDIVIDUAL,
    kSTRICT_NANS,
    kMONITOR_MEMORY,
    kFP4,
    kEDITABLE_TIMING_CACHE,
    kDISTRIBUTIVE_INDEPENDENCE,
    kSTRICT_TYPES = KILN_TRT_STRICT_TYPES,
    kENABLE_TACTIC_HEURISTIC = KILN_TRT_ENABLE_TACTIC_HEURISTIC
};
enum class CalibrationAlgoType : int32_t {
    kLEGACY_CALIBRATION,
    kENTROPY_CALIBRATION,
    kENTROPY_CALIBRATION_2,
    kMINMAX_CALIBRATION
};
enum class MemoryPoolType : int32_t {
    kWORKSPACE,
    kDLA_MANAGED_SRAM,
    kDLA_LOCAL_DRAM,
    kDLA_GLOBAL_DRAM,
    kTACTIC_DRAM,
    kTACTIC_SHARED_MEMORY
};
enum class PreviewFeature : int32_t {
    kPROFILE_SHARING_0806,
    kALIASED_PLUGIN_IO_10_03,
    kRUNTIME_ACTIVATION_RESIZE_10_10,
    kFASTER_DYNAMIC_SHAPES_0805,
    kDISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805
};
enum class QuantizationFlag : int32_t { kCALIBRATE_BEFORE_FUSION };
enum class RuntimePlatform : int32_t { kSAME_AS_BUILD, kWINDOWS_AMD64 };
enum class TilingOptimizationLevel : int32_t { kNONE, kFAST, kMODERATE, kFULL };
using BuilderFlags = uint32_t;
using QuantizationFlags = uint32_t;

KILN_TRT_LAST(BuilderFlag, kDISTRIBUTIVE_INDEPENDENCE)
KILN_TRT_LAST(MemoryPoolType, kTACTIC_SHARED_MEMORY)
KILN_TRT_LAST(PreviewFeature, kRUNTIME_ACTIVATION_RESIZE_10_10)

// ---- Interfaces that a program implements ----

class IInt8Calibrator : public IVersionedInterface {
  public:
    virtual int32_t getBatchSize() const = 0;
    virtual bool getBatch(void *bindings[], char const *names[], int32_t count) = 0;
    virtual void const *readCalibrationCache(std::size_t &size) = 0;
    virtual void writeCalibrationCache(void const *cache, std::size_t size) = 0;
    virtual CalibrationAlgoType getAlgorithm() = 0;
    // Only the legacy algorithm has one.
    virtual double getQuantile() const { return 0; }
};

class IInt8EntropyCalibrator : public IInt8Calibrator {
  public:
    CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kENTROPY_CALIBRATION; }
};

class IInt8EntropyCalibrator2 : public IInt8Calibrator {
  public:
    CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kENTROPY_CALIBRATION_2; }
};

class IInt8MinMaxCalibrator : public IInt8Calibrator {
  public:
    CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kMINMAX_CALIBRATION; }
};

class IInt8LegacyCalibrator : public IInt8Calibrator {
  public:
    CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kLEGACY_CALIBRATION; }
    virtual double getRegressionCutoff() const = 0;
    virtual void const *readHistogramCache(std::size_t &size) = 0;
    virtual void writeHistogramCache(void const *cache, std::size_t size) = 0;
};

class IProgressMonitor : public IVersionedInterface {
  public:
    virtual void phaseStart(char const *phase, char const *parentPhase, int32_t steps) = 0;
    virtual bool stepComplete(char const *phase, int32_t step) = 0;
    virtual void phaseFinish(char const *phase) = 0;
};

// ---- Settings ----

// Always empty: Kiln keeps its timings in its own cache on disk.
class ITimingCache {
  public:
    virtual ~ITimingCache() = default;
    bool combine(ITimingCache const &, bool) noexcept { return true; }
    bool reset() noexcept { return true; }

    // Programs take a cache without bytes for a failure.
    IHostMemory *serialize() const noexcept {
        std::unique_ptr<IHostMemory> memory(new IHostMemory);
        return IHostMemory::append(memory.get(), "kiln\n", 5) ? nullptr : memory.release();
    }
};

// It belongs to the builder.
class IOptimizationProfile : public kiln_trt::Owner {
  public:
    using Owner::Owner;

    bool setDimensions(char const *input, OptProfileSelector select, Dims const &shape) noexcept {
        return set(kiln_trt::shapeProperty(select), shape, input);
    }
    Dims getDimensions(char const *input, OptProfileSelector select) const noexcept {
        return get<Dims>(kiln_trt::shapeProperty(select), input);
    }

    // These make the input a shape tensor, which is in host memory. Kiln needs no bounds on its values.
    bool setShapeValues(char const *input, OptProfileSelector select, int32_t const *values, int32_t count) noexcept {
        return set(kiln_trt::valuesProperty(select), kiln_trt::listValue(values, count, KILN_MAX_RANK), input);
    }

    bool setShapeValuesV2(char const *input, OptProfileSelector select, int64_t const *values, int32_t count) noexcept {
        return set(kiln_trt::valuesProperty(select), kiln_trt::listValue(values, count, KILN_MAX_RANK), input);
    }

    int32_t const *getShapeValues(char const *input, OptProfileSelector select) const noexcept {
        return mNarrowLists.keep(fetch(kiln_trt::valuesProperty(select), input));
    }
    int64_t const *getShapeValuesV2(char const *input, OptProfileSelector select) const noexcept {
        return mWideLists.keep(fetch(kiln_trt::valuesProperty(select), input));
    }

    int32_t getNbShapeValues(char const *input) const noexcept {
        kiln_trt_value const values = fetch("opt_values", input);
        return values.kind ? static_cast<int32_t>(values.count) : -1;
    }

    KILN_TRT_CHECKED_PROPERTY(float, ExtraMemoryTarget, "extra_memory_target")
    KILN_TRT_GETTER(bool, isValid, "is_valid")

  private:
    mutable kiln_trt::Lists<int64_t> mWideLists;
    mutable kiln_trt::Lists<int32_t> mNarrowLists;
};

class IBuilderConfig : public kiln_trt::Owner {
  public:
    using Owner::Owner;

    // ---- Obeyed ----

    KILN_TRT_PROPERTY(BuilderFlags, Flags, "flags")
    void setFlag(BuilderFlag flag) noexcept { setBit("flags", flag, true); }
    void clearFlag(BuilderFlag flag) noexcept { setBit("flags", flag, false); }
    bool getFlag(BuilderFlag flag) const noexcept { return getBit("flags", flag); }
    KILN_TRT_PROPERTY(ProfilingVerbosity, ProfilingVerbosity, "profiling_verbosity")
    KILN_TRT_PROPERTY(std::size_t, MaxWorkspaceSize, "memory_pool_limit")
    void setMemoryPoolLimit(MemoryPoolType pool, std::size_t size) noexcept {
        set("memory_pool_limit", size, nullptr, static_cast<int32_t>(pool));
    }
    std::size_t getMemoryPoolLimit(MemoryPoolType pool) const noexcept {
        return get<std::size_t>("memory_pool_limit", nullptr, static_cast<int32_t>(pool));
    }
    void setInt8Calibrator(IInt8Calibrator *calibrator) noexcept { mCalibrator = calibrator; }
    IInt8Calibrator *getInt8Calibrator() const noexcept { return mCalibrator; }
    void setProgressMonitor(IProgressMonitor *monitor) noexcept { mMonitor = monitor; }
    IProgressMonitor *getProgressMonitor() const noexcept { return mMonitor; }
    KILN_TRT_GETTER(int32_t, getNbOptimizationProfiles, "num_optimization_profiles")
    IOptimizationProfile const *getCalibrationProfile() noexcept { return mCalibrationProfile; }

    int32_t addOptimizationProfile(IOptimizationProfile const *profile) noexcept {
        int32_t const index = getNbOptimizationProfiles();
        return profile && set("profile", valueOf(profile), nullptr, index) ? index : -1;
    }

    bool setCalibrationProfile(IOptimizationProfile const *profile) noexcept {
        mCalibrationProfile = profile;
        return set("calibration_profile", valueOf(profile));
    }

    // ---- Hints ----

    KILN_TRT_PROPERTY(int32_t, BuilderOptimizationLevel, "builder_optimization_level")
    KILN_TRT_PROPERTY(int32_t, AvgTimingIterations, "avg_timing_iterations")
    KILN_TRT_PROPERTY(int32_t, MinTimingIterations, "min_timing_iterations")
    KILN_TRT_PROPERTY(int32_t, MaxAuxStreams, "max_aux_streams")
    KILN_TRT_PROPERTY(int32_t, MaxNbTactics, "max_num_tactics")
    KILN_TRT_PROPERTY(int32_t, DLACore, "DLA_core")
    KILN_TRT_PROPERTY(HardwareCompatibilityLevel, HardwareCompatibilityLevel, "hardware_compatibility_level")
    KILN_TRT_PROPERTY(QuantizationFlags, QuantizationFlags, "quantization_flags")
    KILN_TRT_CHECKED_PROPERTY(TacticSources, TacticSources, "tactic_sources")
    KILN_TRT_CHECKED_PROPERTY(TilingOptimizationLevel, TilingOptimizationLevel, "tiling_optimization_level")
    KILN_TRT_CHECKED_PROPERTY(int64_t, L2LimitForTiling, "l2_limit_for_tiling")
    void setQuantizationFlag(QuantizationFlag flag) noexcept { setBit("quantization_flags", flag, true); }
    void clearQuantizationFlag(QuantizationFlag flag) noexcept { setBit("quantization_flags", flag, false); }
    bool getQuantizationFlag(QuantizationFlag flag) const noexcept { return getBit("quantization_flags", flag); }
    void setPreviewFeature(PreviewFeature feature, bool isOn) noexcept {
        set("preview_feature", isOn, nullptr, static_cast<int32_t>(feature));
    }
    bool getPreviewFeature(PreviewFeature feature) const noexcept {
        return get<bool>("preview_feature", nullptr, static_cast<int32_t>(feature));
    }
    void setProfileStream(cudaStream_t stream) noexcept { mProfileStream = stream; }
    cudaStream_t getProfileStream() const noexcept { return mProfileStream; }
    ITimingCache *createTimingCache(void const *, std::size_t) const noexcept { return new ITimingCache; }
    bool setTimingCache(ITimingCache const &, bool) noexcept { return true; }
    ITimingCache const *getTimingCache() const noexcept { return &mTimingCache; }

    // ---- Refused by the build, unless they keep their defaults ----

    KILN_TRT_PROPERTY(DeviceType, DefaultDeviceType, "default_device_type")
    KILN_TRT_PROPERTY(EngineCapability, EngineCapability, "engine_capability")
    KILN_TRT_PROPERTY(RuntimePlatform, RuntimePlatform, "runtime_platform")
    bool canRunOnDLA(ILayer const *) const noexcept { return false; }
    bool isDeviceTypeSet(ILayer const *layer) const noexcept { return mOnDla.count(layer); }
    DeviceType getDeviceType(ILayer const *layer) const noexcept {
        return isDeviceTypeSet(layer) ? DeviceType::kDLA : getDefaultDeviceType();
    }
    void resetDeviceType(ILayer const *layer) noexcept { setDeviceType(layer, DeviceType::kGPU); }

    void setDeviceType(ILayer const *layer, DeviceType type) noexcept {
        if (type == DeviceType::kDLA)
            mOnDla.insert(layer);
        else
            mOnDla.erase(layer);
        noteUnsupported();
    }

    void setPluginsToSerialize(char const *const *, int32_t count) noexcept {
        mPlugins = count;
        noteUnsupported();
    }

    int32_t getNbPluginsToSerialize() const noexcept { return mPlugins; }
    KILN_TRT_MISSING_CALL(AlgorithmSelector, setAlgorithmSelector)

  private:
    static kiln_trt_value valueOf(IOptimizationProfile const *profile) {
        return profile ? kiln_trt::valueOfKind(KILN_TRT_OBJECT, profile->mObject)
                       : kiln_trt::valueOfKind(KILN_TRT_NONE);
    }

    void noteUnsupported() {
        char const *setting = mPlugins > 0     ? "setPluginsToSerialize"
                              : mOnDla.empty() ? nullptr
                                               : "setDeviceType with kDLA";
        set("unsupported", setting);
    }

    IInt8Calibrator *mCalibrator = nullptr;
    IProgressMonitor *mMonitor = nullptr;
    IOptimizationProfile const *mCalibrationProfile = nullptr;
    cudaStream_t mProfileStream = nullptr;
    ITimingCache mTimingCache;
    std::set<ILayer const *> mOnDla;
    int32_t mPlugins = 0;
};

// ---- Building ----

class IBuilder : public kiln_trt::Factory {
  public:
    using Factory::Factory;

    // A precision that the device lacks is widened.
    bool platformHasFastFp16() const noexcept { return true; }
    bool platformHasFastInt8() const noexcept { return true; }
    bool platformHasTf32() const noexcept { return true; }
    int32_t getMaxDLABatchSize() const noexcept { return 0; }

    // It gives a network without flags an implicit batch, as in TensorRT 8.
    void setMaxBatchSize(int32_t size) noexcept { mMaxBatch = size; }
    int32_t getMaxBatchSize() const noexcept { return mMaxBatch ? mMaxBatch : 1; }
    void reset() noexcept { mMaxBatch = mThreads = 0; }

    INetworkDefinition *createNetworkV2(NetworkDefinitionCreationFlags flags) noexcept {
        kiln_trt_logger const logger = mOwnReporter.libraryLogger();
        kiln_trt_object *object;
        if (!mOwnReporter.check(kiln_trt_create_network(&logger, flags, &object)))
            return nullptr;
        INetworkDefinition *network = new INetworkDefinition(object, mOwnReporter, *this);
        network->set("has_no_int64", NV_TENSORRT_MAJOR < 10);
        network->set("has_implicit_batch_dimension", NV_TENSORRT_MAJOR < 10 && !flags);
        return network;
    }

    IBuilderConfig *createBuilderConfig() noexcept {
        kiln_trt_object *config;
        return mOwnReporter.check(kiln_trt_create_config(&config)) ? new IBuilderConfig(config, mOwnReporter) : nullptr;
    }

    IOptimizationProfile *createOptimizationProfile() noexcept {
        kiln_trt_object *profile;
        if (!mOwnReporter.check(kiln_trt_create_profile(&profile)))
            return nullptr;
        mProfiles.emplace_back(new IOptimizationProfile(profile, mOwnReporter));
        return mProfiles.back().get();
    }

    // It checks the layers, but not the settings.
    bool isNetworkSupported(INetworkDefinition const &network, IBuilderConfig const &) const noexcept {
        for (int32_t i = 0; i < network.getNbOutputs(); i++)
            if (network.getOutput(i)->getDimensions().nbDims < 0)
                return false;
        return true;
    }

    ICudaEngine *buildEngineWithConfig(INetworkDefinition &network, IBuilderConfig &config) noexcept {
        IInt8Calibrator *source = config.getFlag(BuilderFlag::kINT8) ? config.getInt8Calibrator() : nullptr;
        kiln_trt_calibrator const calibrator = source ? callsOf(*source) : kiln_trt_calibrator();
        kiln_trt_monitor const monitor = {config.getProgressMonitor(), phaseStart, stepComplete, phaseFinish};
        kiln_trt_object *engine;
        if (!checkAllocator() || !config.set("max_batch_size", mMaxBatch) || !config.set("max_threads", mThreads) ||
            !mOwnReporter.check(kiln_trt_build(network.mObject, config.mObject, source ? &calibrator : nullptr,
                                               monitor.user ? &monitor : nullptr, &engine)))
            return nullptr;
        return new ICudaEngine(engine, mOwnReporter);
    }

    IHostMemory *buildSerializedNetwork(INetworkDefinition &network, IBuilderConfig &config) noexcept {
        std::unique_ptr<ICudaEngine> const engine(buildEngineWithConfig(network, config));
        return engine ? engine->serialize() : nullptr;
    }

    bool buildSerializedNetworkToStream(INetworkDefinition &network, IBuilderConfig &config,
                                        IStreamWriter &writer) noexcept {
        std::unique_ptr<ICudaEngine> const engine(buildEngineWithConfig(network, config));
        return engine && mOwnReporter.check(kiln_trt_serialize(engine->mObject, write, &writer));
    }

  private:
    static kiln_trt_calibrator callsOf(IInt8Calibrator &source) {
        return {&source,
                static_cast<int>(source.getAlgorithm()),
                source.getQuantile(),
                source.getBatchSize(),
                getBatch,
                readCache,
                writeCache};
    }

    static int getBatch(void *source, int count, char const **names, void **addresses) noexcept {
        return static_cast<IInt8Calibrator *>(source)->getBatch(addresses, names, count);
    }

    static void const *readCache(void *source, size_t *size) noexcept {
        return static_cast<IInt8Calibrator *>(source)->readCalibrationCache(*size);
    }
    static void writeCache(void *source, void const *cache, size_t size) noexcept {
        static_cast<IInt8Calibrator *>(source)->writeCalibrationCache(cache, size);
    }
    static void phaseStart(void *monitor, char const *phase, int steps) noexcept {
        static_cast<IProgressMonitor *>(monitor)->phaseStart(phase, nullptr, steps);
    }
    static int stepComplete(void *monitor, char const *phase, int step) noexcept {
        return static_cast<IProgressMonitor *>(monitor)->stepComplete(phase, step);
    }
    static void phaseFinish(void *monitor, char const *phase) noexcept {
        static_cast<IProgressMonitor *>(monitor)->phaseFinish(phase);
    }

    static int write(void *writer, void const *data, size_t size) noexcept {
        return static_cast<IStreamWriter *>(writer)->write(data, static_cast<int64_t>(size)) !=
               static_cast<int64_t>(size);
    }

    int32_t mMaxBatch = 0;
    std::vector<std::unique_ptr<IOptimizationProfile>> mProfiles;
};

inline IBuilder *createInferBuilder(ILogger &logger) noexcept { return new IBuilder(logger); }

} // namespace nvinfer1
