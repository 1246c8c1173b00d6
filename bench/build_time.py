"""Shows that build time grows linearly: builds graphs of several forms at 2,000 and 20,000 nodes, in CPU time.

python bench/build_time.py [--device cpu] [FORM...]
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

sys.path.insert(0, str(Path(os.environ.get("BUILD", Path(__file__).resolve().parent.parent / "build")) / "python"))
import kilnrt

SIZES = (2_000, 20_000)
WIDTH = 16


class Writer:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []
        self.branches: list[str] = []
        self.random = np.random.default_rng(0)

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def weight(self, *shape: int) -> str:
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(self.random.standard_normal(shape, np.float32) / WIDTH, name))
        return name


def maps(w: Writer, x: str) -> str:
    return w.add("Tanh", w.add("Add", w.add("Mul", x, w.weight(WIDTH)), x))


def layers(w: Writer, x: str) -> str:
    hidden = w.add("Relu", w.add("Add", w.add("MatMul", x, w.weight(WIDTH, WIDTH)), w.weight(WIDTH)))
    return w.add("LayerNormalization", w.add("Add", x, hidden), w.weight(WIDTH))


def convolutions(w: Writer, x: str) -> str:
    return w.add("Add", x, w.add("Relu", w.add("Conv", x, w.weight(WIDTH, WIDTH, 3), pads=[1, 1])))


def views(w: Writer, x: str) -> str:
    flat = w.add("Flatten", w.add("Transpose", x, perm=[0, 2, 1]))
    return w.add("Add", x, w.add("Reshape", flat, w.add("Shape", x)))


def branches(w: Writer, x: str) -> str:
    w.branches.append(w.add("Softmax", w.add("Mul", x, w.weight(WIDTH))))
    return x


FORMS: dict[str, Callable[[Writer, str], str]] = {
    form.__name__: form for form in (maps, layers, convolutions, views, branches)
}


def make_model(form: str, size: int) -> bytes:
    writer, x = Writer(), "x"
    while len(writer.nodes) < size:
        x = FORMS[form](writer, x)
    y = writer.add("Concat", x, *writer.branches, axis=1)
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", WIDTH, WIDTH])]
    graph = helper.make_graph(writer.nodes, form, inputs, [helper.make_empty_tensor_value_info(y)], writer.weights)
    return bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString())


def build_seconds(model: bytes, device: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KILN_CACHE_DIR"] = cache
        start = time.process_time()
        kilnrt.build(model, device, threads=1)
        return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", metavar="FORM", help=", ".join(FORMS))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print(f"{'form':14}{SIZES[0]:>8} nodes{SIZES[1]:>8} nodes   ratio")
    for form in arguments.forms or FORMS:
        small, large = (build_seconds(make_model(form, size), arguments.device) for size in SIZES)
        print(f"{form:14}{small:12.2f} s{large:12.2f} s{large / small:8.1f}", flush=True)


if __name__ == "__main__":
    main()
