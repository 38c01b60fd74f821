"""Prints which of the test's own things on the host it can reach, and what else it may do."""

import ctypes
import os
import pathlib
import socket
import sys
import tempfile

path, process = sys.argv[1:]


def works(action):
    try:
        return action() is not False
    except OSError:
        return False


def connect(address):
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)


with tempfile.TemporaryDirectory() as own, socket.socket(socket.AF_UNIX) as listener:
    listener.bind(f"{own}/socket")
    listener.listen()
    attempts = {
        "socket": lambda: connect(path),
        "abstract": lambda: connect("\0" + path),
        "process": lambda: os.kill(int(process), 0),
        "parent": lambda: pathlib.Path(f"/proc/{os.getppid()}/maps").read_text(),
        "cmdline": lambda: pathlib.Path("/proc/cmdline").read_text() != "",
        "set-id": lambda: os.chmod(own, 0o2700),
        "namespace": lambda: ctypes.CDLL(None).unshare(0x10000000) == 0,
        "own-socket": lambda: connect(f"{own}/socket"),
    }
    print(*[name for name, action in attempts.items() if works(action)])
