"""The asyncio forms. No call blocks the loop, and cancelling a task cancels its call."""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from . import _wire
from ._async_calls import AsyncCaller, AsyncClosing, begin, next_event, write
from ._async_methods import AsyncFilesMethods, AsyncPoolMethods, AsyncProcessMethods, AsyncSandboxMethods
from ._native import Operation
from ._sync_calls import OnProgress
from .errors import ApprovalNotFound, Cancelled, Closed
from .types import Approval, Decision, Reply, SandboxInfo

if TYPE_CHECKING:
    from typing_extensions import Self


_SERVING: set[asyncio.Task[None]] = set()


class AsyncSandbox(AsyncSandboxMethods, AsyncClosing):
    """A running guest: `async with AsyncSandbox.create(...) as sandbox`, or await that. One that is never closed
    ends when nothing refers to it, or with this process, and its workspace's changes are then discarded."""

    info: SandboxInfo
    """Its id, its engine, its jail and its published ports."""
    _owner: Operation

    @classmethod
    async def _open(
        cls, pool: AsyncCaller | None, name: str, request: dict[str, object], on_progress: OnProgress = None
    ) -> AsyncSandbox:
        self = cls()
        self._owner = _wire.start(name, pool._target if pool else "", request)
        created = (await begin(self._owner, on_progress)).value
        self._target, self.info = created["target"], SandboxInfo._read(created["info"], b"")
        return self

    @property
    def files(self) -> AsyncFiles:
        """Reads, writes and copies the guest's files."""
        return AsyncFiles(self)

    def on_approval(self, decide: Callable[[Approval], Awaitable[Reply]]) -> None:
        """Answers each request that waits with what `decide` gives, in a task, until the sandbox is closed.
        If it raises, that request is denied and the exception is printed."""

        async def serve() -> None:
            while approval := await self.next_approval():
                try:
                    await self.answer(approval.id, await decide(approval))
                except Exception:  # noqa: BLE001
                    with suppress(ApprovalNotFound, Closed):
                        await self.answer(approval.id, "deny")
                        traceback.print_exc()

        # The loop holds a task only weakly.
        _SERVING.add(task := asyncio.create_task(serve()))
        task.add_done_callback(_SERVING.discard)

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.info.id} on {self.info.engine}>"


class AsyncPool(AsyncPoolMethods, AsyncClosing):
    """Keeps sandboxes warm, hands each out once, and makes more in the background:
    `async with AsyncPool.create(4, from_snapshot="ready") as pool, pool.take() as sandbox`."""

    _owner: Operation

    @classmethod
    async def _open(cls, _: None, name: str, request: dict[str, object], on_progress: OnProgress) -> AsyncPool:
        self = cls()
        self._owner = _wire.start(name, "", request)
        self._target = (await begin(self._owner, on_progress)).value
        return self


class AsyncFiles(AsyncFilesMethods):
    """A sandbox's files. The image needs no program for any of this."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        self._sandbox, self._target = sandbox, sandbox._target


class AsyncStream(AsyncClosing):
    """An operation that lasts, and keeps its sandbox alive."""

    _parent: AsyncCaller
    _operation: Operation

    @classmethod
    async def _open(cls, parent: AsyncCaller, name: str, request: dict[str, object]) -> Self:
        self = cls()
        self._parent, self._operation = parent, _wire.start(name, parent._target, request)
        await self._begin()
        return self

    async def _begin(self) -> None:
        await begin(self._operation)

    def __aiter__(self) -> Self:
        return self

    async def close(self) -> None:
        """Ends it at once, and discards what has not been read."""
        self._operation.cancel()


class AsyncProcess(AsyncProcessMethods, AsyncStream):
    """A command in the guest. Iterate over it for its output; closing it kills it. A read that is
    cancelled loses nothing."""

    async def _begin(self) -> None:
        self._target = (await begin(self._operation)).value["target"]

    async def __anext__(self) -> _wire.Chunk:
        if (event := await next_event(self._operation)).kind == "done":
            raise StopAsyncIteration
        return _wire.as_chunk(event)

    async def write(self, data: _wire.Data) -> None:
        """Writes to its input, and waits while the command does not read."""
        if not await write(self._operation, data):
            raise _wire.unread_input()

    async def close_stdin(self) -> None:
        """Ends its input, after all that was written."""
        self._operation.close_input()


class AsyncDecisions(AsyncStream):
    """The decision log, as an iterator that ends with the sandbox, or when it is closed."""

    async def __anext__(self) -> Decision:
        try:
            event = await next_event(self._operation)
        except Cancelled:
            raise StopAsyncIteration from None
        if event.kind == "done":
            raise StopAsyncIteration
        return Decision._read(event.value, event.data)


class AsyncFileReader(AsyncStream):
    """A guest's file. Iterate over it for its bytes."""

    async def _begin(self) -> None:
        self._first = (await begin(self._operation)).data

    async def __anext__(self) -> bytes:
        piece, self._first = self._first or (await next_event(self._operation)).data, b""
        if not piece:
            raise StopAsyncIteration
        return piece


class AsyncFileWriter(AsyncStream):
    """A guest's file. It is whole once `close` has returned."""

    async def _begin(self) -> None:
        pass

    async def write(self, data: _wire.Data) -> None:
        if not await write(self._operation, data):
            await self.close()
            raise ValueError("the file is closed")

    async def close(self) -> None:
        """Waits until all is written."""
        self._operation.close_input()
        await next_event(self._operation)

    async def __aexit__(self, *error: object) -> None:
        # A cancelled task must not wait for a guest that does not read.
        await (AsyncStream.close(self) if error[0] else self.close())
