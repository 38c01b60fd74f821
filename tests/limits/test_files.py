"""What a guest can leave in its workspace, or give to `cp` and `logs`."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from capped import GIB, MIB, cloche, python, refusal, written
from support import wait_until


def test_changed_path():
    script = """
import os
os.makedirs(folder := ('d' * 99 + '/') * 29)
for size in 100, 101: open(folder + 'f' * size, 'w')
for _ in range(500): os.mkdir('n' * 200); os.chdir('n' * 200)
"""
    python(script, "--workspace=.")
    said = cloche("apply", status=None).stderr
    assert [len(str(path)) for path in Path().rglob("f*")] == [3000]
    assert said.count("left out") == 2 and "its path is too long" in said, said


def test_diff_text():
    script = f"for size in {4 * MIB}, {4 * MIB + 1}, {100 * MIB}: open(str(size), 'w').write('a' * size)"
    python(script, "--workspace=.")
    shown = cloche("diff").stdout
    assert f"\n+{'a' * 4 * MIB}\n" in shown and len(shown) < 5 * MIB
    assert all(f"binary or large: 0 bytes, now {size}\n" in shown for size in (4 * MIB + 1, 100 * MIB))


def test_a_long_diff_shows_only_what_changed():
    written("file", "".join(f"line {number}\n" for number in range(200_000)))
    cloche("run", "--workspace=.", "sed", "-i", "s/[05]$/& changed/", "file")
    shown = cloche("diff").stdout
    assert (shown.count("\n-line"), shown.count("\n+line")) == (40_000, 40_000)


def test_protected_paths():
    def run(count):
        for number in range(count):
            written(f"{number}/.envrc", "")
        return "run", "--workspace=.:rw", "sh", "-c", "! echo >0/.envrc"

    assert "Read-only" in cloche(*run(4000)).stderr
    assert "too much under" in refusal(*run(4002))


def test_copied_depth():
    cloche("create", "--name=box")

    def copy(depth):
        script = f"import os\nos.chdir('/tmp')\nfor name in ['{depth}'] + ['d'] * {depth}: os.mkdir(name); os.chdir(name)"
        cloche("exec", "box", "--", "/usr/bin/python3", "-c", script)
        return "cp", f"box:/tmp/{depth}", depth

    cloche(*copy(255))
    assert Path("255", *["d"] * 255).is_dir()
    for depth in 256, 1000:
        assert "more than 256 folders deep" in refusal(*copy(depth))


def test_background_processes():
    cloche("create", "--name=box")
    start = "exec", "--detach", "box", "--", "sleep", "600"
    names = [cloche(*start).stdout.strip() for _ in range(64)]
    assert "at most 64 background processes" in refusal(*start)
    for name in names[:20]:
        cloche("kill", "box", name)
    wait_until(lambda: cloche("ps", "box").stdout.count("running") == 44)
    cloche(*start)
    assert cloche("ps", "box").stdout.count("exited") == 16


def test_background_output():
    cloche("create", "--name=box")
    cloche("exec", "--detach", "box", "--", "sh", "-c", f"head -c {512 * MIB} /dev/zero; echo end")
    wait_until(lambda: "exited 0" in cloche("ps", "box").stdout)
    kept = cloche("logs", "box").stdout
    assert kept.endswith("\0end\n") and MIB // 2 < len(kept) <= MIB


def test_changed_bytes():
    # It is one hole. The largest that passes would be written out, which is too much for a test.
    cloche("run", "--workspace=.", "sh", "-c", f"truncate -s {4 * GIB + 1} large; echo >small")
    assert "more than 4 GiB" in cloche("apply", status=None).stderr
    assert [path.name for path in Path().iterdir()] == ["small"]


def test_a_chain_of_links():
    written("0", "")
    for number in range(1, 1000):
        Path(str(number)).symlink_to(str(number - 1))
    cloche("run", "--workspace=.", "sh", "-c", "for to in 40 41 999; do ln -s $to new$to; done")
    cloche("apply", status=None)
    assert [path.name for path in Path().glob("new*")] == ["new40"]


def test_a_shuffled_file():
    lines = [f"{number}\n" for number in range(400_000)]
    written("file", "".join(lines))
    cloche("run", "--workspace=.", "sh", "-c", "sort -o file file")
    subprocess.run(["patch", "-sp1"], input=cloche("diff").stdout.encode(), check=True)
    assert Path("file").read_text() == "".join(sorted(lines))


def test_a_folder_too_deep_to_search():
    name = "d" * 99
    subprocess.run(["bash", "-ec", f"for _ in $(seq 60); do mkdir {name}; cd {name}; done"], check=True)
    script = f"""
import os
for _ in range(60):
    os.chdir('{name}')
    print(len(os.getcwd()) if os.access('.', os.W_OK) else '')
"""
    writable = [int(length) for length in python(script, "--workspace=.:rw").stdout.split()]
    assert 2800 <= max(writable) < 2900


def test_changed_depth():
    script = """
import os
for depth in range(1, 600):
    for name in range(3): open(f'f{name}', 'w')
    os.mkdir('d'); os.chdir('d')
"""
    python(script, "--workspace=.")
    assert "its path is too deep" in cloche("apply", status=None).stderr
    assert max(len(path.parts) for path in Path().rglob("f0")) == 256
    cloche("run", "--workspace=.", "true")


@pytest.mark.parametrize(("count", "length", "kept"), [(300_001, 100, 300_000), (12_000, 2900, 11_540)])
def test_changed_paths(count, length, kept):
    script = f"""
import os
os.makedirs(folder := ('d' * 49 + '/') * {length // 50 - 1})
os.chdir(folder)
for number in range({count}): os.mknod(f'{{number:050}}')
"""
    assert "not kept: " in python(script, "--workspace=.", "--receipt=../receipt").stderr
    receipt = json.loads(Path("../receipt").read_text())
    assert (len(receipt["files"]), receipt["is_complete"]) == (10_000, False)
    assert count - int(receipt["not_kept"][0].split()[0]) == pytest.approx(kept, abs=60)
    cloche("apply")
    assert sum(len(files) for _, _, files in os.walk(".")) == pytest.approx(kept, abs=60)


def test_a_long_link():
    def is_applied(name, steps):
        Path("long").symlink_to("/".join("a" * steps))
        for number in range(60):
            Path(f"{name}{number}").symlink_to("long")
        cloche("run", "--workspace=.", "ln", "-s", "file", name)
        said = cloche("apply", status=None).stderr
        assert Path(name).is_symlink() != ("is too long to follow" in said), said
        Path("long").unlink()
        return Path(name).is_symlink()

    assert [is_applied(*case) for case in (("x", 1023), ("y", 1024), ("z", 2000))] == [True, False, False]


def test_diff_lines():
    written("most", "\n" * 499_999 + "a\n")
    written("more", "\n" * 500_000 + "a\n")
    written("far", "\n" * (4 * MIB - 2) + "a\n")
    cloche("run", "--workspace=.", "sed", "-i", "s/a/b/", "most", "more", "far")
    shown = cloche("diff").stdout
    assert shown.count("\n-a\n+b\n") == 1 and shown.count("binary or large") == 2
