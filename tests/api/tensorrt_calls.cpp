// The C++ side of TensorRT's API, as version 10 or 8, on whichever device Kiln finds. Its argument is digits.onnx.
// The layers' modes are tested from Python, which shares them.
#include <NvInferPlugin.h>
#include <NvOnnxParser.h>
#include <kiln/gpu.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

using namespace nvinfer1;
using std::unique_ptr;
using std::vector;
using Select = OptProfileSelector;

static struct : ILogger {
    std::string problems;
    void log(Severity severity, char const *message) noexcept override {
        if (severity <= Severity::kWARNING)
            problems += std::string(message) + "\n";
    }
} logger;

static void check(bool holds, char const *text, int line) {
    if (holds)
        return;
    std::fprintf(stderr, "line %d: failed: %s\n%s", line, text, logger.problems.c_str());
    std::abort();
}

#define CHECK(...) check(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __LINE__)

static bool said(char const *words) {
    bool const has = logger.problems.find(words) != std::string::npos;
    if (has)
        logger.problems.clear();
    return has;
}

static bool operator==(Dims const &a, Dims const &b) {
    return a.nbDims == b.nbDims && std::equal(a.d, a.d + a.nbDims, b.d);
}

static bool const onGpu = kiln_gpu_count() > 0;
static char const *digitsModel;

template <typename T> struct Buffer {
    explicit Buffer(vector<T> const &values) : count(values.size()) {
        if (onGpu)
            CHECK(!kiln_gpu_allocate(0, count * sizeof(T), &data));
        else
            data = std::malloc(count * sizeof(T));
        copy(data, values.data());
    }
    Buffer(Buffer const &) = delete;
    ~Buffer() { onGpu ? kiln_gpu_free(0, data) : std::free(data); }

    void copy(void *to, void const *from) const {
        if (onGpu)
            CHECK(!kiln_gpu_copy(0, to, from, count * sizeof(T), nullptr) && !kiln_gpu_synchronize(0));
        else
            std::memcpy(to, from, count * sizeof(T));
    }

    vector<T> read() const {
        vector<T> values(count);
        copy(values.data(), data);
        return values;
    }

    size_t count;
    void *data;
};

using Floats = vector<float>;
static Weights const none = {DataType::kFLOAT, nullptr, 0};
static Weights weightsOf(Floats const &values) {
    return {DataType::kFLOAT, values.data(), static_cast<int64_t>(values.size())};
}

struct Build {
    explicit Build(uint32_t flags = 1U << static_cast<int>(NetworkDefinitionCreationFlag::kEXPLICIT_BATCH))
        : network(builder->createNetworkV2(flags)) {}

    void parseDigits() {
        CHECK(unique_ptr<nvonnxparser::IParser>(nvonnxparser::createParser(*network, logger))
                  ->parseFromFile(digitsModel, 0));
    }

    ITensor *output(ILayer *layer) {
        layer->getOutput(0)->setName("y");
        network->markOutput(*layer->getOutput(0));
        return layer->getOutput(0);
    }

    IOptimizationProfile *addProfile(char const *input, Dims least, Dims most) {
        IOptimizationProfile *profile = builder->createOptimizationProfile();
        CHECK(profile->setDimensions(input, Select::kMIN, least) && profile->setDimensions(input, Select::kOPT, most) &&
              profile->setDimensions(input, Select::kMAX, most) && config->addOptimizationProfile(profile) >= 0);
        return profile;
    }

    bool isRefused(char const *words) { return !builder->buildSerializedNetwork(*network, *config) && said(words); }

    // Through its bytes, so that all it shows has been saved.
    void finish() {
        unique_ptr<IHostMemory> const plan(builder->buildSerializedNetwork(*network, *config));
        CHECK(plan);
        engine.reset(
            unique_ptr<IRuntime>(createInferRuntime(logger))->deserializeCudaEngine(plan->data(), plan->size()));
        CHECK(engine);
        context.reset(engine->createExecutionContext());
    }

    unique_ptr<IBuilder> builder{createInferBuilder(logger)};
    unique_ptr<INetworkDefinition> network;
    unique_ptr<IBuilderConfig> config{builder->createBuilderConfig()};
    unique_ptr<ICudaEngine> engine;
    unique_ptr<IExecutionContext> context;
};

