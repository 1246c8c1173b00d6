"""kilnrt.tensorrt's refitter, on whichever device is the default."""

import ctypes
import gc

import numpy as np
import onnx
import pytest
from helpers import BUILD, assert_outputs_match, kiln, make_model, node, noise, reference
from tensorrt_helpers import Logger, Memory, infer
from test_tensorrt_api import parse, run

import kilnrt
import kilnrt.tensorrt as trt

FEEDS = {"x": noise(2, 4, 6, 6)}
Role = trt.WeightsRole


@pytest.fixture
def memory():
    with Memory() as memory:
        yield memory


def weights(seed):
    return {"w": noise(8, 4, 3, 3, seed=seed), "b": noise(8, seed=seed), "gain": noise(1, 8, 1, 1, seed=seed)}


def model(constants, op="Mul"):
    return make_model([node("Conv", "x w b", "c", name="conv"), node(op, "c gain")], FEEDS, None, constants)


def finish(builder, network, config, flag=trt.BuilderFlag.REFIT):
    config.set_flag(flag)
    config.clear_flag(trt.BuilderFlag.TF32)
    plan = builder.build_serialized_network(network, config)
    assert plan, builder.logger.errors
    engine = trt.Runtime(builder.logger).deserialize_cuda_engine(plan)
    assert engine.refittable
    return engine, trt.Refitter(engine, builder.logger)


def check(engine, memory, constants):
    assert_outputs_match(infer(engine, memory, FEEDS), reference(model(constants), FEEDS))


@pytest.mark.parametrize("flag", ["REFIT", "REFIT_IDENTICAL", "REFIT_INDIVIDUAL"])
def test_a_parsed_models_weights_by_name(memory, flag):
    engine, refitter = finish(*parse(model(weights(0))), getattr(trt.BuilderFlag, flag))
    assert sorted(refitter.get_all_weights()) == ["b", "gain", "w"]
    prototype = refitter.get_weights_prototype("w")
    assert (prototype.dtype, prototype.size) == (trt.float32, 8 * 4 * 9)
    assert all(refitter.set_named_weights(name, value) for name, value in weights(1).items())
    gc.collect()
    np.testing.assert_array_equal(refitter.get_named_weights("b").numpy(), weights(1)["b"])
    assert refitter.unset_named_weights("b")
    assert not refitter.unset_named_weights("b")
    assert refitter.get_missing_weights() == []
    check(engine, memory, weights(0))
    assert refitter.refit_cuda_engine()
    expected = weights(1) | {"b": weights(0)["b"]}
    check(engine, memory, expected)
    check(trt.Runtime(Logger()).deserialize_cuda_engine(engine.serialize()), memory, expected)


def test_a_parsed_models_weights_by_role(memory):
    engine, refitter = finish(*parse(model(weights(0))))
    assert refitter.get_all() == (["conv", "conv", "gain"], [Role.KERNEL, Role.BIAS, Role.CONSTANT])
    assert all(map(refitter.set_weights, *refitter.get_all(), weights(1).values()))
    assert refitter.refit_cuda_engine()
    check(engine, memory, weights(1))


def test_a_context_takes_each_refit_and_weights_are_read_again(memory):
    proto = onnx.load_from_string(model(weights(0)))
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    builder, network, config = parse(proto.SerializeToString())
    profile = builder.create_optimization_profile()
    profile.set_shape("x", *((size, 4, 6, 6) for size in (1, 3, 4)))
    config.add_optimization_profile(profile)
    engine, refitter = finish(builder, network, config)
    context, inspector, gain = engine.create_execution_context(), engine.create_engine_inspector(), weights(0)["gain"]
    context.device_memory = memory.upload(np.zeros(engine.device_memory_size + 1, np.uint8))
    (first,) = run(engine, memory, [FEEDS["x"]], context=context)
    addresses = [context.get_tensor_address(name) for name in engine]
    assert refitter.set_named_weights("gain", gain)
    for factor in (2, 4):
        gain *= 2
        assert refitter.refit_cuda_engine()
        assert context.execute_v2(addresses)
        np.testing.assert_array_equal(memory.download(addresses[1], first.shape, np.float32), factor * first)
    assert "conv" in inspector.get_engine_information(trt.LayerInformationFormat.ONELINE)


