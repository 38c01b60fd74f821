"""Limits on time. Each is waited out in full, so they all wait together."""

import json
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from capped import cloche, python, refusal, with_git, written
from layers import END, entry, layout
from support import CLOCHE
from wire import answering, reply

API = "--resolve=api.test=127.0.0.1"
TOKENS = b'{"access_token":"marigold-access"}'


def a_silent_server(_):
    script = "curl -sS http://api.test/; curl -sS https://api.test/"
    done = cloche("run", API, "--allow=GET api.test/", "sh", "-c", script, status=None)
    assert done.stdout.startswith("{") and "timed out" in done.stderr, done


def half_a_client_hello(_):
    script = r"""
import socket
link = socket.create_connection(('api.test', 443))
link.sendall(b'\26\3\1\1\0\1')
try: print(link.recv(1))
except ConnectionResetError: print(b'')
"""
    assert python(script, API, "--allow=api.test").stdout == "b''\n"


def a_secrets_command(_):
    def run(seconds):
        source = {"command": ["sh", "-c", f"sleep {seconds}; echo marigold"]}
        policy = {"secrets": {"A": {"hosts": ["api.test"], "from": source}}}
        return "run", "-f", written("command", policy), "true"

    cloche(*run(2))
    assert "more than 30 s" in refusal(*run(600))


def a_reply_with_tokens(_):
    def ask(path):
        secret = {"hosts": ["http://api.test"], "from": {"oauth": f"http://api.test/{path}"}}
        policy = written("login", {"network": {"allow": ["api.test"]}, "secrets": {path.upper(): secret}})
        curl = "curl", "-sw", " %{http_code}", "-d", "grant_type=authorization_code&code=a"
        return cloche("run", API, "-f", policy, *curl, f"http://api.test/{path}").stdout

    assert ask("token").endswith(" 200") and ask("stalls").endswith(" 502")


def a_list_of_refs(_):
    Path("repository").mkdir()
    assert "it took too long" in with_git(Path("repository"), "sleep 600").stderr


def a_close_that_the_user_will_not_wait_for(_):
    subprocess.run(["git", "init", "-q", "slow"], check=True)
    git = r"printf '#!/bin/sh\nsleep 600' >/tmp/git; chmod +x /tmp/git"
    flags = "--workspace=slow", "--env=PATH=/tmp:/usr/bin"
    command = CLOCHE, "run", *flags, "sh", "-c", f"{git}; echo >.git/refs/heads/new; echo"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as running:
        running.stdout.readline()
        time.sleep(10)
        for _ in range(3):
            running.send_signal(signal.SIGINT)
            time.sleep(0.1)
        assert "interrupt again" in running.stderr.readline()
        time.sleep(5)
        assert running.poll() is None
        running.send_signal(signal.SIGINT)
        assert "was cut short" in running.stderr.read()
    assert running.returncode == 125


def a_silent_registry(ended):
    layout([entry("a") + END])
    top, silences = json.loads(Path("layout/index.json").read_text())["manifests"][0], [ended]

    def answer(target):
        if target.endswith("/latest") and silences:
            silences.pop().wait()
        digest = target.rpartition("/")[2] if "sha256:" in target else top["digest"]
        return reply(Path("layout/blobs", *digest.split(":")).read_bytes())

    # It gives up on the first request, and asks again.
    with answering(answer, port=0) as port:
        cloche("image", "pull", f"127.0.0.1:{port}/a")
    assert not silences


def test_waits():
    ended = threading.Event()

    def answer(target):
        head, body = reply(TOKENS)
        yield head
        if target == "/stalls":
            ended.wait()
        yield body

    waits = a_silent_server, half_a_client_hello, a_secrets_command, a_reply_with_tokens
    waits += a_list_of_refs, a_close_that_the_user_will_not_wait_for, a_silent_registry
    with socket.create_server(("127.0.0.1", 443)), answering(answer):
        try:
            with ThreadPoolExecutor(len(waits)) as pool:
                list(pool.map(lambda wait: wait(ended), waits))
        finally:
            ended.set()
