"""A view's first process, which ends with the host and tells it how much space is free.

It runs as `nobody`, so commands can neither signal it nor write to its streams.
"""

import asyncio
import re

from flowcage.workspace.instance import STDOUT
from flowcage.workspace.layout import JOURNAL

# It answers each line, with an empty one if `stat` fails. A shell that cannot fork exits, so the loop is restarted.
# While the outer shell waits for the loop, it also reaps orphans.
_LOOP = f"while read -r _; do stat -f -c '%a %S %d %c' {JOURNAL} || echo; done"
FIRST_PROCESS = ("sh", "-c", f"until ({_LOOP}; exit 0); do echo; done")
_ANSWER = re.compile(rb"(\d+) (\d+) (\d+) (\d+)")
_LONGEST_ANSWER = 100


class FreeSpace:
    """Receives the first process's answers."""

    def __init__(self) -> None:
        self.bytes: int | None = None
        """The last answer that could be read."""
        self.answered = asyncio.Event()
        self.has_ended = False
        self._unfinished = b""

    def received(self, channel: int, data: bytes) -> None:
        if channel != STDOUT:
            return
        *lines, rest = (self._unfinished + data).split(b"\n")
        self._unfinished = rest[:_LONGEST_ANSWER]
        for line in lines:
            if answer := _ANSWER.fullmatch(line[:_LONGEST_ANSWER]):
                blocks, block_size, free_inodes, inodes = map(int, answer.groups())
                # Some file systems have no fixed number of inodes, and report none.
                self.bytes = 0 if inodes and not free_inodes else blocks * block_size
            self.answered.set()

    def ended(self) -> None:
        self.has_ended = True
        self.answered.set()
