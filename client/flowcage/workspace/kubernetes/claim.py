"""A disk's PersistentVolumeClaim. While a process holds it, its labels name that process."""

import time
from typing import TYPE_CHECKING

import anyio

from flowcage.sandbox.kubernetes.errors import CLAIMS, Permission
from flowcage.sandbox.kubernetes.lifecycle import has_stopped
from flowcage.sandbox.kubernetes.pod import NAME_LABEL, Json
from flowcage.sandbox.ownership import ABANDONED_SECONDS, owner_is_dead, owner_labels
from flowcage.seam.errors import WorkflowError, unavailable
from flowcage.workspace.disk import DISK_NAME
from flowcage.workspace.kubernetes.settings import PodWorkspaceSettings

if TYPE_CHECKING:
    from flowcage.sandbox.kubernetes.api import Api

DISK_LABEL = "flowcage.disk"
"""On a claim and on its pods: the disk's name."""
CLAIM_PERMISSIONS = tuple(Permission(verb, CLAIMS) for verb in ("create", "list", "patch", "delete"))

_HELD_SINCE_LABEL = "flowcage.held-since"
_SPARE_MB = 2048
_BINDING_SECONDS, _POLL_SECONDS = 10, 0.5


def claim_name(disk: str) -> str:
    return f"flowcage-disk-{disk}"


def _holder_labels() -> dict[str, str]:
    return owner_labels() | {_HELD_SINCE_LABEL: str(int(time.time()))}


def claim_manifest(disk: str, settings: PodWorkspaceSettings) -> Json:
    # It is larger than `disk_mb`, so that a run meets that limit first: a file system needs room for itself, and
    # a run stops when 1 GiB is left.
    size_mb = settings.disk_mb * 9 // 8 + _SPARE_MB
    labels = {NAME_LABEL: "flowcage-disk", DISK_LABEL: disk, **_holder_labels()}
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": f"{size_mb}Mi"}},
        "storageClassName": settings.storage_class,
    }
    metadata = {"name": claim_name(disk), "labels": labels}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


async def create(api: "Api", disk: str, settings: PodWorkspaceSettings) -> None:
    asked = claim_manifest(disk, settings)
    admitted = await api.create(CLAIMS, asked)
    changed = [name for name in ("dataSource", "dataSourceRef") if admitted["spec"].get(name)]
    if not asked["metadata"]["labels"].items() <= admitted["metadata"].get("labels", {}).items():
        changed.append("labels")
    if changed:
        raise unavailable(
            f"the cluster changed the workspace's claim ({', '.join(changed)}), so it will not be used: "
            f"exempt claims labelled {DISK_LABEL} from the mutating webhook or policy that did it"
        )
    # A class may make the volume only once there is a pod. With no class, a volume is bound now or never.
    if not admitted["spec"].get("storageClassName"):
        deadline = anyio.current_time() + min(_BINDING_SECONDS, settings.start_timeout_ms / 1000)
        while error := await why_unbound(api, disk):
            if anyio.current_time() > deadline:
                raise error
            await anyio.sleep(_POLL_SECONDS)


async def why_unbound(api: "Api", disk: str) -> WorkflowError | None:
    name = claim_name(disk)
    claims = [claim async for claim in api.each(CLAIMS, labels=f"{DISK_LABEL}={disk}")]
    if not claims or "deletionTimestamp" in claims[0]["metadata"]:
        return unavailable(f"the workspace's claim {name} was deleted from outside: resume the run or start it again")
    if claims[0]["status"].get("phase") == "Bound":
        return None
    fix = "the cluster has no default StorageClass, so set storage_class to one from `kubectl get storageclasses`"
    if storage_class := claims[0]["spec"].get("storageClassName"):
        size = claims[0]["spec"]["resources"]["requests"]["storage"]
        fix = (
            f"check that the StorageClass {storage_class} exists and can make a volume of {size}, "
            "or change storage_class or disk_mb"
        )
    return unavailable(f"the workspace's claim {name} got no volume: {fix}")


async def hold(api: "Api", disk: str) -> bool:
    """Mark the claim as this process's. Returns false if it or its volume is gone."""
    claim = await api.set_labels(CLAIMS, claim_name(disk), _holder_labels())
    return claim is not None and "deletionTimestamp" not in claim["metadata"] and claim["status"].get("phase") != "Lost"


async def release(api: "Api", disk: str) -> None:
    await api.set_labels(CLAIMS, claim_name(disk), dict.fromkeys(_holder_labels()))


async def delete(api: "Api", disk: str) -> None:
    # The cluster keeps a claim for as long as a pod names it, even one that has stopped.
    for name in [pod["metadata"]["name"] async for pod in api.each("pods", labels=f"{DISK_LABEL}={disk}")]:
        await api.delete("pods", name)
    await api.delete(CLAIMS, claim_name(disk))


async def disks_not_held(api: "Api") -> list[str]:
    claims = [claim["metadata"] async for claim in api.each(CLAIMS, labels=DISK_LABEL)]
    pods = api.each("pods", labels=DISK_LABEL)
    mounted = {pod["metadata"]["labels"][DISK_LABEL] async for pod in pods if not has_stopped(pod)}
    free = [each["labels"] for each in claims if "deletionTimestamp" not in each]
    names = [labels[DISK_LABEL] for labels in free if not _is_held(labels, mounted)]
    return list(filter(DISK_NAME.fullmatch, names))


def _is_held(labels: dict[str, str], mounted: set[str]) -> bool:
    since = labels.get(_HELD_SINCE_LABEL, "")
    if not since.isdecimal() or owner_is_dead(labels):
        return False
    # A holder on another machine cannot be asked. But it starts a pod at once, and that pod stops when it dies.
    return labels[DISK_LABEL] in mounted or time.time() - int(since) < ABANDONED_SECONDS
