"""From Python's keywords to the library's options."""

import logging
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from . import _native
from ._arrays import Shape, TensorInfo, convert, pack_elements, to_array
from ._errors import Error, ErrorCode, unknown_name

FilePath = str | os.PathLike[str]
Source = FilePath | bytes | bytearray | memoryview
Profile = Mapping[str, Sequence[Any]]
Samples = Iterable[Mapping[str, Any]]
Log = tuple[int, Callable[[int, str], object]]  # the most detailed kiln_log_level wanted, and who gets the messages

LOGGING_LEVELS = (logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)  # by kiln_log_level
LOG_VERBOSE = 3


class RefitOptions(TypedDict, total=False):
    """The keywords of `Engine.refit`. None stands for the default."""

    threads: int | None
    """CPU threads; by default, as many as the process may use."""
    max_error: float | None
    """The relative L2 error that each output may have on the samples; layers are widened until it holds."""
    layer_precision: Mapping[str, str] | None
    """The precision of layers, by the names of ONNX nodes, in which * stands for any text."""
    calibration_method: str | None
    """How ranges are chosen: "mse" (the default), "minmax", "entropy" or "percentile[:P]"."""
    calibration_cache: FilePath | bytes | None
    """A TensorRT calibration cache, instead of samples."""
    verbose: bool
    """Prints the whole log to standard error, instead of handing it to the logger "kilnrt"."""


class BuildOptions(RefitOptions, total=False):
    """The keywords of `build` and `compare`: those of `RefitOptions`, and these."""

    shapes: Profile | Sequence[Profile] | None
    """Each dynamic input's (min, opt, max) shapes, or its one shape. A list gives several profiles."""
    types: Mapping[str, DTypeLike] | None
    """Other types for inputs and outputs, by name; the engine converts them."""
    state: Mapping[str, str] | None
    """Inputs, each with the output that a context keeps as its next value; * stands for the same text in both."""
    workspace: int | str | None
    """The most scratch memory for one layer, in bytes or as "4G"."""
    arch: str | None
    """Builds for a GPU that is absent, such as "sm_75"."""
    disable: Iterable[str] | None
    """Passes and tactics to leave out, by name."""
    plugins: Iterable[FilePath] | None
    """Libraries of custom operators."""
    unquantized_precision: str | None
    """For all that int8 and fp8 leave in floating point: "fp32", "tf32", "fp16" (the default) or "bf16"."""
    weights: str | None
    """Rounds the weights of products to "int4" or "int8", in blocks of 32."""
    refittable: bool
    """Lets `Engine.refit` replace the weights."""
    tf_inputs: Iterable[str] | None
    """A frozen TensorFlow graph's inputs; by default, its placeholders."""
    tf_outputs: Iterable[str] | None
    """Its outputs; by default, the nodes that nothing uses."""
    channels_first: Iterable[str] | None
    """The TensorFlow inputs to take as NCHW."""


def names_of(given: Any) -> list[str]:
    """A lone name stands for a list of one."""
    return [os.fspath(name) for name in ([given] if isinstance(given, str | os.PathLike) else given or [])]


def path_or_bytes(source: Any) -> str | memoryview:
    if isinstance(source, str | os.PathLike):
        if "\0" in (path := os.fsdecode(source)):
            raise Error("a path cannot hold a null character; give the contents of a file as bytes")
        return path
    try:
        return memoryview(source.SerializeToString() if hasattr(source, "SerializeToString") else source).cast("B")
    except TypeError:
        raise Error(f"a model or engine must be a path or bytes, not {type(source).__name__}") from None


def default_log(verbose: bool) -> Log:
    if verbose:
        return LOG_VERBOSE, lambda _level, message: print(message, file=sys.stderr)
    logger = logging.getLogger("kilnrt")
    wanted = sum(logger.isEnabledFor(level) for level in LOGGING_LEVELS[1:])
    return wanted, lambda level, message: logger.log(LOGGING_LEVELS[level], "%s", message)


