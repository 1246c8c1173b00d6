"""The builder's configuration, with its profiles and timing cache. The build refuses what Kiln cannot obey."""

from collections.abc import Iterable, Sequence
from typing import Any

from .._native import TensorRTObject
from . import _enums as enums
from ._callbacks import IAlgorithmSelector, IInt8Calibrator, ILogger, IProgressMonitor
from ._enums import DeviceType, MemoryPoolType
from ._layers import ILayer
from ._object import Fixed, Flags, Object, Property, or_false
from ._types import Dims, IHostMemory

BOUNDS = ("min", "opt", "max")


class IOptimizationProfile(Object):
    extra_memory_target = Property(float)

    def __init__(self) -> None:
        self._handle = TensorRTObject.create_profile()

    def set_shape(self, input: str, min: Iterable[int], opt: Iterable[int], max: Iterable[int]) -> None:
        self._set("shape", input, (min, opt, max))

    def get_shape(self, input: str) -> list[Dims]:
        return self._get("shape", input)

    def set_shape_input(self, input: str, min: Iterable[int], opt: Iterable[int], max: Iterable[int]) -> None:
        self._set("values", input, (min, opt, max))

    def get_shape_input(self, input: str) -> list[list[int]]:
        return [list(values) for values in self._get("values", input)]

    def __bool__(self) -> bool:
        return bool(self._handle.get("is_valid"))

    def _set(self, what: str, input: str, bounds: Sequence[Iterable[int]]) -> None:
        for bound, sizes in zip(BOUNDS, bounds):
            self._handle.set(f"{bound}_{what}", tuple(Dims(sizes)), input)

    def _get(self, what: str, input: str) -> list[Dims]:
        bounds = [self._handle.get(f"{bound}_{what}", input) for bound in BOUNDS]
        return [] if None in bounds else [Dims(sizes) for sizes in bounds]


class ITimingCache(Object):
    """Always empty: Kiln keeps its timings in its own cache on disk."""

    def serialize(self) -> IHostMemory:
        return IHostMemory()

    def combine(self, input_cache: "ITimingCache", ignore_mismatch: bool) -> bool:
        return True

    def reset(self) -> bool:
        return True

    def queryKeys(self) -> list[Any]:
        return []


class IBuilderConfig(Object, Flags):
    flags, quantization_flags, num_optimization_profiles = Property(int), Property(int), Property(int)
    default_device_type, DLA_core = Property(DeviceType), Property(int)
    engine_capability = Property(enums.EngineCapability)
    runtime_platform = Property(enums.RuntimePlatform)
    hardware_compatibility_level = Property(enums.HardwareCompatibilityLevel)
    profiling_verbosity = Property(enums.ProfilingVerbosity)
    tiling_optimization_level = Property(enums.TilingOptimizationLevel)
    builder_optimization_level, avg_timing_iterations, min_timing_iterations = (
        Property(int),
        Property(int),
        Property(int),
    )
    max_aux_streams, max_num_tactics, l2_limit_for_tiling = Property(int), Property(int), Property(int)
    int8_calibrator: IInt8Calibrator | None = None
    progress_monitor: IProgressMonitor | None = None
    algorithm_selector: IAlgorithmSelector | None = None
    plugins_to_serialize: Fixed[Sequence[str]] = Fixed([], ())
    remote_auto_tuning_config = Fixed("")
    profile_stream = 0

    def __init__(self, logger: ILogger) -> None:
        self._handle, self._logger = TensorRTObject.create_config(), logger
        self._calibration_profile: IOptimizationProfile | None = None
        self._device_types: dict[ILayer, DeviceType] = {}
        self._timing_cache = ITimingCache()

    def reset(self) -> None:
        fresh = IBuilderConfig(self._logger)
        self.__dict__ = vars(fresh)

    def get_quantization_flag(self, flag: enums.QuantizationFlag) -> bool:
        return bool(self.quantization_flags & 1 << flag)

    def set_quantization_flag(self, flag: enums.QuantizationFlag) -> None:
        self.quantization_flags |= 1 << flag

    def clear_quantization_flag(self, flag: enums.QuantizationFlag) -> None:
        self.quantization_flags &= ~(1 << flag)

    def get_preview_feature(self, feature: enums.PreviewFeature) -> bool:
        return bool(self._handle.get("preview_feature", None, int(feature)))

    def set_preview_feature(self, feature: enums.PreviewFeature, enable: bool) -> None:
        self._handle.set("preview_feature", bool(enable), None, int(feature))

    def get_tactic_sources(self) -> int:
        return int(self._handle.get("tactic_sources"))

    @or_false
    def set_tactic_sources(self, tactic_sources: int) -> None:
        self._handle.set("tactic_sources", tactic_sources)

    # ---- Memory ----

    def get_memory_pool_limit(self, pool: MemoryPoolType) -> int:
        return int(self._handle.get("memory_pool_limit", None, int(pool)))

    def set_memory_pool_limit(self, pool: MemoryPoolType, pool_size: int) -> None:
        self._handle.set("memory_pool_limit", int(pool_size), None, int(pool))

    @property
    def max_workspace_size(self) -> int:
        return self.get_memory_pool_limit(MemoryPoolType.WORKSPACE)

    @max_workspace_size.setter
    def max_workspace_size(self, size: int) -> None:
        self.set_memory_pool_limit(MemoryPoolType.WORKSPACE, size)

    # ---- Profiles ----

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        index = self.num_optimization_profiles
        self._handle.set("profile", profile._handle, None, index)
        return index

    def get_calibration_profile(self) -> IOptimizationProfile | None:
        return self._calibration_profile

    @or_false
    def set_calibration_profile(self, profile: IOptimizationProfile) -> None:
        self._handle.set("calibration_profile", profile._handle)
        self._calibration_profile = profile

    # ---- Devices ----

    def can_run_on_DLA(self, layer: ILayer) -> bool:
        return False

    def get_device_type(self, layer: ILayer) -> DeviceType:
        return self._device_types.get(layer, self.default_device_type)

    def set_device_type(self, layer: ILayer, device_type: DeviceType) -> None:
        self._device_types[layer] = DeviceType(device_type)

    def is_device_type_set(self, layer: ILayer) -> bool:
        return layer in self._device_types

    def reset_device_type(self, layer: ILayer) -> None:
        self._device_types.pop(layer, None)

    # ---- The timing cache ----

    def create_timing_cache(self, serialized_timing_cache: bytes) -> ITimingCache:
        return ITimingCache()

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool) -> bool:
        self._timing_cache = cache
        return True

    def get_timing_cache(self) -> ITimingCache:
        return self._timing_cache

    def _unsupported(self) -> str | None:
        """A setting that only this class holds, and that the build must refuse."""
        if self.algorithm_selector is not None:
            return "algorithm_selector"
        has_dla = DeviceType.DLA in self._device_types.values()
        return "DeviceType.DLA" if has_dla and not self.get_flag(enums.BuilderFlag.GPU_FALLBACK) else None
