"""The package tensorrt, over Kiln: `import kilnrt.tensorrt as trt`, or `python -m kilnrt.tensorrt SCRIPT`.

Pointers are device pointers, or host pointers where there is no GPU. docs/tensorrt.md lists the differences.
"""

import sys
from typing import NoReturn

from ._builder import Builder as Builder
from ._callbacks import *  # noqa: F403
from ._config import IBuilderConfig as IBuilderConfig
from ._config import IOptimizationProfile as IOptimizationProfile
from ._config import ITimingCache as ITimingCache
from ._context import IExecutionContext as IExecutionContext
from ._engine import EngineInspector as EngineInspector
from ._engine import ICudaEngine as ICudaEngine
from ._engine import IRuntimeConfig as IRuntimeConfig
from ._engine import ISerializationConfig as ISerializationConfig
from ._engine import Runtime as Runtime
from ._enums import *  # noqa: F403
from ._enums import DataType
from ._layers import *  # noqa: F403
from ._network import PLUGIN_ADVICE
from ._network import INetworkDefinition as INetworkDefinition
from ._parser import OnnxParser as OnnxParser
from ._parser import OnnxParserRefitter as OnnxParserRefitter
from ._parser import ParserError as ParserError
from ._plugins import IPluginRegistry as IPluginRegistry
from ._plugins import get_plugin_registry as get_plugin_registry
from ._plugins import init_libnvinfer_plugins as init_libnvinfer_plugins
from ._refitter import Refitter as Refitter
from ._types import *  # noqa: F403

__version__ = "10.13.0"  # programs branch on it; the calls of versions 7 and 8 work too
tensorrt = sys.modules[__name__]  # there, the classes are defined in a submodule of this name

float32, float16, bfloat16, fp8, fp4 = DataType.FLOAT, DataType.HALF, DataType.BF16, DataType.FP8, DataType.FP4
int4, int8, int32, int64, uint8 = DataType.INT4, DataType.INT8, DataType.INT32, DataType.INT64, DataType.UINT8
bool, e8m0 = DataType.BOOL, DataType.E8M0


def __getattr__(name: str) -> NoReturn:
    advice = "see docs/tensorrt.md for what Kiln has"
    if name in ("legacy", "lite", "UffParser"):
        advice = "give the .pb that the UFF file came from to kilnrt.build(path, tf_inputs=[...], tf_outputs=[...])"
    elif "Plugin" in name:
        advice = PLUGIN_ADVICE
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}; {advice}")
