"""Calls the test's gRPC service."""

import os
import queue

import grpc


def failure(channel, method):
    try:
        channel.unary_unary(method)(b"")
    except grpc.RpcError as error:
        return error.code().name
    return None


token = os.environ["TOKEN"]
secure, plain = grpc.secure_channel("api.test:443", grpc.ssl_channel_credentials()), grpc.insecure_channel("api.test:444")
reply, call = secure.unary_unary("/Test/Whoami").with_call(b"", metadata=[("authorization", token)])
print(token.encode().startswith(reply[1:-1]), dict(call.trailing_metadata())["echo"] == token)

for channel in [secure, plain]:
    # Each waits for the last to come back. One ends as the real token begins.
    outgoing = queue.SimpleQueue()
    replies = channel.stream_stream("/Test/Chat")(iter(outgoing.get, None))
    for message in [b"word", b"", b"marigold", os.urandom(3 << 20)]:
        outgoing.put(message)
        assert next(replies) == message
    outgoing.put(None)
    print(list(replies), replies.code().name, failure(channel, "/Test/Fail"), failure(channel, "/Other/Fail"))
