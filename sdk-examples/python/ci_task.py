"""Runs a CI step on a copy of a folder, with no network, and shows what it changed.

python3 ci_task.py . 'make test'
"""

import sys

from cloche import Sandbox, Workspace

_, folder, script = sys.argv
with Sandbox.create(workspace=Workspace(folder, hide=[".env"]), timeout="10m") as sandbox:
    step = sandbox.spawn(["sh", "-c", script])
    for chunk in step:
        (sys.stdout if chunk.channel == "stdout" else sys.stderr).buffer.write(chunk.data)
    status = step.wait()

for denial in sandbox.denials():
    print("denied", denial.message)
print(sandbox.diff(), end="")
sys.exit(status.exit_code)
