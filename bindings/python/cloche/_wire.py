"""Python's values, to and from the wire's JSON and bytes."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from datetime import timedelta
from typing import Any, Literal, NamedTuple, TypeAlias, cast

from ._error import error
from ._native import Operation

Data: TypeAlias = bytes | bytearray | memoryview | str
"""Text is sent as UTF-8."""
Duration: TypeAlias = float | str | timedelta
"""Seconds, or text such as `10m`."""
Path: TypeAlias = str | os.PathLike[str]

_PIECE = 256 << 10


class Chunk(NamedTuple):
    """Some of a command's output. It may end in the middle of a character."""

    channel: Literal["stdout", "stderr"]
    data: bytes


class Event(NamedTuple):
    kind: str
    value: Any
    data: bytes


def start(name: str, target: str, request: dict[str, object]) -> Operation:
    attached: list[bytes] = []

    def plain(value: object) -> object:
        if isinstance(value, bytes):
            attached.append(value)
            return [sum(map(len, attached[:-1])), len(value)]
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, timedelta):
            return value.total_seconds()
        if dataclasses.is_dataclass(value):
            return vars(value)
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, Sequence | AbstractSet):
            return list(value)
        raise TypeError(f"cloche takes no value of the type {type(value).__name__}")

    # Rust refuses NaN, and names the option.
    encoded = json.dumps({key: value for key, value in request.items() if value is not None}, default=plain)
    return Operation(name, target, encoded, b"".join(attached))


def read(raw: tuple[str, str, bytes]) -> Event:
    kind, encoded, data = raw
    value: Any = json.loads(encoded) if encoded else None
    if kind == "error":
        raise error(value["code"], value["message"], value["hint"], value["console"])
    return Event(kind, value, data)


def as_bytes(data: Data | None) -> bytes | None:
    if data is None or isinstance(data, bytes):
        return data
    return data.encode() if isinstance(data, str) else memoryview(data).tobytes()


def unparsed(value: object, key: str) -> object:
    """A path is never read as a short form: a folder's name may end in `:rw`."""
    if isinstance(value, os.PathLike):
        return {key: value}
    is_list = isinstance(value, Sequence | AbstractSet) and not isinstance(value, str)
    return [unparsed(item, key) for item in cast("Sequence[object]", value)] if is_list else value


def pieces(data: Data) -> Iterator[bytes]:
    view = memoryview(as_bytes(data) or b"")
    return (view[at : at + _PIECE].tobytes() for at in range(0, len(view), _PIECE))


def span(place: Any, data: bytes) -> bytes:
    return data[place[0] : place[0] + place[1]]


def text(place: Any, data: bytes) -> str:
    return span(place, data).decode(errors="replace")


def as_chunk(event: Event) -> Chunk:
    return Chunk("stdout" if event.kind == "stdout" else "stderr", event.data)


def unread_input() -> BrokenPipeError:
    return BrokenPipeError("the command's input is closed; is it running, with `stdin_piped=True`?")