def test_weights_on_the_device(memory):
    engine, refitter = finish(*parse(model(weights(0))))
    for name, value in weights(1).items():
        on_device = trt.Weights(trt.float32, memory.upload(value), value.size)
        assert refitter.set_named_weights(name, on_device, trt.TensorLocation.DEVICE)
    assert refitter.get_weights_location("w") == trt.TensorLocation.DEVICE
    assert refitter.refit_cuda_engine_async(0)
    check(engine, memory, weights(1))


@pytest.mark.parametrize("from_bytes", [False, True])
def test_all_the_weights_of_a_model(memory, tmp_path, from_bytes):
    path = tmp_path / "new.onnx"
    onnx.save(onnx.load_from_string(model(weights(1))), path, save_as_external_data=True, size_threshold=0)
    engine, refitter = finish(*parse(model(weights(0))))
    reader = trt.OnnxParserRefitter(refitter, refitter.logger)
    assert refitter.set_named_weights("w", weights(2)["w"])
    assert reader.refit_from_bytes(path.read_bytes(), path) if from_bytes else reader.refit_from_file(path)
    check(engine, memory, weights(0))
    assert refitter.refit_cuda_engine()
    check(engine, memory, weights(1))

    assert reader.refit_from_bytes(model(weights(2)))
    assert refitter.set_named_weights("b", weights(3)["b"])
    assert not reader.refit_from_bytes(model(weights(4), "Add"))
    assert "differs in the node" in reader.get_error(0).desc()
    assert refitter.refit_cuda_engine()
    check(engine, memory, weights(2) | {"b": weights(3)["b"]})


def layers(names=("first", "second")):
    """x * scale + shift, two convolutions that share a kernel, and a constant."""
    builder = trt.Builder(Logger())
    network, config, kernel = builder.create_network(), builder.create_builder_config(), np.eye(4, dtype=np.float32)
    x = network.add_input("x", trt.float32, FEEDS["x"].shape)
    scale = network.add_scale(x, trt.ScaleMode.CHANNEL, np.zeros(4, np.float32), np.ones(4, np.float32))
    scale.name, x = "norm", scale.get_output(0)
    for name in names:
        convolution = network.add_convolution_nd(x, 4, (1, 1), kernel)
        convolution.name, x = name, convolution.get_output(0)
    constant = network.add_constant((1, 1, 1, 6), np.zeros(6, np.float32))
    constant.name = "offset"
    y = network.add_elementwise(x, constant.get_output(0), trt.ElementWiseOperation.SUM).get_output(0)
    y.name = "y"
    network.mark_output(y)
    assert network.set_weights_name(kernel, "shared")
    assert not network.set_weights_name(np.ones(3, np.float32), "shared")
    assert network.mark_weights_refittable("shared")
    assert network.are_weights_marked_refittable("shared")
    return builder, network, config


def test_the_weights_of_layers(memory):
    engine, refitter = finish(*layers())
    assert set(zip(*refitter.get_all(), strict=True)) == {
        ("norm", Role.SCALE),
        ("norm", Role.SHIFT),
        ("first", Role.KERNEL),
        ("second", Role.KERNEL),
        ("offset", Role.CONSTANT),
    }
    assert refitter.get_all_weights().count("shared") == 1
    scale, shift, kernel, offset = noise(4, 1, 1), noise(4, 1, 1, seed=1), noise(4, 4), noise(6)
    assert refitter.set_named_weights("shared", kernel)
    assert refitter.set_weights("norm", Role.SCALE, scale)
    assert refitter.set_weights("norm", Role.SHIFT, shift)
    assert refitter.set_weights("offset", Role.CONSTANT, offset)
    for second in (kernel, noise(4, 4, seed=1)):
        assert second is kernel or refitter.set_weights("second", Role.KERNEL, second)
        assert refitter.refit_cuda_engine()
        expected = np.einsum("oc,nchw->nohw", second @ kernel, FEEDS["x"] * scale + shift) + offset
        assert_outputs_match(infer(engine, memory, FEEDS), {"y": expected})


