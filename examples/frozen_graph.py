"""What becomes of a `trt.legacy.lite.Engine` script. It needs the extra "tensorflow".

python frozen_graph.py colorize.pb
"""

import sys

import numpy as np

import kilnrt

# Was: engine = trt.legacy.lite.Engine(framework="tf", path=sys.argv[1], data_type="FP16", output_nodes=["image"],
#                                      input_nodes={"pan": (1, 136, 240), "color": (3, 136, 240)})
engine = kilnrt.build(
    sys.argv[1],
    precision="fp16",
    tf_inputs=["pan", "color"],
    tf_outputs=["image"],
    channels_first=["pan", "color"],
    shapes={"pan": (1, 1, 136, 240), "color": (1, 3, 136, 240)},
)

# Was: image = engine.infer([pan, color])[0]
pan, color = np.zeros((1, 1, 136, 240), np.float32), np.zeros((1, 3, 136, 240), np.float32)
image = engine.run({"pan": pan, "color": color})["image"]
print(image.shape)
