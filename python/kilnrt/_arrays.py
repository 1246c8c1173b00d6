"""Turns the caller's arrays into buffers that the library can bind."""

import ctypes
import functools
import math
import re
import sys
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._errors import Error, ErrorCode, unknown_name

Shape = tuple[int, ...]

DLPACK_HOST_DEVICES = (1, 3)  # ordinary and pinned memory
DLPACK_CPU, DLPACK_CUDA, DLPACK_CUDA_MANAGED = 1, 2, 13
DLPACK_DEFAULT_STREAM = 1  # DLPack's number for CUDA's stream 0
DLPACK_TYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}
DLPACK_TYPE_NAMES = {code: name for name, code in DLPACK_TYPES.items()}


class TensorInfo(NamedTuple):
    """An input or output of an engine. A dynamic size is -1."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape


class Buffer(NamedTuple):
    address: int
    shape: Shape
    dtype: np.dtype[Any]
    on_device: bool
    owner: object  # keeps the memory alive

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bool" or hasattr(np, name):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise Error(f"NumPy has no type {name}; run: pip install ml_dtypes", ErrorCode.UNSUPPORTED) from None
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


@functools.cache
def dlpack_type(dtype: np.dtype[Any]) -> tuple[int, int] | None:
    return DLPACK_TYPES.get(dtype.name)  # NumPy takes microseconds to spell a name


def gpu_index(device: str) -> int:
    """-1 for the CPU."""
    return -1 if device == "cpu" else int(device.removeprefix("cuda:"))


def shape_fits(shape: Shape, low: Shape, high: Shape) -> bool:
    """Whether a profile's bounds hold the shape. A size without an upper limit is -1 in `high`."""
    bounds = zip(shape, low, high)
    return len(shape) == len(low) and all(least <= size and not 0 <= most < size for size, least, most in bounds)


def _kind(dtype: np.dtype[Any]) -> str:
    return "integer" if "int" in dtype.name else "float" if "float" in dtype.name else dtype.name


def convert(value: object, info: TensorInfo) -> NDArray[Any]:
    """A dense array of the input's type. No value may change, except that float64 rounds to float32."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f'input "{info.name}" is not an array: {error}') from None
    if array.dtype.name != info.dtype.name:
        problem = f'input "{info.name}" is {array.dtype.name}, but the engine takes {info.dtype.name}'
        is_literal = not hasattr(value, "dtype") and array.dtype.kind in "iuf"
        if _kind(array.dtype) != _kind(info.dtype) and not is_literal:
            raise Error(problem)
        with np.errstate(all="ignore"):
            converted = array.astype(info.dtype)
            if (array.dtype.name, info.dtype.name) == ("float64", "float32"):
                kept = np.isfinite(converted) == np.isfinite(array)
            else:
                kept = (converted.astype(array.dtype) == array) & ((converted < 0) == (array < 0))
                kept |= (array != array) & (converted != converted)
        if not kept.all():
            raise Error(f"{problem}, which cannot hold its value {array[~kept].flat[0]}")
        array = converted
    return np.require(array, info.dtype, ["C", "A"])


def element_bits(dtype: np.dtype[Any]) -> int:
    narrow = re.fullmatch(r"(?:u?int|float)([246])(?:_\w+)?", dtype.name)
    return int(narrow[1]) if narrow else 8 * dtype.itemsize


def to_array(value: ArrayLike) -> NDArray[Any]:
    array = np.asarray(value)
    if array.dtype == np.float64 and not hasattr(value, "dtype"):
        return array.astype(np.float32)
    return np.require(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), ["C", "A"])


def pack_elements(array: NDArray[Any]) -> NDArray[Any]:
    """As in ONNX's files, elements that are narrower than a byte share bytes."""
    if (bits := element_bits(array.dtype)) >= 8:
        return array
    unpacked = np.unpackbits(array.reshape(-1, 1).view(np.uint8), axis=1, count=bits, bitorder="little")
    return np.packbits(unpacked, bitorder="little")


def array_buffer(array: NDArray[Any]) -> Buffer:
    return Buffer(array.ctypes.data, array.shape, array.dtype, False, array)


def _is_foreign(value: object) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def _capsule(value: Any, gpu: int, stream: int) -> object:
    """The DLPack capsule of an array on a GPU, made ready on `stream`."""
    torch = sys.modules.get("torch")
    # PyTorch shares only the tensors of its current GPU.
    if torch and isinstance(value, torch.Tensor) and torch.cuda.current_device() != gpu:
        with torch.cuda.device(gpu):
            return _capsule(value, gpu, stream)
    return value.__dlpack__(stream=stream or DLPACK_DEFAULT_STREAM)


