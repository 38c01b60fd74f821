"""HTTP/1.1 whose timing and framing matter. Streams go on only when `/next` is asked for."""

import queue
import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

steps = queue.SimpleQueue()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def say(self, text):
        self.wfile.write(text.replace("\n", "\r\n").encode())

    def handle_expect_100(self):
        self.say("HTTP/1.1 100 Continue\n\n" if self.path == "/welcome" else "HTTP/1.1 413 No\nContent-Length: 0\n\n")
        return self.path == "/welcome"

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.say("HTTP/1.1 201 Created\nContent-Length: 0\n\n")

    def do_GET(self):
        token = self.headers.get("Authorization", "")
        if self.path == "/next":
            steps.put(None)
            self.say("HTTP/1.1 204 No Content\n\n")
        elif self.path == "/poll":
            steps.put(self.rfile.read())
        elif self.path == "/was-closed":
            steps.get()
            self.say("HTTP/1.1 200 OK\nOld : style\n folded\nContent-Length: 0\n\n")
        elif self.path == "/events":
            self.say("HTTP/1.1 200 OK\nContent-Type: text/event-stream\nTransfer-Encoding: chunked\nTrailer: Echo\n\n")
            for piece in ["data: 1\n\n", "unfinished", " <" + token[:12], token[12:] + ">"]:
                self.wfile.write(f"{len(piece):x}\r\n{piece}\r\n".encode())
                steps.get()
            self.say(f"0\nEcho: {token}\n\n")
        else:
            framing = {"/cut": "Content-Length: 99\n", "/cut-chunk": "Transfer-Encoding: chunked\n\n9", "/until-close": ""}
            self.say(f"HTTP/1.1 200 OK\n{framing[self.path]}\nbody")
            self.close_connection = True


server = ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("cert.pem", "key.pem")
server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
server.serve_forever()
