"""A gRPC service of raw bytes, over TLS on its port and in the clear on the next."""

import pathlib
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc


def whoami(_, call):
    token = dict(call.invocation_metadata())["authorization"]
    pathlib.Path("token").write_text(token)
    call.set_trailing_metadata([("echo", token)])
    return f"<{token}>".encode()


def fail(_, call):
    call.abort(grpc.StatusCode.NOT_FOUND, "no such thing")


methods = {
    "Whoami": grpc.unary_unary_rpc_method_handler(whoami),
    "Fail": grpc.unary_unary_rpc_method_handler(fail),
    "Chat": grpc.stream_stream_rpc_method_handler(lambda messages, _: messages),
}
server = grpc.server(ThreadPoolExecutor(), [grpc.method_handlers_generic_handler("Test", methods)])
identity = [(pathlib.Path("key.pem").read_bytes(), pathlib.Path("cert.pem").read_bytes())]
server.add_insecure_port(f"{sys.argv[1]}:{int(sys.argv[2]) + 1}")
server.add_secure_port(f"{sys.argv[1]}:{sys.argv[2]}", grpc.ssl_server_credentials(identity))
server.start()
server.wait_for_termination()
