"""An execution context."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ._callbacks import IDebugListener, IOutputAllocator, IProfiler
from ._enums import ProfilingVerbosity
from ._network import NO_DEBUG_TENSORS
from ._object import Fixed, Object, Property, addresses, or_false, refusal
from ._types import Dims

if TYPE_CHECKING:
    from ._engine import ICudaEngine


class _Allocation:
    """A program's output allocator, as the library calls it."""

    def __init__(self, allocator: IOutputAllocator) -> None:
        self.allocator = allocator

    def reallocate_output_async(self, *arguments: Any) -> int:
        return addresses([self.allocator.reallocate_output_async(*arguments)])[0]

    def notify_shape(self, tensor_name: str, shape: Sequence[int]) -> None:
        self.allocator.notify_shape(tensor_name, Dims(shape))


class IExecutionContext(Object):
    name = Property(str)
    active_optimization_profile = Property(int)
    debug_sync = Property(bool)
    profiler: IProfiler | None = None
    enqueue_emits_profile = True
    error_recorder, temporary_allocator, unfused_tensors_debug_state = Fixed(None), Fixed(None), Fixed(False, True)
    nvtx_verbosity, persistent_cache_limit = ProfilingVerbosity.LAYER_NAMES_ONLY, 0

    def __init__(self, engine: "ICudaEngine") -> None:
        self._engine, self._handle, self._logger = engine, engine._handle.create_context(), engine._logger
        self._allocations: dict[str, _Allocation] = {}
        self._debug_listener: IDebugListener | None = None

    @property
    def engine(self) -> "ICudaEngine":
        return self._engine

    # ---- Shapes ----

    @or_false
    def set_optimization_profile_async(self, profile_index: int, stream_handle: int) -> None:
        self.active_optimization_profile = profile_index

    @or_false
    def set_input_shape(self, name: int | str, shape: Iterable[int]) -> None:
        self._handle.set("tensor_shape", tuple(shape), self._engine._name(name))

    def set_binding_shape(self, binding: int, shape: Iterable[int]) -> bool:
        return self.set_input_shape(binding, shape)

    def get_tensor_shape(self, name: int | str) -> Dims:
        return Dims(self._handle.get("tensor_shape", self._engine._name(name)))

    def get_tensor_strides(self, name: int | str) -> Dims:
        return Dims(self._handle.get("tensor_strides", self._engine._name(name)))

    get_binding_shape, get_strides = get_tensor_shape, get_tensor_strides

    def get_max_output_size(self, name: str) -> int:
        return int(self._handle.get("max_output_size", name))

    def infer_shapes(self) -> list[str]:
        """The inputs whose shapes are still to be set."""
        names = (self._handle.get("unset_input", None, index) for index in itertools.count())
        return list(itertools.takewhile(lambda name: name is not None, names))

    @property
    def all_binding_shapes_specified(self) -> bool:
        return not self.infer_shapes()

    all_shape_inputs_specified = Fixed(True)

    # ---- Memory ----

    @or_false
    def set_tensor_address(self, name: str, memory: int) -> None:
        self._handle.set("tensor_address", int(memory), name)

    def get_tensor_address(self, name: str) -> int:
        return int(self._handle.get("tensor_address", name) or 0)

    @or_false
    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator | None) -> None:
        allocation = None if output_allocator is None else _Allocation(output_allocator)
        self._handle.set_allocator(name, allocation)
        self._allocations.pop(name, None)
        if allocation:
            self._allocations[name] = allocation

    def get_output_allocator(self, name: str) -> IOutputAllocator | None:
        return self._allocations[name].allocator if name in self._allocations else None

    def set_device_memory(self, memory: int, size: int) -> None:
        self._handle.set("device_memory_size", int(size))
        self._handle.set("device_memory", int(memory))

    device_memory = property(fset=lambda self, memory: self.set_device_memory(memory, self.engine.device_memory_size))

    def update_device_memory_size_for_shapes(self) -> int:
        return self._engine.device_memory_size

    # ---- Running ----

    @or_false
    def set_input_consumed_event(self, event: Any) -> None:
        self._handle.set("input_consumed_event", addresses([event])[0])

    def get_input_consumed_event(self) -> int:
        return int(self._handle.get("input_consumed_event") or 0)

    def set_aux_streams(self, aux_streams: Iterable[int]) -> None:
        """An engine has no use for any."""

    @or_false
    def execute_async_v3(self, stream_handle: int) -> None:
        self._execute(None, 0, stream_handle)

    @or_false
    def execute_v2(self, bindings: Iterable[int]) -> None:
        self._execute(addresses(bindings), 0, None)

    def execute_async_v2(self, bindings: Iterable[int], stream_handle: int, input_consumed: Any = None) -> bool:
        return self.execute_async(0, bindings, stream_handle, input_consumed)

    @or_false
    def execute(self, batch_size: int = 1, bindings: Iterable[int] = ()) -> None:
        self._execute(addresses(bindings), batch_size, None)

    @or_false
    def execute_async(
        self, batch_size: int = 1, bindings: Iterable[int] = (), stream_handle: int = 0, input_consumed: Any = None
    ) -> None:
        self._handle.set("input_consumed_event", addresses([input_consumed])[0])
        try:
            self._execute(addresses(bindings), batch_size, stream_handle)
        finally:
            self._handle.set("input_consumed_event", 0)

    def _execute(self, bindings: tuple[int, ...] | None, batch_size: int, stream: int | None) -> None:
        """Without a stream, it waits."""
        self._handle.execute(bindings, batch_size, 0 if stream is None else int(stream), stream is None)
        if self.profiler is not None and (stream is None or self.enqueue_emits_profile):
            self._handle.profile(self.profiler)

    @or_false
    def report_to_profiler(self) -> None:
        if self.profiler is not None:
            self._handle.profile(self.profiler)

    # ---- No tensor can be marked for debugging, so a listener hears of none. ----

    def set_debug_listener(self, listener: IDebugListener | None) -> bool:
        self._debug_listener = listener
        return True

    def get_debug_listener(self) -> IDebugListener | None:
        return self._debug_listener

    def set_all_tensors_debug_state(self, flag: bool) -> bool:
        return True

    @or_false
    def set_tensor_debug_state(self, name: str, flag: bool) -> None:
        raise refusal("set_tensor_debug_state", NO_DEBUG_TENSORS)

    def get_debug_state(self, name: str) -> bool:
        return False
