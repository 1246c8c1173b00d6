"""The builder."""

import os

from .._errors import Error
from ._callbacks import IInt8Calibrator, ILogger, IProgressMonitor, IStreamWriter
from ._config import IBuilderConfig, IOptimizationProfile
from ._engine import ICudaEngine
from ._enums import BuilderFlag
from ._network import INetworkDefinition
from ._object import Fixed, Object, addresses, or_false, or_none
from ._plugins import IPluginRegistry
from ._types import IHostMemory


class _Calibration:
    """A program's calibrator, as the library calls it."""

    def __init__(self, calibrator: IInt8Calibrator) -> None:
        self._calibrator = calibrator
        self._cache: bytes | None = None

    def arguments(self) -> tuple[object, int, float, int]:
        quantile = getattr(self._calibrator, "get_quantile", float)()
        return self, int(self._calibrator.get_algorithm()), quantile, self._calibrator.get_batch_size() or 1

    def get_batch(self, names: tuple[str, ...]) -> tuple[int, ...] | None:
        batch = self._calibrator.get_batch(list(names))
        if batch is None or len(batch) == 0:
            return None
        if len(batch) != len(names):
            raise Error(f"get_batch gave {len(batch)} addresses for {len(names)} inputs")
        return addresses(batch)

    def read_cache(self) -> bytes | None:
        cache = self._calibrator.read_calibration_cache()
        self._cache = None if cache is None else (cache.encode() if isinstance(cache, str) else bytes(cache)) or None
        return self._cache

    def write_cache(self, cache: bytes) -> None:
        self._calibrator.write_calibration_cache(IHostMemory(cache))  # some programs take it for a memoryview


class _Monitor(IProgressMonitor):
    """Only False cancels, so a program's `step_complete` that returns nothing does not."""

    def __init__(self, monitor: IProgressMonitor) -> None:
        self._monitor = monitor
        vars(self).update(phase_start=monitor.phase_start, phase_finish=monitor.phase_finish)

    def step_complete(self, phase_name: str, step: int) -> bool:
        return self._monitor.step_complete(phase_name, step) is not False


class Builder(Object):
    # A type that a GPU lacks is widened.
    platform_has_fast_fp16 = platform_has_fast_int8 = platform_has_tf32 = Fixed(True)
    num_DLA_cores, max_DLA_batch_size = Fixed(0), Fixed(0)
    error_recorder, gpu_allocator = Fixed(None), Fixed(None)
    max_threads = len(os.sched_getaffinity(0))
    # Version 7 kept these here.
    max_batch_size = 1
    max_workspace_size = 0
    fp16_mode = int8_mode = strict_type_constraints = False
    int8_calibrator: IInt8Calibrator | None = None

    def __init__(self, logger: ILogger) -> None:
        self._logger = logger

    @property
    def logger(self) -> ILogger:
        return self._logger

    def reset(self) -> None:
        self.__dict__ = {"_logger": self._logger}

    def get_plugin_registry(self) -> IPluginRegistry:
        return IPluginRegistry()

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return INetworkDefinition(self, flags)

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig(self._logger)

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    @or_none
    def build_engine(self, network: INetworkDefinition, config: IBuilderConfig) -> ICudaEngine:
        return self._build(network, config)

    build_engine_with_config = build_engine

    @or_none
    def build_serialized_network(self, network: INetworkDefinition, config: IBuilderConfig) -> IHostMemory:
        return self._build(network, config).serialize()

    @or_false
    def build_serialized_network_to_stream(
        self, network: INetworkDefinition, config: IBuilderConfig, writer: IStreamWriter
    ) -> None:
        def write(piece: memoryview) -> None:
            if writer.write(bytes(piece)) != len(piece):
                raise Error("the stream writer did not take all of the engine")

        self._build(network, config)._handle.serialize(write)

    @or_false
    def is_network_supported(self, network: INetworkDefinition, config: IBuilderConfig) -> None:
        for index in range(network.num_outputs):
            network.get_output(index)._handle.get("shape")

    def build_cuda_engine(self, network: INetworkDefinition) -> ICudaEngine | None:
        config = self.create_builder_config()
        config.flags = (
            self.fp16_mode << int(BuilderFlag.FP16)
            | self.int8_mode << int(BuilderFlag.INT8)
            | self.strict_type_constraints << int(BuilderFlag.STRICT_TYPES)
        )
        config.int8_calibrator = self.int8_calibrator
        if self.max_workspace_size:
            config.max_workspace_size = self.max_workspace_size
        return self.build_engine(network, config)

    def _build(self, network: INetworkDefinition, config: IBuilderConfig) -> ICudaEngine:
        for name in ("max_batch_size", "max_threads"):
            config._handle.set(name, vars(self).get(name, 0))
        config._handle.set("unsupported", config._unsupported())
        monitor = IProgressMonitor() if config.progress_monitor is None else _Monitor(config.progress_monitor)
        calibration = () if config.int8_calibrator is None else _Calibration(config.int8_calibrator).arguments()
        return ICudaEngine(network._handle.build(config._handle, monitor, *calibration), self._logger)
