"""The asyncio forms of `cloche.images` and the like."""

from . import _async_methods

approvals = _async_methods.AsyncApprovalsMethods()
changes = _async_methods.AsyncChangesMethods()
images = _async_methods.AsyncImagesMethods()
policies = _async_methods.AsyncPoliciesMethods()
sandboxes = _async_methods.AsyncSandboxesMethods()
secrets = _async_methods.AsyncSecretsMethods()
snapshots = _async_methods.AsyncSnapshotsMethods()
volumes = _async_methods.AsyncVolumesMethods()
