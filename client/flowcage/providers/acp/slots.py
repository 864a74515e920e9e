"""A cap that holds across event loops: each blocking `flowcage.run` has its own, and they may share a provider."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress


class Slots:
    def __init__(self, count: int) -> None:
        self._count = count
        self._lock = threading.Lock()
        self.queue: list[Future[None]] = []
        """In order of arrival. The first `count` hold a slot."""

    @asynccontextmanager
    async def hold(self, waiting: Callable[[], AbstractContextManager[None]] = nullcontext) -> AsyncIterator[None]:
        turn: Future[None] = Future()
        with self._lock:
            self.queue.append(turn)
            self._admit()
        try:
            with waiting():
                await asyncio.wrap_future(turn)
            yield
        finally:
            with self._lock:
                self.queue.remove(turn)
                self._admit()

    def _admit(self) -> None:
        for turn in self.queue[: self._count]:
            # It has been admitted before, or is cancelled and about to leave.
            with suppress(InvalidStateError):
                turn.set_result(None)
