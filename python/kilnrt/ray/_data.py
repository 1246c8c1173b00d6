"""Batch inference on Ray Data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import ray.data
from numpy.typing import NDArray

from .._arrays import shape_fits
from .._engine import Engine
from .._errors import Error, unknown_name
from .._options import FilePath
from ._batching import batching_obstacle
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


def _join(name: str, parts: list[NDArray[Any]]) -> NDArray[Any]:
    if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
        raise Error(f'the rows of output "{name}" differ in shape; give batch_size=1')
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


class Predictor:
    """A callable for `Dataset.map_batches`. It replaces the input columns with the outputs, and keeps the others.

    Rows share a run only if the graph proves that they cannot affect each other. Otherwise each runs alone.

    Args:
        engine: a path that every node can read, the engine's bytes, or a Ray reference to them.
        columns: the column for each input, where their names differ.
        whole_batches: runs each batch just as it is, for a model whose rows are meant to affect each other.
    """

    def __init__(self, engine: Any, columns: Mapping[str, str] | None = None, *, whole_batches: bool = False) -> None:
        self._engine = open_here(engine)
        self._columns = {info.name: info.name for info in self._engine.inputs} | dict(columns or {})
        if not self._engine.inputs or not all(info.shape for info in self._engine.inputs):
            raise Error("to run on rows, every input of the model needs a first dimension for them")
        self._whole_batches, self._profiles = whole_batches, self._engine.profiles
        self._obstacle = batching_obstacle(self._engine)

    def __call__(self, batch: Columns) -> Columns:
        inputs = {name: _read_column(batch, column) for name, column in self._columns.items()}
        rows = len(next(iter(inputs.values())))
        if any(len(array) != rows for array in inputs.values()):
            raise Error("the input columns differ in their numbers of rows")
        if not rows:
            return {}
        least, most = (rows, rows) if self._whole_batches else self._rows_in_a_run(inputs, rows)
        parts = [
            self._run({name: array[at : at + most] for name, array in inputs.items()}, least)
            for at in range(0, rows, most)
        ]
        kept = {column: values for column, values in batch.items() if column not in self._columns.values()}
        return kept | {name: _join(name, [part[name] for part in parts]) for name in parts[0]}

    def _rows_in_a_run(self, inputs: Columns, rows: int) -> tuple[int, int]:
        """The least and the most."""
        ranges = [
            (
                max(low[0] for low, _, _ in profile.values()),
                min(rows if high[0] < 0 else high[0] for _, _, high in profile.values()),
            )
            for profile in self._profiles
            if all(shape_fits(inputs[name].shape[1:], low[1:], high[1:]) for name, (low, _, high) in profile.items())
        ]
        if not ranges:
            return 1, 1  # the engine says what is wrong with the shapes
        if not self._obstacle and all(array.size for array in inputs.values()):
            # One profile for all the parts, since the proof is of each profile by itself.
            least, most = max(ranges, key=lambda bounds: (max(bounds), -bounds[0]))
            return least, max(least, most, 1)
        if all(least > 1 for least, _ in ranges):
            raise Error(
                f"each row must run alone, since {self._obstacle or 'an input is empty'}, but the engine takes no "
                f"fewer than {min(ranges)[0]}; build it with a profile from 1 row, or give whole_batches=True"
            )
        return 1, 1

    def _run(self, inputs: Columns, least: int) -> Columns:
        """Repeats the last row where the engine needs more rows than there are."""
        rows = len(next(iter(inputs.values())))
        padded = max(rows, least)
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
