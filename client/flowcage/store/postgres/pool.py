"""A bounded set of connections, opened when needed.

psycopg's own pool connects in threads: a wrong password would be a timeout, and a fork would break it.
"""

import os
import secrets
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen

from flowcage.store.postgres.address import Address

T = TypeVar("T")
# Longer than any wait for a lock.
_SILENCE_SECONDS = 60


class _Connection(psycopg.Connection[Any]):
    """TCP cannot tell that a server is frozen, or that a pooler has none left."""

    def wait(self, gen: PQGen[T], *arguments: Any, **keywords: Any) -> T:
        return super().wait(self._unless_silent(gen), *arguments, **keywords)

    def _unless_silent(self, steps: PQGen[T]) -> PQGen[T]:
        try:
            waiting_for, heard_at = next(steps), time.monotonic()
            while True:
                if ready := (yield waiting_for):
                    heard_at = time.monotonic()
                elif time.monotonic() > heard_at + _SILENCE_SECONDS:
                    self.close()
                    raise psycopg.OperationalError("the server has stopped answering")
                waiting_for = steps.send(ready)
        except StopIteration as done:
            value: T = done.value
            return value


@dataclass
class Line:
    """A place in the pool. It outlasts its connections, so its transactions can be numbered."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    transactions: int = 0
    connection: psycopg.Connection[Any] | None = None

    def hang_up(self) -> None:
        if self.connection is not None:
            self.connection.close()
            self.connection = None


class Pool:
    def __init__(self, address: Address, size: int) -> None:
        self.address = address
        self.has_connected = self.has_committed = False
        self.down_since: float | None = None
        self._places = threading.BoundedSemaphore(size)
        # By process id, since a forked child must leave its parent's connections alone.
        self._idle: defaultdict[int, deque[Line]] = defaultdict(deque)
        weakref.finalize(self, _hang_up, self._idle)

    @contextmanager
    def line(self) -> Iterator[Line]:
        with self._places:
            idle = self._idle[os.getpid()]
            try:
                line = idle.pop()
            except IndexError:
                line = Line()
            try:
                yield line
            finally:
                idle.append(line)

    def connect(self) -> psycopg.Connection[Any]:
        try:
            # A pooler may give each transaction to another server, so nothing is prepared or kept in the session.
            connection = _Connection.connect(
                autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **self.address.settings
            )
        except psycopg.OperationalError:
            self.down_since = self.down_since or time.monotonic()
            raise
        self.has_connected, self.down_since = True, None
        return connection

    def close(self) -> None:
        """Those that are in use stay open, and the pool may be used again."""
        _hang_up(self._idle)


def _hang_up(idle: defaultdict[int, deque[Line]]) -> None:
    with suppress(IndexError):
        while True:
            idle[os.getpid()].pop().hang_up()
