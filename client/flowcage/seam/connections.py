"""How the host talks with a child's program: over a connection that the program opens, or over its stdin and stdout."""

from collections.abc import Awaitable, Callable
from typing import Protocol


class Connection(Protocol):
    """Both methods raise `OSError` once it is broken."""

    async def read(self) -> bytes:
        """The next bytes, or none once the other side has sent all."""

    async def write(self, data: bytes) -> None: ...


Handler = Callable[[Connection], Awaitable[None]]
"""Serves one connection, which is closed when it returns."""


class Dialogue(Protocol):
    """Takes the place of a program's input, for one that is written to while it runs."""

    async def next_input(self) -> bytes:
        """No bytes mean that the host is done with the program. It is then killed, and its exit code is 0."""

    def take_output(self, data: bytes) -> None:
        """Gets its stdout as that comes."""