static void aLayerMayChangeAfterItsShapeWasRead() {
    Build b;
    Floats const kernel(4, 1);
    ITensor *x = b.network->addInput("x", DataType::kFLOAT, Dims4(1, 1, 4, 4));
    IConvolutionLayer *conv = b.network->addConvolutionNd(*x, 1, DimsHW(2, 2), weightsOf(kernel), none);
    ITensor *y = b.output(b.network->addUnary(*conv->getOutput(0), UnaryOperation::kNEG));
    CHECK(y->getDimensions() == Dims4(1, 1, 3, 3) && conv->getStrideNd() == Dims2(1, 1));
    conv->setStrideNd(DimsHW(2, 2));
    x->setDimensions(Dims4(1, 1, 2, 4));
    CHECK(y->getDimensions() == Dims4(1, 1, 1, 2) && b.network->getLayer(0) == conv && conv->getInput(0) == x);
    conv->setNbOutputMaps(2);
    conv->setName("first");
    CHECK(y->getDimensions().nbDims == -1 && said("layer \"first\": kernel has 4 values"));
    conv->setNbOutputMaps(1);
    b.network->setName("two sums");
    b.finish();
    Buffer<float> in({1, 2, 3, 4, 5, 6, 7, 8}), out(Floats(2));
    CHECK(b.context->setTensorAddress("x", in.data) && b.context->setTensorAddress("y", out.data));
    CHECK(b.context->enqueueV3(nullptr) && out.read() == Floats{-14, -22});
    CHECK(std::string(b.engine->getName()) == "two sums" && b.context->getTensorStrides("x") == Dims4(8, 8, 4, 1));
}

static void aParsedModelIsAddedTo() {
    Build b;
    b.parseDigits();
    CHECK(b.network->getNbLayers() == 7 && b.network->getLayer(3)->getType() == LayerType::kACTIVATION);
    CHECK(b.network->getLayer(3)->getOutput(0)->getDimensions().d[0] == -1);
    ITensor *probabilities = b.network->getOutput(1);
    b.network->unmarkOutput(*b.network->getOutput(0));
    b.network->unmarkOutput(*probabilities);
    ILayer *sum = b.network->addReduce(*probabilities, ReduceOperation::kSUM, 2, false);
    sum->setPrecision(DataType::kFLOAT);
    b.config->setFlag(BuilderFlag::kOBEY_PRECISION_CONSTRAINTS);
    b.config->setFlag(BuilderFlag::kFP16);
    b.output(sum);
    b.network->getInput(0)->setDimensions(Dims3(2, 8, 8));
    b.finish();
    Buffer<float> in(Floats(128, 3)), out(Floats(2));
    void *bindings[] = {in.data, out.data};
    CHECK(b.engine->getTensorShape("y") == Dims{1, {2}} && b.context->executeV2(bindings));
    CHECK(std::fabs(out.read()[1] - 1) < 1e-2);
}

static void profilesRepeatTheBindings() {
    Build b;
    b.output(b.network->addUnary(*b.network->addInput("x", DataType::kFLOAT, Dims{1, {-1}}), UnaryOperation::kNEG));
    b.addProfile("x", Dims{1, {1}}, Dims{1, {2}});
    b.addProfile("x", Dims{1, {3}}, Dims{1, {4096}});
    b.finish();
    CHECK(b.engine->getNbBindings() == 4 && b.engine->getBindingIndex("y [profile 1]") == 3 &&
          b.engine->bindingIsInput(2));
    CHECK(b.engine->getProfileDimensions(2, 1, Select::kMAX) == Dims{1, {4096}});
    Buffer<float> in(Floats(4096, 2)), out(Floats(3));
    void *bindings[] = {nullptr, nullptr, in.data, out.data};
    CHECK(!b.context->allInputDimensionsSpecified() && !b.context->enqueueV3(nullptr) && said("has not been set"));
    CHECK(!b.context->setBindingDimensions(0, Dims{1, {3}}) && said("is outside profile 0"));
    CHECK(b.context->setOptimizationProfileAsync(1, nullptr) && b.context->setBindingDimensions(2, Dims{1, {3}}));
    CHECK(b.context->enqueueV2(bindings, nullptr, nullptr) && out.read() == Floats(3, -2));
    CHECK(b.context->getMaxOutputSize("y") == 12);
    if (!onGpu)
        return;
    CHECK(b.context->setBindingDimensions(2, Dims{1, {4096}}));
    CHECK(!b.context->executeV2(bindings) && said("output \"y\" is too small"));
    Floats onHost(4096);
    bindings[3] = onHost.data();
    CHECK(!b.context->executeV2(bindings) && said("the address of \"y\" cannot be used"));
}

