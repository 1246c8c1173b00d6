"""Builds the digits model, saves and loads the engine, and reads some digits."""

import tempfile
from pathlib import Path

import numpy as np

import kilnrt

DIGITS = Path(__file__).parent / "digits"

engine = kilnrt.build(DIGITS / "digits.onnx", precision="fp16", shapes={"image": ((1, 8, 8), (16, 8, 8), (256, 8, 8))})
with tempfile.TemporaryDirectory() as folder:
    engine.save(f"{folder}/digits.engine")
    engine = kilnrt.load(f"{folder}/digits.engine")

outputs = engine.run({"image": np.load(DIGITS / "images.npy")})
print(*outputs["digit"])
