"""What a server can send through the gateway."""

import json
import os
from pathlib import Path

from capped import KIB, MIB, cloche, python, refusal, written
from wire import FLOOD, PLACEHOLDER, answering, exchange, reply, request

API = "--resolve=api.test=127.0.0.1"
FORM = b"application/x-www-form-urlencoded"


def relayed(replies, *flags, asked=None, **options):
    """What the guest gets of each."""
    waiting = list(replies)
    with answering(lambda _: waiting.pop(0)):
        return exchange([asked or request()] * len(replies), API, *flags, **options)[0]


def test_reply_head():
    long = [reply(b"whole", b"A: %s\r\n" % (b"a" * size)) for size in (127 * KIB, MIB)]
    many = [reply(b"whole", b"A: b\r\n" * (count - 3)) for count in (500, 501)]
    endless = [(b"HTTP/1.1 200 OK\r\nA: ", 1), FLOOD]
    got = relayed([long[0], many[0], long[1], many[1], endless], "--allow=api.test")
    assert [it.text for it in got[:2]] == ["whole"] * 2
    assert all(it.status == 502 and "head is too large" in it.text for it in got[2:]), got[2:]


def test_masked_body():
    flags, env = ["--secret=TOKEN@http://api.test"], {"TOKEN": "marigold"}
    body = (b"marigold".ljust(MIB), 512)
    asked = request(headers=b"A: %s\r\n" % PLACEHOLDER)
    [got] = relayed([reply(body, kind=b"text/plain")], *flags, asked=asked, env=env)
    assert got.text.startswith("cloche_") and got.size == 512 * (MIB - 8 + len(PLACEHOLDER))


def test_tool_list():
    tools = b'{"jsonrpc":"2.0","id":1,"result":{"tools":[{"name":"open"},{"name":"hidden"}]}}'
    asked = request(body=b'{"jsonrpc":"2.0","id":1,"method":"tools/list"}')
    replies = [reply(tools.ljust(16 * MIB)), reply(tools.ljust(16 * MIB + 1)), reply(FLOOD)]
    inside, *past = relayed(replies, "--allow={rule: api.test, mcp: {tools: [open]}}", asked=asked)
    assert json.loads(inside.text)["result"]["tools"] == [{"name": "open"}]
    assert [(it.status, it.size) for it in past] == [("cut", 0)] * 2


def test_proxy_head():
    def through(answer):
        with answering(lambda _: answer, port=0) as port:
            flags = [
                f"--proxy=http://127.0.0.1:{port}",
                "--resolve=api.test=203.0.113.1",
                "--allow=api.test:7",
            ]
            script = "exec 3<>/dev/tcp/api.test/7 && cat <&3"
            return cloche("run", *flags, "bash", "-c", script, status=None)

    def sized(size):
        return [(b"HTTP/1.1 200 OK\r\nA: ".ljust(size - 4, b"a") + b"\r\n\r\nserved", 1)]

    assert through(sized(16 * KIB)).stdout == "served"
    for answer in sized(16 * KIB + 1), [(b"HTTP/1.1 200 OK\r\nA: ", 1), FLOOD]:
        assert "longer than 16 KiB" in through(answer).stderr


def login():
    secret = {"hosts": ["http://api.test"], "from": {"oauth": "http://api.test/token"}}
    return f"--file={written('policy', {'network': {'allow': ['api.test']}, 'secrets': {'TOKEN': secret}})}"


TOKENS = b'{"access_token":"marigold-access","refresh_token":"marigold-refresh"}'
GRANT = b"grant_type=authorization_code&code="


def test_login_request():
    bodies = [GRANT.ljust(64 * KIB + 1, b"a"), FLOOD, GRANT.ljust(64 * KIB, b"a")]
    with answering(lambda _: reply(TOKENS)):
        (*past, inside), _ = exchange([request(b"/token", body, kind=FORM) for body in bodies], API, login())
    assert all("64 KiB in a request for tokens" in it.text for it in past), past
    assert "access_token" in inside.text


def test_login_reply():
    replies = [reply(TOKENS.ljust(64 * KIB + 1)), reply(FLOOD), reply(TOKENS.ljust(64 * KIB))]
    *past, inside = relayed(replies, login(), asked=request(b"/token", GRANT + b"a", kind=FORM))
    assert all(it.status == 502 and "length limit" in it.text for it in past), past
    assert "access_token" in inside.text and "marigold" not in inside.text


def test_login_refreshes():
    with answering(lambda _: reply(TOKENS)):
        [tokens], _ = exchange([request(b"/token", GRANT + b"a", kind=FORM)], API, login())
        body = b"grant_type=refresh_token&refresh_token=" + json.loads(tokens.text)["refresh_token"].encode()
        got, _ = exchange([request(b"/token", body, kind=FORM)] * 30, API, login())
    assert [it.status for it in got] == [200] * 6 + [403] * 24 and "6 refreshes in a minute" in got[-1].text


def test_websocket_frames():
    script = r"""
import socket, sys
link = socket.create_connection(('api.test', 80))
link.sendall(b'GET / HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n')
stream, sizes = link.makefile('rb'), []
while stream.readline().strip(): pass
try:
    while head := stream.read(2):
        size = int.from_bytes(stream.read({126: 2, 127: 8}[head[1]]), 'big') if head[1] > 125 else head[1]
        sizes.append(len(stream.read(size)))
except ConnectionResetError: pass
print(sum(sizes), max(sizes, default=0))
"""

    def received(*frame):
        head = b"HTTP/1.1 101 X\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        with answering(lambda _: [(head, 1), *frame]):
            done = python(script, API, "--secret=TOKEN@http://api.test", env={"TOKEN": "marigold"})
        return tuple(map(int, done.stdout.split()))

    total, largest = received((b"\x82\x7f" + (512 * MIB).to_bytes(8, "big"), 1), (FLOOD[0], 512))
    assert total == 512 * MIB and largest <= 256 * KIB
    assert received((b"\x89\x7d" + b"a" * 125, 1)) == (125, 125)
    assert received((b"\x89\x7e\0\x7e" + b"a" * 126, 1)) == (0, 0)


def test_stored_login():
    with answering(lambda _: reply(TOKENS)):
        exchange([request(b"/token", GRANT + b"a", kind=FORM)], API, login())
    [entry] = (it for it in Path(os.environ["CLOCHE_HOME"], "secrets").iterdir() if it.stat().st_size)
    text = entry.read_text().strip()
    entry.write_text(text.rjust(MIB))
    cloche("run", login(), "true")
    for size in MIB + 1, 50 * MIB:
        entry.write_text(text.rjust(size))
        assert "is damaged" in refusal("run", login(), "true")


def test_addresses_tried():
    def fetch(closed):
        addresses = [*(f"127.0.1.{number + 1}" for number in range(closed)), "127.0.0.1"]
        flags = [f"--resolve=api.test={address}" for address in addresses]
        return cloche("run", "--allow=api.test", *flags, "curl", "-sSv", "http://api.test/", status=None)

    with answering(lambda _: reply(b"served")):
        assert fetch(7).stdout == "served"
        assert all("Connection refused" in fetch(closed).stderr for closed in (8, 200))
