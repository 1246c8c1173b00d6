"""The readers of ONNX models: one adds their nodes to a network as layers, and one takes their weights."""

import os
from collections.abc import Callable
from typing import Any

from .. import _errors
from .._native import TensorRTObject
from .._options import FilePath
from ._callbacks import ILogger, Severity
from ._enums import ErrorCode, OnnxParserFlag
from ._layers import ITensor
from ._network import INetworkDefinition
from ._object import Flags, Object
from ._refitter import Refitter

_CODES = {
    _errors.ErrorCode.IO_ERROR: ErrorCode.MODEL_DESERIALIZE_FAILED,
    _errors.ErrorCode.BAD_MODEL: ErrorCode.INVALID_GRAPH,
    _errors.ErrorCode.UNSUPPORTED: ErrorCode.UNSUPPORTED_NODE,
    _errors.ErrorCode.OUT_OF_MEMORY: ErrorCode.MEM_ALLOC_FAILED,
    _errors.ErrorCode.INTERNAL: ErrorCode.INTERNAL_ERROR,
}


class ParserError:
    """Only its description tells where the fault is."""

    def __init__(self, error: _errors.Error) -> None:
        self._code, self._description = _CODES.get(error.code, ErrorCode.INVALID_VALUE), str(error)

    def code(self) -> ErrorCode:
        return self._code

    def desc(self) -> str:
        return self._description

    def node(self) -> int:
        return -1

    def node_name(self) -> str:
        return ""

    __str__ = __repr__ = desc
    line = node
    file = func = node_operator = node_name


class _Reader(Object):
    def __init__(self, logger: ILogger) -> None:
        self._logger = logger
        self._errors: list[ParserError] = []

    def _read(self, call: Callable[[bytes | None, Any], None], model: Any, path: FilePath | None) -> bool:
        try:
            call(os.fsencode(path) if path else None, model)
        except _errors.Error as error:
            self._errors.append(ParserError(error))
            self._logger.log(Severity.ERROR, str(error))
            return False
        return True

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError:
        return self._errors[index]

    def clear_errors(self) -> None:
        self._errors.clear()


class OnnxParserRefitter(_Reader):
    """Gives a refitter all the weights of a model with the engine's graph. `refit_cuda_engine` then applies them."""

    def __init__(self, refitter: Refitter, logger: ILogger) -> None:
        super().__init__(logger)
        self._refitter = refitter

    def refit_from_bytes(self, model: Any, path: FilePath | None = None) -> bool:
        return self._read(self._refitter._handle.take_model, model, path)

    def refit_from_file(self, model: FilePath) -> bool:
        return self.refit_from_bytes(None, model)


class OnnxParser(_Reader, Flags):
    flags = 1 << OnnxParserFlag.NATIVE_INSTANCENORM  # they choose among TensorRT's kernels

    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        super().__init__(logger)
        self._network = network
        self._parsed = range(0)  # the layers of the last model

    def parse(self, model: Any, path: FilePath | None = None) -> bool:
        """External weights are looked for beside `path`."""
        first = len(self._network)
        is_parsed = self._read(self._network._handle.parse, model, path)
        self._parsed = range(first, len(self._network))
        return is_parsed

    def parse_from_file(self, model: FilePath) -> bool:
        return self.parse(None, model)

    parse_with_weight_descriptors = supports_model_v2 = parse

    def get_layer_output_tensor(self, name: str, i: int) -> ITensor | None:
        return next((layer.get_output(i) for layer in self._network if layer.name == name), None)

    def get_used_vc_plugin_libraries(self) -> list[str]:
        return []

    def supports_operator(self, op_name: str) -> bool:
        return TensorRTObject.supports_operator(op_name)

    # A model is taken whole or not at all, so it has one subgraph or none.

    def supports_model(self, model: Any, path: FilePath | None = None) -> tuple[bool, list[tuple[list[int], bool]]]:
        return (True, [(self.get_subgraph_nodes(0), True)]) if self.parse(model, path) else (False, [])

    @property
    def num_subgraphs(self) -> int:
        return int(bool(self._parsed))

    def is_subgraph_supported(self, index: int) -> bool:
        return 0 <= index < self.num_subgraphs

    def get_subgraph_nodes(self, index: int) -> list[int]:
        return list(range(len(self._parsed))) if self.is_subgraph_supported(index) else []
