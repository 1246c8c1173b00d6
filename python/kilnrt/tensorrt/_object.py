"""How a class stands for an object of the C library, which holds all the state and checks it."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import numpy as np

from .._errors import Error, ErrorCode
from .._native import TensorRTObject
from .._options import LOG_VERBOSE, Log
from ._callbacks import ILogger, Logger, Severity
from ._enums import _Enum
from ._types import Dims, Scoped

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Owner = TypeVar("Owner", bound="Object")


def library_log(logger: ILogger) -> Log:
    # Programs change a logger's severity later, so only the costly verbose messages are left out here.
    is_quiet = type(logger) is Logger and int(logger.min_severity) < int(Severity.VERBOSE)
    return LOG_VERBOSE - is_quiet, lambda level, message: logger.log(Severity(level + int(Severity.ERROR)), message)


def refusal(what: str, reason: str) -> Error:
    return Error(f"Kiln cannot obey {what}: {reason}", ErrorCode.UNSUPPORTED)


class Object(Scoped):
    """Only an attribute that its class declares can be set, so no setting is lost. A plain one is a hint."""

    _handle: TensorRTObject
    _logger: ILogger
    _missing: ClassVar[dict[str, str]] = {}  # advice, by a part of the names that it is for

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__}.{name} cannot be set in Kiln")
        super().__setattr__(name, value)

    def _lacks(self, name: str) -> AttributeError:
        advice = next((f": {text}" for part, text in self._missing.items() if part in name), "")
        return AttributeError(f"Kiln's {type(self).__name__} has no attribute {name!r}{advice}")


def _logged(
    method: Callable[Concatenate[Owner, Arguments], Any], success: Callable[[Any], Any], failure: Any
) -> Callable[Concatenate[Owner, Arguments], Any]:
    @functools.wraps(method)
    def call(self: Owner, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Any:
        try:
            return success(method(self, *arguments, **keywords))
        except Error as error:
            self._logger.log(Severity.ERROR, str(error))
            return failure

    return call


def or_none(
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result | None]:
    """As in TensorRT, a failure goes to the logger, and the call returns None."""
    return _logged(method, lambda result: result, None)


def or_false(method: Callable[Concatenate[Owner, Arguments], None]) -> Callable[Concatenate[Owner, Arguments], bool]:
    """The same, for a call that says whether it succeeded."""
    return _logged(method, operator.not_, False)


def to_native(kind: Any, value: Any) -> Any:
    """What `TensorRTObject.set` takes for a property of this Python type."""
    if value is None or kind is str:
        return value
    if kind is int:
        return operator.index(value)
    if kind in (list, tuple):
        return np.array(value, np.float32).tobytes()
    if issubclass(kind, Dims):
        return tuple(Dims(value))
    return int(kind(value)) if issubclass(kind, _Enum) else kind(value)


class _Descriptor(Generic[Result]):
    def __set_name__(self, owner: type, name: str) -> None:
        self._label = f"{owner.__name__}.{name}"

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: Object, owner: type) -> Result: ...
    def __get__(self, instance: Object | None, owner: type) -> Self | Result:
        return self if instance is None else self._get(instance)

    def _get(self, instance: Object) -> Result:
        raise NotImplementedError


class Property(_Descriptor[Result]):
    """A property of the C object, by default of the same name. A list or tuple holds floats."""

    def __init__(self, kind: Callable[[Any], Result], name: str = "") -> None:
        self._kind, self._name = kind, name

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = self._name or name

    def _get(self, instance: Object) -> Result:
        value = instance._handle.get(self._name)
        return value if value is None else self._kind(value)  # type: ignore[return-value]

    def __set__(self, instance: Object, value: Any) -> None:
        instance._handle.set(self._name, to_native(self._kind, value))


class Fixed(_Descriptor[Result]):
    """A fact, or a setting of which Kiln can obey only these values. The first is what it reads as."""

    def __init__(self, *values: Result) -> None:
        self._values = values

    def _get(self, instance: Object) -> Result:
        return self._values[0]

    def __set__(self, instance: Object, value: Any) -> None:
        if value not in self._values:
            raise refusal(self._label, f"it can only be {self._values[0]!r}")


class Flags:
    """The calls on a mask."""

    flags: Any

    def get_flag(self, flag: _Enum) -> bool:
        return bool(self.flags & 1 << flag)

    def set_flag(self, flag: _Enum) -> None:
        self.flags |= 1 << flag

    def clear_flag(self, flag: _Enum) -> None:
        self.flags &= ~(1 << flag)


def addresses(pointers: Iterable[Any]) -> tuple[int, ...]:
    """Besides integers, programs pass objects that convert to them, such as PyCUDA's allocations."""
    return tuple([0 if pointer is None else int(pointer) for pointer in pointers])
