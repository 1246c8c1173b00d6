"""A short way to write the graphs of the acceptance cases, and their random values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper

Array = NDArray[Any]
Feed = dict[str, Array]
Dims = Sequence[int | str]

F32, I64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


@dataclass
class Case:
    """A model and the inputs of each of its data sets."""

    model: onnx.ModelProto
    feeds: list[Feed]
    # Why the reference evaluator cannot judge this model; empty when it can.
    reference_gap: str = ""


@dataclass
class Net:
    """Collects the nodes, weights, inputs and outputs of one graph."""

    rng: Generator
    prefix: str = ""
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    initializers: list[TensorProto] = field(default_factory=list)
    inputs: list[onnx.ValueInfoProto] = field(default_factory=list)
    outputs: list[onnx.ValueInfoProto] = field(default_factory=list)

    def input(self, name: str, dims: Dims, dtype: int = F32) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, dtype, dims))
        return name

    def output(self, name: str, dims: Dims, dtype: int = F32) -> None:
        self.outputs.append(helper.make_tensor_value_info(name, dtype, dims))

    def const(self, value: Array, name: str = "") -> str:
        name = name or f"{self.prefix}const_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(value, name))
        return name

    def ints(self, value: ArrayLike) -> str:
        return self.const(np.array(value, np.int64))

    def floats(self, value: ArrayLike) -> str:
        return self.const(np.array(value, np.float32))

    def weight(self, *shape: int, scale: float = 0.3) -> str:
        return self.floats(normal(self.rng, *shape) * scale)

    def multi(self, op_type: str, inputs: Sequence[str], outputs: Sequence[str], **attrs: Any) -> None:
        name = f"{self.prefix}{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attrs))

    def op(self, op_type: str, *inputs: str, out: str = "", **attrs: Any) -> str:
        out = out or f"{self.prefix}{op_type.lower()}_{len(self.nodes)}_out"
        self.multi(op_type, inputs, [out], **attrs)
        return out

    def conv(self, x: str, c_in: int, c_out: int, size: int = 3, **attrs: Any) -> str:
        attrs.setdefault("pads", [size // 2] * 4)
        kernel = self.weight(c_out, c_in, size, size, scale=1 / (size * c_in**0.5))
        bias = self.weight(c_out)
        return self.op("Conv", x, kernel, bias, kernel_shape=[size, size], **attrs)

    def dense(self, x: str, n_in: int, n_out: int, out: str = "") -> str:
        product = self.op("MatMul", x, self.weight(n_in, n_out, scale=n_in**-0.5))
        return self.op("Add", product, self.weight(n_out), out=out)

    def slice(self, x: str, *bounds: Sequence[int], out: str = "") -> str:
        """Slice by constant starts, ends, axes and (optionally) steps."""
        return self.op("Slice", x, *map(self.ints, bounds), out=out)

    def dim(self, x: str, axis: int) -> str:
        """One extent of a tensor, as a rank-0 int64 value."""
        return self.op("Gather", self.op("Shape", x), self.ints(axis))

    def unsqueeze(self, x: str, *axes: int) -> str:
        return self.op("Unsqueeze", x, self.ints(axes))

    def graph(self) -> onnx.GraphProto:
        name = self.prefix.rstrip("_") or "main"
        return helper.make_graph(self.nodes, name, self.inputs, self.outputs, self.initializers)

    def model(self, opset: int) -> onnx.ModelProto:
        imports = [helper.make_opsetid("", opset)]
        return helper.make_model(
            self.graph(),
            opset_imports=imports,
            ir_version=helper.find_min_ir_version_for(imports),
            producer_name="kiln-cases",
        )


def normal(rng: Generator, *shape: int) -> Array:
    return rng.standard_normal(shape).astype(np.float32)


def uniform(rng: Generator, low: float, high: float, *shape: int) -> Array:
    return rng.uniform(low, high, shape).astype(np.float32)


def spaced(rng: Generator, low: float, high: float, *shape: int) -> Array:
    """Shuffled values in (low, high), no two of them close to a tie."""
    count = int(np.prod(shape))
    slots = rng.permutation(count) + rng.uniform(0.25, 0.75, count)
    return (low + slots * (high - low) / count).reshape(shape).astype(np.float32)
