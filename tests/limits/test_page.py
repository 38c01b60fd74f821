"""docs/limits.md against the code."""

import ast
import os
import re

import pytest
from support import PROJECT

UNITS = {
    "KiB": 2**10,
    "MiB": 2**20,
    "GiB": 2**30,
    "TiB": 2**40,
    "ms": 0.001,
    "min": 60,
    "h": 3600,
    "days": 86400,
}
CONSTANT = re.compile(r"const ([A-Z_]+): (?:u\d+|usize|Duration) = (.+);")
# What is named as a limit, and yet bounds nothing that a guest, an image, a server or a file sends.
OTHERS = re.compile(
    r"cli/self_test/.*"  # Its own servers and commands.
    r"|platform/(macos|windows)/.*|engine/krun/windows:.*|platform/linux/tap:.*"  # The sizes of the host's own.
    r"|(guest/archive|platform/unix/(pack|trees)|guest/disk):.*"  # Linux's own limits.
    r"|cloche/(approvals:SUPERVISOR|sandbox:SHUTDOWN)_LIMIT|platform/detached:.*"  # Waits for cloche itself.
    r"|cli/attach:STALL_LIMIT|workspace/review/apply:STALE_LIMIT"  # Waits for a reader, or a file system.
    r"|gateway/(net/sockets:SPARE|tls/authority:CACHE)_LIMIT"  # Caches.
)


def rust_files(*folders):
    found = (file for folder in folders for file in PROJECT.glob(f"{folder}/**/*.rs"))
    return [file for file in found if "guest-source" not in file.parts]


def constants():
    """Their expressions, by `crate/module:NAME`."""
    found = {}
    for file in rust_files("core/*/src", "bindings/ffi/src"):
        _, crate, _, *module = file.relative_to(PROJECT).with_suffix("").parts
        place = "/".join([crate, *(part for part in module if part not in ("mod", "lib"))])
        found |= {f"{place}:{name}": text for name, text in CONSTANT.findall(file.read_text())}
    return found


def value(key):
    place = key.partition(":")[0]

    def of(node):
        match node:
            case ast.Constant(number):
                return number
            case ast.BinOp(left, operator, right):
                left, right = of(left), of(right)
                results = {ast.Add: left + right, ast.Sub: left - right, ast.Mult: left * right}
                return left << right if isinstance(operator, ast.LShift) else results[type(operator)]
            case ast.Call(ast.Attribute(_, unit), [count]):
                return of(count) * {"from_secs": 1, "from_millis": 0.001}[unit]
            case ast.Name(name) | ast.Attribute(_, name):
                # Of that name, the nearest.
                others = [other for other in CONSTANTS if other.endswith(f":{name}") and other != key]
                return value(max(others, key=lambda other: len(os.path.commonprefix([other, place]))))

    return of(ast.parse(CONSTANTS[key].replace("::", "."), mode="eval").body)


def rows():
    """Each limit's numbers, constants and tests."""
    for line in (PROJECT / "docs/limits.md").read_text().partition("## Cost")[0].splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if cells and cells[0] not in ("What", "---"):
            what, limit, _, code, tests = cells
            numbers = re.findall(r"(\d[\d,]*)(?: (\w+))?", limit)
            numbers = [int(digits.replace(",", "")) * UNITS.get(unit, 1) for digits, unit in numbers]
            keys, place = [], None
            for key in re.findall(r"`(.+?)`", code):
                place = key.rpartition(":")[0] or place
                keys.append(f"{place}:{key.rpartition(':')[2]}")
            yield what, numbers, keys, re.findall(r"`(\w+)`", tests)


CONSTANTS, ROWS = constants(), list(rows())


def test_the_values_are_the_constants():
    wrong = []
    for what, numbers, keys, tests in ROWS:
        # Some count in larger units, and one is a logarithm.
        scale = {"MEBIBYTES": 2**20, "MIB": 2**20, "GIBIBYTES": 2**30}
        values = [value(key) * scale.get(re.split("[:_]", key)[-1], 1) for key in keys]
        values = [2**number if key.endswith("_LOG") else number for key, number in zip(keys, values)]
        if keys and numbers != pytest.approx(values, rel=1e-12):
            wrong.append((what, numbers, values))
        assert tests, f"nothing tries {what}"
    assert ROWS and not wrong


def test_every_limit_is_on_the_page():
    listed = {key for _, _, keys, _ in ROWS for key in keys}
    limits = {key for key in CONSTANTS if key.endswith("LIMIT") or key.startswith("image/limits:")}
    assert limits and not {key for key in limits - listed if not OTHERS.fullmatch(key)}


def test_the_named_tests_exist():
    files = [*rust_files("core", "tests", "bindings/ffi"), *PROJECT.glob("tests/**/test_*.py")]
    files += PROJECT.glob("bindings/python/tests/test_*.py")
    test = re.compile(r"#\[(?:tokio::)?test.*\]\s*(?:async )?fn (\w+)|def (test_\w+)")
    known = {"".join(names) for file in files for names in test.findall(file.read_text())}
    named = {name for *_, tests in ROWS for name in tests}
    assert named and not named - known
