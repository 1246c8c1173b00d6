"""Kiln compiles an ONNX model into an engine tuned for one device, and runs it.

engine = kilnrt.build("model.onnx", precision="fp16")
outputs = engine.run({"image": array})
"""

import importlib
from types import ModuleType

from . import _native
from ._arrays import DeviceArray, TensorInfo
from ._build import build, compare, load
from ._engine import Context, Engine
from ._errors import Error, ErrorCode
from ._files import triton_backend_dir
from ._generator import GenerateOptions, Generator
from ._network import Graph, Network, Node, Value
from ._options import BuildOptions, RefitOptions

__all__ = [
    "BuildOptions",
    "Context",
    "DeviceArray",
    "Engine",
    "Error",
    "ErrorCode",
    "GenerateOptions",
    "Generator",
    "Graph",
    "Network",
    "Node",
    "RefitOptions",
    "TensorInfo",
    "Value",
    "build",
    "compare",
    "load",
    "triton_backend_dir",
]
__version__ = _native.version()


def __getattr__(name: str) -> ModuleType:
    # These are imported on first use, since some need packages that Kiln does not.
    if name in ("backend", "onnxruntime", "ort_provider", "ray", "tensorrt"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
