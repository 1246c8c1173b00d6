"""Engines and contexts."""

import functools
import io
import itertools
import json
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Unpack, cast

import numpy as np

from . import _native
from ._arrays import Adapter, DeviceArray, Shape, TensorInfo, dlpack_type, gpu_index, numpy_dtype
from ._errors import Error, unknown_name
from ._options import (
    BuildOptions,
    RefitOptions,
    Samples,
    Source,
    checked_options,
    default_log,
    native_samples,
    native_weights,
    path_or_bytes,
)

Arrays = Mapping[str, Any]


def _tensors(rows: list[tuple[str, str, Shape]]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(name, numpy_dtype(dtype), shape) for name, dtype, shape in rows)


def _native_context(engine: "Engine", adapter: Adapter) -> _native.Context:
    input_names = {info.name for info in engine.inputs}
    tensors = tuple(
        (info, info.name, info.dtype, dlpack_type(info.dtype) or (0, 0), is_output and info.name in input_names)
        for is_output, side in enumerate((engine.inputs, engine.outputs))
        for info in side
    )
    makers = (np.empty, functools.partial(DeviceArray, engine._native))
    return _native.Context(engine._native, gpu_index(engine.device), adapter, tensors, makers)


class Context:
    """The memory of one run at a time. Threads that share it take turns. It keeps its engine alive.

    `check` and `time_limit` are those of `Engine.run`, and hold for each of its runs. `state_capacity` is the most
    rows of state that the model appends to; by default, the profile's limit, or else 4096.
    """

    def __init__(
        self,
        engine: "Engine",
        *,
        check: bool = False,
        time_limit: float | None = None,
        state_capacity: int | None = None,
    ) -> None:
        self._lock = threading.RLock()
        self._time_limit: float | None = None
        self._engine, self._state = engine._native, {info.name: info for info in engine.state}
        self._adapter = Adapter(engine.device, engine.inputs, engine.outputs)
        self._native = _native_context(engine, self._adapter)
        if check:
            self._native.set("check", "1")
        if state_capacity is not None:
            self._native.set("state-capacity", str(state_capacity))
        self._set_time_limit(time_limit)

    def _set_time_limit(self, seconds: float | None) -> None:
        if seconds != self._time_limit:
            self._native.set("time-limit", str(seconds or 0))
            self._time_limit = seconds

    def bind(self, inputs: Arrays | None = None, outputs: Arrays | None = None) -> None:
        """Gives the arrays that `run` and `enqueue` use for the names that they are not given, in place of any others.

        They are used where they lie, so they must be contiguous and of the engine's types, and must keep their memory.
        """
        with self._lock:
            self._native.bind_arrays(inputs, outputs)

    def run(self, inputs: Arrays | None = None, outputs: Arrays | None = None) -> dict[str, Any]:
        """As `Engine.run`."""
        with self._lock:
            return self._native.run_arrays(inputs, outputs)

    def enqueue(self, inputs: Arrays | None = None, outputs: Arrays | None = None, stream: Any = 0) -> None:
        """Queues a run on a CUDA stream, which may be capturing, and returns without waiting.

        Every output that is not an input too needs an array, given or bound. `stream` is a handle, or a stream of
        PyTorch or CuPy. The caller keeps the arrays alive until the run has finished.
        """
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
        if not isinstance(handle, int):
            raise Error(f"a {type(stream).__name__} is not a CUDA stream")
        with self._lock:
            self._native.enqueue_arrays(inputs, outputs, handle)

    def synchronize(self) -> None:
        """Waits for the queued runs, and raises what went wrong in them."""
        with self._lock:
            self._native.synchronize()

    def cancel(self) -> None:
        """Makes the run in progress fail. Any thread may call it."""
        self._native.cancel()

    def _state_info(self, name: str) -> TensorInfo:
        if name not in self._state:
            raise unknown_name("state", name, self._state)
        return self._state[name]

    def read_state(self, name: str) -> np.ndarray[Any, Any]:
        """A copy of the state that goes by this input's name, once the queued runs have ended."""
        info = self._state_info(name)
        with self._lock:
            self._native.synchronize()
            array = np.empty(self._native.get_shape(name, len(info.shape)), info.dtype)
            self._native.read_state(name, array.ctypes.data, array.nbytes, False)
        return array

    def write_state(self, name: str, value: Any) -> None:
        """Copies a NumPy or DLPack array into the state, which takes its shape."""
        buffer = self._adapter.input(value, self._state_info(name), 0)
        with self._lock:
            self._native.write_state(name, buffer.shape, buffer.address, buffer.size, buffer.on_device)

    def reset_state(self) -> None:
        """Puts all state back as in a new context: zeros, and empty caches."""
        with self._lock:
            self._native.reset_state()


