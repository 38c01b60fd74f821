"""Runs the executable under the caps. Each process that it starts inherits the one on memory."""

import json
import os
import subprocess
from pathlib import Path

from support import CLOCHE

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MEMORY = 384 * MIB
SECONDS = 120
CAPPED = "prlimit", f"--data={MEMORY}", "--core=0"


def cloche(*arguments, status=0, env=None, input=b"", program=CLOCHE, **options):
    """Checks the status, unless that is None. The output keeps its line ends, and must be UTF-8."""
    done = subprocess.run(
        [*CAPPED, program, *map(str, arguments)],
        env=os.environ | (env or {}),
        input=None if "stdin" in options else input,
        capture_output=True,
        timeout=SECONDS,
        check=False,
        **options,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert status in (None, done.returncode), (
        f"{done.returncode}\n{done.stdout[-999:]}\n{done.stderr[-2000:]}"
    )
    return done


def refusal(*arguments, status=125, **options):
    """The error's words, which stay short whatever was refused."""
    words = cloche(*arguments, status=status, **options).stderr
    assert "error: " in words and len(words) < 8 * KIB, words[:2000]
    return words


def python(script, *flags, **options):
    return cloche("run", *flags, "--", "/usr/bin/python3", "-c", script, **options)


def written(name, content):
    """Writes a file: bytes, text, or anything else as JSON."""
    text = content if isinstance(content, (str, bytes)) else json.dumps(content)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name).absolute()


def lines_of(log):
    return [json.loads(line) for line in Path(log).read_text().splitlines()]


def with_git(folder, script, work="echo >.git/refs/heads/new"):
    """Changes a file and a ref in a copy of `folder`, in a guest whose git is this script."""
    subprocess.run(["git", "init", "-q", folder], check=True)
    flags = f"--workspace={folder}", "--env=PATH=/tmp/bin:/usr/bin"
    plant = f"echo >file; {work}; mkdir /tmp/bin; cat >/tmp/bin/git; chmod +x /tmp/bin/git"
    return cloche("run", *flags, "sh", "-ec", plant, input=f"#!/bin/sh\n{script}\n".encode(), status=None)
