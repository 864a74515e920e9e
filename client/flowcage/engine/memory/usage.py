"""The private memory of this process, and of those that it has started."""

import ctypes
from contextlib import suppress
from pathlib import Path

from flowcage.engine.memory.limit import read_numbers


def own_memory() -> int:
    return read_numbers(Path("/proc/self/status")).get("RssAnon", 0)


def memory_of_tree(pid: int) -> tuple[int, int]:
    """What a process and its descendants use now, and the sum of their peaks."""
    now, peak, left = 0, 0, [str(pid)]
    while left:
        folder = Path("/proc", left.pop())
        status = read_numbers(folder / "status")
        now += status.get("RssAnon", 0)
        peak += status.get("VmHWM", 0) - status.get("RssFile", 0)
        with suppress(OSError):
            for listing in folder.glob("task/*/children"):
                left += listing.read_text().split()
    return now, peak


def return_freed_memory() -> None:
    """glibc keeps what Python has freed, where it would count as used for ever."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
