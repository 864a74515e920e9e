"""Delivers events, so that no listener can affect a run or another listener."""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from flowcage.seam.events import Event, Listener

_MOST_BEHIND = 200_000
_log = logging.getLogger("flowcage")


class _Subscription:
    """An async listener is awaited one event at a time, in a task of its own."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._backlog: deque[Event] = deque()
        self.active = True
        self.task: asyncio.Task[None] | None = None

    def deliver(self, event: Event) -> None:
        if self.task is None:
            if waiting := self._call(event):
                self.task = asyncio.create_task(self._catch_up(waiting))
        elif len(self._backlog) < _MOST_BEHIND:
            self._backlog.append(event)
        else:
            self.abandon(f"fell {_MOST_BEHIND} events behind")

    def abandon(self, why: str) -> None:
        _log.error("the listener %r %s, and gets no more events", self._listener, why)
        self.active = False
        self._backlog.clear()
        if self.task is not None:
            self.task.cancel()

    def _call(self, event: Event) -> Awaitable[object] | None:
        try:
            returned = self._listener(event)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:
            _log.exception("the listener %r raised on %s", self._listener, event.type)
            return None
        return returned if returned is not None and inspect.isawaitable(returned) else None

    async def _catch_up(self, waiting: Awaitable[object] | None) -> None:
        try:
            while waiting is not None or self._backlog:
                try:
                    if waiting is not None:
                        await waiting
                except (KeyboardInterrupt, SystemExit, GeneratorExit):
                    raise
                except BaseException:
                    # A cancellation that nobody asked of this task is the listener's own failure.
                    if self.task is not None and self.task.cancelling():
                        raise
                    _log.exception("the listener %r raised", self._listener)
                waiting = self._call(self._backlog.popleft()) if self._backlog else None
        finally:
            self.task = None


class Listeners:
    def __init__(self) -> None:
        self._subscriptions: list[_Subscription] = []
        self._queue: deque[Event] = deque()
        self._holding = False

    def __bool__(self) -> bool:
        return bool(self._subscriptions)

    def add(self, listener: Listener) -> Callable[[], None]:
        subscription = _Subscription(listener)
        self._subscriptions = [*(kept for kept in self._subscriptions if kept.active or kept.task), subscription]

        def unsubscribe() -> None:
            subscription.active = False

        return unsubscribe

    def emit(self, event: Event) -> None:
        self._queue.append(event)
        if not self._holding:
            self._deliver()

    @contextmanager
    def together(self) -> Iterator[None]:
        """No listener runs, and so none can cancel the run, until the block has emitted all of its events."""
        was_holding, self._holding = self._holding, True
        try:
            yield
        finally:
            self._holding = was_holding
        if not was_holding:
            self._deliver()

    def _deliver(self) -> None:
        # A listener that cancels a run causes more events. They wait, so that everybody sees one order.
        self._holding = True
        try:
            while self._queue:
                event = self._queue.popleft()
                for subscription in self._subscriptions:
                    if subscription.active:
                        subscription.deliver(event)
        finally:
            self._holding = False

    async def drain(self, grace: float) -> None:
        if tasks := [subscription.task for subscription in self._subscriptions if subscription.task]:
            await asyncio.wait(tasks, timeout=grace)
        for subscription in self._subscriptions:
            if subscription.task is not None:
                subscription.abandon("was still busy when the engine closed")