// Nothing says so but the window over all axes of the input but one.
static void aNetworkWithoutFlagsMayHaveAnImplicitBatch() {
    Build b(0);
    Floats const matrix = {1, 0, 0, 2, 1, 1}, bias = {0, 0, 100}, last = {9};
    ITensor *x = b.network->addInput("x", DataType::kFLOAT, Dims3(2, 1, 2));
    ITensor *pooled = b.network->addPooling(*x, PoolingType::kMAX, DimsHW(1, 2))->getOutput(0);
    CHECK(pooled->getDimensions() == Dims3(2, 1, 1) && b.network->hasImplicitBatchDimension());
    ITensor *pieces[] = {b.network->addFullyConnected(*pooled, 3, weightsOf(matrix), weightsOf(bias))->getOutput(0),
                         b.network->addConstant(Dims3(1, 1, 1), weightsOf(last))->getOutput(0)};
    IShuffleLayer *flat = b.network->addShuffle(*b.network->addConcatenation(pieces, 2)->getOutput(0));
    flat->setReshapeDimensions(Dims{1, {-1}});
    b.output(b.network->addSlice(*flat->getOutput(0), Dims{1, {1}}, Dims{1, {3}}, Dims{1, {1}}));
    b.builder->setMaxBatchSize(3);
    b.finish();
    CHECK(b.engine->getMaxBatchSize() == 3 && b.engine->getBindingDimensions(0) == Dims3(2, 1, 2));
    Buffer<float> in({1, 2, 3, 4, 8, 7, 6, 5}), out(Floats(6));
    void *bindings[] = {in.data, out.data};
    CHECK(b.context->execute(2, bindings) && out.read() == Floats{8, 106, 9, 12, 114, 9});
    CHECK(!b.context->execute(4, bindings) && said("from 1 to 3"));
}

static void anAllocatorTakesAnOutputWhoseSizeDependsOnData() {
    struct : IOutputAllocator {
        unique_ptr<Buffer<int32_t>> buffer;
        Dims shape;
        void *reallocateOutput(char const *, void *, uint64_t size, uint64_t) noexcept override {
            buffer.reset(new Buffer<int32_t>(vector<int32_t>(size / sizeof(int32_t))));
            return buffer->data;
        }
        void notifyShape(char const *, Dims const &found) noexcept override { shape = found; }
    } allocator;
    Build b;
    b.output(b.network->addNonZero(*b.network->addInput("x", DataType::kFLOAT, Dims{1, {4}})));
    b.finish();
    CHECK(b.context->setOutputAllocator("y", &allocator) && b.context->getOutputAllocator("y") == &allocator);
    Buffer<float> sparse({0, 1, 0, 1}), dense({1, 1, 1, 0});
    CHECK(b.context->setTensorAddress("x", sparse.data) && b.context->enqueueV3(nullptr));
    CHECK(allocator.shape == Dims2(1, 2) && allocator.buffer->read() == vector<int32_t>{1, 3});
    CHECK(b.context->setTensorAddress("x", dense.data) && b.context->enqueueV3(nullptr));
    CHECK(allocator.shape == Dims2(1, 3) && allocator.buffer->read() == vector<int32_t>{0, 1, 2});
}

static void aShapeTensorComesFromTheHost() {
    Build b;
    IShuffleLayer *shuffle = b.network->addShuffle(*b.network->addInput("x", DataType::kFLOAT, Dims{1, {6}}));
    shuffle->setInput(1, *b.network->addInput("shape", DataType::kINT32, Dims{1, {2}}));
    shuffle->setSecondTranspose(Permutation{{1, 0}});
    b.output(shuffle);
    int32_t const least[] = {1, 1}, sizes[] = {2, 3}, most[] = {6, 6};
    CHECK(shuffle->getInput(1)->isShapeTensor() && !shuffle->getInput(0)->isShapeTensor());
    IOptimizationProfile *profile = b.builder->createOptimizationProfile();
    profile->setShapeValues("shape", Select::kMIN, least, 2);
    profile->setShapeValues("shape", Select::kOPT, sizes, 2);
    profile->setShapeValues("shape", Select::kMAX, most, 2);
    b.config->addOptimizationProfile(profile);
    b.finish();
    CHECK(b.engine->isShapeInferenceIO("shape") && b.engine->getTensorLocation("shape") == TensorLocation::kHOST);
    CHECK(b.engine->getProfileTensorValues("shape", 0, Select::kMAX)[1] == 6 && !b.engine->isShapeInferenceIO("x"));
    Buffer<float> in({1, 2, 3, 4, 5, 6}), out(Floats(6));
    void *bindings[] = {in.data, nullptr, out.data};
    CHECK(b.context->setInputShapeBinding(1, sizes) && b.context->getTensorShape("y") == Dims2(3, 2));
    CHECK(b.context->executeV2(bindings) && out.read() == Floats{1, 4, 2, 5, 3, 6});
}

