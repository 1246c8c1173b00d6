"""kilnrt.tensorrt, on whichever device is the default."""

import numpy as np
import pytest
from helpers import DIGITS, make_model, node, reference, relative_error

import kilnrt
import kilnrt.tensorrt as trt

MODEL = DIGITS / "digits.onnx"
IMAGES = np.load(DIGITS / "images.npy")
EXPECTED = reference(MODEL, {"image": IMAGES})


class Logger(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.errors = []

    def log(self, severity, msg):
        if severity <= trt.ILogger.ERROR:
            self.errors.append(msg)


class Memory:
    """Stands in for cudaMalloc and cudaMemcpy."""

    def __init__(self):
        self.native, self.blocks = kilnrt.build(MODEL)._native, []

    def upload(self, array):
        self.blocks.append(self.native.allocate(array.nbytes))
        self.native.copy(self.blocks[-1], array.ctypes.data, array.nbytes)
        return self.blocks[-1]

    def download(self, address, shape, dtype):
        array = np.empty(shape, dtype)
        self.native.copy(array.ctypes.data, address, array.nbytes)
        return array


@pytest.fixture
def memory():
    memory = Memory()
    yield memory
    for block in memory.blocks:
        memory.native.free(block)


def parse(model=MODEL, ranges=()):
    builder = trt.Builder(Logger())
    network, config = builder.create_network(), builder.create_builder_config()
    parser = trt.OnnxParser(network, builder.logger)
    assert parser.parse(model) if isinstance(model, bytes) else parser.parse_from_file(str(model))
    for sizes in ranges:
        profile = builder.create_optimization_profile()
        profile.set_shape("image", *((size, 8, 8) for size in sizes))
        config.add_optimization_profile(profile)
    return builder, network, config


def run(engine, memory, inputs, first_binding=0, context=None):
    """By the bindings API."""
    context = context or engine.create_execution_context()
    indices = range(first_binding, first_binding + engine.num_io_tensors)
    for index, array in zip(indices, inputs):
        assert context.set_binding_shape(index, array.shape)
    layouts = [(context.get_binding_shape(i), trt.nptype(engine.get_binding_dtype(i))) for i in indices[len(inputs) :]]
    addresses = [memory.upload(array) for array in [*inputs, *(np.zeros(*layout) for layout in layouts)]]
    assert context.execute_v2([0] * first_binding + addresses)
    return [memory.download(address, *layout) for address, layout in zip(addresses[len(inputs) :], layouts)]


def test_named_api(memory):
    builder, network, config = parse(ranges=[(1, 4, 16)])
    assert (network.num_inputs, network.get_input(0).shape, network.get_output(0).dtype) == (1, [-1, 8, 8], trt.int64)
    with trt.Runtime(builder.logger) as runtime, builder.build_serialized_network(network, config) as plan:
        engine = runtime.deserialize_cuda_engine(plan)
    assert list(engine) == ["image", "digit", "probabilities"]
    assert [engine.get_tensor_mode(name).name for name in ("image", "digit", "other")] == ["INPUT", "OUTPUT", "NONE"]
    assert engine.get_tensor_shape("probabilities") == (-1, 10)
    assert engine.get_tensor_profile_shape("image", 0) == [(1, 8, 8), (4, 8, 8), (16, 8, 8)]

    context = engine.create_execution_context()
    assert not context.execute_async_v3(0)
    assert not context.set_input_shape("image", (17, 8, 8))
    assert context.set_input_shape("image", IMAGES.shape)
    assert not context.execute_async_v3(0)
    for error, words in zip(
        builder.logger.errors, ["has not been set", "outside profile 0", "no address"], strict=True
    ):
        assert words in error
    for name, array in {"image": IMAGES, **{name: np.zeros_like(array) for name, array in EXPECTED.items()}}.items():
        assert context.set_tensor_address(name, memory.upload(array))
    assert context.execute_async_v3(stream_handle=0)
    np.testing.assert_array_equal(memory.download(context.get_tensor_address("digit"), 16, np.int64), EXPECTED["digit"])


def test_bindings_api_with_two_profiles(memory):
    builder, network, config = parse(ranges=[(1, 1, 1), (2, 16, 16)])
    config.max_workspace_size = 1 << 20
    engine = builder.build_engine(network, config)
    assert (engine.num_bindings, engine.get_binding_index("digit [profile 1]"), engine["absent"]) == (6, 4, -1)
    assert [engine.binding_is_input(index) for index in range(6)] == [True, False, False] * 2
    context = engine.create_execution_context()
    assert context.set_optimization_profile_async(1, 0)
    np.testing.assert_array_equal(run(engine, memory, [IMAGES], 3, context)[0], EXPECTED["digit"])


def test_editing_the_network(memory):
    builder, network, config = parse()
    image = network.get_input(0)
    image.name, image.shape, image.dtype = "pixels_in", [16, 8, 8], trt.uint8
    network.unmark_output(network.get_output(0))
    network.mark_output(next(layer for layer in network if layer.name == "head").get_output(0))
    network.get_layer(network.num_layers - 2).precision = trt.float32
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    engine = builder.build_engine(network, config)
    assert engine, builder.logger.errors
    assert {name: engine.get_tensor_shape(name) for name in engine} == {
        "pixels_in": (16, 8, 8), "probabilities": (16, 10), "scores": (16, 10),
    }  # fmt: skip
    np.testing.assert_array_equal(run(engine, memory, [IMAGES.astype(np.uint8)])[1].argmax(1), EXPECTED["digit"])


def test_output_allocator(memory):
    class Allocator(trt.IOutputAllocator):
        def reallocate_output(self, tensor_name, address, size, alignment):
            self.address = memory.upload(np.zeros(size, np.uint8))
            return self.address

        def notify_shape(self, tensor_name, shape):
            self.shape = shape

    builder, network, _ = parse(make_model([node("NonZero", "x")], {"x": [3]}))
    context, allocator = builder.build_cuda_engine(network).create_execution_context(), Allocator()
    assert context.get_tensor_shape("y") == (1, -1)
    context.set_output_allocator("y", allocator)
    for x in np.array([[0, 1, 0], [1, 1, 1]], np.float32):
        context.set_tensor_address("x", memory.upload(x))
        assert context.execute_async_v3(0)
        np.testing.assert_array_equal(memory.download(allocator.address, allocator.shape, np.int64), np.nonzero(x))


@pytest.mark.parametrize("dtype", [trt.float32, trt.uint8])
def test_calibrator(memory, dtype):
    class Calibrator(trt.IInt8MinMaxCalibrator):
        def __init__(self, batches, cache=None):
            trt.IInt8MinMaxCalibrator.__init__(self)
            self.batches, self.cache = list(batches), cache

        def get_batch(self, names):
            assert names == ["image"]
            return [memory.upload(self.batches.pop())] if self.batches else None

        def read_calibration_cache(self):
            return self.cache

        def write_calibration_cache(self, cache):
            self.cache = cache

    builder, network, config = parse(ranges=[(1, 4, 16)])
    network.get_input(0).dtype, images = dtype, IMAGES.astype(trt.nptype(dtype))
    config.set_flag(trt.BuilderFlag.INT8)
    assert builder.build_engine(network, config) is None
    config.int8_calibrator = Calibrator(images.reshape(4, 4, 8, 8))
    calibrated = run(builder.build_engine(network, config), memory, [images])[1]
    assert 0 < relative_error(calibrated, EXPECTED["probabilities"]) < 0.05
    assert config.int8_calibrator.cache.startswith(b"TRT-")
    config.int8_calibrator = Calibrator([], config.int8_calibrator.cache)
    cached = run(builder.build_engine(network, config), memory, [images])[1]
    assert 0 < relative_error(cached, EXPECTED["probabilities"]) < 0.05


@pytest.mark.gpu
def test_a_short_allocation_is_refused(memory):
    builder, network, config = parse(ranges=[(1, 4096, 4096)])
    context = builder.build_engine(network, config).create_execution_context()
    context.set_input_shape("image", (4096, 8, 8))
    arrays = [np.zeros((4096, 8, 8), np.float32), np.zeros(4096, np.int64), np.zeros((1, 10), np.float32)]
    assert not context.execute_v2([memory.upload(array) for array in arrays])
    assert '"probabilities"' in builder.logger.errors[0]


def test_failures_are_logged_not_raised():
    builder = trt.Builder(logger := Logger())
    parser = trt.OnnxParser(network := builder.create_network(), logger)
    assert not parser.parse(make_model([node("Frob", "x")], {"x": [1]}))
    assert parser.num_errors == 1
    assert "Frob" in parser.get_error(0).desc()
    assert builder.build_serialized_network(network, builder.create_builder_config()) is None
    assert trt.Runtime(logger).deserialize_cuda_engine(b"ftrt" + bytes(100)) is None
    assert "TensorRT" in logger.errors[-1]
    with pytest.raises(AttributeError, match=r"onnx\.helper"):
        network.add_topk  # noqa: B018
    with pytest.raises(AttributeError, match=r"kilnrt\.build"):
        trt.legacy  # noqa: B018
