"""The usual calls of the package tensorrt, versions 7 to 11: `import kilnrt.tensorrt as trt`.

Pointers are device pointers, or host pointers where there is no GPU. docs/tensorrt.md lists the differences.
"""

from typing import NoReturn

from ._builder import Builder as Builder
from ._builder import IBuilderConfig as IBuilderConfig
from ._builder import IInt8Calibrator as IInt8Calibrator
from ._builder import IInt8LegacyCalibrator as IInt8LegacyCalibrator
from ._builder import IInt8MinMaxCalibrator as IInt8MinMaxCalibrator
from ._builder import IOptimizationProfile as IOptimizationProfile
from ._builder import ITimingCache as ITimingCache
from ._network import ILayer as ILayer
from ._network import INetworkDefinition as INetworkDefinition
from ._network import ITensor as ITensor
from ._network import OnnxParser as OnnxParser
from ._runtime import ICudaEngine as ICudaEngine
from ._runtime import IExecutionContext as IExecutionContext
from ._runtime import IHostMemory as IHostMemory
from ._runtime import IOutputAllocator as IOutputAllocator
from ._runtime import Runtime as Runtime
from ._types import BuilderFlag as BuilderFlag
from ._types import CalibrationAlgoType as CalibrationAlgoType
from ._types import DataType as DataType
from ._types import Dims as Dims
from ._types import ILogger as ILogger
from ._types import Logger as Logger
from ._types import MemoryPoolType as MemoryPoolType
from ._types import NetworkDefinitionCreationFlag as NetworkDefinitionCreationFlag
from ._types import ProfilingVerbosity as ProfilingVerbosity
from ._types import TensorFormat as TensorFormat
from ._types import TensorIOMode as TensorIOMode
from ._types import nptype as nptype
from ._types import volume as volume

__version__ = "10.0.0"  # scripts branch on it; the calls of the other versions work too

Dims2 = Dims3 = Dims4 = Dims
IInt8EntropyCalibrator = IInt8EntropyCalibrator2 = IInt8Calibrator
float32, float16, bfloat16, fp8 = DataType.FLOAT, DataType.HALF, DataType.BF16, DataType.FP8
int4, int8, int32, int64, uint8 = DataType.INT4, DataType.INT8, DataType.INT32, DataType.INT64, DataType.UINT8
bool = DataType.BOOL


def init_libnvinfer_plugins(logger: ILogger | None, namespace: str) -> object:
    """Has nothing to load: Kiln's operators are all built in."""
    return True


def __getattr__(name: str) -> NoReturn:
    advice = "see docs/tensorrt.md for what Kiln has"
    if name in ("legacy", "lite", "UffParser"):
        advice = "give the .pb that the UFF file came from to kilnrt.build(path, tf_inputs=[...], tf_outputs=[...])"
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}; {advice}")