class Adapter:
    """Makes buffers of the arrays that the native context cannot use as they are, or says what is wrong with them."""

    def __init__(self, device: str, inputs: tuple[TensorInfo, ...], outputs: tuple[TensorInfo, ...]) -> None:
        self._device, self._gpu = device, gpu_index(device)
        self._names = {"input": [info.name for info in inputs], "output": [info.name for info in outputs]}

    def as_dict(self, kind: str, arrays: object) -> dict[str, Any]:
        if not isinstance(arrays, Mapping):
            raise Error(f"the {kind}s must be a dict from names to arrays, not {type(arrays).__name__}")
        names = dict.fromkeys(self._names[kind])
        for name in arrays:
            if name not in names:
                raise unknown_name(kind, name, names)
        return dict(arrays)

    def input(self, value: object, info: TensorInfo, stream: int) -> Buffer:
        label = f'input "{info.name}"'
        buffer = self._foreign(value, label, stream) if _is_foreign(value) else None
        if buffer and buffer.dtype == info.dtype:
            return buffer
        if buffer and buffer.on_device:
            raise Error(f"{label} is {buffer.dtype.name}, but the engine takes {info.dtype.name}")
        return array_buffer(convert(host_view(buffer) if buffer else value, info))

    def bound_input(self, value: object, info: TensorInfo, stream: int) -> Buffer:
        return self._in_place(value, info, f'the array to bind to input "{info.name}"', stream, is_output=False)

    def output(self, value: object, info: TensorInfo, stream: int) -> Buffer:
        return self._in_place(value, info, f'the buffer for output "{info.name}"', stream, is_output=True)

    def refuse_shape(self, output: str, given: Shape, shape: Shape) -> NoReturn:
        needed = "depends on the data" if -1 in shape else f"is {list(shape)}"
        raise Error(f'the buffer for output "{output}" has shape {list(given)}, but the output\'s shape {needed}')

    def _in_place(self, value: object, info: TensorInfo, label: str, stream: int, is_output: bool) -> Buffer:
        buffer = None
        if isinstance(value, DeviceArray) and value._device == self._device:  # DLPack lacks some of its types
            buffer = Buffer(value._address, value.shape, value.dtype, True, value)
        elif _is_foreign(value):
            buffer = self._foreign(value, label, stream)
        elif isinstance(value, np.ndarray) and value.flags.c_contiguous and value.flags.aligned:
            buffer = array_buffer(value) if value.flags.writeable or not is_output else None
        if not buffer:
            raise Error(f"{label} must be a {'writable, ' if is_output else ''}contiguous array")
        if buffer.dtype != info.dtype:
            raise Error(f"{label} is {buffer.dtype}, but the engine {'gives' if is_output else 'takes'} {info.dtype}")
        return buffer

    def _foreign(self, value: Any, label: str, stream: int) -> Buffer | None:
        """The memory of a DLPack array, made ready on `stream`; None if it has gaps or another order."""
        kind, index = value.__dlpack_device__()
        on_device = kind not in DLPACK_HOST_DEVICES
        if on_device and (kind not in (DLPACK_CUDA, DLPACK_CUDA_MANAGED) or index != self._gpu):
            place = f"cuda:{index}" if kind == DLPACK_CUDA else f"a device of DLPack type {int(kind)}"
            raise Error(f"{label} is on {place}, but the engine is on {self._device}")
        if getattr(value, "requires_grad", False):
            value = value.detach()
        try:
            capsule = _capsule(value, index, stream) if on_device else value.__dlpack__()
        except (BufferError, RuntimeError, TypeError) as error:
            raise Error(f"{label} cannot be shared through DLPack: {error}") from None
        address, shape, dtype, dense = _native.dlpack_read(capsule)
        if dtype not in DLPACK_TYPE_NAMES:
            raise Error(f"{label} has an element type that Kiln does not take")
        if on_device and not dense:
            raise Error(f"{label} is not contiguous; make a contiguous copy of it")
        return Buffer(address, shape, numpy_dtype(DLPACK_TYPE_NAMES[dtype]), on_device, capsule) if dense else None


def host_view(buffer: Buffer) -> NDArray[Any]:
    """Host memory as an array, which is valid for as long as `buffer` is."""
    memory = (ctypes.c_char * buffer.size).from_address(buffer.address)
    return np.frombuffer(memoryview(memory), buffer.dtype).reshape(buffer.shape)


class PointerArray:
    """Dense memory that someone else owns, on "cpu" or "cuda:N"."""

    def __init__(self, address: int, shape: Shape, dtype: np.dtype[Any], device: str) -> None:
        self.shape, self.dtype = shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._address, self._device = address, device

    def __dlpack_device__(self) -> tuple[int, int]:
        return (DLPACK_CPU, 0) if self._device == "cpu" else (DLPACK_CUDA, gpu_index(self._device))

    def __dlpack__(self, **_hints: Any) -> object:
        if not (dtype := dlpack_type(self.dtype)):
            raise BufferError(f"DLPack has no type {self.dtype.name}")
        return _native.dlpack_wrap(self, self._address, self.shape, dtype, self.__dlpack_device__())

    def to_numpy(self, engine: _native.Engine) -> NDArray[Any]:
        array = np.empty(self.shape, self.dtype)
        engine.copy(array.ctypes.data, self._address, self.nbytes)
        return array


class DeviceArray(PointerArray):
    """An output in GPU memory. `torch.from_dlpack` and its like take it without a copy; `np.asarray` copies it."""

    def __init__(self, engine: _native.Engine, shape: Shape, dtype: np.dtype[Any]) -> None:
        super().__init__(engine.allocate(math.prod(shape) * dtype.itemsize), shape, dtype, engine.device())
        self._engine = engine
        weakref.finalize(self, engine.free, self._address)

    def __dlpack__(self, **hints: Any) -> object:
        # The run that made this array has finished, so the consumer's stream has nothing to wait for.
        place, copy = tuple(hints.get("dl_device") or self.__dlpack_device__()), hints.get("copy")
        if place == (DLPACK_CPU, 0) and copy is not False:
            return self.to_numpy(self._engine).__dlpack__()
        if place != self.__dlpack_device__():
            raise BufferError(f"an array on {self._device} cannot be shared with the DLPack device {place}")
        if not copy:
            return super().__dlpack__()
        other = DeviceArray(self._engine, self.shape, self.dtype)
        self._engine.copy(other._address, self._address, self.nbytes)
        return other.__dlpack__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("an array on the GPU cannot become a NumPy array without a copy")
        return np.asarray(self.to_numpy(self._engine), dtype)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype.name}, device={self._engine.device()!r})"
