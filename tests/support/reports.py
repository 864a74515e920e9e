"""What a child reports, recorded in place of an engine."""

import asyncio
from contextlib import contextmanager

from flowcage.seam.agents import Reporter


class Reports(Reporter):
    def __init__(self):
        self.totals, self.activities, self.is_waiting = [], [], False
        self._changed = asyncio.Event()

    def usage(self, total):
        self.totals.append(total)
        self._changed.set()

    def activity(self, text=""):
        self.activities.append(text)
        self._changed.set()

    @contextmanager
    def waiting(self):
        self.is_waiting = True
        self._changed.set()
        try:
            yield
        finally:
            self.is_waiting = False

    async def until(self, holds):
        while not holds():
            self._changed.clear()
            await self._changed.wait()