class Engine:
    """A model compiled for one device, made by `build` or `load`. Any number of threads may use it at once."""

    def __init__(self, native: _native.Engine) -> None:
        self._native = native
        self._idle: tuple[list[Context], list[Context]] = ([], [])  # plain, and checked
        self._context_numbers = itertools.count()
        self.device = native.device()
        self.inputs = _tensors(native.inputs())
        self.outputs = _tensors(native.outputs())
        self.state = _tensors(native.state())
        self._own_context: Context | None = None
        self._lock = threading.Lock()

    @property
    def context(self) -> Context:
        """The context that holds the state for `run`."""
        with self._lock:
            self._own_context = self._own_context or Context(self)
            return self._own_context

    def run(
        self, inputs: Arrays, outputs: Arrays | None = None, *, check: bool = False, time_limit: float | None = None
    ) -> dict[str, Any]:
        """Runs the model, waits, and returns its outputs by name, in the model's order.

        Inputs are NumPy or DLPack arrays. An output named in `outputs` is written into that array. The others are new
        NumPy arrays, or `DeviceArray`s if an input is on the GPU. `check` poisons and fences every buffer and names
        the layer at fault. After `time_limit` seconds the run fails.

        If the engine has state, all its runs share that of `context`, and threads take turns.
        """
        if self.state:
            with self.context._lock:
                self.context._native.set("check", "1" if check else "0")
                self.context._set_time_limit(time_limit)
                return self.context.run(inputs, outputs)
        pool = self._idle[bool(check)]
        try:
            idle = pool.pop()
        except IndexError:
            idle = None  # so that a failure to make a context is not chained to this one
        context = idle or self._new_context(check)
        try:
            if time_limit != context._time_limit:
                context._set_time_limit(time_limit)
            return context._native.run_arrays(inputs, outputs)
        finally:
            pool.append(context)

    def _new_context(self, check: bool) -> Context:
        context = Context(self, check=check)
        context._native.set("random-series", str(next(self._context_numbers)))
        return context

    def output_shapes(self, input_shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
        """The outputs' shapes for these shapes of the dynamic inputs. A size that only a run will tell is -1."""
        shapes: dict[str, Sequence[int]] = {info.name: info.shape for info in self.inputs}
        for name in input_shapes.keys() - shapes.keys():
            raise unknown_name("input", name, shapes)
        with self._unused_context._lock:
            native = self._unused_context._native
            for name, shape in {**shapes, **input_shapes}.items():
                if name not in input_shapes and -1 in shape:
                    raise Error(f'the shape of input "{name}" is missing')
                native.set_shape(name, tuple(shape))
            return {info.name: native.get_shape(info.name, len(info.shape)) for info in self.outputs}

    @functools.cached_property
    def _unused_context(self) -> Context:
        return Context(self)  # one that has run would give that run's sizes

    @property
    def profiles(self) -> list[dict[str, tuple[Shape, Shape, Shape]]]:
        """For each profile, each input's min, opt and max shape. A size without an upper limit is -1 in max."""
        return [
            {info.name: self._native.profile(index, info.name, len(info.shape)) for info in self.inputs}
            for index in range(self._native.profile_count())
        ]

    @functools.cached_property
    def weights(self) -> tuple[TensorInfo, ...]:
        """What `refit` can replace, with the model's own types and shapes; none unless the engine is refittable."""
        return _tensors(self._native.weights())

    def refit(
        self,
        weights: Arrays | Source,
        *,
        exact: bool = False,
        calibration: Samples | None = None,
        **options: Unpack[RefitOptions],
    ) -> "Engine":
        """A new engine with other weights, and this one's tactics and code. This one is unchanged.

        Args:
            weights: arrays by name, each with the model's type and shape; or an ONNX model with the same graph.
            exact: makes it an error if the new values change a layer, which is otherwise tuned again.
            calibration: samples for new ranges in int8 and fp8, for finding overflow, and for `max_error`.
            options: see `RefitOptions`.
        """
        log = default_log(options.get("verbose", False))
        native = checked_options(
            log, {"exact": 1 if exact else None}, cast(BuildOptions, options), RefitOptions.__optional_keys__
        )
        if calibration is not None:
            native.set_samples(native_samples(calibration, self.inputs))
        given = native_weights(weights) if isinstance(weights, Mapping) else path_or_bytes(weights)
        return Engine(native.refit(self._native, given))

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
