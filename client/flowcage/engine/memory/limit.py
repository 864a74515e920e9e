"""How much memory this process may use, as Linux tells it: its cgroup's limit, or else all of the machine's."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_NUMBERS = re.compile(r"^(\w+):?\s+(\d+)( kB)?$", re.MULTILINE)
# What the kernel cannot drop, in the memory.stat of each version. Cached files are left out.
_USED_V1 = ("total_rss", "total_shmem")
_USED_V2 = ("anon", "shmem", "kernel_stack", "pagetables", "sock", "slab_unreclaimable")


def read_numbers(path: Path) -> dict[str, int]:
    """The lines of a name and a number, with sizes in bytes. It is empty if the file cannot be read."""
    try:
        text = path.read_text(errors="replace")
    except OSError:
        return {}
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in _NUMBERS.findall(text)}


@dataclass(frozen=True)
class MemoryLimit:
    """This base is the machine's memory, with its swap."""

    size: int
    folder: Path

    def __str__(self) -> str:
        return f"the machine's {self.size >> 20} MiB of memory"

    def used(self) -> int:
        """By all the processes that share the limit."""
        info = read_numbers(self.folder / "meminfo")
        return self.size - info.get("MemAvailable", self.size) - info.get("SwapFree", 0)

    def kills(self) -> int:
        """How many processes the kernel has killed for want of memory."""
        return read_numbers(self.folder / "vmstat").get("oom_kill", 0)

    @property
    def kills_all(self) -> bool:
        """Whether the kernel would kill this process together with any other, as under Kubernetes."""
        return False


@dataclass(frozen=True)
class CgroupLimit(MemoryLimit):
    """`folder` is the cgroup with the lowest limit. That is `own`, which holds this process, or one above it."""

    own: Path
    is_v1: bool

    def __str__(self) -> str:
        return f"the cgroup's memory limit of {self.size >> 20} MiB"

    def used(self) -> int:
        stat = read_numbers(self.folder / "memory.stat")
        return sum(stat.get(name, 0) for name in (_USED_V1 if self.is_v1 else _USED_V2))

    def kills(self) -> int:
        return read_numbers(self.own / ("memory.oom_control" if self.is_v1 else "memory.events")).get("oom_kill", 0)

    @property
    def kills_all(self) -> bool:
        return any(_read_number(folder / "memory.oom.group") for folder in (self.own, self.folder))


def find_limit(proc: Path = Path("/proc")) -> MemoryLimit | None:
    """The lowest limit, or `None` where there is no /proc to tell."""
    info = read_numbers(proc / "meminfo")
    limits = [MemoryLimit(info["MemTotal"] + info.get("SwapTotal", 0), proc)] if "MemTotal" in info else []
    with suppress(OSError):
        limits += _cgroup_limits(proc)
    return min(limits, key=lambda limit: limit.size, default=None)


def _cgroup_limits(proc: Path) -> Iterator[CgroupLimit]:
    groups = [line.split(":", 2) for line in (proc / "self/cgroup").read_text(errors="replace").splitlines()]
    paths = {controller: Path(path) for _, controllers, path in groups for controller in controllers.split(",")}
    is_v1 = "memory" in paths
    path = paths.get("memory" if is_v1 else "")
    for line in (proc / "self/mountinfo").read_text(errors="replace").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        is_ours = kind == "cgroup" and "memory" in options.split(",") if is_v1 else kind == "cgroup2"
        # A container may be shown only its own part of the tree.
        if is_ours and path is not None and path.is_relative_to(root):
            below = path.relative_to(root)
            for folder in (Path(mount, each) for each in (below, *below.parents)):
                # Beyond memory.high, a process with no swap all but stops.
                for name in ("memory.limit_in_bytes",) if is_v1 else ("memory.max", "memory.high"):
                    if size := _read_number(folder / name):
                        yield CgroupLimit(size, folder, Path(mount, below), is_v1)


def _read_number(path: Path) -> int:
    """0 if there is no such file, or it says `max`."""
    try:
        return int(path.read_text())
    except (OSError, ValueError):
        return 0