def test_layers_of_one_name_are_not_confused():
    _, refitter = finish(*layers(["same", "same"]))
    assert not refitter.set_weights("same", Role.KERNEL, noise(4, 4))
    assert 'several layers are called "same"' in refitter.logger.errors[-1]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda refitter: refitter.set_named_weights("gains", noise(8)), 'did you mean "gain"'),
        (lambda refitter: refitter.set_named_weights("b", noise(9)), "must be 8 of float32, but are 9 of float32"),
        (lambda refitter: refitter.set_named_weights("b", noise(8, dtype=np.float16)), "but are 8 of float16"),
        (lambda refitter: refitter.set_weights("conv", Role.SCALE, noise(8)), 'no layer "conv" with weights of'),
        (lambda refitter: refitter.set_dynamic_range("c", (-1, 1)), "set_dynamic_range"),
    ],
)
def test_wrong_weights_are_refused_and_change_nothing(memory, call, words):
    engine, refitter = finish(*parse(model(weights(0))))
    assert not call(refitter)
    assert words in refitter.logger.errors[0]
    assert refitter.refit_cuda_engine()
    check(engine, memory, weights(0))


def test_an_engine_must_be_built_for_it():
    builder, network, config = parse(model(weights(0)))
    engine = builder.build_engine(network, config)
    assert not engine.refittable
    with pytest.raises(kilnrt.Error, match="BuilderFlag REFIT"):
        trt.Refitter(engine, builder.logger)


@pytest.mark.parametrize(
    "command",
    ["trtexec --onnx=m.onnx --saveEngine=e --refit --buildOnly", "polygraphy convert m.onnx -o e --refittable"],
)
def test_the_tools_build_refittable_engines(tmp_path, command):
    (tmp_path / "m.onnx").write_bytes(model(weights(0)))
    kiln(*command.split(), cwd=tmp_path)
    engine = trt.Runtime(Logger()).deserialize_cuda_engine((tmp_path / "e").read_bytes())
    assert sorted(trt.Refitter(engine, Logger()).get_all_weights()) == ["b", "gain", "w"]


def test_a_captured_graph_is_warned_of_and_still_runs(cuda, memory, request):
    driver = ctypes.CDLL(str(BUILD / "double/libcuda.so.1") if request.config.getoption("--double") else "libcuda.so.1")
    builder, network, config = parse(model(weights(0)))
    warnings = []
    builder.logger.log = lambda severity, message: severity == trt.ILogger.WARNING and warnings.append(message)
    engine, refitter = finish(builder, network, config)
    context = engine.create_execution_context()
    (first,) = run(engine, memory, [FEEDS["x"]], context=context)
    primary, stream = ctypes.c_void_p(), ctypes.c_void_p()
    assert not driver.cuDevicePrimaryCtxRetain(ctypes.byref(primary), 0)
    assert not driver.cuCtxPushCurrent_v2(primary)
    assert not driver.cuStreamCreate(ctypes.byref(stream), 0)

    def capture():
        graph, executable = ctypes.c_void_p(), ctypes.c_void_p()
        assert not driver.cuStreamBeginCapture_v2(stream, 0)
        assert context.execute_async_v3(stream.value)
        assert not driver.cuStreamEndCapture(stream, ctypes.byref(graph))
        assert not driver.cuGraphInstantiateWithFlags(ctypes.byref(executable), graph, ctypes.c_uint64(0))
        assert not driver.cuGraphDestroy(graph)
        return executable

    graphs = [capture()]
    assert refitter.set_named_weights("gain", 2 * weights(0)["gain"])
    assert refitter.refit_cuda_engine()
    assert ["capture it again" in message for message in warnings] == [True]
    graphs.append(capture())
    for factor, graph in enumerate(graphs, 1):
        assert not driver.cuGraphLaunch(graph, stream)
        assert not driver.cuStreamSynchronize(stream)
        result = memory.download(context.get_tensor_address("y"), first.shape, np.float32)
        np.testing.assert_array_equal(result, factor * first)
        assert not driver.cuGraphExecDestroy(graph)
    context = None
    assert not driver.cuStreamDestroy_v2(stream)
    assert not driver.cuCtxPopCurrent_v2(ctypes.byref(primary))
