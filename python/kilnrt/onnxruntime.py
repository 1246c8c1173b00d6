"""The usual calls of the package onnxruntime: `import kilnrt.onnxruntime as ort`."""

import dataclasses
import enum
import mmap
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ._arrays import PointerArray
from ._build import build, default_device
from ._compat.declarations import Declaration, Declarations, ModelMetadata, read_declarations
from ._compat.ports import output_ports
from ._compat.strict import Strict
from ._engine import Engine
from ._errors import Error, ErrorCode, unknown_name
from ._options import BuildOptions, Source

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
__version__ = "1.20.0"  # scripts branch on it

CPU_PROVIDER, TENSORRT_PROVIDER = "CPUExecutionProvider", "TensorrtExecutionProvider"
GPU_PROVIDERS = (TENSORRT_PROVIDER, "CUDAExecutionProvider")
TYPE_NAMES = {"float32": "float", "float64": "double"}
# What would change the results there, and has no counterpart here.
REFUSED_SETTINGS = ("user_compute_stream", "trt_extra_plugin_lib_paths", "session.set_denormal_as_zero")

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


@dataclasses.dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


def _refuse_if_set(settings: Mapping[str, Any]) -> None:
    for name in REFUSED_SETTINGS:
        if str(settings.get(name, "")) not in ("", "0"):
            raise Error(f'Kiln cannot obey the setting "{name}"', ErrorCode.UNSUPPORTED)


class SessionOptions:
    """Any attribute may be set, since none changes results. `intra_op_num_threads` has an effect."""

    intra_op_num_threads = inter_op_num_threads = 0
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    optimized_model_filepath = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def add_session_config_entry(self, key: str, value: str) -> None:
        _refuse_if_set({key: value})
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


class RunOptions(Strict):
    """`terminate` is read when a run starts."""

    terminate: bool
    _settings: ClassVar = {"terminate": False, "logid": "", "log_severity_level": -1, "log_verbosity_level": 0}

    def add_run_config_entry(self, key: str, value: str) -> None:
        """These only tune ONNX Runtime's memory and streams."""


def get_available_providers() -> list[str]:
    """The providers that a session accepts. As in ONNX Runtime, that does not mean that a GPU is present."""
    return [*GPU_PROVIDERS, CPU_PROVIDER]


def get_device() -> str:
    return "CPU" if default_device() == "cpu" else "GPU"


def set_default_logger_severity(severity: int) -> None:
    """Kiln's messages go to the logger "kilnrt", which has its own level."""


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true")


def _first_provider(providers: Providers, options: Sequence[Mapping[str, Any]] | None) -> tuple[str, Mapping[str, Any]]:
    wanted = [(provider, {}) if isinstance(provider, str) else provider for provider in providers]
    if options and len(options) != len(wanted):
        raise Error("there must be as many provider_options as providers")
    wanted = [(name, extra) for (name, _), extra in zip(wanted, options)] if options else wanted
    for name, extra in wanted:
        if name in get_available_providers():
            return name, extra
        warnings.warn(f"the provider {name} is not among {get_available_providers()}", stacklevel=3)
    return CPU_PROVIDER, {}


def _precision(settings: Mapping[str, Any]) -> tuple[str, BuildOptions]:
    floats = {"trt_fp16_enable": "fp16", "trt_bf16_enable": "bf16", "use_tf32": "tf32"}
    precision = next((name for key, name in floats.items() if _is_on(settings.get(key))), "fp32")
    if not _is_on(settings.get("trt_int8_enable")):
        return precision, {}
    options: BuildOptions = {"unquantized_precision": precision}
    if table := settings.get("trt_int8_calibration_table_name"):
        if not _is_on(settings.get("trt_int8_use_native_calibration_table")):
            raise Error("Kiln reads only TensorRT's native calibration tables", ErrorCode.UNSUPPORTED)
        options["calibration_cache"] = Path(settings.get("trt_engine_cache_path", ""), table)
    return "int8", options


def _declarations(source: Source) -> Declarations:
    if isinstance(source, bytes | bytearray | memoryview):
        return read_declarations(memoryview(source))
    if not isinstance(source, str | os.PathLike):
        return read_declarations(memoryview(source.SerializeToString()))
    with open(source, "rb") as file:
        return read_declarations(memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)))