struct Calibrator : IInt8MinMaxCalibrator {
    Buffer<float> batch{Floats(4 * 64, 8)};
    int given = 0;
    std::string cache;
    int32_t getBatchSize() const noexcept override { return 1; }
    bool getBatch(void *bindings[], char const *names[], int32_t count) noexcept override {
        CHECK(count == 1 && std::string(names[0]) == "image");
        bindings[0] = batch.data;
        return given++ < 2;
    }
    void const *readCalibrationCache(size_t &size) noexcept override {
        return (size = cache.size()) ? cache.data() : nullptr;
    }
    void writeCalibrationCache(void const *text, size_t size) noexcept override {
        cache.assign(static_cast<char const *>(text), size);
    }
};

static void aCalibratorGivesBatchesOnceAndThenItsCache() {
    Calibrator calibrator;
    for (int round = 0; round < 2; round++) {
        Build b;
        b.parseDigits();
        b.addProfile("image", Dims3(1, 8, 8), Dims3(4, 8, 8));
        b.config->setFlag(BuilderFlag::kINT8);
        b.config->setInt8Calibrator(&calibrator);
        b.finish();
        // The scaled pixels are 0.5, and 0.5 / 127 has these bits.
        CHECK(calibrator.given == 3 && calibrator.cache.find("scaled: 3b810204") != std::string::npos);
        CHECK(b.engine->getTensorDataType("digit") == (NV_TENSORRT_MAJOR < 10 ? DataType::kINT32 : DataType(8)));
    }
}

static void theProfilerAndTheInspectorNameTheLayers() {
    struct : IProfiler {
        std::string names;
        void reportLayerTime(char const *layer, float) noexcept override { names += layer; }
    } profiler;
    struct : IProgressMonitor {
        int open = 0, steps = 0;
        bool goesOn = false;
        void phaseStart(char const *, char const *, int32_t) noexcept override { open++; }
        bool stepComplete(char const *, int32_t) noexcept override { return ++steps && goesOn; }
        void phaseFinish(char const *) noexcept override { open--; }
    } monitor;
    Build b;
    ILayer *softmax = b.network->addSoftMax(*b.network->addInput("x", DataType::kFLOAT, Dims4(1, 2, 1, 1)));
    softmax->setName("shares");
    b.output(softmax);
    b.config->setProfilingVerbosity(ProfilingVerbosity::kDETAILED);
    b.config->setProgressMonitor(&monitor);
    CHECK(b.isRefused("cancel") && !monitor.open && monitor.steps == 1);
    monitor.goesOn = true;
    b.finish();
    CHECK(!monitor.open);
    Buffer<float> in({3, 3}), out(Floats(2));
    void *bindings[] = {in.data, out.data};
    b.context->setProfiler(&profiler);
    CHECK(b.context->executeV2(bindings) && out.read() == Floats(2, 0.5) && profiler.names == "shares");
    unique_ptr<IEngineInspector> const inspector(b.engine->createEngineInspector());
    CHECK(std::strstr(inspector->getEngineInformation(LayerInformationFormat::kJSON), "[ONNX Layer: shares]"));
    b.engine.reset();
    CHECK(b.context->executeV2(bindings));
}

