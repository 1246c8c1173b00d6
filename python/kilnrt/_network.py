"""Building a model node by node, and reading or changing one that was loaded."""

import dataclasses
import enum
import io
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from . import _native
from ._arrays import Shape, element_bits, numpy_dtype, pack_elements, to_array
from ._errors import Error
from ._options import FilePath, Source, default_log, native_options, path_or_bytes

DEFAULT_OPSET = 23
Sizes = Sequence[int | str | None]  # a dynamic size is its name, or else -1 or None


class _Kind(enum.IntEnum):
    """As `kiln_attribute_kind`."""

    FLOAT = 1
    INT = 2
    STRING = 3
    TENSOR = 4
    GRAPH = 5
    FLOATS = 6
    INTS = 7
    STRINGS = 8


def _unpack(type_name: str, shape: Shape, data: bytes) -> NDArray[Any]:
    dtype, elements = numpy_dtype(type_name), np.frombuffer(data, np.uint8)
    if (bits := element_bits(dtype)) < 8:
        unpacked = np.unpackbits(elements, count=math.prod(shape) * bits, bitorder="little")
        elements = np.packbits(unpacked.reshape(-1, bits), axis=1, bitorder="little")
    return elements.view(dtype).reshape(shape)


def _tensor_type(dtype: DTypeLike | None, shape: Sizes | None) -> tuple[Any, ...]:
    name = dtype if dtype is None or isinstance(dtype, str) else np.dtype(dtype).name
    if shape is None:
        return name, None, ()
    sizes = tuple(-1 if size is None or isinstance(size, str) else operator.index(size) for size in shape)
    return name, sizes, tuple(size if isinstance(size, str) else None for size in shape)


@dataclasses.dataclass(frozen=True, repr=False)
class _Part:
    """Something that belongs to a network, and keeps it alive."""

    _native: _native.Network
    _borrowed: list[NDArray[Any]] = dataclasses.field(compare=False)  # the data of the network's constants
    _address: int

    def _address_of(self, part: "_Part | None") -> int:
        if part is not None and part._native is not self._native:
            raise Error(f"{part!r} belongs to another network")
        return 0 if part is None else part._address

    def _value(self, address: int) -> "Value":
        return Value(self._native, self._borrowed, address)

    def _node(self, address: int) -> "Node":
        return Node(self._native, self._borrowed, address)

    def _graph(self, address: int) -> "Graph":
        return Graph(self._native, self._borrowed, address)


class Value(_Part):
    """An input, a constant, or an output of a node. Asking for its type or shape checks the nodes that it needs."""

    @property
    def name(self) -> str:
        return self._native.value_name(self._address)

    @name.setter
    def name(self, name: str) -> None:
        self._native.set_value_name(self._address, name)

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self._native.value_info(self._address)[0])

    @property
    def shape(self) -> tuple[int | str, ...]:
        """A dynamic size is text, such as "2*batch"."""
        _, shape, texts = self._native.value_info(self._address)
        return tuple(text if size < 0 else size for size, text in zip(shape, texts))

    @property
    def producer(self) -> "Node | None":
        address = self._native.value_producer(self._address)
        return self._node(address) if address else None

    def numpy(self) -> NDArray[Any] | None:
        """A copy of a constant's data; None for any other value."""
        tensor = self._native.value_constant(self._address)
        return None if tensor is None else _unpack(*tensor)

    def set_type(self, dtype: DTypeLike, shape: Sizes | None) -> None:
        """Gives an input another type and shape."""
        self._native.set_value_type(self._address, _tensor_type(dtype, shape))

    def __repr__(self) -> str:
        return f"<kilnrt.Value {self.name!r}>"


class Node(_Part):
    """One ONNX operator in a graph. An input or output that is left out is None."""

    @property
    def op_type(self) -> str:
        return self._native.describe_node(self._address)[0]

    @property
    def domain(self) -> str:
        return self._native.describe_node(self._address)[1]

    @property
    def name(self) -> str:
        return self._native.describe_node(self._address)[2]

    @name.setter
    def name(self, name: str) -> None:
        self._native.set_node_name(self._address, name)

    @property
    def inputs(self) -> tuple[Value | None, ...]:
        return self._optional_values(self._native.describe_node(self._address)[3])

    @property
    def outputs(self) -> tuple[Value | None, ...]:
        count = self._native.describe_node(self._address)[4]
        return self._optional_values(self._native.node_output(self._address, index) for index in range(count))

    @property
    def attributes(self) -> Mapping[str, Any]:
        """Copies, in the forms that `Graph.add` takes."""
        return {name: self._attribute(kind, data) for name, kind, data in self._native.describe_node(self._address)[5]}

    def set_input(self, index: int, value: Value | None) -> None:
        self._native.set_node_input(self._address, index, self._address_of(value))

    def check(self) -> None:
        """Raises unless Kiln can compute the node, with its inputs' types and shapes."""
        self._native.check_node(self._address)

    def _optional_values(self, addresses: Iterable[int]) -> tuple[Value | None, ...]:
        return tuple(self._value(address) if address else None for address in addresses)

    def _attribute(self, kind: int, data: Any) -> Any:
        match kind:
            case _Kind.STRING:
                return data.decode(errors="surrogateescape")
            case _Kind.STRINGS:
                return list(data)
            case _Kind.TENSOR:
                return _unpack(*data)
            case _Kind.GRAPH:
                return self._graph(data)
        numbers = np.frombuffer(data, np.int64 if kind in (_Kind.INT, _Kind.INTS) else np.float32).tolist()
        return numbers if kind in (_Kind.INTS, _Kind.FLOATS) else numbers[0]

    def __repr__(self) -> str:
        return f"<kilnrt.Node {self.name!r} ({self.op_type})>"


