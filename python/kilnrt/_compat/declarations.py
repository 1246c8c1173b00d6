"""Reads what an ONNX model declares, without the package onnx and without touching its weights."""

import dataclasses
from collections import defaultdict
from typing import Any

from .._errors import Error, ErrorCode
from .ports import Port

VARINT, FIXED_64, LENGTH_DELIMITED = 0, 1, 2  # the wire types of Protocol Buffers
Fields = defaultdict[int, list[Any]]


@dataclasses.dataclass(frozen=True)
class Declaration(Port):
    shape: list[int | str | None] | None


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Declarations:
    inputs: list[Declaration]
    outputs: list[Declaration]
    metadata: ModelMetadata


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    value |= data[at] << shift
    return value - (value >> 63 << 64), at + 1


def _fields(*pieces: memoryview) -> Fields:
    """The values of a message by their field numbers, which are those of onnx.proto."""
    fields: Fields = defaultdict(list)
    for data in pieces:
        at = 0
        while at < len(data):
            key, at = _varint(data, at)
            value, at = (
                _varint(data, at) if key & 7 in (VARINT, LENGTH_DELIMITED) else (8 if key & 7 == FIXED_64 else 4, at)
            )
            if key & 7 != VARINT and not 0 <= value <= len(data) - at:
                raise Error("the model is not ONNX", ErrorCode.BAD_MODEL)
            fields[key >> 3].append(value if key & 7 == VARINT else data[at : at + value])
            at += 0 if key & 7 == VARINT else value
    return fields


def _text(values: list[memoryview]) -> str:
    return bytes(values[-1]).decode(errors="replace") if values else ""


def _size(message: memoryview) -> int | str | None:
    fields = _fields(message)
    return int(fields[1][-1]) if fields[1] and fields[1][-1] >= 0 else _text(fields[2]) or None


def _declaration(message: memoryview) -> Declaration:
    fields = _fields(message)
    kind = _fields(*fields[2])
    if optional := bool(kind[9]):
        kind = _fields(*_fields(*kind[9])[1])
    if sequence := bool(kind[4]):
        kind = _fields(*_fields(*kind[4])[1])
    tensor = _fields(*kind[1])
    shape = list(map(_size, _fields(*tensor[2])[1])) if tensor[2] else None
    return Declaration(_text(fields[1]), sequence, optional, shape)


def read_declarations(data: memoryview) -> Declarations:
    """Of a model that the library has accepted."""
    model = _fields(data)
    graph = _fields(*model[7])
    tensors = [*graph[5], *(values for sparse in graph[15] for values in _fields(sparse)[1])]
    weights = {_text(_fields(tensor)[8]) for tensor in tensors}
    inputs = list(map(_declaration, graph[11]))
    metadata = ModelMetadata(
        producer_name=_text(model[2]),
        graph_name=_text(graph[2]),
        graph_description=_text(graph[10]),
        domain=_text(model[4]),
        description=_text(model[6]),
        version=(model[5] or [(1 << 63) - 1])[-1],
        custom_metadata_map={_text(entry[1]): _text(entry[2]) for entry in map(_fields, model[14])},
    )
    return Declarations(
        [port for port in inputs if port.name not in weights],
        list(map(_declaration, graph[12])),
        metadata,
    )
