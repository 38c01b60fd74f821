"""A little of S3 and STS, which checks each signature with botocore's own signer."""

import hashlib
import re
import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from botocore import auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

KEYS = Credentials("AKIAMADEUP0123456789", "made-up/signing+key", "made-up/session+token=")
objects = {}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def is_signed(self, body):
        query = {name: values[0] for name, values in parse_qs(urlsplit(self.path).query).items()}
        if "X-Amz-Signature" in query:
            fields = {name[6:]: value for name, value in query.items()}
        else:
            fields = dict(re.findall(r"(\w+)=([^, ]+)", self.headers["Authorization"]))
            fields |= {"Date": self.headers["X-Amz-Date"], "Security-Token": self.headers["X-Amz-Security-Token"]}
        key_id, _, region, service, _ = fields["Credential"].split("/")
        kind = auth.S3SigV4QueryAuth if "X-Amz-Signature" in query else auth.S3SigV4Auth if service == "s3" else auth.SigV4Auth
        headers = {name: self.headers[name] for name in fields["SignedHeaders"].split(";")}
        url = "https://aws.test" + re.sub("&X-Amz-Signature=[^&]*", "", self.path)
        request, signer = AWSRequest(self.command, url, headers, body), kind(KEYS, service, region)
        request.context["timestamp"] = fields["Date"]
        signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        declared = self.headers.get("X-Amz-Content-SHA256", "")
        is_whole = len(declared) != 64 or declared == hashlib.sha256(body).hexdigest()
        return is_whole and (key_id, fields["Security-Token"], fields["Signature"]) == (KEYS.access_key, KEYS.token, signature)

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), "Content_Type": "binary/octet-stream", **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def serve(self):
        body, name = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path).path
        if not self.is_signed(body):
            self.reply(403, b"<Error><Code>SignatureDoesNotMatch</Code></Error>")
        elif self.command == "POST":
            self.reply(200, b"<R><GetCallerIdentityResult><Account>ok</Account></GetCallerIdentityResult></R>")
        elif self.command == "PUT":
            objects[name] = body
            self.reply(200, b"", ETag=f'"{"leaked" if KEYS.secret_key in str(self.headers) else "withheld"}"')
        elif asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, total = int(asked[1]), len(objects[name])
            last = min(int(asked[2] or total), total - 1)
            self.reply(206, objects[name][first : last + 1], Content_Range=f"bytes {first}-{last}/{total}")
        else:
            self.reply(200, objects[name])

    do_GET = do_HEAD = do_POST = do_PUT = serve


server = ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("cert.pem", "key.pem")
server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
server.serve_forever()
