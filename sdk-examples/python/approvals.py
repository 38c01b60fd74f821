"""Lets a callback decide on what no rule covers, and prints the run's receipt.

API_PORT=8443 API_CA=ca.pem python3 approvals.py receipt.json
"""

import json
import os
import sys
from pathlib import Path

from cloche import Sandbox
from cloche.types import Approval, Reply

api, receipt = f"api.test:{os.environ['API_PORT']}", Path(sys.argv[1])


def decide(approval: Approval) -> Reply:
    print("asked for", approval.method, approval.path)
    return "once" if approval.method == "GET" else "never"


# `resolve` and `upstream_ca` are only for a server on this machine.
with Sandbox.create(
    allow=[f"GET {api}/status"],
    ask=True,
    receipt=receipt,
    resolve={"api.test": "127.0.0.1"},
    upstream_ca=[os.environ["API_CA"]],
) as sandbox:
    sandbox.on_approval(decide)
    for method in ["GET", "DELETE", "DELETE"]:
        sandbox.exec(["curl", "-X", method, f"https://{api}/whoami"])

print("denied", [denial["request"] for denial in json.loads(receipt.read_text())["denials"]])
