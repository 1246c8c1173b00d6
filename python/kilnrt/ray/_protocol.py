"""The messages of the Open Inference Protocol (KServe v2) over HTTP, with its extension for binary tensors."""

import dataclasses
import itertools
import json
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import TensorInfo, convert, numpy_dtype
from .._engine import Engine
from .._errors import Error, ErrorCode, unknown_name

Tensors = dict[str, NDArray[Any]]

HEADER_LENGTH = "Inference-Header-Content-Length"
DATATYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{sign}INT{bits}": f"{sign}int{bits}".lower() for sign in ("", "U") for bits in (8, 16, 32, 64)},
}
DATATYPE_NAMES = {dtype: name for name, dtype in DATATYPES.items()}
JSON_KINDS: dict[type, str] = {
    dict: "an object",
    list: "an array",
    str: "a string",
    int: "a whole number",
    bool: "true or false",
}
MOST_ELEMENTS = 1 << 48
# JSON has no such numbers, so they travel as strings, spelled as in the JSON form of Protocol Buffers.
NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
# A call into C holds the GIL throughout. Long texts are converted in pieces, so that health checks get their turns.
PIECE = 1 << 16


@dataclasses.dataclass
class Request:
    id: str
    inputs: Tensors
    outputs: dict[str, bool]  # the outputs wanted, and whether each goes back as binary


def describe_tensors(tensors: tuple[TensorInfo, ...]) -> list[dict[str, Any]]:
    for info in tensors:
        if info.dtype.name not in DATATYPE_NAMES:
            message = (
                f'the protocol has no type {info.dtype.name}; give "{info.name}" another with --type when building'
            )
            raise Error(message, ErrorCode.UNSUPPORTED)
    return [
        {"name": name, "datatype": DATATYPE_NAMES[dtype.name], "shape": list(shape)} for name, dtype, shape in tensors
    ]


def _field(message: object, key: str, kind: type, where: str, default: object = None) -> Any:
    if not isinstance(message, dict):
        raise Error(f"{where} must be a JSON object")
    value = message.get(key, default)
    if type(value) is not kind:
        raise Error(f'{where} needs "{key}", as {JSON_KINDS[kind]}')
    return value


def _flatten(data: list[Any]) -> list[Any]:
    while data and type(data[0]) is list and all(type(row) is list and len(row) == len(data[0]) for row in data):
        data = list(itertools.chain.from_iterable(data))
    return data


def _from_json(data: list[Any], dtype: np.dtype[Any], where: str) -> NDArray[Any]:
    allowed = {bool} if dtype.kind == "b" else {int} if dtype.kind in "iu" else {int, float}
    data = _flatten(data)
    array = np.empty(len(data), dtype)
    try:
        for at in range(0, len(data), PIECE):
            values = data[at : at + PIECE]
            if not allowed.issuperset(map(type, values)):
                values = [NOT_FINITE.get(value, value) for value in values]
                if not allowed.issuperset(map(type, values)):
                    raise TypeError
            with np.errstate(over="raise"):
                array[at : at + PIECE] = np.array(values, dtype)
    except (FloatingPointError, OverflowError, TypeError, ValueError):
        raise Error(f'the "data" of {where} must hold only values of type {DATATYPE_NAMES[dtype.name]}') from None
    return array


def _parse(text: bytes) -> Any:
    if len(text) <= 16 * PIECE:
        return json.loads(text)
    # Functions in Python let other threads run while the parser works.
    return json.loads(text, parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits))


def _to_json(array: NDArray[Any]) -> str:
    flat, pieces = array.reshape(-1), []
    for at in range(0, flat.size, PIECE):
        values = flat[at : at + PIECE].tolist()
        if not np.isfinite(flat[at : at + PIECE]).all():
            values = [value if math.isfinite(value) else json.dumps(value) for value in values]
        pieces.append(json.dumps(values, allow_nan=False)[1:-1])
    return f"[{', '.join(pieces)}]"


def _with_member(members: dict[str, Any], key: str, value: str) -> str:
    """A JSON object, with one more member whose value is JSON already."""
    return f'{json.dumps(members)[:-1]}, "{key}": {value}}}'


