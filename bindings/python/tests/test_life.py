"""What is left when a sandbox, its owner or a call ends."""

import asyncio
import contextlib
import gc
import hashlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cloche import AsyncSandbox, Sandbox, errors


def children(pid):
    found = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            found += (task / "children").read_text().split()
    return found


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def eventually(happened):
    deadline = time.monotonic() + 60
    while not happened():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) / 256


def cycle(_):
    with Sandbox.create() as sandbox:
        assert sandbox.exec(["true"]).success
    return sandbox


async def async_cycles(count):
    async def worker():
        for _ in range(count // 4):
            async with AsyncSandbox.create() as sandbox:
                assert (await sandbox.exec(["true"])).success

    await asyncio.gather(*(worker() for _ in range(4)))


def test_a_thousand_cycles_leak_nothing():
    def cycles(count):
        with ThreadPoolExecutor(4) as pool:
            closed = list(pool.map(cycle, range(count // 2)))
        asyncio.run(async_cycles(count // 2))
        gc.collect()
        # A closed sandbox holds no descriptor, even while something refers to it.
        return closed

    cycles(80)
    time.sleep(0.2)
    before, memory = descriptors(), resident_mib()
    closed = cycles(1000)
    eventually(lambda: descriptors() <= before)
    assert len(closed) == 500 and children("self") == []
    assert resident_mib() - memory < 10


def test_a_forgotten_sandbox_ends_but_not_while_it_is_used():
    process = Sandbox.create().spawn(["cat"], stdin_piped=True)
    gc.collect()
    process.write("alive")
    assert next(process).data == b"alive" and children("self")
    del process
    eventually(lambda: not children("self"))


def test_a_forgotten_process_goes_on():
    with Sandbox.create() as sandbox:
        sandbox.exec(["mkfifo", "/tmp/fifo"])
        sandbox.spawn(["sh", "-c", "head -c 9000000 /dev/zero; echo still here >/tmp/fifo"])
        assert sandbox.exec(["cat", "/tmp/fifo"], timeout=60).stdout == "still here\n"


def test_a_slow_reader_holds_up_its_writer():
    piece, digest = os.urandom(1 << 20), hashlib.sha256()
    with Sandbox.create() as sandbox:
        memory = resident_mib()
        process = sandbox.spawn(["sh", "-c", "sleep 1; sha256sum"], stdin_piped=True)
        unread = sandbox.spawn(["cat", "/dev/zero"])
        for _ in range(200):
            process.write(piece)
            digest.update(piece)
            assert resident_mib() - memory < 30
        process.close_stdin()
        assert process.output().stdout.split()[0] == digest.hexdigest() and unread.is_running()


def test_closing_ends_the_calls_of_other_threads():
    with ThreadPoolExecutor(2) as pool, Sandbox.create() as sandbox:
        sandbox.exec(["mkfifo", "/tmp/fifo"])
        calls = [pool.submit(sandbox.files.read, "/tmp/fifo"), pool.submit(sandbox.exec, ["sleep", "999"])]
        time.sleep(0.2)
    assert [type(call.exception()) for call in calls] == [errors.Closed] * 2


WAITS = {
    "exec": "sandbox.exec(['sleep', '999'])",
    "write": "sandbox.spawn(['sleep', '999'], stdin_piped=True).write(bytes(1 << 24))",
    "decisions": "next(sandbox.decisions())",
    "asyncio": "asyncio.run(sleep())",
}


@pytest.mark.parametrize(
    ("wait", "sent"), [*((wait, signal.SIGINT) for wait in WAITS), ("exec", signal.SIGKILL)]
)
def test_a_signal_ends_the_owner_and_all_that_it_had(wait, sent):
    script = f"""
import asyncio, signal, cloche
signal.signal(signal.SIGINT, signal.default_int_handler)
async def sleep():
    async with cloche.AsyncSandbox.create() as sandbox:
        await sandbox.exec(['sleep', '999'])
with cloche.Sandbox.create() as sandbox:
    print(flush=True)
    {WAITS[wait]}
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as owner:
        owner.stdout.readline()
        time.sleep(0.3)
        supervisors = children(owner.pid)
        owner.send_signal(sent)
        said = owner.communicate(timeout=60)[1]
    assert owner.returncode == -sent and (b"KeyboardInterrupt" in said) == (sent == signal.SIGINT)
    assert supervisors
    eventually(lambda: not any(map(is_alive, supervisors)))


def test_a_guest_has_none_of_its_owners_signal_settings():
    script = """
import signal, cloche
for ignored in signal.SIGCHLD, signal.SIGINT:
    signal.signal(ignored, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
with cloche.Sandbox.create() as sandbox:
    print(sandbox.exec(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]).stdout)
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, timeout=60).stdout
    # The C library keeps 32 and 33 for itself.
    assert [int(mask, 16) & 0x7FFFFFFF for mask in said.split()[1::2]] == [0, 0]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_makes_its_own_sandboxes_and_spares_its_parents():
    with Sandbox.create() as sandbox:
        if (child := os.fork()) == 0:
            status = 1
            try:
                threading.Timer(60, os._exit, [2]).start()
                with pytest.raises(errors.Closed, match="forked"):
                    sandbox.exec(["true"])
                del sandbox._owner
                status = cycle(0) and 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert sandbox.exec(["echo", "spared"]).stdout == "spared\n"
