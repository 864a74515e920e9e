"""Deleting a run's disk of any kind, given only its stored address."""

from importlib import import_module

from flowcage.seam.errors import invalid
from flowcage.seam.workspace import DiskAddress

# Each is imported only when needed, since the clients of Docker and Kubernetes are slow to load.
_MODULES = {
    "local": "flowcage.workspace.bubblewrap",
    "docker": "flowcage.workspace.docker",
    "kubernetes": "flowcage.workspace.kubernetes.disk",
}


async def remove_disk(address: DiskAddress) -> None:
    """Delete a disk, unless it is gone already. Raises `WorkflowError` if it cannot."""
    kind = address.get("kind")
    if kind not in _MODULES:
        raise invalid(f"this release knows no disks of the kind {kind!r}; upgrade flowcage")
    await import_module(_MODULES[kind]).remove_disk(address)
