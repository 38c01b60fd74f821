"""Runs each call's code in one lasting `__main__`. See ../mod.rs for the protocol."""

# The code may raise anything, and the driver must outlive it.
# ruff: noqa: BLE001
from __future__ import annotations

import sys

# A `json.py` in the working directory is for the code to import, and not for the driver.
PATH = sys.path[:]
sys.path[:] = filter(None, PATH)

import ast
import binascii
import contextlib
import io
import json
import linecache
import os
import select
import signal
import threading
import traceback
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Callable, Coroutine
    from importlib.machinery import ModuleSpec
    from typing import Any

PID = os.getpid()
CO_COROUTINE = 0x80
FUTURE_ANNOTATIONS = sys.modules["__future__"].annotations.compiler_flag
IMAGE_METHODS = {
    "_repr_png_": "image/png",
    "_repr_jpeg_": "image/jpeg",
    "_repr_svg_": "image/svg+xml",
}


class Host:
    """Has its own copies of the standard streams, so the code may do as it likes with them."""

    def __init__(self) -> None:
        self.requests = os.fdopen(os.dup(0), "rb")
        self.outputs = (os.dup(1), os.dup(2))
        empty = os.open(os.devnull, os.O_RDONLY)
        os.dup2(empty, 0)
        os.close(empty)
        self.marker = bytes.fromhex(self.requests.readline().decode())
        self.image_lock = threading.RLock()

    def send(self, kind: bytes, payload: bytes = b"", stream: int = 0) -> None:
        size = select.PIPE_BUF - len(self.marker) - 3
        for start in range(0, len(payload) or 1, size):
            part = payload[start : start + size]
            frame = self.marker + kind + len(part).to_bytes(2, "big") + part
            while True:
                try:
                    os.write(self.outputs[stream], frame)
                    break
                except BlockingIOError:  # A subprocess may leave the pipe non-blocking.
                    select.select([], [self.outputs[stream]], [])

    def send_text(self, kind: bytes, text: str, limit: int) -> None:
        # One more than the limit, so that the host sees that it was cut.
        self.send(kind, text[: limit + 1].encode(errors="backslashreplace"))

    def send_image(self, media_type: str, data: bytes) -> None:
        if os.getpid() == PID:
            with self.image_lock:
                self.send(b"i", media_type.encode())
                self.send(b"d", data)
                self.send(b"e")

    def mend_streams(self) -> None:
        """Flushes the standard streams, and opens again those that the code closed."""
        for number, output in enumerate(self.outputs, 1):
            try:
                os.fstat(number)
            except OSError:
                os.dup2(output, number)
        for number, name in enumerate(["stdout", "stderr"], 1):
            try:
                getattr(sys, name).flush()
            except Exception:
                raw = io.FileIO(number, "w", closefd=False)
                stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
                setattr(sys, name, stream)
        if getattr(sys.stdin, "closed", False):
            sys.stdin = io.TextIOWrapper(io.BytesIO())


class Session:
    def __init__(self) -> None:
        self.main = types.ModuleType("__main__")
        self.flags: int = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self.loop: AbstractEventLoop | None = None
        self.calls = 0
        self.is_interruptible = False

    def serve(self) -> None:
        while True:
            # The code may have set a handler of its own.
            signal.signal(signal.SIGINT, self.interrupt)
            host.send(b"r", stream=0)
            host.send(b"r", stream=1)
            request = next((line for line in host.requests if line.strip()), None)
            if request is None:
                return
            self.call(json.loads(request))

    def call(self, request: dict[str, Any]) -> None:
        self.calls += 1
        file = f"<call {self.calls}>"
        error = self.attempt(lambda: show(self.evaluate(request["source"], file), request["valueLimit"]))
        if os.getpid() != PID:
            end_fork(error)
        if isinstance(error, SystemExit) and exit_status(error) == 0:
            error = None
        # After an interrupt there is no time to draw, so the figures stay open.
        if not isinstance(error, KeyboardInterrupt):
            drawing_error = self.attempt(show_figures)
            error = drawing_error if error is None else error
        if error is not None:
            self.report(error, file, request["errorLimit"])
        self.attempt(host.mend_streams)

    def interrupt(self, _number: int, _frame: types.FrameType | None) -> None:
        if self.is_interruptible:
            raise KeyboardInterrupt

    def attempt(self, work: Callable[[], object]) -> BaseException | None:
        """Does what may run the user's code. Only that is interrupted."""
        try:
            self.is_interruptible = True
            work()
            self.is_interruptible = False
        except BaseException as error:
            self.is_interruptible = False
            return error
        return None

    def evaluate(self, source: str, file: str) -> object:
        lines = io.StringIO(source.rstrip("\n") + "\n", newline=None).readlines()
        linecache.cache[file] = (len(source), None, lines, file)
        tree: Any = compile(source, file, "exec", self.flags | ast.PyCF_ONLY_AST, dont_inherit=True)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        parts = [compile(tree, file, "exec", self.flags, dont_inherit=True)]
        self.flags |= parts[0].co_flags & FUTURE_ANNOTATIONS
        if last is not None:
            parts.append(compile(ast.Expression(last.value), file, "eval", self.flags, dont_inherit=True))
        # Only code that awaits runs in a loop, so that other code can call `asyncio.run`.
        if any(part.co_flags & CO_COROUTINE for part in parts):
            return self.wait_for(self.evaluate_in_loop(parts))
        return [eval(part, vars(self.main)) for part in parts][-1]

    async def evaluate_in_loop(self, parts: list[types.CodeType]) -> tuple[object, BaseException | None]:
        value = None
        try:
            for part in parts:
                value = eval(part, vars(self.main))
                if part.co_flags & CO_COROUTINE:
                    value = await value
        except BaseException as error:  # Raised through the loop, it would gain the loop's frames.
            return None, error
        return value, None

    def wait_for(self, work: Coroutine[Any, Any, tuple[object, BaseException | None]]) -> object:
        import asyncio

        if self.loop is None or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        task = self.loop.create_task(work)
        was_interrupted = False
        while not task.done():
            try:
                self.loop.run_until_complete(task)
            except KeyboardInterrupt:  # Left pending, the code would go on during the next call.
                was_interrupted = True
                task.cancel()
        value, error = task.result()
        if was_interrupted and isinstance(error, asyncio.CancelledError):
            error = KeyboardInterrupt().with_traceback(error.__traceback__)
        if error is not None:
            raise error
        return value

    def report(self, error: BaseException, file: str, limit: int) -> None:
        name = type(error).__name__
        texts = {b"n": name, b"m": "", b"t": f"{name}\n"}

        def describe() -> None:
            hide_driver(error)
            for frame, line in traceback.walk_tb(error.__traceback__):
                if frame.f_code.co_filename == file:
                    texts[b"l"] = str(line)
            if isinstance(error, SyntaxError) and error.filename == file and error.lineno:
                texts[b"l"] = str(error.lineno)
                error.text = error.text or linecache.getline(file, error.lineno)
            texts[b"t"] = "".join(traceback.format_exception(type(error), error, error.__traceback__))
            texts[b"m"] = str(error)

        self.attempt(describe)
        for kind, text in texts.items():
            host.send_text(kind, text, limit)


