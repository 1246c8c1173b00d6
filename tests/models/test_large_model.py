"""A diffusion U-Net with more weights than fit in one ONNX file."""

import math
import subprocess
import sys

import numpy as np
import pytest
from helpers import BUILD, make_model, node, noise, reference, relative_error
from onnx import ModelProto, TensorProto

WIDTHS, TIME_WIDTH, TEXT_WIDTH, HEADS, GROUPS = (320, 640, 1280), 1280, 768, 8, 32

# A child's peak memory starts at its parent's, so a small process stands between pytest and Kiln.
MEASURE_PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


class UNetWriter:
    """The layers of Stable Diffusion's U-Net, spelled as PyTorch exports them. Weights go straight to the file."""

    def __init__(self, file):
        self.file, self.random = file, np.random.default_rng(0)
        self.nodes, self.constants, self.weights = [], {}, []

    def add(self, op, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(node(op, names, f"t{len(self.nodes)}", **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def weight(self, *shape, fan_in=100):
        tensor = TensorProto(name=f"w{len(self.weights)}", dims=shape, data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="weights.bin")
        tensor.external_data.add(key="offset", value=str(self.file.tell()))
        self.file.write((self.random.random(shape, np.float32) - 0.5) * math.sqrt(12 / fan_in))
        self.weights.append(tensor)
        return tensor.name

    def linear(self, x, before, after):
        return self.add("Add", self.add("MatMul", x, self.weight(before, after, fan_in=before)), self.weight(after))

    def conv(self, x, before, after, size=3, stride=1):
        weight = self.weight(after, before, size, size, fan_in=before * size * size)
        return self.add("Conv", x, weight, self.weight(after), pads=[size // 2] * 4, strides=[stride] * 2)

    def silu(self, x):
        return self.add("Mul", x, self.add("Sigmoid", x))

    def group_norm(self, x, width):
        groups = self.add("Reshape", x, [0, GROUPS, -1])
        groups = self.add("InstanceNormalization", groups, np.ones(GROUPS, np.float32), np.zeros(GROUPS, np.float32))
        scaled = self.add("Mul", self.add("Reshape", groups, self.add("Shape", x)), self.weight(width, 1, 1, fan_in=1))
        return self.add("Add", scaled, self.weight(width, 1, 1))

    def residual(self, x, time, before, after):
        y = self.conv(self.silu(self.group_norm(x, before)), before, after)
        y = self.add("Add", y, self.add("Unsqueeze", self.linear(time, TIME_WIDTH, after), [2, 3]))
        y = self.conv(self.silu(self.group_norm(y, after)), after, after)
        return self.add("Add", y, x if before == after else self.conv(x, before, after, 1))

    def layer_norm(self, x, width):
        return self.add("LayerNormalization", x, self.weight(width, fan_in=1), self.weight(width))

    def attention(self, x, width, context=None):
        def heads(source, its_width, order):
            split = self.add("Reshape", self.linear(source, its_width, width), [0, 0, HEADS, -1])
            return self.add("Transpose", split, perm=order)

        normed = self.layer_norm(x, width)
        source = (context, TEXT_WIDTH) if context else (normed, width)
        scores = self.add("MatMul", heads(normed, width, [0, 2, 1, 3]), heads(*source, [0, 2, 3, 1]))
        weights = self.add("Softmax", self.add("Mul", scores, np.float32(math.sqrt(HEADS / width))))
        y = self.add("Transpose", self.add("MatMul", weights, heads(*source, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        return self.add("Add", x, self.linear(self.add("Reshape", y, [0, 0, -1]), width, width))

    def transformer(self, x, width):
        y = self.add("Transpose", self.add("Reshape", self.group_norm(x, width), [0, 0, -1]), perm=[0, 2, 1])
        y = self.attention(self.attention(self.linear(y, width, width), width), width, "text")
        normed = self.layer_norm(y, width)
        gated = self.add(
            "Mul", self.linear(normed, width, 4 * width), self.add("Gelu", self.linear(normed, width, 4 * width))
        )
        y = self.linear(self.add("Add", y, self.linear(gated, 4 * width, width)), width, width)
        return self.add("Add", x, self.add("Reshape", self.add("Transpose", y, perm=[0, 2, 1]), self.add("Shape", x)))

    def model(self):
        angles = self.add("Mul", "step", np.geomspace(1, 1e-4, WIDTHS[0] // 2, dtype=np.float32))
        time = self.add("Concat", self.add("Cos", angles), self.add("Sin", angles), axis=1)
        time = self.silu(self.linear(self.silu(self.linear(time, WIDTHS[0], TIME_WIDTH)), TIME_WIDTH, TIME_WIDTH))
        x, width = self.conv("latent", 4, WIDTHS[0]), WIDTHS[0]
        skips = [(x, width)]
        for level in WIDTHS:
            for _ in range(2):
                x, width = self.transformer(self.residual(x, time, width, level), level), level
                skips.append((x, width))
            if level != WIDTHS[-1]:
                x = self.conv(x, width, width, stride=2)
                skips.append((x, width))
        x = self.residual(self.transformer(self.residual(x, time, width, width), width), time, width, width)
        for level in reversed(WIDTHS):
            for _ in range(3):
                skip, its_width = skips.pop()
                joined = self.add("Concat", x, skip, axis=1)
                x, width = self.transformer(self.residual(joined, time, width + its_width, level), level), level
            if level != WIDTHS[0]:
                doubled = self.add(
                    "Resize",
                    x,
                    "",
                    np.float32([1, 1, 2, 2]),
                    coordinate_transformation_mode="asymmetric",
                    nearest_mode="floor",
                )
                x = self.conv(doubled, width, width)
        self.nodes.append(node("Identity", [self.conv(self.silu(self.group_norm(x, width)), width, 4)]))
        inputs = {"latent": ["batch", 4, "height", "width"], "step": ["batch", 1], "text": ["batch", 77, TEXT_WIDTH]}
        model = ModelProto.FromString(make_model(self.nodes, inputs, constants=self.constants))
        model.graph.initializer.extend(self.weights)
        return model.SerializeToString()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unet")
    with open(folder / "weights.bin", "wb") as file:
        (folder / "model.onnx").write_bytes(UNetWriter(file).model())
    yield folder
    (folder / "weights.bin").unlink()


@pytest.mark.slow
def test_it_runs_in_little_more_memory_than_its_weights(folder, device):
    weights = (folder / "weights.bin").stat().st_size
    assert weights > 2**31
    feeds = {"latent": noise(1, 4, 16, 16), "step": np.float32([[20]]), "text": noise(1, 77, TEXT_WIDTH)}
    np.savez(folder / "inputs.npz", **feeds)
    command = [BUILD / "kiln", "run", "model.onnx", "--device", device, "--inputs", "inputs.npz", "-o", "outputs.npz"]
    command += ["--shape", "latent=1x4x8x8:1x4x16x16:1x4x32x32"]
    peak = 1024 * int(subprocess.check_output([sys.executable, "-c", MEASURE_PEAK, *command], cwd=folder).split()[-1])
    print(f"peak host memory is {peak / weights:.2f} times the {weights / 2**30:.2f} GiB of weights")
    assert peak < 1.5 * weights
    assert relative_error(np.load(folder / "outputs.npz")["y"], reference(folder / "model.onnx", feeds)["y"]) < 1e-4
