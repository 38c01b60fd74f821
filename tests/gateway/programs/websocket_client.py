"""Talks to the test's WebSocket server."""

import asyncio
import os

import websockets


async def main():
    token = os.environ.get("TOKEN", "none")
    option = "extra_headers" if int(websockets.__version__.split(".")[0]) < 14 else "additional_headers"
    try:
        link = await websockets.connect("wss://api.test/chat", max_size=None, **{option: {"Authorization": token}})
    except websockets.InvalidHandshake as error:
        return str(error)[-3:]
    greeting = await link.recv()
    for message in ["word", "", "marigold", "é" * 200, os.urandom(70_000), os.urandom(3 << 20)]:
        await link.send(message)
        assert await link.recv() == message
    await (await link.ping())
    await link.close()
    return f"{greeting.replace(token, 'TOKEN')} {link.close_code}"


print(asyncio.run(main()))
