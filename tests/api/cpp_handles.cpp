// Run by test_examples.py, with the digits model: the handles of kiln.hpp.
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
}
