"""Runs model-written code that calls an API with a token that it cannot read.

TOKEN=made-up API_PORT=8443 API_CA=ca.pem python3 model_code.py
"""

import asyncio
import os

from cloche import AsyncSandbox

api = f"api.test:{os.environ['API_PORT']}"
CELLS = [
    "import os, urllib.request\ntoken = os.environ['TOKEN']\nprint('the guest holds', token)",
    f"request = urllib.request.Request('https://{api}/whoami', headers={{'Authorization': 'Bearer ' + token}})",
    "urllib.request.urlopen(request).status",
]


async def main() -> None:
    # `resolve` and `upstream_ca` are only for a server on this machine.
    async with AsyncSandbox.create(
        secrets=[f"TOKEN@{api}"], resolve={"api.test": "127.0.0.1"}, upstream_ca=[os.environ["API_CA"]]
    ) as sandbox:
        for cell in CELLS:
            result = await sandbox.run_code(cell, timeout=60)
            print(result.error.traceback if result.error else result.stdout + (result.value or ""))


asyncio.run(main())
