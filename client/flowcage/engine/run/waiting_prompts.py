"""Keeps the prompts of a run's waiting calls in a file, when there are more than memory should hold."""

import os
import tempfile
from contextlib import suppress
from typing import BinaryIO

from flowcage.engine.run.calls import Call
from flowcage.seam.spool import scratch_folder

_WORTH_WRITING = 1024


class WaitingPrompts:
    def __init__(self, most_in_memory: float) -> None:
        self._room = most_in_memory
        self._in_memory: set[Call] = set()
        self._places: dict[Call, tuple[int, int]] = {}
        self._file: BinaryIO | None = None
        self._end = 0

    def put_away(self, call: Call) -> None:
        """`restore` must follow before its prompt is used."""
        size = len(call.prompt)
        if size < _WORTH_WRITING:
            return
        if size > self._room:
            # With no space on the disk, max_queued_bytes still bounds what stays in memory.
            with suppress(OSError):
                # It has no name, so a killed host leaves nothing.
                self._file = self._file or tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
                if os.pwrite(self._file.fileno(), call.prompt, self._end) == size:
                    self._places[call], call.prompt = (size, self._end), b""
                    self._end += size
                    return
        self._room -= size
        self._in_memory.add(call)

    def restore(self, call: Call) -> None:
        if call in self._in_memory:
            self._in_memory.remove(call)
            self._room += len(call.prompt)
        elif self._file is not None and call in self._places:
            call.prompt = os.pread(self._file.fileno(), *self._places.pop(call))
            if not self._places:
                self.close()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self._end = None, 0
        self._in_memory.clear()
        self._places.clear()
