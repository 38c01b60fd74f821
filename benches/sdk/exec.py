"""Prints the median milliseconds of an `exec`, and the MB/s of a stream: exec.py sync|async"""

import asyncio
import statistics
import sys
import time

from cloche import AsyncSandbox, Sandbox

TRUE, STREAM = ["/usr/bin/true"], ["head", "-c", "1000000000", "/dev/zero"]
times: list[float] = []
speeds: list[float] = []


def blocking() -> None:
    with Sandbox.create(engine="process") as sandbox:
        for _ in range(2200):
            start = time.perf_counter()
            assert sandbox.exec(TRUE).success
            times.append(time.perf_counter() - start)
        for _ in range(3):
            start = time.perf_counter()
            speeds.append(
                sum(len(chunk.data) for chunk in sandbox.spawn(STREAM)) / (time.perf_counter() - start)
            )


async def awaiting() -> None:
    async with AsyncSandbox.create(engine="process") as sandbox:
        for _ in range(2200):
            start = time.perf_counter()
            assert (await sandbox.exec(TRUE)).success
            times.append(time.perf_counter() - start)
        for _ in range(3):
            start = time.perf_counter()
            lengths = [len(chunk.data) async for chunk in await sandbox.spawn(STREAM)]
            speeds.append(sum(lengths) / (time.perf_counter() - start))


if sys.argv[1] == "async":
    asyncio.run(awaiting())
else:
    blocking()
print(f"{statistics.median(times[200:]) * 1000:.3f} {max(speeds) / 1e6:.0f}")
