// What becomes of a TensorRT program with a verbose logger, a dynamic batch and executeV2.
//   c++ -std=c++17 execute_v2.cpp $(pkg-config --cflags --libs kiln) -o execute_v2 && ./execute_v2 digits/digits.onnx
#include <kiln/kiln.hpp>

#include <iostream>

// Was: class Logger : public nvinfer1::ILogger
static void log(void *, kiln_log_level, const char *message) { std::cerr << message << '\n'; }

int main(int argc, char **argv) try {
    if (argc != 2)
        throw std::invalid_argument("Usage: execute_v2 MODEL");

    // Was: createInferBuilder, createNetworkV2, createParser, createBuilderConfig, createOptimizationProfile,
    // buildSerializedNetwork, createInferRuntime and deserializeCudaEngine
    kiln::Options options;
    options.set_log(KILN_LOG_VERBOSE, log).set("precision", "fp16").set("workspace", "1G");
    options.set_shape("image", {1, 8, 8}, {256, 8, 8}, {4096, 8, 8});
    kiln::Engine engine = kiln::Engine::build(argv[1], options);

    // Was: createExecutionContext and setInputShape
    const int64_t batch = 4096;
    kiln::Context context(engine);
    context.set_shape("image", {batch, 8, 8});

    // Was: cudaMalloc and cudaMemcpy, which work here too
    std::vector<float> images(batch * 8 * 8);
    std::vector<int64_t> digits(context.shape("digit")[0]);
    kiln::DeviceBuffer input(engine, images.size() * sizeof images[0]),
        output(engine, digits.size() * sizeof digits[0]);
    input.copy_from(images.data(), input.size());

    // Was: void *bindings[] = {input, output}; context->executeV2(bindings)
    // The sizes are new. With them, a buffer made for a smaller batch is refused by name, and corrupts nothing.
    context.bind("image", input.data(), input.size(), KILN_MEMORY_DEVICE);
    context.bind("digit", output.data(), output.size(), KILN_MEMORY_DEVICE);
    context.run();

    output.copy_to(digits.data(), output.size());
    std::cout << "Read " << digits.size() << " blank images; the last looks most like a " << digits.back() << ".\n";
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
