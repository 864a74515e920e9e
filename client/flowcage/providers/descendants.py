"""Finding and signalling every process that a host command has started, also in other process groups and sessions.

A process is a descendant if it has the command's tag among its variables, is in the command's session, or has a parent
that is a descendant. That needs Linux's /proc; elsewhere only the command's own process group is reached.

If the host dies, a watchdog runs this file as a program, with the command's pid and tag, to end the descendants. That
is why it imports nothing of flowcage.
"""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

GRACE_SECONDS = 1


class _Process(NamedTuple):
    parent: int
    session: int
    started: int
    """The start time, which tells a process from a later one that reuses its pid."""
    has_tag: bool


class Descendants:
    """The descendants of the process `leader`. The methods block, so call them in a thread."""

    def __init__(self, leader: int, tag: str) -> None:
        self._leader = leader
        self._tag = f"{tag}=".encode()
        self._known: set[tuple[int, int]] = set()

    def find(self) -> set[int]:
        """The pids of the live descendants. Each is remembered, so it is still found after its parent has exited."""
        processes = self._read_processes()
        found = {
            pid
            for pid, process in processes.items()
            if process.has_tag or process.session == self._leader or (pid, process.started) in self._known
        }
        while children := {pid for pid, process in processes.items() if process.parent in found} - found:
            found |= children
        self._known = {(pid, processes[pid].started) for pid in found}
        return found

    def terminate(self) -> None:
        self._signal(self.find(), signal.SIGTERM)

    def kill(self) -> None:
        """Kill them all. They are stopped first, or one could start another between the search and the kill."""
        stopped: set[int] = set()
        while more := self.find() - stopped:
            self._signal(more, signal.SIGSTOP)
            stopped |= more
        self._signal(stopped, signal.SIGKILL)

    def _signal(self, pids: set[int], number: signal.Signals) -> None:
        # The leader comes first. If its children died before it got the signal, it could exit without its clean-up.
        ordered = sorted(pids, key=lambda pid: pid != self._leader)
        # Each process gets the signal once, since a second SIGTERM makes some programs skip their clean-up.
        for pid in ordered if sys.platform == "linux" else [-self._leader]:
            # macOS answers EPERM when only zombies are left.
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)

    def _read_processes(self) -> dict[int, _Process]:
        processes = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                # These fields follow the program's name, which is in brackets and may itself hold any character.
                state, parent, _, session, *rest = (folder / "stat").read_bytes().rpartition(b") ")[2].split()
                if state not in (b"Z", b"X"):
                    processes[int(folder.name)] = _Process(
                        int(parent), int(session), int(rest[15]), self._has_tag(folder)
                    )
        return processes

    def _has_tag(self, folder: Path) -> bool:
        with suppress(OSError):
            return self._tag in (folder / "environ").read_bytes()
        return False


if __name__ == "__main__":
    descendants = Descendants(int(sys.argv[1]), sys.argv[2])
    descendants.terminate()
    time.sleep(GRACE_SECONDS)
    descendants.kill()
