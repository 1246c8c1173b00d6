"""A network, which here is always an ONNX model, and its parser."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from .._arrays import TensorInfo
from .._build import open_interface
from .._compat.strict import Strict
from .._errors import Error, ErrorCode
from .._options import native_options
from ._types import DataType, Dims, ILogger, NetworkDefinitionCreationFlag, Scoped, Severity, TensorFormat, library_log

if TYPE_CHECKING:
    import onnx


class ITensor(Strict):
    """Only inputs and outputs know their `shape` and `dtype`."""

    dynamic_range: tuple[float, float] | None
    allowed_formats: int
    _settings: ClassVar = {"name": "", "shape": None, "dtype": None, "dynamic_range": None, "allowed_formats": 1}

    def __init__(self, name: str, info: TensorInfo | None = None) -> None:
        self.name = self._model_name = name
        self.shape = self._model_shape = Dims(info.shape) if info else None
        self.dtype = self._model_dtype = DataType(info.dtype.name) if info else None

    def set_dynamic_range(self, min: float, max: float) -> bool:
        self.dynamic_range = (min, max)
        return True

    def reset_dynamic_range(self) -> None:
        self.dynamic_range = None

    def _check_format(self) -> None:
        """For an input or output."""
        if not self.allowed_formats >> TensorFormat.LINEAR & 1:
            raise Error(f'"{self.name}" must allow TensorFormat.LINEAR: inputs and outputs are dense and row-major')
        if self.dtype == DataType.INT8 and (self._model_dtype is None or "float" in self._model_dtype.value):
            raise Error(f'"{self.name}" cannot be passed as scaled int8; quantize it in the model')

    @property
    def _is_reshaped(self) -> bool:
        return self.shape is not None and Dims(self.shape) != self._model_shape


class _Connected:
    _inputs: list[ITensor]
    _outputs: list[ITensor]

    @property
    def num_inputs(self) -> int:
        return len(self._inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    def get_input(self, index: int) -> ITensor:
        return self._inputs[index]

    def get_output(self, index: int) -> ITensor:
        return self._outputs[index]


class ILayer(Strict, _Connected):
    """One ONNX node; `type` is its operator's name."""

    type: str
    precision: DataType | None
    _settings: ClassVar = {"name": "", "precision": None, "metadata": ""}

    def __init__(self, name: str, operator: str, inputs: list[ITensor], outputs: list[ITensor]) -> None:
        self.name = self._model_name = name
        self._inputs, self._outputs = inputs, outputs
        self._fix(type=operator)

    def set_output_type(self, index: int, dtype: DataType) -> None:
        """A layer's outputs have its precision, so this sets that unless it is set."""
        self.precision = self.precision or dtype


def _rename(graph: "onnx.GraphProto", names: dict[str, str]) -> None:
    for value in [*graph.input, *graph.output]:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)


