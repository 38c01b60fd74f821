"""Runs a script in a sandbox that outlives this program, and is made on first use.

python3 long_lived.py dev 'echo >>~/runs; wc -l <~/runs'
"""

import sys

import cloche

_, name, script = sys.argv
try:
    cloche.sandboxes.start(name)  # This does nothing if it is running.
    sandbox = cloche.Sandbox.connect(name)
except cloche.errors.SandboxNotFound:
    sandbox = cloche.Sandbox.create(detach=True, name=name, idle_timeout="1h")

with sandbox:  # Closing it only disconnects; `cloche.sandboxes.remove(name)` ends it.
    print(sandbox.exec(["sh", "-c", script]).stdout, end="")
