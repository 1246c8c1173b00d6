"""Engines and contexts."""

import io
import itertools
import json
import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _native
from ._arrays import Buffer, Shape, TensorInfo, input_buffer, new_output, numpy_dtype, output_buffer
from ._errors import Error, unknown_name

Arrays = Mapping[str, Any]


def _tensors(rows: list[tuple[str, str, Shape]]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(name, numpy_dtype(dtype), shape) for name, dtype, shape in rows)


def _check_names(kind: str, arrays: Arrays, tensors: tuple[TensorInfo, ...]) -> None:
    if not isinstance(arrays, Mapping):
        raise Error(f"the {kind}s must be a dict from names to arrays, not {type(arrays).__name__}")
    names = dict.fromkeys(info.name for info in tensors)
    for name in arrays:
        if name not in names:
            raise unknown_name(kind, name, names)


class Context:
    """The memory of one run at a time. Threads that share it take turns. It keeps its engine alive.

    `check` and `time_limit` are those of `Engine.run`, and hold for each of its runs.
    """

    def __init__(self, engine: "Engine", *, check: bool = False, time_limit: float | None = None) -> None:
        self._engine, self._device = engine._native, engine.device
        self._inputs, self._outputs = engine.inputs, engine.outputs
        self._input_names = {info.name for info in engine.inputs}
        self._in_use: list[Buffer] = []
        self._lock = threading.RLock()
        self._time_limit: float | None = None
        self._native = _native.Context(engine._native, engine.inputs, engine.outputs, np.empty)
        if check:
            self._native.set("check", "1")
        self._set_time_limit(time_limit)

    def _set_time_limit(self, seconds: float | None) -> None:
        if seconds != self._time_limit:
            self._native.set("time-limit", str(seconds or 0))
            self._time_limit = seconds

    def run(self, inputs: Arrays, outputs: Arrays | None = None) -> dict[str, Any]:
        """As `Engine.run`."""
        with self._lock:
            return self._run(inputs, outputs)

    def _run(self, inputs: Arrays, outputs: Arrays | None) -> dict[str, Any]:
        if outputs is None and self._inputs and (results := self._native.run_arrays(inputs)) is not None:
            return results
        on_device = self._bind_inputs(inputs, stream=0)
        results = self._bind_outputs({} if outputs is None else outputs, on_device, stream=0)
        # DLPack has ordered the arrays' producers before the default stream, which a run follows.
        self._native.run()
        self._in_use = []
        for info in self._outputs:
            if results[info.name] is None:
                buffer = new_output(self._engine, self._shape(info), info.dtype, on_device)
                self._native.read(info.name, buffer.address, buffer.size, on_device)
                results[info.name] = buffer.owner
        return results

    def enqueue(self, inputs: Arrays, outputs: Arrays, stream: Any = 0) -> None:
        """Queues a run on a CUDA stream, which may be capturing, and returns without waiting.

        `outputs` needs an array for every output that is not an input too. `stream` is a handle, or a stream of
        PyTorch or CuPy. The caller keeps the arrays alive until the run has finished.
        """
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
        if not isinstance(handle, int):
            raise Error(f"a {type(stream).__name__} is not a CUDA stream")
        _check_names("output", outputs, self._outputs)
        for info in self._outputs:
            if info.name not in outputs and info.name not in self._input_names:
                raise Error(f'enqueue needs a buffer for output "{info.name}"')
        with self._lock:
            self._bind_inputs(inputs, handle)
            self._bind_outputs(outputs, True, handle)
            self._native.enqueue(handle)

    def synchronize(self) -> None:
        """Waits for the queued runs, and raises what went wrong in them."""
        with self._lock:
            self._native.synchronize()
            self._in_use = []

    def cancel(self) -> None:
        """Makes the run in progress fail. Any thread may call it."""
        self._native.cancel()

    def _shape(self, info: TensorInfo) -> Shape:
        return self._native.get_shape(info.name, len(info.shape))

    def _bind(self, name: str, buffer: Buffer) -> None:
        self._native.bind(name, buffer.address, buffer.size, buffer.on_device)
        self._in_use.append(buffer)

    def _bind_inputs(self, inputs: Arrays, stream: int) -> bool:
        """Returns whether any is on the GPU."""
        _check_names("input", inputs, self._inputs)
        self._in_use = []
        for info in self._inputs:
            if info.name not in inputs:
                raise Error(f'input "{info.name}" is missing')
            buffer = input_buffer(inputs[info.name], info, self._device, stream)
            self._native.set_shape(info.name, buffer.shape)
            self._bind(info.name, buffer)
        return any(buffer.on_device for buffer in self._in_use)

    def _bind_outputs(self, given: Arrays, on_device: bool, stream: int) -> dict[str, Any]:
        """Returns each output's array, or None where only the run will tell its size."""
        _check_names("output", given, self._outputs)
        results: dict[str, Any] = {}
        for info in self._outputs:
            # Without an input to bind, the library would give the last run's sizes.
            shape = self._shape(info) if self._inputs else info.shape
            if info.name in self._input_names:
                if info.name in given:
                    raise Error(f'output "{info.name}" is also an input, so it cannot be given a buffer')
                results[info.name] = None
            elif info.name in given:
                buffer = output_buffer(given[info.name], info, self._device, stream)
                if buffer.shape != shape:
                    needed = "depends on the data" if -1 in shape else f"is {list(shape)}"
                    raise Error(
                        f'the buffer for output "{info.name}" has shape {list(buffer.shape)}, '
                        f"but the output's shape {needed}"
                    )
                self._bind(info.name, buffer)
                results[info.name] = given[info.name]
            elif -1 in shape:
                self._native.unbind(info.name)
                results[info.name] = None
            else:
                buffer = new_output(self._engine, shape, info.dtype, on_device)
                self._bind(info.name, buffer)
                results[info.name] = buffer.owner
        return results


