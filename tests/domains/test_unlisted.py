"""Operators that ONNX has retired, and the advice for those that Kiln refuses."""

import numpy as np
import pytest
from helpers import make_model, node, noise
from single_node import SingleNode

import kilnrt

IMAGE = noise(2, 3, 7, 6)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Affine", [], {"alpha": 0.3, "beta": -2.0}),
        ("Crop", [], {"border": [1, 2, 0, 3]}),
        ("Crop", [], {"border": [1, 2, 0, 0], "scale": [4, 2]}),
        ("DynamicSlice", [np.array([1, -4]), np.array([3, 99]), np.array([1, 3])], {}),
        ("DynamicSlice", [np.array([1]), np.array([2])], {}),
        ("ImageScaler", [], {"scale": 0.25, "bias": [-1.0, 0.0, 0.5]}),
        ("ParametricSoftplus", [], {"alpha": 0.3, "beta": 2.0}),
        ("Scale", [], {"scale": 0.3}),
        ("ScaledTanh", [], {"alpha": 0.3, "beta": 2.0}),
    ],
)
def test_retired_operator(op, inputs, attributes, device):
    SingleNode(op, [IMAGE, *inputs], onnx_opset=8, **attributes).check(device)


def test_a_crop_beyond_the_image():
    with pytest.raises(kilnrt.Error, match="crop's end"):
        kilnrt.build(SingleNode("Crop", [IMAGE], onnx_opset=8, border=[4, 0, 3, 0]).model(), "cpu")


@pytest.mark.parametrize(
    ("op", "advice"),
    [
        ("StringNormalizer", "prepare text before the model"),
        ("ai.onnx.ml.TreeEnsembleClassifier", "classical machine learning"),
        ("ai.onnx.ml.ZipMap", "zipmap=False"),
        ("com.microsoft.QMoE", "mixtures of experts"),
        ("com.microsoft.PagedAttention", "GroupQueryAttention"),
        ("com.microsoft.nchwc.Conv", "ORT_ENABLE_EXTENDED"),
        ("trt.TRT_FP4QDQ", "FP8, INT8 or INT4"),
        ("com.example.Own", "plugin"),
    ],
)
def test_a_refusal_has_advice(op, advice):
    with pytest.raises(kilnrt.Error, match=advice) as refusal:
        kilnrt.build(make_model([node(op, "x")], {"x": [2]}), "cpu")
    assert op.rpartition(".")[2] in str(refusal.value)


def test_a_string_input_has_advice():
    with pytest.raises(kilnrt.Error, match="prepare text before the model"):
        kilnrt.build(make_model([node("Identity", "x")], {"x": (object, [2])}), "cpu")
