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


class _Connection(psycopg.Connection[Any]):
    """Gives up on a silent server. TCP cannot tell that a server is frozen, or that a pooler has none left."""

    silence_seconds: float = 60

    def wait(self, gen: PQGen[T], *arguments: Any, **keywords: Any) -> T:
        return super().wait(self._unless_silent(gen), *arguments, **keywords)

    def _unless_silent(self, steps: PQGen[T]) -> PQGen[T]:
        try:
            waiting_for, heard_at = next(steps), time.monotonic()
            while True:
                if ready := (yield waiting_for):
                    heard_at = time.monotonic()
                elif time.monotonic() > heard_at + self.silence_seconds:
                    self.close()
                    raise psycopg.OperationalError("the server has stopped answering")
                waiting_for = steps.send(ready)
        except StopIteration as done:
            value: T = done.value
            return value


@dataclass
class PooledConnection:
    """A place in the pool. It outlasts its connections, so its transactions can be numbered."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    transactions: int = 0
    connection: psycopg.Connection[Any] | None = None

    def close(self) -> None:
        if self.connection is not None:
            self.connection.close()
            self.connection = None


class Pool:
    def __init__(self, address: Address, size: int, silence_seconds: float) -> None:
        self.address = address
        self._silence_seconds = silence_seconds
        self.has_connected = self.has_committed = False
        self.down_since: float | None = None
        self._places = threading.BoundedSemaphore(size)
        # By process id, since a forked child must leave its parent's connections alone.
        self._idle: defaultdict[int, deque[PooledConnection]] = defaultdict(deque)
        weakref.finalize(self, _close_idle, self._idle)

    @contextmanager
    def borrow(self) -> Iterator[PooledConnection]:
        with self._places:
            idle = self._idle[os.getpid()]
            try:
                pooled = idle.pop()
            except IndexError:
                pooled = PooledConnection()
            try:
                yield pooled
            finally:
                idle.append(pooled)

    def connect(self) -> psycopg.Connection[Any]:
        try:
            # A pooler may give each transaction to another server, so nothing is prepared or kept in the session.
            connection = _Connection.connect(
                autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **self.address.settings
            )
        except psycopg.OperationalError:
            self.down_since = self.down_since or time.monotonic()
            raise
        connection.silence_seconds = self._silence_seconds
        self.has_connected, self.down_since = True, None
        return connection

    def close(self) -> None:
        """Those that are in use stay open, and the pool may be used again."""
        _close_idle(self._idle)


def _close_idle(idle: defaultdict[int, deque[PooledConnection]]) -> None:
    with suppress(IndexError):
        while True:
            idle[os.getpid()].pop().close()
