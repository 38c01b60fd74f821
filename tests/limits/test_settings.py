"""What a user's files and flags can hold."""

import gzip
import json
import os
import re
import resource
import shutil
import tarfile
from pathlib import Path

import pytest
from capped import KIB, MEMORY, MIB, cloche, python, refusal, written
from support import CLOCHE, certify


def validate(policy, **options):
    return cloche("policy", "validate", written("policy", policy), **options)


def invalid(policy):
    return refusal("policy", "validate", written("policy", policy), status=2)


def test_the_cap_on_memory_reaches_every_process():
    # The guest's command is the last of them to be started.
    assert "MemoryError" in python(f"bytes({MEMORY})", status=1).stderr


def test_size_of_a_ca_for_a_pull():
    certify(["api.test"], Path("ca.pem").absolute())
    pull = "image", "pull", "127.0.0.1:1/a", "--upstream-ca"
    for size, is_too_large in (MIB, False), (MIB + 1, True):
        file = written("file", Path("ca.pem").read_text().ljust(size, "\n"))
        assert ("larger than 1 MiB" in refusal(*pull, file)) == is_too_large
    assert "larger than 1 MiB" in refusal(*pull, "/dev/zero")


@pytest.mark.parametrize("kind", ["policy", "srt", "ca", "secret"])
def test_file_size(kind):
    certify(["api.test"], Path("ca.pem").absolute())
    secret = {"hosts": ["api.test"], "from": {"file": "file"}}
    content, status, command = {
        "policy": ("{}", 125, ["run", "-f", "file", "true"]),
        "srt": ('{"network": {"allowedDomains": ["a.test"]}}', 2, ["policy", "import", "file"]),
        "ca": (Path("ca.pem").read_text(), 125, ["run", "--upstream-ca=file", "true"]),
        "secret": ("marigold", 125, ["run", "-f", written("p", {"secrets": {"A": secret}}), "true"]),
    }[kind]
    written("file", content.ljust(MIB, "\n"))
    cloche(*command)
    written("file", content.ljust(MIB + 1, "\n"))
    assert "larger than 1 MiB" in refusal(*command, status=status)
    Path("file").unlink()
    Path("file").symlink_to("/dev/zero")
    assert "larger than 1 MiB" in refusal(*command, status=status)