class Engine:
    """A model compiled for one device, made by `build` or `load`. Any number of threads may use it at once."""

    def __init__(self, native: _native.Engine) -> None:
        self._native = native
        self._idle: tuple[list[Context], list[Context]] = ([], [])  # plain, and checked
        self._context_numbers = itertools.count()
        self.device = native.device()
        self.inputs = _tensors(native.inputs())
        self.outputs = _tensors(native.outputs())

    def run(
        self, inputs: Arrays, outputs: Arrays | None = None, *, check: bool = False, time_limit: float | None = None
    ) -> dict[str, Any]:
        """Runs the model, waits, and returns its outputs by name, in the model's order.

        Inputs are NumPy or DLPack arrays. An output named in `outputs` is written into that array. The others are new
        NumPy arrays, or `DeviceArray`s if an input is on the GPU. `check` poisons and fences every buffer and names
        the layer at fault. After `time_limit` seconds the run fails.
        """
        pool = self._idle[bool(check)]
        try:
            idle = pool.pop()
        except IndexError:
            idle = None  # so that a failure to make a context is not chained to this one
        context = idle or self._new_context(check)
        try:
            if time_limit != context._time_limit:
                context._set_time_limit(time_limit)
            return context._run(inputs, outputs)
        finally:
            pool.append(context)

    def _new_context(self, check: bool) -> Context:
        context = Context(self, check=check)
        context._native.set("random-series", str(next(self._context_numbers)))
        return context

    @property
    def profiles(self) -> list[dict[str, tuple[Shape, Shape, Shape]]]:
        """For each profile, each input's min, opt and max shape. A size without an upper limit is -1 in max."""
        return [
            {info.name: self._native.profile(index, info.name, len(info.shape)) for info in self.inputs}
            for index in range(self._native.profile_count())
        ]

    def describe(self) -> dict[str, Any]:
        """The options, inputs, outputs, memory and layers, as `kiln inspect --json` prints them."""
        description: dict[str, Any] = json.loads(self._native.describe())
        return description

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the engine file. A failure leaves an existing file as it was."""
        self._native.save(os.fspath(path))

    def serialize(self) -> bytes:
        """The bytes of the engine file."""
        file = io.BytesIO()
        self._native.serialize(file.write)
        return file.getvalue()

    def calibration_cache(self) -> bytes:
        """The ranges that calibration found, as a TensorRT calibration cache."""
        return self._native.calibration_cache()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(info.name for info in side) for side in (self.inputs, self.outputs))
        return f"<kilnrt.Engine ({inputs}) -> ({outputs}) on {self.device}>"
