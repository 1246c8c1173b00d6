"""TensorRT's builder, with its configuration, profiles and calibrators."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from .._build import EMPTY_MODEL, open_interface, prepare
from .._compat.strict import Strict
from .._engine import Engine
from .._errors import Error
from .._options import BuildOptions, Samples, native_options
from ._network import INetworkDefinition
from ._runtime import ICudaEngine, IHostMemory
from ._types import (
    BuilderFlag,
    CalibrationAlgoType,
    DataType,
    Dims,
    ILogger,
    MemoryPoolType,
    ProfilingVerbosity,
    Scoped,
    Severity,
    library_log,
)

# The narrowest first. FP8 only permits what a model's own Q/DQ nodes ask for, which Kiln does in any case.
FLOAT_PRECISIONS = (BuilderFlag.FP16, BuilderFlag.BF16, BuilderFlag.TF32)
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
INT8_STEPS = 127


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

    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.ENTROPY_CALIBRATION_2

    def get_batch(self, names: list[str]) -> Sequence[int] | None:
        return None

    def read_calibration_cache(self) -> bytes | None:
        return None

    def write_calibration_cache(self, cache: bytes) -> None:
        pass


class IInt8MinMaxCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.MINMAX_CALIBRATION


class IInt8LegacyCalibrator(IInt8Calibrator):
    def get_algorithm(self) -> CalibrationAlgoType:
        return CalibrationAlgoType.LEGACY_CALIBRATION


def _calibration_method(calibrator: IInt8Calibrator) -> str:
    match calibrator.get_algorithm():
        case CalibrationAlgoType.MINMAX_CALIBRATION:
            return "minmax"
        case CalibrationAlgoType.LEGACY_CALIBRATION:
            quantile = getattr(calibrator, "get_quantile", None)
            return f"percentile:{100 * quantile()}" if quantile else "percentile"
        case _:
            return "entropy"


def _with_ranges(cache: bytes, ranges: dict[str, float]) -> bytes:
    """A calibration cache, in which these ranges take the place of its own."""
    lines = [line for line in cache.decode("utf-8-sig").splitlines() if line.rpartition(":")[0] not in ranges]
    lines += [f"{name}: {struct.pack('>f', most / INT8_STEPS).hex()}" for name, most in ranges.items()]
    return "".join(f"{line}\n" for line in lines).encode()


class ITimingCache(Scoped):
    """Always empty: Kiln keeps its timings in its own cache on disk."""

    def serialize(self) -> IHostMemory:
        return IHostMemory()

    def combine(self, input_cache: "ITimingCache", ignore_mismatch: bool) -> bool:
        return True


class IBuilderConfig(Scoped, Strict):
    _settings: ClassVar = {
        **dict.fromkeys(["flags", "int8_calibrator", "max_workspace_size"]),
        "default_device_type": 0,
        # These change no result.
        **dict.fromkeys(["builder_optimization_level", "profiling_verbosity", "avg_timing_iterations", "DLA_core"]),
        **dict.fromkeys(
            ["min_timing_iterations", "max_aux_streams", "max_num_tactics", "hardware_compatibility_level"]
        ),
        **dict.fromkeys(["profile_stream", "progress_monitor", "algorithm_selector", "plugins_to_serialize"]),
        **dict.fromkeys(["engine_capability", "quantization_flags", "runtime_platform", "tiling_optimization_level"]),
    }
    _default_only = ("default_device_type",)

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
        allowed = (BuilderFlag.TF32,) if network._strongly_typed else FLOAT_PRECISIONS
        precision = next((flag.name.lower() for flag in allowed if flag in flags), "fp32")
        options: BuildOptions = {
            "workspace": config.max_workspace_size,
            "shapes": [profile._shapes for profile in config._profiles],
            "types": network._changed_types(),
        }
        if flags & CONSTRAINT_FLAGS:
            layers = network._layers or []
            options["layer_precision"] = {
                layer._model_name: LAYER_PRECISIONS[layer.precision]
                for layer in layers
                if layer.precision in LAYER_PRECISIONS
            }
        if BuilderFlag.INT8 not in flags or network._strongly_typed:
            return self._open(network._edited_model(), precision, options)
        options["unquantized_precision"] = precision
        return self._build_int8(network, config, options)

    def _open(
        self, model: str | bytes, precision: str, options: BuildOptions, samples: Samples | None = None
    ) -> Engine:
        native, source = prepare(model, library_log(self.logger), {"precision": precision}, samples, options)
        return Engine(native.open(source, False))

    def _build_int8(self, network: INetworkDefinition, config: IBuilderConfig, options: BuildOptions) -> Engine:
        model, calibrator, ranges = network._edited_model(), config.int8_calibrator, network._dynamic_ranges()
        cache = calibrator.read_calibration_cache() if calibrator is not None else None
        if calibrator is not None and not cache:
            interface = open_interface(model, native_options(library_log(self.logger), {}, {"types": options["types"]}))
            samples = self._samples(
                calibrator, interface, config._calibration_profile or next(iter(config._profiles), None)
            )
            engine = self._open(
                model, "int8", options | {"calibration_method": _calibration_method(calibrator)}, samples
            )
            cache = engine.calibration_cache()
            calibrator.write_calibration_cache(cache)
            if not ranges:
                return engine
        if cache:
            options["calibration_cache"] = cache = cache.encode() if isinstance(cache, str) else bytes(cache)
        if ranges:
            options["calibration_cache"] = _with_ranges(cache or b"TRT-100000-EntropyCalibration2", ranges)
        return self._open(model, "int8", options)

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
