"""The parts of a run's disk, and where each view of the project mounts them.

A view is the checkout that children share, or a worktree. Each has its own files, home and /tmp. All views of a run
share the project's repository, and the journal: a repository of ours, through which their files are recorded.
"""

from pathlib import PurePosixPath
from typing import NamedTuple

from flowcage.seam.errors import misconfigured
from flowcage.seam.limits import MIB
from flowcage.seam.workspace import Workspace

CHECKOUT = "."
"""The name of the shared view. A worktree's name is twelve hexadecimal digits."""
HOME = "/home/flowcage"
JOURNAL = "/flowcage/journal"
AGENT_HOMES = f"{JOURNAL}/agents"
"""Where coding agents keep their own settings and state. No snapshot or scan looks here."""
REPOSITORY = "/flowcage/repository"
SOURCE = "/flowcage/checkout"
"""Where a worktree that has to be filled by copying finds the checkout's own parts."""
SHARED_MEMORY = "/dev/shm"
SHARED_PARTS = ("journal", "repository")


class Mount(NamedTuple):
    part: str
    """Lower-case letters, digits and hyphens, so that it can name a folder or a volume."""
    path: str
    writable: bool = True


def part_name(view: str, role: str) -> str:
    return f"{'checkout' if view == CHECKOUT else view}-{role}"


def own_paths(folder: str) -> dict[str, str]:
    """Where a view has its own parts, by their roles."""
    return {"files": folder, "home": HOME, "tmp": "/tmp"}


def own_parts(view: str) -> list[str]:
    return [part_name(view, role) for role in own_paths("")]


def mounts(view: str, folder: str) -> list[Mount]:
    """The mounts of a view that has the project at `folder`. One that lies inside another comes after it."""
    found = [Mount(part_name(view, role), path) for role, path in own_paths(folder).items()]
    found += [Mount("journal", JOURNAL), Mount("repository", REPOSITORY)]
    if view == CHECKOUT:
        found.append(Mount("repository", f"{folder}/.git"))
    else:
        found += [Mount(part_name(CHECKOUT, role), f"{SOURCE}/{role}", writable=False) for role in own_paths(folder)]
    return sorted(found, key=lambda mount: PurePosixPath(mount.path).parts)


def shared_memory_bytes(settings: Workspace) -> int:
    return settings.memory_mb * MIB // 8


def accounts(user: int, shell: str = "/bin/sh") -> dict[str, str]:
    """The files that give the workspace's user a name, by their paths."""
    return {
        "/etc/passwd": (
            f"root:x:0:0::/root:/bin/sh\nflowcage:x:{user}:{user}::{HOME}:{shell}\nnobody:x:65534:65534::/:/bin/sh\n"
        ),
        "/etc/group": f"root:x:0:\nflowcage:x:{user}:\nnogroup:x:65534:\n",
    }


def require_free_path(folder: str) -> None:
    """Refuse a project whose path a view needs for something else."""
    path = PurePosixPath(folder)
    covers_ours = any(PurePosixPath(place).is_relative_to(path) for place in (HOME, JOURNAL, "/tmp", "/usr", "/etc"))
    if covers_ours or any(map(path.is_relative_to, ("/proc", "/sys", "/flowcage"))):
        raise misconfigured(f"a workspace needs the path {folder} for itself; move the project to a folder of its own")
