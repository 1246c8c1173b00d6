"""Notices when the weights that were built into an engine change.

To Dynamo, weights are arguments like any other, so it guards neither their identity nor their values. A tensor's
version misses writes through `.data`, which is how adapters are merged and averages kept. So each storage is marked
copy-on-write, with no second owner: PyTorch then takes the mark off at the first write, and copies nothing. Since some
reads take it off too, a digest tells whether the contents did change.
"""

import collections
import hashlib
import logging
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Built = TypeVar("Built")

# A weight becomes an input once it has spoilt SPOILT_BUILDS engines within FEW_CALLS calls each.
SPOILT_BUILDS, FEW_CALLS = 2, 16
MOST_ENGINES = 256  # of one graph
DIGEST_STEP = 1 << 26

_logger = logging.getLogger(__package__)
_is_marked, _address = torch._C._is_cow_tensor, torch._C._data_address
_digests: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()  # of the storages, when they were marked
_changes = 0  # marking a changed storage again would hide the change from the other graphs that use it


def _digest(data: Tensor) -> bytes:
    digest = hashlib.sha256()
    for piece in data.split(DIGEST_STEP):
        digest.update(piece.to("cpu", copy=True).numpy())
    return digest.digest()


def _mark(weight: Tensor) -> bytes:
    """Returns a digest of the contents. Memory that PyTorch did not allocate, such as a mapped file, takes no mark."""
    global _changes
    storage = weight.untyped_storage()
    if _is_marked(weight) and storage in _digests:
        return _digests[storage]
    try:
        torch._lazy_clone(weight.detach())
    except RuntimeError:
        return _digest(weight.detach().contiguous().reshape(-1).view(torch.uint8))
    digest = _digest(torch.empty(0, dtype=torch.uint8, device=weight.device).set_(storage))
    _changes += _digests.get(storage, digest) != digest
    _digests[storage] = digest
    return digest


def _version(weight: Tensor) -> int:
    version: int = 0 if weight.is_inference() else weight._version
    return version


class _Snapshot(Generic[Built]):
    """One set of weights, and what was built from them. That goes as soon as one of them does."""

    def __init__(self, weights: list[Tensor], digests: list[bytes], built: Built) -> None:
        self.built: Built | None = built
        self.digests, self.calls = digests, 0
        this = weakref.ref(self)

        def forget(_: object) -> None:
            if snapshot := this():
                snapshot.built = None

        self.storages = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
        self.confirm(weights)

    def confirm(self, weights: list[Tensor]) -> None:
        self._changes, self._marks = _changes, list(map(_is_marked, weights))
        self._versions = [(i, _version(weights[i])) for i, is_marked in enumerate(self._marks) if not is_marked]

    def is_untouched(self, weights: list[Tensor]) -> bool:
        return (
            self._changes == _changes
            and list(map(_is_marked, weights)) == self._marks
            and all(_version(weights[i]) == version for i, version in self._versions)
        )


def _place(weights: list[Tensor]) -> tuple[int, ...]:
    return (*map(_address, weights), *map(Tensor.storage_offset, weights))


class WeightWatch(Generic[Built]):
    """Keeps what was built for each set of weights. `indices` says which of a graph's arguments those are."""

    def __init__(self, indices: list[int]) -> None:
        self._indices = indices
        self._snapshots: dict[tuple[int, ...], _Snapshot[Built]] = {}
        self._spoilt: collections.Counter[int] = collections.Counter()

    def sole(self) -> Built | None:
        """What was built, if that was for one set of weights only. They are not checked."""
        snapshots = list(self._snapshots.values())
        return snapshots[0].built if len(snapshots) == 1 else None

    def find(self, arguments: Sequence[Any]) -> Built | None:
        """None if the weights are new, or may have changed."""
        weights = [arguments[index] for index in self._indices]
        snapshot = self._snapshots.get(_place(weights))
        if not snapshot or not snapshot.is_untouched(weights):
            return None
        snapshot.calls += 1
        return snapshot.built

    def refresh(self, arguments: Sequence[Any], build: Callable[[Collection[int]], Built]) -> Built:
        """`build` gets the indices of the arguments that may be taken as constants. One thread at a time calls this."""
        weights = [arguments[index] for index in self._indices]
        digests, place = list(map(_mark, weights)), _place(weights)
        snapshot = self._snapshots.get(place)
        if snapshot and snapshot.built and snapshot.digests == digests:
            snapshot.confirm(weights)
            return snapshot.built
        if restless := self._drop_outdated(place, digests):
            _logger.warning(
                "%d weights keep changing, so they become inputs of the engine, which is slower", len(restless)
            )
            self._snapshots, self._indices = {}, [index for index in self._indices if index not in restless]
            return self.refresh(arguments, build)
        built = build(set(self._indices))
        self._snapshots[place] = _Snapshot(weights, list(map(_mark, weights)), built)
        return built

    def _drop_outdated(self, place: tuple[int, ...], digests: list[bytes]) -> set[int]:
        """Returns the indices of the weights that change too often to be built in."""
        is_full = len(self._snapshots) >= MOST_ENGINES
        for key in [key for key, old in self._snapshots.items() if key == place or not old.built or is_full]:
            old = self._snapshots.pop(key)
            if old.calls < FEW_CALLS:
                self._spoilt.update(i for i, was, now in zip(self._indices, old.digests, digests) if was != now)
        return {index for index in self._indices if self._spoilt[index] >= SPOILT_BUILDS}
