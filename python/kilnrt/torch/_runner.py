"""An engine for one graph and one set of weights, run on PyTorch's tensors and stream."""

import functools
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from .. import Context, DeviceArray, Engine, TensorInfo, build
from ._export import ExportedGraph, input_name
from ._signature import CACHED_SIZES, Result, Unsupported, from_memory_order, to_memory_order


class Options(TypedDict, total=False):
    """The `options` of `torch.compile`."""

    precision: str
    """For float32 tensors: "fp32", "tf32", "fp16" or "bf16". By default, what PyTorch's products use."""
    wait: bool
    """Each call waits for the GPU, and so raises its own errors."""
    fallback: bool
    """False makes a graph that Kiln cannot run an error."""
    freeze: bool
    """Promises that no weight is written to again, so all are built in and none is watched."""
    threads: int
    workspace: int | str
    disable: Iterable[str]
    verbose: bool


def _profile(exported: ExportedGraph, arguments: Sequence[Any], index: int) -> tuple[list[int], ...]:
    """Takes the sizes that Dynamo's guards let through, and tunes for the present ones."""
    present = list(to_memory_order(arguments[index], exported.orders[index]).shape)
    low, high = present.copy(), present.copy()
    for axis, limits in exported.signature.ranges[index].items():
        low[exported.axis(index, axis)], high[exported.axis(index, axis)] = limits
    return low, present, high


def _build(exported: ExportedGraph, arguments: Sequence[Any], fixed: Collection[int], options: Options) -> Engine:
    signature = exported.signature
    allows_tf32 = signature.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
        return build(
            exported.save(Path(folder), arguments, fixed),
            str(signature.device),
            options.get("precision", "tf32" if allows_tf32 else "fp32"),
            shapes={input_name(i): _profile(exported, arguments, i) for i, axes in signature.ranges.items() if axes},
            threads=options.get("threads", torch.get_num_threads()),
            workspace=options.get("workspace"),
            disable=options.get("disable"),
            verbose=options.get("verbose", False),
        )


def _require_alike(info: TensorInfo, tensor: Tensor | Result) -> None:
    made, meant = f"torch.{info.dtype} of rank {len(info.shape)}", f"{tensor.dtype} of rank {tensor.ndim}"
    if made != meant:
        raise Unsupported(f"the exporter made a {meant} into a {made}")


def _as_tensor(array: Any, result: Result) -> Tensor:
    if isinstance(array, DeviceArray):
        array = torch.from_dlpack(array)
    elif isinstance(array, np.ndarray):  # through integers, since NumPy's bfloat16 is unknown to PyTorch
        array = torch.from_numpy(array.view(f"i{array.itemsize}")).view(result.dtype)
    return array.to(result.device)


class Runner:
    """The arguments at the indices `fixed` become the engine's weights."""

    def __init__(
        self, exported: ExportedGraph, arguments: Sequence[Any], fixed: Collection[int], options: Options
    ) -> None:
        self.engine = _build(exported, arguments, fixed, options)
        signature = exported.signature
        self._context = Context(self.engine)
        self._tensors = [(input_name(i), i, order) for i, order in exported.orders.items() if i not in fixed]
        self._integers = [(input_name(i), i) for i in signature.integers]
        self._results = dict(zip(exported.outputs, signature.results))
        ends = {name: arguments[i] for name, i, _ in self._tensors} | self._results
        for info in (*self.engine.inputs, *self.engine.outputs):
            if info.name in ends:
                _require_alike(info, ends[info.name])
        self._integer_shapes = {info.name: info.shape for info in self.engine.inputs if info.name not in ends}
        # The host may use its tensors as soon as a call returns.
        self._waits = (
            options.get("wait", False)
            or signature.device.type == "cpu"
            or any(e.device.type == "cpu" for e in ends.values())
        )
        self._has_queued = False
        self._gpu = signature.device.index
        engine, names = self.engine, [*(name for name, *_ in self._tensors), *self._integer_shapes]
        self._output_shapes = functools.lru_cache(CACHED_SIZES)(
            lambda *shapes: engine.output_shapes(dict(zip(names, shapes)))
        )

    def can_be_discarded(self) -> bool:
        """Whether a call now would only queue a run. One that waits may raise, and one that is captured lasts."""
        return self._has_queued and not torch.cuda.is_current_stream_capturing()

    def __call__(self, arguments: Sequence[Any]) -> list[Tensor]:
        inputs = {name: to_memory_order(arguments[i], order).contiguous() for name, i, order in self._tensors}
        for name, index in self._integers:
            inputs[name] = np.full(self._integer_shapes[name], arguments[index], np.int64)
        shapes = self._output_shapes(*(value.shape for value in inputs.values()))
        outputs = {
            name: torch.empty(shapes[name], dtype=result.dtype, device=result.device)
            for name, result in self._results.items()
            if -1 not in shapes[name]
        }
        if self._waits or len(outputs) < len(shapes):
            arrays = self._context.run(inputs, outputs)
            outputs = {name: _as_tensor(arrays[name], result) for name, result in self._results.items()}
        else:
            self._context.enqueue(inputs, outputs, torch._C._cuda_getCurrentRawStream(self._gpu))
            self._has_queued = True
        return [from_memory_order(outputs[name], result.order) for name, result in self._results.items()]
