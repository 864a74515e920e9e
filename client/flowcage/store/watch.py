"""The one way to wait for a store to change."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial


class Watcher:
    """It polls for what other processes change, and is told of what this one does."""

    def __init__(self, poll_seconds: float) -> None:
        self._poll_seconds = poll_seconds
        self._lock = threading.Lock()
        self._watching: dict[str | None, dict[object, Callable[[], object]]] = {}

    async def watch(self, run_id: str | None, wake: asyncio.Event | None) -> AsyncIterator[None]:
        changed, token = wake or asyncio.Event(), object()
        set_changed = partial(asyncio.get_running_loop().call_soon_threadsafe, changed.set)
        with self._lock:
            self._watching.setdefault(run_id, {})[token] = set_changed
        try:
            while True:
                changed.clear()
                yield
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._poll_seconds):
                        await changed.wait()
        finally:
            with self._lock:
                del self._watching[run_id][token]
                if not self._watching[run_id]:
                    del self._watching[run_id]

    def notify(self, *run_ids: str | None) -> None:
        """Wake those that watch these runs, and for `None`, those that watch all. Any thread may call it."""
        with self._lock:
            waiting = [each for run_id in run_ids for each in self._watching.get(run_id, {}).values()]
        for set_changed in waiting:
            # Its loop may have been closed.
            with suppress(RuntimeError):
                set_changed()
