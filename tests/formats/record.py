"""Records one client's frames, each after `>`, and its supervisor's, each after `<`.

record.py SOCKET OUT COMMAND...
"""

import os
import select
import socket
import subprocess
import sys

_, path, out, *command = sys.argv
os.rename(path, path + ".real")
with socket.socket(socket.AF_UNIX) as door, socket.socket(socket.AF_UNIX) as supervisor, open(out, "wb") as record:
    door.bind(path)
    door.listen()
    program = subprocess.Popen(command)
    client = door.accept()[0]
    supervisor.connect(path + ".real")
    while True:
        source = select.select([client, supervisor], [], [])[0][0]
        if not (header := source.recv(4, socket.MSG_WAITALL)):
            break
        frame = header + source.recv(int.from_bytes(header, "big"), socket.MSG_WAITALL)
        record.write((b">" if source is client else b"<") + frame)
        (supervisor if source is client else client).sendall(frame)
os.rename(path + ".real", path)
sys.exit(program.wait())
