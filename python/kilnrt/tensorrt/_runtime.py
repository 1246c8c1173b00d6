"""TensorRT's runtime, engine and execution context, by both the bindings API and the named one."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

from .._arrays import TensorInfo, shape_fits
from .._engine import Context, Engine
from .._errors import Error, unknown_name
from .._options import native_options
from ._types import DataType, Dims, ILogger, Scoped, Severity, TensorIOMode, library_log

OUTPUT_ALIGNMENT = 256
Arguments = ParamSpec("Arguments")


class IHostMemory(bytes, Scoped):
    @property
    def nbytes(self) -> int:
        return len(self)


class IOutputAllocator:
    """A subclass supplies `reallocate_output` or `reallocate_output_async`, and `notify_shape`."""

    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
        raise NotImplementedError

    def reallocate_output_async(self, tensor_name: str, memory: int, size: int, alignment: int, stream: int) -> int:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        pass


class ICudaEngine(Scoped):
    has_implicit_batch_dimension = False
    max_batch_size = 1

    def __init__(self, engine: Engine, logger: ILogger) -> None:
        self._engine, self._logger = engine, logger
        self._inputs = {info.name: info for info in engine.inputs}
        self._tensors = {info.name: info for info in engine.inputs + engine.outputs}
        self._names = list(self._tensors)
        self._profiles = engine.profiles
        self._unseen_int64 = [info.name for info in self._tensors.values() if info.dtype.name == "int64"]
        self.num_io_tensors = len(self._names)
        self.num_optimization_profiles = len(self._profiles)
        self.num_bindings = self.num_io_tensors * self.num_optimization_profiles
        self.device_memory_size = self.device_memory_size_v2 = engine._native.memory_size()

    @property
    def num_layers(self) -> int:
        return len(self._engine.describe()["layers"])

    def create_execution_context(self, strategy: object = None) -> "IExecutionContext":
        return IExecutionContext(self)

    def serialize(self) -> IHostMemory:
        return IHostMemory(self._engine.serialize())

    def __len__(self) -> int:
        return self.num_io_tensors

    def __getitem__(self, key: int | str) -> int | str:
        return self.get_binding_index(key) if isinstance(key, str) else self._names[key]

    def get_tensor_name(self, index: int) -> str:
        return self._names[index]

    def get_tensor_mode(self, name: str) -> TensorIOMode:
        if name not in self._tensors:
            return TensorIOMode.NONE
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name: int | str) -> DataType:
        self._unseen_int64 = []
        return DataType(self._info(name).dtype.name)

    def get_tensor_shape(self, name: int | str) -> Dims:
        """A size that is the same throughout every profile is not dynamic."""
        info = self._info(name)
        if info.name not in self._inputs:
            return Dims(self._output_shapes[info.name])
        bounds = [shape for profile in self._profiles for shape in profile[info.name]]
        return Dims(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*bounds))

    def get_tensor_profile_shape(self, name: int | str, profile_index: int) -> list[Dims]:
        return [Dims(shape) for shape in self._profiles[profile_index][self._info(name).name]]

    def is_shape_inference_io(self, name: int | str) -> bool:
        return False

    # The bindings API repeats the tensors once for each profile.

    get_binding_dtype = get_tensor_dtype
    get_binding_shape = get_tensor_shape
    is_shape_binding = is_shape_inference_io

    def get_binding_name(self, index: int) -> str:
        profile, place = divmod(index, self.num_io_tensors)
        return self._names[place] + (f" [profile {profile}]" if profile else "")

    def get_binding_index(self, name: str) -> int:
        return next((index for index in range(self.num_bindings) if self.get_binding_name(index) == name), -1)

    def binding_is_input(self, binding: int | str) -> bool:
        return self._info(binding).name in self._inputs

    def get_profile_shape(self, profile_index: int, binding: int | str) -> list[Dims]:
        return self.get_tensor_profile_shape(binding, profile_index)

    def _info(self, key: int | str) -> TensorInfo:
        if isinstance(key, str) and key in self._tensors:
            return self._tensors[key]
        index = self.get_binding_index(key) if isinstance(key, str) else key
        if not 0 <= index < self.num_bindings:
            raise unknown_name("tensor", key, self._names)
        return self._tensors[self._names[index % self.num_io_tensors]]

    @functools.cached_property
    def _output_shapes(self) -> dict[str, Dims]:
        context = IExecutionContext(self)
        return {info.name: context.get_tensor_shape(info.name) for info in self._engine.outputs}


def _reports_failure(
    method: Callable[Concatenate["IExecutionContext", Arguments], None],
) -> Callable[Concatenate["IExecutionContext", Arguments], bool]:
    """As in TensorRT, a failure goes to the logger, and the call returns False."""

    def call(self: "IExecutionContext", /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> bool:
        try:
            with self._lock:
                method(self, *arguments, **keywords)
        except Error as error:
            self.engine._logger.log(Severity.ERROR, str(error))
            return False
        return True

    return functools.update_wrapper(call, method)


class IExecutionContext(Scoped):
    def __init__(self, engine: ICudaEngine) -> None:
        self.engine = engine
        self.active_optimization_profile = 0
        self._lock = threading.RLock()
        self._native = Context(engine._engine)._native
        self._addresses: dict[str, int] = {}
        self._allocators: dict[str, IOutputAllocator] = {}
        self._shapes: dict[str, Dims] = {}
        for name in engine._inputs:
            if -1 not in (shape := engine.get_tensor_shape(name)):
                self.set_input_shape(name, shape)

    @_reports_failure
    def set_optimization_profile_async(self, profile_index: int, stream_handle: int) -> None:
        if not 0 <= profile_index < self.engine.num_optimization_profiles:
            raise Error(f"there is no profile {profile_index}")
        self.active_optimization_profile = profile_index

    @_reports_failure
    def set_input_shape(self, name: int | str, shape: Sequence[int]) -> None:
        name, shape = self.engine._info(name).name, Dims(shape)
        if name not in self.engine._inputs:
            raise unknown_name("input", name, self.engine._inputs)
        low, _, high = self.engine.get_tensor_profile_shape(name, self.active_optimization_profile)
        if not shape_fits(shape, low, high):
            raise Error(
                f'the shape {list(shape)} of input "{name}" is outside profile {self.active_optimization_profile}, '
                f"which takes {list(low)} to {list(high)}"
            )
        self._native.set_shape(name, shape)
        self._shapes[name] = shape

    def set_binding_shape(self, binding: int, shape: Sequence[int]) -> bool:
        return self.set_input_shape(binding, shape)

    def get_tensor_shape(self, name: int | str) -> Dims:
        info = self.engine._info(name)
        if info.name in self.engine._inputs:
            return self._shapes.get(info.name) or self.engine.get_tensor_shape(name)
        with self._lock:
            return Dims(info.shape if self.infer_shapes() else self._native.get_shape(info.name, len(info.shape)))

    get_binding_shape = get_tensor_shape

    def infer_shapes(self) -> list[str]:
        """The inputs whose shapes are still to be set."""
        return [name for name in self.engine._inputs if name not in self._shapes]

    @property
    def all_binding_shapes_specified(self) -> bool:
        return not self.infer_shapes()

    all_shape_inputs_specified = True

    @_reports_failure
    def set_tensor_address(self, name: str, memory: int) -> None:
        self._addresses[self.engine._info(name).name] = int(memory)

    def get_tensor_address(self, name: str) -> int:
        return self._addresses.get(name, 0)

    @_reports_failure
    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator) -> None:
        self._allocators[self.engine._info(name).name] = output_allocator

    @_reports_failure
    def execute_async_v3(self, stream_handle: int) -> None:
        self._execute(int(stream_handle), wait=False)

    @_reports_failure
    def execute_async_v2(self, bindings: Sequence[int], stream_handle: int, input_consumed: Any = None) -> None:
        if input_consumed is not None:
            raise Error("Kiln records no input_consumed event; record one on the stream after this call")
        self._take_bindings(bindings)
        self._execute(int(stream_handle), wait=False)

    @_reports_failure
    def execute_v2(self, bindings: Sequence[int]) -> None:
        self._take_bindings(bindings)
        self._execute(0, wait=True)

    def _take_bindings(self, bindings: Sequence[int]) -> None:
        if self.engine._unseen_int64:
            names, self.engine._unseen_int64 = ", ".join(self.engine._unseen_int64), []
            message = f"the buffers of {names} must hold int64, as in TensorRT 10; earlier versions took int32"
            self.engine._logger.log(Severity.WARNING, message)
        count = self.engine.num_io_tensors
        if len(bindings) < count:
            raise Error(f"the engine has {count} bindings, but {len(bindings)} were given")
        first = self.active_optimization_profile * count if len(bindings) == self.engine.num_bindings else 0
        self._addresses = {name: int(address or 0) for name, address in zip(self.engine._names, bindings[first:])}

    def _buffer(self, info: TensorInfo, shape: Dims, stream: int) -> tuple[int, int]:
        """The address, and as many of the tensor's bytes as its allocation holds: the library refuses too few."""
        size, address = math.prod(shape) * info.dtype.itemsize, self.get_tensor_address(info.name)
        if allocator := self._allocators.get(info.name):
            address = int(allocator.reallocate_output_async(info.name, address, size, OUTPUT_ALIGNMENT, stream) or 0)
            allocator.notify_shape(info.name, shape)
        if size and not address:
            raise Error(f'"{info.name}" has no address')
        try:
            return address, size and min(size, self.engine._engine._native.extent(address))
        except Error as error:
            raise Error(f'the address of "{info.name}" cannot be used: {error}', error.code) from None

    def _execute(self, stream: int, wait: bool) -> None:
        if unset := self.infer_shapes():
            raise Error(f'input "{unset[0]}" has dynamic sizes, and its shape has not been set')
        found_by_running = []
        for info in self.engine._tensors.values():
            # Without an input to bind, the library would give the last run's sizes.
            if -1 in (shape := self.get_tensor_shape(info.name) if self.engine._inputs else Dims(info.shape)):
                found_by_running.append(info)
            else:
                self._native.bind(info.name, *self._buffer(info, shape, stream), True)
        if wait:
            self._native.run()
        else:
            self._native.enqueue(stream)
        if found_by_running and not wait:
            self._native.synchronize()
        for info in found_by_running:
            self._native.read(info.name, *self._buffer(info, self.get_tensor_shape(info.name), stream), True)


class Runtime(Scoped):
    def __init__(self, logger: ILogger) -> None:
        self.logger = logger

    def deserialize_cuda_engine(self, serialized_engine: bytes) -> ICudaEngine | None:
        try:
            engine = Engine(native_options(library_log(self.logger), {}, {}).open(memoryview(serialized_engine), True))
        except Error as error:
            self.logger.log(Severity.ERROR, str(error))
            return None
        return ICudaEngine(engine, self.logger)
