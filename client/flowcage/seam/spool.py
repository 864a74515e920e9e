"""Bytes that are too many for memory, in a temporary file."""

import copy
import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Self

from flowcage.seam.limits import MIB
from flowcage.seam.temporary import scratch_folder


class UnnamedFile:
    """It is closed when nobody refers to it any more."""

    def __init__(self) -> None:
        # It has no name, so a killed host leaves nothing.
        file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
        weakref.finalize(self, file.close)
        self.file = file


class Spool:
    """It is written once, and then read like `bytes`, by slices and from any thread. Its methods block."""

    def __init__(self, pieces: Iterable[bytes] = ()) -> None:
        self._shared = UnnamedFile()
        self._shared.file.writelines(pieces)
        self._shared.file.flush()
        self._range = range(self._shared.file.tell())
        self._digest: str | None = None

    def __len__(self) -> int:
        return len(self._range)

    def __getitem__(self, part: slice) -> bytes:
        wanted = self._range[part]
        return os.pread(self._shared.file.fileno(), len(wanted), wanted.start)

    def part(self, start: int, end: int | None = None) -> Self:
        """A slice that stays on disk."""
        part = copy.copy(self)
        part._range = self._range[start:end]
        part._digest = None
        return part

    def pieces(self) -> Iterator[bytes]:
        return (self[at : at + MIB] for at in range(0, len(self), MIB))

    def digest(self) -> str:
        """Its SHA-256, which is worked out only once."""
        if self._digest is None:
            hashed = hashlib.sha256()
            for piece in self.pieces():
                hashed.update(piece)
            self._digest = hashed.hexdigest()
        return self._digest
