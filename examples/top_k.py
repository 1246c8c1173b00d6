"""A network of one node, with dynamic sizes."""

import numpy as np

import kilnrt

K = 5000  # TensorRT stops at 3,840

network = kilnrt.Network()
top_k = network.add_node(
    "TopK", [network.add_input("scores", np.float32, ["rows", "columns"]), [K]], ["values", "indices"]
)
network.outputs = filter(None, top_k.outputs)
engine = kilnrt.build(network)

scores = np.random.default_rng(0).random((4, 100_000), np.float32)
indices = engine.run({"scores": scores})["indices"]
print("The same as a stable sort:", np.array_equal(indices, np.argsort(-scores, kind="stable")[:, :K]))