class Patcher:
    """Applies `PATCHES` when the code imports those modules, so that no other code pays for them."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in PATCHES:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            # A loader may serve many modules, and another version may differ.
            with contextlib.suppress(KeyError, AttributeError):
                PATCHES[module.__name__](module)

        spec.loader.exec_module = execute_and_patch
        found: ModuleSpec = spec
        return found


def patch_pyplot(module: Any) -> None:
    module.show = show_figures


def patch_pil(module: Any) -> None:
    module.Image.show = lambda image, *_, **__: show_image(image)


def patch_multiprocessing(module: Any) -> None:
    # Only a forked worker has the code's functions, and since 3.14 that is not the default.
    module._default_context._default_context = module.ForkContext()


PATCHES = {
    "matplotlib.pyplot": patch_pyplot,
    "PIL.Image": patch_pil,
    "multiprocessing.context": patch_multiprocessing,
}


def show(value: object, limit: int) -> None:
    if value is not None and os.getpid() == PID:
        host.send_text(b"v", repr(value), limit)
        if isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
            show_figure(value)
        else:
            show_image(value)


def show_image(value: object) -> None:
    has_failed = False
    for method, media_type in IMAGE_METHODS.items():
        try:
            data = getattr(value, method)() if hasattr(type(value), method) else None
            if isinstance(data, tuple):  # With metadata.
                data = data[0]
            if isinstance(data, str):
                data = data.encode() if method == "_repr_svg_" else binascii.a2b_base64(data)
        except Exception:
            has_failed = True
            continue
        if isinstance(data, bytes):
            return host.send_image(media_type, data)
    if has_failed:
        host.send(b"x")


def show_figures(*_: object, **__: object) -> None:
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is None:
        return
    figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
    # First, so that one that cannot be drawn does not fail every later call.
    pyplot.close("all")
    for figure in figures:
        if len(figure.get_children()) > 1:  # More than its background.
            show_figure(figure)


def show_figure(figure: Any) -> None:
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close(figure)
    png = io.BytesIO()
    try:
        figure.savefig(png, format="png", bbox_inches="tight")
    except BaseException:
        host.send(b"x")
        raise
    host.send_image("image/png", png.getvalue())


def hide_driver(error: BaseException) -> None:
    """Takes this file's frames out of an error, and out of those that led to it."""
    errors: list[BaseException | None] = [error]
    seen = set()
    while errors:
        each = errors.pop()
        if each is None or id(each) in seen:
            continue
        seen.add(id(each))
        errors += [each.__cause__, each.__context__]
        steps, step = [], each.__traceback__
        while step is not None:
            steps.append(step)
            step = step.tb_next
        kept = None
        for step in reversed(steps):
            if step.tb_frame.f_globals is not globals():
                kept = types.TracebackType(kept, step.tb_frame, step.tb_lasti, step.tb_lineno)
        each.with_traceback(kept)


def exit_status(error: SystemExit) -> int:
    return error.code if isinstance(error.code, int) else int(error.code is not None)


def end_fork(error: BaseException | None) -> None:
    """A forked child that reaches the end of the code ends, as in a script."""
    status = int(error is not None)
    try:
        if isinstance(error, SystemExit):
            status = exit_status(error) & 0xFF
        elif error is not None:
            hide_driver(error)
            traceback.print_exception(type(error), error, error.__traceback__)
    finally:
        os._exit(status)


if sys.hexversion < 0x03080000:
    sys.exit(f"Python {sys.version.split()[0]} is too old")
host, session = Host(), Session()
driver, sys.modules["__main__"] = sys.modules["__main__"], session.main
vars(session.main)["__builtins__"] = sys.modules["builtins"]
os.environ.setdefault("MPLBACKEND", "agg")
sys.meta_path.insert(0, Patcher())
sys.path[:] = PATH
session.serve()
