"""Tries, as the guest's root, each way to the test's server but the gateway's own."""

import pathlib
import socket
import struct
import sys

server, port = sys.argv[1], int(sys.argv[2])
GATEWAY, GUEST = "198.18.0.1", "198.18.0.2"


def attempt(name, action):
    try:
        print(name, action())
    except TimeoutError:
        print(name, "timed out")
    except OSError:
        print(name, "refused")


def exchange(kind, protocol, address, data):
    with socket.socket(socket.AF_INET, kind, protocol) as link:
        link.settimeout(60)
        link.setsockopt(socket.SOL_IP, 11, 1)  # IP_RECVERR: report any ICMP error
        link.connect(address)
        link.send(data)
        return link.recv(99)


def checksum(data):
    total = sum(struct.unpack(f"!{len(data) // 2}H", data))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return struct.pack("!H", ~total & 0xFFFF)


def forged_syn():
    """The guest's kernel would keep a loopback address to itself, so this writes the frame."""
    ends = socket.inet_aton(GUEST) + socket.inet_aton(server)
    tcp = struct.pack("!HHIIBBH", 4444, port, 1, 0, 5 << 4, 2, 9999)
    tcp += checksum(ends + struct.pack("!HH", 6, 20) + tcp + bytes(4)) + bytes(2)
    ip = struct.pack("!BBHHHBB", 0x45, 0, 40, 1, 0, 64, 6)
    ip += checksum(ip + ends) + ends
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(0x800)) as card:
        card.settimeout(60)
        card.sendto(ip + tcp, ("eth0", 0x800, 0, 0, bytes([2, 0, 198, 18, 0, 1])))
        while (reply := card.recv(99))[9] != 6 or reply[22:24] != struct.pack("!H", 4444):
            pass
        return "refused" if reply[33] & 4 else "accepted"


attempt("name", lambda: socket.create_connection(("raw.test", port), 60).recv(99))
attempt("gateway", lambda: socket.create_connection((GATEWAY, port), 60).recv(99))
attempt("host", lambda: socket.create_connection(("host.internal", port), 60).recv(99))
attempt("frame", forged_syn)
attempt("udp", lambda: exchange(socket.SOCK_DGRAM, 0, ("raw.test", port), b"out"))
attempt("icmp", lambda: exchange(socket.SOCK_RAW, 1, ("raw.test", 0), b"\x08\0\xf7\xff\0\0\0\0"))
devices = "/sys/bus/virtio/devices"
kinds = {int(path.read_text(), 16) for path in pathlib.Path(devices).glob("*/device")}
print("vsock", 19 in kinds, "cards", sorted(name for _, name in socket.if_nameindex()))