Operand = Value | ArrayLike | None


class Graph(_Part):
    """A network's main graph, or the body of an If, Loop or Scan."""

    @property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(map(self._value, self._list(self._native.graph_input)))

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple(map(self._value, self._list(self._native.graph_output)))

    @outputs.setter
    def outputs(self, values: Iterable[Value]) -> None:
        self._native.set_outputs(self._address, tuple(map(self._address_of, values)))

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(map(self._node, self._list(self._native.graph_node)))

    def add_input(self, name: str, dtype: DTypeLike | None = None, shape: Sizes | None = None) -> Value:
        """A dynamic size is its name, -1 or None. A body's inputs need no type or shape."""
        return self._value(self._native.add_input(self._address, name, _tensor_type(dtype, shape)))

    def add_constant(self, data: ArrayLike, name: str | None = None) -> Value:
        """A contiguous array is not copied, so leave it unchanged. Python's floats become float32."""
        return self._value(self._native.add_constant(self._address, self._tensor(data, name)))

    def add(self, op_type: str, *inputs: Operand, name: str | None = None, **attributes: Any) -> Value:
        """Adds one of ONNX's operators, and returns its first output. Inputs that are not values become constants."""
        node = self.add_node(op_type, inputs, attributes=attributes, name=name)
        return self._value(self._native.node_output(node._address, 0))

    def add_node(
        self,
        op_type: str,
        inputs: Iterable[Operand],
        outputs: int | Sequence[str] = 1,
        attributes: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        domain: str = "",
        opset: int = 0,
    ) -> Node:
        """As `add`, for any domain and any number of outputs, which may be named; "" leaves one out."""
        values = [item if item is None or isinstance(item, Value) else self.add_constant(item) for item in inputs]
        names = (
            (None,) * outputs
            if isinstance(outputs, int)
            else (outputs,)
            if isinstance(outputs, str)
            else tuple(outputs)
        )
        packed = tuple((key, *self._attribute(key, value)) for key, value in (attributes or {}).items())
        addresses = tuple(map(self._address_of, values))
        return self._node(self._native.add_node(self._address, op_type, domain, opset, name, addresses, names, packed))

    def add_output(self, value: Value, name: str | None = None) -> None:
        if name is not None:
            self._value(self._address_of(value)).name = name
        self.outputs = (*self.outputs, value)

    def add_body(self) -> "Graph":
        """A graph that may read this one's values. Finish it, and then give it as an attribute of one node here."""
        return self._graph(self._native.add_body(self._address))

    def _list(self, item: Callable[[int, int], int]) -> Iterable[int]:
        return itertools.takewhile(bool, (item(self._address, index) for index in itertools.count()))

    def _tensor(self, data: ArrayLike, name: str | None) -> tuple[Any, ...]:
        array = to_array(data)
        self._borrowed.append(packed := pack_elements(array))
        return name, array.dtype.name, array.shape, packed.ctypes.data, packed.nbytes

    def _attribute(self, name: str, value: Any) -> tuple[_Kind, int, object]:
        if isinstance(value, Graph):
            return _Kind.GRAPH, 0, self._address_of(value)
        if isinstance(value, np.ndarray):
            return _Kind.TENSOR, 0, self._tensor(value, None)
        if isinstance(value, str | bytes):
            text = value.encode(errors="surrogateescape") if isinstance(value, str) else value
            return _Kind.STRING, len(text), text
        is_list = isinstance(value, Sequence)
        items = tuple(value) if is_list else (value,)
        if all(isinstance(item, int | np.integer | np.bool_) for item in items):
            return _Kind.INTS if is_list else _Kind.INT, len(items), np.array(items, np.int64).tobytes()
        if all(isinstance(item, int | float | np.integer | np.floating) for item in items):
            return _Kind.FLOATS if is_list else _Kind.FLOAT, len(items), np.array(items, np.float32).tobytes()
        if all(isinstance(item, str) for item in items):
            return _Kind.STRINGS, len(items), items
        raise Error(f'attribute "{name}" must be a number, text, a list of either, an array or a graph, not {value!r}')

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(value.name for value in side) for side in (self.inputs, self.outputs))
        return f"<kilnrt.{type(self).__name__} ({inputs}) -> ({outputs})>"


class Network(Graph):
    """An ONNX model, which `build` takes like any other. It serves one thread at a time."""

    def __init__(self, opset: int = DEFAULT_OPSET, *, plugins: Iterable[FilePath] | None = None) -> None:
        self._open(operator.index(opset), plugins)

    @classmethod
    def load(cls, model: Source, *, plugins: Iterable[FilePath] | None = None) -> Self:
        """Reads an ONNX model: a path, bytes or an `onnx.ModelProto`."""
        network = cls.__new__(cls)
        network._open(path_or_bytes(model), plugins)
        return network

    @property
    def opset(self) -> int:
        return self._native.opset()

    def serialize(self) -> bytes:
        """The ONNX model. The external data of a loaded one stays external."""
        file = io.BytesIO()
        self._native.serialize(file.write)
        return file.getvalue()

    SerializeToString = serialize  # so that it does wherever an onnx.ModelProto does

    def _open(self, source: int | str | memoryview, plugins: Iterable[FilePath] | None) -> None:
        native = _native.Network(source, native_options(default_log(False), {}, {"plugins": plugins}))
        super().__init__(native, [], native.main_graph())