static void anEngineGoesThroughStreamsAndUsesTheProgramsMemory() {
    struct Pipe : IStreamWriter, IStreamReader {
        std::string bytes;
        int64_t write(void const *data, int64_t size) noexcept override {
            bytes.append(static_cast<char const *>(data), size);
            return size;
        }
        int64_t read(void *data, int64_t size) noexcept override {
            size_t const given = bytes.copy(static_cast<char *>(data), std::min<int64_t>(size, 1000));
            bytes.erase(0, given);
            return static_cast<int64_t>(given);
        }
    } pipe;
    Build b;
    b.parseDigits();
    b.network->unmarkOutput(*b.network->getOutput(0));
    b.network->getInput(0)->setDimensions(Dims3(64, 8, 8));
    CHECK(b.builder->buildSerializedNetworkToStream(*b.network, *b.config, pipe));
    b.engine.reset(unique_ptr<IRuntime>(createInferRuntime(logger))->deserializeCudaEngine(pipe));
    b.context.reset(b.engine->createExecutionContext(ExecutionContextAllocationStrategy::kUSER_MANAGED));
    size_t const size = b.context->updateDeviceMemorySizeForShapes(), alignment = 256;
    vector<char> const untouched(size + alignment, 1);
    Buffer<char> memory(untouched);
    Buffer<float> in(Floats(64 * 64, 3)), out(Floats(64 * 10));
    void *bindings[] = {in.data, out.data};
    b.context->setDeviceMemory(static_cast<char *>(memory.data) +
                               -reinterpret_cast<uintptr_t>(memory.data) % alignment);
    CHECK(b.context->executeV2(bindings) && (!size || memory.read() != untouched));
    b.context.reset();
}

static void anErrorRecorderTakesTheLoggersPlace() {
    struct : IErrorRecorder {
        vector<ErrorCode> codes;
        RefCount references = 0;
        int32_t getNbErrors() const noexcept override { return static_cast<int32_t>(codes.size()); }
        ErrorCode getErrorCode(int32_t index) const noexcept override { return codes[index]; }
        ErrorDesc getErrorDesc(int32_t) const noexcept override { return ""; }
        bool hasOverflowed() const noexcept override { return false; }
        void clear() noexcept override { codes.clear(); }
        bool reportError(ErrorCode code, ErrorDesc) noexcept override { return codes.push_back(code), true; }
        RefCount incRefCount() noexcept override { return ++references; }
        RefCount decRefCount() noexcept override { return --references; }
    } recorder;
    unique_ptr<IBuilder> builder(createInferBuilder(logger));
    builder->setErrorRecorder(&recorder);
    CHECK(!unique_ptr<INetworkDefinition>(builder->createNetworkV2(1))->addInput("", DataType::kFLOAT, Dims2(1, 1)));
    builder.reset();
    CHECK(recorder.codes == vector<ErrorCode>{ErrorCode::kINVALID_ARGUMENT} && !recorder.references);
}

static void aRefitReachesTheContexts() {
    Build b;
    Floats const kernel{1, 1}, bias{0, 0}, newBias{10, 20};
    ITensor *x = b.network->addInput("x", DataType::kFLOAT, Dims4(1, 1, 1, 1));
    IConvolutionLayer *conv = b.network->addConvolutionNd(*x, 2, DimsHW(1, 1), weightsOf(kernel), weightsOf(bias));
    conv->setName("conv");
    b.output(conv);
    CHECK(b.network->setWeightsName(weightsOf(kernel), "kernel") && b.network->markWeightsRefittable("kernel"));
    b.config->setFlag(BuilderFlag::kREFIT);
    b.finish();
    char const *output = b.engine->getIOTensorName(1), *names[2];
    Buffer<float> in({3}), out({0, 0}), newKernel({2, 4});
    void *bindings[] = {in.data, out.data};
    CHECK(b.context->executeV2(bindings) && out.read() == Floats{3, 3});

    unique_ptr<IRefitter> const refitter(createInferRefitter(*b.engine, logger));
    WeightsRole roles[2];
    CHECK(b.engine->isRefittable() && refitter->getAll(0, nullptr, nullptr) == 2 &&
          !refitter->getMissing(0, names, roles));
    CHECK(refitter->getAll(2, names, roles) == 2 && !std::strcmp(names[1], "conv") && roles[1] == WeightsRole::kBIAS);
    CHECK(refitter->getAllWeights(1, names) == 2 && !std::strcmp(names[0], "kernel"));
    CHECK(refitter->getWeightsPrototype("kernel").count == 2 && !refitter->getNamedWeights("kernel").values);
    CHECK(refitter->getWeightsPrototype("absent").count == -1 && said("no weights named"));
    CHECK(!refitter->setNamedWeights("kernel", none) && said("must be 2 of float32"));
    CHECK(refitter->setNamedWeights("kernel", {DataType::kFLOAT, newKernel.data, 2}, TensorLocation::kDEVICE));
    CHECK(refitter->setWeights("conv", WeightsRole::kBIAS, weightsOf(newBias)) && refitter->refitCudaEngine());
    CHECK(b.context->executeV2(bindings) && out.read() == Floats{16, 32} && !std::strcmp(output, "y"));
    CHECK(refitter->unsetNamedWeights("kernel") && !refitter->unsetNamedWeights("kernel"));
}

