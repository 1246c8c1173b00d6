"""The runtime, and an engine by both the named API and version 8's bindings."""

import io
import opcode
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from .._native import TensorRTObject
from . import _enums as enums
from ._callbacks import ILogger, IStreamReader, IStreamReaderV2
from ._config import BOUNDS
from ._context import IExecutionContext
from ._enums import DataType, ExecutionContextAllocationStrategy, LayerInformationFormat, TensorIOMode
from ._object import Fixed, Flags, Object, Property, library_log, or_none, refusal
from ._plugins import IPluginRegistry
from ._types import Dims, IHostMemory

STREAM_PIECE = 1 << 24


class IRuntimeConfig(Object):
    _strategy = ExecutionContextAllocationStrategy.STATIC

    def get_execution_context_allocation_strategy(self) -> ExecutionContextAllocationStrategy:
        return self._strategy

    def set_execution_context_allocation_strategy(
        self, strategy: ExecutionContextAllocationStrategy = _strategy
    ) -> None:
        self._strategy = strategy


class ISerializationConfig(Object, Flags):
    flags = 0


class EngineInspector(Object):
    execution_context: IExecutionContext | None = None
    error_recorder = Fixed(None)

    def __init__(self, engine: "ICudaEngine") -> None:
        self._handle = engine._handle.create_inspector()

    def get_layer_information(self, layer_index: int, format: LayerInformationFormat) -> str:
        name = "layer_information" if format == LayerInformationFormat.JSON else "layer_line"
        return str(self._handle.get(name, None, layer_index))

    def get_engine_information(self, format: LayerInformationFormat) -> str:
        return str(self._handle.get("engine_information", None, int(format)))


