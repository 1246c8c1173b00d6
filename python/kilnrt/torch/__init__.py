"""The backend of `torch.compile(model, backend="kiln")`."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._errors import Error, ErrorCode, unknown_name
from ._export import ExportedGraph
from ._runner import Options, Runner
from ._signature import Signature, Unsupported
from ._weights import WeightWatch

__all__ = ["Options", "backend"]

PRECISIONS = ("fp32", "tf32", "fp16", "bf16")

_logger = logging.getLogger(__name__)
_building = threading.RLock()  # torch.export is not safe from several threads


def _check(options: Mapping[str, Any]) -> None:
    for name in options.keys() - Options.__optional_keys__:
        raise unknown_name("option", name, sorted(Options.__optional_keys__))
    if options.get("precision", "fp32") not in PRECISIONS:
        raise unknown_name("precision", options["precision"], PRECISIONS)


def _leave_to_pytorch(error: Exception, options: Options) -> None:
    cause: BaseException = error
    while cause.__cause__:  # the exporter wraps it in advice
        cause = cause.__cause__
    reason = str(cause).strip().partition("\n")[0]
    if not isinstance(cause, Unsupported | Error):
        reason = f"{type(cause).__name__}: {reason}"
    if not options.get("fallback", True):
        raise Error(f"Kiln cannot run this graph: {reason}", ErrorCode.UNSUPPORTED) from error
    _logger.warning("a graph is left to PyTorch: %s", reason, exc_info=_logger.isEnabledFor(logging.DEBUG))


class CompiledGraph:
    """Stands in for one of Dynamo's graphs. That may serve many modules of one class, each with an engine of its own.

    It is exported at its first call, since torch.export cannot run while Dynamo is tracing.
    """

    def __init__(self, graph: torch.fx.GraphModule, signature: Signature, options: Options) -> None:
        self._graph, self._signature, self._options = graph, signature, options
        self._floats = set(signature.floats)  # those that have not changed yet
        self._prepared: tuple[ExportedGraph, WeightWatch[Runner]] | None = None
        self._is_left_to_pytorch = False

    def __call__(self, *given: Any) -> Any:
        arguments = given + tuple(self._signature.held.values())
        # torch.export assumes that no integer argument is negative.
        if self._is_left_to_pytorch or any(arguments[i] < 0 for i in self._signature.integers):
            return self._graph.forward(*given)
        # Checking hundreds of weights takes as long as a small model, so it is done while the GPU works.
        guess = self._prepared[1].sole() if self._prepared else None
        results = guess(arguments) if guess and guess.can_be_discarded() else None
        runner = self._find(arguments) or self._prepare(arguments)
        if not runner:
            return self._graph.forward(*given)
        return self._signature.assemble(arguments, results if results and runner is guess else runner(arguments))

    def _find(self, arguments: Sequence[Any]) -> Runner | None:
        if not self._prepared:
            return None
        exported, watch = self._prepared
        return None if exported.changed_floats(arguments) else watch.find(arguments)

    def _prepare(self, arguments: Sequence[Any]) -> Runner | None:
        with _building:
            try:
                changed = self._prepared[0].changed_floats(arguments) if self._prepared else set()
                if changed or not self._prepared:
                    self._floats -= changed
                    exported = ExportedGraph(self._graph, self._signature, arguments, self._floats)
                    self._prepared = exported, WeightWatch(self._signature.weights, self._options.get("freeze", False))
                exported, watch = self._prepared
                return watch.refresh(arguments, lambda fixed: Runner(exported, arguments, fixed, self._options))
            except Exception as error:
                _leave_to_pytorch(error, self._options)
                self._is_left_to_pytorch, self._prepared = True, None
                return None


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Options | None = None,
) -> Callable[..., Any]:
    """What Dynamo calls with each graph. `mode` has no effect: Kiln always tunes, and replays CUDA graphs."""
    options = options or Options()
    _check(options)
    in_pytorch: Callable[..., Any] = graph.forward
    try:
        signature = Signature(graph, example_inputs)
    except Unsupported as error:
        _leave_to_pytorch(error, options)
        return in_pytorch
    # A graph of nothing but views and sizes has no work for an engine.
    return CompiledGraph(graph, signature, options) if signature.results else in_pytorch
