"""Waits for operations by blocking. Each wait is short, so a signal's handler runs in time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import _wire
from ._native import Operation
from .types import Progress

OnProgress = Callable[[Progress], object] | None


class Caller:
    """What has generated methods."""

    _target = ""

    def _call(
        self, name: str, request: dict[str, object], on_progress: OnProgress = None
    ) -> tuple[Any, bytes]:
        return begin(_wire.start(name, self._target, request), on_progress)[1:]


def begin(operation: Operation, on_progress: OnProgress = None) -> _wire.Event:
    """Gives the first event that is not progress. Whatever interrupts the wait cancels the operation."""
    try:
        while (event := next_event(operation)).kind == "progress":
            if on_progress:
                on_progress(Progress._read(event.value, event.data))
    except BaseException:
        operation.cancel()
        raise
    return event


def next_event(operation: Operation) -> _wire.Event:
    while (raw := operation.next(True)) is None:
        pass
    return _wire.read(raw)


def write(operation: Operation, data: _wire.Data) -> bool:
    for piece in _wire.pieces(data):
        while (is_read := operation.write(piece, True)) is None:
            pass
        if not is_read:
            return False
    return True
