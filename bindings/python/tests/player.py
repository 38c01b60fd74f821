"""Plays steps through the SDK: player.py sync|async. See tests/sdk/README.md."""

import asyncio
import dataclasses
import inspect
import json
import keyword
import shutil
import signal
import sys
from io import BytesIO

import cloche

IS_ASYNC = sys.argv[1] == "async"
LONG_FORMS = {
    "secrets": cloche.Secret,
    "mounts": cloche.Mount,
    "setup": cloche.SetupStep,
    "workspace": cloche.Workspace,
    "terminal": cloche.Terminal,
}
newest = {}


class Interrupted(BaseException):
    pass


def interrupt(*_):
    raise Interrupted


def typed(value, form=None):
    if isinstance(value, list):
        return [typed(item, form) for item in value]
    if isinstance(value, dict) and "$hex" in value:
        return bytes.fromhex(value["$hex"])
    return form(**value) if form and isinstance(value, dict) else value


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def next_of(stream):
    return await anext(stream, None) if IS_ASYNC else next(stream, None)


async def read_until(text):
    read = {"stdout": b"", "stderr": b""}
    while not (text and text.encode() in read["stdout"]) and (chunk := await next_of(newest["process"])):
        read[chunk.channel] += chunk.data
    return read


async def read_file(path):
    if IS_ASYNC:
        async with newest["files"].reader(path) as reader:
            return b"".join([piece async for piece in reader])
    with newest["files"].reader(path) as reader:
        return reader.read()


async def write_file(path, contents):
    if IS_ASYNC:
        async with newest["files"].writer(path) as writer:
            return await writer.write(contents)
    with newest["files"].writer(path) as writer:
        shutil.copyfileobj(BytesIO(contents), writer)


def named(approval):
    return approval.path.removeprefix("/")


async def named_later(approval):
    return named(approval)


def method_for(call):
    own = {
        "create": (cloche.AsyncSandbox if IS_ASYNC else cloche.Sandbox).create,
        "connect": (cloche.AsyncSandbox if IS_ASYNC else cloche.Sandbox).connect,
        "pool.create": (cloche.AsyncPool if IS_ASYNC else cloche.Pool).create,
        "sandbox.on_approval": lambda: newest["sandbox"].on_approval(named_later if IS_ASYNC else named),
        "process.read_until": read_until,
        "decisions.next": lambda: next_of(newest["decisions"]),
        "files.reader": read_file,
        "files.writer": write_file,
        "self_test.panic": lambda: (cloche.aio if IS_ASYNC else cloche).images._call(call, {}),
    }
    if call in own:
        return own[call]
    group, name = call.split(".")
    holder = newest.get(group) or getattr(cloche.aio if IS_ASYNC else cloche, group)
    return getattr(holder, name + "_" * keyword.iskeyword(name))


async def play(step, progress):
    call = step["call"]
    arguments = typed(step["arguments"], cloche.Secret)
    options = {name: typed(value, LONG_FORMS.get(name)) for name, value in step["options"].items()}
    if call in ("create", "images.pull", "images.import"):
        options["on_progress"] = lambda report: progress.append(report.step)
    result = await done(method_for(call)(*arguments, **options))
    if call in ("create", "connect", "pool.take"):
        newest.update(sandbox=result, files=result.files)
        return result.info
    opens = {"sandbox.spawn": "process", "sandbox.attach": "process", "sandbox.decisions": "decisions"}
    if opened := (opens | {"pool.create": "pool"}).get(call):
        newest[opened], result = result, None
    return result


async def main():
    signal.signal(signal.SIGALRM, interrupt)
    for line in sys.stdin:
        step, progress = json.loads(line), []
        try:
            if IS_ASYNC:
                result = await asyncio.wait_for(play(step, progress), step.get("cancel_after"))
            else:
                signal.setitimer(signal.ITIMER_REAL, step.get("cancel_after", 0))
                result = await play(step, progress)
            reply = {"result": result, "progress": progress}
        except (Interrupted, asyncio.TimeoutError):
            reply = {"cancelled": True}
        except cloche.ClocheError as error:
            reply = {"error": {"code": error.code, "message": error.message, "hint": error.hint}}
        print(json.dumps(reply, default=plain), flush=True)


def plain(value):
    return {"$hex": value.hex()} if isinstance(value, bytes) else dataclasses.asdict(value)


asyncio.run(main())
