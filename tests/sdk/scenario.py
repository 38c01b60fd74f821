"""Plays bindings/scenario.yaml through one SDK's player: scenario.py PLAYER...

SCENARIO=TEXT plays only the cases whose names hold that text. See README.md.
"""

import json
import os
import random
import string
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import yaml

SCENARIO = Path(__file__).resolve().parents[2] / "bindings/scenario.yaml"
# It only keeps a failure from hanging.
PATIENCE = 120


def expand(value, variables):
    match value:
        case {"bytes": text}:
            return {"$hex": expand(text, variables).encode().hex()}
        case {"noise": length}:
            return {"$hex": random.Random(length).randbytes(length).hex()}
        case dict():
            return {key: expand(item, variables) for key, item in value.items()}
        case list():
            return [expand(item, variables) for item in value]
        case str():
            return string.Template(value).safe_substitute(variables)
    return value


def as_text(value):
    if isinstance(value, dict) and "$hex" in value:
        return bytes.fromhex(value["$hex"]).decode(errors="replace")
    return value if isinstance(value, str) else json.dumps(value)


def matches(wanted, found):
    match wanted:
        case {"contains": text}:
            return text in as_text(found)
        case {"lacks": text}:
            return bool(found) and text not in as_text(found)
        case {"any": item}:
            return isinstance(found, list) and any(matches(item, each) for each in found)
        case {"none": item}:
            return isinstance(found, list) and not any(matches(item, each) for each in found)
        case dict():
            return isinstance(found, dict) and all(
                matches(item, found.get(key)) for key, item in wanted.items()
            )
        case list():
            return isinstance(found, list) and len(found) == len(wanted) and all(map(matches, wanted, found))
        case None:
            # Go has no absent string.
            return found in (None, "")
    return wanted == found and isinstance(wanted, bool) == isinstance(found, bool)


def ask(player, step):
    request = {"call": step["call"], "arguments": step.get("with", []), "options": step.get("options", {})}
    if "cancel_after" in step:
        request["cancel_after"] = step["cancel_after"]
    watchdog = threading.Timer(PATIENCE, player.kill)
    watchdog.start()
    try:
        print(json.dumps(request), file=player.stdin, flush=True)
        return json.loads(player.stdout.readline() or '"the player ended"')
    finally:
        watchdog.cancel()


def play(player, step, variables):
    if "host" in step:
        paths = {name: Path(variables["FOLDER"], name) for name in step["host"]}
        found = {name: path.read_text() if path.exists() else False for name, path in paths.items()}
        assert found == step["host"], f"the host has {found}, not {step['host']}"
        return
    reply = ask(player, step)
    if "cancel_after" in step:
        wanted = {"cancelled": True}
    elif "fails" in step:
        wanted = {"error": step["fails"]}
    else:
        wanted = {"result": step["gives"]} if "gives" in step else {}
    wanted |= {"progress": step["progress"]} if "progress" in step else {}
    is_unexpected = "error" not in wanted and "error" in reply
    assert matches(wanted, reply) and not is_unexpected, f"wanted {wanted!s:.600}\n  got {reply!s:.900}"
    variables |= {name: reply["result"][key] for name, key in step.get("save", {}).items()}


def play_case(command, case):
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, "folder").resolve()
        folder.mkdir()
        variables = {name: os.environ[name] for name in ("API_PORT", "API_CA", "TOKEN")} | {
            "FOLDER": str(folder)
        }
        for name, text in expand(case.get("files", {}), variables).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        env = os.environ | {"CLOCHE_HOME": f"{root}/home"}
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
        ) as player:
            for number, step in enumerate(case["steps"], 1):
                try:
                    play(player, expand(step, variables), variables)
                except AssertionError as failure:
                    player.kill()
                    return f"step {number}, {step.get('call', 'host')}: {failure}"
        return f"the player exited with {player.returncode}" if player.returncode else None


def main():
    cases = yaml.safe_load(SCENARIO.read_text())["cases"]
    failures = {
        case["name"]: play_case(sys.argv[1:], case)
        for case in cases
        if os.environ.get("SCENARIO", "") in case["name"]
    }
    for name, failure in failures.items():
        print(f"scenario: {name} ... {'FAILED at ' + failure if failure else 'ok'}")
    failed = sum(map(bool, failures.values()))
    print(f"test result: {'FAILED' if failed else 'ok'}. {len(failures) - failed} passed; {failed} failed")
    return 1 if failed or not failures else 0


sys.exit(main())
