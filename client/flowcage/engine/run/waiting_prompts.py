"""Keeps the prompts of a run's waiting calls in a file, when there are more than memory should hold."""

import os
from contextlib import suppress

from flowcage.engine.run.calls import Call
from flowcage.seam.limits import MIB
from flowcage.seam.spool import UnnamedFile

_WORTH_WRITING = 1024
# A file's space comes back once all of its calls have started, so a long run takes many small files.
_FILE_BYTES = 8 * MIB


class WaitingPrompts:
    def __init__(self, most_in_memory: float) -> None:
        self._room = most_in_memory
        self._in_memory: set[Call] = set()
        self._places: dict[Call, tuple[UnnamedFile, int, int]] = {}
        self._file: UnnamedFile | None = None
        self._end = 0

    def put_away(self, call: Call) -> None:
        """`restore` must follow before its prompt is used."""
        size = len(call.prompt)
        if size < _WORTH_WRITING:
            return
        if size > self._room:
            # With no space on the disk, max_queued_bytes still bounds what stays in memory.
            with suppress(OSError):
                if self._file is None or self._end > _FILE_BYTES:
                    self._file, self._end = UnnamedFile(), 0
                if os.pwrite(self._file.file.fileno(), call.prompt, self._end) == size:
                    self._places[call], call.prompt = (self._file, size, self._end), b""
                    self._end += size
                    return
        self._room -= size
        self._in_memory.add(call)

    def restore(self, call: Call) -> None:
        if call in self._in_memory:
            self._in_memory.remove(call)
            self._room += len(call.prompt)
        elif call in self._places:
            holder, size, start = self._places.pop(call)
            call.prompt = os.pread(holder.file.fileno(), size, start)

    def close(self) -> None:
        self._file = None
        self._in_memory.clear()
        self._places.clear()
