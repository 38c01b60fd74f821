"""Run code that nobody has read in a microVM. It reaches only the hosts that a rule allows, and uses
credentials that it can never read.

    with Sandbox.create(image="python:3.13", allow=["api.github.com"]) as sandbox:
        print(sandbox.exec(["python3", "-c", code], timeout=30).stdout)
"""

from pathlib import Path as _Path

from . import _native, _sync_methods
from . import aio as aio
from . import errors as errors
from ._async import AsyncDecisions as AsyncDecisions
from ._async import AsyncFileReader as AsyncFileReader
from ._async import AsyncFiles as AsyncFiles
from ._async import AsyncFileWriter as AsyncFileWriter
from ._async import AsyncPool as AsyncPool
from ._async import AsyncProcess as AsyncProcess
from ._async import AsyncSandbox as AsyncSandbox
from ._error import ClocheError as ClocheError
from ._sync import Decisions as Decisions
from ._sync import FileReader as FileReader
from ._sync import Files as Files
from ._sync import FileWriter as FileWriter
from ._sync import Pool as Pool
from ._sync import Process as Process
from ._sync import Sandbox as Sandbox
from ._wire import Chunk as Chunk
from .types import *

__version__ = _native.VERSION

approvals = _sync_methods.ApprovalsMethods()
changes = _sync_methods.ChangesMethods()
images = _sync_methods.ImagesMethods()
policies = _sync_methods.PoliciesMethods()
sandboxes = _sync_methods.SandboxesMethods()
secrets = _sync_methods.SecretsMethods()
snapshots = _sync_methods.SnapshotsMethods()
volumes = _sync_methods.VolumesMethods()

_native.set_packaged_runtime(_Path(__file__).absolute().with_name("runtime"))
