"""Kiln as an execution provider of ONNX Runtime 1.24 and later."""

import functools
from collections.abc import Mapping
from typing import Any

from ._build import EMPTY_MODEL
from ._errors import Error, ErrorCode
from ._files import shipped

NAME = "KilnExecutionProvider"

_defaults: dict[str, str] = {}


def library_path() -> str:
    """The provider's library, for ONNX Runtime's `register_execution_provider_library`."""
    return str(shipped("lib", "libkiln_onnxruntime.so"))


def register(**options: object) -> None:
    """Makes Kiln the first of ONNX Runtime's available providers, which a session can then ask for by its name.

    `options` are the provider's. They are the defaults for later sessions, until the next call.
    """
    import onnxruntime

    if not _devices():
        onnxruntime.register_execution_provider_library(NAME, library_path())
    _accept_name()
    _defaults.clear()
    _defaults.update({name: str(value) for name, value in options.items()})


def _devices() -> dict[str, Any]:
    """In the order of preference."""
    import onnxruntime

    return {device.ep_metadata["device"]: device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME}


def _choose_device(options: Mapping[str, str]) -> Any:
    devices = _devices()
    name = options.get("device", f"cuda:{options['device_id']}" if "device_id" in options else "auto").lower()
    name = {"auto": next(iter(devices)), "cuda": "cuda:0"}.get(name, name)
    if name not in devices:
        raise Error(f"{NAME} has no device {name}; it has {', '.join(devices)}", ErrorCode.NO_DEVICE)
    return devices[name]


def _copy(session_options: Any) -> Any:
    """Only a session can copy them, so this makes one that is never started."""
    from onnxruntime.capi import _pybind_state as host

    if session_options is None:
        return host.SessionOptions()
    is_profiled, session_options.enable_profiling = session_options.enable_profiling, False  # it would write a file
    try:
        copy = host.InferenceSession(session_options, EMPTY_MODEL, False, False).session_options
    finally:
        session_options.enable_profiling = is_profiled
    copy.enable_profiling = is_profiled
    return copy


def _with_providers(session_options: Any, providers: Mapping[str, dict[str, str]]) -> Any:
    """Libraries share their options among sessions, so those are left as they are."""
    copy = _copy(session_options)
    for name, given in providers.items():
        if name == NAME:
            threads = {"threads": str(copy.intra_op_num_threads)} if copy.intra_op_num_threads > 0 else {}
            options = threads | _defaults | given
            copy.add_provider_for_devices([_choose_device(options)], options)
        else:
            copy.add_provider(name, given)
    return copy


@functools.cache
def _accept_name() -> None:
    """ONNX Runtime lists only the providers that were built into it, and libraries refuse any other name."""
    import onnxruntime
    from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

    list_built_in = onnxruntime.get_available_providers
    create_session = onnxruntime.InferenceSession._create_inference_session

    def get_available_providers() -> list[str]:
        others = [name for name in list_built_in() if name != NAME]
        return [NAME, *others] if _devices() else others

    def create_with_kiln(session: Any, providers: Any, provider_options: Any, *rest: Any) -> None:
        if not _devices() or not any(item == NAME or item[:1] == (NAME,) for item in providers or []):
            create_session(session, providers, provider_options, *rest)
            return
        available = get_available_providers()
        asked = zip(*check_and_normalize_provider_args(providers, provider_options, available))
        given = session._sess_options
        session._fallback_providers = ["CPUExecutionProvider"]
        session._sess_options = _with_providers(given, {name: options for name, options in asked if name in available})
        try:
            create_session(session, None, None, *rest)
        except BaseException:
            session._sess_options = given  # for the session's own fallback
            raise

    onnxruntime.get_available_providers = get_available_providers
    onnxruntime.InferenceSession._create_inference_session = create_with_kiln
