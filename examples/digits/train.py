"""Trains the example model on scikit-learn's handwritten digits, and writes it beside this script.

The images are from the UCI data set "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
images.npy holds images that training did not see, and labels.txt says which digits they show.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

HERE = Path(__file__).parent
DARKEST = 16
SHOWN = 16

digits = load_digits()
train_images, test_images, train_labels, test_labels = train_test_split(digits.data, digits.target, random_state=0)
network = MLPClassifier(hidden_layer_sizes=[48], max_iter=1000, random_state=0).fit(
    train_images / DARKEST, train_labels
)
print(f"Accuracy on {len(test_labels)} unseen images: {network.score(test_images / DARKEST, test_labels):.1%}")

constants = dict(zip(["weight1", "weight2", "bias1", "bias2"], network.coefs_ + network.intercepts_), darkest=DARKEST)
graph = helper.make_graph(
    [
        helper.make_node("Flatten", ["image"], ["pixels"], "flatten"),
        helper.make_node("Div", ["pixels", "darkest"], ["scaled"], "scale"),
        helper.make_node("Gemm", ["scaled", "weight1", "bias1"], ["sums"], "hidden"),
        helper.make_node("Relu", ["sums"], ["features"], "relu"),
        helper.make_node("Gemm", ["features", "weight2", "bias2"], ["scores"], "head"),
        helper.make_node("Softmax", ["scores"], ["probabilities"], "softmax"),
        helper.make_node("ArgMax", ["scores"], ["digit"], "choose", axis=1, keepdims=0),
    ],
    "digits",
    [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 8, 8])],
    [
        helper.make_tensor_value_info("digit", TensorProto.INT64, ["batch"]),
        helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 10]),
    ],
    [numpy_helper.from_array(np.asarray(value, np.float32), name) for name, value in constants.items()],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
onnx.checker.check_model(model, full_check=True)
onnx.save(model, HERE / "digits.onnx")
np.save(HERE / "images.npy", test_images[:SHOWN].reshape(-1, 8, 8).astype(np.float32))
(HERE / "labels.txt").write_text(" ".join(map(str, test_labels[:SHOWN])) + "\n")
