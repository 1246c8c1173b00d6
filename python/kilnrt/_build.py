"""Building and loading engines."""

import logging
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import _native
from ._arrays import Shape
from ._engine import Engine
from ._errors import Error

Source = str | os.PathLike[str] | bytes | bytearray | memoryview
Profile = Mapping[str, Sequence[Any]]
Log = tuple[int, Callable[[int, str], object]]  # the most detailed kiln_log_level wanted, and who gets the messages

LOGGING_LEVELS = (logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)  # by kiln_log_level
LOG_VERBOSE = 3


def _log(verbose: bool) -> Log:
    if verbose:
        return LOG_VERBOSE, lambda _level, message: print(message, file=sys.stderr)
    logger = logging.getLogger("kilnrt")
    wanted = sum(logger.isEnabledFor(level) for level in LOGGING_LEVELS[1:])
    return wanted, lambda level, message: logger.log(LOGGING_LEVELS[level], "%s", message)


def _source(source: Any) -> str | memoryview:
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    try:
        return memoryview(source.SerializeToString() if hasattr(source, "SerializeToString") else source)
    except TypeError:
        raise Error(f"a model or engine must be a path or bytes, not {type(source).__name__}") from None


def _shape_range(name: str, given: Sequence[Any]) -> tuple[Shape, Shape, Shape]:
    try:
        is_range = any(hasattr(item, "__len__") for item in given)
        low, usual, high = (tuple(map(operator.index, shape)) for shape in (given if is_range else [given] * 3))
    except (TypeError, ValueError):
        raise Error(f'the shapes of input "{name}" must be one shape or (min, opt, max), not {given!r}') from None
    return low, usual, high


def open_engine(
    source: Source,
    *,
    load: bool,
    settings: Iterable[tuple[str, object]],
    profiles: Sequence[Profile] = (),
    types: Mapping[str, DTypeLike] | None = None,
    log: Log,
) -> Engine:
    """`settings` are the C library's options; those that are None keep their defaults."""
    texts = [(name, str(value)) for name, value in settings if value is not None]
    shapes = [
        (index, name, *_shape_range(name, given))
        for index, profile in enumerate(profiles)
        for name, given in profile.items()
    ]
    try:
        named = [(name, kind if isinstance(kind, str) else np.dtype(kind).name) for name, kind in (types or {}).items()]
        return Engine(_native.open_engine(_source(source), load, texts, shapes, named, *log))
    except (OverflowError, TypeError, ValueError, BufferError) as error:
        raise Error(str(error)) from None


def build(
    model: Source,
    device: str = "auto",
    precision: str = "fp32",
    *,
    threads: int | None = None,
    shapes: Profile | Sequence[Profile] | None = None,
    types: Mapping[str, DTypeLike] | None = None,
    workspace: int | str | None = None,
    arch: str | None = None,
    disable: str | Iterable[str] = (),
    verbose: bool = False,
) -> Engine:
    """Compiles an ONNX model, given as a path, as bytes or as an `onnx.ModelProto`.

    Args:
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "fp32", "tf32", "fp16", "bf16", "int8" or "fp8".
        threads: CPU threads; by default, as many as the process may use.
        shapes: each dynamic input's (min, opt, max) shapes, or its one shape. A list gives several profiles.
        types: other types for inputs and outputs, by name; the engine converts them.
        workspace: the most scratch memory for one layer, in bytes or as "4G".
        arch: builds for a GPU that is absent, such as "sm_75".
        disable: passes and tactics to leave out, by name.
        verbose: prints the whole log to standard error, instead of handing it to the logger "kilnrt".
    """
    settings = {
        "device": device,
        "precision": precision,
        "threads": threads,
        "workspace": workspace,
        "arch": arch,
        "disable": (disable if isinstance(disable, str) else ",".join(disable)) or None,
    }
    profiles = [shapes] if isinstance(shapes, Mapping) else shapes or []
    return open_engine(model, load=False, settings=settings.items(), profiles=profiles, types=types, log=_log(verbose))


def load(
    engine: Source, device: str = "auto", exact: bool = False, *, threads: int | None = None, verbose: bool = False
) -> Engine:
    """Opens a saved engine, given as a path or as bytes; given a model, builds it.

    What the file lacks for this device or this version of Kiln is rebuilt, unless `exact` makes that an error.
    An engine holds machine code: trust it as you would a program.
    """
    settings = {"device": device, "exact": 1 if exact else None, "threads": threads}
    return open_engine(engine, load=True, settings=settings.items(), log=_log(verbose))
