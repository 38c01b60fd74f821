"""Writes each SDK's generated files, or with `--check` fails if one is out of date.

cloche-schema | python3 -m bindings.generate [--check]
"""

import json
import sys
from pathlib import Path

from . import go, model, python, ruby, typescript

BINDINGS = Path(__file__).parent.parent


def main() -> int:
    described = model.read(json.load(sys.stdin))
    files = python.emit(described) | typescript.emit(described) | go.emit(described) | ruby.emit(described)
    stale = [name for name, text in files.items() if not _holds(BINDINGS / name, text)]
    for name in stale:
        if "--check" in sys.argv:
            print(f"bindings/{name} is out of date: run `make generate`", file=sys.stderr)
        else:
            (BINDINGS / name).write_text(files[name])
    return int(bool(stale) and "--check" in sys.argv)


def _holds(path: Path, text: str) -> bool:
    return path.exists() and path.read_text() == text


sys.exit(main())
