"""The private memory of this process, and of those that it has started."""

import ctypes
from contextlib import suppress
from pathlib import Path

from flowcage.engine.memory.limit import read_numbers


def own_memory() -> int:
    return read_numbers(Path("/proc/self/status")).get("RssAnon", 0)


def memory_of_tree(pid: int) -> tuple[int, int]:
    """What a process and its descendants use now, and the sum of their peaks."""
    status = read_numbers(Path(f"/proc/{pid}/status"))
    now, peak = status.get("RssAnon", 0), status.get("VmHWM", 0) - status.get("RssFile", 0)
    with suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child_now, child_peak in (memory_of_tree(int(child)) for child in listing.read_text().split()):
                now, peak = now + child_now, peak + child_peak
    return now, peak


def return_freed_memory() -> None:
    """glibc keeps what Python has freed, where it would count as used for ever."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
