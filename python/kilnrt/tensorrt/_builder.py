"""TensorRT's builder, with its configuration, profiles and calibrators."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._build import open_interface, prepare
from .._engine import Engine
from .._errors import Error
from .._options import BuildOptions, native_options
from ._network import INetworkDefinition
from ._runtime import ICudaEngine, IHostMemory
from ._types import (
    BuilderFlag,
    DataType,
    Dims,
    ILogger,
    MemoryPoolType,
    ProfilingVerbosity,
    Scoped,
    Severity,
    library_log,
)

# The narrowest first.
PRECISIONS = (BuilderFlag.INT8, BuilderFlag.FP8, BuilderFlag.FP16, BuilderFlag.BF16, BuilderFlag.TF32)
CONSTRAINT_FLAGS = {
    BuilderFlag.OBEY_PRECISION_CONSTRAINTS,
    BuilderFlag.PREFER_PRECISION_CONSTRAINTS,
    BuilderFlag.STRICT_TYPES,
}
IGNORED_FLAGS = {BuilderFlag.REFIT, BuilderFlag.SPARSE_WEIGHTS, BuilderFlag.GPU_FALLBACK, BuilderFlag.DEBUG}
LAYER_PRECISIONS = {
    DataType.FLOAT: "fp32",
    DataType.HALF: "fp16",
    DataType.BF16: "bf16",
    DataType.INT8: "int8",
    DataType.FP8: "fp8",
}
# An ONNX model whose one input is its output. Its engine gives access to the device before the real one exists.
EMPTY_MODEL = bytes.fromhex("0808 3a12 5a0b 0a0178 1206 0a04 0801 1200 6203 0a0178 4202 1011")


class IOptimizationProfile:
    def __init__(self) -> None:
        self._shapes: dict[str, list[Dims]] = {}

    def set_shape(self, input: str, min: Sequence[int], opt: Sequence[int], max: Sequence[int]) -> None:
        self._shapes[input] = [Dims(min), Dims(opt), Dims(max)]

    def get_shape(self, input: str) -> list[Dims]:
        return self._shapes.get(input, [])

    def set_shape_input(self, input: str, min: Sequence[int], opt: Sequence[int], max: Sequence[int]) -> None:
        """Kiln needs no bounds on the values of a shape tensor."""


class IInt8Calibrator:
    """A subclass supplies `get_batch`, and may supply the cache's two methods."""

    _method = "entropy"

    def get_batch(self, names: list[str]) -> Sequence[int] | None:
        return None

    def read_calibration_cache(self) -> bytes | None:
        return None

    def write_calibration_cache(self, cache: bytes) -> None:
        pass


class IInt8MinMaxCalibrator(IInt8Calibrator):
    _method = "minmax"


class IInt8LegacyCalibrator(IInt8Calibrator):
    _method = "percentile"


class ITimingCache(Scoped):
    """Always empty: Kiln keeps its timings in its own cache on disk."""

    def serialize(self) -> IHostMemory:
        return IHostMemory()

    def combine(self, input_cache: "ITimingCache", ignore_mismatch: bool) -> bool:
        return True


class IBuilderConfig(Scoped):
    def __init__(self) -> None:
        self.flags = 1 << BuilderFlag.TF32
        self.int8_calibrator: IInt8Calibrator | None = None
        self.max_workspace_size: int | None = None
        self.builder_optimization_level = 3
        self.profiling_verbosity = ProfilingVerbosity.LAYER_NAMES_ONLY
        self._profiles: list[IOptimizationProfile] = []
        self._calibration_profile: IOptimizationProfile | None = None

    def set_flag(self, flag: BuilderFlag) -> None:
        self.flags |= 1 << flag

    def clear_flag(self, flag: BuilderFlag) -> None:
        self.flags &= ~(1 << flag)

    def get_flag(self, flag: BuilderFlag) -> bool:
        return bool(self.flags >> flag & 1)

    def set_memory_pool_limit(self, pool: MemoryPoolType, pool_size: int) -> None:
        if pool == MemoryPoolType.WORKSPACE:
            self.max_workspace_size = pool_size

    def add_optimization_profile(self, profile: IOptimizationProfile) -> int:
        self._profiles.append(profile)
        return len(self._profiles) - 1

    @property
    def num_optimization_profiles(self) -> int:
        return len(self._profiles)

    def set_calibration_profile(self, profile: IOptimizationProfile) -> bool:
        self._calibration_profile = profile
        return True

    def create_timing_cache(self, serialized_timing_cache: bytes) -> ITimingCache:
        return ITimingCache()

    def set_timing_cache(self, cache: ITimingCache, ignore_mismatch: bool) -> bool:
        return True

    def get_timing_cache(self) -> ITimingCache:
        return ITimingCache()