class INetworkDefinition(Scoped, _Connected):
    has_implicit_batch_dimension = False

    def __init__(self, flags: int) -> None:
        self.name = ""
        self._strongly_typed = bool(flags >> NetworkDefinitionCreationFlag.STRONGLY_TYPED & 1)
        self._source: str | bytes | None = None
        self._inputs: list[ITensor] = []
        self._outputs: list[ITensor] = []
        self._model_outputs: list[ITensor] = []
        self._layers: list[ILayer] | None = None

    @property
    def num_layers(self) -> int:
        return len(self._read_layers())

    def get_layer(self, index: int) -> ILayer:
        return self._read_layers()[index]

    def __iter__(self) -> Iterator[ILayer]:
        return iter(self._read_layers())

    def mark_output(self, tensor: ITensor) -> None:
        if tensor not in self._outputs:
            self._outputs.append(tensor)

    def unmark_output(self, tensor: ITensor) -> None:
        if tensor in self._outputs:
            self._outputs.remove(tensor)

    def __getattr__(self, name: str) -> Any:
        advice = "; Kiln builds only ONNX models, so make the graph with onnx.helper" if name.startswith("add_") else ""
        raise AttributeError(f"a network has no attribute {name!r}{advice}")

    def _load(self, with_weights: bool) -> "onnx.ModelProto":
        try:
            import onnx
        except ImportError:
            message = "reading or changing a network's graph needs the package onnx; run: pip install onnx"
            raise Error(message, ErrorCode.UNSUPPORTED) from None
        if isinstance(self._source, str):
            return onnx.load(self._source, format="protobuf", load_external_data=with_weights)
        return onnx.load_from_string(self._source or b"")

    def _read_layers(self) -> list[ILayer]:
        if self._layers is None:
            known = {tensor._model_name: tensor for tensor in self._inputs + self._model_outputs}

            def tensors(names: Iterable[str]) -> list[ITensor]:
                return [known.setdefault(name, ITensor(name)) for name in names]

            self._layers = [
                ILayer(node.name or node.output[0], node.op_type, tensors(node.input), tensors(node.output))
                for node in self._load(with_weights=False).graph.node
            ]
        return self._layers

    def _edited_model(self) -> str | bytes:
        """The model with the script's changes to its names, input shapes and outputs."""
        if self._source is None:
            raise Error("the network is empty: parse an ONNX model into it first")
        names = {t._model_name: t.name for t in self._inputs + self._outputs if t.name != t._model_name}
        reshaped = {tensor._model_name: tensor.shape or () for tensor in self._inputs if tensor._is_reshaped}
        if not names and not reshaped and self._outputs == self._model_outputs:
            return self._source
        model = self._load(with_weights=True)
        graph = model.graph
        for value in graph.input:
            if value.name in reshaped:
                sizes = value.type.tensor_type.shape.dim
                del sizes[:]
                for size in reshaped[value.name]:
                    sizes.add(dim_value=size if size >= 0 else None)
        del graph.value_info[:], graph.output[:]
        for tensor in self._outputs:
            graph.output.add(name=tensor._model_name)
        _rename(graph, names)
        return bytes(model.SerializeToString())

    def _dynamic_ranges(self) -> dict[str, float]:
        """The largest magnitude of each tensor that the script has given a range, by its name in the edited model."""
        edges = self._inputs + self._outputs
        inner = [tensor for layer in self._layers or [] for tensor in layer._inputs + layer._outputs]
        return {
            tensor.name if tensor in edges else tensor._model_name: max(map(abs, tensor.dynamic_range))
            for tensor in inner + edges
            if tensor.dynamic_range
        }

    def _changed_types(self) -> dict[str, str]:
        for tensor in self._inputs + self._outputs:
            tensor._check_format()
        return {t.name: t.dtype.value for t in self._inputs + self._outputs if t.dtype and t.dtype != t._model_dtype}


@dataclasses.dataclass
class ParserError:
    _error: Error

    def code(self) -> ErrorCode:
        return self._error.code

    def desc(self) -> str:
        return str(self._error)

    def node(self) -> int:
        """Always -1: the description names the nodes."""
        return -1

    def __str__(self) -> str:
        return self.desc()


class OnnxParser(Scoped):
    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        self._network, self._logger = network, logger
        self._errors: list[ParserError] = []

    def parse(self, model: bytes, path: str | None = None) -> bool:
        """With `path`, the model is read from there, so that its external weights are found."""
        return self._parse(os.fspath(path) if path and os.path.isfile(path) else bytes(model))

    def parse_from_file(self, model: str) -> bool:
        return self._parse(os.fspath(model))

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError:
        return self._errors[index]

    def clear_errors(self) -> None:
        self._errors.clear()

    def _parse(self, source: str | bytes) -> bool:
        try:
            interface = open_interface(source, native_options(library_log(self._logger), {}, {}))
        except Error as error:
            self._errors.append(ParserError(error))
            self._logger.log(Severity.ERROR, str(error))
            return False
        network = self._network
        network._source, network._layers = source, None
        network._inputs = [ITensor(info.name, info) for info in interface.inputs]
        network._model_outputs = [ITensor(info.name, info) for info in interface.outputs]
        network._outputs = list(network._model_outputs)
        return True
