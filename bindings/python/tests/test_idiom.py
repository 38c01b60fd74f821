"""The scenario, the examples, and what is particular to Python."""

import asyncio
import io
import os
import pickle
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest

import cloche
from cloche import AsyncSandbox, Sandbox, Secret, errors

ROOT = Path(__file__).parents[3]


@pytest.fixture
def sandbox():
    with Sandbox.create() as sandbox:
        yield sandbox


@pytest.mark.parametrize("form", ["sync", "async"])
def test_the_scenario(form):
    player = [sys.executable, Path(__file__).with_name("player.py"), form]
    subprocess.run([sys.executable, ROOT / "tests/sdk/scenario.py", *player], check=True)


def run_example(name, *arguments):
    command = [sys.executable, ROOT / "sdk-examples/python" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_ci_example(tmp_path):
    ran = run_example("ci_task.py", tmp_path, "echo built | tee artefact; exit 3")
    assert (ran.returncode, ran.stdout[:6]) == (3, "built\n"), ran.stderr
    assert "+built" in ran.stdout and not (tmp_path / "artefact").exists()


def test_a_diff_past_its_limit_can_be_had_in_parts(tmp_path):
    with Sandbox.create(workspace=cloche.Workspace(tmp_path)) as sandbox:
        fill = "head -c 4000000 /dev/zero | tr '\\0' a >0; for name in $(seq 16); do cp 0 $name; done"
        sandbox.exec(["sh", "-ec", fill])
    assert len(sandbox.diff(paths=[str(name) for name in range(16)])) > 64_000_000
    with pytest.raises(errors.LimitReached, match="larger than 64 MiB"):
        sandbox.diff()


def test_commits_that_are_lost_are_named(tmp_path):
    with Sandbox.create(workspace=cloche.Workspace(tmp_path)) as sandbox:
        commit = "git -c user.name=a -c user.email=a@a.test commit -qm first --allow-empty"
        sandbox.exec(["sh", "-ec", f"git init -q sub; cd sub; {commit}"])
    [lost] = sandbox.change_set().not_kept
    assert "commits in `sub/.git`" in lost


def test_a_size_needs_its_unit():
    with pytest.raises(errors.InvalidArgument, match="`memory` is not valid") as refusal:
        Sandbox.create(memory=512)
    assert "512M" in refusal.value.hint


def test_the_approvals_example(tmp_path):
    ran = run_example("approvals.py", tmp_path / "receipt.json")
    asked, denied = ran.stdout.split("denied")
    assert asked == "asked for GET /whoami\nasked for DELETE /whoami\n", ran.stderr
    assert "DELETE /whoami" in denied and "GET" not in denied


def test_the_long_lived_example():
    counts = [run_example("long_lived.py", "example", "echo >>~/runs; wc -l <~/runs") for _ in range(2)]
    cloche.sandboxes.stop("example")
    counts.append(run_example("long_lived.py", "example", "wc -l <~/runs"))
    cloche.sandboxes.remove("example")
    assert [ran.stdout for ran in counts] == ["1\n", "2\n", "2\n"], counts


def test_the_model_example():
    ran = run_example("model_code.py")
    assert "cloche_" in ran.stdout and "200" in ran.stdout and os.environ["TOKEN"] not in ran.stdout, ran


def test_the_package_has_the_command_and_its_types():
    ran = subprocess.run(
        [sys.executable, "-m", "cloche", "run", "--", "echo", "hello"], capture_output=True, check=True
    )
    assert ran.stdout == b"hello\n"
    assert Path(cloche.__file__).with_name("py.typed").exists()


def test_pythons_own_values_are_taken(tmp_path):
    with Sandbox.create(
        workspace=tmp_path, allow={"api.test"}, timeout=timedelta(milliseconds=300)
    ) as sandbox:
        assert sandbox.exec(("pwd",), timeout="1m").stdout == f"{tmp_path}\n"
        assert sandbox.exec(["cat"], stdin="é", timeout=60).stdout_bytes == "é".encode()
        assert sandbox.exec(["cat"], stdin=bytearray(b"\xff"), timeout=60).stdout_bytes == b"\xff"
        assert sandbox.exec(["sleep", "99"]).timed_out


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"allow": "api.test"}, "`allow` is not valid\nhint: give a list"),
        ({"timeout": float("nan")}, "`timeout` is not valid"),
        ({"timeout": -1}, "`timeout`: `-1` is not a duration"),
        ({"cpus": -1}, "`cpus` is not valid\nhint: give a whole number"),
        ({"engine": "docker"}, "give one of `krun`, `qemu`, `process`"),
        ({"env": {"A": "\ud800"}}, "`env.A` is not valid"),
        ({"workspace": {"path": ".", "hid": []}}, "no option `workspace.hid`\nhint: the nearest is `hide`"),
        ({"secrets": [Secret("A", "marigold")]}, "`secrets[0].hosts` is not valid"),
        ({"secrets": "marigold"}, "`secrets` is not valid"),
    ],
)
def test_a_wrong_option_is_named_and_never_quoted(options, said):
    with pytest.raises(errors.InvalidArgument) as raised:
        Sandbox.create(**options)
    assert said in str(raised.value) and "marigold" not in str(raised.value)


