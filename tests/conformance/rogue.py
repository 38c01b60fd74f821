"""Root in a VM: it freezes the agent, takes its port, and breaks the protocol in the way that its argument names."""

import ctypes
import itertools
import os
import sys
import time

PIDFD_GETFD = 438
COMMAND = 1
CHUNK = 64 << 10


def head(kind, number):
    return bytes([kind << 5 | 27]) + number.to_bytes(8, "big")


def cbor(value):
    if value is False:
        return b"\xf4"
    if isinstance(value, int):
        return head(0, value)
    if isinstance(value, bytes):
        return head(2, len(value)) + value
    if isinstance(value, str):
        return head(3, len(value)) + value.encode()
    if isinstance(value, list):
        return head(4, len(value)) + b"".join(map(cbor, value))
    return head(5, len(value)) + b"".join(cbor(key) + cbor(item) for key, item in value.items())


def framed(body):
    return len(body).to_bytes(4, "big") + body


def about(command, message):
    return framed(cbor({"Command": [command, message]}))


def blind_credit():
    """Asks for more input for ever, and reads none."""
    while True:
        time.sleep(0.04)
        yield about(COMMAND, {"StdinCredit": CHUNK})


def false_stop():
    """Says that the command has stopped, and never that it has ended."""
    yield framed(cbor({"Stopped": {"id": COMMAND, "by_signal": False, "out_of_memory": False}}))
    while True:
        time.sleep(1)
        yield about(COMMAND, {"Output": ["Stdout", b"x"]})


ANSWER = framed(cbor({"Calls": [1, {"path": "x" * 60_000, "names": []}]}))
WAYS = {
    "honest": [about(COMMAND, {"Output": ["Stdout", b"forged"]})],
    "huge frame": [b"\xff" * 8],
    "huge length inside": [framed(cbor({"Command": [COMMAND, {"Output": ["Stdout", b""]}]})[:-9] + head(2, 1 << 62))],
    "deep nesting": [framed(head(5, 1) + cbor("Stopped") + head(5, 1) + cbor("x") + b"\x81" * 60_000)],
    "unknown message": [framed(cbor("\x1b[2J"))],
    "unknown stream": [about(999, {"Output": ["Stdout", b"x"]})],
    "out of turn": [framed(cbor("Ready"))],
    "flood of output": itertools.repeat(about(COMMAND, {"Output": ["Stdout", bytes(CHUNK)]}) * 16),
    "flood of nothing": itertools.repeat(about(COMMAND, {"Output": ["Stdout", b""]}) * 1000),
    "flood of answers": itertools.repeat(ANSWER * 16),
    "blind credit": blind_credit(),
    "false stop": false_stop(),
    "half a frame": [ANSWER[:1000]],
    "silence": [],
}

way = WAYS[sys.argv[1]]
print("ready", flush=True)
# The owner sends this once the agent has nothing left to say.
os.read(0, 1)
number = next(int(name) for name in os.listdir("/proc/1/fd") if "vport" in os.readlink(f"/proc/1/fd/{name}"))
port = ctypes.CDLL(None).syscall(PIDFD_GETFD, os.pidfd_open(1), number, 0)
os.mkdir("/sys/fs/cgroup/ice")
for name in ["procs", "freeze"]:
    with open(f"/sys/fs/cgroup/ice/cgroup.{name}", "w") as switch:
        switch.write("1")
os.set_blocking(port, True)
for piece in way:
    while piece:
        piece = piece[os.write(port, piece) :]
time.sleep(999)
