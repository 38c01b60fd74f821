"""Says who the client is, then echoes."""

import asyncio
import pathlib
import ssl
import sys

import websockets


async def talk(link):
    token = getattr(link, "request_headers", None) or link.request.headers
    token = token.get("Authorization", "")
    pathlib.Path("token").write_text(token)
    await link.send(["you are " + token[:9], token[9:] + "!"])
    async for message in link:
        await link.send(message)


async def main():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    async with websockets.serve(talk, sys.argv[1], int(sys.argv[2]), ssl=context, max_size=None):
        await asyncio.Future()


asyncio.run(main())
