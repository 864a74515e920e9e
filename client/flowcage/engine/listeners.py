"""Delivers events, so that no listener can affect a run or another listener."""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from typing import Any

import anyio

from flowcage.seam.events import Event

_MOST_BEHIND = 200_000
_log = logging.getLogger("flowcage")


class _Subscription:
    """An async listener is awaited one event at a time, each in the context of the event's own run."""

    def __init__(self, listener: Callable[[Any], object]) -> None:
        self._listener = listener
        self._backlog: deque[tuple[Event, Context]] = deque()
        self.active = True
        self.task: asyncio.Task[None] | None = None

    def deliver(self, event: Event) -> None:
        if self.task is None:
            self._call(event)
        elif len(self._backlog) < _MOST_BEHIND:
            self._backlog.append((event, copy_context()))
        else:
            self.abandon(f"fell {_MOST_BEHIND} events behind")

    def abandon(self, why: str) -> None:
        _log.error("the listener %r %s, and gets no more events", self._listener, why)
        self.active = False
        self._backlog.clear()
        if self.task is not None:
            self.task.cancel()

    def _call(self, event: Event) -> None:
        try:
            returned = self._listener(event)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:
            _log.exception("the listener %r raised on %s", self._listener, event.type)
            return
        if returned is not None and inspect.isawaitable(returned):
            self.task = asyncio.create_task(self._finish(returned))

    async def _finish(self, waiting: Awaitable[object]) -> None:
        try:
            await waiting
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException:
            # A cancellation that nobody asked of this task is the listener's own failure.
            if self.task is not None and self.task.cancelling():
                self.task = None
                raise
            _log.exception("the listener %r raised", self._listener)
        self.task = None
        while self._backlog and self.task is None:
            event, context = self._backlog.popleft()
            context.run(self._call, event)


class Listeners:
    def __init__(self) -> None:
        self.subscriptions: list[_Subscription] = []
        self._queue: deque[tuple[Event, Context]] = deque()
        self._holding = False

    def add(self, listener: Callable[[Any], object]) -> Callable[[], None]:
        subscription = _Subscription(listener)
        self.subscriptions = [*self.subscriptions, subscription]

        def unsubscribe() -> None:
            subscription.active = False
            self.subscriptions = [kept for kept in self.subscriptions if kept.active or kept.task]

        return unsubscribe

    def emit(self, event: Event) -> None:
        if not self.subscriptions:
            return
        if self._holding:
            self._queue.append((event, copy_context()))
            return
        # A listener that cancels a run causes more events. They wait, so that everybody sees one order.
        with self.together():
            self._deliver(event)

    @contextmanager
    def together(self) -> Iterator[None]:
        """No listener runs, and so none can cancel the run, until the block has emitted all of its events."""
        was_holding, self._holding = self._holding, True
        try:
            yield
            while self._queue and not was_holding:
                event, context = self._queue.popleft()
                context.run(self._deliver, event)
        finally:
            self._holding = was_holding

    def _deliver(self, event: Event) -> None:
        for subscription in self.subscriptions:
            if subscription.active:
                subscription.deliver(event)

    async def drain(self, grace: float) -> None:
        with anyio.move_on_after(grace):
            while tasks := [subscription.task for subscription in self.subscriptions if subscription.task]:
                await asyncio.wait(tasks)
        for subscription in self.subscriptions:
            if subscription.task is not None:
                subscription.abandon("was still busy when the engine closed")
