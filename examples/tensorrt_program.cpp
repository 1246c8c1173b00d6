// A TensorRT program, with nothing of Kiln's in it. One engine, built layer by layer, shrinks pictures of any size to
// 8x8. A second, parsed from ONNX, reads the digits in them.
//   c++ tensorrt_program.cpp $(pkg-config --cflags --libs kiln-tensorrt) -o program && ./program digits/digits.onnx
// That is for the CPU. For a GPU add: -DWITH_CUDA -I/usr/local/cuda/include -L/usr/local/cuda/lib64 -lcudart
// With --too-small after the model, it gives an output the room for one picture, which Kiln refuses on a GPU.
#include <NvInfer.h>
#include <NvOnnxParser.h>

#include <cstring>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <vector>

using namespace nvinfer1;

static int const BATCH = 4096, SIDE = 8, ZOOM = 4, CLASSES = 10;

static struct Logger : ILogger {
    void log(Severity severity, char const *message) noexcept override {
        if (severity <= Severity::kWARNING)
            std::cerr << message << '\n';
    }
} logger;

static void require(bool holds, char const *failure) {
    if (!holds)
        throw std::runtime_error(failure);
}

template <typename T> static std::unique_ptr<T> own(T *object) {
    require(object, "An object could not be made.");
    return std::unique_ptr<T>(object);
}

#ifdef WITH_CUDA
static std::shared_ptr<void> allocate(size_t size) {
    void *data;
    require(cudaMalloc(&data, size) == cudaSuccess, "cudaMalloc failed.");
    return std::shared_ptr<void>(data, cudaFree);
}

static void copy(void *to, void const *from, size_t size) {
    require(cudaMemcpy(to, from, size, cudaMemcpyDefault) == cudaSuccess, "cudaMemcpy failed.");
}
#else
static std::shared_ptr<void> allocate(size_t size) {
    return std::shared_ptr<void>(new char[size], std::default_delete<char[]>());
}
static void copy(void *to, void const *from, size_t size) { std::memcpy(to, from, size); }
#endif

static std::unique_ptr<ICudaEngine> build(IBuilder &builder, IRuntime &runtime, INetworkDefinition &network,
                                          int leastSide, int usualSide, int largestSide) {
    IOptimizationProfile *profile = builder.createOptimizationProfile();
    char const *input = network.getInput(0)->getName();
    profile->setDimensions(input, OptProfileSelector::kMIN, Dims3(1, leastSide, leastSide));
    profile->setDimensions(input, OptProfileSelector::kOPT, Dims3(BATCH, usualSide, usualSide));
    profile->setDimensions(input, OptProfileSelector::kMAX, Dims3(BATCH, largestSide, largestSide));
    auto config = own(builder.createBuilderConfig());
    config->addOptimizationProfile(profile);
    auto plan = own(builder.buildSerializedNetwork(network, *config));
    return own(runtime.deserializeCudaEngine(plan->data(), plan->size()));
}

static std::unique_ptr<ICudaEngine> buildResizer(IBuilder &builder, IRuntime &runtime) {
    static int64_t const sides[] = {SIDE, SIDE};
    auto network = own(builder.createNetworkV2(0));
    ITensor *pictures = network->addInput("pictures", DataType::kFLOAT, Dims3(-1, -1, -1));
    ITensor *shape = network->addShape(*pictures)->getOutput(0);
    ITensor *pieces[] = {network->addSlice(*shape, Dims{1, {0}}, Dims{1, {1}}, Dims{1, {1}})->getOutput(0),
                         network->addConstant(Dims{1, {2}}, Weights{DataType::kINT64, sides, 2})->getOutput(0)};
    IResizeLayer *resize = network->addResize(*pictures);
    resize->setInput(1, *network->addConcatenation(pieces, 2)->getOutput(0));
    resize->setResizeMode(InterpolationMode::kLINEAR);
    resize->setCoordinateTransformation(ResizeCoordinateTransformation::kHALF_PIXEL);
    network->markOutput(*resize->getOutput(0));
    return build(builder, runtime, *network, 1, SIDE * ZOOM, 64);
}

static std::unique_ptr<ICudaEngine> buildReader(IBuilder &builder, IRuntime &runtime, char const *model) {
    auto network = own(builder.createNetworkV2(0));
    auto parser = own(nvonnxparser::createParser(*network, logger));
    require(parser->parseFromFile(model, static_cast<int>(ILogger::Severity::kWARNING)),
            "The model could not be parsed.");
    return build(builder, runtime, *network, SIDE, SIDE, SIDE);
}

// Picture n shows DIGITS[n % 3].
static int const DIGITS[] = {0, 4, 7};

static std::vector<float> drawPictures() {
    static char const *const rows[SIDE][3] = {
        {"...##...", "....#...", "..#####."}, //
        {"..#..#..", "...##...", "......#."}, //
        {"..#..#..", "..##....", ".....##."}, //
        {"..#..#..", "..#..#..", "...####."}, //
        {"..#..#..", ".######.", "....#..."}, //
        {"..#..#..", "....#...", "...##..."}, //
        {"..#..#..", "....#...", "...#...."}, //
        {"...##...", "....#...", "..##...."}, //
    };
    std::vector<float> pixels;
    for (int n = 0; n < BATCH; n++)
        for (int y = 0; y < SIDE * ZOOM; y++)
            for (int x = 0; x < SIDE * ZOOM; x++)
                pixels.push_back(rows[y / ZOOM][n % 3][x / ZOOM] == '#' ? 16 : 0);
    return pixels;
}

int main(int argc, char **argv) try {
    require(argc == 2 || (argc == 3 && !std::strcmp(argv[2], "--too-small")), "Usage: program MODEL [--too-small]");
    auto builder = own(createInferBuilder(logger));
    auto runtime = own(createInferRuntime(logger));
    auto resizer = buildResizer(*builder, *runtime), reader = buildReader(*builder, *runtime, argv[1]);
    auto resizing = own(resizer->createExecutionContext()), reading = own(reader->createExecutionContext());
    require(reader->getTensorDataType("digit") == DataType::kINT64, "The model has no int64 output \"digit\".");
#ifndef WITH_CUDA
    require(argc == 2, "Only a GPU can tell that a buffer is too small.");
#endif

    std::vector<float> const pixels = drawPictures();
    auto large = allocate(pixels.size() * sizeof(float)), small = allocate(BATCH * SIDE * SIDE * sizeof(float));
    auto digits = allocate(BATCH * sizeof(int64_t));
    auto probabilities = allocate((argc == 2 ? BATCH : 1) * CLASSES * sizeof(float));
    copy(large.get(), pixels.data(), pixels.size() * sizeof(float));

    void *first[] = {large.get(), small.get()}, *second[] = {small.get(), digits.get(), probabilities.get()};
    require(resizing->setInputShape("pictures", Dims3(BATCH, SIDE * ZOOM, SIDE * ZOOM)) && resizing->executeV2(first),
            "Resizing failed.");
    require(reading->setInputShape("image", resizing->getTensorShape(resizer->getIOTensorName(1))) &&
                reading->executeV2(second),
            "Reading failed.");

    std::vector<int64_t> read(BATCH);
    copy(read.data(), digits.get(), BATCH * sizeof(int64_t));
    int right = 0;
    for (int n = 0; n < BATCH; n++)
        right += read[n] == DIGITS[n % 3];
    std::cout << "Read " << right << " of " << BATCH << " pictures right.\n";
    return right != BATCH;
} catch (std::exception const &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
