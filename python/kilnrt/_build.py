"""Building, loading and comparing."""

import io
import json
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from . import _native
from ._compat import tensorflow
from ._engine import Engine
from ._errors import Error
from ._network import Network
from ._options import (
    BuildOptions,
    FilePath,
    Log,
    Samples,
    Source,
    checked_options,
    default_log,
    names_of,
    native_options,
    native_samples,
    path_or_bytes,
)

Model = Source | Network
NativeSource = str | memoryview | _native.Network

# An ONNX model whose one input is its output. Its engine gives access to the device before a real one exists.
EMPTY_MODEL = bytes.fromhex(
    "0807 3a1d 120167 5a0b 0a0178 1206 0a04 0801 1200 620b 0a0178 1206 0a04 0801 1200 4204 0a00 100d"
)


def _native_source(model: Model | NativeSource) -> NativeSource:
    if isinstance(model, Network):
        return model._native
    return model if isinstance(model, _native.Network) else path_or_bytes(model)


def _onnx_source(model: Model, options: BuildOptions) -> NativeSource:
    source = _native_source(model)
    names = [names_of(options.get(keyword)) for keyword in ("tf_inputs", "tf_outputs", "channels_first")]
    if isinstance(source, str) and tensorflow.is_tensorflow(source):
        return memoryview(tensorflow.convert(source, *names))
    if any(names):
        raise Error("tf_inputs, tf_outputs and channels_first are for the path of a frozen graph or a SavedModel")
    return source


def open_interface(model: Model | NativeSource, options: _native.Options, *, may_be_engine: bool = False) -> Engine:
    """An engine that is good only for listing the inputs and outputs, as these options make them."""
    options.set("interface-only", "1")
    interface = Engine(options.open(_native_source(model), may_be_engine))
    options.set("interface-only", "0")
    return interface


def prepare(
    model: Model, log: Log, settings: Mapping[str, object], samples: Samples | None, options: BuildOptions
) -> tuple[_native.Options, NativeSource]:
    """All that a build needs: the library's options, and the ONNX model."""
    native, source = checked_options(log, settings, options), _onnx_source(model, options)
    if samples is not None:
        native.set_samples(native_samples(samples, open_interface(source, native).inputs))
    return native, source


def build(
    model: Model,
    device: str = "auto",
    precision: str = "fp32",
    *,
    calibration: Samples | None = None,
    **options: Unpack[BuildOptions],
) -> Engine:
    """Compiles an ONNX model (a path, bytes, `Network` or `onnx.ModelProto`), or a TensorFlow graph or SavedModel.

    Args:
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "fp32", "tf32", "fp16", "bf16", "int8" or "fp8".
        calibration: sample inputs, each a dict as for `Engine.run`, for int8, fp8 and `max_error`. They are read once.
        options: see `BuildOptions`.
    """
    log = default_log(options.get("verbose", False))
    native, source = prepare(model, log, {"device": device, "precision": precision}, calibration, options)
    return Engine(native.open(source, False))


def default_device() -> str:
    """What "auto" stands for here."""
    return build(EMPTY_MODEL).device


def load(
    engine: Source,
    device: str = "auto",
    exact: bool = False,
    *,
    threads: int | None = None,
    plugins: Iterable[FilePath] | None = None,
    verbose: bool = False,
) -> Engine:
    """Opens a saved engine, given as a path or as bytes; given an ONNX model, builds it.

    What the file lacks for this device or this version of Kiln is rebuilt, unless `exact` makes that an error.
    An engine holds machine code: trust it as you would a program.
    """
    settings = {"device": device, "exact": 1 if exact else None}
    options = native_options(default_log(verbose), settings, {"threads": threads, "plugins": plugins})
    return Engine(options.open(path_or_bytes(engine), True))


def compare(
    model: Model,
    samples: Samples,
    device: str = "auto",
    precision: str = "fp16",
    *,
    tolerance: float = 1e-2,
    **options: Unpack[BuildOptions],
) -> dict[str, Any]:
    """The error of each output and layer against float32, as `kiln compare --json` prints it.

    A sample may also hold arrays named after outputs or inner tensors, which then stand for the float32 values.
    """
    log = default_log(options.get("verbose", False))
    native, source = prepare(model, log, {"device": device, "precision": precision}, samples, options)
    text = io.BytesIO()
    with tempfile.NamedTemporaryFile(suffix=".onnx", buffering=0) as copy:
        if isinstance(source, _native.Network):
            source.serialize(copy.write)
        elif not isinstance(source, str):
            copy.write(source)
        native.compare(source if isinstance(source, str) else copy.name, tolerance, text.write)
    report: dict[str, Any] = json.loads(text.getvalue().decode(errors="replace"))
    return report
