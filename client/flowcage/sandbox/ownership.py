"""Telling a dead engine's sandboxes from a live engine's."""

import hashlib
import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

MACHINE_LABEL = "flowcage.machine"
PID_LABEL = "flowcage.pid"
ABANDONED_SECONDS = 600
"""A sandbox that has been stopped this long is an orphan on any machine, since a live engine removes it at once."""


def owner_labels() -> dict[str, str]:
    return {MACHINE_LABEL: _process_space(), PID_LABEL: str(os.getpid())}


def owner_is_dead(labels: Mapping[str, str]) -> bool:
    """Whether the owner is certainly dead: it ran in this pid namespace, and no process has its pid."""
    if labels.get(MACHINE_LABEL) != _process_space() or not re.fullmatch("[0-9]{1,9}", labels.get(PID_LABEL, "")):
        return False
    try:
        os.kill(int(labels[PID_LABEL]), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False


def _process_space() -> str:
    """Return an id for this machine, boot and pid namespace, within which a pid is unique."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]
