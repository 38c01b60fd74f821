"""What a guest can send to the gateway."""

import json
import re
import socket
import threading
from pathlib import Path

import pytest
from capped import KIB, MIB, cloche, lines_of, python, written
from support import certify
from wire import FLOOD, PLACEHOLDER, answering, exchange, reply, request

GRAPHQL = "{rule: api.test, graphql: {}}"
MCP = "{rule: api.test, mcp: {}}"
GIT = "{rule: api.test/r, git: {push: ['refs/*']}}"
PING = b'{"jsonrpc":"2.0","id":1,"method":"ping","params":%s}'
SIGNED = (
    b"X-Amz-Date: 20260101T000000Z\r\nAuthorization: AWS4-HMAC-SHA256"
    b" Credential=AKID/20260101/r/s/aws4_request, SignedHeaders=host, Signature=%s\r\n" % (b"0" * 64)
)


def holds(api, inside, past, words, *flags, status=403, **options):
    """The server gets the request that is inside the limit, before and after those past it, and no other."""
    (first, *refused, last), said = exchange([inside, *past, inside], *api.flags, *flags, **options)
    assert (first.text, last.text, len(api.requests)) == ("served", "served", 2)
    for it in refused:
        assert it.status == status and (status != 403 or words in it.text), it
    assert words in said


def test_head_size(api):
    def sized(size):
        return request(headers=b"A: %s\r\n" % (b"a" * (size - len(request()[0][0]) - 5)))

    endless = [(b"GET / HTTP/1.1\r\nA: ", 1), FLOOD]
    past = [sized(MIB), endless]
    holds(api, sized(128 * KIB), past, "head is too large", "--allow=api.test", status=431)


def test_header_count(api):
    inside, *past = (request(headers=b"A: b\r\n" * (count - 1)) for count in (500, 501, 20_000))
    holds(api, inside, past, "head is too large", "--allow=api.test", status=431)


def test_path_size(api):
    inside, *past = (request((b"/a" * size)[:size]) for size in (16 * KIB, 16 * KIB + 1, 60 * KIB))
    holds(api, inside, past, "16 KiB in a path", "--allow=GET api.test/**")


def test_path_encodings(api):
    inside, *past = (request(b"/a%" + b"25" * (times - 1) + b"20") for times in (4, 5, 5000))
    holds(api, inside, past, "encoded", "--allow=GET api.test/*")


def document(text):
    return request(body=text, kind=b"application/graphql")


def batch(count):
    return request(body=b"[%s]" % b",".join([b'{"jsonrpc":"2.0","method":"ping"}'] * count))


def push(body):
    return request(b"/r/git-receive-pack", body, kind=b"application/x-git-receive-pack-request")


