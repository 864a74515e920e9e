"""A program's output, kept within a limit."""


class Output:
    """The start and the end of a stream, within `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._head = bytearray()
        self._tail = bytearray()
        self.dropped = 0

    def add(self, data: bytes) -> None:
        room = self._limit // 2 - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        excess = len(self._head) + len(self._tail) - self._limit
        if excess > 0:
            del self._tail[:excess]
            self.dropped += excess

    def __bytes__(self) -> bytes:
        gap = b"\n[... %d bytes left out ...]\n" % self.dropped if self.dropped else b""
        return b"".join((self._head, gap, self._tail))

    def __str__(self) -> str:
        return bytes(self).decode(errors="replace")
