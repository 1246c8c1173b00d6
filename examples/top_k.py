"""A network of one layer. TensorRT's `network.add_topk` becomes a graph made with onnx.helper."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import kilnrt

K = 5000  # TensorRT stops at 3,840

graph = helper.make_graph(
    [helper.make_node("TopK", ["scores", "k"], ["values", "indices"])],
    "top_k",
    [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["rows", "columns"])],
    [helper.make_empty_tensor_value_info(name) for name in ("values", "indices")],
    [numpy_helper.from_array(np.array([K]), "k")],
)
engine = kilnrt.build(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]))

scores = np.random.default_rng(0).random((4, 100_000), np.float32)
indices = engine.run({"scores": scores})["indices"]
print("The same as a stable sort:", np.array_equal(indices, np.argsort(-scores, kind="stable")[:, :K]))
