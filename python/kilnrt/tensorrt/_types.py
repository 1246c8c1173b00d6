"""TensorRT's enumerations, shapes and logger."""

import enum
import math
import sys
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from .._arrays import numpy_dtype
from .._options import LOG_VERBOSE, Log


class Scoped:
    """Scripts use every TensorRT object in `with` blocks."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        pass


class DataType(enum.Enum):
    """Each value is NumPy's name for the type. Those after INT4 are types that TensorRT lacks."""

    FLOAT = "float32"
    HALF = "float16"
    BF16 = "bfloat16"
    FP8 = "float8_e4m3fn"
    FP4 = "float4_e2m1fn"
    INT8 = "int8"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    BOOL = "bool"
    INT4 = "int4"
    DOUBLE = "float64"
    INT16 = "int16"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"

    @property
    def itemsize(self) -> int:
        return numpy_dtype(self.value).itemsize


def nptype(dtype: DataType) -> type[np.generic]:
    scalar: type[np.generic] = numpy_dtype(dtype.value).type
    return scalar


class Dims(tuple[int, ...]):
    """A shape, which equals a list of the same sizes too."""

    def __new__(cls, *sizes: Any) -> Self:
        return super().__new__(cls, map(int, sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Iterable) else sizes))

    def __eq__(self, other: object) -> bool:
        return tuple(self) == (tuple(other) if isinstance(other, list | tuple) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()


def volume(shape: Iterable[int]) -> int:
    return math.prod(shape)


class TensorFormat(enum.IntEnum):
    LINEAR = 0
    CHW2 = 1
    HWC8 = 2
    CHW4 = 3
    CHW16 = 4
    CHW32 = 5
    HWC = 8


class CalibrationAlgoType(enum.IntEnum):
    LEGACY_CALIBRATION = 0
    ENTROPY_CALIBRATION = 1
    ENTROPY_CALIBRATION_2 = 2
    MINMAX_CALIBRATION = 3


class TensorIOMode(enum.IntEnum):
    NONE = 0
    INPUT = 1
    OUTPUT = 2


class NetworkDefinitionCreationFlag(enum.IntEnum):
    EXPLICIT_BATCH = 0
    STRONGLY_TYPED = 1


class BuilderFlag(enum.IntEnum):
    FP16 = 0
    INT8 = 1
    DEBUG = 2
    GPU_FALLBACK = 3
    REFIT = 4
    DISABLE_TIMING_CACHE = 5
    TF32 = 6
    SPARSE_WEIGHTS = 7
    OBEY_PRECISION_CONSTRAINTS = 9
    PREFER_PRECISION_CONSTRAINTS = 10
    DIRECT_IO = 11
    REJECT_EMPTY_ALGORITHMS = 12
    VERSION_COMPATIBLE = 13
    FP8 = 15
    BF16 = 17
    INT4 = 22
    STRICT_TYPES = 31


class MemoryPoolType(enum.IntEnum):
    WORKSPACE = 0
    DLA_MANAGED_SRAM = 1
    DLA_LOCAL_DRAM = 2
    DLA_GLOBAL_DRAM = 3
    TACTIC_DRAM = 4
    TACTIC_SHARED_MEMORY = 5


class ProfilingVerbosity(enum.IntEnum):
    LAYER_NAMES_ONLY = 0
    NONE = 1
    DETAILED = 2


class Severity(enum.IntEnum):
    INTERNAL_ERROR = 0
    ERROR = 1
    WARNING = 2
    INFO = 3
    VERBOSE = 4


class ILogger(Scoped):
    """A subclass supplies `log`."""

    Severity = Severity
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = Severity

    def log(self, severity: "_Severity", msg: str) -> None:
        raise NotImplementedError


_Severity = Severity  # inside the loggers, the plain name is their attribute


class Logger(ILogger):
    def __init__(self, min_severity: _Severity = Severity.WARNING) -> None:
        self.min_severity = min_severity

    def log(self, severity: _Severity, msg: str) -> None:
        if severity <= self.min_severity:
            print(f"[Kiln] [{'EEWIV'[severity]}] {msg}", file=sys.stderr)


def library_log(logger: ILogger) -> Log:
    most = logger.min_severity - Severity.ERROR if type(logger) is Logger else LOG_VERBOSE
    return max(most, 0), lambda level, message: logger.log(Severity(level + Severity.ERROR), message)
