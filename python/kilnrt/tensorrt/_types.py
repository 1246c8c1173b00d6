"""TensorRT's values: shapes, weights and host memory."""

import ctypes
import math
import operator
from collections.abc import Iterable
from typing import Any, Self, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

from .._arrays import numpy_dtype
from ._enums import DataType


class Scoped:
    """Scripts use every TensorRT object in `with` blocks."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        pass


def nptype(trt_type: DataType) -> type[np.generic]:
    scalar: type[np.generic] = numpy_dtype(trt_type._numpy_name).type
    return scalar


def volume(iterable: Iterable[int]) -> int:
    return math.prod(iterable)


class Dims(list[int]):
    """A shape. Its sizes can be assigned, and otherwise it acts as a tuple, which also equals a list."""

    MAX_DIMS = 8
    _rank = 0  # of one that is made without sizes

    def __init__(self, *sizes: Any, **named: Any) -> None:
        sizes += tuple(named[name] for name in sorted(named))
        given = sizes[0] if len(sizes) == 1 and hasattr(sizes[0], "__iter__") else sizes or [0] * self._rank
        super().__init__(map(operator.index, given))

    @overload
    def __getitem__(self, index: SupportsIndex, /) -> int: ...
    @overload
    def __getitem__(self, index: slice, /) -> Any: ...
    def __getitem__(self, index: SupportsIndex | slice, /) -> Any:
        return tuple(self)[index]

    def __add__(self, other: Any) -> Any:
        return (*self, *other)

    def __radd__(self, other: Any) -> Any:
        return type(other)([*other, *self])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))


class Dims2(Dims):
    _rank = 2


class Dims3(Dims):
    _rank = 3


class Dims4(Dims):
    _rank = 4


class DimsHW(Dims2):
    h = property(lambda self: self[0], lambda self, size: self.__setitem__(0, size))
    w = property(lambda self: self[1], lambda self, size: self.__setitem__(1, size))


class Permutation(Dims):
    _rank = Dims.MAX_DIMS


_TYPES = {dtype._numpy_name: dtype for dtype in DataType}
_PACKED_TYPES = (DataType.INT4, DataType.FP4)  # two elements to a byte


class Weights:
    """An array, by reference; or a type, an address and a count; or nothing."""

    def __init__(self, a: Any = None, ptr: int = 0, count: int = 0, *, type: DataType = DataType.FLOAT) -> None:
        if a is None or isinstance(a, DataType):
            self.dtype, self.size, self._address, self._array = a or type, count, ptr, None
            return
        self._array = np.require(a, requirements=["C", "A"])
        dtype = _TYPES.get(self._array.dtype.name)
        if dtype is None or dtype in _PACKED_TYPES or not self._array.dtype.isnative:
            raise TypeError(f"weights cannot be an array of {self._array.dtype}; convert it with astype")
        self.dtype, self.size, self._address = dtype, self._array.size, self._array.ctypes.data

    @property
    def nbytes(self) -> int:
        return (self.size + 1) // 2 if self.dtype in _PACKED_TYPES else self.size * self.dtype.itemsize

    def numpy(self) -> NDArray[Any]:
        """A flat view. Types of four bits give their packed bytes."""
        if self._array is not None:
            return np.ravel(self._array)
        memory: Any = (ctypes.c_char * self.nbytes).from_address(self._address) if self.size else b""
        return np.frombuffer(memory, np.uint8 if self.dtype in _PACKED_TYPES else nptype(self.dtype))

    def __len__(self) -> int:
        return self.size


class IHostMemory(bytes, Scoped):
    dtype = DataType.INT8

    @property
    def nbytes(self) -> int:
        return len(self)

    def tobytes(self) -> bytes:
        return bytes(self)