class ICudaEngine(Object):
    name = Property(str)
    num_io_tensors, num_optimization_profiles, num_layers = Property(int), Property(int), Property(int)
    device_memory_size, device_memory_size_v2 = Property(int), Property(int, "device_memory_size")
    has_implicit_batch_dimension, max_batch_size = Property(bool), Property(int)
    profiling_verbosity, tactic_sources = Property(enums.ProfilingVerbosity), Property(int)
    hardware_compatibility_level = Property(enums.HardwareCompatibilityLevel)
    engine_capability = Fixed(enums.EngineCapability.STANDARD)
    refittable, num_aux_streams, error_recorder = Property(bool), Fixed(0), Fixed(None)
    # All the weights stay on the device.
    streamable_weights_size, minimum_weight_streaming_budget = Fixed(0), Fixed(0)
    weight_streaming_budget, weight_streaming_budget_v2 = Fixed(0), Fixed(0)
    weight_streaming_scratch_memory_size = Fixed(0)
    _num_bindings = Property(int, "num_bindings")

    def __init__(self, handle: TensorRTObject, logger: ILogger) -> None:
        self._handle, self._logger = handle, logger

    def __getattr__(self, name: str) -> Any:
        # Programs for version 8 read num_bindings. Those for both versions test for it with hasattr, and must not find
        # it, or they would leave their faster path. Only a plain `engine.num_bindings` comes from LOAD_ATTR.
        caller = sys._getframe(1)
        if name == "num_bindings" and caller.f_code.co_code[caller.f_lasti] == opcode.opmap["LOAD_ATTR"]:
            return self._num_bindings
        raise self._lacks(name)

    def create_execution_context(self, strategy: object = None, *, runtime_config: object = None) -> IExecutionContext:
        """With any strategy, a context allocates its memory at its first run, unless it has been given some."""
        return IExecutionContext(self)

    create_execution_context_without_device_memory = create_execution_context

    def create_runtime_config(self) -> IRuntimeConfig:
        return IRuntimeConfig()

    def create_engine_inspector(self) -> EngineInspector:
        return EngineInspector(self)

    def get_device_memory_size_for_profile(self, profile_index: int) -> int:
        return self.device_memory_size

    get_device_memory_size_for_profile_v2 = get_device_memory_size_for_profile

    def get_weight_streaming_automatic_budget(self) -> int:
        return 0

    def serialize(self) -> IHostMemory:
        file = io.BytesIO()
        self._handle.serialize(file.write)
        return IHostMemory(file.getbuffer())

    def create_serialization_config(self) -> ISerializationConfig:
        return ISerializationConfig()

    @or_none
    def serialize_with_config(self, config: ISerializationConfig) -> IHostMemory:
        if config.get_flag(enums.SerializationFlag.EXCLUDE_WEIGHTS):
            raise refusal("SerializationFlag.EXCLUDE_WEIGHTS", "an engine holds its weights")
        return self.serialize()

    # ---- Tensors, by name or by the index of a binding ----

    def __len__(self) -> int:
        return self.num_io_tensors

    def __iter__(self) -> Iterator[str]:
        return map(self.get_tensor_name, range(len(self)))

    def __getitem__(self, key: int | str) -> int | str:
        return self.get_binding_index(key) if isinstance(key, str) else self.get_tensor_name(range(len(self))[key])

    def get_tensor_name(self, index: int) -> str:
        name: str = self._handle.get("tensor_name", None, index)
        return name

    def _name(self, tensor: int | str) -> str:
        return tensor if isinstance(tensor, str) else self.get_tensor_name(tensor)

    def _get(self, what: str, tensor: int | str, profile_index: int = 0) -> Any:
        return self._handle.get(what, self._name(tensor), profile_index)

    def get_tensor_mode(self, name: int | str) -> TensorIOMode:
        return TensorIOMode(self._get("tensor_mode", name))

    def get_tensor_dtype(self, name: int | str) -> DataType:
        return DataType(self._get("tensor_dtype", name))

    def get_tensor_shape(self, name: int | str) -> Dims:
        return Dims(self._get("tensor_shape", name))

    def get_tensor_location(self, name: int | str) -> enums.TensorLocation:
        return enums.TensorLocation(self._get("tensor_location", name))

    def is_shape_inference_io(self, name: int | str) -> bool:
        return bool(self._get("is_shape_inference_io", name))

    def is_debug_tensor(self, name: str) -> bool:
        return False

    def get_tensor_profile_shape(self, name: int | str, profile_index: int) -> list[Dims]:
        return [Dims(self._get(f"{bound}_shape", name, profile_index)) for bound in BOUNDS]

    def get_tensor_profile_values(self, name: int | str, profile_index: int) -> list[list[int]]:
        return [list(self._get(f"{bound}_values", name, profile_index) or ()) for bound in BOUNDS]

    def get_tensor_format(self, name: int | str, profile_index: int = 0) -> enums.TensorFormat:
        return enums.TensorFormat.LINEAR

    def get_tensor_format_desc(self, name: int | str, profile_index: int = 0) -> str:
        return str(self._get("tensor_format_desc", name))

    def get_tensor_bytes_per_component(self, name: int | str, profile_index: int = 0) -> int:
        return int(self._get("tensor_bytes_per_component", name))

    def get_tensor_components_per_element(self, name: int | str, profile_index: int = 0) -> int:
        return 1

    def get_tensor_vectorized_dim(self, name: int | str, profile_index: int = 0) -> int:
        return -1

    # ---- Version 8's bindings, which repeat the tensors once for each profile ----

    get_binding_dtype, get_binding_shape, get_location = get_tensor_dtype, get_tensor_shape, get_tensor_location
    get_binding_format, get_binding_format_desc = get_tensor_format, get_tensor_format_desc
    get_binding_bytes_per_component = get_tensor_bytes_per_component
    get_binding_components_per_element = get_tensor_components_per_element
    get_binding_vectorized_dim, is_shape_binding = get_tensor_vectorized_dim, is_shape_inference_io

    def get_binding_name(self, index: int) -> str:
        name: str = self._handle.get("binding_name", None, index)
        return name

    def get_binding_index(self, name: str) -> int:
        return int(self._handle.get("binding_index", name))

    def binding_is_input(self, binding: int | str) -> bool:
        return self.get_tensor_mode(binding) == TensorIOMode.INPUT

    def is_execution_binding(self, binding: int | str) -> bool:
        return not self.is_shape_binding(binding)

    def get_profile_shape(self, profile_index: int, binding: int | str) -> list[Dims]:
        return self.get_tensor_profile_shape(binding, profile_index)

    def get_profile_shape_input(self, profile_index: int, binding: int | str) -> list[list[int]]:
        return self.get_tensor_profile_values(binding, profile_index)


def _read_all(reader: IStreamReader | IStreamReaderV2) -> bytearray:
    data = bytearray()
    while piece := reader.read(STREAM_PIECE, 0) if isinstance(reader, IStreamReaderV2) else reader.read(STREAM_PIECE):
        data += piece
    return data


class Runtime(Object):
    num_DLA_cores, DLA_core = Fixed(0), Fixed(-1, 0)
    error_recorder, gpu_allocator = Fixed(None), Fixed(None)
    max_threads = 0  # all
    # These are about the lean runtime that TensorRT may put in an engine.
    engine_host_code_allowed = False
    tempfile_control_flags = 1 << enums.TempfileControlFlag.ALLOW_IN_MEMORY_FILES
    temporary_directory: str | None = None

    def __init__(self, logger: ILogger) -> None:
        self._logger = logger

    @property
    def logger(self) -> ILogger:
        return self._logger

    def get_plugin_registry(self) -> IPluginRegistry:
        return IPluginRegistry()

    def load_runtime(self, path: str) -> NoReturn:
        raise refusal("load_runtime", "it needs none, since it opens the engines of its earlier versions")

    @or_none
    def deserialize_cuda_engine(self, serialized_engine: Any) -> ICudaEngine:
        is_stream = isinstance(serialized_engine, IStreamReader | IStreamReaderV2)
        data = _read_all(serialized_engine) if is_stream else serialized_engine
        return ICudaEngine(TensorRTObject.deserialize(library_log(self._logger), self.max_threads, data), self._logger)