class Builder(Scoped):
    platform_has_fast_fp16 = platform_has_fast_int8 = platform_has_tf32 = True  # one that a GPU lacks is widened
    num_DLA_cores = 0

    def __init__(self, logger: ILogger) -> None:
        self.logger = logger
        # Version 7 kept these here, for build_cuda_engine.
        self.max_batch_size = 1
        self.max_workspace_size: int | None = None
        self.fp16_mode = self.int8_mode = False
        self.int8_calibrator: IInt8Calibrator | None = None

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return INetworkDefinition(flags)

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig()

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    def build_serialized_network(self, network: INetworkDefinition, config: IBuilderConfig) -> IHostMemory | None:
        engine = self.build_engine(network, config)
        return None if engine is None else engine.serialize()

    def build_engine(self, network: INetworkDefinition, config: IBuilderConfig) -> ICudaEngine | None:
        try:
            return ICudaEngine(self._build(network, config), self.logger)
        except Error as error:
            self.logger.log(Severity.ERROR, str(error))
            return None

    build_engine_with_config = build_engine

    def build_cuda_engine(self, network: INetworkDefinition) -> ICudaEngine | None:
        config = IBuilderConfig()
        config.flags = self.fp16_mode << BuilderFlag.FP16 | self.int8_mode << BuilderFlag.INT8
        config.max_workspace_size, config.int8_calibrator = self.max_workspace_size, self.int8_calibrator
        return self.build_engine(network, config)

    def _build(self, network: INetworkDefinition, config: IBuilderConfig) -> Engine:
        flags = {flag for flag in BuilderFlag if config.get_flag(flag)}
        for flag in flags & IGNORED_FLAGS:
            self.logger.log(Severity.WARNING, f"BuilderFlag.{flag.name} has no meaning in Kiln, and is ignored")
        allowed = (BuilderFlag.TF32,) if network._strongly_typed else PRECISIONS
        precision = next((flag.name.lower() for flag in allowed if flag in flags), "fp32")
        options: BuildOptions = {
            "workspace": config.max_workspace_size,
            "shapes": [profile._shapes for profile in config._profiles],
            "types": network._changed_types(),
        }
        if flags & CONSTRAINT_FLAGS:
            layers = network._layers or []
            options["layer_precision"] = {
                layer.name: LAYER_PRECISIONS[layer.precision] for layer in layers if layer.precision in LAYER_PRECISIONS
            }
        model, log, samples = network._edited_model(), library_log(self.logger), None
        calibrator = config.int8_calibrator if precision in ("int8", "fp8") else None
        if calibrator is not None and (cache := calibrator.read_calibration_cache()):
            options["calibration_cache"] = cache.encode() if isinstance(cache, str) else bytes(cache)
        elif calibrator is not None:
            options["calibration_method"] = calibrator._method
            interface = open_interface(model, native_options(log, {}, {"types": options["types"]}))
            profile = config._calibration_profile or next(iter(config._profiles), None)
            samples = self._samples(calibrator, interface, profile)

        native, source = prepare(model, log, {"precision": precision}, samples, options)
        engine = Engine(native.open(source, False))
        if calibrator is not None and samples is not None:
            calibrator.write_calibration_cache(engine.calibration_cache())
        return engine

    def _samples(
        self, calibrator: IInt8Calibrator, interface: Engine, profile: IOptimizationProfile | None
    ) -> Iterator[dict[str, Any]]:
        shapes = {info.name: Dims(info.shape) for info in interface.inputs}
        shapes |= {name: usual for name, (_, usual, _) in (profile._shapes if profile else {}).items()}
        for name, shape in shapes.items():
            if -1 in shape:
                raise Error(f'calibration needs a profile with the shape of input "{name}"')
        memory = native_options(library_log(self.logger), {}, {}).open(memoryview(EMPTY_MODEL), False)
        while addresses := calibrator.get_batch(list(shapes)):
            if len(addresses) != len(interface.inputs):
                raise Error(f"get_batch gave {len(addresses)} addresses for {len(interface.inputs)} inputs")
            sample = {info.name: np.empty(shapes[info.name], info.dtype) for info in interface.inputs}
            for (name, array), address in zip(sample.items(), map(int, addresses)):
                if not address or memory.extent(address) < array.nbytes:
                    raise Error(f'the batch for input "{name}" is smaller than its shape, {list(array.shape)}')
                memory.copy(array.ctypes.data, address, array.nbytes)
            yield sample