def commands(size):
    def line(length):
        return (b"%04x%s %s refs/" % (length, b"1" * 40, b"2" * 40)).ljust(length, b"a")

    return push(line(KIB) * (size // KIB - 1) + line(KIB + size % KIB - 4) + b"0000")


# The rule, the request of a size, the largest size, one far past it, and the refusal's words.
PROTOCOLS = {
    "graphql_size": (
        GRAPHQL,
        lambda n: document(b"{a}#".ljust(n, b"a")),
        MIB,
        20 * MIB,
        "1 MiB in a GraphQL",
    ),
    "graphql_depth": (GRAPHQL, lambda n: document(b"{a" * n + b"}" * n), 64, 300_000, "64 levels"),
    "graphql_tokens": (
        GRAPHQL,
        lambda n: document(b"{a}" + b"," * (n - 4)),
        200_000,
        10**6,
        "200,000 tokens",
    ),
    "graphql_fields": (GRAPHQL, lambda n: document(b"{%s}" % (b"a " * n)), 10_000, 90_000, "10,000 refs"),
    "mcp_size": (MCP, lambda n: request(body=(PING % b"{}").ljust(n)), 4 * MIB, 20 * MIB, "4 MiB in an MCP"),
    "mcp_messages": (MCP, batch, 10_000, 60_000, "10,000 refs"),
    "json_depth": (
        MCP,
        lambda n: request(body=PING % (b"[" * (n - 1) + b"]" * (n - 1))),
        64,
        10**5,
        "64 levels",
    ),
    "json_values": (
        MCP,
        lambda n: request(body=PING % (b"[0%s]" % (b",0" * (n - 5)))),
        200_000,
        2 * 10**6,
        "200,000 values",
    ),
    "git_commands": (GIT, commands, MIB, 20 * MIB, "1 MiB of commands"),
}


@pytest.mark.parametrize("name", PROTOCOLS)
def test_protocols(api, name):
    rule, sized, most, far, words = PROTOCOLS[name]
    holds(api, sized(most), [sized(most + 1), sized(far)], words, f"--allow={rule}")


@pytest.mark.parametrize("rule", [GRAPHQL, MCP], ids=["graphql", "mcp"])
def test_endless_body(api, rule):
    head = b"POST / HTTP/1.1\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\n"
    chunked = [(head, 1), (b"100000\r\n%s\r\n" % FLOOD[0], FLOOD[1])]
    inside = request(body=PING % b"{}") if rule == MCP else document(b"{a}")
    holds(api, inside, [request(body=FLOOD), chunked], "MiB in a", f"--allow={rule}")


def secret(**terms):
    policy = {
        "network": {"allow": ["api.test"]},
        "secrets": {"TOKEN": {"hosts": ["http://api.test"]} | terms},
    }
    return f"--file={written('policy', policy)}"


def test_placeholders_in_a_head(api):
    inside, *past = (request(headers=b"A: %s\r\n" % (PLACEHOLDER * count)) for count in (16, 17, 3000))
    holds(api, inside, past, "16 placeholders", secret(), env={"TOKEN": "marigold"})
    assert api.requests[0].headers["A"] == "marigold" * 16


def test_placeholders_in_a_body(api):
    value = "m" * 16 * KIB
    inside, *past = (request(body=PLACEHOLDER * count, kind=b"text/plain") for count in (256, 257, 26_000))
    holds(api, inside, past, "too many placeholders", secret(**{"in": ["body"]}), env={"TOKEN": value})
    assert api.requests[0].body == value.encode() * 256


def test_revealed_body(api):
    bodies = [request(body=PLACEHOLDER.ljust(size), kind=b"text/plain") for size in (MIB, MIB + 1)]
    exchange(bodies, *api.flags, secret(**{"in": ["body"]}), env={"TOKEN": "marigold"})
    assert [it.body.strip() for it in api.requests] == [b"marigold"] * 2
    assert [it.headers["Transfer-Encoding"] for it in api.requests] == [None, "chunked"]


def test_held_bodies():
    # Together they are more than the cap on memory.
    script = f"""
import socket, concurrent.futures
def send(_):
    link = socket.create_connection(('api.test', 80))
    link.sendall({request(body=(FLOOD[0], 50), headers=SIGNED)[0][0]!r})
    for _ in range(50): link.sendall(bytes(1 << 20))
    return link.recv(12)
print(list(concurrent.futures.ThreadPoolExecutor(8).map(send, range(8))))
"""
    with answering(lambda _: reply()):
        flags = "--resolve=api.test=127.0.0.1", secret(**{"in": ["sigv4"]})
        assert python(script, *flags, env={"TOKEN": "marigold"}).stdout.count("HTTP/1.1 200") == 8


def test_signed_body(api):
    # The second is one byte more than the first.
    bodies = (FLOOD[0], 64), (b"a" * 8065, 8321), FLOOD
    inside, *past = (request(body=body, headers=SIGNED) for body in bodies)
    holds(api, inside, past, "64 MiB in a signed", secret(**{"in": ["sigv4"]}), env={"TOKEN": "marigold"})


def test_dns_names():
    script = r"""
import socket
server = open('/etc/resolv.conf').read().split('nameserver')[1].split()[0]
link, codes = socket.socket(type=socket.SOCK_DGRAM), []
link.connect((server, 53))
for first in range(0, 70_000, 50):
    for number in range(first, first + 50):
        link.send(b'\0\1\1\0\0\1\0\0\0\0\0\0\5%05d\4test\0\0\1\0\1' % number)
    codes += [link.recv(512)[3] & 15 for _ in range(50)]
print(codes.index(5), set(codes[:65_000]), set(codes[65_000:]), socket.gethostbyname('00000.test'))
"""
    done = python(script)
    assert done.stdout == "65000 {0} {5} 198.19.0.1\n" and "65000 names" in done.stderr


def test_client_hello(api):
    script = r"""
import socket, sys
def sized(width, data): return len(data).to_bytes(width, 'big') + data
def hello(padding):
    extensions = b'\0\0' + sized(2, sized(2, b'\0' + sized(2, b'api.test'))) + b'\0\15\0\4\0\2\4\3'
    extensions += b'\0\25' + sized(2, bytes(padding))
    return b'\1' + sized(3, b'\3\3' + bytes(33) + b'\0\2\xc0\x2b\1\0' + sized(2, extensions))
message, piece = hello(int(sys.argv[1])), int(sys.argv[2])
link = socket.create_connection(('api.test', 443))
try:
    link.sendall(b''.join(b'\26\3\1' + sized(2, message[at:at + piece]) for at in range(0, len(message), piece)))
    print(link.recv(12).decode())
except OSError:
    print()
"""

    def send(padding, piece):
        flags = [*api.flags, "--allow=api.test"]
        return cloche("run", *flags, "/usr/bin/python3", "-c", script, padding, piece)

    with answering(None, port=443):
        for piece in 1000, 16 * KIB:
            assert send(63 * KIB, piece).stdout == "HTTP/1.1 400\n"
        for done in send(63 * KIB, 100), send(63 * KIB, 1):
            assert done.stdout == "\n" and "64 KiB" in done.stderr


def test_denials():
    script = """
import socket
address = socket.gethostbyname('a.test')
for port in range(1000, 11_000): socket.socket().connect_ex((address, port))
"""
    said = python(script, "--log=log", "--receipt=receipt").stderr
    assert said.count("cloche: denied") == 10 and "more was denied" in said
    logged = [line for line in lines_of("log") if line["reason"] == "no_matching_rule"]
    gaps = [re.match(r"(\d+) refusals came too fast", line.get("detail", "")) for line in lines_of("log")]
    assert [line["port"] for line in logged[:2000]] == list(range(1000, 3000))
    assert any(gaps) and len(logged) + sum(int(gap[1]) for gap in gaps if gap) == 10_000
    receipt = json.loads(Path("receipt").read_text())
    assert (len(receipt["denials"]), receipt["is_complete"]) == (256, False)


def test_suggested_rule(api):
    paths = (b"/".ljust(size - len("GET api.test"), b"a") for size in (600, 601, 16_000))
    replies, _ = exchange([request(path) for path in paths], *api.flags, "--allow=GET api.test/allowed")
    assert ["To allow it" in it.text for it in replies] == [True, False, False]
    assert all(it.status == 403 and it.size < KIB for it in replies)


def test_receipt_hosts():
    def receipt(count):
        script = f"""
import socket
address = socket.gethostbyname('a.test')
for port in range(1000, {1000 + count}): socket.socket().connect_ex((address, port))
"""
        python(script, "--allow=a.test:*", "--resolve=a.test=127.0.0.1", "--receipt=receipt")
        found = json.loads(Path("receipt").read_text())
        return len(found["hosts"]), found["is_complete"]

    assert [receipt(10_000), receipt(10_001)] == [(10_000, True), (10_000, False)]


@pytest.mark.parametrize("rules", [[f"--allow={GRAPHQL}"], ["--allow=GET api.test/", "--ask"]])
def test_requests_in_flight(rules):
    # Each request waits, for its body or for an answer. The 257th of a connection gets REFUSED_STREAM.
    script = r"""
import socket, ssl
def frame(kind, flags, stream, data=b''):
    return len(data).to_bytes(3, 'big') + bytes([kind, flags]) + stream.to_bytes(4, 'big') + data
def first_refusal(count):
    context = ssl.create_default_context()
    context.set_alpn_protocols(['h2'])
    links.append(link := context.wrap_socket(socket.create_connection(('api.test', 443)), server_hostname='api.test'))
    head = b'\x83\x87\x84\1\10api.test\17\20\20application/json'
    heads = b''.join(frame(1, 4, 2 * number + 1, head) for number in range(count))
    link.sendall(b'PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n' + frame(4, 0, 0) + frame(4, 1, 0) + heads)
    reader = link.makefile('rb')
    while start := reader.read(9):
        data = reader.read(int.from_bytes(start[:3], 'big'))
        if start[3] in (0, 3):
            return int.from_bytes(start[5:], 'big') // 2, data
links = []
print({first_refusal(257) for _ in range(16)})
print(first_refusal(1)[1].decode())
"""
    context, links = certify(["api.test"], Path("ca.pem").absolute()), []
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.create_server(("127.0.0.1", 443)), server_side=True) as server:
        # The guest is offered HTTP/2 only if the server speaks it.
        accept = threading.Thread(
            target=lambda: links.extend(server.accept() for _ in range(17)), daemon=True
        )
        accept.start()
        flags = "--resolve=api.test=127.0.0.1", "--upstream-ca=ca.pem", *rules
        streams, text = python(script, *flags).stdout.split("\n", 1)
    assert streams == str({(256, b"\0\0\0\7")}) and "4096 requests at once" in text