def test_a_path_is_never_a_short_form(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work:rw").mkdir()
    for workspace, is_live in [(tmp_path / "work:rw", False), (f"{tmp_path}/work:rw", True)]:
        with Sandbox.create(workspace=workspace) as sandbox:
            assert sandbox.exec(["touch", "new"]).success
        assert bool(list(tmp_path.glob("*/new"))) == is_live


def test_errors_are_pythons_own(sandbox):
    with pytest.raises(FileNotFoundError) as raised:
        sandbox.files.read("/missing")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), copy.code, str(copy)) == (errors.FileNotFound, "file_not_found", str(raised.value))


def test_a_secret_does_not_print_its_value():
    assert "api.test" in repr(secret := Secret("A", ["api.test"], value="marigold"))
    assert "marigold" not in repr(secret)


def test_files_are_file_objects(sandbox):
    with io.TextIOWrapper(sandbox.files.writer("/tmp/lines")) as file:
        file.writelines(f"{number}\n" for number in range(50_000))
    with io.TextIOWrapper(io.BufferedReader(sandbox.files.reader("/tmp/lines"))) as file:
        assert [int(line) for line in file] == list(range(50_000))


def test_a_closed_file_gives_no_more(sandbox):
    with sandbox.files.reader("/etc/passwd") as file:
        assert file.read(1) == b"r"
    with pytest.raises(ValueError, match="closed"):
        file.read(1)


def test_a_sandbox_that_was_not_created_says_so():
    with pytest.raises(errors.InvalidArgument, match="from `create`"):
        Sandbox().exec(["true"])


def test_input_that_is_not_piped_is_a_broken_pipe(sandbox):
    with sandbox.spawn(["sleep", "99"]) as process, pytest.raises(BrokenPipeError):
        process.write("text")


def test_a_waiting_call_lets_other_threads_run(sandbox):
    sandbox.exec(["mkfifo", "/tmp/fifo"])
    writer = threading.Timer(0.2, sandbox.files.write, ["/tmp/fifo", "from a thread"])
    writer.start()
    assert sandbox.exec(["cat", "/tmp/fifo"], timeout=60).stdout == "from a thread"
    writer.join()


def test_endless_output_starves_no_task():
    async def drain(process):
        async for _ in process:
            pass

    async def main():
        async with AsyncSandbox.create() as sandbox, sandbox.spawn(["cat", "/dev/zero"]) as process:
            draining = asyncio.create_task(drain(process))
            outputs = await asyncio.gather(*(sandbox.exec(["echo", str(number)]) for number in range(500)))
            assert not draining.done()
            draining.cancel()
            return [int(output.stdout) for output in outputs]

    assert asyncio.run(main()) == list(range(500))


def test_a_cancelled_read_loses_nothing():
    async def main():
        sandbox = await asyncio.create_task(AsyncSandbox.create())
        async with (
            sandbox,
            sandbox.spawn(["sh", "-c", "for n in $(seq 40); do echo $n; sleep 0.01; done"]) as process,
        ):
            read, cancelled = b"", 0
            while not read.endswith(b"40\n"):
                reading = asyncio.ensure_future(anext(process))
                await asyncio.sleep(0.001)
                reading.cancel()
                try:
                    read += (await reading).data
                except asyncio.CancelledError:
                    cancelled += 1
            return read, cancelled

    read, cancelled = asyncio.run(main())
    assert read.split() == [b"%d" % number for number in range(1, 41)] and cancelled
