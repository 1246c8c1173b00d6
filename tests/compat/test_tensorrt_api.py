"""kilnrt.tensorrt, on whichever device is the default."""

import numpy as np
import pytest
from helpers import DIGITS, make_model, node, noise, reference, relative_error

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


# ---- A setting that changes results is obeyed or refused ----

PRODUCT = make_model([node("MatMul", "x w")], {"x": (4, 64)}, constants={"w": noise(64, 64)})


def options_of(engine):
    return engine._engine.describe()["options"]


@pytest.mark.parametrize(("flags", "floats"), [([], "tf32"), (["FP16"], "fp16"), (["BF16"], "bf16")])
def test_int8_leaves_the_other_layers_to_the_other_flags(flags, floats):
    builder, network, config = parse(PRODUCT)
    network.get_input(0).dynamic_range = (-4, 4)
    for flag in ["INT8", *flags]:
        config.set_flag(trt.BuilderFlag[flag])
    assert options_of(builder.build_engine(network, config))["unquantized-precision"] == floats


def test_int8_alone_does_not_overflow(memory):
    nodes = [node("QuantizeLinear", "x s z", "q"), node("DequantizeLinear", "q s z", "d"), node("MatMul", "d up", "a")]
    nodes += [node("Relu", "a", "r"), node("MatMul", "r down")]
    constants = {"s": np.float32(50), "z": np.int8(0), "up": noise(32, 32) * 100, "down": noise(32, 32)}
    model, x = make_model(nodes, {"x": (4, 32)}, constants=constants), noise(4, 32) * 1e3
    builder, network, config = parse(model)
    config.set_flag(trt.BuilderFlag.INT8)
    (y,) = run(builder.build_engine(network, config), memory, [x])
    assert relative_error(y, reference(model, {"x": x})["y"]) < 2e-3


def test_fp8_invents_no_ranges(memory):
    builder, network, config = parse(PRODUCT)
    config.set_flag(trt.BuilderFlag.FP8)
    (y,) = run(builder.build_engine(network, config), memory, [noise(4, 64)])
    assert relative_error(y, noise(4, 64) @ noise(64, 64)) < 2e-3


@pytest.mark.parametrize(("base", "is_whole"), [(trt.IInt8Calibrator, True), (trt.IInt8LegacyCalibrator, False)])
def test_a_calibrator_chooses_its_algorithm(memory, base, is_whole):
    x, caches = noise(4, 64), []
    x[0, 0] = 30
    batches = [None, [memory.upload(x)]]
    methods = {"get_batch": lambda *_: batches.pop(), "write_calibration_cache": lambda _, cache: caches.append(cache)}
    if is_whole:
        methods["get_algorithm"] = lambda _: trt.CalibrationAlgoType.MINMAX_CALIBRATION
    else:
        methods["get_quantile"] = lambda _: 0.9
    builder, network, config = parse(PRODUCT)
    config.set_flag(trt.BuilderFlag.INT8)
    config.int8_calibrator = type("Calibrator", (base,), methods)()
    assert builder.build_engine(network, config)
    most = np.frombuffer(bytes.fromhex(caches[0].decode().split("x: ")[1][:8]), ">f4")[0] * 127
    assert most > 29 if is_whole else most < 3


def test_a_dynamic_range_is_obeyed():
    builder, network, config = parse(PRODUCT)
    config.set_flag(trt.BuilderFlag.INT8)
    network.get_input(0).set_dynamic_range(-127, 127)
    assert b"x: 3f800000" in builder.build_engine(network, config)._engine.calibration_cache()


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("dtype", trt.int8, "scaled int8"), ("allowed_formats", 1 << trt.TensorFormat.HWC8, "LINEAR")],
)
def test_another_format_at_the_edge_is_refused(name, value, words):
    builder, network, config = parse(PRODUCT)
    setattr(network.get_input(0), name, value)
    assert builder.build_engine(network, config) is None
    assert words in builder.logger.errors[0]


def test_an_edit_that_would_be_lost_is_refused():
    _, network, config = parse(PRODUCT)
    for target, name in [(network.get_layer(0), "op0"), (network.get_input(0), "location"), (config, "fp16_mode")]:
        with pytest.raises(AttributeError, match=name):
            setattr(target, name, 1)


def test_a_queued_runs_bad_index_is_logged_as_its_own(memory):
    model = make_model([node("Gather", "table i")], {"i": (np.int64, [1])}, constants={"table": noise(10, 4)})
    builder, network, config = parse(model)
    context, y = builder.build_engine(network, config).create_execution_context(), memory.upload(noise(4))
    assert context.execute_async_v2([memory.upload(np.array([99])), y], 0)
    assert context.execute_v2([memory.upload(np.array([2])), y])
    assert ["an earlier run" in error for error in builder.logger.errors] == [True]


def test_unnoticed_int64_bindings_are_pointed_out(memory, capsys):
    builder, network, config = parse(make_model([node("ArgMax", "x")], {"x": (4, 3)}))
    engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(builder.build_serialized_network(network, config))
    assert engine.create_execution_context().execute_v2([memory.upload(noise(4, 3)), memory.upload(np.zeros(3))])
    assert "y must hold int64" in capsys.readouterr().err
