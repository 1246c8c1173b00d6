"""The one exception."""

import difflib
import enum
from collections.abc import Iterable


class ErrorCode(enum.IntEnum):
    """The kind of a failure, as `kiln_code` in the C header."""

    INVALID_ARGUMENT = 1
    IO_ERROR = 2
    BAD_MODEL = 3
    BAD_ENGINE = 4
    UNSUPPORTED = 5
    OUT_OF_MEMORY = 6
    NO_DEVICE = 7
    DEVICE_FAULT = 8
    BAD_DATA = 9
    CANCELLED = 10
    INTERNAL = 11


class Error(RuntimeError):
    """What every failure raises. The message names the cause, and `code` gives its kind."""

    __module__ = "kilnrt"

    def __init__(self, message: str, code: int = ErrorCode.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.code = ErrorCode(code)


def unknown_name(kind: str, name: object, names: Iterable[str]) -> Error:
    names = list(names)
    if close := difflib.get_close_matches(str(name), names, n=1):
        return Error(f'there is no {kind} "{name}"; did you mean "{close[0]}"?')
    return Error(f'there is no {kind} "{name}"; the {kind}s are: {", ".join(names) or "none"}')
