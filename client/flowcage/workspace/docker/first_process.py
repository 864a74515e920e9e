"""A view's first process, which ends with the host and tells it how much space is free.

It runs as `nobody`, so commands can neither signal it nor write to its streams.
"""

import asyncio
import re

from flowcage.workspace.instance import STDOUT, Stream
from flowcage.workspace.layout import JOURNAL

# It answers each line, with an empty one if `stat` fails. A shell that cannot fork exits, so the loop is restarted.
# While the outer shell waits for the loop, it also reaps orphans.
_LOOP = f"while read -r _; do stat -f -c '%a %S %d %c' {JOURNAL} || echo; done"
FIRST_PROCESS = ("sh", "-c", f"until ({_LOOP}; exit 0); do echo; done")
_ANSWER = re.compile(rb"(\d+) (\d+) (\d+) (\d+)")
_LONGEST_ANSWER = 100


class FreeSpace:
    """Asks the first process, and receives its answers."""

    def __init__(self) -> None:
        self.bytes: int | None = None
        """The last answer that could be read."""
        self._asking = asyncio.Lock()
        self._answered = asyncio.Event()
        self._last_asked = self._last_answered = 0
        self._has_ended = False
        self._unfinished = b""

    async def refresh(self, stream: Stream) -> bool:
        """Wait for an answer to a question that is no older than this call. Returns false if the process has ended."""
        too_old = self._last_asked
        async with self._asking:
            # Callers that arrive during one question share the next.
            if self._last_answered <= too_old and not self._has_ended:
                self._last_asked += 1
                self._answered.clear()
                await stream.write(b"\n")
                await self._answered.wait()
                self._last_answered = self._last_asked
        return not self._has_ended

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
            self._answered.set()

    def ended(self) -> None:
        self._has_ended = True
        self._answered.set()
