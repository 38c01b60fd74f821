"""What a repository, or a guest's git, can hold."""

import os
import subprocess
from pathlib import Path

import pytest
from capped import MIB, cloche, refusal, with_git, written
from support import CLOCHE

HOOKS = "[core]\nhooksPath = mine\n"
PLANT = "sh", "-c", "echo >beside; mkdir -p mine; echo planted >mine/pre-commit"


def repository(settings):
    subprocess.run(["git", "init", "-q"], check=True)
    written(".git/config", settings)
    written("mine/pre-commit", "")


def including(count):
    return "[include]\n" + "".join(f"path = {number}\n" for number in range(count))


@pytest.mark.parametrize(
    ("sized", "most", "far"),
    [(lambda size: HOOKS.rjust(size, "\n"), MIB, 20 * MIB), (lambda n: HOOKS + including(n), 99, 50_000)],
)
def test_git_settings(sized, most, far):
    repository(sized(most))
    assert "Read-only" in cloche("run", "--workspace=.:rw", *PLANT, status=2).stderr
    Path("beside").unlink()
    for size in most + 1, far:
        repository(sized(size))
        for workspace in ".:rw", ".", "mine", "..":
            assert ".git/config` holds or includes too much" in refusal("run", "-w", workspace, *PLANT)
    # They may grow while a guest runs.
    repository(sized(most))
    command = [CLOCHE, "run", "--workspace=.", "sh", "-c", f"{PLANT[2]}; echo; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        repository(sized(most + 1))
    assert "it may be protected" in cloche("apply", status=None).stderr
    assert not Path("mine/pre-commit").read_text() and not Path("beside").exists()


def test_settings_that_include_themselves():
    repository(f"{HOOKS}[include]\npath = config\npath = ../.git/config\n")
    assert "Read-only" in cloche("run", "--workspace=.:rw", *PLANT, status=2).stderr


def test_a_copy_may_have_any_number_of_protected_paths():
    for number in range(5000):
        written(f"{number}/.envrc", "")
    written("last/.git/config", HOOKS)
    cloche("run", "--workspace=.", "sh", "-c", f"cd last; {PLANT[2]}")
    cloche("apply", status=None)
    assert sorted(os.listdir("last")) == [".git", "beside"]


def test_git_settings_in_a_copy():
    subprocess.run(["git", "init", "-q"], check=True)
    written(".git/config.old", "[a]\nb = c\n".rjust(MIB, "\n") + "d = e\n" * MIB)
    assert cloche("run", "--workspace=.", "cat", ".git/config.old").stdout == "[a]\nb = c\n"


def test_new_branches():
    git = "git -c user.name=a -c user.email=a@a.test"
    subprocess.run(f"git init -qb main && {git} commit -qm first --allow-empty", shell=True, check=True)

    def make(count):
        script = f"""commit=$({git} commit-tree -m next -p HEAD HEAD:)
            seq -f "%.0f" {count} | sort | sed "s|^|$commit refs/heads/b|" >.git/packed-refs"""
        cloche("run", "--workspace=.", "sh", "-ec", script)
        said = cloche("apply", status=None).stderr
        return said, subprocess.check_output(["git", "for-each-ref", "refs/cloche"]).count(b"\n")

    for count in 1001, 10_000:
        said, refs = make(count)
        assert "more than 1000 new branches" in said and refs == 0
    assert make(1000)[1] == 1000


def test_bundle_size():
    def packing(bundle):
        header = r"printf '# v2 git bundle\n\n'"
        return with_git(Path(), f'[ "$4" != bundle ] || {{ {header}; {bundle}; }}')

    packing(f"head -c {500 * MIB} /dev/zero")
    [bundle] = Path(os.environ["CLOCHE_HOME"]).rglob("commits")
    assert bundle.stat().st_size == 500 * MIB + 17
    bundle.unlink()
    for endless in "cat /dev/zero", "cat /dev/zero >&2":
        assert "they pass 1 GiB" in packing(endless).stderr
    cloche("apply", status=None)
    assert Path("file").exists()


def test_lists_of_refs():
    def listing(size):
        lines = f"seq -f '%040.0f refs/heads/b' 1e9 | head -c {size}"
        return with_git(Path(), f'[ "$5" != --heads ] || {lines}').stderr

    assert "could not pack" not in listing(64 * MIB)
    assert all("lists of refs 64 MiB" in listing(size) for size in (64 * MIB + 1, 9000 * MIB))


def test_notes_of_lost_commits():
    script = "for name in $(seq 30); do git init -q $name; git -C $name commit -qm a --allow-empty; done"
    names = {f"GIT_{who}_{what}": "a" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    subprocess.run(script, shell=True, check=True, env=os.environ | names)
    with_git(Path(), "exit 1", "for name in $(seq 30); do echo >$name/.git/refs/heads/new; done")
    said = cloche("apply", status=None).stderr
    assert said.count("could not pack") == 24 and "6 more repositories" in said, said


def test_git_index():
    written(".gitignore", "build\n")
    written("build/tracked", "")
    subprocess.run("git init -q && git add -f build", shell=True, check=True)
    os.truncate(".git/index", 600 * MIB)
    cloche("run", "--workspace=.", "sh", "-c", "echo new | tee build/tracked build/other")
    cloche("apply")
    assert {file.name: file.read_text() for file in Path("build").iterdir()} == {"tracked": "new\n"}


def test_reflog():
    subprocess.run(["git", "init", "-q"], check=True)
    written(".git/logs/HEAD", ("a" * 1023 + "\n") * (200 * 1024))
    assert cloche("run", "--workspace=.", "stat", "-c%s", ".git/logs/HEAD").stdout == f"{64 * MIB}\n"


def test_git_objects():
    git = "git -c user.name=a -c user.email=a@a.test -c core.bigFileThreshold=1m"
    subprocess.run(f"git init -qb main && {git} commit -qm first --allow-empty", shell=True, check=True)

    def applied(script):
        cloche("run", "--workspace=.", "sh", "-ec", script)
        return cloche("apply", status=None).stderr

    def message(size):
        return f"head -c {size} /dev/zero | tr '\\0' a | {git} commit-tree HEAD: >.git/refs/heads/long"

    large = f"truncate -s {480 * MIB} large; {git} add large; {git} commit -qm large; rm large"
    assert all("its commits are under" in applied(script) for script in (large, message(99 * MIB)))
    assert "git did not take the commits" in applied(message(101 * MIB))
