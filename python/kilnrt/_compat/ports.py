"""Sequences and optional values, which an engine has as several tensors."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._engine import Engine

# A sequence is its items' elements, and a table of their shapes whose rows are filled up with -1.
SHAPES, PRESENT = ".shapes", ".present"
TABLE_WIDTH = 16


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output of the model."""

    name: str
    sequence: bool
    optional: bool

    def pack(self, value: Any, engine: Engine) -> dict[str, Any]:
        """The engine's inputs for a value: an array, a list of arrays, or None."""
        if not self.sequence and not self.optional:
            return {self.name: value}
        _, dtype, shape = next(info for info in engine.inputs if info.name == self.name)
        tensors: dict[str, Any] = {self.name + PRESENT: np.array(value is not None)} if self.optional else {}
        if not self.sequence:
            return tensors | {self.name: np.zeros([max(size, 0) for size in shape], dtype) if value is None else value}
        items = [] if value is None else [np.asarray(item) for item in value]
        shapes = np.full((len(items), TABLE_WIDTH), -1, np.int64)
        for row, item in zip(shapes, items):
            row[: item.ndim] = item.shape
        data = np.concatenate([item.ravel() for item in items]) if items else np.zeros(0, dtype)
        return tensors | {self.name: data, self.name + SHAPES: shapes}

    def unpack(self, tensors: Mapping[str, Any]) -> Any:
        if self.optional and not np.asarray(tensors[self.name + PRESENT]):
            return None
        if not self.sequence:
            return tensors[self.name]
        data, items, start = np.asarray(tensors[self.name]), [], 0
        for row in np.asarray(tensors[self.name + SHAPES]):
            shape = [int(size) for size in row if size >= 0]
            items.append(data[start : start + math.prod(shape)].reshape(shape))
            start += items[-1].size
        return items


def output_ports(names: list[str], engine: Engine) -> list[Port]:
    """A model need not declare its outputs' types, so their kinds are taken from the engine."""
    added = {info.name for info in engine.outputs}.difference(names)
    return [Port(name, name + SHAPES in added, name + PRESENT in added) for name in names]