def _read_tensor(tensor: Any, binary: memoryview, where: str) -> tuple[NDArray[Any], memoryview]:
    """The array, and the binary data that is left after it."""
    shape, datatype = _field(tensor, "shape", list, where), _field(tensor, "datatype", str, where)
    if datatype not in DATATYPES:
        raise unknown_name("datatype", datatype, DATATYPES)
    if len(shape) > 32 or any(type(size) is not int or size < 0 for size in shape):
        raise Error(f'the "shape" of {where} must be a short array of sizes')
    if math.prod(filter(None, shape)) > MOST_ELEMENTS:
        raise Error(f"the shape {shape} of {where} is too large")
    dtype, parameters = numpy_dtype(DATATYPES[datatype]), _field(tensor, "parameters", dict, where, {})
    if "shared_memory_region" in parameters:
        raise Error(f"{where} is in shared memory, which this server does not offer")
    if "binary_data_size" in parameters:
        size, needed = _field(parameters, "binary_data_size", int, where), math.prod(shape) * dtype.itemsize
        if size != needed or size > len(binary):
            raise Error(f"{where} has {min(size, len(binary))} bytes, but {datatype} of shape {shape} takes {needed}")
        array = (
            np.frombuffer(binary[:size], np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(binary[:size], dtype)
        )
        return array.reshape(shape), binary[size:]
    array = _from_json(_field(tensor, "data", list, where), dtype, where)
    if array.size != math.prod(shape):
        raise Error(f"{where} has {array.size} values, but shape {shape} takes {math.prod(shape)}")
    return array.reshape(shape), binary


def _read_inputs(message: object, binary: memoryview, engine: Engine) -> Tensors:
    known, inputs = {info.name: info for info in engine.inputs}, {}
    for tensor in _field(message, "inputs", list, "the request"):
        name = _field(tensor, "name", str, "each input")
        if name not in known:
            raise unknown_name("input", name, known)
        if name in inputs:
            raise Error(f'input "{name}" is given twice')
        array, binary = _read_tensor(tensor, binary, f'input "{name}"')
        inputs[name] = convert(array, known[name])
    if missing := [name for name in known if name not in inputs]:
        raise Error(f'input "{missing[0]}" is missing')
    if binary:
        raise Error(f"{len(binary)} bytes of binary data belong to no input")
    return {name: inputs[name] for name in known}


def _read_outputs(message: object, engine: Engine) -> dict[str, bool]:
    names = [info.name for info in engine.outputs]
    parameters = _field(message, "parameters", dict, "the request", {})
    all_binary = _field(parameters, "binary_data_output", bool, "the request", False)
    wanted = {}
    for tensor in _field(message, "outputs", list, "the request", []):
        name = _field(tensor, "name", str, "each output")
        if name not in names:
            raise unknown_name("output", name, names)
        parameters = _field(tensor, "parameters", dict, f'output "{name}"', {})
        if extensions := {"classification", "shared_memory_region"} & parameters.keys():
            raise Error(f'output "{name}" asks for {extensions.pop()}, which this server does not offer')
        wanted[name] = _field(parameters, "binary_data", bool, f'output "{name}"', all_binary)
    return wanted or dict.fromkeys(names, all_binary)


def read_request(body: bytes, header_length: str | None, engine: Engine) -> Request:
    text = header_length or str(len(body))
    if not text.isdecimal() or len(text) > len(str(MOST_ELEMENTS)) or int(text) > len(body):
        raise Error(f"{HEADER_LENGTH} must be a number of at most {len(body)}, the size of the body")
    try:
        message = _parse(body[: int(text)])
    except (RecursionError, ValueError) as error:
        raise Error(f"the request is not valid JSON: {error}") from None
    inputs = _read_inputs(message, memoryview(body)[int(text) :], engine)
    return Request(_field(message, "id", str, "the request", ""), inputs, _read_outputs(message, engine))


def write_response(model: str, request: Request, outputs: Tensors) -> tuple[bytes, dict[str, str]]:
    """The body and its headers."""
    tensors, blobs = [], []
    for name, as_binary in request.outputs.items():
        array = outputs[name]
        tensor: dict[str, Any] = {"name": name, "datatype": DATATYPE_NAMES[array.dtype.name], "shape": array.shape}
        if as_binary:
            blobs.append(array.tobytes())
            tensors.append(json.dumps(tensor | {"parameters": {"binary_data_size": array.nbytes}}))
        else:
            tensors.append(_with_member(tensor, "data", _to_json(array)))
    message = {"model_name": model, "model_version": "1"} | ({"id": request.id} if request.id else {})
    header = _with_member(message, "outputs", f"[{', '.join(tensors)}]").encode()
    if not blobs:
        return header, {"Content-Type": "application/json"}
    return b"".join([header, *blobs]), {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(header))}
