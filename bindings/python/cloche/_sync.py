"""The blocking forms. No wait holds the GIL, and Ctrl-C cancels any call."""

from __future__ import annotations

import io
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from . import _wire
from ._native import Operation
from ._sync_calls import Caller, OnProgress, begin, next_event, write
from ._sync_methods import FilesMethods, PoolMethods, ProcessMethods, SandboxMethods
from .errors import ApprovalNotFound, Cancelled, Closed
from .types import Approval, Decision, Reply, SandboxInfo

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer
    from typing_extensions import Self


class Closing:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Sandbox(SandboxMethods, Closing):
    """A running guest: `with Sandbox.create(...) as sandbox`. One that is never closed ends when nothing
    refers to it, or with this process, and its workspace's changes are then discarded."""

    info: SandboxInfo
    """Its id, its engine, its jail and its published ports."""
    _owner: Operation

    @classmethod
    def _open(
        cls, pool: Caller | None, name: str, request: dict[str, object], on_progress: OnProgress = None
    ) -> Sandbox:
        self = cls()
        self._owner = _wire.start(name, pool._target if pool else "", request)
        created = begin(self._owner, on_progress).value
        self._target, self.info = created["target"], SandboxInfo._read(created["info"], b"")
        return self

    @property
    def files(self) -> Files:
        """Reads, writes and copies the guest's files."""
        return Files(self)

    def on_approval(self, decide: Callable[[Approval], Reply]) -> None:
        """Answers each request that waits with what `decide` gives, in a thread, until the sandbox is closed.
        If it raises, that request is denied and the exception is printed."""

        def serve() -> None:
            while approval := self.next_approval():
                try:
                    self.answer(approval.id, decide(approval))
                except Exception:  # noqa: BLE001
                    with suppress(ApprovalNotFound, Closed):
                        self.answer(approval.id, "deny")
                        traceback.print_exc()

        threading.Thread(target=serve, name="cloche approvals", daemon=True).start()

    def __repr__(self) -> str:
        return f"<Sandbox {self.info.id} on {self.info.engine}>"


class Pool(PoolMethods, Closing):
    """Keeps sandboxes warm, hands each out once, and makes more in the background:
    `with Pool.create(4, from_snapshot="ready") as pool, pool.take() as sandbox`."""

    _owner: Operation

    @classmethod
    def _open(cls, _: None, name: str, request: dict[str, object], on_progress: OnProgress) -> Pool:
        self = cls()
        self._owner = _wire.start(name, "", request)
        self._target = begin(self._owner, on_progress).value
        return self


class Files(FilesMethods):
    """A sandbox's files. The image needs no program for any of this."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._target = sandbox, sandbox._target


class Stream:
    """An operation that lasts, and keeps its sandbox alive."""

    _parent: Caller
    _operation: Operation

    @classmethod
    def _open(cls, parent: Caller, name: str, request: dict[str, object]) -> Self:
        operation = _wire.start(name, parent._target, request)
        self = cls()
        self._parent, self._operation = parent, operation
        self._begin()
        return self

    def _begin(self) -> None:
        begin(self._operation)


class Process(ProcessMethods, Stream, Closing):
    """A command in the guest. Iterate over it for its output; closing it kills it."""

    def _begin(self) -> None:
        self._target = begin(self._operation).value["target"]

    def __iter__(self) -> Process:
        return self

    def __next__(self) -> _wire.Chunk:
        if (event := next_event(self._operation)).kind == "done":
            raise StopIteration
        return _wire.as_chunk(event)

    def write(self, data: _wire.Data) -> None:
        """Writes to its input, and waits while the command does not read."""
        if not write(self._operation, data):
            raise _wire.unread_input()

    def close_stdin(self) -> None:
        """Ends its input, after all that was written."""
        self._operation.close_input()

    def close(self) -> None:
        """Kills the command, if it still runs, and discards its unread output."""
        self._operation.cancel()


class Decisions(Stream, Closing):
    """The decision log, as an iterator that ends with the sandbox."""

    def __iter__(self) -> Decisions:
        return self

    def __next__(self) -> Decision:
        try:
            event = next_event(self._operation)
        except Cancelled:
            raise StopIteration from None
        if event.kind == "done":
            raise StopIteration
        return Decision._read(event.value, event.data)

    def close(self) -> None:
        """Ends the iteration, in whichever thread it is."""
        self._operation.cancel()


class FileReader(io.RawIOBase, Stream):
    """A guest's file, as a binary file object."""

    def _begin(self) -> None:
        self._unread = memoryview(begin(self._operation).data)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        if self.closed:
            raise ValueError("the file is closed")
        self._unread = self._unread or memoryview(next_event(self._operation).data)
        view = memoryview(buffer).cast("B")
        length = min(len(view), len(self._unread))
        view[:length], self._unread = self._unread[:length], self._unread[length:]
        return length

    def close(self) -> None:
        self._operation.cancel()
        super().close()


class FileWriter(io.RawIOBase, Stream):
    """A guest's file, as a binary file object. It is whole once `close` has returned."""

    def _begin(self) -> None:
        pass

    def writable(self) -> bool:
        return True

    def write(self, data: ReadableBuffer) -> int:
        view = memoryview(data)
        if not write(self._operation, view):
            self.close()
            raise ValueError("the file is closed")
        return view.nbytes

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._operation.close_input()
            begin(self._operation)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Ctrl-C must not wait for a guest that does not read.
        if kind:
            self.__del__()
        self.close()

    def __del__(self) -> None:
        io.RawIOBase.close(self)
        self._operation.cancel()