def _shape_range(name: str, given: Sequence[Any]) -> tuple[Shape, Shape, Shape]:
    try:
        is_range = any(hasattr(item, "__len__") for item in given)
        low, usual, high = (tuple(map(operator.index, shape)) for shape in (given if is_range else [given] * 3))
    except (TypeError, ValueError):
        raise Error(f'the shapes of input "{name}" must be one shape or (min, opt, max), not {given!r}') from None
    return low, usual, high


def _apply(native: _native.Options, settings: Mapping[str, object], options: BuildOptions) -> None:
    texts = {
        **settings,
        "threads": options.get("threads"),
        "workspace": options.get("workspace"),
        "arch": options.get("arch"),
        "disable": ",".join(names_of(options.get("disable"))) or None,
        "unquantized-precision": options.get("unquantized_precision"),
        "weights": options.get("weights"),
        "refittable": 1 if options.get("refittable") else None,
        "max-error": options.get("max_error"),
        "calibration-method": options.get("calibration_method"),
    }
    for name, value in texts.items():
        if value is not None:
            native.set(name, str(value))
    for path in names_of(options.get("plugins")):
        native.set("plugin", path)
    for pattern, precision in (options.get("layer_precision") or {}).items():
        native.set("layer-precision", f"{pattern}={precision}")
    for name, output in (options.get("state") or {}).items():
        native.set("state", f"{name}={output}")
    for name, dtype in (options.get("types") or {}).items():
        native.set_type(name, dtype if isinstance(dtype, str) else np.dtype(dtype).name)
    shapes = options.get("shapes") or []
    for index, profile in enumerate([shapes] if isinstance(shapes, Mapping) else shapes):
        for name, given in profile.items():
            native.set_shape(index, name, *_shape_range(name, given))
    if (cache := options.get("calibration_cache")) is not None:
        native.set_calibration_cache(cache if isinstance(cache, bytes) else Path(cache).read_bytes())


def native_options(log: Log, settings: Mapping[str, object], options: BuildOptions) -> _native.Options:
    """`settings` are further options, by the library's names."""
    native = _native.Options(*log)
    try:
        _apply(native, settings, options)
    except OSError as error:
        raise Error(f"cannot read {error.filename}: {error.strerror}", ErrorCode.IO_ERROR) from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise Error(f"an option is malformed: {error}") from error
    return native


def checked_options(
    log: Log,
    settings: Mapping[str, object],
    options: BuildOptions,
    keywords: frozenset[str] = BuildOptions.__optional_keys__,
) -> _native.Options:
    for keyword in options.keys() - keywords:
        raise unknown_name("option", keyword, sorted(keywords))
    return native_options(log, settings, options)


def native_weights(weights: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    tensors = []
    for name, value in weights.items():
        if not isinstance(name, str) or "\0" in name:
            raise Error(f"{name!r} is not the name of a weight")
        try:
            array = to_array(value.detach().cpu() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise Error(f'weight "{name}" is not an array: {error}') from None
        if array.dtype.kind in "OSUMm":
            raise Error(f'weight "{name}" is not an array of numbers, but of {array.dtype}')
        packed = pack_elements(array)
        tensors.append((name, array.dtype.name, array.shape, packed.ctypes.data, packed.nbytes, packed))
    return tensors


def native_tensor(name: str, array: np.ndarray[Any, Any]) -> tuple[Any, ...]:
    return name, array.dtype.name, array.shape, array.ctypes.data, array.nbytes, array


def native_samples(samples: Samples, inputs: Iterable[TensorInfo]) -> Iterator[list[tuple[Any, ...]]]:
    """A lone dict stands for one sample. Inputs are converted to the model's types."""
    known = {info.name: info for info in inputs}
    for sample in [samples] if isinstance(samples, Mapping) else samples:
        if not isinstance(sample, Mapping) or not sample:
            raise Error("each sample must be a dict from the inputs' names to arrays")
        arrays = {name: value.cpu() if hasattr(value, "cpu") else value for name, value in sample.items()}
        arrays = {
            name: convert(value, known[name]) if name in known else np.require(value, requirements="C")
            for name, value in arrays.items()
        }
        yield [native_tensor(name, array) for name, array in arrays.items()]