class IOBinding:
    """Buffers for `InferenceSession.run_with_iobinding`."""

    def __init__(self, session: "InferenceSession") -> None:
        self._engine = session._engine
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # None where the session allocates
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        place = "cpu" if device_type == "cpu" else f"{device_type}:{device_id}"
        self._inputs[name] = PointerArray(buffer_ptr, tuple(shape), np.dtype(element_type), place)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] = (),
        buffer_ptr: int | None = None,
    ) -> None:
        place = "cpu" if device_type == "cpu" else f"{device_type}:{device_id}"
        self._outputs[name] = buffer_ptr and PointerArray(buffer_ptr, tuple(shape), np.dtype(element_type), place)

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """A run follows the work on the default stream, and has ended when it returns."""

    synchronize_outputs = synchronize_inputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [
            result.to_numpy(self._engine._native) if isinstance(result, PointerArray) else np.array(result)
            for result in self._results
        ]


class InferenceSession:
    """Runs on the first of `providers` that is present; without any, on a GPU if there is one."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        disabled_optimizers: object = None,
        enable_fallback: object = True,
        read_config_from_model: object = False,
    ) -> None:
        options = sess_options or SessionOptions()
        if options.optimized_model_filepath:
            warnings.warn("Kiln writes no optimised model; save an engine with kilnrt.build instead", stacklevel=2)
        provider, settings = _first_provider(providers or GPU_PROVIDERS[-1:], provider_options)
        _refuse_if_set(settings)
        threads, engine = options.intra_op_num_threads or None, None
        if provider != CPU_PROVIDER:
            precision, extra = _precision(settings)
            extra["threads"] = threads
            try:
                engine = build(
                    path_or_bytes, f"cuda:{settings.get('device_id', 0)}" if providers else "auto", precision, **extra
                )
            except Error as error:
                if error.code != ErrorCode.NO_DEVICE or _is_on(options._entries.get("session.disable_cpu_ep_fallback")):
                    raise
                warnings.warn(f"{provider} cannot be used, so the CPU is: {error}", stacklevel=2)
        self._engine: Engine = engine or build(path_or_bytes, "cpu", threads=threads)
        self._providers = [CPU_PROVIDER] if self._engine.device == "cpu" else [provider, CPU_PROVIDER]
        self._declared = _declarations(path_or_bytes)
        self._inputs = {port.name: port for port in self._declared.inputs}
        names = [port.name for port in self._declared.outputs]
        self._outputs = {port.name: port for port in output_ports(names, self._engine)}

    def get_inputs(self) -> list[NodeArg]:
        return self._arguments(self._declared.inputs, "inputs")

    def get_outputs(self) -> list[NodeArg]:
        kinds = [dataclasses.asdict(self._outputs[port.name]) for port in self._declared.outputs]
        ports = [dataclasses.replace(port, **kind) for port, kind in zip(self._declared.outputs, kinds)]
        return self._arguments(ports, "outputs")

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._declared.metadata

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        tensors = self._run(output_names or (), input_feed, None, run_options)
        names = output_names or [port.name for port in self._declared.outputs]
        return [self._outputs[name].unpack(tensors) for name in names]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        given = {name: array for name, array in iobinding._outputs.items() if array}
        tensors = self._run(list(iobinding._outputs), iobinding._inputs, given, run_options)
        iobinding._results = [self._outputs[name].unpack(tensors) for name in iobinding._outputs]

    def _run(
        self, names: Sequence[str], feed: Mapping[str, Any], given: Mapping[str, Any] | None, options: object
    ) -> dict[str, Any]:
        if getattr(options, "terminate", False):
            raise Error("the run was cancelled, since RunOptions.terminate is set", ErrorCode.CANCELLED)
        for name in names:
            if name not in self._outputs:
                raise unknown_name("output", name, self._outputs)
        absent = {name: None for name, port in self._inputs.items() if port.optional}
        tensors: dict[str, Any] = {}
        for name, value in (absent | dict(feed)).items():
            tensors |= self._inputs[name].pack(value, self._engine) if name in self._inputs else {name: value}
        return self._engine.run(tensors, given)

    def _arguments(self, ports: list[Declaration], side: str) -> list[NodeArg]:
        tensors = {tensor["name"]: tensor for tensor in self._engine.describe()[side]}
        arguments = []
        for port in ports:
            dtype, found = tensors[port.name]["dtype"], tensors[port.name]["shape"]
            kind = f"tensor({TYPE_NAMES.get(dtype, dtype)})"
            kind = f"seq({kind})" if port.sequence else kind
            declared = port.shape if port.shape is not None and len(port.shape) == len(found) else None
            names = {size for other in self._declared.inputs for size in other.shape or ()}
            shape = [
                size if isinstance(size, int) else (declared and declared[axis]) or (size if size in names else None)
                for axis, size in enumerate(found)
            ]
            arguments.append(
                NodeArg(port.name, f"optional({kind})" if port.optional else kind, [] if port.sequence else shape)
            )
        return arguments
