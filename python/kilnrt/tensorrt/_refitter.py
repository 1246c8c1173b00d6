"""The refitter, which gives an engine new weights."""

from typing import Any

from ._callbacks import ILogger
from ._engine import ICudaEngine
from ._enums import DataType, TensorLocation, WeightsRole
from ._object import Fixed, Object, Property, or_false, refusal
from ._types import Weights


class Refitter(Object):
    """Weights are kept by reference, and read by each refit. Any of them may change alone, so none is ever missing."""

    max_threads, weights_validation = Property(int), Property(bool)
    error_recorder = Fixed(None)

    def __init__(self, engine: ICudaEngine, logger: ILogger) -> None:
        self._handle, self._logger = engine._handle.create_refitter(), logger
        self._kept: dict[tuple[str, str, int], Weights] = {}

    @property
    def logger(self) -> ILogger:
        return self._logger

    def _set(self, what: str, name: str, index: int, value: Any) -> None:
        weights = value if isinstance(value, Weights) else Weights(value)
        self._handle.set_weights(what, int(weights.dtype), weights._address, weights.size, name, index)
        self._kept[what, name, index] = weights

    @or_false
    def set_named_weights(self, name: str, weights: Any, location: TensorLocation = TensorLocation.HOST) -> None:
        self._set("named_weights", name, int(location), weights)

    @or_false
    def set_weights(self, layer_name: str, role: WeightsRole, weights: Any) -> None:
        self._set("layer_weights", layer_name, int(role), weights)

    def unset_named_weights(self, weights_name: str) -> bool:
        was_set = self._handle.get("named_weights", weights_name) is not None
        if was_set:
            self._handle.set("named_weights", None, weights_name)
        return was_set

    def _get(self, what: str, name: str) -> Weights:
        dtype, address, count = self._handle.get(what, name) or (DataType.FLOAT, 0, 0)
        return Weights(DataType(dtype), address, count)

    def get_named_weights(self, weights_name: str) -> Weights:
        """Those that were set; or none."""
        found = self._get("named_weights", weights_name)
        return next((own for own in self._kept.values() if own._address == found._address), found)

    def get_weights_prototype(self, weights_name: str) -> Weights:
        """Only a type and a count."""
        return self._get("weights_prototype", weights_name)

    def get_weights_location(self, weights_name: str) -> TensorLocation:
        return TensorLocation(self._handle.get("weights_location", weights_name))

    def _list(self, what: str, count: str) -> list[Any]:
        return [self._handle.get(what, None, index) for index in range(self._handle.get(count))]

    def get_all_weights(self) -> list[str]:
        return self._list("weights_name", "num_weights")

    def get_all(self) -> tuple[list[str], list[WeightsRole]]:
        return self._list("role_layer", "num_roles"), [WeightsRole(role) for role in self._list("role", "num_roles")]

    def get_missing_weights(self) -> list[str]:
        return []

    get_tensors_with_dynamic_range = get_missing_weights

    def get_missing(self) -> tuple[list[str], list[WeightsRole]]:
        return [], []

    @or_false
    def set_dynamic_range(self, tensor_name: str, range: Any) -> None:
        raise refusal("a refitter's set_dynamic_range", "build the engine again")

    @or_false
    def refit_cuda_engine_async(self, stream_handle: int) -> None:
        """It waits for the stream, and is done when it returns."""
        self._handle.refit(int(stream_handle))

    def refit_cuda_engine(self) -> bool:
        return self.refit_cuda_engine_async(0)
