"""Batch inference on Ray Data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import ray.data
from numpy.typing import NDArray

from .._engine import Engine
from .._errors import Error, unknown_name
from .._options import FilePath
from ._replica import open_here, share

Columns = dict[str, NDArray[Any]]


def _dense(values: Any) -> Any:
    """Ray gives a column of lists, as in most Parquet files, as nested arrays of objects."""
    is_nested = isinstance(values, np.ndarray) and values.dtype == object and values.ndim > 0
    return [_dense(row) for row in values] if is_nested else values


def _read_column(batch: Columns, column: str) -> NDArray[Any]:
    if column not in batch:
        raise unknown_name("column", column, batch)
    try:
        return np.asarray(_dense(batch[column]))
    except ValueError:
        raise Error(f'the rows of column "{column}" differ in shape') from None


class Predictor:
    """A callable for `Dataset.map_batches`. It replaces the input columns with the outputs, and keeps the others.

    Args:
        engine: a path that every node can read, the engine's bytes, or a Ray reference to them.
        columns: the column for each input, where their names differ.
    """

    def __init__(self, engine: Any, columns: Mapping[str, str] | None = None) -> None:
        self._engine = open_here(engine)
        self._columns = {info.name: info.name for info in self._engine.inputs} | dict(columns or {})
        if not self._engine.inputs or not all(info.shape for info in self._engine.inputs):
            raise Error("to run on rows, every input of the model needs a first dimension for them")
        # The numbers of rows that each profile takes; -1 stands for any.
        self._ranges = [(low[0], high[0]) for low, _, high in (next(iter(p.values())) for p in self._engine.profiles)]

    def __call__(self, batch: Columns) -> Columns:
        inputs = {name: _read_column(batch, column) for name, column in self._columns.items()}
        rows = len(next(iter(inputs.values())))
        step = max(rows if most < 0 else most for _, most in self._ranges)
        parts = [
            self._run({name: array[at : at + step] for name, array in inputs.items()})
            for at in range(0, rows, step or 1)
        ]
        kept = {column: values for column, values in batch.items() if column not in self._columns.values()}
        if len(parts) > 1:
            return kept | {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return kept | parts[0] if parts else {}

    def _run(self, inputs: Columns) -> Columns:
        """Repeats the last row where the engine needs more rows than there are."""
        rows = len(next(iter(inputs.values())))
        padded = min(max(rows, least) for least, most in self._ranges if most < 0 or rows <= most)
        if padded > rows:
            inputs = {name: array[np.minimum(np.arange(padded), rows - 1)] for name, array in inputs.items()}
        outputs = self._engine.run(inputs)
        for name, array in outputs.items():
            if array.shape[:1] != (padded,):
                raise Error(f'output "{name}" has shape {list(array.shape)}, not a row for each of {padded} inputs')
        return {name: array[:rows] for name, array in outputs.items()}


def predict(
    dataset: Any, engine: FilePath | bytes | Engine, columns: Mapping[str, str] | None = None, **options: Any
) -> Any:
    """`dataset.map_batches` with a `Predictor`. The engine is read here, and travels to the workers through Ray.

    `options` go to `map_batches`: `batch_size`, `num_cpus`, `num_gpus`, `compute` and the rest.
    """
    defaults = {"batch_size": 64, "compute": ray.data.ActorPoolStrategy(min_size=1), "zero_copy_batch": True}
    return dataset.map_batches(Predictor, fn_constructor_args=(share(engine), columns), **defaults | options)
