"""The base of every error."""

from __future__ import annotations

from typing import Any

_CLASSES: dict[str, type[ClocheError]] = {}


class ClocheError(Exception):
    """A failure of cloche's. `cloche.errors` has a subclass for each code. All its text is safe to print."""

    def __init_subclass__(cls, code: str | None = None) -> None:
        if code:
            _CLASSES[code] = cls

    def __init__(self, code: str, message: str, hint: str, console: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        """Stable, such as `invalid_rule`."""
        self.message = message
        self.hint = hint
        """What to do about it."""
        self.console = console
        """The last lines of the guest's console, where they may explain it."""

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.message, self.hint, self.console)


def error(code: str, message: str, hint: str, console: str | None = None) -> ClocheError:
    return _CLASSES.get(code, ClocheError)(code, message, hint, console)
