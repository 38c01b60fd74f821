"""Waits for operations in an asyncio loop, which one socket wakes."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Coroutine, Generator
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

from . import _wire
from ._native import Doorbell, Operation
from ._sync_calls import OnProgress
from .types import Progress

if TYPE_CHECKING:
    from typing_extensions import Self


class AsyncCaller:
    """What has generated methods."""

    _target = ""

    async def _call(
        self, name: str, request: dict[str, object], on_progress: OnProgress = None
    ) -> tuple[Any, bytes]:
        return (await begin(_wire.start(name, self._target, request), on_progress))[1:]


Opened = TypeVar("Opened", bound="AsyncClosing")


class AsyncClosing:
    async def close(self) -> None:
        raise NotImplementedError

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Opening(Coroutine[Any, Any, Opened]):
    """Await it, or use it in `async with`, which closes what it opens."""

    def __init__(self, opening: Coroutine[Any, Any, Opened]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, Opened]:
        return self._opening.__await__()

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> Opened:
        self._opened = await self._opening
        return self._opened

    async def __aexit__(self, *error: object) -> None:
        await self._opened.__aexit__(*error)


async def begin(operation: Operation, on_progress: OnProgress = None) -> _wire.Event:
    """Gives the first event that is not progress. Whatever interrupts the wait cancels the operation."""
    try:
        while (event := await next_event(operation)).kind == "progress":
            if on_progress:
                on_progress(Progress._read(event.value, event.data))
    except BaseException:
        operation.cancel()
        raise
    return event


async def next_event(operation: Operation) -> _wire.Event:
    """Safe to cancel. It always gives the loop a turn, so endless output starves no other task."""
    await asyncio.sleep(0)
    while (raw := operation.next(False)) is None:
        await _Porter.of_this_loop().wait(operation, for_room=False)
    return _wire.read(raw)


async def write(operation: Operation, data: _wire.Data) -> bool:
    for piece in _wire.pieces(data):
        await asyncio.sleep(0)
        while (is_read := operation.write(piece, False)) is None:
            await _Porter.of_this_loop().wait(operation, for_room=True)
        if not is_read:
            return False
    return True


class _Porter:
    """Answers one loop's doorbell."""

    _all: ClassVar[WeakKeyDictionary[asyncio.AbstractEventLoop, _Porter]] = WeakKeyDictionary()

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._doorbell, self._tokens = Doorbell(), itertools.count()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._doorbell.fileno(), self._answer)

    @classmethod
    def of_this_loop(cls) -> _Porter:
        loop = asyncio.get_running_loop()
        return cls._all.get(loop) or cls._all.setdefault(loop, cls(loop))

    async def wait(self, operation: Operation, for_room: bool) -> None:
        token = next(self._tokens)
        rung = self._waiting[token] = asyncio.get_running_loop().create_future()
        watch = operation.watch(self._doorbell, token, for_room)
        try:
            await rung
        finally:
            watch.cancel()
            del self._waiting[token]

    def _answer(self) -> None:
        for token in self._doorbell.take():
            if (rung := self._waiting.get(token)) and not rung.done():
                rung.set_result(None)
