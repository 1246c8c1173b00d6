"""The usual calls of the package onnxruntime: `import kilnrt.onnxruntime as ort`."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any

from ._build import Source, build
from ._errors import Error, ErrorCode, unknown_name

__all__ = ["GraphOptimizationLevel", "InferenceSession", "NodeArg", "SessionOptions", "get_available_providers"]

CPU_PROVIDER = "CPUExecutionProvider"
GPU_PROVIDERS = ("TensorrtExecutionProvider", "CUDAExecutionProvider")
TYPE_NAMES = {"float32": "float", "float64": "double"}


@dataclasses.dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_ALL = 99


class SessionOptions:
    """Any option may be set, and `intra_op_num_threads` has an effect."""

    intra_op_num_threads = 0
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL


def get_available_providers() -> list[str]:
    """The providers that a session accepts. As in ONNX Runtime, that does not mean that a GPU is present."""
    return [*GPU_PROVIDERS, CPU_PROVIDER]


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true")


class InferenceSession:
    """Runs on the first of `providers` that is present; without any, on a GPU if there is one."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        wanted = [(provider, {}) if isinstance(provider, str) else provider for provider in providers or []]
        wanted = [(name, extra) for (name, _), extra in zip(wanted, provider_options)] if provider_options else wanted
        known = [(name, extra) for name, extra in wanted if name in get_available_providers()]
        name, extra = known[0] if known else (GPU_PROVIDERS[-1], {})
        device = "cpu" if name == CPU_PROVIDER else f"cuda:{extra['device_id']}" if "device_id" in extra else "auto"
        precision = "fp16" if _is_on(extra.get("trt_fp16_enable")) else "fp32"
        threads = (sess_options or SessionOptions()).intra_op_num_threads or None
        try:
            self._engine = build(path_or_bytes, device, precision, threads=threads)
        except Error as error:
            if error.code != ErrorCode.NO_DEVICE or CPU_PROVIDER not in dict(known):
                raise
            self._engine = build(path_or_bytes, "cpu", threads=threads)
        self._providers = [CPU_PROVIDER] if self._engine.device == "cpu" else [name, CPU_PROVIDER]

    def get_inputs(self) -> list[NodeArg]:
        return self._arguments("inputs")

    def get_outputs(self) -> list[NodeArg]:
        return self._arguments("outputs")

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        outputs = self._engine.run(input_feed)
        for name in output_names or ():
            if name not in outputs:
                raise unknown_name("output", name, outputs)
        return [outputs[name] for name in output_names or outputs]

    def _arguments(self, side: str) -> list[NodeArg]:
        return [
            NodeArg(tensor["name"], f"tensor({TYPE_NAMES.get(tensor['dtype'], tensor['dtype'])})", tensor["shape"])
            for tensor in self._engine.describe()[side]
        ]