static void aModelIsRefittedFromItsFile() {
    Build b;
    b.parseDigits();
    b.addProfile("image", Dims3(1, 8, 8), Dims3(1, 8, 8));
    b.config->setFlag(BuilderFlag::kREFIT);
    b.finish();
    unique_ptr<IRefitter> const refitter(createInferRefitter(*b.engine, logger));
    unique_ptr<nvonnxparser::IParserRefitter> const reader(nvonnxparser::createParserRefitter(*refitter, logger));
    CHECK(!reader->refitFromFile("absent.onnx") && said("absent.onnx") && reader->getNbErrors() == 1);
    CHECK(reader->refitFromFile(digitsModel) && refitter->refitCudaEngine());
}

static void whatCannotBeObeyedIsRefusedByName() {
    Build b;
    CHECK(b.isRefused("no outputs"));
    ITensor *x = b.network->addInput("x", DataType::kFLOAT, Dims2(1, 2));
    ILayer *layer = b.network->addIdentity(*x);
    b.output(layer);
    b.config->setDeviceType(layer, DeviceType::kDLA);
    CHECK(b.isRefused("setDeviceType"));
    b.config->resetDeviceType(layer);
    b.config->setFlag(BuilderFlag::kSAFETY_SCOPE);
    CHECK(b.isRefused("SAFETY_SCOPE"));
    b.config->clearFlag(BuilderFlag::kSAFETY_SCOPE);
    x->setAllowedFormats(1U << static_cast<int>(TensorFormat::kHWC8));
    CHECK(b.isRefused("\"x\" must allow TensorFormat LINEAR"));
    x->setAllowedFormats(1);
    IGpuAllocator allocator;
    b.builder->setGpuAllocator(&allocator);
    CHECK(b.isRefused("setGpuAllocator"));
    b.builder->setGpuAllocator(nullptr);
    CHECK(!b.network->addActivation(*x, ActivationType(99)) && said("activation_type"));
    CHECK(!b.network->addInput("long", DataType::kFLOAT, Dims{9, {}}) && said("rank"));
    unique_ptr<nvonnxparser::IParser> const parser(nvonnxparser::createParser(*b.network, logger));
    CHECK(!parser->parseFromFile("absent.onnx", 0) && said("absent.onnx") && parser->getNbErrors() == 1);
    CHECK(parser->supportsOperator("Conv") && !parser->supportsOperator("Convolve"));
    CHECK(!parser->getNbSubgraphs() && b.builder->isNetworkSupported(*b.network, *b.config));
    b.finish();
    unique_ptr<ISerializationConfig> const stripping(b.engine->createSerializationConfig());
    CHECK(unique_ptr<IHostMemory>(b.engine->serializeWithConfig(*stripping)));
    stripping->setFlag(SerializationFlag::kEXCLUDE_WEIGHTS);
    CHECK(!b.engine->serializeWithConfig(*stripping) && said("kEXCLUDE_WEIGHTS"));
    CHECK(!b.engine->setWeightStreamingBudgetV2(1000) && said("setWeightStreamingBudget"));
    CHECK(!createInferRefitter(*b.engine, logger) && said("BuilderFlag REFIT"));
    CHECK(!b.context->setTensorAddress("z", nullptr) && said("no tensor \"z\""));
    CHECK(!b.context->enqueueV3(nullptr) && said("\"x\" has no address"));
}

int main(int, char **argv) {
    digitsModel = argv[1];
    CHECK(initLibNvInferPlugins(&logger, ""));
    for (auto test : {aLayerMayChangeAfterItsShapeWasRead, aParsedModelIsAddedTo, profilesRepeatTheBindings,
                      aNetworkWithoutFlagsMayHaveAnImplicitBatch, anAllocatorTakesAnOutputWhoseSizeDependsOnData,
                      aShapeTensorComesFromTheHost, aCalibratorGivesBatchesOnceAndThenItsCache,
                      theProfilerAndTheInspectorNameTheLayers, anEngineGoesThroughStreamsAndUsesTheProgramsMemory,
                      anErrorRecorderTakesTheLoggersPlace, aRefitReachesTheContexts, aModelIsRefittedFromItsFile,
                      whatCannotBeObeyedIsRefusedByName}) {
        test();
        CHECK(logger.problems.empty());
    }
    std::puts(onGpu ? "cuda" : "cpu");
}
