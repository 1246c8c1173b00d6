"""For the modules that stand in for other packages: a setting is obeyed or refused, never lost."""

from collections.abc import Mapping
from typing import Any, ClassVar

from .._errors import Error, ErrorCode


class Strict:
    """Of the public attributes, only those in `_settings` can be set."""

    _settings: ClassVar[Mapping[str, Any]] = {}  # with their defaults
    _default_only: ClassVar[tuple[str, ...]] = ()  # the settings of which Kiln cannot obey any other value

    def __init_subclass__(cls) -> None:
        for name, default in cls._settings.items():
            if not hasattr(cls, name):
                setattr(cls, name, default)

    def __setattr__(self, name: str, value: Any) -> None:
        label = f"{type(self).__name__}.{name}"
        if not name.startswith("_") and name not in self._settings:
            known = ", ".join(self._settings) or "none"
            raise AttributeError(f"{label} cannot be set in Kiln; the attributes that can are: {known}")
        if name in self._default_only and value != self._settings[name]:
            raise Error(f"{label} can only be {self._settings[name]!r} in Kiln", ErrorCode.UNSUPPORTED)
        super().__setattr__(name, value)

    def _fix(self, **attributes: Any) -> None:
        """Gives the object attributes that are only read."""
        vars(self).update(attributes)
