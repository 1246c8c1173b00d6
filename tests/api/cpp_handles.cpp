// Run by test_examples.py, with the digits model and a decoder that counts: the handles of kiln.hpp.
#undef NDEBUG
#include <kiln/kiln.hpp>

#include <cassert>
#include <fstream>
#include <iterator>

template <typename Call> static kiln_code code_of(Call call) {
    try {
        call();
    } catch (const kiln::Error &error) {
        return error.code();
    }
    return KILN_OK;
}

static void use_state(const char *decoder) {
    kiln::Context context(kiln::Engine::build(decoder, kiln::Options().set("state", "past_*=present_*")));
    std::vector<int64_t> past = {1, 2}, token = {3}, held(3);
    context.write_state("past_tokens", {1, 2}, past.data(), 2 * sizeof(int64_t), KILN_MEMORY_HOST);
    context.set_shape("input_ids", {1, 1});
    context.bind("input_ids", token);
    context.run();
    assert(context.shape("past_tokens") == (kiln::Shape{1, 3}));
    context.read_state("past_tokens", held.data(), 3 * sizeof(int64_t), KILN_MEMORY_HOST);
    assert(held == (std::vector<int64_t>{1, 2, 3}));
    context.reset_state();
    assert(context.shape("past_tokens").at(1) == 0);
}

static void generate(const char *decoder) {
    kiln::Generator generator(decoder);
    generator.set("max-tokens", "2").set("stop", "4").start({{0, 3}, {3, 1}});
    std::vector<kiln::Generator::Tokens> steps;
    for (kiln::Generator::Tokens tokens; generator.next(tokens);)
        steps.push_back(tokens);
    assert(steps == (decltype(steps){{4, 2}, {KILN_NO_TOKEN, 3}}));
}

static void refit(const char *path, const std::string &model) {
    const kiln::Engine engine = kiln::Engine::build(path, kiln::Options().set("refittable", "1"));
    const kiln::TensorInfo weight = engine.weights().at(0);
    size_t count = 1;
    for (int64_t size : weight.shape)
        count *= static_cast<size_t>(size);
    const std::vector<float> zeros(count);
    const int rank = static_cast<int>(weight.shape.size());
    kiln_tensor tensor = {weight.name.c_str(), KILN_FLOAT32, rank,
                          weight.shape.data(), zeros.data(), count * sizeof(float)};
    const kiln::Engine refitted =
        engine.refit({tensor}).refit_from_model(path).refit_from_memory(model.data(), model.size());
    assert(refitted.weights().size() == engine.weights().size());
    assert(code_of([&] { engine.refit({tensor, tensor}); }) == KILN_INVALID_ARGUMENT);
    tensor.size--;
    assert(code_of([&] { engine.refit({tensor}); }) == KILN_INVALID_ARGUMENT);
}

int main(int, char **argv) {
    kiln::Engine engine = kiln::Engine::build(argv[1], {});
    assert(engine.inputs().at(0).shape == (kiln::Shape{-1, 8, 8}) && engine.outputs().size() == 2);
    kiln::Context context(engine);

    // This frees the first engine's handle, which its context outlives.
    std::ifstream file(argv[1], std::ios::binary);
    const std::string model(std::istreambuf_iterator<char>(file), {});
    engine = kiln::Engine::load_from_memory(model.data(), model.size());

    std::vector<float> images(3 * 8 * 8);
    std::vector<int64_t> digits(2, -1);
    context.set_shape("image", {3, 8, 8});
    assert(context.shape("probabilities") == (kiln::Shape{3, 10}));
    context.bind("image", images);
    context.bind("digit", digits);
    assert(code_of([&] { context.run(); }) == KILN_INVALID_ARGUMENT);
    digits.push_back(-1);
    context.bind("digit", digits);
    kiln::Context moved = std::move(context);
    moved.run();
    assert(digits[0] >= 0 && digits[2] == digits[0]);

    kiln::DeviceBuffer buffer(engine, sizeof(float));
    assert(code_of([&] { buffer.copy_from(images.data(), 2 * sizeof(float)); }) == KILN_INVALID_ARGUMENT);
    assert(code_of([] { kiln::Engine::load("absent"); }) == KILN_IO_ERROR);
    assert(code_of([] { kiln::Options().set_shape("x", {1}, {1, 1}, {1}); }) == KILN_INVALID_ARGUMENT);
    refit(argv[1], model);
    use_state(argv[2]);
    generate(argv[2]);
}
