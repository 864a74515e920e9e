"""Naming, finding and removing the volumes of disks. All but `remove_disk` block.

A volume's labels cannot change, so the parts of a disk cannot say who holds it now. The volume for /etc does: each
process that takes up the disk makes its own before anything else, and removes it last.
"""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import Any

import docker

from flowcage.sandbox.docker.daemon import connect, explained
from flowcage.sandbox.docker.instance import remove_container
from flowcage.sandbox.ownership import ABANDONED_SECONDS, MACHINE_LABEL, owner_is_dead, owner_labels
from flowcage.sandbox.thread_pools import in_thread
from flowcage.seam.errors import invalid, unavailable
from flowcage.seam.text import one_line
from flowcage.seam.workspace import DiskAddress
from flowcage.workspace.disk import DISK_NAME
from flowcage.workspace.docker.connection import DAEMON_TIMEOUT, Connection

DISK_LABEL = "flowcage.disk"
ETC_PREFIX = "etc-"
_IN_USE_TRIES = 100
_IN_USE_SECONDS = 0.1
Volume = dict[str, Any]


def volume_name(disk: str, part: str) -> str:
    return f"flowcage-{disk}-{part}"


def disk_labels(disk: str) -> dict[str, str]:
    """For its volumes and its containers."""
    return owner_labels() | {DISK_LABEL: disk}


def disk_address(disk: str) -> DiskAddress:
    daemon = os.environ.get("DOCKER_HOST", "").rpartition("@")[2]
    return {"kind": "docker", "name": disk} | ({"daemon": daemon} if daemon else {})


def create_part(connection: Connection, disk: str, part: str, user: int) -> None:
    # Without this option Podman gives a volume to the user of the first container that mounts it.
    options = {"o": f"uid={user},gid={user}"} if connection.is_podman else None
    connection.api.create_volume(volume_name(disk, part), "local", options, disk_labels(disk))


def find_parts(api: docker.APIClient, disk: str) -> set[str]:
    names = (volume["Name"] for volume in _list(api, f"{DISK_LABEL}={disk}"))
    prefix = volume_name(disk, "")
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}


def remove_parts(api: docker.APIClient, disk: str, parts: Iterable[str]) -> None:
    for part in sorted(parts, key=lambda part: part.startswith(ETC_PREFIX)):
        _remove_volume(api, volume_name(disk, part))


def remove_containers(api: docker.APIClient, disk: str) -> None:
    with explained("list containers"):
        found = api.containers(all=True, filters={"label": f"{DISK_LABEL}={disk}"})
    for container in found:
        remove_container(api, container["Id"])


def remove_all(api: docker.APIClient, disk: str) -> bool:
    """Remove a disk and its containers. Returns whether it had any volume."""
    remove_containers(api, disk)
    parts = find_parts(api, disk)
    remove_parts(api, disk, parts)
    return bool(parts)


async def remove_disk(address: DiskAddress) -> None:
    """Delete a disk, which may be gone already. Raises `WorkflowError` if it cannot."""
    disk = address.get("name", "")
    if not DISK_NAME.fullmatch(disk):
        raise invalid(f"{one_line(disk)!r} is not the name of a workspace's disk")

    def remove() -> bool:
        with connect(DAEMON_TIMEOUT) as api:
            return remove_all(api, disk)

    daemon = address.get("daemon")
    if not await in_thread("prune", remove, abandon=True) and daemon != disk_address(disk).get("daemon"):
        where = f"DOCKER_HOST={one_line(daemon)}" if daemon else "no DOCKER_HOST"
        raise unavailable(f"the disk {disk} is not on this Docker daemon: it was made with {where}")


def released_disks(api: docker.APIClient) -> list[str]:
    """The disks that no live process holds: those of waiting runs, and those of killed hosts."""
    return [
        disk
        for disk, volumes in _disks(api).items()
        if _makers_are_gone(api, disk, [v for v in volumes if v["Name"].startswith(volume_name(disk, ETC_PREFIX))])
    ]


def sweep(api: docker.APIClient) -> None:
    """Remove what killed hosts left of runs that had no store. Nobody can ask for those disks again."""
    for disk, volumes in _disks(api).items():
        name = DISK_NAME.fullmatch(disk)
        if name is not None and name["run"] is None and _makers_are_gone(api, disk, volumes):
            remove_all(api, disk)


def _list(api: docker.APIClient, label: str) -> list[Volume]:
    with explained("list volumes"):
        return api.volumes(filters={"label": label}).get("Volumes") or []


def _disks(api: docker.APIClient) -> dict[str, list[Volume]]:
    found = defaultdict(list)
    for volume in _list(api, DISK_LABEL):
        if DISK_NAME.fullmatch(disk := volume["Labels"][DISK_LABEL]):
            found[disk].append(volume)
    return found


def _makers_are_gone(api: docker.APIClient, disk: str, volumes: Collection[Volume]) -> bool:
    in_doubt = [volume for volume in volumes if not owner_is_dead(volume["Labels"])]
    if not in_doubt:
        return True
    # A process on another machine, or from before a reboot, cannot be asked. A live one keeps a container running.
    here, now = owner_labels()[MACHINE_LABEL], datetime.now(UTC)
    for volume in in_doubt:
        age = now - datetime.fromisoformat(volume["CreatedAt"])
        if volume["Labels"].get(MACHINE_LABEL) == here or age.total_seconds() < ABANDONED_SECONDS:
            return False
    with explained("list containers"):
        return not api.containers(filters={"label": f"{DISK_LABEL}={disk}"})


def _remove_volume(api: docker.APIClient, name: str) -> None:
    with explained(f"remove the volume {name}"):
        for tries_left in reversed(range(_IN_USE_TRIES)):
            try:
                api.remove_volume(name)
                return
            except docker.errors.NotFound:
                return
            except docker.errors.APIError as error:
                # A container that is removing itself lets go of its volumes a moment after it is gone.
                if error.status_code != 409 or not tries_left:
                    raise
            time.sleep(_IN_USE_SECONDS)
