"""The `onnx.backend` interface, with the devices "CPU" and "CUDA".

Unlike an engine, it takes and returns a sequence as a list of arrays, and an absent optional value as None.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from ._build import build
from ._compat.ports import Port, output_ports
from ._engine import Engine
from ._errors import Error


class _Input:
    def __init__(self, declaration: onnx.ValueInfoProto) -> None:
        self.name = declaration.name
        kind = declaration.type
        optional = kind.HasField("optional_type")
        kind = kind.optional_type.elem_type if optional else kind
        self.port = Port(self.name, kind.HasField("sequence_type"), optional)
        self.tensor_type = (kind.sequence_type.elem_type if self.port.sequence else kind).tensor_type

    def pack(self, value: Any, engine: Engine) -> dict[str, Any]:
        is_ready = self.port.sequence or value is None or hasattr(value, "__dlpack__")
        return self.port.pack(value if is_ready else np.asarray(value), engine)

    def rank_in(self, value: Any) -> int | None:
        """The rank that the model leaves open and `value` has, or None if there is no such rank."""
        if self.tensor_type.HasField("shape"):
            return None
        ranks = {len(np.shape(item)) for item in ((value or []) if self.port.sequence else [value])}
        return ranks.pop() if len(ranks) == 1 else None


def _input_ports(model: onnx.ModelProto) -> list[_Input]:
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer} | {
        tensor.values.name for tensor in graph.sparse_initializer
    }
    return [_Input(declaration) for declaration in graph.input if declaration.name not in weights]


class BackendRep(base.BackendRep):
    """A prepared model. If it leaves an input's rank open, an engine is built for each rank that a run brings."""

    def __init__(self, model: onnx.ModelProto, device: str, options: Mapping[str, Any]) -> None:
        self._model, self._device, self._options = model, device.lower(), options
        self._inputs = _input_ports(model)
        self._outputs = [declaration.name for declaration in model.graph.output]
        self._engines: dict[tuple[int | None, ...], Engine] = {}
        if all(port.tensor_type.HasField("shape") for port in self._inputs):
            self._engine((None,) * len(self._inputs))

    def _engine(self, ranks: tuple[int | None, ...]) -> Engine:
        if ranks not in self._engines:
            model = self._model
            if any(rank is not None for rank in ranks):
                model = onnx.ModelProto.FromString(model.SerializeToString())
            for port, rank in zip(_input_ports(model), ranks):
                if rank is not None:
                    port.tensor_type.shape.CopyFrom(
                        onnx.TensorShapeProto(dim=[onnx.TensorShapeProto.Dimension()] * rank)
                    )
            self._engines[ranks] = build(model.SerializeToString(), self._device, **self._options)
        return self._engines[ranks]

    def _in_order(self, inputs: Any) -> Sequence[Any]:
        names = [port.name for port in self._inputs]
        if isinstance(inputs, Mapping):
            if inputs.keys() != set(names):
                raise Error(f"the model's inputs are {names}, but {list(inputs)} were given")
            return [inputs[name] for name in names]
        values = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(values) != len(names):
            raise Error(f"the model has the {len(names)} inputs {names}, but {len(values)} were given")
        return values

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in the model's order, a dict or one array. The result is indexed by position or by name."""
        pairs = list(zip(self._inputs, self._in_order(inputs)))
        engine = self._engine(tuple(port.rank_in(value) for port, value in pairs))
        feeds = {name: tensor for port, value in pairs for name, tensor in port.pack(value, engine).items()}
        tensors = engine.run(feeds, **kwargs)
        outputs = base.namedtupledict("Outputs", self._outputs)
        return outputs(*(port.unpack(tensors) for port in output_ports(self._outputs, engine)))


def _declare(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        dtype = np.asarray(value[0]).dtype if value else np.dtype(np.float32)
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
    array = np.asarray(value)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def _node_model(node: onnx.NodeProto, feeds: Mapping[str, Any], opset: int) -> onnx.ModelProto:
    inputs = [_declare(name, value) for name, value in feeds.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    return helper.make_model(
        helper.make_graph([node], "node", inputs, outputs), opset_imports=[helper.make_opsetid("", opset)]
    )


class Backend(base.Backend):
    """Other keyword arguments are those of `kilnrt.build`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        # ONNX's test runner passes its tolerances along.
        return BackendRep(
            model, device, {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        )

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        feeds = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs))
        model = _node_model(node, feeds, kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        return cls.run_model(model, feeds, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _is_usable(device.lower())


@functools.cache
def _is_usable(device: str) -> bool:
    model = _node_model(helper.make_node("Relu", ["x"], ["y"]), {"x": np.zeros(1, np.float32)}, 14)
    try:
        build(model.SerializeToString(), device)
    except Error:
        return False
    return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
