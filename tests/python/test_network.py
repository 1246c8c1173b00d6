"""kilnrt.Network."""

import gc
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from helpers import DIGITS, assert_outputs_match, noise, reference

import kilnrt

IMAGES = np.load(DIGITS / "images.npy")


def check(network, feeds):
    onnx.checker.check_model(network.serialize())
    assert_outputs_match(kilnrt.build(network).run(feeds), reference(network.serialize(), feeds))


def test_shapes_are_known_as_it_grows_and_the_model_is_onnx():
    network = kilnrt.Network(opset=21)
    x = network.add_input("x", np.float32, ["n", 3, 8, 8])
    y = network.add("Conv", x, noise(4, 3, 3, 3), None, name="conv", strides=(2, 2), auto_pad="SAME_UPPER")
    y = network.add("LeakyRelu", network.add("Mul", y, 0.5), alpha=0.1)
    split = network.add_node("Split", [network.add("Concat", y, y, axis=0)], ["a", "b"], {"axis": 1, "num_outputs": 2})
    network.outputs = split.outputs
    network.add_output(network.add("ConstantOfShape", network.add("Shape", x), value=np.array([7], np.int32)), "c")
    assert [(v.name, v.dtype, v.shape) for v in network.outputs[1:]] == [
        ("b", np.float32, ("2*n", 2, 4, 4)),
        ("c", np.int32, ("n", 3, 8, 8)),
    ]
    conv = network.nodes[0]
    assert (conv.name, conv.op_type, conv.attributes) == ("conv", "Conv", {"strides": [2, 2], "auto_pad": "SAME_UPPER"})
    assert conv.inputs[0] == x and conv.outputs[0].producer == conv and x.producer is None
    gc.collect()
    check(network, {"x": noise(2, 3, 8, 8)})


def test_bodies_read_the_values_around_them():
    network = kilnrt.Network(opset=21)
    x, count = network.add_input("x", np.float32, [3]), network.add_input("count", np.int64, [])
    body = network.add_body()
    body.add_input("i", np.int64, [])
    going, total = body.add_input("going", bool, []), body.add_input("total", np.float32, [3])
    body.outputs = [body.add("Identity", going), body.add("Mul", total, x)]
    network.add_output(network.add("Loop", count, True, x, body=body), "power")
    assert network.nodes[0].attributes["body"].nodes[1].op_type == "Mul"
    check(network, {"x": noise(3), "count": np.array(3)})


def test_a_loaded_model_is_changed_and_calibrated():
    network = kilnrt.Network.load(DIGITS / "digits.onnx")
    (image,), head = network.inputs, next(node for node in network.nodes if node.name == "head")
    image.name = "picture"
    image.set_type(np.float32, IMAGES.shape)
    head.set_input(1, network.add_constant(-head.inputs[1].numpy()))
    head.set_input(2, network.add_constant(-head.inputs[2].numpy()))
    network.outputs = []
    network.add_output(network.add("ArgMin", head.outputs[0], axis=1, keepdims=0), "least")
    digits = reference(DIGITS / "digits.onnx", {"image": IMAGES})["digit"]
    engine = kilnrt.build(network, precision="int8", calibration=[{"picture": IMAGES}])
    np.testing.assert_array_equal(engine.run({"picture": IMAGES})["least"], digits)
    assert kilnrt.compare(network, [{"picture": IMAGES}])["passed"]


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.bfloat16, np.dtype(">i4")])
def test_constants_of_any_type_and_layout(dtype):
    network, data = kilnrt.Network(opset=25), np.arange(15).reshape(3, 5).T % 4
    constant = network.add_constant(data.astype(dtype))
    network.add_output(network.add("Cast", constant, to=onnx.TensorProto.FLOAT), "y")
    np.testing.assert_array_equal(constant.numpy().astype(int), data)
    np.testing.assert_array_equal(kilnrt.build(network).run({})["y"], data)


def test_mistakes_are_named():
    network = kilnrt.Network()
    x = network.add_input("x", np.float32, [2, 3])
    for words, mistake in {
        "Frob": lambda: network.add("Frob", x),
        "axsi": lambda: network.add("Softmax", x, axsi=1),
        '"axis" must be': lambda: network.add("Softmax", x, axis={}),
        "another network": lambda: kilnrt.Network().add("Relu", x),
        "product": lambda: network.add("MatMul", x, x, name="product").shape,
        "complex64": lambda: network.add_constant(np.complex64(1)),
    }.items():
        with pytest.raises(kilnrt.Error, match=words):
            mistake()
    network.add_output(network.add("Neg", x), "y")
    check(network, {"x": noise(2, 3)})


def test_the_package_onnx_is_not_needed():
    script = f"import runpy, sys; sys.modules['onnx'] = None; runpy.run_path('{DIGITS.parent}/top_k.py')"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("True\n")