def test_yaml_text():
    def rules(segments, aliases):
        return f"network:\n allow:\n - &a a.test{'/a' * segments}\n" + " - *a\n" * aliases

    # No text takes more memory than a path of short segments.
    validate(rules(MIB // 2 - 20, 0))
    validate(rules(MIB // 8 - 20, 3))
    for policy in rules(MIB // 8, 3), rules(300_000, 90):
        assert "too large or too complex" in invalid(policy)


def test_yaml_expansion():
    def aliases(count):
        names = ", ".join(f"N{number}" for number in range(1000))
        return f"setup:\n- &a {{run: x, pass_env: [{names}]}}\n" + "- *a\n" * count

    validate(aliases(20))
    assert "too large or too complex" in invalid(aliases(100_000))
    for opening in "[", "{a: ", "- ", "? ":
        assert "policy:1:" in invalid("env: " + opening * 200_000)


@pytest.mark.parametrize(
    ("policy", "most", "past", "words"),
    [
        ("cpus: %s", 32, [33, 2**40], "CPUs|not a"),
        ("pids: %s", 2**20, [2**20 + 1, 2**40], "1048576|not a"),
        ("{rule: a.test, limit: {requests: %s, per: 1m}}", 100_000, [100_001, 2**31], "100,000 requests"),
        ("{rule: a.test, limit: {expires: %sh}}", 366 * 24, [366 * 24 + 1, 10**9], "year"),
    ],
    ids=["cpus", "pids", "requests", "expires"],
)
def test_numbers(policy, most, past, words):
    policy = f"network: {{allow: [{policy}]}}" if "rule" in policy else policy
    validate(policy % most)
    for number in past:
        said = invalid(policy % number)
        assert any(word in said for word in words.split("|")), said


def test_time_to_answer():
    cloche("run", "--ask", "--ask-timeout=24h", "true")
    for time in "86401s", "99999h":
        assert "cannot wait that long" in refusal("run", "--ask", f"--ask-timeout={time}", "true")


@pytest.mark.parametrize(
    ("flag", "most", "words"),
    [("--label=a=%s", 1000, "1,000 bytes"), ("--secret=%s@a.test", 200, "200")],
    ids=["label", "secret"],
)
def test_names(flag, most, words):
    cloche("create", flag % ("a" * most), env={"a" * most: "marigold"})
    for name in "a" * (most + 1), "a" * 100_000:
        assert words in refusal("create", flag % name, env={name: "marigold"})


def test_volume_name():
    cloche("volume", "create", "a" * 100)
    for size in 101, 100_000:
        assert "100" in refusal("volume", "create", "a" * size)


def test_secret_size():
    run, store = ["run", "--secret=A@api.test", "true"], ["secret", "set", "--file", "A"]
    cloche(*run, env={"A": "x" * 16 * KIB})
    cloche(*store, input=b"x" * 16 * KIB)
    for value in "x" * (16 * KIB + 1), "x" * 100 * KIB, "€" * 30 * KIB, "x" + " " * 100 * KIB + "x":
        assert "longer than 16 KiB" in refusal(*run, env={"A": value})
        assert "longer than 16 KiB" in refusal(*store, input=value.encode())
    with open("/dev/zero") as endless:
        assert "longer than 16 KiB" in refusal(*store, stdin=endless)


def test_secret_command_output():
    def run(script):
        secret = {"hosts": ["api.test"], "from": {"command": ["sh", "-c", script]}}
        return "run", "-f", written("policy", {"secrets": {"A": secret}}), "true"

    cloche(*run(f"printf marigold; yes '' | head -c {MIB - 8}"))
    for script in f"printf marigold; yes '' | head -c {MIB - 7}", "yes", "yes >&2":
        assert "printed more than 1 MiB" in refusal(*run(script))


def test_arguments():
    def run(count):
        # With the usual stack, the kernel would refuse them before cloche could.
        def roomy():
            resource.setrlimit(
                resource.RLIMIT_STACK, (24 * MIB, resource.getrlimit(resource.RLIMIT_STACK)[1])
            )

        words = ["x" * (16 * KIB - 9)] * count
        return cloche("run", "sh", "-c", "echo $#", "sh", *words, status=None, preexec_fn=roomy)

    assert run(127).stdout == "127\n"
    for count in 128, 350:
        assert "more than 2 MiB" in run(count).stderr


def test_folders():
    def run(count):
        mounts = [f"--mount={written(f'{number}/file', 'x').parent}:/m/{number}" for number in range(count)]
        return "run", *mounts, "sh", "-c", "cat /m/*/file"

    assert cloche(*run(64)).stdout == "x" * 64
    for count in 65, 2000:
        assert "at most 64 folders" in refusal(*run(count))


def test_published_ports():
    def run(count):
        return "run", *["--publish=0:80"] * count, "true"

    assert cloche(*run(1024)).stderr.count("port 80 is at") == 1024
    for count in 1025, 20_000:
        assert "at most 1024 ports" in refusal(*run(count))


def decision(host="a.test", **more):
    line = {"time": "", "sandbox": "", "decision": "allow", "reason": "allow_rule", "port": 443}
    return json.dumps(line | {"host": host} | more)


def suggest(lines):
    return "policy", "suggest", written("log", "".join(line + "\n" for line in lines))


def test_log_line():
    assert "a.test:443" in cloche(*suggest([decision().rjust(64 * KIB - 1)])).stdout
    for command in suggest([decision().rjust(64 * KIB + 1)]), ("policy", "suggest", "/dev/zero"):
        assert "longer than 64 KiB" in refusal(*command, status=2)


def test_log_hosts():
    lines = [decision(f"h{number}.test", method="GET", path="/") for number in range(100_000)]
    assert cloche(*suggest(lines[:20_000])).stdout.count(".test:443") == 20_000
    for count in 20_001, 100_000:
        assert "more than 20,000 hosts" in refusal(*suggest(lines[:count]), status=2)
    long = [decision(f"{'a' * 60}.h{number}.test") for number in range(20_000)]
    assert "a policy of more than 1 MiB" in refusal(*suggest(long), status=2)


def test_log_methods():
    def policy(count):
        methods = ("M" + "".join(chr(65 + int(digit)) for digit in str(number)) for number in range(count))
        return cloche(*suggest(decision(method=method, path="/a") for method in methods)).stdout

    assert "a.test:443/a" in policy(32) and "too many methods" not in policy(32)
    assert all("too many methods" in policy(count) for count in (33, 20_000))


def test_log_paths():
    def policy(count):
        return cloche(*suggest(decision(method="GET", path=f"/a/{number}") for number in range(count))).stdout

    assert '"GET a.test:443/a/*"' in policy(200_000)
    assert '"GET a.test:443"' in policy(200_001)


def test_compared_programs():
    def compare(count, status):
        rules = [{"rule": "a.test", "programs": [f"/bin/p{number}"]} for number in range(count)]
        old = written("old", {"network": {"allow": ["a.test", "b.test"]}})
        return cloche("policy", "compare", old, written("new", {"network": {"allow": rules}}), status=status)

    compare(64, 0)
    assert all("too many programs" in compare(count, 1).stdout for count in (65, 2000))


def test_shown_log_line():
    cloche("create", "--name=box", "--log=log")
    sandbox = json.loads(cloche("ls", "--json").stdout)[0]["id"]
    lines = [
        decision(f"s{size}.test", sandbox=sandbox, detail="a" * size)
        for size in (MIB - 200, MIB, 50 * MIB, 1)
    ]
    written("log", "".join(line + "\n" for line in lines))
    assert re.findall(r"s(\d+)\.test", cloche("log", "box").stdout) == [str(MIB - 200), "1"]


def test_stored_secret():
    cloche("secret", "set", "--file", "A", input=b"marigold")
    [entry] = Path(os.environ["CLOCHE_HOME"], "secrets").glob("A*")
    run, text = ("run", "--secret=A@api.test", "true"), entry.read_text().strip()
    entry.write_text(text.rjust(MIB))
    cloche(*run)
    for size in MIB + 1, 50 * MIB:
        entry.write_text(text.rjust(size))
        assert "is damaged" in refusal(*run)


def test_runtime_archive():
    def setup(size):
        """The archive ends after the part's header."""
        part = tarfile.TarInfo("cloche-kernel")
        part.size = size
        return refusal("setup", "--from", written("archive", gzip.compress(part.tobuf())), program="./cloche")

    shutil.copy(CLOCHE, "cloche")
    assert "too large" not in setup(256 * MIB)
    assert all("its cloche-kernel is too large" in setup(size) for size in (256 * MIB + 1, 2**50))


def test_agent_name():
    profile, settings = cloche("agent", "claude", "--show").stdout, {"XDG_CONFIG_HOME": str(Path.cwd())}
    for size in 32, 33:
        written(f"cloche/agents/{'a' * size}.yaml", profile)
    assert cloche("agent", "a" * 32, "--show", env=settings).stdout == profile
    for size in 33, 100_000:
        assert "there is no agent" in refusal("agent", "a" * size, "--show", env=settings)


def test_folders_above_a_mount():
    def mounting(depth):
        return "run", f"--mount=.:{'/d' * depth}", "test", "-f", f"{'/d' * depth}/file"

    written("file", "")
    cloche(*mounting(300))
    for depth in 302, 2000:
        assert "over 300 missing folders" in refusal(*mounting(depth))


def test_runner_call():
    def calling(size):
        call = b'{"command": "none", "args": {}}'.rjust(size)
        return refusal("runner", "github", "-f", written("policy", {}), input=call)

    assert "no command `none`" in calling(16 * MIB)
    assert all("16 MiB" in calling(size) for size in (16 * MIB + 1, 100 * MIB))


def test_shadows_tried():
    def is_warned(rivals):
        rules = [
            *(f"M{'A' * number} a.test/x" for number in range(rivals)),
            "GET,PUT a.test/x",
            "GET a.test/x",
        ]
        done = cloche("policy", "validate", written("policy", {"network": {"allow": rules}}))
        return "has no effect" in done.stderr

    assert [is_warned(rivals) for rivals in (7, 8, 20)] == [True, False, False]


def test_compared_budgets():
    def compare(count, status):
        def policy(name, paths):
            rules = [{"rule": f"GET a.test/{path}", "limit": {"requests": 5}} for path in paths]
            return written(name, {"network": {"allow": rules}})

        old = policy("old", ["0/**", *(f"{number}/**" for number in range(1, count))])
        return cloche("policy", "compare", old, policy("new", ["0/a"]), status=status)

    compare(1000, 0)
    assert all("other limited rules" in compare(count, 1).stdout for count in (1001, 5000))
