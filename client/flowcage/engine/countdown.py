"""A timeout that can be paused, and does not count time in which this process was frozen."""

import asyncio
from collections.abc import Callable

_LATE_SECONDS = 0.25
_LEAST_CATCH_UP_SECONDS = 1.0


class Countdown:
    """Calls `on_expiry` once it has run for `seconds`. It starts at once, and does not run while it is paused."""

    def __init__(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._seconds = seconds
        self._on_expiry = on_expiry
        self._due = self._loop.time() + seconds
        self._pauses = 0
        self._paused_at = 0.0
        self._extended = False
        self._timer: asyncio.TimerHandle | None = self._loop.call_at(self._due, self._check)

    def restart(self) -> None:
        """Cheap enough to call for each piece of a stream."""
        self._paused_at = self._loop.time()
        self._due, self._extended = self._paused_at + self._seconds, False

    def pause(self) -> None:
        if not self._pauses:
            self._paused_at = self._loop.time()
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses and self._timer is not None:
            self._due += self._loop.time() - self._paused_at
            self._timer.cancel()
            self._timer = self._loop.call_at(self._due, self._check)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _check(self) -> None:
        if self._pauses:
            return
        late = self._loop.time() - self._due
        if late > _LATE_SECONDS and not self._extended:
            # We were suspended or blocked. What we wait for may have come long ago, and only needs to be read.
            self._extended = True
            self._due += late + max(_LEAST_CATCH_UP_SECONDS, min(late, self._seconds))
        if self._due > self._loop.time():
            self._timer = self._loop.call_at(self._due, self._check)
        else:
            self._timer = None
            self._on_expiry()
